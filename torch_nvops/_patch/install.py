"""Sets a module's `forward` on the instance, so that its class stays, and keeps copies and pickles right."""

import copyreg
import gc
import sys
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from .._compat import REPLICATE, dynamo_callback, is_redefining, is_under_checkpoint_hooks, skipped_by_dynamo
from .._runtime.recompute import recompute
from . import calls
from .pending import flush, real, thread
from .report import STATE, Notes, notes_of
from .saving import Watch

_GAIN_ALONE = nn.Dropout, nn.Hardtanh, nn.LeakyReLU


class _Method:
    """Bound to its module weakly: a cycle would keep a deleted model's memory until the next collection."""

    def __init__(self, module: nn.Module, name: str, inner: Any = None) -> None:
        self._module, self._name, self.inner = weakref.ref(module), name, inner

    @property
    def __self__(self) -> nn.Module:
        if (module := self._module()) is None:
            raise ReferenceError("nv.patch: this forward's module is gone; keep a reference to the module itself")
        return module

    def __reduce__(self) -> Any:
        return restore, (self.__self__, self._name, self.inner)


class _Forward(_Method, calls.Entry):
    """To inspection and to TorchScript it looks like the forward that it stands for."""

    def __init__(self, module: nn.Module, name: str, inner: Any = None) -> None:
        super().__init__(module, name, inner)
        self._module = weakref.ref(module, partial(_outlive, weakref.ref(self), type(module)))

    @property
    def __wrapped__(self) -> Any:
        module = self.__self__
        return type(module).forward.__get__(module) if self.inner is None else self.inner

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__wrapped__) if self.inner is None else _Forward

    def __getattr__(self, name: str) -> Any:
        if name in ("_module", "__deepcopy__", "__setstate__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    @skipped_by_dynamo
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        was_idle = thread.is_idle  # but not in a checkpoint, whose recomputation would not be
        if is_compiling() or dynamo_callback() is not None or (was_idle and not is_under_checkpoint_hooks()):
            return self.__wrapped__(*args, **kwargs)
        module = self.__self__
        # torch.fx replaces `Module.__call__` while it traces.
        if (notes := notes_of(module)) is None or is_redefining() or nn.Module.__call__ is not calls.MODULE_CALL:
            return self.__wrapped__(*args, **kwargs)
        flush()
        caller, outer = calls.enter(module), thread.watch
        thread.watch = outer or Watch((args, kwargs))
        try:
            if not module.training and _is_decoding(next(iter(args or kwargs.values()), None)):
                notes.leave("one position for each sequence: decoding is quicker as it is")
                thread.is_idle = True
                return self.__wrapped__(*args, **kwargs)
            with recompute() if notes.recompute and torch.is_grad_enabled() else nullcontext():
                result = real(calls.forward_of(module, notes, self.inner)(*args, **kwargs))
            if outer is None:
                thread.watch.rescue(result, is_result=True)
            return result
        finally:
            calls.leave(caller)
            thread.watch, thread.steps, thread.is_idle = outer, None, was_idle
            thread.handles = thread.handles if outer else []


def _outlive(reference: Any, kind: type[nn.Module], _: Any) -> None:
    """A module is dying. If its forward is still held, as in `load().forward(x)`, that gets a twin of the module."""
    forward, alone = reference(), [object()]
    usual = alone[0]
    if forward is None or sys.getrefcount(forward) <= sys.getrefcount(usual):
        return
    twin = _bare_copy(kind, state) if (state := _state_holding(forward)) else None
    forward._module = lambda: twin


def _state_holding(forward: _Forward) -> dict[str, Any] | None:
    """From Python 3.13 `gc.get_referrers` misses an instance's dictionary, whose values lie in the instance."""
    states = (each for each in gc.get_objects() if type(each) is dict and STATE in each)
    return next((each for each in states if id(forward) in map(id, each.values())), None)


def _is_decoding(first: Any) -> bool:
    """Whether this is one token, or one hidden state, for each sequence. The host then sets the pace."""
    is_sequence = type(first) is Tensor and first.ndim == 2 + first.is_floating_point() and not first.is_nested
    return is_sequence and first.shape[1] == 1


def _bare_copy(kind: type[nn.Module], state: dict[str, Any]) -> Any:
    """A shallow copy of a module, without our methods, which are bound to the original."""
    twin = object.__new__(kind)
    twin.__dict__.update(state)
    _remove_methods(twin)
    return twin


class _Reduce(_Method):
    def __call__(self, protocol: int) -> Any:
        twin = _bare_copy(type(self.__self__), vars(self.__self__))
        make, arguments, *rest = twin.__reduce_ex__(max(protocol, 2))
        if make is not copyreg.__newobj__ or len(arguments) > 1:  # type: ignore[attr-defined]
            return make, arguments, *rest
        if "forward" in vars(twin) and rest[0] == vars(twin):  # another's forward lies under ours, or over it
            rest[0]["forward"] = self.__self__.forward
        return restore, arguments, *rest


class _Replicate(_Method):
    def __call__(self) -> nn.Module:
        replica = getattr(_bare_copy(type(self.__self__), vars(self.__self__)), REPLICATE)()
        _add_methods(replica)
        return replica


_METHODS: dict[str, Callable[..., _Method]] = {"forward": _Forward, "__reduce_ex__": _Reduce, REPLICATE: _Replicate}


def _add_methods(module: nn.Module) -> None:
    for name, method in _METHODS.items():
        if not isinstance(inner := module.__dict__.get(name), _Method):
            module.__dict__[name] = method(module, name, inner)


def _remove_methods(module: nn.Module) -> None:
    for name in _METHODS:
        if isinstance(method := module.__dict__.get(name), _Method):
            del module.__dict__[name]
            if method.inner is not None:
                module.__dict__[name] = method.inner


def restore(target: Any, name: str | None = None, inner: Any = None) -> Any:
    """An empty patched module of this class, for pickle to fill; or one of our methods for this module."""
    if name is not None:
        return _METHODS[name](target, name, inner)
    _add_methods(module := target.__new__(target))
    return module


# Pickles name this place, so it can never change.
restore.__module__, restore.__qualname__ = "torch_nvops", "patch.restore"


def may_fuse(module: nn.Module) -> bool:
    """Torch's own layers are one step each, and only a few of those gain alone. A patched parent enters them all."""
    if "forward" in vars(module) or isinstance(module, _GAIN_ALONE):
        return True
    forward = type(module).forward
    is_layer = str(getattr(forward, "__module__", "")).startswith("torch.nn.") and next(module.children(), None) is None
    return forward is not nn.Module.forward and not is_layer


def install(module: nn.Module, recompute: bool) -> tuple[Notes, bool]:
    """The module's notes, and whether it may have something to fuse."""
    if isinstance(module, torch.jit.ScriptModule):
        (notes := Notes()).leave("its forward is not a Python function")
        return notes, False
    notes = module.__dict__[STATE] = notes_of(module) or Notes()
    notes.recompute = recompute
    if is_wanted := may_fuse(module):
        _add_methods(module)
    return notes, is_wanted


def uninstall(module: nn.Module) -> None:
    """If other code has since wrapped our forward, it stays, and calls the original."""
    module.__dict__.pop(STATE, None)
    _remove_methods(module)
