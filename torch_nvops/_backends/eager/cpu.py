"""Runs a task on the CPU, block by block, so that intermediates stay in cache.

Each step is one of torch's kernels, and so a pass over its operands. On 4,096 rows of 1,024, five steps would go to
memory five times. So all five run on the first 256 rows, then all five on the next 256, with the same temporaries.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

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
from .calls import Calls, Registers, parts_of
from .evaluation import source
from .kernels import Kernel
from .noise import MAKERS, Box
from .pages import with_huge_pages
from .passes import for_the_cpu

BLOCK = 2**18  # elements for each two threads. Smaller blocks fit a nearer cache, but lose more to Python.
TABLES_FROM = 2**17  # elements; fewer would not repay making a table
_ROUND = 2**12  # elements; a multiple of this is whole vectors for any number of threads

Makers = dict[int, Callable[[Box], Tensor]]  # by place among the inputs
Reader = Callable[[Sequence[Any], Sequence[float]], tuple[Sequence[Tensor], Makers]]


class _Merged(NamedTuple):
    """The domain in as few dimensions as can be, outermost first, and each buffer's shape and strides there."""

    sizes: list[int]
    layouts: list[tuple[Shape, Strides]]


def _merged(task: Task, buffers: Sequence[Buffer]) -> _Merged:
    rank = len(task.shape)
    strides = [expanded(each.shape, each.strides, rank) for each in buffers]
    # A stride of 0 may be that of an expanded tensor. These are 0 only where the buffer lacks the dimension.
    walk = dense(task.shape, task.order)
    spans = [expanded(each.shape, walk[rank - len(each.shape) :], rank) for each in buffers]
    sizes, merged = coalesce(task.shape, task.order, strides + spans)
    merged_strides, merged_spans = merged[: len(buffers)], merged[len(buffers) :]

    layouts = []
    for buffer, own_strides, own_spans in zip(buffers, merged_strides, merged_spans, strict=True):
        shape = [size if span else 1 for size, span in zip(sizes, own_spans, strict=True)][::-1]
        steps = own_strides[::-1]
        if task.code.by_rows:  # the domain has no columns, and each buffer has its own
            shape += buffer.shape[-1:] or [1]
            steps += buffer.strides[-1:] or [1]
        layouts.append((tuple(shape), tuple(steps)))
    return _Merged(sizes[::-1], layouts)


def _need_no_views(task: Task, inputs: Sequence[Buffer], targets: Sequence[Buffer]) -> bool:
    """Whether the calls can take the tensors as they are."""
    is_row_major = all(each.shape and each.strides == dense(each.shape) for each in (*inputs, *targets))
    return is_row_major and all(len(each.shape) == len(task.shape) or task.is_summed(each) for each in targets)


def _blocks(view: Tensor, sizes: Sequence[int], most_rows: int) -> Iterator[Tensor]:
    """The parts of a tensor whose rows broadcast to `sizes`. Every such tensor is cut alike."""
    # The outermost dimension of which one index fits a block. Those outside it go one index at a time.
    cut = next(dim for dim in range(len(sizes)) if math.prod(sizes[dim + 1 :]) <= most_rows)
    length = most_rows // math.prod(sizes[cut + 1 :])
    for index in itertools.product(*map(range, sizes[:cut])):
        own_index = tuple(0 if size == 1 else i for i, size in zip(index, view.shape, strict=False))
        part = view[own_index]
        if len(part) > 1:
            yield from part.split(length)
        else:  # it is broadcast, so each block reads the same
            yield from itertools.repeat(part, math.ceil(sizes[cut] / length))


def _with_noise(parts: Sequence[Tensor], makers: Makers) -> list[Tensor]:
    """The parts, with values in the place of those that only say which indices they cover."""
    made = list(parts)
    for place, make in makers.items():
        part = parts[place]
        made[place] = make(Box(int(part.storage_offset()), tuple(part.shape), part.stride()))
    return made


def _run_blocks(
    calls: Calls, views: list[Tensor], makers: Makers, rest: Registers, sizes: Sequence[int], most_rows: int
) -> None:
    """Blocks of one length share their temporaries."""
    registers_by_length: dict[int, Registers] = {}
    for parts in zip(*(_blocks(view, sizes, most_rows) for view in views), strict=True):
        registers = registers_by_length.setdefault(max(map(len, parts)), [*parts, *rest])
        registers[: len(parts)] = _with_noise(parts, makers) if makers else parts
        calls.run(registers)


def _buffer_of(task: Task, leaf: Instruction) -> Buffer:
    if leaf.op.kind is not Kind.RANDOM:
        return task.inputs[leaf.detail]
    shape = task.noise_shape(leaf)
    return Buffer(leaf.dtype, shape, dense(shape))


