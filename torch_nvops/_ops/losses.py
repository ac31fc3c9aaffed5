"""Torch's elementwise losses."""

from collections.abc import Sequence
from typing import Any

import torch

from .._ir.dtypes import TENSOR_TYPES, Type, computed_in, promote
from .._ir.graph import Node
from .._ir.keeping import Kept, UnfusedCall
from .._ir.op import Op, of_first
from .._ir.value import Value, record, refuse
from .activations import clip, softplus
from .arithmetic import eq, mul
from .records import Gradients, composition, refusing
from .reductions import mean_of_all, sum_of_all
from .selection import where
from .spelling import SPELLINGS, retyped, spelled, stored_in
from .unary import exp, log


def _as_broadcast(types: Sequence[Type], _: Any, default: torch.dtype) -> torch.dtype:
    """Torch broadcasts the input and the target first, so one without dimensions counts like any other."""
    return promote([TENSOR_TYPES[each.dtype][1] for each in types[:2]], default)


_of_floats = refusing(lambda _, dtype: not dtype.is_floating_point, "expected floats", _as_broadcast)


@composition(autocast="mse_loss", types=_of_floats)
def mse_loss(input: Node, target: Node) -> Node:
    return (input - target) * (input - target)


@composition(autocast="l1_loss", types=_of_floats)
def l1_loss(input: Node, target: Node) -> Node:
    return abs(input - target)


def _opposite(gradient: Node) -> Gradients:
    return gradient, -gradient, None


@composition(
    autocast="huber_loss",
    types=of_first,
    operands_as=lambda types, dtype: [computed_in(promote(types, dtype))] * 3,
    pullback=lambda g, a, b, delta: _opposite(g * clip(a - b, -delta, delta)),
)
def huber_loss(input: Node, target: Node, delta: Node) -> Node:
    inner = clip(input - target, -delta, delta)
    return inner * (input - target - 0.5 * inner)


@composition(
    autocast="smooth_l1_loss",
    types=_of_floats,
    pullback=lambda g, a, b, beta: _opposite(g * (clip(a - b, -beta, beta) / beta)),
)
def smooth_l1_loss(input: Node, target: Node, beta: Node) -> Node:
    inner = clip(input - target, -beta, beta)
    return inner / beta * (input - target - 0.5 * inner)


@composition(autocast="binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(input: Node, target: Node, pos_weight: Node) -> Node:
    """Each class has its own term, since torch's x + softplus(−x) cancels where the prediction is sure."""
    return (1 - target) * softplus(input, 1, 1) + pos_weight * target * softplus(input, 1, -1)


_of_two_floats = refusing(lambda types, _: not all(each.dtype.is_floating_point for each in types), "expected floats")


@composition(autocast="kl_div", types=_of_two_floats)
def kl_div(input: Node, target: Node, is_log_target: bool) -> Node:
    """A target of 0 adds nothing."""
    if is_log_target:
        return exp(target) * (target - input)
    return target * (log(where(eq(target, 0), 1, target)) - input)


def _loss(op: Op, operands: list[Any], reduction: str, **others: Any) -> Value:
    for name, value in others.items():
        if value is not None:
            refuse(f"{op.name} with {name}", "pass reduction='none', then weigh and sum the terms yourself")
    return _reduced(record(op, *operands), reduction)


def reduction_named(reduction: str, size_average: bool | None = None, reduce: bool | None = None) -> str:
    """Torch's two older arguments overrule `reduction`. Either counts as true unless it is given."""
    if size_average is not None or reduce is not None:
        if reduce is not None and not reduce:
            return "none"
        return "mean" if size_average is None or size_average else "sum"
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"reduction must be 'none', 'mean' or 'sum', not {reduction!r}")
    return reduction


def _reduced(terms: Value, reduction: str) -> Value:
    reduction = reduction_named(reduction)
    return terms if reduction == "none" else mean_of_all(terms) if reduction == "mean" else sum_of_all(terms)


