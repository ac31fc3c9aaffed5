"""Runs staged code on the CPU: each stage as an ordinary task, so that large intermediates stay in cache."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..._compat import without_autograd
from ..._ir.graph import Code, Graph, Node
from ..._ir.shapes import dense
from ..._ops.reductions import centre_over, max_over, mean_over, repeated, variance_over
from ..._ops.selection import maximum
from .. import stages
from ..task import Buffer, Runner, Task
from . import cpu


def _with_moments_as_sums(code: Code) -> Code:
    """Two rounds of sums are several times faster here than torch's `var`, which is not vectorised."""

    def by_sums(graph: Graph, position: int, operands: list[Node]) -> Node:
        each = code.instructions[position]
        if each.op not in (centre_over, variance_over):
            return graph.copy(each, operands)
        (x,), over = operands, each.detail
        # A large mean is off by its rounding. So it only serves as a shift, and the mean of what is left corrects it.
        shift = mean_over(x, detail=over)
        shifted = x - repeated(shift, over)
        rest = mean_over(shifted, detail=over)
        if each.op is centre_over:
            return shift + rest
        squares = mean_over((shifted * shifted).to(torch.float64), detail=over)  # their sum may overflow float32
        return maximum(squares.to(x.dtype) - rest * rest, 0)

    return code.rebuilt(by_sums)


def _prepare_stage(stage: stages.Stage) -> Runner:
    """The CPU's tasks can only sum. The operand of a maximum is written whole, and left to torch."""
    task = stage.task
    maxima = [i for i, op in task.folds.items() if op is max_over]
    outputs = list(task.outputs)
    for i in maxima:
        outputs[i] = Buffer(outputs[i].dtype, task.shape, dense(task.shape, task.order))
    run_task = cpu.prepare(replace(task, outputs=outputs))
    if not maxima:
        return run_task

    def run(tensors: Sequence[Any], numbers: Sequence[Any], *given: Tensor) -> list[Tensor]:
        assert max_over.formula
        results = run_task(tensors, numbers)
        for i in maxima:
            largest = max_over.formula(results[i], task.shape, task.outputs[i].shape)
            results[i] = task.outputs[i].allocate(task.device).copy_(largest)
        return results

    return run


def _seen_as(tensor: Tensor, buffer: Buffer) -> Tensor:
    return tensor if tensor.shape == buffer.shape else tensor.as_strided(buffer.shape, buffer.strides)


def prepare(task: Task) -> Runner | None:
    """None, if the task cannot be split."""
    split = stages.split(replace(task, code=_with_moments_as_sums(task.code)))
    if split is None:
        return None
    runners = [(_prepare_stage(stage), stage.writes) for stage in split.stages]
    outputs = dict(enumerate(task.outputs, len(task.input_shapes)))

    def run(tensors: Sequence[Any], numbers: Sequence[Any], *given: Tensor) -> list[Tensor]:
        with without_autograd():
            slots: list[Any] = [None] * split.scratch.stop
            for slot in task.inputs:
                slots[slot] = _seen_as(tensors[slot], split.buffers[slot])
            numbers = [*split.counts, *numbers]
            for run_stage, writes in runners:
                for slot, written in zip(writes, run_stage(slots, numbers), strict=True):
                    slots[slot] = written
            for slot, buffer in outputs.items():
                if slots[slot].shape != buffer.shape:  # in place, since a result of a Function must be no view
                    slots[slot].as_strided_(buffer.shape, buffer.strides)
            results = [slots[slot] for slot in outputs]
            return [*map(Tensor.copy_, given, results), *results[len(given) :]]

    return run
