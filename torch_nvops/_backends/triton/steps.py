"""A program's code as steps of the pointwise kernel."""

from functools import lru_cache
from typing import NamedTuple

import torch

from ..._ir.dtypes import HALVES
from ..._ir.graph import Code, Instruction
from ...triton_kernels import activations, arithmetic, short, unary
from ...triton_kernels.steps import Step
from .launch import TRITON_TYPES

_FORMULAS = vars(activations) | vars(unary) | vars(arithmetic)
_SHORT_FORMULAS = vars(short) | {"div": arithmetic.short_div}
_KEEP_RELATIVE_ERROR = ("mul", "div", "neg", "where", "convert")


class Unrolled(NamedTuple):
    reads: list[Instruction]  # tensors, bit masks and dropout masks
    numbers: list[Instruction]  # constants too: as arguments they cost nothing, and need no case of their own
    steps: tuple[Step, ...]
    results: tuple[int, ...]


def _needs_float32(code: Code, dtypes: tuple[torch.dtype, ...]) -> set[int]:
    """The positions whose last bits can show. The others only meet products before they are rounded to 16 bits."""
    exact = {result for result, dtype in zip(code.results, dtypes, strict=True) if dtype not in HALVES}
    for position, (name, operands, dtype, _) in reversed(list(enumerate(code.instructions))):
        if dtype not in HALVES and (position in exact or name not in _KEEP_RELATIVE_ERROR):
            exact.update(operands)
    return exact


@lru_cache(maxsize=1024)
def unroll(code: Code, dtypes: tuple[torch.dtype, ...]) -> Unrolled:
    """`dtypes` are those that the results are stored in."""
    instructions = code.instructions
    seeds = {each.operands[0] for each in instructions if each.name == "keep"}
    reads = [p for p, each in enumerate(instructions) if each.name in ("input", "bits", "keep") and p not in seeds]
    numbers = [p for p, each in enumerate(instructions) if each.name in ("number", "constant")]
    place = {position: i for i, position in enumerate(reads + numbers)}
    exact = _needs_float32(code, dtypes)
    steps: list[Step] = []
    for position, (name, operands, dtype, _) in enumerate(instructions):
        if not operands:
            continue
        if name == "keep":
            operands = (position, operands[1])  # the kernel reads its random bits as if they were a tensor
        may_be_short = dtype == torch.float32 and position not in exact and name in _SHORT_FORMULAS
        formula = (_SHORT_FORMULAS if may_be_short else _FORMULAS)[name]
        steps.append(Step(formula, tuple(place[operand] for operand in operands), TRITON_TYPES[dtype]))
        place[position] = len(reads) + len(numbers) + len(steps) - 1
    return Unrolled(
        [instructions[p] for p in reads],
        [instructions[p] for p in numbers],
        tuple(steps),
        tuple(place[result] for result in code.results),
    )
