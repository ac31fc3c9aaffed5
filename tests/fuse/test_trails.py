"""A body that goes the way of an earlier call puts nothing on its tape. It may leave that way at any step."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torch_nvops as nv

SHAPES = [(3, 8), (3, 8), (5, 8), (8, 8), (1, 8), (40, 8), (5, 4), (2, 3, 8), (4, 4, 8), (3, 8), (0, 8)]


def norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-3)).to(x.dtype)


def halves(x, weight):
    h = x * weight
    middle = x.shape[-1] // 2
    return F.silu(h[..., :middle]) * h[..., middle:]


def asks_for_a_size(x, weight):
    h = F.elu(x * weight)
    return h * 2 / (h.shape[0] + 1)


def sums_over_rows(x, weight):
    return (torch.tanh(x + 1) * weight).sum(0) * 2


def overwrites(x, weight):
    h = x * weight + 1
    h.mul_(3)
    return h - x


def gives_several(x, weight):
    h = x + weight
    return h, torch.sigmoid(h) * 2, x


def leaves_a_step_unused(x, weight):
    x.transpose(0, -1).sin()
    return x * weight - 0.5


@pytest.mark.parametrize(
    "function", [norm, halves, asks_for_a_size, sums_over_rows, overwrites, gives_several, leaves_a_step_unused]
)
def test_one_shape_after_another(function):
    fused = nv.fuse(function)
    for shape in SHAPES:
        inputs = [torch.randn(each, requires_grad=True) for each in (shape, shape[-1:])]
        outcomes = []
        for each in (fused, function):
            results = each(*inputs)
            results = results if isinstance(results, tuple) else (results,)
            outcomes.append([*results, *torch.autograd.grad(sum(r.square().sum() for r in results), inputs)])
        assert_close(*outcomes, rtol=1e-4, atol=1e-4)


def test_numbers_and_branches_are_those_of_each_call():
    def function(x, y, number, is_swapped):
        a, b = (y, x) if is_swapped else (x, y)
        return F.elu(a * number - b, alpha=abs(number)) / number

    fused = nv.fuse(function)
    x, y = torch.randn(2, 4, 8).unbind()
    for arguments in [(2.0, False), (2.0, False), (3, False), (2.0, True), (0.0, True), (-0.0, True), (2.0, False)]:
        assert_close(fused(x, y, *arguments), function(x, y, *arguments), equal_nan=True)
        assert_close(fused(x, x, *arguments), function(x, x, *arguments), equal_nan=True)


def test_refusals_still_come_after_calls_that_passed():
    def function(x, mistake):
        h = x * 2
        part = h[..., :4]
        if mistake == "a write":
            h.add_(1)
        with torch.set_grad_enabled(mistake != "no_grad"):
            return part + 1

    fused = nv.fuse(function)
    x = torch.randn(3, 8)
    for mistake, message in [("a write", "shares its memory"), ("no_grad", "inside torch.no_grad")]:
        for _ in range(2):
            assert_close(fused(x, None), function(x, None))
        with pytest.raises(TypeError, match=message):
            fused(x, mistake)


def test_an_intermediate_that_is_kept_cannot_go_on():
    kept = []

    @nv.fuse
    def function(x, goes_on):
        kept.append(x * 2)
        return kept[-1] + 1 if goes_on else kept[-1]

    for goes_on in (True, True, False):
        function(torch.randn(3, 8), goes_on)
    with pytest.raises(RuntimeError, match="kept after its fused function returned"):
        kept[-1] + 1
