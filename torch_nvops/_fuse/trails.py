"""The ways that fused functions' bodies have gone before. While a body follows one, nothing is put on its tape.

    x * 2.0       waypoint.next[mul, 0, NUMBER]      0 and 1 are the arguments
    elu(_)        waypoint.next[elu, 2]              2 is the first step
    _ * y         waypoint.next[mul, 3, 1]
    return _      waypoint.endings[4]                the launch

Each key also has the grad mode and autocast's types, and a function's has its other arguments.

The first waypoint goes by the arguments' types without their leading sizes, and only steps within rows lead on from it.
So a trail serves every batch size and length. At any other step, the tape first catches up with the trail.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from .._caching import Cache
from .._record.handles import TensorType
from .._record.modes import Modes
from .._record.signatures import Signature, leading_pattern

NUMBER = -1  # in the place of an operand's index: any Python number
_NEXT_STEPS = 256
_STARTS = 1024


class TrailStep(NamedTuple):
    signature: Signature  # in the call that first took the step
    sizes: Sequence[int]  # the leading sizes of that call
    operands: Sequence[int]  # their indices


class Waypoint:
    def __init__(self, steps: tuple[TrailStep, ...] = ()) -> None:
        self.steps = steps  # that lead here
        self.is_view = bool(steps) and steps[-1].signature.kind.aliases
        # By a call's key. A call that returns its first argument leads back here.
        self.next: Cache[Hashable, Waypoint] = Cache(_NEXT_STEPS)
        self.endings: Cache[Hashable, Any] = Cache(_NEXT_STEPS)  # how to compute what the body returns from here


class Start(NamedTuple):
    waypoint: Waypoint
    sizes: Sequence[int]  # the leading sizes of these arguments


_first_waypoints: Cache[Hashable, Waypoint] = Cache(_STARTS, lambda _: Waypoint())


def _start(key: tuple[Modes | TensorType, ...]) -> Start:
    modes, *types = key
    pattern, sizes = leading_pattern(*types)
    return Start(_first_waypoints[modes, pattern], sizes)


STARTS: Cache[tuple[Any, ...], Start] = Cache(_STARTS, _start)  # by the modes and the arguments' types
