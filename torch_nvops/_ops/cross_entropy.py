"""`F.cross_entropy` and `F.nll_loss`, as ordinary steps along rows.

With class indices, the loss of a row is `log(Σ exp(x)) − x[label]`. Both terms are sums over the row, so one pass gives
them, and no probabilities are written. Backward makes those again from the logits and two numbers a row.

Everything from the logits on is typed float32 at least: a sum of losses would overflow float16, and bfloat16 cannot
count past 256.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._ir.dtypes import computed_in, promote
from .._ir.graph import Node
from .._ir.keeping import Kept, UnfusedCall, keeps_operands
from .._ir.op import of_first, promoted
from .._ir.value import Value, leaf, record, refuse
from .arithmetic import add, div, mul, ne, neg
from .casts import contiguous, to_dtype
from .gather import are_within, before_flattening, column_of, gather, log_normaliser, log_probability, moved_last
from .losses import reduction_named
from .records import composition
from .reductions import mean_of_all, sum_of_all
from .reshaping import reshaped
from .rows import normalisation, reduction, row_sum
from .selection import where
from .spelling import retyped, spelled

_HELD_WHOLE = 8192  # columns. A second round of sums over a wider row would read it from memory again.


@reduction(types=promoted)
def soft_cross_entropy(x: Node, target: Node) -> Node:
    """−Σ target · log_softmax(x). The target need not sum to 1."""
    largest, log_sum = log_normaliser(x)
    mass = target * x.width if target.width == 1 else row_sum(target)
    if x.width <= _HELD_WHOLE:
        return mass * log_sum + row_sum(target * (largest - x))
    return mass * log_sum + (mass * largest - row_sum(target * x))  # off by about an ulp of the largest logit


@reduction(types=promoted)
def uniform_cross_entropy(x: Node, weight: Node) -> Node:
    """Against a target that is the same for every class, but for the weights."""
    return soft_cross_entropy(x, weight) / x.width


@normalisation()
def smoothed(target: Node, smoothing: Node) -> Node:
    return target * (1 - smoothing) + smoothing / target.width


@composition(autocast="nll_loss", types=of_first)
def _under_autocast(x: Node) -> Node:
    return x


def _dtype_of(operand: Value) -> torch.dtype:
    """The type in which torch's loss would get it."""
    return record(_under_autocast, operand).dtype


def _class_dim(name: str, input: Value, weight: Value | None) -> int:
    """Checks the input and the weight."""
    if not input.dtype.is_floating_point:
        raise RuntimeError(f"{name}: the input must be a float, not {input.dtype}")
    if not input.ndim:
        raise ValueError(f"{name}: the input must have a dimension of classes")
    dim = min(input.ndim - 1, 1)
    if input.shape[dim] == 0:
        refuse(f"{name} over no classes", "call it outside")
    if weight is not None and weight.shape != (input.shape[dim],):
        raise RuntimeError(
            f"{name}: weight must have a number for each of {input.shape[dim]} classes, not shape {tuple(weight.shape)}"
        )
    return dim


class _Labelled(NamedTuple):
    """The operands of a loss with class indices."""

    rows: Value
    labels: Value  # one column. That of an ignored row is 0.
    is_counted: Value  # one column
    weight: Value | None
    dtype: torch.dtype  # of the result
    shape: tuple[int, ...]  # of the result, before any reduction

    @property
    def wide(self) -> torch.dtype:
        return computed_in(self.dtype)

    @property
    def weight_of_label(self) -> Value | None:
        return self.weight and record(gather, self.weight, self.labels)


def _labelled(name: str, input: Value, target: Value, weight: Value | None, ignore_index: int) -> _Labelled:
    rows = moved_last(input, _class_dim(name, input, weight))
    shape, dtype = tuple(rows.shape[:-1]), _dtype_of(input)
    if target.dtype not in (torch.int64, torch.uint8):
        raise RuntimeError(f"{name}: class indices must be int64 or uint8, not {target.dtype}")
    if target.shape != shape and not (input.ndim == 1 and target.shape == (1,)):
        error = ValueError if target.shape[:1] != shape[:1] else RuntimeError  # as in torch
        raise error(f"{name}: the target must have shape {shape}, not {tuple(target.shape)}")
    if weight is not None:
        if _dtype_of(weight) != dtype:
            raise RuntimeError(f"{name}: weight must be {dtype}, as the input is, not {weight.dtype}")
        weight = retyped(weight, computed_in(dtype))

    rows = before_flattening(rows)
    labels = to_dtype(reshaped(target, (*rows.shape[:-1], 1)), torch.int64)
    is_counted = record(ne, labels, ignore_index)
    return _Labelled(rows, record(where, is_counted, labels, 0), is_counted, weight, dtype, shape)


