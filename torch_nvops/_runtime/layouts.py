"""The shapes and strides of a call's results and gradients."""

from collections.abc import Sequence
from typing import NamedTuple

from .._backends.task import Buffer
from .._ir.lowering import domain_of, shape_in
from .._ir.op import TENSOR
from .._ir.program import Program
from .._ir.shapes import Shape, Strides, broadcast, dense, memory_order, result_strides
from .._ops.views import take

Layout = tuple[Shape, Strides]


class Domain(NamedTuple):
    """The elements or rows that a call walks."""

    shape: Shape
    order: Sequence[int]  # of its dimensions, innermost first

    def dense(self, shape: Shape) -> Strides:
        lacking = len(self.shape) - len(shape)
        return dense(shape, [d - lacking for d in self.order if d >= lacking])

    def gradient_of(self, input: Buffer, by_rows: bool) -> Buffer:
        """Rows may be walked in any order at no cost, so their gradient lies as they do, and a view's needs no copy."""
        own = by_rows and 0 not in input.strides
        return Buffer(
            input.dtype,
            input.shape,
            dense(input.shape, memory_order(input.strides)) if own else self.dense(input.shape),
        )


def _layouts(program: Program, inputs: Sequence[Buffer]) -> list[Layout | None]:
    """Step by step, as torch would give them. A number has none."""
    layouts: list[Layout | None] = []
    unread = iter(inputs)
    for op, operands, _, detail in program.steps:
        known = [layout for operand in operands[: None if op.reads_first else 1] if (layout := layouts[operand])]
        shapes = [shape for shape, _ in known]
        if not known:
            layouts.append(next(unread)[1:3] if op is TENSOR else None)
        elif not op.shape:
            shape = broadcast(shapes)
            layouts.append((shape, dense(shape) if op.is_contiguous else result_strides(shape, known)))
        elif not (shape := tuple(op.shape([each or (1,) for each in shapes], detail))):
            layouts.append(known[0])  # a total's terms
        elif op.is_contiguous or len(shape) != len(shapes[0]):
            layouts.append((shape, dense(shape)))
        else:
            layouts.append((shape, result_strides(shape, [(shape, known[0][1])] if op is take else known[:1])))
    return layouts


def results_of(program: Program, inputs: Sequence[Buffer], widths: Sequence[int]) -> tuple[Domain, list[Buffer]]:
    """`widths` are those of the results."""
    shape, layouts = domain_of(program, [each.shape for each in inputs]), _layouts(program, inputs)
    found = [layouts[result] for result in program.results]
    first = next((layout for layout in found if layout and len(layout[0]) == len(shape)), None)
    domain, results = Domain(shape, memory_order(first[1] if first else dense(shape))), []
    for layout, dtype, width, is_total in zip(found, program.dtypes, widths, program.totals, strict=True):
        own = () if is_total else shape_in(shape, width)  # a derivative's result may read too few tensors to have it
        results.append(Buffer(dtype, own, layout[1] if layout and layout[0] == own else domain.dense(own)))
    return domain, results
