"""TensorRT's three fills, as steps on the index.

    LINSPACE          alpha + step · index
    RANDOM_NORMAL     alpha + beta · noise(index, seed)
    RANDOM_UNIFORM    alpha + (beta − alpha) · noise(index, seed), held within [alpha, beta)

A program has no sizes, so a fill takes its shape from a tensor that it is `like`, whose values it never reads.
Each is rounded to its own type, so it has the same values beside other steps as alone.
"""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from .._ir.dtypes import Type, computed_in
from .._ir.graph import Node
from .._ir.op import of_detail, promoted
from .._ir.value import Value, record
from .arithmetic import eq, isinf
from .casts import to_dtype
from .index import index, numbered_like
from .records import Gradients, composition, primitive
from .selection import maximum, minimum, where

Parameter = Value | float


def exact_type(dtype: torch.dtype) -> torch.dtype:
    """What a fill of this type reads its parameters as."""
    return torch.float64 if dtype.is_floating_point else torch.int64


@primitive("arithmetic.fma", types=promoted, pullback=lambda g, x, scale, offset: (g * scale, g * x, g))
def affine(x: Tensor, scale: Tensor, offset: Tensor) -> Tensor:
    """A kernel rounds once and the CPU twice, as each always has: stored seeds keep their values."""
    return x * scale + offset


_in_exact_type = partial(
    composition, types=of_detail, operands_as=lambda types, dtype: [exact_type(dtype)] * len(types)
)


@_in_exact_type()
def advance(start: Node, step: Node, count: Node, dtype: torch.dtype) -> Node:
    return affine(step, count, start)


@_in_exact_type()
def step_at(step: Node, count: Node, dtype: torch.dtype) -> Node:
    """An infinite step adds nothing at index 0, where its product would be NaN."""
    return where(eq(count, 0), where(isinf(step), 0, step), step)


def linspace(likes: Sequence[Value], alpha: Parameter, steps: Sequence[Parameter], dtype: torch.dtype) -> Value:
    """alpha + Σ steps[d] · (the index in likes[d]). The shapes of `likes` broadcast to that of the result."""
    exact, value = exact_type(dtype), alpha
    for like, step in zip(likes, steps, strict=True):
        count = numbered_like(like, index)
        if dtype.is_floating_point and (isinstance(step, Value) or math.isinf(step)):
            step = record(step_at, step, count, detail=exact)
        value = record(advance, value, step, count, detail=exact)
    assert isinstance(value, Value)
    return to_dtype(value, dtype)


def _noise_and_parameters(_: Sequence[Type], dtype: torch.dtype) -> list[torch.dtype]:
    return [computed_in(dtype), torch.float64, torch.float64]


_of_noise = partial(composition, types=of_detail, operands_as=_noise_and_parameters)


@_of_noise()
def as_normal(noise: Node, alpha: Node, beta: Node, dtype: torch.dtype) -> Node:
    return affine(noise, beta.to(noise.dtype), alpha.to(noise.dtype)).rounded(dtype)


def _neighbour(x: Node, dtype: torch.dtype, direction: int) -> Node:
    """The next number of this type above x, for 1, or below it, for −1. Both are given as float64.

    The gap to it is between ½ and 1 times eps · |x|, so a step of ⅝ of that rounds to it.
    """
    limits = torch.finfo(dtype)
    step = maximum(abs(x) * (0.625 * limits.eps), limits.smallest_normal * limits.eps)
    return (x + step if direction > 0 else x - step).to(dtype).to(torch.float64)


def _bounds(alpha: Node, beta: Node, dtype: torch.dtype) -> tuple[Node, Node]:
    """The first and last numbers of a type that a uniform fill may give. No limits, if none lies in [alpha, beta).

    The last is below beta as rounded too, since that is what torch compares with in `x < beta`.
    """
    rounded_alpha, rounded_beta = (each.to(dtype).to(torch.float64) for each in (alpha, beta))
    low = where(rounded_alpha < alpha, _neighbour(rounded_alpha, dtype, 1), rounded_alpha)
    high = maximum(_neighbour(rounded_beta, dtype, -1), low)
    has_room = low < beta
    return where(has_room, low, -math.inf), where(has_room, high, math.inf)


def _uniform_pullback(g: Node, noise: Node, alpha: Node, beta: Node) -> Gradients:
    """The bounds are part of the rounding, and have no derivative."""
    g = g.to(noise.dtype)
    return None, g * (1 - noise), g * noise


@_of_noise(pullback=_uniform_pullback)
def as_uniform(noise: Node, alpha: Node, beta: Node, dtype: torch.dtype) -> Node:
    low, high = (each.to(noise.dtype) for each in _bounds(alpha, beta, dtype))
    value = affine(noise, (beta - alpha).to(noise.dtype), alpha.to(noise.dtype))
    return minimum(maximum(value, low), high).rounded(dtype)
