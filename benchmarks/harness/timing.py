"""Two clocks: the device's time for each phase of a call, and the wall time of calls in a row. Both give µs."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple, TypeVar

import torch

Call = Callable[[], object]
Phases = Mapping[str, Call]  # run in this order
Key = TypeVar("Key")
_FIRST_BACKLOG, _LONGEST_BACKLOG = 8, 512  # copies; CUDA's queue holds about a thousand launches


class Timing(NamedTuple):
    median: float
    spread: float  # the interquartile range, over the median


def _summary(samples: list[float]) -> Timing:
    low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
    return Timing(median, (high - low) / median)


def _rotated(contenders: Mapping[Key, object], turn: int) -> Iterator[Key]:
    keys = list(contenders)
    return (keys[(turn + i) % len(keys)] for i in range(len(keys)))


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _event() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def _marked(contenders: Mapping[str, Phases], turn: int, mark: Callable[[], object]) -> tuple[list, list]:
    """Runs everything once. Gives each (contender, phase), and the marks before and after it."""
    keys, marks = [], [mark()]
    for name in _rotated(contenders, turn):
        for phase, call in contenders[name].items():
            call()
            marks.append(mark())
            keys.append((name, phase))
    return keys, marks


def _host_rounds(contenders: Mapping[str, Phases], rounds: int) -> Iterator[tuple[list, list[float]]]:
    for turn in range(rounds):
        keys, marks = _marked(contenders, turn, time.perf_counter)
        yield keys, [1e6 * (end - start) for start, end in pairwise(marks)]


def _device_rounds(contenders: Mapping[str, Phases], rounds: int, copy: Call) -> Iterator[tuple[list, list[float]]]:
    """Each round waits behind a backlog of copies, and counts only if all of it was queued before it began."""
    turn, backlog = 0, _FIRST_BACKLOG
    while turn < rounds:
        for _ in range(backlog):
            copy()
        keys, events = _marked(contenders, turn, _event)
        host_was_ahead = not events[0].query()
        events[-1].synchronize()
        if host_was_ahead:
            yield keys, [1e3 * start.elapsed_time(end) for start, end in pairwise(events)]
            turn += 1
        elif backlog < _LONGEST_BACKLOG:
            backlog *= 2
        else:
            raise RuntimeError("the host cannot get ahead of the device: does a call wait for it?")


def phase_times(
    contenders: Mapping[str, Phases], size: int, device: torch.device, rounds: int
) -> dict[tuple[str, str], Timing]:
    """By (contender, phase). A copy of `size` bytes takes its turn among them, as ("copy", "forward")."""
    source = torch.randn(size // 4, device=device)
    target = torch.empty_like(source)

    def copy() -> None:
        target.copy_(source)

    contenders = {**contenders, "copy": {"forward": copy}}
    _marked(contenders, 0, lambda: None)  # lets the allocator and the caches settle
    samples = defaultdict(list)
    on_gpu = device.type == "cuda"
    for keys, times in _device_rounds(contenders, rounds, copy) if on_gpu else _host_rounds(contenders, rounds):
        for key, each in zip(keys, times, strict=True):
            samples[key].append(each)
    return {key: _summary(each) for key, each in samples.items()}


def wall_times(calls: Mapping[Key, Call], device: torch.device, rounds: int, batch: float = 2e-3) -> dict[Key, float]:
    """The median time of one call among others like it, in batches of about `batch` seconds."""

    def each_of(call: Call, count: int) -> float:
        synchronize(device)
        start = time.perf_counter()
        for _ in range(count):
            call()
        synchronize(device)
        return (time.perf_counter() - start) / count

    for call in calls.values():
        call()
    counts = {key: max(1, round(batch / each_of(call, 1))) for key, call in calls.items()}
    samples = defaultdict(list)
    for turn in range(rounds):
        for key in _rotated(calls, turn):
            samples[key].append(1e6 * each_of(calls[key], counts[key]))
    return {key: statistics.median(samples[key]) for key in calls}
