"""The small launch that finishes folds, and does the steps that follow them.

Each block of an earlier launch has left the state of its own part: of a bias's gradient, say, or of a
loss. Here a block takes a few results, merges all of their parts, and evaluates its steps on them. The
order of the parts is fixed, so results repeat bit for bit.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from .folds import empty, load_state, merged, merged_along, store_state
from .indexing import offset_of, unravel
from .steps import Body, evaluate, tiles_of


@dataclass(frozen=True)
class Tile:
    results: int
    parts: int  # of each result, loaded at once
    parts_axis: int  # axis 1 runs along memory
    index_type: tl.dtype


@dataclass(frozen=True)
class Finish(Body):
    """All that the kernel is specialised on."""

    # What each input holds: "values", or the states of a fold. The body reads these numbers of each, in this order.
    contents: tuple[str, ...]
    reads: tuple[tuple[int, int], ...]  # pairs of an input and a number of its state
    tile: Tile


@triton.jit
def offsets(index: tl.tensor, layout: tl.tuple) -> tl.tensor:
    """`layout` is the dividers and the strides of some dimensions."""
    return offset_of(unravel(index, layout[0]), layout[1])


@triton.jit
def results_of_block(block: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return tl.expand_dims(block * TILE.results + tl.arange(0, TILE.results), TILE.parts_axis)


@triton.jit
def merge_parts(
    pointer: tl.tensor,
    geometry: tl.tuple,
    result: tl.tensor,
    exists: tl.tensor,
    share: tl.tensor,
    FOLD: tl.constexpr,
    SHARES: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """`geometry` is the layout of the results, that of each one's parts, and the number of those.

    It takes one of SHARES shares of the parts.
    """
    of_results, of_parts, count = geometry
    start = offsets(result, of_results)
    lanes = tl.expand_dims(tl.arange(0, TILE.parts).to(TILE.index_type), 1 - TILE.parts_axis)
    state = empty(FOLD, (start + lanes).to(pointer.dtype.element_ty))
    for done in range(share * TILE.parts, count, SHARES * TILE.parts):
        part = lanes + done
        state = merged(FOLD, state, load_state(FOLD, pointer, start + offsets(part, of_parts), exists & (part < count)))
    return merged_along(FOLD, state, TILE.parts_axis)


@triton.jit
def read(
    pointer: tl.tensor, geometry: tl.tuple, result: tl.tensor, exists: tl.tensor, K: tl.constexpr, i: tl.constexpr
) -> tl.tuple:
    """A fold's state, or a value by itself."""
    CONTENT: tl.constexpr = K.contents[i]
    TILE: tl.constexpr = K.tile
    if CONTENT == "values":
        state = (tl.load(pointer + offsets(result, geometry), exists),)
    else:
        state = merge_parts(pointer, geometry, result, exists, 0, CONTENT, 1, TILE)
    return state


@triton.jit
def finish(pointers: tl.tuple, numbers: tl.tuple, geometry: tl.tuple, count: tl.tensor, K: tl.constexpr) -> None:
    """The pointers are the inputs, then the outputs. The `geometry` of each is a layout, unless it is a fold."""
    TILE: tl.constexpr = K.tile
    result = results_of_block(tl.program_id(0).to(TILE.index_type), TILE)
    exists = result < count
    states = ()
    for i in tl.static_range(len(K.contents)):
        states = states + (read(pointers[i], geometry[i], result, exists, K, i),)

    values = ()
    for i in tl.static_range(len(K.reads)):
        values = values + (states[K.reads[i][0]][K.reads[i][1]],)
    values = evaluate(values + tiles_of(numbers, K, 1, 1), K)
    for i in tl.static_range(len(K.contents), len(pointers)):
        tl.store(pointers[i] + offsets(result, geometry[i]), values[i - len(K.contents)], exists)


@triton.jit
def shorten(
    parts: tl.tensor,
    fewer: tl.tensor,
    geometry: tl.tuple,
    FOLD: tl.constexpr,
    SHARES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """For a result with too many parts for one block. SHARES blocks each merge a share, and write it."""
    block = tl.program_id(0).to(TILE.index_type)
    result = results_of_block(block // SHARES, TILE)
    exists = result >= 0
    state = merge_parts(parts, geometry, result, exists, block % SHARES, FOLD, SHARES, TILE)
    store_state(fewer, result * SHARES + block % SHARES, state, exists)
