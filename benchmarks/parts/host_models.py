"""What the host pays for a patched model's step. The models are so small that the device always waits."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..harness.settings import has
from ..harness.timing import Call, time_of_each, wall_times
from ..reporting.estimates import median, ratio
from ..reporting.tables import Row, grouped, table
from ..reporting.targets import Target
from ..workloads.models import Heads, Model, Step, sped_up

LLAMA = Model("llama", layers=8, width=32, feed_forward=64, heads=Heads(2, 2, 16), vocabulary=64, tokens=(2, 4))
MODELS = {
    "Llama": LLAMA,
    "Qwen3": LLAMA._replace(kind="qwen3"),
    "Gemma 3": LLAMA._replace(kind="gemma3_text"),
    "GPT-2": LLAMA._replace(kind="gpt2"),
}


class Comparison(NamedTuple):
    heading: str
    claim: str
    bound: float


COMPARISONS = {
    "training": Comparison("training", "a patched model's training step over eager's", 1.2),
    "recompute": Comparison("with recompute", "the same with recompute=True", 1.35),
    "lora": Comparison("with LoRA", "the same with LoRA on every Linear, and checkpointing", 1.2),
    "no grad": Comparison("no grad", "its forward under no_grad", 1.4),
    "new length": Comparison("new length", "a step at a new length over a repeated one", 1.3),
}
_METHOD = f"""\
**Models** of {LLAMA}, in float32. Each cell is the patched model's time over the plain one's, which is in brackets in
ms. LoRA is on every Linear, with checkpointing. The last column is a patched training step at a length that no step
had before, over the same step again."""


def _with_lora_and_checkpoints(model: Model, device: torch.device) -> tuple[nn.Module, dict[str, Tensor]]:
    plain, inputs = model._replace(has_lora=True).build(torch.float32, device)
    plain.gradient_checkpointing_enable({"use_reentrant": False})
    return plain, inputs


def _pairs(model: Model, device: torch.device) -> dict[str, tuple[Call, Call]]:
    """Our call and eager's, by comparison."""
    plain, inputs = model.build(torch.float32, device)
    eager = Step.of(plain, inputs)
    patched = Step.of(sped_up(plain, "ours"), inputs)
    pairs = {
        "training": (patched, eager),
        "recompute": (Step.of(sped_up(plain, "recompute"), inputs), eager),
        "no grad": (torch.no_grad()(patched.forward), torch.no_grad()(eager.forward)),
    }
    if has("peft"):
        plain, inputs = _with_lora_and_checkpoints(model, device)
        pairs["lora"] = Step.of(sped_up(plain, "ours"), inputs), Step.of(plain, inputs)
    return pairs


def step_at(length: int, model: nn.Module, device: torch.device, batch: int = 1) -> Step:
    """Its incoming gradient is made here, so that the first call does no more than the second."""
    step = Step.of(model, {"input_ids": torch.ones(batch, length, dtype=torch.int64, device=device)})
    step.grad = torch.ones(batch, length, model.config.hidden_size, device=device)
    return step


def _new_lengths(model: Model, device: torch.device, rounds: int) -> Row:
    plain, _ = model.build(torch.float32, device)
    patched = sped_up(plain, "ours")
    batch, usual_length = model.tokens
    step_at(usual_length, patched, device, batch)()
    times: Row = {"ours": [], "peer": []}
    for length in range(usual_length + 1, usual_length + 1 + rounds):
        step = step_at(length, patched, device, batch)
        times["ours"].append(time_of_each(step, 1, device))
        step()  # a cache may take two calls to fill
        times["peer"].append(time_of_each(step, 1, device))
    return times


def measure(device: torch.device, name: str, rounds: int) -> list[Row]:
    calls = {}
    for comparison, (ours, eager) in _pairs(MODELS[name], device).items():
        calls[comparison, "ours"] = ours
        calls[comparison, "peer"] = eager
    times = wall_times(calls, device, rounds, batch=2e4)

    by_comparison: dict[str, Row] = {}
    for (comparison, side), samples in times.items():
        by_comparison.setdefault(comparison, {})[side] = samples
    by_comparison["new length"] = _new_lengths(MODELS[name], device, rounds)
    return [{"model": name, "comparison": comparison} | own for comparison, own in by_comparison.items()]


def _cell(row: Row) -> str:
    return f"{ratio(row['ours'], row['peer']):.2f} ({median(row['peer']).value / 1e3:.1f})"


def section(rows: list[Row]) -> Iterator[str]:
    lines = []
    for (name,), own in grouped(rows, "model").items():
        cells = {row["comparison"]: _cell(row) for row in own}
        lines.append([name, *(cells.get(comparison, "") for comparison in COMPARISONS)])
    yield _METHOD
    yield table(["model", *(each.heading for each in COMPARISONS.values())], lines)


def targets(rows: list[Row]) -> Iterator[Target]:
    for name, comparison in COMPARISONS.items():
        figures = {row["model"]: ratio(row["ours"], row["peer"]) for row in rows if row["comparison"] == name}
        yield Target(f"Host time, {comparison.claim}", comparison.bound, figures, at_most=True)
