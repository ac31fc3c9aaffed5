"""How torch's kernels treat a scalar on the CPU: a Python number, or a tensor there without dimensions.

`rounding="torch"` promises torch's own bits, and those depend on the device. With `x` in bfloat16:

    x + 0.1     The CPU rounds 0.1 to bfloat16 first. A GPU keeps it in float32.
    x / 30.0    The CPU divides. A GPU multiplies by 1 / 30, which the host works out in float64.

A scalar that is already on the GPU is a tensor like any other, and is rounded to the result's type.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import compress
from typing import TYPE_CHECKING

from .dtypes import NUMBER_TYPES, Weight
from .graph import reachable
from .op import NUMBER, OPS, TENSOR

if TYPE_CHECKING:
    from .program import Program, Step

ON_CPU = "cpu"  # the detail of a tensor that lies on the CPU, in a program that runs on a GPU


def is_on_cpu(steps: Sequence[Step], position: int) -> bool:
    """Whether torch would hold this value on the CPU, in a program that runs on a GPU."""
    if steps[position].type.weight == Weight.TENSOR:
        return False
    sources = reachable([step.operands for step in steps], [position])
    return all(steps[source].detail == ON_CPU for source in sources if steps[source].op is TENSOR)


def kept_wide(program: Program, step: Step) -> list[bool]:
    """For each operand, whether torch uses it in float32 where it rounds the others to 16 bits."""
    weights = [program.steps[operand].type.weight for operand in step.operands]
    is_number = [weight == Weight.NUMBER for weight in weights]
    on_cpu = [is_on_cpu(program.steps, operand) for operand in step.operands]

    if program.rounding == "torch on the CPU" or all(on_cpu):
        rule = step.op.scalars_on_cpu
        # The CPU's kernels look for a scalar tensor only in the second place.
        scalars = [is_number[i] or (i == 1 and weight == Weight.ZERO_DIM) for i, weight in enumerate(weights)]
    else:
        rule = step.op.scalars_on_gpu
        scalars = on_cpu

    if rule == "rounded":
        return [False] * len(weights)
    return scalars if rule == "kept" else is_number


def as_on_gpu(steps: Sequence[Step], on_cpu: Sequence[bool]) -> tuple[list[Step], list[int]]:
    """The steps as a GPU takes them, and the slots of the numbers that must be replaced by their `reciprocal`.

    `on_cpu` marks the call's tensors that lie on the CPU.
    """
    steps = list(steps)
    tensor_positions = [position for position, step in enumerate(steps) if step.op is TENSOR]
    number_positions = [position for position, step in enumerate(steps) if step.op is NUMBER]
    for position in compress(tensor_positions, on_cpu):
        steps[position] = steps[position]._replace(detail=ON_CPU)

    inverted = []
    for position, step in enumerate(steps):
        if step.op is not OPS["div"]:
            continue
        dividend, divisor = step.operands
        if is_on_cpu(steps, dividend) or not is_on_cpu(steps, divisor):
            continue
        if steps[divisor].op is NUMBER:  # each use of a number is a step of its own, so no other reads this one
            inverted.append(number_positions.index(divisor))
            steps[divisor] = steps[divisor]._replace(type=NUMBER_TYPES[float])
            steps[position] = step._replace(op=OPS["mul"])
        else:
            steps[position] = step._replace(op=OPS["times_reciprocal"])
    return steps, inverted


def reciprocal(number: float) -> float:
    return 1 / number if number else math.copysign(math.inf, number)
