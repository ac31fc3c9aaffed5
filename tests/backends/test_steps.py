"""The parts that kernels share, each in a kernel of its own: the step unroller, plain formulas and noise."""

import math
from fractions import Fraction

import pytest
import torch
import triton
import triton.language as tl

import torch_nvops as nv
from torch_nvops._backends.triton.launch import TRITON_TYPES, Kernel, Pointer, load
from torch_nvops.triton_kernels import activations, arithmetic, elementary, unary
from torch_nvops.triton_kernels.steps import Body, Statement, evaluate

SIZE = 32


@triton.jit
def outer(a, b, c, out, BODY: tl.constexpr):
    """Runs a body on a column, a row and a whole tile."""
    i, j = tl.arange(0, 32)[:, None], tl.arange(0, 32)[None, :]
    (result,) = evaluate((tl.load(a + i), tl.load(b + j), tl.load(c + i * 32 + j)), BODY)
    tl.store(out + i * 32 + j, result)


def launch(function, tensors, *constants):
    kernel = Kernel(function, tuple(Pointer(each.dtype) for each in tensors), constants)
    load(kernel, tensors[0].device)(1, *tensors)
    return tensors[-1].cpu()


def apply(formula, a, b, c, device):
    step = Statement(formula, tuple(range(len(formula.arg_names))), TRITON_TYPES[a.dtype])
    return launch(outer, [each.to(device) for each in (a, b, c, torch.empty_like(c))], Body((), (step,), (3,)))


def operands(dtype):
    spread = [torch.randn(shape) * torch.randn(shape).mul(2).exp() for shape in [(SIZE, 1), (1, SIZE), (SIZE, SIZE)]]
    return [each.to(dtype) for each in spread]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("formula", "reference"),
    [
        (unary.log2, torch.log2),
        (unary.log10, torch.log10),
        (unary.exp2, torch.exp2),
        (unary.erfc, torch.erfc),
        (unary.trunc, torch.trunc),
        (arithmetic.atan2, torch.atan2),
        (arithmetic.fmod, torch.fmod),
        (arithmetic.pow, torch.pow),
        (activations.clip, lambda x, low, high: x.minimum(high).maximum(low)),
        (activations.leaky_relu, lambda x, alpha: x.where(x >= 0, alpha * x)),
    ],
    ids=lambda each: getattr(each, "fn", each).__name__,
)
def test_formulas_on_operands_that_broadcast(triton_device, formula, reference, dtype):
    tensors, info = operands(dtype), torch.finfo(dtype)
    expected = reference(*(each.double() for each in tensors[: len(formula.arg_names)])).to(dtype).expand(SIZE, SIZE)
    result = apply(formula, *tensors, triton_device)
    torch.testing.assert_close(result, expected, rtol=5 * info.eps, atol=info.tiny, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_fma_rounds_once(triton_device, dtype):
    a = 1 + torch.arange(SIZE, dtype=dtype)[:, None] * (2.0**-14 if dtype == torch.float32 else 2.0**-29)
    b = a.T.contiguous()
    lost = [float(Fraction(x.item()) * Fraction(y.item()) - Fraction((x * y).item())) for x in a for y in a]
    assert any(lost)
    assert apply(arithmetic.fma, a, b, -(a * b), triton_device).flatten().tolist() == lost


def test_an_integer_remainder_has_the_sign_of_the_dividend(triton_device):
    a = torch.tensor([-(2**63), 2**63 - 1, *range(-15, 15)])[:, None]
    b = torch.tensor([2**62 + 1, -(2**62), *range(-15, 15)])[None, :]
    expected = [[abs(x) % abs(y) * int(math.copysign(1, x)) if y else 0 for y in b[0].tolist()] for (x,) in a.tolist()]
    assert apply(arithmetic.fmod, a, b, a + b, triton_device).tolist() == expected


@pytest.mark.parametrize(
    ("formula", "reference", "ulps"),
    [(elementary.fast_exp2, torch.exp2, 2), (elementary.fast_recip, torch.reciprocal, 1)],
    ids=["exp2", "recip"],
)
def test_fast_instructions_are_approximate_and_flush_subnormals(triton_device, formula, reference, ulps):
    """So it is on a GPU, and so it must be in the interpreter for the accuracy tests to mean anything."""
    if torch.version.hip:
        pytest.skip("these are NVIDIA's instructions")
    x = torch.rand(SIZE, SIZE) * 8 + 1
    x[0, 0] = -130 if reference is torch.exp2 else 2.0**127
    tensors = [each.to(triton_device) for each in (x, x, x, torch.empty_like(x))]
    result, exact = (
        launch(outer, tensors, Body((), (Statement(formula, (2,), tl.float32),), (3,))).flatten(),
        reference(x.double()).flatten(),
    )
    assert result[0] == 0 < exact[0].float()
    assert 0.5 < ((result - exact).abs() / exact.log2().floor().exp2())[1:].max() * 2**23 <= ulps


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("fill", [nv.fill_uniform, nv.fill_normal], ids=["uniform", "normal"])
def test_noise_is_the_fill(triton_device, fill, dtype):
    noise_like = nv.fuse(torch.rand_like if fill is nv.fill_uniform else torch.randn_like)
    torch.manual_seed(1)
    expected = fill((1024,), dtype=dtype, device=triton_device)
    torch.manual_seed(1)
    assert torch.equal(noise_like(expected), expected)
