"""Runs staged code on the CPU: each stage as an ordinary task, so that large intermediates stay in cache."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from ..._compat import without_autograd
from ..._ir.lowering import shape_in
from ..._ir.shapes import dense
from ..._ops.reductions import sum_over
from ..stages import Split, Stage
from ..task import Buffer, Runner, Task
from . import cpu


def _prepare_stage(stage: Stage) -> Runner:
    """The CPU's tasks can only sum. The operand of any other fold is written whole, and left to torch."""
    task = stage.task
    others = {i: op for i, op in task.folds.items() if op is not sum_over}
    outputs = list(task.outputs)
    for i in others:
        shape = shape_in(task.shape, task.code.widths[i])
        outputs[i] = Buffer(outputs[i].dtype, shape, dense(shape, task.order))
    run_task = cpu.prepare(replace(task, outputs=outputs))
    if not others:
        return run_task

    def run(tensors: Sequence[Any], numbers: Sequence[Any], *given: Tensor) -> list[Tensor]:
        results = run_task(tensors, numbers)
        for i, op in others.items():
            assert op.formula
            folded = op.formula(results[i], outputs[i].shape, task.outputs[i].shape)
            results[i] = task.outputs[i].allocate(task.device).copy_(folded)
        return results

    return run


def _seen_as(tensor: Tensor, buffer: Buffer) -> Tensor:
    return tensor if tensor.shape == buffer.shape else tensor.as_strided(buffer.shape, buffer.strides)


def prepare(task: Task, split: Split) -> Runner:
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
