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
            cut = cut_of(placement)
            if cut is None:
                return Replicate()
            dim = cut.dim + len(shape) - len(self.shape)  # broadcasting lines dimensions up from the end
            if dim < 0 or shape[dim] != self.shape[cut.dim]:
                return Replicate()
            return placement_of(dim, cut.stretches)

        return tuple(map(aligned, self.placements))


def result_of(operands: Sequence[DTensor], shape: Shape) -> Placed:
    """Along each dimension of the mesh, the largest sharded operand stays where it is. Nothing stays partial."""
    largest_first = sorted(operands, key=lambda operand: -operand.numel())
    wishes = [Placed(operand.shape, operand.placements).aligned_to(shape) for operand in largest_first]
    placements = []
    for along_axis in zip(*wishes, strict=True):
        sharded = [placement for placement in along_axis if cut_of(placement)]
        placements.append(sharded[0] if sharded else Replicate())
    return Placed(shape, tuple(placements))
