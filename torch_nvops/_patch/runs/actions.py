"""The things that can be done with a tape. An action holds no tensors, so it serves every repeated call."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from torch import Tensor

from ..._compat import shares_storage
from ..._ir.graph import picker
from ..._ir.value import Value
from ..._ops.reshaping import PENDING
from ..._record.handles import Handle
from ..._record.recordings import EMPTY, INPUT, Recording, Step, recording_of, with_operands
from ..._record.signatures import Signature
from ..._runtime.readers import alias
from .. import dropping
from ..claims import PUBLIC, close_mailbox, private_handle
from .costs import Unfused
from .snapshots import SMALLEST

if TYPE_CHECKING:
    from ..recorder import Recorder


class Read(NamedTuple):
    """Where an action first reads one of its inputs."""

    position: int  # of the input, on the tape
    step: int  # among the action's steps
    operand: int


def reads_of(steps: Sequence[Step], own: Sequence[int]) -> list[Read]:
    found: dict[int, Read] = {}
    for index, position in enumerate(own):
        for place, operand in enumerate(steps[position].operands):
            if operand not in own:
                found.setdefault(operand, Read(operand, index, place))
    return [*found.values()]


class Action(Protocol):
    def run(self, recorder: Recorder) -> bool:
        """False if it has computed nothing."""


class Remainder(NamedTuple):
    """What stays on the tape after an action."""

    recording: Recording
    pick: Any  # from the old tape's lists
    inputs: Sequence[int]  # their new positions


def live_after(steps: Sequence[Step], claims: Sequence[int], computed: Iterable[int], goal: int | None) -> list[int]:
    after = [INPUT if position in computed else step for position, step in enumerate(steps)]
    wanted = [p for p, step in enumerate(after) if step.kind and (claims[p] or p == goal)]
    return with_operands(after, wanted)


def remainder_after(
    steps: Sequence[Step], claims: Sequence[int], computed: Sequence[int], goal: int | None
) -> Remainder:
    kept = live_after(steps, claims, computed, goal)
    renumbered = tuple(
        INPUT if old in computed else steps[old]._replace(operands=tuple(map(kept.index, steps[old].operands)))
        for old in kept
    )
    inputs = [position for position, step in enumerate(renumbered) if step.kind is None]
    return Remainder(recording_of(renumbered) if kept else EMPTY, picker(kept), inputs)


def alias_readers(steps: Sequence[Step], position: int) -> list[int]:
    """The pending views of this value, and of those."""
    found = [position]
    for later in range(position + 1, len(steps)):
        kind, operands, _ = steps[later]
        if kind and kind.aliases and operands[0] in found:
            found.append(later)
    return found[1:]


def may_share_launch(a: Value, b: Value) -> bool:
    return b.op is not PENDING and a.shape == b.shape


def copy_of(tensor: Tensor) -> Tensor:
    """An expanded dimension stays so."""
    if 0 not in tensor.stride():
        return tensor.clone()
    once = tuple(slice(None if stride else 1) for stride in tensor.stride())
    # Autograd's own way back through these views would give the whole gradient to the first row.
    return alias(tensor, tensor.detach()[once].clone().expand_as(tensor))


class DropDeadSteps:
    def __init__(self, steps: Sequence[Step], claims: Sequence[int]) -> None:
        self.remainder = remainder_after(steps, claims, (), None)

    def run(self, recorder: Recorder) -> bool:
        recorder.keep_only(self.remainder)
        return False


class CopyInput(NamedTuple):
    """Makes an input private."""

    position: int

    def run(self, recorder: Recorder) -> bool:
        if recorder.log is not None:
            recorder.log.add_copy(self.position, recorder.handles, recorder.recording)
        original = recorder.tensors[self.position]
        copy = recorder.tensors[self.position] = copy_of(original)
        recorder.handles[self.position] = private_handle(copy, claims=0)
        recorder.input_positions[id(copy)] = recorder.input_positions.pop(id(original), self.position)
        return True


class TorchCall:
    """One step is made as the program wrote it. All its operands have been computed."""

    def __init__(
        self,
        steps: Sequence[Step],
        claims: Sequence[int],
        needs: Sequence[bool],
        position: int,
        goal: int,
        reasons: list[str],
    ) -> None:
        kind, operands, _ = steps[position]
        self.all_steps = steps
        self.needs = needs
        self.position = position
        self.reasons = reasons  # why it is not fused, for the report
        self.operands = operands
        self.pick_operands = picker(operands)
        self.is_view = kind.aliases
        self.results = self._parts(
            steps, position
        )  # by position, which of the call's results, or None for the only one
        self.steps = sorted(self.results)
        self.reads = reads_of(steps, self.steps)
        self.remainder = remainder_after(steps, claims, self.steps, goal)

        others = [later for later in live_after(steps, claims, self.steps, goal) if later not in self.steps]
        is_read_again = any(operands[0] in steps[later].operands for later in others)
        self.copies_first = kind.writes and is_read_again
        self.overwrites = kind.writes and not is_read_again
        # A view is private only if it is the one way left to that memory.
        self.is_sole_view = not (is_read_again or claims[operands[0]] or len(self.results) > 1)

    def unfused(self, signature: Signature) -> Unfused:
        return Unfused(self.all_steps, {self.position: signature}, self.needs)

    @staticmethod
    def _parts(steps: Sequence[Step], position: int) -> dict[int, int | None]:
        kind, operands, _ = steps[position]
        by_part = {kind.part: position}
        if kind.part is not None:
            for other in sorted(range(len(steps)), key=lambda other: abs(other - position)):
                sibling = steps[other].kind
                if sibling and sibling.callee is kind.callee and steps[other].operands == operands:
                    by_part.setdefault(sibling.part, other)
        return {other: part for part, other in by_part.items()}

    def call(self, signature: Signature, scalar: float | None, on_tape: Sequence[Tensor]) -> list[Tensor]:
        operands = self.pick_operands(on_tape)
        if self.copies_first:
            operands = [operands[0].clone(), *operands[1:]]
        result = signature.run(operands, scalar)
        return [result if part is None else result[part] for part in self.results.values()]

    def run(self, recorder: Recorder) -> bool:
        handles, tensors = recorder.handles, recorder.tensors
        handle = handles[self.position]
        signature = handle.signature
        operands = self.pick_operands(tensors)
        if len(self.results) > 1 and any(handles[p].signature.arguments is not signature.arguments for p in self.steps):
            return self._run_alone(recorder)

        log = recorder.log
        first_save = log and log.position()
        if recorder.is_dropping and not self.is_view and not self.copies_first:
            results = [dropping.run_step(recorder, handle, self.pick_operands(handles), operands)]
        else:
            results = self.call(signature, handle.scalar, tensors)
        if log is not None:
            log.add_action(self, handles, partial(self.call, signature, handle.scalar), first_save)

        for position, result in zip(self.results, results, strict=True):
            handles[position].tensor = tensors[position] = result
            if self.is_view:
                base = handles[self.operands[0]]
                handles[position].origin = base.origin
                close_mailbox(base)
                if not self.is_sole_view or result.numel() != operands[0].numel():
                    mark_if_aliased(handles[position], base, operands[0])
        if self.reasons:
            recorder.events.append((self, handle.place, handle.place, None, (signature,), None))
        recorder.keep_only(self.remainder)
        return True

    def _run_alone(self, recorder: Recorder) -> bool:
        """Two calls on one line have cut one tensor in different ways, so their parts are no siblings."""
        situation = recorder.situation()
        steps = recorder.recording.steps
        alone = TorchCall(steps, situation.claims, situation.needs, self.position, self.position, [])
        alone.results = {self.position: steps[self.position].kind.part}
        alone.steps = [self.position]
        alone.reads = reads_of(steps, alone.steps)
        alone.is_sole_view = False
        alone.remainder = remainder_after(steps, [claim or 1 for claim in situation.claims], alone.steps, None)
        return alone.run(recorder)


def mark_if_aliased(view: Handle, base: Handle, base_tensor: Tensor) -> None:
    """Two ways to one memory are both public: a claim on one says nothing of the other."""
    if shares_storage(view.tensor, base_tensor):
        if base.origin is None and base.claims < PUBLIC and base_tensor.nbytes >= SMALLEST:
            view.origin = base.origin = dropping.Origin.unknown(base_tensor)  # it tells both if other code gets either
        view.claims |= PUBLIC
        base.claims |= PUBLIC
