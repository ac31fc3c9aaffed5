"""A fill, as both back ends are asked for it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._ir.shapes import Strides
from .task import Buffer


class RandomTask(NamedTuple):
    """`out` may be part of a larger tensor: its elements have the indices `start` + coordinates · `index_strides`."""

    normal: bool
    lanes: int  # the elements that one Philox call makes
    out: Buffer
    start: int
    index_strides: Strides
    sources: tuple[torch.dtype | None, ...]  # the dtypes of alpha, beta and the seed; None for a number
    device: torch.device


class LinspaceTask(NamedTuple):
    """`out` is contiguous, and there is one step for each of its dimensions."""

    out: Buffer
    sources: tuple[torch.dtype | None, ...]  # the dtypes of alpha and beta; None for numbers
    device: torch.device


RandomRunner = Callable[[Tensor, Any, Any, Any], None]  # takes out, alpha, beta and the seed
LinspaceRunner = Callable[[Tensor, Any, Any], None]  # takes out, alpha and the steps


def exact_type(dtype: torch.dtype) -> torch.dtype:
    """What a fill of this type reads its parameters as."""
    return torch.float64 if dtype.is_floating_point else torch.int64
