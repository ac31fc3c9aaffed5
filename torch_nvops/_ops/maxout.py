"""Maxout, as steps along rows. Here with 2 adjacent pieces:

    x                       [1, 5, 7, 7]
    largest(x)              [5,    7   ]
    winner(x)               [1,    0   ]    the first of a tie
    routed(g, winner)       [0, g, g, 0]    the gradient
    chosen(t, winner)       [t₁,   t₂  ]    the tangent, and the gradient of `routed`

The derivatives read only the winners, so backward can keep those in the place of x: one byte for each result.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .._ir.keeping import Kept, UnfusedCall
from .._ir.op import Kind, of_first
from .._ir.shapes import Shape, broadcast
from .._ir.value import Value, leaf, record
from .gather import moved_last
from .records import primitive
from .reshaping import permuted

UNROLLED = 8  # up to this many pieces are compared one by one, which is faster than a reduction over so few

Grouping = tuple[int, bool]  # the detail of each step: the number of pieces, and whether they are adjacent


class Groups(NamedTuple):
    """Which values of a tensor compete."""

    pieces: int
    dim: int  # not negative
    adjacent: bool

    @property
    def grouping(self) -> str:
        return "adjacent" if self.adjacent else "strided"

    @property
    def detail(self) -> Grouping:
        return self.pieces, self.adjacent

    def result_shape(self, shape: Sequence[int]) -> Shape:
        return *shape[: self.dim], shape[self.dim] // self.pieces, *shape[self.dim + 1 :]


def split(x: Tensor, grouping: Grouping) -> tuple[Tensor, int]:
    """A view of x with one more dimension, and which of the last two holds the pieces."""
    pieces, adjacent = grouping
    count = x.shape[-1] // pieces
    sizes = (count, pieces) if adjacent else (pieces, count)
    return x.view(*x.shape[:-1], *sizes), -1 if adjacent else -2  # batched gradients lack `unflatten`


def _narrowed(shapes: Sequence[Shape], grouping: Grouping) -> Shape:
    return *broadcast(shape[:-1] for shape in shapes), shapes[0][-1] // grouping[0]


def _widened(shapes: Sequence[Shape], grouping: Grouping) -> Shape:
    return *broadcast(shape[:-1] for shape in shapes), shapes[1][-1] * grouping[0]


def winner_type(grouping: Grouping) -> torch.dtype:
    return torch.uint8 if grouping[0] <= 256 else torch.int64


_on_groups = partial(primitive, None, kind=Kind.VIEW, types=of_first, shape=_narrowed)
_with_winners = partial(_on_groups, operands_as=lambda types, dtype: [dtype, torch.int64])


def _keeps_winners(call: UnfusedCall) -> Kept:
    """Torch has no maxout, so this is what ours keeps alone: at least a byte for each result."""
    return Kept(hidden_bytes=call.result.elements)


@_on_groups(
    name="maxout",
    pullback=lambda g, x, grouping: (routed(g, winner(x, detail=grouping), detail=grouping),),
    pushforward=lambda tangents, x, grouping: chosen(tangents[0], winner(x, detail=grouping), detail=grouping),
    torch_keeps=_keeps_winners,
    has_torchs_bits=True,
)
def largest(x: Tensor, grouping: Grouping) -> Tensor:
    pieces, axis = split(x, grouping)
    if not 1 < grouping[0] <= UNROLLED:
        return pieces.amax(axis)
    best, *others = pieces.unbind(axis)
    for piece in others:
        best = best.maximum(piece)
    return best


@_on_groups(
    types=lambda _, grouping, __: winner_type(grouping),
    operands_as=lambda types, _: [each.dtype for each in types],
    gives=winner_type,
    is_worth_saving=True,
    pullback=lambda *_: (None,),
    pushforward=lambda tangents, *_: tangents[0],
)
def winner(x: Tensor, grouping: Grouping) -> Tensor:
    """The number of the first piece that is the largest, or NaN."""
    pieces, axis = split(x, grouping)
    if grouping[0] > UNROLLED:
        return pieces.argmax(axis).to(winner_type(grouping))
    best, *others = pieces.unbind(axis)
    winners = torch.zeros_like(best, dtype=torch.uint8)
    for number, piece in enumerate(others, 1):
        wins = ~(piece <= best) & (best == best)
        winners = winners.maximum(wins.to(torch.uint8) * number)
        if number < len(others):
            best = best.maximum(piece)
    return winners


@_with_winners(
    shape=_widened,
    pullback=lambda g, _, winners, grouping: (chosen(g, winners, detail=grouping), None),
    pushforward=lambda tangents, _, winners, grouping: routed(tangents[0], winners, detail=grouping),
)
def routed(value: Tensor, winners: Tensor, grouping: Grouping) -> Tensor:
    """Each value at its winner's place, among zeros."""
    pieces, adjacent = grouping
    axis, numbers = -1 if adjacent else -2, torch.arange(pieces, device=winners.device)
    wins = winners.unsqueeze(axis) == (numbers if adjacent else numbers[:, None])
    spread = (value if value.ndim else value[None]).unsqueeze(axis).where(wins, 0)
    return spread.reshape(*spread.shape[:-2], winners.shape[-1] * pieces)


@_with_winners(
    shape=lambda shapes, _: (*broadcast(shape[:-1] for shape in shapes), shapes[1][-1]),
    pullback=lambda g, _, winners, grouping: (routed(g, winners, detail=grouping), None),
    pushforward=lambda tangents, _, winners, grouping: chosen(tangents[0], winners, detail=grouping),
)
def chosen(x: Tensor, winners: Tensor, grouping: Grouping) -> Tensor:
    """The value at each winner's place."""
    rows = broadcast([x.shape[:-1], winners.shape[:-1]])
    pieces, axis = split(x.expand(*rows, winners.shape[-1] * grouping[0]), grouping)
    return pieces.gather(axis, winners.long().expand(*rows, -1).unsqueeze(axis)).squeeze(axis)


def record_maxout(x: Value | Tensor, groups: Groups) -> Value:
    rows = moved_last(leaf(x), groups.dim)
    last = rows.ndim - 1
    back = (*range(groups.dim), last, *range(groups.dim, last))
    return permuted(record(largest, rows, detail=groups.detail), back)
