"""Runs a task as one launch of the pointwise kernel.

The program and its tensors decide the size of a block, and `tiling.py` chooses a walk for tiles of
that size. The kernel is specialised on the walk's tiling but not on its sizes, so it also serves the
tasks that differ only in their outermost size, for as long as they would choose the same.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

import torch

from ..._caching import cached_method, plan_cache
from ..._ir.dtypes import computed_in
from ..._ir.graph import Code
from ..._ir.shapes import Strides, dense, expanded, reach
from ..._ops.reductions import centre_over, max_over, sum_over, variance_over
from ...triton_kernels.pointwise import Operand, Pointwise, pointwise
from ..task import Buffer, Launcher, Sizer, Task
from .blocks import GROUP, WARP, ceil_div, multiprocessors, power_below
from .blocks import TUNING as BLOCKS
from .launch import TRITON_TYPES, Pointer, index_type, served_counts
from .launcher import Grid, Specialised, load_run
from .operands import Input, input_of, merged_dimensions, places_of
from .partials import Partials, partial_sums
from .registers import Fitted, fit
from .steps import unroll
from .tiling import Problem, Use, Walks
from .walk import BATCH, COLUMNS, ROWS, Walk, crosswise


@dataclass
class Tuning:
    """Chosen once, from the benchmark's sweep. Nothing is tuned at run time."""

    warps: int = 4
    bytes_per_thread: int = 32  # of the widest operand


TUNING = Tuning()
_FOLDS = {sum_over: "sum", max_over: "max", centre_over: "moments", variance_over: "moments"}
_MOST_BY_LANE = 4  # with more, as in a group norm's backward, too few blocks would fit an SM
_NEAR = 64  # elements. What changes within so few is read for each lane.
_NEGLIGIBLE = 64  # an input that is so many times smaller than the task
_WITH_COORDINATES = ("aligned", "uniform", "gather")  # the accesses that need those of the columns


class Within(NamedTuple):
    """Where an operand lies, if it is only a piece of one of the call's tensors."""

    place: int  # of that tensor, in `[*results, *tensors]`
    offset: int  # in elements


class _Block(NamedTuple):
    warps: int
    elements: int


def _count_by_lane(task: Task, small: Sequence[Buffer]) -> int:
    """Those that differ from lane to lane. All along a loop, each holds a register for each of a thread's elements."""
    steps = dense(task.shape, task.order)
    near = [dim for dim, step in enumerate(steps) if step < _NEAR]
    strides = [expanded(each.shape, each.strides, len(task.shape)) for each in small]
    return sum(any(own[dim] for dim in near) for own in strides)


def _usual_elements(task: Task, inputs: Sequence[Input]) -> int:
    """For each thread, from the types of the tensors."""
    buffers = [*(each.buffer for each in inputs), *task.outputs]
    whole = [each for each in buffers if math.prod(each.shape) == math.prod(task.shape)]
    widest = max((each.dtype.itemsize for each in whole), default=1)
    if widest == 8:  # one access, since float64's formulas are long
        return 2
    if any(output.dtype.itemsize == 1 and not output.packed for output in task.outputs):
        return 2 * GROUP  # a one-byte type needs so many for a wide access
    elements = TUNING.bytes_per_thread // max(widest, 2)
    if _count_by_lane(task, [each for each in buffers if each not in whole]) > _MOST_BY_LANE:
        return min(elements, GROUP)
    shaped = [each for each in inputs if each.buffer.shape]
    is_a_fill = bool(shaped) and all(each.is_index for each in shaped)
    return 2 * elements if is_a_fill else elements  # it reads nothing, so moves as many bytes with twice the elements


