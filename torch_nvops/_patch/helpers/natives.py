"""Calls that are made at once: torch's functions that are no steps, Python's builtins, and unknown code."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from types import UnionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._compat import PLAIN_TYPES, is_view
from ..._ops import SPELLINGS
from ..._record.handles import Handle
from ..._record.signatures import CONSTANT_TYPES, Line
from .. import dropping
from ..casts import as_read_by_product, devices_that_narrow, may_be_cast
from ..claims import ANY, DEFERRED, PUBLIC, Bundle, borrowed, close_mailbox, look_alike, private_handle, real, thread
from ..recorder import TakenView
from ..runs.actions import mark_if_aliased
from .known import IS_INERT, NORMS, PRODUCTS, Role, is_users_code

Handler = Callable[..., Any]  # what is called in a function's place. It has an ANY claim on each argument.

_NO_SUBCLASSES = frozenset((Handle, *PLAIN_TYPES, *CONSTANT_TYPES))
_USE_ITEMS = frozenset((all, any, max, min, repr, set, sorted, str, sum))
_WHOLE_VIEWS = "view", "reshape", "flatten", "unflatten", "transpose", "permute", "squeeze", "unsqueeze"


class LeftToTorch(NamedTuple):
    """A call that moves memory, and that we have no kernel for. It is the source of an event."""

    name: str
    line: Line | None


def _real_keywords(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: real(each) for name, each in kwargs.items()} if kwargs else kwargs


def call_unknown(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = tuple(map(real, args)), _real_keywords(kwargs)
    thread.recorder.flush()
    return function(*args, **kwargs)


def call_ours(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A fused function, or another call of this package's that is no step."""
    args, kwargs = tuple(map(real, args)), _real_keywords(kwargs)
    recorder = thread.recorder
    recorder.flush()
    if recorder.options.recompute:
        return dropping.run_ours(function, args, kwargs)
    return function(*args, **kwargs)


