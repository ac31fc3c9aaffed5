"""Seeds that ranks drew from their own generators, made to suit a placement."""

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate

from .._runtime.library import define
from .internals import awaited
from .shards import Placements

_GOLDEN = 0x9E3779B97F4A7C15  # spreads small numbers over both words of Philox's key

# An operator, so that no compiled graph holds a rank: ranks may share torch.compile's cache.
_WITH_RANK = define(
    "_with_rank(Tensor seed) -> Tensor",
    lambda seed: seed ^ (torch.distributed.get_rank() * _GOLDEN % 2**63),
    meta=lambda seed: torch.empty_like(seed),
)


def seed_of_shard(seed: Tensor, mesh: DeviceMesh, placements: Placements) -> Tensor:
    """A seed that replicas share, and that differs between shards even if every rank drew the same.

    Only replicas talk, and nobody waits for the host.
    """
    among_replicas = [Partial("max") if placement.is_replicate() else Replicate() for placement in placements]
    return awaited(DTensor.from_local(_WITH_RANK(seed), mesh, among_replicas).full_tensor())
