"""Makes a checkpoint's recomputation save what its forward did.

Torch matches the tensors that the two passes save by position and shape alone. Where runs are cut decides what is
saved, and the passes may differ in a branch, a hook or a mode:

    h = b(x) * x
    if self.scale is None:
        self.scale = 0.25        # only in forward, where it cuts the run
    return c(h * self.scale)

So forward writes a `Log` of its steps and actions, and the recomputation decides nothing. It pairs each step with
forward's, runs a logged action as soon as that has all its inputs, and hands what the action saves to the checkpoint at
forward's position. So only the steps that read those inputs have to come again. Anything else that it needs is computed
on the side, and saves nothing. A mismatch raises.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.checkpoint import CheckpointError

from .._compat import Checkpoint, Hooks, is_stopping_recomputation, pop_hooks, push_hooks, shares_storage, without_modes
from .._fuse.evaluate import evaluate
from .._ir.value import leaf
from .._record.handles import Handle
from .._record.recordings import Recording
from .._record.signatures import Signature
from .casts import AUTOCASTS_CAST
from .claims import ANY, PUBLIC, real
from .journal import Journal, Options, Place
from .recorder import Recorder, Shortcut
from .runs.actions import TorchCall
from .runs.fusion import Fusion

_number_of = attrgetter("number")


def _mismatch(what: str) -> CheckpointError:
    return CheckpointError(
        f"nv.patch: a checkpoint's recomputation does not repeat its forward: {what}. Both passes must take the same "
        "steps that save tensors for backward, in a model that is patched in the same way."
    )


class _LoggedAction(NamedTuple):
    action: Fusion | TorchCall
    call: Callable[[Sequence[Any]], Sequence[Tensor]]  # takes the inputs by their positions on forward's tape
    steps: Sequence[int]  # their numbers in the log
    results: Sequence[int]
    saves: range  # the positions of what it saves, among all that the call does

    @property
    def readers(self) -> list[int]:
        """The steps that read its inputs."""
        return [self.steps[read.step] for read in self.action.reads]


class Log:
    """One call of a patched module, in a checkpoint's forward."""

    def __init__(self, callee: int, ran_as_it_is: bool, saved: Sequence[object] = ()) -> None:
        """`saved` is the checkpoint's growing list, if the call's tensors are saved there."""
        self.callee = callee  # the id of its module or function
        self.ran_as_it_is = ran_as_it_is
        self.steps: list[Signature] = []
        self.writes: set[int] = set()  # those of the steps that were no steps, but written at once
        self.all_casts: set[int] = set()
        self.casts: dict[int, list[int]] = {}  # of each step, by autocast
        self.copied: dict[int, list[int]] = {}  # of a step, the operands that were copied, since code might write them
        self.actions: dict[int, list[_LoggedAction]] = {}  # by the number of the last step that reads an input
        self.repeated: set[int] = set()  # the steps of several actions: a value was computed after its cast
        self._done: set[int] = set()
        self.has_filled_stand_ins = False
        self._saved = saved
        self._start = len(saved)

    def position(self) -> int:
        return len(self._saved) - self._start

    def add_steps(self, handles: Sequence[Handle], recording: Recording) -> None:
        """Numbers the tape's steps that are new since the last action."""
        steps = self.steps
        for handle in recording.pick_steps(handles):
            if not hasattr(handle, "number"):
                handle.number = len(steps)
                steps.append(handle.signature)

    def add_cast(self, cast: Handle, source: Handle) -> None:
        self.casts.setdefault(source.number, []).append(cast.number)
        self.all_casts.add(cast.number)

    def add_copy(self, position: int, handles: Sequence[Handle], recording: Recording) -> None:
        for handle, step in zip(handles, recording.steps, strict=True):
            places = [place for place, operand in enumerate(step.operands) if operand == position]
            if places:
                self.copied.setdefault(handle.number, []).extend(places)

    def add_write(self, signature: Signature) -> None:
        self.writes.add(len(self.steps))
        self.steps.append(signature)

    def add_action(self, action: Fusion | TorchCall, handles: Sequence[Handle], call: Any, first_save: Any) -> None:
        steps = [*map(_number_of, map(handles.__getitem__, action.steps))]
        results = [handles[position].number for position in action.results]
        logged = _LoggedAction(action, call, steps, results, range(first_save, self.position()))
        self.actions.setdefault(max(logged.readers), []).append(logged)
        self.repeated |= self._done.intersection(steps)
        self._done.update(steps)

    def saving_actions(self) -> list[_LoggedAction]:
        return [each for actions in self.actions.values() for each in actions if each.saves]


