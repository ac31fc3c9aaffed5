"""Finds what to call in the place of a function, a method or a module.

`f(x)` is rewritten as `table[type(f)](f)(x)`, and `a.f(x)` as `table[type(a)](a)(x)`. Where it can, the answer is
the function itself or its rewritten twin, so that no frame of ours stands between the caller and the callee.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from types import BuiltinFunctionType, CodeType, FunctionType, MethodDescriptorType, MethodType, MethodWrapperType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._caching import Cache
from ..._compat import PLAIN_TYPES, REGISTRIES, has_global_hooks, has_legacy_backward_hook, has_own_hooks
from ..._ops import SPELLINGS
from ..._ops.casts import cast
from ..._record.handles import Handle
from ..._record.signatures import Line
from .. import entry
from ..claims import ANY, DEFERRED, Bundle, private_handle, real, thread
from ..journal import EXCLUDED, STATE, Notes, Place, notes_in
from ..rewriting import REWRITTEN, Sites, rewritten_code
from . import operators
from .attributes import ByClass, getter_for, is_plain_part, without_fallback
from .known import CONTAINERS, ITERATING_METHODS, Role, is_entered, is_known, role_of
from .natives import Handler, call_aliasing, call_ours, call_unknown, fresh_handler, native_handler
from .steps import forwarded_handler, is_plain_view, spelled_handler

MODULE_CALL = nn.Module.__call__
_MODULE_GETATTR = nn.Module.__getattr__
_C_FUNCTIONS = frozenset((BuiltinFunctionType, MethodDescriptorType, type))
_TORCH_FOLDER = torch.__path__[0]
_PARAMETERS, _, _MODULES = REGISTRIES
_NO_DEFAULT = object()
_FUNCTIONS_AT_A_SITE = 64

# Some libraries replace these two.
_LINEAR: Any = F.linear if role_of(F.linear) is Role.FRESH else None
_LINEAR_FORWARD = nn.Linear.forward if nn.Linear.forward.__module__ == nn.Linear.__module__ else None
_call_linear = fresh_handler(_LINEAR, "linear", None)


def _linear(module: nn.Linear, input: Any) -> Any:
    """Half of a transformer's modules are these, and there is nothing in them to rewrite."""
    parameters = module.__dict__[_PARAMETERS]
    try:
        weight, bias = parameters["weight"], parameters["bias"]
    except KeyError:
        weight, bias = module.weight, module.bias
    recorder = thread.recorder
    if type(input) is not Handle or recorder.options.recompute or recorder.modes is None or recorder.is_autocasting:
        return _call_linear(input, weight, bias)
    tensor = input.tensor
    if input.signature.kind.ops[0] is cast if tensor is None else hasattr(input, "mailbox"):
        return _call_linear(input, weight, bias)
    input.claims -= ANY
    result = _LINEAR(recorder.force(input) if tensor is None else tensor, weight, bias)
    return private_handle(result) if type(result) is Tensor else result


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


def _has_static_call(kind: type) -> bool:
    return isinstance(inspect.getattr_static(kind, "__call__"), staticmethod)


