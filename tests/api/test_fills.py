"""The fills' values, layouts, generators and errors. tests/ops/test_philox.py pins the random stream."""

import copy
import math
import pickle
from fractions import Fraction

import numpy as np
import pytest
import scipy.stats
import torch

import torch_nvops as nv
from torch_nvops._backends.eager import cpu

from ..conftest import TRITON_DEVICE, needs_gpu
from ..support.fill_parts import write_part
from ..support.layouts import LAYOUTS

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32, torch.float64)
each_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)
each_random = pytest.mark.parametrize("fill", [nv.fill_uniform, nv.fill_normal], ids=["uniform", "normal"])


def test_linspace_steps(device):
    assert nv.fill_linspace((3, 4), 1, (100, 10), device=device).flatten()[:5].tolist() == [1, 11, 21, 31, 101]
    assert nv.fill_linspace((2, 2), 1, -0.5, device=device).tolist() == [[1, 0.5], [0, -0.5]]
    assert nv.fill_linspace((), 7, (), device=device).tolist() == 7
    assert nv.fill_linspace((0, 3), 7, (1, 2), device=device).shape == (0, 3)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [*FLOATS, torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("shape", [(3, 1, 1001), (5, 3, 200)], ids=str)
def test_linspace_in_every_type(device, shape, dtype):
    alpha, beta = (0.1, (-7.3, 1e3, 0.013)) if dtype.is_floating_point else (5, (-700, 1000, 3))
    expected = torch.from_numpy(alpha + np.tensordot(beta, np.indices(shape), 1)).to(dtype)
    values = nv.fill_linspace(shape, alpha, beta, dtype=dtype, device=device)
    tolerance = {"rtol": torch.finfo(dtype).eps, "atol": 1e-14} if dtype.is_floating_point else {}
    torch.testing.assert_close(values.cpu(), expected, **tolerance)


@each_float
def test_an_infinite_step_adds_nothing_at_index_0(device, dtype):
    inf, place = math.inf, {"dtype": dtype, "device": device}
    for step in (inf, torch.tensor(inf, device=device), torch.tensor(inf, device=device, requires_grad=True)):
        assert nv.fill_linspace((3,), 2, step, **place).tolist() == [2, inf, inf]
    assert nv.fill_linspace((2, 8), 2, (-inf, 1), **place).tolist() == [list(range(2, 10)), [-inf] * 8]
    assert nv.fill_linspace((2, 8), 2, (1, inf), **place).tolist() == [[2] + [inf] * 7, [3] + [inf] * 7]
    assert nv.fill_linspace((), 2, inf, **place).tolist() == 2
    assert nv.fill_linspace((2,), 2, math.nan, **place).isnan().all()


@pytest.mark.slow
def test_an_infinite_step_in_a_compiled_function():
    function = torch.compile(lambda step: nv.fill_linspace((3,), 2, step), backend="aot_eager", fullgraph=True)
    assert [function(step).tolist() for step in (1.0, math.inf)] == [[2, 3, 4], [2, math.inf, math.inf]]


def test_linspace_is_exact_beyond_2_to_the_53(device):
    for alpha in (2**53 + 1, torch.tensor(2**53 + 1, device=device)):
        assert nv.fill_linspace((3,), alpha, dtype=torch.int64, device=device).tolist() == [
            2**53 + i for i in (1, 2, 3)
        ]


def test_linspace_is_right_beyond_index_2_to_the_24():
    tail = nv.fill_linspace((2**24 + 4,), -(2**24), 1, device=TRITON_DEVICE)[-4:]
    assert tail.tolist() == [0, 1, 2, 3]


@pytest.mark.slow
def test_parameters_may_be_tensors_of_any_type(device):
    alpha, steps = torch.tensor([1], dtype=torch.uint8, device=device), torch.tensor([100, 0, 10.0], device=device)[::2]
    assert nv.fill_linspace(torch.tensor([2, 2]), alpha, steps).tolist() == [[1, 11], [101, 111]]
    assert nv.fill_linspace((2, 2), alpha, (100, 10)).tolist() == [[1, 11], [101, 111]]
    for fill in (nv.fill_uniform, nv.fill_normal):
        expected = fill((50,), 1, 2.5, seed=3, device=device)
        assert torch.equal(fill((50,), alpha, torch.tensor(2.5, dtype=torch.bfloat16), seed=3), expected)
        assert fill((50,), torch.tensor(math.nan), 2, device=device).isnan().all()


@pytest.mark.slow
@each_float
@pytest.mark.parametrize(
    ("alpha", "beta"), [(0, 1), (0.1, 0.7), (-1.0001, -0.99), (-1e-7, 0), (1000, 1005), (1, 1 + 1e-7)]
)
def test_uniform_stays_in_range_after_rounding(device, dtype, alpha, beta):
    values = nv.fill_uniform((4000,), alpha, beta, seed=1, dtype=dtype, device=device)
    assert alpha <= values.min().item() <= values.max().item() < beta
    if torch.tensor(beta, dtype=dtype) > torch.tensor(alpha, dtype=dtype):  # torch rounds a number before it compares
        assert ((values >= alpha) & (values < beta)).all()


@each_float
def test_uniform_without_room_gives_alpha(device, dtype):
    for alpha in (0.0, 0.1, -3.0):
        values = nv.fill_uniform((9,), alpha, alpha, seed=1, dtype=dtype, device=device)
        assert torch.equal(values, torch.full_like(values, alpha))


@pytest.mark.slow
@each_float
def test_distributions(dtype):
    """On the host. The other tests tie the kernels' values to these."""
    count = 10**6
    uniform = nv.fill_uniform((count,), seed=0, dtype=dtype).double().numpy()
    normal = nv.fill_normal((count,), seed=0, dtype=dtype).double().numpy()
    rounding = torch.finfo(dtype).eps / 2
    assert 0 <= uniform.min() <= uniform.max() < 1
    for values, cdf in ((uniform, lambda x: x), (normal, scipy.stats.norm.cdf)):
        assert np.abs(cdf(np.sort(values)) - np.arange(count) / count).max() < 2 / math.sqrt(count) + rounding
        for power in (1, 2):
            for lag in (1, 2, 4, 8):
                assert abs(np.corrcoef(values[lag:] ** power, values[:-lag] ** power)[0, 1]) < 4.5 / math.sqrt(count)
    assert abs((np.abs(normal) > 3.5).sum() - 465) < 4 * math.sqrt(465)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_neighbours_are_jointly_uniform(dtype):
    """In 16 bits, the two come from one word."""
    uniform = nv.fill_uniform((2**18, 2), seed=5, dtype=dtype).double().numpy()
    normal = scipy.stats.norm.cdf(nv.fill_normal((2**18, 2), seed=5, dtype=dtype).double().numpy())
    for pairs in (uniform, normal):
        cells = np.histogram2d(*pairs.T, bins=16, range=[[0, 1], [0, 1]])[0]
        assert scipy.stats.chisquare(cells.ravel()).pvalue > 1e-3


@pytest.mark.slow
@each_float
@each_random
def test_the_back_ends_agree(triton_device, fill, dtype):
    arguments = {"shape": (20001,), "alpha": -2, "beta": 3, "seed": 11, "dtype": dtype}
    values = fill(**arguments, device=triton_device).cpu()
    with nv.backend("eager"):
        expected = fill(**arguments)
    floor = 2e-14 if dtype == torch.float64 else 1e-5 if dtype == torch.float32 else 3e-5
    torch.testing.assert_close(values, expected, rtol=torch.finfo(dtype).eps, atol=floor)


@pytest.mark.slow
@each_random
def test_a_value_depends_on_the_seed_and_the_index_alone(device, fill):
    long = fill((5000,), seed=1, device=device)
    for shape in [(), (1,), (3, 7), (4099,)]:
        assert torch.equal(fill(shape, seed=1, device=device).flatten(), long[: math.prod(shape)])
    for seed in (1 + 2**64, 1 - 2**128, np.int8(1)):
        assert torch.equal(fill((9,), seed=seed, device=device), long[:9])
    assert not torch.equal(fill((9,), seed=1 + 2**32, device=device), long[:9])


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("shape", "dtype"), [((2, 3, 5, 7), torch.float32), ((3, 2, 16), torch.bfloat16)], ids=str)
def test_in_place_in_any_layout(device, layout, shape, dtype):
    tensor = layout(torch.zeros(shape, dtype=dtype, device=device))
    storage, version = tensor.new_empty(0).set_(tensor.untyped_storage()).zero_(), tensor._version
    assert nv.uniform_(tensor, 1, 2, seed=4) is tensor
    assert torch.equal(tensor, nv.fill_uniform(shape, 1, 2, seed=4, dtype=dtype, device=device))
    assert tensor._version > version
    assert storage.count_nonzero() == tensor.numel()  # the gaps are as they were


