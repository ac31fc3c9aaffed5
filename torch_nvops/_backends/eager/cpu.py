"""Runs a task on the CPU, block by block, so that intermediates stay in cache."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ..._compat import without_autograd
from ..._ir.dtypes import computed_in
from ..._ir.graph import Code, Instruction, picker
from ..._ir.op import TENSOR, Kind
from ..._ir.shapes import Shape, Strides, coalesce, dense, expanded
from .. import backend
from ..task import Buffer, Runner, Task
from .bits import pack, unpack
from .calls import Calls, parts_of
from .evaluation import source
from .noise import MAKERS, Box
from .pages import with_huge_pages
from .passes import for_the_cpu

BLOCK = 2**18  # elements for each two threads. Smaller blocks fit a nearer cache, but lose more to Python.
TABLES_FROM = 2**17  # elements; fewer would not repay making a table

Makers = dict[int, Callable[[Box], Tensor]]  # by place among the inputs
Reader = Callable[[Sequence[Any], Sequence[Any]], tuple[Sequence[Tensor], Makers]]


def _blocks(view: Tensor, sizes: Sequence[int], block: int) -> Iterator[Tensor]:
    """Parts of at most `block` rows of a tensor whose rows broadcast to `sizes`. Every such tensor is cut alike."""
    cut = next(d for d in range(len(sizes)) if math.prod(sizes[d + 1 :]) <= block)
    rows = block // math.prod(sizes[cut + 1 :])
    for index in itertools.product(*map(range, sizes[:cut])):
        part = view[tuple(i % n for i, n in zip(index, view.shape, strict=False))]
        yield from part.split(rows) if len(part) > 1 else itertools.repeat(part, -(-sizes[cut] // rows))


def _merged(task: Task, buffers: Sequence[Buffer]) -> tuple[list[int], list[tuple[Shape, Strides]]]:
    """The domain in as few dimensions as can be, outermost first, and each buffer's shape and strides there."""
    rank = len(task.shape)
    strides = [expanded(each.shape, each.strides, rank) for each in buffers]
    spans = [expanded(each.shape, dense(task.shape, task.order)[rank - len(each.shape) :], rank) for each in buffers]
    sizes, merged = coalesce(task.shape, task.order, strides + spans)
    layouts = []
    for buffer, own, span in zip(buffers, merged, merged[len(buffers) :], strict=False):
        shape, steps = [n if varies else 1 for n, varies in zip(sizes, span, strict=True)][::-1], own[::-1]
        if task.code.by_rows:
            shape, steps = [*shape, *(buffer.shape[-1:] or [1])], [*steps, *(buffer.strides[-1:] or [1])]
        layouts.append((tuple(shape), tuple(steps)))
    return sizes[::-1], layouts


def _are_usual(task: Task, inputs: Sequence[Buffer], targets: Sequence[Buffer]) -> bool:
    """Whether the calls can take the tensors as they are, with no views."""
    is_row_major = all(each.shape and each.strides == dense(each.shape) for each in (*inputs, *targets))
    return is_row_major and all(len(each.shape) == len(task.shape) or task.is_summed(each) for each in targets)


def _made(parts: Sequence[Tensor], makers: Makers) -> list[Tensor]:
    """The parts, with values in the place of those that only say which indices they cover."""
    made = list(parts)
    for place, make in makers.items():
        part = parts[place]
        made[place] = make(Box(int(part.storage_offset()), tuple(part.shape), part.stride()))
    return made


def _run_blocks(
    calls: Calls, views: list[Tensor], makers: Makers, rest: list[Any], sizes: Sequence[int], block: int
) -> None:
    """Blocks of one shape share their temporaries."""
    by_length: dict[int, list[Any]] = {}
    for parts in zip(*(_blocks(view, sizes, block) for view in views), strict=True):
        registers = by_length.setdefault(max(map(len, parts)), [*parts, *rest])
        registers[: len(parts)] = _made(parts, makers) if makers else parts
        calls.run(registers)


