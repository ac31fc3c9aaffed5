"""Everything about a call that its code and its tensors' geometry decide, worked out once."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends import backend_for, forced_backend
from .._backends.eager import pointwise as eager
from .._backends.task import Buffer, Runner, Task
from .._compat import escapes_matcher, is_direct, matcher
from .._ir.derivatives import Gradient, gradient_of
from .._ir.graph import Code, Graph
from .._ir.lowering import lower
from .._ir.op import TENSOR
from .._ir.program import Program
from .._ir.shapes import dense
from .._ops.casts import convert
from .layouts import Domain, results_of
from .planning import Geometry, buffer_of, geometry, plan_cache, saved_buffer

Needs = tuple[bool, ...] | None  # marks the inputs that want a gradient
ANCHOR = Buffer(torch.float32, (0,), (1,))  # see `autograd._anchor`
_RESULT_GAINS = 0.75  # a saved result must not be overwritten, so it has to keep clearly less than the inputs


class Site(NamedTuple):
    """What a call shares with all of its derivatives."""

    device: torch.device
    backend: str
    domain: Domain


class Plan:
    """Runs code on `inputs`, which are by slot. A backward pass is a plan too, and so can be differentiated in turn."""

    def __init__(
        self,
        code: Code,
        site: Site,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        needs: Needs,
        *,
        may_save_results: bool = True,
        is_derived: bool = False,
    ) -> None:
        self.code, self.site, self.inputs, self.outputs, self.is_derived = code, site, inputs, outputs, is_derived
        self.shapes = [buffer.shape for buffer in inputs]
        self.gradient = self._smallest_gradient(needs, may_save_results) if needs else None
        self._backward_plans: dict[Any, tuple[Plan | None, list[int | None]]] = {}

    @cached_property
    def forward(self) -> Runner:
        """Gives the results, then the gradient's extras."""
        (device, backend, domain), gradient = self.site, self.gradient
        code = (gradient.forward if gradient else self.code).unmarked
        outputs = [*self.outputs, *(self.extras(gradient) if gradient else ())]
        if 0 in domain.shape:
            return lambda _, __, *given: [*given, *(each.allocate(device).zero_() for each in outputs[len(given) :])]
        inputs = {slot: self.inputs[slot] for slot in code.slots}
        task = Task(code, device, domain.shape, domain.order, inputs, outputs, self.shapes)
        if backend == "eager" or (
            not code.by_rows and any(each.op.name in ("uniform", "normal") for each in code.instructions)
        ):
            return eager.prepare(task)
        from .._backends.triton import pointwise, rows  # Triton is slow to import, and may not be installed

        return rows.prepare(task) or eager.prepare(task) if code.by_rows else pointwise.prepare(task)

    def extras(self, gradient: Gradient) -> list[Buffer]:
        shape, order = self.site.domain
        return [Buffer(dtype, shape, dense(shape, order), packed=gradient.has_bits) for dtype in gradient.extra_dtypes]

    def backward_slots(self, gradient: Gradient) -> list[Buffer]:
        return [*self.inputs, *self.outputs, *self.outputs, *self.extras(gradient), *[ANCHOR] * gradient.has_bits]

    def saved_bytes(self, gradient: Gradient) -> int:
        slots = self.backward_slots(gradient)
        return sum(slots[slot].nbytes for slot in gradient.saved)

    def _is_lone_on_the_cpu(self) -> bool:
        """A patched model, whose code is exact, is there to save memory."""
        is_eager = self.site.backend == "eager" and self.site.device.type == "cpu"
        return is_eager and len(self.inputs) == len(self.outputs) == 1 and not self.code.is_exact

    def _smallest_gradient(self, needs: tuple[bool, ...], may_save_results: bool) -> Gradient:
        code, dtypes = self.code, tuple(output.dtype for output in self.outputs)
        best = gradient_of(code, dtypes, needs, (), False, code.by_rows)
        if not code.by_rows and not self.is_derived:
            masked = min(best, gradient_of(code, dtypes, needs, (), True), key=self.saved_bytes)
            # On the CPU, bits take several passes. A lone activation keeps what torch's does, unless its input is lost.
            if masked.has_bits and self._is_lone_on_the_cpu():
                of_result = gradient_of(code, dtypes, needs, (0,))
                return of_result if 0 not in of_result.saved else best if may_save_results else masked
            best = masked
        if may_save_results and best.saved:
            results = [i for i, each in enumerate(self.outputs) if best.differentiable[i] and each.shape]  # no totals
            choices = [*((i,) for i in results), tuple(results)]
            other = min(
                (gradient_of(code, dtypes, needs, each, False, code.by_rows) for each in choices), key=self.saved_bytes
            )
            best = other if self.saved_bytes(other) < _RESULT_GAINS * self.saved_bytes(best) else best
        return best

    def backward(self, needs: Needs, *tensors: Geometry | None) -> tuple["Plan | None", list[int | None]]:
        """For backward's tensors, by slot: what to run, and where each input's gradient is then found.

        Each gradient is an index into `[*tensors, *results]`. So one that only passes through, as a residual's does, is
        not copied, and two equal ones are written once.
        """
        found = self._backward_plans.get(key := (needs, tensors))
        if found is None:
            if len(self._backward_plans) > 16:
                self._backward_plans.clear()
            found = self._backward_plans[key] = self._backward(needs, tensors)
        return found

    def _backward(self, needs: Needs, tensors: Sequence[Geometry | None]) -> tuple["Plan | None", list[int | None]]:
        gradient = self.gradient
        assert gradient is not None
        expected = zip(self.backward_slots(gradient), tensors, strict=True)
        inputs = [saved_buffer(buffer, self.site.device, at) for buffer, at in expected]
        present = tuple(at is not None for at in tensors[len(self.inputs) : gradient.first_output])
        code, slots = gradient.code(present, needs is None)
        places: list[int | None] = [None] * len(self.inputs)
        written: dict[tuple[int, Buffer], int] = {}
        for result, slot in zip(code.results, slots, strict=True):
            output, source = (
                self.site.domain.gradient_of(self.inputs[slot], self.code.by_rows),
                _passed_through(code, result),
            )
            is_whole = math.prod(output.shape) == math.prod(self.site.domain.shape) * code.instructions[result].width
            if source is not None and is_whole and inputs[source][:2] == output[:2]:
                places[slot] = source
            else:
                places[slot] = len(tensors) + written.setdefault((result, output), len(written))
        if not written:
            return None, places
        code = Graph(code.instructions).extract([result for result, _ in written])
        outputs = [output for _, output in written]
        return Plan(code, self.site, inputs, outputs, needs, may_save_results=False, is_derived=True), places


