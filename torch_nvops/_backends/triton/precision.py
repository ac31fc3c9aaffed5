"""Where a cheaper float32 kernel may stand in for an operation's own.

A 16-bit result hides the last bits of the values that it is made from, unless a step magnifies them.
So what each value *needs* is worked out backwards from the results. In bfloat16:

    exp(x) * y      a product keeps a relative error as it is, so `exp` takes its short kernel
    exp(x) - y      a difference may cancel, so `exp` takes its own
"""

from enum import IntEnum

import torch

from ..._ir.dtypes import HALVES
from ..._ir.graph import Code, Instruction
from ..._ir.op import Kind, Op
from ..._ops.activations import tanh, tanh_slope
from ..._ops.arithmetic import add, div, mul, neg, sub
from ..._ops.casts import convert
from ..._ops.reductions import sum_over
from ..._ops.rows import row_max, row_sum
from ..._ops.selection import maximum, where
from ..._ops.unary import exp, recip


class _Needs(IntEnum):
    """How accurate a value must be."""

    SHORT = 0  # a tenth of a 16-bit ulp: it meets only products before it is rounded to 16 bits
    NEAR = 1  # a few roundings of float32, as a row's sum has anyway: it also meets sums, as in softmax
    EXACT = 2


_KEEP_RELATIVE_ERROR = (mul, div, neg, where, convert, sum_over)
_CONTINUOUS = (add, sub, maximum, recip, exp, tanh, tanh_slope, row_sum, row_max)
_SHORT_IS_NEAR = (div, recip, exp, tanh)  # their short kernels are that good


def shortened(code: Code, dtypes: tuple[torch.dtype, ...]) -> set[int]:
    """The positions that may take a short kernel. `dtypes` are those that the results are stored in."""
    reduces = any(each.op.kind is Kind.REDUCTION or _follows_a_sum(code, each) for each in code.instructions)
    needs = _needs_of_results(code, dtypes, reduces)
    found = set()
    for position in reversed(range(len(code.instructions))):
        op, operands, dtype, *_ = code.instructions[position]
        if dtype in HALVES:  # it is rounded here, so its operand needs no more
            continue
        needed = needs[position] if dtype.is_floating_point else _Needs.EXACT
        offered = _Needs.NEAR if op in _SHORT_IS_NEAR else _Needs.SHORT
        has_torchs_bits = code.is_exact and op.is_exact
        if dtype == torch.float32 and needed <= offered and not has_torchs_bits:
            found.add(position)
        for operand in operands:
            needs[operand] = max(needs[operand], _needs_of_operands(op, needed, reduces))
    return found


def _follows_a_sum(code: Code, each: Instruction) -> bool:
    """Whether it is exp(x − m), with one m a row. So is a softmax made again from its saved sums, to their rounding."""
    if each.op is not exp or each.width == 1:
        return False
    exponent = code.instructions[each.operands[0]]
    return exponent.op is sub and code.instructions[exponent.operands[1]].width == 1


def _needs_of_results(code: Code, dtypes: tuple[torch.dtype, ...], reduces: bool) -> list[_Needs]:
    """By position."""
    needs = [_Needs.SHORT] * len(code.instructions)
    used = {operand for each in code.instructions for operand in each.operands}
    for result, dtype in zip(code.results, dtypes, strict=True):
        # A statistic that is saved for backward must not change the bits of the other results.
        is_statistic = reduces and result in used and code.instructions[result].width == 1
        if dtype not in HALVES:
            needs[result] = _Needs.NEAR if is_statistic else _Needs.EXACT
    return needs


def _needs_of_operands(op: Op, of_result: _Needs, reduces: bool) -> _Needs:
    if op in _KEEP_RELATIVE_ERROR:
        return of_result
    if reduces and op in _CONTINUOUS:
        return max(of_result, _Needs.NEAR)
    return _Needs.EXACT


def is_short_quotient(code: Code, position: int) -> bool:
    """Whether this step divides a row of 16-bit values by one number, and is rounded to 16 bits again."""
    instructions = code.instructions
    op, operands, dtype, *_ = instructions[position]
    if op is not div or dtype != torch.float32 or position in code.results:
        return False
    dividend, divisor = (instructions[operand] for operand in operands)
    is_widened = dividend.op is convert and instructions[dividend.operands[0]].dtype in HALVES
    is_narrowed = all(each.dtype in HALVES for each in instructions if position in each.operands)
    return is_widened and is_narrowed and dividend.width > 1 and divisor.width == 1
