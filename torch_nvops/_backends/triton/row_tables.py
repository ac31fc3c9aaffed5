"""Describes pieces of tensors, and passes over them, in the row kernel's terms."""

from collections.abc import Sequence
from dataclasses import replace

from ..._ir.graph import Instruction
from ..._ir.op import TENSOR
from ...triton_kernels.arithmetic import convert
from ...triton_kernels.rows import Extent, Piece, Read, Write
from ...triton_kernels.steps import Body, Statement
from .launch import TRITON_TYPES
from .row_tiling import Tiling
from .row_walk import GROUP, Operand


class Tables:
    """Numbers the pieces and extents of a launch. Each has a part to specialise on, and a part that is an argument."""

    def __init__(self, operands: Sequence[Operand], tiles: Tiling) -> None:
        self.operands, self.tiles = operands, tiles
        self.extents: dict[tuple[Extent, int], int] = {}
        self.pieces: dict[tuple[Piece, tuple[int, int]], int] = {}

    def extent(self, length: int, in_tile: int) -> int:
        ends = "tile" if length == in_tile * self.tiles.chunks else "anywhere" if length % GROUP else "group"
        return self.extents.setdefault((Extent(in_tile, ends), length), len(self.extents))

    def piece(self, tensor: int, columns: range, in_tile: int, access: str) -> int:
        step = self.operands[tensor].step
        piece = Piece(tensor, self.extent(len(columns), in_tile), access)
        return self.pieces.setdefault((piece, (columns.start * step, columns.step * step)), len(self.pieces))

    def read(self, tensor: int, columns: range, instruction: Instruction) -> Read:
        operand, in_tile = self.operands[tensor], self.tiles.columns(len(columns))
        content = "values" if instruction.op is TENSOR else "index"
        if content == "values" and (pairs := operand.pairs(columns)):
            content, columns, in_tile = ("evens", "odds")[columns.start % 2], pairs, 2 * in_tile
        piece = self.piece(tensor, columns, in_tile, operand.access(columns))
        return Read(content, piece, TRITON_TYPES[instruction.dtype])

    def writes(self, tensor: int, results: dict[range | None, int], summed: bool) -> list[Write]:
        """`results` says which of the code's results each piece of this tensor gets."""
        operand, found = self.operands[tensor], []
        for own, result in results.items():
            columns, in_tile = (own, self.tiles.columns(len(own))) if own else (range(self.tiles.chunks), 1)
            parts: tuple[int, ...] = (result,)
            if (pairs := operand.pairs(columns)) and pairs[::2] in results and pairs[1::2] in results:
                columns, in_tile, parts = pairs, 2 * in_tile, (results[pairs[::2]], results[pairs[1::2]])
            access = operand.access(columns).replace("uniform", "contiguous")  # only the first chunk writes one column
            found.append(Write(self.piece(tensor, columns, in_tile, access), parts, summed))
        return list(dict.fromkeys(found))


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
