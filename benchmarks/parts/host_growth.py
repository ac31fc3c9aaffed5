"""Whether a patched model's cost grows as it runs: its memory over many lengths, and its time along a scan."""

import gc
import random
import sys
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from ..harness.settings import MIB
from ..harness.timing import time_of_each, wall_times
from ..reporting.estimates import exact, median, ratio
from ..reporting.tables import Row, table
from ..reporting.targets import Target
from ..workloads.models import sped_up
from .host_models import LLAMA, step_at

LENGTHS = 2000
_SHORT_SCAN = 100
_LONG_SCAN = 3000
_FLAT = 1.05  # the most that memory may grow by, and still be called flat
_METHOD = """\
**Growth.** Two of those Llama layers train on each length up to a limit, the longest first and the others shuffled.
The scan is the forward of `h = tanh(h * 0.5 + x[..., i])`, for every `i`."""


def _memory() -> Row:
    import resource  # Windows has none

    gc.collect()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {"objects": len(gc.get_objects()), "peak": peak / (MIB if sys.platform == "darwin" else 1024)}


def over_lengths(device: torch.device, count: int) -> list[Row]:
    """A row after a quarter of the lengths, and one after all. The longest comes first, so tensors add no more."""
    plain, _ = LLAMA._replace(layers=2).build(torch.float32, device)
    patched = sped_up(plain, "ours")
    shorter = random.Random(0).sample(range(2, count + 1), count - 1)
    rows = []
    for seen, length in enumerate([count + 1, *shorter], start=1):
        time_of_each(step_at(length, patched, device), 1, device)
        if seen in (count // 4, count):
            rows.append({"lengths": seen} | _memory())
    return rows


class Scan(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        h = torch.zeros_like(x[..., 0])
        for i in range(x.shape[-1]):
            h = torch.tanh(h * 0.5 + x[..., i])
        return h


def along_a_scan(device: torch.device, rounds: int) -> list[Row]:
    """A row for each length of the scan, with the time of one of its steps."""
    models = {"eager": Scan(), "ours": sped_up(Scan(), "ours")}
    calls = {}
    for steps in (_SHORT_SCAN, _LONG_SCAN):
        x = torch.randn(4, 16, steps, device=device, requires_grad=True)
        calls |= {(steps, contender): partial(model, x) for contender, model in models.items()}
    rows: dict[int, Row] = {}
    for (steps, contender), samples in wall_times(calls, device, rounds, batch=2e4).items():
        rows.setdefault(steps, {"steps": steps})[contender] = [time / steps for time in samples]
    return list(rows.values())


def section(rows: list[Row]) -> Iterator[str]:
    yield _METHOD
    memory = [[f"{row['lengths']:,}", f"{row['objects']:,}", f"{row['peak']:,.0f}"] for row in rows if "lengths" in row]
    if memory:
        yield table(["lengths so far", "Python's objects", "the process's peak, MiB"], memory)
    scans = [
        [f"{row['steps']:,}", f"{median(row['eager']):.1f}", f"{median(row['ours']):.1f}"]
        for row in rows
        if "steps" in row
    ]
    if scans:
        yield table(["steps of the scan", "µs a step, eager", "patched"], scans)


def targets(rows: list[Row]) -> Iterator[Target]:
    memory = [row for row in rows if "lengths" in row]
    growth = {name: exact(memory[-1][name] / memory[0][name]) for name in ("objects", "peak")} if memory else {}
    yield Target("Memory after all the lengths over that after a quarter", _FLAT, growth, at_most=True)

    scans = {row["steps"]: row["ours"] for row in rows if "steps" in row}
    slowdown = {"patched": ratio(scans[_LONG_SCAN], scans[_SHORT_SCAN])} if scans else {}
    claim = f"Host time, a step of a scan of {_LONG_SCAN:,} over one of a scan of {_SHORT_SCAN}"
    yield Target(claim, 1.2, slowdown, at_most=True)
