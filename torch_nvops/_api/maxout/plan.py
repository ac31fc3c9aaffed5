"""From maxout of an ordinary tensor to a back end."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..._backends import backend_module
from ..._backends.eager.maxout import Groups
from ..._backends.task import Buffer
from ..._ir.shapes import dense, memory_order, result_strides
from ..._runtime.planning import Geometry, buffer_of, plan_cache, saved_buffer


def _prepare(groups: Groups, forced: str, device: torch.device, *operands: Buffer, backward: bool) -> Callable:
    if 0 in operands[0].shape:
        return lambda _: None
    return backend_module("maxout", device, forced).prepare(groups, operands, device, backward)


def _result(groups: Groups, x: Buffer, dtype: torch.dtype) -> Buffer:
    shape = groups.result_shape(x.shape)
    return Buffer(dtype, shape, result_strides(shape, [(shape, x.strides)]))


@plan_cache
def forward_plan(
    groups: Groups, forced: str, at: Geometry, with_winners: bool, out_at: Geometry | None = None
) -> Callable[..., tuple[Tensor, ...]]:
    """Takes x and perhaps `out`. Gives the result and perhaps the winners."""
    x, device = buffer_of(at), at[-1]
    outputs = [buffer_of(out_at) if out_at else _result(groups, x, x.dtype)]
    outputs += [_result(groups, x, groups.winner_type)] * with_winners
    run = _prepare(groups, forced, device, x, *outputs, backward=False)
    allocators = [] if out_at else [each.allocator(device) for each in outputs]

    def forward(*given: Tensor) -> tuple[Tensor, ...]:
        tensors = *given, *[allocate() for allocate in allocators]
        run(tensors)
        return tensors[1:]

    return forward


@plan_cache
def backward_plan(
    groups: Groups, forced: str, at: Geometry, grad_at: Geometry, winners_at: Geometry
) -> Callable[[Tensor, Tensor], Tensor]:
    """Takes the result's gradient and the winners. Gives the gradient of x, which lay as `at` says."""
    x, device = buffer_of(at), at[-1]
    target = Buffer(x.dtype, x.shape, dense(x.shape, memory_order(result_strides(x.shape, [(x.shape, x.strides)]))))
    saved = saved_buffer(_result(groups, x, groups.winner_type), device, winners_at)
    run = _prepare(groups, forced, device, target, buffer_of(grad_at), saved, backward=True)
    allocate = target.allocator(device)

    def backward(grad: Tensor, winners: Tensor) -> Tensor:
        run((result := allocate(), grad, winners))
        return result

    return backward
