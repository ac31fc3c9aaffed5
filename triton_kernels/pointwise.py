"""The kernel that runs every elementwise program, forward and backward.

A block is a tile of groups by 8 lanes; a group is 8 consecutive elements of the result. That is 16 bytes of a 16-bit
type, one byte of a bit mask, and one Philox call of a dropout mask. Coordinates are computed once for each group.

A *folded* launch cuts one dimension into `repeats` equal parts, and each block visits the same place in every part.
An operand that is broadcast along that dimension is then read once, and its gradient is summed in registers.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from .draws import dropout_bits
from .indexing import offset_of, unravel
from .steps import Body, evaluate, tiles_of


@dataclass(frozen=True)
class Operand:
    # What is there: "values"; "bits", 8 to a byte; "draws", made from a seed; or, among outputs, partial "sums".
    content: str
    # How a group lies: "dense", at its own flat index; "rows", contiguous, at a multiple of 8; "uniform", on one
    # element; "scalar", on the only element; "gather", anywhere. The first two count their offsets in groups.
    access: str
    fixed: bool = False  # the same place in every repeat
    over_lanes: bool = False  # one sum for each group
    in_pairs: bool = False  # of a one-byte type: a full block writes two groups at once

    @property
    def in_groups(self) -> bool:
        return self.access in ("dense", "rows")


@dataclass(frozen=True)
class Pointwise(Body):
    """All that the kernel is specialised on."""

    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    groups: int  # in a block
    index_type: tl.dtype
    grouped: bool  # no group straddles two rows
    ragged: bool  # the last block masks single elements
    folded: bool
    inner_fold: int  # the folded dimension, counted from the innermost; -1 if it is the outermost, or none

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.inputs + self.outputs


@triton.jit
def lanes() -> tl.tensor:
    return tl.arange(0, 8)[None, :]


@triton.jit
def locate(strides: tl.tuple, group: tl.tensor, coordinates: tl.tuple, K: tl.constexpr, i: tl.constexpr) -> tl.tensor:
    """Operand i's offset for each group; for each element, if it is gathered."""
    if K.operands[i].access == "dense" or K.operands[i].access == "scalar":
        place = group
    elif K.operands[i].access == "gather" and K.grouped:
        place = offset_of((coordinates[0] * 8 + lanes(),) + coordinates[1:], strides)
    else:
        place = offset_of(coordinates, strides)
    return place


@triton.jit
def read(
    pointer: tl.tensor, place: tl.tensor, whole: tl.tensor, each: tl.tensor, K: tl.constexpr, i: tl.constexpr
) -> tl.tensor:
    """`whole` says which groups exist, and `each` which elements."""
    OPERAND: tl.constexpr = K.operands[i]
    if OPERAND.content == "values":
        if OPERAND.in_groups:
            value = tl.load(pointer + (place * 8 + lanes()), each)
        elif OPERAND.access == "scalar":
            value = tl.load(pointer)
        else:
            value = tl.load(pointer + place, whole if OPERAND.access == "uniform" else each)
    else:
        if OPERAND.in_groups:
            group, lane, exists = place, lanes(), whole
        else:
            group, lane, exists = place >> 3, (place & 7).to(tl.int32), each
        if OPERAND.content == "bits":
            value = tl.load(pointer + group, exists).to(tl.int32) & (1 << lane) != 0
        else:
            value = dropout_bits(tl.load(pointer), group, lane)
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
    elif OPERAND.over_lanes:
        tl.store(pointer + place, tl.sum(value, 1, keep_dims=True), whole)
    elif OPERAND.in_pairs and each.shape[1] == 1:  # only the last block has a mask for each lane
        BLOCK: tl.constexpr = K.groups * 8
        index = tl.program_id(0).to(K.index_type) * BLOCK + tl.arange(0, BLOCK)
        tl.store(pointer + index, tl.reshape(value.to(tl.int8), BLOCK))
    elif OPERAND.in_groups:
        tl.store(pointer + (place * 8 + lanes()), value, each)
    else:
        tl.store(pointer + place, value, each)


@triton.jit
def visit(
    pointers: tl.tuple,
    places: tl.tuple,
    held: tl.tuple,
    numbers: tl.tuple,
    whole: tl.tensor,
    each: tl.tensor,
    K: tl.constexpr,
) -> tl.tuple:
    """Read, evaluate and write one tile. `held` has the fixed operands' values and running sums, and is returned."""
    values = ()
    for i in tl.static_range(len(K.inputs)):
        values = values + (held[i] if K.operands[i].fixed else read(pointers[i], places[i], whole, each, K, i),)
    results = evaluate(values + tiles_of(numbers, K, K.groups, 8), K)
    updated = held[: len(K.inputs)]
    for i in tl.static_range(len(K.inputs), len(K.operands)):
        value = results[i - len(K.inputs)]
        if K.operands[i].content == "sums":
            value = tl.where(each, value, 0)
        if K.operands[i].fixed:
            updated = updated + (held[i] + value,)
        else:
            updated = updated + (held[i],)
            write(pointers[i], places[i], value, whole, each, K, i)
    return updated


@triton.jit
def pointwise(
    pointers: tl.tuple,
    numbers: tl.tuple,
    strides: tl.tuple,
    dividers: tl.tuple,
    count: tl.tensor,
    fold: tl.tuple,
    K: tl.constexpr,
) -> None:
    """`count` is the number of elements in one repeat.

    `fold` is (repeats, advance, limit, hops). A repeat moves each operand by its hop, and the position along the
    folded dimension by `advance`; that must stay under `limit`. The outermost dimension's position is the flat index.
    """
    first = tl.program_id(0).to(K.index_type) * K.groups
    group = first + tl.arange(0, K.groups)[:, None]
    index = group * 8 + lanes()
    coordinates = unravel(group if K.grouped else index, dividers)
    inside = group * 8 < count
    each_inside = index < count if K.ragged else inside

    starts, held = (), ()
    for i in tl.static_range(len(K.operands)):
        starts = starts + (locate(strides[i], group, coordinates, K, i),)
        if not K.operands[i].fixed:
            held = held + (first,)  # only fills the place
        elif i < len(K.inputs):
            held = held + (read(pointers[i], starts[i], inside, each_inside, K, i),)
        else:
            held = held + (tl.full((K.groups, 8), 0, pointers[i].dtype.element_ty),)

    for repeat in range(fold[0] if K.folded else 1):
        left = fold[2] - repeat * fold[1] if K.folded else count
        places = ()
        for i in tl.static_range(len(K.operands)):
            places = places + (starts[i] + repeat * fold[3][i] if K.folded else starts[i],)
        if K.inner_fold >= 0:
            each = each_inside & (coordinates[K.inner_fold] < left)
            held = visit(pointers, places, held, numbers, each, each, K)
        else:
            whole = inside & (group * 8 < left)
            # A mask that can change within a group splits 16-byte accesses, so only the last block gets one.
            if K.ragged and (first + K.groups) * 8 > left:
                held = visit(pointers, places, held, numbers, whole, whole & (index < left), K)
            else:
                held = visit(pointers, places, held, numbers, whole, whole, K)

    for i in tl.static_range(len(K.inputs), len(K.operands)):
        if K.operands[i].fixed:
            write(pointers[i], starts[i], held[i], inside, each_inside, K, i)
