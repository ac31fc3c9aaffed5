"""Numbers at the edge of a type's range: integer bounds beyond it, and powers of subnormal numbers."""

import itertools
import math

import pytest
import torch
from torch.testing import assert_close

import torch_nvops as nv

WAYS_TO_CLIP = {
    "function": nv.clip,
    "in place": lambda x, alpha, beta: nv.clip(x.clone(), alpha, beta, inplace=True),
    "out": lambda x, alpha, beta: nv.clip(x, alpha, beta, out=torch.empty_like(x)),
    "by enum": lambda x, alpha, beta: nv.activation(x, "kCLIP", alpha, beta),
    "operator": torch.ops.nvops.clip,
    "module": lambda x, alpha, beta: nv.nn.Clip(alpha, beta)(x),
    "fused": nv.fuse(lambda x, alpha, beta: nv.clip(x + 0, alpha, beta)),
    "tensors": lambda x, alpha, beta: nv.clip(x, torch.tensor(alpha), torch.tensor(beta)),
}


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32], ids=str)
@pytest.mark.parametrize("way", WAYS_TO_CLIP)
def test_an_integer_bound_never_wraps(way, dtype):
    limits = torch.iinfo(dtype)
    values = [limits.min, 1, 100, limits.max]
    bounds = [limits.min - 300, limits.min - 1, limits.min, 50, limits.max, limits.max + 1, limits.max + 45]
    for alpha, beta in itertools.product(bounds, repeat=2):
        x = torch.tensor(values, dtype=dtype)
        expected = [max(alpha, min(beta, value)) for value in values]
        if all(limits.min <= value <= limits.max for value in expected):
            assert_close(WAYS_TO_CLIP[way](x, alpha, beta), torch.tensor(expected, dtype=dtype))
        else:
            with pytest.raises(RuntimeError, match=f"clip: alpha.* must fit in {dtype}"):
                WAYS_TO_CLIP[way](x, alpha, beta)


def test_a_kernel_compares_integers_with_their_bounds_exactly(triton_device):
    x = torch.tensor([0, 1, 100, 255], dtype=torch.uint8, device=triton_device)
    assert nv.clip(x, -1, 300).tolist() == [0, 1, 100, 255]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("exponent", [0, 0.0, torch.tensor(0.0)], ids=repr)
def test_the_gradient_of_a_zeroth_power_is_zero_everywhere(device, dtype, exponent):
    subnormal = torch.finfo(dtype).tiny / 64
    p = torch.tensor([subnormal, -subnormal, 0, 1, -3, math.inf, math.nan], dtype=dtype, device=device)
    result = nv.fuse(lambda p: p**exponent)(p.requires_grad_())
    assert_close(result, torch.ones_like(p))
    assert_close(torch.autograd.grad(result.sum(), p)[0], torch.zeros_like(p))
