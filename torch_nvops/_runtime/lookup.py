"""Finds a call's plan, in three steps from the quickest:

1. The program's *router* has a matcher for each recent call. One of them recognises the tensors, in a single C++ call.
2. A family of plans serves these tensors at other leading sizes, and only a few numbers have to be worked out.
3. A new family is made.

Only a *direct* call has a plan: one on plain tensors, which no mode, transform or tracer needs to see.
"""

import math
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends import backend_for, forced_backend
from .._caching import Cache, plan_cache
from .._compat import MISALIGNED, escapes_matcher, is_direct, matcher
from .._ir.lowering import lower
from .._ir.program import Program
from .._ir.shapes import Shape
from .layouts import results_of
from .plan import Family, Needs, Plan, Site, remember
from .planning import Geometry, buffer_of, geometry

_SHAPES_OF_A_ROUTE = 64
_PLANS_OF_A_PROGRAM = 256


class _Recent(NamedTuple):
    """Each program has its own, so that ever new shapes in one push out nothing of another's."""

    families: list[Family]
    plans: Cache[tuple[Geometry | None, ...], Plan]


@plan_cache
def _recent_of(program: Program, forced: str, needs: Needs) -> _Recent:
    return _Recent([], Cache(_PLANS_OF_A_PROGRAM))


def _make_plan(
    program: Program, forced: str, needs: Needs, recent: list[Family], out: Geometry | None, *tensors: Geometry
) -> Plan:
    given = (*tensors, out) if out else tensors
    for family in recent:
        slot, _ = family.varying[0]  # the first tensor whose leading sizes vary gives the sizes to try
        if slot < len(given) and (plan := family.plan_for(tuple(given[slot][1])[: family.leading.rank], given)):
            return plan
    device, inputs = tensors[0][-1], [*map(buffer_of, tensors)]
    code = lower(program, [each.shape for each in inputs])
    domain, outputs = results_of(program, inputs, code.widths, device)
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
    forced = forced_backend()
    families, plans = _recent_of(program, forced, needs)
    key: Any = None if out is None else geometry(out), *map(geometry, tensors)
    return plans.get(key) or plans.put(key, _make_plan(program, forced, needs, families, *key))


_requires_grad = attrgetter("requires_grad")


def needs_of(tensors: Sequence[Tensor]) -> Needs:
    needs = tuple(map(_requires_grad, tensors))
    return needs if True in needs and torch.is_grad_enabled() and not torch.is_inference_mode_enabled() else None


class _Route(NamedTuple):
    """Recognises the direct calls of one family."""

    matches: Callable[..., bool]  # all but the leading sizes and their strides
    slot: int  # of the tensor whose shape keys `plans`
    plans: Cache[Shape, Plan]
    unchecked: list[tuple[int, int]]  # (slot, place in `plan.layouts`) of what neither `matches` nor the key checks
    family: Family


class Router:
    """The recent direct calls of one program, under one back end and grad mode."""

    def __init__(self, program: Program, forced: str, is_grad_enabled: bool) -> None:
        """The last two only key the cache of `router_of`."""
        self.program = program
        self.routes: list[_Route] = []

    def plan(self, tensors: Sequence[Tensor]) -> Plan | None:
        """The call's plan, if it may take the direct route."""
        for matches, slot, plans, unchecked, family in self.routes:
            if not matches(*tensors) or escapes_matcher():
                continue
            shape = tensors[slot].shape
            plan = plans.get(shape)
            if plan is None:
                sizes = tuple(shape)[: family.leading.rank]
                if math.prod(sizes) not in family.lengths:
                    continue
                plan = plans.put(shape, Plan(family, sizes))
            for slot, place in unchecked:
                if (tensors[slot].shape, tensors[slot].stride()) != plan.layouts[place]:
                    break
            else:
                for tensor in tensors:
                    if tensor.data_ptr() & MISALIGNED:
                        return plan_for(self.program, tensors, needs_of(tensors))
                return plan
        return self._new_plan(tensors)

    def _new_plan(self, tensors: Sequence[Tensor]) -> Plan | None:
        if not is_direct(tensors) or len({tensor.device for tensor in tensors}) > 1:
            return None
        plan = plan_for(self.program, tensors, needs_of(tensors))
        if any(tensor.data_ptr() & MISALIGNED for tensor in tensors):
            return plan

        varying = plan.family.varying
        rank = len(plan.sizes)
        slot = varying[0][0] if varying else 0
        plans: Cache[Shape, Plan] = Cache(_SHAPES_OF_A_ROUTE)
        plans.put(tensors[slot].shape, plan)
        # With one leading size, `matches` checks every stride, and the key the first varying tensor's shape.
        unchecked = varying[1:] if rank == 1 else varying
        matches = matcher(tensors, {slot: rank for slot, _ in varying})
        remember(self.routes, _Route(matches, slot, plans, unchecked, plan.family))
        return plan


router_of = plan_cache(Router)


def direct_plan(program: Program, tensors: Sequence[Tensor]) -> Plan | None:
    return router_of(program, forced_backend(), torch.is_grad_enabled()).plan(tensors)
