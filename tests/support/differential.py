"""Runs random forwards plain and patched, and compares all that a caller could see.

    python -m tests.support.differential 5000             # seeds 0 to 4,999; prints counts, and each failure shortened
    python -m tests.support.differential 1 --first 1234   # one seed again

Each forward runs with and without recomputation, under no checkpoint and under each kind. Recomputation must not change
a bit. The seed also chooses one of three flavours:

    exact       in float64, and dropout keeps everything. The plain model is the oracle
    dropout     its masks are not torch's, so the oracle is the patched model with no checkpoint
    autocast    to bfloat16. Values are compared only roughly, and types, strides and `None`s exactly
"""

import argparse
import collections
import functools
import importlib.util
import itertools
import re
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import torch_nvops as nv

from .random_forwards import body_of, random_statements, source_of

LARGEST_BATCH = 5
# Of a tensor's norm. Some forwards in float64 pass through float32, and in bfloat16 a last bit can decide a kink.
TOLERANCES = {"exact": 1e-5, "dropout": 1e-5, "autocast": 0.3}


def saving(*operators):
    return functools.partial(create_selective_checkpoint_contexts, list(operators))


CHECKPOINTS = {
    "none": None,
    "reentrant": {"use_reentrant": True},
    "non-reentrant": {"use_reentrant": False},
    "selective": {
        "use_reentrant": False,
        "context_fn": saving(torch.ops.aten.addmm.default, torch.ops.aten.mul.Tensor, torch.ops.aten._to_copy.default),
    },
}


class Setting(NamedTuple):
    checkpoint: str
    recompute: bool
    is_inside: bool  # the patched model calls the checkpoint, rather than the other way round
    backward_from: str  # "all" the results at once, "each" in turn, or only the "first"
    flavour: str
    batches: tuple[int, int]  # the size in each step


