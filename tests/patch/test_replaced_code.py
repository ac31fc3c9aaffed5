"""Code that a program puts in the place of torch's own runs in the patched model too."""

import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint_sequential

import torch_nvops as nv

from ..support.programs import assert_same, block, each_of, expressions_in, sample, train
from ..support.twins import module_of


def normed(self, x):
    return self.b((self.norm(self.a(x)) * 2).softmax(-1) * 3) + F.softmax(x * self.w, -1)


def with_a_child():
    return nn.Sequential(nn.Linear(8, 8), block(normed, norm=nn.LayerNorm(8))).double()


def tripled(function):
    return lambda *args, **kwargs: function(*args, **kwargs) * 3


def inner_call_of_a_class(model):
    return mock.patch.object(type(model[1]), "_call_impl", tripled(nn.Module._call_impl), create=True)


def inner_call_of_an_instance(model):
    return mock.patch.dict(vars(model[1]), _call_impl=tripled(model[1]._call_impl))


def inner_call_of_all_modules(model):
    return mock.patch.object(nn.Module, "_call_impl", tripled(nn.Module._call_impl))


def a_method(model):
    return mock.patch.object(Tensor, "softmax", tripled(Tensor.softmax))


def an_operator(model):
    return mock.patch.object(Tensor, "__add__", tripled(Tensor.__add__))


def a_function_beneath_another(model):
    return mock.patch.object(torch, "layer_norm", tripled(torch.layer_norm))


def a_weight_in_the_instance(model):
    return mock.patch.dict(vars(model[1].a), weight=model[1].a.weight * 0.1)


def a_weight_on_the_class(model):
    return mock.patch.object(nn.Linear, "weight", property(lambda self: self._parameters["weight"] * 0.1), create=True)


@each_of(
    "replacement",
    inner_call_of_a_class,
    inner_call_of_an_instance,
    inner_call_of_all_modules,
    a_method,
    an_operator,
    a_function_beneath_another,
    a_weight_in_the_instance,
    a_weight_on_the_class,
)
def test_a_replacement_between_two_calls(replacement):
    def program(model):
        before = train(model)
        with replacement(model):
            during = train(model)
        return before, during, train(model)

    assert assert_same(with_a_child(), program).bytes_moved > 0


def test_a_call_that_the_class_has_already_is_replaced():
    def program(model):
        with mock.patch.object(type(model[1]), "__call__", nn.Module.__call__):
            before = train(model)
            with mock.patch.object(type(model[1]), "__call__", tripled(nn.Module.__call__)):
                return before, train(model)

    assert expressions_in(assert_same(with_a_child(), program))


def test_the_report_names_a_replaced_function():
    model = with_a_child()
    report = nv.patch(model)
    with a_function_beneath_another(model):
        model(sample())
    assert "torch.layer_norm has been replaced" in str(report)


@pytest.mark.slow
def test_a_replacement_before_the_import(tmp_path):
    script = tmp_path / "early.py"
    script.write_text(
        "import torch, torch.nn.functional as F\n"
        "F.silu = lambda x, inplace=False: x.cos()\n"
        "import torch_nvops as nv\n"
        "x = torch.randn(8)\n"
        "torch.testing.assert_close(nv.fuse(lambda x: F.silu(x) * 2)(x), x.cos() * 2)\n"
    )
    subprocess.run([sys.executable, script], check=True)


def test_a_static_forward():
    class Swish(nn.Module):
        @staticmethod
        def forward(x):
            return x * torch.sigmoid(x)

    model = nn.Sequential(nn.Linear(8, 8), Swish(), Swish()).double()
    assert expressions_in(assert_same(model, lambda model: (train(model), train(model))))


def test_the_roots_forward_is_wrapped_after_the_patch():
    model = block(lambda self, x: F.silu(self.a(x)) * x)
    nv.patch(model)
    unwrapped = type(model).forward
    type(model).forward = lambda self, x: unwrapped(self, x)
    assert "Fused" in model(sample()).grad_fn.name()


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpoint_sequential(is_reentrant):
    def forward(self, x):
        return checkpoint_sequential(self.layers, 2, x, use_reentrant=is_reentrant)

    layers = nn.Sequential(*[each for _ in range(2) for each in (nn.Linear(8, 8), nn.SiLU(), nn.Tanh())])
    report = assert_same(module_of(forward, layers=layers).double())
    assert expressions_in(report) == ["tanh(silu(x))"]


class Observed(Tensor):
    """As a quantised weight may, its Linear does more than torch's."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            if function is not F.linear:
                return function(*args, **kwargs or {})
            given, weight = args[0], args[1] if len(args) > 1 else kwargs["weight"]
            given.register_hook(lambda gradient: gradient * 2)
            with torch.autocast("cpu", enabled=False):
                return F.linear(given, weight.to(given.dtype))


@pytest.mark.parametrize("way", ["function", "keyword", "layer"])
def test_a_subclass_gets_the_tensor_that_torch_would_give_it(way):
    weight = torch.randn(8, 8).as_subclass(Observed)

    def forward(self, x):
        with torch.autocast("cpu"):
            h = x.float() * self.w + 1
            if way == "layer":
                y = self.a(h)
            else:
                y = F.linear(h, weight) if way == "function" else F.linear(h, weight=weight)
            return y * 2 + h

    def program(model):
        with mock.patch.dict(model.a._parameters, weight=weight, bias=None):
            return train(model)

    assert expressions_in(assert_same(block(forward).float(), program))
