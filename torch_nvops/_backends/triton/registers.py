"""Keeps a long elementwise program within a thread's registers.

A thread holds every live value once for each of its elements. So a long program gets few elements
for each thread, and its steps are put in an order that keeps few values alive. The backward of
`tanh(silu(x))` is derived in the order on the left, where x and h both wait for their slopes:

    h = silu(x)                     h = silu(x)
    t = tanh_slope(h)               s = silu_slope(x)     x is free from here on
    s = silu_slope(x)               t = tanh_slope(h)

Values are numbered as in a `Body`: the reads, then the numbers, then the steps.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...triton_kernels.elementary import pinned
from ...triton_kernels.steps import Body, Statement
from .blocks import power_below


@dataclass
class Tuning:
    """Chosen once. Nothing is tuned at run time."""

    registers: int = 128  # of a thread's 255. The rest are for addresses, and for formulas' own values.
    steps: int = 384  # times a thread's elements. The compiler's time grows faster than their number.
    roomy_elements: int = 16  # a program that leaves room for so many in a thread keeps its order


TUNING = Tuning()
_PERIODIC = ("sin", "cos", "tan", "cos_slope", "tan_slope")  # each has a loop for huge angles
_PERIODIC_STEPS = 12  # what one of those counts as


class Fitted(NamedTuple):
    body: Body
    elements: int  # for each thread, at most
    is_long: bool


def fit(body: Body, varies: Sequence[bool]) -> Fitted:
    """`varies` says, for each read, whether it differs from element to element."""
    steps = dict(enumerate(body.steps, len(varies) + len(body.number_types)))
    sizes = _sizes(body, varies)
    schedule = _Schedule(steps, sizes, body.results)
    length = sum(_length(step) for value, step in steps.items() if sizes[value])

    by_registers = TUNING.registers // max(schedule.peak, 1)
    by_length = TUNING.steps // max(length, 1)
    elements = power_below(min(by_registers, by_length))
    if elements >= TUNING.roomy_elements:
        return Fitted(body, elements, is_long=False)
    return Fitted(_reordered(body, schedule), elements, is_long=True)


def _sizes(body: Body, varies: Sequence[bool]) -> list[int]:
    """The registers that each value takes for an element. What all elements share takes none."""
    sizes = [int(each) for each in varies] + [0] * len(body.number_types)
    for step in body.steps:
        registers = 2 if step.dtype.primitive_bitwidth == 64 else 1
        sizes.append(registers if any(sizes[operand] for operand in step.operands) else 0)
    return sizes


def _length(step: Statement) -> int:
    return _PERIODIC_STEPS if step.formula.__name__ in _PERIODIC else 1


class _Schedule:
    """An order of the steps in which each moves up as soon as it frees as many registers as it takes.

    So an activation's slope follows its value at once, and neither their operand nor the terms that
    they share wait for the backward sweep.
    """

    def __init__(self, steps: dict[int, Statement], sizes: list[int], results: Sequence[int]) -> None:
        self.steps = steps
        self.sizes = sizes
        self._results = results
        self._users: dict[int, set[int]] = defaultdict(set)  # of each value: those still to come
        for value, step in steps.items():
            for operand in step.operands:
                self._users[operand].add(value)

        # The steps in their new order, each with whether it has moved up. Those that cost nothing lead.
        self.has_moved_up = {value: False for value in steps if not sizes[value]}
        self._live = sum(size for value, size in enumerate(sizes) if value not in steps)
        self.peak = self._live  # the most registers that are held for an element

        movable: set[int] = set()
        for due in steps:
            while due not in self.has_moved_up:
                value = min(movable, default=due)
                self._append(value, has_moved_up=value != due)
                movable.discard(value)
                movable.update(filter(self._may_move_up, self._affected_by(value)))

    def _append(self, value: int, has_moved_up: bool) -> None:
        self._live += self._growth(value)
        self.peak = max(self.peak, self._live)
        self.has_moved_up[value] = has_moved_up
        for operand in self.steps[value].operands:
            self._users[operand].discard(value)

    def _growth(self, value: int) -> int:
        """The registers that this step takes, less those of the operands that it is the last to use."""
        operands = set(self.steps[value].operands)
        freed = [each for each in operands if len(self._users[each]) == 1 and each not in self._results]
        return self.sizes[value] - sum(self.sizes[each] for each in freed)

    def _affected_by(self, value: int) -> set[int]:
        """The steps that can now be computed, or are now the last to use an operand."""
        related = (value, *self.steps[value].operands)
        return {user for each in related if self.sizes[each] for user in self._users[each]}

    def _may_move_up(self, value: int) -> bool:
        operands = self.steps[value].operands
        is_ready = all(each in self.has_moved_up or each not in self.steps for each in operands)
        return is_ready and self._growth(value) <= 0


def _reordered(body: Body, schedule: _Schedule) -> Body:
    leaves = len(schedule.sizes) - len(body.steps)
    renumbered = {leaf: leaf for leaf in range(leaves)}
    steps: list[Statement] = []
    for value, has_moved_up in schedule.has_moved_up.items():
        step = schedule.steps[value]
        steps.append(replace(step, operands=tuple(renumbered[each] for each in step.operands)))
        # The compiler would move the step back down. In float64 it has no room for any such liberty.
        if has_moved_up or schedule.sizes[value] == 2:
            steps.append(Statement(pinned, (leaves + len(steps) - 1,), step.dtype))
        renumbered[value] = leaves + len(steps) - 1
    return Body(body.number_types, tuple(steps), tuple(renumbered[each] for each in body.results))
