"""The CPU's instruction set: torch's own kernels, each with what the passes need to know of it.

    kernel(torch.sigmoid, cost=4, takes_halves=True)      its operands are padded to whole vectors
    exact(torch.maximum)                                  it gives the same bits in a vector and out of one

Torch computes what is left over from its vectors by another formula. Without the padding, an element's bits would
depend on its position, and on the number of threads.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from operator import methodcaller
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._ir.dtypes import HALVES
from ..._ir.op import Kind, Op
from ..._ir.shapes import broadcast
from ..._ops import activations, arithmetic, maxout, powers, rows, selection, unary, views

VECTORS = 64  # elements; at most so many go through one turn of a vectorised loop
GRAIN = 2**15  # torch gives a thread at least so many
_FORMULA_COST = 8


@dataclass(eq=False, repr=False)
class Kernel(Op):
    """Its formula takes `out=`, which is None or a tensor that it may write: perhaps one of its operands."""

    fills_out: bool = True  # others return a new tensor
    cost: float = 1  # in passes as fast as a product's
    takes_halves: bool = False  # on 16-bit operands it computes in float32, and rounds once
    only_copies: bool = False  # so operands that fit 16 bits give a result that does

    def __post_init__(self) -> None:
        """It is no operation of a program, and has no rules."""


def _whole_length(count: int) -> int:
    """The next length that leaves no thread a part of a vector."""
    threads = 1 if count <= GRAIN else min(torch.get_num_threads(), math.ceil(count / GRAIN))
    return count + -count % (VECTORS * threads)


def _are_whole_vectors(tensors: list[Tensor]) -> bool:
    """Whether torch's kernel would leave nothing over on these."""
    shape = tensors[0].shape
    has_whole_rows = shape[-1] % VECTORS == 0
    for each in tensors:
        if each.shape != shape or not (each.is_contiguous() or (has_whole_rows and each.stride(-1) == 1)):
            return False
    return shape.numel() == _whole_length(shape.numel())


def _padded(operand: Any, shape: torch.Size) -> Any:
    if not isinstance(operand, Tensor) or operand.dim() == 0:
        return operand
    flat = operand.expand(shape).contiguous().view(-1)
    return F.pad(flat, (0, _whole_length(len(flat)) - len(flat)))


