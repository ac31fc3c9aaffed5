"""Everything about a call that its program and its tensors' geometry decide, worked out once."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from .._backends import forced_backend, uses_triton
from .._backends.eager import pointwise as eager
from .._backends.task import Buffer, Runner, Task
from .._compat import escapes_matcher, is_direct, matcher
from .._ir.derivatives import Gradient
from .._ir.graph import Code, Graph
from .._ir.program import Program
from .._ir.shapes import Shape, Strides, broadcast, dense, memory_order, result_strides

Geometry = tuple[torch.dtype, Shape, Strides, bool, torch.device]  # a Buffer's fields, then the device


def geometry(tensor: Tensor) -> Geometry:
    return tensor.dtype, tensor.shape, tensor.stride(), not tensor.data_ptr() & 15, tensor.device


def _buffer(at: Geometry) -> Buffer:
    return Buffer(at[0], tuple(at[1]), at[2], at[3])


def _results(program: Program, inputs: Sequence[Buffer]) -> list[Buffer]:
    """Shapes and strides, step by step as torch would give them."""
    layouts: list[tuple[Shape, Strides] | None] = []
    unread = iter(inputs)
    for step in program.steps:
        operands = step.operands[:1] if step.name in ("keep", "dropout") else step.operands
        known = [layout for operand in operands if (layout := layouts[operand])]
        if step.name == "tensor":
            layouts.append(next(unread)[1:3])
        elif known:
            shape = broadcast(shape for shape, _ in known)
            layouts.append((shape, dense(shape) if step.name == "contiguous" else result_strides(shape, known)))
        else:
            layouts.append(None)
    return [Buffer(dtype, *(layouts[r] or ((), ()))) for r, dtype in zip(program.results, program.dtypes, strict=True)]


class Plan:
    """A program's results all have one shape. `needs` marks the inputs that want a gradient, and may be None."""

    def __init__(
        self,
        program: Program,
        forced: str | None,
        needs: tuple[bool, ...] | None,
        out: Geometry | None,
        *tensors: Geometry,
    ) -> None:
        self.device = tensors[0][-1]
        self.backend = "triton" if uses_triton(self.device, forced) else "eager"
        inputs = [*map(_buffer, tensors)]
        self.shapes = [buffer.shape for buffer in inputs]
        results = _results(program, inputs)
        self.shape, self._order = results[0].shape, memory_order(results[0].strides)
        self.bits = Buffer(torch.bool, self.shape, dense(self.shape, self._order), packed=True)
        self._program = program
        if out is not None:
            results[0] = _buffer(out)
        self.gradient = self._smaller_gradient(program, needs, inputs) if needs else None
        code = self.gradient.forward_with_bits if self.gradient else program.code
        masks = [self.bits] * (self.gradient.bit_count if self.gradient else 0)
        self._forward_task = code, dict(enumerate(inputs)), [*results, *masks]
        self.backward = lru_cache(maxsize=16)(self._backward)

    @cached_property
    def forward(self) -> Runner:
        """Gives the results, then the bit masks."""
        return self._prepare(*self._forward_task)

    def _smaller_gradient(self, program: Program, needs: tuple[bool, ...], inputs: list[Buffer]) -> Gradient:
        def kept_bits(gradient: Gradient) -> int:
            kept = sum(math.prod(inputs[slot].shape) * inputs[slot].dtype.itemsize for slot in gradient.kept)
            return 8 * kept + gradient.bit_count * math.prod(self.shape)

        return min(program.gradient(needs, False), program.gradient(needs, True), key=kept_bits)

    def _prepare(self, code: Code, inputs: dict[int, Buffer], outputs: list[Buffer]) -> Runner:
        device = self.device
        if 0 in self.shape:
            return lambda _, __, *given: [
                *given,
                *(output.allocate(device).zero_() for output in outputs[len(given) :]),
            ]
        task = Task(
            code, device, self.shape, self._order, {slot: inputs[slot] for slot in code.slots()}, outputs, self.shapes
        )
        if self.backend == "eager":
            return eager.prepare(task)
        from .._backends.triton import (
            pointwise as triton_pointwise,  # Triton is slow to import, and may not be installed
        )

        return triton_pointwise.prepare(task)

    def _backward(self, *tensors: Geometry | None) -> tuple[Runner | None, list[int | None]]:
        """For the backward code's tensors, by slot: what to run, and where each input's gradient is then found.

        The places count through those tensors and on through the runner's results. So a gradient that only passes
        through, as a residual's does, is not copied, and two equal ones are written once.
        """
        gradient = self.gradient
        assert gradient is not None
        dtypes = (*self._program.input_dtypes, *gradient.dtypes)
        self._check(tensors, dtypes)
        inputs = {slot: _buffer(at) if slot < len(dtypes) else self.bits for slot, at in enumerate(tensors) if at}
        code, slots = gradient.code(tuple(at is not None for at in tensors[len(self.shapes) : len(dtypes)]))
        if self._program.halved_along is not None and len(slots) == 2:
            return self._into_halves(code, inputs, self._program.halved_along), [len(tensors), len(tensors) + 1]
        places: list[int | None] = [None] * len(self.shapes)
        written: dict[tuple[int, Buffer], int] = {}
        for result, slot in zip(code.results, slots, strict=True):
            shape = self.shapes[slot]
            lacking = len(self.shape) - len(shape)
            output = Buffer(dtypes[slot], shape, dense(shape, [d - lacking for d in self._order if d >= lacking]))
            source = _passed_through(code, result)
            if source is not None and inputs[source][:2] == output[:2]:
                places[slot] = source
            else:
                places[slot] = len(tensors) + written.setdefault((result, output), len(written))
        if not written:
            return None, places
        code = Graph(code.instructions).extract([result for result, _ in written])
        return self._prepare(code, inputs, [output for _, output in written]), places

    def _check(self, tensors: Sequence[Geometry | None], dtypes: Sequence[torch.dtype]) -> None:
        """An unpack hook or `module.half()` can change a saved tensor, which the kernel would then misread."""
        shapes = [*self.shapes, *[self.shape] * (len(dtypes) - len(self.shapes))]
        for slot, at in enumerate(tensors):
            dtype, shape = (dtypes[slot], shapes[slot]) if slot < len(dtypes) else self.bits.stored[:2]
            if at and (at[0], at[1], at[-1]) != (dtype, shape, self.device):
                raise RuntimeError(
                    f"nvops: a tensor saved for backward was {dtype} of shape {shape} on {self.device}, "
                    f"but came back as {at[0]} of shape {tuple(at[1])} on {at[-1]}"
                )

    def _into_halves(self, code: Code, inputs: dict[int, Buffer], dim: int) -> Runner:
        """Writes the two gradients side by side."""
        dtype, shape = self._program.input_dtypes[0], [*self.shape]
        shape[dim] *= 2
        whole = Buffer(dtype, tuple(shape), dense(tuple(shape), self._order))
        first = whole._replace(shape=self.shape)
        second = first._replace(aligned=self.shape[dim] * whole.strides[dim] * dtype.itemsize % 16 == 0)
        run, allocate = self._prepare(code, inputs, [first, second]), whole.allocator(self.device)
        return lambda tensors, numbers, *_: run(tensors, numbers, *allocate().chunk(2, dim))


def _passed_through(code: Code, position: int) -> int | None:
    """The slot of the input that this value is, apart from being widened."""
    name, operands, _, detail = code.instructions[position]
    if name == "convert":
        name, _, _, detail = code.instructions[operands[0]]
    return detail if name == "input" else None


_cached_plan = lru_cache(maxsize=4096)(Plan)


def plan_for(
    program: Program, tensors: Sequence[Any], needs: tuple[bool, ...] | None = None, out: Tensor | None = None
) -> Plan:
    return _cached_plan(
        program, forced_backend(), needs, out if out is None else geometry(out), *map(geometry, tensors)
    )


_requires_grad = attrgetter("requires_grad")


def needs_of(tensors: Sequence[Tensor]) -> tuple[bool, ...] | None:
    needs = tuple(map(_requires_grad, tensors))
    return needs if True in needs and torch.is_grad_enabled() and not torch.is_inference_mode_enabled() else None


@lru_cache(maxsize=1024)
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


def forget_plans() -> None:
    _cached_plan.cache_clear()
    _recent_calls.cache_clear()
