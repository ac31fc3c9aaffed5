"""Derivatives of a call, on both routes. Each is one launch, and can be differentiated in the same way again."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends import backend
from .._backends.eager.bits import pack, unpack
from .._backends.eager.evaluation import Evaluation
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
    primal,
    version_of,
)
from .._ir.derivatives import Gradient, gradient_of, tangent_code
from .._ir.dtypes import computed_in
from .._ir.graph import Code
from .._ir.lowering import domain_of, lower, shape_in
from .._ir.program import Program
from .._ir.shapes import Shape
from .derived import dispatch_code
from .lookup import direct_plan, needs_of, plan_for
from .plan import Plan
from .planning import geometry
from .recompute import SCOPES, note
from .sharding import load_sharding_rules, on_dtensors


class _Unplanned(NamedTuple):
    """What backward needs of a plan, for tensors that have no memory to plan for."""

    gradient: Gradient
    shapes: Sequence[Shape]
    dtypes: Sequence[torch.dtype]
    domain: Shape
    is_derived: bool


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
    if len(outputs) > 1:
        ctx.set_materialize_grads(False)
    if False in varies:
        ctx.mark_non_differentiable(*[output for output, flag in zip(outputs, varies, strict=False) if not flag])
    return outputs


def _saved_for_several(ctx: Any, gradient: Gradient, present: tuple[bool, ...]) -> Sequence[Tensor]:
    """Independent results may each get a backward pass, but autograd frees the saved tensors after the first."""
    done, held = ctx.__dict__.pop("unfinished", ((False,) * len(present), None))
    if held is None or torch.is_grad_enabled() or any(version_of(tensor) != version for tensor, version in held):
        saved = ctx.saved_tensors
    else:
        saved = [tensor for tensor, _ in held]
    done = tuple(map(any, zip(done, present, strict=True)))
    if True in done and gradient.leaves_some_unused(done):
        ctx.unfinished = done, [(tensor.detach(), version_of(tensor)) for tensor in saved]
    return saved


@hidden_from_dynamo
def _backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    call, numbers = ctx.call
    gradient: Gradient = call.gradient
    count = len(gradient.dtypes)
    present = tuple([grad is not None for grad in grads[:count]])
    saved = ctx.saved_tensors if count == 1 else _saved_for_several(ctx, gradient, present)
    tensors: list[Any] = [None] * gradient.slot_count
    tensors[len(gradient.needs) : gradient.first_output] = grads[:count]
    for slot, tensor in zip(gradient.saved, saved, strict=False):
        tensors[slot] = tensor
    if gradient.has_bits:
        first = gradient.first_output + count
        tensors[first:] = *[bits.contiguous() for bits in tensors[first:]], saved[-1]
    given = [grad for grad in grads if grad is not None]
    results: list[Tensor | None]
    if True not in present:
        results = [None] * len(gradient.needs)
    elif type(call) is Plan and not torch.compiler.is_compiling() and is_direct((*saved, *given)):
        needs = tuple([t is not None and t.requires_grad for t in tensors]) if torch.is_grad_enabled() else ()
        plan, places = call.backward(
            needs if True in needs else None, *[t if t is None else geometry(t) for t in tensors]
        )
        if plan:
            tensors += run_directly(plan, tensors, numbers)
        results = [place if place is None else tensors[place] for place in places]
    else:
        results = _dispatched_backward(call, tensors, numbers, present, saved)
    if given and (call.is_derived or (len(grads) > count and grads[-1] is not None)):
        for slot, is_needed in enumerate(gradient.needs):  # the derivative of a step function is zero, not an error
            if is_needed and results[slot] is None:
                results[slot] = given[0].new_zeros(()).expand(call.shapes[slot])
    return None, *results


def _summed_to(code: Code, domain: Shape, targets: Sequence[tuple[Shape, torch.dtype]], *call: Any) -> list[Tensor]:
    """Runs derived code through the dispatcher, for results of these shapes and types."""
    wholes = [shape_in(domain, width) for width in code.widths]
    dtypes = tuple(
        dtype if tuple(shape) == whole else computed_in(dtype)
        for (shape, dtype), whole in zip(targets, wholes, strict=True)
    )
    values = dispatch_code(code, dtypes, *call) if targets else ()
    return [
        value.expand(whole).sum_to_size(shape).to(dtype)
        for value, whole, (shape, dtype) in zip(values, wholes, targets, strict=True)
    ]


def _dispatched_backward(
    call: Plan | _Unplanned,
    tensors: list[Any],
    numbers: Sequence[Any],
    present: tuple[bool, ...],
    saved: Sequence[Tensor],
) -> list[Tensor | None]:
    gradient, forcing = call.gradient, nullcontext()
    assert gradient is not None
    if isinstance(call, Plan):
        forcing, domain, dtypes = (
            backend(call.site.backend),
            call.site.domain.shape,
            [each.dtype for each in call.inputs],
        )
        for slot, buffer in enumerate(call.backward_slots(gradient)):
            if buffer.packed and tensors[slot] is not None:
                tensors[slot] = unpack(tensors[slot], buffer)
    else:
        domain, dtypes = call.domain, call.dtypes
    code, slots = gradient.code(present, False)
    grad = tensors[len(gradient.needs) + present.index(True)]
    with forcing:
        targets = [(call.shapes[slot], dtypes[slot]) for slot in slots]
        values = _summed_to(code, domain, targets, tensors, numbers, call.shapes, grad.device)
    results: list[Tensor | None] = [None] * len(gradient.needs)
    for slot, value in zip(slots, values, strict=True):
        if not code.slots:  # a constant, which a transform has to see as a gradient
            value = value + torch.zeros_like(grad, dtype=value.dtype).sum()
        if torch.is_grad_enabled() and saved and (gradient.has_bits or not value.requires_grad):
            tie = saved[-1] if gradient.has_bits or tensors[slot] is None else tensors[slot]
            value = value + tie.expand(0, *tie.shape).sum()  # as the anchor does on the direct route
        results[slot] = value
    return results


class Fused(torch.autograd.Function):
    """The direct route."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Plan, Sequence[Any], Sequence[Tensor] | None], *tensors: Any) -> Any:
        """In place, the call also brings `originals`: the inputs, with a copy of the first if backward reads it."""
        plan, numbers, originals = call
        gradient = plan.gradient
        assert gradient is not None
        ctx.call = plan, numbers
        varies = () if plan.is_derived else gradient.differentiable
        if originals:
            ctx.mark_dirty(tensors[0])
            return _save(ctx, gradient, originals, plan.forward(tensors, numbers, tensors[0]), varies)
        produced = plan.forward(tensors, numbers)
        if len(produced) > 1 or False in varies or gradient.saves_results:
            return _save(ctx, gradient, tensors, produced, varies)
        ctx.save_for_backward(*gradient.pick_inputs(tensors))  # the usual case, spared a tenth of its time
        return produced[0]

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
        planned: Plan | _Unplanned
        if any(needs) and not is_transforming() and are_plain((*tensors, *produced)):
            # Save what the direct route saves: a checkpoint may run a call under a mode and repeat it without.
            planned = plan_for(program, tensors, needs)
            assert planned.gradient
            extras = Evaluation(planned.gradient.extras, tensors, numbers, shapes, planned.site.device).whole()
            for value, buffer in zip(extras, planned.extras(planned.gradient), strict=True):
                produced.append(pack(value, buffer) if buffer.packed else value.expand(buffer.shape))
        else:
            dtypes = [tensor.dtype for tensor in tensors]
            planned = _Unplanned(gradient_of(code, program.dtypes, needs), shapes, dtypes, domain, program.is_derived)
        assert planned.gradient
        ctx.call = planned, numbers
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)
        ctx.varies = gradient_of(code, program.dtypes, (True,) * len(tensors)).differentiable  # any may have a tangent
        return _save(ctx, planned.gradient, tensors, produced, ctx.varies)

    backward = staticmethod(_backward)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        (call, numbers), (code, domain, targets) = ctx.call, ctx.for_tangents
        code = tangent_code(code, tuple(None if t is None else t.dtype for t in tangents))
        tensors: list[Any] = [*map(primal, ctx.saved_tensors), *tangents]
        values = _summed_to(code, domain, targets, tensors, numbers, call.shapes, tensors[0].device)
        results = [_own(value) if varies else None for value, varies in zip(values, ctx.varies, strict=True)]
        return (*results, _anchor(values[0])) if call.gradient.has_bits else tuple(results)


def _own(tangent: Tensor) -> Tensor:
    """A tangent may be written to, so it must be no broadcast and no input."""
    return tangent.clone() if 0 in tangent.stride() or torch.compiler.is_compiling() else tangent


_apply_direct, _apply_dispatched = applier(Fused), dispatched_applier(DispatchedFused)


def run_directly(plan: Plan, tensors: Sequence[Any], numbers: Sequence[Any]) -> Sequence[Tensor]:
    """The results, perhaps with more after them."""
    if plan.gradient is None:
        return plan.forward(tensors, numbers)
    results = _apply_direct((plan, numbers, None), *tensors)
    results = results if type(results) is tuple else (results,)
    if SCOPES:
        note(plan, tensors, numbers, results)
    return results


def run_into(program: Program, tensors: Sequence[Tensor], numbers: Sequence[Any], out: Tensor) -> None:
    """Write a program's one result into `out`. Where a gradient is needed, `out` is the first input."""
    plan = plan_for(program, tensors, needs_of(tensors), out)
    if plan.gradient:
        originals = [out.clone(), *tensors[1:]] if 0 in plan.gradient.saved else tensors
        _apply_direct((plan, numbers, originals), *tensors)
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
