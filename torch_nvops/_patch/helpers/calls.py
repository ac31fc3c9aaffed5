"""Finds what to call in the place of a function, a method or a module.

`f(x)` is rewritten as `table[type(f)](f)(x)`, and `a.f(x)` as `table[type(a)](a)(x)`. Where it can, the answer is
the function itself or its rewritten twin, so that no frame of ours stands between the caller and the callee.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from operator import attrgetter
from types import BuiltinFunctionType, CodeType, FunctionType, MethodDescriptorType, MethodType, MethodWrapperType
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ..._caching import Cache
from ..._compat import (
    COMPILED_CALL,
    INNER_CALL,
    PLAIN_TYPES,
    REGISTRIES,
    has_global_hooks,
    has_legacy_backward_hook,
    has_torchs_inner_call,
    hooks_in,
)
from ..._ops import SPELLINGS
from ..._record.handles import Handle
from ..._record.signatures import Line
from .. import entry
from ..claims import ANY, DEFERRED, Bundle, discarded, real, thread
from ..journal import EXCLUDED, STATE, Notes, Place, notes_in
from ..rewriting import Sites, rewritten_code
from . import mappings, operators
from .attributes import getter_for, is_plain_part, without_fallback
from .classes import ByClass, ClassCache
from .known import CONTAINERS, ITERATING_METHODS, Role, is_entered, is_known, role_of
from .layers import IDENTITY_FORWARD, LINEAR, LINEAR_FORWARD, identity, linear
from .natives import Handler, call_aliasing, call_ours, call_unknown, native_handler
from .repeats import repeater_of
from .steps import forwarded_handler, is_plain_view, spelled_handler

_MODULE = nn.Module
MODULE_CALL = nn.Module.__call__
_MODULE_GETATTR = nn.Module.__getattr__
_C_FUNCTIONS = frozenset((BuiltinFunctionType, MethodDescriptorType, type))
_, _, _MODULES = REGISTRIES
_FUNCTIONS_AT_A_SITE = 64

# By the id of a function's code: what its twin runs. Formulas are left out, since those need more than a twin.
_ENTERED: dict[int, CodeType] = {}


def _unknown(function: Any, has_handles: bool) -> Handler:
    if has_handles:
        return partial(call_unknown, function)
    thread.recorder.flush()
    return function


def _twin(function: FunctionType, code: CodeType) -> FunctionType:
    """Made anew for each call, so that it follows the function's defaults and closure."""
    twin = FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    if code.co_kwonlyargcount:
        twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def _twin_or_unknown(function: FunctionType) -> Handler:
    code = rewritten_code(function, _SITES)
    return _twin(function, code) if type(code) is CodeType else partial(call_unknown, function)


@lru_cache(maxsize=1024)
def _function_repeater(function: FunctionType) -> Handler | None:
    return repeater_of(function, None, _twin_or_unknown)


# By a module's class and its forward. None if that is no formula.
_forward_repeaters: ClassCache[tuple[type, FunctionType], Any] = ClassCache(1024)


def _repeater_of_forward(forward: FunctionType, module: nn.Module) -> Handler | None:
    if forward.__closure__:  # it is no formula, and the cache must not keep what it refers to
        return None
    key = type(module), forward
    with suppress(KeyError):
        return _forward_repeaters[key]
    is_rewritten = type(rewritten_code(forward, _SITES)) is CodeType
    return _forward_repeaters.put(key, repeater_of(forward, module, _twin_or_unknown) if is_rewritten else None)


def _is_excluded(module: Any) -> bool:
    return module.__dict__.get(STATE) is EXCLUDED


def _is_static(kind: type, name: str) -> bool:
    return isinstance(inspect.getattr_static(kind, name), staticmethod)


