"""What a forward call costs on the host, on a tensor so small that the device always waits."""

from functools import partial

import torch
import torch.nn.functional as F

import torch_nvops as nv

from .jobs import Job, Row
from .settings import Settings
from .timing import Call, wall_times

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


def _measure(settings: Settings) -> list[Row]:
    without, with_grad = (
        wall_times(_calls(settings.device, needs_grad), settings.device, 3 * settings.rounds, batch=5e-3)
        for needs_grad in (False, True)
    )
    return [{"route": route, "no_grad": without[route], "grad": with_grad[route]} for route in without]


def jobs(settings: Settings) -> list[Job]:
    return [Job("elu", partial(_measure, settings), partial(_warm, settings))] if settings.on_triton else []
