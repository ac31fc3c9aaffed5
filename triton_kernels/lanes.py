"""Between a tile of groups by lanes and a tuple of its columns. Within a thread, neither way costs an instruction."""

import triton
import triton.language as tl


@triton.constexpr_function
def log2_ceiling(n: int) -> int:
    return (n - 1).bit_length()


@triton.jit
def joined(columns: tl.tuple) -> tl.tensor:
    """The tile that has these columns. Their number is a power of two."""
    GROUPS: tl.constexpr = columns[0].shape[0]
    LANES: tl.constexpr = len(columns)
    for _ in tl.static_range(log2_ceiling(LANES)):
        pairs = ()
        for i in tl.static_range(len(columns) // 2):
            pairs = pairs + (tl.join(columns[i], columns[i + len(columns) // 2]),)
        columns = pairs
    return tl.reshape(columns[0], (GROUPS, LANES))


@triton.jit
def columns_of(tile: tl.tensor) -> tl.tuple:
    GROUPS: tl.constexpr = tile.shape[0]
    LANES: tl.constexpr = tile.shape[1]
    parts = (tile,)
    for _ in tl.static_range(log2_ceiling(LANES)):
        evens, odds = (), ()
        for i in tl.static_range(len(parts)):
            even, odd = tl.split(tl.reshape(parts[i], (GROUPS, LANES // len(parts) // 2, 2)))
            evens, odds = evens + (even,), odds + (odd,)
        parts = evens + odds
    columns = ()
    for i in tl.static_range(LANES):
        columns = columns + (tl.reshape(parts[i], (GROUPS,)),)
    return columns