def _negative_log_likelihood(given: _Labelled, log_likelihood: Value) -> Value:
    loss = record(neg, log_likelihood)
    return record(mul, loss, given.weight_of_label) if given.weight else loss


def _reduced_by_labels(given: _Labelled, losses: Value, reduction: str) -> Value:
    """An ignored row is left out by selection, so it may hold anything. With no other, the mean is NaN."""
    losses = record(where, given.is_counted, losses, 0.0)
    if reduction == "none":
        return reshaped(record(contiguous, retyped(losses, given.dtype)), given.shape)
    result = sum_of_all(losses)
    if reduction == "mean":
        weights = record(where, given.is_counted, given.weight_of_label or 1, 0)
        result = record(div, result, sum_of_all(to_dtype(weights, given.wide)))
    return retyped(result, given.dtype)


def _has_valid_labels(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    *others: Any,
    **named: Any,
) -> bool:
    classes = input.shape[min(input.ndim - 1, 1)]
    return are_within(target, range(classes), ignore_index)


@spelled("F.nll_loss", keeps=keeps_operands, has_valid_indices=_has_valid_labels)
def _nll_loss(
    input: Value,
    target: Value,
    weight: Value | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Value:
    reduction = reduction_named(reduction, size_average, reduce)
    weight = None if weight is None else leaf(weight)
    given = _labelled("nll_loss", leaf(input), leaf(target), weight, ignore_index)
    losses = _negative_log_likelihood(given, column_of(given.rows, given.labels, given.wide))
    return _reduced_by_labels(given, losses, reduction)


def _with_class_indices(given: _Labelled, smoothing: float, reduction: str) -> Value:
    logits = retyped(given.rows, given.wide)
    losses = _negative_log_likelihood(given, record(log_probability, logits, given.labels))
    if smoothing > 0:  # without it, a logit of −inf must not meet a factor of 0
        of_every_class = record(uniform_cross_entropy, logits, given.weight or 1.0)
        losses = record(add, record(mul, losses, 1 - smoothing), record(mul, of_every_class, smoothing))
    return _reduced_by_labels(given, losses, reduction)


def _with_probabilities(input: Value, target: Value, weight: Value | None, smoothing: float, reduction: str) -> Value:
    dim = _class_dim("cross_entropy", input, weight)
    if not target.dtype.is_floating_point:
        raise RuntimeError(f"cross_entropy: a target of the input's shape must be a float, not {target.dtype}")
    operands = [record(_under_autocast, each) for each in (input, target, weight) if each is not None]
    dtype = promote([each.type for each in operands], torch.float32)

    logits, shares = (retyped(moved_last(each, dim), computed_in(dtype)) for each in (input, target))
    if smoothing > 0:
        shares = record(smoothed, shares, smoothing)
    if weight is not None:
        shares = record(mul, shares, weight)
    losses = record(soft_cross_entropy, logits, shares)
    if reduction == "none":
        return reshaped(retyped(losses, dtype), losses.shape[:-1])
    return retyped(mean_of_all(losses) if reduction == "mean" else sum_of_all(losses), dtype)


def _keeps_log_probabilities(call: UnfusedCall) -> Kept:
    return Kept(range(1, len(call.operands)), hidden_bytes=call.operands[0].nbytes)


@spelled("F.cross_entropy", is_many_operators=True, keeps=_keeps_log_probabilities, has_valid_indices=_has_valid_labels)
def _cross_entropy(
    input: Value,
    target: Value,
    weight: Value | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Value:
    reduction = reduction_named(reduction, size_average, reduce)
    if label_smoothing > 1:
        raise RuntimeError(f"cross_entropy: label_smoothing must be between 0 and 1, not {label_smoothing}")
    input, target = leaf(input), leaf(target)
    weight = None if weight is None else leaf(weight)
    if target.shape != input.shape:
        given = _labelled("cross_entropy", input, target, weight, ignore_index)
        return _with_class_indices(given, label_smoothing, reduction)
    if ignore_index >= 0:
        raise RuntimeError("cross_entropy: ignore_index is for class indices, not for probabilities")
    return _with_probabilities(input, target, weight, label_smoothing, reduction)
