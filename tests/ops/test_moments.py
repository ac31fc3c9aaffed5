"""Means and variances keep their accuracy on awkward rows, on both back ends, against float64 torch."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torch_nvops as nv


def value_and_gradient(function, x, upstream):
    x = x.detach().requires_grad_()
    y = function(x)
    return y.detach(), torch.autograd.grad(y, x, upstream.to(y))[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["var", "std"])
def test_rows_whose_squares_leave_the_range_of_float32(device, name):
    def function(x):
        return getattr(x, name)(-1)

    scales = torch.tensor([1e-35, 1e-25, 1e-12, 1e-7, 1, 1e11, 1e18, 1e30, 1e36])
    x, upstream = (torch.randn(len(scales), 600) + 3) * scales[:, None], torch.full_like(scales, 0.5)
    value, gradient = value_and_gradient(nv.fuse(function), x.to(device), upstream)
    exact, exact_gradient = value_and_gradient(function, x.double(), upstream)
    assert_close(value.cpu(), exact.float(), rtol=1e-6, atol=0)
    largest = exact_gradient.abs().amax(-1, keepdim=True)
    assert_close(gradient.cpu() / largest, exact_gradient / largest, rtol=0, atol=1e-6)


def awkward_rows(width):
    """Large means, trends, constants, and outliers alone or in the very columns that are sampled."""
    x = torch.randn(9, width)
    sampled = [width * elevenths // 11 for elevenths in (2, 5, 9)]
    x[0] += 200
    x[1] = x[1].sort().values
    x[2] = 77
    x[3, 0] = x[4, sampled[0]] = x[5, sampled] = 3000
    x[6, : width // 2] += 500
    x[7] += 500
    x[7, sampled[1:]] = 0
    return x


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_layer_norm_of_awkward_rows(device, dtype):
    def function(x):
        return F.layer_norm(x, x.shape[-1:])

    x = awkward_rows(1152).to(dtype)
    upstream = torch.randn_like(x)
    found = value_and_gradient(nv.fuse(function), x.to(device), upstream)
    roundings = 4 if dtype == torch.float32 else 1
    for result, exact in zip(found, value_and_gradient(function, x.double(), upstream), strict=True):
        allowed = roundings * torch.finfo(dtype).eps * exact.abs().amax(-1, keepdim=True)
        assert ((result.cpu() - exact).abs() <= allowed + 1e-30).all()
