"""What the host pays for one call, at a shape that it has seen and at a new one."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_nvops as nv

from ..harness.timing import time_of_each, wall_times
from ..reporting.estimates import median, ratio
from ..reporting.tables import Row, shown, table
from ..reporting.targets import Target
from ..workloads import EVERY_CASE

Times = dict[tuple[str, str], list[float]]  # by route and mode

_ELEMENTS = 256
_WIDTH = 64
_SHAPES_A_ROUND = 32
_FORWARD_MODES = ("no grad", "grad")
_MODES = (*_FORWARD_MODES, "backward")
_NEW_SHAPES = ("gelu_erf", "bias_gelu", "rms_norm")

_FUNCTION = "autograd.Function around kernel[grid](...)"
_CUSTOM_OP = "custom_op around kernel[grid](...)"
# Our route and its peer, with the most that it may take of the peer's time in each mode.
_BOUNDS = {
    ("nv.elu", _FUNCTION): {"no grad": 0.75, "grad": 0.75, "backward": 1},
    ("nv.fuse, four steps", _FUNCTION): {"no grad": 1.5, "grad": 1.5, "backward": 1},
    ("torch.ops.nvops.elu", _CUSTOM_OP): {"no grad": 0.5, "grad": 0.5},
    **{(f"{name}, new shape", f"{name}, repeated shape"): {"no grad": 2, "grad": 2} for name in _NEW_SHAPES},
}
_METHOD = f"""\
**Calls**, in µs, on {_ELEMENTS} float32 elements. The first two columns are forward alone, and the third is
`torch.autograd.grad` of its result. A new shape has a number of rows of {_WIDTH} that no call had before."""


def _four_steps(x: Tensor, y: Tensor) -> Tensor:
    return F.elu(x * 2.0 + 1.0) * y


def _routes(x: Tensor, y: Tensor) -> dict[str, partial]:
    from .host_peers import Elu  # it imports Triton

    return {
        "F.elu": partial(F.elu, x, 1.0),
        "eager, four steps": partial(_four_steps, x, y),
        _FUNCTION: partial(Elu.apply, x, 1.0),
        _CUSTOM_OP: partial(torch.ops.nvops_benchmarks.elu, x, 1.0),
        "nv.elu": partial(nv.elu, x, 1.0),
        "nv.fuse, four steps": partial(nv.fuse(_four_steps), x, y),
        "torch.ops.nvops.elu": partial(torch.ops.nvops.elu, x, 1.0),
    }


def _backward_of(forward: partial) -> Callable[[], object]:
    result = forward()
    inputs = [each for each in forward.args if torch.is_tensor(each)]
    return partial(torch.autograd.grad, result, inputs, torch.ones_like(result), retain_graph=True)


def _repeated_calls(device: torch.device, rounds: int) -> Times:
    calls = {}
    for mode in _FORWARD_MODES:
        x, y = (torch.randn(_ELEMENTS, device=device, requires_grad=mode == "grad") for _ in range(2))
        for route, forward in _routes(x, y).items():
            calls[route, mode] = forward
            if mode == "grad":
                calls[route, "backward"] = _backward_of(forward)
    return wall_times(calls, device, rounds, batch=5e3)


def _new_shapes(device: torch.device, rounds: int) -> Times:
    """Each round calls with new shapes, and then with the same again."""
    times = defaultdict(list)
    unseen_row_counts = itertools.count(2)
    for name, mode in itertools.product(_NEW_SHAPES, _FORWARD_MODES):
        case = EVERY_CASE[name]
        empty = partial(torch.empty, device=device, requires_grad=mode == "grad")
        for _ in range(rounds + 1):
            row_counts = itertools.islice(unseen_row_counts, _SHAPES_A_ROUND)
            calls = [partial(case.ours, *map(empty, case.shapes((rows, _WIDTH)))) for rows in row_counts]
            for kind in ("new", "repeated"):
                make_next_call = partial(next, map(operator.call, calls))
                times[f"{name}, {kind} shape", mode].append(time_of_each(make_next_call, len(calls), device))
    return {key: samples[1:] for key, samples in times.items()}  # the first round compiles


def measure(device: torch.device, rounds: int) -> list[Row]:
    rows: dict[str, Row] = {}
    for (route, mode), samples in (_repeated_calls(device, rounds) | _new_shapes(device, rounds)).items():
        rows.setdefault(route, {"route": route})[mode] = samples
    return list(rows.values())


def section(rows: list[Row]) -> Iterator[str]:
    def cell(row: Row, mode: str) -> str:
        return shown(median(row[mode]) if mode in row else None, ",.1f")

    yield _METHOD
    yield table(["route", *_MODES], [[f"`{row['route']}`", *(cell(row, mode) for mode in _MODES)] for row in rows])


def targets(rows: list[Row]) -> Iterator[Target]:
    routes = {row["route"]: row for row in rows}
    for (ours, peer), bounds in _BOUNDS.items():
        peers_name = peer.partition(" around")[0]
        for mode, bound in bounds.items():
            figures = {mode: ratio(routes[ours][mode], routes[peer][mode])} if mode in routes.get(ours, ()) else {}
            yield Target(f"Host time, {mode}: `{ours}` over `{peers_name}`", bound, figures, at_most=True)
