"""Maxout among other steps, as slices and selections that the general kernels can run.

largest(x)             max(max(x[0::3], x[1::3]), x[2::3])
routed(g, winner)      where(winner == k, g, 0), placed at k::3 for each k
"""

from collections.abc import Callable
from functools import lru_cache

import torch

from ..._ir.graph import Code, Graph, Node
from ..._ir.op import CONSTANT, Op
from ..._ops.arithmetic import eq, isnan
from ..._ops.maxout import Grouping, chosen, largest, routed, winner, winner_type
from ..._ops.selection import where
from ..._ops.views import place, take
from .pieces import MAX_PIECES


def _columns(count: int, grouping: Grouping) -> list[range]:
    """Those of each piece, for this many results."""
    pieces, adjacent = grouping
    if adjacent:
        return [range(piece, count * pieces, pieces) for piece in range(pieces)]
    return [range(piece * count, (piece + 1) * count) for piece in range(pieces)]


def _pieces(x: Node, count: int, grouping: Grouping) -> list[Node]:
    whole = x.with_width(count * grouping[0])
    return [take(whole, detail=columns) for columns in _columns(count, grouping)]


def _contest(x: Node, grouping: Grouping) -> tuple[Node, Node]:
    """The largest value and its piece. A later piece wins if it is larger, or if it is the first NaN."""
    best, *others = _pieces(x, x.width // grouping[0], grouping)
    zero = x.graph.add(CONSTANT, (), torch.int32, 0)
    number = zero
    for piece, value in enumerate(others, 1):
        stays = (value <= best) | isnan(best)
        best = where(stays, best, value)
        number = where(stays, number, zero.constant(piece))
    return best, number.to(winner_type(grouping)).with_width(best.width)


def _routed(value: Node, winners: Node, grouping: Grouping) -> Node:
    numbers = winners.to(torch.int32)
    parts = [where(eq(numbers, piece), value, 0) for piece in range(grouping[0])]
    return place(*parts, detail=(tuple(_columns(winners.width, grouping)), winners.width * grouping[0]))


def _chosen(x: Node, winners: Node, grouping: Grouping) -> Node:
    numbers = winners.to(torch.int32)
    result, *others = _pieces(x, winners.width, grouping)
    for piece, value in enumerate(others, 1):
        result = where(eq(numbers, piece), value, result)
    return result


_DEFINITIONS: dict[Op, Callable[..., Node]] = {
    largest: lambda x, grouping: _contest(x, grouping)[0],
    winner: lambda x, grouping: _contest(x, grouping)[1],
    routed: _routed,
    chosen: _chosen,
}


@lru_cache(maxsize=1024)
def without_maxout(code: Code) -> Code | None:
    """None, if there would be too many pieces."""
    groupings = [each.detail for each in code.instructions if each.op in _DEFINITIONS]
    if not groupings:
        return code
    if any(pieces > MAX_PIECES for pieces, _ in groupings):
        return None

    def spelled_out(graph: Graph, position: int, operands: list[Node]) -> Node:
        each = code.instructions[position]
        define = _DEFINITIONS.get(each.op)
        return define(*operands, each.detail) if define else graph.copy(each, operands)

    return code.rebuilt(spelled_out)
