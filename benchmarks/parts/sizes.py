"""Wall time from small tensors to large, with the host's cost in it: where we overtake eager PyTorch."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from ..harness.jobs import Job, Row
from ..harness.settings import Settings, name_of
from ..harness.timing import Call, wall_times
from ..workloads.cases import CASES
from ..workloads.contenders import Function, compiled

MODES = ("inference", "training")
_SMALLEST = 12  # as a power of two


def _train(function: Function, inputs: Sequence[Tensor], grad: Tensor) -> None:
    torch.autograd.grad(function(*inputs), inputs, grad)


def _calls(name: str, settings: Settings) -> Iterator[tuple[Row, dict[tuple[str, str], Call]]]:
    """Largest first, since torch.compile tunes its kernels for the first size that it sees."""
    case, dtype = CASES[name], torch.bfloat16 if settings.on_gpu else torch.float32
    functions = {"ours": case.ours, "eager": case.eager}
    if name in settings.compiled and not settings.quick:
        functions["compiled"] = compiled(case.eager, dynamic=True)
    for power in range((settings.size // dtype.itemsize).bit_length() - 1, _SMALLEST - 1, -2 if settings.quick else -1):
        inputs = case.inputs((2**power,), dtype, settings.device)
        grad, constants = torch.randn_like(inputs[0]), [each.detach() for each in inputs]
        calls = {(key, "inference"): partial(function, *constants) for key, function in functions.items()}
        calls |= {(key, "training"): partial(_train, function, inputs, grad) for key, function in functions.items()}
        yield {"case": name, "dtype": name_of(dtype), "elements": 2**power}, calls


def _warm(name: str, settings: Settings) -> None:
    for call in next(_calls(name, settings))[1].values():
        call()


def _measure(name: str, settings: Settings) -> list[Row]:
    rows = []
    for labels, calls in _calls(name, settings):
        times = wall_times(calls, settings.device, min(settings.rounds, 7))
        for mode in MODES:
            rows.append(labels | {"mode": mode} | {key: time for (key, own), time in times.items() if own == mode})
    return rows


def overtakes_at(rows: Sequence[Row]) -> int | None:
    """The size from which we are faster than eager PyTorch at every size measured."""
    found = None
    for row in sorted(rows, key=lambda row: -row["elements"]):
        if row["ours"] >= row["eager"]:
            break
        found = row["elements"]
    return found


def jobs(settings: Settings) -> list[Job]:
    names = settings.chosen(CASES[name] for name in ("relu", "swiglu", "chain"))
    return [Job(name, partial(_measure, name, settings), partial(_warm, name, settings), True) for name in names]
