"""Derivatives of a program's call, on both routes.

A first derivative of ordinary tensors is one launch. Anything more (a higher derivative, a tangent, a transform, a
compiler's trace) evaluates the same derived code with torch operations, which torch can take further.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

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
    forward_mode,
    hidden_from_dynamo,
    is_direct,
    is_transforming,
    one_transform_level,
    primal,
)
from .._ir.derivatives import Gradient, tangent_code
from .._ir.program import Program
from .plan import Plan, direct_plan, geometry, needs_of, plan_for
from .sharding import load_sharding_rules, run_sharded


def _anchor(beside: Tensor) -> Tensor:
    """An empty extra output, since bits have no history.

    It ties a gradient to the graph, so that differentiating it again gives zeros, as torch's relu does, not an error.
    """
    return beside.new_empty(0, dtype=torch.float32)


def _save(
    ctx: Any, gradient: Gradient, tensors: Sequence[Tensor], produced: list[Tensor], varies: Sequence[bool]
) -> tuple[Tensor, ...]:
    """Keep what backward reads. `produced` holds the results, then the bit masks; returns the Function's outputs."""
    count = len(gradient.dtypes)
    outputs, saved = produced[:count], [*gradient.pick_kept(tensors)]
    if gradient.bit_count:
        outputs.append(_anchor(produced[0]))
        saved += [*produced[count:], outputs[-1]]
    ctx.save_for_backward(*saved)
    if len(outputs) > 1:
        ctx.set_materialize_grads(False)
    if False in varies:
        ctx.mark_non_differentiable(*[output for output, flag in zip(outputs, varies, strict=False) if not flag])
    return tuple(outputs)


def _by_slot(gradient: Gradient, saved: Sequence[Tensor], grads: Sequence[Tensor | None]) -> list[Any]:
    tensors: list[Any] = [None] * len(gradient.needs)
    for slot, tensor in zip(gradient.kept, saved, strict=False):
        tensors[slot] = tensor
    if gradient.bit_count:
        return [*tensors, *grads[:-1], *[bits.contiguous() for bits in saved[len(gradient.kept) : -1]]]
    return [*tensors, *grads]


@hidden_from_dynamo
def _backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    plan, gradient, shapes, numbers = ctx.call
    saved = ctx.saved_tensors
    tensors = _by_slot(gradient, saved, grads)
    given = [grad for grad in grads[: len(gradient.dtypes)] if grad is not None]
    if not given:
        anchor = grads[-1] if gradient.bit_count else None
        wanted = zip(shapes, gradient.needs, strict=True)
        return None, *[anchor.new_zeros(shape) if needed and anchor is not None else None for shape, needed in wanted]
    if plan and not torch.is_grad_enabled() and not torch.compiler.is_compiling() and is_direct((*saved, *given)):
        run, places = plan.backward(*[tensor if tensor is None else geometry(tensor) for tensor in tensors])
        if run:
            tensors += run(tensors, numbers)
        return None, *[place if place is None else tensors[place] for place in places]

    tensors[gradient.first_bit :] = [unpack(bits, plan.bits) for bits in tensors[gradient.first_bit :]]
    code, slots = gradient.code(tuple(grad is not None for grad in grads[: len(gradient.dtypes)]))
    with backend(plan.backend) if plan else nullcontext():
        values = Evaluation(code, tensors, numbers, shapes, given[0].device, differentiable=True).whole()
    results: list[Tensor | None] = [None] * len(shapes)
    for slot, value in zip(slots, values, strict=True):
        if value.shape != given[0].shape:  # a constant
            value = value + torch.zeros_like(given[0], dtype=value.dtype)
        value = value.sum_to_size(shapes[slot])  # autograd casts it to the input's type
        if torch.is_grad_enabled() and saved and (gradient.bit_count or not value.requires_grad):
            tie = saved[-1] if gradient.bit_count or tensors[slot] is None else tensors[slot]
            value = value + tie.expand(0, *tie.shape).sum()  # the derivative of a step is zero, not an error
        results[slot] = value
    return None, *results


