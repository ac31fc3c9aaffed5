"""What a call records: a graph of values that have torch's types and shapes, and have not been computed yet.

    x = leaf(torch.ones(4, 3, dtype=torch.bfloat16))
    y = record(mul, x, 2.0)

Now `y.dtype` is bfloat16 and `y.shape` is (4, 3). A step that torch would refuse has raised torch's error.
"""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NoReturn

import torch
from torch import Tensor

from .dtypes import HALVES, NUMBER_TYPES, TENSOR_TYPES, TYPES, Type, Weight, check_tensor
from .op import OPS, TENSOR, Op
from .shapes import Shape, broadcast

MAX_STEPS = 256
_INT64 = range(-(2**63), 2**63)


class Refusal(RuntimeError):
    """Something cannot be fused. It is no TypeError, since torch's `+=` and `@` would swallow one."""


def refuse(what: str, instead: str) -> NoReturn:
    raise Refusal(f"fuse: cannot fuse {what}; {instead}")


def check_length(steps: int) -> None:
    if steps > MAX_STEPS:
        raise ValueError(f"fuse: the function has more than {MAX_STEPS} steps, which is the limit; split it")


class Value:
    """An operation on values and numbers; or a leaf, which has a `tensor`."""

    __slots__ = ("depth", "detail", "op", "operands", "shape", "tensor", "type", "views")

    def __init__(self, op: Op, operands: Sequence[Any], type: Type, shape: Any, detail: Any, depth: int) -> None:
        self.op = op
        self.operands = operands  # values and numbers
        self.type = type
        self.shape = shape
        self.detail = detail
        self.depth = depth  # the most steps between it and a leaf
        self.tensor: Tensor | None = None
        self.views: dict[Any, Value] | None = None  # so that equal views of it are one value

    @property
    def dtype(self) -> torch.dtype:
        return self.type.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def device(self) -> torch.device:
        """A tensor on the CPU that joins others elsewhere has no dimensions, so any operand that has some tells."""
        if self.tensor is not None:
            return self.tensor.device
        for each in self.operands:
            if type(each) is Value and each.shape:
                return each.device
        tensors = [each.tensor for each in upstream([self]) if each.tensor is not None]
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
        if type(value) is not Value or value in found:
            continue
        if not by_gradients or _passes_gradients(value):
            found[value] = None
            waiting += value.operands
    return list(found)


def leaf(tensor: Tensor | Value, operation: str = "fuse") -> Value:
    """`operation` names the caller in an error."""
    if isinstance(tensor, Value):
        return tensor
    types = TENSOR_TYPES.get(tensor.dtype)
    if types is None or tensor.layout is not torch.strided or tensor.is_nested:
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
    if int(value) not in _INT64:
        raise ValueError(f"{operation}: an integer operand must fit in torch.int64; pass a float")
    return value if isinstance(value, bool) else int(value)


@lru_cache(maxsize=4096)
def result_type(op: Op, detail: Any, default: torch.dtype, is_widened: bool, *types: Type) -> Type:
    """`default` is torch's default dtype. With `is_widened`, autocast turns 16-bit operands into float32."""
    if is_widened:
        types = tuple(TYPES[torch.float32, each.weight] if each.dtype in HALVES else each for each in types)
    try:
        dtype = op.types(types, detail, default)
    except RuntimeError as error:
        raise RuntimeError(f"{op.name}: {error}") from None
    return TYPES[dtype, max(Weight.ZERO_DIM, *(each.weight for each in types))]


@lru_cache(maxsize=512)
def _type_and_shape(
    op: Op, detail: Any, default: torch.dtype, is_widened: bool, types: tuple[Type, ...], shapes: tuple[Shape, ...]
) -> tuple[Type, torch.Size]:
    shape = torch.Size(op.shape(shapes, detail) if op.shape else broadcast(shapes))
    result = result_type(op, detail, default, is_widened, *types)
    if op.shape:  # it may have dimensions where its operands have none, or the reverse
        result = TENSOR_TYPES[result.dtype][len(shape) > 0]
    return result, shape


def _is_widened(op: Op, operands: Sequence[Any]) -> bool:
    """Whether autocast would convert this step's 16-bit operands to float32."""
    for device in filter(torch.is_autocast_enabled, op.widened_on):
        dtypes = [each.dtype for each in operands if type(each) is Value and each.device.type == device]
        if not op.widened_by_float32:
            if any(dtype in HALVES for dtype in dtypes):
                return True
            continue
        for dtype in dtypes:
            if dtype == torch.float32:
                return True
            if dtype in HALVES and dtype != torch.get_autocast_dtype(device):
                raise RuntimeError(f"{op.name}: autocast to {torch.get_autocast_dtype(device)} cannot promote {dtype}")
    return False


def record(op: Op, *operands: Any, detail: Any = None) -> Value:
    """One more step. An operand is a value, a tensor or a number."""
    operands = tuple([each if type(each) in (Value, float) else as_operand(op.name, each) for each in operands])
    types: list[Type] = []
    shapes: list[Shape] = []
    depth = 0
    for each in operands:
        if type(each) is not Value:
            types.append(NUMBER_TYPES[type(each)])
            shapes.append(())
        elif each.op.intercept:
            return each.op.intercept(op, operands, detail)
        else:
            types.append(each.type)
            shapes.append(each.shape)
            depth = max(depth, each.depth)
    check_length(depth + 1)

    is_widened = bool(op.widened_on) and _is_widened(op, operands)
    key = op, detail, torch.get_default_dtype(), is_widened, tuple(types), tuple(shapes)
    try:
        result, shape = _type_and_shape(*key)
    except TypeError:  # a symbolic size has no hash
        result, shape = _type_and_shape.__wrapped__(*key)
    return Value(op, operands, result, shape, detail, depth + 1)
