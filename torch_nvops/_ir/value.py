"""What a call records: a graph of values that have torch's types and shapes, and have not been computed yet."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any, NoReturn

import torch
from torch import Tensor

from .dtypes import HALVES, NUMBER_TYPES, TENSOR_TYPES, TYPES, Type, Weight, check_tensor
from .op import OPS, TENSOR, Op
from .shapes import broadcast

MAX_STEPS = 256
_STRIDED = torch.strided


class Refusal(RuntimeError):
    """Something cannot be fused. It is no TypeError, since torch's `+=` and `@` would swallow one."""


def refuse(what: str, instead: str) -> NoReturn:
    raise Refusal(f"fuse: cannot fuse {what}; {instead}")


def check_length(steps: int) -> None:
    if steps > MAX_STEPS:
        raise ValueError(f"fuse: the function has more than {MAX_STEPS} steps, which is the limit; split it")


class Value:
    """An operation on values and numbers; or a leaf, which has a `tensor`."""

    __slots__ = ("__weakref__", "depth", "detail", "op", "operands", "shape", "tensor", "type", "views")

    def __init__(self, op: Op, operands: Sequence[Any], type: Type, shape: Any, detail: Any, depth: int) -> None:
        self.op, self.operands, self.type = op, operands, type
        self.shape, self.detail, self.depth = shape, detail, depth
        self.tensor: Tensor | None = None
        self.views: dict[Any, Value] | None = None  # so that equal views of it are one value

    def settle(self, tensor: Tensor) -> None:
        """It has been computed: from now on it is a leaf."""
        self.op, self.operands, self.detail, self.depth, self.tensor, self.views = TENSOR, (), None, 0, tensor, None

    @property
    def dtype(self) -> torch.dtype:
        return self.type.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def device(self) -> torch.device:
        """A tensor on the CPU that joins others elsewhere has no dimensions, so the largest operand tells."""
        value = self
        while value.tensor is None and value.shape:
            value = max((each for each in value.operands if type(each) is Value), key=lambda each: len(each.shape))
        tensors = [each.tensor for each in upstream([value]) if each.tensor is not None]
        return next((tensor for tensor in tensors if not tensor.is_cpu), tensors[0]).device

    @property
    def requires_grad(self) -> bool:
        sources = upstream([self], by_gradients=True)
        return any(each.tensor is not None and each.tensor.requires_grad for each in sources)


def _passes_gradients(value: Value) -> bool:
    return value.type.dtype.is_floating_point and value.op.reads_first and value.op is not OPS["detach"]


def upstream(values: Iterable[Value], *, by_gradients: bool = False) -> list[Value]:
    """The values, and all that they are made from; or only those that their gradients would reach."""
    found: dict[Value, None] = {}
    waiting = list(values)
    while waiting:
        value = waiting.pop()
        if type(value) is Value and value not in found and (not by_gradients or _passes_gradients(value)):
            found[value] = None
            waiting += value.operands
    return list(found)


def leaf(tensor: Tensor | Value, operation: str = "fuse") -> Value:
    if isinstance(tensor, Value):
        return tensor
    types = TENSOR_TYPES.get(tensor.dtype)
    if types is None or tensor.layout is not _STRIDED or tensor.is_nested:
        check_tensor(operation, "an operand", tensor)
    shape = tensor.shape
    value = Value(TENSOR, (), types[len(shape) > 0], shape, None, 0)  # type: ignore[index]
    value.tensor = tensor
    return value


def as_operand(operation: str, value: Any) -> Any:
    """A Value, or one of Python's own numbers."""
    if isinstance(value, Tensor | Value):
        return leaf(value, operation)
    if not isinstance(value, numbers.Real | torch.SymInt | torch.SymFloat):
        raise TypeError(f"{operation}: an operand must be a tensor or a real number, not {type(value).__name__}")
    if not isinstance(value, numbers.Integral | torch.SymInt):
        return float(value)
    if not -(2**63) <= int(value) < 2**63:
        raise ValueError(f"{operation}: an integer operand must fit in torch.int64; pass a float")
    return value if isinstance(value, bool) else int(value)


@lru_cache(maxsize=4096)
def result_type(op: Op, detail: Any, default: torch.dtype, is_widened: bool, *types: Type) -> Type:
    if is_widened:
        types = tuple(TYPES[torch.float32, each.weight] if each.dtype in HALVES else each for each in types)
    try:
        dtype = op.types(types, detail, default)
    except RuntimeError as error:
        raise RuntimeError(f"{op.name}: {error}") from None
    return TYPES[dtype, max(Weight.ZERO_DIM, *(each.weight for each in types))]


_FLOAT, _NO_SHAPE = NUMBER_TYPES[float], torch.Size()
_default_dtype, _is_autocast_enabled = torch.get_default_dtype, torch.is_autocast_enabled


def record(op: Op, *operands: Any, detail: Any = None) -> Value:
    """One more step. An operand is a value, a tensor or a number."""
    types, shape, depth, intercept = [], _NO_SHAPE, 0, None
    for each in operands:
        if type(each) is Value:
            types.append(each.type)
            if each.op.intercept:
                intercept = each.op.intercept
            if each.depth > depth:
                depth = each.depth
            if not shape:
                shape = each.shape
            elif each.shape != shape and op.shape is None and each.shape != shape[-len(each.shape) :]:  # as a bias is
                shape = torch.Size(broadcast((shape, each.shape))) if each.shape else shape
        elif type(each) is float:
            types.append(_FLOAT)
        elif type(each) in NUMBER_TYPES and -(2**63) <= each < 2**63:
            types.append(NUMBER_TYPES[type(each)])
        else:
            return record(op, *[as_operand(op.name, each) for each in operands], detail=detail)
    if intercept:
        return intercept(op, operands, detail)
    if depth >= MAX_STEPS:
        check_length(depth + 1)
    is_widened = False
    for device in op.widened_on:
        if _is_autocast_enabled(device):
            is_widened |= any(type(each) is Value and each.device.type == device for each in operands)
    result = result_type(op, detail, _default_dtype(), is_widened, *types)
    if op.shape:
        shape = torch.Size(op.shape([each.shape if type(each) is Value else () for each in operands], detail))
        result = TENSOR_TYPES[result.dtype][len(shape) > 0]
    return Value(op, operands, result, shape, detail, depth + 1)


def binary(op: Op) -> Callable[[Any, Any], Value]:
    """`record` for arithmetic and comparisons, which most steps are, without its loops."""
    assert not (op.shape or op.widened_on)
    results: dict[Any, Type] = {}  # of a float tensor and another operand, which the default dtype cannot change

    def step(input: Any, other: Any) -> Value:
        if type(input) is not Value or input.op.intercept:
            return record(op, input, other)
        if type(other) is float:
            key, depth = (input.type, _FLOAT), input.depth
        elif type(other) is Value and other.shape == input.shape and not other.op.intercept:
            key, depth = (input.type, other.type), input.depth if input.depth > other.depth else other.depth
        else:
            return record(op, input, other)
        if key in results and depth < MAX_STEPS:
            return Value(op, (input, other), results[key], input.shape, None, depth + 1)
        value = record(op, input, other)
        if input.dtype.is_floating_point:
            results[key] = value.type
        return value

    return step
