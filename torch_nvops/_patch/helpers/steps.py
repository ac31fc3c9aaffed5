"""Calls of functions that have a spelling. Each is recorded if it can be, and otherwise made at once."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from operator import mul
from typing import Any

from torch import Tensor

from ..._caching import Cache
from ..._compat import without_modes
from ..._ops import FORWARDED, SPELLINGS, Spelling
from ..._ops.views import take
from ..._record.handles import DEVICE, DTYPE, SHAPE, Handle
from ..._record.signatures import KEY_TYPES, UNCHANGED, Callee, Line, Signature
from ..claims import ANY, Bundle, bundled, real, release_all, thread
from ..runs.costs import main_op
from .known import NORMS, Role, native_role
from .natives import Handler, call_ours, call_unknown, fresh_handler, view_handler

NOT_RECORDED = object()
_FINEST_CUT = 64  # a slice of a row must begin and end at such a fraction of it


def is_regular_slice(columns: range, width: int) -> bool:
    """Whether a kernel should read this slice itself. A sliding window would need a kernel for each position."""
    if columns.step > 1:
        return columns.start < columns.step <= 4 and columns.stop > width - columns.step
    return len(columns) * _FINEST_CUT >= width and math.gcd(columns.start, columns.stop, width) * _FINEST_CUT >= width


class PatchedCallee(Callee):
    takes_integers = False  # whether it is worth recording with no floating-point operand

    def accepts(self, signature: Signature) -> bool:
        types = (*signature.operand_types, signature.type)
        devices = {each[DEVICE] for each in types}
        if len(devices) > 1 or devices.pop().type == "meta" or any(0 in each[SHAPE] for each in types):
            return False
        kind = signature.kind
        is_wanted = self.takes_integers or any(each[DTYPE].is_floating_point for each in signature.operand_types)
        needs_care = kind.aliases or kind.writes or kind.is_random or _has_indices_on_the_cpu(signature)
        signature.is_routine = is_wanted and not needs_care
        signature.needs_dense_base = self.spelling.name in ("view", "view_as") and _merges_dimensions(signature)
        return True


def _is_pending(operand: Any) -> bool:
    return type(operand) is Handle and operand.tensor is None


def _has_indices_on_the_cpu(signature: Signature) -> bool:
    has_integers = not all(each[DTYPE].is_floating_point for each in signature.operand_types)
    takes_indices = signature.kind.callee.spelling.has_valid_indices is not None
    return takes_indices and has_integers and signature.type[DEVICE].type == "cpu"


def _has_valid_indices(signature: Signature, operands: Sequence[Any]) -> bool:
    """Otherwise torch must make the call, and raise here and now. On a GPU it would not raise at once either."""
    recorder = thread.recorder
    given = [recorder.force(each) if _holds_integers(each) else each for each in operands]
    with without_modes():
        return signature.arguments.call(signature.kind.callee.spelling.can_index, given, None)


def _holds_integers(operand: Any) -> bool:
    return type(operand) is Handle and not operand.is_floating_point()


def _merges_dimensions(signature: Signature) -> bool:
    def boundaries(shape: Sequence[int]) -> set[int]:
        return {1, *accumulate(shape, mul)}

    return not boundaries(signature.operand_types[0][SHAPE]) <= boundaries(signature.type[SHAPE])


def _is_view_worth_recording(signature: Signature, base: Any) -> bool:
    if not _is_pending(base):  # only slices of rows gain: their gradients are written side by side
        width = signature.operand_types[0][SHAPE][-1:]
        parts = signature.parts or (signature,)
        return all(each.kind.ops == (take,) and each.type[SHAPE][-1] * _FINEST_CUT >= width[0] for each in parts)
    return not signature.needs_dense_base or thread.recorder.is_contiguous(base)  # torch must raise here and now


def _record_write(signature: Signature, operands: list[Any]) -> Any:
    recorder, target = thread.recorder, operands[0]
    if recorder.may_overwrite_later(target, signature):
        recorder.overwrite(target, signature, operands + recorder.draw_seeds(signature), None)
        release_all(operands[1:], ANY)
        return target
    # Other code could see the write, so it cannot wait. It is ours if that keeps less, or draws a mask.
    if main_op(signature.kind).name not in ("clip", "dropout") or len(operands) > 1:
        return NOT_RECORDED
    tensor = real(target)
    recorder.compute_all()
    recorder.modes or recorder.read_modes()
    result = real(recorder.record(signature, [tensor, *recorder.draw_seeds(signature)]))
    return tensor if result is tensor else tensor.copy_(result)


def _record_with_care(signature: Signature, operands: list[Any]) -> Any:
    """A step that is not routine."""
    kind = signature.kind
    is_wanted = any(map(_is_pending, operands)) or any(
        each[DTYPE].is_floating_point for each in signature.operand_types
    )
    if not is_wanted or (kind.aliases and not _is_view_worth_recording(signature, operands[0])):
        return NOT_RECORDED
    if _has_indices_on_the_cpu(signature) and not _has_valid_indices(signature, operands):
        return NOT_RECORDED
    if kind.writes:
        return _record_write(signature, operands)
    recorder = thread.recorder
    with_seeds = operands + recorder.draw_seeds(signature) if kind.is_random else operands
    handles = [recorder.record(part, with_seeds) for part in signature.parts or (signature,)]
    release_all(operands, ANY)
    return bundled(tuple(handles)) if signature.parts else handles[0]


def _has_only_computed_integers(args: Sequence[Any]) -> bool:
    """As in the arithmetic on positions and masks, which is never recorded. Its sizes are often new."""
    for each in args:
        tensor = each.tensor if type(each) is Handle else each
        if type(tensor) is Tensor:
            if tensor.is_floating_point():
                return False
        elif type(each) not in (bool, int, float):
            return False
    return True


def record_call(callee: PatchedCallee, args: Sequence[Any], kwargs: dict[str, Any] | None) -> Any:
    """The call's result, or NOT_RECORDED. In that case its claims on the arguments still stand."""
    recorder = thread.recorder
    modes = recorder.modes or recorder.read_modes()
    if modes is None or (not (kwargs or callee.takes_integers) and _has_only_computed_integers(args)):
        return NOT_RECORDED
    outcome, operands = callee.look_up(modes, args, kwargs)
    if type(outcome) is Signature:
        if not outcome.is_routine:
            return _record_with_care(outcome, operands)
        handle = recorder.record(outcome, operands)
        for each in operands:
            if type(each) is Handle:
                each.claims -= ANY
        return handle
    # Torch gives a new tensor for a view that changes nothing, and a hook on that sees only its own gradient.
    if outcome is UNCHANGED and not callee.spelling.aliases:
        release_all(operands[1:], ANY)
        return operands[0]
    return NOT_RECORDED


