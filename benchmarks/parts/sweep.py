"""Every tuning constant of the Triton back end, halved and doubled, at three sizes: the evidence for its value."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F

from torch_nvops._runtime.planning import forget_plans

from ..harness.jobs import Job, Part
from ..harness.settings import CPU, MIB, Settings
from ..harness.timing import Call, phase_times
from ..kernels.launches import Launch, back_ends, launches_of
from ..reporting.estimates import median, ratio
from ..reporting.tables import Row, grouped, table
from ..reporting.targets import Target
from ..workloads import EVERY_CASE
from ..workloads.cases import Data, fused
from ..workloads.contenders import check, phases
from .throughput import data_sets

_DTYPE = torch.bfloat16
_NAMES = ("relu", "gelu_erf", "swiglu", "bias_gelu", "bias_gelu_4194304x8", "channel_bias_silu", "learned_slope")
_NAMES += ("maxout", "fill_uniform", "fill_normal", "rms_norm", "modulated_layer_norm", "capped_softmax", "rope")
_PROBES = (  # between them, they meet every constant
    *(EVERY_CASE[name] for name in _NAMES),
    dataclasses.replace(EVERY_CASE["maxout_strided"], name="maxout_odd", columns=1001),
    dataclasses.replace(EVERY_CASE["rms_norm"], name="rms_norm_128", columns=128),
    fused("softmax_16384", lambda x: F.softmax(x, -1), (2, 3), columns=16384),
    fused("uneven_cat", lambda x: torch.cat((x[:, 2048:], x[:, :2048].sin()), -1), (2, 3)),
)
PROBES = {case.name: case for case in _PROBES}


class Knob(NamedTuple):
    module: str
    field: str
    default: int

    @property
    def values(self) -> list[int]:
        return [self.default, *filter(None, (self.default // 2, self.default * 2))]


def _tunings() -> dict[str, Any]:
    """By the module that defines each."""
    found = [each.TUNING for each in back_ends() if hasattr(each, "TUNING")]
    return {type(tuning).__module__.rpartition(".")[2]: tuning for tuning in found}


def knobs() -> list[Knob]:
    return [Knob(name, *pair) for name, tuning in _tunings().items() for pair in dataclasses.asdict(tuning).items()]


@contextmanager
def tuned(knob: Knob, value: int) -> Iterator[None]:
    try:
        with mock.patch.object(_tunings()[knob.module], knob.field, value):
            forget_plans()
            yield
    finally:
        forget_plans()


def _launches(name: str, sets: Sequence[Data]) -> list[Launch]:
    return launches_of(lambda: [call() for call in phases(PROBES[name].ours, sets).values()])


def turned_by(name: str, size: int) -> Iterator[Knob]:
    """The knobs that change what the case launches."""
    sets = [PROBES[name].data(size, _DTYPE, CPU, blank=True)]

    def outline(knob: Knob, value: int) -> list[tuple]:
        with tuned(knob, value):
            return [(launch.kernel, launch.blocks) for launch in _launches(name, sets)]

    usual = outline(first := knobs()[0], first.default)
    return (knob for knob in knobs() if any(outline(knob, value) != usual for value in knob.values[1:]))


def _replay(launches: list[Launch], device: torch.device) -> Call:
    """Plans hold one tuning at a time. Recorded launches can take turns."""
    from torch_nvops._backends.triton.launch import load  # it imports Triton

    calls = [partial(load(kernel, device), blocks, *arguments) for kernel, blocks, arguments in launches]
    return lambda: [call() for call in calls]


def _replays(name: str, sets: Sequence[Data], knob: Knob, device: torch.device) -> dict[str, dict[str, Call]]:
    replays = {}
    for value in knob.values:
        with tuned(knob, value):
            check(PROBES[name], PROBES[name].ours, sets[0])
            replays[str(value)] = {"both": _replay(_launches(name, sets), device)}
    return replays


def _warm(name: str, size: int, knob: Knob, settings: Settings) -> None:
    _replays(name, [PROBES[name].data(size, _DTYPE, settings.device)], knob, settings.device)


def measure(name: str, size: int, knob: Knob, settings: Settings) -> list[Row]:
    sets = data_sets(PROBES[name], size, _DTYPE, settings)
    times = phase_times(_replays(name, sets, knob, settings.device), settings.device, settings.rounds)
    labels = {"knob": f"{knob.module}.{knob.field}", "default": knob.default, "case": name, "mib": size / MIB}
    usual, *others = ([time / len(sets) for time in times[str(value), "both"]] for value in knob.values)
    return [labels | {"usual": usual, "others": dict(zip(map(str, knob.values[1:]), others, strict=True))}]


def _jobs(settings: Settings) -> list[Job]:
    if settings.quick or not settings.on_triton:
        return []
    sizes = [mib * MIB for mib in (1, 16, 256) if mib * MIB <= settings.size]
    trials = [(name, size, knob) for name in PROBES for size in sizes for knob in turned_by(name, size)]
    return [
        Job(f"{name} {knob.field}", *(partial(each, name, size, knob, settings) for each in (measure, _warm)))
        for name, size, knob in trials
    ]


def _section(rows: list[Row]) -> Iterator[str]:
    yield (
        "Device time of forward and backward in bfloat16, with one field of a `TUNING` halved / doubled, over the time "
        "as shipped, which is in brackets. Below 1, the change is a gain. An empty cell launches the same either way."
    )
    sizes, lines = sorted({row["mib"] for row in rows}), []
    for (knob, default, name), own in sorted(grouped(rows, "knob", "default", "case").items()):
        cells = dict.fromkeys(sizes, "")
        for row in own:
            ratios = " / ".join(f"{ratio(times, row['usual']):.2f}" for times in row["others"].values())
            cells[row["mib"]] = f"{ratios} ({median(row['usual']):,.1f} µs)"
        lines.append([f"`{knob}` = {default}", name, *cells.values()])
    yield table(["constant", "case", *(f"{size:g} MiB" for size in sizes)], lines, labels=2)


def _targets(rows: list[Row]) -> Iterator[Target]:
    figures = {
        f"{row['knob']} = {value}, {row['case']}, {row['mib']:g} MiB": ratio(times, row["usual"])
        for row in rows
        for value, times in row["others"].items()
    }
    yield Target("A tuning constant halved or doubled: time over the shipped value's", 0.95, figures)


PART = Part("Tuning constants", "cuda", _jobs, _section, _targets)