class _Thread(threading.local):
    logs: deque[Log] | None = None  # of the recomputation that is running, those whose calls have not come yet


_thread = _Thread()


@dataclass(frozen=True)
class _WithLogs:
    """A checkpoint's function, for its recomputation."""

    function: Callable[..., Any]
    logs: list[Log]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outer = _thread.logs
        unused = _thread.logs = deque(self.logs)
        try:
            result = self.function(*args, **kwargs)
        except Exception:
            if is_stopping_recomputation():
                _check_unused(unused)
            raise
        finally:
            _thread.logs = outer
        _check_unused(unused)
        return result


def _check_unused(logs: Iterable[Log]) -> None:
    if any(log.saving_actions() for log in logs):
        raise _mismatch("a patched module was not called again")


def attach_log(checkpoint: Checkpoint, log: Log) -> None:
    wrapper = checkpoint.wrapper(_WithLogs)
    if wrapper is None:
        wrapper = _WithLogs(checkpoint.function, [])
        checkpoint.replace_function(wrapper)
    wrapper.logs.append(log)


def next_log(callee: int) -> Log | None:
    """In a recomputation: what forward did in this call. Calls that only forward made are passed over."""
    logs = _thread.logs
    if not logs or all(log.callee != callee for log in logs):
        return None
    while logs[0].callee != callee:
        _check_unused([logs.popleft()])
    return logs.popleft()


class _Step:
    """A step of the recomputation. Like a handle, it has no `__init__`."""

    __slots__ = ("operands", "scalar", "signature", "stand_in", "tensor")
    signature: Signature
    operands: list[Any]  # tensors or earlier steps
    scalar: float | None
    tensor: Any
    stand_in: Tensor | None

    def needs_gradient(self) -> bool:
        if self.tensor is not None:
            return self.tensor.requires_grad
        if self.signature.kind.callee.spelling.name in ("detach", "data"):
            return False
        return any(each.needs_gradient() if type(each) is _Step else each.requires_grad for each in self.operands)


def _is_same_step(logged: Signature, present: Signature) -> bool:
    return logged.kind.callee is present.kind.callee and _is_alike(logged, present)


def _is_alike(logged: Signature, present: Signature) -> bool:
    """The same but perhaps for its line, as in the two branches of an `if`."""
    ours, theirs = ((each.kind.ops, each.kind.part, each.type, each.operand_types) for each in (logged, present))
    return ours == theirs


class _Saves:
    """The pack hook of a replay. It stands between the program and the checkpoint's own."""

    def __init__(self, checkpoints_hook: Callable[[Tensor], Any], log: Log) -> None:
        self._hand_over = checkpoints_hook
        self.position = 0
        self.collected: list[Tensor] | None = None  # while an action, or a step on the side, is running
        # By the first position of each action that saves: its tensors, or None until it has run.
        self.reserved: dict[int, list[Tensor] | None] = {each.saves.start: None for each in log.saving_actions()}

    def __getattr__(self, name: str) -> Any:
        """Torch and `_compat` recognise a checkpoint's hook by its attributes."""
        return getattr(self._hand_over, name)

    def __call__(self, tensor: Tensor) -> Any:
        if self.collected is not None:
            self.collected.append(tensor)
            return tensor.detach()
        if self.position in self.reserved:
            raise _mismatch("a step that forward took is missing")
        self.position += 1
        packed = self._hand_over(tensor)
        if self.position in self.reserved:
            self.hand_over_what_is_due()
        return packed

    def hand_over_what_is_due(self) -> None:
        while tensors := self.reserved.get(self.position):
            del self.reserved[self.position]
            for tensor in tensors:
                self.position += 1
                self._hand_over(tensor)


