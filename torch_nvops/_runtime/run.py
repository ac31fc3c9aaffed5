"""Sends a fused program down the direct or the dispatched route."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from torch import Tensor

from .._compat import is_watched
from .._ir.graph import reachable
from .._ir.op import OPS, TENSOR
from .._ir.program import Program, Step
from .autograd import run_directly
from .lookup import direct_plan
from .operators import FUSED, on_one_device
from .sharding import load_sharding_rules, on_dtensors


def _passes_gradients(step: Step) -> bool:
    return step.type.dtype.is_floating_point and step.op.reads_first and step.op is not OPS["detach"]


@lru_cache(maxsize=2048)
def slots_without_gradient(program: Program) -> tuple[int, ...]:
    """The floating-point tensors that it reads only through `detach`, a comparison, or for their shape.

    They must not become inputs of the autograd node. Backward would enter their graphs, free those, and might leave
    zeros where torch leaves None.
    """
    steps = program.steps
    reached = reachable([step.operands if _passes_gradients(step) else () for step in steps], program.results)
    tensors = [position for position, step in enumerate(steps) if step.op is TENSOR]
    return tuple(
        slot
        for slot, position in enumerate(tensors)
        if position not in reached and steps[position].type.dtype.is_floating_point
    )


def run_as_operator(program: Program, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> Sequence[Tensor]:
    if load_sharding_rules(tensors):
        return on_dtensors.run(program, on_one_device(tensors), numbers)
    return FUSED(program.text, list(tensors), list(numbers))


def run(program: Program, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> Sequence[Tensor]:
    """The program's results, perhaps with more after them."""
    if cut_off := slots_without_gradient(program):
        tensors = [tensor.detach() if slot in cut_off else tensor for slot, tensor in enumerate(tensors)]
    plan = None if is_watched() else direct_plan(program, tensors)
    return run_directly(plan, tensors, numbers) if plan else run_as_operator(program, tensors, numbers)
