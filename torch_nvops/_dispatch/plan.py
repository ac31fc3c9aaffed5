"""Everything about a call that its program and its tensors' geometry decide, worked out once."""

import math
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor

from .._backends import eager, forced_backend, uses_triton
from .._backends.strides import Shape, Strides, broadcast, dense, memory_order, result_strides
from .._backends.task import Buffer, Runner, Task
from .._program.derivatives import Gradient
from .._program.graph import Code, Graph
from .._program.program import Program

Geometry = tuple[Shape, Strides, bool, torch.device]  # with whether the data is aligned to 16 bytes


def geometry(tensor: Tensor) -> Geometry:
    return tensor.shape, tensor.stride(), not tensor.data_ptr() & 15, tensor.device


def _buffer(dtype: torch.dtype, at: Geometry) -> Buffer:
    return Buffer(dtype, tuple(at[0]), at[1], at[2])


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
            layouts.append((shape, result_strides(shape, known)))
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
        self.device = tensors[0][3]
        self._triton = uses_triton(self.device, forced)
        inputs = [_buffer(dtype, at) for dtype, at in zip(program.input_dtypes, tensors, strict=True)]
        self.shapes = [buffer.shape for buffer in inputs]
        results = _results(program, inputs)
        self.shape, self._order = results[0].shape, memory_order(results[0].strides)
        self.bits = Buffer(torch.bool, self.shape, dense(self.shape, self._order), packed=True)
        self._input_dtypes = program.input_dtypes
        if out is not None:
            results[0] = _buffer(results[0].dtype, out)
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
            return lambda _, __, out: [
                b.allocate(device).zero_() if i or out is None else out for i, b in enumerate(outputs)
            ]
        task = Task(
            code, device, self.shape, self._order, {slot: inputs[slot] for slot in code.slots()}, outputs, self.shapes
        )
        if not self._triton:
            return eager.prepare(task)
        from .._backends import triton_pointwise  # Triton is slow to import, and may not be installed

        return triton_pointwise.prepare(task)

    def _backward(self, *tensors: Geometry | None) -> tuple[Runner | None, list[int | None]]:
        """For the backward code's tensors, by slot: what to run, and where each input's gradient is then found.

        The places count through those tensors and on through the runner's results. So a gradient that only passes
        through, as a residual's does, is not copied, and two equal ones are written once.
        """
        gradient = self.gradient
        assert gradient is not None
        dtypes = (*self._input_dtypes, *gradient.dtypes)
        inputs = {
            slot: _buffer(dtypes[slot], at) if slot < len(dtypes) else self.bits
            for slot, at in enumerate(tensors)
            if at
        }
        code, slots = gradient.code(tuple(at is not None for at in tensors[len(self.shapes) : len(dtypes)]))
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
