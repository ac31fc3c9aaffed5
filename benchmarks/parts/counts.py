"""The bytes that a training step moves and keeps, counted with no GPU. Nothing here is timed."""

import dataclasses
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from ..harness.jobs import Job, Part
from ..harness.settings import CPU, Settings, has
from ..kernels.counting import count
from ..reporting.estimates import exact
from ..reporting.tables import NAMES, Row, by_contender, table
from ..reporting.targets import Target
from ..workloads import EVERY_CASE
from ..workloads.cases import Case, Data
from ..workloads.contenders import implementation, kept_for_backward, train
from ..workloads.images import IMAGE_MODELS
from ..workloads.models import CONTENDERS, SMALL, TINY, Step, sped_up
from ..workloads.penalties import DEPTH, PENALTIES, WIDTH, penalty_step
from ..workloads.rows import ROWS

_ROWS = 4096
_COLUMNS = 1024
_POINTS = 4096
_MB = 1e6
_MODELS = SMALL | IMAGE_MODELS
_EXPRESSIONS = ("relu", "gelu_erf", "swiglu", "bias_gelu", "chain", *(case.name for case in ROWS))


class Bounds(NamedTuple):
    contender: str
    figure: str
    by_model: dict[str, float]


# The least cut from eager's bytes.
_CUTS = (
    Bounds("ours", "moved", {"Llama": 0.7, "Qwen3": 0.75, "Gemma 3": 0.81, "GPT-2": 0.7, "gpt-oss": 0.5}),
    Bounds("ours", "moved", {"Phi-3": 0.66, "OLMo 2": 0.76, "DiT": 0.38, "Llama with LoRA": 0.5}),
    Bounds("recompute", "moved", {"Llama": 0.63}),
    Bounds("recompute", "kept", {"Llama": 0.5, "Qwen3": 0.5, "Gemma 3": 0.6, "GPT-2": 0.55, "DiT": 0.2}),
    Bounds("recompute", "kept", {"VAE": 0.45, "UNet": 0.35}),
    Bounds("recompute", "kept", {"EfficientNet-B0": 0.35, "ConvNeXt-Atto": 0.33, "ViT-Tiny": 0.3}),
)
# The most MB.
_CEILINGS = (
    Bounds("ours", "moved", {"Llama with its loss": 127, "Gemma 2 with its loss": 277}),
    Bounds("ours", "peak", {"Llama with its loss": 56, "Gemma 2 with its loss": 89}),
    Bounds(
        "ours", "moved", {"Llama under autocast": 173, "Llama with LoRA": 151, "Llama with LoRA under autocast": 118}
    ),
    Bounds(
        "ours", "kept", {"Llama under autocast": 34.9, "Llama with LoRA": 27, "Llama with LoRA under autocast": 20.1}
    ),
)
_METHOD = """\
These are counts, not timings. A step is forward and then backward, on CPU tensors, with Triton's launches skipped.

- **Moved** is each kernel's inputs and outputs, once each, outside matrix products, attention, convolutions and
  embeddings. No cache is modelled. **Launches** counts those kernels.
- **Kept** is what forward allocates and still holds at its end. The **peak** includes the parameters' gradients,
  but not the scratch that a product takes on the CPU.
- Torch's operators are counted as the CPU runs them. torch.compile's are the Triton kernels that Inductor writes for
  these tensors, layer by layer and for the loss; on a GPU it may fuse some more. Gemma 2's cap on its logits is in
  neither, and stays eager.
- Liger's loss is its cross-entropy: every contender computes the whole logits. Its loss that is fused with the last
  Linear keeps less, and returns no logits.
- Partial sums count in full for us, as launched to fill an H100. Liger's and Inductor's are those for one processor,
  which favours them on models this small."""
_KINDS = {
    "model": (
        f"Transformers of {SMALL['Llama']}, with no dropout, in MB. Unless its name says otherwise, each is in "
        f"bfloat16 and has no head. A loss is over {SMALL['Llama with its loss'].vocabulary:,} words."
    ),
    "image model": "Image models in bfloat16, on two or four images of 32 to 64 pixels a side, in MB.",
    "penalty": f"Losses that hold derivatives, in float32, on {DEPTH} layers of {WIDTH} and {_POINTS:,} points.",
    "expression": (
        f"Expressions in bfloat16, in bytes for each of {_ROWS * _COLUMNS:,} elements. Rows have {_COLUMNS:,}, and "
        "RoPE turns two such tensors. Here kept is what autograd saves, inputs included."
    ),
}


