"""Seeded fills on larger meshes. They need no communication, so this process plays each rank in turn."""

import contextlib
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing._internal.distributed.fake_pg import FakeStore

import torch_nvops as nv

RANKS = range(6)


@contextlib.contextmanager
def as_rank(rank):
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=len(RANKS))
    try:
        # DTensor's caches would mistake an equal mesh for another rank's.
        yield init_device_mesh("cpu", (2, 3), mesh_dim_names=(f"data{rank}", f"tensor{rank}"))
    finally:
        dist.destroy_process_group()


def check_refill(tensor):
    """`tensor` was cut by torch from the one-device values."""
    expected = tensor.to_local().clone()
    tensor.to_local().fill_(torch.nan)
    assert torch.equal(nv.normal_(tensor, seed=5).to_local(), expected), tensor.placements


@pytest.mark.slow
@pytest.mark.parametrize("rank", RANKS)
def test_any_placements(rank):
    choices = [Replicate(), Shard(0), Shard(1), _StridedShard(0, split_factor=3), _StridedShard(1, split_factor=2)]
    with as_rank(rank) as mesh:
        for shape, placements in itertools.product([(12, 6), (13, 5, 2), (2, 1)], itertools.product(choices, repeat=2)):
            check_refill(distribute_tensor(nv.fill_normal(shape, seed=5), mesh, placements, src_data_rank=None))


@pytest.mark.slow
@pytest.mark.parametrize("rank", RANKS)
def test_fsdp_over_tensor_parallelism(rank):
    with as_rank(rank) as mesh:
        for rows, dim in itertools.product((12, 9, 11), (0, 1)):
            layer, whole = nn.Linear(7, rows, bias=False), nv.fill_normal((rows, 7), seed=5)
            layer.weight = nn.Parameter(
                distribute_tensor(whole, mesh[f"tensor{rank}"], [Shard(dim)], src_data_rank=None)
            )
            fully_shard(layer, mesh=mesh[f"data{rank}"])
            with torch.no_grad():
                check_refill(layer.weight)