class CallSite:
    """One call in rewritten code.

    It has two tables, from the class of what is called to a function that gives what to call in its place. Rewritten
    code uses the second where it can tell that no argument is a handle. Then many functions need no wrapper.
    """

    def __init__(self, line: Line | None, name: str | None = None) -> None:
        """With a `name`, the call is `owner.name(...)`, and the tables go by the owner."""
        self.line = line
        self.name = name
        self.is_models_own = line is not None and not line.is_torchs
        self.handlers: Cache[Any, Handler] = Cache(_FUNCTIONS_AT_A_SITE)  # for the functions that we know
        self.plain_handlers: Cache[Any, Handler] = Cache(_FUNCTIONS_AT_A_SITE)  # the same without handles
        self.callees = [ByClass(partial(self._callee_finder, has_handles)) for has_handles in (False, True)]
        self._modules = [ByClass(partial(self._module_finder, has_handles)) for has_handles in (False, True)]
        methods = [ByClass(partial(self._method_finder, has_handles)) for has_handles in (False, True)]
        self.without_handles, self.with_handles = methods if name else self.callees

    # Functions

    def callee(self, function: Any, has_handles: bool = True) -> Handler:
        return self.callees[has_handles][type(function)](function)

    def _callee_finder(self, has_handles: bool, kind: type) -> Callable[[Any], Handler]:
        handlers = self.handlers if has_handles else self.plain_handlers

        def python_function(function: FunctionType) -> Handler:
            code = _ENTERED.get(id(function.__code__))
            if code is None:
                return handlers.get(function) or self._python_function(function, has_handles)
            return _twin(function, code)

        def c_function(function: Any) -> Handler:
            return handlers.get(function) or self._c_function(function, has_handles)

        if kind is FunctionType:
            return python_function
        if kind in _C_FUNCTIONS:
            return c_function
        if kind is MethodType:
            return partial(self._bound_method, has_handles)
        if issubclass(kind, nn.Module) and kind.__call__ is MODULE_CALL:
            return self._module_finder(has_handles, kind)
        if (
            type(kind.__call__) is FunctionType
            and not _is_static(kind, "__call__")
            and not kind.__module__.startswith("torch._ops")
        ):
            return lambda function: self._bound_method(has_handles, MethodType(kind.__call__, function))
        return partial(self._other_callable, has_handles)

    def _handler(self, function: Any, has_handles: bool = True) -> Handler | None:
        match role := role_of(function):
            case None:
                return None
            case Role.SPELLED:
                handler = spelled_handler(function, self.line)
            case Role.FORWARDED:
                handler = forwarded_handler(function, self.line)
            case Role.CHECKPOINT:
                handler = partial(entry.call_checkpoint, function)
            case _:
                handler = native_handler(function, role, function.__name__, self.line)
        self.handlers.put(function, handler)
        plain_handler = self.plain_handlers.put(function, function if role in (Role.INSPECTS, Role.QUIET) else handler)
        return handler if has_handles else plain_handler

    def _python_function(self, function: FunctionType, has_handles: bool, notes: Notes | None = None) -> Handler:
        if is_known(function) and (handler := self._handler(function, has_handles)):
            return handler
        if function is Mapping.get:
            return self.plain_handlers.put(function, self.handlers.put(function, partial(call_aliasing, mappings.get)))
        code = rewritten_code(function, _SITES)
        if not isinstance(code, str):
            # A local function is made anew each time, so what was learned about it would never serve.
            is_local = function.__closure__ or "<locals>" in code.co_qualname
            repeater = None if notes or is_local else _function_repeater(function)
            if repeater:
                return (self.handlers if has_handles else self.plain_handlers).put(function, repeater)
            _ENTERED[id(function.__code__)] = code
            weakref.finalize(function.__code__, _ENTERED.pop, id(function.__code__), None)
            return _twin(function, code)
        if code:
            recorder = thread.recorder
            place = recorder.place if notes is None else notes.place
            recorder.events.append((code, place, place, self.line, 0, None))
        if function.__code__ is entry.ENTRY_CODE:
            return self.callee(function.__wrapped__, has_handles)  # type: ignore[attr-defined]
        if function is _MODULE_GETATTR:
            return function
        if str(function.__globals__.get("__name__")).startswith("torch_nvops"):
            return partial(call_ours, function)
        return _unknown(function, has_handles)

    def _c_function(self, function: Any, has_handles: bool) -> Handler:
        if function is getattr or function is hasattr:
            handler = self.handlers.put(function, _getattr if function is getattr else _hasattr)
            return self.plain_handlers.put(function, handler)
        owner = getattr(function, "__self__", None)
        if type(owner) in CONTAINERS and function.__name__ not in ITERATING_METHODS:
            return partial(call_aliasing, function) if has_handles else function
        if known := self._handler(function, has_handles):
            return known
        if type(owner) in PLAIN_TYPES and (known := self._handler(getattr(Tensor, function.__name__, None))):
            return MethodType(known, owner)
        return _unknown(function, has_handles)

    def _bound_method(self, has_handles: bool, method: MethodType) -> Handler:
        owner: Any = method.__self__
        function = method.__func__
        if isinstance(owner, nn.Module):
            if function is MODULE_CALL:
                return self._modules[has_handles][type(owner)](owner)
            if _is_excluded(owner):
                return _unknown(method, has_handles)
        found = self.callees[has_handles][type(function)](function)
        return method if found is function else MethodType(found, owner)

    def _other_callable(self, has_handles: bool, function: Any) -> Handler:
        kind = type(function)
        if kind is MethodWrapperType and function.__qualname__ == "object.__getattribute__":
            return partial(without_fallback, self.callee, function.__self__)
        if kind is partial:
            return partial(self.callee(function.func, has_handles), *function.args, **function.keywords)
        if kind in DEFERRED:
            return partial(call_unknown, real(function))
        if function is object.__getattribute__:
            return partial(without_fallback, self.callee)
        if kind.__module__.startswith("torch._ops") and function in SPELLINGS:
            return self.handlers.get(function) or self._handler(function) or _unknown(function, has_handles)
        return _unknown(function, has_handles)

    # Modules

    def _module_finder(self, has_handles: bool, kind: Any) -> Callable[[nn.Module], Handler]:
        """Whatever a patched module calls is entered, unless it is excluded."""
        line = self.line if self.is_models_own else None
        if not has_torchs_inner_call(kind):
            return partial(self._unusual_module, has_handles)
        is_linear = kind is nn.Linear and is_plain_part(kind, "weight") and is_plain_part(kind, "bias")
        known_forward: Any = None
        repeater: Handler | None = None  # of that forward

        def find(module: nn.Module) -> Handler:
            nonlocal known_forward, repeater
            state, recorder = module.__dict__, thread.recorder
            notes = state.get(STATE)
            has_own_way = "forward" in state or COMPILED_CALL in state or INNER_CALL in state
            is_unusual = notes is EXCLUDED or has_own_way or any(hooks_in(state))
            if is_unusual or not (recorder.has_plain_calls or recorder.check_calls()):
                return self._unusual_module(has_handles, module)
            forward = kind.forward
            if forward is LINEAR_FORWARD and is_linear and F.linear is LINEAR:
                return MethodType(linear, module)
            if forward is IDENTITY_FORWARD:
                return identity

            recorder.line = line or recorder.line
            if forward is not known_forward:
                if type(forward) is not FunctionType or _is_static(kind, "forward"):
                    return self.callee(module.forward, has_handles)
                known_forward, repeater = forward, _repeater_of_forward(forward, module)
            if repeater:
                return MethodType(repeater, module)
            code = _ENTERED.get(id(forward.__code__))
            if code is not None:
                return MethodType(_twin(forward, code), module)
            if type(notes) is not Notes:
                return self.callee(module.forward, has_handles)
            notes.journal = recorder.journal
            return MethodType(self._python_function(forward, has_handles, notes), module)

        return find

    def _unusual_module(self, has_handles: bool, module: nn.Module) -> Handler:
        recorder, state, notes = thread.recorder, module.__dict__, notes_in(module)
        is_excluded = state.get(STATE) is EXCLUDED or isinstance(module, recorder.options.excluded_classes)
        if is_excluded or recorder.is_paused:
            return _unknown(MethodType(MODULE_CALL, module), has_handles)
        if self.is_models_own:
            recorder.line = self.line
        if notes:
            notes.journal = recorder.journal
        has_own_call = COMPILED_CALL in state or INNER_CALL in state or not has_torchs_inner_call(type(module))
        if not (any(hooks_in(state)) or has_own_call or has_global_hooks()):
            return self.callee(module.forward, has_handles)
        if has_legacy_backward_hook(module):
            return partial(entry.call_as_it_is, MethodType(MODULE_CALL, module), notes, entry.LEGACY_HOOK)
        return MethodType(self.callee(MODULE_CALL, has_handles), module)

    # Methods. A finder has an ANY claim on the owner.

    def _method_finder(self, has_handles: bool, kind: type) -> Callable[[Any], Handler]:
        name: Any = self.name
        callees = self.callees[has_handles]
        if kind is Handle or kind in PLAIN_TYPES:
            function = getattr(Tensor, name, None)
            # A tensor and a handle share it, since a checkpoint's passes know a step by its callee.
            handler = (self.handlers.get(function) or self._handler(function)) if callable(function) else None
            if handler and kind is not Handle and not has_handles and is_plain_view(function):
                return lambda owner: MethodType(handler, owner) if thread.recorder.is_hidden else getattr(owner, name)
            if handler:
                return partial(MethodType, handler)
            return lambda owner: callees.apply(getattr(real(owner), name))
        if kind is Bundle:
            return partial(self._method_of_bundle, has_handles)
        if kind in CONTAINERS and name not in ITERATING_METHODS and hasattr(kind, name):
            return (lambda owner: partial(call_aliasing, getattr(owner, name))) if has_handles else attrgetter(name)

        get = getter_for(self.callee, name, kind)
        is_module = issubclass(kind, nn.Module)

        def method(owner: Any) -> Handler:
            function = get(owner)
            if type(function) is MethodType and function.__self__ is owner:  # the usual case, spared three calls
                plain: Any = function.__func__
                code = _ENTERED.get(id(plain.__code__)) if type(plain) is FunctionType else None
                if code is not None and not (is_module and (plain is MODULE_CALL or _is_excluded(owner))):
                    return MethodType(_twin(plain, code), owner)
            return callees[type(function)](function)

        def child(owner: nn.Module) -> Handler:
            state = owner.__dict__
            try:
                function = state[name] if name in state else state[_MODULES][name]
            except KeyError:
                function = get(owner)
            return callees[type(function)](function)

        return child if is_plain_part(kind, name) else method

    def _method_of_bundle(self, has_handles: bool, bundle: Bundle) -> Handler:
        if type(bundle.items) is dict and self.name in ("get", "pop"):
            return partial(_look_in_keywords, bundle, self.name)
        return (self.with_handles if has_handles else self.without_handles).apply(real(bundle))


