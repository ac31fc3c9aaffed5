"""Gives a module a subclass whose forward runs the rewritten one.

A forward set on the instance would stay bound to it in copies and replicas. A class is bound to nothing.
"""

import functools
import threading
from abc import ABCMeta
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling
from torch.nn.utils.parametrize import is_parametrized

from .._compat import is_in_backward, is_jit_tracing, is_transforming
from .nodes import Registers
from .report import Notes
from .rewrite import ORIGINAL, Variant, rewrite, survey
from .subclass import ORIGINAL_CLASS, original_class
from .tracer import Mode

STATE = "_nvops_patch"
FIXED_VARIANTS, MAX_VARIANTS = 4, 16


class State:
    """A module's rewritten forwards. They do not refer to it, so its replicas share them."""

    def __init__(self, forward: Any, notes: Notes) -> None:
        self.forward, self.notes = forward, notes
        self._variants: list[Variant] = []  # only ever added to: a checkpoint's second call must find the first's
        self._last: Variant | None = None

    def __reduce__(self) -> Any:
        return bool, (True,)  # a copy or a pickle keeps only the fact of being patched

    def call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        variant, registers = self._find(module, args, kwargs)
        return variant.body(registers) if variant and variant.body and registers else ORIGINAL

    def _find(self, *call: Any) -> tuple[Variant | None, Registers | None]:
        last = self._last
        # A checkpoint must repeat the steps of its forward, even if the hooks that shaped them have been removed.
        if last and last.check_without_hooks and is_in_backward() and (registers := last.check_without_hooks(*call)):
            return last, registers
        for variant in self._variants:
            if registers := variant.check(*call):
                self._last = variant
                return variant, registers
        if len(self._variants) >= MAX_VARIANTS:
            self.notes.leave(f"its settings or arguments took more than {MAX_VARIANTS} forms; later ones run unfused")
            return None, None
        mode = Mode(numbers_vary=len(self._variants) >= FIXED_VARIANTS)
        variant, inlined = rewrite(self.forward, call, mode, self.notes)
        self._variants.append(variant)
        self._last = variant
        for notes in filter(None, map(notes_of, (call[0], *inlined))):
            notes.expected.clear()
        return variant, variant.check(*call)


def notes_of(module: nn.Module) -> Notes | None:
    """None unless the module is patched."""
    state = module.__dict__.get(STATE)
    if state is True:
        state = module.__dict__[STATE] = State(None, Notes())
    return state.notes if state else None


def _call(cls: type[nn.Module], module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    state, forward = module.__dict__.get(STATE), cls.forward
    if state is None or is_jit_tracing() or is_transforming() or type(forward) is not FunctionType:
        return ORIGINAL
    if state is True or state.forward is not forward:
        state = module.__dict__[STATE] = State(forward, Notes() if state is True else state.notes)
    return state.call(module, args, kwargs)


def restore(cls: type[nn.Module]) -> nn.Module:
    """An empty patched module of this class, for pickle to fill."""
    return object.__new__(_subclass(cls))


# Pickles name this place, so it can never change.
restore.__module__, restore.__qualname__ = "torch_nvops", "patch.restore"
_lock = threading.Lock()
_subclasses: dict[type, type[nn.Module]] = {}


def _subclass(cls: type[nn.Module]) -> type[nn.Module]:
    compiling, call, original = is_compiling, _call, ORIGINAL

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        result = original if compiling() else call(cls, self, args, kwargs)
        return cls.forward(self, *args, **kwargs) if result is original else result

    def reduce(self: nn.Module, protocol: int) -> Any:
        parts = cls.__reduce_ex__(self, max(protocol, 2))
        return (restore, (cls,), *parts[2:]) if original_class(self) is cls else parts

    # Its own code, as torch.compile limits the recompiles of each; and the original's globals, for TorchScript.
    copy = FunctionType(forward.__code__.replace(), cls.forward.__globals__, closure=forward.__closure__)
    namespace = {
        "forward": functools.wraps(cls.forward)(copy),
        "__reduce_ex__": reduce,
        ORIGINAL_CLASS: cls,
        **{name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")},
    }
    with _lock:
        if cls not in _subclasses:
            _subclasses[cls] = type(cls)(cls.__name__, (cls,), namespace)  # type: ignore[misc]
        return _subclasses[cls]


def _obstacle(module: nn.Module) -> str | None:
    cls = type(module)
    if "forward" in vars(module):
        return "its forward is set on the instance"
    if is_parametrized(module) or isinstance(module, nn.modules.lazy.LazyModuleMixin | torch.jit.ScriptModule):
        return "torch manages its class"
    special = ("__init_subclass__", "__reduce__", "__reduce_ex__", "__getnewargs__", "__getnewargs_ex__")
    if type(cls) not in (type, ABCMeta) or any(
        name in vars(base) for base in cls.__mro__ if base.__module__ not in ("builtins", "typing") for name in special
    ):
        return "its class has its own rules for subclasses or for pickling"
    return None


def install(module: nn.Module) -> Notes:
    if notes := notes_of(module):
        return notes
    notes, cls = Notes(), original_class(module)
    if isinstance(module, torch.jit.ScriptModule) or type(cls.forward) is not FunctionType:
        notes.leave("its forward is not a Python function")
    elif cls.forward is not nn.Module.forward and (runs := survey(cls.forward, module, notes)):
        if obstacle := _obstacle(module) if type(module) is cls else None:
            notes.leave(obstacle)
        else:
            notes = Notes(runs)
            module.__class__ = _subclass(cls)
            module.__dict__[STATE] = State(cls.forward, notes)
    return notes


def uninstall(module: nn.Module) -> None:
    """If other code has since derived the module's class from ours, it stays, and its forward is the original."""
    module.__dict__.pop(STATE, None)
    if (cls := original_class(module)) is not type(module):
        module.__class__ = cls
