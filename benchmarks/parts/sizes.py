"""Wall time from small tensors to large, with the host's cost in it: where we overtake eager PyTorch."""

import dataclasses
from collections.abc import Iterator, Sequence
from functools import partial

import torch

from ..harness.jobs import Job, Part
from ..harness.settings import Settings, name_of
from ..harness.timing import Call, wall_times
from ..reporting.estimates import median
from ..reporting.tables import NAMES, Row, grouped, shown, table
from ..workloads import EVERY_CASE
from ..workloads.contenders import compiled, train

_MODES = ("inference", "training")
_WIDTH = 1024
_SMALLEST = 12  # as a power of two


def _calls(name: str, settings: Settings) -> Iterator[tuple[Row, dict[tuple[str, str], Call]]]:
    """Largest first, since torch.compile tunes its kernels for the first size that it sees."""
    case = dataclasses.replace(EVERY_CASE[name], columns=_WIDTH)
    dtype = torch.bfloat16 if settings.on_gpu else torch.float32
    functions = {"ours": case.ours, "eager": case.eager}
    if name in settings.compiled and not settings.quick:
        functions["compiled"] = compiled(case.eager, dynamic=True)
    largest = (settings.size // dtype.itemsize).bit_length() - 1
    for power in range(largest, _SMALLEST - 1, -2 if settings.quick else -1):
        data = case.data(2**power * dtype.itemsize, dtype, settings.device)
        constants = [each.detach() for each in data.inputs]
        calls = {(key, "inference"): partial(function, *constants) for key, function in functions.items()}
        calls |= {(key, "training"): partial(train, function, data) for key, function in functions.items()}
        yield {"case": name, "dtype": name_of(dtype), "elements": 2**power}, calls


def _warm(name: str, settings: Settings) -> None:
    _, at_the_largest_size = next(_calls(name, settings))
    for call in at_the_largest_size.values():
        call()


def _measure(name: str, settings: Settings) -> list[Row]:
    rows = []
    for labels, calls in _calls(name, settings):
        times = wall_times(calls, settings.device, min(settings.rounds, 7))
        for mode in _MODES:
            medians = {key: median(each).value for (key, own), each in times.items() if own == mode}
            rows.append(labels | {"mode": mode} | medians)
    return rows


def _jobs(settings: Settings) -> list[Job]:
    names = settings.chosen(EVERY_CASE[name] for name in ("relu", "swiglu", "chain", "rms_norm"))
    return [Job(name, partial(_measure, name, settings), partial(_warm, name, settings), True) for name in names]


def overtakes_at(rows: Sequence[Row]) -> int | None:
    """The size from which we are faster than eager PyTorch at every size measured."""
    found = None
    for row in sorted(rows, key=lambda row: -row["elements"]):
        if row["ours"] >= row["eager"]:
            break
        found = row["elements"]
    return found


def _section(rows: list[Row]) -> Iterator[str]:
    yield (
        "Wall time of a call among many in a row, host cost included, on the same tensors: small ones stay in the "
        "cache. Training is forward and backward. Here torch.compile has dynamic shapes."
    )
    peers = [key for key in NAMES if key in rows[0]]
    lines = []
    for labels, own in grouped(rows, "case", "dtype", "mode").items():
        ends = [pick(own, key=lambda row: row["elements"]) for pick in (min, max)]
        times = [" / ".join(shown(row.get(peer), ",.0f") for peer in peers) for row in ends]
        size = overtakes_at(own)
        lines.append([*labels, f"{size:,}" if size else "never", *times])
    sizes = [f"µs at {row['elements']:,}: {' / '.join(NAMES[peer] for peer in peers)}" for row in ends]
    yield table(["case", "dtype", "mode", "faster than eager from (elements)", *sizes], lines, labels=3)


PART = Part("Sizes", "cuda", _jobs, _section)
