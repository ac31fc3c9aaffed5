"""A costly function of one 16-bit value is computed for all 65,536 of them, and then looked up.

    y = to_bfloat16(gelu(to_float32(x)))      becomes      table = to_bfloat16(gelu(to_float32(every_value)))
                                                           y = look_up(table, index(x))

The table is made from numbers alone, so it is a constant that calls share. Its elements come from the same kernels, so
no bit changes.
"""

from typing import NamedTuple

import torch

from ..._ir.dtypes import HALVES
from ..._ir.graph import Code, Node
from ..._ir.op import Kind
from . import kernels
from .kernels import Kernel
from .rewriting import is_number, like, operands_of, rewritten

_LOOK_UP_COST = 7  # in passes as fast as a product's


class _Function(NamedTuple):
    """A value that one 16-bit value alone decides."""

    source: int  # the position of that value
    table: Node
    costs: dict[int, float]  # of the steps that lead from there to here, by position


class _Tabulation:
    """A rule for `rewritten`, which remembers the functions that it has met."""

    def __init__(self) -> None:
        self._functions: dict[int, _Function] = {}

    def _function_of(self, node: Node) -> _Function | None:
        if node.position in self._functions:
            return self._functions[node.position]
        if node.dtype in HALVES:  # it is the identity of itself
            return _Function(node.position, node.graph.add(kernels.every_value, (), node.dtype, node.dtype), {})
        return None

    def __call__(self, node: Node) -> Node:
        kernel = node.instruction.op
        assert isinstance(kernel, Kernel)
        # On integers, some value in the table could divide by zero.
        if kernel.kind is not Kind.ELEMENTWISE or node.dtype == torch.int64:
            return node

        sources: set[int] = set()
        costs = {node.position: kernel.cost}
        tables: list[Node] = []
        for operand in operands_of(node):
            if is_number(operand):
                tables.append(operand)
                continue
            function = self._function_of(operand)
            if function is None:
                return node
            sources.add(function.source)
            costs |= function.costs
            tables.append(function.table)
        if len(sources) != 1:
            return node

        (source,) = sources
        table = like(node, tables, width=1)
        if sum(costs.values()) > _LOOK_UP_COST:
            index = node.graph.add(kernels.index, [Node(node.graph, source)], torch.int64)
            node = node.graph.add(kernels.look_up, [table, index], node.dtype)
        self._functions[node.position] = _Function(source, table, costs)
        return node


def with_tables(code: Code) -> Code:
    """For code whose steps are all `Kernel`s."""
    return rewritten(code, _Tabulation())
