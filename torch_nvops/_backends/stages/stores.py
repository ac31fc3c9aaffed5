"""Marks the values that pass from one stage to another.

A fold is followed by its *epilogue*: the elementwise steps that keep its shape. They run in the launch
that finishes the fold. Whatever leaves an epilogue is stored:

    s = sum_over(x)       a fold
    m = s / count         its epilogue
    x − stored(m)         larger, so in a later stage
"""

from enum import Enum, auto

from ..._ir.frames import Frame
from ..._ir.graph import Code, Graph, Node
from ..._ir.op import Kind
from ..._ir.shapes import Shape
from ..._ops.reductions import sum_over
from .operations import CHUNK_MAX, CHUNK_SUM, WRITTEN, ends_a_stage, is_fold, stored
from .sizes import Sized


class _Needs(Enum):
    """What it takes to compute a value, from what is in memory."""

    ANY_KERNEL = auto()  # only elementwise steps
    A_FINISH = auto()  # it is in an epilogue
    AN_INDEX = auto()  # which only a pass knows
    ROWS = auto()  # a reduction or a view along them


def with_stores(sized: Sized) -> Code:
    """The results become `WRITTEN` instructions."""
    code = sized.code
    graph = Graph()
    nodes: list[Node] = []
    needs: list[_Needs] = []

    def is_epilogue(position: int) -> bool:
        each = code.instructions[position]
        if each.op.kind is not Kind.ELEMENTWISE:
            return False
        shape = sized.shape(code.frames[position])
        folded = [operand for operand in each.operands if needs[operand] is _Needs.A_FINISH]
        is_plain = all(needs[operand] in (_Needs.ANY_KERNEL, _Needs.A_FINISH) for operand in each.operands)
        return is_plain and any(sized.shape(code.frames[operand]) == shape for operand in folded)

    def must_be_stored(operand: int, user_shape: Shape, user_is_flat: bool, user_finishes: bool) -> bool:
        if needs[operand] is _Needs.A_FINISH:
            return not user_finishes or sized.shape(code.frames[operand]) != user_shape
        return needs[operand] is _Needs.ROWS and user_is_flat

    def is_flat(frame: Frame) -> bool:
        """Whether its last dimension is no row, so that the row kernel cannot walk it."""
        return sized.domain(frame)[-1] != 1

    for position, each in enumerate(code.instructions):
        frame = each.detail.source if is_fold(each.op) else code.frames[position]
        finishes = is_epilogue(position)
        # The row kernel can only sum what it writes. Other folds need the pointwise one.
        flat = is_flat(frame) or (is_fold(each.op) and each.op is not sum_over)
        operands, inherited = [], set()
        for operand in each.operands:
            if must_be_stored(operand, sized.shape(frame), flat, finishes):
                operands.append(stored(nodes[operand]))
            else:
                operands.append(nodes[operand])
                inherited.add(needs[operand])
        nodes.append(graph.copy(each, operands))

        if finishes or is_fold(each.op):
            needs.append(_Needs.A_FINISH)
        elif ends_a_stage(each.op):
            needs.append(_Needs.ANY_KERNEL)
        elif each.op.kind.is_by_rows or each.op in (CHUNK_SUM, CHUNK_MAX) or _Needs.ROWS in inherited:
            needs.append(_Needs.ROWS)
        elif each.op.kind is Kind.RANDOM:
            needs.append(_Needs.AN_INDEX if each.width == 1 else _Needs.ROWS)
        else:
            needs.append(_Needs.AN_INDEX if _Needs.AN_INDEX in inherited else _Needs.ANY_KERNEL)

    results = []
    for position, slot in zip(code.results, sized.outputs, strict=True):
        frame = Frame.of_input(slot, nodes[position].width)
        is_apart = must_be_stored(position, sized.shape(frame), is_flat(frame), user_finishes=True)
        value = stored(nodes[position]) if is_apart else nodes[position]
        results.append(graph.add(WRITTEN, [value], value.dtype, slot).position)
    return graph.extract(results, is_exact=code.is_exact)
