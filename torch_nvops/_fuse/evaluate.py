"""Computes values, in as few programs as autograd allows.

The results of one call share a program if they walk the same rows, and if a backward pass from one of
them cannot harm another:

    h = x + residual;  return h, rms_norm(h)      one program, since they share a step
    return x.sin(), y.cos()                       two, since each may get a backward pass of its own
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._ir.op import Kind
from .._ir.program import Rounding, program_of
from .._ir.value import Value, upstream
from .._ops.reshaping import PENDING, tensor_of, view_in
from .._runtime.histories import histories_pass_none_on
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


def _walked(value: Value) -> tuple[Hashable, ...]:
    """The shape of the largest pass that computes it."""
    reduced = [each.operands[0].shape for each in upstream([value]) if each.op.kind is Kind.STAGED]
    shape = max([*reduced, value.shape], key=math.prod)
    return tuple(map(str, shape)) if torch.SymInt in map(type, shape) else shape  # a symbolic size has no hash


def _grouped(values: Iterable[Value], key: Callable[[Value], Hashable]) -> list[list[Value]]:
    groups: dict[Hashable, list[Value]] = {}
    for value in values:
        groups.setdefault(key(value), []).append(value)
    return list(groups.values())


class _Group(NamedTuple):
    """Values that can share an autograd node."""

    members: list[Value]
    steps: set[Value]  # that their gradients pass through
    inputs: dict[int, Tensor]  # that their gradients reach, by id

    def has_history_beyond(self, other: "_Group") -> bool:
        return any(tensor.grad_fn is not None for key, tensor in self.inputs.items() if key not in other.inputs)

    def joins(self, other: "_Group") -> bool:
        if self.steps.isdisjoint(other.steps):
            return self.inputs.keys() == other.inputs.keys()
        return not (self.has_history_beyond(other) and other.has_history_beyond(self))


def _inputs_with_gradients(reached: Iterable[Value]) -> dict[int, Tensor]:
    tensors = [each.tensor for each in reached if each.tensor is not None]
    return {id(tensor): tensor for tensor in tensors if tensor.requires_grad}


def inputs_of_only_some(results: Sequence[Value]) -> list[Tensor]:
    """The inputs that a backward pass from one of these results reaches, and one from another does not."""
    of_each = (_inputs_with_gradients(upstream([value], by_gradients=True)) for value in results)
    reached = [inputs for inputs in of_each if inputs]
    everything = {key: tensor for inputs in reached for key, tensor in inputs.items()}
    return [tensor for key, tensor in everything.items() if any(key not in inputs for inputs in reached)]


def _related(values: Sequence[Value]) -> list[list[Value]]:
    """Results share an autograd node only if they share a step, or all their inputs.

    Otherwise a backward pass from one of them would run through the history of the other's inputs, and free it.
    """
    groups: list[_Group] = []
    constants = []
    for value in values:
        reached = upstream([value], by_gradients=True)
        inputs = _inputs_with_gradients(reached)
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


def _rows_of(value: Value) -> Hashable:
    shape = _walked(value)
    return value.device, len(shape), shape[:-1]


def _by_width(group: list[Value]) -> list[list[Value]]:
    """All results of an elementwise program have one shape. Those of any other may differ."""
    by_shape = _grouped(group, _walked)
    if len(by_shape) == 1:
        return by_shape
    program, *_ = program_of(group)
    return [group] if program.by_rows or program.is_staged else by_shape


def launches_of(values: Sequence[Value]) -> list[list[Value]]:
    """The values that kernels have to write, grouped into programs."""
    computed = (_computed_for(value, values) for value in values)
    needed = list(dict.fromkeys(each for each in computed if each is not None))
    if len(needed) == 1:
        return [needed]
    launches: list[list[Value]] = []
    for alike in _grouped(needed, _rows_of):
        for group in _related(alike) if len(alike) > 1 and torch.is_grad_enabled() else [alike]:
            launches += _by_width(group)
    return launches


def evaluate(values: Sequence[Value], rounding: Rounding = "once") -> list[Tensor]:
    computed: dict[Value, Tensor] = {}
    for together in launches_of(values):
        may_share = len(together) == 1 or histories_pass_none_on(inputs_of_only_some(together))
        for group in [together] if may_share else [[value] for value in together]:
            results = run(*program_of(group, rounding))  # extras may follow them
            computed.update(zip(group, results, strict=False))
    tensors = (tensor_of(value, computed) for value in values)
    return [tensor for tensor in tensors if tensor is not None]