def _block(task: Task, inputs: Sequence[Input], most_per_thread: int) -> _Block:
    """A block that takes one tile is small, however many tensors there are."""
    in_memory = [each.buffer for each in inputs if not each.is_index]
    written = [computed_in(each.dtype) if task.is_summed(each) else each.dtype for each in task.outputs]
    scalar_bytes = sum(each.dtype.itemsize for each in in_memory if not each.shape)
    elements = math.prod(task.shape)  # a norm's statistics and weights hardly count beside these
    element_bytes = sum(each.dtype.itemsize for each in in_memory if math.prod(each.shape) * _NEGLIGIBLE > elements)
    element_bytes += sum(dtype.itemsize for dtype in written)

    in_one_warp = power_below((BLOCKS.small_bytes // WARP - scalar_bytes) // element_bytes)
    per_thread = min(_usual_elements(task, inputs), most_per_thread, in_one_warp)
    warp_bytes = WARP * (scalar_bytes + element_bytes * per_thread)
    warps = min(TUNING.warps, power_below(BLOCKS.small_bytes // warp_bytes))
    return _Block(warps, WARP * warps * per_thread)


def _problem(task: Task, inputs: Sequence[Input], block: _Block, fitted: Fitted) -> Problem:
    sizes, strides = merged_dimensions(task, [*(each.buffer for each in inputs), *task.outputs])
    uses = []
    for each, own in zip(inputs, strides, strict=False):
        content = "index" if each.is_index else "bits" if each.buffer.packed else "values"
        uses.append(Use(own, each.buffer.dtype, content))
    for i, (output, own) in enumerate(zip(task.outputs, strides[len(inputs) :], strict=True)):
        if task.is_summed(output):
            fold = _FOLDS[task.folds.get(i, sum_over)]
            uses.append(Use(own, computed_in(output.dtype), "sums", True, fold, is_staged=i in task.folds))
        else:
            uses.append(Use(own, output.dtype, "bits" if output.packed else "values", is_output=True))

    for i, use in enumerate(uses):
        if use.content == "values":
            uses[i] = use._replace(crosswise=crosswise(sizes, use.strides))

    # A long program may take twice the registers of another.
    resident_threads = BLOCKS.resident_threads // (2 if fitted.is_long else 1)
    wave = multiprocessors(task.device) * max(resident_threads // (WARP * block.warps), 1)
    return Problem(sizes, tuple(uses), block.elements // GROUP, wave)


def _operand(walk: Walk, use: Use) -> Operand:
    """How it lies in this walk."""
    fixed = walk.is_broadcast(use.strides, walk.tiling.loops_along)
    if use.is_sum:
        summed_over = walk.is_broadcast(use.strides, COLUMNS), walk.is_broadcast(use.strides, ROWS)
        return Operand("sums", "dense", fixed, summed_over, use.fold)
    access = "scalar" if _is_scalar(use) else walk.access(use.strides).name
    if not use.is_output:
        return Operand(use.content, access, fixed)
    is_bytes = use.content == "values" and use.dtype.itemsize == 1
    return Operand(use.content, access, in_pairs=is_bytes and access == "dense" and not walk.tiling.loops)


def _is_scalar(use: Use) -> bool:
    return use.content == "values" and not any(use.strides)


def _strides(walk: Walk, use: Use) -> Strides:
    """Those that the kernel takes for it."""
    if use.is_sum:
        return walk.strides_of(walk.partials(use.strides))
    return () if _is_scalar(use) else walk.access(use.strides).strides


def _pointer(buffer: Buffer) -> Pointer:
    # Known alignment would make Triton gather a mask's bytes across threads, to widen a store that hardly counts.
    return Pointer(torch.uint8, aligned=False) if buffer.packed else Pointer(buffer.dtype, buffer.aligned)


@plan_cache
def _fitted(code: Code, dtypes: tuple[torch.dtype, ...], varies: tuple[bool, ...]) -> Fitted:
    return fit(unroll(code, dtypes).body, varies)


class _Prepared:
    """The kernel for a task, and its grids for other outermost sizes."""

    def __init__(self, task: Task, within: Sequence[Within]) -> None:
        dtypes = tuple(output.dtype for output in task.outputs)
        unrolled = unroll(task.code, dtypes)
        inputs = [input_of(task, read) for read in unrolled.reads]
        fitted = _fitted(task.code, dtypes, varies=tuple(each.buffer.shape != () for each in inputs))
        self._task = task
        self._block = _block(task, inputs, fitted.elements)

        problem = _problem(task, inputs, self._block, fitted)
        elements = math.prod(problem.sizes)
        self._uses = problem.uses
        self._first_output = len(inputs)
        self._walks = Walks(problem)
        walk = self._walks.of(elements)

        # What the kernel is compiled for. Another size must agree in all of it.
        self._tiling = walk.tiling
        self._ragged = walk.ragged(elements)
        self._summed_later = list(self._unfinished(walk))
        offsets = [reach(problem.sizes, use.strides) for use in self._uses]
        self._largest_offset = max(elements, *offsets, *(each.offset for each in within))
        self._index_type = self._index_type_of(walk)
        self._served = served_counts(elements, self._largest_offset)

        operands = tuple(_operand(walk, use) for use in self._uses)
        has_coordinates = any(each.access in _WITH_COORDINATES for each in operands)
        self._in_pairs = any(each.in_pairs for each in operands)
        self._strides = tuple(_strides(walk, use) for use in self._uses)
        self._dividers = walk.column_dividers() if has_coordinates else ()
        self._partial_sums = lru_cache(maxsize=256)(partial(partial_sums, task))
        self._grid_of = cached_method(self._make_grid)

        pointers = self._pointers(inputs)
        places = places_of(task, inputs)
        pieces = [within[place] for place in places] if within else []
        units = [16 // each.dtype.itemsize if each.aligned else 1 for each in pointers] if within else []
        self._starts = tuple(piece.offset // unit for piece, unit in zip(pieces, units, strict=True))

        constant = Pointwise(
            **vars(fitted.body),
            inputs=operands[: len(inputs)],
            outputs=operands[len(inputs) :],
            width=walk.tiling.width,
            height=walk.tiling.height,
            index_type=TRITON_TYPES[self._index_type],
            grouped=walk.grouped or not has_coordinates,
            ragged="end" if self._in_pairs else self._ragged,
            has_rows=bool(walk.tiling.rows),
            start_units=tuple(units),
            loops_along=walk.tiling.loops_along,
        )
        resident = 1 if fitted.is_long else None
        kernel = Specialised(pointwise, constant, pointers, self._index_type, self._block.warps, resident)
        example = self._grid_of(walk)
        assert example
        self._run = load_run(task, kernel, unrolled, [piece.place for piece in pieces] or places, example)

    def _pointers(self, inputs: Sequence[Input]) -> list[Pointer]:
        pointers = [Pointer(torch.uint8, aligned=False) if each.is_index else _pointer(each.buffer) for each in inputs]
        for i, output in enumerate(self._task.outputs, len(inputs)):
            pointers.append(Pointer(self._uses[i].dtype) if i in self._summed_later else _pointer(output))
        return pointers

    def _index_type_of(self, walk: Walk) -> torch.dtype:
        return index_type(max(self._largest_offset, walk.padded if walk.tiling.loops else 0))

    def _unfinished(self, walk: Walk) -> dict[int, Partials]:
        """The sums that need another launch, by operand. The kernel writes the others straight into their results."""
        sums = {i: walk.partials(use.strides) for i, use in enumerate(self._uses) if use.is_sum}
        return {i: partials for i, partials in sums.items() if self._uses[i].is_staged or not partials.is_result}

    def _make_grid(self, walk: Walk) -> Grid | None:
        """For the walk's own size. None, if it needs another kernel."""
        unfinished = self._unfinished(walk)
        is_same_kernel = (
            walk.tiling == self._tiling
            and self._index_type_of(walk) == self._index_type
            and list(unfinished) == self._summed_later
        )
        if not is_same_kernel:
            return None
        strides = list(self._strides)
        sums = []
        for i, partials in unfinished.items():
            strides[i] = walk.strides_of(partials)
            sums.append(self._partial_sums(i - self._first_output, partials, self._uses[i].fold))
        count = walk.elements // walk.lengths[BATCH]
        integers = tuple(strides), self._dividers, count, walk.rows_argument(), walk.loop_argument(), self._starts
        return Grid(walk.all_blocks, integers, sums)

    def size_plain(self, elements: int) -> Launcher | None:
        """The common case, which needs no walk."""
        ragged = "end" if elements % GROUP else "nowhere"
        if elements not in self._served or (ragged != self._ragged and not self._in_pairs):
            return None
        if not self._walks.is_always_plain and self._walks.of(elements).tiling != self._tiling:
            return None
        blocks = ceil_div(elements, self._block.elements)
        return partial(self._run, blocks, (self._strides, self._dividers, elements, (), (), self._starts), ())

    def size_looping(self, elements: int) -> Launcher | None:
        walk = self._walks.of(elements)
        if elements not in self._served or walk.ragged(elements) != self._ragged:
            return None
        grid = self._grid_of(walk)
        if grid is None:
            return None
        # The walk may be a little larger than the task. Only the count tells the kernel where to stop.
        strides, dividers, _, *others = grid.integers
        count = elements // walk.lengths[BATCH]
        return partial(self._run, grid.blocks, (strides, dividers, count, *others), grid.sums)

    @property
    def sizer(self) -> Sizer:
        return self.size_looping if self._tiling.loops else self.size_plain


def prepare(task: Task, within: Sequence[Within] = ()) -> Sizer:
    """`within` is for a task whose operands are pieces: it has its outputs, then its inputs by slot."""
    return _Prepared(task, within).sizer
