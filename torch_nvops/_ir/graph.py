"""Typed straight-line code, and the graph in which it is built.

A `Graph` grows as operations are applied to its nodes. `extract` then lists what some of them need,
as `Code`:

    graph = Graph()
    x = graph.add(TENSOR, (), torch.float32, detail=0)
    code = graph.extract([(x * x + 1).position])

    0 tensor 0    1 mul 0 0    2 constant 1    3 add 1 2    → result
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from .dtypes import HALVES, INTEGERS, computed_in
from .frames import Frame
from .op import BITS, CONSTANT, COUNT, MARKED, OPS, TENSOR, Kind, Op, boolean


class Instruction(NamedTuple):
    """A primitive applied to earlier instructions, or a leaf."""

    op: Op
    operands: tuple[int, ...]
    dtype: torch.dtype
    # Of a tensor or a number, its slot. Of noise or an index, the `Frame` whose elements it numbers.
    # Of a staged primitive or a count, an `Over`.
    detail: Any = None
    width: int = 1  # of a row. Elementwise code treats each element as a row of its own.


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
    def is_staged(self) -> bool:
        """Whether each value has a shape of its own. In other code, all broadcast to one domain."""
        return any(each.op.kind is Kind.STAGED or each.op is COUNT for each in self.instructions)

    @cached_property
    def widths(self) -> list[int]:
        """Those of the results."""
        return [self.instructions[result].width for result in self.results]

    @cached_property
    def slots(self) -> list[int]:
        """Those of the tensors that it reads."""
        return sorted(each.detail for each in self.instructions if each.op in (TENSOR, BITS))

    @cached_property
    def frames(self) -> list[Frame]:
        """For each instruction, the shape over which its value varies."""
        return frames_of(self.instructions)

    def stores_exactly(self, result: int, dtype: torch.dtype) -> bool:
        """Whether the result of this number loses nothing in a tensor of this type."""
        each = self.instructions[self.results[result]]
        narrow = self.instructions[each.operands[0]] if each.op is OPS["convert"] else each
        return dtype in (each.dtype, narrow.dtype)

    def rebuilt(self, rule: Rule) -> Code:
        """The code with each instruction replaced by what the rule makes of it, in a new graph."""
        graph = Graph()
        nodes: list[Node] = []
        for position, each in enumerate(self.instructions):
            nodes.append(rule(graph, position, [nodes[operand] for operand in each.operands]))
        return graph.extract([nodes[result].position for result in self.results], is_exact=self.is_exact)

    @cached_property
    def unmarked(self) -> Code:
        """Without the marks that only derivatives need."""

        def unmarked(graph: Graph, position: int, operands: list[Node]) -> Node:
            each = self.instructions[position]
            return operands[-1] if each.op is MARKED else graph.copy(each, operands)

        return self.rebuilt(unmarked)


_interned = lru_cache(maxsize=4096)(Code)


def frames_of(instructions: Sequence[Instruction]) -> list[Frame]:
    frames: list[Frame] = []
    for op, operands, _, detail, width in instructions:
        if op in (TENSOR, BITS):
            frames.append(Frame.of_input(detail, width))
        elif op.kind is Kind.STAGED:
            frames.append(detail.target)
        elif op.kind is Kind.RANDOM:
            frames.append(detail)
        else:
            frames.append(Frame.joining((frames[operand] for operand in operands), width))
    return frames


def reachable(operands: Sequence[Sequence[int]], roots: Iterable[int]) -> dict[int, int]:
    """The positions that `roots` depend on, in order, each with its position once the others are dropped."""
    live = set(roots)
    for position in reversed(range(len(operands))):
        if position in live:
            live.update(operands[position])
    return {old: new for new, old in enumerate(sorted(live))}


def depends_on(instructions: Sequence[Instruction], is_source: Callable[[Instruction], bool]) -> set[int]:
    """The positions of the sources, and of all that is computed from them, noise aside."""
    found: set[int] = set()
    for position, each in enumerate(instructions):
        if is_source(each) or (each.op.kind is not Kind.RANDOM and not found.isdisjoint(each.operands)):
            found.add(position)
    return found


def picker(indices: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """`itemgetter`, but it gives a sequence of fewer than two items too."""
    if len(indices) > 1:
        return itemgetter(*indices)
    start = indices[0] if indices else 0
    return itemgetter(slice(start, start + len(indices)))


class Graph:
    """Grows by one instruction at a time, and finds the old one where an instruction is repeated."""

    def __init__(self, instructions: Iterable[Instruction] = ()) -> None:
        self.instructions = list(instructions)
        self._positions = {each: position for position, each in enumerate(self.instructions)}

    def add(
        self, op: Op, operands: Sequence[Node], dtype: torch.dtype, detail: Any = None, width: int | None = None
    ) -> Node:
        if width is None:
            width = width_of(op, [node.width for node in operands], detail)
        instruction = Instruction(op, tuple(node.position for node in operands), dtype, detail, width)
        position = self._positions.setdefault(instruction, len(self.instructions))
        if position == len(self.instructions):
            self.instructions.append(instruction)
        return Node(self, position)

    def copy(self, instruction: Instruction, operands: Sequence[Node]) -> Node:
        """The same instruction on other operands."""
        return self.add(instruction.op, operands, instruction.dtype, instruction.detail, instruction.width)

    def apply(self, op: Op, operands: Sequence[Operand], detail: Any = None) -> Node:
        """A primitive's instruction, or those of a composition. Numbers become constants."""
        given = [each for each in operands if isinstance(each, Node)]
        model = next((each for each in given if each.dtype != torch.bool), given[0])
        nodes = [each if isinstance(each, Node) else model.constant(each) for each in operands]

        definition = op.definition
        if model.dtype == torch.int64 and op.on_integers:
            definition = op.on_integers
        if not definition:
            dtype = op.gives(detail) if op.gives else torch.bool if op.types is boolean else model.dtype
            return self.add(op, nodes, dtype, detail)

        value = definition(*nodes) if detail is None else definition(*nodes, detail)
        if op.pullback and value.dtype.is_floating_point:
            return MARKED(*nodes, value, detail=op)
        return value

    def extract(
        self, results: Sequence[int], replaced: Mapping[int, Instruction] = {}, *, is_exact: bool = False
    ) -> Code:
        """Code for the values at these positions, with other instructions in the place of some."""
        instructions = [replaced.get(position, each) for position, each in enumerate(self.instructions)]
        moved = reachable([each.operands for each in instructions], results)
        needed = []
        for old in moved:
            operands = tuple(moved[operand] for operand in instructions[old].operands)
            needed.append(instructions[old]._replace(operands=operands))
        return _interned(tuple(needed), tuple(moved[result] for result in results), is_exact)


