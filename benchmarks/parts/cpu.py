"""The eager back end beside PyTorch on the CPU."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

import torch_nvops as nv

from ..harness.jobs import Job, Part
from ..harness.settings import CPU, Settings, has, name_of
from ..harness.timing import Call, wall_times
from ..reporting.estimates import Estimate, geometric_mean, median, ratios
from ..reporting.tables import Row, grouped, table
from ..reporting.targets import Target
from ..workloads import EVERY_CASE
from ..workloads.cases import FILLS, FUSED, OPERATORS, Case
from ..workloads.contenders import check, expect_close, train
from ..workloads.models import SMALL, TINY, Step, sped_up
from ..workloads.rows import ROWS

_ELEMENTS = 2**21
_FORWARD_ELEMENTS = 2**24
_NEW_TOKENS = 16
_PIECEWISE_LINEAR = ("ReLU", "ReLU6", "LeakyReLU", "Hardtanh")
_DROP_INS = tuple(name for name in nv.nn.__all__ if hasattr(torch.nn, name))
_KINDS = {
    "drop-in": f"`nv.nn` beside `torch.nn`: forward and backward on {_ELEMENTS:,} elements.",
    "fused": f"Fused expressions beside the same code unfused: forward and backward on {_ELEMENTS:,} elements.",
    "model": f"A patched model beside the plain one, of {SMALL['Llama']}. `generate` adds {_NEW_TOKENS} to 16 of them.",
    "forward": f"Forward alone, with no gradient, on {_FORWARD_ELEMENTS:,} elements: much of it is page faults.",
}


def _with_weight_as_input(module: torch.nn.Module) -> Callable[..., torch.Tensor]:
    """So that the weight gets its gradient too."""
    return lambda x, weight: torch.func.functional_call(module, {"weight": weight}, x)


def _drop_in(name: str, dtype: torch.dtype) -> Case:
    ours, torchs = (getattr(layers, name)().to(dtype) for layers in (nv.nn, torch.nn))
    if name == "PReLU":
        return Case(name, _with_weight_as_input(ours), _with_weight_as_input(torchs), shapes=lambda own: [own, (1,)])
    if name == "GLU":  # it halves its input
        return Case(name, ours, torchs, shapes=lambda own: [(own[0], 2 * own[1])])
    return Case(name, ours, torchs)


def _row(kind: str, name: str, dtype: torch.dtype, calls: dict[str, Call], rounds: int) -> Row:
    with nv.backend("eager"):
        return {"kind": kind, "case": name, "dtype": name_of(dtype)} | wall_times(calls, CPU, rounds, batch=1e4)


def _case(kind: str, case: Case, dtype: torch.dtype, settings: Settings) -> list[Row]:
    data = case.data(2**18 * dtype.itemsize, dtype, CPU)
    with nv.backend("eager"):
        check(case, case.ours, data)
    if not settings.is_tiny:
        data = case.data((_FORWARD_ELEMENTS if kind == "forward" else _ELEMENTS) * dtype.itemsize, dtype, CPU)
    functions = {"ours": case.ours, "eager": case.eager}
    if kind == "forward":
        calls = {key: partial(function, data.inputs[0].detach()) for key, function in functions.items()}
    else:
        calls = {key: partial(train, function, data) for key, function in functions.items()}
    return [_row(kind, case.name, dtype, calls, settings.rounds * (1 if kind == "forward" else 3))]


def _model(name: str, dtype: torch.dtype, settings: Settings) -> list[Row]:
    model = TINY._replace(kind=SMALL[name].kind, layers=1) if settings.is_tiny else SMALL[name]
    plain, inputs = model.build(dtype, CPU, with_head=True)
    models = {"ours": sped_up(plain, "ours"), "eager": plain}
    steps = {key: Step.of(each, inputs) for key, each in models.items()}
    expect_close(*(step.forward().detach() for step in steps.values()), "the patched model's result")
    prompt = inputs["input_ids"][:, :16]
    options = {"attention_mask": torch.ones_like(prompt), "do_sample": False, "use_cache": True}
    options |= {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS}
    generate = {key: partial(each.generate, prompt, **options) for key, each in models.items()}
    rows = [_row("model", f"{name}, training step", dtype, steps, 2 * settings.rounds)]
    for each in models.values():
        each.eval()
    return [*rows, _row("model", f"{name}, generate", dtype, generate, 2 * settings.rounds)]


def _jobs(settings: Settings) -> list[Job]:
    def of_cases(kind: str, cases: Sequence[Case], dtype: torch.dtype) -> list[Job]:
        return [Job(f"{case.name} {name_of(dtype)}", partial(_case, kind, case, dtype, settings)) for case in cases]

    def chosen(*cases: Case) -> list[Case]:
        return [EVERY_CASE[name] for name in settings.chosen(cases)]

    settings = dataclasses.replace(settings, rounds=min(settings.rounds, 5))
    models = ["Llama"] if settings.quick else ["Llama", "GPT-2"]
    jobs = []
    for dtype in settings.dtypes:
        jobs += of_cases("drop-in", [_drop_in(name, dtype) for name in _DROP_INS], dtype)
        jobs += of_cases("fused", chosen(*FUSED, *ROWS), dtype)
        if has("transformers"):
            jobs += [Job(f"{name} {name_of(dtype)}", partial(_model, name, dtype, settings)) for name in models]
    return jobs + of_cases("forward", chosen(EVERY_CASE["chain"], *OPERATORS, *FILLS), torch.float32)


def _ratios(row: Row) -> list[float]:
    return ratios(row["ours"], row["eager"])


def _section(rows: list[Row]) -> Iterator[str]:
    yield "Our time over PyTorch's, and in brackets PyTorch's in ms. Below 1, we are faster."
    yield "The two take turns. On one thread the clock is the process's CPU time, and on several it is wall time."
    for (kind,), own in grouped(rows, "kind").items():
        dtypes = [dtype for (dtype,) in grouped(own, "dtype")]
        lines = []
        for (name,), both in grouped(own, "case").items():
            cells = {r["dtype"]: f"{median(_ratios(r)):.2f} ({median(r['eager']).value / 1e3:.1f})" for r in both}
            lines.append([name, *(cells.get(dtype, "") for dtype in dtypes)])
        yield _KINDS[kind]
        yield table(["case", *dtypes], lines)


def _targets(rows: list[Row]) -> Iterator[Target]:
    def among(kind: str, names: Sequence[str] = ()) -> list[Row]:
        return [row for row in rows if row["kind"] == kind and (not names or row["case"] in names)]

    def each(own: list[Row]) -> dict[str, Estimate]:
        return {f"{row['case']}, {row['dtype']}": median(_ratios(row)) for row in own}

    def mean(own: list[Row]) -> dict[str, Estimate]:
        by_dtype = grouped(own, "dtype").items()
        return {f"{len(some)} in {dtype}": geometric_mean(map(_ratios, some)) for (dtype,), some in by_dtype}

    for what, bound, figures in (
        (", ".join(_PIECEWISE_LINEAR), 1.3, each(among("drop-in", _PIECEWISE_LINEAR))),
        ("any drop-in", 3, each(among("drop-in"))),
        ("drop-ins, geometric mean", 1.6, mean(among("drop-in"))),
        ("fused expressions, geometric mean", 1, mean(among("fused"))),
        ("a patched model", 1.1, each(among("model"))),
        ("forward alone, the five-step chain", 0.5, each(among("forward", ["chain"]))),
        ("forward alone, operators, geometric mean", 1.25, mean(among("forward", [c.name for c in OPERATORS]))),
        ("random fills", 3, each(among("forward", [case.name for case in FILLS if case.random]))),
    ):
        yield Target(f"CPU, {what}: time over PyTorch's", bound, figures, at_most=True)


PART = Part("On the CPU", "cpu", _jobs, _section, _targets)
