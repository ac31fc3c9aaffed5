"""Graph values with known types. The exporter types only an operator's arguments, and guesses float32 for the rest."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import TorchTensor, from_torch_dtype, to_torch_dtype
from onnxscript import opset18 as op

from .._ir.dtypes import computed_in

Value = Any  # an `ir.Value`
Operand = Any  # a value, or a number
Size = Any  # an int, or a value where it is dynamic


def is_value(argument: Any) -> bool:
    return isinstance(argument, ir.Value)


def dtype_of(value: Value) -> torch.dtype:
    return to_torch_dtype(value.dtype)


def result_type(dtype: int) -> torch.dtype:
    """The exporter hands a dtype over as ONNX's number, and None as -1."""
    return torch.get_default_dtype() if dtype == -1 else to_torch_dtype(ir.DataType(dtype))


def wide(dtype: torch.dtype) -> torch.dtype:
    """The type in which several nodes compute a result."""
    return torch.int64 if dtype == torch.bool else computed_in(dtype)


def usual(dtype: torch.dtype) -> torch.dtype:
    """The type in which one node does. Few take bfloat16, or every integer type."""
    return dtype if dtype == torch.float16 else wide(dtype)


def typed(value: Value, dtype: torch.dtype) -> Value:
    """Notes the type of a node's output."""
    value.dtype = from_torch_dtype(dtype)
    return value


def constant(tensor: torch.Tensor) -> Value:
    return typed(op.Constant(value=TorchTensor(tensor)), tensor.dtype)


def cast(argument: Value | float, dtype: torch.dtype) -> Value:
    """A value or a number, as a value of this type."""
    if not is_value(argument):
        exact = torch.tensor(argument, dtype=torch.float64 if isinstance(argument, float) else None)
        return constant(exact.to(dtype))
    if dtype_of(argument) == dtype:
        return argument
    return typed(op.Cast(argument, to=from_torch_dtype(dtype)), dtype)


def vector(sizes: Sequence[Size]) -> Value:
    """A shape, as the int64 vector that nodes take."""
    if not any(map(is_value, sizes)):
        return constant(torch.tensor(sizes, dtype=torch.int64))
    return op.Concat(*[op.Reshape(cast(size, torch.int64), [1]) for size in sizes], axis=0)


def scalar(parameter: Value | float, dtype: torch.dtype) -> Value:
    """A number or a value of one element, with no dimensions."""
    value = cast(parameter, dtype)
    return op.Reshape(value, vector([])) if is_value(parameter) else value
