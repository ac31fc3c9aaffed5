"""Runs views without a reduction on the pointwise kernel, where their pieces have one length.

That kernel follows memory in whatever order it lies. So the halves of a projection are as fast along any dimension.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from torch import Tensor

from ..._ir.graph import Code, Graph
from ..._ir.op import TENSOR
from ..._ir.shapes import expanded, memory_order
from ..task import Buffer, Launcher, Sizer, Task
from . import pointwise
from .pieces import Pieces


def suits(pieces: Pieces) -> bool:
    """Noise is indexed by its place in the whole row, and only the row kernel reads neighbouring pairs together."""
    sources = [each for each in pieces.sources if each.instruction.op is TENSOR]
    targets = [target.columns or range(0) for target in pieces.targets]
    return (
        len(sources) == len(pieces.reads)
        and len({len(columns) for columns in targets}) == 1
        and not any(each.step == 2 and len(each) > 1 for each in (*targets, *(source.columns for source in sources)))
    )


def _view(buffer: Buffer, columns: range) -> tuple[Buffer, Callable[[Tensor], Tensor]]:
    """A piece's geometry, and how to get it from the tensor."""
    step = buffer.strides[-1] if buffer.shape else 0
    shape, strides = (*buffer.shape[:-1], len(columns)), (*buffer.strides[:-1], step * columns.step)
    offset = step * columns.start
    piece = Buffer(buffer.dtype, shape, strides, buffer.aligned and offset * buffer.dtype.itemsize % 16 == 0)
    if not offset:  # a kernel gets only the address
        return piece, lambda tensor: tensor
    return piece, lambda tensor: tensor.narrow(-1, columns.start, buffer.shape[-1] - columns.start)


@lru_cache(maxsize=1024)
def _elementwise(code: Code) -> Code:
    graph = Graph(each._replace(width=1) for each in code.instructions)
    return graph.extract(code.results, is_exact=code.is_exact)


def prepare(task: Task, pieces: Pieces) -> Sizer:
    sources = [(each.instruction.detail, each.columns) for each in pieces.sources]
    inputs = [(slot, *_view(task.inputs[slot], columns)) for slot, columns in sources]
    outputs = [(i, *_view(task.outputs[i], columns or range(0))) for i, columns, _ in pieces.targets]
    first = outputs[0][1]
    shape = (*task.shape[:-1], first.shape[-1])
    size_pieces = pointwise.prepare(
        replace(
            task,
            code=_elementwise(pieces.code),
            shape=shape,
            order=memory_order(expanded(first.shape, first.strides, len(shape))),
            inputs={slot: buffer for slot, (_, buffer, _) in enumerate(inputs)},
            outputs=[buffer for _, buffer, _ in outputs],
        )
    )

    def run(
        launcher: Launcher,
        allocators: Sequence[Callable[[], Tensor]],
        tensors: Sequence[Any],
        numbers: Any,
        *given: Tensor,
    ) -> list[Tensor]:
        results = [*given, *[allocate() for allocate in allocators[len(given) :]]]
        views = [view(results[i]) for i, _, view in outputs]
        launcher((), [view(tensors[slot]) for slot, _, view in inputs], numbers, *views)
        return results

    return lambda height: (launcher := size_pieces(height * shape[-1])) and partial(run, launcher)
