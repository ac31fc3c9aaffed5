"""Any strides, alignment and size, for inputs, incoming gradients and destinations."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torch_nvops as nv

from ..conftest import INTERPRETED, needs_gpu
from ..support.layouts import LAYOUTS, channels_last, contiguous, reversed_dimensions

by_name = {"ids": lambda value: getattr(value, "__name__", str(value))}


def strides_that_matter(x):
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]


def check_both_ways(ours, theirs, inputs, lay_out_gradient=lambda grad: grad):
    """Against float64 torch. A gradient may be a sum, whose error goes by its terms."""
    inputs = [x.requires_grad_() for x in inputs]
    wide = [x.detach().cpu().double().requires_grad_() for x in inputs]
    y, expected = ours(*inputs), theirs(*wide)
    grad = lay_out_gradient(torch.randn(y.shape).to(y.device, y.dtype))
    assert_close(y.cpu(), expected.to(y.dtype))
    assert strides_that_matter(y) == strides_that_matter(theirs(*inputs))
    found = torch.autograd.grad(y, inputs, grad)
    for x, actual, exact in zip(inputs, found, torch.autograd.grad(expected, wide, grad.cpu().double()), strict=True):
        noise = 1e-6 * (y.numel() / x.numel()) ** 0.5
        assert_close(actual.cpu().double(), exact, rtol=4 * torch.finfo(x.dtype).eps, atol=4 * noise)


@pytest.mark.slow
@pytest.mark.parametrize("gradient_layout", LAYOUTS, **by_name)
@pytest.mark.parametrize("layout", LAYOUTS, **by_name)
@pytest.mark.parametrize(
    ("ours", "theirs", "shape"), [(nv.silu, F.silu, (2, 8, 3, 16)), (nv.relu, F.relu, (3, 5, 7))], ids=["silu", "bits"]
)
def test_inputs_and_gradients(device, ours, theirs, shape, layout, gradient_layout):
    check_both_ways(ours, theirs, [layout(torch.randn(shape, device=device))], gradient_layout)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2, 24, 8, 17), (1, 8, 200), (3, 40, 16, 8)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], **by_name)
def test_operands_that_are_transposed_against_each_other(launches, triton_device, shape, dtype):
    def function(x, other, scale):
        return x.sin() * other * scale

    x, other = torch.randn(2, *shape, device=triton_device).to(dtype)
    scale = torch.randn(shape[1], *[1] * len(shape[2:]), device=triton_device).to(dtype)
    check_both_ways(nv.fuse(function), function, [x, channels_last(other), scale])
    out = channels_last(torch.empty_like(x))
    assert torch.equal(nv.relu(x.detach(), out=out), x.relu())
    assert "transposed" in [each.access for each in launches[0].constants[0].inputs]


@pytest.mark.slow
@pytest.mark.parametrize("length", [1, 7, 8, 9, 16, 1023, 2048, 2049, 4100, 2**17 + 3])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], **by_name)
def test_lengths(device, length, dtype):
    for ours, theirs in ((nv.tanh, torch.tanh), (nv.leaky_relu, F.leaky_relu)):
        check_both_ways(ours, theirs, [torch.randn(length).to(device, dtype)])
    x = torch.randint(3, (length,)).to(device, dtype)
    assert torch.equal(nv.logical_not(x), x == 0)
    assert torch.equal(nv.neg(x.byte()), -x.byte())


BROADCASTS = [
    ((70, 64), (64,)),
    ((70, 33), (33,)),
    ((3, 5000), (5000,)),
    ((5000, 3), (3,)),
    ((70, 64), (70, 1)),
    ((70, 33), (70, 1)),
    ((20, 16, 4, 4), (16, 1, 1)),
    ((20, 6, 7, 7), (6, 1, 1)),
    ((1, 3, 40, 40), (3, 1, 1)),
    ((4, 5, 6, 8), (4, 1, 6, 1)),
    ((4, 5, 6, 8), (5, 1, 8)),
    ((9000,), ()),
    ((9001,), (1,)),
    ((40, 1), (1, 24)),
    ((1, 8), (8,)),
    ((600, 256), (256,)),
]


def dense_layouts(shape):
    """Those that differ for so many dimensions."""
    return [contiguous, reversed_dimensions, channels_last][: len(shape)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "other", "layout"),
    [(shape, other, layout) for shape, other in BROADCASTS for layout in dense_layouts(shape)],
    **by_name,
)
def test_broadcasts(device, shape, other, layout):
    def gated(x, other):
        return F.silu(x + other) * other

    x, other = layout(torch.randn(shape, device=device)), torch.randn(other, device=device)
    check_both_ways(nv.fuse(gated), gated, [x, other])


@pytest.mark.parametrize("layout", LAYOUTS, **by_name)
def test_writes_touch_only_their_own_elements(device, layout):
    x = torch.randn(3, 4, 24, device=device)
    for write in (lambda out: nv.tanh(x, out=out), lambda out: nv.tanh(out, inplace=True)):
        out, expected = layout(x.clone()), layout(x.clone())
        whole, expected_whole = (t.new_empty(0).set_(t.untyped_storage()) for t in (out, expected))
        whole.fill_(7), expected_whole.fill_(7), out.copy_(x), expected.copy_(x.tanh())
        assert write(out) is out
        assert_close(whole, expected_whole)


def test_gradient_sliced_by_cat(device):
    x = torch.ones(2, 2, device=device, requires_grad=True)
    torch.cat([nv.relu(x), x.detach()], 1).backward(torch.arange(8.0, device=device).view(2, 4))
    assert x.grad.tolist() == [[0, 1], [4, 5]]


def test_gradient_with_stride_zero(device):
    x = torch.tensor([1.0, 2.0, 3.0], device=device, requires_grad=True)
    nv.relu(x).sum().backward()
    assert x.grad.tolist() == [1, 1, 1]


def test_alignment_is_not_remembered(device):
    x = torch.ones(1025, dtype=torch.bfloat16, device=device)
    assert nv.relu(x[:1024]).tolist() == nv.relu(x[1:]).tolist() == [1] * 1024


def test_expanded_and_overlapping_inputs(device):
    row = torch.randn(24, device=device)
    for x in (row.expand(5, 24), row[:, None].expand(24, 8), row.unfold(0, 8, 2), row[0].expand(9)):
        check_both_ways(nv.sigmoid, torch.sigmoid, [x.detach()])


def test_zero_dimensions(device):
    check_both_ways(nv.elu, F.elu, [torch.tensor(-0.5, device=device)])
    check_both_ways(nv.relu, F.relu, [torch.tensor(0.5, device=device)])


def test_empty_with_a_bias(device):
    x, bias = (torch.ones(shape, device=device, requires_grad=True) for shape in ((0, 8), (8,)))
    y = nv.bias_activation(x, bias, "relu")
    y.sum().backward()
    assert y.shape == x.grad.shape == (0, 8)
    assert bias.grad.tolist() == [0] * 8


@pytest.mark.parametrize("layout", LAYOUTS, **by_name)
def test_no_hidden_copy(launches, triton_device, layout):
    x = layout(torch.randn(2, 8, 24, device=triton_device)).requires_grad_()
    grad = layout(torch.randn(2, 8, 24, device=triton_device))
    nv.elu(x).backward(grad)
    assert len(launches) == 2
    if not INTERPRETED:  # which copies its arguments
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            torch.autograd.grad(nv.elu(x), x, grad)
        assert "aten::copy_" not in {event.name for event in profile.events()}


def test_offsets_past_32_bits(device):
    x = torch.empty(2**31 + 1, dtype=torch.int8, device=device)[:: 2**30]  # untouched pages cost no memory
    x.copy_(torch.tensor([-1, 2, 3]))
    assert nv.relu(x).tolist() == [0, 2, 3]
    assert nv.neg(x, inplace=True).tolist() == [1, -2, -3]


@needs_gpu
def test_more_than_2_to_the_31_elements():
    x = torch.zeros(2**31 + 1, dtype=torch.float16, device="cuda")
    x[-1] = 2
    y = nv.relu(x.requires_grad_())
    y.backward(y.detach())
    assert y[-2:].tolist() == x.grad[-2:].tolist() == [0, 2]
    assert y.sum() == x.grad.sum() == 2


@needs_gpu
def test_a_bias_on_more_than_2_to_the_31_elements():
    x = torch.zeros(2**19 + 1, 4096, dtype=torch.bfloat16, device="cuda")
    x[-1] = 2
    bias = torch.full((4096,), -1.0, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    y = nv.bias_activation(x, bias, "relu")
    y.backward(x)
    assert y[-2:, -1].tolist() == [0, 1]
    assert bias.grad.tolist() == [2] * 4096


def test_lengths_and_numbers_cause_few_compiles(launches, triton_device):
    for length in range(1, 101):
        x = torch.ones(length * 37 % 101, device=triton_device, requires_grad=True)
        y = nv.leaky_relu(-x, length / 16)
        y.backward(torch.ones_like(y))
        assert y[-1].item() == x.grad[-1].item() == -length / 16
    assert len(set(launches)) <= 4