def _reader(task: Task, code: Code) -> tuple[list[Buffer], Reader]:
    """The code's inputs, and what gets them from a call's tensors and numbers. Bits are unpacked.

    An index or noise is made block by block. Until then it is a meta tensor, which is cut like the others: a part's
    offset and strides then say which indices it has.
    """
    leaves = [code.instructions[position] for position in parts_of(code).inputs]
    buffers = [
        Buffer(each.dtype, shape := task.noise_shape(each), dense(shape))
        if each.op.kind is Kind.RANDOM
        else task.inputs[each.detail]
        for each in leaves
    ]
    if all(each.op is TENSOR for each in leaves):
        pick = picker([each.detail for each in leaves])
        return buffers, lambda tensors, _: (pick(tensors), {})

    def read(tensors: Sequence[Any], numbers: Sequence[Any]) -> tuple[list[Tensor], Makers]:
        def value_of(instruction: Instruction) -> Any:
            return source(code, instruction, tensors, numbers, task.input_shapes, task.device)

        found: list[Tensor] = []
        makers: Makers = {}
        for each, buffer in zip(leaves, buffers, strict=True):
            if each.op in MAKERS:
                operands = [value_of(code.instructions[operand]) for operand in each.operands]
                makers[len(found)] = partial(MAKERS[each.op], *operands)
                found.append(torch.empty(buffer.shape, device="meta"))
                continue
            with backend("eager"):  # backward may run on another thread, and dropout's mask asks again
                tensor = value_of(each)
            found.append(unpack(tensor, buffer) if buffer.packed else tensor)
        return found, makers

    return buffers, read


def prepare(task: Task) -> Runner:
    width = max(1, *(each.width for each in task.code.instructions))
    count, summed = math.prod(task.shape) * width, [task.is_summed(output) for output in task.outputs]
    targets = [
        output._replace(packed=False, dtype=computed_in(output.dtype) if is_summed else output.dtype)
        for output, is_summed in zip(task.outputs, summed, strict=True)
    ]
    allocators = [with_huge_pages(each, task.device) for each in targets]
    is_finished = targets == [*task.outputs]
    code = for_the_cpu(task.code, tuple(each.dtype for each in targets), with_tables=count >= TABLES_FROM)
    inputs, read = _reader(task, code)
    # A sum needs to know how many terms a block has, so it gets a tensor of the domain's shape that has no data.
    domain = [torch.empty((), device="cpu").expand(task.shape)] if any(summed) else []
    buffers = [*inputs, *targets, *(Buffer(each.dtype, task.shape, each.stride()) for each in domain)]

    # A lone call has nothing to keep in cache. Blocks only spare it the padding of a length that is not round.
    steps = [code.instructions[position].op for position in parts_of(code).steps]
    is_lone = len(steps) == 1 and getattr(steps[0], "fills_out", False) and not domain
    is_whole = count <= BLOCK or (is_lone and not count % 2**12)
    sizes, layouts = ([], []) if is_whole and _are_usual(task, inputs, targets) else _merged(task, buffers)
    shapes = [shape for shape, _ in layouts] or [each.shape for each in buffers]
    calls_for = cache(partial(Calls, code, shapes[: len(inputs)], shapes[len(inputs) :][: len(targets)], summed))

    def run(tensors: Sequence[Any], numbers: Sequence[Any], *given: Tensor) -> list[Tensor]:
        with without_autograd():
            calls = calls_for(bool(given))
            results = [*given, *[allocate() for allocate in allocators[len(given) :]]]
            if domain:
                for result in itertools.compress(results, summed):
                    result.zero_()
            sources, makers = read(tensors, numbers)
            views = [*sources, *results, *domain]
            if layouts:
                views = [view.as_strided(*layout) for view, layout in zip(views, layouts, strict=True)]
            if is_whole:
                calls.run(_made(views, makers) + calls.registers(numbers))
            else:
                block = BLOCK * -(-torch.get_num_threads() // 2)
                _run_blocks(calls, views, makers, calls.registers(numbers), sizes, -(-block // width))
            if is_finished:
                return results
            return [pack(t, b) if b.packed else t.to(b.dtype) for t, b in zip(results, task.outputs, strict=True)]

    return run