class Pointwise(torch.autograd.Function):
    """The direct route."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Plan, Sequence[Any], Sequence[Tensor] | None], *tensors: Tensor) -> Any:
        """In place, the call also brings `originals`: the inputs, with a copy of the first if backward reads it."""
        plan, numbers, originals = call
        gradient = plan.gradient
        assert gradient is not None
        ctx.call = plan, gradient, plan.shapes, numbers
        if originals:
            ctx.mark_dirty(tensors[0])
            return _save(ctx, gradient, originals, plan.forward(tensors, numbers, tensors[0]), gradient.differentiable)
        produced = plan.forward(tensors, numbers)
        if len(produced) > 1 or not gradient.differentiable[0]:
            return _save(ctx, gradient, tensors, produced, gradient.differentiable)
        ctx.save_for_backward(*gradient.pick_kept(tensors))  # the usual case, spared a tenth of its time
        return produced[0]

    backward = staticmethod(_backward)


class DispatchedPointwise(torch.autograd.Function):
    """The Autograd key of an operator."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Program, Sequence[Any], Any, Callable[[], Any]], *tensors: Tensor) -> Any:
        program, numbers, needs, proceed = call
        result = proceed()
        produced = [result] if isinstance(result, Tensor) else list(result)
        ctx.results = [(each.shape, each.dtype) for each in produced]
        plan, gradient, shapes = None, program.gradient(needs, False), [tensor.shape for tensor in tensors]
        if any(needs) and not is_transforming() and are_plain((*tensors, *produced)):
            # Keep what the direct route keeps: a checkpoint may run a call under a mode and repeat it without.
            plan = plan_for(program, tensors, needs)
            gradient = plan.gradient or gradient
            masks = Evaluation(gradient.bit_code, tensors, numbers, shapes, plan.device).whole()
            produced += [pack(mask, plan.bits) for mask in masks]
        ctx.call, ctx.program = (plan, gradient, shapes, numbers), program
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)
        ctx.varies = program.gradient((True,) * len(tensors), False).differentiable  # any input may have a tangent
        return _save(ctx, gradient, tensors, produced, ctx.varies)

    backward = staticmethod(_backward)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        _, gradient, shapes, numbers = ctx.call
        code = tangent_code(ctx.program.code, tuple(None if t is None else t.dtype for t in tangents))
        with forward_mode(True):  # autograd turns it off here, which would give an outer jvp a silent zero
            tensors: list[Any] = [*map(primal, ctx.saved_tensors), *tangents]
            values = Evaluation(code, tensors, numbers, shapes, tensors[0].device, differentiable=True).whole()
            results = [
                value.to(dtype).expand(shape).clone() if varies else None
                for value, (shape, dtype), varies in zip(values, ctx.results, ctx.varies, strict=True)
            ]
        return (*results, _anchor(values[0])) if gradient.bit_count else tuple(results)


_apply_direct, _apply_dispatched = applier(Pointwise), applier(DispatchedPointwise)


def run_directly(plan: Plan, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> Sequence[Tensor]:
    """The program's results, perhaps with more after them."""
    if plan.gradient is None:
        return plan.forward(tensors, numbers)
    results = _apply_direct((plan, numbers, None), *tensors)
    return results if type(results) is tuple else (results,)


def run_into(program: Program, tensors: Sequence[Tensor], numbers: Sequence[Any], out: Tensor) -> None:
    """Write a program's one result into `out`. Where a gradient is needed, `out` is the first input."""
    needs = needs_of(tensors)
    plan = plan_for(program, tensors, needs, out)
    if plan.gradient:
        _apply_direct((plan, numbers, [out.clone(), *tensors[1:]] if 0 in plan.gradient.kept else tensors), *tensors)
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
        return run_sharded(program, tensors, numbers)
    needs = needs_of(tensors) or (False,) * len(tensors)
    with one_transform_level():
        return _apply_dispatched((program, numbers, needs, below_autograd(op, *args)), *tensors)
