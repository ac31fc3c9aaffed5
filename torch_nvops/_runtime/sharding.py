"""Notices DTensors without importing them, which takes a second."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor


class _Hooks:
    """The package sets `load`, which imports `torch_nvops.distributed`. That sets the others."""

    load: Callable[[], None]
    run: Callable[..., Sequence[Tensor]]
    create: Callable[..., Tensor]
    overwrite: Callable[..., Tensor]
    maxout: Callable[..., Tensor]


on_dtensors = _Hooks()


def load_sharding_rules(values: Iterable[Any]) -> bool:
    """Whether there is a DTensor among `values`. If so, its rules are registered and `on_dtensors` is complete."""
    if not any(type(value).__name__ == "DTensor" for value in values):
        return False
    on_dtensors.load()
    return True