class CallSite:
    """One call in rewritten code.

    It has two tables, from the class of what is called to a function that gives what to call in its place. Rewritten
    code uses the second where it can tell that no argument is a handle. Then many functions need no wrapper.
    """

    def __init__(self, line: Line | None, name: str | None = None) -> None:
        """With a `name`, the call is `owner.name(...)`, and the tables go by the owner."""
        self.line = line
        self.name = name
        self.is_models_own = line is not None and not line.file.startswith(_TORCH_FOLDER)
        self.handlers: Cache[Any, Handler] = Cache(_FUNCTIONS_AT_A_SITE)  # for the functions that we know
        self.plain_handlers: Cache[Any, Handler] = Cache(_FUNCTIONS_AT_A_SITE)  # the same without handles
        self.callees = [ByClass(partial(self._callee_finder, has_handles)) for has_handles in (False, True)]
        methods = [ByClass(partial(self._method_finder, has_handles)) for has_handles in (False, True)]
        self.without_handles, self.with_handles = methods if name else self.callees

    # Functions

    def callee(self, function: Any, has_handles: bool = True) -> Handler:
        return self.callees[has_handles][type(function)](function)

    def _callee_finder(self, has_handles: bool, kind: type) -> Callable[[Any], Handler]:
        handlers = self.handlers if has_handles else self.plain_handlers

        def python_function(function: FunctionType) -> Handler:
            code = REWRITTEN.get(id(function.__code__))
            if type(code) is CodeType:
                return _twin(function, code)
            return handlers.get(function) or self._python_function(function, has_handles)

        def c_function(function: Any) -> Handler:
            return handlers.get(function) or self._c_function(function, has_handles)

        if kind is FunctionType:
            return python_function
        if kind in _C_FUNCTIONS:
            return c_function
        if kind is MethodType:
            return partial(self._bound_method, has_handles)
        if kind.__call__ is MODULE_CALL:
            return partial(self._module, has_handles)
        if (
            type(kind.__call__) is FunctionType
            and not _has_static_call(kind)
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
        code = rewritten_code(function, _SITES)
        if not isinstance(code, str):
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
            handler = self.handlers.put(function, partial(self._reflect, function))
            return self.plain_handlers.put(function, handler)
        owner = getattr(function, "__self__", None)
        if type(owner) in CONTAINERS and function.__name__ not in ITERATING_METHODS:
            return partial(call_aliasing, function) if has_handles else function
        if known := self._handler(function, has_handles):
            return known
        if type(owner) in PLAIN_TYPES and (known := self._handler(getattr(Tensor, function.__name__, None))):
            return MethodType(known, owner)
        return _unknown(function, has_handles)

    def _reflect(self, function: Any, *args: Any) -> Any:
        """`getattr` or `hasattr`."""
        if len(args) not in (2, 3 if function is getattr else 2) or type(args[1]) is not str:
            return call_unknown(function, *args)
        owner = args[0]
        default = real(args[2]) if len(args) == 3 else _NO_DEFAULT
        try:
            value = _getters[args[1]][type(owner)](owner)
        except AttributeError:
            if function is hasattr:
                return False
            if default is _NO_DEFAULT:
                raise
            return default
        return True if function is hasattr else value

    def _bound_method(self, has_handles: bool, method: MethodType) -> Handler:
        owner: Any = method.__self__
        function = method.__func__
        if function is MODULE_CALL:
            return self._module(has_handles, owner)
        if isinstance(owner, nn.Module) and owner.__dict__.get(STATE) is EXCLUDED:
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

    def _module(self, has_handles: bool, module: nn.Module) -> Handler:
        """Whatever a patched module calls is entered, unless it is excluded."""
        state, recorder = module.__dict__, thread.recorder
        notes = state.get(STATE)
        is_plain = recorder.has_plain_calls or recorder.check_calls()
        if not is_plain or notes is EXCLUDED or "forward" in state or has_own_hooks(state):
            return self._unusual_module(has_handles, module)
        forward = type(module).forward
        if forward is _LINEAR_FORWARD and type(module) is nn.Linear and F.linear is _LINEAR:
            return MethodType(_linear, module)

        if self.is_models_own:
            recorder.line = self.line
        if type(notes) is not Notes:
            return self.callee(module.forward, has_handles)
        notes.journal = recorder.journal
        code = REWRITTEN.get(id(getattr(forward, "__code__", None)))
        if type(code) is CodeType and type(forward) is FunctionType:
            return MethodType(_twin(forward, code), module)
        if type(forward) is FunctionType:
            return MethodType(self._python_function(forward, has_handles, notes), module)
        return self.callee(module.forward, has_handles)

    def _unusual_module(self, has_handles: bool, module: nn.Module) -> Handler:
        recorder, state, notes = thread.recorder, module.__dict__, notes_in(module)
        is_excluded = state.get(STATE) is EXCLUDED or isinstance(module, recorder.options.excluded_classes)
        if is_excluded or recorder.is_paused:
            return _unknown(MethodType(MODULE_CALL, module), has_handles)
        if self.is_models_own:
            recorder.line = self.line
        if notes:
            notes.journal = recorder.journal
        if not (has_own_hooks(state) or has_global_hooks()):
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
            handler = self._handler(function) if callable(function) else None
            if handler and kind is not Handle and not has_handles and is_plain_view(function):
                return attrgetter(name)
            if handler:
                return partial(MethodType, handler)
            return lambda owner: callees.apply(getattr(real(owner), name))
        if kind is Bundle:
            return partial(self._method_of_bundle, has_handles)
        if kind in CONTAINERS and name not in ITERATING_METHODS and hasattr(kind, name):
            return (lambda owner: partial(call_aliasing, getattr(owner, name))) if has_handles else attrgetter(name)

        get = getter_for(self.callee, name, kind)

        def method(owner: Any) -> Handler:
            function = get(owner)
            return callees[type(function)](function)

        def child(owner: nn.Module) -> Handler:
            state = owner.__dict__
            function = state[_MODULES].get(name) if name not in state and _MODULES in state else None
            if function is None:
                function = get(owner)
            return callees[type(function)](function)

        return child if is_plain_part(kind, name) else method

    def _method_of_bundle(self, has_handles: bool, bundle: Bundle) -> Handler:
        if type(bundle.items) is dict and self.name in ("get", "pop"):
            return partial(_look_in_keywords, bundle, self.name)
        return (self.with_handles if has_handles else self.without_handles).apply(real(bundle))


def _look_in_keywords(bundle: Bundle, method: str, *args: Any) -> Any:
    """Decorators look for their own options in `**kwargs`. That must not compute the other arguments."""
    args = tuple(map(real, args))
    if args and type(args[0]) is str and type(bundle.items.get(args[0])) not in DEFERRED:
        result = getattr(bundle.items, method)(*args)
        bundle.release(ANY)
        return result
    return getattr(real(bundle), method)(*args)


def enter(owner: Any) -> Place:
    """At the start of a method. It gives the caller's place, for `leave`."""
    recorder = thread.recorder
    caller = recorder.place
    notes = owner.__dict__.get(STATE) if issubclass(type(owner), nn.Module) else None
    if type(notes) is Notes:
        place = notes.place
        if place.line is not recorder.line:
            place = notes.place = Place(notes, recorder.line)
        recorder.place = place
        notes.journal = recorder.journal
    return caller


def leave(caller: Place) -> None:
    thread.recorder.place = caller


ANYWHERE = CallSite(None)  # for calls that no line of rewritten code makes
_getters: Cache[str, ByClass] = Cache(4096, lambda name: ByClass(partial(getter_for, ANYWHERE.callee, name)))
_SITES = Sites(
    call=CallSite,
    getters=lambda name: ByClass(partial(getter_for, ANYWHERE.callee, name)),
    operators=operators,
    enter=enter,
    leave=leave,
    is_entered=is_entered,
)
entry.set_callee_finder(ANYWHERE.callee)
