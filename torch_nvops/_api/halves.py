"""Gating one half of a tensor with the other, as gated units do with the result of one projection.

The gradient of `chunk` is a `cat`, which would nearly double backward's traffic. Here the backward kernel writes both
gradients into one buffer, and that buffer is the whole tensor's gradient.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._compat import applier, is_direct, is_stand_in, shares_storage
from .._fuse.fuse import fuse
from .._fuse.trace import Proxy, record
from .._ir.dtypes import check_tensor
from .operator import OPERATORS


class _Halves(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, dim: int) -> tuple[Tensor, ...]:
        ctx.dim, ctx.shape = dim, whole.shape
        return whole.chunk(2, dim)

    @staticmethod
    def backward(ctx: Any, first: Tensor, second: Tensor) -> tuple[Tensor, None]:
        if not torch.is_grad_enabled() and is_direct((first, second)) and _adjoin(first, second, ctx.dim):
            return first.as_strided(ctx.shape, first.stride()), None
        return torch.cat([first, second], ctx.dim), None


def _adjoin(first: Tensor, second: Tensor, dim: int) -> bool:
    end = first.storage_offset() + first.size(dim) * first.stride(dim)
    return shares_storage(first, second) and (second.storage_offset(), second.stride()) == (end, first.stride())


_split = applier(_Halves)


@fuse
def _gated(name: str, gate: int, dim: int, first: Tensor, second: Tensor) -> Tensor:
    halves = [record("first_half", first, detail=dim) if type(first) is Proxy else first, second]
    return OPERATORS[name].call(halves[gate], (), False, None) * halves[1 - gate]


def gate_halves(operation: str, name: str, whole: Tensor, dim: int, *, gate: int) -> Tensor:
    """The activation `name` of half number `gate`, times the other half."""
    if is_stand_in(whole):
        halves = whole.chunk(2, dim)
        return OPERATORS[name].call(halves[gate], (), False, None) * halves[1 - gate]
    check_tensor(operation, "input", whole)
    if not -whole.dim() <= dim < whole.dim():
        raise IndexError(f"{operation}: dim must be in [{-whole.dim()}, {whole.dim() - 1}], not {dim}")
    if whole.size(dim) % 2:
        error = RuntimeError if operation == "GLU" else ValueError  # as torch's GLU does
        raise error(f"{operation}: the input's size along dim {dim} must be even, not {whole.size(dim)}")
    joins = not is_compiling() and whole.requires_grad and is_direct((whole,))
    return _gated(name, gate, dim, *(_split(whole, dim) if joins else whole.chunk(2, dim)))
