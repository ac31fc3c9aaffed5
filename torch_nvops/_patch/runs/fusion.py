"""The action that launches a kernel. What it needs is worked out at three levels, each once:

Fusion       a run on a recording        which steps, which results, and what stays on the tape
RunLaunch    its program                 the same for all sizes, unless a reshape is in it
LaunchSite   tensors of one geometry     the plan, and a guard that recognises them
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from ..._caching import Cache, plan_table
from ..._compat import guard_for
from ..._ir.derivatives import Gradient
from ..._ir.graph import picker
from ..._ir.value import Refusal, Value
from ..._ops.reshaping import PENDING, View
from ..._record.handles import Handle, bytes_of
from ..._record.launches import Launch
from ..._record.modes import Modes
from ..._record.recordings import Step, with_operands
from ..._record.signatures import Signature
from ..._record.tape import Tape
from ..._runtime.autograd import run_directly
from ..._runtime.lookup import needs_of, plan_for
from ..._runtime.plan import Needs, Plan, remember
from ..._runtime.readers import alias
from ..._runtime.run import run_as_operator
from .. import dropping
from ..claims import ANY
from .actions import copy_of, live_after, reads_of, remainder_after
from .costs import LOSS_SHRINKS, Unfused
from .snapshots import SMALLEST, can_take_snapshot, has_never_left, with_snapshots

if TYPE_CHECKING:
    from ..recorder import Recorder

_VARIANTS = 256
_signature_of = attrgetter("signature")
_variant_of = attrgetter("variant")


def _inputs_as_read(steps: Sequence[Step], position: int) -> list[int]:
    """From left to right in the expression, which is the order in which the report names them."""
    found: dict[int, None] = {}
    waiting = [position]
    while waiting:
        position = waiting.pop()
        if position not in found:
            found[position] = None
            waiting += reversed(steps[position].operands)
    return [position for position in found if steps[position].kind is None]


class Copies(NamedTuple):
    """What a launch would keep although torch would not, and the program could still change."""

    inputs: Sequence[int]  # slots; the launch gets copies
    results: Sequence[int]  # the program gets copies
    snapshots: Sequence[int] = ()  # those of the slots for which a copy-on-write clone may do


class RunLaunch(Launch):
    """The launch of a run. Views of the last result are taken afterwards."""

    def __init__(self, tape: Tape, values: Mapping[int, Value], results: Sequence[int]) -> None:
        *others, last = (values[position] for position in results)
        self.last_views: list[View] = []
        while last.op is PENDING:
            self.last_views.insert(0, last.detail)
            (last,) = last.operands
        if last.tensor is not None or (last.shape and any(other.shape != last.shape for other in others)):
            raise Refusal("these results are not of one launch")
        super().__init__([*others, last], tape, values, "torch")
        self.as_written: RunLaunch | None = None  # for the report, if this one is not
        self.copies: dict[Gradient, Copies | None] = {}

    def needs_among(self, needs: Sequence[bool]) -> Needs:
        """From the tape's inputs that want a gradient, to the program's."""
        own = tuple(needs[each.position] and slot not in self._cut_off for slot, each in enumerate(self.sources))
        return own if any(own) else None

    def call(
        self, modes: Modes, numbers: Sequence[Any], copies: Copies | None, tensors: Sequence[Tensor], plan: Plan | None
    ) -> Sequence[Tensor]:
        """The results, perhaps with more after them. `plan` is the direct route's, for the tensors as they are."""
        if copies and copies.inputs:
            results = self._call_with_copies(modes, numbers, copies, tensors)
        else:
            results = run_directly(plan, tensors, numbers) if plan else run_as_operator(self.program, tensors, numbers)
        if not (copies or self.last_views):
            return results
        results = [*results[: len(self.program.results)]]
        for index in copies.results if copies else ():
            results[index] = results[index].clone()
        for view in self.last_views:
            results[-1] = view.of(results[-1])
        if self.last_views:  # torch's result is no view, and autograd has other rules for those
            results[-1] = alias(results[-1], results[-1].detach())
        return results

    def _call_with_copies(
        self, modes: Modes, numbers: Sequence[Any], copies: Copies, tensors: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        lazy = {slot: tensors[slot] for slot in copies.snapshots if can_take_snapshot(tensors[slot])}
        tensors = [copy_of(t) if slot in copies.inputs and slot not in lazy else t for slot, t in enumerate(tensors)]
        plan = self.direct_plan(modes, tensors)
        call = partial(run_directly, plan) if plan else partial(run_as_operator, self.program)
        return with_snapshots([*lazy.values()], call, tensors, numbers) if lazy else call(tensors, numbers)


class LaunchSite:
    """A run's launch on tensors of one geometry. A repeated call checks one guard, and looks nothing else up."""

    def __init__(self, launch: RunLaunch, modes: Modes, tensors: Sequence[Tensor]) -> None:
        self.launch = launch
        self.modes = modes
        self.direct = launch.direct_plan(modes, tensors)
        self.plan = self.direct or plan_for(launch.program, tensors, needs_of(tensors))
        self.serves = guard_for(tensors if self.direct else None)
        self.copies: Copies | None = None

    def call_again(self, numbers: Sequence[Any], copies: Copies | None, inputs: Any) -> Sequence[Tensor]:
        """In a checkpoint's recomputation. `inputs` go by their positions on forward's tape."""
        launch = self.launch
        tensors = launch.tensors(inputs)
        direct = self.direct if self.serves(tensors) else launch.direct_plan(self.modes, tensors)
        return launch.call(self.modes, numbers, copies, tensors, direct)


def _copies_in_this_call(copies: Copies, launch: RunLaunch, gradient: Gradient, recorder: Recorder) -> Copies:
    """A checkpoint keeps its own inputs, so those need no copy. An inference tensor cannot be saved without one."""
    inputs = [recorder.tensors[source.position] for source in launch.sources]
    slots = [slot for slot in copies.inputs if id(inputs[slot]) not in recorder.kept_anyway]
    slots += [slot for slot, tensor in enumerate(inputs) if slot in gradient.saved and tensor.is_inference()]
    return Copies(slots, copies.results)


def _with_snapshots(copies: Copies, launch: RunLaunch, handles: Sequence[Handle], result: Signature) -> Copies:
    """For the large inputs of a loss or a statistic. Those of other runs are soon read again, which would copy them."""
    inputs = {slot: handles[launch.sources[slot].position] for slot in copies.inputs}
    least = max(SMALLEST, LOSS_SHRINKS * bytes_of(result.type))
    slots = [slot for slot, handle in inputs.items() if has_never_left(handle) and handle.tensor.nbytes >= least]
    return copies._replace(snapshots=slots)


class Fusion:
    """Several steps are one launch."""

    def __init__(
        self,
        tape: Tape,
        steps: Sequence[Step],
        claims: Sequence[int],
        needs: Sequence[bool],
        values: Mapping[int, Value],
        results: Sequence[int],
        goal: int,
    ) -> None:
        self.all_steps = steps
        self.needs = needs
        self.results = results  # positions; the run's last step comes last
        self.goal = goal
        positions = with_operands(steps, results)
        self.steps = [position for position in positions if steps[position].kind]
        self.operands = [position for position in positions if steps[position].kind is None]
        self.order_of_inputs = _inputs_as_read(steps, results[-1])
        self.pick_steps = picker(self.steps)
        self.reads = reads_of(steps, self.steps)
        self.remainder = remainder_after(steps, claims, results, goal)

        outside = [p for p in live_after(steps, claims, results, goal) if p not in results and steps[p].kind]
        reachable = {steps[p].operands[0] for p in outside if steps[p].kind.aliases or steps[p].kind.writes}
        self.not_private = {p for p in (*self.operands, *results) if claims[p] >= ANY or p in reachable}

        self.first_launch = RunLaunch(tape, values, results)
        # In the place of `Tape.expand`, where backward is to keep other things than the steps as written would.
        self.expand: Callable[[Tape, Sequence[int]], Mapping[int, Value]] | None = None
        self.launches: Cache[tuple[object, ...], RunLaunch] = Cache(_VARIANTS)
        # Layers that share a line of code may give it tensors of one type that lie in different ways.
        self.sites: Cache[tuple[Signature, ...], list[LaunchSite]] = plan_table(_VARIANTS)

    def _new_launch(self, tape: Tape) -> RunLaunch:
        launch = RunLaunch(tape, tape.expand(self.results), self.results)
        if self.expand is None:
            return launch
        changed = RunLaunch(tape, self.expand(tape, self.results), self.results)
        changed.as_written = launch
        return changed

    def unfused(self, signatures: Sequence[Signature]) -> Unfused:
        return Unfused(self.all_steps, dict(zip(self.steps, signatures, strict=True)), self.needs)

    def _copies(self, launch: RunLaunch, gradient: Gradient, signatures: Sequence[Signature]) -> Copies | None:
        unsafe = self.not_private - self.unfused(signatures).kept
        inputs = [
            slot for slot, each in enumerate(launch.sources) if slot in gradient.saved and each.position in unsafe
        ]
        saved_results = [slot - gradient.first_output for slot in gradient.saved]
        results = [i for i, position in enumerate(self.results) if i in saved_results and position in unsafe]
        return Copies(inputs, results) if inputs or results else None

    def _launch_for(self, tape: Tape, signatures: Sequence[Signature]) -> RunLaunch | None:
        """None if these sizes do not allow what others did."""
        variants = tuple(map(_variant_of, signatures))
        try:
            return self.launches.get(variants) or self.launches.put(variants, self._new_launch(tape))
        except (Refusal, ValueError):
            return None

    def _new_site(
        self, launch: RunLaunch, modes: Modes, tensors: Sequence[Tensor], signatures: tuple[Signature, ...]
    ) -> LaunchSite:
        site = LaunchSite(launch, modes, tensors)
        gradient = site.plan.gradient
        if gradient is not None:
            if gradient not in launch.copies:
                launch.copies[gradient] = self._copies(launch, gradient, signatures)
            site.copies = launch.copies[gradient]
        if site.serves(tensors) or signatures not in self.sites:
            remember(self.sites.get(signatures) or self.sites.put(signatures, []), site)
        return site

    def _copies_now(self, recorder: Recorder, site: LaunchSite, result: Signature) -> Copies | None:
        copies, gradient = site.copies, site.plan.gradient
        if gradient is not None and (recorder.kept_anyway or recorder.has_inference_tensors):
            copies = _copies_in_this_call(copies or Copies((), ()), site.launch, gradient, recorder)
        # Each of several results may get a backward pass of its own, with a write in between.
        if copies and copies.inputs and len(self.results) == 1:
            return _with_snapshots(copies, site.launch, recorder.handles, result)
        return copies

    def run(self, recorder: Recorder) -> bool:
        handles, on_tape = recorder.handles, recorder.tensors
        steps = self.pick_steps(handles)
        signatures = tuple(map(_signature_of, steps))
        sites = self.sites.get(signatures, ())
        launch = sites[0].launch if sites else self._launch_for(recorder, signatures)
        if launch is None:
            return recorder.decide_afresh(self.goal).run(recorder)
        tensors = launch.tensors(on_tape)
        for site in sites:
            if site.serves(tensors):
                break
        else:
            site = self._new_site(launch, recorder.tape_modes, tensors, signatures)

        plan, copies = site.plan, site.copies
        numbers = launch.numbers_for(handles)
        if copies or recorder.has_inference_tensors:
            copies = self._copies_now(recorder, site, signatures[-1])

        log = recorder.log
        first_save = log and log.position()
        if recorder.is_dropping and plan.gradient is not None and not (copies and copies.snapshots):
            origins = [handles[source.position].origin for source in launch.sources]
            call = partial(launch.call, site.modes, numbers, copies, tensors, site.direct)
            saves_copies = bool(copies or launch.last_views or not site.direct)
            results, made = dropping.run_launch(recorder, call, plan, tensors, origins, numbers, saves_copies)
            for index, origin in made.items():
                handles[self.results[index]].origin = origin
        elif site.direct and not (copies or launch.last_views):  # the usual case, spared a call
            results = run_directly(plan, tensors, numbers)
        else:
            results = launch.call(site.modes, numbers, copies, tensors, site.direct)
        if log is not None:
            log.add_action(self, handles, partial(site.call_again, numbers, copies), first_save)

        for index, position in enumerate(self.results):
            handles[position].tensor = on_tape[position] = results[index]
        detail = launch, numbers, log is None
        recorder.events.append((self, steps[0].place, steps[-1].place, detail, signatures, plan))
        recorder.keep_only(self.remainder)
        return True
