"""Finds a call's plan: among its program's recent calls, else in a family of other sizes, else by making a family."""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends import backend_for, forced_backend
from .._compat import escapes_matcher, is_direct, matcher
from .._ir.lowering import lower
from .._ir.program import Program
from .._ir.shapes import Shape
from .layouts import results_of
from .plan import Family, Needs, Plan, Site, remember
from .planning import Geometry, buffer_of, geometry, plan_cache

_SHAPES = 64  # the plans that a family of direct calls keeps


@plan_cache
def _recent_families(program: Program, forced: str, needs: Needs) -> list[Family]:
    return []


@plan_cache
def _cached_plan(program: Program, forced: str, needs: Needs, out: Geometry | None, *tensors: Geometry) -> Plan:
    recent, given = _recent_families(program, forced, needs), (*tensors, out) if out else tensors
    for family in recent:
        slot = family.varying[0][0]
        if slot < len(given) and (plan := family.plan_for(tuple(given[slot][1])[: family.leading.rank], given)):
            return plan
    device, inputs = tensors[0][-1], [*map(buffer_of, tensors)]
    code = lower(program, [each.shape for each in inputs])
    domain, outputs = results_of(program, inputs, code.widths)
    family = Family(
        code,
        Site(device, backend_for(device, forced), domain),
        given,
        inputs,
        [buffer_of(out)] if out else outputs,
        needs,
        ranks=range(len(domain.shape), 0, -1),
        may_save_results=not out,
        is_derived=program.is_derived,
    )
    if family.varying:
        remember(recent, family)
    return Plan(family, family.leading.sizes)


def plan_for(program: Program, tensors: Sequence[Any], needs: Needs = None, out: Tensor | None = None) -> Plan:
    return _cached_plan(
        program, forced_backend(), needs, out if out is None else geometry(out), *map(geometry, tensors)
    )


_requires_grad = attrgetter("requires_grad")


def needs_of(tensors: Sequence[Tensor]) -> Needs:
    needs = tuple(map(_requires_grad, tensors))
    return needs if True in needs and torch.is_grad_enabled() and not torch.is_inference_mode_enabled() else None


class _Call(NamedTuple):
    """Recognises the direct calls of one family."""

    matches: Callable[..., bool]  # all but the leading sizes and their strides
    slot: int  # of the tensor whose shape keys `plans`
    plans: OrderedDict[Shape, Plan]
    unchecked: list[tuple[int, int]]  # the slots whose layouts neither of those settles, and their places in a plan's
    family: Family


@plan_cache
def _recent_calls(program: Program, forced: str, grad_mode: bool) -> list[_Call]:
    return []


def direct_plan(program: Program, tensors: Sequence[Tensor]) -> Plan | None:
    """The call's plan, if it may take the direct route. A model repeats its calls, so recent ones are tried first."""
    recent = _recent_calls(program, forced_backend(), torch.is_grad_enabled())
    for matches, slot, plans, unchecked, family in recent:
        if not matches(*tensors) or escapes_matcher():
            continue
        plan = plans.get(shape := tensors[slot].shape)
        if plan is None:
            sizes = tuple(shape)[: family.leading.rank]
            if math.prod(sizes) not in family.lengths:
                continue
            if len(plans) >= _SHAPES:
                plans.popitem(last=False)
            plan = plans[shape] = Plan(family, sizes)
        for slot, place in unchecked:
            if (tensors[slot].shape, tensors[slot].stride()) != plan.layouts[place]:
                break
        else:
            for tensor in tensors:
                if tensor.data_ptr() & 15:
                    return plan_for(program, tensors, needs_of(tensors))
            return plan
    if not is_direct(tensors) or len({tensor.device for tensor in tensors}) > 1:
        return None
    plan = plan_for(program, tensors, needs_of(tensors))
    if not any(tensor.data_ptr() & 15 for tensor in tensors):
        varying, rank = plan.family.varying, len(plan.sizes)
        matches = matcher(tensors, {slot: rank for slot, _ in varying})
        slot, unchecked = varying[0][0] if varying else 0, varying[1:] if rank == 1 else varying
        remember(recent, _Call(matches, slot, OrderedDict({tensors[slot].shape: plan}), unchecked, plan.family))
    return plan
