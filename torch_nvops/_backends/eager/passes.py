"""From code to the CPU's kernels. Each pass knows only the code, so a new shape repeats none of them."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import torch

from ..._ir.dtypes import HALVES
from ..._ir.graph import Code, Node
from ..._ir.op import Kind
from ..._ops import arithmetic, views
from ..._ops.casts import convert
from ..._ops.selection import maximum, where
from . import kernels
from .kernels import COMPARISONS, Kernel, kernel_of
from .labels import by_index
from .rewriting import Rule, code_of, is_constant, is_number, like, match, nodes_of, operands_of, rewritten
from .shortcuts import SHORTCUTS, Shortcut, above

_LOOK_UP_COST = 7  # in passes as fast as a product's
_JOINS = {
    arithmetic.bitwise_and: arithmetic.mul,
    arithmetic.bitwise_or: maximum,
    arithmetic.bitwise_xor: COMPARISONS[arithmetic.ne],
}


def _shortcut(node: Node, *, is_wanted: Callable[[Shortcut], bool]) -> Node:
    for shortcut in filter(is_wanted, SHORTCUTS.get(node.instruction.op, ())):
        found = match(shortcut.pattern, node) if node.dtype in shortcut.dtypes else None
        if found and all(each.dtype == node.dtype for each in found):
            return shortcut.replacement(*found)
    return node


def _with_shortcuts(code: Code) -> Code:
    """Patterns of several steps go first, before any of those is replaced. Their replacements are searched in turn."""
    before = None
    while before != code.instructions:
        before = code.instructions
        code = rewritten(code, partial(_shortcut, is_wanted=lambda each: not each.is_one_step)).unmarked
        if before == code.instructions:
            code = rewritten(code, partial(_shortcut, is_wanted=lambda each: each.is_one_step)).unmarked
    return code


def _converted(node: Node, dtype: torch.dtype, by: Kernel = kernels.convert) -> Node:
    return node if node.dtype == dtype else node.graph.add(by, [node], dtype, dtype)


def _mask_of(condition: Node) -> Node | None:
    """The floats, each 1 or 0, that it was made from."""
    return operands_of(condition)[0] if condition.instruction.op is kernels.to_bool else None


def _without_bool(node: Node) -> Node:
    """Conditions become floats. Torch compares into bool and selects by it one by one, at the cost of 25 products."""
    op, operands = node.instruction.op, operands_of(node)

    def as_float(condition: Node, dtype: torch.dtype) -> Node:
        return _converted(_mask_of(condition) or condition, dtype)

    if op in COMPARISONS and operands[0].dtype.is_floating_point:
        return _converted(COMPARISONS[op](*operands), torch.bool, kernels.to_bool)
    if op in _JOINS and (mask := _mask_of(operands[0]) or _mask_of(operands[1])):
        return _converted(_JOINS[op](*[as_float(each, mask.dtype) for each in operands]), torch.bool, kernels.to_bool)
    if op is convert and operands[0].dtype == torch.bool:
        return as_float(operands[0], node.dtype)
    if op is where and node.dtype.is_floating_point:
        mask, (_, a, b) = as_float(operands[0], node.dtype), operands
        parts = [above(value, own, 0) for value, own in ((a, mask), (b, 1 - mask)) if value.known != 0]
        return kernels.merge(*parts) if len(parts) == 2 else parts[0] if parts else node
    return node


def _in_kernels(node: Node) -> Node:
    op, _, dtype, detail, _ = node.instruction
    first, *others = operands_of(node)
    if op is views.place and [len(columns) for columns in detail[0]] != [detail[1]]:  # the other kind only expands
        return like(node, [first, *others], op=kernels.place, detail=(*detail, dtype))
    if op.takes_floats:
        others = [kernels.as_number(each) if is_number(each) else each for each in others]
    if op is arithmetic.mul and is_constant(first):  # see `_on_halves`
        first, others = others[0], [first]
    return like(node, [first, *others], op=kernels.convert if op is convert else kernel_of(op, dtype))


def _half_of(node: Node, dtype: torch.dtype) -> Node | None:
    """The value of this type that it was widened from."""
    is_widened = node.instruction.op is kernels.convert and operands_of(node)[0].dtype == dtype
    return operands_of(node)[0] if is_widened else None


def _on_halves(node: Node, dtype: torch.dtype, *, may_round: bool) -> Node | None:
    """This float32 value in 16 bits, if its kernel can give that with no conversions around it."""
    op, operands = node.instruction.op, operands_of(node)
    if node.dtype != torch.float32 or not isinstance(op, Kernel):
        return None
    if op is kernels.place and may_round:  # it converts as it copies
        parts = [_half_of(each, dtype) or each for each in operands]
        return like(node, parts, dtype=dtype, detail=(*node.instruction.detail[:2], dtype))
    if not op.takes_halves or not (may_round or op.only_copies):
        return None
    # Beside 16 bits, torch keeps the precision of a factor or a divisor that comes second, but not of a term.
    scales = op in (kernel_of(arithmetic.mul, dtype), kernel_of(arithmetic.div, dtype))
    halves = [
        each
        if each.instruction.op is kernels.as_number or (scales and i and is_number(each))
        else _half_of(each, dtype)
        for i, each in enumerate(operands)
    ]
    return like(node, [each for each in halves if each], dtype=dtype) if all(halves) else None


def _without_conversions(node: Node) -> Node:
    if node.instruction.op is kernels.convert and node.dtype in HALVES:
        (wide,) = operands_of(node)
        return _half_of(wide, node.dtype) or _on_halves(wide, node.dtype, may_round=True) or node
    half = next(filter(None, (_on_halves(node, dtype, may_round=False) for dtype in HALVES)), None)
    return _converted(half, torch.float32) if half else node


class _Function(NamedTuple):
    """A value that one 16-bit value alone decides."""

    source: int
    table: Node  # a constant: its value for each of the 65,536
    steps: frozenset[tuple[int, float]]  # those that lead to it, each with its cost


def _with_tables() -> Rule:
    functions: dict[int, _Function] = {}

    def function_of(node: Node) -> _Function | None:
        if node.position not in functions and node.dtype in HALVES:
            return _Function(
                node.position, node.graph.add(kernels.every_value, (), node.dtype, node.dtype), frozenset()
            )
        return functions.get(node.position)

    def rule(node: Node) -> Node:
        op, operands = node.instruction.op, operands_of(node)
        assert isinstance(op, Kernel)
        found = {each.position: function_of(each) for each in operands if not is_number(each)}
        known = {position: each for position, each in found.items() if each}
        sources = {each.source for each in known.values()}
        # On integers, some value in the table could divide by zero.
        if op.kind is not Kind.ELEMENTWISE or node.dtype == torch.int64 or known != found or len(sources) != 1:
            return node
        table = like(
            node, [known[each.position].table if each.position in known else each for each in operands], width=1
        )
        steps = frozenset([(node.position, op.cost)]).union(*(each.steps for each in known.values()))
        (source,) = sources
        if sum(cost for _, cost in steps) > _LOOK_UP_COST:
            index = node.graph.add(kernels.index, [Node(node.graph, source)], torch.int64)
            node = node.graph.add(kernels.look_up, [table, index], node.dtype)
        functions[node.position] = _Function(source, table, steps)
        return node

    return rule


@lru_cache(maxsize=2048)
def for_the_cpu(code: Code, dtypes: tuple[torch.dtype, ...], *, with_tables: bool) -> Code:
    """With results of these types. Every instruction is then a constant, an input or a `Kernel`."""
    if with_tables:
        return rewritten(for_the_cpu(code, dtypes, with_tables=False), _with_tables())
    nodes = nodes_of(code)
    code = _with_shortcuts(code_of([nodes[r].to(dtype) for r, dtype in zip(code.results, dtypes, strict=True)]))
    for rule in (by_index, _without_bool, _in_kernels, _without_conversions):
        code = rewritten(code, rule)
    return code
