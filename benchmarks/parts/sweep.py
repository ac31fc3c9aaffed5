"""Each kernel under other block sizes and warps: the evidence for its fixed tuning."""

import dataclasses
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch

from ..harness.jobs import Job, Row
from ..harness.settings import Settings, name_of
from ..kernels.launches import forget_plans
from . import throughput

Changes = dict[str, int]


def _with_warps(knob: str, values: tuple[int, ...]) -> list[Changes]:
    return [{"warps": warps, knob: value} for warps in (2, 4, 8) for value in values]


_BLOCKS = _with_warps("bytes_per_thread", (16, 32, 64))
_SUMS = [{"repeats": repeats} for repeats in (8, 32, 64)]
# The kernel, the cases that run on it, and what to try.
_SWEEPS = (
    ("pointwise", ("relu", "gelu_erf", "swiglu", "chain"), _BLOCKS),
    ("pointwise", ("bias_gelu_dropout", "channel_bias_silu"), _BLOCKS + _SUMS),
    ("maxout", ("maxout",), _with_warps("groups_per_thread", (1, 2))),
    ("fill", ("fill_uniform", "fill_normal"), _with_warps("bytes_per_thread", (32, 64, 128))),
)


class _Trial(NamedTuple):
    kernel: str
    changes: Changes
    case: str
    dtype: torch.dtype
    settings: Settings


@contextmanager
def tuned(kernel: str, changes: Changes) -> Iterator[Row]:
    """Gives the whole tuning that is then in force."""
    tuning = pkgutil.resolve_name(f"torch_nvops._backends.triton.{kernel}:TUNING")
    before = dataclasses.asdict(tuning)
    vars(tuning).update(vars(dataclasses.replace(tuning, **changes)))  # which refuses a knob that is not there
    forget_plans()
    try:
        yield {"kernel": kernel, "tuning": before | changes, "is_default": before | changes == before}
    finally:
        vars(tuning).update(before)
        forget_plans()


def _warm(trial: _Trial) -> None:
    with tuned(trial.kernel, trial.changes):
        throughput.warm(trial.case, trial.dtype, ["ours"], trial.settings)


def _measure(trial: _Trial) -> list[Row]:
    with tuned(trial.kernel, trial.changes) as tuning:
        return [row | tuning for row in throughput.measure(trial.case, trial.dtype, ["ours"], trial.settings)]


def jobs(settings: Settings) -> list[Job]:
    settings = dataclasses.replace(settings, rounds=settings.rounds // 2 + 2)
    trials = [
        _Trial(kernel, changes, case, dtype, settings)
        for kernel, cases, choices in _SWEEPS
        for dtype in settings.dtypes
        for case in cases
        for changes in choices
        if case in settings.cases and settings.on_triton
    ]
    return [Job(f"{t.case} {name_of(t.dtype)}", partial(_measure, t), partial(_warm, t)) for t in trials]
