"""Device time on large tensors, forward and backward: the parts "operators" and "fused"."""

import math
import traceback
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ..harness.jobs import Job, Row, failure
from ..harness.settings import Settings, name_of
from ..harness.timing import phase_times
from ..workloads.cases import CASES, FILLS, FUSED, MAXOUTS, OPERATORS, Case, matrix, normal
from ..workloads.contenders import check, has_liger, implementation, kept_for_backward, phases


def _data(case: Case, dtype: torch.dtype, settings: Settings) -> tuple[list[Tensor], Tensor]:
    """The inputs, and the incoming gradient."""
    shape = matrix(settings.size, dtype)
    inputs = case.inputs(shape, dtype, settings.device)
    shape = inputs[0].shape if inputs[0].numel() == math.prod(shape) else shape
    return inputs, normal(shape, dtype, settings.device)


def warm(name: str, dtype: torch.dtype, contenders: Sequence[str], settings: Settings) -> None:
    inputs, grad = _data(CASES[name], dtype, settings)
    for contender in contenders:
        if contender != "eager":
            for call in phases(implementation(CASES[name], contender), inputs, grad).values():
                call()


def measure(name: str, dtype: torch.dtype, contenders: Sequence[str], settings: Settings) -> list[Row]:
    """A row for each contender. One that fails is not timed, and does not stop the others."""
    case, rows, ready = CASES[name], [], {}
    inputs, grad = _data(case, dtype, settings)
    for contender in contenders:
        rows.append(row := {"case": name, "dtype": name_of(dtype), "contender": contender})
        try:
            function = implementation(case, contender)
            if contender != "eager":
                check(case, function, inputs, grad)
            with kept_for_backward() as kept:
                function(*inputs)
            row["kept"] = sum(kept.values()) / grad.numel()
            ready[contender] = phases(function, inputs, grad, overwrites=contender == "liger")
        except Exception as error:
            traceback.print_exc()
            row["error"] = f"{name}, {name_of(dtype)}, {contender}: {failure(error)}"

    times = phase_times(ready, settings.size, settings.device, settings.rounds)
    bandwidth = 2 * settings.size / times["copy", "forward"].median  # bytes per µs
    for row in rows:
        if row["contender"] in ready:
            own = {way: times[row["contender"], way] for way in case.ways}
            for way, timing in own.items():
                row[way] = timing.median
                row[f"{way}_share"] = case.bytes_per_element(way, dtype) * grad.numel() / timing.median / bandwidth
            row |= {"spread": max(timing.spread for timing in own.values()), "copy_gbps": bandwidth / 1e3}
    return rows


def _job(name: str, dtype: torch.dtype, settings: Settings) -> Job:
    contenders = ["ours", "eager"]
    if name in settings.compiled and dtype in settings.dtypes:
        contenders.append("compiled")
    if CASES[name].liger and settings.on_triton and has_liger():
        contenders.append("liger")
    arguments = name, dtype, contenders, settings
    label = f"{name} {name_of(dtype)}"
    return Job(label, partial(measure, *arguments), partial(warm, *arguments), "compiled" in contenders)


def operators(settings: Settings) -> list[Job]:
    dtypes = (*settings.dtypes, torch.float16) if settings.on_gpu and not settings.quick else settings.dtypes
    return [_job(name, dtype, settings) for dtype in dtypes for name in settings.chosen((*OPERATORS, *MAXOUTS, *FILLS))]


def fused(settings: Settings) -> list[Job]:
    return [_job(name, dtype, settings) for dtype in settings.dtypes for name in settings.chosen(FUSED)]
