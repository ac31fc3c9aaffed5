"""The strides that torch's own operators would give each step of a program.

They decide whether a later `.view` works, and which memory format a convolution picks. That goes for dimensions of
size 1 too, so each step follows the very rule of its operator. With x of shape (1, 4) and strides (1, 1):

    x.exp()       (4, 1)    `_iterated`, as most are. x counts as contiguous, and so is the result
    x * 2         (1, 1)    the same, but 2 joins as a tensor of another shape, and so the strides of x are sorted
    x.float()     (1, 1)    `_like`: a dense tensor's strides are copied
    x.softmax(1)  (4, 1)    always contiguous

The records say which operations are always contiguous. `_RULES` has the others that are not simply iterated.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from .._backends.task import Buffer
from .._ir.dtypes import Type, Weight, promote
from .._ir.frames import Dims
from .._ir.op import OPS, TENSOR, Kind, Op, boolean
from .._ir.program import Program, Step
from .._ir.shapes import (
    Shape,
    Strides,
    broadcast,
    channels_last,
    dense,
    is_dense,
    is_row_major,
    result_strides,
    suggests_channels_last,
)


class Layout(NamedTuple):
    shape: Shape
    strides: Strides


_SCALAR = Layout((), ())

# Torch's three ways to lay out a result


def _contiguous(shape: Shape) -> Layout:
    return Layout(shape, dense(shape))


def _iterated(*operands: Layout) -> Layout:
    """As TensorIterator does it."""
    shape = broadcast(each.shape for each in operands)
    return Layout(shape, result_strides(shape, operands))


def _like(x: Layout) -> Layout:
    """As `torch.empty_like` does it."""
    return x if is_dense(*x) else _iterated(x, _SCALAR)


# The operators with rules of their own


class _Call(NamedTuple):
    """A step, as its rule sees it."""

    step: Step
    shape: Shape  # of its result
    tensors: list[Layout]  # its operands, without the numbers
    dtypes: list[torch.dtype]  # of those
    types: list[Type]  # of all its operands
    on_cpu: bool


# Beside these, a number becomes a tensor without dimensions. Other operators take it as a parameter.
_WRAP_NUMBERS = {
    *(OPS[name] for name in ("add", "sub", "mul", "div", "add_scaled", "fmod", "remainder", "where")),
    *(OPS[name] for name in ("lt", "le", "gt", "ge", "eq", "ne", "bitwise_and", "bitwise_or", "bitwise_xor")),
}


def _in_common_type(call: _Call) -> list[Layout]:
    """The CPU first copies each operand of another type. A GPU converts as it reads."""
    op = call.step.op
    if not call.on_cpu or len(call.types) == 1:
        return call.tensors
    common = promote(call.types, torch.float32) if op.types is boolean else call.step.type.dtype
    copied = [x if dtype == common else _like(x) for x, dtype in zip(call.tensors, call.dtypes, strict=True)]
    return [call.tensors[0], *copied[1:]] if op is OPS["where"] else copied  # its condition stays bool


def _elementwise(call: _Call) -> Layout:
    op = call.step.op
    types = call.types[:-1] if op is OPS["add_scaled"] else call.types  # its alpha is a parameter
    is_number = [each.weight is Weight.NUMBER for each in types]
    if op is OPS["pow"] and is_number[0]:
        return _contiguous(call.shape)
    wrapped = [_SCALAR] if any(is_number) and op in _WRAP_NUMBERS else []
    return _iterated(*_in_common_type(call), *wrapped)


def _like_first(call: _Call) -> Layout:
    """The operator writes into `empty_like` of its input. Ours may also broadcast that with a parameter."""
    first = call.tensors[0]
    return _like(first) if first.shape == call.shape else _iterated(*call.tensors)


def _retyped(call: _Call) -> Layout:
    """It is no operator. After an in-place step, its last operand is the tensor that was written."""
    return call.tensors[-1]


def _made_contiguous(call: _Call) -> Layout:
    (x,) = call.tensors
    may_stay = call.step.detail
    return x if may_stay and is_row_major(*x) else _contiguous(x.shape)


def _in_order(call: _Call) -> Layout:
    return Layout(call.shape, dense(call.shape, call.step.detail))


def _sliced(call: _Call) -> Layout:
    """In torch it is a view, with gaps."""
    x = call.tensors[0]
    if not x.shape:
        return _contiguous(call.shape)
    return Layout(call.shape, (*x.strides[:-1], x.strides[-1] * call.step.detail.step))


def _joined(call: _Call) -> Layout:
    ranges, _ = call.step.detail
    is_cat = all(columns.step == 1 for columns in ranges) and len(call.shape) in (4, 5)
    if is_cat and all(suggests_channels_last(*part) for part in call.tensors):
        return Layout(call.shape, channels_last(call.shape))
    return _contiguous(call.shape)


def _rms_norm(call: _Call) -> Layout:
    """Torch's own kernel gives a contiguous result. It does not take channels last, or a weight of another type."""
    x, *weight = call.tensors
    takes_kernel = not suggests_channels_last(*x) and len(set(call.dtypes)) == 1
    if takes_kernel and not call.on_cpu:
        return _contiguous(call.shape)

    # Otherwise it is made of other operators, as the CPU's kernel is too.
    is_converted = call.dtypes[0].itemsize < 4
    x = _like(x) if is_converted else x
    reduced = len(call.step.detail.dims) if call.step.op.kind is Kind.STAGED else 1
    mean_square = _contiguous((*x.shape[:-reduced], *[1] * reduced))
    scaled = _iterated(x, mean_square)
    result = _iterated(scaled, *weight) if weight else scaled
    return _contiguous(call.shape) if takes_kernel and not is_row_major(*result) else result


