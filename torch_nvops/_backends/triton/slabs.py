"""Cuts long pieces into *slabs*, so that a width that is no power of two needs little padding.

A tile's width is a power of two, and padding costs as many instructions as data. So a long piece is held as a few
tiles side by side, each of which gives every thread one group of 8 columns:

    5,120 columns    in one tile     8,192            37% padding
                     in slabs        5 × 1,024        none

Each step is repeated for each slab. A reduction first combines its slabs, which takes nothing from another thread.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from ..._ir.graph import Code, Graph, Node
from ..._ir.op import TENSOR, Kind
from .pieces import COMBINERS, Inside, Pieces, Source, Target


class Slabs(NamedTuple):
    """How a block holds a piece, or its chunk of one."""

    number: int
    columns: int  # of each

    @property
    def padded(self) -> int:
        return self.number * self.columns


def _per_row_first(code: Code) -> list[int]:
    """The positions, with those first that no tile leads to.

    A division has a branch, which the assembler moves nothing across. Tiles made before it would all be held.
    """
    of_tiles: set[int] = set()
    for position, each in enumerate(code.instructions):
        if each.width > 1 or not of_tiles.isdisjoint(each.operands):
            of_tiles.add(position)
    return sorted(range(len(code.instructions)), key=lambda position: position in of_tiles)


def in_slabs(pieces: Pieces, slabs_of: Callable[[int], Slabs]) -> Pieces:
    """The same code, with a value for each slab. `slabs_of` takes a piece's length."""
    graph = Graph()
    slots: dict[Source | Inside, int] = {}
    values: dict[int, list[Node]] = {}  # by position, then by slab

    def operand_in(position: int, slab: int) -> Node:
        """A value of width 1 serves every slab."""
        return values[position][slab % len(values[position])]

    for position in _per_row_first(pieces.code):
        op, operands, dtype, detail, length = pieces.code.instructions[position]
        slabs = slabs_of(length)
        width = length if slabs.number == 1 else slabs.columns
        nodes = []
        for slab in range(slabs.number):
            if op is TENSOR:
                read = replace(pieces.reads[detail], slab=slab)
                nodes.append(graph.add(TENSOR, (), dtype, slots.setdefault(read, len(slots)), width))
            elif op.kind is Kind.REDUCTION:
                nodes.append(op(reduce(COMBINERS[op], values[operands[0]])))
            else:
                nodes.append(graph.add(op, [operand_in(each, slab) for each in operands], dtype, detail, width))
        values[position] = nodes

    results: dict[Target, int] = {}
    for target, position in zip(pieces.targets, pieces.code.results, strict=True):
        for slab in range(slabs_of(target.length).number):
            results[target._replace(slab=slab)] = operand_in(position, slab).position
    code = graph.extract(list(results.values()), is_exact=pieces.code.is_exact)
    return Pieces(code, list(slots), list(results))
