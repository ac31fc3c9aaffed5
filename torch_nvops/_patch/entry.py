"""The way from plain code into a patched call, and back."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial, wraps
from types import MethodType
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from .._compat import (
    Hooks,
    checkpoint_of,
    dynamo_callback,
    enclosing_checkpoints,
    has_legacy_backward_hook,
    is_recomputation_hook,
    is_redefining,
    skipped_by_dynamo,
    top_hooks,
)
from .claims import real, thread
from .helpers.classes import forget_changed_classes
from .journal import Notes, Options, Place, notes_in
from .recorder import Recorder
from .replacements import replaced_function
from .replay import Log, Replay, attach_log, next_log

LEGACY_HOOK = "it has a legacy backward hook, which sees its last operation"
_DECODING = "one position for each sequence: decoding is quicker as it is"
_REDEFINED = "a transform, a tracer or a function mode may redefine torch's calls"
_INSIDE = "it is inside a call that runs as it is"
_MOST_DECODED = 2**16  # elements. One second of audio for each of a few examples has the same rank, and is more.
_MODULE_CALL = nn.Module.__call__


class _Thread(threading.local):
    is_idle = False  # patched modules run as they are


_thread = _Thread()
callee_of: Callable[[Any], Callable[..., Any]]  # gives what to call in a function's place


def set_callee_finder(finder: Callable[[Any], Callable[..., Any]]) -> None:
    """`helpers.calls` leads back here for checkpoints, so it cannot be imported."""
    global callee_of
    callee_of = finder


def is_traced() -> bool:
    """Whether a compiler or torch.fx is looking, which must see the original. The latter replaces `__call__`."""
    return is_compiling() or dynamo_callback() is not None or nn.Module.__call__ is not _MODULE_CALL


def entry_for(forward: Callable[..., Any]) -> Callable[..., Any]:
    """What a patched instance has bound in the place of its class's `forward`."""

    @skipped_by_dynamo
    def entry(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_traced():
            return forward(module, *args, **kwargs)
        return call_module(module, MethodType(forward, module), *args, **kwargs)

    return wraps(forward)(entry)


ENTRY_CODE = entry_for(print).__code__  # by which rewritten code knows an entry, and goes past it


def _is_decoding(first: Any) -> bool:
    """Whether this is one token, or one hidden state, for each sequence. The host then sets the pace."""
    if type(first) is not Tensor or first.is_nested or first.ndim != 2 + first.is_floating_point():
        return False
    return first.shape[1] == 1 and first.numel() <= _MOST_DECODED


def call_module(module: nn.Module, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs `function`, which is the module's forward or its `__call__`."""
    notes = notes_in(module)
    if notes is None:  # it has been unpatched since its forward was looked up
        return function(*args, **kwargs)
    reason = None
    if has_legacy_backward_hook(module):
        reason = LEGACY_HOOK
    elif not module.training and thread.recorder is None and _is_decoding(next(iter(args or kwargs.values()), None)):
        reason = _DECODING
    outer = thread.recorder
    options = notes.options if outer is None else outer.options
    return _call(id(module), function, args, kwargs, notes.place, options, reason)


def _call_checkpointed(function: Any, place: Place, options: Options, /, *args: Any, **kwargs: Any) -> Any:
    if is_traced():
        return function(*args, **kwargs)
    return _call(id(function), function, args, kwargs, place, options, None, kept_anyway=args)


def call_checkpoint(checkpoint: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`torch.utils.checkpoint.checkpoint`, whose function is entered in both passes."""
    recorder = thread.recorder
    positional = [*map(real, args)]
    named = {name: real(each) for name, each in kwargs.items()}
    if positional:
        positional[0] = partial(_call_checkpointed, positional[0], recorder.place, recorder.options)
    recorder.flush()
    return checkpoint(*positional, **named)


def call_as_it_is(function: Callable[..., Any], notes: Notes | None, reason: str, /, *args: Any, **kwargs: Any) -> Any:
    """From rewritten code: nothing inside this call is fused."""
    recorder = thread.recorder
    positional = [*map(real, args)]
    named = {name: real(each) for name, each in kwargs.items()}
    recorder.flush()
    place = recorder.place if notes is None else notes.place
    recorder.events.append((reason, place, place, None, 0, None))
    with _idle(True):
        return function(*positional, **named)


@contextmanager
def _idle(is_idle: bool) -> Iterator[None]:
    before, _thread.is_idle = _thread.is_idle, is_idle
    try:
        yield
    finally:
        _thread.is_idle = before


def _start_logs(callee: int, ran_as_it_is: bool, hooks: Hooks | None) -> Log | None:
    """Tells each checkpoint around this call how it ran. The log is that of the one that gets its saved tensors."""
    nearest = hooks and checkpoint_of(hooks[0])
    own = None
    for checkpoint in enclosing_checkpoints():
        if nearest and checkpoint.state is nearest.state:
            own = Log(callee, ran_as_it_is, checkpoint.saved_so_far())
            attach_log(checkpoint, own)
        else:
            attach_log(checkpoint, Log(callee, ran_as_it_is))
    return own


def _call(
    callee: int,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    place: Place,
    options: Options,
    reason: str | None,
    kept_anyway: Sequence[Any] = (),
) -> Any:
    """`callee` tells this call from others in a checkpoint. With a `reason`, it runs as it is."""
    outer = thread.recorder
    if outer is not None:
        outer.flush()
    hooks = top_hooks(False)
    is_recomputation = hooks is not None and is_recomputation_hook(hooks[0])
    forwards_log = next_log(callee)
    if forwards_log is not None:
        reason = _INSIDE if forwards_log.ran_as_it_is else None
    elif _thread.is_idle:
        reason = _INSIDE
    elif is_redefining():
        reason = _REDEFINED
    elif outer is None and (replaced := replaced_function()):
        reason = f"torch.{replaced} has been replaced, and a fused run would not call it"
    log = _start_logs(callee, reason is not None, hooks)

    # A call that plain code makes from inside another is a part of the same step.
    is_new_step = outer is None and forwards_log is None and not is_recomputation and not _thread.is_idle
    notes = place.notes
    if is_new_step:
        notes.journal = notes.own_journal
        forget_changed_classes()
    elif outer is not None:
        notes.journal = outer.journal
    journal = notes.journal or notes.own_journal
    events = [] if outer is None or forwards_log else outer.events

    try:
        if reason is not None:
            if reason is not _INSIDE:
                events.append((reason, place, place, None, 0, None))
            with _idle(True):
                return function(*args, **kwargs)

        replay = None
        if is_recomputation:
            replay = Replay(options, place, journal, forwards_log or Log(callee, False), Hooks(*hooks))
        recorder = thread.recorder = replay or Recorder(options, place, journal, events, log)
        recorder.kept_anyway = {*map(id, kept_anyway)}
        with replay or nullcontext(), _idle(False) if _thread.is_idle else nullcontext():
            return real(callee_of(function)(*args, **kwargs))
    finally:
        thread.recorder = outer
        if is_new_step:
            journal.add_call(events)
