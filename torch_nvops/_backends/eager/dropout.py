"""Dropout's mask, made on the host.

One call of Philox gives four words, and so decides a group of eight elements: each word decides one as it is, and the
next with its halves swapped. An element is kept if its word is at least the threshold.
"""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from .philox import DROPOUT_STREAM, philox

_GROUPS_AT_ONCE = 2**15  # of 8 elements


@lru_cache(maxsize=512)
def _bits(seed: int, threshold: int, start: int, end: int) -> NDArray[np.uint8]:
    """A byte for each group. Philox costs as much as 20 products, so backward finds up to 16 MiB of them here."""
    words = philox(seed, np.arange(start, end, dtype=np.uint64), DROPOUT_STREAM)
    even = words >= threshold

    # These work in place, since new arrays would take longer than the arithmetic.
    swapped = words << 16
    words >>= 16
    swapped |= words

    # The two bytes of a pair are the decisions for an even element and for the odd one after it.
    pairs = (swapped >= threshold).astype("<u2")
    pairs <<= 8
    pairs |= even
    return np.packbits(pairs.view(np.uint8))


def keep_mask(seed: int, count: int, threshold: int) -> NDArray[np.bool_]:
    groups = -(-count // 8)
    starts = range(0, groups or 1, _GROUPS_AT_ONCE)
    bits = [_bits(seed, threshold, start, min(start + _GROUPS_AT_ONCE, groups)) for start in starts]
    return np.unpackbits(np.concatenate(bits), count=count).view(bool)