class Block(nn.Module):
    """All that a random forward may use. A subclass brings the forward."""

    def __init__(self, dropped):
        super().__init__()
        self.drop = nn.Dropout(dropped)
        self.norm, self.batch_norm = nn.LayerNorm(8, eps=0.1), nn.BatchNorm1d(8, eps=0.1)
        self.convolution = nn.Conv1d(8, 8, 1)
        self.mlp = nn.Sequential(nn.LayerNorm(8, eps=0.1), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
        self.register_buffer("labels", torch.randint(8, (8 * LARGEST_BATCH,)))
        self.register_buffer("scratch", torch.zeros(LARGEST_BATCH, 8, 8))
        self.a, self.b, self.c = (nn.Linear(8, 8) for _ in range(3))
        self.act, self.hooked, self.identity = nn.SiLU(), nn.Tanh(), nn.Identity()
        self.w, self.bias = (nn.Parameter(torch.randn(8)) for _ in range(2))
        self.register_buffer("table", torch.randn(8, 8))
        self.register_buffer("mask", torch.rand(8, 8) < 0.3)
        self.register_buffer("total", torch.zeros(()))
        self.scale = self.cache = self.last = None
        self.stored, self.noted = [], []
        self.passes = 0
        self.register_forward_pre_hook(self.count_pass)
        self.hooked.register_forward_hook(lambda module, args, result: self.stored.append(args[0]))

    def count_pass(self, *_):
        self.passes += 1

    def is_first(self):
        return self.passes == 1

    def note_gradient(self, gradient):
        if gradient is not None:
            self.noted.append(gradient.clone())


class Outer(nn.Module):
    def __init__(self, block, options):
        super().__init__()
        self.block, self.options = block, options

    def forward(self, x):
        if self.options is None:
            return self.block(x)
        return checkpoint(self.block, x, **self.options)


_file_numbers = itertools.count()


def class_of(statements, folder):
    """The patch reads a function's source, so the forward comes from a real file."""
    path = Path(folder, f"forward_{next(_file_numbers)}.py")
    path.write_text(source_of(statements))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return type("Random", (Block,), {"forward": module.forward})


# What a caller sees


class Raised(NamedTuple):
    phase: str
    error: Exception


def describe(seen, name, tensor):
    seen[name] = tensor.detach().clone()
    seen[f"{name}: strides"] = tensor.stride()
    seen[f"{name}: requires_grad"] = tensor.requires_grad


def loss_of(tensors):
    weights = [torch.linspace(1, 2, each.numel(), dtype=each.dtype).view(each.shape) for each in tensors]
    return sum((each * weight).sum() for each, weight in zip(tensors, weights, strict=True))


def train_one_step(model, setting, seen, step):
    """Notes what it sees, and gives the error if there is one."""
    block = model.block
    block.stored, block.noted = [], []
    block.zero_grad()
    torch.default_generator.manual_seed(step)
    leaf = torch.randn(setting.batches[step], 8, 8, dtype=block.w.dtype, requires_grad=True)
    x = leaf.clone()
    try:
        with torch.autocast("cpu", torch.bfloat16, enabled=setting.flavour == "autocast"):
            results = model(x)
    except Exception as error:
        return Raised("forward", error)

    # A recomputation stores values again, and may stop anywhere. So only forward's count.
    shown = {f"result {i}": each for i, each in enumerate(results)}
    shown |= {f"stored {i}": each for i, each in enumerate(block.stored)}
    shown |= {"last": block.last} if block.last is not None and step == 0 else {}
    for name, tensor in {**shown, "argument": x}.items():
        describe(seen, f"step {step}, {name}", tensor)
    addresses = [each.untyped_storage().data_ptr() for each in (x, *shown.values())]
    seen[f"step {step}, aliases"] = [addresses.index(each) for each in addresses]
    if step == 0:
        seen |= {name: buffer.clone() for name, buffer in block.named_buffers()}
    if setting.checkpoint != "none" and not torch.equal(x, leaf):
        return Raised("backward", RuntimeError("a checkpoint's function may not write to its argument"))

    differentiable = [each for each in shown.values() if each.requires_grad]
    groups = {"all": [differentiable], "each": [[each] for each in differentiable], "first": [differentiable[:1]]}
    try:
        for group in filter(None, groups[setting.backward_from]):
            loss_of(group).backward()
    except Exception as error:
        return Raised("backward", error)

    retained = [(name, tensor) for name, tensor in shown.items() if tensor.retains_grad]
    for name, tensor in [("x", leaf), *block.named_parameters(), *retained]:
        seen[f"step {step}, gradient of {name}"] = None if tensor.grad is None else tensor.grad.clone()
    if setting.checkpoint == "none":
        seen[f"step {step}, running mean"] = block.batch_norm.running_mean.clone()
    seen[f"step {step}, gradients that hooks saw"] = sum(block.noted) if block.noted else None
    return None


class Outcome(NamedTuple):
    seen: dict
    raised: Raised | None
    is_fused: bool


def outcome_of(block_class, setting, is_patched):
    """Two steps: the call that rewrites and decides, and one that may find that done."""
    torch.default_generator.manual_seed(0)
    block = block_class(dropped=0.25 if setting.flavour == "dropout" else 1e-12)
    model = Outer(block if setting.flavour == "autocast" else block.double(), CHECKPOINTS[setting.checkpoint])
    report = nv.patch(model if setting.is_inside else model.block, recompute=setting.recompute) if is_patched else None
    seen = {}
    is_fused = False
    for step in range(2):
        with warnings.catch_warnings(action="ignore"):
            raised = train_one_step(model, setting, seen, step)
        is_fused |= bool(is_patched and report.fused)
        if raised:
            break
    return Outcome(seen, raised, is_fused)


# Comparing


def agrees(actual, expected, tolerance):
    if not (isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor)):
        return type(actual) is type(expected) and actual == expected
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return False
    actual, expected = (each.double().nan_to_num(0, 0, 0) for each in (actual, expected))
    return bool((actual - expected).norm() <= tolerance * expected.norm().clamp(min=1))


def brief(value):
    return f"[{value.flatten()[0].item():.6g}, ...]" if isinstance(value, torch.Tensor) else repr(value)


