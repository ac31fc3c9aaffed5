"""The shapes and strides of a call's results and gradients."""

from collections.abc import Sequence
from typing import NamedTuple

from .._backends.task import Buffer
from .._ir.frames import Shapes
from .._ir.lowering import domain_of, lower, shape_in
from .._ir.op import TENSOR, Kind
from .._ir.program import Program, Step
from .._ir.shapes import Shape, Strides, broadcast, dense, memory_order, result_strides

Layout = tuple[Shape, Strides]


class Domain(NamedTuple):
    """The elements or rows that a call walks."""

    shape: Shape
    order: Sequence[int]  # of its dimensions, innermost first

    def dense(self, shape: Shape) -> Strides:
        lacking = len(self.shape) - len(shape)
        if lacking < 0:  # it belongs to another stage
            return dense(shape)
        return dense(shape, [d - lacking for d in self.order if d >= lacking])

    def gradient_of(self, input: Buffer, lies_as_input: bool) -> Buffer:
        """Rows and stages may be walked in any order. So their gradient lies as they do, and a view's needs no copy."""
        if lies_as_input and 0 not in input.strides:
            strides = dense(input.shape, memory_order(input.strides))
        else:
            strides = self.dense(input.shape)
        return Buffer(input.dtype, input.shape, strides)


def _staged_layout(step: Step, known: Sequence[Layout]) -> Layout:
    op, first = step.op, known[0]
    shape = tuple(op.shape([shape for shape, _ in known], step.detail)) if op.shape else first[0]
    if op.strides:
        return shape, op.strides(*first)
    is_idle_sum = step.detail is None and shape == first[0]  # of a gradient that was not broadcast after all
    return shape, dense(shape) if op.is_contiguous and not is_idle_sum else result_strides(shape, [first])


def _layouts(program: Program, inputs: Sequence[Buffer]) -> list[Layout | None]:
    """Step by step, as torch would give them. A number has none."""
    layouts: list[Layout | None] = []
    unread = iter(inputs)
    for step in program.steps:
        op, operands, _, detail = step
        known = [layout for operand in operands[: None if op.reads_first else 1] if (layout := layouts[operand])]
        shapes = [shape for shape, _ in known]
        if not known:
            layouts.append(next(unread)[1:3] if op is TENSOR else None)
        elif op.kind is Kind.STAGED:
            layouts.append(_staged_layout(step, known))
        elif not op.shape:
            shape = broadcast(shapes)
            layouts.append((shape, dense(shape) if op.is_contiguous else result_strides(shape, known)))
        else:
            shape = tuple(op.shape([each or (1,) for each in shapes], detail))
            if op.is_contiguous or len(shape) != len(shapes[0]):
                layouts.append((shape, dense(shape)))
            else:
                like = (shape, known[0][1]) if op.kind is Kind.VIEW else known[0]  # a slice lies as its tensor does
                layouts.append((shape, result_strides(shape, [like])))
    return layouts


def result_shapes(program: Program, shapes: Shapes) -> list[Shape]:
    if not program.is_staged:
        domain = domain_of(program, shapes)
        return [shape_in(domain, width) for width in lower(program, shapes).widths]
    found: list[Shape] = []
    unread = iter(shapes)
    for op, operands, _, detail in program.steps:
        own = [found[operand] for operand in operands]
        if op is TENSOR:
            found.append(tuple(next(unread)))
        elif op.shape:
            found.append(tuple(op.shape(own if op.kind is Kind.STAGED else [each or (1,) for each in own], detail)))
        else:
            found.append(broadcast(own))
    return [found[result] for result in program.results]


def results_of(program: Program, inputs: Sequence[Buffer], widths: Sequence[int]) -> tuple[Domain, list[Buffer]]:
    """`widths` are those of the results."""
    shape = domain_of(program, [each.shape for each in inputs])
    layouts = _layouts(program, inputs)
    found = [layouts[result] for result in program.results]
    if program.is_staged:  # each result has its own shape, and the largest pass follows what it reads
        alike = [each for each in inputs if len(each.shape) == len(shape)]
        largest = max(alike, key=lambda each: each.nbytes, default=None)
        order = memory_order(result_strides(largest.shape, [largest[1:3]]) if largest else dense(shape))
        results = zip(program.dtypes, found, strict=True)
        return Domain(shape, order), [Buffer(dtype, *(layout or ((), ()))) for dtype, layout in results]

    first = next((layout for layout in found if layout and len(layout[0]) == len(shape)), None)
    domain = Domain(shape, memory_order(first[1] if first else dense(shape)))
    buffers = []
    for layout, dtype, width in zip(found, program.dtypes, widths, strict=True):
        own = shape_in(shape, width)  # a derivative's result may read too few tensors to have it
        buffers.append(Buffer(dtype, own, layout[1] if layout and layout[0] == own else domain.dense(own)))
    return domain, buffers
