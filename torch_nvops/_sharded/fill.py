"""Fills of DTensors. All ranks share one seed, and an element depends on its index in the whole."""

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from .._api.fill.arguments import LINSPACE, FillCall
from .._api.fill.operators import lowered
from .._api.fill.steps import write_random
from .._ops.random import draw_seed
from .._runtime.destination import is_writable
from .._runtime.lookup import needs_of
from .boxes import boxes
from .internals import awaited
from .seeds import seed_of_shard
from .shards import from_shard, on_one_mesh, to_shard


def _agreed(fill: FillCall, mesh: DeviceMesh) -> FillCall:
    """The fill with plain parameters and a seed, the same on every rank."""
    everywhere = (Replicate(),) * mesh.ndim
    alpha, beta = (
        to_shard(each, everywhere, everywhere) if isinstance(each, DTensor) else each
        for each in (fill.alpha, fill.beta)
    )
    seed: int | Tensor | None = fill.seed
    if seed is None and fill.name != LINSPACE:
        seed = seed_of_shard(draw_seed(fill.device, fill.generator), mesh, everywhere)
    return fill._replace(alpha=alpha, beta=beta, seed=seed, generator=None)  # type: ignore[arg-type]


def _replicated(fill: FillCall, mesh: DeviceMesh) -> DTensor:
    whole = fill.empty() if mesh.get_coordinate() is None else lowered(_agreed(fill, mesh))
    return from_shard(whole, mesh, (Replicate(),) * mesh.ndim, fill.shape)


def create_sharded(fill: FillCall) -> DTensor:
    """A fill whose alpha or beta is a DTensor."""
    first, *_ = on_one_mesh(fill.tensors())
    return _replicated(fill, first.device_mesh)


def overwrite_sharded(tensor: Tensor, fill: FillCall) -> Tensor:
    tensor, *parameters = on_one_mesh([tensor, *fill.tensors()])
    mesh, shard = tensor.device_mesh, awaited(tensor.to_local())
    if tensor.is_meta or mesh.get_coordinate() is None:
        return tensor
    is_partial = any(placement.is_partial() for placement in tensor.placements)
    # copy_ knows how to split a sum into terms, to pass a gradient on and to be traced.
    if is_partial or needs_of([tensor, *parameters]) or not is_writable(shard):
        return tensor.copy_(_replicated(fill, mesh))
    fill = _agreed(fill, mesh)
    # A parameter may be a view of the shard.
    alpha, beta = (each.clone() if isinstance(each, Tensor) else each for each in (fill.alpha, fill.beta))
    for view, offsets in boxes(tensor, shard):
        write_random(fill._replace(alpha=alpha, beta=beta), view, offsets)
    torch.autograd.graph.increment_version([tensor, shard])
    return tensor
