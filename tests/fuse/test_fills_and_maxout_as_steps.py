"""Fills and maxout inside a fused function: their values, gradients, launches, and what backward keeps."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torch_nvops as nv

from ..support.memory import bytes_kept


def assert_same_as_unfused(function, *inputs, **tolerance):
    actual, expected = nv.fuse(function, rounding="torch")(*inputs), function(*inputs)
    assert_close(actual, expected, check_stride=True, equal_nan=True, **tolerance)
    incoming, wanted = torch.randn_like(expected), [each for each in inputs if each.requires_grad]
    assert_close(*[torch.autograd.grad(y, wanted, incoming) for y in (actual, expected)], equal_nan=True)


def like(x):
    return {"dtype": x.dtype, "device": x.device}


FILLED = {
    "linspace": lambda x: nv.sin(x * nv.fill_linspace(x.shape, 1, 0.5, **like(x))),
    "a step for each dimension": lambda x: x * nv.fill_linspace(x.shape, 1, (100, 10, 0.25), **like(x)),
    "broadcast": lambda x: x * nv.fill_linspace((x.shape[1],), -1, 0.5, **like(x))[:, None],
    "a mask": lambda x: x.masked_fill(nv.fill_linspace(x.shape[-1:], dtype=torch.int64, device=x.device) > 5, 0),
    "normal": lambda x: x + nv.fill_normal(x.shape, seed=3, **like(x)),
    "uniform": lambda x: x * nv.fill(x.shape, "RANDOM_UNIFORM", 0.9, 1.1, seed=2**64 - 1, **like(x)),
    "a module": lambda x: x * nv.nn.Fill((), "RANDOM_NORMAL", 1, 0.1, seed=5, **like(x))(x.shape[1:]),
    "in rows": lambda x: (x + nv.fill_normal(x.shape, seed=1, **like(x))).softmax(-1),
    "in a slice": lambda x: (x * nv.fill_linspace(x.shape, **like(x)))[..., 3::2] + 1,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FILLED)
def test_a_fill_has_the_values_that_it_has_alone(device, name):
    assert_same_as_unfused(FILLED[name], torch.randn(2, 3, 11, device=device, requires_grad=True))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_a_fill_is_rounded_to_its_own_type(device, dtype):
    def difference(x):
        return x - nv.fill_uniform(x.shape, 0.1, 0.7, seed=1, dtype=dtype, device=device)

    x = nv.fill_uniform((5, 33), 0.1, 0.7, seed=1, dtype=dtype, device=device).double()
    assert not nv.fuse(difference)(x).any()


@pytest.mark.parametrize("name", FILLED)
def test_a_fill_is_never_written_or_kept(launches, triton_device, name):
    x = torch.randn(2, 3, 16, device=triton_device, requires_grad=True)
    assert bytes_kept(nv.fuse(FILLED[name]), x) <= x.nbytes
    assert len(launches) == 1


def test_new_sizes_and_seeds_give_new_values(device):
    noisy = nv.fuse(lambda x, seed: x + nv.fill_normal(x.shape, seed=seed, device=device))
    ramp = nv.fuse(lambda x: x + nv.fill_linspace(x.shape, 0, (1000, 1), device=device))
    for rows, seed in ((2, 1), (3, 1), (5, 2), (2, 2)):
        x = torch.zeros(rows, 8, device=device)
        assert torch.equal(noisy(x, seed), nv.fill_normal(x.shape, seed=seed, device=device))
        assert torch.equal(ramp(x), nv.fill_linspace(x.shape, 0, (1000, 1), device=device))


def test_without_a_seed_each_call_draws_as_it_does_alone(device):
    def noisy(x):
        return x * nv.fill_uniform(x.shape, device=device)

    x, results = torch.ones(9, device=device, requires_grad=True), []
    for function in (nv.fuse(noisy), noisy):
        torch.manual_seed(1)
        results.append([function(x), function(x)])
    assert_close(*results, rtol=0, atol=0)
    assert not torch.equal(*results[0])
    assert torch.equal(torch.autograd.grad(results[0][1].sum(), x)[0], results[0][1])


def test_parameters_may_be_arguments_and_intermediates(device):
    def function(x, mean, log_deviation, steps):
        noise = nv.fill_normal(x.shape, mean, log_deviation.exp(), seed=4, device=device)
        return x * noise + nv.fill_linspace(x.shape, mean, steps, device=device)

    shapes = (3, 4), (1,), (), (2,)
    assert_same_as_unfused(function, *[torch.randn(shape, device=device, requires_grad=True) for shape in shapes])


def with_a_zero(x):
    ramp = nv.fill_linspace(x.shape, 1)
    before = x * ramp
    ramp[0, 0] = 0
    return before + x * ramp


WRITTEN = {
    "written to": with_a_zero,
    "expanded": lambda x: (x * nv.fill_linspace((3,))).expand(2, 3, 3) * 2,
    "returned": lambda x: nv.fill_linspace(x.shape),
    "in a product": lambda x: x + nv.fill_linspace((3, 2)) @ nv.fill_uniform((2, 3), seed=1),
    "transposed": lambda x: x + nv.fill_normal(x.shape, seed=1).t(),
    "sliced": lambda x: x + nv.fill_normal((6, 3), seed=1)[::2],
    "flattened": lambda x: x.flatten() + nv.fill_linspace(x.shape, 0, (10, 1)).flatten(),
    "read": lambda x: x * nv.fill_linspace((), 2).item(),
    "overwritten": lambda x: x + nv.fill_linspace(x.shape).mul_(2),
    "assigned to": lambda x: x + torch.zeros(3, 3).copy_(nv.fill_linspace(x.shape)),
    "as an index": lambda x: x + torch.arange(5.0)[nv.fill_linspace((3,), dtype=torch.int64)],
    "transposed with x": lambda x: (x + nv.fill_normal(x.shape, seed=1)).t() * 2,
}


@pytest.mark.parametrize("name", WRITTEN)
def test_a_fill_is_an_ordinary_tensor_where_it_cannot_be_a_step(name):
    x = torch.randn(3, 3)
    assert_close(nv.fuse(WRITTEN[name])(x), WRITTEN[name](x))


def test_a_table_may_be_kept_from_one_call_to_the_next():
    tables = []

    def function(x):
        if not tables:
            tables.append(nv.fill_linspace((3,), 0, 0.5).cos())
        return x * tables[0]

    x, expected = torch.randn(2, 3), torch.tensor([0, 0.5, 1]).cos()
    for _ in range(3):
        assert_close(nv.fuse(function)(x), x * expected)
    assert_close(tables[0] + 1, expected + 1)


def test_a_write_through_a_view_of_a_fill_is_refused():
    def function(x):
        ramp = nv.fill_linspace(x.shape)
        ramp[:1].zero_()
        return x * ramp

    with pytest.raises(TypeError, match="a write to a fill"):
        nv.fuse(function)(torch.ones(3))


class Wave(torch.nn.Module):
    def forward(self, x, bias):
        wave = nv.sin(x * nv.fill_linspace(x.shape, 1, 0.5, device=x.device))
        return nv.maxout(wave + nv.fill_normal(x.shape, seed=3, device=x.device) + bias, 3) * 2


class Maxout(torch.nn.Module):
    def forward(self, x, bias):
        return nv.maxout(x + bias, 3) * 2


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Wave, Maxout])
def test_in_a_patched_model(launches, triton_device, kind):
    model, x, bias = kind(), with_ties(64, 48, device=triton_device), with_ties(48, device=triton_device)
    expected = model(x, bias)
    nv.patch(model)
    launches.clear()
    assert_close(model(x, bias), expected)
    assert len(launches) == 1


def test_under_vmap_each_example_has_the_same_fill():
    xs = torch.randn(4, 2, 3, 11)
    for name in ("linspace", "normal"):
        assert_close(torch.vmap(nv.fuse(FILLED[name]))(xs), torch.stack([*map(FILLED[name], xs)]))


def with_ties(*shape, device):
    return torch.randint(3, shape, device=device).float().requires_grad_()


@pytest.mark.slow
@pytest.mark.parametrize("grouping", ["adjacent", "strided"])
@pytest.mark.parametrize("pieces", [1, 2, 3, 9, 40])
def test_maxout_between_other_steps(device, pieces, grouping):
    x, bias = with_ties(3, 8 * pieces, device=device), with_ties(8 * pieces, device=device)
    x.data[0, -1] = x.data[1, :] = torch.nan
    assert_same_as_unfused(lambda x, bias: nv.maxout(x + bias, pieces, -1, grouping) * 2, x, bias)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_maxout_over_channels(device, memory_format):
    x = with_ties(2, 6, 4, 4, device=device).contiguous(memory_format=memory_format)
    layer = nv.nn.Maxout(2, dim=1)
    assert_same_as_unfused(lambda x, bias: layer(x + bias).tanh(), x, with_ties(6, 1, 1, device=device))


def test_maxout_before_and_after_rows(device):
    def function(x):
        return nv.maxout(nv.maxout(F.layer_norm(x, (24,)), 2), 3, grouping="strided").log_softmax(-1)

    assert_same_as_unfused(function, torch.randn(5, 24, device=device, requires_grad=True))


def test_maxout_takes_one_launch_and_keeps_one_byte(launches, triton_device):
    x, bias = with_ties(4, 24, device=triton_device), with_ties(24, device=triton_device)
    assert bytes_kept(nv.fuse(lambda x, bias: nv.maxout(x + bias, 3) * 2), x, bias) == 4 * 8
    assert len(launches) == 1


def test_a_step_may_follow_a_view_that_moves_the_rows(device):
    x, y = torch.randn(3, 4, device=device, requires_grad=True), torch.randn(3, device=device, requires_grad=True)
    assert_same_as_unfused(lambda x, y: x.softmax(-1).T * y, x, y)


def test_higher_derivatives_through_maxout():
    function = nv.fuse(lambda x, bias: nv.maxout(x * bias, 3) ** 2)
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(2, 6), (6,)]]
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, inputs)
