"""A backward pass that is just like an earlier one of its plan looks nothing up: one guard, and the launch.

Its tensors are `given` in a row: the gradients that are there, then the saved tensors, then any that readers have
posted. A `key` says which gradients those are.
"""

from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from torch import Tensor, is_grad_enabled

from .._backends.task import Runner
from .._compat import MISALIGNED, escapes_matcher, matcher
from .derived import Unplanned
from .plan import Places, Plan, remember


class _Repeat(NamedTuple):
    key: Hashable
    count: int  # type: ignore[assignment] # of the given tensors
    matches: Callable[..., bool]
    by_slot: Callable[[Sequence[Any]], Sequence[Any]]  # from `(None, *given)`
    run: Runner | None
    gradients: Callable[[Sequence[Any]], tuple[Any, ...]]  # from `(None, *slots, *results)`


def remember_repeat(
    plan: Plan,
    key: Hashable,
    given: Sequence[Tensor],
    slots: Sequence[Tensor | None],
    backward: Plan | None,
    places: Places,
) -> None:
    """For a direct pass with no graph of its own, if a guard can know its tensors and it uses them as they come."""
    place_of = {id(each): place for place, each in enumerate((None, *given))}
    are_distinct = len(place_of) == 1 + len(given)
    are_aligned = not any(tensor.data_ptr() & MISALIGNED for tensor in given)
    are_as_they_come = all(id(each) in place_of for each in slots)
    if plan.is_derived or not (are_distinct and are_aligned and are_as_they_come):
        return
    by_slot = itemgetter(*[place_of[id(each)] for each in slots])
    gradients = itemgetter(0, *[0 if place is None else 1 + place for place in places])
    run = backward.forward if backward else None
    remember(plan.backward_repeats, _Repeat(key, len(given), matcher(given, {}), by_slot, run, gradients))


def run_repeat(
    plan: Plan | Unplanned, key: Hashable, given: Sequence[Tensor], numbers: Sequence[Any]
) -> tuple[Tensor | None, ...] | None:
    """What the Function's `backward` returns. None if no such pass has run before."""
    if type(plan) is not Plan or is_grad_enabled():
        return None
    for its_key, count, matches, by_slot, run, gradients in plan.backward_repeats:
        if its_key != key or count != len(given) or not matches(*given) or escapes_matcher():
            continue
        for tensor in given:
            if tensor.data_ptr() & MISALIGNED:
                return None
        slots = by_slot((None, *given))
        return gradients((None, *slots, *run(slots, numbers)) if run else (None, *slots))
    return None
