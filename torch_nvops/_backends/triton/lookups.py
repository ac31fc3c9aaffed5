"""One column of a row, by one load in the place of a comparison for each column.

    row_sum(where(column == index, tanh(x), 0))    →    row_sum(tanh(x[index]))

The sum that is left has one term. Where a row is cut into chunks, the first chunk has it.
"""

from ..._ir.factoring import is_broadcast
from ..._ir.graph import Code, Graph, Node
from ..._ir.op import TENSOR, Kind, Op
from ..._ops.gather import selection_in
from ..._ops.rows import row_sum
from ..._ops.selection import where

_SHORTEST = 64  # columns. A shorter row is compared in less time than a load that waits for its index.

# A tensor's element at an index. The detail is the tensor's instruction.
ELEMENT_AT = Op("element_at", Kind.LEAF)
# The same in a kernel's terms: from the row's address, the step between its columns, and the index.
LOAD_AT = Op("load_at", Kind.LEAF, kernel="indexing.load_at")


def _at(value: Node, index: Node, found: dict[int, Node | None]) -> Node | None:
    """The value in one column. None, unless it is made from tensors by elementwise steps."""
    if value.position in found:
        return found[value.position]
    result = None
    if value.op is TENSOR and value.width > 1:
        result = value.graph.add(ELEMENT_AT, [index], value.dtype, value.instruction, width=1)
    elif is_broadcast(value):
        result = _at(value.operands[0], index, found)
    elif value.op.kind is Kind.LEAF:
        result = value
    elif value.op.kind is Kind.ELEMENTWISE:
        operands = [_at(operand, index, found) for operand in value.operands]
        if all(operands):
            result = value.graph.add(value.op, [*filter(None, operands)], value.dtype, value.instruction.detail)
    found[value.position] = result
    return result


def with_lookups(code: Code) -> Code:
    def looked_up(graph: Graph, position: int, operands: list[Node]) -> Node:
        each = code.instructions[position]
        selection = selection_in(operands[0]) if each.op is row_sum and operands[0].width >= _SHORTEST else None
        element = selection and _at(selection.values, selection.column, {})
        if not (selection and element):
            return graph.copy(each, operands)
        return row_sum(where(selection.column < 0, 0, element))

    return code.rebuilt(looked_up)
