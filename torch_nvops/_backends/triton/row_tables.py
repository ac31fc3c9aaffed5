"""Describes pieces of tensors in the row kernel's terms.

A piece has a part that the kernel is specialised on, and a part that is an argument. So the second
halves of heads of 96 and of 128 share a kernel:

    x[..., 48:96]     Piece(tensor=0, extent=0, access="wide")    start 48, step 1
                      Extent(columns=64, ...)                     length 48
"""

from collections.abc import Mapping, Sequence

from ..._ir.op import TENSOR
from ...triton_kernels.rows import Extent, Piece, Read, Write
from .blocks import GROUP
from .launch import Integers
from .pieces import Inside, Source, Target
from .row_tiling import Tiling
from .row_walk import Operand
from .slabs import Slabs


class Tables:
    """Numbers the pieces and extents of a launch, as its reads and writes come to need them."""

    def __init__(self, operands: Sequence[Operand], tiles: Tiling) -> None:
        self._operands = operands
        self._columns = tiles.columns
        self._keeps_weights = tiles.keeps_weights
        self._extents: dict[tuple[Extent, int], int] = {}  # each with its length
        self._pieces: dict[tuple[Piece, tuple[int, int]], int] = {}  # each with its start and step

    @property
    def extents(self) -> tuple[Extent, ...]:
        return tuple(extent for extent, _ in self._extents)

    @property
    def pieces(self) -> tuple[Piece, ...]:
        return tuple(piece for piece, _ in self._pieces)

    @property
    def geometry(self) -> tuple[Integers, ...]:
        """The kernel's argument of that name."""
        return tuple(place for _, place in self._pieces), tuple(length for _, length in self._extents)

    def read(self, tensor: int, source: Source) -> Read:
        operand, columns = self._operands[tensor], source.columns
        slabs = self._columns.slabs(len(columns))
        if source.instruction.op is not TENSOR:
            return Read("index", self._piece(tensor, columns, slabs, operand.access(columns)), source.slab)
        if source.content != "values":
            return Read(source.content, self._piece(tensor, columns, slabs, "uniform"), source.slab)
        content = "values"
        pairs = operand.pairs(columns)
        if pairs:
            content = "odds" if columns.start % 2 else "evens"
            columns, slabs = pairs, _with_neighbours(slabs)
        piece = self._piece(tensor, columns, slabs, operand.access(columns))
        return Read(content, piece, source.slab, is_kept=self._keeps_weights and operand.is_fixed)

    def inside(self, inside: Inside) -> Read:
        return Read("inside", self._extent(inside.length, self._columns.slabs(inside.length)), inside.slab)

    def write(self, tensor: int, target: Target, results: Mapping[Target, int], summed: bool) -> Write:
        """`results` says which of the code's results each target gets. Evens and odds may share one write."""
        operand = self._operands[tensor]
        slabs = self._columns.slabs(target.length)
        columns = target.columns or range(self._columns.chunks)
        parts: tuple[int, ...] = (results[target],)
        pairs = operand.pairs(columns)
        if pairs:
            evens, odds = target._replace(columns=pairs[::2]), target._replace(columns=pairs[1::2])
            if evens in results and odds in results:
                columns, slabs, parts = pairs, _with_neighbours(slabs), (results[evens], results[odds])

        # A block writes a lone column, or its chunk's column, only if the mask says that it is its own.
        access = operand.access(columns)
        if access == "uniform" or not target.columns:
            access = "contiguous" if operand.step == 1 or len(columns) == 1 else "strided"
        return Write(self._piece(tensor, columns, slabs, access), target.slab, parts, summed)

    def _extent(self, length: int, slabs: Slabs) -> int:
        chunks = self._columns.chunks
        if length == slabs.padded * chunks:
            full_slabs = slabs.number
        elif chunks == 1:
            full_slabs = slabs.number - 1
        else:  # any slab of a last chunk may be padding
            full_slabs = 0
        extent = Extent(slabs.columns, slabs.number, full_slabs, ends_with_group=length % GROUP == 0)
        return self._extents.setdefault((extent, length), len(self._extents))

    def _piece(self, tensor: int, columns: range, slabs: Slabs, access: str) -> int:
        step = self._operands[tensor].step
        piece = Piece(tensor, self._extent(len(columns), slabs), access)
        place = columns.start * step, columns.step * step
        return self._pieces.setdefault((piece, place), len(self._pieces))


def _with_neighbours(slabs: Slabs) -> Slabs:
    return slabs._replace(columns=2 * slabs.columns)
