"""A formula that is called as it has been before does not run again. Its steps are put on the tape all at once.

RMSNorm is six steps and RoPE fourteen, and most of a transformer's steps are in such functions. The first call runs the
rewritten function, and notes what that added to the tape. A later one with inputs of the same types, on a tape with the
same recording, adds the same. So nothing that is fused depends on which way a call went. Under a trace function,
such as pdb's, the formula always runs, so that its breakpoints are reached.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from sys import gettrace
from types import FunctionType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn import Parameter

from ..._caching import Cache
from ..._record.handles import Handle
from ..._record.recordings import Recording
from ..._record.signatures import CONSTANT_TYPES, Signature
from ..claims import ANY, PUBLIC, Bundle, bundled, private_handle, thread
from ..journal import STATE, Notes, Place
from ..recorder import Recorder, TakenView
from .formulas import Formula, attribute_of, formula_of, is_constant
from .natives import Handler

_REPEATS = 256
_MOST_CHANGES = 16
_UNSEEN: Any = object()

TwinOf = Callable[[FunctionType], Handler]  # gives the rewritten function
Maker = Callable[[Recorder, Sequence[Any]], Any]  # makes a further input from those before it: a view, or a seed


class _Entry(NamedTuple):
    """One position on the tape."""

    signature: Signature | None  # None for an input
    detail: Any  # a step's scalar, or an input's index
    claims: int


class _Repeat(NamedTuple):
    makers: Sequence[Maker]
    entries: Sequence[_Entry]
    recording: Recording  # afterwards
    result: int | tuple[int, ...]  # positions on the tape. A negative one, ~i, is the input with the index i.


def _key(recorder: Recorder, inputs: Sequence[Any]) -> tuple[Any, ...] | None:
    """All that a formula can tell of its inputs. None if one is neither a tensor nor a constant."""
    key = [recorder.modes, recorder.recording]
    positions = recorder.input_positions
    new_ids: list[int] = []
    for each in inputs:
        kind = type(each)
        if kind is Handle:
            tensor = each.tensor
            if tensor is None:
                key += each.signature, each.position
                continue
            is_public = each.claims >= PUBLIC
        elif kind is Tensor or kind is Parameter:
            tensor, is_public = each, True
        elif kind in CONSTANT_TYPES or is_constant(each):
            key += kind, each or repr(each)  # -0.0 == 0.0
            continue
        else:
            return None
        position = positions.get(id(tensor))
        if position is None:  # then a negative number, which shows whether one tensor is given twice
            new_ids.append(id(tensor))
            position = ~new_ids.index(id(tensor))
        key += position, is_public, tensor.is_nested or tensor.shape, tensor.dtype, tensor.device, tensor.layout
    return tuple(key)


def _view(
    function: Callable[..., Tensor], index: int, arguments: Sequence[Any], recorder: Recorder, inputs: Sequence[Any]
) -> Tensor | Handle:
    base = inputs[index]
    if type(base) is not Handle:
        return function(base, *arguments)
    handle = private_handle(function(base.tensor, *arguments), PUBLIC)
    handle.origin = base.origin
    return handle


def _seed(draw: Callable[[], Tensor], recorder: Recorder, inputs: Sequence[Any]) -> Tensor:
    return recorder.hidden(draw)


def _has_tensors(argument: Any) -> bool:
    if type(argument) is tuple or type(argument) is list:
        return any(map(_has_tensors, argument))
    return isinstance(argument, Tensor | Handle | Bundle)


def _unwrapped(result: Any, wrappers: Sequence[Handle]) -> Any:
    if type(result) is Bundle:
        return bundled(type(result.items)([_unwrapped(each, wrappers) for each in result.items]))
    return result.tensor if any(result is each for each in wrappers) else result


class _Observation:
    """Watches one call of a formula."""

    def __init__(self, recorder: Recorder, inputs: Sequence[Any], argument_count: int) -> None:
        self.recorder = recorder
        self.inputs = [*inputs]
        self.start = len(recorder.handles)
        self.interruptions = recorder.interruptions
        # A view of a bare tensor would be taken by no helper of ours, and so unseen.
        self.wrappers = []
        for index, each in enumerate(inputs[:argument_count]):
            if type(each) is Tensor or type(each) is Parameter:
                self.inputs[index] = private_handle(each, ANY | PUBLIC)
                self.wrappers.append(self.inputs[index])
        self.expected_claims = {each: each.claims for each in self.inputs if type(each) is Handle}
        for each in self.inputs:
            if type(each) is Handle:
                self.expected_claims[each] -= ANY

    def repeat(self, result: Any, views: Sequence[TakenView]) -> _Repeat | None:
        """None unless all that the call did was to record steps, draw their seeds, and take views of public inputs."""
        recorder = self.recorder
        if recorder.interruptions != self.interruptions or not (recorder.recording.is_checked or not recorder.handles):
            return None
        if any(isinstance(each, Tensor | Handle) and not each.is_floating_point() for each in self.inputs):
            return None  # Python may have read it as an index
        tensors = [each.tensor if type(each) is Handle else each for each in self.inputs]
        indices = {id(each): index for index, each in enumerate(tensors) if isinstance(each, Tensor)}

        makers: list[Maker] = []
        for view in views:
            if id(view.base) not in indices or any(map(_has_tensors, view.arguments)):
                return None
            indices[id(view.result)] = len(tensors) + len(makers)
            makers.append(partial(_view, view.function, indices[id(view.base)], view.arguments))
        steps = recorder.recording.steps
        for position in range(self.start, len(steps)):
            draws = recorder.handles[position].signature.draws if steps[position].kind else ()
            for draw, seed in zip(draws, steps[position].operands[-len(draws) :], strict=False):
                indices[id(recorder.tensors[seed])] = len(tensors) + len(makers)
                makers.append(partial(_seed, draw))

        entries = []
        for handle, tensor in zip(recorder.handles[self.start :], recorder.tensors[self.start :], strict=True):
            if tensor is None:
                entries.append(_Entry(handle.signature, handle.scalar, handle.claims))
            elif id(tensor) in indices:
                entries.append(_Entry(None, indices[id(tensor)], 0))
            else:
                return None

        is_tuple = type(result) is Bundle and type(result.items) is tuple
        positions = [self._position_of(each) for each in (result.items if is_tuple else [result])]
        if None in positions or any(each.claims != claims for each, claims in self.expected_claims.items()):
            return None
        found: Any = tuple(positions) if is_tuple else positions[0]
        return _Repeat(makers, entries, recorder.recording, found)

    def _position_of(self, result: Any) -> int | None:
        if type(result) is not Handle:
            return None
        if result in self.expected_claims:
            self.expected_claims[result] += ANY
            return ~next(index for index, each in enumerate(self.inputs) if each is result)
        return result.position if result.tensor is None else None


def _add_to_tape(recorder: Recorder, entries: Sequence[_Entry], inputs: Sequence[Any], place: Place) -> None:
    handles, tensors = recorder.handles, recorder.tensors
    for position, (signature, detail, claims) in enumerate(entries, len(handles)):
        if signature is None:
            handle = inputs[detail]
            if type(handle) is Handle:
                tensor = handle.tensor
            else:
                tensor, handle = handle, recorder.NO_HANDLE
            recorder.input_positions[id(tensor)] = position
        else:
            handle = Handle()
            handle.signature, handle.scalar, handle.claims = signature, detail, claims
            handle.tensor = handle.origin = handle.mailbox = tensor = None
            handle.place = place
            handle.position = position
        handles.append(handle)
        tensors.append(tensor)


def _result_at(position: int, handles: Sequence[Handle], inputs: Sequence[Any]) -> Any:
    if position >= 0:
        return handles[position]
    given = inputs[~position]
    return given.share(ANY) if type(given) is Handle else given


class Repeater:
    """Is called in the place of a formula. If that is a method, the first argument is the module."""

    def __init__(self, function: FunctionType, formula: Formula, is_method: bool, twin_of: TwinOf) -> None:
        self.function = function
        self.formula: Formula | None = formula
        self.changes = 0
        self.is_method = is_method
        self.twin_of = twin_of
        self.repeats: Cache[tuple[Any, ...], _Repeat | None] = Cache(_REPEATS)  # None if the call did more

    def call(self, /, *given: Any, **named: Any) -> Any:
        recorder, formula = thread.recorder, self.formula
        is_inside_another = recorder.views_taken is not None  # it then becomes a part of that one's repeat
        has_to_run = named or recorder.is_replay or recorder.is_hidden or is_inside_another or gettrace()
        if has_to_run or formula is None or not (recorder.modes or recorder.read_modes()):
            return self.twin_of(self.function)(*given, **named)
        if not formula.is_current():
            self._read_again(given[0] if self.is_method else None)
            return self.twin_of(self.function)(*given)

        place, inputs, args = recorder.place, given, given
        if self.is_method:
            state = given[0].__dict__
            inputs = args = given[1:]
            for name in formula.attributes:
                inputs += (attribute_of(state, name),)
            if formula.methods and not state.keys().isdisjoint(formula.methods):
                return self.twin_of(self.function)(*given)
            notes = state.get(STATE)
            if type(notes) is Notes:
                place = notes.entered(recorder.line, recorder.journal)
        key = _key(recorder, inputs)
        repeat = None if key is None else self.repeats.get(key, _UNSEEN)
        if key is None or repeat is None:
            return self.twin_of(self.function)(*given)
        if repeat is _UNSEEN:
            return self._observe(key, given, inputs, len(args))

        makers, entries, recording, result = repeat
        for make in makers:
            inputs += (make(recorder, inputs),)
        _add_to_tape(recorder, entries, inputs, place)
        recorder.recording = recording
        for each in args:  # as at the function's own last use of each
            if type(each) is Handle:
                each.claims -= ANY
        if type(result) is int:
            return _result_at(result, recorder.handles, inputs)
        return bundled(tuple([_result_at(each, recorder.handles, inputs) for each in result]))

    def _read_again(self, module: nn.Module | None) -> None:
        """A global has changed. One that changes at every step, as a schedule's does, makes repeating pointless."""
        self.changes += 1
        self.formula = formula_of(self.function, module) if self.changes <= _MOST_CHANGES else None
        self.repeats.clear()

    def _observe(self, key: tuple[Any, ...], given: Sequence[Any], inputs: Sequence[Any], count: int) -> Any:
        recorder = thread.recorder
        observation = _Observation(recorder, inputs, count)
        views = recorder.views_taken = list[TakenView]()
        owner = given[:1] if self.is_method else ()
        try:
            result = self.twin_of(self.function)(*owner, *observation.inputs[:count])
        finally:
            recorder.views_taken = None
        self.repeats.put(key, observation.repeat(result, views))
        return _unwrapped(result, observation.wrappers)


def repeater_of(function: FunctionType, module: nn.Module | None, twin_of: TwinOf) -> Handler | None:
    """None unless the function is a formula."""
    formula = formula_of(function, module)
    return Repeater(function, formula, module is not None, twin_of).call if formula else None
