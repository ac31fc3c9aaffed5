"""Slices and joins along the last dimension, and torch's spellings of every view."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from numbers import Integral
from types import EllipsisType, NoneType
from typing import Any

import torch
from torch import Tensor

from .._compat import without_modes
from .._ir.graph import Node
from .._ir.op import Kind, of_first, promoted
from .._ir.shapes import broadcast
from .._ir.value import Value, leaf, record, refuse
from .records import Gradients, primitive
from .reshaping import Expand, Permute, Reshape, Slice, pending, reshaped, tensor_of
from .spelling import spelled


def _taken(x: Node, columns: range) -> Node:
    return x if len(columns) == x.width else take(x, detail=columns)


@primitive(
    None,
    kind=Kind.VIEW,
    types=of_first,
    shape=lambda shapes, columns: (*shapes[0][:-1], len(columns)),
    pullback=lambda g, x, columns: (place(g, detail=((columns,), x.width)),),
    pushforward=lambda tangents, x, columns: _taken(tangents[0], columns),
    has_torchs_bits=True,
)
def take(x: Tensor, columns: range) -> Tensor:
    return (x if x.ndim else x[None])[..., columns.start : columns.stop : columns.step]


def _place_pullback(g: Node, *rest: Any) -> Gradients:
    return [_taken(g, columns) for columns in rest[-1][0]]


@primitive(
    None,
    kind=Kind.VIEW,
    types=promoted,
    is_contiguous=True,
    shape=lambda shapes, places: (*broadcast(shape[:-1] for shape in shapes), places[1]),
    pullback=_place_pullback,
    pushforward=lambda tangents, *rest: place(*tangents, detail=rest[-1]),
    has_torchs_bits=True,
    passes_gradient_on=True,
)
def place(*rest: Any) -> Tensor:
    """The detail is a range of columns for each operand, and the width. The other columns are zero.

    An operand of width 1 is repeated over its range.
    """
    *parts, (ranges, width) = rest
    leading = broadcast(part.shape[:-1] for part in parts)
    if [len(columns) for columns in ranges] == [width]:
        return parts[0].expand(*leading, width)
    zero = functools.reduce(torch.add, [part.new_zeros(()) for part in parts])  # batched if any part is
    whole = zero.new_zeros((*leading, width), dtype=parts[0].dtype)
    for part, columns in zip(parts, ranges, strict=True):
        whole[..., columns.start : columns.stop : columns.step] = part
    return whole


def _dim(operation: str, rank: int, dim: int) -> int:
    """Counted from the end."""
    if not -rank <= dim < rank:
        raise IndexError(f"{operation}: dim must be in [{-rank}, {rank - 1}], not {dim}")
    return dim % rank - rank


def _sliced(value: Value, dim: int, indices: range) -> Value:
    if len(indices) == value.shape[dim]:
        return value
    indices = indices or range(0)
    if isinstance(value.detail, Reshape) and (base := value.operands[0]).ndim and value.shape.numel():
        # A row that was reshaped into groups, as in RoPE on pairs, is sliced where it still is one row.
        width, group, after = base.shape[-1], value.shape[-1], Slice(dim, indices).shape_after(value.shape)
        if dim == -1 and len(indices) == 1 and group < width and width % group == 0:
            return reshaped(_sliced(base, -1, range(indices[0], width, group)), after)
        if dim == -2 and indices.step == 1 and group * value.shape[-2] == width:
            columns = range(indices.start * group, indices.stop * group)
            return reshaped(_sliced(base, -1, columns), after)
    return record(take, value, detail=indices) if dim == -1 else pending(value, Slice(dim, indices))


def _indices(size: int, item: slice) -> range:
    if item.step is not None and item.step <= 0:
        raise ValueError("a slice's step must be greater than zero")
    return range(size)[item]


@spelled("Tensor.__getitem__", aliases=True)
def _getitem(input: Value, index: Any) -> Value:
    items = [*index] if isinstance(index, tuple) else [index]
    if len(items) == 2 and items[0] is ... and type(items[1]) is slice and input.ndim:  # the usual case, quickly
        return _sliced(leaf(input), -1, _indices(input.shape[-1], items[1]))
    for item in items:
        if type(item) is bool or not isinstance(item, NoneType | EllipsisType | slice | torch.SymInt | Integral):
            refuse(
                f"indexing with a {'tensor' if isinstance(item, Tensor | Value) else type(item).__name__}",
                "index the argument before the call, or select with torch.where",
            )
    value = leaf(input)
    skipped = value.ndim - sum(item is not None and item is not ... for item in items)
    if skipped < 0 or items.count(...) > 1:
        raise IndexError(f"too many indices for a tensor of {value.ndim} dimensions")
    at = items.index(...) if ... in items else len(items)
    items[at : at + 1] = [slice(None)] * skipped
    shape, dim = [], -value.ndim
    for item in items:
        if item is None:
            shape.append(1)
            continue
        if isinstance(item, slice):
            indices = _indices(value.shape[dim], item)
            shape.append(len(indices))
        else:
            if not -value.shape[dim] <= item < value.shape[dim]:
                raise IndexError(f"index {item} is out of bounds for a dimension of size {value.shape[dim]}")
            indices = range(start := int(item) % value.shape[dim], start + 1)
        value, dim = _sliced(value, dim, indices), dim + 1
    return reshaped(value, shape)


def _along(input: Value, operation: str, dim: int, index: int | slice) -> Value:
    return _getitem(input, (..., index, *[slice(None)] * ~_dim(operation, input.ndim, dim)))


@spelled("select", aliases=True)
def _select(input: Value, dim: int, index: int) -> Value:
    return _along(input, "select", dim, operator.index(index))


@spelled("unbind", aliases=True)
def _unbind(input: Value, dim: int = 0) -> tuple[Value, ...]:
    return tuple(_select(input, dim, index) for index in range(input.shape[_dim("unbind", input.ndim, dim)]))


@functools.lru_cache(maxsize=256)
def _probe(method: Callable[..., Any], shape: Sequence[int], /, *args: Any, **kwargs: Any) -> Any:
    with without_modes():
        return method(torch.empty(shape, device="meta"), *args, **kwargs)


def _probed(method: Callable[..., Any], shape: Sequence[int], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """What torch makes of a tensor with no data. So torch reads the arguments, and raises for bad ones."""
    is_plain = all(type(each) is int for each in (*args, *kwargs.values()))
    return (_probe if is_plain else _probe.__wrapped__)(method, tuple(map(int, shape)), *args, **kwargs)


@spelled("narrow", aliases=True)
def _narrow(input: Value, dim: int, start: int, length: int) -> Value:
    _probed(torch.narrow, input.shape, (dim, start, length), {})
    start += input.shape[dim] * (start < 0)
    return _along(input, "narrow", dim, slice(start, start + length))


def _cut(input: Value, method: Callable[..., Any], how: Any, dim: int) -> tuple[Value, ...]:
    sizes = [part.shape[dim] for part in _probed(method, input.shape, (how, dim), {})]
    value, dim = leaf(input), _dim("split", input.ndim, dim)
    return tuple(_sliced(value, dim, range(*ends)) for ends in itertools.pairwise([0, *itertools.accumulate(sizes)]))


spelled("split_with_sizes", aliases=True)(lambda input, split_sizes, dim=0: _cut(input, torch.split, split_sizes, dim))
spelled("chunk", aliases=True)(lambda input, chunks, dim=0: _cut(input, torch.chunk, chunks, dim))
spelled("Tensor.split", aliases=True)(lambda input, split_size, dim=0: _cut(input, torch.split, split_size, dim))
spelled("torch.split", aliases=True)(
    lambda tensor, split_size_or_sections, dim=0: _cut(tensor, torch.split, split_size_or_sections, dim)
)


def _reshaping(method: Callable[..., Tensor]) -> Callable[..., Value]:
    def spelling(input: Value, *args: Any, **kwargs: Any) -> Value:
        if any(isinstance(each, torch.dtype) for each in (*args, *kwargs.values())):
            return _of_argument(method)(input, *args, **kwargs)
        return reshaped(input, _probed(method, input.shape, args, kwargs).shape)

    return spelling


def _permuting(method: Callable[..., Tensor]) -> Callable[..., Value]:
    def spelling(input: Value, *args: Any, **kwargs: Any) -> Value:
        order = tuple(size - 2 for size in _probed(method, range(2, input.ndim + 2), args, kwargs).shape)
        return input if order == tuple(range(input.ndim)) else pending(leaf(input), Permute(order))

    return spelling


def _of_argument(method: Callable[..., Any]) -> Callable[..., Any]:
    def spelling(input: Value, *args: Any, **kwargs: Any) -> Any:
        if (tensor := tensor_of(leaf(input))) is None:
            refuse(f"{method.__name__} of an intermediate", "take this view of the arguments, or of the result")
        view = method(tensor, *args, **kwargs)
        return tuple(map(leaf, view)) if isinstance(view, tuple) else leaf(view)

    return spelling


for _names, _making in (
    ("view reshape flatten ravel unflatten squeeze unsqueeze", _reshaping),
    ("permute transpose swapaxes swapdims movedim moveaxis t T mT", _permuting),
    ("as_strided diagonal Tensor.unfold tensor_split hsplit vsplit dsplit", _of_argument),
):
    for _name in _names.split():
        _method = getattr(Tensor, _name.removeprefix("Tensor."))
        spelled(_name, aliases=True)(_making(_method if callable(_method) else _method.__get__))

spelled("view_as reshape_as", aliases=True)(lambda input, other: _reshaping(Tensor.reshape)(input, other.shape))


@spelled("expand broadcast_to", aliases=True)
def _expand(input: Value, *args: Any, **kwargs: Any) -> Value:
    shape = tuple(_probed(Tensor.expand, input.shape, args, kwargs).shape)
    return input if shape == input.shape else pending(leaf(input), Expand(shape))


spelled("expand_as", aliases=True)(lambda input, other: _expand(input, other.shape))


def _check_joined(operation: str, tensors: Sequence[Value], dim: int, shapes: set[Any]) -> None:
    if dim != -1:
        refuse(f"{operation} along another dimension than the last", "return the parts, and join them outside")
    if len(shapes) > 1:
        raise RuntimeError(
            f"{operation}: the shapes {', '.join(str(tuple(each.shape)) for each in tensors)} do not match"
        )


@spelled("cat concat concatenate")
def _cat(tensors: Sequence[Value], dim: int = 0) -> Value:
    dim = _dim("cat", tensors[0].ndim, dim)
    _check_joined("cat", tensors, dim, {(each.ndim, *map(int, each.shape[:-1])) for each in tensors})
    ends = [0, *itertools.accumulate(int(each.shape[-1]) for each in tensors)]
    return record(place, *tensors, detail=(tuple(itertools.starmap(range, itertools.pairwise(ends))), ends[-1]))


@spelled("stack")
def _stack(tensors: Sequence[Value], dim: int = 0) -> Value:
    """The rows are interleaved, or for dim -2 joined, and then reshaped into groups."""
    shape, count, dim = tensors[0].shape, len(tensors), _dim("stack", tensors[0].ndim + 1, dim)
    _check_joined("stack", tensors, -1 if dim == -2 else dim, {tuple(map(int, each.shape)) for each in tensors})
    if dim == -2:
        return reshaped(_cat(tensors, -1), (*shape[:-1], count, shape[-1]))
    columns = [reshaped(each, (*shape, 1)) for each in tensors]
    if not shape or any(column.tensor is None and not isinstance(column.detail, Reshape) for column in columns):
        return _cat(columns, -1)  # some were reductions that dropped their last dimension
    width = int(shape[-1]) * count
    return reshaped(
        record(place, *tensors, detail=(tuple(range(i, width, count) for i in range(count)), width)), (*shape, count)
    )
