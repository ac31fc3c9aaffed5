"""Runs a task with torch operations: the CPU in its own way, and any other device step by step."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._compat import is_view
from ..._ir.lowering import shape_in
from .. import backend
from ..task import Runner, Task
from . import cpu, staged
from .bits import pack, unpack
from .evaluation import by_formulas, fitted


def _whole(task: Task, inputs: dict[int, Tensor], numbers: Sequence[Any], given: Sequence[Tensor]) -> list[Tensor]:
    results: list[Tensor] = []
    taken = {tensor.data_ptr() for tensor in inputs.values()}
    values = by_formulas(task.code, inputs, numbers, task.input_shapes, task.device)
    for value, width, output in zip(values, task.code.widths, task.outputs, strict=True):
        if output.packed:
            results.append(pack(value, output))
            continue
        if task.code.is_staged:
            value = fitted(value, output.shape)
        elif output.shape != (shape := shape_in(task.shape, width)):
            value = value.expand(shape).sum_to_size(output.shape)
        if len(results) < len(given):
            value = given[len(results)].copy_(value)
        elif (value.dtype, value.shape, value.stride()) != output[:3] or value.data_ptr() in taken or is_view(value):
            value = output.allocate(task.device).copy_(value)
        taken.add(value.data_ptr())
        results.append(value)
    return results


def prepare(task: Task) -> Runner:
    if task.device.type == "cpu":
        if not task.code.is_staged:
            return cpu.prepare(task)
        by_stages = staged.prepare(task)
        if by_stages:
            return by_stages

    def run(tensors: Sequence[Any], numbers: Sequence[Any], *given: Tensor) -> list[Tensor]:
        inputs = {slot: unpack(tensors[slot], b) if b.packed else tensors[slot] for slot, b in task.inputs.items()}
        with torch.no_grad(), backend("eager"):  # backward may run on another thread, and dropout's mask asks again
            return _whole(task, inputs, numbers, given)

    return run