def call_aliasing(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """It writes to nothing, but may keep its arguments or return views of them."""
    if not kwargs:
        return function(*args) if DEFERRED.isdisjoint(map(type, args)) else function(*map(real, args))
    if "out" in kwargs:
        return call_unknown(function, *args, **kwargs)
    return function(*map(real, args), **_real_keywords(kwargs))


def call_inspecting(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if function is isinstance and args and _has_own_test(args[-1]):
        return call_unknown(function, *args, **kwargs)
    return function(*map(look_alike, args), **_real_keywords(kwargs))


def _has_own_test(classes: Any) -> bool:
    """An `__instancecheck__` of the user's may look at anything."""
    several = classes.__args__ if type(classes) is UnionType else classes
    if type(several) is tuple:
        return any(map(_has_own_test, several))
    return is_users_code(getattr(type(classes), "__instancecheck__", None))


def has_inert_items(value: Any) -> bool:
    """For an inert value. `sum` and `in` use the special methods of a list's items too."""
    return (type(value) is not list and type(value) is not tuple) or all(IS_INERT[type(each)] for each in value)


def call_builtin(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if function is len and args and type(args[0]) in DEFERRED:
        return call_inspecting(len, *args, **kwargs)
    for each in args:
        if not IS_INERT[type(each)]:
            args = tuple(map(real, args))
            if not all(map(IS_INERT.__getitem__, map(type, args))):
                return call_unknown(function, *args, **kwargs)
            break
    if kwargs or (function in _USE_ITEMS and not all(map(has_inert_items, args))):
        return call_unknown(function, *args, **kwargs)
    return function(*args)


def view_handler(function: Any, if_pending: Handler | None = None) -> Handler:
    """A view of a private tensor is private too, if nothing else leads to that memory."""
    is_whole = getattr(function, "__name__", "") in _WHOLE_VIEWS

    def handler(*args: Any, **kwargs: Any) -> Any:
        recorder = thread.recorder
        call = recorder.as_if_recorded(function) if recorder.is_hidden and not _has_a_subclass(args) else function
        if not args or type(first := args[0]) is not Handle or "out" in kwargs:
            return call_aliasing(call, *args, **kwargs)
        tensor = first.tensor
        if tensor is None:
            if if_pending is not None:
                return if_pending(*args, **kwargs)
            tensor = recorder.force(first)
        others = args[1:]
        if kwargs or not DEFERRED.isdisjoint(map(type, others)):
            result = call_aliasing(call, tensor, *others, **kwargs)
        else:
            result = call(tensor, *others)

        if result is tensor:
            return first
        if type(result) is not Tensor:
            real(first)
            return result
        if first.mailbox is not None:  # a view leads back to its base
            close_mailbox(first)
        view = Handle()
        view.tensor = result
        view.claims = ANY
        view.origin = first.origin
        view.mailbox = None
        first.claims -= ANY
        # A part of a tensor would keep all of it alive.
        if first.claims or id(tensor) in recorder.input_positions or not (is_whole or result.numel() == tensor.numel()):
            mark_if_aliased(view, first, tensor)
            if recorder.views_taken is not None and view.claims >= PUBLIC and not kwargs:
                recorder.views_taken.append(TakenView(function, tensor, others, result))
        return view

    return handler


def _with_tensors(function: Any, args: Sequence[Any], places: Sequence[int], tensors: Sequence[Tensor]) -> Any:
    filled = [*args]
    for place, tensor in zip(places, tensors, strict=True):
        filled[place] = tensor
    return function(*filled)


def _norm_that_may_be_dropped(function: Any, given: Sequence[Any], args: Sequence[Any], updates: bool) -> Any:
    places = [place for place, each in enumerate(args) if isinstance(each, Tensor)]
    without_tensors = [None if place in places else each for place, each in enumerate(args)]
    origins = [given[place].origin if type(given[place]) is Handle else None for place in places]
    again = partial(_with_tensors, function, without_tensors, places)
    tensors = [args[place] for place in places]
    result, origin = dropping.run_remakeable(thread.recorder, again, tensors, origins, updates=updates)
    if type(result) is not Tensor:
        return result
    handle = private_handle(result)
    handle.origin = origin
    return handle


def _has_a_subclass(arguments: Collection[Any]) -> bool:
    """Of Tensor. Torch would hand the whole call to that class's own code."""
    if _NO_SUBCLASSES.issuperset(map(type, arguments)):
        return False
    for each in arguments:
        inner = each.items if type(each) is Bundle else each
        if type(inner) is tuple or type(inner) is list:
            if _has_a_subclass(inner):
                return True
        elif isinstance(each, Tensor) and type(each) not in PLAIN_TYPES:
            return True
    return False


def _needs_care(keywords: dict[str, Any]) -> bool:
    return "out" in keywords or bool(keywords.get("inplace")) or _has_a_subclass(keywords.values())


def fresh_handler(function: Any, name: str, line: Line | None, updates: bool = False) -> Handler:
    """For a function that gives a new tensor. That is private, and its arguments stay so."""
    source = None if name in PRODUCTS else LeftToTorch(name, line)
    is_spelled = function in SPELLINGS or getattr(Tensor, f"__{name}__", None) in SPELLINGS
    is_norm = name in NORMS
    is_product = name in PRODUCTS
    narrowing_devices = devices_that_narrow(name) if is_product else ()

    def handler(*given: Any, **named: Any) -> Any:
        if _has_a_subclass(given) or (named and _needs_care(named)):
            return call_unknown(function, *given, **named)
        recorder = thread.recorder
        recorder.interruptions += 1
        if is_product and (recorder.modes or recorder.read_modes()):
            for each in given:
                if may_be_cast(recorder, each):
                    given = tuple([as_read_by_product(operand, narrowing_devices) for operand in given])
                    break
        args = [borrowed(each) if type(each) in DEFERRED else each for each in given]
        kwargs = named
        if named and not DEFERRED.isdisjoint(map(type, named.values())):
            kwargs = {name: borrowed(each) for name, each in named.items()}
        if updates:
            recorder.flush()

        if is_spelled and recorder.is_hidden:
            result = recorder.as_if_recorded(function)(*args, **kwargs)
        elif not (recorder.options.recompute and (recorder.modes or recorder.read_modes()) and recorder.is_dropping):
            result = function(*args, **kwargs)
        elif is_norm and not kwargs:
            result = _norm_that_may_be_dropped(function, given, args, updates)
        elif origins := dropping.droppable_in((*given, *named.values())):
            result = dropping.run_reader(recorder, origins, function, args, kwargs)
        else:
            result = function(*args, **kwargs)

        if source is not None:
            _log_left_to_torch(source, args, result)
        if type(result) is not Tensor:
            return result
        if id(result) in map(id, args):  # as from dropout in eval mode
            return real(given[[*map(id, args)].index(id(result))])
        return private_handle(result)

    return handler


def _bytes_in(arguments: Sequence[Any]) -> int:
    total = 0
    for each in arguments:
        if type(each) is Tensor:
            total += each.numel() * each.itemsize  # a sparse one has no `nbytes`
        elif type(each) is tuple or type(each) is list:
            total += _bytes_in(each)
    return total


def _log_left_to_torch(source: LeftToTorch, args: Sequence[Any], result: Any) -> None:
    result = result.tensor if type(result) is Handle else result[0] if isinstance(result, tuple) and result else result
    if type(result) is not Tensor or result.layout is not torch.strided or result.is_nested:
        return
    forward = result.nbytes + _bytes_in(args)
    recorder = thread.recorder
    # Backward is taken to move as much again.
    recorder.events.append((source, recorder.place, recorder.place, None, forward * (1 + result.requires_grad), None))


def _aliasing_handler(function: Any, name: str, line: Line | None) -> Handler:
    source = LeftToTorch(name, line)

    def handler(*args: Any, **kwargs: Any) -> Any:
        args = tuple(map(real, args))
        result = call_aliasing(function, *args, **kwargs)
        if type(result) is Tensor and not is_view(result) and all(result is not each for each in args):
            _log_left_to_torch(source, args, result)
        return result

    return partial(call_aliasing, function) if name == "einsum" else handler


def native_handler(function: Any, role: Role | None, name: str, line: Line | None) -> Handler:
    match role:
        case Role.FRESH | Role.UPDATES:
            return fresh_handler(function, name, line, updates=role is Role.UPDATES)
        case Role.ALIASING:
            return _aliasing_handler(function, name, line)
        case Role.VIEW:
            return view_handler(function)
        case Role.INSPECTS:
            return partial(call_inspecting, function)
        case Role.BUILTIN:
            return partial(call_builtin, function)
        case Role.QUIET:
            return partial(call_aliasing, function)
    return partial(call_unknown, function)
