"""Runs a task as several launches, one for each of its stages.

A pass is a launch of the pointwise or the row kernel, which leaves its folds in parts. A finish merges
those. All is planned here, so a repeated call only allocates and launches.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._compat import quick_allocator
from ..._ir.dtypes import HALVES
from ..._ir.graph import Graph, picker, reachable
from ..._ir.shapes import expanded
from ..._ops.reductions import centre_over, variance_over
from ..stages import Chunking, LongestRows, Split, Stage, short_form, split
from ..task import Launcher, Sizer, Task
from . import pointwise, row_tiling, rows
from .launcher import unfinished
from .precision import shortened
from .steps import unroll
from .sums import Dimensions, Epilogue, Operand, finishing


@dataclass
class Tuning:
    """Chosen once. Nothing is tuned at run time."""

    # A reduction over other dimensions than the last runs on the row kernel, if it has no more elements than this:
    longest_row: int = 2048
    longest_strided_row: int = 256  # where they are not neighbours in memory


TUNING = Tuning()
_IN_THE_STATE = {centre_over: 1, variance_over: 2}  # which number of its fold's state a value is; otherwise the first
Step = Callable[[list[Any], Sequence[Any]], object]  # a stage at certain sizes. It takes the slots and the numbers.


class _Size(NamedTuple):
    """A number that either stays as it is, or grows with the task."""

    value: int
    of_task: int = 0  # the task's elements at that value, if it grows

    def at(self, elements: int) -> int:
        return self.value * elements // self.of_task if self.of_task else self.value


class _Folded(NamedTuple):
    """Where a finish finds a folded value."""

    slot: int  # of the parts
    number: int  # in each part's state


class _Scratch(NamedTuple):
    """What the stages allocate and leave for each other at certain sizes, by slot."""

    allocators: dict[int, Callable[[], Tensor]]
    parts: dict[int, Operand]


StageSizer = Callable[[int, _Scratch], Step | None]  # takes the elements of the stage's domain


def chunking() -> Chunking:
    return Chunking(row_tiling.TUNING.widest, row_tiling.TUNING.chunk)


def _short_steps(task: Task) -> set[int]:
    """The positions that may take their short kernel, going by the results and not by what is saved."""
    code, count = task.code, len(task.outputs) - task.extras
    results, dtypes = code.results[:count], tuple(output.dtype for output in task.outputs[:count])
    own = Graph(code.instructions).extract(results, is_exact=code.is_exact)
    found = shortened(own, dtypes)
    moved = reachable([each.operands for each in code.instructions], results)
    short = {old for old, new in moved.items() if new in found}
    # A slope's product with a 16-bit gradient goes on into sums here. Torch would first round it to 16 bits.
    if task.is_derived and all(dtype in HALVES for dtype in dtypes):
        slopes = (position for position, each in enumerate(code.instructions) if each.op.name.endswith("_slope"))
        short.update(position for position in slopes if code.instructions[position].dtype == torch.float32)
    return short


def _split(task: Task) -> Split | None:
    instructions = task.code.instructions
    short = {
        position: instructions[position]._replace(op=short_form(instructions[position].op))
        for position in _short_steps(task)
        if instructions[position].op.short_kernel
    }
    code = Graph(instructions).extract(task.code.results, short, is_exact=task.code.is_exact)
    return split(replace(task, code=code), chunking(), LongestRows(TUNING.longest_row, TUNING.longest_strided_row))


def _with_shared_moments(stage: Stage, folded: dict[int, _Folded]) -> Stage:
    """A mean and a variance of one value are one fold. Notes where each of the stage's folds is then found."""
    task = stage.task
    kept: dict[object, int] = {}  # the numbers of the outputs that remain
    for i, slot in enumerate(stage.writes):
        op = task.folds.get(i)
        first = kept.setdefault((task.code.results[i], task.outputs[i]) if op in _IN_THE_STATE else i, i)
        if op:
            folded[slot] = _Folded(stage.writes[first], _IN_THE_STATE.get(op, 0))
    outputs = list(kept.values())
    results = [task.code.results[i] for i in outputs]
    task = replace(
        task,
        code=Graph(task.code.instructions).extract(results, is_exact=task.code.is_exact),
        outputs=[task.outputs[i] for i in outputs],
        folds={new: task.folds[old] for new, old in enumerate(outputs) if old in task.folds},
    )
    return stage._replace(task=task, writes=[stage.writes[i] for i in outputs])


def _prepare_pass(stage: Stage) -> StageSizer | None:
    task = stage.task
    sizer = rows.prepare(task, in_chunks=stage.in_chunks) if task.code.by_rows else pointwise.prepare(task)
    if sizer is None:
        return None
    pick_written = picker(stage.writes)

    def size(elements: int, scratch: _Scratch) -> Step | None:
        launcher = sizer(elements)
        if launcher is None:
            return None
        if task.folds:
            launcher, folds = unfinished(launcher)
            for result, allocate, finisher in folds:
                scratch.allocators[stage.writes[result]] = allocate
                scratch.parts[stage.writes[result]] = finisher.parts
        return lambda slots, numbers: launcher((), slots, numbers, *pick_written(slots))

    return size


