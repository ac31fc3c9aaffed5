"""Philox4x32-10 on the host, word for word as in `triton_kernels.philox`.

Each of ten rounds turns four words of 32 bits into four others:

    (a, b, c, d)  becomes  (high(c · M₁) ^ b ^ key₀,  low(c · M₁),  high(a · M₀) ^ d ^ key₁,  low(a · M₀))

The rounds work in place, since new arrays would take three times as long.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# The third word of the counter keeps the numbers of these apart.
FILL_STREAM = 0
DROPOUT_STREAM = 1
SEEDED_STREAM = 2

_LOW = 2**32 - 1
# As arrays, so that NumPy does not convert them at each use.
_LOW_MASK = np.array(_LOW, np.uint64)
_M0 = np.array(0xD2511F53, np.uint64)
_M1 = np.array(0xCD9E8D57, np.uint64)


class _Words(NamedTuple):
    """One word of every counter, each in the low half of 64 bits, which leaves room for its product."""

    whole: NDArray[np.uint64]
    # Two views of the halves that are half a word apart, so that each high half lines up with a low half.
    low: NDArray[np.uint32]
    high: NDArray[np.uint32]


def _words(whole: NDArray[np.uint64]) -> _Words:
    halves = whole.view(np.uint32)
    return _Words(whole, halves[:-1], halves[1:])


def _mix(target: _Words, source: _Words, factor: NDArray[np.uint64], key: int) -> None:
    """Half a round. `source` is left with its whole product, of which only the low half counts from here on."""
    np.multiply(source.whole, factor, out=source.whole)
    np.bitwise_xor(target.low, source.high, out=target.low)
    np.bitwise_xor(target.whole, key, out=target.whole)
    np.bitwise_and(target.whole, _LOW_MASK, out=target.whole)


def philox(seed: int, counters: NDArray[np.uint64], stream: int) -> NDArray[np.uint32]:
    """A row of four words for each counter. Pass at most 2¹⁵ at a time, so that the rounds stay in cache."""
    key0 = seed & _LOW
    key1 = (seed >> 32) & _LOW
    a = _words(counters & _LOW_MASK)
    b = _words(counters >> np.uint64(32))
    c = _words(np.full_like(counters, stream))
    d = _words(np.zeros_like(counters))
    for _ in range(10):
        _mix(b, c, _M1, key0)
        _mix(d, a, _M0, key1)
        a, b, c, d = b, c, d, a
        key0 = (key0 + 0x9E3779B9) & _LOW
        key1 = (key1 + 0xBB67AE85) & _LOW
    return np.stack([a.whole, b.whole, c.whole, d.whole], -1, dtype=np.uint32, casting="unsafe")
