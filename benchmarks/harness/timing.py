"""Two clocks: the device's time for each phase of a call, and the wall time of calls in a row. Both give µs.

The contenders take turns, and each round gives one sample of each.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import pairwise
from typing import TypeVar

import torch

Call = Callable[[], object]
Phases = Mapping[str, Call]  # run in this order
Key = TypeVar("Key")
BEYOND_CACHE = 256 * 2**20  # bytes; an H100's L2 cache holds 50 MB
_FIRST_BACKLOG = 8  # copies
_LONGEST_BACKLOG = 512  # CUDA's queue holds about a thousand launches


def _rotated(contenders: Mapping[Key, object], turn: int) -> Iterator[Key]:
    """Each round starts with another, so that none always follows the same one."""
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
    keys = []
    marks = [mark()]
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
    turn = 0
    backlog = _FIRST_BACKLOG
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


def _with_evictions(phases: Phases, evict: Call) -> Phases:
    interleaved = {}
    for phase, call in phases.items():
        interleaved[f"before {phase}"] = evict
        interleaved[phase] = call
    return interleaved


def phase_times(
    contenders: Mapping[str, Phases], device: torch.device, rounds: int
) -> dict[tuple[str, str], list[float]]:
    """By (contender, phase). On a GPU, a large copy before each phase leaves none of its data in the cache."""
    _marked(contenders, 0, lambda: None)  # lets the allocator settle
    if device.type == "cuda":
        source = torch.randn(BEYOND_CACHE // 4, device=device)
        copy = partial(torch.empty_like(source).copy_, source)
        timed = _device_rounds({name: _with_evictions(own, copy) for name, own in contenders.items()}, rounds, copy)
    else:
        timed = _host_rounds(contenders, rounds)
    samples = defaultdict(list)
    for keys, times in timed:
        for key, each in zip(keys, times, strict=True):
            samples[key].append(each)
    return dict(samples)


def time_of_each(call: Call, count: int, device: torch.device) -> float:
    """Work on one thread of the CPU is timed by the process's own clock, which a busy machine disturbs far less."""
    clock = time.process_time if device.type == "cpu" and torch.get_num_threads() == 1 else time.perf_counter
    synchronize(device)
    start = clock()
    for _ in range(count):
        call()
    synchronize(device)
    return 1e6 * (clock() - start) / count


def wall_times(
    calls: Mapping[Key, Call], device: torch.device, rounds: int, batch: float = 2e3
) -> dict[Key, list[float]]:
    """The time of one call among others like it, in batches of about `batch` µs."""
    for call in calls.values():
        call()
    counts = {key: max(1, round(batch / max(time_of_each(call, 1, device), 1))) for key, call in calls.items()}
    samples = {key: [] for key in calls}
    for turn in range(rounds):
        for key in _rotated(calls, turn):
            samples[key].append(time_of_each(calls[key], counts[key], device))
    return samples
