"""A tensor's geometry, and the caches of plans. A plan holds all that the geometry decides."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._backends.task import Buffer
from .._ir.shapes import Shape, Strides

Geometry = tuple[torch.dtype, Shape, Strides, bool, torch.device]  # a Buffer's fields, then the device
Planned = TypeVar("Planned")
_CACHES: list[Any] = []


def geometry(tensor: Tensor) -> Geometry:
    return tensor.dtype, tensor.shape, tensor.stride(), not tensor.data_ptr() & 15, tensor.device


def buffer_of(at: Geometry) -> Buffer:
    return Buffer(at[0], tuple(at[1]), at[2], at[3])


def saved_buffer(expected: Buffer, device: torch.device, at: Geometry | None) -> Buffer:
    """An unpack hook or `module.half()` can change a saved tensor, which the kernel would then misread."""
    dtype, shape, *_ = expected.stored
    if at and (at[0], at[1], at[-1]) != (dtype, shape, device):
        raise RuntimeError(
            f"nvops: a tensor saved for backward was {dtype} of shape {shape} on {device}, "
            f"but came back as {at[0]} of shape {tuple(at[1])} on {at[-1]}"
        )
    return buffer_of(at) if at and not expected.packed else expected


def plan_cache(function: Callable[..., Planned]) -> Callable[..., Planned]:
    _CACHES.append(lru_cache(maxsize=4096)(function))
    return _CACHES[-1]


def forget_plans() -> None:
    """Plans hold loaded kernels, so they must go when the tuning or the loader is changed."""
    for cache in _CACHES:
        cache.cache_clear()
