"""Maxout on a DTensor. Only a cut that parts a group's members needs communication."""

import math

from torch import Tensor
from torch.distributed.tensor import Replicate

from .._api.maxout import maxout
from .._ops.maxout import Groups
from .internals import cut_of
from .shards import from_shard, on_one_mesh, to_shard


def maxout_sharded(groups: Groups, x: Tensor) -> Tensor:
    (x,) = on_one_mesh((x,))
    mesh, shape, (pieces, dim, adjacent) = x.device_mesh, groups.result_shape(x.shape), groups
    cuts = [cut_of(placement) for placement in x.placements]
    chunks = math.prod(mesh.size(axis) * cut[1] for axis, cut in enumerate(cuts) if cut and cut[0] == dim)
    groups_are_whole = chunks == 1 or (adjacent and shape[dim] % chunks == 0)
    placements = tuple(
        placement if cut and (cut[0] != dim or groups_are_whole) else Replicate()
        for placement, cut in zip(x.placements, cuts, strict=True)
    )
    shard = to_shard(x, placements, placements)
    if mesh.get_coordinate() is not None:  # else the shard is a placeholder, without the dimensions
        shard = maxout(shard, pieces, dim, groups.grouping)
    return from_shard(shard, mesh, placements, shape)
