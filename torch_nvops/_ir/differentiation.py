"""The chain rule: backward and forward-mode code, derived from code.

What it gives is ordinary code, and can be differentiated in turn.

Backward visits forward's instructions from the last, and applies each one's pullback. For `exp(x) * w`:

    forward          backward, for a gradient g
    e = exp(x)       gradient of w:  g * e
    y = e * w        gradient of x:  g * w * e

The gradient of a broadcast operand has to be summed. In code with one domain that is left to the back
end, which sums it as it writes. In staged code each such sum is an instruction, since more steps may
follow it. There, many sums turn out to have one term once the sizes are known, and are dropped then.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch

from .dtypes import computed_in
from .frames import Frame, Over
from .graph import Code, Graph, Node
from .op import MARKED, OPS, TENSOR, Kind, Op


class _Rules(NamedTuple):
    """Whose derivative rules hold for a value, and what they are called with."""

    op: Op
    operands: list[Node]
    details: tuple[object, ...]  # one or none


def _rules_for(node: Node) -> _Rules:
    detail = node.instruction.detail
    if node.op is MARKED:
        return _Rules(detail, node.operands[:-1], ())
    return _Rules(node.op, node.operands, () if detail is None else (detail,))


def varying_positions(code: Code, varying_slots: Sequence[bool]) -> set[int]:
    """The values that change with the marked inputs."""
    varying: set[int] = set()
    for position, (op, operands, dtype, detail, _) in enumerate(code.instructions):
        if op is TENSOR:
            varies = varying_slots[detail]
        else:
            varies = detail is not OPS["detach"] and not varying.isdisjoint(operands)
        if varies and dtype.is_floating_point:
            varying.add(position)
    return varying


def _plus(a: Node, b: Node) -> Node:
    """The gradients of separate slices are laid side by side, not padded with zeros and added."""
    place = OPS["place"]
    if a.op is not place or b.op is not place:
        return a + b
    ranges = a.instruction.detail[0] + b.instruction.detail[0]
    columns = sum(map(len, ranges))
    if columns > a.width or len(set().union(*ranges)) < columns:  # they overlap
        return a + b
    parts = sorted(zip(ranges, a.operands + b.operands, strict=True), key=lambda part: part[0].start)
    return place(*[node for _, node in parts], detail=(tuple(own for own, _ in parts), a.width))


def _summed(terms: Node, source: Frame, target: Frame) -> Node:
    return OPS["sum_over"](terms, detail=Over(source.with_width(terms.width), target))


class _Derivatives:
    """The derivative of each of forward's values, by position, as its terms arrive."""

    def __init__(self, forward: Code) -> None:
        self.forward = forward
        self.at: dict[int, Node] = {}

    def add(self, value: Node, term: Node, frame: Frame | None = None) -> None:
        """`frame` is that of a term which may be larger than the value."""
        term = term.to(computed_in(value.dtype)).with_width(value.width)
        if frame and self.forward.is_staged:
            own = self.forward.frames[value.position]
            if frame.parts != own.parts:
                term = _summed(term, frame, own)
        earlier = self.at.get(value.position)
        self.at[value.position] = _plus(earlier, term) if earlier else term

    def as_result(self, position: int, derivative: Node) -> int:
        """What is derived from staged code stays staged, so that each result keeps its own shape."""
        if not self.forward.is_staged or derivative.op is OPS["sum_over"]:
            return derivative.position
        frame = self.forward.frames[position]
        return _summed(derivative, frame, frame).position


def gradients_in(graph: Graph, forward: Code, varying: set[int], incoming: dict[int, Node]) -> dict[int, int]:
    """Adds backward's instructions to a graph that starts with forward's.

    `incoming` has the gradients of some results, by their number. Gives the position of each input's gradient, by slot.
    """
    derivatives = _Derivatives(forward)
    for number, gradient in incoming.items():
        frame = Frame.of_input(gradient.instruction.detail, gradient.width)
        derivatives.add(Node(graph, forward.results[number]), gradient, frame)

    found = {}
    for position in reversed(range(len(forward.instructions))):
        if position not in derivatives.at:
            continue
        node, gradient = Node(graph, position), derivatives.at[position]
        if node.op is TENSOR:
            found[node.instruction.detail] = derivatives.as_result(position, gradient)
            continue
        op, operands, details = _rules_for(node)
        assert op.pullback
        frame = node.instruction.detail.source if op.kind is Kind.STAGED else forward.frames[position]
        for operand, term in zip(operands, op.pullback(gradient, *operands, *details), strict=True):
            if term is not None and operand.position in varying:
                derivatives.add(operand, term, frame)
    return dict(sorted(found.items()))


def _tangent_terms(node: Node, tangents: dict[int, Node]) -> list[Node]:
    op, operands, details = _rules_for(node)
    given = [tangents.get(operand.position) for operand in operands]
    if op.pushforward:
        zero = node.to(computed_in(node.dtype)).constant(0)
        return [op.pushforward([each or zero for each in given], *operands, *details)]
    # An elementwise Jacobian is diagonal, and so its own transpose.
    assert op.pullback and op.kind is Kind.ELEMENTWISE
    terms = (op.pullback(each, *operands, *details)[i] for i, each in enumerate(given) if each)
    return [term for term in terms if term]


@lru_cache(maxsize=256)
def tangent_code(forward: Code, dtypes: tuple[torch.dtype | None, ...]) -> Code:
    """Code for the results' tangents. It reads the inputs, then a tangent for each input that has a dtype here."""
    graph = Graph(forward.instructions)
    tangents = _Derivatives(forward)
    for position in sorted(varying_positions(forward, [dtype is not None for dtype in dtypes])):
        node = Node(graph, position)
        if node.op is TENSOR:
            slot = node.instruction.detail
            terms = [graph.add(TENSOR, (), dtypes[slot] or node.dtype, len(dtypes) + slot, node.width)]
        else:
            terms = _tangent_terms(node, tangents.at)
        for term in terms:
            tangents.add(node, term)

    results = []
    for position in forward.results:
        result = Node(graph, position)
        tangent = tangents.at.get(position) or result.constant(0).with_width(result.width)
        results.append(tangents.as_result(position, tangent))
    return graph.extract(results)
