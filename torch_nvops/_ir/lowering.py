"""From a program to code: compositions are expanded, and every conversion and rounding is spelled out.

For bfloat16 `x * 2.0`:

    program          code
    0 tensor         0 tensor 0    bfloat16
    1 number         1 convert 0   float32
    2 mul 0 1        2 number 0    float32
                     3 mul 1 2     float32
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch

from .dtypes import Type, category, computed_in
from .frames import Dims, Frame, Over, Shapes
from .graph import Code, Graph, Node, width_of
from .op import NUMBER, OPS, TENSOR, Kind
from .program import Program, Step
from .scalars import kept_wide
from .shapes import Shape, broadcast


def lower(program: Program, shapes: Shapes) -> Code:
    """For tensors of these shapes. Only the widths of rows matter, and to elementwise code not even those."""
    if not program.by_rows:
        return _lower(program, None)
    has_rows = zip(shapes, program.has_rows, strict=True)
    return _lower(program, tuple(int(shape[-1]) if shape and is_row else 1 for shape, is_row in has_rows))


def domain_of(program: Program, shapes: Shapes) -> Shape:
    """The shape that a call walks, with one element for each row. Of several stages, the largest's."""
    if program.is_staged:
        return largest_frame(lower(program, shapes), shapes).domain(shapes)
    if program.by_rows:
        return (*broadcast(shape[:-1] for shape in shapes), 1)
    return broadcast(shapes)


def largest_frame(code: Code, shapes: Shapes) -> Frame:
    reduced = [each.detail.source for each in code.instructions if isinstance(each.detail, Over)]
    written = [code.frames[result] for result in code.results]
    return max([*reduced, *written], key=lambda frame: math.prod(frame.shape(shapes)))


def shape_in(domain: Shape, width: int) -> Shape:
    """Of a value of this width."""
    return domain if width == 1 else (*domain[:-1], width)


def _operand_dtypes(step: Step, types: Sequence[Type], program: Program) -> Sequence[torch.dtype]:
    dtype = step.type.dtype
    if step.op.operands_as:
        return step.op.operands_as(types, dtype)
    if not dtype.is_floating_point:
        return [dtype] * len(types)
    if program.rounding == "once" or step.op.kind is not Kind.ELEMENTWISE:
        return [computed_in(dtype)] * len(types)
    # Torch converts each operand to the result's type, but for those scalars that it keeps wide.
    return [computed_in(dtype) if is_kept else dtype for is_kept in kept_wide(program, step)]


def _converted(graph: Graph, value: Node | int, own: Type, dtype: torch.dtype, step: Step) -> Node:
    """An operand whose type in torch is `own`, as the step gets it: rounded to `dtype`."""
    if isinstance(value, int):
        loaded = dtype if category(dtype) >= category(own.dtype) else own.dtype
        node = graph.add(NUMBER, (), computed_in(loaded), value).rounded(dtype)
    else:
        node = value.rounded(own.dtype) if step.op.rounds_operands else value.to(computed_in(value.dtype))
        node = node if own.dtype == dtype else node.rounded(dtype)
    return node.to(torch.int64) if node.dtype == torch.bool and not step.op.takes_bool else node


class _Lowered(NamedTuple):
    """What became of a step."""

    value: Node | int  # a number stays a slot until its use says which type to round it to
    frame: Frame  # its shape as torch sees it. The node may be smaller, as that of `zeros_like` is.


def _staged(step: Step, nodes: list[Node], frames: list[Frame]) -> _Lowered:
    if isinstance(step.detail, Dims):
        over = step.detail.over(frames[0])
    else:  # see `Raised`
        over = Over(*(frame.resized(dict(groups)) for frame, groups in zip(frames[-2:], step.detail, strict=True)))
        nodes = nodes[:-2]
    node = step.op(nodes[0].with_width(over.source.width), *nodes[1:], detail=over)
    is_reduction = step.op.shape is not None
    return _Lowered(node, over.target if is_reduction else Frame.joining(frames, over.source.width))


def _lower_step(graph: Graph, program: Program, step: Step, earlier: Sequence[_Lowered]) -> _Lowered:
    op, dtype = step.op, step.type.dtype
    frames = [earlier[operand].frame for operand in step.operands]
    types = [program.steps[operand].type for operand in step.operands]
    operands = list(zip(step.operands, types, _operand_dtypes(step, types, program), strict=True))
    if not op.reads_first:
        operands = operands[1:]
    nodes = [_converted(graph, earlier[operand].value, own, wanted, step) for operand, own, wanted in operands]

    if op.kind is Kind.STAGED:
        node, frame = _staged(step, nodes, frames)
        assert isinstance(node, Node)
    else:
        frame = Frame.joining(frames, width_of(op, [each.width for each in frames], step.detail))
        if op.kind is Kind.RANDOM:
            return _Lowered(graph.add(op, nodes, dtype, frame, frame.width), frame)
        if op.kind.is_by_rows:
            nodes[0] = nodes[0].with_width(frames[0].width)
        node = op(*nodes, detail=step.detail)

    is_rounded = program.rounding != "once" or not dtype.is_floating_point
    return _Lowered(node.rounded(dtype) if is_rounded else node.to(computed_in(dtype)), frame)


def _as_result(step: _Lowered) -> Node:
    assert isinstance(step.value, Node)
    return step.value.to(computed_in(step.value.dtype)).with_width(step.frame.width)


@lru_cache(maxsize=2048)
def _lower(program: Program, widths: tuple[int, ...] | None) -> Code:
    graph = Graph()
    lowered: list[_Lowered] = []
    tensors = numbers = 0
    for step in program.steps:
        if step.op is TENSOR:
            width = widths[tensors] if widths else 1
            node = graph.add(TENSOR, (), step.type.dtype, tensors, width)
            lowered.append(_Lowered(node, Frame.of_input(tensors, width)))
            tensors += 1
        elif step.op is NUMBER:
            lowered.append(_Lowered(numbers, Frame()))
            numbers += 1
        else:
            lowered.append(_lower_step(graph, program, step, lowered))

    frames = [lowered[result].frame for result in program.results]
    nodes = [_as_result(lowered[result]) for result in program.results]
    is_exact = program.rounding != "once"
    code = graph.extract([node.position for node in nodes], is_exact=is_exact)
    if code.is_staged or not program.is_staged:
        return code
    # Its reductions give only a shape, as to `ones_like`. Sums of one term keep each result's shape its own.
    nodes = [OPS["sum_over"](node, detail=Over(frame, frame)) for node, frame in zip(nodes, frames, strict=True)]
    return graph.extract([node.position for node in nodes], is_exact=is_exact)
