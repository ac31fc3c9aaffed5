"""Moments and norms of a row, and the normalisations that are made of them.

A variance as mean(x²) − mean(x)² takes one round of sums, but cancels where the mean is large. So a
*pivot* near the mean is subtracted first, and both sums are of what is left:

    x          10001  10002  10006        pivot     10002
    shifted       −1      0      4        mean      10002 + 3/3
    squares        1      0     16        variance  17/3 − (3/3)²

With a pivot k deviations from the mean, the variance is off by about 1 + k² roundings of float32.
A sample of the row has k near 1, and never above √width, which a 16-bit result does not show. For
wider types the pivot is the mean itself, at the price of one more round.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._ir.dtypes import HALVES, computed_in
from .._ir.frames import Over
from .._ir.graph import Node
from .._ir.keeping import Kept, UnfusedCall, keeps_operands, keeps_operands_and_statistics
from .._ir.op import Op, of_first
from .._ir.shapes import Shape
from .._ir.value import Value, record, refuse
from .arithmetic import div, eq
from .casts import detach
from .group_norm import affine_differs, affine_operands, layer_norm_over
from .records import refusing
from .reductions import (
    count_of,
    max_over,
    mean_over,
    record_over,
    staged_normalisation,
    staged_reduction,
    sum_over,
    variance_over,
)
from .rows import Forms, check_float, dimensions, in_dtype, normalisation, reduced, reduction, row_max, row_sum
from .selection import clamp_min, maximum, minimum, where
from .spelling import spelled
from .unary import recip, rsqrt, sqrt
from .views import take

# A narrower row lies in one warp, where a round of sums costs less than reading a sample.
_SAMPLED_FROM = 513
# In float32, the squares of numbers between these two can be summed, and so can those of their last bits.
_SAFE_TO_SQUARE = 2.0**-24, 2.0**40
_INVERTIBLE = 2.0**-120, 2.0**120


class Moments(NamedTuple):
    deviations: Node  # from the mean
    variance: Node  # the mean of their squares


def _per_column(x: Node) -> float:
    return 1 / x.width if x.width else math.nan


def _average(x: Node) -> Node:
    """The mean, to one more rounding, where that spares each thread a division."""
    return row_sum(x) * _per_column(x)


def _sample(x: Node) -> Node:
    """The median of three columns that lie far apart, so that no single outlier can be it."""
    columns = [x.width * elevenths // 11 for elevenths in (2, 5, 9)]
    a, b, c = (take(x, detail=range(column, column + 1)) for column in columns)
    return maximum(minimum(a, b), minimum(maximum(a, b), c))


def _pivot(x: Node, is_16_bit: bool) -> Node:
    """A value near the mean of a row that came in a 16-bit type, or in a wider one."""
    return detach(_sample(x) if is_16_bit and x.width >= _SAMPLED_FROM else _average(x))


def moments(shifted: Node) -> Moments:
    """Of a row from which its pivot has been subtracted. It takes one round of sums."""
    rest = _average(shifted)
    rest_squared = minimum(rest * rest, torch.finfo(shifted.dtype).max)  # never inf − inf
    variance = _average(shifted * shifted) - rest_squared
    return Moments(shifted - rest, where(variance < 0, 0, variance))


def _root(square: Node) -> Node:
    """With the derivative that torch gives a norm of 0."""
    return where(eq(square, 0), 0, sqrt(where(eq(square, 0), 1, square)))


def _unit(x: Node, over: Over | None = None) -> Node:
    """What to measure a row in, so that its squares neither overflow nor vanish. Mostly 1.

    Torch has that range because it sums float32 in float64.
    """
    if x.dtype == torch.float64:
        return x.constant(1)
    largest = detach(max_over(abs(x), detail=over) if over else row_max(abs(x)))
    is_safe = (largest > _SAFE_TO_SQUARE[0]) & (largest < _SAFE_TO_SQUARE[1])
    return where(is_safe, 1, minimum(maximum(largest, _INVERTIBLE[0]), _INVERTIBLE[1]))


def _moments_in_units(x: Node) -> Moments:
    mean = detach(row_sum(x * _per_column(x)))  # the sum itself could overflow
    return moments((x - mean) * recip(_unit(x)))


def _degrees_of_freedom(x: Node, correction: Node) -> Node:
    return maximum(x.width - correction, 0)


def _var_in_units(x: Node, correction: Node) -> Node:
    return _moments_in_units(x).variance * (x.width / _degrees_of_freedom(x, correction))


def _var_slope(x: Node, correction: Node) -> Node:
    return _moments_in_units(x).deviations * (2 / _degrees_of_freedom(x, correction) * _unit(x))


def _std_slope(x: Node, correction: Node) -> Node:
    """As in torch, it is 0 where the row is constant."""
    variance = _var_in_units(x, correction)
    is_constant = eq(variance, 0)
    divisor = sqrt(where(is_constant, 1, variance)) * _degrees_of_freedom(x, correction)
    return _moments_in_units(x).deviations * where(is_constant, 0, recip(divisor))


def _with_slope(slope: Callable[[Node, Node], Node]) -> Callable[[Callable[..., Node]], Op]:
    """The derivative of the definition would pass through the unit's square, and lose the range."""
    return reduction(
        types=of_first,
        torch_keeps=keeps_operands,
        pullback=lambda g, x, correction: (g * slope(x, correction), None),
        pushforward=lambda tangents, x, correction: row_sum(tangents[0] * slope(x, correction)),
    )


