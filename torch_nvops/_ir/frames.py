"""Shapes without sizes: how code says what a reduction runs over.

Code serves tensors of many sizes, so it cannot hold a shape. It holds a *frame*, which names the
inputs that the shape is broadcast from. With x in slot 0 and w in slot 1:

    value                         frame                         for (8, 3, 5) and (3, 1)
    x * w                         slots 0 and 1                 (8, 3, 5)
    (x * w).sum(-1, keepdim=True) the same, with dim −1 at 1    (8, 3, 1)
    x.sum()                       no slot                       ()

Dimensions count from the end, as they line up in broadcasting. Leading ones of size 1 mean nothing.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .shapes import Shape, broadcast

Shapes = Sequence[Sequence[int]]  # of a call's tensors, by slot


def resized(shape: Sequence[int], sizes: Mapping[int, int]) -> Shape:
    """The shape with other sizes in some dimensions. It gains those that it lacks."""
    lacking = -min(sizes, default=0) - len(shape)
    result = [1] * lacking + list(shape)
    for dim, size in sizes.items():
        result[dim] = size
    return tuple(result)


class Part(NamedTuple):
    """The shape of one input, with some sizes replaced."""

    slot: int
    sizes: tuple[tuple[int, int], ...] = ()  # pairs of a dimension and its size

    def resized(self, sizes: Mapping[int, int]) -> Part:
        return Part(self.slot, tuple(sorted({**dict(self.sizes), **sizes}.items())))


@dataclass(frozen=True)
class Frame:
    """The shape that its parts broadcast to. Code knows the width of a row, so that is kept apart."""

    parts: frozenset[Part] = frozenset()
    width: int = 1

    @staticmethod
    def of_input(slot: int, width: int = 1) -> Frame:
        part = Part(slot) if width == 1 else Part(slot).resized({-1: 1})
        return Frame(frozenset([part]), width)

    @staticmethod
    def joining(frames: Iterable[Frame], width: int) -> Frame:
        return Frame(frozenset().union(*(each.parts for each in frames)), width)

    def with_width(self, width: int) -> Frame:
        return Frame(self.parts, width)

    def resized(self, sizes: Mapping[int, int]) -> Frame:
        parts = frozenset(part.resized(sizes) for part in self.parts)
        return Frame(parts, 1 if -1 in sizes else self.width)

    @property
    def groups(self) -> tuple[tuple[int, int], ...]:
        """The dimension that is cut into groups, if one is, with their number."""
        return tuple({pair for part in self.parts for pair in part.sizes if pair[1] != 1})

    def ungrouped(self) -> Frame:
        """With its own size again in a dimension that was cut into groups."""
        parts = (Part(slot, tuple(pair for pair in sizes if pair[1] == 1)) for slot, sizes in self.parts)
        return Frame(frozenset(parts), self.width)

    def domain(self, shapes: Shapes) -> Shape:
        """The shape, with one element for each row."""
        return broadcast(resized(shapes[slot], dict(sizes)) for slot, sizes in self.parts)

    def shape(self, shapes: Shapes) -> Shape:
        domain = self.domain(shapes)
        return domain if self.width == 1 else (*domain[:-1], self.width)


@dataclass(frozen=True)
class Over:
    """The detail of a staged instruction: the frame of its operand, and that of its result.

    The operand may be smaller than its frame, and then counts as broadcast to it.
    """

    source: Frame
    target: Frame

    def reversed(self) -> Over:
        return Over(self.target, self.source)

    def count(self, shapes: Shapes) -> int:
        """How many elements each element of the result is made from."""
        return math.prod(self.source.shape(shapes)) // max(math.prod(self.target.shape(shapes)), 1)


@dataclass(frozen=True)
class Dims:
    """The detail of a staged step in a program: the dimensions that it reduces, in ascending order."""

    dims: tuple[int, ...]
    rank: int | None = None  # of the result, if that drops or gains leading dimensions of size 1
    groups: int = 1  # the first dimension is cut into so many, and each is reduced by itself

    @property
    def sizes(self) -> dict[int, int]:
        """Those that the reduction leaves in its dimensions."""
        return {dim: self.groups if dim == self.dims[0] else 1 for dim in self.dims}

    def shape_after(self, shape: Sequence[int]) -> Shape:
        reduced = resized(shape, self.sizes)
        if self.rank is None:
            return reduced
        padded = (1,) * self.rank + reduced
        return padded[len(padded) - self.rank :]

    def over(self, source: Frame) -> Over:
        return Over(source, Frame() if self.rank == 0 else source.resized(self.sizes))
