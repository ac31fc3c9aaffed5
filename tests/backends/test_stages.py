"""Reductions over any dimensions, and the steps after them, on both back ends, against float64 torch."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import torch_nvops as nv
from benchmarks.kernels.launches import launches_of
from torch_nvops._backends.triton import blocks, pointwise, staged, tiling
from torch_nvops._caching import forget_plans

from ..support.launch_sizes import assert_fills_a_gpu
from ..support.layouts import channels_last, contiguous, offset, reversed_dimensions
from ..support.memory import bytes_kept
from ..support.ranks import on_ranks
from ..support.staged import (
    FUNCTIONS,
    IMAGES,
    as_tuple,
    both_ways,
    bytes_moved,
    channel_norm,
    check,
    group_norm_silu,
    leaves,
    masked_loss,
)

BF16, FP64 = torch.bfloat16, torch.float64
VARIED = ["totals of two shapes", "masked loss", "mean", "amax", "std", "softmax", "modulated group_norm"]
WITH_NO_KERNEL_OF_THEIR_OWN = ["amin", "logsumexp", "log_softmax", "norms", "normalize", "rms_norm", "one group"]


def case(name, device="cpu", dtype=FP64):
    function, *shapes = FUNCTIONS[name]
    return function, leaves(shapes, device, dtype)


@pytest.fixture
def long_folds(monkeypatch, triton_device):
    """Small tensors then take the path of large ones: folds, by blocks that each visit several tiles."""
    monkeypatch.setattr(staged, "TUNING", staged.Tuning(longest_row=0, longest_strided_row=0))
    monkeypatch.setattr(blocks.TUNING, "enough", 2)
    monkeypatch.setattr(tiling, "TUNING", tiling.Tuning(tile_width=32, repeats=3, looping_blocks=3, small_task=1))
    monkeypatch.setattr(pointwise, "TUNING", pointwise.Tuning(warps=1))
    forget_plans()
    yield triton_device
    forget_plans()


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients(name):
    check(*case(name, "cpu", torch.float32))


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name not in WITH_NO_KERNEL_OF_THEIR_OWN])
def test_values_and_gradients_on_triton(triton_device, name):
    check(*case(name, triton_device, torch.float32))


@pytest.mark.slow
@pytest.mark.parametrize("layout", [offset, reversed_dimensions, channels_last])
def test_group_norm_in_any_layout(device, layout):
    x, weight, bias = leaves([IMAGES, (6,), (6,)], device, BF16)
    check(group_norm_silu, [layout(x.detach()).requires_grad_(), weight, bias])


@pytest.mark.slow
@pytest.mark.parametrize("layout", [contiguous, channels_last])
@pytest.mark.parametrize("shape", [(2, 8, 16, 24), (3, 6, 13, 11)], ids=str)
def test_folds_that_many_blocks_share(long_folds, shape, layout):
    def function(x, weight):
        return F.group_norm(x, 2, weight) * x.amax((0, 2, 3), keepdim=True) / x.var()

    x, weight = leaves([shape, shape[1:2]], long_folds)
    check(function, [layout(x.detach()).requires_grad_(), weight])


def test_a_factor_stays_outside_a_total(device):
    x = torch.tensor([1e10, -1e10, 1], dtype=FP64, device=device)
    assert nv.fuse(lambda x: x.sum() * 1e300)(x) == 1e300


def test_integers_stay_exact(device):
    x = torch.randint(-(2**55), -1, (5, 7), device=device)
    function = lambda x: (x.sum() + 1, x.sum(0), x.amax(0), x.amin(), (x < -(2**54)).sum() * 2)  # noqa: E731
    assert_close(nv.fuse(function)(x), function(x), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("dim", [0, 1])
def test_a_large_mean_or_an_outlier_does_not_spoil_a_variance(device, dim):
    x = torch.randn(100, 40, 3, device=device)
    x[..., 0] += 1e4
    x[0, 0, 1] = 1e4
    x[..., 2] = 1e3 / 3
    assert_close(nv.fuse(lambda x: x.var(dim))(x).double(), x.double().var(dim), rtol=2e-4, atol=0)


@pytest.mark.parametrize("scale", [1e18, 1e-25])
def test_std_has_the_range_of_its_result(device, scale):
    x = torch.randn(40, 3, device=device) * scale
    assert_close(nv.fuse(lambda x: x.std(0))(x).double(), x.double().std(0), rtol=1e-5, atol=0)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("name", ["sum", "mean", "amax", "var", "logsumexp", "softmax", "log_softmax"])
def test_nan_infinite_single_and_empty(device, name):
    def function(x):
        return getattr(x, name)(0)

    x = torch.randn(11, 5, device=device)
    x[-1, 0], x[0, 1], x[1, 2], x[:, 3] = math.nan, math.inf, -math.inf, -math.inf
    for each in (x, x[:1], x[:, :0], *([] if name == "amax" else [x[:0]])):
        assert_close(nv.fuse(function)(each), function(each), equal_nan=True)


def test_ties_of_a_maximum_share_its_gradient_evenly(device):
    x = torch.tensor([[3.0, 3, 1], [3, 0, 0]], device=device, requires_grad=True)
    (gradient,) = torch.autograd.grad(nv.fuse(lambda x: x[..., :2].amax())(x), x)
    assert_close(gradient.cpu(), torch.tensor([[1.0, 1, 0], [1, 0, 0]]) / 3)


def test_noise_keeps_its_numbering(device):
    (x,) = leaves([IMAGES], device)
    torch.manual_seed(1)
    mask = nv.dropout(torch.ones_like(x), 0.5)
    for function in (lambda x: F.group_norm(x, 2), lambda x: x.softmax(1), lambda x: F.instance_norm(x)):
        torch.manual_seed(1)
        assert_close(nv.fuse(lambda x: F.dropout(function(x), 0.5))(x), function(x) * mask)  # noqa: B023


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda x: F.group_norm(x, 4), RuntimeError),
        (lambda x: F.group_norm(x, 2, x[0, :2, 0, 0]), RuntimeError),
        (lambda x: F.group_norm(x[:1, :, :1, :1], 6), ValueError),
        (lambda x: F.instance_norm(x[..., :1, :1]), ValueError),
        (lambda x: x[:0].amax(0), IndexError),
        (lambda x: x.sum((1, -3)), RuntimeError),
    ],
)
def test_errors_are_torchs(function, error):
    for each in (function, nv.fuse(function)):
        with pytest.raises(error):
            each(torch.ones(IMAGES))


# Sizes, launches and memory


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (masked_loss, lambda b, t: [(b, t, 5), (b, t), (b, t)]),
        (masked_loss, lambda b, t: [(b * t, 6), (b * t,), (b * t,)]),
        (lambda x, w: (x - x.mean(0)) * w, lambda b, t: [(b, t, 4), (4,)]),
        (lambda x, w: (x + w).logsumexp(-1).mean(), lambda b, t: [(b * t, 6), (6,)]),
        (lambda x, y: x.mean() * y.square().mean(), lambda b, t: [(b, t, 2), (2, 3, 2)]),
    ],
)
def test_sizes_that_are_1_or_equal_by_chance(triton_device, function, shapes):
    for b, t in [(1, 3), (2, 3), (4, 2), (2, 2)]:
        check(function, leaves(shapes(b, t), triton_device))


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (masked_loss, lambda n: [(2, n, 9000), (2, n), (2, n)]),
        (group_norm_silu, lambda n: [(n, 8, 64, 64), (8,), (8,)]),
    ],
)
def test_a_new_leading_size_is_not_split_again(function, shapes):
    def step(*sizes):
        for size in sizes:
            inputs = [torch.empty(shape, requires_grad=True) for shape in shapes(size)]
            result = nv.fuse(function)(*inputs)
            torch.autograd.grad(result, inputs, torch.empty_like(result))

    counts = []
    for sizes in ([40], [40, 44, 48]):
        with mock.patch.object(staged, "split", wraps=staged.split) as split:
            assert launches_of(lambda: step(*sizes))  # noqa: B023
        counts.append(split.call_count)
    assert counts[0] == counts[1]


@pytest.mark.slow
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("shape", [(1, 128, 512, 512), (16, 320, 64, 64), (2, 1280, 8, 8), (64, 512, 7, 7)], ids=str)
def test_group_norm_fills_a_gpu_and_takes_two_passes_each_way(shape, memory_format):
    x = torch.empty(shape, dtype=BF16, memory_format=memory_format)
    weight, bias = torch.empty(2, shape[1], dtype=BF16)
    forward, backward = both_ways(lambda x, w, b: F.silu(F.group_norm(x, 32, w, b)), x, weight, bias)
    assert_fills_a_gpu(forward + backward)
    assert (len(forward), len(backward)) == (3, 4)
    if shape[-1] >= 64:
        assert bytes_moved(forward) <= 3.1 * x.nbytes
        assert bytes_moved(backward) <= 5.2 * x.nbytes


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_norm_over_channels_takes_one_pass_each_way(memory_format):
    x = torch.empty(32, 96, 56, 56, dtype=BF16, memory_format=memory_format)
    forward, backward = both_ways(channel_norm, x, torch.empty(96, dtype=BF16))
    assert_fills_a_gpu(forward + backward)
    assert (len(forward), len(backward)) == (1, 2)


def test_totals_share_their_finishing_launch():
    x, mask = torch.empty(2, 4096, 1024)
    forward, backward = both_ways(lambda x, mask: (x * mask).sum() / mask.sum() + x.square().mean(), x, mask)
    assert_fills_a_gpu(forward + backward)
    assert len(forward) == 2
    assert bytes_moved(backward) <= 4.01 * x.nbytes


def test_backward_keeps_the_inputs_and_two_numbers_a_group(device):
    inputs = leaves([(2, 6, 8, 8), (6,), (6,)], device, BF16)
    assert bytes_kept(nv.fuse(group_norm_silu), *inputs) == sum(each.nbytes for each in inputs) + 2 * 4 * (2 * 2)


def test_a_residuals_gradient_is_not_copied():
    x, residual = leaves([(4, 3), (4, 3)], "cpu")
    y, upstream = nv.fuse(lambda x, residual: x.softmax(0) + residual)(x, residual), torch.ones(4, 3)
    assert torch.autograd.grad(y, residual, upstream)[0].data_ptr() == upstream.data_ptr()


@pytest.mark.slow
@pytest.mark.parametrize("rounding", ["once", "torch"])
def test_the_same_bits_with_and_without_gradients(triton_device, rounding):
    function = nv.fuse(lambda x: F.silu(x) * F.silu(x).mean(0) * F.group_norm(x, 2), rounding=rounding)
    (x,) = leaves([(9, 4, 40)], triton_device, torch.float16)
    assert torch.equal(function(x), function(x.detach()))


# With the rest of PyTorch


def written_out(function):
    """Torch's own norms lack some higher derivatives."""

    def group_norm(x, groups, weight=None, bias=None, eps=1e-5):
        rows = x.reshape(len(x), groups, -1)
        y = ((rows - rows.mean(-1, True)) / (rows.var(-1, False, True) + eps).sqrt()).view(x.shape)
        y = y if weight is None else y * weight[:, None, None]
        return y if bias is None else y + bias[:, None, None]

    return mock.patch.object(F, "group_norm", group_norm)(function)


