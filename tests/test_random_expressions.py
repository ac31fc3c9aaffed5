"""Random expressions, on random broadcasts and layouts, against float64 torch."""

import pytest

pytest.importorskip("hypothesis")

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import torch_nvops as nv

from .layouts import LAYOUTS

# Each takes three tensors and a number. None amplifies a rounding error much, so that one tolerance serves all.
STEPS = {
    "add": lambda a, b, c, n: a + b,
    "sub": lambda a, b, c, n: torch.sub(a, b, alpha=n),
    "mul": lambda a, b, c, n: a * b.tanh(),
    "div": lambda a, b, c, n: a / (1 + b.square()),
    "affine": lambda a, b, c, n: n - a * n,
    "pow": lambda a, b, c, n: (1.5 + a.sin()) ** b.cos(),
    "cube": lambda a, b, c, n: F.softsign(a) ** 3,
    "rsqrt": lambda a, b, c, n: torch.rsqrt(1 + a * a),
    "expm1": lambda a, b, c, n: torch.expm1(-a.abs()),
    "log1p": lambda a, b, c, n: a.abs().log1p(),
    "where": lambda a, b, c, n: torch.where((a > n) | ~(c <= 0.3), b, c),
    "mask": lambda a, b, c, n: a * (b < n),
    "maximum": lambda a, b, c, n: torch.maximum(a, b + 0.1),
    "minimum": lambda a, b, c, n: torch.minimum(a, b - 0.1),
    "clamp": lambda a, b, c, n: a.clamp(n, n + 1.1),
    "relu": lambda a, b, c, n: F.relu(a + 0.1),
    "leaky_relu": lambda a, b, c, n: F.leaky_relu(a, n),
    "elu": lambda a, b, c, n: F.elu(a, n),
    "gelu": lambda a, b, c, n: F.gelu(a),
    "gelu_tanh": lambda a, b, c, n: F.gelu(a, approximate="tanh"),
    "swiglu": lambda a, b, c, n: F.silu(a) * b.sigmoid(),
    "mish": lambda a, b, c, n: F.mish(a),
    "softplus": lambda a, b, c, n: F.softplus(a, 2),
    "logsigmoid": lambda a, b, c, n: F.logsigmoid(a),
    "hardswish": lambda a, b, c, n: F.hardswish(a),
    "in_place": lambda a, b, c, n: (a * 1).add_(n).relu_(),
    "detach": lambda a, b, c, n: a * b.detach().sigmoid(),
}


@st.composite
def cases(draw):
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 5, 8, 16, 24]), max_size=4))
    shape = [min(size, 3) for size in shape[:-2]] + shape[-2:]
    operands = []
    for _ in range(draw(st.integers(1, 3))):
        own = [draw(st.sampled_from([size, size, 1])) for size in shape[draw(st.sampled_from([0, 0, 0, 1, 2])) :]]
        operands.append((own, draw(st.sampled_from(LAYOUTS)), draw(st.sampled_from([True, True, False]))))
    earlier = st.integers(1, 4)
    step = st.tuples(st.sampled_from(list(STEPS)), earlier, earlier, earlier, st.sampled_from([-0.73, 0.37, 1.21, 2]))
    return operands, draw(st.lists(step, min_size=2, max_size=7)), draw(st.integers(1, 2)), draw(st.integers(0, 999))


@settings(max_examples=60)
@given(case=cases(), dtype=st.sampled_from([torch.float32, torch.float64]))
def test_values_and_gradients(device, case, dtype):
    operands, steps, result_count, seed = case

    def expression(*values):
        for name, *back, number in steps:
            values += (STEPS[name](*[values[-min(i, len(values))] for i in back], number),)
        return values[-result_count:]

    torch.manual_seed(seed)
    inputs = [layout(torch.randn(shape).to(device, dtype)).requires_grad_(needs) for shape, layout, needs in operands]
    wide = [x.detach().cpu().double().requires_grad_(x.requires_grad) for x in inputs]
    results, expected = nv.fuse(expression)(*inputs), expression(*wide)
    error = 64 * torch.finfo(dtype).eps
    loss, expected_loss = 0, 0
    for result, exact in zip(results, expected, strict=True):
        assert (result.dtype, result.requires_grad) == (dtype, exact.requires_grad)
        assert_close(result.cpu().double(), exact, rtol=error, atol=error)
        weights = torch.randn(exact.shape).double()
        loss, expected_loss = loss + (result * weights.to(result)).sum(), expected_loss + (exact * weights).sum()
    if expected_loss.requires_grad:
        loss.backward(), expected_loss.backward()
    for x, exact in zip(inputs, wide, strict=True):
        assert (x.grad is None) == (exact.grad is None)
        if x.grad is not None:
            terms = max(result.numel() for result in results) / x.numel()
            assert_close(x.grad.cpu().double(), exact.grad, rtol=error, atol=error * max(terms, 1) ** 0.5)
