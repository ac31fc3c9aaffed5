"""How the pointwise kernel walks a task's elements: which dimension it folds, and how each operand then lies."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..._ir.shapes import dense

LANES = 8
_MIN_RUN = 32  # elements: a fold of the innermost dimension leaves rows at least this long


class Access(NamedTuple):
    """How an operand lies, in the kernel's terms."""

    name: str
    strides: tuple[int, ...]
    hop: int


@dataclass(frozen=True)
class Walk:
    """Dimensions count from the innermost. Dimension `dim` is cut into `repeats` parts of `width`."""

    sizes: tuple[int, ...]
    dim: int
    width: int

    @property
    def repeats(self) -> int:
        return -(-self.sizes[self.dim] // self.width)

    @property
    def folded(self) -> bool:
        return self.repeats > 1

    @property
    def part(self) -> tuple[int, ...]:
        """The sizes of one repeat."""
        return (*self.sizes[: self.dim], min(self.width, self.sizes[self.dim]), *self.sizes[self.dim + 1 :])

    @property
    def count(self) -> int:
        return math.prod(self.part)

    @property
    def grouped(self) -> bool:
        return len(self.sizes) == 1 or self.sizes[0] % LANES == 0

    @property
    def flat(self) -> bool:
        """Whether the repeats lie end to end in whole groups, so that a dense operand stays dense."""
        return not self.folded or (self.dim == len(self.sizes) - 1 and self.count % LANES == 0)

    @property
    def ragged(self) -> bool:
        return (math.prod(self.sizes) if self.flat else self.count) % LANES != 0

    def coordinate_sizes(self) -> tuple[int, ...]:
        return (-(-self.part[0] // LANES), *self.part[1:]) if self.grouped else self.part

    def fold(self, hops: tuple[int, ...]) -> tuple[Any, ...]:
        """The kernel's argument of that name."""
        if not self.folded:
            return ()
        if self.flat:
            return self.repeats, self.count, math.prod(self.sizes), hops
        unit = LANES if self.grouped and self.dim == 0 else 1
        return self.repeats, self.width // unit, self.sizes[self.dim] // unit, hops

    def access(self, strides: Sequence[int], *, fixed: bool) -> Access:
        hop = self.width * strides[self.dim] if self.folded and not fixed else 0
        usual = dense(self.part, range(len(self.part)))
        is_dense = all(n == 1 or s == u for n, s, u in zip(self.part, strides, usual, strict=True))
        if is_dense and (fixed or (self.flat and hop % LANES == 0)):
            return Access("dense", (), hop // LANES)
        if self.grouped and strides[0] == 1 and not any(s % LANES for s in (*strides[1:], hop)):
            return Access("rows", (1, *(s // LANES for s in strides[1:])), hop // LANES)
        return Access("uniform" if self.grouped and strides[0] == 0 else "gather", tuple(strides), hop)


def unfolded(sizes: Sequence[int]) -> Walk:
    return Walk(tuple(sizes), len(sizes) - 1, sizes[-1])


def _folds(sizes: Sequence[int], repeats: int) -> Iterator[Walk]:
    plain = unfolded(sizes)
    yield plain
    for dim in reversed(range(len(sizes))):
        width = max(-(-sizes[dim] // repeats), 1 if dim else _MIN_RUN)
        multiple = LANES // math.gcd(math.prod(sizes[:dim]), LANES)
        yield Walk(plain.sizes, dim, -(-width // multiple) * multiple)
        if not plain.grouped:
            yield Walk(plain.sizes, dim, width)


def for_sums(sizes: Sequence[int], sums: Sequence[Sequence[int]], repeats: int) -> Walk:
    """The fold that leaves the fewest partial sums for outputs with these strides, yet keeps accesses wide."""

    def cost(walk: Walk) -> float:
        partials = 0.0
        for strides in sums:
            share = walk.count / math.prod(sizes) if strides[walk.dim] == 0 else 1
            partials += share / LANES if walk.grouped and strides[0] == 0 else share
        return partials + (0 if walk.flat else 0.01 if walk.grouped else 0.2)

    return min(_folds(sizes, repeats), key=cost)


def for_reads(sizes: Sequence[int], inputs: Sequence[Sequence[int]]) -> Walk:
    """Fold only where a broadcast input would otherwise cost many narrow loads."""
    plain = unfolded(sizes)
    narrow = [s for s in inputs if any(s) and 0 in s and plain.access(s, fixed=False).name in ("uniform", "gather")]
    folds = _folds(sizes, 4 if plain.grouped else 16) if narrow else ()
    useful = (w for w in folds if w.folded and (w.flat or w.grouped) and all(s[w.dim] == 0 for s in narrow))
    return next(useful, plain)
