"""Typed straight-line code, and the graph in which it is built."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from .dtypes import HALVES, INTEGERS, computed_in
from .op import BITS, CONSTANT, MARKED, OPS, TENSOR, Kind, Op, boolean


class Instruction(NamedTuple):
    """A primitive applied to earlier instructions, or a leaf.

    The detail of a random one is for `noise_shape`.
    """

    op: Op
    operands: tuple[int, ...]
    dtype: torch.dtype
    detail: Any = None
    width: int = 1  # of a row. Elementwise code knows no sizes, and treats each element as a row of its own.


@dataclass(frozen=True, eq=False)
class Code:
    """What a back end runs. Every instruction is needed. Equal code is one object, so it is quick to hash."""

    instructions: tuple[Instruction, ...]
    results: tuple[int, ...]
    is_exact: bool = False  # no cheaper kernel may stand in for an operation whose bits IEEE 754 fixes

    @cached_property
    def by_rows(self) -> bool:
        return any(each.op.kind.is_by_rows or each.width != 1 for each in self.instructions)

    @cached_property
    def widths(self) -> list[int]:
        """Those of the results."""
        return [self.instructions[result].width for result in self.results]

    @cached_property
    def slots(self) -> list[int]:
        """Those of the tensors that it reads."""
        return sorted(each.detail for each in self.instructions if each.op in (TENSOR, BITS))

    def stores_exactly(self, result: int, dtype: torch.dtype) -> bool:
        """Whether the result of this number loses nothing in a tensor of this type."""
        each = self.instructions[self.results[result]]
        narrow = self.instructions[each.operands[0]] if each.op is OPS["convert"] else each
        return dtype in (each.dtype, narrow.dtype)

    @cached_property
    def unmarked(self) -> Code:
        """Without the marks that only derivatives need."""
        graph, nodes = Graph(), list[Node]()
        for each in self.instructions:
            operands = [nodes[operand] for operand in each.operands]
            nodes.append(operands[-1] if each.op is MARKED else graph.add(each.op, operands, *each[2:]))
        return graph.extract([nodes[result].position for result in self.results], is_exact=self.is_exact)


_interned = lru_cache(maxsize=4096)(Code)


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

    def add(
        self, op: Op, operands: Sequence[Node], dtype: torch.dtype, detail: Any = None, width: int | None = None
    ) -> Node:
        if width is None:
            widths = [node.width for node in operands]
            width = op.shape([(each,) for each in widths], detail)[-1] if op.shape else _broadcast(widths)
        instruction = Instruction(op, tuple(node.position for node in operands), dtype, detail, width)
        position = self._positions.setdefault(instruction, len(self.instructions))
        if position == len(self.instructions):
            self.instructions.append(instruction)
        return Node(self, position)

    def apply(self, op: Op, operands: Sequence[Operand], detail: Any = None) -> Node:
        """A primitive's instruction, or those of a composition. Numbers become constants."""
        given = [each for each in operands if isinstance(each, Node)]
        model = next((each for each in given if each.dtype != torch.bool), given[0])
        nodes = [each if isinstance(each, Node) else model.constant(each) for each in operands]
        definition = (model.dtype == torch.int64 and op.on_integers) or op.definition
        if not definition:
            return self.add(op, nodes, torch.bool if op.types is boolean else model.dtype, detail)
        value = definition(*nodes) if detail is None else definition(*nodes, detail)
        return MARKED(*nodes, value, detail=op) if op.pullback and value.dtype.is_floating_point else value

    def extract(
        self, results: Sequence[int], replaced: Mapping[int, Instruction] = {}, *, is_exact: bool = False
    ) -> Code:
        instructions = [replaced.get(position, each) for position, each in enumerate(self.instructions)]
        moved = reachable([each.operands for each in instructions], results)
        needed = (instructions[old] for old in moved)
        return _interned(
            tuple(each._replace(operands=tuple(moved[o] for o in each.operands)) for each in needed),
            tuple(moved[result] for result in results),
            is_exact,
        )


def _broadcast(widths: Iterable[int]) -> int:
    return next((width for width in widths if width != 1), 1)


def _operator(name: str, *, reflected: bool = False) -> Callable[[Node, Operand], Node]:
    return lambda a, b: OPS[name](b, a) if reflected else OPS[name](a, b)


@dataclass(frozen=True, eq=False)
class Node:
    """A value in a graph. Its operators let definitions and derivatives read as mathematics; `_ops` supplies them."""

    graph: Graph
    position: int

    @property
    def instruction(self) -> Instruction:
        return self.graph.instructions[self.position]

    @property
    def dtype(self) -> torch.dtype:
        return self.instruction.dtype

    @property
    def width(self) -> int:
        return self.instruction.width

    @property
    def known(self) -> float | None:
        """Its value, if it is a constant."""
        return self.instruction.detail if self.instruction.op is CONSTANT else None

    def constant(self, value: float) -> Node:
        return self.graph.add(CONSTANT, (), self.dtype, value)

    def to(self, dtype: torch.dtype) -> Node:
        if dtype == self.dtype:
            return self
        node, convert = self, OPS["convert"]
        if self.instruction.op is convert and self.dtype == computed_in(dtype):
            narrow = Node(self.graph, self.instruction.operands[0])
            if narrow.dtype == dtype:  # it was only widened
                return narrow
        # As in torch, 16-bit floats convert through float32, and a float wraps into a narrow integer through int64.
        if (dtype in HALVES or self.dtype in HALVES) and torch.float32 not in (dtype, self.dtype):
            node = node.to(torch.float32)
        if dtype in INTEGERS and dtype != torch.int64 and node.dtype.is_floating_point:
            node = node.to(torch.int64)
        return self.graph.add(convert, (node,), dtype, dtype)

    def rounded(self, dtype: torch.dtype) -> Node:
        """To `dtype`, and on to the type in which that is computed."""
        return self.to(dtype).to(computed_in(dtype))

    def with_width(self, width: int) -> Node:
        """Summed to width 1, or broadcast from it."""
        if width == self.width:
            return self
        return OPS["row_sum"](self) if width == 1 else OPS["place"](self, detail=((range(width),), width))

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", reflected=True)
    __le__, __ge__ = _operator("le"), _operator("le", reflected=True)
    __and__, __or__, __xor__ = _operator("bitwise_and"), _operator("bitwise_or"), _operator("bitwise_xor")

    def __neg__(self) -> Node:
        return OPS["neg"](self)

    def __abs__(self) -> Node:
        return OPS["abs"](self)

    def __invert__(self) -> Node:
        return OPS["bitwise_not"](self)


Operand = Node | float


def depends_on(instructions: Sequence[Instruction], is_source: Callable[[Instruction], bool]) -> set[int]:
    """The positions of the sources, and of all that is computed from them, noise aside."""
    found: set[int] = set()
    for position, each in enumerate(instructions):
        if is_source(each) or (each.op.kind is not Kind.RANDOM and not found.isdisjoint(each.operands)):
            found.add(position)
    return found
