"""From a fill of ordinary tensors to a back end. All that the geometry decides is worked out once."""

from typing import Any

import torch
from torch import Tensor

from ..._backends import backend_module, forced_backend
from ..._backends.eager.evaluation import moved
from ..._backends.fill_task import LinspaceRunner, LinspaceTask, RandomRunner, RandomTask
from ..._backends.task import Buffer
from ..._compat import hidden_from_dynamo
from ..._ir.shapes import Shape, dense
from ..._ops.random import draw_seed
from ..._runtime.planning import Geometry, buffer_of, geometry, plan_cache
from .arguments import LINSPACE, NORMAL, FillCall

Part = tuple[Shape, Shape]  # the shape of a larger tensor, and where in it a part starts


@plan_cache
def _random_plan(
    name: str, forced: str, drawn_as: torch.dtype, at: Geometry, part: Part | None, *sources: torch.dtype | None
) -> RandomRunner:
    out, device = buffer_of(at), at[-1]
    indices = dense(part[0] if part else out.shape)
    start = sum(offset * stride for offset, stride in zip(part[1], indices, strict=True)) if part else 0
    task = RandomTask(name == NORMAL, 16 // drawn_as.itemsize, out, start, indices, sources, device)
    return backend_module("fill", device, forced).prepare_random(task)


@plan_cache
def _linspace_plan(
    forced: str, dtype: torch.dtype, shape: Shape, device: torch.device, *sources: torch.dtype | None
) -> LinspaceRunner:
    task = LinspaceTask(Buffer(dtype, shape, dense(shape)), sources, device)
    return backend_module("fill", device, forced).prepare_linspace(task)


def _beside(out: Tensor, value: Any) -> tuple[Any, torch.dtype | None]:
    """A parameter where a kernel that writes `out` can read it, with its dtype if it is a tensor."""
    return (moved(value, out.device).contiguous(), value.dtype) if isinstance(value, Tensor) else (value, None)


@hidden_from_dynamo
def write_random(
    name: str, out: Tensor, alpha: Any, beta: Any, seed: int | Tensor, drawn_as: torch.dtype, part: Part | None = None
) -> None:
    """The numbers come from the stream of the type `drawn_as`, which differs from `out`'s only for gradients.

    With `part`, `out` gets the values that a larger tensor has there, and no others are computed.
    """
    if out.numel() and not out.is_meta:
        (alpha, a), (beta, b), (seed, s) = _beside(out, alpha), _beside(out, beta), _beside(out, seed)
        _random_plan(name, forced_backend(), drawn_as, geometry(out), part, a, b, s)(out, alpha, beta, seed)


@hidden_from_dynamo
def write(fill: FillCall, out: Tensor) -> Tensor:
    """For linspace, `out` is a new tensor."""
    if out.is_meta or not out.numel():
        return out
    if fill.name != LINSPACE:
        seed = draw_seed(out.device, fill.generator) if fill.seed is None else fill.seed
        write_random(fill.name, out, fill.alpha, fill.beta, seed, out.dtype)
        return out
    (alpha, alpha_source), (beta, beta_source) = _beside(out, fill.alpha), _beside(out, fill.beta)
    steps: Any = beta if beta_source or isinstance(beta, tuple) else (beta,)
    shape = fill.shape if (steps.numel() if beta_source else len(steps)) > 1 else (out.numel(),)
    _linspace_plan(forced_backend(), out.dtype, shape, out.device, alpha_source, beta_source)(out, alpha, steps)
    return out