def _counted(kind: str, name: str, contender: str, step: Step) -> Row:
    return {"kind": kind, "name": name, "contender": contender} | count(step.forward, step)._asdict()


def _available(peers: Iterable[str], settings: Settings) -> list[str]:
    is_wanted = {"compiled": not settings.quick, "liger": has("liger_kernel")}
    return [peer for peer in peers if is_wanted[peer]]


def _model(name: str, settings: Settings) -> list[Row]:
    model = TINY._replace(layers=1) if settings.is_tiny else _MODELS[name]
    kind = "image model" if name in IMAGE_MODELS else "model"
    plain, inputs = model.build(torch.bfloat16, CPU)
    return [
        _counted(kind, name, contender, Step.of(sped_up(plain, contender), inputs, model.autocast))
        for contender in ("eager", *_available(model.peers, settings), "ours", "recompute")
    ]


def _penalty(name: str) -> list[Row]:
    return [_counted("penalty", name, key, penalty_step(name, key, _POINTS, CPU)) for key in ("eager", "ours")]


def _counted_expression(case: Case, contender: str, data: Data) -> Row:
    function = implementation(case, contender)
    saved = {}

    def forward() -> None:
        with kept_for_backward() as sizes:
            function(*data.inputs)
        saved["kept"] = sum(sizes.values())

    counts = count(forward, partial(train, function, data))
    return {"kind": "expression", "name": case.name, "contender": contender} | counts._asdict() | saved


def _expression(name: str, settings: Settings) -> list[Row]:
    case = dataclasses.replace(EVERY_CASE[name], columns=_COLUMNS)
    data = case.data(_ROWS * _COLUMNS * torch.bfloat16.itemsize, torch.bfloat16, CPU)
    peers = _available(("compiled", "liger") if case.liger else ("compiled",), settings)
    return [_counted_expression(case, contender, data) for contender in ("eager", *peers, "ours")]


def _jobs(settings: Settings) -> list[Job]:
    if not has("triton"):
        return []
    models = [name for name, model in _MODELS.items() if all(map(has, model.packages))]
    jobs = [Job(name, partial(_model, name, settings)) for name in (models[:1] if settings.quick else models)]
    if not settings.is_tiny:
        jobs += [Job(name, partial(_penalty, name)) for name in PENALTIES]
    return jobs + [Job(name, partial(_expression, name, settings)) for name in _EXPRESSIONS if name in settings.cases]


def _cell(kind: str, figure: str, row: Row | None, eager: Row) -> str:
    if row is None:
        return ""
    if figure == "launches":
        return str(row[figure])
    if kind == "expression":
        return f"{row[figure] / (_ROWS * _COLUMNS):.2f}"
    change = "" if row is eager else f" ({row[figure] / eager[figure] - 1:+.0%})"
    return f"{row[figure] / _MB:.1f}{change}"


def _section(rows: list[Row]) -> Iterator[str]:
    yield _METHOD
    for kind, introduction in _KINDS.items():
        groups = by_contender((row for row in rows if row["kind"] == kind), "name")
        if not groups:
            continue
        yield introduction
        contenders = [key for key in CONTENDERS if any(key in own for own in groups.values())]
        figures = ("moved", "kept", "launches") if kind == "expression" else ("moved", "kept", "peak", "launches")
        for figure in figures:
            lines = [
                [name, *(_cell(kind, figure, own.get(key), own["eager"]) for key in contenders)]
                for (name,), own in groups.items()
            ]
            yield table([f"**{figure}**", *map(NAMES.get, contenders)], lines)


def _targets(rows: list[Row]) -> Iterator[Target]:
    models = {name: own for (name,), own in by_contender(rows, "name").items() if name in _MODELS}

    def over_eager(name: str, contender: str, figure: str) -> float:
        return models[name][contender][figure] / models[name]["eager"][figure]

    for contender, figure, least_cuts in _CUTS:
        for name, least in least_cuts.items():
            cut = {"counted": exact(1 - over_eager(name, contender, figure))} if name in models else {}
            yield Target(f"{name} under {NAMES[contender]}: cut in the bytes {figure}", least, cut)
    for contender, figure, ceilings in _CEILINGS:
        for name, most in ceilings.items():
            size = {"counted": exact(models[name][contender][figure] / _MB)} if name in models else {}
            yield Target(f"{name}, patched: {figure}, MB", most, size, at_most=True)
    shares = {name: exact(over_eager(name, "ours", "moved")) for name in models}
    yield Target("Any patched model: bytes moved over eager's", 1, shares, at_most=True)


PART = Part("Bytes moved and kept", "cpu", _jobs, _section, _targets)
