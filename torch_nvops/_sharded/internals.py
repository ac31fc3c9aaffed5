"""Every private name of DTensor that the package uses."""

from torch import Tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor, Placement, Shard
from torch.distributed.tensor.placement_types import _StridedShard


def cut_of(placement: Placement) -> tuple[int, int] | None:
    """The dimension that a placement shards, and in how many stretches of it each rank has a chunk.

    There are several where FSDP shards a dimension that tensor parallelism has sharded already.
    """
    if isinstance(placement, _StridedShard):
        return placement.dim, int(placement.split_factor)
    return (placement.dim, 1) if isinstance(placement, Shard) else None


def placement_of(dim: int, stretches: int) -> Placement:
    return Shard(dim) if stretches == 1 else _StridedShard(dim, split_factor=stretches)


def awaited(shard: Tensor) -> Tensor:
    """The plain tensor behind one that a collective may still be writing."""
    return shard.wait() if isinstance(shard, AsyncCollectiveTensor) else shard


def replicates_implicitly() -> bool:
    """Whether this is inside `implicit_replication()`."""
    return DTensor._op_dispatcher._allow_implicit_replication
