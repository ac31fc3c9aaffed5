"""A backward pass that repeats an earlier one takes a short way, which must tell it from all others."""

import itertools
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch_nvops as nv
from torch_nvops._runtime.plan import Plan

from ..support.twins import Twins, module_of, outcome


def three_results(x, y):
    total = x + y
    return total, torch.tanh(total) * y, torch.relu(x * y)


def two_masks(x, y):
    return torch.relu(x + y), torch.relu(x - y)


@pytest.mark.parametrize("function", [three_results, two_masks])
def test_gradients_for_some_results(function, device):
    fused = nv.fuse(function)
    x, y = (torch.randn(4, 16, device=device, requires_grad=True) for _ in range(2))
    results = range(len(function(x, y)))
    choices = [each for count in results for each in itertools.combinations(results, count + 1)]

    def check_each_choice():
        for chosen in choices:
            incoming = [torch.randn_like(x) for _ in chosen]
            actual, expected = (
                torch.autograd.grad([outputs[i] for i in chosen], (x, y), incoming)
                for outputs in (fused(x, y), function(x, y))
            )
            assert_close(actual, expected)

    check_each_choice()
    with mock.patch.object(Plan, "backward", side_effect=AssertionError("it was planned again")):
        check_each_choice()


def test_gradients_that_readers_have_posted():
    def forward(self, x):
        with torch.autocast("cpu"):
            h = x * self.scale + x * x
            return self.q(h).float(), self.k(h).float()

    model = module_of(forward, scale=nn.Parameter(torch.rand(32)), q=nn.Linear(32, 32), k=nn.Linear(32, 32))
    twins = Twins(model)
    outcome(twins.patched, torch.randn(16, 32))
    x = torch.randn(16, 32)
    with mock.patch.object(Plan, "backward", side_effect=AssertionError("it was planned again")):
        assert_close(outcome(twins.patched, x), outcome(twins.plain, x))
    assert twins.all_fused
