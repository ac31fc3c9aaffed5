"""Every tuning constant of the Triton back end, halved and doubled, at three sizes: the evidence for its value."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_nvops._caching import forget_plans

from ..harness.jobs import Job, Part
from ..harness.settings import CPU, MIB, Settings
from ..harness.timing import Call, phase_times
from ..kernels.launches import Launch, back_ends, launches_of
from ..reporting.estimates import median, ratio
from ..reporting.tables import Row, grouped, table
from ..reporting.targets import Target
from ..workloads import EVERY_CASE
from ..workloads.cases import Case, Data, Shape, batch_of, fused, with_bias
from ..workloads.contenders import check, phases
from .throughput import data_sets

_DTYPE = torch.bfloat16
_CASES_PER_KNOB = 3  # at each size. Some constants shape nearly every launch.


def _at_width(name: str, columns: int) -> Case:
    return dataclasses.replace(EVERY_CASE[name], name=f"{name}_{columns}", columns=columns)


def _long_chain(x: Tensor) -> Tensor:
    for _ in range(6):
        x = torch.tanh(F.silu(x))
    return x


def _sum_of_products(*tensors: Tensor) -> Tensor:
    return sum((a * b for a, b in itertools.pairwise(tensors)), start=tensors[0])


def _weighted_cat(x: Tensor, weight: Tensor) -> Tensor:
    return torch.cat((x[:, 2048:], x[:, :2048].sin()), -1) * weight


def _bias_and_scale(x: Tensor, bias: Tensor, scale: Tensor) -> Tensor:
    return F.silu(x + bias) * scale


def _biased_scores(x: Tensor, by_head: Tensor, by_query: Tensor, scale: Tensor) -> Tensor:
    return F.softmax((x + by_head + by_query) * scale, -1)


def _scores_and_biases(shape: Shape) -> list[Shape]:
    """No block can sum both biases' gradients, so the scale's has a part for every row."""
    heads, queries, keys = batch_of((256, shape[-1]), shape)
    return [(heads, queries, keys), (heads, 1, keys), (queries, keys), ()]


def _with_row_and_column(shape: Shape) -> list[Shape]:
    return [shape, shape[-1:], (shape[0], 1)]


# Between them, they meet every constant. Those that matter most come first.
_NAMES = ("swiglu", "rms_norm", "bias_gelu", "modulated_layer_norm_1152", "capped_softmax", "gelu_erf", "relu", "rope")
_NAMES += ("rms_norm_5120", "capped_softmax_4224", "bias_gelu_4194304x8", "channel_bias_silu", "learned_slope")
_NAMES += ("channel_bias_silu_256x512x7x7", "maxout", "fill_uniform", "fill_normal")
_PROBES = (
    *(EVERY_CASE[name] for name in _NAMES),
    _at_width("maxout_strided", 1001),
    _at_width("rms_norm", 128),
    _at_width("rms_norm", 1056),
    dataclasses.replace(_at_width("bias_gelu", 33), most_rows=2**14),
    _at_width("bias_gelu", 41943),
    fused("softmax_16384", lambda x: F.softmax(x, -1), (2, 3), columns=16384),
    fused("softmax_transposed", lambda x: F.softmax(x.T, -1).T, (2, 3), most_rows=128, columns=2**16),
    fused("times_transposed", lambda x, y: x * y.T, (3, 5), shapes=lambda shape: [shape, shape[::-1]]),
    fused("weighted_cat", _weighted_cat, (2, 3), shapes=with_bias),
    fused("bias_and_scale", _bias_and_scale, (2, 3), shapes=_with_row_and_column),
    fused("biased_scores", _biased_scores, (2, 3), shapes=_scores_and_biases, columns=256),
    fused("softmax_channels", lambda x: F.softmax(x, 1), (2, 3), shapes=lambda shape: [batch_of((256, 64), shape)]),
    fused("instance_norm", lambda x: F.instance_norm(x), (2, 3), shapes=lambda shape: [batch_of((8, 32, 64), shape)]),
    fused("long_chain", _long_chain, (2, 3)),
    fused("sum_of_products", _sum_of_products, (6, 11), shapes=lambda shape: [shape] * 5),
)
PROBES = {case.name: case for case in _PROBES}


class Knob(NamedTuple):
    module: str
    field: str
    default: float

    @property
    def values(self) -> list[float]:
        """As shipped, halved if that leaves anything, and doubled."""
        half = self.default // 2 if isinstance(self.default, int) else self.default / 2
        return [self.default, *filter(None, (half, self.default * 2))]


def _tunings() -> dict[str, Any]:
    """By the module that defines each."""
    found = [each.TUNING for each in back_ends() if hasattr(each, "TUNING")]
    return {type(tuning).__module__.rpartition(".")[2]: tuning for tuning in found}


def knobs() -> list[Knob]:
    return [Knob(name, *pair) for name, tuning in _tunings().items() for pair in dataclasses.asdict(tuning).items()]


@contextmanager
def tuned(knob: Knob, value: float) -> Iterator[None]:
    try:
        with mock.patch.object(_tunings()[knob.module], knob.field, value):
            forget_plans()
            yield
    finally:
        forget_plans()


def _launches(name: str, sets: Sequence[Data]) -> list[Launch]:
    return launches_of(lambda: [call() for call in phases(PROBES[name].ours, sets).values()])


def turned_by(name: str, size: int, among: Sequence[Knob]) -> list[Knob]:
    """The knobs that change what the case launches."""
    sets = [PROBES[name].data(size, _DTYPE, CPU, blank=True)]

    def outline(knob: Knob, value: float) -> list[tuple]:
        with tuned(knob, value):
            return [(launch.kernel, launch.blocks) for launch in _launches(name, sets)]

    usual = outline(among[0], among[0].default) if among else []
    return [knob for knob in among if any(outline(knob, value) != usual for value in knob.values[1:])]


def trials(size: int, cases_per_knob: int, among: Sequence[Knob]) -> Iterator[tuple[str, Knob]]:
    """Each knob, with the first few cases whose launches it changes at this size."""
    wanted = dict.fromkeys(among, cases_per_knob)
    for name in PROBES:
        for knob in turned_by(name, size, [knob for knob, cases in wanted.items() if cases]):
            wanted[knob] -= 1
            yield name, knob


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
    chosen = [(name, size, knob) for size in sizes for name, knob in trials(size, _CASES_PER_KNOB, knobs())]
    return [
        Job(f"{name} {knob.field}", *(partial(each, name, size, knob, settings) for each in (measure, _warm)))
        for name, size, knob in chosen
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
