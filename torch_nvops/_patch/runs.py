"""Decides what becomes of a run: the pending steps that a value depends on. It is fused whole, or cut into parts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import compress
from typing import Any, NamedTuple

from torch import Tensor

from .._fuse.printing import describe
from .._ir.program import program_of
from .._ir.value import Refusal, Value, leaf
from .._ops.reshaping import PENDING, View
from .._ops.rows import total
from .._runtime.lookup import plan_for
from .gain import Line, Unfused, is_exact

_NAMES = "xyzuvwabcdefgh"


class Cut(NamedTuple):
    """These lines are computed first, each as a run of its own. With none, the run is one step, and left to torch."""

    first: Sequence[int]
    text: str = ""  # why, for the report
    commits: bool = False


def _views(value: Value, path: tuple[View, ...] = ()) -> Iterator[tuple[Value, tuple[View, ...]]]:
    """The value, and the views that steps have taken of it, each with the way there."""
    yield value, path
    for view, viewed in (value.views or {}).items():
        yield from _views(viewed, (*path, view))


class Fusion:
    """A run's program, and how to call it. It holds no tensors, so it serves every run with the same lines."""

    def __init__(self, values: Sequence[Any], leaves: Sequence[Value], results: list[int]) -> None:
        self.results, self.views = results, list[View]()
        *others, last = (values[place] for place in results)
        while last.op is PENDING:
            self.views.insert(0, last.detail)
            (last,) = last.operands
        self.program, tensors, self.numbers = program_of([*others, last], "torch")
        sources = {id(each.tensor): (i, path) for i, root in enumerate(leaves) for each, path in _views(root)}
        if any(id(tensor) not in sources for tensor in tensors):
            raise Refusal
        self.sources = [sources[id(tensor)] for tensor in tensors]
        names = [_NAMES[i] if i < len(_NAMES) else f"x{i}" for i, _ in self.sources]
        self.text = "; ".join(describe(self.program, names, self.numbers).splitlines())

    def tensors(self, leaves: Sequence[Tensor]) -> list[Tensor]:
        return [reduce(lambda t, view: view.of(t), path, leaves[i]) if path else leaves[i] for i, path in self.sources]

    def weigh(self, lines: Sequence[Line], leaves: Sequence[Tensor], needs: Sequence[bool], unfused: Unfused) -> Fusion:
        """At worst other layers keep the results and the inputs anyway, so that only intermediates are a sure gain."""

        def size(places: Iterable[int]) -> int:
            return sum((leaves[~place] if place < 0 else lines[place].step.sample).nbytes for place in places)

        inputs, ours, extra_bytes = [~i for i, _ in self.sources], set[int](), 0
        self.bytes_moved = unfused.moved - size({*inputs, *self.results})
        if any(own := tuple(needs[~place] for place in inputs)):
            plan, places = plan_for(self.program, self.tensors(leaves), own), [*inputs, *self.results, *self.results]
            assert plan.gradient
            ours = {places[slot] for slot in plan.gradient.saved if slot < len(places)}
            extra_bytes = sum(each.nbytes for each in plan.extras(plan.gradient))
            self.bytes_moved -= size([*ours, *self.results, *compress(inputs, own)])
        exposed, dropped = ours - unfused.kept, unfused.kept - ours - {len(lines) - 1}
        sure = size(place for place in dropped - {*self.results} if place >= 0) + unfused.other_bytes
        self.bytes_kept = size(place for place in dropped if place < 0) + sure - size(exposed) - extra_bytes
        self.keeps_more = self.bytes_kept < 0 or size(exposed) > sure
        self.exposed = [slot for slot, place in enumerate(inputs) if place in exposed] if exposed else None
        return self


def _pending(places: Iterable[int]) -> list[int]:
    return sorted({place for place in places if place >= 0})


def _first_kept(lines: Sequence[Line], unfused: Unfused) -> list[int]:
    """The earliest intermediates that torch keeps, each before any cast that widens it."""
    after, first = set[int](), []
    for place, line in enumerate(lines[:-1]):
        if any(each >= 0 and (each in unfused.kept or each in after) for each in line.operands):
            after.add(place)
        elif place in unfused.kept:
            is_widened = line.step.name == "cast" and line.step.sample.nbytes > line.step.operands[0].nbytes
            first.append(line.operands[0] if is_widened and line.operands[0] >= 0 else place)
    return _pending(first)


def _may_be_result(lines: Sequence[Line], values: Sequence[Any], place: int) -> bool:
    """Whether the kernel can write this intermediate too."""
    is_plain = all(each.op is not PENDING and each.op is not total for each in (values[-1], values[place]))
    return is_plain and not lines[place].step.aliases and values[place].shape == values[-1].shape


def decide(lines: Sequence[Line], leaves: Sequence[Tensor], needs: Sequence[bool]) -> Fusion | Cut:
    """Whatever could change a result's bits is decided before `needs` is looked at."""
    last, operands = lines[-1], _pending(lines[-1].operands)
    if last.step.aliases or not (last.step.sample.is_floating_point() or last.is_committed):
        return Cut(operands)
    steps, is_committed = [line.step for line in lines if not line.step.aliases], any(x.is_committed for x in lines)
    names, exact = ", ".join(step.name for step in steps), all(map(is_exact, steps))
    is_alone = len(steps) == 1 and not is_committed and names != "dropout"
    alone = Cut(operands, f"{names}: alone, and backward would keep no less")
    if is_alone and not (exact and any(needs)):
        return alone

    # A gradient passes from one result of a kernel to its inputs, never through another result. So a value that the
    # forward may yet hook, store or differentiate by is computed first.
    readers = Counter(place for line in lines for place in line.operands)
    shared = [place for place, line in enumerate(lines[:-1]) if line.is_operand or line.readers > readers[place]]
    if first := [i for i, line in enumerate(lines[:-1]) if line.is_held or (i in shared and line.step.aliases)]:
        return Cut(first)
    inputs, values = [leaf(each) for each in leaves], list[Any]()
    try:
        for line in lines:
            call = line.step.call
            values.append(call.apply(call.spelling, [values[i] if i >= 0 else inputs[~i] for i in line.operands]))
        if first := [place for place in shared if not _may_be_result(lines, values, place)]:
            return Cut(first)
        whole = Fusion(values, inputs, [*shared, len(lines) - 1])
    except (Refusal, ValueError):  # a view that cannot be moved to the inputs, a step after a total, or too many steps
        return Cut(_pending(lines[min(len(values), len(lines) - 1)].operands) or operands)

    def best(needs: Sequence[bool]) -> Fusion | Cut:
        """Writing what torch would first keep, and keeping that, may be less than keeping the inputs."""
        unfused = Unfused(lines, needs)
        first, choices = _first_kept(lines, unfused), [whole]
        if more := [place for place in first if place not in shared and _may_be_result(lines, values, place)]:
            choices.append(Fusion(values, inputs, [*more, *whole.results]))
        weighed = [each.weigh(lines, leaves, needs, unfused) for each in choices]
        if gaining := [each for each in weighed if not each.keeps_more]:
            return max(gaining, key=lambda each: each.bytes_kept)
        slices = [place for place, root in unfused.roots.items() if root < 0]  # a slice costs less than its base
        return Cut(slices or first or operands, f"{names}: backward would keep more")

    if not exact and not is_committed and type(cut := best([x.is_floating_point() for x in leaves])) is Cut:
        return cut
    decision = best(needs)
    if is_alone:
        return decision if isinstance(decision, Fusion) and decision.bytes_kept > 0 else alone
    return decision if isinstance(decision, Fusion) else decision._replace(commits=True) if operands else whole
