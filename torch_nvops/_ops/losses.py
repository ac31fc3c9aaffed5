"""Torch's elementwise losses."""

from typing import Any

from .._ir.graph import Node
from .._ir.op import Op
from .._ir.value import Value, record, refuse
from .activations import clip, softplus
from .arithmetic import mul, sub
from .records import composition, refusing
from .rows import mean_of_all, sum_of_all
from .spelling import retyped, spelled

_of_floats = refusing(lambda types, _: not any(t.dtype.is_floating_point for t in types[:2]), "expected floats")


@composition(autocast="mse_loss", types=_of_floats)
def mse_loss(input: Node, target: Node) -> Node:
    return (input - target) * (input - target)


@composition(autocast="l1_loss", types=sub.types)
def l1_loss(input: Node, target: Node) -> Node:
    return abs(input - target)


@composition(
    autocast="huber_loss",
    types=_of_floats,
    pullback=lambda g, a, b, delta: (g * clip(a - b, -delta, delta), g * clip(b - a, -delta, delta), None),
)
def huber_loss(input: Node, target: Node, delta: Node) -> Node:
    inner = clip(input - target, -delta, delta)
    return inner * (input - target - 0.5 * inner)


@composition(autocast="smooth_l1_loss", types=_of_floats)
def smooth_l1_loss(input: Node, target: Node, beta: Node) -> Node:
    return huber_loss(input, target, beta) / beta


@composition(autocast="binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(input: Node, target: Node, pos_weight: Node) -> Node:
    """Each class has its own term, since torch's x + softplus(−x) cancels where the prediction is sure."""
    return (1 - target) * softplus(input, 1, 1) + pos_weight * target * softplus(input, 1, -1)


def _loss(op: Op, operands: list[Any], reduction: str, **others: Any) -> Value:
    for name, value in others.items():
        if value is not None:
            refuse(f"{op.name} with {name}", "pass reduction='none', then weigh and sum the terms yourself")
    return _reduced(record(op, *operands), reduction)


def _reduced(terms: Value, reduction: str) -> Value:
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"reduction must be 'none', 'mean' or 'sum', not {reduction!r}")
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
    return _loss(l1_loss, [input, target], reduction, size_average=size_average, reduce=reduce, weight=weight)


@spelled("F.huber_loss")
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
    return _reduced(retyped(terms if weight is None else record(mul, terms, weight), dtype), reduction)
