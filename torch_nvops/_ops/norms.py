"""Moments and norms of a row, and the normalisations that are made of them."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from .._ir.dtypes import HALVES, Type, computed_in
from .._ir.graph import Node
from .._ir.op import Op, of_first
from .._ir.shapes import Shape
from .._ir.value import Value, record, refuse
from .arithmetic import div, eq
from .casts import detach
from .records import refusing
from .rows import check_float, in_dtype, normalisation, over_rows, reduction, row_sum
from .selection import clamp_min, maximum, minimum, where
from .spelling import spelled
from .unary import rsqrt, sqrt


def _average(x: Node) -> Node:
    """The mean, to one more rounding, where that spares each thread a division."""
    return row_sum(x) * (1 / x.width if x.width else math.nan)


def _moments(x: Node) -> tuple[Node, Node]:
    """The deviations from the mean, and the mean of their squares.

    A large mean is off by its rounding. So it only serves as a shift, and the mean of what is left corrects it.
    """
    shifted = x - detach(_average(x))
    rest = _average(shifted)
    spread = _average(shifted * shifted) - minimum(rest * rest, torch.finfo(x.dtype).max)  # never inf − inf
    return shifted - rest, where(spread < 0, 0, spread)


def _root(square: Node) -> Node:
    """With the derivative that torch gives a norm of 0."""
    return where(eq(square, 0), 0, sqrt(where(eq(square, 0), 1, square)))


@reduction(types=of_first)
def var(x: Node, correction: Node) -> Node:
    return _moments(x)[1] * (x.width / maximum(x.width - correction, 0))


@reduction(types=of_first)
def std(x: Node, correction: Node) -> Node:
    return _root(var(x, correction))


@reduction(autocast="linalg_vector_norm")
def norm1(x: Node) -> Node:
    return row_sum(abs(x))


@reduction(autocast="linalg_vector_norm")
def norm2(x: Node) -> Node:
    return _root(row_sum(x * x))


def _through_standardise(g: Node, x: Node, eps: Node) -> Node:
    """The Jacobian is symmetric, so this serves both ways."""
    y = standardise(x, eps)
    return (g - _average(g) - y * _average(g * y)) * rsqrt(_moments(x)[1] + eps)


@normalisation(
    pullback=lambda g, x, eps: (_through_standardise(g, x, eps), None),
    pushforward=lambda tangents, x, eps: _through_standardise(tangents[0], x, eps),
)
def standardise(x: Node, eps: Node) -> Node:
    deviations, variance = _moments(x)
    return deviations * rsqrt(variance + eps)


def _affine_differs(types: Sequence[Type], dtype: torch.dtype) -> bool:
    found = {each.dtype for each in types[2:]}
    return bool(found) and found != {dtype} and not (found == {torch.float32} and dtype in HALVES)


@normalisation(
    is_contiguous=True,
    autocast="layer_norm",
    types=refusing(_affine_differs, "weight and bias must have the input's dtype", of_first),
)
def layer_norm(x: Node, eps: Node, *rest: Any) -> Node:
    """`rest` is the weight and the bias, where there are any, and then whether there is a weight."""
    *affine, has_weight = rest
    y = standardise(x, eps)
    y = y * affine.pop(0) if has_weight else y
    return y + affine[0] if affine else y


@normalisation(is_contiguous=True, autocast="rms_norm")
def rms_norm(x: Node, eps: Node, weight: Node | None = None) -> Node:
    y = x * rsqrt(_average(x * x) + eps)
    return y * weight if weight else y


def _dispersion(op: Op) -> None:
    @spelled(op.name, "floats")
    def spelling(
        input: Value, dim: Any = None, unbiased: Any = True, keepdim: bool = False, *, correction: Any = None
    ) -> Value:
        dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
        return over_rows(op, op.name, input, dim, keepdim, float(unbiased if correction is None else correction))


_dispersion(var)
_dispersion(std)


@spelled("torch.norm Tensor.norm")
def _norm(input: Value, p: Any = "fro", dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Value:
    if p not in (1, 2, "fro", None):
        refuse(f"the {p}-norm", "write it with abs, pow and sum, or with amax")
    check_float("norm", input)
    if dtype not in (None, input.dtype) and not (dtype.is_floating_point and dtype.itemsize > input.dtype.itemsize):
        raise RuntimeError(f"norm: dtype must be a float that holds {input.dtype}, not {dtype}")
    return in_dtype(input, dtype, lambda x: over_rows(norm1 if p == 1 else norm2, "norm", x, dim, keepdim))


@spelled("linalg.vector_norm linalg.norm")
def _vector_norm(x: Value, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Value:
    return _norm(x, ord, dim, keepdim, dtype=dtype)


@spelled("F.normalize", "floats")
def _normalize(input: Value, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> Value:
    return record(div, input, record(clamp_min, _norm(input, p, dim, True), eps))


def _check_shapes(name: str, input: Value, normalized_shape: Shape, *affine: Value) -> None:
    shape = tuple(normalized_shape)
    if not shape or input.shape[-len(shape) :] != shape or any(each.shape != shape for each in affine):
        raise RuntimeError(f"{name}: the input must end in normalized_shape {shape}, which weight and bias must have")
    if len(shape) > 1:
        refuse(f"{name} over {len(shape)} dimensions", "flatten them into one before the call")


@spelled("layer_norm", "floats")
def _layer_norm(
    input: Value,
    normalized_shape: Shape,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Value:
    affine = [each for each in (weight, bias) if each is not None]
    _check_shapes("layer_norm", input, normalized_shape, *affine)
    return record(layer_norm, input, eps, *affine, detail=weight is not None)


@spelled("rms_norm", "floats")
def _rms_norm(input: Value, normalized_shape: Shape, weight: Any = None, eps: float | None = None) -> Value:
    affine = [] if weight is None else [weight]
    _check_shapes("rms_norm", input, normalized_shape, *affine)
    return record(rms_norm, input, torch.finfo(computed_in(input.dtype)).eps if eps is None else eps, *affine)
