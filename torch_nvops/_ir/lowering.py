"""From a program to code: compositions are expanded, and every conversion and rounding is spelled out."""

from collections.abc import Sequence
from functools import lru_cache

import torch

from .dtypes import Type, category, computed_in
from .graph import Code, Graph, Instruction, Node
from .op import NUMBER, OPS, TENSOR, Kind
from .program import Program, Step
from .scalars import kept_wide
from .shapes import Shape, broadcast


def lower(program: Program, shapes: Sequence[Sequence[int]]) -> Code:
    """For tensors of these shapes. Only the widths of rows matter, and to elementwise code not even those."""
    return _lower(program, tuple(int(shape[-1]) if shape else 1 for shape in shapes) if program.by_rows else None)


def domain_of(program: Program, shapes: Sequence[Sequence[int]]) -> Shape:
    """The shape that a call walks: one element for each row."""
    return (*broadcast(shape[:-1] for shape in shapes), 1) if program.by_rows else broadcast(shapes)


def shape_in(domain: Shape, width: int) -> Shape:
    """Of a value of this width."""
    return domain if width == 1 else (*domain[:-1], width)


def noise_shape(random: Instruction, shapes: Sequence[Sequence[int]]) -> Shape:
    """The shape in which a random instruction numbers its elements: that of the inputs that it is like."""
    slots, by_rows = random.detail
    if by_rows:
        return (*broadcast(shapes[slot][:-1] for slot in slots), random.width)
    return broadcast(shapes[slot] for slot in slots)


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
    if isinstance(value, int):  # a number's slot
        loaded = dtype if category(dtype) >= category(own.dtype) else own.dtype
        node = graph.add(NUMBER, (), computed_in(loaded), value).rounded(dtype)
    else:
        node = value.rounded(own.dtype) if step.op.rounds_operands else value.to(computed_in(value.dtype))
        node = node if own.dtype == dtype else node.rounded(dtype)
    return node.to(torch.int64) if node.dtype == torch.bool and not step.op.takes_bool else node


@lru_cache(maxsize=2048)
def _lower(program: Program, input_widths: tuple[int, ...] | None) -> Code:
    graph, slots = Graph(), {TENSOR: 0, NUMBER: 0}
    values: list[Node | int] = []  # a number stays a slot until its use says which type to round it to
    widths: list[int] = []  # as torch sees them: a node that is constant along the row stays at width 1
    sources: list[frozenset[int]] = []
    for step in program.steps:
        op, dtype = step.op, step.type.dtype
        if op.kind is Kind.LEAF:
            slot, slots[op] = slots[op], slots[op] + 1
            widths.append(input_widths[slot] if input_widths and op is TENSOR else 1)
            sources.append(frozenset([slot] if op is TENSOR else []))
            values.append(graph.add(TENSOR, (), dtype, slot, widths[-1]) if op is TENSOR else slot)
            continue
        shapes = [(widths[o],) for o in step.operands]
        widths.append((1, *(op.shape(shapes, step.detail) if op.shape else broadcast(shapes)))[-1])
        sources.append(frozenset().union(*(sources[o] for o in step.operands)))
        types = [program.steps[o].type for o in step.operands]
        operands = list(zip(step.operands, _operand_dtypes(step, types, program), strict=True))[not op.reads_first :]
        nodes = [_converted(graph, values[o], program.steps[o].type, to, step) for o, to in operands]
        if op.kind is Kind.RANDOM:
            values.append(graph.add(op, nodes, dtype, (tuple(sorted(sources[-1])), program.by_rows), widths[-1]))
            continue
        if op.kind.is_by_rows:
            nodes[0] = nodes[0].with_width(widths[step.operands[0]])
        node = op(*nodes, detail=step.detail)
        is_total = op is OPS["total"]  # it is rounded only once it is summed
        rounds = not dtype.is_floating_point or (program.rounding != "once" and not is_total)
        values.append(node.rounded(dtype) if rounds else node.to(computed_in(dtype)))
    results = [(value, widths[r]) for r in program.results if isinstance(value := values[r], Node)]
    positions = [node.to(computed_in(node.dtype)).with_width(width).position for node, width in results]
    return graph.extract(positions, is_exact=program.rounding != "once")