def test_in_place_launches_one_kernel(launches, triton_device):
    tensor = torch.zeros(5, 6, device=triton_device).t()
    nv.normal_(tensor, 1, 2, seed=4)
    assert len(launches) == 1
    assert torch.equal(tensor, nv.fill_normal((6, 5), 1, 2, seed=4, device=triton_device))


def test_in_place_follows_torchs_rules():
    weight = torch.nn.Parameter(torch.zeros(4))
    with pytest.raises(RuntimeError, match="leaf"):
        nv.uniform_(weight)
    with pytest.raises(RuntimeError, match="more than one element"):
        nv.normal_(torch.zeros(1).expand(4))
    with torch.inference_mode():
        frozen = torch.zeros(4)
    with pytest.raises(RuntimeError, match="inference"):
        nv.uniform_(frozen)
    assert not weight.any()
    assert not frozen.any()
    with torch.no_grad():
        assert nv.uniform_(weight, 1, 2).min() >= 1
    nv.normal_(weight * 2).sum().backward()
    assert not weight.grad.any()


def test_a_parameter_may_lie_in_the_tensor_that_is_written(device):
    tensor = torch.ones(5000, device=device)
    assert torch.equal(nv.normal_(tensor, tensor[0], seed=1), nv.fill_normal((5000,), 1, seed=1, device=device))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dtype"), [("fill_uniform", torch.float32), ("fill_normal", torch.bfloat16)], ids=str)
