"""From code to the CPU's kernels. Each pass knows only the code, so a new shape repeats none of them.

For `where(x > 0, g, 0) * 2` in bfloat16, the passes give:

    shortcuts              to_bfloat16(above(to_float32(g), to_float32(x), 0) * 2)   if a pattern matches
    without bool           otherwise the condition becomes a float, 1 or 0, to select by
    in kernels             each step is a `Kernel`, which can write into a tensor that exists
    without conversions    above(g, x, 0) * 2, since those two kernels round 16 bits as we would
"""

from collections.abc import Callable
from functools import lru_cache, partial

import torch

from ..._ir.dtypes import HALVES
from ..._ir.graph import Code, Node
from ..._ops import arithmetic, views
from ..._ops.casts import convert
from ..._ops.selection import maximum, where
from . import kernels, tables
from .kernels import COMPARISONS, Kernel, kernel_of
from .labels import by_index, with_checks
from .patterns import SHORTCUTS, Shortcut
from .rewriting import code_of, is_constant, is_number, like, match, nodes_of, operands_of, rewritten
from .shortcuts import above

# Shortcuts


def _shortcut(node: Node, *, is_wanted: Callable[[Shortcut], bool]) -> Node:
    for shortcut in SHORTCUTS.get(node.instruction.op, ()):
        if not is_wanted(shortcut) or node.dtype not in shortcut.dtypes:
            continue
        operands = match(shortcut.pattern, node)
        if operands and all(each.dtype == node.dtype for each in operands):
            return shortcut.replacement(*operands)
    return node


def _with_shortcuts(code: Code) -> Code:
    """Patterns of several steps go first, before any of those is replaced. Their replacements are searched in turn."""
    of_several_steps = partial(_shortcut, is_wanted=lambda each: not each.is_one_step)
    of_one_step = partial(_shortcut, is_wanted=lambda each: each.is_one_step)
    before = None
    while before != code.instructions:
        before = code.instructions
        code = rewritten(code, of_several_steps).unmarked
        if before == code.instructions:
            code = rewritten(code, of_one_step).unmarked
    return code


# Conditions become floats. Torch compares into bool and selects by it one by one, at the cost of 25 products.

_LOGIC_ON_FLOATS = {
    arithmetic.bitwise_and: arithmetic.mul,
    arithmetic.bitwise_or: maximum,
    arithmetic.bitwise_xor: COMPARISONS[arithmetic.ne],
}


def _converted(node: Node, dtype: torch.dtype) -> Node:
    return node if node.dtype == dtype else node.graph.add(kernels.convert, [node], dtype, dtype)


def _as_condition(mask: Node) -> Node:
    """It is dropped again if every reader takes the mask instead."""
    return mask.graph.add(kernels.to_bool, [mask], torch.bool, torch.bool)


def _mask_behind(condition: Node) -> Node | None:
    """The floats, each 1 or 0, that it was made from."""
    return operands_of(condition)[0] if condition.instruction.op is kernels.to_bool else None


def _as_mask(condition: Node, dtype: torch.dtype) -> Node:
    return _converted(_mask_behind(condition) or condition, dtype)


def _selected(node: Node) -> Node:
    """`where`, as each branch set to 0 where it is not chosen, and the two merged."""
    condition, if_true, if_false = operands_of(node)
    mask = _as_mask(condition, node.dtype)
    branches = (if_true, mask), (if_false, 1 - mask)
    parts = [above(value, is_chosen, 0) for value, is_chosen in branches if value.known != 0]
    if len(parts) == 2:
        return kernels.merge(*parts)
    return parts[0] if parts else node


