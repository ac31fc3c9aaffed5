"""Simplifies staged code once the sizes of its tensors are known.

- Most sums in a derivative have one term, since their operand was not broadcast after all. They go.
- A sum of a sum becomes one, and a count becomes a number.
- A dimension that is cut into groups becomes two: (N, C, H, W) is read as (N, G, C/G, H, W). A group's
  statistic then broadcasts like any other, and needs no repeating.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ..._ir.frames import Frame, Over, Part
from ..._ir.graph import Code, Graph, Node
from ..._ir.op import COUNT, NUMBER, Kind
from ..._ir.shapes import Shape
from ..._ops.reductions import repeat_over, sum_over, variance_over
from ..._ops.rows import row_sum
from ..task import Buffer, Task


class Sized(NamedTuple):
    code: Code  # its numbers are the counts, and then the call's
    counts: list[int]
    inputs: dict[int, Buffer]  # by slot
    outputs: dict[int, Buffer]  # by the slots that follow the inputs'
    shapes: list[Shape]  # of both, by slot

    def padded(self, shape: Shape) -> Shape:
        """With as many dimensions as any tensor has, so that equal shapes compare equal."""
        rank = max(1, *map(len, self.shapes))
        return ((1,) * rank + shape)[-rank:]

    def domain(self, frame: Frame) -> Shape:
        return self.padded(frame.domain(self.shapes))

    def shape(self, frame: Frame) -> Shape:
        return self.padded(frame.shape(self.shapes))


class _Groups(NamedTuple):
    dim: int  # from the end
    number: int
    members: int  # in all of them

    def cut_shape(self, shape: Shape) -> Shape:
        if len(shape) < -self.dim:
            return shape
        at = len(shape) + self.dim
        sizes = (self.number, self.members // self.number) if shape[at] == self.members else (shape[at], 1)
        return (*shape[:at], *sizes, *shape[at + 1 :])

    def cut_buffer(self, buffer: Buffer) -> Buffer:
        if len(buffer.shape) < -self.dim:
            return buffer
        at, shape = len(buffer.shape) + self.dim, self.cut_shape(buffer.shape)
        strides = (*buffer.strides[:at], buffer.strides[at] * shape[at + 1], *buffer.strides[at:])
        return buffer._replace(shape=shape, strides=strides)

    def cut_frame(self, frame: Frame) -> Frame:
        def cut(part: Part) -> Part:
            sizes = {dim - 1 if dim <= self.dim else dim: size for dim, size in part.sizes}
            if self.dim - 1 in sizes:
                sizes[self.dim] = 1
            return Part(part.slot).resized(sizes)

        return Frame(frozenset(map(cut, frame.parts)), frame.width)


def _groups_in(code: Code, shapes: Sequence[Shape]) -> set[_Groups]:
    found = set()
    for over in (each.detail for each in code.instructions if isinstance(each.detail, Over)):
        for frame in (over.source, over.target):
            for dim, number in frame.groups:
                found.add(_Groups(dim, number, frame.ungrouped().domain(shapes)[dim]))
    return found


def _in_groups(sized: Sized, groups: _Groups) -> Sized:
    def cut(graph: Graph, position: int, operands: list[Node]) -> Node:
        each = sized.code.instructions[position]
        if each.op is repeat_over:
            return operands[0]
        if isinstance(each.detail, Over):
            each = each._replace(detail=Over(*map(groups.cut_frame, (each.detail.source, each.detail.target))))
        elif isinstance(each.detail, Frame):
            each = each._replace(detail=groups.cut_frame(each.detail))
        return graph.copy(each, operands)

    return sized._replace(
        code=sized.code.rebuilt(cut),
        inputs={slot: groups.cut_buffer(each) for slot, each in sized.inputs.items()},
        outputs={slot: groups.cut_buffer(each) for slot, each in sized.outputs.items()},
        shapes=[groups.cut_shape(each) for each in sized.shapes],
    )


def _with_output_sums(sized: Sized) -> Code:
    """Code with one domain leaves its sums to whoever writes them. Here they are spelled out."""
    graph = Graph(sized.code.instructions)
    leading = frozenset(Part(slot).resized({-1: 1}) for slot in range(len(sized.shapes)))
    results = []
    for position, slot in zip(sized.code.results, sized.outputs, strict=True):
        result = Node(graph, position)
        over = Over(Frame(leading, result.width), Frame.of_input(slot, result.width))
        results.append(sum_over(result, detail=over).position)
    return graph.extract(results, is_exact=sized.code.is_exact)


def _with_counts_as_numbers(sized: Sized) -> Sized:
    instructions = sized.code.instructions
    counted = [position for position, each in enumerate(instructions) if each.op is COUNT]

    def numbered(graph: Graph, position: int, operands: list[Node]) -> Node:
        each = instructions[position]
        if each.op is COUNT:
            each = each._replace(op=NUMBER, detail=counted.index(position))
        elif each.op is NUMBER:
            each = each._replace(detail=len(counted) + each.detail)
        return graph.copy(each, operands)

    counts = [instructions[position].detail.count(sized.shapes) for position in counted]
    return sized._replace(code=sized.code.rebuilt(numbered), counts=counts)


def without_idle_folds(sized: Sized) -> Code:
    """Drops those that have one term. What a sum takes along rows becomes a sum of each row."""

    def simplified(graph: Graph, position: int, operands: list[Node]) -> Node:
        each = sized.code.instructions[position]
        if each.op.kind is not Kind.STAGED:
            return graph.copy(each, operands)
        source, target = each.detail.source, each.detail.target
        terms = operands[0].with_width(source.width)
        if each.op is sum_over and source.width != target.width:
            terms, source = row_sum(terms), source.with_width(1)
        if sized.shape(source) != sized.shape(target):
            return each.op(terms, detail=Over(source, target))
        return terms - terms if each.op is variance_over else terms  # NaN for an infinite one

    return sized.code.rebuilt(simplified)


def _with_sums_merged(sized: Sized) -> Code:
    code = sized.code
    uses = Counter([*code.results, *(operand for each in code.instructions for operand in each.operands)])

    def merged(graph: Graph, position: int, operands: list[Node]) -> Node:
        each = code.instructions[position]
        if each.op is sum_over and operands[0].op is sum_over and uses[each.operands[0]] == 1:
            inner = operands[0].instruction.detail
            if sized.shape(inner.target) == sized.shape(each.detail.source):
                return sum_over(*operands[0].operands, detail=Over(inner.source, each.detail.target))
        return graph.copy(each, operands)

    return code.rebuilt(merged)


def with_sizes(task: Task) -> Sized | None:
    shapes = [*task.input_shapes, *(each.shape for each in task.outputs)]
    groups = _groups_in(task.code, shapes)
    is_empty = any(0 in shape for shape in shapes) or any(each.width == 0 for each in task.code.instructions)
    if is_empty or len(groups) > 1:
        return None

    outputs = dict(enumerate(task.outputs, len(task.input_shapes)))
    sized = _with_counts_as_numbers(Sized(task.code, [], dict(task.inputs), outputs, shapes))
    if not task.code.is_staged:
        sized = sized._replace(code=_with_output_sums(sized))
    if groups:
        sized = _in_groups(sized, groups.pop())
    sized = sized._replace(code=without_idle_folds(sized))
    return sized._replace(code=_with_sums_merged(sized))
