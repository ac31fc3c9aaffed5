"""Legal but unusual forwards, on which a pending value could outlive what it depends on."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_nvops as nv

from ..support.twins import Gated, Twins, module_of


def quick_gelu(x):
    return x * torch.sigmoid(1.702 * x)


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.bias = nn.Linear(8, 8), nn.Linear(8, 8), nn.Parameter(torch.randn(8))
        self.register_buffer("count", torch.ones(8))


class GateInWith(Base):
    def forward(self, x):
        with contextlib.nullcontext():
            return (F.silu(self.a(x)) * self.b(x)).contiguous()


class CheckpointEndsInWith(Base):
    def __init__(self):
        super().__init__()
        self.inner = GateInWith()

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=False)


class CheckpointWhileDecoding(CheckpointEndsInWith):
    def forward(self, x):
        return super().forward(torch.cat([x, x], 1))


class ModeOutlivesCallee(Base):
    def stop(self):
        torch.set_grad_enabled(False)

    def forward(self, x):
        h = self.a(x).tanh() * 2
        self.stop()
        target = self.b(x)
        torch.set_grad_enabled(True)
        return h + target


class BreaksFromGenerator(Base):
    def without_grad(self, x):
        with torch.no_grad():
            yield x * 2

    def forward(self, x):
        for each in self.without_grad(x):
            h = x * each + 1
            break
        return h + x


class ReadsInferenceTensor(Base):
    def forward(self, x):
        with torch.inference_mode():
            table = torch.ones(8)
        return self.b(quick_gelu(self.a(x) + table))


class ForbidsHooks(Base):
    def forward(self, x):
        with torch.autograd.graph.disable_saved_tensors_hooks("none"):
            return self.b(quick_gelu(self.a(x) + self.bias))


class HasPrivateParameter(Base):
    def shifted(self, __h):
        return __h + 1

    def forward(self, x):
        return self.shifted(x * 2)


class WritesInProperties(Base):
    @property
    def tick(self):
        return self.count.add_(1)

    @functools.cached_property
    def once(self):
        return self.count.add_(1)

    def forward(self, x):
        first = x + self.count
        getattr(self, "tick", None)
        second = x - self.count
        _ = self.once
        return first * 2, second * 2


class ReplacesData(Base):
    def forward(self, x):
        h = self.a(x)
        y = self.b(quick_gelu(h + self.bias))
        h.data = h.data * 2
        h.unsqueeze_(0)
        return y


@pytest.mark.parametrize(
    "model",
    [
        *(CheckpointEndsInWith, CheckpointWhileDecoding, ModeOutlivesCallee, BreaksFromGenerator, ReadsInferenceTensor),
        *(ForbidsHooks, HasPrivateParameter, WritesInProperties, ReplacesData),
    ],
)
def test_it_means_the_same(model):
    Twins(model().eval()).check(torch.randn(4, 1 if model is CheckpointWhileDecoding else 3, 8))


def test_a_forward_outlives_its_module():
    model, x = Gated(), torch.randn(4, 8)
    expected, report = model(x), nv.patch(model)
    forward = model.forward
    del model
    assert_close(forward(x), expected)
    assert report.fused


def test_each_row_of_an_expanded_input_gets_its_own_gradient():
    twins = Twins(module_of(lambda self, x: F.gelu(x + 1.0)))
    x = torch.randn(1, 32, requires_grad=True).expand(8, 32)
    expected, actual = (torch.autograd.grad(model(x).sum(), x) for model in twins)
    assert_close(actual, expected)
    assert twins.fused
