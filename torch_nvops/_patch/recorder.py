"""The state of one call of a patched model: its tape, and how the values on it are computed when they are needed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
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
from .._record.recordings import EMPTY, INPUT, Recording, with_operands
from .._record.signatures import Line, Signature, StepKind
from .._record.tape import Tape
from .claims import ANY, OPERAND, PUBLIC, level_of, private_handle, real
from .journal import Journal, Options, Place
from .runs.choice import Situation
from .runs.decide import decide, decide_flush, is_too_heavy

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


class TakenView(NamedTuple):
    """A view of a public tensor, which torch has taken at once."""

    function: Callable[..., Tensor]
    base: Tensor
    arguments: tuple[Any, ...]
    result: Tensor


class _Parked(NamedTuple):
    """Values that wait while unknown code runs."""

    tape: Tape
    modes: Modes
    stream: torch.cuda.Stream | None
    shelved: Handle | None = None  # instead: a value of which only a cast has been computed


def _stream_of(tape: Tape) -> torch.cuda.Stream | None:
    device = tape.recording.pick_inputs(tape.tensors)[0].device
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


class Recorder(Tape):
    NO_HANDLE = private_handle(None, PUBLIC)  # type: ignore[arg-type]
    is_replay = False
    needs_stand_ins = True

    def __init__(self, options: Options, place: Place, journal: Journal, events: list[Any], log: Log | None) -> None:
        super().__init__()
        self.options = options
        self.journal = journal
        self.place = place
        self.line: Line | None = place.line  # the latest call of a module in the model's own code
        self.events = events  # each has the fields of an `Event`
        self.log = log
        # A selective checkpoint pairs the operators of its two passes by their order, and ours may be in another.
        self.is_hidden = log is not None and is_checkpointing_selectively()
        self.kept_anyway: set[int] = set()  # the ids of a checkpoint's inputs
        self.parked: list[_Parked] = []
        self.shared_casts: dict[tuple[int, torch.dtype], Any] = {}  # see `casts`
        self.stand_ins: dict[int, tuple[Handle, Tensor]] = {}  # by the id of a pending handle

        # By these, `helpers.repeats` sees what a call has done besides recording steps.
        self.interruptions = 0
        self.views_taken: list[TakenView] | None = None

        # Unknown code may change these, so they are read again after it. The tape is empty until then.
        self.modes: Any = None  # under which steps are recorded
        self.tape_modes: Any = None  # the same, but they stay while recording is paused
        self.is_paused = False
        self.has_plain_calls = False  # see `check_calls`
        self.is_dropping = False
        self.is_autocasting = False
        self.has_inference_tensors = False  # even private ones cannot be saved

    def read_modes(self) -> Modes | None:
        """None while nothing may be recorded."""
        if self.is_paused or is_redefining():
            return None
        modes = self.modes = self.tape_modes = present_modes()
        self.is_autocasting = any(modes.autocast)
        may_drop = self.options.recompute and modes.is_grad_enabled
        self.is_dropping = may_drop and are_hooks_allowed() and not is_under_checkpoint_hooks()
        return modes

    def check_calls(self) -> bool:
        """Whether a module's own state is all that decides how it is called."""
        self.has_plain_calls = not (self.is_paused or self.options.excluded_classes or has_global_hooks())
        return self.has_plain_calls

    def has_pending_steps(self) -> bool:
        return bool(self.handles or self.shared_casts or self.stand_ins)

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
        handle.origin = handle.mailbox = None
        if not self.recording.is_checked:
            self._keep_light(handle)
        return handle

    def record_cast(self, signature: Signature, handle: Handle) -> Handle:
        """For autocast's cast of a pending value, which no line of the program asks for."""
        cast = self.record(signature, (handle,))
        if self.log is not None and not self.is_replay:
            self.log.add_steps(self.handles, self.recording)
            self.log.add_cast(cast, handle)
        return cast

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

    def take(self, shortcut: Shortcut, operands: Sequence[Any], scalar: float | None = None) -> Handle:
        """`record`, for a step that has been recorded in just this situation before."""
        handle = Handle()
        handle.signature, self.recording = shortcut
        handle.tensor = handle.origin = handle.mailbox = None
        handle.scalar = scalar
        handle.claims = ANY
        handle.place = self.place
        handle.position = len(self.handles)
        self.handles.append(handle)
        self.tensors.append(None)
        return handle

    def shortcut_to(self, result: Any, key: tuple[Any, ...]) -> Shortcut | None:
        """After the long way. None unless all that it did was to record this one step."""
        if self.views_taken is not None:  # a formula is being observed, and will not run again
            return None
        modes, before, *operands = key
        if any(type(each) is tuple and each[1:] == (_PARKED,) for each in operands):
            return None
        recording = self.recording
        is_newest = type(result) is Handle and result.tensor is None and self.handles and self.handles[-1] is result
        if not (is_newest and modes is self.modes and recording.is_checked):
            return None
        kind = result.signature.kind
        if kind.writes or kind.is_random:
            return None
        steps, count = recording.steps, len(before.steps)
        if steps[:count] != before.steps or any(step.kind for step in steps[count:-1]) or len(steps) == count:
            return None
        return result.signature, recording

    def draw_seeds(self, signature: Signature) -> list[Tensor]:
        """Now, so that the draws keep their order however the run is cut."""
        return [self.hidden(draw) for draw in signature.draws]

    def hidden(self, function: Callable[[], Any]) -> Any:
        """Runs operators of our own, which a selective checkpoint must not see."""
        if not self.is_hidden:
            return function()
        with without_modes():
            return function()

    def as_if_recorded(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """For a call that is made at once under a selective checkpoint, and that its other pass may record."""
        if self.is_paused:  # then the other pass may run this code as it is
            return function
        return lambda *args, **kwargs: self.hidden(partial(function, *args, **kwargs))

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
        self._before_a_write()
        is_possible = type(target) is Handle and target.claims < PUBLIC and self._has_no_aliases(target)
        if self.log is not None and not is_possible:
            self.log.add_steps(self.handles, self.recording)
            self.log.add_write(signature)
        return is_possible

    def is_out_of_reach(self, handle: Handle) -> bool:
        """Whether the program can no longer write to this computed value."""
        if handle.claims >= ANY or self.parked:
            return False
        readers = self._first_readers(self.input_positions.get(id(handle.tensor)))
        return not any(kind.aliases or kind.writes for kind in readers)

    def _first_readers(self, position: int | None) -> list[StepKind]:
        """The steps that have this as their first operand, which is the one that a step may view or write."""
        return [kind for kind, operands, _ in self.recording.steps if kind and operands[0] == position]

    def _has_no_aliases(self, target: Handle) -> bool:
        if self.parked:
            self._resume([target])
        tensor = target.tensor
        position = target.position if tensor is None else self.input_positions.get(id(tensor))
        if any(kind.aliases for kind in self._first_readers(position)):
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
        run, pick = self.recording.run_of(handle.position)
        return run.keeps_order and all(map(Tensor.is_contiguous, run.pick_inputs(pick(self.tensors))))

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
        has_computed = self.hidden(partial(action.run, self)) if self.is_hidden else action.run(self)
        if self.stand_ins:
            self._fill_stand_ins()
        return has_computed

    # Values that products read through casts

    def computed_operand(self, handle: Handle) -> tuple[Handle, Tensor] | None:
        """The first operand of this pending step, unless that is pending too."""
        if handle.position == _PARKED:
            return None
        position = self.recording.steps[handle.position].operands[0]
        return None if self.tensors[position] is None else (self.handles[position], self.tensors[position])

    def force_past(self, handle: Handle, reader: Handle) -> Tensor:
        """Computes a step that reads this value, as if nothing else wanted that. Its run is shelved in case."""
        if reader.tensor is not None or handle.tensor is not None:
            return self.force(reader)
        shelf = Tape()
        shelf.recording, pick = self.recording.run_of(handle.position)
        shelf.handles, shelf.tensors = [*pick(self.handles)], [*pick(self.tensors)]

        claims, handle.claims = handle.claims, 0
        tensor = self.force(reader)
        handle.claims += claims
        if handle.tensor is None and not any(each is handle for each in self.handles):
            handle.position = _PARKED
            self.parked = [each for each in self.parked if each.shelved is None or each.shelved.claims]
            self.parked.append(_Parked(shelf, self.tape_modes, None, handle))
        return tensor

    def add_stand_in(self, handle: Handle, tensor: Tensor) -> None:
        self.stand_ins = {key: each for key, each in self.stand_ins.items() if each[0].claims}
        self.stand_ins[id(handle)] = handle, tensor

    def _fill_stand_ins(self) -> None:
        for key, (handle, stand_in) in list(self.stand_ins.items()):
            computed = handle.tensor
            if computed is None and handle.claims:
                continue
            del self.stand_ins[key]
            if computed is None:
                continue
            stand_in.data = computed.detach()
            if self.log is not None:
                self.log.has_filled_stand_ins = True
            handle.tensor, handle.origin = stand_in, None
            position = self.input_positions.pop(id(computed), None)
            if position is not None:
                self.tensors[position] = stand_in
                self.input_positions[id(stand_in)] = position

    def _before_a_write(self) -> None:
        """Shared casts go out of date, and what is shelved must come back while its inputs are as they were."""
        self.interruptions += 1
        self.shared_casts = {}
        shelved = [each.shelved for each in self.parked if each.shelved is not None]
        self._resume([handle for handle in shelved if handle.claims])
        self.parked = [each for each in self.parked if each.shelved is None]
        for handle, _ in list(self.stand_ins.values()):
            if handle.claims:
                self.force(handle)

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
        self.interruptions += 1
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
        if (self.shared_casts or self.stand_ins or self.parked) and not is_stopping_recomputation():
            self._before_a_write()
        if self.handles and not is_stopping_recomputation():
            while self.handles and self._act(_FLUSH):
                pass
            if self.handles:
                self._park()
        self.interruptions += 1
        self.modes = None
        self.has_plain_calls = False
        if _is_inference_mode_enabled():
            self.has_inference_tensors = True

    def compute_all(self) -> None:
        """Lets nothing wait."""
        self._before_a_write()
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
        self.parked.append(_Parked(tape, self.tape_modes, _stream_of(tape)))

    def _resume(self, operands: Sequence[Any]) -> None:
        """Brings back the parked tapes that these operands are on."""
        wanted = {id(each) for each in operands if type(each) is Handle and each.tensor is None}
        for parked in self.parked.copy():
            owners = parked.tape.handles if parked.shelved is None else [parked.shelved]
            if wanted.isdisjoint(map(id, owners)):
                continue
            self.interruptions += 1
            self.parked = [each for each in self.parked if each is not parked]
            if parked.shelved is not None:
                self._append_tape(parked.tape)
                continue
            stream = _stream_of(parked.tape)
            if parked.modes is (self.modes or self.read_modes()) and stream == parked.stream:
                self._append_tape(parked.tape)
            else:
                self._compute_as_recorded(parked, stream)

    def _append_tape(self, tape: Tape) -> None:
        """But for its steps that have since been computed, or are on this tape anyway."""
        steps, here = tape.recording.steps, {*map(id, self.handles)}
        is_missing = [
            step.kind is not None and handle.tensor is None and id(handle) not in here
            for step, handle in zip(steps, tape.handles, strict=True)
        ]
        cut = [step if missing else INPUT for step, missing in zip(steps, is_missing, strict=True)]
        wanted = [position for position, handle in enumerate(tape.handles) if is_missing[position] and handle.claims]
        for position in with_operands(cut, [*wanted, len(steps) - 1]):
            if is_missing[position]:
                handle = tape.handles[position]
                operands = [
                    tape.tensors[each] if tape.handles[each] is self.NO_HANDLE else tape.handles[each]
                    for each in steps[position].operands
                ]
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