def _passed_through(code: Code, position: int) -> int | None:
    """The slot of the input that this value is, apart from being widened."""
    each = code.instructions[position]
    if each.op is convert:
        each = code.instructions[each.operands[0]]
    return each.detail if each.op is TENSOR else None


@plan_cache
def _cached_plan(program: Program, forced: str, needs: Needs, out: Geometry | None, *tensors: Geometry) -> Plan:
    device, inputs = tensors[0][-1], [*map(buffer_of, tensors)]
    code = lower(program, [each.shape for each in inputs])
    domain, outputs = results_of(program, inputs, code.widths)
    site = Site(device, backend_for(device, forced), domain)
    outputs = [buffer_of(out)] if out else outputs
    return Plan(code, site, inputs, outputs, needs, may_save_results=not out, is_derived=program.is_derived)


def plan_for(program: Program, tensors: Sequence[Any], needs: Needs = None, out: Tensor | None = None) -> Plan:
    return _cached_plan(
        program, forced_backend(), needs, out if out is None else geometry(out), *map(geometry, tensors)
    )


_requires_grad = attrgetter("requires_grad")


def needs_of(tensors: Sequence[Tensor]) -> Needs:
    needs = tuple(map(_requires_grad, tensors))
    return needs if True in needs and torch.is_grad_enabled() and not torch.is_inference_mode_enabled() else None


@plan_cache
def _recent_calls(program: Program, forced: str, grad_mode: bool) -> list[tuple[Callable[..., bool], Plan]]:
    return []


def direct_plan(program: Program, tensors: Sequence[Tensor]) -> Plan | None:
    """The call's plan, if it may take the direct route. A model repeats its calls, so recent ones are tried first."""
    recent = _recent_calls(program, forced_backend(), torch.is_grad_enabled())
    for matches, plan in recent:
        if matches(*tensors) and not escapes_matcher():
            for tensor in tensors:
                if tensor.data_ptr() & 15:
                    return plan_for(program, tensors, needs_of(tensors))
            return plan
    if not is_direct(tensors) or len({tensor.device for tensor in tensors}) > 1:
        return None
    plan = plan_for(program, tensors, needs_of(tensors))
    if not any(tensor.data_ptr() & 15 for tensor in tensors):
        recent[:] = (matcher(tensors), plan), *recent[:15]
    return plan
