"""Steps that change a value's type, its layout or its history, and nothing else.

Three of them change the type:

    cast       what the user wrote, as `x.half()`: it always rounds
    retype     only names the result's type, as after `x.add_(y)`: it rounds when any other step would
    convert    the primitive that lowering makes of those two, and of promotion
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._ir.dtypes import Type, Weight, check_dtype
from .._ir.graph import Node
from .._ir.op import of_detail, of_first
from .._ir.value import Value, leaf, record, refuse
from .records import composition, primitive
from .spelling import check_fits, spelled


@primitive("arithmetic.convert", types=of_detail, pullback=lambda g, x, dtype: (g,))
def convert(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)


def _as_they_are(types: Sequence[Type], dtype: torch.dtype) -> list[torch.dtype]:
    return [dtype if each.weight == Weight.NUMBER else each.dtype for each in types]


_keeping_values = partial(composition, operands_as=_as_they_are, takes_bool=True, has_torchs_bits=True)


@_keeping_values(types=of_detail)
def cast(x: Node, dtype: torch.dtype) -> Node:
    return x.rounded(dtype)


@_keeping_values(types=of_detail, passes_gradient_on=True)
def retype(x: Node, *_: object) -> Node:
    """The detail is the dtype. A second operand is the tensor that x has overwritten, which only gives the strides."""
    return x


@_keeping_values(types=of_detail, reads_first=False)
def full_like(value: Node, dtype: torch.dtype) -> Node:
    return value


@_keeping_values(types=of_first, passes_gradient_on=True)
def copy(x: Node) -> Node:
    return x


@_keeping_values(types=of_first, is_contiguous=True)
def contiguous(x: Node, may_stay: bool = False) -> Node:
    """The detail says that a tensor which is contiguous already is not copied, and keeps its strides."""
    return x


@_keeping_values(types=of_first)
def laid_out(x: Node, order: tuple[int, ...]) -> Node:
    """The detail is the order of its dimensions in memory, innermost first."""
    return x


@_keeping_values(types=of_first, pullback=lambda g, x: (None,))
def detach(x: Node) -> Node:
    return x


@composition(types=of_first, operands_as=_as_they_are, pullback=lambda g, value, carrier: (None, g))
def with_gradient_of(value: Node, carrier: Node) -> Node:
    """The first operand's values, with the history and the strides of the second."""
    return value


@_keeping_values(types=of_first, pullback=lambda g, x: (g,))
def kept_already(x: Node) -> Node:
    """Marks an input that costs nothing to save for backward. With a pullback of its own, it leaves a mark in code."""
    return x


spelled("detach Tensor.data", aliases=True)(lambda input: record(detach, input))


@spelled("clone")
def _clone(input: Value, *, memory_format: torch.memory_format = torch.preserve_format) -> Value:
    if memory_format not in (torch.preserve_format, torch.contiguous_format):
        refuse(f"a copy in {memory_format}", "convert the argument before the call")
    return record(copy if memory_format == torch.preserve_format else contiguous, input)


@spelled("contiguous", aliases=True)
def _contiguous(input: Value, memory_format: torch.memory_format = torch.contiguous_format) -> Value:
    tensor = leaf(input).tensor
    is_already = tensor is not None and tensor.is_contiguous(memory_format=memory_format)
    if is_already:
        return input
    if memory_format == torch.contiguous_format:
        return record(contiguous, input, detail=True)
    return _clone(input, memory_format=memory_format)


@spelled("Tensor.type", casts=True)
def to_dtype(input: Value, dtype: Any = None) -> Value:
    if not isinstance(dtype, torch.dtype):
        refuse("type without a dtype", "pass a torch.dtype, or read .dtype")
    check_dtype("fuse", "the dtype of a cast", dtype)
    return input if dtype == input.dtype else record(cast, input, detail=dtype)


for _name in ("float", "double", "half", "bfloat16", "int", "long", "short", "bool"):
    spelled(f"Tensor.{_name}", casts=True)(partial(to_dtype, dtype=getattr(torch, _name)))


def check_device(operation: str, input: Value, device: Any) -> None:
    if device is None or device == input.device:
        return
    # A tensor tells which device "cuda" means.
    if not isinstance(device, str | torch.device) or torch.empty(0, device=device).device != input.device:
        refuse(f"{operation} with {device}", "only the dtype may change, so convert the argument before the call")


@spelled("to type_as", casts=True)
def _to(input: Value, *args: Any, copy: bool = False, non_blocking: bool = False, **kwargs: Any) -> Value:
    dtype = input.dtype
    for argument in (*args, *kwargs.values()):
        if isinstance(argument, torch.dtype):
            dtype = argument
        elif isinstance(argument, Tensor | Value):
            dtype = argument.dtype
            tensor = leaf(input).tensor
            if tensor is not None and tensor.device != argument.device:  # one that exists can be moved at once
                input = leaf(tensor.to(argument.device))
            check_device("to", input, argument.device)
        elif argument is not torch.preserve_format:
            check_device("to", input, argument)
    result = to_dtype(input, dtype)
    return _clone(input) if copy and result is input else result


@spelled("full_like")
def _full_like(input: Value, fill_value: Any, *, dtype: torch.dtype | None = None, device: Any = None) -> Value:
    check_device("a tensor like another", input, device)
    dtype = dtype or input.dtype
    check_dtype("fuse", "the dtype of a tensor like another", dtype)
    check_fits("full_like", input, fill_value, dtype=dtype)
    return record(full_like, input, fill_value, detail=dtype)


spelled("zeros_like")(partial(_full_like, fill_value=0))
spelled("ones_like")(partial(_full_like, fill_value=1))

# What a value can tell without being computed

spelled("Tensor.layout")(lambda input: torch.strided)
spelled("Tensor.is_nested Tensor.is_sparse is_complex")(lambda input: False)
spelled("Tensor.is_cuda")(lambda input: input.device.type == "cuda")
spelled("Tensor.is_cpu")(lambda input: input.device.type == "cpu")
spelled("Tensor.ndim Tensor.dim")(lambda input: len(input.shape))
spelled("Tensor.size")(lambda input, dim=None: input.shape if dim is None else input.shape[dim])
spelled("Tensor.__len__")(lambda input: input.shape[0])
spelled("element_size")(lambda input: input.dtype.itemsize)
spelled("numel")(lambda input: input.shape.numel())
spelled("is_floating_point")(lambda input: input.dtype.is_floating_point)
