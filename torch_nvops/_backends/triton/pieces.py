"""Resolves the views in row code on the host, so that no kernel has to move a value from one column to another.

Every value is computed in *pieces*: evenly spaced columns over which it is one formula. RoPE has two, the halves of a
head. A view then only says which piece of its operand is meant, down to the pieces that are read from tensors.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import NamedTuple

import torch

from ..._ir.graph import Code, Graph, Instruction, Node
from ..._ir.op import CONSTANT, OPS, TENSOR, Kind, Op
from ..._ops.index import index
from .columns import difference, indices_in, intersection, select
from .steps import with_indices

MAX_PIECES = 32  # of one value. Each is compiled on its own.
_TAKE, _PLACE, _SUM, _WHERE = OPS["take"], OPS["place"], OPS["row_sum"], OPS["where"]
COMBINERS = {_SUM: OPS["add"], OPS["row_max"]: OPS["maximum"]}


@dataclass(frozen=True)
class Source:
    """A piece of an input, or of the index."""

    instruction: Instruction
    columns: range
    slab: int = 0


@dataclass(frozen=True)
class Inside:
    """Whether a tile's column is one of this many, and not padding."""

    length: int
    slab: int = 0


@dataclass(frozen=True)
class Carried:
    """What the reduction at this position has found in earlier chunks of the row."""

    position: int
    start: float


class Target(NamedTuple):
    output: int
    columns: range | None  # None, if it has one column for each chunk of the row
    slab: int = 0

    @property
    def length(self) -> int:
        return len(self.columns) if self.columns else 1


class Pieces(NamedTuple):
    code: Code  # without views. A value's width is the length of its piece.
    reads: list[Source | Inside | Carried]  # by slot
    targets: list[Target]  # by result

    @property
    def sources(self) -> list[Source]:
        return [each for each in self.reads if isinstance(each, Source)]

    @property
    def longest(self) -> int:
        written = [target.length for target in self.targets]
        return max(*written, *(each.width for each in self.code.instructions), 1)


def _partition(instruction: Instruction, operands: Sequence[list[range]]) -> list[range]:
    """The pieces of a value, from those of its operands."""
    whole, per_row = range(instruction.width), [range(1)]
    if instruction.width <= 1:
        return per_row * instruction.width
    if instruction.op is _TAKE:
        taken = instruction.detail
        return [indices_in(taken, common) for piece in operands[0] if (common := intersection(taken, piece))]
    if instruction.op is _PLACE:
        pieces, zeros = list[range](), [whole]
        for columns, own in zip(instruction.detail[0], operands, strict=True):
            pieces += [columns] if own == per_row else [select(columns, piece) for piece in own]
            zeros = [rest for piece in zeros for rest in difference(piece, columns)]
        return [piece for piece in pieces if piece] + zeros
    pieces = [whole]
    for own in operands:
        if own != per_row:
            pieces = [common for a in pieces for b in own if (common := intersection(a, b))]
    return pieces


def _operands(code: Code, partitions: list[list[range]], position: int, columns: range) -> list[tuple[int, range]]:
    """The pieces that this one is made from."""
    op, operands, _, detail, _ = code.instructions[position]
    if op.kind is Kind.REDUCTION:
        return [(operands[0], piece) for piece in partitions[operands[0]]]
    if op is _TAKE:
        found = [(operands[0], select(detail, columns))]
    elif op is _PLACE:
        found = [(o, indices_in(to, columns)) for o, to in zip(operands, detail[0], strict=True) if columns[0] in to]
    else:
        found = [(operand, columns) for operand in operands]
    return [(operand, range(1) if code.instructions[operand].width == 1 else own) for operand, own in found]


class _Builder:
    def __init__(self) -> None:
        self.graph, self.slots = Graph(), dict[Source | Inside | Carried, int]()

    def read(self, what: Source | Inside | Carried, dtype: torch.dtype, width: int) -> Node:
        return self.graph.add(TENSOR, (), dtype, self.slots.setdefault(what, len(self.slots)), width)

    def reduced(self, op: Op, dtype: torch.dtype, pieces: Sequence[tuple[Node, range]]) -> Node:
        """Pieces of one length are combined first, so that they share the work across threads."""
        combine, totals = COMBINERS[op], []
        for length in dict.fromkeys(len(columns) for _, columns in pieces):
            terms = reduce(combine, [node for node, columns in pieces if len(columns) == length])
            inside = self.read(Inside(length), torch.bool, length)
            totals.append(op(_WHERE(inside, terms, _identity(op, dtype))))
        return reduce(combine, totals) if totals else self.graph.add(CONSTANT, (), dtype, _identity(op, dtype))

    def piece(self, position: int, instruction: Instruction, columns: range, made: list[tuple[Node, range]]) -> Node:
        op, _, dtype, detail, _ = instruction
        operands = [node for node, _ in made]
        if op in (TENSOR, index):
            return self.read(Source(instruction, columns), dtype, len(columns))
        if op.kind is Kind.VIEW:
            return operands[0] if operands else self.graph.add(CONSTANT, (), dtype, 0)
        if op.kind is Kind.REDUCTION:
            carried = self.read(Carried(position, _identity(op, dtype)), dtype, 1)
            return COMBINERS[op](self.reduced(op, dtype, made), carried)
        return self.graph.add(op, operands, dtype, detail)


def _identity(op: Op, dtype: torch.dtype) -> float:
    return 0 if op is _SUM else float("-inf") if dtype.is_floating_point else torch.iinfo(dtype).min


@lru_cache(maxsize=1024)
def cut(code: Code, totals: tuple[bool, ...], in_chunks: bool = False) -> Pieces | None:
    """None, if there would be too many pieces.

    `totals` marks the results that are summed along their rows too. With `in_chunks`, a result of width 1 has a value
    for each chunk of the row.
    """
    code = with_indices(code)
    partitions: list[list[range]] = []
    for instruction in code.instructions:
        partitions.append(_partition(instruction, [partitions[operand] for operand in instruction.operands]))
        if len(partitions[-1]) > MAX_PIECES:
            return None

    needed: list[dict[range, list[tuple[int, range]]]] = [{} for _ in code.instructions]  # each with its operands
    for result in code.results:
        needed[result] = {columns: [] for columns in partitions[result]}
    for position, pieces in reversed(list(enumerate(needed))):
        for columns in pieces:
            pieces[columns] = _operands(code, partitions, position, columns)
            for operand, own in pieces[columns]:
                needed[operand][own] = []

    builder, nodes = _Builder(), dict[tuple[int, range], Node]()
    for position, instruction in enumerate(code.instructions):
        for columns, operands in needed[position].items():
            made = [(nodes[operand, own], own) for operand, own in operands]
            nodes[position, columns] = builder.piece(position, instruction, columns, made)

    results: dict[Target, Node] = {}
    for output, (result, is_total) in enumerate(zip(code.results, totals, strict=True)):
        made = [(nodes[result, columns], columns) for columns in partitions[result]]
        if is_total:
            results[Target(output, None)] = builder.reduced(_SUM, code.instructions[result].dtype, made)
        elif in_chunks and code.instructions[result].width == 1:
            results[Target(output, None)] = nodes[result, range(1)]
        else:
            results |= {Target(output, columns): node for node, columns in made}
    resolved = builder.graph.extract([node.position for node in results.values()], is_exact=code.is_exact)
    return Pieces(resolved, list(builder.slots), list(results))
