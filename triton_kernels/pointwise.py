"""The kernel that runs every elementwise program, forward and backward.

It works on tiles of *groups* by 8 *lanes*. A group is 8 consecutive elements of the result: 16 bytes
of a 16-bit type, one byte of a bit mask, and one Philox call of a dropout mask. Coordinates are
computed once for each group.

The dimensions are merged into three axes: columns, rows and batch. Most launches have only columns,
and one tile for each block. Beside a broadcast operand, a tile spans several rows and a block loops
over tiles along one axis. For the backward of `gelu(x + bias)`, a block does this:

    read its columns of the bias, which is *fixed*
    for each of its tiles of rows:  read x and g, write dx, add dx to the running sums
    add up the sums' rows, and write them

The first stage of a reduction over other dimensions than the last is such a sum too, or another of
the folds in `folds.py`.

There are two masks. `whole` says which groups exist, and `each` which elements. They are the same
unless a group is cut short.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from .folds import empty, merged_along, of_one, store_state, with_one_more
from .indexing import offset_of, unravel
from .steps import Body, evaluate, tiles_of


@dataclass(frozen=True)
class Operand:
    # What is there:
    #   "values"
    #   "bits"       8 to a byte
    #   "sums"       of an output that is smaller than the tiles
    #   "index"      nothing: the value is the offset at which it would lie
    content: str
    # How a group lies. The first two count their offsets in groups.
    #   "dense"      at its own place along the columns
    #   "aligned"    contiguous, at a multiple of 8
    #   "uniform"    on one element
    #   "per_row"    on its row's only element
    #   "scalar"     on the only element
    #   "transposed" across memory: the neighbours lie along the rows, so a tile is moved that way and turned
    #   "gather"     anywhere
    access: str
    fixed: bool = False  # the same place in all of a block's tiles
    summed_over: tuple[bool, bool] = (False, False)  # a tile's columns, and its rows
    fold: str = "sum"  # how "sums" are taken
    in_pairs: bool = False  # of a one-byte type: a full block writes two groups at once

    @property
    def in_groups(self) -> bool:
        return self.access in ("dense", "aligned")


@dataclass(frozen=True)
class Pointwise(Body):
    """All that the kernel is specialised on."""

    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    width: int  # of a tile, in groups
    height: int
    index_type: tl.dtype
    grouped: bool  # every group lies along the innermost dimension
    ragged: str  # where a group may be cut short: "nowhere", at the "end", or in "every_row"
    has_rows: bool
    start_units: tuple[int, ...]  # if operands are pieces of tensors: what each one's start counts in
    loops_along: int  # 0 for columns, 1 for rows, -1 for neither

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.inputs + self.outputs

    @property
    def groups(self) -> int:
        return self.width * self.height


@triton.jit
def lanes() -> tl.tensor:
    return tl.arange(0, 8)[None, :]


@triton.jit
def locate_transposed(tile: tl.tuple, strides: tl.tuple, count: tl.tensor, rows: tl.tuple, K: tl.constexpr) -> tl.tuple:
    """The offsets of a tile's elements by column and then by row, and which of them exist.

    `strides` are those of the columns and the batch, in groups. The rows come in whole groups.
    """
    columns, _, batch_dividers, _ = rows
    column = tile[0] * (K.width * 8) + tl.arange(0, K.width * 8)[:, None]
    row = tile[1] * K.height + tl.arange(0, K.height)[None, :]
    start = offset_of((column,) + unravel(tile[2], batch_dividers), strides)
    return start * 8 + row, (column < columns) & (row // 8 * 8 * columns < count)


@triton.jit
def locate(
    tile: tl.tuple, strides: tl.tuple, dividers: tl.tuple, count: tl.tensor, rows: tl.tuple, K: tl.constexpr
) -> tl.tuple:
    """For each group of a tile: the operands' offsets, its first column, and the length of its row.

    A gathered operand has an offset for each element, and a transposed one its own mask too.
    """
    slot = tl.arange(0, K.groups)[:, None]
    if K.has_rows:
        columns, row_dividers, batch_dividers, _ = rows
        group = tile[0] * K.width + slot % K.width
        row = tile[1] * K.height + slot // K.width
        outer = unravel(row, row_dividers) + unravel(tile[2], batch_dividers)
        length = tl.minimum(columns, count - row * columns)
    else:
        group = tile[0] * K.width + slot
        outer = ()
        length = count
    inner = unravel(group if K.grouped else group * 8 + lanes(), dividers)

    places = ()
    for i in tl.static_range(len(K.operands)):
        if K.operands[i].access == "dense" and K.has_rows:
            place = group + offset_of(outer, strides[i])
        elif K.operands[i].access == "dense" or K.operands[i].access == "scalar":
            place = group
        elif K.operands[i].access == "transposed":
            place = locate_transposed(tile, strides[i], count, rows, K)
        elif K.operands[i].access == "per_row":
            place = offset_of(outer, strides[i])
        elif K.operands[i].access == "gather" and K.grouped:
            place = offset_of((inner[0] * 8 + lanes(),) + inner[1:] + outer, strides[i])
        else:
            place = offset_of(inner + outer, strides[i])
        places = places + (place,)
    return places, group * 8, length


@triton.jit
def read(
    pointer: tl.tensor, place: tl.tensor, whole: tl.tensor, each: tl.tensor, K: tl.constexpr, i: tl.constexpr
) -> tl.tensor:
    OPERAND: tl.constexpr = K.operands[i]
    if OPERAND.content == "values":
        if OPERAND.in_groups:
            value = tl.load(pointer + (place * 8 + lanes()), each)
        elif OPERAND.access == "scalar":
            value = tl.load(pointer)
        elif OPERAND.access == "transposed":
            value = tl.reshape(tl.trans(tl.load(pointer + place[0], place[1])), (K.groups, 8))
        else:
            value = tl.load(pointer + place, each if OPERAND.access == "gather" else whole)
    elif OPERAND.content == "index":
        value = place * 8 + lanes() if OPERAND.in_groups else place
    else:
        if OPERAND.in_groups:
            group, lane, exists = place, lanes(), whole
        else:
            group, lane, exists = place >> 3, (place & 7).to(tl.int32), each
        value = tl.load(pointer + group, exists).to(tl.int32) & (1 << lane) != 0
    return tl.broadcast_to(value, (K.groups, 8))


@triton.jit
def write(
    pointer: tl.tensor,
    place: tl.tensor,
    value: tl.tensor,
    whole: tl.tensor,
    each: tl.tensor,
    K: tl.constexpr,
    i: tl.constexpr,
) -> None:
    OPERAND: tl.constexpr = K.operands[i]
    if OPERAND.content == "bits":
        tl.store(pointer + place, tl.sum(tl.where(value, 1 << lanes(), 0), 1, keep_dims=True), whole)
    elif OPERAND.in_pairs and each.shape[1] == 1:  # only the last block has a mask for each lane
        BLOCK: tl.constexpr = K.groups * 8
        index = tl.program_id(0).to(K.index_type) * BLOCK + tl.arange(0, BLOCK)
        tl.store(pointer + index, tl.reshape(value.to(tl.int8), BLOCK))
    elif OPERAND.access == "transposed":
        by_rows = tl.reshape(
            tl.broadcast_to(value.to(pointer.dtype.element_ty), (K.groups, 8)), (K.height, K.width * 8)
        )
        tl.store(pointer + place[0], tl.trans(by_rows), place[1])
    elif OPERAND.in_groups:
        tl.store(pointer + (place * 8 + lanes()), value, each)
    else:
        tl.store(pointer + place, value, each)


@triton.jit
def no_sums(pointer: tl.tensor, K: tl.constexpr, i: tl.constexpr) -> tl.tuple:
    """The state of a fold before the first tile."""
    FOLD: tl.constexpr = K.operands[i].fold
    state = empty(FOLD, tl.full((K.groups, 8), 0, pointer.dtype.element_ty))
    if FOLD == "moments" and K.ragged == "nowhere":  # a group's lanes share their count
        state = (tl.full((K.groups, 1), 0, state[0].dtype),) + state[1:]
    return state


@triton.jit
def with_tile(
    state: tl.tuple, value: tl.tensor, each: tl.tensor, nth: tl.tensor, K: tl.constexpr, i: tl.constexpr
) -> tl.tuple:
    """A fold runs on from tile to tile if they all have the same results, and otherwise starts anew."""
    FOLD: tl.constexpr = K.operands[i].fold
    terms = tl.broadcast_to(value.to(state[0].dtype), (K.groups, 8))
    if K.operands[i].fixed:
        state = with_one_more(FOLD, state, terms, each, nth)
    else:
        state = of_one(FOLD, state, terms, each)
    return state


@triton.jit
def write_sums(
    pointer: tl.tensor,
    state: tl.tuple,
    tile: tl.tuple,
    strides: tl.tuple,
    count: tl.tensor,
    rows: tl.tuple,
    K: tl.constexpr,
    i: tl.constexpr,
) -> None:
    """They are dense by columns, rows and batch. An axis that is summed over has one for each block."""
    columns = rows[0] if K.has_rows else count
    FOLD: tl.constexpr = K.operands[i].fold
    # Groups and lanes stay apart. Merged, their threads may not be neighbours, and Triton 3.6 then
    # sums the wrong ones.
    sums = ()
    for number in tl.static_range(len(state)):
        terms = tl.broadcast_to(state[number], (K.groups, 8))
        sums = sums + (tl.reshape(terms, (K.height, K.width, 8)),)
    exists = tl.full((1, 1, 1), True, tl.int1)
    if K.operands[i].summed_over[0]:
        sums = merged_along(FOLD, merged_along(FOLD, sums, 2), 1)
        place = tl.full((1, 1, 1), tile[0], K.index_type)
    else:
        group = tile[0] * K.width + tl.arange(0, K.width)[None, :, None]
        place = group * 8 + tl.arange(0, 8)[None, None, :]
        exists = place < columns
    if K.has_rows:
        if K.operands[i].summed_over[1]:
            sums, row = merged_along(FOLD, sums, 0), tile[1]
        else:
            row = tile[1] * K.height + tl.arange(0, K.height)[:, None, None]
            exists = exists & (row * columns < count)
        place = place + offset_of((row, tile[2]), strides)
    store_state(pointer, place, sums, exists)


@triton.jit
def visit(
    pointers: tl.tuple,
    places: tl.tuple,
    held: tl.tuple,
    numbers: tl.tuple,
    whole: tl.tensor,
    each: tl.tensor,
    nth: tl.tensor,
    K: tl.constexpr,
) -> tl.tuple:
    """Read, evaluate and write a block's nth tile.

    `held` has the fixed inputs' values and the running sums, and is returned.
    """
    values = ()
    for i in tl.static_range(len(K.inputs)):
        values = values + (held[i] if K.operands[i].fixed else read(pointers[i], places[i], whole, each, K, i),)
    results = evaluate(values + tiles_of(numbers, K, K.groups, 8), K)
    updated = held[: len(K.inputs)]
    for i in tl.static_range(len(K.inputs), len(K.operands)):
        value = results[i - len(K.inputs)]
        if K.operands[i].content == "sums":
            updated = updated + (with_tile(held[i], value, each, nth, K, i),)
        else:
            updated = updated + (held[i],)
            write(pointers[i], places[i], value, whole, each, K, i)
    return updated


@triton.jit
def to_hold(pointers: tl.tuple, first_tile: tl.tuple, K: tl.constexpr) -> tl.tuple:
    """What a block keeps from tile to tile, by operand. `first_tile` is what `locate` gives for it."""
    places, column, length = first_tile
    held = ()
    for i in tl.static_range(len(K.operands)):
        if K.operands[i].content == "sums":
            held = held + (no_sums(pointers[i], K, i),)
        elif K.operands[i].fixed:  # what does not exist in the first tile exists in no later one
            each = (column + lanes() if K.ragged == "every_row" else column) < length
            held = held + (read(pointers[i], places[i], column < length, each, K, i),)
        else:
            held = held + (tl.program_id(0),)  # a tuple cannot have gaps
    return held


@triton.jit
def at_pieces(pointers: tl.tuple, starts: tl.tuple, K: tl.constexpr) -> tl.tuple:
    """A start that counts in 16 bytes shows the compiler that the piece is aligned."""
    moved = ()
    for i in tl.static_range(len(pointers)):
        moved = moved + (pointers[i] + starts[i] * K.start_units[i] if len(starts) > 0 else pointers[i],)
    return moved


@triton.jit
def pointwise(
    pointers: tl.tuple,
    numbers: tl.tuple,
    strides: tl.tuple,
    dividers: tl.tuple,
    count: tl.tensor,
    rows: tl.tuple,
    loop: tl.tuple,
    piece_starts: tl.tuple,
    K: tl.constexpr,
) -> None:
    """`dividers` are those of the columns. `count` is the elements of all rows; the last may be short.

    `rows` is the number of columns, then the dividers of the rows, of the batch and of the blocks.
    `loop` is the number of tiles along its axis, and of the blocks that take them in turns.
    """
    pointers = at_pieces(pointers, piece_starts, K)
    first_tile = unravel(tl.program_id(0).to(K.index_type), rows[3] if K.has_rows else ())
    held = to_hold(pointers, locate(first_tile, strides, dividers, count, rows, K), K)

    AXIS: tl.constexpr = K.loops_along
    LOOPS: tl.constexpr = AXIS >= 0
    nth = tl.full((), 0, tl.int32)
    for turn in range(first_tile[AXIS] if LOOPS else 0, loop[0] if LOOPS else 1, loop[1] if LOOPS else 1):
        tile = first_tile[:AXIS] + (turn,) + first_tile[AXIS + 1 :] if LOOPS else first_tile
        places, column, length = locate(tile, strides, dividers, count, rows, K)
        whole = column < length
        nth += 1

        # A mask that can change within a group splits 16-byte accesses, so only the last tiles get one.
        end = (tile[1] + 1) * K.height * rows[0] if K.has_rows else (tile[0] + 1) * (K.width * 8)
        if K.ragged == "every_row" or (K.ragged == "end" and end > count):
            held = visit(pointers, places, held, numbers, whole, column + lanes() < length, nth, K)
        else:
            held = visit(pointers, places, held, numbers, whole, whole, nth, K)

        # A sum that is not along the loop is done after each tile.
        for i in tl.static_range(len(K.inputs), len(K.operands)):
            if K.operands[i].content == "sums" and not K.operands[i].fixed:
                write_sums(pointers[i], held[i], tile, strides[i], count, rows, K, i)

    for i in tl.static_range(len(K.inputs), len(K.operands)):
        if K.operands[i].fixed:
            write_sums(pointers[i], held[i], first_tile, strides[i], count, rows, K, i)
