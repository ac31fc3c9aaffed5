"""Puts the way into a patched call on a module's class. The instance holds only data.

    vars(MLP)["forward"]     a `Dispatch`, which holds the function
    MLP.forward              the function, as ever
    plain_mlp.forward        the function bound to it, as ever
    patched_mlp.forward      an entry into a patched call, bound to it

So libraries may copy an instance's `__dict__`, delete its `forward` or rebind `forward.__func__`.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling, is_dynamo_compiling

from .._compat import is_asked_by_torchscript, show_functions_to_dynamo, skipped_by_dynamo
from .entry import ENTRY_CODE, call_module, entry_for, is_traced
from .journal import STATE, Notes, Options, notes_in

_GAIN_ALONE = nn.Dropout, nn.Hardtanh, nn.LeakyReLU


@skipped_by_dynamo
def _bound(function: FunctionType, instance: Any) -> Callable[..., Any]:
    """The Dynamo of torch 2.11 cannot trace the binding of a method."""
    return partial(function, instance) if is_dynamo_compiling() else MethodType(function, instance)


class Dispatch:
    """In the place of a class's `forward`."""

    is_quiet = True  # rewritten code need not treat it as a property

    def __init__(self, function: FunctionType) -> None:
        self.function = function
        self.entry = entry_for(function)

    @skipped_by_dynamo
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self.function
        if is_compiling() or not instance.__dict__.get(STATE) or is_traced() or is_asked_by_torchscript():
            return _bound(self.function, instance)
        return MethodType(self.entry, instance)

    def __reduce__(self) -> Any:
        """A class that is pickled by value, as a notebook's may be, gets its function back."""
        return restore, (None, "function", self.function)


class CallDispatch:
    """In the place of a class's `__call__`, for when another `forward` has hidden the `Dispatch`, or replaced it."""

    is_quiet = True

    def __init__(self, owner: type, function: FunctionType | None) -> None:
        """`function` is None if the class inherits its `__call__`."""
        self.owner = owner
        self.function = function

    @skipped_by_dynamo
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if self.function is not None:
            call = self.function if instance is None else _bound(self.function, instance)
        else:
            call = super(self.owner, owner if instance is None else instance).__call__  # type: ignore[arg-type]
        if instance is None or is_compiling():
            return call
        if not instance.__dict__.get(STATE) or is_traced() or _has_entry(instance):
            return call
        return partial(call_module, instance, call)


def _has_entry(module: nn.Module) -> bool:
    """Whether its `forward` is still the one that a `Dispatch` gives."""
    return "forward" not in module.__dict__ and getattr(module.forward, "__code__", None) is ENTRY_CODE


def may_fuse(module_class: type, has_children: bool) -> bool:
    """Torch's own layers are one step each, and only a few of those gain alone. A patched parent enters them all."""
    forward = module_class.forward  # type: ignore[attr-defined]
    is_layer = str(getattr(forward, "__module__", "")).startswith("torch.nn.") and not has_children
    return issubclass(module_class, _GAIN_ALONE) or (forward is not nn.Module.forward and not is_layer)


def _dispatch_forward(module_class: type) -> None:
    owner = next(base for base in module_class.__mro__ if "forward" in vars(base))
    function = vars(owner)["forward"]
    if type(function) is FunctionType and owner is not nn.Module:
        show_functions_to_dynamo(Dispatch, CallDispatch)
        owner.forward = Dispatch(function)  # type: ignore[attr-defined]


def _dispatch_call(module_class: type) -> None:
    function = vars(module_class).get("__call__")
    if module_class is not nn.Module and (function is None or type(function) is FunctionType):
        show_functions_to_dynamo(Dispatch, CallDispatch)
        module_class.__call__ = CallDispatch(module_class, function)  # type: ignore[assignment]


def install(module: nn.Module, options: Options, is_root: bool) -> None:
    if isinstance(module, torch.jit.ScriptModule):
        return
    module_class = type(module)
    notes = notes_in(module)
    if notes is None:
        notes = module.__dict__[STATE] = Notes(module_class, options, is_root)
    notes.options = options
    notes.is_root = is_root

    has_own_forward = "forward" in vars(module)
    if has_own_forward or may_fuse(module_class, has_children=next(module.children(), None) is not None):
        _dispatch_forward(module_class)
        # A wrapper, such as accelerate's, may come later and call the function without the class's entry.
        if has_own_forward or is_root:
            _dispatch_call(module_class)


def _dispatch_loaded(module_class: type, is_root: bool) -> None:
    if may_fuse(module_class, has_children=not module_class.__module__.startswith("torch.nn.modules.") or is_root):
        _dispatch_forward(module_class)
        if is_root:
            _dispatch_call(module_class)
    elif issubclass(module_class, nn.Sequential):
        _dispatch_forward(module_class)


def restore(target: Any, name: str | None = None, inner: Any = None) -> Any:
    """What a pickle of a patched model calls. `name` says what it asks for."""
    if name == "notes":
        recompute, excluded_classes, is_root = inner
        _dispatch_loaded(target, is_root)
        return Notes(target, Options(recompute, excluded_classes), is_root)
    if name == "function":
        return inner

    # Pickles of 0.1.0 and 0.2.0 ask for an empty module, or for a method that stood in the instance.
    if name is None:
        _dispatch_forward(target)
        return target.__new__(target)
    _dispatch_call(type(target))
    method: Callable[..., Any] = MethodType(getattr(type(target), name), target)
    return method if inner is None else inner


# Pickles name this place, so it can never change.
restore.__module__, restore.__qualname__ = "torch_nvops", "patch.restore"
