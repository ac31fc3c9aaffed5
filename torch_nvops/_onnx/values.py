"""Graph values with known types. The exporter types only an operator's arguments, and guesses float32 for the rest."""

from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import TorchTensor, from_torch_dtype, to_torch_dtype
from onnxscript import opset18 as op

from .._ir.dtypes import computed_in

Value = Any  # an `ir.Value`


def is_value(argument: Any) -> bool:
    return isinstance(argument, ir.Value)


def dtype_of(value: Value) -> torch.dtype:
    return to_torch_dtype(value.dtype)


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
        return constant(torch.tensor(argument, dtype=torch.float64 if isinstance(argument, float) else None).to(dtype))
    return argument if dtype_of(argument) == dtype else typed(op.Cast(argument, to=from_torch_dtype(dtype)), dtype)