@pytest.mark.parametrize(
    "box",
    [np.s_[1:3, 0:5, 0:24], np.s_[0:3, 2:5, 8:24], np.s_[0:2, 1:4, 3:14], np.s_[0:3, 0:5, 7:8], np.s_[3:3, 0:5, 0:24]],
)
def test_a_shard_has_the_values_of_the_whole(device, name, dtype, box, monkeypatch):
    whole = getattr(nv, name)((3, 5, 24), 1, 2, seed=9, dtype=dtype, device=device)
    monkeypatch.setattr(cpu, "BLOCK", 30)
    shard = torch.zeros_like(whole[box])
    write_part(shard, name, whole.shape, [each.start for each in box], torch.tensor(9, device=device), 1.0, 2.0)
    assert torch.equal(shard, whole[box])


@pytest.mark.slow
@each_random
def test_generators(device, fill):
    def generator():
        return torch.Generator(device).manual_seed(3)

    torch.manual_seed(3)
    first, second = fill((8,), device=device), fill((8,), device=device)
    assert not torch.equal(first, second)
    torch.manual_seed(3)
    assert torch.equal(fill((8,), generator=generator(), device=device), first)
    assert torch.equal(nv.fill((8,), fill.__name__, generator=generator(), device=device), first)
    fill((8,), seed=1, device=device)
    assert torch.equal(fill((8,), device=device), first)  # the default generator had not moved


