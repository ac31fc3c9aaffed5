"""Linspace. It is defined in float64, which TensorRT narrows to float32, so an equal graph without it comes first."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from onnxscript import opset18 as op

from .._api.fill import fill_linspace
from .._ops.fills import exact_type
from .values import Operand, Size, Value, cast, constant, is_value, result_type, scalar, typed, vector, wide

_LARGEST_CONSTANT = 2**20  # elements


def _steps_of(beta: Operand | Sequence[Operand], rank: int, dtype: torch.dtype) -> list[Operand]:
    """One for each dimension, or a single one."""
    if isinstance(beta, Sequence):
        return list(beta)
    is_vector = is_value(beta) and beta.shape is not None and beta.shape.rank() == 1 and beta.shape[0] != 1
    if is_vector:
        return [typed(op.Gather(cast(beta, dtype), d), dtype) for d in range(rank)]
    return [beta]


def _without_float64(shape: Sequence[Size], numbers: Sequence[float], dtype: torch.dtype) -> Value | None:
    """The same values from integer nodes, or else as a constant. None, if neither will do."""
    scale = _making_whole(numbers)
    if scale:
        whole = _ramp(shape, [int(number * scale) for number in numbers], torch.int64)
        value = cast(whole, torch.float32)
        return cast(value if scale == 1 else typed(op.Div(value, float(scale)), torch.float32), dtype)
    if any(map(is_value, shape)) or math.prod(shape) > _LARGEST_CONSTANT:
        return None
    alpha, *steps = numbers
    return constant(fill_linspace(shape, alpha, steps if len(steps) > 1 else steps[0], dtype=dtype, device="cpu"))


def linspace(shape: Sequence[Size], alpha: Any = 0, beta: Any = 1, dtype: int = -1, **_: Any) -> Value:
    result = result_type(dtype)
    exact = exact_type(result)
    parameters = [alpha, *_steps_of(beta, len(shape), exact)]
    if wide(result) == torch.float32 and not any(map(is_value, parameters)):
        narrow = _without_float64(shape, parameters, result)
        if narrow is not None:
            return narrow
    return cast(_ramp(shape, parameters, exact), result)


def _making_whole(numbers: Sequence[float]) -> int | None:
    """A power of two that makes the numbers whole, and small enough to be multiplied by an index in int64."""
    if not all(map(math.isfinite, numbers)):
        return None
    scale = max(number.as_integer_ratio()[1] for number in numbers)
    return scale if scale <= 2**24 and max(map(abs, numbers)) * scale <= 2**24 else None


def _ramp(shape: Sequence[Size], parameters: Sequence[Operand], dtype: torch.dtype) -> Value:
    """`parameters` are alpha and then the steps. A single step counts through all the elements."""
    alpha, *steps = parameters
    sizes = shape
    if len(steps) != len(shape):
        sizes = [typed(op.ReduceProd(vector(shape), keepdims=0), torch.int64)]
    value = scalar(alpha, dtype)
    for size, given in zip(sizes, steps, strict=True):
        index = typed(op.Range(0, cast(size, torch.int64), 1), torch.int64)
        step = scalar(given, dtype)
        if dtype.is_floating_point and (is_value(given) or math.isinf(given)):  # 0·∞ would be NaN
            step = op.Where(op.Equal(index, 0), op.Clip(step, cast(-1, dtype), cast(1, dtype)), step)
        value = op.Add(op.Unsqueeze(value, [-1]), op.Mul(cast(index, dtype), step))
    return typed(op.Reshape(value, vector(shape), allowzero=1), dtype)
