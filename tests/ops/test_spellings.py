"""Inside a fused function, torch's spellings keep torch's meaning: values, types, gradients and kinks."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import torch_nvops as nv

from ..support.calls import BY_NAME, DTYPES, bound, calls_of, differences

POINTS = [-30, -6, -3, -2.5, -1, -0.5, -0.25, 0, 0.25, 0.5, 1, 1.5, 2, 3, 6, 30]


def augmented(x, y):
    t = x * 1
    alias = t
    t += y
    t *= 2
    t -= 0.5
    t /= 4
    t **= 2
    return alias


def cast_to_its_own_type(x):
    doubled = x * 2
    doubled.to(doubled.dtype).add_(1)
    return doubled


EXPRESSIONS = {
    "reflected": lambda x, y: (2 + x) * (3 - y) + 4 / (1 + x * x) + 1.1**y + (-x) * (+y) * abs(x),
    "augmented": augmented,
    "alpha": lambda x, y: torch.add(x, y, alpha=0.3) * x.sub(y, alpha=2) + torch.rsub(x, y),
    "whole powers": lambda x, y: x**0 + x**1 + x**2 + y**3 + x.pow(5.0) + (y * y + 1) ** -2 + (y / 30) ** 11,
    "other powers": lambda x, y: (x * x + 1) ** 0.5 + (y * y + 1) ** -0.5 + (x.abs() + 1) ** 1.7,
    "tensor power": lambda x, y: torch.pow(x.abs(), y.abs() / 8),
    "logic": lambda x, y: torch.where(((x > 0) & (y <= 1)) | ~(x != y) ^ (2 >= x), x, y),  # noqa: SIM300
    "where numbers": lambda x, y: torch.where(x > y, 1.5, x) + torch.where(x < y, y, 0) + x.where(y > 0, y),
    "clamp": lambda x, y: x.clamp(-1, 2) + torch.clamp(y, min=0) * 3 + x.clip(max=0.5) * 5,
    "crossed clamp": lambda x, y: x.clamp(2.2, -1.2) + y,
    "tensor clamp": lambda x, y: x.clamp(min=y) + 3 * x.clamp(max=y),
    "masked_fill": lambda x, y: x.masked_fill(y > 0, -2.0),
    "threshold": lambda x, y: F.threshold(x, 0.5, -7) + torch.threshold(y, -1, 2),
    "parameters": lambda x, y: F.elu(x, alpha=0.3) + F.leaky_relu(y, negative_slope=3) + F.hardtanh(x, -0.5, 3),
    "softplus": lambda x, y: F.softplus(x, 2, 3) + F.softplus(y, beta=-0.5, threshold=1),
    "gelu": lambda x, y: F.gelu(x, approximate="tanh") * torch.special.expit(y),
    "in place": lambda x, y: F.relu(F.hardtanh(x * y, -2, 2, True).mul_(x).clamp_(max=4), inplace=True),
    "like": lambda x, y: torch.maximum(x, torch.zeros_like(x)) + torch.ones_like(y) * torch.full_like(x, 2.5),
    "casts": lambda x, y: (x / 3).half().double() + (y / 7).to(torch.bfloat16).type_as(x) + x.long() + y.bool(),
    "keywords": lambda x, y: (
        torch.ones_like(x, device=x.device) + torch.rsub(x, y, alpha=2).clone(memory_format=torch.preserve_format)
    ),
    "same cast": lambda x, y: cast_to_its_own_type(x.half()).double() + y,
    "our operators": lambda x, y: (
        torch.ops.nvops.elu_(torch.ops.nvops.activation(x, 3, 0.5)) + torch.ops.nvops.unary(y, 6)
    ),
    "detach": lambda x, y: x + (x.round() - x).detach() * y,
    "metadata": lambda x, y: x * x.shape[-1] / (y + 1).size(0) * x.dim() + (y.to(x.device, x.dtype) * 2).numel(),
    "modules": lambda x, y: nn.Sequential(nn.SiLU(), nn.Identity(), nn.ReLU6(inplace=True))(x) + nn.GELU()(y),
}


def assert_same_as_torch(function, device):
    inputs = [
        values.contiguous().to(device).requires_grad_()
        for values in torch.cartesian_prod(*[torch.tensor(POINTS, dtype=torch.float64)] * 2).T
    ]
    actual, expected = nv.fuse(function)(*inputs), function(*inputs)
    assert_close(actual, expected, equal_nan=True)
    if expected.requires_grad:
        grads = [torch.autograd.grad(y, inputs, torch.ones_like(y), materialize_grads=True) for y in (actual, expected)]
        for ours, theirs in zip(*grads, strict=True):
            defined = expected.isfinite() & theirs.isfinite()
            assert_close(ours[defined], theirs[defined])


def with_float32_exponent(power):
    """Torch rounds an exponent to float32 in its vector code, but not in its scalar code, which 2.16 uses on a CPU."""

    def run(x, exponent):
        is_rounded = type(exponent) in (int, float) and exponent in (0.3, 1e-100, 2**40)
        if is_rounded and torch.result_type(x, exponent) == torch.float32:
            exponent = torch.tensor(exponent, dtype=torch.float32)
        return power(x, exponent)

    return run


def departures(name, function, spelling, calls, dtypes, device="cpu"):
    for call, dtype in itertools.product(calls, dtypes):
        run, tensors = bound(function, spelling, call, dtype, device)
        reference = bound(with_float32_exponent(function), spelling, call, dtype, device)[0] if name == "pow" else run
        for difference in differences(name, call, run, tensors, reference):
            arguments = {each.name: value for each, value in call.items()}
            yield f"{spelling.name} of {dtype} with {arguments}: {difference}"


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32])
@pytest.mark.parametrize("function", [torch.clamp, F.hardtanh])
def test_two_numbers_bound_integers_as_in_torch(function, dtype):
    x = torch.tensor([0, 5, 100], dtype=dtype)
    for low, high in itertools.product([-(2**40), -300, -1, -1.5, 1, 300], [-1, 2.5, 50, 300, 2**40]):
        run = lambda x, low=low, high=high: function(x, low, high)  # noqa: E731
        assert [*differences(function.__name__, {}, run, [x])] == [], (low, high)


@pytest.mark.slow
@pytest.mark.parametrize("name", BY_NAME)
def test_every_spelling_against_torch(name):
    """Over pairs of types, keyword arguments, numbers at the edges, ties, NaN, and the calls that torch refuses."""
    found = []
    for function, spelling, is_first in BY_NAME[name]:
        calls = [*calls_of(spelling)]
        is_brief = not is_first or spelling.name.startswith("__")
        calls = calls[:1] + calls[-1:] if is_brief else calls[::3] if spelling.writes else calls
        found += departures(name, function, spelling, calls, DTYPES[::4] if is_brief else DTYPES)
    assert found == []


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, found in BY_NAME.items() if found[0][2]])
def test_every_spelling_on_triton(triton_device, name):
    function, spelling, _ = BY_NAME[name][0]
    calls = [next(calls_of(spelling))]
    dtypes = (
        [torch.float32] if "mod" in name or name == "remainder" else [torch.float32, torch.int64]
    )  # no kernel raises
    assert [*departures(name, function, spelling, calls, dtypes, triton_device)] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPRESSIONS)
def test_expressions(device, name):
    assert_same_as_torch(EXPRESSIONS[name], device)


@pytest.mark.parametrize(
    "function",
    [torch.sign, F.relu6, F.hardsigmoid, F.softplus, lambda x: x.clamp(0, 1), lambda x: torch.maximum(x, x.tanh())],
)
def test_nan_and_infinities(device, function):
    x = torch.tensor([math.nan, math.inf, -math.inf], device=device)
    assert_close(nv.fuse(function)(x), function(x), equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "slopes"), [((4, 3, 5), 3), ((4, 3), 3), ((4, 3, 2, 2), 1), ((5,), 1), ((), 1)])
def test_prelu(device, shape, slopes):
    inputs = [torch.randn(size, device=device, requires_grad=True) for size in (shape, slopes)]
    actual, expected = nv.fuse(F.prelu)(*inputs), F.prelu(*inputs)
    assert_close(actual, expected)
    assert_close(torch.autograd.grad(actual.sum(), inputs), torch.autograd.grad(expected.sum(), inputs))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_promotion(device, dtype):
    def mixed(x, y):
        return x + y, x * y, x / y, x < y, torch.where(x > 1, x, y)

    x = torch.tensor([0, 1, 3, 100], device=device).to(dtype)
    tensors = [torch.full(shape, 3, device=device).to(each) for each, shape in itertools.product(DTYPES, [(), (4,)])]
    for y in [True, 3, 2.5, *(tensors if device.type == "cpu" else tensors[::5])]:
        assert_close(nv.fuse(mixed)(x, y), mixed(x, y))


@pytest.mark.parametrize(
    ("dtype", "number"), [(torch.bfloat16, 0.1), (torch.float16, 0.3), (torch.float32, 0.1), (torch.uint8, -1)], ids=str
)
def test_a_number_is_compared_in_the_tensors_type(device, dtype, number):
    def comparisons(x, scalar):
        return x == number, x > number, x.abs() <= number, x != scalar

    scalar = torch.tensor(number, dtype=torch.float64 if dtype.is_floating_point else torch.int64, device=device)
    x = scalar.to(dtype).expand(3)
    assert_close(nv.fuse(comparisons)(x, scalar), comparisons(x, scalar))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: (x > y) * x,
        lambda x, y: (x >= y) * x,
        lambda x, y: x.masked_fill(y > 0, 1) * 2,
        lambda x, y: (x * 2).masked_fill_(y > 0, 1),
        lambda x, y: torch.where(x < 0, y, x),
        lambda x, y: 1 - x.clamp(min=y),
        lambda x, y: x.clone(memory_format=torch.contiguous_format) + y,
    ],
)
def test_results_have_torchs_strides(function):
    rows, columns = torch.randn(3, 4), torch.randn(4, 3).T
    for x, y in itertools.product((rows, columns), repeat=2):
        assert nv.fuse(function)(x, y).stride() == function(x, y).stride()


def test_integers_stay_exact(device):
    def arithmetic(x, y):
        return (x * 3 - y).abs().clamp(max=2**62) ** 1, ~x & y | 5, y**2, F.relu(-x), x.to(torch.int8)

    x, y = torch.tensor([[2**53 + 1, -7, 2**60], [1, -(2**31), 9]], device=device)
    assert_close(nv.fuse(arithmetic)(x, y), arithmetic(x, y), rtol=0, atol=0)