class Replay(Recorder):
    """Takes a recorder's place in a recomputation. Its tape stays empty."""

    is_replay = True

    def __init__(self, options: Options, place: Place, journal: Journal, log: Log, hooks: Hooks) -> None:
        super().__init__(options, place, journal, [], log)
        self.needs_stand_ins = log.has_filled_stand_ins  # only the program itself differentiates this pass's graph
        self._log = log
        self._hooks = hooks
        self._saves = _Saves(hooks.pack, log)
        self._next = 0  # the number of the step that is expected
        self._newest: _Step | None = None  # recorded since a shortcut was last looked for
        self._open: dict[int, _Step] = {}  # by number, the steps whose action has not run
        self._ahead: dict[int, Tensor | None] = {}  # the steps to come whose action has run, with any result
        self._sources: dict[int, _Step] = {}  # by number, the steps of which a cast is still to come
        self._exposed: list[tuple[_Step, int]] = []  # the operands of those that other code could write to
        self._matched_loosely: list[Signature] = []

    def __enter__(self) -> None:
        push_hooks(self._saves, self._hooks.unpack)

    def __exit__(self, error_type: Any, *_: object) -> None:
        pop_hooks()
        self._open.clear()
        self._ahead.clear()
        self._sources.clear()
        if self._saves.reserved and (error_type is None or is_stopping_recomputation()):
            raise _mismatch("a step that forward took is missing")

    def key_of(self, operand: Handle | Tensor) -> tuple[Any, ...]:
        self._newest = None
        if type(operand) is Handle:
            if operand.tensor is None:
                return (operand.signature,)
            operand = operand.tensor
        return operand.is_nested or operand.shape, operand.dtype, operand.device, operand.layout

    def take(self, shortcut: Shortcut, operands: Sequence[Any], scalar: float | None = None) -> Handle:
        return self.record(shortcut[0], operands, scalar)

    def shortcut_to(self, result: Any, key: tuple[Any, ...]) -> Shortcut | None:
        if type(result) is not Handle or result.tensor is not None or result.replayed is not self._newest:
            return None
        kind = result.signature.kind
        is_plain = key[0] is self.modes and not (kind.writes or kind.is_random)
        return (result.signature, self.recording) if is_plain else None

    # Pairing steps with forward's

    @cached_property
    def _saving(self) -> set[int]:
        """The steps of the actions that save. This pass may take a view at once, so those are left out."""
        numbers = (number for each in self._log.saving_actions() for number in each.steps)
        return {number for number in numbers if not self._log.steps[number].kind.aliases}

    @cached_property
    def _required(self) -> set[int]:
        return self._saving & {number for each in self._log.saving_actions() for number in each.readers}

    def _find(self, signature: Signature, step: _Step | None) -> int | None:
        """The step's number in the log. Those before it may be missing, unless they are required."""
        if step and signature.kind.callee is AUTOCASTS_CAST:
            return self._find_cast(step)
        steps = self._log.steps
        for number in range(self._next, len(steps)):
            if _is_same_step(steps[number], signature):
                return number
            if number not in self._saving:
                continue
            is_written = number not in self._log.all_casts
            if step and is_written and _is_alike(steps[number], signature) and step.needs_gradient():
                self._matched_loosely.append(steps[number])
                return number
            if number in self._required:
                break
        if any(_is_same_step(each, signature) for each in self._matched_loosely):
            raise _mismatch("it takes a step twice that forward took once")
        return None

    def _find_cast(self, cast: _Step) -> int | None:
        """Autocast's casts have no line to be known by, and this pass records more of them. So they go by operand."""
        log, operand = self._log, cast.operands[0]
        found = (n for n, source in self._sources.items() if operand is source or operand is source.tensor)
        source_number = next(found, None)
        if source_number is None:
            return None
        first, *later = log.casts[source_number]
        # Forward may have shared one cast among several readers. So a later one must be due, and cannot be looked for.
        number = first if first >= self._next else self._next
        if number not in (first, *later) or not _is_alike(log.steps[number], cast.signature):
            return None
        if number == log.casts[source_number][-1]:
            del self._sources[source_number]
        return number

    def record(self, signature: Signature, operands: Sequence[Any], scalar: float | None = None) -> Handle:
        handle = Handle()
        step = self._newest = handle.replayed = _Step()
        step.signature = handle.signature = signature
        step.tensor = step.stand_in = handle.tensor = handle.origin = handle.mailbox = None
        step.scalar = scalar
        own: list[Any] = []
        step.operands = own
        handle.claims = ANY
        for each in operands:
            if type(each) is not Handle:
                self._exposed.append((step, len(own)))
                own.append(each)
            elif each.tensor is None:
                own.append(each.replayed)
            else:
                if each.claims >= PUBLIC:
                    self._exposed.append((step, len(own)))
                own.append(each.tensor)

        log = self._log
        number: Any = self._next
        if number == len(log.steps) or log.steps[number] is not signature or number in log.all_casts:
            number = self._find(signature, step)
            if number is None:
                self._tensor_of(step)
                return handle
        self._next = number + 1
        if number not in self._ahead or number in log.repeated:
            self._open[number] = step
        if number in self._ahead:
            self._set_result(number, step, self._ahead.pop(number))
        if number in log.copied:
            self._exposed += [(step, place) for place in log.copied[number] if (step, place) not in self._exposed]
        if number in log.casts:
            self._sources[number] = step
        if number in log.actions:
            for logged in log.actions[number]:
                self._run(logged)
        return handle

    def may_overwrite_later(self, target: Any, signature: Signature) -> bool:
        self.shared_casts = {}
        number = self._find(signature, None)
        if number is not None and number in self._log.writes:
            self._next = number + 1
            return False
        return number is not None

    def overwrite(self, target: Any, signature: Signature, operands: Sequence[Any], scalar: float | None) -> None:
        if type(target) is Handle and target.claims < PUBLIC:
            new = self.record(signature, operands, scalar)
            target.tensor, target.signature, target.replayed = None, signature, new.replayed
            return
        # Only in this pass has other code got the target, so only here must it really be written.
        tensor = real(target)
        old, _ = self._collecting(tensor.clone)
        new = self.record(signature, [old, *operands[1:]], scalar)
        self._copy_for_readers(tensor)
        self._collecting(tensor.copy_, self.force(new))

    def is_contiguous(self, handle: Handle) -> bool:
        return True  # if forward did not record the view, it is taken at once

    # Computing

    def _collecting(self, function: Callable[..., Any], *args: Any) -> tuple[Any, list[Tensor]]:
        """The function's result, and what it saves. The checkpoint sees none of that."""
        saves = self._saves
        outer, saves.collected = saves.collected, []
        try:
            if not self.is_hidden:
                return function(*args), saves.collected
            with without_modes():
                return function(*args), saves.collected
        finally:
            saves.collected = outer

    def _run(self, logged: _LoggedAction) -> None:
        repeated = self._log.repeated
        steps = [*map(self._open.get, logged.steps)]
        for number in logged.steps:
            if number not in repeated:
                self._open.pop(number, None)
        reads = logged.action.reads
        inputs: list[Any] = [None] * (max(reads).position + 1)
        for position, index, operand in reads:
            step = steps[index]
            if step is None:
                return  # if it saves anything, that will be missed
            inputs[position] = self._tensor_of(step.operands[operand])

        action = logged.action
        if type(action) is TorchCall and action.overwrites:
            self._copy_for_readers(inputs[action.operands[0]])

        results, saved = self._collecting(logged.call, inputs)
        by_number = dict(zip(logged.results, results, strict=False))
        for number, step in zip(logged.steps, steps, strict=True):
            if step is not None:
                self._set_result(number, step, by_number.get(number))
            elif number >= self._next and self._ahead.get(number) is None:
                self._ahead[number] = by_number.get(number)
        if not self._open:
            self._exposed.clear()
        if len(saved) != len(logged.saves):
            raise _mismatch("other tensors need a gradient")
        if saved:
            self._saves.reserved[logged.saves.start] = saved
            self._saves.hand_over_what_is_due()

    def _set_result(self, number: int, step: _Step, result: Tensor | None) -> None:
        """None for an intermediate."""
        if result is not None:
            step.tensor = result
            if number not in self._log.repeated:
                step.operands = []

    def _copy_for_readers(self, target: Tensor) -> None:
        """Before a write. Actions run as early as they can, so it may overtake a read that forward finished first."""
        for step in self._open.values():
            for place, operand in enumerate(step.operands):
                tensor = operand.tensor if type(operand) is _Step else operand
                if tensor is not None and shares_storage(tensor, target):
                    self._copy_operand(step, place)

    def _copy_operand(self, step: _Step, place: int) -> None:
        step.operands[place], _ = self._collecting(Tensor.clone, self._tensor_of(step.operands[place]))

    def _tensor_of(self, operand: Any) -> Tensor:
        if type(operand) is not _Step:
            return operand
        if operand.tensor is None:
            tensors = [*map(self._tensor_of, operand.operands)]
            operand.tensor, _ = self._collecting(_on_the_side, operand, tensors)
        if operand.stand_in is not None:
            operand.stand_in.data = operand.tensor.detach()
            operand.tensor, operand.stand_in = operand.stand_in, None
        return operand.tensor

    def force(self, handle: Handle) -> Tensor:
        if handle.tensor is None:
            handle.tensor = self._tensor_of(handle.replayed)
        return handle.tensor

    def flush(self) -> None:
        """Forward may not have met this unknown code, and may have gone on to read these operands later."""
        waiting = {*map(id, self._open.values())} if self._exposed else ()
        exposed, self._exposed = self._exposed, []
        for step, place in exposed:
            if id(step) not in waiting or not step.operands:
                continue
            operand = step.operands[place]
            if type(operand) is _Step and operand.tensor is None:  # so no code has it yet
                self._exposed.append((step, place))
            elif id(operand) not in self.kept_anyway:
                self._copy_operand(step, place)
        self.shared_casts = {}
        self.modes = None
        self.has_plain_calls = False

    def computed_operand(self, handle: Handle) -> tuple[Handle, Tensor] | None:
        """Only for a step that forward never computed. Otherwise its logged action has done the work."""
        step = handle.replayed
        if step.tensor is not None or type(step.operands[0]) is _Step:
            return None
        return self.NO_HANDLE, step.operands[0]

    def force_past(self, handle: Handle, reader: Handle) -> Tensor:
        return self.force(reader)

    def add_stand_in(self, handle: Handle, tensor: Tensor) -> None:
        super().add_stand_in(handle, tensor)
        handle.replayed.stand_in = tensor

    def has_pending_steps(self) -> bool:
        return bool(self._open or self.shared_casts)

    def compute_all(self) -> None:
        self.flush()


def _on_the_side(step: _Step, tensors: list[Tensor]) -> Tensor:
    signature = step.signature
    if signature.draws:  # torch would draw a mask of its own
        return evaluate([signature.expand([*map(leaf, tensors)], step.scalar)], "torch")[0]
    if signature.kind.writes:
        tensors[0] = tensors[0].clone()
    result = signature.run(tensors, step.scalar)
    return result if signature.kind.part is None else result[signature.kind.part]
