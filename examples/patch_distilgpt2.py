"""Fine-tunes distilgpt2 for a few steps, as it is and after `nv.patch`, and compares loss, memory and time.

    pip install transformers matplotlib
    python examples/patch_distilgpt2.py

It downloads the model (350 MB) from the Hugging Face hub, and uses the GPU if there is one.
"""

import argparse
import random
import statistics
import time
from typing import NamedTuple

import matplotlib.pyplot as plt
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_nvops as nv

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
WARM_UP = 2  # steps that are not timed: they rewrite, compile and allocate


class Result(NamedTuple):
    losses: list[float]
    kept: float  # MB saved for backward, without the parameters
    peak: float | None  # MB, on a GPU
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


def megabytes_kept(model, batch):
    sizes = {}

    def note(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(batch, labels=batch)
    for parameter in model.parameters():
        sizes.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(sizes.values()) / 1e6


def train(options, batches, patched):
    torch.manual_seed(0)
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), options.dropout)
    model = AutoModelForCausalLM.from_pretrained(options.model, use_cache=False, **rates).to(DEVICE).train()
    report = nv.patch(model) if patched else None
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    if GPU:
        torch.cuda.reset_peak_memory_stats()
    losses, times = [], []
    for batch in batches:
        start = time.perf_counter()
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())  # this waits for the GPU
        times.append(time.perf_counter() - start)
    peak = torch.cuda.max_memory_allocated() / 1e6 if GPU else None
    if report:
        print(report, end="\n\n")
    return Result(losses, megabytes_kept(model, batches[0]), peak, 1e3 * statistics.median(times[WARM_UP:]))


def show(plain, patched, path):
    print(f"{'':24}{'as it is':>10}{'patched':>10}")
    for step, (a, b) in enumerate(zip(plain.losses, patched.losses, strict=True), 1):
        print(f"{f'loss at step {step}':24}{a:10.4f}{b:10.4f}")
    for title, field in (("kept for backward, MB", "kept"), ("peak memory, MB", "peak"), ("a step, ms", "step")):
        a, b = getattr(plain, field), getattr(patched, field)
        if a is not None:
            print(f"{title:24}{a:10.1f}{b:10.1f}{b / a - 1:+8.0%}")
    steps = range(1, len(plain.losses) + 1)
    plt.plot(steps, plain.losses, "o-", label="as it is")
    plt.plot(steps, patched.losses, "x--", label="nv.patch")
    plt.gca().set(xlabel="step", ylabel="loss")
    plt.legend()
    plt.savefig(path)
    print(f"\nOn {torch.cuda.get_device_name() if GPU else 'the CPU'}. The curves are in {path}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2 on the hub or in a folder")
    parser.add_argument("--steps", type=int, default=20 if GPU else 8)
    parser.add_argument("--batch", type=int, default=16 if GPU else 2)
    parser.add_argument("--tokens", type=int, default=512 if GPU else 128)
    parser.add_argument("--dropout", type=float, default=0.0, help="above 0 the two runs draw different masks")
    parser.add_argument("--plot", default="patch_distilgpt2.png")
    options = parser.parse_args()
    if options.steps <= WARM_UP or min(options.batch, options.tokens - 1) < 1:
        parser.error(f"--steps must be above {WARM_UP}, --batch above 0 and --tokens above 1")

    count = options.steps * options.batch * options.tokens
    ids = AutoTokenizer.from_pretrained(options.model)(harbour_log(count // 10 + 1), verbose=False).input_ids
    batches = torch.tensor(ids[:count], device=DEVICE).view(options.steps, options.batch, options.tokens)
    show(train(options, batches, patched=False), train(options, batches, patched=True), options.plot)


if __name__ == "__main__":
    main()
