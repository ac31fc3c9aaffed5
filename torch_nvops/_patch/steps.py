"""What one call of a torch function gives, worked out once for each combination of shapes, types and constants."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from .._compat import without_modes
from .._ir.value import Value, leaf, upstream
from .._ops.spelling import Spelling
from .._ops.views import take

READ = 12  # the load of a full-sized tensor that a pending value holds on to, where a step's is 1
UNCHANGED = object()  # the call returns its first argument


@lru_cache(maxsize=4096)
def sample_of(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Stands for a tensor that does not exist yet, and takes no memory."""
    with without_modes():
        return torch.empty((), dtype=dtype, device=device).expand(shape)


class Slot(NamedTuple):
    """Stands for an operand among a call's arguments."""

    position: int


def _filled(given: Any, operands: Sequence[Any]) -> Any:
    if type(given) in (tuple, list):
        return type(given)([_filled(each, operands) for each in given])
    return operands[given.position] if type(given) is Slot else given


class Call(NamedTuple):
    function: Callable[..., Any]
    spelling: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]

    def apply(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        return function(*_filled(self.args, operands), **{k: _filled(v, operands) for k, v in self.kwargs.items()})


class StepKind:
    """A call that may be deferred. One that gives a tuple has a further step for each of its `parts`."""

    def __init__(self, call: Call, result: Any, operands: Sequence[torch.Tensor], is_pending: Sequence[bool]) -> None:
        self.call, self.operands = call, operands
        is_part = isinstance(call.spelling, itemgetter)
        self.aliases = is_part or call.spelling.aliases
        self.writes = not is_part and call.spelling.overwrites(call.args, call.kwargs)
        parts = result if isinstance(result, tuple) else ()
        self.parts: list[StepKind] = [
            StepKind(Call(itemgetter(i), itemgetter(i), (Slot(0),), {}), part, [], []) for i, part in enumerate(parts)
        ]
        values = upstream(parts or [result])
        self.sample = sample_of(values[0].shape, values[0].dtype, values[0].device)
        self.names = [each.op.name for each in values if each.tensor is None]  # of its operations, the last first
        self.name = next((name for name in self.names if name not in ("retype", "view")), "view")
        large = [each.numel() >= self.sample.numel() for each in operands]
        self.load = 1 + READ * sum(is_large > pending for is_large, pending in zip(large, is_pending, strict=True))


def step_of(call: Call, spelling: Spelling, samples: Sequence[torch.Tensor], is_pending: Sequence[bool]) -> Any:
    """The kind, UNCHANGED, or None where torch must make the call at once, or raise its own error."""
    is_wanted = any(is_pending) or any(each.is_floating_point() for each in samples)
    if not is_wanted or len({each.device for each in samples}) != 1 or samples[0].is_meta:
        return None
    try:
        with without_modes():
            result = call.apply(spelling, operands := [leaf(each) for each in samples])
    except Exception:
        return None
    if result is operands[0] and not spelling.aliases:
        return UNCHANGED
    for each in result if isinstance(result, tuple) and result else [result]:
        if type(each) is not Value or each.tensor is not None or 0 in each.shape or each.device != samples[0].device:
            return None
        # Of the views of a tensor only slices of rows gain: their gradients are written side by side.
        if spelling.aliases and not is_pending[0] and (each.op is not take or each.operands[0] is not operands[0]):
            return None
    return StepKind(call, result, samples, is_pending)
