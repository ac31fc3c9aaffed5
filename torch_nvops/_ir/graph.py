"""Typed straight-line code, and the graph in which it is built."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from .dtypes import HALVES, INTEGERS


class Instruction(NamedTuple):
    """One formula, applied to earlier instructions. Or a leaf, with no operands, whose `detail` says which:

    "input" and "bits": a slot among the call's tensors; "number": a slot among its numbers; "constant": the value.
    "keep", a dropout mask, has as its detail the slots whose shapes broadcast to the mask's.
    """

    name: str
    operands: tuple[int, ...]
    dtype: torch.dtype
    detail: Any = None


class Code(NamedTuple):
    """What a back end runs. Every instruction is needed, and none appears twice."""

    instructions: tuple[Instruction, ...]
    results: tuple[int, ...]

    def slots(self) -> list[int]:
        return sorted(each.detail for each in self.instructions if each.name in ("input", "bits"))


def reachable(operands: Sequence[Sequence[int]], roots: Iterable[int]) -> dict[int, int]:
    """The positions that `roots` depend on, in order, each with its position once the others are dropped."""
    live = set(roots)
    for position in reversed(range(len(operands))):
        if position in live:
            live.update(operands[position])
    return {old: new for new, old in enumerate(sorted(live))}


def picker(indices: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """`itemgetter`, but it gives a sequence of fewer than two items too."""
    return itemgetter(*indices) if len(indices) > 1 else itemgetter(slice(sum(indices), sum(indices) + len(indices)))


class Graph:
    """Grows by one instruction at a time, and finds the old one where an instruction is repeated."""

    def __init__(self, instructions: Iterable[Instruction] = ()) -> None:
        self.instructions = list(instructions)
        self._positions = {each: position for position, each in enumerate(self.instructions)}

    def add(self, name: str, operands: Iterable[Node], dtype: torch.dtype, detail: Any = None) -> Node:
        instruction = Instruction(name, tuple(node.position for node in operands), dtype, detail)
        position = self._positions.setdefault(instruction, len(self.instructions))
        if position == len(self.instructions):
            self.instructions.append(instruction)
        return Node(self, position)

    def extract(self, results: Sequence[int], replaced: Mapping[int, Instruction] = {}) -> Code:
        instructions = [replaced.get(position, each) for position, each in enumerate(self.instructions)]
        moved = reachable([each.operands for each in instructions], results)
        kept = (instructions[old] for old in moved)
        return Code(
            tuple(each._replace(operands=tuple(moved[o] for o in each.operands)) for each in kept),
            tuple(moved[result] for result in results),
        )


@dataclass(frozen=True, eq=False)
class Node:
    """A value in a graph, with operators so that derivatives read as mathematics."""

    graph: Graph
    position: int

    @property
    def dtype(self) -> torch.dtype:
        return self.graph.instructions[self.position].dtype

    def constant(self, value: float) -> Node:
        return self.graph.add("constant", (), self.dtype, value)

    def to(self, dtype: torch.dtype) -> Node:
        if dtype == self.dtype:
            return self
        # As in torch, 16-bit floats convert through float32, and a float wraps into a narrow integer through int64.
        node = self
        if (dtype in HALVES or self.dtype in HALVES) and torch.float32 not in (dtype, self.dtype):
            node = node.to(torch.float32)
        if dtype in INTEGERS and dtype != torch.int64 and node.dtype.is_floating_point:
            node = node.to(torch.int64)
        return self.graph.add("convert", (node,), dtype)

    def __add__(self, other: Operand) -> Node:
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> Node:
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Node:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Node:
        return apply("mul", self, other)

    def __truediv__(self, other: Operand) -> Node:
        return apply("div", self, other)

    def __neg__(self) -> Node:
        return self * -1

    def __lt__(self, other: Operand) -> Node:
        return compare("lt", self, other)

    def __le__(self, other: Operand) -> Node:
        return compare("le", self, other)

    def __gt__(self, other: Operand) -> Node:
        return compare("lt", other, self)

    def __ge__(self, other: Operand) -> Node:
        return compare("le", other, self)

    def __and__(self, other: Node) -> Node:
        return apply("bitwise_and", self, other)

    def __or__(self, other: Node) -> Node:
        return apply("bitwise_or", self, other)

    def __invert__(self) -> Node:
        return apply("bitwise_xor", self, True if self.dtype == torch.bool else -1)


Operand = Node | float


def _lifted(operands: Sequence[Operand]) -> list[Node]:
    model = next(each for each in operands if isinstance(each, Node))
    return [each if isinstance(each, Node) else model.constant(each) for each in operands]


def apply(name: str, *operands: Operand, detail: Any = None) -> Node:
    nodes = _lifted(operands)
    return nodes[0].graph.add(name, nodes, nodes[0].dtype, detail)


def compare(name: str, a: Operand, b: Operand) -> Node:
    nodes = _lifted((a, b))
    return nodes[0].graph.add(name, nodes, torch.bool)


def where(condition: Node, a: Operand, b: Operand) -> Node:
    nodes = _lifted((a, b))
    return condition.graph.add("where", (condition, *nodes), nodes[0].dtype)
