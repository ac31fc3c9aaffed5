"""Keeps a long program within a thread's registers: by the order of its steps, and by giving a thread few elements."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ...triton_kernels.elementary import pinned
from ...triton_kernels.steps import Body, Statement
from .blocks import power_below

_REGISTERS = 128  # of a thread's 255. The rest are for addresses, and for the values inside a formula.
_STEPS = 384  # times a thread's elements. The compiler's time grows faster than their number.
_PERIODIC = dict.fromkeys(
    ("sin", "cos", "tan", "cos_slope", "tan_slope"), 12
)  # in steps: each has a loop for huge angles
_SHORT = 16  # elements for each thread: a program that can have so many needs no care


class Fitted(NamedTuple):
    body: Body
    elements: int  # for each thread, at most
    is_long: bool


def fit(body: Body, varies: Sequence[bool]) -> Fitted:
    """`varies` says, for each read, whether it differs from element to element."""
    steps = dict(enumerate(body.steps, len(varies) + len(body.number_types)))
    sizes = [*map(int, varies)] + [0] * len(body.number_types)  # in registers. What all elements share takes none.
    for step in steps.values():
        sizes.append(any(sizes[each] for each in step.operands) * (2 if step.dtype.primitive_bitwidth == 64 else 1))
    order, peak = _schedule(steps, sizes, body.results)
    length = sum(_PERIODIC.get(step.formula.__name__, 1) for value, step in steps.items() if sizes[value])
    elements = power_below(min(_REGISTERS // max(peak, 1), _STEPS // max(length, 1)))
    if elements >= _SHORT:
        return Fitted(body, elements, False)

    first = len(sizes) - len(steps)
    places = dict(enumerate(range(first)))
    ordered: list[Statement] = []
    for value, is_early in order.items():
        ordered.append(replace(steps[value], operands=tuple(places[each] for each in steps[value].operands)))
        if is_early or sizes[value] == 2:  # float64 leaves the compiler no room to spare
            ordered.append(Statement(pinned, (first + len(ordered) - 1,), steps[value].dtype))
        places[value] = first + len(ordered) - 1
    return Fitted(Body(body.number_types, tuple(ordered), tuple(places[each] for each in body.results)), elements, True)


def _schedule(steps: dict[int, Statement], sizes: list[int], results: tuple[int, ...]) -> tuple[dict[int, bool], int]:
    """The steps in a new order, each with whether it has moved up; and the most registers then held for an element.

    A step moves up as soon as it frees as many registers as it takes. So an activation's slope follows its value at
    once, and neither their operand nor the terms that they share wait for the backward sweep.
    """
    users: dict[int, set[int]] = defaultdict(set)  # those still to come
    for value, step in steps.items():
        for operand in step.operands:
            users[operand].add(value)
    order = {value: False for value in steps if not sizes[value]}

    def growth(value: int) -> int:
        freed = {each for each in steps[value].operands if len(users[each]) == 1 and each not in results}
        return sizes[value] - sum(sizes[each] for each in freed)

    def may_move_up(value: int) -> bool:
        return all(each in order or each not in steps for each in steps[value].operands) and growth(value) <= 0

    live = peak = sum(sizes[: len(sizes) - len(steps)])
    movable: set[int] = set()
    for due in steps:
        while due not in order:
            value = min(movable, default=due)
            live += growth(value)
            order[value], peak = value != due, max(peak, live)
            for operand in steps[value].operands:
                users[operand].discard(value)
            neighbours = set().union(*(users[each] for each in (value, *steps[value].operands) if sizes[each]))
            movable = (movable - {value}) | set(filter(may_move_up, neighbours))
    return order, peak
