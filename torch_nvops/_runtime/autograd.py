"""Derivatives of a call, on both routes. Each is one launch, and can be differentiated in the same way again."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from .._backends.eager.bits import pack
from .._backends.eager.evaluation import by_formulas
from .._compat import (
    OpOverload,
    applier,
    are_plain,
    below_autograd,
    dispatched_applier,
    hidden_from_dynamo,
    is_direct,
    is_making_a_graph,
    is_transforming,
    may_have_tangents,
    primal,
    version_of,
)
from .._ir.derivatives import Gradient, gradient_of
from .._ir.lowering import domain_of, lower
from .._ir.program import Program
from .derived import Unplanned, dispatched_backward, dispatched_tangents
from .lookup import direct_plan, needs_of, plan_for
from .plan import Plan
from .planning import geometry
from .recompute import SCOPES, note
from .repeated_backward import remember_repeat, run_repeat
from .sharding import load_sharding_rules, on_dtensors


def _anchor(beside: Tensor) -> Tensor:
    """An empty extra output, since bits have no history.

    It ties a gradient to the graph, so that differentiating it again gives zeros, as torch's relu does, not an error.
    """
    return beside.new_empty(0, dtype=torch.float32)


def _save(
    ctx: Any, gradient: Gradient, tensors: Sequence[Any], produced: list[Tensor], varies: Sequence[bool]
) -> tuple[Tensor, ...]:
    """Save what backward reads. `produced` holds the results, then the extras; returns the Function's outputs."""
    anchors = [_anchor(produced[0])] if gradient.has_bits else []
    outputs = (*produced[: len(gradient.dtypes)], *anchors)
    ctx.save_for_backward(*gradient.pick_inputs(tensors), *gradient.pick_outputs(produced), *anchors)
    if False in varies:
        ctx.mark_non_differentiable(*[output for output, flag in zip(outputs, varies, strict=False) if not flag])
    return outputs


def _saved_for_several(ctx: Any, gradient: Gradient, present: tuple[bool, ...]) -> Sequence[Tensor]:
    """Independent results may each get a backward pass, but autograd frees the saved tensors after the first."""
    done, held = ctx.__dict__.pop("unfinished", ((False,) * len(present), None))
    saved: Sequence[Tensor]
    if held is not None and not torch.is_grad_enabled() and all(version_of(t) == version for t, version in held):
        saved = [tensor for tensor, _ in held]
    elif not gradient.has_bits and not gradient.reads_saved(present):
        saved = ()
    else:
        saved = ctx.saved_tensors
    done = tuple(map(any, zip(done, present, strict=True)))
    if False in done:
        is_needed_again = gradient.saved and gradient.leaves_some_unused(done)
        kept = (saved or ctx.saved_tensors) if is_needed_again else None
        ctx.unfinished = done, kept and [(each.detach(), version_of(each)) for each in kept]
    return saved


@hidden_from_dynamo
def _backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
    call, numbers = ctx.call
    gradient: Gradient = call.gradient
    count = len(gradient.dtypes)
    if "mailboxes" in ctx.__dict__:
        posted = [(result, each) for result, mailbox in ctx.mailboxes.items() for each in mailbox.collect()]
        if posted:
            return _backward_with_posted(ctx, grads, posted)
    if len(grads) == 1:
        if grads[0] is None:
            return (None,) * (1 + len(gradient.needs))
        present: tuple[bool, ...] = (True,)
    else:
        present = tuple([grad is not None for grad in grads])

    saved: Sequence[Tensor]
    if count == 1 or (False not in present[:count] and "unfinished" not in ctx.__dict__):
        # As in torch, a node that has saved nothing may be passed through again.
        saved = ctx.saved_tensors if gradient.saved else ()
    else:
        saved = _saved_for_several(ctx, gradient, present[:count]) if True in present[:count] else ()

    given = *compress(grads, present), *saved
    return run_repeat(call, present, given, numbers) or (None, *_planned_backward(call, numbers, grads, saved))


