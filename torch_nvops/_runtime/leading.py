"""How a call's tensors change with its leading sizes, as they do from one expert or packed batch to the next.

For x of shape (8, 512, 1024) and a bias, the two leading dimensions act as one of 4,096. Another call
with (3, 700, 1024) then differs in one number, so the same kernel and the same plan of strides serve it.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .._backends.task import Buffer
from .._ir.frames import Over
from .._ir.graph import Code
from .._ir.shapes import Shape, Strides
from .layouts import Domain, Layout

_MARK = 2**50  # sizes from here on stand for the leading ones, so that these can be told from all others


class _Varying(NamedTuple):
    """A layout without its leading sizes."""

    place: int
    shape: Shape
    strides: Strides  # from that of the last leading dimension on


class Leading:
    """The first `rank` dimensions of a domain. If that is 0, no size may change."""

    def __init__(
        self, code: Code, domain: Domain, inputs: Sequence[Buffer], outputs: Sequence[Buffer], ranks: Iterable[int]
    ) -> None:
        """It takes the first of `ranks` that will do."""
        self._domain = domain
        self._is_staged = code.is_staged
        for self.rank in (*ranks, 0):
            self.sizes = domain.shape[: self.rank]
            if not self.rank or (self._act_as_one(inputs, outputs) and self._suit_stages(code, inputs, outputs)):
                break
        self.rest = math.prod(domain.shape[self.rank :])
        self._layouts: list[Layout] = []
        self._varying: list[_Varying] = []
        self._places: dict[tuple[object, ...], int] = {}
        self._packed: int | None = None  # the place of the bit masks

    def varies(self, buffer: Buffer) -> bool:
        whole = self._domain.shape
        # Beside rows, a stage may walk a tensor with an element for each, as `mask.sum()` does in a masked loss.
        has_rank = len(buffer.shape) == len(whole) or (self._is_staged and (*buffer.shape, 1) == whole)
        return 0 < self.rank <= len(buffer.shape) and has_rank and buffer.shape[: self.rank] == self.sizes

    def _act_as_one(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> bool:
        """Whether the dimensions are outermost in memory, and each buffer has them either whole or not at all."""
        domain, rank = self._domain, self.rank

        def follows(buffer: Buffer) -> bool:
            shape, strides = buffer.shape, buffer.strides
            if self.varies(buffer):
                return all(strides[d - 1] == strides[d] * shape[d] for d in range(1, rank))
            own_leading = shape[: max(rank + len(shape) - len(domain.shape), 0)]
            return 0 in shape or math.prod(own_leading) == 1

        return (
            0 not in domain.shape
            and self.sizes[-1] > 1
            and list(domain.order[-rank:]) == list(reversed(range(rank)))
            and all(map(follows, (*inputs, *outputs)))
            and all(each.strides[rank - 1] == math.prod(each.shape[rank:]) for each in outputs if self.varies(each))
        )

    def _suit_stages(self, code: Code, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> bool:
        """Whether each value has all of the dimensions or none. So `x.sum(0)` has only one leading dimension."""
        if not code.is_staged:
            return True
        marks = tuple(range(_MARK, _MARK + self.rank))
        shapes = [self.resized(each, marks).shape for each in inputs]
        sources = [each.detail.source for each in code.instructions if isinstance(each.detail, Over)]
        try:
            found = [tuple(size for size in frame.shape(shapes) if size >= _MARK) for frame in (*code.frames, *sources)]
        except RuntimeError:  # two tensors broadcast only because a leading size equals another by chance
            return False
        results = zip(code.results, outputs, strict=True)
        results_follow = all(bool(found[result]) == self.varies(output) for result, output in results)
        return results_follow and set(found) <= {(), marks}

    def place(self, buffer: Buffer) -> int:
        """Has `layouts` list the layout in which this is stored, and says where."""
        place = self._places.setdefault((buffer.shape, buffer.strides, buffer.packed), len(self._layouts))
        if place == len(self._layouts):
            self._layouts.append((buffer.stored.shape, buffer.stored.strides))
            if self.varies(buffer) and buffer.packed:
                self._packed = place
            elif self.varies(buffer):
                self._varying.append(_Varying(place, buffer.shape[self.rank :], buffer.strides[self.rank - 1 :]))
        return place

    def layouts(self, sizes: Shape) -> list[Layout]:
        """Of each buffer that has a place, at these leading sizes."""
        layouts = self._layouts.copy()
        for place, shape, strides in self._varying:
            for size in reversed(sizes[1:]):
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
