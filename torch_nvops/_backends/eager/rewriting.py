"""Rewrites code one value at a time, and finds patterns in it.

A rule takes a value and gives the one to use in its place, or the same:

    def doubling_as_a_sum(node):
        if node.instruction.op is mul and operands_of(node)[1].known == 2:
            x, _ = operands_of(node)
            return x + x
        return node

    code = rewritten(code, doubling_as_a_sum)
"""

from collections.abc import Callable
from typing import Any

from ..._ir.graph import Code, Graph, Instruction, Node
from ..._ir.op import BITS, NUMBER, TENSOR, Kind

Rule = Callable[[Node], Node]


class _Graph(Graph):
    def __init__(self) -> None:
        super().__init__()
        self.is_constant: list[bool] = []  # by position, as far as anyone has asked


def is_input(instruction: Instruction) -> bool:
    return instruction.op in (TENSOR, BITS) or instruction.op.kind is Kind.RANDOM


def is_constant(node: Node) -> bool:
    """Whether it is made from numbers alone."""
    graph = node.graph
    assert isinstance(graph, _Graph)
    known = graph.is_constant
    for each in graph.instructions[len(known) :]:
        known.append(not is_input(each) and all(known[operand] for operand in each.operands))
    return known[node.position]


def is_number(node: Node) -> bool:
    return is_constant(node) and node.width == 1


def operands_of(node: Node) -> list[Node]:
    return [Node(node.graph, position) for position in node.instruction.operands]


def like(node: Node, operands: list[Node], **changes: Any) -> Node:
    """The same instruction on other operands."""
    op, _, dtype, detail, width = node.instruction._replace(**changes)
    return node.graph.add(op, operands, dtype, detail, width)


def nodes_of(code: Code, rule: Rule = lambda node: node) -> list[Node]:
    """In a new graph. The rule gets each value that is computed from a tensor, on operands that it has rewritten."""
    graph = _Graph()
    nodes: list[Node] = []
    for op, operands, dtype, detail, width in code.instructions:
        node = graph.add(op, [nodes[operand] for operand in operands], dtype, detail, width)
        nodes.append(node if is_input(node.instruction) or is_constant(node) else rule(node))
    return nodes


def code_of(results: list[Node]) -> Code:
    return results[0].graph.extract([each.position for each in results])


def rewritten(code: Code, rule: Rule) -> Code:
    """What the rule leaves unused is dropped."""
    nodes = nodes_of(code, rule)
    return code_of([nodes[result] for result in code.results])


def match(pattern: Code, node: Node) -> list[Node] | None:
    """What the pattern's leaves stand for, by slot, if its result has the form of this value."""
    bound: dict[int, Node] = {}

    def matches(position: int, node: Node) -> bool:
        wanted = pattern.instructions[position]
        if wanted.op in (TENSOR, NUMBER):
            earlier = bound.setdefault(wanted.detail, node)  # a leaf that appears twice stands for one value
            return earlier.position == node.position and (wanted.op is TENSOR or is_number(node))
        is_same = wanted.op is node.instruction.op and wanted.detail == node.instruction.detail
        return is_same and all(map(matches, wanted.operands, operands_of(node)))

    return [bound[slot] for slot in sorted(bound)] if matches(pattern.results[0], node) else None