def _backward_with_posted(
    ctx: Any, grads: Sequence[Tensor | None], posted: Sequence[tuple[int, Tensor]]
) -> tuple[Tensor | None, ...]:
    """Readers have posted further gradients, each of the result with that number. The kernel adds them."""
    plan, numbers = ctx.call
    gradient, count = plan.gradient, len(plan.gradient.dtypes)
    added_to, further = zip(*posted, strict=True)
    if count > 1:
        reached = tuple([grads[result] is not None or result in added_to for result in range(count)])
        saved = _saved_for_several(ctx, gradient, reached)
    else:
        saved = ctx.saved_tensors if gradient.saved else ()

    present = tuple([grad is not None for grad in grads])
    given: Any = *compress(grads, present), *saved, *further
    repeated = run_repeat(plan, (present, added_to), given, numbers)
    if repeated:
        return repeated

    if torch.is_grad_enabled() or not is_direct(given):
        summed = list(grads)
        for result, term in posted:
            before, term = summed[result], term.to(gradient.dtypes[result])
            summed[result] = term if before is None else before + term
        return None, *_planned_backward(plan, numbers, summed, saved)

    tensors = [*_by_slot(gradient, grads, saved), *further]
    geometries = [None if tensor is None else geometry(tensor) for tensor in tensors]
    backward, places = plan.backward(None, *geometries, added_to=added_to)
    remember_repeat(plan, (present, added_to), given, tensors, backward, places)
    if backward:
        tensors += backward.forward(tensors, numbers)
    return None, *[None if place is None else tensors[place] for place in places]


def _by_slot(gradient: Gradient, grads: Sequence[Tensor | None], saved: Sequence[Tensor]) -> list[Any]:
    count = len(gradient.dtypes)
    tensors: list[Any] = [None] * gradient.slot_count
    tensors[len(gradient.needs) : gradient.first_output] = grads[:count]
    for slot, tensor in zip(gradient.saved, saved, strict=False):
        tensors[slot] = tensor
    if gradient.has_bits and saved:
        first = gradient.first_output + count
        tensors[first:] = *[bits.contiguous() for bits in tensors[first:]], saved[-1]
    return tensors


def _planned_backward(
    call: Plan | Unplanned, numbers: Sequence[Any], grads: Sequence[Tensor | None], saved: Sequence[Tensor]
) -> list[Tensor | None]:
    """The gradient of each input. After the results' gradients, `grads` may have the anchor's."""
    gradient = call.gradient
    assert gradient is not None
    count = len(gradient.dtypes)
    present = tuple([grad is not None for grad in grads[:count]])
    given = [grad for grad in grads if grad is not None]
    has_anchors_gradient = len(grads) > count and grads[-1] is not None

    tensors = _by_slot(gradient, grads, saved)
    results: list[Tensor | None]
    if True not in present:
        results = [None] * len(gradient.needs)
    elif type(call) is Plan and not torch.compiler.is_compiling() and is_direct((*saved, *given)):
        needs = tuple([t is not None and t.requires_grad for t in tensors]) if torch.is_grad_enabled() else ()
        geometries = [None if tensor is None else geometry(tensor) for tensor in tensors]
        plan, places = call.backward(needs if True in needs else None, *geometries)
        if not needs and not has_anchors_gradient:
            key = tuple([grad is not None for grad in grads])
            remember_repeat(call, key, (*given, *saved), tensors, plan, places)
        if plan:
            tensors += run_directly(plan, tensors, numbers)
        results = [place if place is None else tensors[place] for place in places]
    else:
        results = dispatched_backward(call, tensors, numbers, present, saved)

    if given and (call.is_derived or has_anchors_gradient):
        for slot, is_needed in enumerate(gradient.needs):  # the derivative of a step function is zero, not an error
            if is_needed and results[slot] is None:
                results[slot] = given[0].new_zeros(()).expand(call.shapes[slot])
    return results


class Fused(torch.autograd.Function):
    """The direct route."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Plan, Sequence[Any]], *tensors: Any) -> Any:
        plan, numbers = ctx.call = call
        gradient: Any = plan.gradient
        # The attributes behind `set_materialize_grads` and `save_for_backward` are quicker to set.
        ctx.materialize_grads = False  # zeros in the place of None would reach the inputs
        produced = plan.forward(tensors, numbers)
        varies = () if plan.is_derived else gradient.differentiable
        if len(produced) > 1 or False in varies or gradient.saves_results:
            return _save(ctx, gradient, tensors, produced, varies)
        ctx.to_save = gradient.pick_inputs(tensors)  # the usual case, spared a tenth of its time
        return produced[0]

    backward = staticmethod(_backward)


class FusedInPlace(torch.autograd.Function):
    """The same, where the result is written into the first input."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Plan, Sequence[Any], Sequence[Tensor]], *tensors: Any) -> Any:
        """The call also brings `originals`: the inputs, with a copy of the first if backward reads it."""
        plan, numbers, originals = call
        assert plan.gradient is not None
        ctx.call = plan, numbers
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(tensors[0])
        produced = plan.forward(tensors, numbers, tensors[0])
        return _save(ctx, plan.gradient, originals, produced, plan.gradient.differentiable)

    backward = staticmethod(_backward)


