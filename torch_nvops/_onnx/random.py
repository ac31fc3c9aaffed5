"""The random fills and dropout. Every random node is float32, since TensorRT refuses float64 ones."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from onnx_ir import DataType
from onnxscript import opset18 as op

from .._api.fill.arguments import NORMAL, UNIFORM, signed
from .._api.fill.plan import write_random
from .._backends.eager.fill import bounds
from .values import Size, Value, cast, constant, dtype_of, is_value, result_type, scalar, typed, vector, wide

_FINE = 2.0**-20  # the weight of the draw that gives a float64 value its low bits


def _node(name: str, shape: Sequence[Size], alpha: float = 0, beta: float = 1) -> Value:
    """A float32 draw from the runtime's own generator."""
    node, first, second = ("RandomNormal", "mean", "scale") if name == NORMAL else ("RandomUniform", "low", "high")
    attributes = {first: float(alpha), second: float(beta), "dtype": DataType.FLOAT}
    if any(map(is_value, shape)):
        return typed(getattr(op, f"{node}Like")(op.ConstantOfShape(vector(shape)), **attributes), torch.float32)
    values = getattr(op, node)(shape=shape or [1], **attributes)  # an attribute cannot be an empty list
    return typed(values if shape else op.Squeeze(values), torch.float32)


def _standard_float64(name: str, shape: Sequence[Size]) -> Value:
    """Two float32 draws, combined in a way that keeps their distribution."""
    coarse, fine = (cast(_node(name, shape), torch.float64) for _ in range(2))
    weight = cast(_FINE, torch.float64)
    if name == NORMAL:
        coarse = op.Mul(coarse, cast(math.sqrt(1 - _FINE**2), torch.float64))
    else:
        coarse = op.Mul(op.Floor(op.Div(coarse, weight)), weight)
    return typed(op.Add(coarse, op.Mul(fine, weight)), torch.float64)


def _scaled(name: str, noise: Value, alpha: Any, beta: Any) -> Value:
    offset, scale = scalar(alpha, dtype_of(noise)), scalar(beta, dtype_of(noise))
    return typed(op.Add(offset, op.Mul(noise, scale if name == NORMAL else op.Sub(scale, offset))), dtype_of(noise))


def _drawn(name: str, shape: Sequence[Size], alpha: float, beta: float, dtype: torch.dtype) -> Value:
    if dtype == torch.float64:
        values = _scaled(name, _standard_float64(name, shape), alpha, beta)
    elif name == NORMAL and np.float32(beta) == 0:  # ONNX Runtime aborts on a scale of 0
        values = op.Expand(cast(alpha, torch.float32), vector(shape))
    else:
        values = _node(name, shape, alpha, beta)
    if name == UNIFORM:  # the node's own rounding can give beta, and so can a cast to 16 bits
        low, high = torch.tensor([alpha, beta], dtype=torch.float64)
        values = op.Clip(values, *map(constant, bounds(low, high, dtype)))
    return typed(values, wide(dtype))


def _stored(
    name: str, shape: Sequence[Size], alpha: float, beta: float, seed: int, dtype: torch.dtype, drawn_as: torch.dtype
) -> Value:
    """No node gives our stream, so the file holds the values."""
    if any(map(is_value, (*shape, seed))):
        raise ValueError(
            f"onnx.export: {name} with a seed is stored as a constant, so its shape and seed must be static"
        )
    values = torch.empty(shape, dtype=dtype, device="cpu")
    write_random(name, values, float(alpha), float(beta), signed(seed), drawn_as)
    return constant(values)


def _fill(name: str, shape: Sequence[Size], alpha: Any, beta: Any, seed: Any, dtype: torch.dtype) -> Value:
    if is_value(alpha) or is_value(beta):
        work = wide(dtype)
        noise = _drawn(name, shape, 0, 1, work) if seed is None else _stored(name, shape, 0, 1, seed, work, dtype)
        return cast(_scaled(name, noise, alpha, beta), dtype)
    if seed is None:
        return cast(_drawn(name, shape, alpha, beta, dtype), dtype)
    return _stored(name, shape, alpha, beta, seed, dtype, dtype)


def uniform(shape: Sequence[Size], alpha: Any = 0, beta: Any = 1, seed: Any = None, dtype: int = -1, **_: Any) -> Value:
    return _fill(UNIFORM, shape, alpha, beta, seed, result_type(dtype))


def normal(shape: Sequence[Size], alpha: Any = 0, beta: Any = 1, seed: Any = None, dtype: int = -1, **_: Any) -> Value:
    return _fill(NORMAL, shape, alpha, beta, seed, result_type(dtype))


def native_dropout(x: Value, p: float, train: bool | None) -> tuple[Value, Value]:
    """The result and the mask. An exported `nv.dropout` is torch's, and TensorRT refuses `Dropout` in training."""
    if train is False:
        return op.Identity(x), op.Expand(cast(True, torch.bool), op.Shape(x))
    # TensorRT's RandomUniformLike takes no constant, which x may be if its shape is static.
    noise = _node(UNIFORM, x.shape.numpy()) if x.shape.is_static() else op.RandomUniformLike(x, dtype=DataType.FLOAT)
    mask, work = op.GreaterOrEqual(noise, cast(p, torch.float32)), wide(dtype_of(x))
    factor = op.Where(mask, cast(1 / (1 - p) if p < 1 else 0, work), cast(0, work))
    return cast(typed(op.Mul(cast(x, work), factor), work), dtype_of(x)), mask


def dropout(x: Value, p: float, train: bool) -> Value:
    return native_dropout(x, p, train)[0] if train else op.Identity(x)
