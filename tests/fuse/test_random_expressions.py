"""Random expressions, on random broadcasts and layouts, against float64 torch."""

import pytest

pytest.importorskip("hypothesis")

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import torch_nvops as nv

from ..support.layouts import LAYOUTS

pytestmark = pytest.mark.slow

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


def swap_neighbours(a):
    paired = a.shape[-1] // 2 * 2
    evens, odds = a[..., 0:paired:2], a[..., 1:paired:2]
    return torch.cat([torch.stack([odds, -evens], -1).flatten(-2), a[..., paired:]], -1)


# Each gives a row as wide as its operands', or one number for a row, so that all values still broadcast.
ROW_STEPS = {
    "sum": lambda a, b, c, n: a.tanh().sum(-1, keepdim=True) / 4,
    "centre": lambda a, b, c, n: a - b.mean(-1, keepdim=True),
    "amax": lambda a, b, c, n: a - b.amax(-1, keepdim=True),
    "amin": lambda a, b, c, n: a.amin(-1).unsqueeze(-1),
    "var": lambda a, b, c, n: a / (1 + b.var(-1, correction=0, keepdim=True)),
    "logsumexp": lambda a, b, c, n: a.logsumexp(-1, keepdim=True),
    "norm": lambda a, b, c, n: a / (1 + b.norm(2, -1, keepdim=True)),
    "softmax": lambda a, b, c, n: a.softmax(-1),
    "log_softmax": lambda a, b, c, n: F.log_softmax(a * n, -1),
    "layer_norm": lambda a, b, c, n: F.layer_norm(a, a.shape[-1:], eps=0.5),
    "rms_norm": lambda a, b, c, n: F.rms_norm(a, a.shape[-1:], eps=0.5),
    "column": lambda a, b, c, n: a * b[..., -1:].tanh(),
    "roll": lambda a, b, c, n: torch.cat([a[..., 1:], a[..., :1]], -1),
    "chunk": lambda a, b, c, n: torch.cat(a.chunk(2, -1)[::-1], -1),
    "deal": lambda a, b, c, n: torch.cat([a[..., 1::2], a[..., ::2] * n], -1),
    "splice": lambda a, b, c, n: torch.cat([(a + b)[..., :-8], (a - b)[..., -8:]], -1),
    "neighbours": lambda a, b, c, n: swap_neighbours(a),
}


@st.composite
def cases(draw, by_rows):
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 5, 8, 16, 24]), max_size=4 - by_rows))
    shape += [draw(st.sampled_from([16, 24, 7, 32, 2, 45]))] if by_rows else []
    shape = [min(size, 3) for size in shape[:-2]] + shape[-2:]
    operands = []
    for _ in range(draw(st.integers(1, 3))):
        dropped = min(draw(st.sampled_from([0, 0, 0, 1, 2])), len(shape) - by_rows)
        own = [draw(st.sampled_from([size, size, 1])) for size in shape[dropped:]]
        own = shape if by_rows and not operands else own
        operands.append((own, draw(st.sampled_from(LAYOUTS)), draw(st.sampled_from([True, True, False]))))
    earlier = st.integers(1, 4)
    names = st.sampled_from(list(ROW_STEPS)) | st.sampled_from(list(STEPS)) if by_rows else st.sampled_from(list(STEPS))
    step = st.tuples(names, earlier, earlier, earlier, st.sampled_from([-0.73, 0.37, 1.21, 2]))
    return operands, draw(st.lists(step, min_size=2, max_size=7)), draw(st.integers(1, 2)), draw(st.integers(0, 999))


@settings(max_examples=60)
@given(data=st.data(), dtype=st.sampled_from([torch.float32, torch.float64]))
@pytest.mark.parametrize("by_rows", [False, True], ids=["elementwise", "rows"])
def test_values_and_gradients(device, by_rows, data, dtype):
    operands, steps, result_count, seed = data.draw(cases(by_rows))

    def expression(*values):
        for name, *back, number in steps:
            values += ((STEPS | ROW_STEPS)[name](*[values[-min(i, len(values))] for i in back], number),)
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
