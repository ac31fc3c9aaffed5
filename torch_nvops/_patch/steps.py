"""What one call of a torch function gives, worked out once for each combination of shapes, types and constants."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat import without_modes
from .._ir.value import Value, leaf, upstream
from .._ops.spelling import Spelling
from .._ops.views import take


class Form:
    """The shape, dtype and device of a tensor that may not exist yet. Equal forms are one object."""

    def __init__(self, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> None:
        with without_modes():
            self.sample = torch.empty((), dtype=dtype, device=device).expand(shape)  # it answers questions about them
        self.shape, self.count, self.bytes = shape, shape.numel(), shape.numel() * dtype.itemsize


form_of = lru_cache(maxsize=4096)(Form)


class Slot(NamedTuple):
    """Stands for an operand among a call's arguments."""

    position: int


def _filled(template: Any, operands: Sequence[Any]) -> Any:
    if type(template) is Slot:
        return operands[template.position]
    return (
        type(template)([_filled(each, operands) for each in template]) if type(template) in (tuple, list) else template
    )


class Call(NamedTuple):
    function: Callable[..., Any]
    spelling: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]

    def apply(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        return function(*_filled(self.args, operands), **{k: _filled(v, operands) for k, v in self.kwargs.items()})


class Step:
    """A call that may be deferred. One that gives a tuple has no form, and a further step for each of its `parts`."""

    def __init__(self, call: Call, result: Any, forms: Sequence[Form], aliases: bool, writes: bool = False) -> None:
        self.call, self.forms, self.aliases, self.writes = call, forms, aliases, writes
        self.parts: list[Step] = []
        self.form: Any = None
        if isinstance(result, tuple):
            for i, part in enumerate(result):
                self.parts.append(Step(Call(itemgetter(i), itemgetter(i), (Slot(0),), {}), part, forms, aliases=True))
        else:
            self.form = form_of(result.shape, result.dtype, forms[0].sample.device)
        values = upstream(result if self.parts else [result])
        self.ops = [each.op for each in values if each.tensor is None]  # the last comes first
        self.may_gain_alone = any(op.name in ("clip", "dropout") for op in self.ops)
        self.large_operands = [i for i, each in enumerate(forms) if self.form and each.count >= self.form.count]

    def record(self, operands: Sequence[Any]) -> Any:
        return self.call.apply(self.call.spelling, operands)

    def replay(self, operands: Sequence[Any]) -> Any:
        return self.call.apply(self.call.function, operands)


UNCHANGED = object()  # the call returns its first argument


def step_of(call: Call, spelling: Spelling, forms: Sequence[Form], is_pending: Sequence[bool]) -> Step | object | None:
    """None where torch must make the call at once. That includes a bad call, for which it raises its own error."""
    samples = [each.sample for each in forms]
    if len({each.device for each in samples}) != 1 or samples[0].is_meta:
        return None
    if not any(is_pending) and not any(each.is_floating_point() for each in samples):
        return None
    try:
        with without_modes():
            operands = [leaf(each) for each in samples]
            result = call.apply(spelling, operands)
    except Exception:
        return None
    if result is operands[0] and not spelling.aliases:
        return UNCHANGED
    results = result if isinstance(result, tuple) else [result]
    if not results or not all(type(each) is Value and each.tensor is None and each.shape.numel() for each in results):
        return None
    if any(isinstance(each.tensor, Tensor) and each.device != samples[0].device for each in upstream(results)):
        return None
    if (
        spelling.aliases
        and not is_pending[0]
        and not all(each.op is take and each.operands[0].tensor is not None for each in results)
    ):
        return None  # only slices of rows gain: their gradients are then written side by side
    return Step(call, result, forms, spelling.aliases, spelling.overwrites(call.args, call.kwargs))