def unrecorded_handler(function: Any, spelling: Spelling, line: Line | None) -> Handler:
    """Makes the call at once."""
    if spelling.writes:
        return partial(call_unknown, function)
    if spelling.aliases or spelling.casts:
        return view_handler(function)
    if str(getattr(function, "__module__", "")).startswith("torch_nvops"):
        return partial(call_ours, function)
    updates = spelling.name in NORMS and native_role(spelling.name) is Role.UPDATES
    fresh = fresh_handler(function, spelling.name.strip("_"), line, updates)
    if spelling.inplace_at is None:
        return fresh
    return lambda *args, **kwargs: (
        call_unknown(function, *args, **kwargs) if spelling.overwrites(args, kwargs) else fresh(*args, **kwargs)
    )


def is_plain_view(function: Any) -> bool:
    """Whether it gives a view, and is recorded only for a pending value."""
    spelling = SPELLINGS.get(function)
    return spelling is not None and spelling.aliases and spelling.name not in ("chunk", "split", "split_with_sizes")


def _is_simple(argument: Any) -> bool:
    """Whether equality tells it from every other argument of its type. -0.0 == 0.0."""
    if type(argument) is tuple:
        return all(type(each) is int for each in argument)
    return type(argument) in KEY_TYPES or (type(argument) is float and argument != 0)


