"""A performance target, and its verdict."""

import statistics
from collections.abc import Mapping
from typing import NamedTuple

from .estimates import Estimate


class Target(NamedTuple):
    claim: str
    bound: float
    figures: Mapping[str, Estimate | None]  # by what each was measured on
    at_most: bool = False
    is_complete: bool = True  # no job of its part failed

    def _holds(self, figure: float) -> bool:
        return figure <= self.bound if self.at_most else figure >= self.bound

    def _verdict(self, figure: Estimate) -> str:
        ends = self._holds(figure.low), self._holds(figure.high)
        if all(ends):
            return "met"
        return "unclear" if any(ends) else "missed"

    @property
    def measured(self) -> dict[str, Estimate]:
        """Worst first."""
        pairs = [(label, figure) for label, figure in self.figures.items() if figure]
        return dict(sorted(pairs, key=lambda pair: pair[1].value, reverse=self.at_most))

    def judged(self, verdict: str) -> dict[str, Estimate]:
        return {label: figure for label, figure in self.measured.items() if self._verdict(figure) == verdict}

    @property
    def verdict(self) -> str:
        """A figure whose range has the bound inside it is unclear."""
        if not self.measured:
            return "unmeasured"
        if self.judged("missed"):
            return "missed"
        return "met" if self.is_complete and not self.judged("unclear") else "unclear"

    @property
    def goal(self) -> str:
        return f"{self.claim} {'≤' if self.at_most else '≥'} {self.bound:.3g}"

    @property
    def evidence(self) -> str:
        figures = self.measured
        if not figures:
            return ""
        label, worst = next(iter(figures.items()))
        text = f"{worst.with_range('.3f')} ({label})"
        if len(figures) > 1:
            counts = [f"{len(self.judged(each))} {each}" for each in ("met", "unclear", "missed") if self.judged(each)]
            middle = statistics.median(figure.value for figure in figures.values())
            text = f"worst {text}, median {middle:.3f}; {', '.join(counts)}"
        return text if self.is_complete else f"{text}; some jobs gave no result"
