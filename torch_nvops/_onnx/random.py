"""The random fills and dropout. Every random node is float32, since TensorRT refuses float64 ones."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from onnx_ir import DataType
from onnxscript import opset18 as op

from .._api.fill.arguments import NORMAL, UNIFORM, signed
from .._api.fill.steps import random_like
from .._fuse.evaluate import evaluate
from .._ir.value import record
from .._ops.fills import as_uniform
from .._ops.index import shaped
from .._ops.random import stream_of
from .values import Operand, Size, Value, cast, constant, dtype_of, is_value, result_type, scalar, typed, vector, wide

_CPU = torch.device("cpu")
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


def _scaled(name: str, noise: Value, alpha: Operand, beta: Operand) -> Value:
    """Standard noise, made into the fill."""
    dtype = dtype_of(noise)
    offset, scale = scalar(alpha, dtype), scalar(beta, dtype)
    if name == UNIFORM:
        scale = op.Sub(scale, offset)
    return typed(op.Add(offset, op.Mul(noise, scale)), dtype)


def _bounds(alpha: float, beta: float, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """What a uniform fill makes of the least and the greatest noise that a runtime could draw."""
    beyond = torch.tensor([-math.inf, math.inf], dtype=wide(dtype), device="cpu")
    if alpha == beta:
        return beyond[0], beyond[1]
    (limits,) = evaluate([record(as_uniform, beyond, float(alpha), float(beta), detail=dtype)])
    return limits[0].to(wide(dtype)), limits[1].to(wide(dtype))


def _drawn(name: str, shape: Sequence[Size], alpha: float, beta: float, dtype: torch.dtype) -> Value:
    """A fill that has no seed, before it is rounded to `dtype`."""
    if dtype == torch.float64:
        values = _scaled(name, _standard_float64(name, shape), alpha, beta)
    elif name == NORMAL and np.float32(beta) == 0:  # ONNX Runtime aborts on a scale of 0
        values = op.Expand(cast(alpha, torch.float32), vector(shape))
    else:
        values = _node(name, shape, alpha, beta)
    if name == UNIFORM:  # the node's own rounding can give beta, and so can a cast to 16 bits
        values = op.Clip(values, *map(constant, _bounds(alpha, beta, dtype)))
    return typed(values, wide(dtype))


def _static_seed(name: str, shape: Sequence[Size], seed: int) -> int:
    """No node gives our stream, so the file holds the values of a fill that has a seed."""
    if any(map(is_value, (*shape, seed))):
        raise ValueError(
            f"onnx.export: {name} with a seed is stored as a constant, so its shape and seed must be static"
        )
    return signed(seed)


def _standard(name: str, shape: Sequence[Size], seed: int | None, dtype: torch.dtype) -> Value:
    """The noise behind a fill of this type, before it is scaled and rounded."""
    if seed is None:
        return _drawn(name, shape, 0, 1, wide(dtype))
    seed, stream = _static_seed(name, shape, seed), stream_of(name.removeprefix("fill_"), dtype)
    return constant(evaluate([record(stream.whole, shaped(shape, _CPU), seed)])[0])


def _fill(name: str, shape: Sequence[Size], alpha: Any, beta: Any, seed: Any, dtype: torch.dtype) -> Value:
    if is_value(alpha) or is_value(beta):
        return cast(_scaled(name, _standard(name, shape, seed, dtype), alpha, beta), dtype)
    if seed is None:
        return cast(_drawn(name, shape, alpha, beta, dtype), dtype)
    seed = _static_seed(name, shape, seed)
    return constant(random_like(shaped(shape, _CPU), name, float(alpha), float(beta), seed, dtype))


def uniform(shape: Sequence[Size], alpha: Any = 0, beta: Any = 1, seed: Any = None, dtype: int = -1, **_: Any) -> Value:
    return _fill(UNIFORM, shape, alpha, beta, seed, result_type(dtype))


def normal(shape: Sequence[Size], alpha: Any = 0, beta: Any = 1, seed: Any = None, dtype: int = -1, **_: Any) -> Value:
    return _fill(NORMAL, shape, alpha, beta, seed, result_type(dtype))


def native_dropout(x: Value, p: float, train: bool | None) -> tuple[Value, Value]:
    """The result and the mask. An exported `nv.dropout` is torch's, and TensorRT refuses `Dropout` in training."""
    if train is False:
        return op.Identity(x), op.Expand(cast(True, torch.bool), op.Shape(x))
    # TensorRT's RandomUniformLike takes no constant, which x may be if its shape is static.
    is_static = x.shape.is_static()
    noise = _node(UNIFORM, x.shape.numpy()) if is_static else op.RandomUniformLike(x, dtype=DataType.FLOAT)
    mask = op.GreaterOrEqual(noise, cast(p, torch.float32))
    work = wide(dtype_of(x))
    factor = op.Where(mask, cast(1 / (1 - p) if p < 1 else 0, work), cast(0, work))
    return cast(typed(op.Mul(cast(x, work), factor), work), dtype_of(x)), mask


def dropout(x: Value, p: float, train: bool) -> Value:
    return native_dropout(x, p, train)[0] if train else op.Identity(x)
