"""Maxout's derivatives, on both routes. Backward keeps the number of each winning piece, and nothing else."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._backends import forced_backend
from ..._backends.eager.maxout import Groups, largest, picked, routed, winners_of
from ..._compat import applier, are_plain, dispatched_applier, is_direct, is_transforming, primal
from ..._runtime.planning import Geometry, geometry
from .plan import backward_plan, forward_plan

Call = tuple[Groups, str, Geometry]  # with the forced back end and the input's geometry


def _backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
    (groups, forced, at), (winners,) = ctx.call, ctx.saved_tensors
    if at and not torch.is_grad_enabled() and not torch.compiler.is_compiling() and is_direct((grad, winners)):
        return None, backward_plan(groups, forced, at, geometry(grad), geometry(winners))(grad, winners)
    return None, routed(groups, grad, winners)


class DirectMaxout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, x: Tensor) -> Tensor:
        result, winners = forward_plan(*call, True)(x)
        ctx.call = call
        ctx.save_for_backward(winners)
        return result

    backward = staticmethod(_backward)


class DispatchedMaxout(torch.autograd.Function):
    """The Autograd key of the operator."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Groups, bool, Callable[[], Tensor]], x: Tensor) -> Tensor:
        groups, needs_grad, proceed = call
        result = proceed()
        ctx.call = groups, forced_backend(), geometry(x) if not is_transforming() and are_plain((x,)) else None
        if needs_grad:
            ctx.save_for_backward(winners_of(groups, x, result))
        ctx.save_for_forward(x)
        return result

    backward = staticmethod(_backward)

    @staticmethod
    def jvp(ctx: Any, _: None, tangent: Tensor) -> Tensor:
        groups, x = ctx.call[0], primal(ctx.saved_tensors[0])
        return picked(groups, tangent, winners_of(groups, x, largest(groups, x)))


_apply_direct, _apply_dispatched = applier(DirectMaxout), dispatched_applier(DispatchedMaxout)


def run_directly(groups: Groups, x: Tensor) -> Tensor:
    call = groups, forced_backend(), geometry(x)
    return _apply_direct(call, x) if x.requires_grad and torch.is_grad_enabled() else forward_plan(*call, False)(x)[0]


def run_dispatched(groups: Groups, x: Tensor, proceed: Callable[[], Tensor]) -> Tensor:
    """`proceed` is the rest of the operator's call."""
    return _apply_dispatched((groups, x.requires_grad and torch.is_grad_enabled(), proceed), x)
