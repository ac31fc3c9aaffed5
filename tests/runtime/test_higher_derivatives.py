"""Derivatives of derivatives: one launch each, and right at kinks and in the tails."""

import math
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.testing import assert_close

import torch_nvops as nv

from ..support.operators import ACTIVATIONS, OPERATORS, mp, rounded


def derivatives(function, x, order):
    values = [function(x)]
    for _ in range(order):
        total = values[-1].sum() + x[:0].sum()  # as in torch, a derivative that is zero everywhere has no graph
        values += torch.autograd.grad(total, x, create_graph=True)
    return values


def torch_kernels(profile):
    """What torch computed beside our launches. Allocations and views are free."""
    free = ("empty", "as_strided", "view", "expand", "detach", "alias", "set_", "resolve", "aten::to", "copy")
    names = [event.name for event in profile.events() if event.name.startswith("aten::")]
    return [name for name in names if not any(word in name for word in free)]


@pytest.mark.parametrize(
    ("function", "arity"),
    [
        (nv.tanh, 1),
        (nv.mish, 1),
        (nv.geglu, 2),
        (nv.fuse(lambda x, y: F.relu(x) * y.sigmoid()), 2),
        (nv.fuse(lambda x, y: x.softmax(-1) * F.rms_norm(y, [8])), 2),
    ],
)
def test_each_order_is_one_launch(launches, triton_device, function, arity):
    inputs = [torch.randn(4, 8, device=triton_device, requires_grad=True) for _ in range(arity)]
    grad = torch.randn(4, 8, device=triton_device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        values = [function(*inputs)]
        for order in range(1, 4):
            values = torch.autograd.grad(values, inputs, [grad] * len(values), create_graph=True)
            assert len(launches) == 1 + order
    assert torch_kernels(profile) == []


def test_a_tangent_is_one_launch(launches, triton_device):
    x, up, tangent = (torch.randn(4, 8, device=triton_device) for _ in range(3))
    expected = torch.func.jvp(lambda x: F.gelu(x) * up, (x,), (tangent,))[1]
    assert_close(torch.func.jvp(lambda x: nv.geglu(x, up), (x,), (tangent,))[1], expected)
    assert len(launches) == 2
    with forward_ad.dual_level():
        assert_close(forward_ad.unpack_dual(nv.geglu(forward_ad.make_dual(x, tangent), up)).tangent, expected)
    assert len(launches) == 4


def test_each_level_of_torch_func_is_one_launch(launches, triton_device):
    x = torch.randn(8, device=triton_device)
    second = torch.func.vmap(torch.func.grad(torch.func.grad(nv.tanh)))(x)
    assert_close(second, -2 * x.tanh() / x.cosh() ** 2)
    assert len(launches) == 3


TAILS = [-80, -30, -11, -5.5, -1.75, -1e-3, 1e-5, 0.625, 4.25, 9, 20, 70]
SMOOTH = [op for op in OPERATORS if not op.is_predicate and not op.piecewise_linear]


@cache  # for both back ends
def exact_derivatives(op, dtype, point):
    """The first four."""
    parameters = rounded(op.parameters, dtype)
    return [*mp.diffs(lambda x: op.exact_slope(x, **parameters), mp.mpf(point), 3)]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("op", SMOOTH, ids=str)
def test_second_and_third_derivatives_in_the_tails(device, op, dtype):
    """Relative to the value, with the allowance for a small relative change of x that first derivatives have."""
    low, high = op.domain
    x = torch.tensor([p for p in (*TAILS, -0.999, 0.999, 1.001) if low < p < high], dtype=dtype, device=device)
    parameters = rounded(op.parameters, dtype)
    values = derivatives(lambda x: getattr(nv, op.name)(x, **parameters), x.requires_grad_(), 3)
    eps, least = (2**-23, 1e-35) if dtype == torch.float32 else (2**-52, 1e-300)
    with mp.workdps(120):
        for i, point in enumerate(x.tolist()):
            exact = exact_derivatives(op, dtype, point)
            for order in (2, 3):
                allowed = 32 * eps * abs(exact[order - 1]) + 8 * eps * abs(point * exact[order]) + least
                assert abs(values[order][i].item() - exact[order - 1]) <= allowed, (point, order)


@pytest.mark.parametrize("op", ACTIVATIONS, ids=str)
def test_no_finite_input_has_a_nan_derivative(device, op):
    most = torch.finfo(torch.float32).max
    x = torch.tensor([-most, -1e20, -200, -3, 0, 1, 3, 200, 1e20, most], device=device, requires_grad=True)
    for value in derivatives(lambda x: getattr(nv, op.name)(x, **op.parameters), x, 3):
        assert not value.isnan().any()


@pytest.mark.parametrize(
    ("function", "kink", "expected"),
    [
        (nv.relu, 0, 0),
        (nv.abs, 0, 0),
        (nv.softsign, 0, 0),
        (lambda x: nv.elu(x, 0.5), 0, 0.5),
        (nv.hard_swish, -3, 0),
        (nv.hard_swish, 3, 0),
        (nv.fuse(lambda x: F.relu(x) ** 2), 0, 0),
        (nv.fuse(lambda x: F.leaky_relu(x, 0.5) * x), 0, 1),
        (nv.sigmoid, math.inf, 0),
        (nv.silu, -math.inf, 0),
        (nv.gelu_erf, math.inf, 0),
        (nv.atan, math.inf, 0),
    ],
)
def test_a_second_derivative_takes_the_side_that_the_first_took(device, function, kink, expected):
    x = torch.tensor([float(kink)], device=device, requires_grad=True)
    assert derivatives(function, x, 2)[2].item() == expected


def test_a_gradient_penalty_through_a_bias_and_dropout(device):
    def penalty(activation):
        torch.manual_seed(1)
        x, bias = (
            torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in [(6, 8), (8,)]
        )
        slopes = torch.autograd.grad(activation(x, bias).square().sum(), (x, bias), create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in slopes), (x, bias))

    def unfused(x, bias):
        return F.silu(x + bias) * nv.dropout(torch.ones_like(x), 0.3)

    assert_close(penalty(nv.fuse(lambda x, bias: F.dropout(F.silu(x + bias), 0.3))), penalty(unfused))