def _reader(task: Task, code: Code, leaves: Sequence[Instruction]) -> Reader:
    """What gets the code's inputs from a call's tensors and numbers. Bits are unpacked.

    An index or noise is made block by block. Until then it is a meta tensor, which is cut like the others: a part's
    offset and strides then say which indices it has.
    """
    if all(leaf.op is TENSOR for leaf in leaves):
        pick = picker([leaf.detail for leaf in leaves])
        return lambda tensors, _: (pick(tensors), {})
    buffers = [_buffer_of(task, leaf) for leaf in leaves]

    def read(tensors: Sequence[Any], numbers: Sequence[float]) -> tuple[list[Tensor], Makers]:
        def value_of(instruction: Instruction) -> Any:
            return source(code, instruction, tensors, numbers, task.input_shapes, task.device)

        found: list[Tensor] = []
        makers: Makers = {}
        for place, (leaf, buffer) in enumerate(zip(leaves, buffers, strict=True)):
            if leaf.op in MAKERS:
                operands = [value_of(code.instructions[operand]) for operand in leaf.operands]
                makers[place] = partial(MAKERS[leaf.op], *operands)
                found.append(torch.empty(buffer.shape, device="meta"))
                continue
            with backend("eager"):  # backward may run on another thread, and dropout's mask asks again
                tensor = value_of(leaf)
            found.append(unpack(tensor, buffer) if buffer.packed else tensor)
        return found, makers

    return read


def _target_for(output: Buffer, is_summed: bool) -> Buffer:
    """What the calls write: a whole bool for each bit, and a sum in the type that it is computed in."""
    return output._replace(packed=False, dtype=computed_in(output.dtype) if is_summed else output.dtype)


def _finished(target: Tensor, output: Buffer) -> Tensor:
    return pack(target, output) if output.packed else target.to(output.dtype)


def _is_one_call(code: Code) -> bool:
    """Whether a single kernel writes the result, and so there is no intermediate to keep in cache."""
    ops = [code.instructions[position].op for position in parts_of(code).steps]
    return len(ops) == 1 and isinstance(ops[0], Kernel) and ops[0].fills_out


def prepare(task: Task) -> Runner:
    width = max(1, *(each.width for each in task.code.instructions))
    count = math.prod(task.shape) * width
    summed = [task.is_summed(output) for output in task.outputs]
    targets = [_target_for(output, is_summed) for output, is_summed in zip(task.outputs, summed, strict=True)]
    allocators = [with_huge_pages(target, task.device) for target in targets]
    needs_finishing = targets != list(task.outputs)

    code = for_the_cpu(task.code, tuple(target.dtype for target in targets), with_tables=count >= TABLES_FROM)
    leaves = [code.instructions[position] for position in parts_of(code).inputs]
    inputs = [_buffer_of(task, leaf) for leaf in leaves]
    read = _reader(task, code, leaves)

    # A sum needs to know how many terms a block has, so it gets a tensor of the domain's shape that has no data.
    domain = [torch.empty((), device="cpu").expand(task.shape)] if any(summed) else []
    buffers = [*inputs, *targets, *(Buffer(each.dtype, task.shape, each.stride()) for each in domain)]

    # For one call, blocks only spare it the padding of a length that is not round.
    is_one_block = count <= BLOCK or (_is_one_call(code) and not domain and count % _ROUND == 0)
    if is_one_block and _need_no_views(task, inputs, targets):
        merged = _Merged([], [])
        shapes = [buffer.shape for buffer in buffers]
    else:
        merged = _merged(task, buffers)
        shapes = [shape for shape, _ in merged.layouts]
    input_shapes = shapes[: len(inputs)]
    target_shapes = shapes[len(inputs) : len(inputs) + len(targets)]

    @cache
    def calls_for(may_overlap: bool) -> Calls:
        return Calls(code, input_shapes, target_shapes, summed, may_overlap)

    def run(tensors: Sequence[Any], numbers: Sequence[float], *given: Tensor) -> list[Tensor]:
        with without_autograd():
            calls = calls_for(bool(given))
            results = [*given, *[allocate() for allocate in allocators[len(given) :]]]
            if domain:
                for result in itertools.compress(results, summed):
                    result.zero_()
            sources, makers = read(tensors, numbers)
            views = [*sources, *results, *domain]
            if merged.layouts:
                views = [view.as_strided(*layout) for view, layout in zip(views, merged.layouts, strict=True)]
            if is_one_block:
                calls.run(_with_noise(views, makers) + calls.registers(numbers))
            else:
                block = BLOCK * math.ceil(torch.get_num_threads() / 2)
                _run_blocks(calls, views, makers, calls.registers(numbers), merged.sizes, math.ceil(block / width))
            return list(map(_finished, results, task.outputs)) if needs_finishing else results

    return run
