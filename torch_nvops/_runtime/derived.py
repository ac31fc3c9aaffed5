"""Runs derived code on the dispatched route, where a transform, a mode or a compiler has to see it."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends import backend
from .._backends.eager.bits import unpack
from .._backends.eager.evaluation import by_formulas, fitted, source
from .._compat import is_legacy_batched
from .._ir.derivatives import Gradient
from .._ir.differentiation import tangent_code
from .._ir.dtypes import computed_in
from .._ir.frames import Frame
from .._ir.graph import Code
from .._ir.lowering import shape_in
from .._ir.op import Op
from .._ir.raising import raised
from .._ir.shapes import Shape
from .._ops.index import shaped
from .plan import Plan

# The operations that have a public operator, each with a call of it. `_api` fills this in.
PUBLIC: dict[Op, Callable[..., Tensor]] = {}


class Unplanned(NamedTuple):
    """What backward needs of a plan, for tensors that have no memory to plan for."""

    gradient: Gradient
    shapes: Sequence[Shape]
    dtypes: Sequence[torch.dtype]
    domain: Shape
    is_derived: bool


def _dispatch(
    code: Code,
    dtypes: tuple[torch.dtype, ...],
    tensors: Sequence[Any],
    numbers: Sequence[Any],
    shapes: Sequence[Shape],
    device: torch.device,
) -> Sequence[Tensor]:
    """The results, which torch can differentiate again. Each still has to be broadcast to the domain."""
    # Compilers fuse for themselves, an exported program may hold only public operators, and the vmap behind
    # `is_grads_batched` cannot batch an operator on lists. All three get the code step by step.
    if torch.compiler.is_compiling() or not code.slots or any(is_legacy_batched(tensors[slot]) for slot in code.slots):
        return by_formulas(code, tensors, numbers, shapes, device, PUBLIC)

    def leaf(at: int | Frame) -> Any:
        if isinstance(at, Frame):
            return shaped(at.shape(shapes), device)
        return source(code, code.instructions[at], tensors, numbers, shapes, device)

    program, of_tensors, of_numbers = raised(code, dtypes)
    return torch.ops.nvops._fused.default(program.text, [*map(leaf, of_tensors)], [*map(leaf, of_numbers)])


def _summed_to(code: Code, domain: Shape, targets: Sequence[tuple[Shape, torch.dtype]], *call: Any) -> list[Tensor]:
    """Runs derived code through the dispatcher, for results of these shapes and types."""
    if code.is_staged:  # it has made its own sums
        values = _dispatch(code, tuple(dtype for _, dtype in targets), *call)
        return [fitted(value, shape).to(dtype) for value, (shape, dtype) in zip(values, targets, strict=True)]
    wholes = [shape_in(domain, width) for width in code.widths]
    dtypes = tuple(
        dtype if tuple(shape) == whole else computed_in(dtype)
        for (shape, dtype), whole in zip(targets, wholes, strict=True)
    )
    values = _dispatch(code, dtypes, *call) if targets else ()
    return [
        value.expand(whole).sum_to_size(shape).to(dtype)
        for value, whole, (shape, dtype) in zip(values, wholes, targets, strict=True)
    ]


def dispatched_backward(
    call: Plan | Unplanned,
    tensors: list[Any],
    numbers: Sequence[Any],
    present: tuple[bool, ...],
    saved: Sequence[Tensor],
) -> list[Tensor | None]:
    gradient = call.gradient
    assert gradient is not None
    if isinstance(call, Plan):
        domain, dtypes = call.site.domain.shape, [each.dtype for each in call.inputs]
        for slot, buffer in enumerate(call.backward_slots(gradient)):
            if buffer.packed and tensors[slot] is not None:
                tensors[slot] = unpack(tensors[slot], buffer)
    else:
        domain, dtypes = call.domain, [*call.dtypes]
    code, slots = gradient.code(present, False)
    grad = tensors[len(gradient.needs) + present.index(True)]
    with backend(call.site.backend) if isinstance(call, Plan) else nullcontext():
        targets = [(call.shapes[slot], dtypes[slot]) for slot in slots]
        shapes = [*call.shapes, *(() if each is None else each.shape for each in tensors[len(call.shapes) :])]
        values = _summed_to(code, domain, targets, tensors, numbers, shapes, grad.device)
    results: list[Tensor | None] = [None] * len(gradient.needs)
    for slot, value in zip(slots, values, strict=True):
        if not code.slots:  # a constant, which a transform has to see as a gradient
            value = value + torch.zeros_like(grad, dtype=value.dtype).sum()
        if torch.is_grad_enabled() and saved and (gradient.has_bits or not value.requires_grad):
            tie = saved[-1] if gradient.has_bits or tensors[slot] is None else tensors[slot]
            value = value + tie.expand(0, *tie.shape).sum()  # as the anchor does on the direct route
        results[slot] = value
    return results


def dispatched_tangents(
    code: Code,
    domain: Shape,
    targets: Sequence[tuple[Shape, torch.dtype]],
    inputs: Sequence[Tensor],
    tangents: Sequence[Tensor | None],
    numbers: Sequence[Any],
) -> list[Tensor]:
    code = tangent_code(code, tuple(None if each is None else each.dtype for each in tangents))
    shapes = [each.shape for each in inputs]
    values = _summed_to(code, domain, targets, [*inputs, *tangents], numbers, shapes, inputs[0].device)
    # A tangent may be written to, so it must be no broadcast; nor an input, as one that is made step by step can be.
    return [each.clone() if 0 in each.stride() or torch.compiler.is_compiling() else each for each in values]
