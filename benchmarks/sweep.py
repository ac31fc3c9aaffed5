"""The pointwise kernel under other block sizes and warps: the evidence for its fixed tuning."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch

from torch_nvops._dispatch.plan import _cached_plan

from . import throughput
from .jobs import Job, Row
from .settings import Settings, name_of

_BLOCKS = [{"warps": warps, "bytes_per_thread": size} for warps in (2, 4, 8) for size in (16, 32, 64)]
_SUMS = [{"summing_blocks": blocks} for blocks in (512, 1024, 2048)]
_CHANGES = {
    **dict.fromkeys(("relu", "gelu_erf", "swiglu", "chain"), _BLOCKS),
    **dict.fromkeys(("bias_gelu_dropout", "channel_bias_silu"), _BLOCKS + _SUMS),
}


@contextmanager
def tuned(changes: dict[str, int]) -> Iterator[Row]:
    """Gives the whole tuning that is then in force."""
    from torch_nvops._backends.triton_pointwise import TUNING

    before = dataclasses.asdict(TUNING)
    vars(TUNING).update(changes)
    _cached_plan.cache_clear()
    try:
        yield {**before, **changes, "is_default": before | changes == before}
    finally:
        vars(TUNING).update(before)
        _cached_plan.cache_clear()


def _warm(name: str, dtype: torch.dtype, changes: dict[str, int], settings: Settings) -> None:
    with tuned(changes):
        throughput.warm(name, dtype, ["ours"], settings)


def _measure(name: str, dtype: torch.dtype, changes: dict[str, int], settings: Settings) -> list[Row]:
    with tuned(changes) as tuning:
        return [row | {"tuning": tuning} for row in throughput.measure(name, dtype, ["ours"], settings)]


def jobs(settings: Settings) -> list[Job]:
    settings = dataclasses.replace(settings, rounds=settings.rounds // 2 + 2)
    every = [
        (name, dtype, changes, settings)
        for dtype in settings.dtypes
        for name in _CHANGES
        for changes in _CHANGES[name]
        if name in settings.cases and settings.on_triton
    ]
    return [Job(f"{each[0]} {name_of(each[1])}", partial(_measure, *each), partial(_warm, *each)) for each in every]
