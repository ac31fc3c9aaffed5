"""The wall time and the memory of a training step: whole transformers, and losses that hold derivatives."""

from collections.abc import Iterator
from functools import partial

import torch

from ..harness.jobs import Job, Part
from ..harness.settings import MIB, Settings, has
from ..harness.timing import wall_times
from ..reporting.estimates import median, ratio
from ..reporting.tables import NAMES, Row, by_contender, shown, table
from ..reporting.targets import Target
from ..workloads.contenders import expect_close
from ..workloads.models import CONTENDERS, LARGE, TINY, Model, Step, sped_up
from ..workloads.penalties import DEPTH, PENALTIES, WIDTH, penalty_step

_PEERS = ("eager", "compiled", "liger")


def _memory(step: Step) -> Row:
    """What the step adds to the parameters."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = step.forward()
    kept = torch.cuda.memory_allocated() - before
    del result
    step()
    return {"kept": kept / MIB, "peak": (torch.cuda.max_memory_allocated() - before) / MIB}


def _timed(name: str, size: str, steps: dict[str, Step], settings: Settings) -> list[Row]:
    expected = steps["eager"].forward().detach()
    for contender, step in steps.items():
        expect_close(step.forward().detach(), expected, f"the result under {NAMES[contender]}")
    times = wall_times(steps, settings.device, settings.rounds)
    return [
        {"model": name, "size": size, "contender": key, "time": times[key]} | (_memory(step) if settings.on_gpu else {})
        for key, step in steps.items()
    ]


def _steps(model: Model, contenders: list[str], settings: Settings) -> dict[str, Step]:
    plain, inputs = model.build(torch.bfloat16 if settings.on_triton else torch.float32, settings.device)
    return {contender: Step.of(sped_up(plain, contender), inputs, model.autocast) for contender in contenders}


def _warm(model: Model, contender: str, settings: Settings) -> None:
    """Two layers have all the kernels that more would."""
    _steps(model._replace(layers=2), [contender], settings)[contender]()


def _measure(name: str, model: Model, contenders: list[str], settings: Settings) -> list[Row]:
    return _timed(name, str(model), _steps(model, contenders, settings), settings)


def _model_job(name: str, model: Model, settings: Settings) -> Job:
    is_left_out = {"liger": not (settings.on_triton and has("liger_kernel")), "compiled": not settings.compiled}
    contenders = [each for each in CONTENDERS if not is_left_out.get(each)]
    if not settings.on_gpu:  # a rehearsal
        name = f"a tiny {name}"
        model = TINY._replace(kind=model.kind, layers=1, has_loss=model.has_loss)
    warm_ups = [partial(_warm, model, each, settings) for each in contenders if each != "eager"]
    return Job(name, partial(_measure, name, model, contenders, settings), warm_ups, is_slow_to_warm=True)


def _model_jobs(settings: Settings) -> list[Job]:
    if not has("transformers"):
        return []
    names = list(LARGE)[:1] if settings.quick else LARGE
    return [_model_job(name, LARGE[name], settings) for name in names]


def _penalty(name: str, settings: Settings) -> list[Row]:
    on_the_cpu = 8 if settings.is_tiny else 2**12
    points = 2**17 if settings.on_gpu else on_the_cpu
    steps = {contender: penalty_step(name, contender, points, settings.device) for contender in ("eager", "ours")}
    return _timed(name, f"{DEPTH} layers of {WIDTH}, {points:,} points", steps, settings)


def _section(method: str, rows: list[Row]) -> Iterator[str]:
    yield f"{method} Kept is what forward leaves allocated, and the peak is what the step adds to the parameters."
    lines = [
        [
            *(*labels, NAMES[key], f"{median(row['time']).value / 1e3:,.1f}"),
            ratio(row["time"], contenders["eager"]["time"]).with_range(".3f"),
            *(shown(row.get(memory), ",.0f") for memory in ("kept", "peak")),
        ]
        for labels, contenders in by_contender(rows, "model", "size").items()
        for key, row in contenders.items()
    ]
    yield table(["model", "size", "run by", "ms", "over eager", "kept, MiB", "peak, MiB"], lines, labels=3)


def _time_over(rows: list[Row], ours: str, *peers: str) -> dict:
    return {
        f"{name}, {NAMES[peer]}": ratio(contenders[ours]["time"], contenders[peer]["time"])
        for (name,), contenders in by_contender(rows, "model").items()
        for peer in peers
        if peer in contenders
    }


def _model_targets(rows: list[Row]) -> Iterator[Target]:
    yield Target("A patched model's step: time over each peer's", 1, _time_over(rows, "ours", *_PEERS), at_most=True)
    yield Target("With recompute=True: time over that without", 1.03, _time_over(rows, "recompute", "ours"), True)


_MODELS = (
    "Forward and backward with random weights, in bfloat16 on a GPU, without the head unless the loss is named. "
    "torch.compile compiles each layer and the loss, in its default mode. Liger's loss is its cross-entropy: "
    "every contender computes the whole logits."
)
_PENALTIES = (
    "A step in float32 with `nv.nn`'s activation, and with torch's. The PINN solves Burgers' equation with tanh, and "
    "the gradient penalty's critic has SiLU. torch.compile and Liger have no second derivatives."
)
MODEL_PART = Part("Whole models", "cuda", _model_jobs, partial(_section, _MODELS), _model_targets)
PENALTY_PART = Part(
    "Higher derivatives",
    "cuda",
    lambda settings: [Job(name, partial(_penalty, name, settings)) for name in PENALTIES],
    partial(_section, _PENALTIES),
    lambda rows: [Target("Higher derivatives: time over eager's", 1, _time_over(rows, "ours", "eager"), at_most=True)],
)
