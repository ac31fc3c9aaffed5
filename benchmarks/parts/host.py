"""What the host pays for a call, for a shape that is new, and for a patched model, while the device always waits."""

import itertools
import json
import operator
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F

import torch_nvops as nv

from ..harness.jobs import Job, Part
from ..harness.settings import CPU, Settings, has
from ..harness.timing import time_of_each, wall_times
from ..kernels import mock_driver
from ..reporting.estimates import median, ratio
from ..reporting.tables import Row, table
from ..reporting.targets import Target
from ..workloads import EVERY_CASE
from ..workloads.models import TINY, Step, sped_up
from .startup import in_fresh_process

Times = dict[tuple[str, str], list[float]]  # by route and mode
_ELEMENTS, _WIDTH, _SHAPES_A_ROUND = 256, 64, 32
_MODES = ("no grad", "grad")
_FUNCTION, _CUSTOM_OP = "autograd.Function around kernel[grid](...)", "custom_op around kernel[grid](...)"
_NEW_SHAPES = ("gelu_erf", "bias_gelu", "rms_norm")
# Our route, its peer, and the most that it may take of the peer's time in each mode.
_TARGETS = (
    ("nv.elu", _FUNCTION, 0.75, 0.75),
    ("nv.fuse, four steps", _FUNCTION, 1.5, 1.5),
    ("torch.ops.nvops.elu", _CUSTOM_OP, 0.5, 0.5),
    *((f"{name}, new shape", f"{name}, repeated shape", 2, 2) for name in _NEW_SHAPES),
    ("Llama, patched", "Llama", 1.25, 1.15),
)
_METHOD = f"""\
Time in µs, among many calls in a row. A call is forward only, on {_ELEMENTS} float32 elements. A new shape has a
number of rows of {_WIDTH} that no call had before. The Llama has {TINY}, and with grad it runs backward too."""
_MOCKED = """\
With no GPU, Triton's launcher calls a mock of the driver, so the driver's own time is left out. Torch's operators
compute on the CPU, on one thread, and the clock is the process's CPU time."""


def _four_steps(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return F.elu(x * 2.0 + 1.0) * y


def _routes(device: torch.device, rounds: int) -> Times:
    from .host_peers import Elu  # it imports Triton

    calls = {}
    for mode in _MODES:
        x, y = (torch.randn(_ELEMENTS, device=device, requires_grad=mode == "grad") for _ in range(2))
        calls |= {
            ("F.elu", mode): partial(F.elu, x, 1.0),
            ("eager, four steps", mode): partial(_four_steps, x, y),
            (_FUNCTION, mode): partial(Elu.apply, x, 1.0),
            (_CUSTOM_OP, mode): partial(torch.ops.nvops_benchmarks.elu, x, 1.0),
            ("nv.elu", mode): partial(nv.elu, x, 1.0),
            ("nv.fuse, four steps", mode): partial(nv.fuse(_four_steps), x, y),
            ("torch.ops.nvops.elu", mode): partial(torch.ops.nvops.elu, x, 1.0),
        }
    return wall_times(calls, device, rounds, batch=5e3)


def _new_shapes(device: torch.device, rounds: int) -> Times:
    """Each round calls with new shapes, and then with the same again. The first round compiles."""
    times, unseen_rows = defaultdict(list), itertools.count(2)
    for name, mode in itertools.product(_NEW_SHAPES, _MODES):
        case, place = EVERY_CASE[name], {"device": device, "requires_grad": mode == "grad"}
        for _ in range(rounds + 1):
            shapes = [case.shapes((rows, _WIDTH)) for rows in itertools.islice(unseen_rows, _SHAPES_A_ROUND)]
            calls = [partial(case.ours, *(torch.empty(shape, **place) for shape in each)) for each in shapes]
            for kind in ("new", "repeated"):
                each = time_of_each(partial(next, map(operator.call, calls)), len(calls), device)
                times[f"{name}, {kind} shape", mode].append(each)
    return {key: samples[1:] for key, samples in times.items()}


def _llama(device: torch.device, rounds: int) -> Times:
    plain, inputs = TINY.build(torch.float32, device)
    calls = {}
    for route, model in (("Llama", plain), ("Llama, patched", sped_up(plain, "ours"))):
        step = Step.of(model, inputs)
        calls |= {(route, "no grad"): torch.no_grad()(step.forward), (route, "grad"): step}
    return wall_times(calls, device, rounds, batch=2e4)


def measure(device: torch.device, rounds: int) -> list[Row]:
    times = (
        _routes(device, rounds) | _new_shapes(device, rounds) | (_llama(device, rounds) if has("transformers") else {})
    )
    routes = dict.fromkeys(route for route, _ in times)
    return [{"route": route} | {mode: times[route, mode] for mode in _MODES} for route in routes]


def print_over_the_mock(rounds: int) -> None:
    os.environ |= {"TRITON_INTERPRET": "0", "NVOPS_BACKEND": "triton"}  # `nv.backend` would add a cost of its own
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # no kernel runs, so torch's operators read whatever was in memory
    with tempfile.TemporaryDirectory() as folder:
        mock_driver.install(Path(folder))
        print(json.dumps([row | {"is_mocked": True} for row in measure(CPU, rounds)]))


def _jobs(settings: Settings) -> list[Job]:
    rounds = 15 if settings.quick else 45
    if settings.on_gpu:
        return [Job("calls", partial(measure, settings.device, rounds), partial(measure, settings.device, 1))]
    code = f"from benchmarks.parts.host import print_over_the_mock; print_over_the_mock({rounds})"
    return [Job("calls", partial(in_fresh_process, code))] if has("triton") else []


def _section(rows: list[Row]) -> Iterator[str]:
    yield f"{_METHOD}\n{_MOCKED}" if rows[0].get("is_mocked") else _METHOD
    yield table(["route", *_MODES], ([f"`{r['route']}`", *(f"{median(r[m]):,.1f}" for m in _MODES)] for r in rows))


def _targets(rows: list[Row]) -> Iterator[Target]:
    routes = {row["route"]: row for row in rows}
    for ours, peer, *bounds in _TARGETS:
        for mode, bound in zip(_MODES, bounds, strict=True):
            figures = {mode: ratio(routes[ours][mode], routes[peer][mode])} if ours in routes else {}
            yield Target(f"Host time, {mode}: `{ours}` over `{peer.split(' around')[0]}`", bound, figures, at_most=True)


PART = Part("Host cost", "any", _jobs, _section, _targets)
