"""Philox4x32-10 on the host, word for word as in `triton_kernels.philox`."""

import numpy as np
from numpy.typing import NDArray

FILL_STREAM, DROPOUT_STREAM, SEEDED_STREAM = 0, 1, 2  # the third word of the counter keeps their numbers apart
_LOW = 2**32 - 1
_MASK, *_FACTORS = (np.array(n, np.uint64) for n in (_LOW, 0xD2511F53, 0xCD9E8D57))  # converted once


def philox(seed: int, counters: NDArray[np.uint64], stream: int) -> NDArray[np.uint32]:
    """A row of four words for each counter. Pass at most 2¹⁵ at a time, so that the rounds stay in cache."""
    k0, k1 = seed & _LOW, (seed >> 32) & _LOW
    # Each word is the low half of 64 bits. The rounds work in place: new arrays would take three times as long.
    words = counters & _LOW, counters >> 32, np.full_like(counters, stream), np.zeros_like(counters)
    c0, c1, c2, c3 = ((word, word.view(np.uint32)[:-1], word.view(np.uint32)[1:]) for word in words)
    for _ in range(10):
        for (word, low, _), (product, _, high), factor, key in ((c1, c2, _FACTORS[1], k0), (c3, c0, _FACTORS[0], k1)):
            product *= factor
            low ^= high  # views that are half a word apart, so that each high half meets a low half
            word ^= key
            word &= _MASK
        c0, c1, c2, c3 = c1, c2, c3, c0
        k0, k1 = (k0 + 0x9E3779B9) & _LOW, (k1 + 0xBB67AE85) & _LOW
    return np.stack([c0[0], c1[0], c2[0], c3[0]], -1, dtype=np.uint32, casting="unsafe")
