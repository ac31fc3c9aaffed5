"""Sends a fused program down the direct or the dispatched route."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._compat import is_watched
from .._ir.program import Program
from .autograd import run_directly
from .lookup import direct_plan
from .operators import FUSED, on_one_device
from .sharding import load_sharding_rules, on_dtensors


def run(program: Program, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> Sequence[Tensor]:
    """The program's results, perhaps with more after them."""
    if not is_watched() and (plan := direct_plan(program, tensors)):
        return run_directly(plan, tensors, numbers)
    if load_sharding_rules(tensors):
        return on_dtensors.run(program, on_one_device(tensors), numbers)
    return FUSED(program.text, list(tensors), list(numbers))
