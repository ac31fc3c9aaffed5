"""Runs one program on a model and on its patched copy, and compares all that it gives."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import torch_nvops as nv

from .twins import module_of

with_and_without_recompute = pytest.mark.parametrize("recompute", [False, True], ids=["kept", "recomputed"])


def each_of(name, *functions):
    return pytest.mark.parametrize(name, functions, ids=lambda function: function.__name__)


def block(forward, **attributes):
    """A module with the Linears a, b and c, and a vector w."""
    layers = {name: nn.Linear(8, 8) for name in "abc"}
    return module_of(forward, **layers | {"w": nn.Parameter(torch.randn(8)), "kept": None} | attributes).double()


def sample(*shape, requires_grad=True):
    generator = torch.Generator().manual_seed(1)
    return torch.randn(shape or (16, 8), dtype=torch.float64, generator=generator, requires_grad=requires_grad)


def loss_of(y):
    return (y * torch.linspace(1, 2, y.numel(), dtype=y.dtype).view(y.shape)).sum()


def train(model, call=None, before_backward=lambda model: None):
    x = sample()
    y = (call or model)(x)
    before_backward(model)
    loss_of(y).backward()
    return y, x.grad


def assert_same(model, program=train, recompute=False):
    """Compares what `program(model)` gives, with its strides, and each parameter's gradient. Gives the report."""
    patched = copy.deepcopy(model)
    report = nv.patch(patched, recompute=recompute)
    outcomes = []
    for each in (patched, model):
        returned = program(each)
        strides = tree_map_only(torch.Tensor, torch.Tensor.stride, returned)
        gradients = {name: parameter.grad for name, parameter in each.named_parameters()}
        outcomes.append({"returned": returned, "strides": strides, "gradients": gradients})
    assert_close(*outcomes, rtol=1e-9, atol=1e-9)
    return report


def expressions_in(report):
    return [expression for own in report.fused.values() for expression in own]
