"""Philox4x32-10 (Salmon et al. 2011)."""

import triton
import triton.language as tl


@triton.jit
def philox(seed: tl.tensor, counter: tl.tensor, stream: tl.constexpr) -> tl.tuple:
    """Four uint32 words for the key (seed low, seed high) and the counter (counter low, counter high, stream, 0)."""
    low = counter.to(tl.uint32)
    high = (counter.to(tl.int64) >> 32).to(tl.uint32) if counter.dtype == tl.int64 else tl.zeros_like(low)
    c0, c1, c2, c3 = low, high, tl.full(low.shape, stream, tl.uint32), tl.zeros_like(low)
    k0, k1 = seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
    for _ in tl.static_range(10):
        # One widening product gives both halves.
        p0, p2 = c0.to(tl.uint64) * 0xD2511F53, c2.to(tl.uint64) * 0xCD9E8D57
        c0, c2 = (p2 >> 32).to(tl.uint32) ^ c1 ^ k0, (p0 >> 32).to(tl.uint32) ^ c3 ^ k1
        c1, c3 = p2.to(tl.uint32), p0.to(tl.uint32)
        k0, k1 = k0 + 0x9E3779B9, k1 + 0xBB67AE85
    return c0, c1, c2, c3
