"""Marks the values that pass from one stage to another.

A fold is followed by its *epilogue*: the elementwise steps that keep its shape. They run in the launch
that finishes the fold. Whatever leaves an epilogue is stored:

    s = sum_over(x)       a fold
    m = s / count         its epilogue
    x − stored(m)         larger, so in a later stage
"""

from enum import Enum, auto
from typing import NamedTuple

from ..._ir.frames import Frame
from ..._ir.graph import Code, Graph, Instruction, Node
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


class _User(NamedTuple):
    """An instruction or a result, as its operands see it."""

    shape: Shape
    finishes: bool  # it runs in a finishing launch, if its operand does
    is_flat: bool  # only the pointwise kernel can run it


class _Marker:
    def __init__(self, sized: Sized) -> None:
        self.sized = sized
        self.code = sized.code
        self.graph = Graph()
        self.nodes: list[Node] = []  # by old position
        self.needs: list[_Needs] = []

    def _shape_at(self, position: int) -> Shape:
        return self.sized.shape(self.code.frames[position])

    def _is_flat(self, frame: Frame) -> bool:
        """Whether its last dimension is no row."""
        return self.sized.domain(frame)[-1] != 1

    def _is_epilogue(self, position: int) -> bool:
        each = self.code.instructions[position]
        if each.op.kind is not Kind.ELEMENTWISE:
            return False
        if any(self.needs[operand] in (_Needs.AN_INDEX, _Needs.ROWS) for operand in each.operands):
            return False
        folded = [operand for operand in each.operands if self.needs[operand] is _Needs.A_FINISH]
        return any(self._shape_at(operand) == self._shape_at(position) for operand in folded)

    def _must_be_stored(self, operand: int, user: _User) -> bool:
        if self.needs[operand] is _Needs.A_FINISH:
            return not user.finishes or self._shape_at(operand) != user.shape
        return self.needs[operand] is _Needs.ROWS and user.is_flat

    def _given_to(self, operand: int, user: _User) -> Node:
        return stored(self.nodes[operand]) if self._must_be_stored(operand, user) else self.nodes[operand]

    def add_instruction(self, position: int) -> None:
        each = self.code.instructions[position]
        frame = each.detail.source if is_fold(each.op) else self.code.frames[position]
        # The row kernel can only sum what it writes. Other folds need the pointwise one.
        is_flat = self._is_flat(frame) or (is_fold(each.op) and each.op is not sum_over)
        user = _User(self.sized.shape(frame), self._is_epilogue(position), is_flat)

        self.nodes.append(self.graph.copy(each, [self._given_to(operand, user) for operand in each.operands]))
        inherited = {self.needs[operand] for operand in each.operands if not self._must_be_stored(operand, user)}
        self.needs.append(_needs_of(each, inherited))

    def written(self, position: int, slot: int) -> Node:
        frame = Frame.of_input(slot, self.nodes[position].width)
        value = self._given_to(position, _User(self.sized.shape(frame), True, self._is_flat(frame)))
        return self.graph.add(WRITTEN, [value], value.dtype, slot)


def _needs_of(each: Instruction, inherited: set[_Needs]) -> _Needs:
    """`inherited` is what its operands need, but for those that are stored."""
    if is_fold(each.op) or _Needs.A_FINISH in inherited:
        return _Needs.A_FINISH
    if ends_a_stage(each.op):
        return _Needs.ANY_KERNEL
    if each.op.kind.is_by_rows or each.op in (CHUNK_SUM, CHUNK_MAX) or _Needs.ROWS in inherited:
        return _Needs.ROWS
    if each.op.kind is Kind.RANDOM:
        return _Needs.AN_INDEX if each.width == 1 else _Needs.ROWS
    return _Needs.AN_INDEX if _Needs.AN_INDEX in inherited else _Needs.ANY_KERNEL


def with_stores(sized: Sized) -> Code:
    """The results become `WRITTEN` instructions."""
    marker = _Marker(sized)
    for position in range(len(sized.code.instructions)):
        marker.add_instruction(position)
    results = map(marker.written, sized.code.results, sized.outputs)
    return marker.graph.extract([each.position for each in results], is_exact=sized.code.is_exact)
