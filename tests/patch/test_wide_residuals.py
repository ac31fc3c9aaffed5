"""Under autocast, a norm keeps the 16-bit term of its input where the float32 residual is kept anyway."""

import contextlib

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_nvops as nv

from ..support.memory import bytes_kept
from ..support.twins import Twins, module_of

ROWS, WIDTH, BLOCKS = 32, 64, 4


def norm(h, weight):
    return weight * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6))


def blocks(self, h):
    for layer in self.layers:
        h = h + layer(norm(h, self.weight))
    return norm(h, self.weight)


def twins_on(device):
    layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(BLOCKS))
    return Twins(module_of(blocks, layers=layers, weight=nn.Parameter(torch.rand(WIDTH))).to(device))


def step(call, model, x, scope=contextlib.nullcontext):
    with scope(), torch.autocast(x.device.type, torch.bfloat16):
        y = call(x)
    return y, *torch.autograd.grad(y.sin().sum(), [x, *model.parameters()])


def test_every_second_sum_is_kept_as_its_narrow_term(device):
    model, x = twins_on(device).patched, torch.randn(ROWS, WIDTH, device=device, requires_grad=True)
    with torch.autocast(device.type, torch.bfloat16):
        kept = bytes_kept(model, x)
    wide, narrow = 4 * ROWS * WIDTH, 2 * ROWS * WIDTH
    by_linears = BLOCKS * (narrow + 2 * WIDTH * WIDTH)
    assert kept == by_linears + model.weight.nbytes + 3 * wide + 2 * narrow


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_values_and_gradients_are_torchs(device, is_checkpointed):
    twins, x = twins_on(device), torch.randn(ROWS, WIDTH, device=device, requires_grad=True)

    def call(x):
        return checkpoint(twins.patched, x, use_reentrant=False) if is_checkpointed else twins.patched(x)

    for actual, expected in zip(step(call, twins.patched, x), step(twins.plain, twins.plain, x), strict=True):
        assert (actual - expected).norm() <= 1e-2 * expected.norm()  # a few roundings to bfloat16


def test_recomputation_changes_no_bit(device):
    model, x = twins_on(device).patched, torch.randn(ROWS, WIDTH, device=device, requires_grad=True)
    expected = step(model, model, x)
    assert_close(step(model, model, x, nv.recompute), expected, rtol=0, atol=0)
    nv.patch(model, recompute=True)
    assert_close(step(model, model, x), expected, rtol=0, atol=0)


def test_a_residual_that_the_program_can_still_write_to_is_not_kept():
    def forward(self, h):
        h = h + self.a(h)
        self.residual = h
        return norm(h + self.b(h.sin()), self.weight)

    layers = {name: nn.Linear(WIDTH, WIDTH) for name in "ab"}
    gradients, x = [], torch.randn(ROWS, WIDTH)
    for model in Twins(module_of(forward, weight=nn.Parameter(torch.rand(WIDTH)), **layers)):
        with torch.autocast("cpu", torch.bfloat16):
            y = model(x)
        model.residual.detach().zero_()
        gradients += torch.autograd.grad(y.sum(), model.weight)
    assert_close(*gradients, rtol=1e-4, atol=1e-4)