def spelled_handler(function: Any, line: Line | None, takes_integers: bool = False) -> Handler:
    spelling = SPELLINGS[function]
    callee = PatchedCallee(function, spelling, line)
    callee.takes_integers = takes_integers
    at_once = unrecorded_handler(function, spelling, line)
    shortcuts: Cache[tuple[Any, ...], Any] = Cache(callee.capacity)  # a `Shortcut`, or UNCHANGED
    takes_shortcuts = not spelling.writes

    def step(*args: Any, **kwargs: Any) -> Any:
        result = record_call(callee, args, kwargs)
        return at_once(*args, **kwargs) if result is NOT_RECORDED else result

    def step_of_one_handle(first: Any = NOT_RECORDED, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal takes_shortcuts
        if type(first) is not Handle or not takes_shortcuts:
            return step(**kwargs) if first is NOT_RECORDED else step(first, *args, **kwargs)
        recorder = thread.recorder
        modes, before = recorder.modes or recorder.read_modes(), recorder.recording
        others = (*args, *kwargs, *kwargs.values()) if kwargs else args
        key = modes, before, recorder.key_of(first), others, *map(type, others)
        try:
            shortcut = shortcuts.get(key)
        except TypeError:  # a list
            shortcut = None
        if type(shortcut) is tuple and not (shortcut[0].needs_dense_base and not recorder.is_contiguous(first)):
            first.claims -= ANY
            return recorder.take(shortcut, (first,))
        recorder.forget_new_inputs()
        if shortcut is UNCHANGED:
            return first

        takes_shortcuts = all(map(_is_simple, others))
        result = record_call(callee, (first, *args), kwargs)
        if result is NOT_RECORDED:
            return at_once(first, *args, **kwargs)
        is_unchanged = result is first and modes and not spelling.overwrites((first, *args), kwargs)
        shortcut = UNCHANGED if is_unchanged else recorder.shortcut_to(result, key[:3])
        if shortcut and takes_shortcuts:
            shortcuts.put(key, shortcut)
        return result

    def join(tensors: Any = (), /, *args: Any, **kwargs: Any) -> Any:
        if "tensors" in kwargs:
            return call_unknown(function, *args, **kwargs)
        parts = tensors.open() if type(tensors) is Bundle else tensors
        result = record_call(callee, (parts, *args), kwargs)
        if result is NOT_RECORDED:
            return at_once(bundled(parts) if type(tensors) is Bundle else parts, *args, **kwargs)
        return result

    if spelling.name in ("cat", "concat", "concatenate", "stack"):
        return join
    if is_plain_view(function):
        return view_handler(function, if_pending=step_of_one_handle)
    return step if spelling.aliases else step_of_one_handle


def forwarded_handler(function: Any, line: Line | None) -> Handler:
    """For a function of ours that chooses another, such as `nv.activation`, or that has no tensor, such as a fill."""
    handlers: dict[Any, Handler] = {}

    def handler(*args: Any, **kwargs: Any) -> Any:
        takes_a_tensor = bool(args) and type(args[0]) is Handle
        args = (args[0] if takes_a_tensor else real(args[0]), *map(real, args[1:])) if args else args
        kwargs = {name: real(each) for name, each in kwargs.items()}
        forwarded = FORWARDED[function](*args, **kwargs)
        if forwarded is None:
            return call_ours(function, *args, **kwargs)
        if forwarded.function not in handlers:
            handlers[forwarded.function] = spelled_handler(forwarded.function, line, takes_integers=not takes_a_tensor)
        return handlers[forwarded.function](*forwarded.args, **forwarded.kwargs)

    return handler
