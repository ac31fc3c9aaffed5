"""The private operators that make a stream's noise as a tensor, where a compiler, a mode or vmap has to see one."""

from typing import Any

import torch
from torch import Tensor

from .._backends import backend_for, forced_backend
from .._backends.eager.noise import noise_at
from .._ir.program import program_of
from .._ir.value import Value, record
from .._ops.index import shaped
from .._ops.random import STREAMS
from .._runtime.library import define
from .._runtime.lookup import plan_for


def _computed(value: Value) -> Tensor:
    program, tensors, numbers = program_of([value])
    return plan_for(program, tensors).forward(tensors, numbers)[0]


def _has_kernels(device: torch.device) -> bool:
    return backend_for(device, forced_backend()) == "triton"


def _noise(seed: Tensor, stream: str, shape: list[int]) -> Tensor:
    own = seed if _has_kernels(seed.device) else seed.cpu()
    return _computed(record(STREAMS[stream].whole, shaped(shape, own.device), own)).to(seed.device)


def _noise_at(index: Tensor, seed: Tensor, stream: str) -> Tensor:
    """Only the eager back end calls it. The seed may have been broadcast like the index."""
    return noise_at(STREAMS[stream], index.cpu(), int(seed.flatten()[0])).to(index.device)


def _batched_noise(info: Any, dims: Any, seeds: Tensor, stream: str, shape: list[int]) -> tuple[Tensor, int]:
    """With randomness="different", one seed is enough for the whole batch."""
    return _NOISE(seeds[:1].sum(), stream, [info.batch_size, *shape]), 0


_NOISE = define(
    "_noise(Tensor seed, str stream, SymInt[] shape) -> Tensor",
    _noise,
    meta=lambda seed, stream, shape: seed.new_empty(shape, dtype=STREAMS[stream].dtype),
    batched=_batched_noise,
)
define("_noise_at(Tensor index, Tensor seed, str stream) -> Tensor", _noise_at)
