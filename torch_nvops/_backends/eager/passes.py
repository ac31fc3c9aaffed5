"""Rewrites code in the CPU's kernels. Each pass knows only the code, so a new shape repeats none of them."""

from collections.abc import Callable
from functools import lru_cache

import torch

from ..._ir.dtypes import HALVES
from ..._ir.graph import Code, Graph, Instruction, Node, reachable
from ..._ir.op import BITS, NUMBER, TENSOR, Kind
from ..._ops import arithmetic, views
from ..._ops.casts import convert
from ..._ops.selection import maximum, where
from . import kernels
from .kernels import COMPARISONS, Kernel, kernel_of
from .shortcuts import SHORTCUTS, above


class _Graph(Graph):
    """Knows which of its values are constant: made from numbers alone."""

    def __init__(self) -> None:
        super().__init__()
        self._constants: list[bool] = []

    def is_constant(self, node: Node) -> bool:
        for each in self.instructions[len(self._constants) :]:
            self._constants.append(not is_input(each) and all(self._constants[o] for o in each.operands))
        return self._constants[node.position]


def is_input(instruction: Instruction) -> bool:
    return instruction.op in (TENSOR, BITS) or instruction.op.kind is Kind.RANDOM


def _is_constant(node: Node) -> bool:
    assert isinstance(node.graph, _Graph)
    return node.graph.is_constant(node)


def _is_number(node: Node) -> bool:
    return _is_constant(node) and node.width == 1


def _operands(node: Node) -> list[Node]:
    return [Node(node.graph, position) for position in node.instruction.operands]


def _like(node: Node, operands: list[Node], **changes: object) -> Node:
    op, _, *rest = node.instruction._replace(**changes)  # type: ignore[arg-type]
    return node.graph.add(op, operands, *rest)


def _copied(code: Code, rule: Callable[[Node], Node] = lambda node: node) -> list[Node]:
    """The code's values in a new graph, where the rule has seen each one that is computed from a tensor."""
    graph, nodes = _Graph(), list[Node]()
    for op, operands, *rest in code.instructions:
        node = graph.add(op, [nodes[operand] for operand in operands], *rest)
        nodes.append(node if is_input(node.instruction) or _is_constant(node) else rule(node))
    return nodes


def _code_of(results: list[Node]) -> Code:
    return results[0].graph.extract([each.position for each in results])


def _rewritten(code: Code, rule: Callable[[Node], Node]) -> Code:
    nodes = _copied(code, rule)
    return _code_of([nodes[result] for result in code.results])


def _match(pattern: Code, position: int, node: Node, bound: dict[int, Node]) -> bool:
    op, operands, _, detail, _ = pattern.instructions[position]
    if op in (TENSOR, NUMBER):
        return bound.setdefault(detail, node).position == node.position and (op is TENSOR or _is_number(node))
    pairs = zip(operands, _operands(node), strict=True)
    is_same = op is node.instruction.op and detail == node.instruction.detail
    return is_same and all(_match(pattern, operand, own, bound) for operand, own in pairs)


def _with_shortcuts(code: Code) -> Code:
    """Patterns are sought in the code as it was, so the largest wins. A replacement may hold further patterns."""
    old, new = iter(_copied(code)), dict[int, Node]()

    def replaced(node: Node, model: Node) -> Node:
        for pattern, replacement, dtypes in SHORTCUTS.get(model.instruction.op, ()):
            bound: dict[int, Node] = {}
            is_found = node.dtype in dtypes and _match(pattern, pattern.results[0], model, bound)
            if is_found and all(each.dtype == node.dtype for each in bound.values()):
                return replacement(*[new[bound[slot].position] for slot in sorted(bound)])
        return node

    graph = _Graph()
    for model in old:
        op, operands, *rest = model.instruction
        node = graph.add(op, [new[operand] for operand in operands], *rest)
        new[model.position] = node if _is_constant(node) else replaced(node, model)
    result = _code_of([new[position] for position in code.results]).unmarked
    return result if result.instructions == code.instructions else _with_shortcuts(result)


def _as_float(condition: Node, dtype: torch.dtype) -> Node:
    """1 where it holds, and 0 elsewhere."""
    op, operands = condition.instruction.op, _operands(condition)
    if op in COMPARISONS and operands[0].dtype == dtype:
        return COMPARISONS[op](*operands)
    joins = {arithmetic.bitwise_and: arithmetic.mul, arithmetic.bitwise_or: maximum}
    if join := (joins | {arithmetic.bitwise_xor: COMPARISONS[arithmetic.ne]}).get(op):
        return join(*[_as_float(each, dtype) for each in operands])
    return condition.graph.add(kernels.convert, [condition], dtype, dtype)


def _without_bool(node: Node) -> Node:
    """Torch compares into bool and selects by it element by element, which costs as much as 25 products."""
    op, operands = node.instruction.op, _operands(node)
    if op is convert and operands[0].dtype == torch.bool and node.dtype.is_floating_point:
        return _as_float(operands[0], node.dtype)
    if op is not where or not node.dtype.is_floating_point:
        return node
    mask, (_, a, b) = _as_float(operands[0], node.dtype), operands
    parts = [above(value, own, 0) for value, own in ((a, mask), (b, 1 - mask)) if value.known != 0]
    return kernels.merge(*parts) if len(parts) == 2 else parts[0] if parts else node


