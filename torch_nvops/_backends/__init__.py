"""The two back ends, and the choice between them."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

import torch

_NAMES = ("triton", "eager")
# Read at every call, where os.environ.get would take a tenth of the time.
_ENVIRONMENT, _VARIABLE = os.environ._data, os.environ.encodekey("NVOPS_BACKEND")  # type: ignore[attr-defined]


class _Forced(threading.local):
    name: str | None = None


_forced = _Forced()
_decoded = lru_cache(maxsize=8)(os.fsdecode)


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Force the "triton" or the "eager" back end in this thread. Backward uses the one that forward did.

    >>> with nv.backend("eager"):
    ...     nv.relu(torch.tensor([-1.0, 2.0]))
    tensor([0., 2.])
    """
    if name not in _NAMES:
        raise ValueError(f"backend: name must be 'triton' or 'eager', not {name!r}")
    before, _forced.name = _forced.name, name
    try:
        yield
    finally:
        _forced.name = before


def forced_backend() -> str:
    """Its name, or "" if none is."""
    return _forced.name or _decoded(_ENVIRONMENT.get(_VARIABLE, ""))


def uses_triton(device: torch.device, forced: str | None) -> bool:
    if not forced:
        return device.type == "cuda"
    if forced not in _NAMES:
        raise ValueError(f"NVOPS_BACKEND must be 'triton' or 'eager', not {forced!r}")
    return forced == "triton" and device.type in ("cuda", "cpu")
