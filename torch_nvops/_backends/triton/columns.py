"""Arithmetic on evenly spaced columns, which are ranges with a positive step."""

import math
from bisect import bisect_left


def select(whole: range, indices: range) -> range:
    return whole[indices.start : indices.stop : indices.step]


def indices_in(whole: range, part: range) -> range:
    """The inverse of `select`."""
    return range(whole.index(part[0]), whole.index(part[-1]) + 1, part.step // whole.step if len(part) > 1 else 1)


def intersection(a: range, b: range) -> range:
    step = math.lcm(a.step, b.step)
    first = next((column for column in a[bisect_left(a, b.start) :][: step // a.step] if column in b), a.stop)
    return range(first, min(a.stop, b.stop), step)


def difference(a: range, b: range) -> list[range]:
    """Few ranges that together hold the columns of a that are not in b."""
    if not (common := intersection(a, b)):
        return [a]
    holes = indices_in(a, common)
    if len(holes) < holes.step:
        parts = [a[: holes[0]], *(a[hole + 1 : hole + holes.step] for hole in holes[:-1]), a[holes[-1] + 1 :]]
    else:
        phase = holes[0] % holes.step
        start, stop = holes[0] - phase, holes[-1] - phase + holes.step
        parts = [a[:start], *(a[start + k : stop : holes.step] for k in range(holes.step) if k != phase), a[stop:]]
    return [part for part in parts if part]
