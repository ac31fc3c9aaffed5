"""A figure with its noise."""

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

_ENOUGH_SAMPLES = 5  # the true median lies between the least and the greatest of five in 94% of runs
_DOUBT = 1.3  # how far beyond fewer samples it is taken to lie


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)

    def with_range(self, spec: str) -> str:
        return f"{self:{spec}}" + (f" [{self.low:{spec}}, {self.high:{spec}}]" if self.low < self.high else "")


def exact(count: float) -> Estimate:
    return Estimate(count, count, count)


def median(samples: Iterable[float]) -> Estimate:
    """Its range holds both the middle half of the samples and the median's 95% confidence interval."""
    ordered = sorted(samples)
    n = len(ordered)
    outside = max(0, min(n // 4, math.floor(n / 2 - math.sqrt(n))))  # samples beyond each end
    doubt = 1 if n >= _ENOUGH_SAMPLES else _DOUBT
    return Estimate(statistics.median(ordered), ordered[outside] / doubt, ordered[-1 - outside] * doubt)


def ratios(times: Sequence[float], others: Sequence[float]) -> list[float]:
    """Round by round, so that a slow spell of the machine cancels."""
    return [time / other for time, other in zip(times, others, strict=True)]


def ratio(times: Sequence[float], others: Sequence[float]) -> Estimate:
    return median(ratios(times, others))


def geometric_mean(series: Iterable[Sequence[float]]) -> Estimate:
    return median(map(statistics.geometric_mean, zip(*series, strict=True)))
