"""Describes pieces of tensors, and passes over them, in the row kernel's terms."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..._ir.op import TENSOR
from ...triton_kernels.arithmetic import convert
from ...triton_kernels.rows import Extent, Piece, Read, Write
from ...triton_kernels.steps import Body, Statement
from .blocks import GROUP
from .pieces import Source, Target
from .row_tiling import Columns
from .row_walk import Operand
from .slabs import Slabs


class Tables:
    """Numbers the pieces and extents of a launch. Each has a part to specialise on, and a part that is an argument."""

    def __init__(self, operands: Sequence[Operand], columns: Columns) -> None:
        self.operands, self.columns = operands, columns
        self.extents: dict[tuple[Extent, int], int] = {}  # each with its length
        self.pieces: dict[tuple[Piece, tuple[int, int]], int] = {}  # each with its start and step, in elements

    def extent(self, length: int, slabs: Slabs) -> int:
        if length == slabs.padded * self.columns.chunks:
            full = slabs.number
        else:
            full = slabs.number - 1 if self.columns.chunks == 1 else 0
        extent = Extent(slabs.columns, slabs.number, full, ends_with_group=length % GROUP == 0)
        return self.extents.setdefault((extent, length), len(self.extents))

    def piece(self, tensor: int, columns: range, slabs: Slabs, access: str) -> int:
        step = self.operands[tensor].step
        piece = Piece(tensor, self.extent(len(columns), slabs), access)
        return self.pieces.setdefault((piece, (columns.start * step, columns.step * step)), len(self.pieces))

    def read(self, tensor: int, source: Source) -> Read:
        operand, columns = self.operands[tensor], source.columns
        slabs = self.columns.slabs(len(columns))
        content = "values" if source.instruction.op is TENSOR else "index"
        if content == "values" and (pairs := operand.pairs(columns)):
            content = "odds" if columns.start % 2 else "evens"
            columns, slabs = pairs, _with_neighbours(slabs)
        piece = self.piece(tensor, columns, slabs, operand.access(columns))
        return Read(content, piece, source.slab, operand.is_fixed)

    def write(self, target: Target, results: Mapping[Target, int], summed: bool) -> Write:
        """`results` says which of the code's results each target gets. Evens and odds may share one write."""
        operand, slabs = self.operands[target.output], self.columns.slabs(target.length)
        columns = target.columns or range(self.columns.chunks)
        parts: tuple[int, ...] = (results[target],)
        if pairs := operand.pairs(columns):
            evens, odds = target._replace(columns=pairs[::2]), target._replace(columns=pairs[1::2])
            if evens in results and odds in results:
                columns, slabs, parts = pairs, _with_neighbours(slabs), (results[evens], results[odds])
        access = operand.access(columns)
        if access == "uniform" or not target.columns:  # each column has one chunk that writes it
            access = "contiguous" if operand.step == 1 or len(columns) == 1 else "strided"
        return Write(self.piece(target.output, columns, slabs, access), target.slab, parts, summed)


def _with_neighbours(slabs: Slabs) -> Slabs:
    return slabs._replace(columns=2 * slabs.columns)


def passes_of(body: Body, leaves: int, carries: list[int]) -> tuple[Body, ...]:
    """One for each round of reductions, and one to write. `carries` are the places of those reads among the leaves."""
    rounds, closers = [0] * leaves, {}  # how many reductions lie upstream of a value, one after the other
    for place, step in enumerate(body.steps, leaves):
        if closes := step.operands[-1] in carries:
            closers[step.operands[-1]] = place
        rounds.append(max(rounds[operand] for operand in step.operands) + closes)

    def pass_after(done: int) -> Body:
        finished = {place for place in closers.values() if rounds[place] <= done}
        steps = tuple(
            Statement(convert, step.operands[-1:], step.dtype) if place in finished else step
            for place, step in enumerate(body.steps, leaves)
        )
        updated = tuple(closers[carry] if rounds[closers[carry]] == done + 1 else carry for carry in carries)
        return replace(body, steps=steps, results=updated if done < max(rounds) else body.results)

    return tuple(map(pass_after, range(max(rounds) + 1)))
