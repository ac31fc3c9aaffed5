"""The kernel that runs code with reductions or views over the last dimension, forward and backward.

The host has cut the views into *pieces*: evenly spaced columns of one tensor. A block holds a few rows of every piece
as tiles, evaluates the steps on them, and writes pieces again. A reduction is one more step.

Rows too wide for the registers are cut into *chunks*. The block then makes one *pass* over the chunks for each round of
reductions, and a last one to write. Code with no reduction gives each chunk to another block instead.

To sum an output over rows, a block visits many tiles of them, and writes one row of partial sums.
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
    # How it lies: "wide", in aligned groups of 8; "contiguous"; "strided"; "transposed", with neighbouring rows side by
    # side; or "uniform", on one element of each row.
    access: str


@dataclass(frozen=True)
class Read:
    # From a piece: its "values", their "evens" or "odds", or the "index", which is the offset of each element.
    # From an extent: which columns are "inside". From the reductions: what one has "carried" over from earlier chunks.
    content: str
    source: int
    slab: int = 0
    is_fixed: bool = False  # it is the same in all of a block's rows, as a weight is


@dataclass(frozen=True)
class Write:
    piece: int
    slab: int
    results: tuple[int, ...]  # one, or the evens and the odds
    summed: bool  # over the block's rows


@dataclass(frozen=True)
class Carry:
    dtype: tl.dtype
    start: float


@dataclass(frozen=True)
class Rows:
    """All that the kernel is specialised on."""

    rows: int  # in a tile
    extents: tuple[Extent, ...]
    pieces: tuple[Piece, ...]
    reads: tuple[Read, ...]
    writes: tuple[Write, ...]
    carries: tuple[Carry, ...]
    passes: tuple[Body, ...]  # the last one's results are written; the others' are the carries, brought up to date
    looped: bool  # a block visits every chunk of its rows
    spread: bool  # each chunk has its own block
    keeps_weights: bool  # a block visits many tiles, and reads only once what is fixed
    summing: bool  # a block visits many tiles, and sums some outputs over them
    index_type: tl.dtype


@triton.jit
def columns_in(chunk: tl.tensor, lengths: tl.tuple, K: tl.constexpr, e: tl.constexpr, SLAB: tl.constexpr) -> tl.tuple:
    """The columns of a slab of extent e, and which of them exist."""
    EXTENT: tl.constexpr = K.extents[e]
    column = (chunk * EXTENT.slabs + SLAB) * EXTENT.columns + tl.arange(0, EXTENT.columns)[None, :]
    if EXTENT.full_slabs > SLAB:
        inside = tl.full(column.shape, True, tl.int1)
    else:
        inside = column < (aligned(lengths[e], 8) if EXTENT.ends_with_group else lengths[e])
    return column, inside


@triton.jit
def locate(
    base: tl.tensor, tile: tl.tuple, geometry: tl.tuple, K: tl.constexpr, p: tl.constexpr, SLAB: tl.constexpr
) -> tl.tuple:
    """Where a slab of piece p lies from `base`, and its mask.

    `tile` is the tensors' row offsets, the rows' mask, and the chunk.
    The columns are added last, so that they become constants in the instructions and take no registers.
    """
    PIECE: tl.constexpr = K.pieces[p]
    starts, exists, chunk = tile
    places, lengths = geometry
    start = starts[PIECE.tensor] + places[p][0]
    column, inside = columns_in(chunk, lengths, K, PIECE.extent, SLAB)
    if PIECE.access == "uniform":
        place, mask = base + start, exists
    elif PIECE.access == "wide":
        place, mask = base + aligned(start, 8) + column, exists & inside
    elif PIECE.access == "contiguous":
        place, mask = base + start + column, exists & inside
    else:
        place, mask = base + start + column.to(K.index_type) * places[p][1], exists & inside
    return place, mask


@triton.jit
def read(pointers: tl.tuple, tile: tl.tuple, geometry: tl.tuple, K: tl.constexpr, i: tl.constexpr) -> tl.tensor:
    READ: tl.constexpr = K.reads[i]
    PIECE: tl.constexpr = K.pieces[READ.source]
    if READ.content == "index":
        value = locate(0, tile, geometry, K, READ.source, READ.slab)[0]
    else:
        source, mask = locate(pointers[PIECE.tensor], tile, geometry, K, READ.source, READ.slab)
        if PIECE.access == "transposed":  # Triton lays a warp along the last axis
            value = tl.trans(tl.load(tl.trans(source), tl.trans(mask)))
        else:
            value = tl.load(source, mask)
        if READ.content != "values":  # the compiler merges the two loads of a pair
            evens, odds = tl.split(tl.reshape(value, (value.shape[0], value.shape[1] // 2, 2)))
            value = evens if READ.content == "evens" else odds
    return value


@triton.jit
def compute(
    pointers: tl.tuple,
    numbers: tl.tuple,
    carries: tl.tuple,
    weights: tl.tuple,
    tile: tl.tuple,
    geometry: tl.tuple,
    K: tl.constexpr,
    n: tl.constexpr,
) -> tl.tuple:
    """The results of pass n. The compiler drops the reads and the steps that they do not need."""
    PASS: tl.constexpr = K.passes[n]
    values = ()
    for i in tl.static_range(len(K.reads)):
        if K.reads[i].content == "carried":
            value = carries[K.reads[i].source]
        elif K.reads[i].content == "inside":
            value = columns_in(tile[2], geometry[1], K, K.reads[i].source, K.reads[i].slab)[1]
        elif K.keeps_weights and K.reads[i].is_fixed:
            value = weights[i]
        else:
            value = read(pointers, tile, geometry, K, i)
        values = values + (value,)
    return evaluate(values + tiles_of(numbers, PASS, 1, 1), PASS)


@triton.jit
def write(
    pointers: tl.tuple,
    results: tl.tuple,
    running: tl.tensor,
    has_summed: tl.tensor,
    tile: tl.tuple,
    geometry: tl.tuple,
    K: tl.constexpr,
    i: tl.constexpr,
) -> tl.tensor:
    """Stores a piece, or adds it to its `running` sum, which is returned."""
    WRITE: tl.constexpr = K.writes[i]
    PIECE: tl.constexpr = K.pieces[WRITE.piece]
    COLUMNS: tl.constexpr = K.extents[PIECE.extent].columns
    target, mask = locate(pointers[PIECE.tensor], tile, geometry, K, WRITE.piece, WRITE.slab)
    value = results[WRITE.results[0]].to(target.dtype.element_ty)
    if len(WRITE.results) == 2:
        evens = tl.broadcast_to(value, (K.rows, COLUMNS // 2))
        value = tl.reshape(tl.join(evens, results[WRITE.results[1]].to(value.dtype)), (K.rows, COLUMNS))
    value = tl.broadcast_to(value, (K.rows, COLUMNS))

    if WRITE.summed and K.looped:  # one row, whose sums have no room in registers
        tl.store(target, value + tl.load(target, mask & has_summed, 0), mask)
    elif WRITE.summed:
        running = tl.where(tile[1], running + value, running)
    elif PIECE.access == "transposed":
        tl.store(tl.trans(target), tl.trans(value), tl.trans(mask))
    else:
        tl.store(target, value, mask)
    return running


@triton.jit
def zeros_for(pointers: tl.tuple, K: tl.constexpr, p: tl.constexpr) -> tl.tensor:
    PIECE: tl.constexpr = K.pieces[p]
    return tl.full((K.rows, K.extents[PIECE.extent].columns), 0, pointers[PIECE.tensor].dtype.element_ty)


@triton.jit
def starts_of(coordinates: tl.tuple, strides: tl.tuple) -> tl.tuple:
    starts = ()
    for t in tl.static_range(len(strides)):
        starts = starts + (offset_of(coordinates, strides[t]),)
    return starts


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
    chunks: tl.tensor,
    K: tl.constexpr,
) -> None:
    """`geometry` is each piece's (start, step) and each extent's length.

    A block's coordinates are its chunk, if those are spread over blocks; its first tile; and, if it sums, the
    dimensions that it does not sum over. It then takes a tile every `hop` rows, up to `count`. Each tensor's `strides`
    apply to a row's coordinates and then, if the block sums, to the block's from its first tile on.
    """
    block = unravel(tl.program_id(0).to(K.index_type), block_dividers)
    own_chunk = 0
    if K.spread:
        own_chunk, block = block[0], block[1:]
    first = block[0] * K.rows

    sums = ()
    for i in tl.static_range(len(K.writes)):
        sums = sums + (zeros_for(pointers, K, K.writes[i].piece) if K.writes[i].summed else first,)

    # The block's own place: its partial sums lie there, and so does what is the same in all of its rows.
    origin = unravel(tl.full((1, 1), 0, K.index_type), row_dividers) + block
    own_row = starts_of(origin, strides), tl.full((1, 1), True, tl.int1), own_chunk
    weights = ()
    for i in tl.static_range(len(K.reads)):
        weights = weights + (
            read(pointers, own_row, geometry, K, i) if K.keeps_weights and K.reads[i].is_fixed else first,
        )

    VISITS_MANY: tl.constexpr = K.summing or K.keeps_weights
    for skipped in range(0, count - first if VISITS_MANY else 1, hop if VISITS_MANY else 1):
        row = first + skipped + tl.arange(0, K.rows)[:, None]
        exists = row < count if K.rows > 1 else tl.full((1, 1), True, tl.int1)
        starts = starts_of(unravel(row, row_dividers) + block, strides)

        carries = ()
        for i in tl.static_range(len(K.carries)):
            carries = carries + (tl.full((K.rows, 1), K.carries[i].start, K.carries[i].dtype),)
        for n in tl.static_range(len(K.passes) - 1):
            for chunk in range(chunks):
                carries = compute(pointers, numbers, carries, weights, (starts, exists, chunk), geometry, K, n)

        if K.looped and K.summing:
            tl.debug_barrier()  # another thread may have written the partial sums that this one reads
        for later in range(chunks if K.looped else 1):
            tile = starts, exists, own_chunk + later
            results = compute(pointers, numbers, carries, weights, tile, geometry, K, len(K.passes) - 1)
            updated = ()
            for i in tl.static_range(len(K.writes)):
                updated = updated + (write(pointers, results, sums[i], skipped > 0, tile, geometry, K, i),)
            sums = updated

    if K.summing and not K.looped:
        for i in tl.static_range(len(K.writes)):
            if K.writes[i].summed:
                partials = pointers[K.pieces[K.writes[i].piece].tensor]
                target, mask = locate(partials, own_row, geometry, K, K.writes[i].piece, K.writes[i].slab)
                tl.store(target, tl.sum(sums[i], 0, keep_dims=True), mask)