@_with_slope(_var_slope)
def var(x: Node, correction: Node) -> Node:
    return _var_in_units(x, correction) * _unit(x) * _unit(x)


@_with_slope(_std_slope)
def std(x: Node, correction: Node) -> Node:
    return sqrt(_var_in_units(x, correction)) * _unit(x)


@staged_reduction(types=of_first, torch_keeps=keeps_operands)
def var_over(x: Node, correction: Node, over: Over) -> Node:
    count = count_of(x, over)
    return variance_over(x, detail=over) * (count / maximum(count - correction, 0))


@staged_reduction(types=of_first, torch_keeps=keeps_operands)
def std_over(x: Node, correction: Node, over: Over) -> Node:
    unit = _unit(x, over)
    return _root(var_over(x * recip(unit), correction, detail=over)) * unit


@reduction(autocast="linalg_vector_norm", torch_keeps=keeps_operands)
def norm1(x: Node) -> Node:
    return row_sum(abs(x))


@reduction(autocast="linalg_vector_norm", torch_keeps=keeps_operands)
def norm2(x: Node) -> Node:
    return _root(row_sum(x * x))


@staged_reduction(autocast="linalg_vector_norm", torch_keeps=keeps_operands)
def norm1_over(x: Node, over: Over) -> Node:
    return sum_over(abs(x), detail=over)


@staged_reduction(autocast="linalg_vector_norm", torch_keeps=keeps_operands)
def norm2_over(x: Node, over: Over) -> Node:
    return _root(sum_over(x * x, detail=over))


def _through_standardise(g: Node, x: Node, pivot: Node, eps: Node) -> Node:
    """The Jacobian is symmetric, so this serves both ways."""
    y = standardise(x, pivot, eps)
    return (g - _average(g) - y * _average(g * y)) * rsqrt(moments(x - pivot).variance + eps)


@normalisation(
    pullback=lambda g, *operands: (_through_standardise(g, *operands), None, None),
    pushforward=lambda tangents, *operands: _through_standardise(tangents[0], *operands),
)
def standardise(x: Node, pivot: Node, eps: Node) -> Node:
    """Mean 0 and variance 1. The pivot changes only the roundings."""
    deviations, variance = moments(x - pivot)
    return deviations * rsqrt(variance + eps)


@normalisation(
    is_contiguous=True,
    autocast="layer_norm",
    types=refusing(affine_differs, "weight and bias must have the input's dtype", of_first),
    torch_keeps=keeps_operands_and_statistics(2),
)
def layer_norm(x: Node, eps: Node, *rest: Any) -> Node:
    """`rest` is the weight and the bias, where there are any, and then the detail."""
    *affine, (has_weight, is_16_bit) = rest
    y = standardise(x, _pivot(x, is_16_bit), eps)
    y = y * affine.pop(0) if has_weight else y
    return y + affine[0] if affine else y