def width_of(op: Op, widths: Sequence[int], detail: Any) -> int:
    """Of a result, from those of its operands."""
    if op.kind is Kind.STAGED:
        return int(detail.target.width)
    if op.shape:
        return op.shape([(each,) for each in widths], detail)[-1]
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
    def op(self) -> Op:
        return self.instruction.op

    @property
    def operands(self) -> list[Node]:
        return [Node(self.graph, position) for position in self.instruction.operands]

    @property
    def dtype(self) -> torch.dtype:
        return self.instruction.dtype

    @property
    def width(self) -> int:
        return self.instruction.width

    @property
    def known(self) -> float | None:
        """Its value, if it is a constant."""
        return self.instruction.detail if self.op is CONSTANT else None

    def constant(self, value: float) -> Node:
        return self.graph.add(CONSTANT, (), self.dtype, value)

    def to(self, dtype: torch.dtype) -> Node:
        if dtype == self.dtype:
            return self
        convert = OPS["convert"]
        if self.op is convert and self.dtype == computed_in(dtype):
            (narrow,) = self.operands
            if narrow.dtype == dtype:  # it was only widened
                return narrow
        # As in torch, 16-bit floats convert through float32, and a float wraps into a narrow integer through int64.
        node = self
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
        if width == 1:
            return OPS["row_sum"](self)
        return OPS["place"](self, detail=((range(width),), width))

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
# For `Code.rebuilt`: from the new graph, an instruction's old position and its new operands, to its new value.
Rule = Callable[[Graph, int, list[Node]], Node]
