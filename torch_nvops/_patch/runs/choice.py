"""Looks at one run: whether it is fused, with which results, or else where it is cut.

h = a + b;  y = relu(h) * 2        a `Fusion`, if that keeps no more for backward than torch does
the same, and h is returned        a `Cut`: h comes first, as a run of its own
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

from ..._ir.op import Kind
from ..._ir.value import Refusal, Value, upstream
from ..._ops.reshaping import PENDING
from ..._ops.views import take
from ..._record.handles import SHAPE
from ..._record.recordings import Step, with_operands
from ..._record.tape import Tape
from ..._runtime.lookup import plan_for
from ..._runtime.plan import Plan
from ..claims import ANY, OPERAND
from .actions import alias_readers, may_share_launch
from .costs import (
    LOSS_SHRINKS,
    Savings,
    Unfused,
    estimate_savings,
    is_exact,
    is_many_operators,
    name_of,
    saved_positions,
)
from .frozen import expand_with_copies
from .fusion import Fusion, RunLaunch
from .logits import saves_only_its_input
from .residuals import expand_with_kept

_MANY_TIMES = 16  # that a row is broadcast


class Situation(NamedTuple):
    """All that a decision depends on. The sequences go by position on the tape."""

    tape: Tape
    claims: Sequence[int]  # the strongest on each handle
    needs: Sequence[bool]  # the inputs that want a gradient


class Cut(NamedTuple):
    """One of these values is computed first, as a run of its own."""

    first: Sequence[int]
    reason: str = ""
    commits: bool = False  # the run is fused in the other grad mode


class Run:
    def __init__(self, situation: Situation, steps: Sequence[Step], last: int, goal: int) -> None:
        """`goal` is the value that was asked for, which may lie further on than the run's `last`."""
        self.tape, self.claims, self.needs = situation
        self.steps = tuple(steps)
        self.last = last
        self.goal = goal
        self.positions = self._run_of(last)
        self.signatures = {position: self.tape.handles[position].signature for position in self.positions}
        self.values: dict[int, Value] = {}

    def committed_steps(self) -> list[Step]:
        """The tape's steps, where torch may no longer compute those of this run whose bits would differ."""
        steps = list(self.steps)
        for position in self.positions:
            steps[position] = steps[position]._replace(is_committed=not is_exact(steps[position].kind))
        return steps

    def copies_that_may_show(self, fusion: Fusion) -> list[int]:
        """The inputs that the launch may get copies of, where that could change a stride of a dimension of size 1."""
        has_size_1 = any(1 in self.values[position].shape for position in fusion.results)
        if not (has_size_1 and any(self.needs) and len(self.positions) > 1):
            return []
        copied = fusion.not_private - Unfused(self.steps, self.signatures, self.needs).kept
        return [position for position in fusion.operands if position in copied and self.values[position].ndim > 1]

    def shared_with_gradients(self) -> list[int]:
        return [position for position in self._shared() if self.values[position].requires_grad]

    def inputs_not_behind(self, positions: Sequence[int]) -> list[int]:
        """The run's inputs that want a gradient, and that would get none from one of these values."""
        inputs = [each for each in with_operands(self.steps, [self.last]) if self.needs[each]]
        reached = [upstream([self.values[position]], by_gradients=True) for position in positions]
        return [each for each in inputs if not all(self.values[each] in values for values in reached)]

    def wide_inputs(self) -> list[int]:
        """The private inputs that want a gradient, and that have a wider type than another of their shape."""
        positions = with_operands(self.steps, [self.last])
        inputs = {each: self.values[each] for each in positions if self.needs[each] and self.claims[each] < ANY}
        return [
            position
            for position, own in inputs.items()
            if any(own.shape == each.shape and own.dtype.itemsize > each.dtype.itemsize for each in inputs.values())
        ]

    def keeping_less(self, fusion: Fusion, free: int) -> Fusion | None:
        """Another launch of the run, for when the input at `free` is kept anyway. None unless that gains."""
        other = self._fusion([*self._shared(), self.last])
        other.expand = partial(expand_with_kept, kept=free)
        launch = self._changed_launch(other)
        if launch is None:
            return None
        plan = self._plan(launch, self.needs)
        saved = saved_positions(launch, other.results, plan)
        before = saved_positions(fusion.first_launch, fusion.results, self._plan(fusion.first_launch, self.needs))

        unfused = Unfused(self.steps, self.signatures, self.needs)
        kept_anyway = {free, self.last}
        gains = unfused.size(saved - kept_anyway) < unfused.size(before - kept_anyway)
        needs_copies = (saved - before) & other.not_private or self._to_freeze(other, unfused, saved)
        keeps_more = estimate_savings(unfused, self.steps, launch, other.results, plan).keeps_more
        return other if gains and not (needs_copies or keeps_more) else None

    def _changed_launch(self, fusion: Fusion) -> RunLaunch | None:
        """That of a fusion with its own `expand`. None if there is none, although the steps as written have one."""
        assert fusion.expand is not None
        try:
            return RunLaunch(self.tape, fusion.expand(self.tape, fusion.results), fusion.results)
        except (Refusal, ValueError):
            return None

    def is_loss_of(self, logits: int) -> bool:
        """Whether the run is a scalar loss of this value, which is elementwise steps on one input."""
        if self.signatures[self.last].type[SHAPE] or self._shared() != [logits]:
            return False
        _, *others = with_operands(self.steps, [logits])
        kinds = [self.steps[position].kind for position in others]
        if None in kinds:  # a second input
            return False
        is_elementwise = all(op.kind is Kind.ELEMENTWISE for kind in kinds for op in kind.ops)
        is_loss = any(is_many_operators(self.steps[position].kind) for position in self.positions)
        return is_loss and is_elementwise and not any(kind.aliases for kind in kinds)

    def fusion_beside(self, logits: int) -> Fusion | None:
        """The whole run, which writes this value too. None unless it would be fused if nothing else read that."""
        as_if_trained = self._as_if_trained()
        claims = [0 if position == logits else claim for position, claim in enumerate(self.claims)]
        alone = Run(Situation(self.tape, claims, as_if_trained), self.steps, self.last, self.goal).choose()
        if not isinstance(alone, Fusion) or alone.expand or alone.results != [self.last]:
            return None
        self.tape.expand([self.last], self.values)
        plan = self._plan(RunLaunch(self.tape, self.values, [logits]), as_if_trained)
        if not (plan and saves_only_its_input(plan) and alone.first_launch.program.is_staged):
            return None
        fusion = self._fusion([logits, self.last])
        return None if with_operands(self.steps, [logits])[0] in fusion.not_private else fusion

    def _as_if_trained(self) -> list[bool]:
        return [each is not None and each.is_floating_point() for each in self.tape.tensors]

    def _plan(self, launch: RunLaunch, needs: Sequence[bool]) -> Plan | None:
        """None if it has no backward."""
        own_needs = launch.needs_among(needs)
        return plan_for(launch.program, launch.tensors(self.tape.tensors), own_needs) if own_needs else None

    def _pending(self, positions: Iterable[int]) -> list[int]:
        return sorted({position for position in positions if self.steps[position].kind is not None})

    def _is_view_of_an_input(self, position: int) -> bool:
        """Torch can take it at no cost. Slices of rows stay in the run, which writes their gradients side by side.

        Those of a broadcast operand do not: each block's partial sums would be as wide as the whole of it.
        """
        kind, operands, _ = self.steps[position]
        if not kind.aliases or self.steps[operands[0]].kind is not None:
            return False
        rows, all_rows = (self.signatures[each].type[SHAPE][:-1].numel() for each in (position, self.last))
        return kind.ops != (take,) or _MANY_TIMES * rows <= all_rows

    def _shared(self) -> list[int]:
        """The intermediates that something outside the run will read."""
        live = with_operands(self.steps, [self.goal, *(p for p, claim in enumerate(self.claims) if claim)])
        read_outside = {o for p in live if p not in self.positions for o in self.steps[p].operands}
        return [p for p in self.positions[:-1] if self.claims[p] >= OPERAND or p in read_outside]

    def choose(self) -> Fusion | Cut:
        last = self.steps[self.last]
        operands = self._pending(last.operands)
        is_floating = self.signatures[self.last].type[1].is_floating_point
        if last.kind.aliases or not (is_floating or last.is_committed or last.kind.is_random):
            return Cut(operands)
        if views := [*filter(self._is_view_of_an_input, self.positions)]:
            return Cut(views)

        kinds = [self.steps[p].kind for p in self.positions if not self.steps[p].kind.aliases]
        names = ", ".join(map(name_of, kinds))
        is_committed = any(self.steps[position].is_committed for position in self.positions)
        exact = all(map(is_exact, kinds))
        needs_gradient = any(self.needs[position] for position in with_operands(self.steps, [self.last]))
        is_alone = len(kinds) == 1 and not (is_committed or last.kind.is_random or is_many_operators(last.kind))
        alone = Cut(operands, f"{names}: alone, and backward would keep no less")
        if is_alone and not (exact and needs_gradient):
            return alone

        shared = self._shared()
        if held := [p for p in shared if self._may_be_seen(p)]:
            return Cut(held, f"{name_of(self.steps[held[0]].kind)}: its result is used elsewhere too")
        try:
            self.tape.expand([self.last], self.values)
            if apart := [p for p in shared if not self._may_be_result(p)]:
                return Cut(apart)
            if self._repeats_a_reduction():
                views = [p for p in self.positions if self.steps[p].kind.aliases and self._has_reduction(p)]
                return Cut(views or [p for p in operands if self._has_reduction(p)] or operands)
            if sums := self._large_sums_reduced_again():
                return Cut(sums)
            whole = self._fusion([*shared, self.last])
        except (Refusal, ValueError):  # such as a view that cannot be moved to the inputs, or too many steps
            failed = next((p for p in self.positions if p not in self.values), self.last)
            return Cut(self._pending(self.steps[failed].operands) or operands)

        if not exact and not is_committed:
            cut, _ = self._best(whole, self._as_if_trained(), names)
            if isinstance(cut, Cut) and (operands or not last.kind.is_random):
                return cut
        best, savings = self._best(whole, self.needs, names)
        if is_alone:
            return best if savings and savings.bytes_kept > 0 else alone
        if isinstance(best, Fusion):
            return best
        return best._replace(commits=True) if operands else whole

    def _has_reduction(self, position: int) -> bool:
        return any(op.kind is Kind.REDUCTION for p in self._run_of(position) for op in self.steps[p].kind.ops)

    def _run_of(self, position: int) -> list[int]:
        return self._pending(with_operands(self.steps, [position]))

    def _repeats_a_reduction(self) -> bool:
        """Whether several rows of the result share one reduction of a row, which each would have to do again."""
        last = self.values[self.last]
        rows = last.shape[:-1].numel()
        by_rows = [each for each in upstream([last]) if each.op.kind is Kind.REDUCTION]
        return any(each.shape[:-1].numel() < rows and each.operands[0].shape[-1:] > last.shape[-1:] for each in by_rows)

    def _large_sums_reduced_again(self) -> list[int]:
        """Such as a sum over two experts before a norm. Stages would pass it on in float32, and its gradient too."""
        kinds = {position: {op.kind for op in self.steps[position].kind.ops} for position in self.positions}
        reductions = [position for position in self.positions if kinds[position] & {Kind.REDUCTION, Kind.STAGED}]
        found = []
        for position in reductions[:-1]:
            signature = self.signatures[position]
            count, before = signature.type[SHAPE].numel(), signature.operand_types[0][SHAPE].numel()
            is_large = Kind.STAGED in kinds[position] and 1 < count < before < LOSS_SHRINKS * count
            if is_large and any(position in self._run_of(later)[:-1] for later in reductions):
                found.append(position)
        return found

    def _may_be_seen(self, position: int) -> bool:
        """Whether the program may get at this intermediate itself, and not only compute with it."""
        is_viewed = any(alias not in self.positions for alias in alias_readers(self.steps, position))
        return self.claims[position] >= ANY or self.steps[position].kind.aliases or is_viewed

    def _may_be_result(self, position: int) -> bool:
        """Whether the launch can write this intermediate too."""
        value, last = self.values[position], self.values[self.last]
        if self.steps[position].kind.aliases or value.op is PENDING or not may_share_launch(value, last):
            return False
        # Otherwise a backward pass from the last result would enter the graph of this one, where torch's does not.
        behind = [self.values[p] for p in self.positions if self.steps[p].kind.ops[0].name == "detach"]
        is_compared = any(not self.values[p].dtype.is_floating_point for p in self.positions if p > position)
        if not value.dtype.is_floating_point or not (behind or is_compared):
            return True
        return value in upstream([last], by_gradients=True)

    def _fusion(self, results: list[int]) -> Fusion:
        return Fusion(self.tape, self.steps, self.claims, self.needs, self.values, results, self.goal)

    def _best(self, whole: Fusion, needs: Sequence[bool], names: str) -> tuple[Fusion | Cut, Savings | None]:
        """Writing what torch would first keep, and keeping that, may be less than keeping the inputs."""
        unfused = Unfused(self.steps, self.signatures, needs)
        first_kept = self._first_kept(unfused)
        choices = [whole]
        if more := [p for p in first_kept if p not in whole.results and self._may_be_result(p)]:
            choices.append(self._fusion([*more, *whole.results]))

        gaining = []
        for fusion in choices:
            launch = fusion.first_launch
            plan = self._plan(launch, needs)
            savings = estimate_savings(unfused, self.steps, launch, fusion.results, plan)
            if not savings.keeps_more:
                saved = saved_positions(launch, fusion.results, plan)
                if narrow := self._smaller_than_their_inputs(first_kept, unfused, saved):
                    return Cut(narrow), None
                frozen = self._to_freeze(fusion, unfused, saved)
                fusion.expand = partial(expand_with_copies, frozen=frozen) if frozen else None
                if not frozen or self._changed_launch(fusion):
                    gaining.append((fusion, savings))
        if gaining:
            return max(gaining, key=lambda choice: choice[1].bytes_kept)
        # A slice of an input costs less than the whole of it.
        slices = [view for view, base in unfused.bases.items() if self.steps[base].kind is None]
        if slices:
            return Cut(slices), None
        operands = self._pending(self.steps[self.last].operands)
        return Cut(first_kept or operands, f"{names}: backward would keep more"), None

    def _smaller_than_their_inputs(self, first_kept: Sequence[int], unfused: Unfused, saved: set[int]) -> list[int]:
        """Such as `x + y` before a gate that takes its halves. A launch cannot write it, and keeps both terms."""
        found = []
        for position in first_kept:
            inputs = saved.intersection(with_operands(self.steps, [position])) - unfused.kept
            if not self._may_be_result(position) and unfused.size(inputs) >= 2 * unfused.size([position]):
                found.append(position)
        return found

    def _to_freeze(self, fusion: Fusion, unfused: Unfused, saved: set[int]) -> set[int]:
        """The small inputs that may change, and from which backward would compute what torch keeps instead."""
        recomputed = [position for position in self.positions if position in unfused.kept - saved]
        behind = {*with_operands(self.steps, recomputed)} & saved & unfused.kept & fusion.not_private
        count = max(unfused.types[position][SHAPE].numel() for position in self.positions)
        return {
            position
            for position in behind
            if self.steps[position].kind is None and unfused.types[position][SHAPE].numel() < count
        }

    def _first_kept(self, unfused: Unfused) -> list[int]:
        """The earliest intermediates that torch keeps, each before any cast that widens it."""
        after: set[int] = set()
        first = []
        for position in self.positions[:-1]:
            kind, operands, _ = self.steps[position]
            if any(each in unfused.kept or each in after for each in self._pending(operands)):
                after.add(position)
            elif position in unfused.kept:
                is_widened = name_of(kind) == "cast" and unfused.size([position]) > unfused.size(operands)
                first.append(operands[0] if is_widened and self.steps[operands[0]].kind else position)
        return self._pending(first)
