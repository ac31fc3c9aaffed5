"""Decides what becomes of a run: the pending steps that a value depends on. It is fused whole, or cut into parts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._fuse.printing import describe
from .._ir.program import program_of
from .._ir.value import Refusal, Value, leaf
from .._ops.reshaping import PENDING, View
from .._runtime.lookup import plan_for
from .gain import Line, Unfused, is_exact, main_op
from .liveness import Use

_NAMES = "xyzuvwabcdefgh"


class Cut(NamedTuple):
    """These lines are computed first, each as a run of its own. With none, the run is one step, and left to torch."""

    first: Sequence[int]
    text: str = ""  # why, for the report
    commits: bool = False


class Kept(NamedTuple):
    """What backward keeps of a fused run, beside what torch would."""

    saves: int  # bytes
    is_more: bool
    exposed: bool  # it keeps a tensor that torch does not
    by_torch: list[int]  # the run's tensors that torch keeps
    moved: int  # the bytes of traffic that it saves


def _views(value: Value, path: tuple[View, ...] = ()) -> Iterator[tuple[Value, tuple[View, ...]]]:
    """The value, and the views that steps have taken of it, each with the way there."""
    yield value, path
    for view, viewed in (value.views or {}).items():
        yield from _views(viewed, (*path, view))


class Fused:
    """A run's program, and how to call it. It holds no tensors, so it serves every run with the same lines."""

    kept: Kept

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
        tensors = []
        for i, path in self.sources:
            tensors.append(leaves[i])
            for view in path:
                tensors[-1] = view.of(tensors[-1])
        return tensors

    def compare(self, lines: Sequence[Line], leaves: Sequence[Tensor], needs: Sequence[bool]) -> tuple[Kept, Unfused]:
        """At worst other layers keep the results and the inputs anyway, so that only intermediates are a sure gain."""
        unfused, tensors = Unfused(lines, needs), self.tensors(leaves)
        places = [*(~i for i, _ in self.sources), *[None] * len(self.results), *self.results]  # by backward's slots

        def size(these: Iterable[int]) -> int:
            return sum(leaves[~place].nbytes if place < 0 else lines[place].step.form.bytes for place in these)

        ours, extra_bytes, moved = set[Any](), 0, size([*{*places[: len(tensors)]}, *self.results])  # type: ignore[list-item]
        if any(own := tuple(needs[i] for i, _ in self.sources)):
            plan = plan_for(self.program, tensors, own)
            assert plan.gradient
            ours = {places[slot] for slot in plan.gradient.saved if slot < len(places)}
            extra_bytes = sum(each.nbytes for each in plan.extras(plan.gradient))
            moved += size([*ours, *self.results, *(~i for i, needed in enumerate(needs) if needed)])
        cost, dropped = size(ours - unfused.kept), unfused.kept - ours - {*self.results}
        sure = size(place for place in dropped if place >= 0) + unfused.other_bytes
        saves = size(place for place in dropped if place < 0) + sure - cost - extra_bytes
        by_torch = [~place for place in unfused.kept if place < 0]
        return Kept(saves, saves < 0 or cost > sure, cost > 0, by_torch, unfused.moved - moved), unfused


def _pending(places: Iterable[int]) -> list[int]:
    return sorted({place for place in places if place >= 0})


def _first_kept(lines: Sequence[Line], unfused: Unfused) -> list[int]:
    """Where to cut a run that would keep too much: at slices of its inputs, or else at what torch first keeps."""
    if slices := [place for place, root in unfused.roots.items() if root < 0]:
        return slices
    after: set[int] = set()
    for place, line in enumerate(lines):
        if any(each >= 0 and (each in unfused.kept or each in after) for each in line.operands):
            after.add(place)
    return _pending(unfused.kept - after - {len(lines) - 1}) or _pending(lines[-1].operands)


def _wanted_elsewhere(lines: Sequence[Line]) -> tuple[list[int], list[int]]:
    """Of the intermediates that other code will read, those that must be computed first, and the further results.

    A gradient passes from one result of a kernel to its inputs, never through another result. So a value that the
    forward may yet hook, store or differentiate by is computed first.
    """
    readers, first, results = Counter(place for line in lines for place in line.operands), [], []
    for place, (step, _, holder, count, _) in enumerate(lines[:-1]):
        if holder == Use.NONE and count == readers[place]:
            continue
        is_alike = not step.aliases and step.form.shape == lines[-1].step.form.shape
        (results if holder != Use.ANY and is_alike else first).append(place)
    return first, results


def decide(lines: Sequence[Line], leaves: Sequence[Tensor], needs: Sequence[bool]) -> Fused | Cut:
    """Whatever could change a result's bits is decided before `needs` is looked at."""
    last, operands = lines[-1].step, _pending(lines[-1].operands)
    steps = [line.step for line in lines if not line.step.aliases]
    names = ", ".join(main_op(step).name for step in steps)
    is_committed = any(line.is_committed or main_op(line.step).name == "dropout" for line in lines)
    if last.aliases or not (last.form.sample.is_floating_point() or lines[-1].is_committed):
        return Cut(operands)
    is_alone, exact = len(steps) == 1 and not is_committed, all(map(is_exact, steps))
    alone = Cut(operands, f"{names}: alone, and backward would keep no less")
    if is_alone and not (exact and any(needs)):
        return alone
    first, results = _wanted_elsewhere(lines)
    if first:
        return Cut(first)

    inputs, values = [leaf(each) for each in leaves], list[Any]()
    try:
        for line in lines:
            values.append(line.step.record([values[each] if each >= 0 else inputs[~each] for each in line.operands]))
        if results and any(
            op is PENDING or op.name == "total" for op in [values[-1].op, *(values[r].op for r in results)]
        ):
            return Cut(results)
        fused = Fused(values, inputs, [*results, len(lines) - 1])
    except (Refusal, ValueError):  # a view that cannot be moved to the inputs, a step after a total, or too many steps
        return Cut(_pending(lines[min(len(values), len(lines) - 1)].operands) or operands)

    too_much = f"{names}: backward would keep more"
    if not exact and not any(line.is_committed for line in lines):
        kept, unfused = fused.compare(lines, leaves, [each.is_floating_point() for each in leaves])
        if kept.is_more:
            return Cut(_first_kept(lines, unfused), too_much)
    fused.kept, unfused = fused.compare(lines, leaves, needs)
    if is_alone and (fused.kept.saves <= 0 or fused.kept.is_more):
        return alone
    if fused.kept.is_more and operands:
        return Cut(_first_kept(lines, unfused), too_much, commits=True)
    return fused
