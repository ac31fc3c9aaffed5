"""What a forward call costs on the host, on a tensor so small that the device always waits."""

import importlib.util
import json
import os
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F

import torch_nvops as nv

from ..harness.jobs import Job, Row
from ..harness.settings import Settings
from ..harness.timing import Call, wall_times
from ..kernels import mock_driver
from .startup import in_fresh_process

ELEMENTS = 256
FUNCTION, CUSTOM_OP = "autograd.Function around kernel[grid](...)", "custom_op around kernel[grid](...)"
DIRECT, FUSED, REGISTERED = "nv.elu", "nv.fuse, four steps", "torch.ops.nvops.elu"


def _calls(device: torch.device, needs_grad: bool) -> dict[str, Call]:
    from .host_peers import Elu  # it imports Triton

    x, y = (torch.randn(ELEMENTS, device=device, requires_grad=needs_grad) for _ in range(2))

    def four_steps(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return F.elu(x * 2.0 + 1.0) * y

    return {
        "F.elu": partial(F.elu, x, 1.0),
        "eager, four steps": partial(four_steps, x, y),
        FUNCTION: partial(Elu.apply, x, 1.0),
        CUSTOM_OP: partial(torch.ops.nvops_benchmarks.elu, x, 1.0),
        DIRECT: partial(nv.elu, x, 1.0),
        FUSED: partial(nv.fuse(four_steps), x, y),
        REGISTERED: partial(torch.ops.nvops.elu, x, 1.0),
    }


def _warm(settings: Settings) -> None:
    for call in _calls(settings.device, True).values():
        call()


def _measure(device: torch.device, rounds: int) -> list[Row]:
    without, with_grad = (wall_times(_calls(device, needs), device, rounds, batch=5e-3) for needs in (False, True))
    return [{"route": route, "no_grad": without[route], "grad": with_grad[route]} for route in without]


def print_over_the_mock(rounds: int) -> None:
    os.environ["TRITON_INTERPRET"] = "0"
    with tempfile.TemporaryDirectory() as folder, nv.backend("triton"):
        mock_driver.install(Path(folder))
        print(json.dumps([row | {"is_mocked": True} for row in _measure(torch.device("cpu"), rounds)]))


def jobs(settings: Settings) -> list[Job]:
    if settings.on_triton:
        return [Job("elu", partial(_measure, settings.device, 3 * settings.rounds), partial(_warm, settings))]
    code = "from benchmarks.parts.host import print_over_the_mock; print_over_the_mock(45)"
    return [Job("elu", partial(in_fresh_process, code))] if importlib.util.find_spec("triton") else []
