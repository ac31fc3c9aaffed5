"""The bytes that a training step moves and keeps, counted with no GPU. Nothing here is timed."""

import dataclasses
from collections.abc import Iterator
from functools import partial

import torch

from ..harness.jobs import Job, Part
from ..harness.settings import CPU, Settings, has
from ..kernels.counting import count
from ..reporting.estimates import exact
from ..reporting.tables import NAMES, Row, by_contender, table
from ..reporting.targets import Target
from ..workloads import EVERY_CASE
from ..workloads.contenders import implementation, kept_for_backward, train
from ..workloads.models import CONTENDERS, SMALL, TINY, Step, sped_up
from ..workloads.penalties import DEPTH, PENALTIES, WIDTH, penalty_step
from ..workloads.rows import ROWS

_ROWS, _COLUMNS, _POINTS = 4096, 1024, 4096
_EXPRESSIONS = ("relu", "gelu_erf", "swiglu", "bias_gelu", "chain", *(case.name for case in ROWS))
# The least cut from eager's bytes: moved by a patched model, and kept by one that recomputes.
_MOVED = {
    "Llama": 0.7,
    "Qwen3": 0.75,
    "Gemma 3": 0.81,
    "GPT-2": 0.7,
    "gpt-oss": 0.5,
    "Llama with LoRA": 0.5,
    "DiT": 0.38,
}
_KEPT = {"Llama": 0.5, "Qwen3": 0.5, "Gemma 3": 0.6, "GPT-2": 0.55, "DiT": 0.2}
_METHOD = """\
These are counts, not timings. A step is forward and then backward, on CPU tensors, with Triton's launches skipped.

- **Moved** is each kernel's inputs and outputs, once each, outside matrix products, attention, convolutions and
  embeddings. No cache is modelled. **Launches** counts those kernels.
- **Kept** is what forward allocates and still holds at its end. The **peak** includes the parameters' gradients,
  but not the scratch that a product takes on the CPU.
- Torch's operators are counted as the CPU runs them. torch.compile's are the Triton kernels that Inductor writes for
  these tensors, layer by layer; on a GPU it may fuse some more.
- Partial sums count in full for us, as launched to fill an H100. Liger's and Inductor's are those for one processor,
  which favours them on models this small."""
_KINDS = {
    "model": f"Models in bfloat16, of {SMALL['Llama']}, with no head, loss or dropout, in MB.",
    "penalty": f"Losses that hold derivatives, in float32, on {DEPTH} layers of {WIDTH} and {_POINTS:,} points.",
    "expression": (
        f"Expressions in bfloat16, in bytes for each of {_ROWS * _COLUMNS:,} elements. Rows have {_COLUMNS:,}, and "
        "RoPE turns two such tensors. Here kept is what autograd saves, inputs included."
    ),
}


def _counted(kind: str, name: str, contender: str, step: Step) -> Row:
    return {"kind": kind, "name": name, "contender": contender} | count(step.forward, step)._asdict()


def _peers(has_liger: bool, settings: Settings) -> list[str]:
    return [*["compiled"] * (not settings.quick), *["liger"] * (has_liger and has("liger_kernel"))]


def _model(name: str, settings: Settings) -> list[Row]:
    model = TINY._replace(layers=1) if settings.is_tiny else SMALL[name]
    plain, inputs = model.build(torch.bfloat16, CPU)
    contenders = ["eager", *_peers(model.is_in_liger, settings), "ours", "recompute"]
    return [_counted("model", name, key, Step.of(sped_up(plain, key), inputs)) for key in contenders]


def _penalty(name: str) -> list[Row]:
    return [_counted("penalty", name, key, penalty_step(name, key, _POINTS, CPU)) for key in ("eager", "ours")]


def _expression(name: str, settings: Settings) -> list[Row]:
    case, rows = dataclasses.replace(EVERY_CASE[name], columns=_COLUMNS), []
    data = case.data(2 * _ROWS * _COLUMNS, torch.bfloat16, CPU)
    for contender in ("eager", *_peers(case.liger is not None, settings), "ours"):
        function, saved = implementation(case, contender), {}

        def forward(function=function, saved=saved) -> None:
            with kept_for_backward() as sizes:
                function(*data.inputs)
            saved.update(kept=sum(sizes.values()))

        counts = count(forward, partial(train, function, data))._asdict() | saved
        rows.append({"kind": "expression", "name": name, "contender": contender} | counts)
    return rows


def _jobs(settings: Settings) -> list[Job]:
    models = [name for name, model in SMALL.items() if all(map(has, model.packages))][: 1 if settings.quick else None]
    jobs = [Job(name, partial(_model, name, settings)) for name in models]
    jobs += [Job(name, partial(_penalty, name)) for name in PENALTIES if not settings.is_tiny]
    jobs += [Job(name, partial(_expression, name, settings)) for name in _EXPRESSIONS if name in settings.cases]
    return jobs if has("triton") else []


def _cell(kind: str, figure: str, row: Row, eager: Row) -> str:
    if figure == "launches":
        return str(row[figure])
    if kind == "expression":
        return f"{row[figure] / (_ROWS * _COLUMNS):.2f}"
    return f"{row[figure] / 1e6:.1f}" + ("" if row is eager else f" ({row[figure] / eager[figure] - 1:+.0%})")


def _section(rows: list[Row]) -> Iterator[str]:
    yield _METHOD
    for kind, text in _KINDS.items():
        if groups := by_contender((row for row in rows if row["kind"] == kind), "name"):
            yield text
            keys = [key for key in CONTENDERS if any(key in each for each in groups.values())]
            for figure in ("moved", "kept", *["peak"] * (kind != "expression"), "launches"):
                lines = [
                    [name, *(_cell(kind, figure, own[key], own["eager"]) if key in own else "" for key in keys)]
                    for (name,), own in groups.items()
                ]
                yield table([f"**{figure}**", *map(NAMES.get, keys)], lines)


def _targets(rows: list[Row]) -> Iterator[Target]:
    models = by_contender((row for row in rows if row["kind"] == "model"), "name")
    for figure, key, bounds in (
        ("moved", "ours", _MOVED),
        ("moved", "recompute", {"Llama": 0.63}),
        ("kept", "recompute", _KEPT),
    ):
        for name, bound in bounds.items():
            own = models.get((name,))
            figures = {"counted": exact(1 - own[key][figure] / own["eager"][figure])} if own else {}
            yield Target(f"{name} under {NAMES[key]}: cut in the bytes {figure}", bound, figures)


PART = Part("Bytes moved and kept", "cpu", _jobs, _section, _targets)