def test_defaults_are_those_of_torchs_factories():
    torch.set_default_dtype(torch.float64)
    try:
        assert nv.fill_linspace((2,)).dtype == torch.ops.nvops.fill_normal([2]).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    with torch.device("meta"):
        assert all(nv.fill((2**40,), op).is_meta for op in nv.FillOperation)


@pytest.mark.parametrize(
    ("op", "name"), [(0, "fill_linspace"), ("kRANDOM_UNIFORM", "fill_uniform"), (2, "fill_normal")]
)
def test_every_spelling_gives_the_same(op, name):
    seed = {"seed": 2} if op else {}
    expected, ops, number = getattr(nv, name)((2, 3), 1, 3, **seed), torch.ops.nvops, nv.nn.Fill((), op).op
    results = [
        nv.fill([np.int32(2), 3], op, Fraction(1), np.float32(3), **seed),
        nv.nn.Fill((2, 3), op, 1, 3, **seed)(),
    ]
    for parameters in ((1, 3), (torch.tensor(1), torch.tensor(3))):
        results += [getattr(ops, name)([2, 3], *parameters, **seed), ops.fill([2, 3], number, *parameters, **seed)]
        if op:
            results.append(getattr(ops, name.removeprefix("fill_") + "_")(torch.empty(2, 3), *parameters, **seed))
    assert all(torch.equal(result, expected) for result in results)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nv.fill_uniform(3), TypeError, "fill_uniform: shape must be a sequence"),
        (lambda: nv.fill_uniform(""), TypeError, "fill_uniform: shape must be a sequence"),
        (lambda: nv.fill_uniform((2.0,)), TypeError, "shape must be"),
        (lambda: nv.fill_uniform(torch.ones(2)), TypeError, "shape must be"),
        (lambda: nv.fill_normal((2, -1)), ValueError, "fill_normal: shape must have no negative"),
        (lambda: nv.fill_normal((2,), "0"), TypeError, "alpha must be a real number"),
        (lambda: nv.fill_normal((2,), 10**400), ValueError, "alpha must fit in"),
        (lambda: nv.fill_normal((2,), 0, (1,)), TypeError, "beta must be a real number"),
        (lambda: nv.fill_normal((2,), torch.ones(2)), ValueError, "alpha must have one element"),
        (lambda: nv.fill_normal((2,), torch.tensor(1j)), TypeError, "alpha must be float16"),
        (lambda: nv.fill_normal((2,), torch.ones(()), -1), ValueError, "beta, the deviation, must be at least 0"),
        (lambda: torch.ops.nvops.fill_normal([2], 0, -1), ValueError, "beta, the deviation"),
        (lambda: nv.fill_uniform((2,), 2, 1), ValueError, "alpha must be at most beta"),
        (lambda: nv.fill_uniform((2,), 0, math.nan), ValueError, "beta must be finite"),
        (
            lambda: nv.fill_uniform((2,), 0, 1e5, dtype=torch.float16),
            ValueError,
            "beta must be finite in torch.float16",
        ),
        (lambda: nv.fill_uniform((2,), -3e38, 3e38), ValueError, "beta - alpha must be finite"),
        (lambda: nv.fill_uniform((2,), dtype=torch.int32), TypeError, "dtype must be"),
        (lambda: nv.fill_uniform((2,), seed=1.0), TypeError, "seed must be an integer"),
        (lambda: nv.fill_uniform((2,), generator=1), TypeError, "generator must be a torch.Generator"),
        (lambda: nv.fill_uniform((2,), seed=1, generator=torch.Generator()), ValueError, "generator must be None"),
        (lambda: nv.fill_linspace((2,), dtype=torch.bool), TypeError, "int32 or int64"),
        (lambda: nv.fill_linspace((2, 2), 0, (1,)), ValueError, "one for each of 2 dimensions"),
        (lambda: nv.fill_linspace((2, 2), 0, torch.ones(3)), ValueError, "one for each of 2 dimensions"),
        (lambda: nv.fill_linspace((2,), 0, [torch.ones(())]), TypeError, "not a sequence of tensors"),
        (lambda: nv.fill_linspace((2,), 0.5, dtype=torch.int32), ValueError, "alpha must be a whole number"),
        (lambda: nv.fill_linspace((2,), torch.ones(()), dtype=torch.int32), TypeError, "an integer tensor"),
        (lambda: nv.fill_linspace((2,), 2**31 - 1, dtype=torch.int32), ValueError, "fit in torch.int32"),
        (lambda: nv.fill_linspace((1,), 0, 2**63, dtype=torch.int64), ValueError, "fit in torch.int64"),
        (lambda: nv.fill((2,), "LINSPACE", seed=1), ValueError, "fill: seed and generator must be None"),
        (lambda: nv.fill((2,), 3), ValueError, "fill: op must be one of LINSPACE"),
        (lambda: nv.uniform_([0.0]), TypeError, "uniform_: tensor must be a tensor"),
        (lambda: nv.normal_(torch.arange(2)), TypeError, "normal_: tensor must be a floating-point"),
        (lambda: nv.fuse(lambda x: nv.uniform_(x))(torch.ones(2)), TypeError, "cannot fuse uniform_"),
        (lambda: nv.nn.Fill((2,), "RANDOM_UNIFORM", 2), ValueError, "Fill: alpha must be at most beta"),
    ],
)
def test_bad_arguments(call, error, message):
    state = torch.get_rng_state()
    with pytest.raises(error, match=message):
        call()
    assert torch.equal(torch.get_rng_state(), state)


