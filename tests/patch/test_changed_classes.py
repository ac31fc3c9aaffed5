"""A class that gains or loses a member between two calls is followed, as Python follows it."""

from unittest import mock

import pytest
import torch
from torch import nn

from ..support.twins import Twins, module_of


def model_with_a_base():
    class Base(nn.Module):
        pass

    class Scaled(Base):
        def __init__(self):
            super().__init__()
            self.scale = 2.0
            self.shift = nn.Parameter(torch.ones(8))
            self.inner = nn.Linear(8, 8)

        def forward(self, x):
            return torch.tanh(self.inner(x) * self.scale + self.shift)

    def forward(self, x):
        return self.part(x) * 3

    return module_of(forward, part=Scaled())


def call_twice(self, x):
    return nn.Module.__call__(self, nn.Module.__call__(self, x))


MEMBERS = {
    "scale": property(lambda self: 5.0),
    "shift": 0.25,
    "inner": staticmethod(torch.sin),
    "__call__": call_twice,
}


@pytest.mark.parametrize("on_the_base", [False, True])
@pytest.mark.parametrize("name", MEMBERS)
def test_a_member_is_added_and_removed(name, on_the_base):
    twins, x = Twins(model_with_a_base()), torch.randn(4, 8)
    kind = type(twins.plain.part)
    twins.check(x)
    with mock.patch.object(kind.__base__ if on_the_base else kind, name, MEMBERS[name], create=True):
        twins.check(x)
    assert twins.check(x).all_fused


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = 2.0

    def forward(self, x):
        return x * torch.sigmoid(x * self.factor)


def test_a_formulas_attribute_becomes_a_property():
    twins, x = Twins(nn.Sequential(nn.Linear(8, 8), Scale())), torch.randn(4, 8)
    twins.check(x)
    with mock.patch.object(Scale, "factor", property(lambda self: 5.0), create=True):
        assert twins.check(x).all_fused


def test_a_property_is_replaced():
    def forward(self, x):
        return x * torch.sigmoid(x + 1) * self.factor

    model = module_of(forward, base=2.0)
    type(model).factor = property(lambda self: self.base * 1.0)
    twins, x = Twins(model), torch.randn(4, 8)
    twins.check(x)
    with mock.patch.object(type(model), "factor", 5.0):
        assert twins.check(x).all_fused


def centred(x):
    return x - x.mean(-1, keepdim=True)


def test_a_method_that_a_formula_calls_is_replaced():
    twins, x = Twins(module_of(lambda self, x: centred(self.a(x)), a=nn.Linear(8, 8))), torch.randn(4, 8)
    assert twins.check(x).all_fused
    with mock.patch.object(torch.Tensor, "mean", torch.Tensor.sum):
        twins.check(x)
