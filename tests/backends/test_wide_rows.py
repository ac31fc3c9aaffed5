"""Rows that are too wide for one block, as a vocabulary is. They are reduced in chunks."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torch_nvops as nv

from ..support.launch_sizes import assert_fills_a_gpu
from ..support.layouts import LAYOUTS
from ..support.staged import both_ways, bytes_moved, check, leaves

BF16 = torch.bfloat16
WIDTH = 8200  # two whole chunks and a short one


def widened(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def labels_for(x):
    return torch.arange(len(x), device=x.device) * 4099 % x.shape[-1]


def capped_loss(x):
    logits = widened(30 * torch.tanh(x / 30))
    return F.cross_entropy(logits, labels_for(x)) + 1e-2 * logits.logsumexp(-1).square().mean()


def entropy(x):
    log_p = F.log_softmax(widened(x), -1)
    return -(log_p.exp() * log_p).sum(-1)


def entropy_from_logits(x):
    return widened(x).logsumexp(-1) - (widened(x).softmax(-1) * widened(x)).sum(-1)


def divergence(x, y):
    log_p = x - x.logsumexp(-1, keepdim=True)
    return (log_p.exp() * (log_p - F.log_softmax(y.detach() / 2, -1))).sum(-1) + 0 * y[:, 0]


LOSSES = [capped_loss, entropy, entropy_from_logits]


@pytest.mark.slow
@pytest.mark.parametrize("function", LOSSES)
def test_losses(triton_device, function):
    check(function, leaves([(2, WIDTH)], triton_device))


@pytest.mark.slow
def test_two_softmaxes_in_one_sum(triton_device):
    check(divergence, leaves([(2, WIDTH)] * 2, triton_device))


@pytest.mark.slow
def test_a_narrow_reduction_beside_a_wide_row(triton_device):
    check(lambda x: x * x[:, :5].softmax(-1).amax(-1, keepdim=True), leaves([(2, WIDTH)], triton_device))


def test_a_variance_is_not_made_a_difference_that_cancels(triton_device):
    x = torch.randn(2, WIDTH, device=triton_device) + 1e4
    variance = nv.fuse(lambda x: (x - x.mean(-1, keepdim=True)).square().mean(-1))(x)
    assert_close(variance.double(), x.double().var(-1, correction=0), rtol=1e-5, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("function", [lambda x: x.logsumexp(-1), lambda x: x.softmax(-1), entropy_from_logits])
def test_whole_chunks_may_be_masked_or_far_apart(triton_device, function):
    x = torch.randn(7, WIDTH, device=triton_device)
    x[0, :5000] = -math.inf
    x[1, :5000] = torch.finfo(x.dtype).min
    x[2, 4096:] -= 1e4
    x[3] = -math.inf
    x[4, 5000] = math.inf
    x[5, -1] = math.nan
    assert_close(nv.fuse(function)(x), function(x), equal_nan=True, rtol=1e-5, atol=1e-5)


@pytest.mark.slow
def test_a_wide_rows_bits_are_its_own(triton_device):
    function = nv.fuse(lambda x: F.rms_norm(x, x.shape[-1:]).softmax(-1))
    x, upstream = torch.randn(2, 3, WIDTH + 1, device=triton_device)

    def bits(rows, layout):
        own = layout(x[rows]).requires_grad_()
        y = function(own)
        return torch.stack([y, *torch.autograd.grad(y, own, upstream[rows])])

    assert torch.equal(bits(slice(1, 2), LAYOUTS[1]), bits(slice(None), LAYOUTS[0])[:, 1:2])


@pytest.mark.slow
def test_what_is_saved_changes_no_bits(triton_device):
    function = nv.fuse(lambda x: entropy(torch.tanh(x)).half())
    (x,) = leaves([(2, WIDTH)], triton_device, torch.float16)
    assert torch.equal(function(x), function(x.detach()))


@pytest.mark.slow
@pytest.mark.parametrize("width", [32000, 50257, 151936])
@pytest.mark.parametrize("function", [*LOSSES, lambda x: x.logsumexp(-1)])
def test_a_loss_reads_its_logits_once_each_way(function, width):
    logits = torch.empty(64, width, dtype=BF16)
    forward, backward = both_ways(function, logits)
    assert bytes_moved(forward) <= 1.01 * logits.nbytes
    assert bytes_moved(backward) <= 2.01 * logits.nbytes


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1, 2**22), (4, 151936), (100, 50257), (2048, 16384)], ids=str)
def test_few_rows_fill_a_gpu(shape):
    x, weight = torch.empty(shape, dtype=BF16), torch.empty(shape[-1], dtype=BF16)
    forward, backward = both_ways(lambda x: x.softmax(-1), x)
    assert bytes_moved(forward) <= 3.01 * x.nbytes
    assert_fills_a_gpu(forward + backward)
    forward, backward = both_ways(lambda x, weight: F.rms_norm(x, shape[-1:], weight), x, weight)
    assert_fills_a_gpu(forward + backward)


def test_a_wide_norms_backward_takes_two_passes():
    x, weight = torch.empty(4096, 16384, dtype=BF16), torch.empty(16384, dtype=BF16)
    _, backward = both_ways(lambda x, weight: F.layer_norm(x, x.shape[-1:], weight, weight + 1), x, weight)
    assert bytes_moved(backward) <= 10.5 * x.numel()
