"""From a DTensor to this rank's shard, and back. Each way is the other's derivative.

`to_local` and `from_local` alone would gather the gradient of an operand that was only cut, would hand the kernels
tensors that a collective is still writing, and would miss a write to a DTensor whose shard backward reads.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate

from .._ir.shapes import dense, memory_order
from .internals import awaited, replicates_implicitly

Placements = tuple[Placement, ...]


def on_one_mesh(tensors: Sequence[Tensor]) -> list[DTensor]:
    """As in torch, a plain tensor of one element may join DTensors, and counts as replicated."""
    mesh, *others = (tensor.device_mesh for tensor in tensors if isinstance(tensor, DTensor))
    for other in others:
        if other != mesh:
            raise RuntimeError(f"nvops: expected all DTensors on one mesh, but got {mesh} and {other}")
    for tensor in tensors:
        if not isinstance(tensor, DTensor) and tensor.numel() != 1 and not replicates_implicitly():
            raise RuntimeError(
                f"nvops: got DTensors mixed with a plain tensor of shape {tuple(tensor.shape)}; distribute it first"
            )
    return [tensor if isinstance(tensor, DTensor) else DTensor.from_local(tensor, mesh) for tensor in tensors]


def to_shard(tensor: DTensor, placements: Placements, work: Placements) -> Tensor:
    """This rank's part of `tensor` under `placements`, for a computation whose result is placed as `work`."""
    # Where the ranks do different work with one replica, each finds only a term of its gradient.
    gradient = tuple(
        Partial() if own.is_replicate() and not result.is_replicate() else own
        for own, result in zip(placements, work, strict=True)
    )
    return _ToShard.apply(tensor, placements, gradient)


def from_shard(
    shard: Tensor, mesh: DeviceMesh, placements: Placements, shape: Sequence[int], saved: Sequence[DTensor] = ()
) -> DTensor:
    """The whole of which `shard` is a part. Backward raises if one of the DTensors `saved` has changed since."""
    return _FromShard.apply(shard, mesh, placements, torch.Size(shape), saved)


class _ToShard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: DTensor, placements: Placements, gradient: Placements) -> Tensor:
        ctx.whole = tensor.device_mesh, gradient, tensor.shape
        if tensor.placements != placements:
            tensor = tensor.redistribute(placements=placements)
        return awaited(tensor.to_local()).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return from_shard(grad, *ctx.whole), None, None


class _FromShard(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, shard: Tensor, mesh: DeviceMesh, placements: Placements, shape: torch.Size, saved: Sequence[DTensor]
    ) -> DTensor:
        ctx.placements = placements
        ctx.save_for_backward(*saved)
        order = memory_order(shard.stride())
        has_gaps = not shard.permute(order[::-1]).is_contiguous()
        if shard.is_contiguous() or has_gaps:  # the whole lies in the order in which its shards do
            shard, stride = shard.contiguous(), dense(shape)
        else:
            stride = dense(shape, order)
        return DTensor.from_local(shard.detach(), mesh, placements, shape=shape, stride=stride)

    @staticmethod
    def backward(ctx: Any, grad: DTensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # compares their versions: a write to a DTensor does not count as one to its shard
        placements = tuple(Replicate() if each.is_partial() else each for each in ctx.placements)
        return to_shard(grad, placements, ctx.placements), None, None, None, None