def number_from(results):
    return sum(each.sin().sum() for each in as_tuple(results))


def derivatives(function, inputs, order):
    found = [as_tuple(function(*inputs))]
    for _ in range(order):
        found.append(torch.autograd.grad(number_from(found[-1]), inputs, create_graph=True, materialize_grads=True))
    return found


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIED)
def test_second_derivatives(name):
    function, inputs = case(name)
    assert_close(derivatives(nv.fuse(function), inputs, 2), derivatives(written_out(function), inputs, 2))


@pytest.mark.slow
def test_second_derivatives_on_triton(triton_device):
    function, inputs = case("group_norm", triton_device)
    assert_close(derivatives(nv.fuse(function), inputs, 2), derivatives(written_out(function), inputs, 2))


def batched(function):
    def run(x, *others):
        return torch.vmap(function, (0, *[None] * len(others)))(torch.stack([x, x.sin()]), *others)

    return run


TRANSFORMS = {
    "jvp": lambda f: lambda *inputs: torch.func.jvp(f, inputs, tuple(each.cos() for each in inputs)),
    "vmap": batched,
    "per-sample gradients": lambda f: batched(torch.func.grad(lambda *inputs: number_from(f(*inputs)))),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIED)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms(transform, name):
    function, inputs = case(name)
    assert_close(*(TRANSFORMS[transform](f)(*inputs) for f in (nv.fuse(function), written_out(function))))


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIED)
def test_either_pass_under_a_mode(name):
    function, inputs = case(name)
    expected = torch.autograd.grad(number_from(function(*inputs)), inputs)
    with FlopCounterMode(display=False):
        number = number_from(nv.fuse(function)(*inputs))
    assert_close(torch.autograd.grad(number, inputs, retain_graph=True), expected)
    with FlopCounterMode(display=False):
        assert_close(torch.autograd.grad(number, inputs), expected)


