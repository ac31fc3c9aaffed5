"""Reductions over the last dimension, what is made of them, and the total that may end a loss."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._ir.dtypes import HALVES, Type, computed_in
from .._ir.graph import Node
from .._ir.op import Kind, Op, floating, of_first
from .._ir.shapes import Shape
from .._ir.value import Value, record, refuse
from .arithmetic import div, eq, isinf, mul, neg
from .casts import detach, to_dtype
from .records import composition, primitive, refusing
from .reshaping import View, pending, reshaped
from .selection import clamp_min, maximum, minimum, where
from .spelling import retyped, spelled
from .unary import exp, log, recip, rsqrt, sqrt

_REDUCES: dict[str, Any] = {
    "kind": Kind.REDUCTION,
    "is_contiguous": True,
    "shape": lambda shapes, _: (*shapes[0][:-1], 1),
}
_reduction = partial(composition, **_REDUCES)
_normalisation = partial(composition, kind=Kind.REDUCTION, shape=lambda shapes, _: shapes[0], types=of_first)


def _of_sum(types: Sequence[Type], *_: Any) -> torch.dtype:
    return types[0].dtype if types[0].dtype.is_floating_point else torch.int64


@primitive(
    "row_reductions.row_sum",
    types=_of_sum,
    autocast="sum.dim_IntList",
    pullback=lambda g, x: (g,),
    pushforward=lambda tangents, x: row_sum(tangents[0]),
    **_REDUCES,
)
def row_sum(x: Tensor) -> Tensor:
    return x.contiguous().sum(-1, keepdim=True)  # torch's order of summation depends on the layout


def _share_of_max(x: Node) -> Node:
    """Ties share evenly."""
    is_max = eq(x, row_max(x)).to(x.dtype)
    return is_max * recip(row_sum(is_max))


@primitive(
    "row_reductions.row_max",
    types=of_first,
    pullback=lambda g, x: (g * _share_of_max(x),),
    pushforward=lambda tangents, x: row_sum(tangents[0] * _share_of_max(x)),
    **_REDUCES,
)
def row_max(x: Tensor) -> Tensor:
    return x.amax(-1, keepdim=True) if x.shape[-1:] != (0,) else x.new_full((*x.shape[:-1], 1), -math.inf)


@_reduction(types=of_first, on_integers=lambda x: ~row_max(~x))
def row_min(x: Node) -> Node:
    return -row_max(-x)


@_reduction()
def mean(x: Node) -> Node:
    return row_sum(x) / x.width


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


@_reduction(types=of_first)
def var(x: Node, correction: Node) -> Node:
    return _moments(x)[1] * (x.width / maximum(x.width - correction, 0))


@_reduction(types=of_first)
def std(x: Node, correction: Node) -> Node:
    return _root(var(x, correction))


@_reduction(autocast="linalg_vector_norm")
def norm1(x: Node) -> Node:
    return row_sum(abs(x))


@_reduction(autocast="linalg_vector_norm")
def norm2(x: Node) -> Node:
    return _root(row_sum(x * x))


@_reduction(types=floating, autocast="logsumexp")
def logsumexp(x: Node) -> Node:
    largest = detach(row_max(x))
    shift = where(isinf(largest), 0, largest)
    return log(row_sum(exp(x - shift))) + shift


def _through_softmax(g: Node, x: Node) -> Node:
    """The Jacobian is symmetric, so this serves both ways."""
    y = softmax(x)
    return y * (g - row_sum(g * y))


@_normalisation(
    is_contiguous=True,
    autocast="softmax.int",
    pullback=lambda g, x: (_through_softmax(g, x),),
    pushforward=lambda tangents, x: _through_softmax(tangents[0], x),
)
def softmax(x: Node) -> Node:
    powers = exp(x - row_max(x))
    return powers * recip(row_sum(powers))


@_normalisation(
    is_contiguous=True,
    autocast="log_softmax.int",
    pullback=lambda g, x: (g - softmax(x) * row_sum(g),),
    pushforward=lambda tangents, x: tangents[0] - row_sum(softmax(x) * tangents[0]),
)
def log_softmax(x: Node) -> Node:
    shifted = x - row_max(x)
    return shifted - log(row_sum(exp(shifted)))


def _through_standardise(g: Node, x: Node, eps: Node) -> Node:
    """The Jacobian is symmetric, so this serves both ways."""
    y = standardise(x, eps)
    return (g - _average(g) - y * _average(g * y)) * rsqrt(_moments(x)[1] + eps)


@_normalisation(
    pullback=lambda g, x, eps: (_through_standardise(g, x, eps), None),
    pushforward=lambda tangents, x, eps: _through_standardise(tangents[0], x, eps),
)
def standardise(x: Node, eps: Node) -> Node:
    deviations, variance = _moments(x)
    return deviations * rsqrt(variance + eps)


def _affine_differs(types: Sequence[Type], dtype: torch.dtype) -> bool:
    found = {each.dtype for each in types[2:]}
    return bool(found) and found != {dtype} and not (found == {torch.float32} and dtype in HALVES)


@_normalisation(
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


@_normalisation(is_contiguous=True, autocast="rms_norm")
def rms_norm(x: Node, eps: Node, weight: Node | None = None) -> Node:
    y = x * rsqrt(_average(x * x) + eps)
    return y * weight if weight else y


def _scaled(x: Node, factor: Node | None = None) -> Node:
    return x * factor if factor else x


def _after_total(op: Op, operands: Sequence[Any], _: Any) -> Value:
    """A sign or a number moves into the sum, as losses often end in one."""
    values, numbers = ([each for each in operands if isinstance(each, Value) == wanted] for wanted in (True, False))
    scales = op is neg or (op is mul and numbers) or (op is div and any(numbers) and operands[0] is values[0])
    if scales and values[0].dtype.is_floating_point:
        summed, *factor = values[0].operands
        scale = -1.0 if op is neg else numbers[0] if op is mul else 1 / numbers[0]
        return record(total, summed, math.prod(factor) * scale)
    refuse(
        "a step after a sum or mean of all elements",
        "return that and go on outside, or reduce the last dimension with dim=-1, keepdim=True",
    )


# A total's code computes its terms. They are summed as they are written, like the gradient of a broadcast operand.
terms = Op("terms", definition=_scaled, types=_of_sum)
total = Op("total", Kind.REDUCTION, definition=_scaled, types=_of_sum, shape=lambda *_: (), intercept=_after_total)


def sum_of_all(input: Value) -> Value:
    if (
        input.dtype in HALVES
        and (device := input.device.type) in row_sum.widened_on
        and torch.is_autocast_enabled(device)
    ):
        input = retyped(input, torch.float32)
    return record(total, input)


@dataclass(frozen=True)
class _OverZero(View):
    def of(self, tensor: Tensor) -> Tensor:
        return tensor / 0


def mean_of_all(input: Value) -> Value:
    count = input.shape.numel()
    return record(total, input, 1 / count) if count else pending(record(total, input), _OverZero())


def _dimensions(name: str, input: Value, dim: Any) -> set[int]:
    rank = max(input.ndim, 1)
    if type(dim) is int and -rank <= dim < rank:
        return {dim % rank}
    dims = [*dim] if isinstance(dim, Sequence) else [] if dim is None else [dim]
    for each in dims:
        if not -rank <= each < rank:
            raise IndexError(f"{name}: dim must be in [{-rank}, {rank - 1}], not {each}")
    if len(found := {each % rank for each in dims}) < len(dims):
        raise RuntimeError(f"{name}: a dimension appears twice in {dim}")
    return found or set(range(rank))


def _over_rows(op: Op, name: str, input: Value, dim: Any, keepdim: bool, *others: Any, detail: Any = None) -> Value:
    if _dimensions(name, input, dim) != {max(input.ndim, 1) - 1}:
        refuse(
            f"{name} over {'all dimensions' if dim is None else f'dim {dim}'}",
            "only the last dimension can be reduced, so move or flatten yours to the end before the call",
        )
    result = record(op, input if input.ndim else reshaped(input, (1,)), *others, detail=detail)
    return result if keepdim and input.ndim else reshaped(result, result.shape[:-1])


def _in_dtype(input: Value, dtype: torch.dtype | None, reduce: Callable[[Value], Value]) -> Value:
    return reduce(input) if dtype is None else retyped(reduce(to_dtype(input, dtype)), dtype)


def _check_float(name: str, input: Value) -> None:
    if not input.dtype.is_floating_point:
        raise RuntimeError(f"{name}: the input must be a float, not {input.dtype}")


def _summing(name: str, op: Op, of_all: Callable[[Value], Value]) -> None:
    @spelled(name)
    def spelling(input: Value, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Value:
        input = input if dtype is None else to_dtype(input, dtype)
        if op is mean:
            _check_float(name, input)
        if dim is None or len(_dimensions(name, input, dim)) == input.ndim > 1:
            result = of_all(input)
            if dtype not in (None, result.dtype):
                refuse(f"{name} of all elements into {dtype}", "cast the result outside")
            return reshaped(result, [1] * input.ndim) if keepdim else result
        return retyped(result := _over_rows(op, name, input, dim, keepdim), dtype or result.dtype)


_summing("sum", row_sum, sum_of_all)
_summing("mean", mean, mean_of_all)


def _extreme(name: str, op: Op) -> None:
    @spelled(name)
    def spelling(input: Value, dim: Any = (), keepdim: bool = False) -> Value:
        result = _over_rows(op, name, input, dim, keepdim)
        if input.shape[-1:] == (0,):
            raise IndexError(f"{name}: the last dimension is empty")
        return result


_extreme("amax", row_max)
_extreme("amin", row_min)


def _dispersion(op: Op) -> None:
    @spelled(op.name, "floats")
    def spelling(
        input: Value, dim: Any = None, unbiased: Any = True, keepdim: bool = False, *, correction: Any = None
    ) -> Value:
        dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
        return _over_rows(op, op.name, input, dim, keepdim, float(unbiased if correction is None else correction))


_dispersion(var)
_dispersion(std)


@spelled("logsumexp")
def _logsumexp(input: Value, dim: Any, keepdim: bool = False) -> Value:
    return _over_rows(logsumexp, "logsumexp", input, dim, keepdim)


@spelled("torch.norm Tensor.norm")
def _norm(input: Value, p: Any = "fro", dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Value:
    if p not in (1, 2, "fro", None):
        refuse(f"the {p}-norm", "write it with abs, pow and sum, or with amax")
    _check_float("norm", input)
    if dtype not in (None, input.dtype) and not (dtype.is_floating_point and dtype.itemsize > input.dtype.itemsize):
        raise RuntimeError(f"norm: dtype must be a float that holds {input.dtype}, not {dtype}")
    return _in_dtype(input, dtype, lambda x: _over_rows(norm1 if p == 1 else norm2, "norm", x, dim, keepdim))


@spelled("linalg.vector_norm linalg.norm")
def _vector_norm(x: Value, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Value:
    return _norm(x, ord, dim, keepdim, dtype=dtype)


@spelled("F.normalize", "floats")
def _normalize(input: Value, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> Value:
    return record(div, input, record(clamp_min, _norm(input, p, dim, True), eps))


def _exponential(op: Op) -> None:
    def spelling(input: Value, dim: int | None, dtype: torch.dtype | None = None) -> Value:
        _check_float(op.name, input if dtype is None else to_dtype(input, dtype))
        return _in_dtype(input, dtype, lambda x: _over_rows(op, op.name, x, dim, True))

    @spelled(f"F.{op.name}")
    def functional(input: Value, dim: int | None = None, _stacklevel: int = 3, dtype: Any = None) -> Value:
        return spelling(input, int(input.ndim not in (0, 1, 3)) if dim is None else dim, dtype)

    spelled(" ".join(f"{place}.{op.name}" for place in ("torch", "Tensor", "special")))(spelling)


_exponential(softmax)
_exponential(log_softmax)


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
