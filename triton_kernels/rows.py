"""The kernel that runs code with reductions or views over the last dimension, forward and backward.

The host has cut the views into *pieces*, which are evenly spaced columns of one tensor, and long
pieces into *slabs*. A block reads a few rows of every slab as a tile, evaluates the steps on the
tiles, and writes slabs again. A reduction is one more step. For a softmax of 768 columns:

    read     x[0:256]   x[256:512]   x[512:768]
    steps    ...        row_max(maximum(maximum(a, b), c))        ...
    write    y[0:256]   y[256:512]   y[512:768]

A wide row is cut into *chunks*, each for another block. To sum an output over rows, a block visits
many tiles, and writes one row of partial sums at the end.

Two tuples are handed around. `geometry` is each piece's (start, step), then each extent's length.
`tile` says where the block is: each tensor's offsets of the rows, which rows exist, and the chunk.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from .indexing import aligned, offset_of, unravel
from .steps import Body, evaluate, tiles_of


@dataclass(frozen=True)
class Extent:
    """What pieces of one length share."""

    columns: int  # of a slab
    slabs: int  # in a chunk
    full_slabs: int  # those that come first and have no padding, in every chunk
    ends_with_group: bool  # the length is a multiple of 8


@dataclass(frozen=True)
class Piece:
    tensor: int
    extent: int
    # How it lies:
    #   "wide"          in aligned groups of 8
    #   "contiguous"    side by side, anywhere
    #   "strided"       with gaps
    #   "transposed"    with gaps, and with neighbouring rows side by side
    #   "uniform"       on one element of each row
    access: str


@dataclass(frozen=True)
class Read:
    # What it gives:
    #   "values"           those of a piece
    #   "evens", "odds"    every other one of them
    #   "index"            the offsets at which they would lie
    #   "address", "step"  where a row starts, and how far apart its columns lie. A missing row is the first.
    #   "inside"           which columns of an extent are no padding
    content: str
    source: int  # the piece, or the extent
    slab: int
    is_kept: bool = False  # it is the same in all of a block's tiles, and is read only once


@dataclass(frozen=True)
class Write:
    piece: int
    slab: int
    results: tuple[int, ...]  # one, or the evens and the odds
    summed: bool  # over the block's rows


@dataclass(frozen=True)
class Rows(Body):
    """All that the kernel is specialised on."""

    rows: int  # in a tile
    extents: tuple[Extent, ...]
    pieces: tuple[Piece, ...]
    reads: tuple[Read, ...]
    writes: tuple[Write, ...]
    has_chunks: bool
    index_type: tl.dtype

    @property
    def loops(self) -> bool:
        """Whether a block visits several tiles."""
        return any(write.summed for write in self.writes) or any(read.is_kept for read in self.reads)


@triton.jit
def columns_in(tile: tl.tuple, geometry: tl.tuple, K: tl.constexpr, e: tl.constexpr, SLAB: tl.constexpr) -> tl.tuple:
    """The columns of a slab of extent e, and which of them exist."""
    EXTENT: tl.constexpr = K.extents[e]
    chunk = tile[2]
    length = geometry[1][e]
    column = (chunk * EXTENT.slabs + SLAB) * EXTENT.columns + tl.arange(0, EXTENT.columns)[None, :]
    if EXTENT.full_slabs > SLAB:
        inside = tl.full(column.shape, True, tl.int1)
    else:  # a mask that could change within a group would split 16-byte accesses
        inside = column < (aligned(length, 8) if EXTENT.ends_with_group else length)
    return column, inside


@triton.jit
def locate(
    base: tl.tensor, tile: tl.tuple, geometry: tl.tuple, K: tl.constexpr, p: tl.constexpr, SLAB: tl.constexpr
) -> tl.tuple:
    """Where a slab of piece p lies from `base`, and its mask.

    The columns are added last, so that they become constants in the instructions and take no registers.
    """
    PIECE: tl.constexpr = K.pieces[p]
    row_offsets, exists, _ = tile
    first, step = geometry[0][p]
    start = row_offsets[PIECE.tensor] + first
    column, inside = columns_in(tile, geometry, K, PIECE.extent, SLAB)
    if PIECE.access == "uniform":
        place, mask = base + start, exists  # with a second axis, a thread would load it for each of 8 columns
    else:
        start = aligned(start, 8) if PIECE.access == "wide" else start
        if PIECE.access == "strided" or PIECE.access == "transposed":
            column = column.to(K.index_type) * step
        place, mask = (base + start)[:, None] + column, exists[:, None] & inside
    return place, mask


@triton.jit
def read(pointers: tl.tuple, tile: tl.tuple, geometry: tl.tuple, K: tl.constexpr, i: tl.constexpr) -> tl.tensor:
    READ: tl.constexpr = K.reads[i]
    if READ.content == "inside":
        value = columns_in(tile, geometry, K, READ.source, READ.slab)[1]
    elif READ.content == "index":
        value = locate(0, tile, geometry, K, READ.source, READ.slab)[0]
    elif READ.content == "address":
        offset, exists = locate(0, tile, geometry, K, READ.source, READ.slab)
        value = pointers[K.pieces[READ.source].tensor] + tl.where(exists, offset, 0)
    elif READ.content == "step":
        value = tl.full((1, 1), geometry[0][READ.source][1], K.index_type)
    else:
        PIECE: tl.constexpr = K.pieces[READ.source]
        source, mask = locate(pointers[PIECE.tensor], tile, geometry, K, READ.source, READ.slab)
        if PIECE.access == "transposed":  # Triton lays a warp along the last axis
            value = tl.trans(tl.load(tl.trans(source), tl.trans(mask)))
        else:
            value = tl.load(source, mask)
        if READ.content != "values":  # the compiler merges the two loads of a pair
            evens, odds = tl.split(tl.reshape(value, (value.shape[0], value.shape[1] // 2, 2)))
            value = evens if READ.content == "evens" else odds
    return value[:, None] if len(value.shape) == 1 else value


@triton.jit
def to_write(pointers: tl.tuple, results: tl.tuple, K: tl.constexpr, i: tl.constexpr) -> tl.tensor:
    """The whole tile of write i, in its tensor's type."""
    WRITE: tl.constexpr = K.writes[i]
    PIECE: tl.constexpr = K.pieces[WRITE.piece]
    COLUMNS: tl.constexpr = K.extents[PIECE.extent].columns
    value = results[WRITE.results[0]].to(pointers[PIECE.tensor].dtype.element_ty)
    if len(WRITE.results) == 2:
        evens = tl.broadcast_to(value, (K.rows, COLUMNS // 2))
        odds = results[WRITE.results[1]].to(value.dtype)
        value = tl.reshape(tl.join(evens, odds), (K.rows, COLUMNS))
    return tl.broadcast_to(value, (K.rows, COLUMNS))


@triton.jit
def write(
    pointers: tl.tuple, value: tl.tensor, tile: tl.tuple, geometry: tl.tuple, K: tl.constexpr, i: tl.constexpr
) -> None:
    WRITE: tl.constexpr = K.writes[i]
    PIECE: tl.constexpr = K.pieces[WRITE.piece]
    target, mask = locate(pointers[PIECE.tensor], tile, geometry, K, WRITE.piece, WRITE.slab)
    if PIECE.access == "transposed":
        tl.store(tl.trans(target), tl.trans(value), tl.trans(mask))
    else:
        tl.store(target, value, mask)


@triton.jit
def empty_sum(pointers: tl.tuple, K: tl.constexpr, i: tl.constexpr) -> tl.tensor:
    PIECE: tl.constexpr = K.pieces[K.writes[i].piece]
    COLUMNS: tl.constexpr = K.extents[PIECE.extent].columns
    return tl.full((K.rows, COLUMNS), 0, pointers[PIECE.tensor].dtype.element_ty)


@triton.jit
def offsets_of(coordinates: tl.tuple, strides: tl.tuple) -> tl.tuple:
    """In each tensor."""
    offsets = ()
    for tensor in tl.static_range(len(strides)):
        offsets = offsets + (offset_of(coordinates, strides[tensor]),)
    return offsets


@triton.jit
def rows(
    pointers: tl.tuple,
    numbers: tl.tuple,
    geometry: tl.tuple,
    strides: tl.tuple,
    row_dividers: tl.tuple,
    block_dividers: tl.tuple,
    count: tl.tensor,
    hop: tl.tensor,
    K: tl.constexpr,
) -> None:
    """A block takes a tile every `hop` rows, up to `count`.

    Its coordinates are its chunk, if there are any; its first tile; and the dimensions that it does
    not sum over. Each tensor's `strides` apply to a row's coordinates and then, if the block sums, to
    the block's from its first tile on.
    """
    block = unravel(tl.program_id(0).to(K.index_type), block_dividers)
    chunk = 0
    if K.has_chunks:
        chunk, block = block[0], block[1:]
    first_row = block[0] * K.rows

    # The block's own row: its partial sums lie there, and so does what is the same in all of its rows.
    one_row = tl.full((1,), True, tl.int1)
    origin = unravel(tl.full((1,), 0, K.index_type), row_dividers) + block
    own_row = offsets_of(origin, strides), one_row, chunk

    # These go by read and by write. A tuple cannot have gaps, so `first_row` fills the other places.
    kept = ()
    for i in tl.static_range(len(K.reads)):
        kept = kept + (read(pointers, own_row, geometry, K, i) if K.reads[i].is_kept else first_row,)
    sums = ()
    for i in tl.static_range(len(K.writes)):
        sums = sums + (empty_sum(pointers, K, i) if K.writes[i].summed else first_row,)

    for skipped in range(0, count - first_row if K.loops else 1, hop if K.loops else 1):
        row = first_row + skipped + tl.arange(0, K.rows)
        exists = row < count if K.rows > 1 else one_row
        tile = offsets_of(unravel(row, row_dividers) + block, strides), exists, chunk

        values = ()
        for i in tl.static_range(len(K.reads)):
            values = values + (kept[i] if K.reads[i].is_kept else read(pointers, tile, geometry, K, i),)
        results = evaluate(values + tiles_of(numbers, K, 1, 1), K)

        updated = ()
        for i in tl.static_range(len(K.writes)):
            if K.writes[i].summed:
                updated = updated + (tl.where(exists[:, None], sums[i] + to_write(pointers, results, K, i), sums[i]),)
            else:
                updated = updated + (sums[i],)
                write(pointers, to_write(pointers, results, K, i), tile, geometry, K, i)
        sums = updated

    for i in tl.static_range(len(K.writes)):
        if K.writes[i].summed:
            write(pointers, tl.sum(sums[i], 0, keep_dims=True), own_row, geometry, K, i)