def _prepare_finish(stage: Stage, folded: dict[int, _Folded]) -> StageSizer:
    task = stage.task
    unrolled = unroll(task.code, tuple(output.dtype for output in task.outputs))
    sources = [folded.get(read.detail, _Folded(read.detail, 0)) for read in unrolled.reads]
    slots = list(dict.fromkeys(source.slot for source in sources))
    reads = tuple((slots.index(source.slot), source.number) for source in sources)
    epilogue = Epilogue(unrolled.body, reads, unrolled.number_types)
    plain = {}
    for slot, buffer in (*task.inputs.items(), *zip(stage.writes, task.outputs, strict=True)):
        strides = expanded(buffer.shape, buffer.strides, len(task.shape))
        plain[slot] = Operand(buffer.dtype, Dimensions.of(task.shape, strides, task.order))
    pick_pointers = picker([*slots, *stage.writes])
    constants, pick_numbers = unrolled.constants, unrolled.pick_numbers

    @lru_cache(maxsize=256)
    def step_for(elements: int, *parts: Operand | None) -> Step:
        def resized(slot: int) -> Operand:
            *inner, _ = plain[slot].results.sizes
            sizes = (*inner, elements // math.prod(inner))
            return plain[slot]._replace(results=plain[slot].results._replace(sizes=sizes))

        inputs = [own or resized(slot) for slot, own in zip(slots, parts, strict=True)]
        launch = finishing(inputs, [resized(slot) for slot in stage.writes], epilogue, task.device)
        return lambda slots, numbers: launch(pick_pointers(slots), pick_numbers((*constants, *numbers)))

    return lambda elements, scratch: step_for(elements, *map(scratch.parts.get, slots))


def _grows_outermost(small: Task, large: Task) -> bool:
    """Whether the two differ only as a kernel's sizer allows: in their outermost dimensions."""
    grown = [small.shape[dim] != large.shape[dim] for dim in small.order if small.shape[dim] != 1]
    return small.code is large.code and small.order == large.order and grown == sorted(grown)


def _are_alike(small: Split, large: Split) -> bool:
    """They differ if a leading size happens to equal another size, so that two stages have become one."""
    if len(small.stages) != len(large.stages):
        return False
    pairs = zip(small.stages, large.stages, strict=True)
    return all(a.writes == b.writes and _grows_outermost(a.task, b.task) for a, b in pairs)


def _run(
    scratch: Sequence[Callable[[], Tensor | None]],
    counts: Sequence[int],
    steps: Sequence[Step],
    allocators: Sequence[Callable[[], Tensor]],
    tensors: Sequence[Any],
    numbers: Sequence[Any],
    *given: Tensor,
) -> list[Tensor]:
    results = [*given]
    for allocate in allocators[len(given) :]:
        results.append(allocate())
    slots = [*tensors, *results]
    for allocate_scratch in scratch:
        slots.append(allocate_scratch())
    numbers = (*counts, *numbers)
    for step in steps:
        step(slots, numbers)
    return results


def _nothing() -> None:
    """Stands for the allocator of a variance that shares its parts with a mean."""


def prepare(task: Task, larger: Task | None) -> Sizer | None:
    """`larger` is the same task with larger leading sizes, if it has any. It shows what grows with those."""
    own = _split(task)
    if own is None:
        return None
    other = _split(larger) if larger else None
    is_resizable = other is not None and _are_alike(own, other)
    grown = other if other and is_resizable else own
    total = math.prod(task.shape)

    def size_of(value: int, when_grown: int) -> _Size:
        return _Size(value, total if when_grown != value else 0)

    folded: dict[int, _Folded] = {}
    sizers: list[tuple[StageSizer, _Size]] = []
    for stage, grown_stage in zip(own.stages, grown.stages, strict=True):
        if stage.is_finish:
            sizer: StageSizer | None = _prepare_finish(stage, folded)
        else:
            sizer = _prepare_pass(_with_shared_moments(stage, folded))
        if sizer is None:
            return None
        sizers.append((sizer, size_of(math.prod(stage.task.shape), math.prod(grown_stage.task.shape))))
    counts = list(map(size_of, own.counts, grown.counts))
    stored = {
        slot: size_of(math.prod(own.buffers[slot].shape), math.prod(grown.buffers[slot].shape))
        for slot in own.scratch
        if slot not in folded
    }

    def size(elements: int) -> Launcher | None:
        if elements != total and not is_resizable:
            return None
        scratch = _Scratch({}, {})
        for slot, length in stored.items():  # a kernel gets only the address, so the shape does not matter
            dtype = own.buffers[slot].dtype
            scratch.allocators[slot] = quick_allocator((length.at(elements),), (1,), dtype, task.device)
        steps = []
        for size_stage, domain in sizers:
            step = size_stage(domain.at(elements), scratch)
            if step is None:
                return None
            steps.append(step)
        allocators = [scratch.allocators.get(slot, _nothing) for slot in own.scratch]
        return partial(_run, allocators, [count.at(elements) for count in counts], steps)

    return size
