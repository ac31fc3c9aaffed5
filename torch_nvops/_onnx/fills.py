"""The fills. A size is an int, or a graph value where it is dynamic."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from onnx_ir import DataType
from onnx_ir.tensor_adapters import from_torch_dtype, to_torch_dtype
from onnxscript import opset18 as op

from .._api.fill.arguments import NORMAL, UNIFORM, signed
from .._api.fill.plan import write_random
from .._backends.eager.fill import bounds
from .._backends.fill_task import exact_type
from .values import Value, cast, constant, is_value, typed, wide


def _result_type(dtype: int) -> torch.dtype:
    """The exporter hands a dtype over as ONNX's number, and None as -1."""
    return torch.get_default_dtype() if dtype == -1 else to_torch_dtype(DataType(dtype))


def _vector(sizes: Sequence[Value | int]) -> Value:
    if not any(map(is_value, sizes)):
        return constant(torch.tensor(sizes, dtype=torch.int64))
    return op.Concat(*[op.Reshape(cast(size, torch.int64), [1]) for size in sizes], axis=0)


def _scalar(parameter: Value | float, dtype: torch.dtype) -> Value:
    value = cast(parameter, dtype)
    return op.Reshape(value, _vector([])) if is_value(parameter) else value


def linspace(shape: Sequence[Value | int], alpha: Any = 0, beta: Any = 1, dtype: int = -1, **_: Any) -> Value:
    result = _result_type(dtype)
    exact, sizes = exact_type(result), [cast(size, torch.int64) for size in shape]
    if is_value(beta) and beta.shape is not None and beta.shape.rank() == 1 and beta.shape[0] != 1:
        beta = [typed(op.Gather(cast(beta, exact), d), exact) for d in range(len(shape))]
    if not isinstance(beta, Sequence):
        beta, sizes = [beta], [op.ReduceProd(_vector(shape), keepdims=0)]
    value = _scalar(alpha, exact)
    for size, step in zip(sizes, beta, strict=True):
        index = cast(typed(op.Range(0, size, 1), torch.int64), exact)
        value = op.Add(op.Unsqueeze(value, [-1]), op.Mul(index, _scalar(step, exact)))
    return cast(typed(op.Reshape(value, _vector(shape), allowzero=1), exact), result)


def _drawn(name: str, shape: Sequence[Value | int], alpha: float, beta: float, dtype: torch.dtype) -> Value:
    """By the runtime's own generator."""
    node, first, second = ("RandomNormal", "mean", "scale") if name == NORMAL else ("RandomUniform", "low", "high")
    attributes = {first: float(alpha), second: float(beta), "dtype": from_torch_dtype(wide(dtype))}
    if shape and not any(map(is_value, shape)):
        values = getattr(op, node)(shape=shape, **attributes)
    else:
        values = getattr(op, f"{node}Like")(op.ConstantOfShape(_vector(shape)), **attributes)
    if name == UNIFORM:  # the node's own rounding can give beta, and so can a cast to 16 bits
        low, high = torch.tensor([alpha, beta], dtype=torch.float64)
        values = op.Clip(values, *map(constant, bounds(low, high, dtype)))
    return typed(values, wide(dtype))


def _stored(
    name: str,
    shape: Sequence[Value | int],
    alpha: float,
    beta: float,
    seed: int,
    dtype: torch.dtype,
    drawn_as: torch.dtype,
) -> Value:
    """No node gives our stream, so the file holds the values."""
    if any(map(is_value, (*shape, seed))):
        raise ValueError(
            f"onnx.export: {name} with a seed is stored as a constant, so its shape and seed must be static"
        )
    values = torch.empty(shape, dtype=dtype, device="cpu")
    write_random(name, values, float(alpha), float(beta), signed(seed), drawn_as)
    return constant(values)


def random(name: str) -> Callable[..., Value]:
    def translate(
        shape: Sequence[Value | int], alpha: Any = 0, beta: Any = 1, seed: Any = None, dtype: int = -1, **_: Any
    ) -> Value:
        result = _result_type(dtype)
        if not is_value(alpha) and not is_value(beta):
            if seed is None:
                return cast(_drawn(name, shape, alpha, beta, result), result)
            return _stored(name, shape, alpha, beta, seed, result, result)
        work = wide(result)
        noise = _drawn(name, shape, 0, 1, work) if seed is None else _stored(name, shape, 0, 1, seed, work, result)
        offset, scale = _scalar(alpha, work), _scalar(beta, work)
        return cast(
            typed(op.Add(offset, op.Mul(noise, scale if name == NORMAL else op.Sub(scale, offset))), work), result
        )

    return translate
