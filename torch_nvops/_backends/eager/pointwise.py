"""Runs a task with torch operations. On the CPU it works block by block, so that intermediates stay in cache."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._compat import is_view
from ..._ir.dtypes import computed_in
from ..._ir.lowering import shape_in
from ..._ir.shapes import coalesce, expanded
from ..._ops.selection import where
from .. import backend
from ..task import Buffer, Runner, Task
from .bits import pack, unpack
from .evaluation import Evaluation
from .pages import on_huge_pages

BLOCK = 2**17


def _blocks(view: Tensor, sizes: Sequence[int], block: int) -> Iterator[Tensor]:
    """Parts of at most `block` rows of a tensor whose rows broadcast to `sizes`. Every such tensor is cut alike."""
    cut = next(d for d in range(len(sizes)) if math.prod(sizes[d + 1 :]) <= block)
    rows = block // math.prod(sizes[cut + 1 :])
    for index in itertools.product(*map(range, sizes[:cut])):
        part = view[tuple(i % n for i, n in zip(index, view.shape, strict=False))]
        yield from part.split(rows) if len(part) > 1 else itertools.repeat(part, -(-sizes[cut] // rows))


def _select(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`torch.where` without its branch, which a random mask mispredicts."""
    if a.dtype != torch.float32:
        return torch.where(condition, a, b)
    a, b = a.view(torch.int32), b.view(torch.int32)
    return ((a ^ b) * condition.view(torch.uint8).int()).bitwise_xor_(b).view(torch.float32)


def _in_blocks(task: Task, evaluation: Evaluation, targets: list[Tensor], block: int) -> None:
    tensors = [*evaluation.leaves.values(), *targets]
    sizes, strides = coalesce(task.shape, task.order, [expanded(t.shape, t.stride(), len(task.shape)) for t in tensors])

    def view_of(tensor: Tensor, own: list[int]) -> Tensor:
        shape = [n if stride else 1 for n, stride in zip(sizes, own, strict=True)][::-1]
        if task.code.by_rows:
            return tensor.as_strided(
                [*shape, *(tensor.shape[-1:] or [1])], [*own[::-1], *(tensor.stride()[-1:] or [1])]
            )
        return tensor.as_strided(shape, own[::-1])

    views = [*map(view_of, tensors, strides)]
    views.insert(len(evaluation.leaves), torch.empty((), device="cpu").expand(sizes[::-1]))  # gives each block's shape
    summed, reads = [task.is_summed(output) for output in task.outputs], len(evaluation.leaves)
    for parts in zip(*(_blocks(view, sizes[::-1], block) for view in views), strict=True):
        values = evaluation.run(dict(zip(evaluation.leaves, parts, strict=False)), {where: _select})
        for value, target, is_sum in zip(values, parts[reads + 1 :], summed, strict=True):
            if is_sum:
                width = target.shape[-1:] if task.code.by_rows else ()
                target += value.expand(*parts[reads].shape, *width).sum_to_size(target.shape)
            else:
                target.copy_(value)


def _working(task: Task, output: Buffer) -> Tensor:
    """Where the blocks of an output go."""
    if task.is_summed(output):
        return output._replace(dtype=computed_in(output.dtype)).allocate(task.device).zero_()
    return on_huge_pages(output._replace(packed=False).allocate(task.device))


def _whole(task: Task, evaluation: Evaluation, given: Sequence[Tensor]) -> list[Tensor]:
    results: list[Tensor] = []
    taken = {tensor.data_ptr() for tensor in evaluation.leaves.values()}
    for value, width, output in zip(evaluation.whole(), task.code.widths, task.outputs, strict=True):
        if output.packed:
            results.append(pack(value, output))
            continue
        if output.shape != (shape := shape_in(task.shape, width)):
            value = value.expand(shape).sum_to_size(output.shape)
        if len(results) < len(given):
            value = given[len(results)].copy_(value)
        elif (value.dtype, value.shape, value.stride()) != output[:3] or value.data_ptr() in taken or is_view(value):
            value = output.allocate(task.device).copy_(value)
        taken.add(value.data_ptr())
        results.append(value)
    return results


def prepare(task: Task) -> Runner:
    computed = [each.op for each in task.code.instructions if each.operands]
    one_pass = len(computed) == 1 and computed[0].is_one_pass
    block = -(-BLOCK // max(1, *(each.width for each in task.code.instructions)))
    blocked = task.device.type == "cpu" and math.prod(task.shape) > block

    def run(tensors: Sequence[Any], numbers: Sequence[Any], *given: Tensor) -> list[Tensor]:
        inputs = {slot: unpack(tensors[slot], b) if b.packed else tensors[slot] for slot, b in task.inputs.items()}
        with torch.no_grad(), backend("eager"):  # backward may run on another thread, and dropout's mask asks again
            evaluation = Evaluation(task.code, inputs, numbers, task.input_shapes, task.device)
            if not blocked or (one_pass and not given):
                return _whole(task, evaluation, given)
            targets = [*given, *(_working(task, output) for output in task.outputs[len(given) :])]
            _in_blocks(task, evaluation, targets, block)
            return [pack(t, b) if b.packed else t.to(b.dtype) for t, b in zip(targets, task.outputs, strict=True)]

    return run
