"""One launch may write several results. A backward pass from some of them must give the others' inputs nothing."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_nvops as nv

from ..support.twins import Twins, module_of


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def far_behind(x):
    x = Doubled.apply(x)
    for _ in range(100):
        x = x.roll(1)
    return x


SOURCES = {
    "directly": Doubled.apply,
    "behind torch's operators": lambda x: Doubled.apply(x).cumsum(-1),
    "far behind": far_behind,
    "a reentrant checkpoint": lambda x: checkpoint(torch.sin, x, use_reentrant=True),
}


def modulated(self, x, scale):
    h = self.a(x) + self.b(x)
    y = self.c(F.layer_norm(h, (8,)) * scale)
    return h * 3, y


def twins_on(device):
    layers = {name: nn.Linear(8, 8) for name in "abc"}
    return Twins(module_of(modulated, w=nn.Parameter(torch.randn(8)), **layers).to(device))


def gradients(model, x, source, used):
    model.zero_grad()
    results = model(x, source(model.w))
    sum(results[index].sin().sum() for index in used).backward()
    return results, {name: each.grad for name, each in model.named_parameters()}


@pytest.mark.parametrize("used", [[0], [1], [0, 1]], ids=str)
@pytest.mark.parametrize("source", SOURCES)
def test_a_custom_function_gets_no_zeros_from_an_unused_result(device, source, used):
    twins, x = twins_on(device), torch.randn(16, 8, device=device)
    for each in (torch.exp, SOURCES[source]):  # both calls meet the same decision
        expected, actual = (gradients(model, x, each, used) for model in twins)
        assert (expected[1]["w"] is None) == (used == [0])
        assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_results_share_a_launch_where_only_torchs_operators_and_ours_lie_behind():
    twins, x = twins_on("cpu"), torch.randn(16, 8)
    source = nv.fuse(lambda w: w.exp() + 1)
    expected, actual = (gradients(model, x, lambda w: source(w).cumsum(0), [0]) for model in twins)
    assert_close(actual, expected)
    assert twins.fused == ["t0 = x + y; t0, layer_norm(t0, 1e-05) * z"]


def test_a_cut_run_gives_the_same_bits_without_gradients(device):
    model, x = twins_on(device).patched, torch.randn(16, 8, device=device)
    with torch.no_grad():
        expected = model(x, Doubled.apply(model.w))
    assert_close(model(x, Doubled.apply(model.w)), expected, rtol=0, atol=0)


def test_the_used_result_reads_the_input_only_through_detach():
    def forward(self, x, scale):
        h = self.a(x) + scale.detach()
        y = self.c(F.layer_norm(h, (8,)) * scale)
        return h * 3, y

    twins = Twins(module_of(forward, w=nn.Parameter(torch.randn(8)), a=nn.Linear(8, 8), c=nn.Linear(8, 8)))
    x = torch.randn(16, 8)
    expected, actual = (gradients(model, x, Doubled.apply, [0]) for model in twins)
    assert_close(actual, expected)


@pytest.mark.parametrize("source", SOURCES)
def test_in_a_fused_function(source, launches, triton_device):
    @nv.fuse
    def function(x, scale):
        h = x * 2 + 1
        return h, torch.tanh(h) * scale

    x, w = (torch.randn(4, 8, device=triton_device, requires_grad=True) for _ in range(2))
    for _ in range(2):
        function(x, w.cumsum(-1))
    assert len(launches) == 2  # such a history lets both results share one

    for _ in range(2):
        h, _ = function(x, SOURCES[source](w))
        h.sum().backward()
    assert w.grad is None
    assert_close(x.grad, torch.full_like(x, 4.0))
