"""The structure of a tape, without its tensors and sizes. Equal structures are one object.

After `h = x * y; g = silu(h)`, the recording is:

    0  input
    1  input
    2  mul(0, 1)
    3  silu(2)

Recording `silu` was the look-up `recording.extended[silu_kind, 2]`.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from .._caching import Cache
from .._ir.graph import picker

if TYPE_CHECKING:
    from .signatures import StepKind

_NEXT_STEPS = 256
_FIRST_STEPS = 8192  # every run of every model begins at the empty recording
_DECISIONS = 256


class Step(NamedTuple):
    kind: StepKind  # None for an input
    operands: tuple[int, ...] = ()  # their positions
    is_committed: bool = False  # torch may not compute it: in the other grad mode it is fused, and the bits must agree


INPUT = Step(None)  # type: ignore[arg-type]


class Recording:
    def __init__(self, steps: tuple[Step, ...]) -> None:
        self.steps = steps
        # By the next step's kind and the positions of its operands. A position past the end is a new input.
        self.extended: Cache[tuple[Any, ...], Recording] = Cache(_NEXT_STEPS if steps else _FIRST_STEPS, self._extend)
        # What the front end has decided to do with it, by whatever else that depends on.
        self.decisions: Cache[Hashable, Any] = Cache(_DECISIONS)
        self.is_checked = False  # the front end has seen that more steps may follow

    def _extend(self, key: tuple[Any, ...]) -> Recording:
        kind, *operands = key
        new_inputs = max(0, max(operands) + 1 - len(self.steps))
        return recording_of((*self.steps, *[INPUT] * new_inputs, Step(kind, tuple(operands))))

    def run_of(self, position: int) -> tuple[Recording, Any]:
        """The recording of this step and all that it is made from, and what picks those from a tape's lists."""
        if ("run", position) not in self.decisions:
            kept = with_operands(self.steps, [position])
            steps = (
                self.steps[old]._replace(operands=tuple(map(kept.index, self.steps[old].operands))) for old in kept
            )
            self.decisions.put(("run", position), (recording_of(tuple(steps)), picker(kept)))
        return self.decisions["run", position]

    @cached_property
    def keeps_order(self) -> bool:
        """Whether none of its views may put the elements in another order."""
        views = [kind.callee.spelling.name for kind, *_ in self.steps if kind and kind.aliases]
        return {*views} <= {"view", "reshape", "flatten", "unsqueeze"}

    @cached_property
    def pick_steps(self) -> Any:
        return picker([position for position, step in enumerate(self.steps) if step.kind is not None])

    @cached_property
    def pick_inputs(self) -> Any:
        return picker([position for position, step in enumerate(self.steps) if step.kind is None])


recording_of = lru_cache(maxsize=16384)(Recording)
EMPTY = Recording(())


def with_operands(steps: Sequence[Step], positions: Iterable[int]) -> list[int]:
    """These positions and all that they are made from, in order."""
    found = set(positions)
    for position in reversed(range(max(found, default=-1) + 1)):
        if position in found:
            found.update(steps[position].operands)
    return sorted(found)