def test_the_module():
    layer = nv.nn.Fill((3,), "LINSPACE", 1, 2)
    assert repr(layer) == "Fill(shape=(3,), op=LINSPACE, alpha=1, beta=2)"
    assert layer(torch.tensor([2]), beta=torch.tensor(0.5)).tolist() == [1, 1.5]
    assert layer().tolist() == [1, 3, 5]
    layer.shape, layer.alpha, layer.dtype = (2,), 0, torch.int64
    assert torch.equal(layer.half()(), torch.tensor([0, 2]))  # as with buffers, integers stay
    layer.op, layer.seed, layer.dtype = "RANDOM_NORMAL", 1, torch.float32
    expected = nv.fill_normal((2,), 0, 2, seed=1, dtype=torch.float64)
    for twin in (layer.double(), copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(twin(), expected)
    assert layer.to("meta")().is_meta
    assert not layer.state_dict()


def test_the_module_learns_its_parameters():
    layer = nv.nn.Fill((4,), "LINSPACE", beta=torch.nn.Parameter(torch.ones(())))
    layer().sum().backward()
    assert {name: each.grad.item() for name, each in layer.named_parameters()} == {"beta": 6}


@pytest.mark.parametrize("op", nv.FillOperation)
def test_lengths_and_numbers_compile_one_kernel(launches, triton_device, op):
    """As for any operator, there is one for whole groups of 8 elements, and one for other lengths."""
    for lengths in ((1, 2, 17), (8, 16, 4096)):
        launches.clear()
        for n in lengths:
            nv.fill((n,), op, n, 2 * n, seed=n if op else None, device=triton_device)
        assert len(launches) == 3
        assert len(set(launches)) == 1


@needs_gpu
def test_more_than_2_to_the_31_elements():
    count = 2**31 + 5
    tail = nv.fill_uniform((count,), seed=1, dtype=torch.float16, device="cuda")[-9:].cpu()
    expected = torch.empty_like(tail)
    write_part(expected, "fill_uniform", (count,), (count - 9,), seed=1)
    assert torch.equal(tail, expected)
    assert nv.fill_linspace((count,), -(2**31), dtype=torch.float16, device="cuda")[-3:].tolist() == [2, 3, 4]
