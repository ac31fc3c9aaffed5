"""Finds what to call in the place of a function, a method or a module.

`f(x)` is rewritten as `site.callee(f, ...)(x)`, and `a.f(x)` as `site.method(a, ...)(x)`. Where it can, the answer is
the function itself or its rewritten twin, so that no frame of ours stands between the caller and the callee.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, MethodType, MethodWrapperType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._caching import Cache
from ..._compat import PLAIN_TYPES, REGISTRIES, does_more_than_forward, has_legacy_backward_hook
from ..._ops import SPELLINGS
from ..._record.handles import Handle
from ..._record.signatures import Line
from .. import entry
from ..claims import ANY, DEFERRED, Bundle, private_handle, real, thread
from ..journal import EXCLUDED, STATE, Notes, Place
from ..rewriting import Sites, rewritten_code
from . import operators
from .attributes import Getters, getter_for, without_fallback
from .known import CONTAINERS, ITERATING_METHODS, Role, is_entered, is_known, role_of
from .natives import Handler, call_aliasing, call_ours, call_unknown, fresh_handler, native_handler
from .steps import forwarded_handler, spelled_handler

MODULE_CALL = nn.Module.__call__
_MODULE_GETATTR = nn.Module.__getattr__
_C_FUNCTIONS = frozenset((BuiltinFunctionType, MethodDescriptorType, type))
_TORCH_FOLDER = torch.__path__[0]
_PARAMETERS = REGISTRIES[0]
_FUNCTIONS_AT_A_SITE = 64

# Some libraries replace these two.
_LINEAR = F.linear if role_of(F.linear) is Role.FRESH else None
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
    if type(input) is not Handle or recorder.options.recompute:
        return _call_linear(input, weight, bias)
    input.claims -= ANY
    tensor = input.tensor
    result = F.linear(recorder.force(input) if tensor is None else tensor, weight, bias)
    return private_handle(result) if type(result) is Tensor else result


def _unknown(function: Any, has_handles: bool) -> Handler:
    if has_handles:
        return partial(call_unknown, function)
    thread.recorder.flush()
    return function


class CallSite:
    """One call in rewritten code. `has_handles` is false where no argument can be a handle."""

    def __init__(self, line: Line | None, name: str = "") -> None:
        """`name` is that of the method, for `owner.name(...)`."""
        self.line = line
        self.name = name
        self.is_models_own = line is not None and not line.file.startswith(_TORCH_FOLDER)
        self.handlers: Cache[Any, Handler] = Cache(_FUNCTIONS_AT_A_SITE)  # for the functions that we know
        self.methods: Cache[type, Callable[[Any, bool], Handler]] = Cache(_FUNCTIONS_AT_A_SITE, self._method_finder)

    # Functions

    def callee(self, function: Any, has_handles: bool = True) -> Handler:
        kind = type(function)
        if kind is FunctionType:
            return self.handlers.get(function) or self._python_function(function, has_handles)
        if kind in _C_FUNCTIONS:
            return self.handlers.get(function) or self._c_function(function, has_handles)
        if kind is MethodType:
            return self._bound_method(function, has_handles)
        if kind.__call__ is MODULE_CALL:
            return self._module(function, has_handles)
        return self._other_callable(function, has_handles)

    def _handler(self, function: Any) -> Handler | None:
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
        return self.handlers.put(function, handler)

    def _python_function(self, function: FunctionType, has_handles: bool, notes: Notes | None = None) -> Handler:
        if is_known(function) and (handler := self._handler(function)):
            return handler
        code = rewritten_code(function, _SITES)
        if type(code) is not str:
            # Made anew for each call, so that it follows the function's code, defaults and closure.
            twin = FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)  # type: ignore[arg-type]
            if code.co_kwonlyargcount:  # type: ignore[union-attr]
                twin.__kwdefaults__ = function.__kwdefaults__
            return twin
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
            return self.handlers.put(function, partial(self._reflect, function))
        if handler := self._handler(function):
            return handler
        owner = getattr(function, "__self__", None)
        if type(owner) in CONTAINERS and function.__name__ not in ITERATING_METHODS:
            return partial(call_aliasing, function) if has_handles else function
        if type(owner) in PLAIN_TYPES and (handler := self._handler(getattr(Tensor, function.__name__, None))):
            return MethodType(handler, owner)
        return _unknown(function, has_handles)

    def _reflect(self, function: Any, *args: Any) -> Any:
        """`getattr` or `hasattr`."""
        if len(args) not in (2, 3 if function is getattr else 2) or type(args[1]) is not str:
            return call_unknown(function, *args)
        owner, name, *default = args
        default = [*map(real, default)]
        try:
            value = _named_getters[name].read(owner)
        except AttributeError:
            if function is hasattr or default:
                return False if function is hasattr else default[0]
            raise
        return True if function is hasattr else value

    def _bound_method(self, method: MethodType, has_handles: bool) -> Handler:
        owner, function = method.__self__, method.__func__
        if function is MODULE_CALL:
            return self._module(owner, has_handles)
        if isinstance(owner, nn.Module) and owner.__dict__.get(STATE) is EXCLUDED:
            return _unknown(method, has_handles)
        found = self.callee(function, has_handles)
        return method if found is function else MethodType(found, owner)

    def _other_callable(self, function: Any, has_handles: bool) -> Handler:
        kind = type(function)
        if kind is partial:
            return partial(self.callee(function.func, has_handles), *function.args, **function.keywords)
        if kind in DEFERRED:
            return partial(call_unknown, real(function))
        if kind is MethodWrapperType and function.__qualname__ == "object.__getattribute__":
            return partial(without_fallback, self.callee, function.__self__)
        if function is object.__getattribute__:
            return partial(without_fallback, self.callee)
        if kind.__module__.startswith("torch._ops") and function in SPELLINGS:
            return self.handlers.get(function) or self._handler(function) or _unknown(function, has_handles)
        call = kind.__call__
        if type(call) is FunctionType and not isinstance(inspect.getattr_static(kind, "__call__"), staticmethod):
            return self._bound_method(MethodType(call, function), has_handles)
        return _unknown(function, has_handles)

    # Modules

    def _module(self, module: nn.Module, has_handles: bool) -> Handler:
        """Whatever a patched module calls is entered, unless it is excluded."""
        state, recorder = module.__dict__, thread.recorder
        notes = state.get(STATE)
        excluded_classes = recorder.options.excluded_classes
        if notes is EXCLUDED or (excluded_classes and isinstance(module, excluded_classes)):
            return _unknown(MethodType(MODULE_CALL, module), has_handles)
        if self.is_models_own:
            recorder.line = self.line
        if type(notes) is Notes:
            notes.journal = recorder.journal
        else:
            notes = None

        if does_more_than_forward(state):
            if has_legacy_backward_hook(module):
                return partial(entry.call_as_it_is, MethodType(MODULE_CALL, module), notes, entry.LEGACY_HOOK)
            return MethodType(self._python_function(MODULE_CALL, has_handles), module)  # type: ignore[arg-type]
        if "forward" in state:
            return self.callee(state["forward"], has_handles)
        forward = type(module).forward
        if forward is _LINEAR_FORWARD and type(module) is nn.Linear and F.linear is _LINEAR:
            return MethodType(_linear, module)
        if type(forward) is FunctionType:
            return MethodType(self._python_function(forward, has_handles, notes), module)
        return self.callee(module.forward, has_handles)

    # Methods

    def method(self, owner: Any, has_handles: bool) -> Handler:
        """It has an ANY claim on the owner."""
        return self.methods[type(owner)](owner, has_handles)

    def _method_finder(self, kind: type) -> Callable[[Any, bool], Handler]:
        name, callee = self.name, self.callee
        if kind is Handle or kind in PLAIN_TYPES:
            function = getattr(Tensor, name, None)
            handler = self._handler(function) if callable(function) else None
            if handler:
                return lambda owner, _: MethodType(handler, owner)
            return lambda owner, has_handles: callee(getattr(real(owner), name), has_handles)
        if kind is Bundle:
            return self._method_of_bundle
        if kind in CONTAINERS and name not in ITERATING_METHODS and hasattr(kind, name):
            return lambda owner, has_handles: (
                partial(call_aliasing, getattr(owner, name)) if has_handles else getattr(owner, name)
            )
        get = getter_for(callee, name, kind)
        return lambda owner, has_handles: callee(get(owner), has_handles)

    def _method_of_bundle(self, bundle: Bundle, has_handles: bool) -> Handler:
        if type(bundle.items) is dict and self.name in ("get", "pop"):
            return partial(_look_in_keywords, bundle, self.name)
        return self.method(real(bundle), has_handles)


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
    notes = owner.__dict__.get(STATE) if isinstance(owner, nn.Module) else None
    if type(notes) is Notes:
        notes.journal = recorder.journal
        if notes.place.line is not recorder.line:
            notes.place = Place(notes, recorder.line)
        recorder.place = notes.place
    return caller


def leave(caller: Place) -> None:
    thread.recorder.place = caller


ANYWHERE = CallSite(None)  # for calls that no line of rewritten code makes
_named_getters: Cache[str, Getters] = Cache(1024, partial(Getters, ANYWHERE.callee))
_SITES = Sites(
    call=CallSite,
    getters=lambda name: Getters(ANYWHERE.callee, name),
    operators=operators,
    enter=enter,
    leave=leave,
    is_entered=is_entered,
)
entry.set_callee_finder(ANYWHERE.callee)
