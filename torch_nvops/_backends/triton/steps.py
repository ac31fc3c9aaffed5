"""Code as the steps that a kernel unrolls."""

import pkgutil
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from ... import triton_kernels
from ..._ir.dtypes import HALVES
from ..._ir.graph import Code, Instruction
from ..._ir.op import BITS, CONSTANT, NUMBER, OPS, TENSOR, Kind
from ..._ops.arithmetic import div, mul, neg
from ..._ops.casts import convert
from ..._ops.selection import where
from ...triton_kernels.steps import Step
from .launch import TRITON_TYPES

# The Triton functions that the records name. A wrong name fails here, at import.
KERNELS: dict[str, Any] = {
    name: pkgutil.resolve_name(f"{triton_kernels.__name__}.{name}")
    for op in OPS.values()
    for name in (op.kernel, op.short_kernel)
    if name
}
_KEEP_RELATIVE_ERROR = (mul, div, neg, where, convert)


class Unrolled(NamedTuple):
    reads: list[Instruction]  # tensors, bit masks and random draws
    numbers: list[Instruction]  # constants too: as arguments they cost nothing, and need no case of their own
    steps: tuple[Step, ...]
    results: tuple[int, ...]


def _needs_float32(code: Code, dtypes: tuple[torch.dtype, ...]) -> set[int]:
    """The positions whose last bits can show. The others only meet products before they are rounded to 16 bits."""
    exact = {result for result, dtype in zip(code.results, dtypes, strict=True) if dtype not in HALVES}
    for position, (op, operands, dtype, *_) in reversed(list(enumerate(code.instructions))):
        if dtype not in HALVES and (position in exact or op not in _KEEP_RELATIVE_ERROR):
            exact.update(operands)
    return exact


def kernels_of(code: Code, dtypes: tuple[torch.dtype, ...]) -> dict[int, Any]:
    """The Triton function for each position that has one. `dtypes` are those that the results are stored in."""
    exact, chosen = _needs_float32(code, dtypes), {}
    for position, (op, _, dtype, *_) in enumerate(code.instructions):
        may_be_short = dtype == torch.float32 and position not in exact and not (code.is_exact and op.is_exact)
        if name := (may_be_short and op.short_kernel) or op.kernel:
            chosen[position] = KERNELS[name]
    return chosen


@lru_cache(maxsize=1024)
def unroll(code: Code, dtypes: tuple[torch.dtype, ...]) -> Unrolled:
    """For elementwise code."""
    instructions, kernels = code.instructions, kernels_of(code, dtypes)
    draws = [p for p, each in enumerate(instructions) if each.op.kind is Kind.RANDOM]
    seeds = {instructions[p].operands[0] for p in draws}
    reads = [p for p, each in enumerate(instructions) if (each.op in (TENSOR, BITS) and p not in seeds) or p in draws]
    numbers = [p for p, each in enumerate(instructions) if each.op in (NUMBER, CONSTANT)]
    place = {position: i for i, position in enumerate(reads + numbers)}
    steps: list[Step] = []
    for position, kernel in kernels.items():
        op, operands, dtype, *_ = instructions[position]
        assert not op.kind.is_by_rows
        if position in draws:
            operands = (position, *operands[1:])  # the kernel reads its random bits as if they were a tensor
        steps.append(Step(kernel, tuple(place[operand] for operand in operands), TRITON_TYPES[dtype]))
        place[position] = len(reads) + len(numbers) + len(steps) - 1
    return Unrolled(
        [instructions[p] for p in reads],
        [instructions[p] for p in numbers],
        tuple(steps),
        tuple(place[result] for result in code.results),
    )
