"""Computes values, in as few launches as autograd allows."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._ir.op import Kind
from .._ir.program import Rounding, program_of
from .._ir.value import Value, upstream
from .._ops.reshaping import PENDING, tensor_of, view_in
from .._runtime.run import run


def _computed_for(value: Value, wanted: Sequence[Value]) -> Value | None:
    """What a kernel has to write for this value. A view of a leaf, or of another result, stays a view as in torch."""
    base = value
    while view_in(base):
        base = base.operands[0]
        if base in wanted:
            return None
    while value.op is PENDING:
        value = value.operands[0]
    return value if base.tensor is None else None


def _walked(value: Value) -> tuple[Any, ...]:
    """The shape of the largest pass that computes it."""
    reduced = [each.operands[0].shape for each in upstream([value]) if each.op.kind is Kind.STAGED]
    shape = max([*reduced, value.shape], key=math.prod)
    return tuple(map(str, shape)) if torch.SymInt in map(type, shape) else shape  # a symbolic size has no hash


class _Group(NamedTuple):
    members: list[Value]
    steps: set[Value]  # that their gradients pass through
    inputs: dict[int, Tensor]  # that their gradients reach, by id

    def has_history_beyond(self, other: "_Group") -> bool:
        return any(tensor.grad_fn is not None for key, tensor in self.inputs.items() if key not in other.inputs)

    def joins(self, other: "_Group") -> bool:
        if self.steps.isdisjoint(other.steps):
            return self.inputs.keys() == other.inputs.keys()
        return not (self.has_history_beyond(other) and other.has_history_beyond(self))


def _related(values: Sequence[Value]) -> list[list[Value]]:
    """Results share an autograd node only if they share a step, or all their inputs.

    Otherwise a backward pass from one of them would run through the history of the other's inputs, and free it.
    """
    groups: list[_Group] = []
    constants = []
    for value in values:
        reached = upstream([value], by_gradients=True)
        inputs = {id(t): t for each in reached if (t := each.tensor) is not None and t.requires_grad}
        if not inputs:
            constants.append(value)
            continue
        own = _Group([value], {each for each in reached if each.tensor is None}, inputs)
        for group in [*filter(own.joins, groups)]:
            groups = [each for each in groups if each is not group]
            own = _Group(group.members + own.members, group.steps | own.steps, group.inputs | own.inputs)
        groups.append(own)
    first, *others = [group.members for group in groups] or [[]]
    return [first + constants, *others]


def _has_own_widths(group: Sequence[Value]) -> bool:
    program, *_ = program_of(group)
    return program.by_rows or program.is_staged


def launches_of(values: Sequence[Value]) -> list[list[Value]]:
    """The values that kernels have to write, grouped into programs."""
    needed = dict.fromkeys(found for value in values if (found := _computed_for(value, values)))
    if len(needed) < 2:
        return [[*needed]] if needed else []
    by_rows: dict[Any, list[Value]] = {}
    for value in needed:
        shape = _walked(value)
        by_rows.setdefault((value.device, len(shape), shape[:-1]), []).append(value)
    launches: list[list[Value]] = []
    for alike in by_rows.values():
        for group in _related(alike) if len(alike) > 1 and torch.is_grad_enabled() else [alike]:
            by_shape: dict[Any, list[Value]] = {}
            for value in group:
                by_shape.setdefault(_walked(value), []).append(value)
            launches += [group] if len(by_shape) == 1 or _has_own_widths(group) else by_shape.values()
    return launches


def evaluate(values: Sequence[Value], rounding: Rounding = "once") -> list[Tensor]:
    computed: dict[Value, Tensor] = {}
    for group in launches_of(values):
        computed.update(zip(group, run(*program_of(group, rounding)), strict=False))
    return [tensor for value in values if (tensor := tensor_of(value, computed)) is not None]
