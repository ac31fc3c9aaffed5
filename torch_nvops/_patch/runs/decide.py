"""Decides the next action towards a pending value. Each decision is made once, and stored on the recording.

For `y = w * rms(t)` where `t = a + b`, the answer depends on the claims on t:

    none       one launch, which writes y
    OPERAND    one launch, which writes t and y
    ANY        t first, on its own: the program may yet hook it or differentiate by it, and a gradient passes from a
               launch's result to its inputs, never through another of its results

A run is also cut where fusing it would keep more for backward than torch does. Whatever could change a result's bits is
decided as if every input needed a gradient, so that outputs are the same in both grad modes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from ..._record.recordings import Step, with_operands
from ..._record.tape import Tape
from ..._runtime.histories import histories_pass_none_on
from ..claims import ANY
from .actions import Action, CopyInput, DropDeadSteps, TorchCall, alias_readers
from .choice import Cut, Run, Situation
from .costs import (
    is_exact,
    name_of,
)
from .fusion import Fusion
from .logits import LogitsWithLoss
from .residuals import is_kept_by_its_launch
from .views import HasTorchsStrides, viewed_intermediates

if TYPE_CHECKING:
    from ..recorder import Recorder

Condition = Callable[["Recorder"], bool]

_READ = 12  # the load of a full-sized tensor that a pending value holds on to, where a step's is 1
_MAX_LOAD = 6 * _READ - 1  # so a sum in a loop holds at most five of its terms


def is_too_heavy(steps: Sequence[Step]) -> bool:
    """Whether the newest step's run has too many steps, or holds too many tensors."""
    run = [position for position in with_operands(steps, [len(steps) - 1]) if steps[position].kind]
    full_inputs = {
        operand
        for step in map(steps.__getitem__, run)
        for operand, is_full in zip(step.operands, step.kind.is_full, strict=True)
        if is_full and steps[operand].kind is None
    }
    return len(run) > 1 and len(run) + _READ * len(full_inputs) > _MAX_LOAD


def decide_flush(situation: Situation) -> Action:
    """The next action before unknown code runs. A value may wait if that code can reach no part of its run."""
    steps, claims = situation.tape.recording.steps, situation.claims
    for position in reversed(range(len(steps))):
        if steps[position].kind is None or not claims[position]:
            continue
        run = with_operands(steps, [position])
        in_reach = [each for each in _with_aliases(steps, run) if claims[each] >= ANY]
        if not in_reach:
            continue
        # An activation of a quantised layer's result: with a copy of that it can wait for its gate, which saves more.
        inputs = [each for each in run if steps[each].kind is None]
        is_activation = not all(is_exact(steps[each].kind) for each in run if steps[each].kind)
        if is_activation and len(inputs) == 1 and in_reach == inputs:
            return CopyInput(inputs[0])
        return decide(situation, position)
    return DropDeadSteps(steps, claims)


def _with_aliases(steps: Sequence[Step], positions: Iterable[int]) -> set[int]:
    return {alias for position in positions for alias in (position, *alias_readers(steps, position))}


def decide(situation: Situation, wanted: int) -> Action:
    return _decide(situation, situation.tape.recording.steps, wanted, wanted, [])


def _decide(situation: Situation, steps: Sequence[Step], wanted: int, goal: int, reasons: list[str]) -> Action:
    while True:
        run = Run(situation, steps, wanted, goal)
        outcome = run.choose()
        if isinstance(outcome, Fusion):
            return _with_conditions(run, outcome)
        if with_loss := _logits_with_loss(run, outcome):
            return with_loss
        if outcome.reason:
            reasons = [*reasons, outcome.reason]
        if not outcome.first:
            return TorchCall(steps, situation.claims, situation.needs, wanted, goal, reasons)
        if outcome.commits:
            steps = run.committed_steps()
        wanted = outcome.first[0]


class _Conditional:
    """An action that is right only for some tensors. For others, the run is cut."""

    def __init__(self, action: Action, holds: Condition, run: Run, cut: Cut) -> None:
        self.action = action
        self.holds = holds
        # The other grad mode may fuse the whole run.
        self.decide_cut = partial(_decide, steps=run.committed_steps(), wanted=cut.first[0], goal=run.goal)
        self.reason = cut.reason
        self.otherwise: Action | None = None

    def run(self, recorder: Recorder) -> bool:
        if self.holds(recorder):
            return self.action.run(recorder)
        if self.otherwise is None:
            self.otherwise = self.decide_cut(recorder.situation(), reasons=[self.reason])
        return self.otherwise.run(recorder)


class _Either(NamedTuple):
    holds: Condition
    action: Action
    otherwise: Action

    def run(self, recorder: Recorder) -> bool:
        return (self.action if self.holds(recorder) else self.otherwise).run(recorder)


def _pass_none_on(positions: Sequence[int], tape: Tape) -> bool:
    return histories_pass_none_on(map(tape.tensors.__getitem__, positions))


def _with_conditions(run: Run, fusion: Fusion) -> Action:
    """A decision serves all tensors of its types. What depends on more than those is checked at each call."""
    action: Action = fusion
    for position in run.wide_inputs():
        smaller = run.keeping_less(fusion, position)
        if smaller:
            action = _Either(partial(is_kept_by_its_launch, position), smaller, action)
    viewed = viewed_intermediates(run.steps, run.values, fusion.results)
    copied = run.copies_that_may_show(fusion)
    if viewed or copied:
        reason = f"{name_of(run.steps[run.last].kind)}: fused, its result would have other strides"
        cut = Cut(viewed[-1:] or run.positions[-2:-1], reason)
        action = _Conditional(action, HasTorchsStrides(run.steps, fusion.results, copied), run, cut)
    shared = run.shared_with_gradients()
    apart = run.inputs_not_behind(shared)
    if apart:
        cut = Cut(shared, "an intermediate is used elsewhere too, and may get a gradient on its own")
        action = _Conditional(action, partial(_pass_none_on, apart), run, cut)
    return action


def _logits_with_loss(run: Run, cut: Cut) -> Action | None:
    """In the place of a cut before a loss, if one forward launch can do for both sides."""
    if len(cut.first) != 1 or not run.is_loss_of(cut.first[0]):
        return None
    logits = cut.first[0]
    fusion = run.fusion_beside(logits)
    if fusion is None:
        return None
    if not any(run.needs[position] for position in with_operands(run.steps, [logits])):
        return fusion
    action = LogitsWithLoss(fusion)
    return _Conditional(action, action.is_possible, run, cut)