@spelled("F.mse_loss")
def _mse_loss(
    input: Value,
    target: Value,
    size_average: Any = None,
    reduce: Any = None,
    reduction: str = "mean",
    weight: Any = None,
) -> Value:
    return _loss(mse_loss, [input, target], reduction, size_average=size_average, reduce=reduce, weight=weight)


@spelled("F.l1_loss")
def _l1_loss(
    input: Value,
    target: Value,
    size_average: Any = None,
    reduce: Any = None,
    reduction: str = "mean",
    weight: Any = None,
) -> Value:
    if not (input.dtype.is_floating_point or target.dtype.is_floating_point):
        refuse("l1_loss of integers", "write (input - target).abs()")
    if torch.bool in (input.dtype, target.dtype):
        raise RuntimeError("l1_loss: bool cannot be subtracted")
    return _loss(l1_loss, [input, target], reduction, size_average=size_average, reduce=reduce, weight=weight)


@spelled("F.huber_loss", "floats")
def _huber_loss(input: Value, target: Value, reduction: str = "mean", delta: float = 1.0, weight: Any = None) -> Value:
    if not delta > 0:
        raise RuntimeError(f"huber_loss: delta must be positive, not {delta}")
    return _loss(huber_loss, [input, target, delta], reduction, weight=weight)


@spelled("F.smooth_l1_loss")
def _smooth_l1_loss(
    input: Value,
    target: Value,
    size_average: Any = None,
    reduce: Any = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Value:
    if beta == 0:
        return _l1_loss(input, target, size_average, reduce, reduction)
    if not beta > 0:
        raise RuntimeError(f"smooth_l1_loss: beta cannot be negative, but is {beta}")
    return _loss(smooth_l1_loss, [input, target, beta], reduction, size_average=size_average, reduce=reduce)


@spelled("F.binary_cross_entropy_with_logits", "floats")
def _binary_cross_entropy_with_logits(
    input: Value,
    target: Value,
    weight: Value | None = None,
    size_average: Any = None,
    reduce: Any = None,
    reduction: str = "mean",
    pos_weight: Value | None = None,
) -> Value:
    if target.shape != input.shape:
        raise ValueError(f"the target must have the input's shape {tuple(input.shape)}, not {tuple(target.shape)}")
    if not target.dtype.is_floating_point:
        raise RuntimeError(f"binary_cross_entropy_with_logits: the target must be a float, not {target.dtype}")
    operands = [input, target, 1.0 if pos_weight is None else pos_weight]
    terms = _loss(binary_cross_entropy_with_logits, operands, "none", size_average=size_average, reduce=reduce)
    dtype = record(binary_cross_entropy_with_logits, target, target, 1.0).dtype  # torch works in a copy of the target
    if weight is not None:
        terms = stored_in(terms, record(mul, terms, weight), "binary_cross_entropy_with_logits")
    return _reduced(retyped(terms, dtype), reduction)


def _keeps_probabilities(call: UnfusedCall) -> Kept:
    """They are the target, or its exponential."""
    is_log = call.kwargs.get("log_target") or any(each is True for each in call.args[5:])
    return Kept(hidden_bytes=call.operands[1].nbytes) if is_log else Kept([1])


@spelled("F.kl_div", is_many_operators=True, keeps=_keeps_probabilities)
def _kl_div(
    input: Value,
    target: Value,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Value:
    terms = record(kl_div, input, target, detail=bool(log_target))
    if reduction != "batchmean":
        return _reduced(terms, reduction_named(reduction, size_average, reduce))
    if size_average is not None or reduce is not None or input.shape != terms.shape:
        refuse("kl_div's batchmean of a broadcast input, or with size_average or reduce", "sum, and divide it yourself")
    if terms.ndim < 2:
        return mean_of_all(terms)
    wide = retyped(terms, computed_in(terms.dtype))
    of_each_example = SPELLINGS[torch.sum](wide, tuple(range(1, terms.ndim)))
    return retyped(mean_of_all(of_each_example), terms.dtype)
