"""The state of one call of a patched model: its tape, and how the values on it are computed when they are needed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from .._caching import Cache
from .._compat import (
    are_hooks_allowed,
    has_global_hooks,
    is_checkpointing_selectively,
    is_redefining,
    is_stopping_recomputation,
    is_under_checkpoint_hooks,
    without_modes,
)
from .._record.handles import Handle
from .._record.modes import Modes, present_modes
from .._record.recordings import EMPTY, Recording, with_operands
from .._record.signatures import Line, Signature
from .._record.tape import Tape
from .claims import ANY, OPERAND, PUBLIC, level_of, private_handle, real
from .journal import Journal, Options, Place
from .runs.decide import Situation, decide, decide_flush, is_too_heavy

if TYPE_CHECKING:
    from .replay import Log
    from .runs.actions import Action, Remainder

_claims_of = attrgetter("claims")
_requires_grad = attrgetter("requires_grad")
_is_inference_mode_enabled = torch.is_inference_mode_enabled
_LONGEST_TAPE = 256
_PARKED = -2  # the position of a handle that is on another tape
_FLUSH = -1  # in the place of a position, in the key of a decision


# Most steps of a model repeat exactly, down to their operands' shapes and places on the tape. So each place in the code
# has a table, by `(modes, recording, key_of(operand), ..., other arguments)`, of the signature and the next recording.
Shortcut = tuple[Signature, Recording]
Shortcuts = Cache[tuple[Any, ...], Shortcut]


class _Parked(NamedTuple):
    """Values that wait while unknown code runs."""

    tape: Tape
    modes: Modes
    stream: torch.cuda.Stream | None


def _stream_of(tape: Tape) -> torch.cuda.Stream | None:
    device = tape.recording.pick_inputs(tape.tensors)[0].device
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


class Recorder(Tape):
    NO_HANDLE = private_handle(None, PUBLIC)  # type: ignore[arg-type]

    def __init__(self, options: Options, place: Place, journal: Journal, events: list[Any], log: Log | None) -> None:
        super().__init__()
        self.options = options
        self.journal = journal
        self.place = place
        self.line: Line | None = place.line  # the latest call of a module in the model's own code
        self.events = events  # each has the fields of an `Event`
        self.log = log
        self.kept_anyway: set[int] = set()  # the ids of a checkpoint's inputs
        self.parked: list[_Parked] = []
        self.has_ever_parked = False

        # Unknown code may change these, so they are read again after it. The tape is empty until then.
        self.modes: Any = None  # under which steps are recorded
        self.tape_modes: Any = None  # the same, but they stay while recording is paused
        self.is_paused = False
        self.has_plain_calls = False  # see `check_calls`
        self.is_dropping = False
        self.is_hidden = False
        self.has_inference_tensors = False  # even private ones cannot be saved

    def read_modes(self) -> Modes | None:
        """None while nothing may be recorded."""
        if self.is_paused or is_redefining():
            return None
        modes = self.modes = self.tape_modes = present_modes()
        may_drop = self.options.recompute and modes.is_grad_enabled
        self.is_dropping = may_drop and are_hooks_allowed() and not is_under_checkpoint_hooks()
        # A selective checkpoint pairs the operators of its two passes by their order, and ours may be in another.
        self.is_hidden = self.log is not None and is_checkpointing_selectively()
        return modes

    def check_calls(self) -> bool:
        """Whether a module's own state is all that decides how it is called."""
        self.has_plain_calls = not (self.is_paused or self.options.excluded_classes or has_global_hooks())
        return self.has_plain_calls

    def has_pending_steps(self) -> bool:
        return bool(self.handles)

    def run_paused(self, function: Callable[..., Any], *args: Any) -> Any:
        """Runs rewritten code only to see whether it writes. It saves for backward just what it would have plain."""
        was_paused, self.is_paused, self.modes = self.is_paused, True, None
        self.has_plain_calls = False
        try:
            return function(*args)
        finally:
            self.is_paused = was_paused
            if self.handles and not was_paused:  # then there has been no flush, and nothing has changed the modes
                self.modes = self.tape_modes

    # Recording

    def record(self, signature: Signature, operands: Sequence[Any], scalar: float | None = None) -> Handle:
        """The caller releases its claims on the operands afterwards."""
        if self.parked:
            self._resume(operands)
        handle = self.append(signature, operands, scalar)
        handle.claims = ANY
        handle.place = self.place
        handle.origin = None
        if not self.recording.is_checked:
            self._keep_light(handle)
        return handle

    def key_of(self, operand: Handle | Tensor) -> tuple[Any, ...]:
        """For a `Shortcuts` key. It puts a tensor on the tape, so a miss must call `forget_new_inputs`."""
        if type(operand) is Handle:
            tensor = operand.tensor
            if tensor is None:
                return operand.signature, operand.position
        else:
            tensor, operand = operand, self.NO_HANDLE
        count = len(self.handles)
        position = self.input_positions.setdefault(id(tensor), count)
        if position == count:
            self.handles.append(operand)  # type: ignore[arg-type]
            self.tensors.append(tensor)
        return position, tensor.is_nested or tensor.shape, tensor.dtype, tensor.device, tensor.layout

    def forget_new_inputs(self) -> None:
        while len(self.handles) > len(self.recording.steps):
            self.handles.pop()
            del self.input_positions[id(self.tensors.pop())]

    def take(self, shortcut: Shortcut) -> Handle:
        """`record`, for a step that has been recorded in just this situation before."""
        handle = Handle()
        handle.signature, self.recording = shortcut
        handle.tensor = handle.origin = handle.scalar = None
        handle.claims = ANY
        handle.place = self.place
        handle.position = len(self.handles)
        self.handles.append(handle)
        self.tensors.append(None)
        return handle

    def shortcut_to(self, result: Any, before: Recording, modes: Modes | None) -> Shortcut | None:
        """After the long way. None unless all that it did was to record this one step."""
        recording = self.recording
        is_newest = type(result) is Handle and result.tensor is None and self.handles and self.handles[-1] is result
        if not (is_newest and modes is self.modes and recording.is_checked) or self.has_ever_parked:
            return None
        steps, count = recording.steps, len(before.steps)
        if steps[:count] != before.steps or any(step.kind for step in steps[count:-1]) or len(steps) == count:
            return None
        kind = steps[-1].kind
        return None if kind.writes or kind.is_random else (result.signature, recording)

    def draw_seeds(self, signature: Signature) -> list[Tensor]:
        """Now, so that the draws keep their order however the run is cut."""
        if self.is_hidden:
            with without_modes():
                return [draw() for draw in signature.draws]
        return [draw() for draw in signature.draws]

    def _keep_light(self, newest: Handle) -> None:
        """A sum in a loop must not hold all its terms, and a kernel must not grow long enough to spill."""
        recording = self.recording
        if len(recording.steps) > _LONGEST_TAPE:
            self.compute_all()
            return
        is_heavy = recording.decisions.get("is heavy")
        if is_heavy is None:
            is_heavy = recording.decisions.put("is heavy", is_too_heavy(recording.steps))
        if not is_heavy:
            recording.is_checked = True
            return
        for operand in [self.handles[position] for position in recording.steps[newest.position].operands]:
            if operand is not self.NO_HANDLE:
                self.force(operand)

    def may_overwrite_later(self, target: Any, signature: Signature) -> bool:
        """Whether an in-place step on this can be recorded as one that gives a new value: nobody could tell."""
        is_possible = type(target) is Handle and target.claims < PUBLIC and self._has_no_aliases(target)
        if self.log is not None and not is_possible:
            self.log.add_steps(self.handles, self.recording)
            self.log.add_write(signature)
        return is_possible

    def _has_no_aliases(self, target: Handle) -> bool:
        if self.parked:
            self._resume([target])
        tensor = target.tensor
        position = target.position if tensor is None else self.input_positions.get(id(tensor))
        steps = self.recording.steps
        if any(step.kind and step.kind.aliases and step.operands[0] == position for step in steps):
            return False
        if tensor is None:
            return not target.signature.kind.aliases
        is_dense = tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)
        return is_dense and (self.modes.is_grad_enabled or not tensor.requires_grad) and not tensor.is_inference()

    def overwrite(self, target: Handle, signature: Signature, operands: Sequence[Any], scalar: float | None) -> None:
        """Records an in-place step. Every claim on the target is then one on the new value."""
        new = self.record(signature, operands, scalar)
        if self.log is not None:
            self.log.add_steps(self.handles, self.recording)
        on_tape = [position for position, each in enumerate(self.handles) if each is target or each is new]
        old = Handle()
        for name in Handle.__slots__:
            setattr(old, name, getattr(target, name, None))
            setattr(target, name, getattr(new, name, None))
        target.claims, old.claims = old.claims, 0
        for position in on_tape:
            self.handles[position] = target if self.handles[position] is new else old

    def is_contiguous(self, handle: Handle) -> bool:
        """Whether torch would surely have laid out this pending value in row-major order."""
        if self.parked:
            self._resume([handle])
            if handle.tensor is not None:
                return False
        steps = self.recording.steps
        for position in with_operands(steps, [handle.position]):
            kind = steps[position].kind
            if kind is None and not self.tensors[position].is_contiguous():
                return False
            if kind and kind.aliases and kind.callee.spelling.name not in ("view", "reshape", "flatten", "unsqueeze"):
                return False
        return True

    # Computing

    def force(self, handle: Handle) -> Tensor:
        if self.parked:
            self._resume([handle])
        while handle.tensor is None:
            self._act(handle.position)
        return handle.tensor

    def _act(self, position: int) -> bool:
        """Takes the next action towards this value, or towards a flush. False if there is none."""
        if self.log is not None:
            self.log.add_steps(self.handles, self.recording)
        recording = self.recording
        key = (position, *map(_claims_of, self.handles))
        if self.tape_modes.is_grad_enabled:
            key += tuple(map(_requires_grad, recording.pick_inputs(self.tensors)))
        action = recording.decisions.get(key)
        if action is None:
            action = recording.decisions.put(key, self._decision(position))
        if self.is_hidden:
            with without_modes():
                return action.run(self)
        return action.run(self)

    def situation(self) -> Situation:
        needs = [self.tape_modes.is_grad_enabled and each is not None and each.requires_grad for each in self.tensors]
        return Situation(self, [level_of(each.claims) for each in self.handles], needs)

    def _decision(self, position: int) -> Action:
        """The counts of claims may differ from call to call where their levels do not."""
        situation = self.situation()
        by_levels = ("levels", position, *situation.claims, *situation.needs)
        decisions = self.recording.decisions
        if by_levels not in decisions:
            decisions.put(by_levels, decide_flush(situation) if position == _FLUSH else decide(situation, position))
        return decisions[by_levels]

    def decide_afresh(self, position: int) -> Action:
        return decide(self.situation(), position)

    def keep_only(self, remainder: Remainder) -> None:
        """Takes off the tape what an action has finished."""
        self.recording = remainder.recording
        if remainder.recording is EMPTY:
            self.handles, self.tensors, self.input_positions = [], [], {}
            return
        self.handles = handles = [*remainder.pick(self.handles)]
        self.tensors = tensors = [*remainder.pick(self.tensors)]
        for position, handle in enumerate(handles):
            handle.position = position
        self.input_positions = {id(tensors[position]): position for position in remainder.inputs}

    def flush(self) -> None:
        """Before code that may write to a tensor, or change the modes: computes whatever might notice.

        A value that will only be an operand, and whose inputs are private, can wait. So `act(f(x)) * g(x)` is fused
        for any g.
        """
        if self.handles and not is_stopping_recomputation():
            while self.handles and self._act(_FLUSH):
                pass
            if self.handles:
                self._park()
        self.modes = None
        self.has_plain_calls = False
        if _is_inference_mode_enabled():
            self.has_inference_tensors = True

    def compute_all(self) -> None:
        """Lets nothing wait."""
        for handle in [each for parked in self.parked for each in parked.tape.handles] + self.handles:
            if handle is not self.NO_HANDLE and handle.tensor is None and handle.claims >= OPERAND:
                self.force(handle)
        if self.handles:
            self._act(_FLUSH)  # only steps that nobody wants are left

    def _swap_tape(self, other: Tape) -> None:
        for name in vars(other):
            own = getattr(self, name)
            setattr(self, name, getattr(other, name))
            setattr(other, name, own)

    def _park(self) -> None:
        tape = Tape()
        self._swap_tape(tape)
        for handle in tape.handles:
            handle.position = _PARKED
        self.has_ever_parked = True
        self.parked.append(_Parked(tape, self.tape_modes, _stream_of(tape)))

    def _resume(self, operands: Sequence[Any]) -> None:
        """Brings back the parked tapes that these operands are on."""
        wanted = {id(each) for each in operands if type(each) is Handle and each.tensor is None}
        for parked in [each for each in self.parked if not wanted.isdisjoint(map(id, each.tape.handles))]:
            self.parked = [each for each in self.parked if each is not parked]
            stream = _stream_of(parked.tape)
            if parked.modes is (self.modes or self.read_modes()) and stream == parked.stream:
                self._append_tape(parked.tape)
            else:
                self._compute_as_recorded(parked, stream)

    def _append_tape(self, tape: Tape) -> None:
        for step, handle in zip(tape.recording.steps, tape.handles, strict=True):
            if step.kind is not None:
                operands = [tape.handles[position] for position in step.operands]
                handle.position = self.append(handle.signature, operands).position
                self.handles[handle.position] = handle

    def _compute_as_recorded(self, parked: _Parked, stream: torch.cuda.Stream | None) -> None:
        """The modes or the stream have changed while the values waited."""
        others, self.parked = self.parked, []
        self._swap_tape(parked.tape)
        for position, handle in enumerate(self.handles):
            handle.position = position
        try:
            with parked.modes.restored(), torch.cuda.stream(parked.stream):
                self.read_modes()
                results = [each for each in self.handles if each.tensor is None and each.claims]
                self.compute_all()
        finally:
            self._swap_tape(parked.tape)
            self.parked = others
            self.read_modes()
        if stream and parked.stream and stream != parked.stream:
            stream.wait_stream(parked.stream)
            for handle in results:
                real(handle).record_stream(stream)
