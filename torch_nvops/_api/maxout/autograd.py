"""Maxout's derivatives, on both routes. Backward keeps the number of each winning piece, and nothing else."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._backends.eager.maxout import Groups, largest, picked, routed, winners_of
from ..._compat import applier, are_plain, forward_mode, is_direct, is_transforming, one_transform_level, primal
from .plan import plan_for


def _backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
    (groups, plan), (winners,) = ctx.call, ctx.saved_tensors
    if plan and not torch.is_grad_enabled() and not torch.compiler.is_compiling() and is_direct((grad, winners)):
        return None, plan.backward(grad, winners)
    return None, routed(groups, grad, winners)


class Maxout(torch.autograd.Function):
    """The direct route."""

    @staticmethod
    def forward(ctx: Any, groups: Groups, x: Tensor) -> Tensor:
        plan = plan_for(groups, x)
        result, winners = plan.forward_with_winners(x)
        ctx.call = groups, plan
        ctx.save_for_backward(winners)
        return result

    backward = staticmethod(_backward)


class DispatchedMaxout(torch.autograd.Function):
    """The Autograd key of the operator."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Groups, bool, Callable[[], Tensor]], x: Tensor) -> Tensor:
        groups, needs_grad, proceed = call
        result = proceed()
        ctx.call = groups, plan_for(groups, x) if not is_transforming() and are_plain((x,)) else None
        if needs_grad:
            ctx.save_for_backward(winners_of(groups, x, result))
        ctx.save_for_forward(x)
        return result

    backward = staticmethod(_backward)

    @staticmethod
    def jvp(ctx: Any, _: None, tangent: Tensor) -> Tensor:
        groups = ctx.call[0]
        with forward_mode(True):  # autograd turns it off here, which would give an outer jvp a silent zero
            x = primal(ctx.saved_tensors[0])
            return picked(groups, tangent, winners_of(groups, x, largest(groups, x)))


_apply_direct, _apply_dispatched = applier(Maxout), applier(DispatchedMaxout)


def run_directly(groups: Groups, x: Tensor) -> Tensor:
    return _apply_direct(groups, x) if x.requires_grad and torch.is_grad_enabled() else plan_for(groups, x).forward(x)


def run_dispatched(groups: Groups, x: Tensor, proceed: Callable[[], Tensor]) -> Tensor:
    """`proceed` is the rest of the operator's call."""
    needs_grad = x.requires_grad and torch.is_grad_enabled()
    with one_transform_level():
        return _apply_dispatched((groups, needs_grad, proceed), x)
