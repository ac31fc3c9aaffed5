"""A random fill as a pure function of tensors, its seed among them: what autograd, vmap and compilers work on."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._backends import backend, backend_for, forced_backend
from ..._backends.eager.fill import affine, bounds
from ..._compat import below_autograd, dispatched_applier
from ..._ir.dtypes import computed_in
from ..._runtime.library import define
from .arguments import NORMAL
from .plan import write_random


def _kernel(
    seed: Tensor, alpha: Tensor, beta: Tensor, name: str, shape: list[int], dtype: torch.dtype, drawn_as: torch.dtype
) -> Tensor:
    out = seed.new_empty(shape, dtype=dtype)
    write_random(name, out, alpha, beta, seed, drawn_as)
    return out


def _noise(seed: Tensor, name: str, shape: list[int], drawn_as: torch.dtype) -> Tensor:
    """The fill for alpha 0 and beta 1, before it is rounded."""
    zero, one = (torch.full((), value, dtype=torch.float64, device=seed.device) for value in (0, 1))
    return SEEDED(seed, zero, one, name, shape, computed_in(drawn_as), drawn_as)


def _linear(name: str, noise: Tensor, alpha: Tensor, beta: Tensor) -> Tensor:
    offset, scale = affine(name == NORMAL, alpha, beta, noise.dtype)
    return offset + scale * noise


class SeededFill(torch.autograd.Function):
    """The fill is linear in alpha and beta. Only the seed is kept: the noise is made again."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Callable[[], Tensor], tuple[Any, ...]], seed: Tensor, *_: Tensor) -> Tensor:
        proceed, (ctx.fill, ctx.shape, ctx.dtype, ctx.drawn_as) = call
        ctx.backend = backend_for(seed.device, forced_backend())
        ctx.save_for_backward(seed)
        ctx.save_for_forward(seed)
        return proceed()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        with backend(ctx.backend):
            noise = _noise(ctx.saved_tensors[0], ctx.fill, ctx.shape, ctx.drawn_as)
        by_alpha = grad if ctx.fill == NORMAL else grad * (1 - noise)
        return None, None, by_alpha.sum(dtype=noise.dtype).double(), (grad * noise).sum().double()

    @staticmethod
    def jvp(ctx: Any, _: None, __: None, alpha: Tensor, beta: Tensor) -> Tensor:
        noise = _noise(ctx.saved_tensors[0], ctx.fill, ctx.shape, ctx.drawn_as)
        return _linear(ctx.fill, noise, alpha, beta).to(ctx.dtype)


_apply = dispatched_applier(SeededFill)


def _with_autograd(seed: Tensor, alpha: Tensor, beta: Tensor, *rest: Any) -> Tensor:
    return _apply((below_autograd(SEEDED, seed, alpha, beta, *rest), rest), seed, alpha, beta)


def _batched(info: Any, dims: Any, seed: Tensor, alpha: Tensor, beta: Tensor, *rest: Any) -> tuple[Tensor, int]:
    name, shape, dtype, drawn_as = rest
    trailing = (..., *[None] * len(shape))
    if dims[0] is not None:  # randomness="different": one seed is enough for the whole batch
        seed, shape = seed[:1].sum(), [info.batch_size, *shape]
    if dims[1] is None and dims[2] is None:
        return SEEDED(seed, alpha, beta, name, shape, dtype, drawn_as), 0
    alpha, beta = alpha[trailing], beta[trailing]
    value = _linear(name, _noise(seed, name, shape, drawn_as), alpha, beta)
    if name != NORMAL:  # the clamp is part of the rounding, and has no derivative of its own
        value = value.detach().clamp(*bounds(alpha.detach(), beta.detach(), dtype)) + (value - value.detach())
    return value.to(dtype), 0


# alpha and beta are 0-dimensional and float64. The numbers come from the stream of the type `drawn_as`.
SEEDED = define(
    "_seeded_fill(Tensor seed, Tensor alpha, Tensor beta, str name, SymInt[] shape, ScalarType dtype, "
    "ScalarType drawn_as) -> Tensor",
    _kernel,
    meta=lambda seed, alpha, beta, name, shape, dtype, drawn_as: seed.new_empty(shape, dtype=dtype),
    autograd=_with_autograd,
    batched=_batched,
)