def in_whole_vectors(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def call(*operands: Any, out: Tensor | None = None) -> Tensor:
        tensors = [each for each in operands if isinstance(each, Tensor) and each.dim()]
        if not tensors or _are_whole_vectors(tensors if out is None else [*tensors, out]):
            return function(*operands, out=out)
        shape = torch.Size(broadcast(each.shape for each in tensors))
        result = function(*[_padded(each, shape) for each in operands], out=None)
        result = result[: shape.numel()].view(shape)
        return result if out is None else out.copy_(result)

    return call


def kernel(function: Callable[..., Tensor], *, is_exact: bool = False, **traits: Any) -> Kernel:
    """`traits` are the fields of a `Kernel`."""
    return Kernel(function.__name__, formula=function if is_exact else in_whole_vectors(function), **traits)


exact = partial(kernel, is_exact=True)


def _convert(x: Tensor, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
    x = x.view(torch.uint8) if x.dtype == torch.bool else x  # torch converts bool one by one
    return x.to(dtype, copy=True) if out is None else out.copy_(x)


def _place(*rest: Any, out: Tensor | None = None) -> Tensor:
    """The last of `rest` is the detail of `place`, and a dtype."""
    *parts, (ranges, width, dtype) = rest
    if out is None:
        leading = torch.broadcast_tensors(*[part[..., :1] if part.dim() else part for part in parts])[0].shape[:-1]
        out = parts[0].new_empty((*leading, width), dtype=dtype)
    if sum(map(len, ranges)) < width:
        out.zero_()
    for part, columns in zip(parts, ranges, strict=True):
        out[..., columns.start : columns.stop : columns.step].copy_(part)
    return out


def _routed(value: Tensor, winners: Tensor, grouping: maxout.Grouping, out: Tensor | None = None) -> Tensor:
    value, winners = torch.broadcast_tensors(value, winners.long())
    shape = *winners.shape[:-1], winners.shape[-1] * grouping[0]
    out = value.new_zeros(shape) if out is None or out.shape != shape else out.zero_()
    pieces, axis = maxout.split(out, grouping)
    pieces.scatter_(axis, winners.unsqueeze(axis), value.unsqueeze(axis))
    return out


def _row_sum(x: Tensor, out: Tensor | None = None) -> Tensor:
    """The order of the sum depends on the width alone. Torch would share a lone wide row among its threads."""
    x = x.contiguous()
    if x.shape[-1] == x.numel() >= GRAIN:
        return x.expand(2, *x.shape).sum(-1, keepdim=True)[0]
    return x.sum(-1, keepdim=True)


def _as_float(compare: Callable[..., Tensor]) -> Kernel:
    """1 or 0, in the operands' type. Torch vectorises only that form."""

    def comparison(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
        return compare(a, b, out=a.new_empty(0) if out is None else out)

    return exact(comparison)


def _merge(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """For operands of which one is +0 at each place. A sum would lose the sign of the other's zero."""
    bits = torch.int32 if a.dtype == torch.float32 else torch.int64
    merged = torch.bitwise_or(a.view(bits), b.view(bits), out=None if out is None else out.view(bits))
    return merged.view(a.dtype)


def _every_value(dtype: torch.dtype) -> Tensor:
    return torch.arange(2**16, device="cpu").to(torch.uint16).view(dtype)


def _index(x: Tensor, out: Tensor | None = None) -> Tensor:
    return _convert(x.view(torch.uint16), torch.int64, out)


def _look_up(table: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    """Of torch's ways to index, `gather` by rows is the fastest, and uses every thread."""
    count = math.gcd(index.numel(), VECTORS)  # of rows
    dtype = table.dtype
    bits = torch.int16 if dtype in HALVES else dtype  # torch would take each half through float32
    table = table.view(bits).expand(count, -1)
    rows = index.reshape(count, -1)
    if out is not None and out.is_contiguous():
        torch.gather(table, 1, rows, out=out.view(bits).view(count, -1))
        return out
    found = table.gather(1, rows).view(dtype).view(index.shape)
    return found if out is None else out.copy_(found)


as_number = Kernel("as_number", formula=methodcaller("item"))  # of a constant, for a kernel that takes a Python number
convert = exact(_convert)
merge = exact(_merge)
index = exact(_index)  # of a 16-bit value in a table
to_bool = exact(_convert)  # from floats that are 1 or 0
place = exact(_place, kind=Kind.VIEW, shape=views.place.shape)
every_value = Kernel("every_value", formula=_every_value)
look_up = exact(_look_up, shape=lambda shapes, _: shapes[1])
COMPARISONS = {
    arithmetic.lt: _as_float(torch.lt),
    arithmetic.le: _as_float(torch.le),
    arithmetic.eq: _as_float(torch.eq),
    arithmetic.ne: _as_float(torch.ne),
}

# Their formula is torch's function of the same name, which can also write its result in place.
_NAMESAKES = (
    *(unary.exp, unary.expm1, unary.log, unary.log1p, unary.log2, unary.log10, unary.sqrt, unary.erf, unary.erfc),
    *(unary.sin, unary.cos, unary.tan, unary.asin, unary.acos, unary.atan, unary.asinh, unary.acosh, unary.atanh),
)
_on_halves = partial(exact, takes_halves=True)
_KERNELS = {
    **{op: kernel(getattr(torch, op.name), cost=_FORMULA_COST) for op in _NAMESAKES},
    arithmetic.add: _on_halves(torch.add),
    arithmetic.sub: _on_halves(torch.sub),
    arithmetic.mul: _on_halves(torch.mul),
    arithmetic.div: _on_halves(torch.div),
    arithmetic.neg: _on_halves(torch.neg, only_copies=True),
    unary.abs: _on_halves(torch.abs, only_copies=True),
    unary.recip: exact(torch.reciprocal),
    unary.rsqrt: exact(torch.rsqrt),
    unary.ceil: exact(torch.ceil),
    unary.floor: exact(torch.floor),
    unary.round: exact(torch.round),
    unary.exp2: kernel(torch.exp2, cost=3),
    selection.maximum: exact(torch.maximum),
    selection.minimum: exact(torch.minimum),
    activations.sigmoid: kernel(torch.sigmoid, cost=4, takes_halves=True),
    maxout.routed: exact(_routed, kind=Kind.VIEW, shape=maxout.routed.shape, takes_halves=True, only_copies=True),
    rows.row_sum: exact(_row_sum, fills_out=False, kind=Kind.REDUCTION, shape=rows.row_sum.shape),
}
_EXACT_FORMULAS = (
    *COMPARISONS,
    *(selection.where, powers.fmod, unary.sign, unary.trunc),
    *(activations.leaky_relu, activations.leaky_relu_max, activations.clip, activations.hard_sigmoid),
)


@cache
def kernel_of(op: Op, dtype: torch.dtype) -> Kernel:
    """Torch's own for an operation with a result of this type, or else the formula in its record."""
    if isinstance(op, Kernel):
        return op
    if op in _KERNELS:
        return _KERNELS[op]
    formula = op.formula
    assert formula

    def by_formula(*operands: Any, out: Tensor | None = None) -> Tensor:
        return formula(*operands)

    is_exact = op in _EXACT_FORMULAS or op.kind.is_by_rows or not dtype.is_floating_point
    found = kernel(by_formula, is_exact=is_exact, fills_out=False, kind=op.kind, shape=op.shape, cost=_FORMULA_COST)
    only_copies = op in (views.take, maxout.largest)
    return replace(found, name=op.name, takes_halves=only_copies, only_copies=only_copies)
