"""Checks a fill's arguments, and brings them to one form."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._ir.dtypes import FLOATS, INTEGERS, computed_in
from ..integers import checked_integer, is_integer
from ..parameters import checked_number

LINSPACE, UNIFORM, NORMAL = "fill_linspace", "fill_uniform", "fill_normal"
_LINSPACE_TYPES = (*FLOATS, torch.int32, torch.int64)
_LARGEST = {dtype: torch.finfo(dtype).max for dtype in FLOATS}


class FillCall(NamedTuple):
    name: str
    shape: tuple[int, ...]
    alpha: Any  # a number, which is an int exactly if `dtype` is an integer type; or a tensor of one element
    beta: Any  # the same; or, for linspace, a tuple or a 1-D tensor with a step for each dimension
    seed: int | Tensor | None  # signed; a tensor only where the ranks of a DTensor have agreed on it
    generator: torch.Generator | None
    dtype: torch.dtype
    device: torch.device

    def tensors(self) -> list[Tensor]:
        return [each for each in (self.alpha, self.beta) if isinstance(each, Tensor)]

    def empty(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device=self.device)


def checked(
    operation: str, name: str, shape: Any, alpha: Any, beta: Any, seed: Any, generator: Any, dtype: Any, device: Any
) -> FillCall:
    """The fill `name`, as `operation` was asked for it."""
    shape = checked_shape(operation, shape)
    dtype = checked_dtype(operation, name, dtype)
    alpha = _parameter(operation, "alpha", alpha, dtype)
    if name == LINSPACE:
        beta = _steps(operation, beta, len(shape), dtype)
        if seed is not None or generator is not None:
            raise ValueError(f"{operation}: seed and generator must be None, since LINSPACE is not random")
    else:
        beta = _parameter(operation, "beta", beta, dtype)
        seed = _seed(operation, seed, generator)
    device = checked_device(operation, device, alpha, beta)
    fill = FillCall(name, shape, alpha, beta, seed, generator, dtype, device)
    if not torch.compiler.is_dynamo_compiling():  # Dynamo would guard on the values. The operator checks them again.
        _check_values(operation, fill)
    return fill


def checked_shape(operation: str, shape: Any) -> tuple[int, ...]:
    is_integer_vector = isinstance(shape, Tensor) and shape.dim() == 1 and shape.dtype in INTEGERS
    sizes = shape.tolist() if is_integer_vector else shape
    if not isinstance(sizes, (tuple, list, range)) or not all(is_integer(size) for size in sizes):
        raise TypeError(f"{operation}: shape must be a sequence of ints or a 1-D integer tensor, not {shape!r}")
    sizes = tuple([checked_integer(operation, "shape", size) for size in sizes])
    if not torch.compiler.is_dynamo_compiling() and any(type(size) is int and size < 0 for size in sizes):
        raise ValueError(f"{operation}: shape must have no negative size, but is {sizes}")
    return sizes


def checked_dtype(operation: str, name: str, dtype: Any) -> torch.dtype:
    if dtype is None:
        return torch.get_default_dtype()
    if dtype not in (_LINSPACE_TYPES if name == LINSPACE else FLOATS):
        last = ", float64, int32 or int64" if name == LINSPACE else " or float64"
        raise TypeError(f"{operation}: dtype must be float16, bfloat16, float32{last}, not {dtype!r}")
    return dtype


def _converted(operation: str, argument: str, value: Any, dtype: torch.dtype) -> Any:
    """A tensor as it is; a number as a float, or for a fill of integers as an int."""
    value = checked_number(operation, argument, value, as_integer=not dtype.is_floating_point)
    if isinstance(value, Tensor):
        if value.is_floating_point() and not dtype.is_floating_point:
            raise TypeError(f"{operation}: {argument} must be an integer tensor for {dtype}, not a {value.dtype} one")
        return value
    if dtype.is_floating_point:
        return torch.sym_float(value)
    if not is_integer(value) and value % 1 != 0:
        raise ValueError(f"{operation}: {argument} must be a whole number for {dtype}, not {value}")
    return torch.sym_int(value)


def _parameter(operation: str, argument: str, value: Any, dtype: torch.dtype) -> Any:
    value = _converted(operation, argument, value, dtype)
    if isinstance(value, Tensor) and value.numel() != 1:
        raise ValueError(f"{operation}: {argument} must have one element, not shape {tuple(value.shape)}")
    return value


def _check_one_step_each(operation: str, found: tuple[int, ...], rank: int) -> None:
    if found != (rank,):
        raise ValueError(f"{operation}: beta must be one step, or one for each of {rank} dimensions, not shape {found}")


def _steps(operation: str, beta: Any, rank: int, dtype: torch.dtype) -> Any:
    """Linspace's beta: one step, or a tuple or a tensor with one for each dimension."""
    if isinstance(beta, (tuple, list)):
        if any(isinstance(step, Tensor) for step in beta):
            raise TypeError(f"{operation}: beta must be one tensor or a sequence of numbers, not a sequence of tensors")
        steps: Any = tuple([_converted(operation, "beta", step, dtype) for step in beta])
        _check_one_step_each(operation, (len(steps),), rank)
    else:
        steps = _converted(operation, "beta", beta, dtype)
        if not isinstance(steps, Tensor) or steps.numel() == 1:
            return steps
        _check_one_step_each(operation, tuple(steps.shape), rank)
    return steps if rank else _converted(operation, "beta", 0, dtype)  # without dimensions there are no steps


