"""The eager back end beside PyTorch on the CPU: forward, in float32, with no gradient."""

from functools import partial

import torch

import torch_nvops as nv

from ..harness.jobs import Job, Row
from ..harness.settings import Settings
from ..harness.timing import wall_times
from ..workloads.cases import CASES, FILLS, OPERATORS
from ..workloads.contenders import check

_CPU = torch.device("cpu")


def _measure(name: str, settings: Settings) -> list[Row]:
    case = CASES[name]
    x = case.inputs((settings.cpu_elements,), torch.float32, _CPU)[0].detach()
    with nv.backend("eager"):
        sample = x[: 2**18]
        check(case, case.ours, [sample], sample)
        calls = {"ours": partial(case.ours, x), "eager": partial(case.eager, x)}
        return [{"case": name} | wall_times(calls, _CPU, 15 if name == "chain" else 5)]


def jobs(settings: Settings) -> list[Job]:
    names = settings.chosen((CASES["chain"], *OPERATORS, *FILLS))
    return [Job(name, partial(_measure, name, settings)) for name in names]