def _dropout(call: _Call) -> Layout:
    """The CPU multiplies by a mask. A GPU has one kernel."""
    x = call.tensors[0]
    return _iterated(x, _like(x)) if call.on_cpu else _like(x)


def _kl_div(call: _Call) -> Layout:
    input, target = call.tensors
    return _iterated(_iterated(target), _iterated(target, input))  # xlogy(target, target) - target * input


def _softsign(call: _Call) -> Layout:
    (x,) = call.tensors
    return _iterated(x, _iterated(_iterated(x), _SCALAR))  # x / (x.abs() + 1)


def _isinf(call: _Call) -> Layout:
    (x,) = call.tensors
    return _iterated(_iterated(x), _SCALAR) if call.dtypes[0].is_floating_point else _like(x)  # x.abs() == inf


def _isfinite(call: _Call) -> Layout:
    (x,) = call.tensors
    return _iterated(_iterated(x, x), _isinf(call)) if call.dtypes[0].is_floating_point else _like(x)


_Rule = Callable[[_Call], Layout]
_RULES: dict[Op, _Rule] = {
    **{OPS[name]: _like_first for name in ("cast", "copy", "full_like", "clip", "nan_to_num", "huber_loss")},
    OPS["detach"]: lambda call: call.tensors[0],
    OPS["kept_already"]: lambda call: call.tensors[0],
    OPS["with_gradient_of"]: lambda call: call.tensors[1],
    OPS["retype"]: _retyped,
    OPS["contiguous"]: _made_contiguous,
    OPS["laid_out"]: _in_order,
    OPS["take"]: _sliced,
    OPS["place"]: _joined,
    OPS["rms_norm"]: _rms_norm,
    OPS["rms_norm_over"]: _rms_norm,
    OPS["dropout"]: _dropout,
    OPS["softsign"]: _softsign,
    OPS["kl_div"]: _kl_div,
    OPS["isinf"]: _isinf,
    OPS["isfinite"]: _isfinite,
    OPS["logsigmoid"]: lambda call: _contiguous(call.shape) if call.on_cpu else _like_first(call),
    OPS["leaky_relu"]: lambda call: _like_first(call) if len(call.tensors) > 1 else _iterated(*call.tensors),  # prelu
    OPS["tanhshrink"]: lambda call: _iterated(call.tensors[0], _iterated(call.tensors[0])),
    OPS["l1_loss"]: lambda call: _iterated(_elementwise(call)),  # (input - target).abs()
    OPS["binary_cross_entropy_with_logits"]: lambda call: _like(call.tensors[1]),  # it works in a copy of the target
}


def _staged(call: _Call) -> Layout:
    op, first = call.step.op, call.tensors[0]
    if op.strides:
        return Layout(call.shape, op.strides(*first))
    # The sum of a gradient that turns out not to have been broadcast.
    is_idle_sum = not isinstance(call.step.detail, Dims) and call.shape == first.shape
    if op.is_contiguous and not is_idle_sum:
        return _contiguous(call.shape)
    return Layout(call.shape, result_strides(call.shape, [first]))


def _layout_of(call: _Call) -> Layout:
    op, first = call.step.op, call.tensors[0]
    if op in _RULES:
        return _RULES[op](call)
    if op.kind is Kind.STAGED:
        return _staged(call)
    if op.is_contiguous or (op.shape and len(call.shape) != len(first.shape)):
        return _contiguous(call.shape)
    if op.kind is Kind.RANDOM:
        return _like(first)
    if op.shape:  # the result lies as its input does, whatever its width
        like = Layout(call.shape, first.strides) if op.kind is Kind.VIEW else first
        return Layout(call.shape, result_strides(call.shape, [like]))
    return _elementwise(call)


def shape_of(step: Step, operands: Sequence[Shape]) -> Shape:
    """Of a step's result, from the shapes of its operands."""
    if not step.op.shape:
        return broadcast(operands)
    if step.op.kind is not Kind.STAGED:  # a value without dimensions is a row of one element
        operands = [each or (1,) for each in operands]
    return tuple(step.op.shape(operands, step.detail))


def layouts_of(program: Program, inputs: Sequence[Buffer], device: torch.device) -> list[Layout | None]:
    """Of each result. One that is made from numbers alone has none."""
    layouts: dict[int, Layout] = {}
    unread = iter(inputs)
    for position, step in enumerate(program.steps):
        if step.op is TENSOR:
            given = next(unread)
            layouts[position] = Layout(given.shape, given.strides)
            continue
        shaping = step.operands if step.op.reads_first else step.operands[:1]
        operands = [operand for operand in shaping if operand in layouts]
        if not operands:
            continue
        tensors = [layouts[operand] for operand in operands]
        dtypes = [program.steps[operand].type.dtype for operand in operands]
        shape = shape_of(step, [each.shape for each in tensors])
        types = [program.steps[operand].type for operand in step.operands]
        layouts[position] = _layout_of(_Call(step, shape, tensors, dtypes, types, device.type == "cpu"))

    # Where torch would give a view with gaps, a kernel writes a tensor of its own.
    return [_like(layouts[result]) if result in layouts else None for result in program.results]
