"""Notices DTensors without importing them, which takes a second."""

from collections.abc import Iterable
from typing import Any


def load_sharding_rules(values: Iterable[Any]) -> bool:
    """Whether there is a DTensor among `values`. If so, its rules are registered."""
    if not any(type(value).__name__ == "DTensor" for value in values):
        return False
    import torch_nvops.distributed  # noqa: F401

    return True
