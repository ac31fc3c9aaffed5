"""An activation's parameters: each is a number or a tensor, and an operator's overload takes only one of the kinds."""

import numbers
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._backends.eager.evaluation import as_tensor
from .._compat import OpOverload
from .._ir.dtypes import NUMBER_TYPES, check_tensor, computed_in
from .._runtime.sharding import load_sharding_rules

Parameter = float | Tensor
SYMBOLIC = {torch.SymFloat: float, torch.SymInt: int, torch.SymBool: bool}


def _within_range(operation: str, argument: str, value: int, as_integer: bool) -> int | float:
    """An int beyond int64 becomes a float, if it may and can."""
    if -(2**63) <= value < 2**63:
        return value
    if as_integer or abs(value) > sys.float_info.max:
        dtype = torch.int64 if as_integer else torch.float64
        raise ValueError(f"{operation}: {argument} must fit in {dtype}, but has {value.bit_length()} bits")
    return float(value)


def checked_number(operation: str, argument: str, value: Any, as_integer: bool = False) -> Any:
    """A real number as one of Python's own; a tensor as it is. `as_integer` says that an int has to stay one."""
    if isinstance(value, np.ndarray) and value.ndim == 0:  # how torch.compile sees NumPy's scalars
        value = torch.as_tensor(value)
    if isinstance(value, Tensor):
        check_tensor(operation, argument, value)
        return value
    if type(value) not in NUMBER_TYPES and type(value) not in SYMBOLIC:
        if not isinstance(value, numbers.Real):
            raise TypeError(f"{operation}: {argument} must be a real number or a tensor, not {type(value).__name__}")
        value = int(value) if isinstance(value, numbers.Integral) else float(value)
    if type(value) is int and not torch.compiler.is_dynamo_compiling():  # Dynamo would guard on the value
        return _within_range(operation, argument, value, as_integer)
    return value


def check_joins(operation: str, argument: str, tensor: Tensor, others: Sequence[Tensor]) -> None:
    """Refuse a tensor that cannot be an operand beside `others`."""
    for other in others:
        has_cpu_scalar = any(each.is_cpu and each.dim() == 0 for each in (tensor, other))  # it may join any device
        if tensor.device != other.device and not has_cpu_scalar:
            raise RuntimeError(f"{operation}: {argument} must be on {other.device}, not on {tensor.device}")
        for size, other_size in zip(reversed(tensor.shape), reversed(other.shape), strict=False):
            if size != 1 and other_size != 1 and size != other_size:
                raise RuntimeError(
                    f"{operation}: {argument} must broadcast with shape {tuple(other.shape)}, "
                    f"but has shape {tuple(tensor.shape)}"
                )


def tensors_among(values: Sequence[Any]) -> list[Tensor]:
    return [value for value in values if isinstance(value, Tensor)]


def dispatch(on_numbers: OpOverload, on_tensors: OpOverload, x: Tensor, parameters: Sequence[Any]) -> Tensor:
    """Call the overload that takes these parameters."""
    load_sharding_rules([x, *parameters])
    tensors = tensors_among(parameters)
    if not tensors:
        return on_numbers(x, *parameters)
    if len(tensors) == len(parameters):
        return on_tensors(x, *parameters)

    # A number beside a tensor becomes one, in the type of the computation. That must not widen the result.
    floats = [tensor for tensor in (x, *tensors) if tensor.is_floating_point()]
    dtypes = [tensor.dtype for tensor in floats] or [torch.get_default_dtype()]
    wide = torch.float64 if torch.float64 in dtypes else computed_in(dtypes[0])
    y = on_tensors(x, *[_lifted(parameter, wide, x.device) for parameter in parameters])
    # A tensor without dimensions widens only others that have none.
    are_all_scalars = bool(floats) and all(each.dim() == 0 and each.dtype == dtypes[0] for each in floats)
    return y.to(dtypes[0]) if are_all_scalars and y is not x else y


def _lifted(parameter: Any, floating: torch.dtype, device: torch.device) -> Tensor:
    if isinstance(parameter, Tensor):
        return parameter
    is_float = isinstance(parameter, float | torch.SymFloat)
    return as_tensor(parameter, floating if is_float else torch.int64, device)
