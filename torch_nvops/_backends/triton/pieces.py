"""Resolves the views in row code on the host, so that no kernel moves a value from one column to another.

Every value is computed in *pieces*: evenly spaced columns over which it is one formula. A view then
only says which piece of its operand is meant, down to the pieces that are read from tensors. RoPE on
8 columns, `x * cos + cat([-x[4:], x[:4]]) * sin`, becomes two pieces and no view:

    result[0:4] = x[0:4] * cos[0:4] + -x[4:8] * sin[0:4]
    result[4:8] = x[4:8] * cos[4:8] +  x[0:4] * sin[4:8]
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import NamedTuple

import torch

from ..._ir.graph import Code, Graph, Instruction, Node
from ..._ir.op import CONSTANT, TENSOR, Kind, Op
from ..._ops.arithmetic import add
from ..._ops.index import index
from ..._ops.rows import row_max, row_sum
from ..._ops.selection import maximum, where
from ..._ops.views import place, take
from .columns import difference, indices_in, intersection, select
from .lookups import ELEMENT_AT, LOAD_AT, with_lookups
from .steps import with_indices

MAX_PIECES = 32  # of one value. Each is compiled on its own.
COMBINERS = {row_sum: add, row_max: maximum}
_PER_ROW = range(1)  # the one piece of a value of width 1, which serves every column


@dataclass(frozen=True)
class Source:
    """A piece of an input, or of the index."""

    instruction: Instruction
    columns: range
    slab: int = 0
    content: str = "values"  # or, to look one column up, the row's "address" and the "step" between its columns


@dataclass(frozen=True)
class Inside:
    """Whether a tile's column is one of this many, and not padding."""

    length: int
    slab: int = 0


class Target(NamedTuple):
    output: int
    columns: range | None  # None, if it has one column for each chunk of the row
    slab: int = 0

    @property
    def length(self) -> int:
        return len(self.columns) if self.columns else 1


class Pieces(NamedTuple):
    code: Code  # without views. A value's width is the length of its piece.
    reads: list[Source | Inside]  # by slot
    targets: list[Target]  # by result

    @property
    def sources(self) -> list[Source]:
        return [each for each in self.reads if isinstance(each, Source)]

    @property
    def reduces(self) -> bool:
        return any(each.op.kind is Kind.REDUCTION for each in self.code.instructions)

    @property
    def longest(self) -> int:
        written = [target.length for target in self.targets]
        return max(*written, *(each.width for each in self.code.instructions), 1)


class _Piece(NamedTuple):
    position: int  # of the value, in the code with views
    columns: range


@lru_cache(maxsize=1024)
def cut(code: Code, in_chunks: bool) -> Pieces | None:
    """None, if there would be too many pieces.

    With `in_chunks`, a result of width 1 has a value for each chunk of the row.
    """
    code = with_indices(with_lookups(code))
    partitions: list[list[range]] = []
    for instruction in code.instructions:
        partitions.append(_partition(instruction, [partitions[operand] for operand in instruction.operands]))
        if len(partitions[-1]) > MAX_PIECES:
            return None

    builder = _Builder()
    for piece, operands in _needed(code, partitions).items():
        builder.add(piece, code.instructions[piece.position], operands)

    results: dict[Target, int] = {}
    for output, position in enumerate(code.results):
        is_per_chunk = in_chunks and code.instructions[position].width == 1
        for columns in partitions[position]:
            target = Target(output, None if is_per_chunk else columns)
            results[target] = builder.nodes[_Piece(position, columns)].position
    resolved = builder.graph.extract(list(results.values()), is_exact=code.is_exact)
    return Pieces(resolved, list(builder.slots), list(results))


# Forwards: into which pieces each value falls


def _partition(instruction: Instruction, operands: Sequence[list[range]]) -> list[range]:
    """The pieces of a value, from those of its operands."""
    if instruction.width <= 1:
        return [_PER_ROW] if instruction.width else []
    if instruction.op is take:
        taken = instruction.detail
        return [indices_in(taken, common) for common in _overlaps([taken], operands[0])]
    if instruction.op is place:
        return _partition_of_placed(instruction.width, instruction.detail[0], operands)
    pieces = [range(instruction.width)]
    for own in operands:
        if own != [_PER_ROW]:
            pieces = _overlaps(pieces, own)
    return pieces


