"""How a call's tensors change with its leading sizes, as they do from one expert or packed batch to the next."""

import math
from collections.abc import Iterable, Sequence

from .._backends.task import Buffer
from .._ir.shapes import Shape, Strides
from .layouts import Domain, Layout


def _spans(buffer: Buffer, domain: Domain, rank: int) -> bool:
    return rank > 0 and len(buffer.shape) == len(domain.shape) and buffer.shape[:rank] == domain.shape[:rank]


def _can_lead(rank: int, domain: Domain, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> bool:
    """Whether so many dimensions act as one, outermost in memory, which each buffer has either whole or not at all."""

    def follows(buffer: Buffer) -> bool:
        shape, strides = buffer.shape, buffer.strides
        if _spans(buffer, domain, rank):
            return all(strides[d - 1] == strides[d] * shape[d] for d in range(1, rank))
        return 0 in shape or math.prod(shape[: max(rank + len(shape) - len(domain.shape), 0)]) == 1

    return (
        domain.shape[rank - 1] > 1
        and list(domain.order[-rank:]) == list(reversed(range(rank)))
        and all(map(follows, (*inputs, *outputs)))
        and all(
            each.strides[rank - 1] == math.prod(each.shape[rank:]) for each in outputs if _spans(each, domain, rank)
        )
    )


class Leading:
    """The first `rank` dimensions of a domain. If that is 0, no size may change."""

    def __init__(
        self, domain: Domain, inputs: Sequence[Buffer], outputs: Sequence[Buffer], ranks: Iterable[int]
    ) -> None:
        """It takes the first of `ranks` that will do."""
        fitting = (
            rank for rank in ranks if rank and 0 not in domain.shape and _can_lead(rank, domain, inputs, outputs)
        )
        self._domain, self.rank = domain, next(fitting, 0)
        self.sizes, self.rest = domain.shape[: self.rank], math.prod(domain.shape[self.rank :])
        self._layouts: list[Layout] = []
        self._varying: list[tuple[int, Shape, Strides]] = []
        self._places: dict[tuple[object, ...], int] = {}
        self._packed: int | None = None

    def varies(self, buffer: Buffer) -> bool:
        return _spans(buffer, self._domain, self.rank)

    def place(self, buffer: Buffer) -> int:
        """Has `layouts` list the layout in which this is stored, and says where."""
        place = self._places.setdefault((buffer.shape, buffer.strides, buffer.packed), len(self._layouts))
        if place == len(self._layouts):
            self._layouts.append(buffer.stored[1:3])
            if self.varies(buffer) and buffer.packed:
                self._packed = place
            elif self.varies(buffer):
                self._varying.append((place, buffer.shape[self.rank :], buffer.strides[self.rank - 1 :]))
        return place

    def layouts(self, sizes: Shape) -> list[Layout]:
        layouts = self._layouts.copy()
        for place, shape, strides in self._varying:
            for size in sizes[:0:-1]:
                strides = (strides[0] * size, *strides)
            layouts[place] = sizes + shape, strides
        if self._packed is not None:
            layouts[self._packed] = ((math.prod(sizes) * self.rest + 7) // 8,), (1,)
        return layouts

    def resized(self, buffer: Buffer, sizes: Shape) -> Buffer:
        if not self.varies(buffer):
            return buffer
        step, *inner = buffer.strides[self.rank - 1 :]
        strides = (*(step * math.prod(sizes[d + 1 :]) for d in range(self.rank)), *inner)
        return buffer._replace(shape=sizes + buffer.shape[self.rank :], strides=strides)
