"""Arithmetic on evenly spaced columns, which are ranges with a positive step.

intersection(range(0, 12, 2), range(0, 12, 3))     range(0, 12, 6)
difference(range(12), range(0, 12, 3))             [range(1, 12, 3), range(2, 12, 3)]
"""

import math
from bisect import bisect_left


def select(whole: range, indices: range) -> range:
    """The columns at these places of `whole`."""
    return whole[indices.start : indices.stop : indices.step]


def indices_in(whole: range, part: range) -> range:
    """The inverse of `select`."""
    step = part.step // whole.step if len(part) > 1 else 1
    return range(whole.index(part[0]), whole.index(part[-1]) + 1, step)


def intersection(a: range, b: range) -> range:
    step = math.lcm(a.step, b.step)
    # The pattern repeats after `step` columns. So the first common one, if any, is this near b's start.
    from_start_of_b = a[bisect_left(a, b.start) :]
    candidates = from_start_of_b[: step // a.step]
    first = next((column for column in candidates if column in b), a.stop)
    return range(first, min(a.stop, b.stop), step)


def difference(a: range, b: range) -> list[range]:
    """Few ranges that together hold the columns of a that are not in b."""
    common = intersection(a, b)
    if not common:
        return [a]
    holes = indices_in(a, common)
    are_few = len(holes) < holes.step
    parts = _between_holes(a, holes) if are_few else _beside_holes(a, holes)
    return [part for part in parts if part]


def _between_holes(columns: range, holes: range) -> list[range]:
    """A range for each stretch from one hole to the next."""
    stretches = [columns[hole + 1 : hole + holes.step] for hole in holes[:-1]]
    return [columns[: holes[0]], *stretches, columns[holes[-1] + 1 :]]


def _beside_holes(columns: range, holes: range) -> list[range]:
    """A range for each other place in the holes' period: the odd columns, if the even ones are holes."""
    phase = holes[0] % holes.step
    start = holes[0] - phase
    stop = holes[-1] - phase + holes.step
    other_phases = [each for each in range(holes.step) if each != phase]
    combs = [columns[start + each : stop : holes.step] for each in other_phases]
    return [columns[:start], *combs, columns[stop:]]
