"""Philox and the documented random stream, written out in plain Python."""

import math

import numpy as np
import torch

WORD = 2**32
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
SEEDS = (0, 1, 2**32, 0x299F31D0A4093822, 2**64 - 1)


def textbook(counter, key):
    (c0, c1, c2, c3), (k0, k1) = counter, key
    for _ in range(10):
        (high0, low0), (high2, low2) = divmod(0xD2511F53 * c0, WORD), divmod(0xCD9E8D57 * c2, WORD)
        c0, c1, c2, c3 = high2 ^ c1 ^ k0, low2, high0 ^ c3 ^ k1, low0
        k0, k1 = (k0 + 0x9E3779B9) % WORD, (k1 + 0xBB67AE85) % WORD
    return [c0, c1, c2, c3]


def call(seed, counter, stream=0):
    return textbook((counter % WORD, counter // WORD, stream, 0), (seed % WORD, seed // WORD % WORD))


def word(seed, index, dtype):
    """The word of an element, as the documentation defines it, and the word's range."""
    group, lane = divmod(index, 16 // dtype.itemsize)
    words = call(seed, group)
    if dtype == torch.float64:
        return words[2 * lane] + WORD * words[2 * lane + 1], WORD**2
    return words[lane] if dtype == torch.float32 else words[lane // 2] * 0x9E3779B9 ** (lane % 2) % WORD, WORD


def uniform(seed, indices, dtype):
    steps = 2**53 if dtype == torch.float64 else 2**24
    values = [w * steps // size / steps for w, size in (word(seed, index, dtype) for index in indices)]
    return torch.tensor(values, dtype=dtype).clamp(max=1 - torch.finfo(dtype).eps / 2)


def normal(seed, index, dtype):
    (first, size), (second, _) = word(seed, index & ~1, dtype), word(seed, index | 1, dtype)
    u = (first + 0.5) / size if dtype == torch.float64 else float(np.float32(first) + np.float32(0.5)) / size
    return math.sqrt(-2 * math.log(u)) * (math.sin if index % 2 else math.cos)(math.tau * second / size)


def assert_normal(values, seed):
    """Within the documented distance: the result's rounding, and that of the angle times the radius."""
    expected = torch.tensor([normal(seed, index, values.dtype) for index in range(len(values))], dtype=torch.float64)
    radii = expected.view(-1, 2).norm(dim=1).clamp(min=1).repeat_interleave(2)
    allowed = (
        torch.finfo(values.dtype).eps * expected.abs() + (2e-15 if values.dtype == torch.float64 else 1e-6) * radii
    )
    assert ((values.cpu() - expected).abs() <= allowed).all()
