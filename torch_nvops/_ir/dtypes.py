"""Which types are accepted, how they promote, and what they are computed in."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32, torch.float64)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
SUPPORTED = frozenset((*FLOATS, *INTEGERS, torch.bool))
_PROMOTED = {(a, b): torch.promote_types(a, b) for a in SUPPORTED for b in SUPPORTED}  # tracers would record the call


class Weight(IntEnum):
    """A lighter operand changes the promoted type only if it is of a higher category: bool < integer < float."""

    NUMBER = 0
    ZERO_DIM = 1
    TENSOR = 2


@dataclass(frozen=True, eq=False)
class Type:
    """What torch's promotion rules need to know of a value. There is one object for each, which is quick to hash."""

    dtype: torch.dtype
    weight: Weight


TYPES = {(dtype, weight): Type(dtype, weight) for dtype in SUPPORTED for weight in Weight}
NUMBER_TYPES = {
    bool: TYPES[torch.bool, Weight.NUMBER],
    int: TYPES[torch.int64, Weight.NUMBER],
    float: TYPES[torch.float64, Weight.NUMBER],
}
# By dtype, then by whether the tensor has any dimensions.
TENSOR_TYPES = {dtype: (TYPES[dtype, Weight.ZERO_DIM], TYPES[dtype, Weight.TENSOR]) for dtype in SUPPORTED}


def check_tensor(operation: str, argument: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{operation}: {argument} must be a tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        layout = "nested" if tensor.is_nested else tensor.layout
        raise TypeError(f"{operation}: {argument} must be a dense tensor, not a {layout} one")
    check_dtype(operation, argument, tensor.dtype)


def check_dtype(operation: str, argument: str, dtype: torch.dtype) -> None:
    if dtype not in SUPPORTED:
        raise TypeError(
            f"{operation}: {argument} must be float16, bfloat16, float32, float64, uint8, a signed integer or bool, "
            f"not {dtype}"
        )


def category(dtype: torch.dtype) -> tuple[bool, bool]:
    """Orders bool before the integers, and those before the floats."""
    return dtype.is_floating_point, dtype != torch.bool


def check_cast(operation: str, argument: str, dtype: torch.dtype, target: torch.dtype) -> None:
    if category(dtype) > category(target):
        raise RuntimeError(f"{operation}: the result is {dtype}, which can't be cast to {argument}'s {target}")


def promote(types: Iterable[Type], default: torch.dtype) -> torch.dtype:
    """`torch.result_type`, for any number of operands."""
    ranked = [((*category(each.dtype), each.weight), each.dtype) for each in types]
    best = max(rank for rank, _ in ranked)
    floating, _, weight = best
    if floating and weight == Weight.NUMBER:
        return default
    result = torch.bool
    for rank, dtype in ranked:
        if rank == best:
            result = _PROMOTED[result, dtype]
    return result


def computed_in(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALVES else torch.int64 if dtype in INTEGERS else dtype
