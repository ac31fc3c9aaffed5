"""Where a cheaper float32 kernel may stand in for an operation's own, because a 16-bit result will not show it."""

from enum import IntEnum

import torch

from ..._ir.dtypes import HALVES
from ..._ir.graph import Code
from ..._ir.op import Kind
from ..._ops.activations import tanh, tanh_slope
from ..._ops.arithmetic import add, div, mul, neg, sub
from ..._ops.casts import convert
from ..._ops.rows import row_max, row_sum
from ..._ops.selection import maximum, where
from ..._ops.unary import exp, recip


class _Needs(IntEnum):
    SHORT = 0  # a tenth of a 16-bit ulp: it meets only products before it is rounded to 16 bits
    NEAR = 1  # a few roundings of float32, as the sum of a row has anyway: it also meets sums, as in softmax
    EXACT = 2


_KEEP_RELATIVE_ERROR = (mul, div, neg, where, convert)
_CONTINUOUS = (add, sub, maximum, recip, exp, tanh, tanh_slope, row_sum, row_max)
_NEAR = (div, recip, exp, tanh)  # their short kernels are that good


def shortened(code: Code, dtypes: tuple[torch.dtype, ...]) -> set[int]:
    """The positions that may take a short kernel. `dtypes` are those that the results are stored in."""
    instructions = code.instructions
    reduces = any(each.op.kind is Kind.REDUCTION for each in instructions)
    # A statistic that is saved for backward must not change the bits of the other results.
    statistics = {o for each in instructions for o in each.operands if reduces and instructions[o].width == 1}
    needs, found = [_Needs.SHORT] * len(instructions), set()
    for result, dtype in zip(code.results, dtypes, strict=True):
        if dtype not in HALVES:
            needs[result] = _Needs.NEAR if result in statistics else _Needs.EXACT
    for position, (op, operands, dtype, *_) in reversed(list(enumerate(instructions))):
        if dtype in HALVES:
            continue
        own = needs[position] if dtype.is_floating_point else _Needs.EXACT
        if dtype == torch.float32 and own <= (op in _NEAR) and not (code.is_exact and op.is_exact):
            found.add(position)
        if op not in _KEEP_RELATIVE_ERROR:
            own = max(own, _Needs.NEAR) if reduces and op in _CONTINUOUS else _Needs.EXACT
        for operand in operands:
            needs[operand] = max(needs[operand], own)
    return found


def is_short_quotient(code: Code, position: int) -> bool:
    """Whether this step divides a row of 16-bit values by one number, and is only rounded to 16 bits again."""
    op, operands, dtype, *_ = code.instructions[position]
    if op is not div or dtype != torch.float32 or position in code.results:
        return False
    dividend, divisor = (code.instructions[operand] for operand in operands)
    is_widened = dividend.op is convert and code.instructions[dividend.operands[0]].dtype in HALVES
    is_narrowed = all(each.dtype in HALVES for each in code.instructions if position in each.operands)
    return is_widened and is_narrowed and dividend.width > 1 and divisor.width == 1