def _seed(operation: str, seed: Any, generator: Any) -> int | None:
    if generator is not None and not isinstance(generator, torch.Generator):
        raise TypeError(f"{operation}: generator must be a torch.Generator, not {type(generator).__name__}")
    if seed is None:
        return None
    if generator is not None:
        raise ValueError(f"{operation}: generator must be None, since seed is given")
    return signed(checked_integer(operation, "seed", seed))


def signed(seed: int) -> int:
    """The int64 that equals `seed` modulo 2⁶⁴."""
    if isinstance(seed, torch.SymInt) or -(2**63) <= seed < 2**63:
        return seed
    return (seed + 2**63) % 2**64 - 2**63


def checked_device(operation: str, device: Any, *parameters: Any) -> torch.device:
    if isinstance(device, (torch.device, str)) or is_integer(device):
        return torch.device(device)
    if device is not None:
        raise TypeError(f"{operation}: device must be a torch.device, a string or an int, not {type(device).__name__}")
    for parameter in parameters:
        if isinstance(parameter, Tensor) and not parameter.is_cpu:
            return parameter.device
    # Dynamo cannot trace the plain question, and any other tracer would keep the empty tensor in its graph.
    if torch.compiler.is_dynamo_compiling():
        return torch.empty(0).device
    return torch.get_default_device()


def _check_values(operation: str, fill: FillCall) -> None:
    """Only Python's own numbers are checked: a tensor would need a wait, and a symbol a guard."""
    name, alpha, beta, dtype = fill.name, fill.alpha, fill.beta, fill.dtype
    if name == UNIFORM:
        for argument, value in (("alpha", alpha), ("beta", beta)):
            if type(value) is float and not abs(value) <= _LARGEST[dtype]:
                raise ValueError(f"{operation}: {argument} must be finite in {dtype}, not {value}")
        if type(alpha) is type(beta) is float and not 0 <= beta - alpha <= _LARGEST[computed_in(dtype)]:
            expected = "alpha must be at most beta" if alpha > beta else f"beta - alpha must be finite in {dtype}"
            raise ValueError(f"{operation}: {expected}, but they are {alpha} and {beta}")
    elif name == NORMAL:
        if type(beta) is float and not beta >= 0:
            raise ValueError(f"{operation}: beta, the deviation, must be at least 0, not {beta}")
    elif not dtype.is_floating_point:
        _check_range(operation, fill)


def _check_range(operation: str, fill: FillCall) -> None:
    """An integer linspace must not wrap around."""
    if isinstance(fill.beta, tuple):
        sizes, steps = fill.shape, fill.beta
    else:
        sizes, steps = (math.prod(fill.shape),), (fill.beta,)
    if any(type(each) is int and not -(2**63) <= each < 2**63 for each in (fill.alpha, *steps)):
        raise ValueError(f"{operation}: alpha and beta must fit in torch.int64, but are {fill.alpha} and {fill.beta}")
    if not all(type(each) is int for each in (fill.alpha, *steps, *sizes)) or 0 in sizes:
        return
    spans = [step * (size - 1) for step, size in zip(steps, sizes, strict=True)]
    low = fill.alpha + sum(min(span, 0) for span in spans)
    high = fill.alpha + sum(max(span, 0) for span in spans)
    limits = torch.iinfo(fill.dtype)
    if low < limits.min or high > limits.max:
        raise ValueError(f"{operation}: alpha and beta must give values that fit in {fill.dtype}, not {low} to {high}")