class DispatchedFused(torch.autograd.Function):
    """The Autograd key of an operator."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Program, Sequence[Any], Any, Callable[[], Any]], *tensors: Tensor) -> Any:
        program, numbers, needs, proceed = call
        result = proceed()
        produced = [result] if isinstance(result, Tensor) else list(result)
        shapes = [tensor.shape for tensor in tensors]
        code, domain = lower(program, shapes), domain_of(program, shapes)
        ctx.for_tangents = code, domain, [(each.shape, each.dtype) for each in produced]
        planned: Plan | Unplanned
        if any(needs) and not is_transforming() and are_plain((*tensors, *produced)):
            # Save what the direct route saves: a checkpoint may run a call under a mode and repeat it without.
            planned = plan_for(program, tensors, needs)
            assert planned.gradient
            extras = by_formulas(planned.gradient.extras, tensors, numbers, shapes, planned.site.device)
            for value, buffer in zip(extras, planned.extras(planned.gradient), strict=True):
                produced.append(pack(value, buffer) if buffer.packed else value.expand(buffer.shape))
        else:
            dtypes = [tensor.dtype for tensor in tensors]
            planned = Unplanned(gradient_of(code, program.dtypes, needs), shapes, dtypes, domain, program.is_derived)
        assert planned.gradient
        ctx.call = planned, numbers
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)
        varying = (True,) * len(tensors) if may_have_tangents() or program.is_derived else needs
        ctx.varies = gradient_of(code, program.dtypes, varying).differentiable
        return _save(ctx, planned.gradient, tensors, produced, ctx.varies)

    backward = staticmethod(_backward)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        (call, numbers), (code, domain, targets) = ctx.call, ctx.for_tangents
        values = dispatched_tangents(code, domain, targets, [*map(primal, ctx.saved_tensors)], tangents, numbers)
        results = [value if varies else None for value, varies in zip(values, ctx.varies, strict=True)]
        return (*results, _anchor(values[0])) if call.gradient.has_bits else tuple(results)


_apply_direct = applier(Fused)
_apply_in_place = applier(FusedInPlace)
_apply_dispatched = dispatched_applier(DispatchedFused)


def run_directly(plan: Plan, tensors: Sequence[Any], numbers: Sequence[Any]) -> Sequence[Tensor]:
    """The results, perhaps with more after them."""
    if plan.gradient is None:
        return plan.forward(tensors, numbers)
    results = _apply_direct((plan, numbers), *tensors)
    results = results if type(results) is tuple else (results,)
    if SCOPES:
        note(plan, tensors, numbers, results)
    return results


def run_into(program: Program, tensors: Sequence[Tensor], numbers: Sequence[Any], out: Tensor) -> None:
    """Write a program's one result into `out`. Where a gradient is needed, `out` is the first input."""
    plan = plan_for(program, tensors, needs_of(tensors), out)
    if plan.gradient:
        originals = [out.clone(), *tensors[1:]] if 0 in plan.gradient.saved else tensors
        _apply_in_place((plan, numbers, originals), *tensors)
        if SCOPES:
            note(plan, originals, numbers, [out], in_place=True)
    else:
        plan.forward(tensors, numbers, out)
        torch.autograd.graph.increment_version(out)


def run_dispatched(
    program: Program, tensors: Sequence[Tensor], numbers: Sequence[Any], op: OpOverload, args: Sequence[Any]
) -> Sequence[Tensor]:
    """The same from the Autograd key of `op`, which was called with `args`."""
    if plan := direct_plan(program, tensors):
        return run_directly(plan, tensors, numbers)
    if load_sharding_rules(tensors):
        return on_dtensors.run(program, tensors, numbers)
    needs = needs_of(tensors) or (False,) * len(tensors)
    results = _apply_dispatched((program, numbers, needs, below_autograd(op, *args)), *tensors)
    if SCOPES and are_plain(tensors) and not is_making_a_graph():  # so that a memory tracker's mode sees the saving
        note(plan_for(program, tensors), tensors, numbers, results)
    return results
