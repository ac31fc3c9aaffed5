"""Where an elementwise result lies on the mesh, and where its operands must then lie."""

from collections.abc import Sequence
from typing import NamedTuple

from torch.distributed.tensor import DTensor, Placement, Replicate

from .._ir.shapes import Shape
from .internals import cut_of, placement_of
from .shards import Placements


class Placed(NamedTuple):
    shape: Shape
    placements: Placements

    def aligned_to(self, shape: Sequence[int]) -> Placements:
        """The same cuts in a shape that broadcasts with this one. What cannot be cut alike is replicated."""

        def aligned(placement: Placement) -> Placement:
            if cut := cut_of(placement):
                dim, stretches = cut
                moved = dim + len(shape) - len(self.shape)
                if moved >= 0 and shape[moved] == self.shape[dim]:
                    return placement_of(moved, stretches)
            return Replicate()

        return tuple(map(aligned, self.placements))


def result_of(operands: Sequence[DTensor], shape: Shape) -> Placed:
    """Along each dimension of the mesh, the largest sharded operand stays where it is. Nothing stays partial."""
    by_size = sorted(operands, key=lambda operand: -operand.numel())
    wishes = zip(*[Placed(operand.shape, operand.placements).aligned_to(shape) for operand in by_size], strict=True)
    return Placed(shape, tuple(next(filter(cut_of, wished), Replicate()) for wished in wishes))
