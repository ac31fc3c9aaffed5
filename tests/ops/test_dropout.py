"""Dropout, alone and fused."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torch_nvops as nv

from ..conftest import TRITON_DEVICE
from ..support.layouts import LAYOUTS


def seeded(function, *args, seed=1):
    torch.manual_seed(seed)
    return function(*args)


def assert_share(events, probability):
    deviation = math.sqrt(probability * (1 - probability) / events.numel())
    assert abs(events.double().mean().item() - probability) < 4.5 * deviation


@pytest.mark.slow
@pytest.mark.parametrize("p", [0.001, 0.1, 0.5, 0.93])
def test_elements_are_dropped_independently(device, few_blocks, p):
    y = nv.dropout(torch.ones(2**14, 8, device=device), p)
    dropped = y == 0
    assert_close(y[~dropped].unique().cpu(), torch.tensor([1 / (1 - p)]))
    for lane in range(8):  # the eight share one Philox call
        assert_share(dropped[:, lane], p)
    for distance in (1, 2, 4, 8) if p > 0.01 else ():
        pairs = dropped.view(-1, 2, distance)
        assert_share(pairs[:, 0] & pairs[:, 1], p * p)


def test_the_ends_of_p(device):
    x = torch.tensor([1.0, -2.0, math.nan], device=device)
    assert nv.dropout(x, 0) is nv.dropout(x, 0.5, training=False) is x
    assert_close(nv.dropout(x, 1), F.dropout(x, 1), equal_nan=True)


def test_it_follows_manual_seed(device):
    x = torch.ones(300, device=device)
    first, second = seeded(lambda: [nv.dropout(x), nv.dropout(x)])
    assert torch.equal(first, seeded(nv.dropout, x))
    assert not torch.equal(first, second)
    assert not torch.equal(first, seeded(nv.dropout, x, seed=2))


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(2, 8, 3, 16), (3, 5, 7)], ids=str)
def test_the_mask_depends_on_the_index_alone(device, shape, layout):
    mask = seeded(nv.dropout, torch.ones(1000, device=device))[: math.prod(shape)].view(shape)
    x = layout(torch.randn(shape, device=device, dtype=torch.float64)).requires_grad_()
    y, grad = seeded(nv.dropout, x), layout(torch.randn_like(mask).double())
    assert torch.equal(y, x * mask)
    assert torch.equal(torch.autograd.grad(y, x, grad)[0], grad * mask)


def test_both_back_ends_make_one_mask():
    x = torch.ones(5, 1001, device=TRITON_DEVICE)
    masks = []
    for backend in ("eager", "triton"):
        with nv.backend(backend):
            masks.append(seeded(nv.dropout, x, 0.3))
    assert torch.equal(*masks)


@pytest.mark.parametrize("dropout", [nv.dropout, F.dropout, lambda x, p: torch.nn.Dropout(p, inplace=True)(x)])
def test_fused_it_drops_what_it_would_alone(device, dropout):
    def block(x, bias, dropout):
        return dropout(F.gelu(x + bias), 0.25) + dropout(bias * 2, 0.5)

    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in ((40, 24), (24,))]
    masks = iter(seeded(lambda: [nv.dropout(torch.ones_like(x), p) for x, p in zip(inputs, (0.25, 0.5), strict=True)]))
    y, expected = seeded(nv.fuse(block), *inputs, dropout), block(*inputs, lambda x, _: x * next(masks))
    grad = torch.randn_like(y)
    assert_close(y, expected)
    assert_close(torch.autograd.grad(y, inputs, grad), torch.autograd.grad(expected, inputs, grad))


@pytest.mark.slow
def test_higher_derivatives_see_the_same_mask(device):
    block = nv.fuse(lambda x, bias: nv.dropout(nv.tanh(x + bias), 0.4) * x)
    inputs = [torch.randn(shape, device=device, dtype=torch.float64, requires_grad=True) for shape in ((3, 3), (3,))]
    assert torch.autograd.gradcheck(lambda *inputs: seeded(block, *inputs), inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda *inputs: seeded(block, *inputs), inputs, fast_mode=True)


@pytest.mark.parametrize("create_graph", [False, True])
def test_an_eager_forward_has_an_eager_backward(launches, triton_device, create_graph):
    x = torch.ones(16, device=triton_device, requires_grad=True)
    with nv.backend("eager"):
        y = nv.dropout(x)
    assert torch.equal(torch.autograd.grad(y, x, torch.ones_like(y), create_graph=create_graph)[0], y)
    assert launches == []


def test_a_new_p_compiles_nothing(launches, triton_device):
    for p in np.linspace(0.05, 0.95, 10):
        nv.dropout(torch.ones(8, device=triton_device), p)
    assert (len(launches), len(set(launches))) == (10, 1)


@pytest.mark.parametrize(
    ("x", "p", "error"),
    [
        (torch.ones(2), -0.1, ValueError),
        (torch.ones(2), 1.1, ValueError),
        (torch.ones(2), math.nan, ValueError),
        (torch.ones(2), "0.5", TypeError),
        (torch.ones(2, dtype=torch.int64), 0.5, TypeError),
        ([1.0], 0.5, TypeError),
    ],
)
def test_bad_arguments(x, p, error):
    with pytest.raises(error, match="dropout: "):
        nv.dropout(x, p)
