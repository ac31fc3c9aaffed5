"""Runs views without a reduction on the pointwise kernel, where their pieces have one length.

Each piece of a tensor is then a tensor of its own, and the code is elementwise:

    silu(h[..., :n]) * h[..., n:]        silu(a) * b, where a and b are the halves of h

That kernel follows memory in whatever order it lies, so the halves may be along any dimension.
"""

from dataclasses import replace
from functools import lru_cache

from ..._ir.graph import Code, Graph
from ..._ir.op import TENSOR
from ..._ir.shapes import expanded, memory_order
from ..task import Buffer, Sizer, Task
from . import pointwise, row_tiling
from .pieces import Pieces
from .pointwise import Within


def suits(task: Task, pieces: Pieces) -> bool:
    if any(map(task.is_summed, task.outputs)) or _has_wide_rows_and_their_numbers(task, pieces):
        return False
    tensors = [source for source in pieces.sources if source.instruction.op is TENSOR]
    if len(tensors) < len(pieces.reads):  # a reduction, or an index, which counts along the whole row
        return False
    written = [target.columns for target in pieces.targets if target.columns]
    moved = [*written, *(source.columns for source in tensors)]
    # Only the row kernel reads neighbouring columns together, and splits them in registers.
    has_pairs = any(columns.step == 2 and len(columns) > 1 for columns in moved)
    return len({len(columns) for columns in written}) == 1 and not has_pairs


def _has_wide_rows_and_their_numbers(task: Task, pieces: Pieces) -> bool:
    """The row kernel works on a row's own numbers once, and the pointwise one again for every group."""
    lie_along_memory = all(output.strides[-1:] == (1,) for output in task.outputs)
    has_numbers = any(len(source.columns) == 1 for source in pieces.sources)
    return lie_along_memory and has_numbers and pieces.longest >= row_tiling.TUNING.spread_columns


def _piece(whole: Buffer, place: int, columns: range) -> tuple[Buffer, Within]:
    step = whole.strides[-1] if whole.shape else 0
    offset = step * columns.start
    buffer = Buffer(
        whole.dtype,
        shape=(*whole.shape[:-1], len(columns)),
        strides=(*whole.strides[:-1], step * columns.step),
        aligned=whole.aligned and offset * whole.dtype.itemsize % 16 == 0,
    )
    return buffer, Within(place, offset)


@lru_cache(maxsize=1024)
def _elementwise(code: Code) -> Code:
    graph = Graph(each._replace(width=1) for each in code.instructions)
    return graph.extract(code.results, is_exact=code.is_exact)


def prepare(task: Task, pieces: Pieces) -> Sizer:
    outputs = []
    for target in pieces.targets:
        assert target.columns
        outputs.append(_piece(task.outputs[target.output], target.output, target.columns))
    inputs = []
    for source in pieces.sources:
        slot = source.instruction.detail
        inputs.append(_piece(task.inputs[slot], len(task.outputs) + slot, source.columns))

    first, _ = outputs[0]
    length = first.shape[-1]
    on_pieces = replace(
        task,
        code=_elementwise(pieces.code),
        shape=(*task.shape[:-1], length),
        order=memory_order(expanded(first.shape, first.strides, len(task.shape))),
        inputs={slot: buffer for slot, (buffer, _) in enumerate(inputs)},
        outputs=[buffer for buffer, _ in outputs],
    )
    size_pieces = pointwise.prepare(on_pieces, [within for _, within in (*outputs, *inputs)])
    return lambda rows: size_pieces(rows * length)