def _overlaps(some: Sequence[range], others: Sequence[range]) -> list[range]:
    pairs = (intersection(a, b) for a in some for b in others)
    return [common for common in pairs if common]


def _partition_of_placed(width: int, places: Sequence[range], operands: Sequence[list[range]]) -> list[range]:
    """The operands' pieces in their new places, then the columns that are left at zero."""
    pieces: list[range] = []
    zeros = [range(width)]
    for columns, own in zip(places, operands, strict=True):
        pieces += [columns] if own == [_PER_ROW] else [select(columns, piece) for piece in own]
        zeros = [rest for piece in zeros for rest in difference(piece, columns)]
    return [piece for piece in pieces if piece] + zeros


# Backwards: which pieces the results need


def _needed(code: Code, partitions: Sequence[list[range]]) -> dict[_Piece, list[_Piece]]:
    """Each with those that it is made from, which come before it."""
    wanted: list[dict[range, None]] = [{} for _ in code.instructions]  # sets that keep their order
    for result in code.results:
        wanted[result] = dict.fromkeys(partitions[result])
    made_from = {}
    for position in reversed(range(len(wanted))):
        for columns in wanted[position]:
            piece = _Piece(position, columns)
            made_from[piece] = _operands(code, partitions, piece)
            for operand in made_from[piece]:
                wanted[operand.position][operand.columns] = None
    return dict(sorted(made_from.items(), key=lambda item: item[0].position))


def _operands(code: Code, partitions: Sequence[list[range]], piece: _Piece) -> list[_Piece]:
    def piece_of(operand: int, columns: range) -> _Piece:
        return _Piece(operand, _PER_ROW if code.instructions[operand].width == 1 else columns)

    op, operands, _, detail, _ = code.instructions[piece.position]
    if op.kind is Kind.REDUCTION:
        return [_Piece(operands[0], columns) for columns in partitions[operands[0]]]
    if op is take:
        return [piece_of(operands[0], select(detail, piece.columns))]
    if op is place:  # it lies within one operand's place, or in none
        placed = zip(operands, detail[0], strict=True)
        return [piece_of(operand, indices_in(to, piece.columns)) for operand, to in placed if piece.columns[0] in to]
    return [piece_of(operand, piece.columns) for operand in operands]


# Forwards again: the code for those


class _Builder:
    def __init__(self) -> None:
        self.graph = Graph()
        self.nodes: dict[_Piece, Node] = {}
        self.slots: dict[Source | Inside, int] = {}

    def add(self, piece: _Piece, instruction: Instruction, operands: Sequence[_Piece]) -> None:
        op, _, dtype, detail, _ = instruction
        if op in (TENSOR, index):
            node = self._read(Source(instruction, piece.columns), dtype, len(piece.columns))
        elif op is ELEMENT_AT:
            row = [self._read(Source(detail, _PER_ROW, content=each), torch.int64, 1) for each in ("address", "step")]
            node = self.graph.add(LOAD_AT, [*row, self.nodes[operands[0]]], dtype)
        elif op.kind is Kind.VIEW:
            node = self.nodes[operands[0]] if operands else self.graph.add(CONSTANT, (), dtype, 0)
        elif op.kind is Kind.REDUCTION:
            node = self._reduced(op, dtype, operands)
        else:
            node = self.graph.add(op, [self.nodes[each] for each in operands], dtype, detail)
        self.nodes[piece] = node

    def _read(self, what: Source | Inside, dtype: torch.dtype, width: int) -> Node:
        return self.graph.add(TENSOR, (), dtype, self.slots.setdefault(what, len(self.slots)), width)

    def _reduced(self, op: Op, dtype: torch.dtype, pieces: Sequence[_Piece]) -> Node:
        """Pieces of one length are combined first, so that they share the work across threads."""
        combine, identity = COMBINERS[op], _identity(op, dtype)
        by_length: dict[int, list[Node]] = {}
        for piece in pieces:
            by_length.setdefault(len(piece.columns), []).append(self.nodes[piece])
        total = self.graph.add(CONSTANT, (), dtype, identity)
        for length, nodes in by_length.items():
            terms = reduce(combine, nodes)
            inside = self._read(Inside(length), torch.bool, length)
            total = combine(op(where(inside, terms, identity)), total)
        return total


def _identity(op: Op, dtype: torch.dtype) -> float:
    if op is row_sum:
        return 0
    return -math.inf if dtype.is_floating_point else torch.iinfo(dtype).min
