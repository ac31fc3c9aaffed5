"""A model beside its patched copy, for the tests of `nv.patch`."""

import copy
import linecache

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.testing import assert_close

import torch_nvops as nv


class QuickGELU(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(1.702 * x)


class Gated(nn.Module):
    def __init__(self, p=0.0):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(8, 16), nn.Linear(8, 16), nn.Linear(16, 8)
        self.act, self.drop = nn.SiLU(), nn.Dropout(p)

    def forward(self, x):
        return self.down(self.drop(self.act(self.gate(x)) * self.up(x)))


def module_of(forward, **attributes):
    module = type("Custom", (nn.Module,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def defined(source):
    """The `forward` that this text defines. As for a notebook's cell, its source is in no file, yet can be found."""
    name, namespace = f"<cell {hash(source)}>", {"torch": torch, "F": F}
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    exec(compile(source, name, "exec"), namespace)
    return namespace["forward"]


def outcome(model, *args, **kwargs):
    """The results, the arguments afterwards, and all gradients."""
    leaves = [a.detach().requires_grad_() if isinstance(a, Tensor) and a.is_floating_point() else a for a in args]
    inputs = [leaf.clone() if isinstance(leaf, Tensor) else copy.copy(leaf) for leaf in leaves]
    torch.manual_seed(1)
    result = model(*inputs, **kwargs)
    outputs = [t for t in (result if isinstance(result, tuple) else [result]) if isinstance(t, Tensor)]
    loss = sum((t * torch.linspace(1, 2, t.numel(), device=t.device).view(t.shape)).sum() for t in outputs)
    wanted = [t for t in (*leaves, *model.parameters()) if isinstance(t, Tensor) and t.requires_grad]
    return result, inputs, torch.autograd.grad(loss, wanted, allow_unused=True, materialize_grads=True)


class Twins:
    """A model and a patched copy."""

    def __init__(self, model):
        self.plain, self.patched = model, copy.deepcopy(model)
        self.report = nv.patch(self.patched)

    def __iter__(self):
        return iter((self.plain, self.patched))

    def check(self, *args, **kwargs):
        for _ in range(2):  # the call that rewrites and decides, and one that does not
            expected = outcome(self.plain, *args, **kwargs)
            assert_close(outcome(self.patched, *args, **kwargs), expected, rtol=1e-5, atol=1e-5)
        return self

    @property
    def fused(self):
        return self.report.fused.get("", [])

    @property
    def left(self):
        return "\n".join(self.report.left.get("", []))

    @property
    def all_fused(self):
        return [run.expression for run in self.report.runs]