def _without_bool(node: Node) -> Node:
    op = node.instruction.op
    operands = operands_of(node)
    if op in COMPARISONS and operands[0].dtype.is_floating_point:
        return _as_condition(COMPARISONS[op](*operands))
    if op in _LOGIC_ON_FLOATS:
        mask = _mask_behind(operands[0]) or _mask_behind(operands[1])
        if mask:
            return _as_condition(_LOGIC_ON_FLOATS[op](*[_as_mask(each, mask.dtype) for each in operands]))
    if op is convert and operands[0].dtype == torch.bool:
        return _as_mask(operands[0], node.dtype)
    if op is where and node.dtype.is_floating_point:
        return _selected(node)
    return node


# Each operation becomes its kernel


def _in_kernels(node: Node) -> Node:
    op = node.instruction.op
    first, *others = operands_of(node)
    if op is views.place:
        ranges, width = node.instruction.detail
        only_expands = [len(columns) for columns in ranges] == [width]
        if not only_expands:
            return like(node, [first, *others], op=kernels.place, detail=(ranges, width, node.dtype))
    if op.takes_floats:
        others = [kernels.as_number(each) if is_number(each) else each for each in others]
    if op is arithmetic.mul and is_constant(first):  # see `_on_halves`
        first, others = others[0], [first]
    return like(node, [first, *others], op=kernels.convert if op is convert else kernel_of(op, node.dtype))


# A step between 16-bit values takes torch's 16-bit kernel, if that rounds the same


def _half_behind(node: Node, dtype: torch.dtype) -> Node | None:
    """The value of this type that it was widened from."""
    is_widened = node.instruction.op is kernels.convert and operands_of(node)[0].dtype == dtype
    return operands_of(node)[0] if is_widened else None


def _on_halves(node: Node, dtype: torch.dtype, *, may_round: bool) -> Node | None:
    """This float32 value in 16 bits, if its kernel can give that with no conversions around it."""
    kernel = node.instruction.op
    if node.dtype != torch.float32 or not isinstance(kernel, Kernel):
        return None
    if kernel is kernels.place and may_round:  # it converts as it copies
        parts = [_half_behind(each, dtype) or each for each in operands_of(node)]
        ranges, width, _ = node.instruction.detail
        return like(node, parts, dtype=dtype, detail=(ranges, width, dtype))
    if not kernel.takes_halves or not (may_round or kernel.only_copies):
        return None

    # Beside 16 bits, torch keeps the precision of a factor or a divisor that comes second, but not of a term.
    scales = kernel in (kernel_of(arithmetic.mul, dtype), kernel_of(arithmetic.div, dtype))
    operands = []
    for place, operand in enumerate(operands_of(node)):
        stays_wide = operand.instruction.op is kernels.as_number or (scales and place > 0 and is_number(operand))
        found = operand if stays_wide or not operand.dtype.is_floating_point else _half_behind(operand, dtype)
        if found is None:
            return None
        operands.append(found)
    return like(node, operands, dtype=dtype)


def _without_conversions(node: Node) -> Node:
    is_rounding = node.instruction.op is kernels.convert and node.dtype in HALVES
    if is_rounding:
        (wide,) = operands_of(node)
        return _half_behind(wide, node.dtype) or _on_halves(wide, node.dtype, may_round=True) or node
    # A step that only copies moves before the widening, where the next rounding may then cancel that.
    for dtype in HALVES:
        half = _on_halves(node, dtype, may_round=False)
        if half:
            return _converted(half, torch.float32)
    return node


@lru_cache(maxsize=2048)
def for_the_cpu(code: Code, dtypes: tuple[torch.dtype, ...], *, with_tables: bool) -> Code:
    """With results of these types. Every instruction is then a constant, an input or a `Kernel`."""
    if with_tables:
        return tables.with_tables(for_the_cpu(code, dtypes, with_tables=False))
    nodes = nodes_of(code)
    code = code_of([nodes[result].to(dtype) for result, dtype in zip(code.results, dtypes, strict=True)])
    code = _with_shortcuts(code)
    for rule in (by_index, with_checks, _without_bool, _in_kernels, _without_conversions):
        code = rewritten(code, rule)
    return code
