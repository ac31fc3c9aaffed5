"""The two back ends, and the choice between them."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from .._caching import Cache
from .._compat import backward_pass_id, enclosing_checkpoints, is_recomputing

_NAMES = ("triton", "eager")


class _Forced(threading.local):
    name: str | None = None
    backward_pass = -1  # the backward pass in which the `with` began, if any


_forced = _Forced()

# `os.environ.get` encodes, decodes and catches an error in Python, which would be a tenth of a call's time.
_ENVIRONMENT = os.environ._data  # type: ignore[attr-defined]
_VARIABLE = os.environ.encodekey("NVOPS_BACKEND")
_DECODED: Cache[Any, str] = Cache(8, lambda value: "" if value is None else os.environ.decodevalue(value))


def backend(name: str) -> AbstractContextManager[None]:
    """Force the "triton" or the "eager" back end in this thread.

    Backward, with a checkpoint's recomputation, uses the one that forward did.

    >>> with nv.backend("eager"):
    ...     nv.relu(torch.tensor([-1.0, 2.0]))
    tensor([0., 2.])
    """
    if name not in _NAMES:
        raise ValueError(f"backend: name must be 'triton' or 'eager', not {name!r}")
    return _forcing(name)


@contextmanager
def _forcing(name: str | None) -> Iterator[None]:
    before = _forced.name, _forced.backward_pass
    if not torch.compiler.is_dynamo_compiling():
        _pin_checkpoints()  # a checkpoint around this `with` keeps the outer name
        _forced.backward_pass = backward_pass_id()
    _forced.name = name
    try:
        yield
    finally:
        _forced.name, _forced.backward_pass = before


@dataclass(frozen=True)
class _Pinned:
    """A checkpoint's function, with what was forced when the checkpoint began."""

    function: Callable[..., Any]
    name: str | None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _forcing(self.name):
            return self.function(*args, **kwargs)


def _pin_checkpoints() -> str | None:
    """Make the checkpoints around this call recompute under the name that is forced now, and return that name.

    Torch recomputes on autograd's thread, perhaps after the `with` has ended, and offers no hook for state of ours.
    So each checkpoint's function is wrapped.
    """
    # A recomputation that sets no name of its own ran unforced in forward. A `with` around `backward()` is not for it.
    name = None if _forced.backward_pass != backward_pass_id() and is_recomputing() else _forced.name
    for checkpoint in enclosing_checkpoints():
        if checkpoint.wrapper(_Pinned) is None:
            checkpoint.replace_function(_Pinned(checkpoint.function, name))
    return name


def forced_backend() -> str:
    """The name of the back end that is forced, or "" if none is."""
    return (_forced.name and _pin_checkpoints()) or _DECODED[_ENVIRONMENT.get(_VARIABLE)]


def backend_for(device: torch.device, forced: str) -> str:
    if forced and forced not in _NAMES:
        raise ValueError(f"NVOPS_BACKEND must be 'triton' or 'eager', not {forced!r}")
    return "triton" if (device.type, forced) in (("cuda", ""), ("cuda", "triton"), ("cpu", "triton")) else "eager"