def _kept_by_rms_norm(call: UnfusedCall) -> Kept:
    """For the weight's gradient alone, the CPU keeps the normalised input, and a GPU the input itself."""
    return keeps_operands_and_statistics(1)(call) if call.needs[0] else Kept()


@normalisation(is_contiguous=True, autocast="rms_norm", torch_keeps=_kept_by_rms_norm)
def rms_norm(x: Node, eps: Node, weight: Node | None = None) -> Node:
    y = x * rsqrt(_average(x * x) + eps)
    return y * weight if weight else y


@staged_normalisation(autocast="rms_norm", torch_keeps=_kept_by_rms_norm)
def rms_norm_over(x: Node, eps: Node, *rest: Any) -> Node:
    """`rest` is the weight, if there is one, and then the `Over`."""
    *weight, over = rest
    y = x * rsqrt(mean_over(x * x, detail=over) + eps)
    return y * weight[0] if weight else y


def _dispersion(forms: Forms) -> None:
    name = forms.along_rows.name

    @spelled(name, "floats")
    def spelling(
        input: Value, dim: Any = None, unbiased: Any = True, keepdim: bool = False, *, correction: Any = None
    ) -> Value:
        dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
        return reduced(forms, name, input, dim, keepdim, float(unbiased if correction is None else correction))


_dispersion(Forms(var, var_over))
_dispersion(Forms(std, std_over))


@spelled("torch.norm Tensor.norm")
def _norm(input: Value, p: Any = "fro", dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Value:
    if p not in (1, 2, "fro", None):
        refuse(f"the {p}-norm", "write it with abs, pow and sum, or with amax")
    check_float("norm", input)
    if dtype not in (None, input.dtype) and not (dtype.is_floating_point and dtype.itemsize > input.dtype.itemsize):
        raise RuntimeError(f"norm: dtype must be a float that holds {input.dtype}, not {dtype}")
    forms = Forms(norm1, norm1_over) if p == 1 else Forms(norm2, norm2_over)
    return in_dtype(input, dtype, lambda x: reduced(forms, "norm", x, dim, keepdim))


@spelled("linalg.vector_norm")
def _vector_norm(x: Value, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Value:
    return _norm(x, ord, dim, keepdim, dtype=dtype)


@spelled("linalg.norm")
def _linalg_norm(A: Value, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Value:
    count = len(dimensions("linalg.norm", A, dim))
    if count > 2 and (dim is not None or ord is not None):
        raise RuntimeError(f"linalg.norm: it takes 1 or 2 dimensions, not {count}")
    if count == 2 and ord not in (None, "fro"):
        refuse(f"the matrix norm of order {ord}", "call it outside, or use linalg.vector_norm")
    return _norm(A, ord, dim, keepdim, dtype=dtype)


@spelled("F.normalize", "floats")
def _normalize(input: Value, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> Value:
    return record(div, input, record(clamp_min, _norm(input, p, dim, True), eps))


def _check_shapes(name: str, input: Value, normalized_shape: Shape, *affine: Value) -> None:
    shape = tuple(normalized_shape)
    if not shape or input.shape[-len(shape) :] != shape or any(each.shape != shape for each in affine):
        raise RuntimeError(f"{name}: the input must end in normalized_shape {shape}, which weight and bias must have")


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
    if len(normalized_shape) > 1:
        dims = range(-len(normalized_shape), 0)
        return record_over(layer_norm_over, input, dims, True, eps, *affine_operands(weight, bias))
    detail = (weight is not None, input.dtype in HALVES)
    return record(layer_norm, input, eps, *affine, detail=detail)


@spelled("rms_norm", "floats")
def _rms_norm(input: Value, normalized_shape: Shape, weight: Any = None, eps: float | None = None) -> Value:
    affine = [] if weight is None else [weight]
    _check_shapes("rms_norm", input, normalized_shape, *affine)
    eps = torch.finfo(computed_in(input.dtype)).eps if eps is None else eps
    if len(normalized_shape) > 1:
        return record_over(rms_norm_over, input, range(-len(normalized_shape), 0), True, eps, *affine)
    return record(rms_norm, input, eps, *affine)
