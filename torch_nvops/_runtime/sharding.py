"""Notices DTensors without importing them, which takes a second."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from .._ir.program import Program


def load_sharding_rules(values: Iterable[Any]) -> bool:
    """Whether there is a DTensor among `values`. If so, its rules are registered."""
    if not any(type(value).__name__ == "DTensor" for value in values):
        return False
    import torch_nvops.distributed  # noqa: F401

    return True


def run_sharded(program: Program, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> Sequence[Tensor]:
    """The program's results on DTensors."""
    from .._sharded.pointwise import run_on_shards

    return run_on_shards(program, tensors, numbers)
