"""Every private name of DTensor that the package uses."""

from typing import NamedTuple

from torch import Tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor, Placement, Shard
from torch.distributed.tensor.placement_types import _StridedShard


class Cut(NamedTuple):
    """How a placement shards a tensor."""

    dim: int
    # A rank has a chunk of each stretch. There are several where FSDP shards what tensor parallelism has already.
    stretches: int


def cut_of(placement: Placement) -> Cut | None:
    if isinstance(placement, _StridedShard):
        return Cut(placement.dim, int(placement.split_factor))
    return Cut(placement.dim, 1) if isinstance(placement, Shard) else None


def placement_of(dim: int, stretches: int) -> Placement:
    return Shard(dim) if stretches == 1 else _StridedShard(dim, split_factor=stretches)


def awaited(shard: Tensor) -> Tensor:
    """The plain tensor behind one that a collective may still be writing."""
    return shard.wait() if isinstance(shard, AsyncCollectiveTensor) else shard


def replicates_implicitly() -> bool:
    """Whether this is inside `implicit_replication()`."""
    return DTensor._op_dispatcher._allow_implicit_replication