def _in_kernels(node: Node) -> Node:
    op, _, dtype, detail, _ = node.instruction
    first, *others = _operands(node)
    if op is views.place and [len(columns) for columns in detail[0]] != [detail[1]]:  # the other kind only expands
        return _like(node, [first, *others], op=kernels.place, detail=(*detail, dtype))
    if op.takes_floats:
        others = [kernels.as_number(each) if _is_number(each) else each for each in others]
    if op is arithmetic.mul and _is_constant(first):  # only as the second does it keep its precision beside 16 bits
        first, others = others[0], [first]
    return _like(node, [first, *others], op=kernels.convert if op is convert else kernel_of(op, dtype))


def _on_halves(node: Node, dtype: torch.dtype, *, may_round: bool) -> Node | None:
    """This float32 value as computed straight from 16-bit operands, if it can be."""
    op, operands = node.instruction.op, _operands(node)
    if op is kernels.convert:
        return operands[0] if operands[0].dtype == dtype else None
    if op is kernels.place:
        parts = [_on_halves(each, dtype, may_round=may_round) or (each if may_round else None) for each in operands]
        detail = (*node.instruction.detail[:2], dtype)
        return _like(node, [each for each in parts if each], dtype=dtype, detail=detail) if all(parts) else None
    if not isinstance(op, Kernel) or not op.takes_halves or not (may_round or op.only_copies):
        return None
    scales = op in (kernel_of(arithmetic.mul, dtype), kernel_of(arithmetic.div, dtype))
    halves = []
    for i, each in enumerate(operands):
        stays = each.instruction.op is kernels.as_number or (scales and i == 1 and _is_number(each))
        if not (half := each if stays else _on_halves(each, dtype, may_round=False)):
            return None
        halves.append(half)
    return _like(node, halves, dtype=dtype)


def _without_conversions(node: Node) -> Node:
    if node.instruction.op is kernels.convert and node.dtype in HALVES:
        (wide,) = _operands(node)
        return (wide.dtype == torch.float32 and _on_halves(wide, node.dtype, may_round=True)) or node
    return node


def _with_tables(code: Code) -> Code:
    """A costly function of one 16-bit value is computed for all 65,536, as a constant, and then looked up."""
    nodes = _copied(code)
    sources: dict[int, int] = {}  # for each value, the 16-bit one that alone decides it
    for position, (op, operands, dtype, *_) in enumerate(code.instructions):
        found = {sources.get(operand) for operand in operands if not _is_constant(nodes[operand])}
        is_uniform = all(operand in sources or _is_number(nodes[operand]) for operand in operands)
        if op.kind is Kind.ELEMENTWISE and op is not kernels.place and is_uniform and len(found) == 1:
            sources[position] = found.pop()  # type: ignore[assignment]
        elif dtype in HALVES and not _is_constant(nodes[position]):
            sources[position] = position
    read = [
        each.operands for position, each in enumerate(code.instructions) if sources.get(position) in (None, position)
    ]
    within = [() if sources.get(p, p) == p else each.operands for p, each in enumerate(code.instructions)]
    replaced: dict[int, Node] = {}
    for position in sorted(sources.keys() & {*code.results}.union(*read)):
        source = sources[position]
        steps = [nodes[p] for p in reachable(within, [position]) if sources.get(p, p) != p]
        if sum(getattr(step.instruction.op, "cost", 0) for step in steps) > kernels.look_up.cost + 2:
            half = nodes[source]
            table = {source: half.graph.add(kernels.every_value, (), half.dtype, half.dtype)}
            for step in steps:
                operands = [table.get(each.position, each) for each in _operands(step)]
                table[step.position] = _like(step, operands, width=1)
            replaced[position] = table[position]

    def looked_up(position: int, new: list[Node]) -> Node:
        graph = nodes[0].graph
        index = graph.add(kernels.index, [new[sources[position]]], torch.int64)
        return graph.add(kernels.look_up, [replaced[position], index], nodes[position].dtype)

    new: list[Node] = []
    for position, node in enumerate(nodes):
        operands = [new[operand] for operand in node.instruction.operands]
        new.append(looked_up(position, new) if position in replaced else _like(node, operands))
    return _code_of([new[result] for result in code.results])


@lru_cache(maxsize=2048)
def for_the_cpu(code: Code, dtypes: tuple[torch.dtype, ...], *, with_tables: bool) -> Code:
    """With results of these types. Every instruction is then a constant, an input or a `Kernel`."""
    if with_tables:
        return _with_tables(for_the_cpu(code, dtypes, with_tables=False))
    nodes = _copied(code)
    code = _code_of([nodes[result].to(dtype) for result, dtype in zip(code.results, dtypes, strict=True)])
    code = _with_shortcuts(code)
    for rule in (_without_bool, _in_kernels, _without_conversions):
        code = _rewritten(code, rule)
    return code


def constants_of(code: Code) -> set[int]:
    return {position for position, node in enumerate(_copied(code)) if _is_constant(node)}