class Model(nn.Module):
    def forward(self, x, weight, bias):
        return nv.fuse(lambda: group_norm_silu(x, weight, bias).mean() / x.std())()


def test_compile_and_export():
    inputs = tuple(leaves([IMAGES, (6,), (6,)], "cpu"))
    expected = group_norm_silu(*inputs).mean() / inputs[0].std()
    assert_close(torch.export.export(Model(), inputs).module()(*inputs), expected)
    assert_close(
        torch.compile(nv.fuse(group_norm_silu), backend="eager", fullgraph=True)(*inputs), group_norm_silu(*inputs)
    )


@pytest.mark.slow
@on_ranks
def test_dtensors():
    mesh = init_device_mesh("cpu", (2,))
    for name in ("totals of two shapes", "mean", "amax", "std", "group_norm"):
        function, wholes = case(name)
        for placement in (Shard(0), Shard(1)):
            placements = [placement] + [Replicate()] * len(wholes[1:])
            tensors = [
                distribute_tensor(t.detach(), mesh, [p]).requires_grad_()
                for t, p in zip(wholes, placements, strict=True)
            ]
            actual, expected = nv.fuse(function)(*tensors).full_tensor(), function(*wholes)
            assert_close(actual, expected)
            gradients = [each.full_tensor() for each in torch.autograd.grad(actual.sin().sum(), tensors)]
            assert_close(gradients, torch.autograd.grad(expected.sin().sum(), wholes))