def _getattr(*args: Any) -> Any:
    if not 2 <= len(args) <= 3 or type(args[1]) is not str:
        return call_unknown(getattr, *args)
    owner = args[0]
    try:
        value = _getters[args[1]][type(owner)](owner)
    except AttributeError:
        if len(args) == 2:
            raise
        return real(args[2])
    discarded(args[-1])
    return value


def _hasattr(*args: Any) -> Any:
    if len(args) != 2 or type(args[1]) is not str:
        return call_unknown(hasattr, *args)
    try:
        _getters[args[1]][type(args[0])](args[0])
    except AttributeError:
        return False
    return True


def _look_in_keywords(bundle: Bundle, method: str, *args: Any) -> Any:
    """Decorators look for their own options in `**kwargs`. That must not compute the other arguments."""
    args = tuple(map(real, args))
    if args and type(args[0]) is str and type(bundle.items.get(args[0])) not in DEFERRED:
        result = getattr(bundle.items, method)(*args)
        bundle.release(ANY)
        return result
    return getattr(real(bundle), method)(*args)


def enter(owner: Any) -> Place:
    """At the start of a method. It gives the caller's place, which the method puts back at its end."""
    recorder = thread.recorder
    caller = recorder.place
    notes = owner.__dict__.get(STATE) if issubclass(type(owner), _MODULE) else None
    if type(notes) is Notes and notes is not caller.notes:  # a wrapper of the method has entered already
        recorder.place = notes.entered(recorder.line, recorder.journal)
    return caller


ANYWHERE = CallSite(None)  # for calls that no line of rewritten code makes
_getters: Cache[str, ByClass] = Cache(4096, lambda name: ByClass(partial(getter_for, ANYWHERE.callee, name)))
_SITES = Sites(
    call=CallSite,
    getters=lambda name: ByClass(partial(getter_for, ANYWHERE.callee, name)),
    operators=operators,
    enter=enter,
    is_entered=is_entered,
)
entry.set_callee_finder(ANYWHERE.callee)
