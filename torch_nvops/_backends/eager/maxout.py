"""Maxout in torch operations: for the eager back end, for compilers, and wherever torch must differentiate."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..task import Buffer

UNROLLED = 8  # up to this many pieces are compared one by one, which is faster than a reduction over so few

MaxoutRunner = Callable[[Sequence[Tensor]], None]


class Groups(NamedTuple):
    """Which values compete."""

    pieces: int
    dim: int  # not negative
    adjacent: bool

    @property
    def grouping(self) -> str:
        return "adjacent" if self.adjacent else "strided"

    @property
    def axis(self) -> int:
        """Where `split` puts the pieces."""
        return self.dim + self.adjacent

    @property
    def winner_type(self) -> torch.dtype:
        return torch.uint8 if self.pieces <= 256 else torch.int64

    def result_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return *shape[: self.dim], shape[self.dim] // self.pieces, *shape[self.dim + 1 :]

    def split(self, x: Tensor) -> Tensor:
        count = x.shape[self.dim] // self.pieces
        sizes = (count, self.pieces) if self.adjacent else (self.pieces, count)
        return x.view(*x.shape[: self.dim], *sizes, *x.shape[self.dim + 1 :])  # batched gradients lack `unflatten`


def largest(groups: Groups, x: Tensor) -> Tensor:
    pieces = groups.split(x)
    if not 1 < groups.pieces <= UNROLLED:
        return pieces.amax(groups.axis)
    best = pieces.select(groups.axis, 0)
    for piece in range(1, groups.pieces):
        best = best.maximum(pieces.select(groups.axis, piece))
    return best


def winners_of(groups: Groups, x: Tensor, best: Tensor) -> Tensor:
    """The number of the first piece that is the largest, or NaN."""
    pieces = groups.split(x)
    if groups.pieces > UNROLLED:
        return pieces.argmax(groups.axis).to(groups.winner_type)
    winners = torch.zeros_like(best, dtype=torch.uint8)
    for piece in reversed(range(groups.pieces - 1)):
        value = pieces.select(groups.axis, piece)
        winners = (winners + 1) * ((value != best) & (value == value))
    return winners


def routed(groups: Groups, grad: Tensor, winners: Tensor) -> Tensor:
    """The input's gradient."""
    numbers = torch.arange(groups.pieces, device=grad.device).view(-1, *[1] * (grad.dim() - groups.axis))
    wins = winners.unsqueeze(groups.axis) == numbers
    shape = [size * groups.pieces if d == groups.dim else size for d, size in enumerate(grad.shape)]
    return grad.unsqueeze(groups.axis).where(wins, 0).reshape(shape)


def picked(groups: Groups, tangent: Tensor, winners: Tensor) -> Tensor:
    """The result's tangent."""
    return groups.split(tangent).gather(groups.axis, winners.long().unsqueeze(groups.axis)).squeeze(groups.axis)


def prepare(groups: Groups, operands: Sequence[Buffer], device: torch.device, backward: bool) -> MaxoutRunner:
    """The operands: the input, the result and perhaps the winners; backward, the gradients of the first two."""

    def run_forward(tensors: Sequence[Tensor]) -> None:
        x, result, *winners = (tensor.detach() for tensor in tensors)
        result.copy_(largest(groups, x))
        if winners:
            winners[0].copy_(winners_of(groups, x, result))

    def run_backward(tensors: Sequence[Tensor]) -> None:
        target, grad, winners = tensors
        groups.split(target.zero_()).scatter_(
            groups.axis, winners.long().unsqueeze(groups.axis), grad.unsqueeze(groups.axis)
        )

    return run_backward if backward else run_forward
