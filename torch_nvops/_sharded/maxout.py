"""Maxout on a DTensor. Only a cut that parts a group's members needs communication."""

from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from .._api.maxout import maxout
from .._ops.maxout import Groups
from .internals import cut_of
from .shards import Placements, from_shard, on_one_mesh, to_shard


def _placements(groups: Groups, x: DTensor) -> Placements:
    """Where x must lie: as it does, but for partial sums, and for cuts that part a group."""
    cuts = [cut_of(placement) for placement in x.placements]
    chunks = 1  # into which the ranks cut the dimension of the groups
    for axis, cut in enumerate(cuts):
        if cut and cut.dim == groups.dim:
            chunks *= x.device_mesh.size(axis) * cut.stretches
    results = x.shape[groups.dim] // groups.pieces
    groups_are_whole = chunks == 1 or (groups.adjacent and results % chunks == 0)
    return tuple(
        placement if cut and (cut.dim != groups.dim or groups_are_whole) else Replicate()
        for placement, cut in zip(x.placements, cuts, strict=True)
    )


def maxout_sharded(groups: Groups, x: Tensor) -> Tensor:
    (x,) = on_one_mesh((x,))
    placements = _placements(groups, x)
    shard = to_shard(x, placements, placements)
    if x.device_mesh.get_coordinate() is not None:  # else the shard is a placeholder, without the dimensions
        shard = maxout(shard, groups.pieces, groups.dim, groups.grouping)
    return from_shard(shard, x.device_mesh, placements, groups.result_shape(x.shape))