def difference(patched, plain, tolerance):
    """The first thing that differs, or None. A backward that plain torch refuses may succeed in the patched model."""
    if plain.raised and plain.raised.phase == "forward":
        if not patched.raised or type(patched.raised.error) is not type(plain.raised.error):
            return f"forward does not raise {plain.raised.error!r}"
    elif patched.raised and (not plain.raised or len(patched.seen) < len(plain.seen)):  # it raises sooner
        return f"{patched.raised.phase} raises {patched.raised.error!r}"
    for name, expected in plain.seen.items():
        if "running mean" in name and name not in patched.seen:  # a checkpoint moves it twice
            continue
        actual = patched.seen.get(name, "missing")
        if not agrees(actual, expected, tolerance):
            return f"{name} is {brief(actual)}, not {brief(expected)}"
    return None


class Failure(NamedTuple):
    setting: Setting
    what: str

    @property
    def kind(self):
        return re.sub(r"step \d, | is .*|\d+", "", self.what)[:80]


def settings_of(seed):
    backward_from = ("all", "all", "each", "first")[seed % 4]
    flavour = ("exact", "exact", "exact", "dropout", "autocast")[seed % 5]
    batches = ((2, 2), (2, 2), (2, 3), (4, 5), (5, 4), (2, 1), (1, 2))[seed % 7]
    for name, recompute in itertools.product(CHECKPOINTS, (False, True)):
        yield Setting(name, recompute, seed % 3 > 0, backward_from, flavour, batches)


class Trial:
    """One forward under any setting."""

    def __init__(self, statements, folder):
        block_class = class_of(statements, folder)
        self.plain = functools.cache(functools.partial(outcome_of, block_class, is_patched=False))
        self.patched = functools.cache(functools.partial(outcome_of, block_class, is_patched=True))

    def oracle(self, setting):
        """None where plain torch is not right itself.

        A checkpoint can hide a write from autograd's check, and a selective one can hand back another step's result.
        """
        setting = setting._replace(recompute=False)
        unwrapped = setting._replace(checkpoint="none")
        if setting != unwrapped and self.plain(unwrapped).raised:
            return None
        is_unchanged = difference(self.plain(setting), self.plain(unwrapped), TOLERANCES["exact"]) is None
        if setting.flavour == "dropout":
            return self.patched(unwrapped) if is_unchanged and not self.plain(setting).raised else None
        # What a reentrant checkpoint stores has no gradient, so it may differ and still be right.
        return self.plain(setting) if is_unchanged or setting.checkpoint == "reentrant" else None

    def first_failure(self, settings, counts):
        for setting in settings:
            expected = self.oracle(setting)
            if expected is None:
                counts["runs left out, since plain torch is not right"] += 1
                continue
            actual = self.patched(setting)
            counts["runs"] += 1
            counts["runs that raise in plain torch"] += bool(expected.raised)
            counts["runs with something fused"] += actual.is_fused
            what = difference(actual, expected, TOLERANCES[setting.flavour])
            if setting.recompute and not what and not expected.raised:
                changed = difference(actual, self.patched(setting._replace(recompute=False)), tolerance=0)
                what = changed and f"recomputation changes a bit: {changed}"
            if what:
                return Failure(setting, what)
        return None


def shortened(statements, failure, folder):
    """Drops statements for as long as the same kind of failure stays."""
    for position in reversed(range(len(statements) - 1)):
        fewer = statements[:position] + statements[position + 1 :]
        other = Trial(fewer, folder).first_failure([failure.setting], collections.Counter())
        if other and other.kind == failure.kind:
            statements, failure = fewer, other
    return statements, failure


def failures_among(seeds, folder, counts):
    """A text for each forward that fails. `counts` is brought up to date."""
    for seed in seeds:
        statements = random_statements(seed)
        counts["forwards"] += 1
        if failure := Trial(statements, folder).first_failure(settings_of(seed), counts):
            statements, failure = shortened(statements, failure, folder)
            counts[f"FAILED: {failure.kind}"] += 1
            yield f"seed {seed}, {failure.setting}: {failure.what[:300]}\n{body_of(statements)}\n"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.support.differential", description=__doc__.splitlines()[0])
    parser.add_argument("count", type=int, help="the number of forwards")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    options = parser.parse_args()
    torch.set_num_threads(1)
    counts = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        for text in failures_among(range(options.first, options.first + options.count), folder, counts):
            print(text, flush=True)
    for name, count in counts.items():
        print(f"{count:8,} {name}")
    return any(name.startswith("FAILED") for name in counts)


if __name__ == "__main__":
    raise SystemExit(main())
