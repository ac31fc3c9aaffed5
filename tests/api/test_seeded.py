"""`nv.seeded`. Its stream never changes: the expected values come from tests/support/philox.py."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import init
from torch.testing import assert_close

import torch_nvops as nv

from ..support.layouts import LAYOUTS
from ..support.philox import FLOATS, SEEDS, assert_normal, uniform
from ..support.seeded_draws import INITIALISERS, normal_draw, seed_of


def uniform_draw(seed, draw, count=4, dtype=torch.float32):
    return uniform(seed_of(seed, draw), range(count), dtype)


def assert_near(actual, expected):
    assert_close(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.fixture(autouse=True)
def generator_stands_still(seeded):
    state = torch.get_rng_state()
    yield
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("seed", [*SEEDS[::2], -5, 2**70 + 1])
def test_the_stream(seed, dtype, device):
    with nv.seeded(seed):
        draws = [draw(10, dtype=dtype, device=device).cpu() for draw in (torch.rand, torch.randn, torch.rand)]
    assert torch.equal(draws[0], uniform_draw(seed, 0, 10, dtype))
    assert_normal(draws[1], seed_of(seed, 1))
    assert torch.equal(draws[2], uniform_draw(seed, 2, 10, dtype))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode, partial(torch.device, "cpu")])
def test_every_spelling_of_a_draw(mode):
    ones = torch.ones(4)
    with mode(), nv.seeded(np.int64(3)):
        uniforms = [
            torch.rand(4, generator=None),
            torch.rand(4, out=torch.empty(0)),
            torch.rand_like(ones.long(), dtype=torch.float32),
            torch.ops.aten.rand_like(ones, out=torch.empty(0)),
            (torch.empty(4).uniform_(to=2)) / 2,
        ]
        normals = [
            torch.randn(4, out=torch.empty(0)),
            torch.randn_like(ones),
            (torch.empty(4).normal_(1, 2) - 1) / 2,
            (torch.normal(1, 2, (4,)) - 1) / 2,
            (torch.normal(1, 2, (4,), out=torch.empty(0)) - 1) / 2,
            torch.normal(ones) - 1,
            (torch.normal(ones, 2, out=torch.empty(0)) - 1) / 2,
            (torch.normal(1, 2 * ones) - 1) / 2,
            (torch.normal(ones[0], 2 * ones) - 1) / 2,
        ]
    assert_near(uniforms, [uniform_draw(3, n) for n in range(5)])
    assert_near(normals, [normal_draw(3, n) for n in range(5, 14)])


def test_noise_in_a_fused_function(device):
    fused = nv.fuse(lambda x: (x + torch.rand_like(x), x + torch.randn_like(x)))
    with nv.seeded(3):
        draws = *fused(torch.zeros(4, device=device)), torch.rand(4)
    assert_near([each.cpu() for each in draws], [uniform_draw(3, 0), normal_draw(3, 1), uniform_draw(3, 2)])


def test_complex_draws():
    with nv.seeded(3):
        first, second = (torch.view_as_real(draw(2, dtype=torch.complex64)) for draw in (torch.rand, torch.randn))
    assert_near([first.flatten(), second.flatten()], [uniform_draw(3, 0), normal_draw(3, 1) / math.sqrt(2)])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(layout):
    tensor = layout(torch.zeros(2, 3, 2, 2))
    with nv.seeded(1):
        assert tensor.uniform_() is tensor
        like = torch.rand_like(tensor)
    assert like.stride() == torch.empty_like(tensor).stride()
    assert_close([tensor.flatten(), like.flatten()], [uniform_draw(1, n, 24) for n in (0, 1)], rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", INITIALISERS)
def test_an_initialiser_depends_on_the_seed_alone(name, triton_device):
    def weights(seed, tensor):
        with nv.seeded(seed):
            return INITIALISERS[name](torch.nn.Parameter(tensor)).detach().cpu()

    transposed = weights(5, torch.empty(6, 4, device=triton_device).t())
    with nv.backend("eager"):
        assert_near(weights(5, torch.empty(4, 6)), transposed)
        assert not torch.allclose(weights(6, torch.empty(4, 6)), transposed)


def test_a_layers_weights():
    with nv.seeded(9):
        layer = torch.nn.Linear(4, 2)
    assert_near([layer.weight.flatten(), layer.bias], [uniform_draw(9, 0, 8) - 0.5, uniform_draw(9, 1, 2) - 0.5])


def test_the_zeros_of_a_sparse_initialiser():
    with nv.seeded(9):
        column = init.sparse_(torch.empty(8, 1), 0.5, std=1)[:, 0]
    zeros = uniform_draw(9, 1, 8, torch.float64).argsort()[:4]
    assert_near(column, normal_draw(9, 0, 8).index_fill(0, zeros, 0))


def test_draws_count_on_the_meta_device_and_with_no_elements():
    with nv.seeded(2):
        with torch.device("meta"):
            assert torch.nn.Linear(3, 3).weight.is_meta and torch.randn(3).is_meta
        torch.rand(0)
        assert torch.equal(torch.rand(4), uniform_draw(2, 4))


def test_other_draws_are_left_alone():
    def others():
        with torch.random.fork_rng():
            own = torch.Generator().manual_seed(1)
            named = torch.rand(3, generator=own), init.normal_(torch.empty(3), generator=own)
            return *named, torch.randperm(9), torch.randint(9, (3,)), nv.fill_normal((3,)), nv.dropout(torch.ones(9))

    expected = others()
    with nv.seeded(2):
        assert_close(others(), expected)
        assert torch.equal(torch.rand(4), uniform_draw(2, 0))


def test_nesting():
    with nv.seeded(1):
        first = torch.rand(4)
        with pytest.raises(KeyError), nv.seeded(2):
            inner = torch.rand(4)
            raise KeyError
        second = torch.rand(4)
    assert_close([first, inner, second], [uniform_draw(1, 0), uniform_draw(2, 0), uniform_draw(1, 1)])


def test_it_is_local_to_its_thread():
    with torch.random.fork_rng():
        expected = torch.rand(4)
    draw = nv.seeded(2)(partial(torch.rand, 4))
    with torch.random.fork_rng(), ThreadPoolExecutor(1) as thread, nv.seeded(1):
        elsewhere = [thread.submit(each).result() for each in (partial(torch.rand, 4), draw, draw)]
        here = torch.rand(4)
    assert_close([*elsewhere, here], [expected, uniform_draw(2, 0), uniform_draw(2, 0), uniform_draw(1, 0)])


def test_autograd_sees_the_draw_as_torchs():
    leaf = torch.ones(4, requires_grad=True)
    with nv.seeded(1):
        assert torch.randn(4, requires_grad=True).requires_grad
        (leaf + (leaf * 3).uniform_()).sum().backward()
        with pytest.raises(RuntimeError, match="a leaf Variable that requires grad"):
            leaf.uniform_()
    assert leaf.tolist() == leaf.grad.tolist() == [1] * 4


@pytest.mark.parametrize(
    "bad",
    [
        lambda: torch.empty(2).uniform_(2, 1),
        lambda: torch.empty(2, dtype=torch.float16).uniform_(0, 1e9),
        lambda: torch.empty(2).normal_(0, -1),
        lambda: torch.normal(0, -torch.ones(2)),
        lambda: torch.rand(2, dtype=torch.int64),
    ],
)
def test_a_bad_draw_raises_torchs_error_and_does_not_count(bad):
    with pytest.raises(RuntimeError) as torchs:
        bad()
    with nv.seeded(1):
        with pytest.raises(torchs.type) as ours:
            bad()
        assert str(ours.value) == str(torchs.value)
        assert torch.equal(torch.rand(4), uniform_draw(1, 0))


@pytest.mark.parametrize("seed", [None, 1.0, "1", True])
def test_a_bad_seed(seed):
    with pytest.raises(TypeError, match="seeded: seed must be an integer"):
        nv.seeded(seed)


def test_a_compiled_function_draws_from_the_stream():
    function = torch.compile(lambda x: x + torch.rand_like(x), backend="aot_eager")
    with torch.random.fork_rng():
        function(torch.zeros(4))
    with nv.seeded(1):
        assert torch.equal(function(torch.zeros(4)), uniform_draw(1, 0))
