"""Fine-tunes SmolLM2-135M-Instruct for a few steps in four ways, and compares their loss curves, memory and time.

    pip install transformers matplotlib
    python examples/train_smollm2.py

It downloads the model (270 MB) from the Hugging Face hub. It trains in float32 on the CPU, or under bfloat16 autocast
on the GPU if there is one.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt
import torch
from torch.profiler import ProfilerActivity, profile
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_nvops as nv

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
WARM_UP = 2  # steps that are not timed: they compile and allocate
WAYS = {
    "plain": lambda model: None,
    "patched": nv.patch,
    "recomputing": lambda model: nv.patch(model, recompute=True),
    "checkpointed": lambda model: model.gradient_checkpointing_enable(),  # every layer, with no patch
}


class Result(NamedTuple):
    losses: list[float]
    kept: float  # MB that forward allocates and still holds at its end
    peak: float  # the most MB that forward and backward hold at once, beside weights, gradients and optimizer
    step: float  # the median, in milliseconds


def harbour_log(entries):
    """Made-up text with a pattern to learn."""
    choose = random.Random(0).choice
    ships = ["Heron", "Marigold", "North Star", "Otter", "Petrel", "Saint Brendan"]
    cargoes = ["barley", "coal", "copper", "salt", "timber", "wool"]
    winds = ["a fresh westerly", "a light breeze", "a northerly gale", "thick fog"]
    return " ".join(
        f"The {choose(ships)} {choose(['arrived', 'sailed'])} at {choose(range(1, 13))} o'clock in {choose(winds)}, "
        f"carrying {choose(range(20, 90))} tons of {choose(cargoes)}."
        for _ in range(entries)
    )


def loss_of(model, batch):
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=GPU):
        return model(batch, labels=batch).loss


def megabytes(model, batch):
    """Kept and peak, from the allocator's records."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        loss = loss_of(model, batch)
        with torch.profiler.record_function("backward"):
            loss.backward()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(path := f"{folder}/trace.json")
        events = json.loads(Path(path).read_text())["traceEvents"]
    turn = next(each["ts"] for each in events if each["name"] == "backward")
    changes = [each for each in events if each["name"] == "[memory]" and bool(each["args"]["Device Type"]) == GPU]
    changes.sort(key=lambda each: each["ts"])
    kept = sum(each["args"]["Bytes"] for each in changes if each["ts"] < turn)
    return kept / 1e6, max(accumulate(each["args"]["Bytes"] for each in changes)) / 1e6


def train(name, batches, prepare):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False).to(DEVICE).train()
    prepare(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    losses, times = [], []
    for batch in batches:
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())  # this waits for the GPU
        times.append(time.perf_counter() - start)
    return Result(losses, *megabytes(model, batches[0]), 1e3 * statistics.median(times[WARM_UP:]))


def show(results, path):
    def line(title, cells):
        print(f"{title:18}" + "".join(f"{cell:>16}" for cell in cells))

    line("", results)
    for step, losses in enumerate(zip(*(each.losses for each in results.values()), strict=True), 1):
        line(f"loss at step {step}", [f"{loss:.6f}" for loss in losses])
    for title, field in (("kept, MB", "kept"), ("peak, MB", "peak"), ("a step, ms", "step")):
        plain, *others = (getattr(each, field) for each in results.values())
        line(title, [f"{plain:.0f}", *(f"{each:.0f} ({each / plain - 1:+.0%})" for each in others)])
    for (way, result), style in zip(results.items(), ("o-", "x--", "+:", ".-."), strict=True):
        plt.plot(range(1, len(result.losses) + 1), result.losses, style, label=way)
    plt.gca().set(xlabel="step", ylabel="loss")
    plt.legend()
    plt.savefig(path)
    print(f"\nThe times are from {torch.cuda.get_device_name() if GPU else 'a CPU'}. The curves are in {path}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="on the hub or in a folder")
    parser.add_argument("--steps", type=int, default=20 if GPU else 5)
    parser.add_argument("--batch", type=int, default=8 if GPU else 2)
    parser.add_argument("--tokens", type=int, default=1024 if GPU else 128)
    parser.add_argument("--plot", default="train_smollm2.png")
    options = parser.parse_args()
    if options.steps <= WARM_UP or min(options.batch, options.tokens - 1) < 1:
        parser.error(f"--steps must be above {WARM_UP}, --batch above 0 and --tokens above 1")

    count = options.steps * options.batch * options.tokens
    ids = AutoTokenizer.from_pretrained(options.model)(harbour_log(count // 10 + 1), verbose=False).input_ids
    batches = torch.tensor(ids[:count], device=DEVICE).view(options.steps, options.batch, options.tokens)
    show({way: train(options.model, batches, prepare) for way, prepare in WAYS.items()}, options.plot)


if __name__ == "__main__":
    main()
