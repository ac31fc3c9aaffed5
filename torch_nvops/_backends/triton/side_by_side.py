"""Runs views without a reduction on the pointwise kernel, where their pieces have one length.

Each piece of a tensor is then a tensor of its own, and the code is elementwise:

    silu(h[..., :n]) * h[..., n:]        silu(a) * b, where a and b are the halves of h

That kernel follows memory in whatever order it lies, so the halves may be along any dimension.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

from torch import Tensor

from ..._ir.graph import Code, Graph
from ..._ir.op import TENSOR
from ..._ir.shapes import expanded, memory_order
from ..task import Buffer, Launcher, Sizer, Task
from . import pointwise
from .pieces import Pieces


def suits(pieces: Pieces) -> bool:
    tensors = [source for source in pieces.sources if source.instruction.op is TENSOR]
    if len(tensors) < len(pieces.reads):  # a reduction, or an index, which counts along the whole row
        return False
    written = [target.columns for target in pieces.targets if target.columns]
    moved = [*written, *(source.columns for source in tensors)]
    # Only the row kernel reads neighbouring columns together, and splits them in registers.
    has_pairs = any(columns.step == 2 and len(columns) > 1 for columns in moved)
    return len({len(columns) for columns in written}) == 1 and not has_pairs


class _View(NamedTuple):
    """A piece of a task's input or output."""

    tensor: int  # the slot of the input, or the number of the output
    buffer: Buffer
    skipped_columns: int

    def of(self, tensors: Sequence[Tensor]) -> Tensor:
        """A kernel gets only the address, so the view need not end where the piece does."""
        whole = tensors[self.tensor]
        if not self.skipped_columns:
            return whole
        return whole.narrow(-1, self.skipped_columns, whole.shape[-1] - self.skipped_columns)


def _view(tensor: int, whole: Buffer, columns: range) -> _View:
    step = whole.strides[-1] if whole.shape else 0
    offset = step * columns.start
    piece = Buffer(
        whole.dtype,
        shape=(*whole.shape[:-1], len(columns)),
        strides=(*whole.strides[:-1], step * columns.step),
        aligned=whole.aligned and offset * whole.dtype.itemsize % 16 == 0,
    )
    return _View(tensor, piece, columns.start if offset else 0)


@lru_cache(maxsize=1024)
def _elementwise(code: Code) -> Code:
    graph = Graph(each._replace(width=1) for each in code.instructions)
    return graph.extract(code.results, is_exact=code.is_exact)


def prepare(task: Task, pieces: Pieces) -> Sizer:
    inputs = []
    for source in pieces.sources:
        slot = source.instruction.detail
        inputs.append(_view(slot, task.inputs[slot], source.columns))
    outputs = []
    for target in pieces.targets:
        assert target.columns
        outputs.append(_view(target.output, task.outputs[target.output], target.columns))

    first = outputs[0].buffer
    length = first.shape[-1]
    on_pieces = replace(
        task,
        code=_elementwise(pieces.code),
        shape=(*task.shape[:-1], length),
        order=memory_order(expanded(first.shape, first.strides, len(task.shape))),
        inputs={slot: view.buffer for slot, view in enumerate(inputs)},
        outputs=[view.buffer for view in outputs],
    )
    size_pieces = pointwise.prepare(on_pieces)

    def run(
        launcher: Launcher,
        allocators: Sequence[Callable[[], Tensor]],
        tensors: Sequence[Tensor],
        numbers: Sequence[float],
        *given: Tensor,
    ) -> list[Tensor]:
        results = [*given, *[allocate() for allocate in allocators[len(given) :]]]
        written = [view.of(results) for view in outputs]
        launcher((), [view.of(tensors) for view in inputs], numbers, *written)
        return results

    def sizer(rows: int) -> Launcher | None:
        launcher = size_pieces(rows * length)
        return partial(run, launcher) if launcher else None

    return sizer
