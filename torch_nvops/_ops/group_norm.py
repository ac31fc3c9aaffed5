"""Group norm and instance norm: a mean and a variance over several dimensions, then a scale and a shift.

The input is not reshaped, so the steps around it need no views, and it may lie in any memory format.
For (N, 6, H, W) in 2 groups:

    the mean and the variance      (N, 2, 1, 1)
    repeated for each channel      (N, 6, 1, 1)
    the result                     (N, 6, H, W)
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from .._ir.dtypes import HALVES, Type, Weight
from .._ir.frames import Dims, Over
from .._ir.graph import Node
from .._ir.keeping import Kept, UnfusedCall, keeps_operands_and_statistics
from .._ir.op import Op, of_first
from .._ir.shapes import Shape, Strides, channels_last, dense, suggests_channels_last
from .._ir.value import Value, record, refuse
from .records import refusing
from .reductions import deviations, repeated, staged_normalisation, variance_over
from .reshaping import reshaped
from .spelling import spelled
from .unary import rsqrt


def affine_differs(types: Sequence[Type], dtype: torch.dtype) -> bool:
    """For a norm whose operands are the input, eps, and then its weight and bias. Float32 ones suit 16 bits too."""
    found = {each.dtype for each in types[2:] if each.weight != Weight.NUMBER}
    return bool(found) and found != {dtype} and not (found == {torch.float32} and dtype in HALVES)


def affine_operands(weight: Value | None, bias: Value | None) -> list[Value | float]:
    if bias is None:
        return [] if weight is None else [weight]
    return [1.0 if weight is None else weight, bias]


def _standardised(x: Node, eps: Node, *rest: Any) -> Node:
    """`rest` is what `affine_operands` gave, and then the `Over`."""
    over: Over = rest[-1]
    y = deviations(x, over) * repeated(rsqrt(variance_over(x, detail=over) + eps), over)
    match rest[:-1]:
        case (weight, bias):
            return y * weight + bias
        case (weight,):
            return y * weight
    return y


def _in_suggested_format(shape: Shape, strides: Strides) -> Strides:
    return channels_last(shape) if suggests_channels_last(shape, strides) else dense(shape)


_norm = partial(
    staged_normalisation, types=refusing(affine_differs, "weight and bias must have the input's dtype", of_first)
)
group_norm = _norm(name="group_norm", autocast="group_norm", is_contiguous=True)(_standardised)
group_norm_on_cpu = _norm(name="group_norm_on_cpu", autocast="group_norm", strides=_in_suggested_format)(_standardised)
instance_norm = _norm(name="instance_norm", is_contiguous=True)(_standardised)
layer_norm_over = _norm(
    name="layer_norm_over", autocast="layer_norm", torch_keeps=keeps_operands_and_statistics(2), is_contiguous=True
)(_standardised)


def _over_groups(op: Op, input: Value, groups: int, weight: Value | None, bias: Value | None, eps: float) -> Value:
    channels = input.shape[1]
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None and parameter.shape != (channels,):
            raise RuntimeError(
                f"{op.name}: {name} must have a number for each of {channels} channels, "
                f"not shape {tuple(parameter.shape)}"
            )
    if input.ndim == 2:  # the last dimension may be a row, which cannot be cut into groups
        return reshaped(_over_groups(op, reshaped(input, (*input.shape, 1)), groups, weight, bias, eps), input.shape)

    places = range(2 - input.ndim, 0)
    per_channel = (channels, *[1] * len(places))
    weight, bias = (None if each is None else reshaped(each, per_channel) for each in (weight, bias))
    detail = Dims(tuple(places)) if groups == channels else Dims((1 - input.ndim, *places), groups=groups)
    return record(op, input, eps, *affine_operands(weight, bias), detail=detail)


def _keeping(call: UnfusedCall, groups: int) -> Kept:
    """The input and the weight, and a mean and a deviation for each group."""
    batch = call.result.shape[0]
    return Kept([0, 1] if len(call.operands) > 2 else [0], hidden_bytes=2 * batch * groups * call.statistic_size)


def _kept_by_group_norm(call: UnfusedCall) -> Kept:
    return _keeping(call, call.kwargs.get("num_groups") or call.args[1])


def _kept_by_instance_norm(call: UnfusedCall) -> Kept:
    return _keeping(call, groups=call.result.shape[1])


@spelled("torch.group_norm", "floats", is_many_operators=True, keeps=_kept_by_group_norm)
def _group_norm(
    input: Value,
    num_groups: int,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Value:
    if input.ndim < 2:
        raise RuntimeError(f"group_norm: the input must have at least 2 dimensions, not {input.ndim}")
    if num_groups <= 0 or input.shape[1] % num_groups:
        raise RuntimeError(f"group_norm: num_groups must divide the {input.shape[1]} channels, but is {num_groups}")
    op = group_norm_on_cpu if input.device.type == "cpu" else group_norm
    return _over_groups(op, input, int(num_groups), weight, bias, eps)


@spelled("F.group_norm", "floats", is_many_operators=True, keeps=_kept_by_group_norm)
def _functional_group_norm(
    input: Value, num_groups: int, weight: Value | None = None, bias: Value | None = None, eps: float = 1e-5
) -> Value:
    if input.ndim >= 2 and math.prod(input.shape) == num_groups:
        raise ValueError(f"group_norm: a group needs more than 1 value, but the input has shape {tuple(input.shape)}")
    return _group_norm(input, num_groups, weight, bias, eps)


@spelled("F.instance_norm", "floats", is_many_operators=True, keeps=_kept_by_instance_norm)
def _instance_norm(
    input: Value,
    running_mean: Value | None = None,
    running_var: Value | None = None,
    weight: Value | None = None,
    bias: Value | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Value:
    if running_mean is not None or running_var is not None or not use_input_stats:
        refuse("instance_norm with running statistics", "call it outside, or set track_running_stats=False")
    if math.prod(input.shape[2:]) == 1:
        raise ValueError(
            f"instance_norm: a channel needs more than 1 value, but the input has shape {tuple(input.shape)}"
        )
    return _over_groups(instance_norm, input, input.shape[1], weight, bias, eps)
