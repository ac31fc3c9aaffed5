"""Every launch has enough blocks to fill a GPU, or little work in each; and partial sums stay small.

The launches are only prepared, so the tensors are never touched and take no memory.
"""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torch_nvops as nv
from benchmarks.kernels.launches import launches_of
from torch_nvops._backends.task import Buffer
from torch_nvops._backends.triton import blocks, pointwise, sums, tiling
from torch_nvops._caching import forget_plans

from ..support.launch_sizes import assert_fills_a_gpu, bytes_of

BF16, FP32, FP64 = torch.bfloat16, torch.float32, torch.float64
each_dtype = pytest.mark.parametrize("dtype", [BF16, FP32, FP64], ids=str)


def gated(x, *others):
    for other in others:
        x = F.silu(x + other)
    return x


FUNCTIONS = {"gated": nv.fuse(gated), "sum": nv.fuse(lambda *terms: sum(terms[1:], terms[0]))}
LAYOUTS = {
    "contiguous": lambda make, shape: make(shape),
    "channels_last": lambda make, shape: make((shape[0], *shape[2:], *shape[1:2])).movedim(-1, min(len(shape) - 1, 1)),
    "reversed": lambda make, shape: make(shape[::-1]).permute(*reversed(range(len(shape)))),
    "sliced": lambda make, shape: make([size + 1 for size in shape])[tuple(map(slice, shape))],
}
# The first shape is the result's. These have 2^26 elements, or a few more.
LARGE = [
    [(8192, 8192), (8192,)],
    [(87382, 768), (768,)],
    [(2**23, 8), (8,)],
    [(2**26 // 3 + 1, 3), (3,)],
    [(2**26 // 33 + 1, 33), (33,)],
    [(2, 2**25), (2**25,)],
    [(200, 335545), (335545,)],
    [(2**26,), ()],
    [(2**26 + 1,), (1,)],
    [(8192, 8192), (8192, 1)],
    [(2**26 // 33 + 1, 33), (2**26 // 33 + 1, 1)],
    [(4, 2**24), (4, 1)],
    [(2675, 512, 7, 7), (512, 1, 1)],
    [(446, 3, 224, 224), (3, 1, 1)],
    [(456523, 3, 7, 7), (3, 1, 1)],
    [(16, 4096, 1024), (16, 1, 1024), (16, 1, 1024), (1024,)],
    [(8192, 8192), (8192,), (8192, 1), ()],
]
SMALLER = [
    [(512, 768), (768,)],
    [(2048, 1024), (1024,)],
    [(2**22, 8), (8,)],
    [(256, 512, 7, 7), (512, 1, 1)],
    [(2**17,), ()],
    [(300, 1000)] * 16,
]


def both_ways(function, shapes, dtype, layout="contiguous"):
    def make(shape):
        return torch.empty(shape, dtype=dtype)

    inputs = [each.requires_grad_() for each in (LAYOUTS[layout](make, shapes[0]), *map(make, shapes[1:]))]
    return launches_of(lambda: torch.autograd.grad(y := function(*inputs), inputs, torch.empty_like(y)))


@pytest.mark.slow
@each_dtype
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_broadcasts(name, layout, dtype):
    for shapes in LARGE + SMALLER:
        launches = both_ways(FUNCTIONS[name], shapes, dtype, layout)
        assert_fills_a_gpu(launches)
        assert len(launches) <= 1 + len(shapes), shapes
        if shapes in LARGE:
            partials = sum(launch.arguments[0][0].nbytes for launch in launches[2:])
            assert 2 * partials <= 0.04 * (bytes_of(launches[1]) - partials), shapes


@pytest.mark.parametrize("shapes", [[(4096, 8192), (8192,)], [(2**22, 8), (8,)], [(2**25,), ()]], ids=str)
def test_a_few_waves_of_long_lived_blocks_become_one(shapes):
    """An SM is sure to hold 4 blocks of 4 warps. A few more would run alone at the end."""
    backward = both_ways(FUNCTIONS["gated"], shapes, BF16)[1]
    assert backward.kernel.warps == 4
    assert 0.85 * 4 * 132 <= backward.blocks <= 4 * 132


def random_shapes(generator, elements, operands):
    shape = [generator.choice([2, 3, 5, 7, 8, 16, 24, 33, 64, 100]) for _ in range(generator.randrange(4))]
    shape.insert(generator.randint(0, len(shape)), -(-elements // math.prod(shape)))
    return [shape, *([generator.choice([1, size]) for size in shape] for _ in range(operands))]


@pytest.mark.slow
@pytest.mark.parametrize("operands", [1, 3])
def test_random_broadcasts(operands):
    generator = random.Random(operands)
    for _ in range(150):
        elements = generator.choice([2**26, int(2 ** generator.uniform(12, 26))])
        shapes = random_shapes(generator, elements, operands)
        dtype, layout = generator.choice([BF16, FP32, FP64]), generator.choice([*LAYOUTS])
        launches = both_ways(FUNCTIONS["gated"], shapes, dtype, layout)
        assert_fills_a_gpu(launches)
        if operands == 1:
            assert len(launches) <= 3, shapes
            partials = sum(launch.arguments[0][0].nbytes for launch in launches[2:])
            assert elements < 2**26 or 2 * partials <= 0.04 * (bytes_of(launches[1]) - partials), (shapes, layout)


@pytest.mark.slow
@each_dtype
@pytest.mark.parametrize("grouping", ["adjacent", "strided"])
def test_maxout(grouping, dtype):
    for pieces in (2, 8, 9, 16, 64, 300, 4000):
        for results in (8, 300, 5000, 10**5):
            for shape, dim in (((results, pieces), 1), ((pieces, results), 0)):
                assert_fills_a_gpu(both_ways(lambda x: nv.maxout(x, pieces, dim, grouping), [shape], dtype))  # noqa: B023


@each_dtype
def test_fills(dtype):
    def fill():
        for shape in ((100,), (300, 100), (1000, 1001)):
            nv.fill_linspace(shape, dtype=dtype)
            nv.normal_(torch.empty(shape, dtype=dtype), seed=0)
            nv.uniform_(torch.empty(shape, dtype=dtype).t(), seed=0)

    assert_fills_a_gpu(launches_of(fill))


@pytest.mark.parametrize(("kept", "terms"), [(1, 5), (1, 9000), (3, 8500), (70, 40), (300, 3)])
def test_a_sum_of_any_length(triton_device, monkeypatch, kept, terms):
    source = torch.randint(-9, 10, (terms, kept), device=triton_device).float()
    result = torch.empty(kept, device=triton_device)

    def finish():
        sums.finisher(Buffer(FP32, (kept, terms), (1, kept)), (False, True), FP32, triton_device)(source, result)

    assert_fills_a_gpu(launches_of(finish))
    monkeypatch.setattr(sums, "TUNING", sums.Tuning(shares=2))
    finish()
    assert torch.equal(result, source.sum(0))


@pytest.fixture
def small_gpu(monkeypatch):
    """So that small tensors are walked as large ones are, with several tiles for each block."""
    monkeypatch.setattr(blocks.TUNING, "enough", 2)
    small = tiling.Tuning(tile_width=32, repeats=3, looping_blocks=3, small_task=1, large_task=2**16)
    monkeypatch.setattr(tiling, "TUNING", small)
    monkeypatch.setattr(pointwise, "TUNING", pointwise.Tuning(warps=2))
    forget_plans()
    yield
    forget_plans()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_loops_give_the_right_sums(small_gpu, triton_device, seed):
    """Small integers, whose sums are exact in any order."""

    def function(x, *others):
        return F.relu(math.prod(others, start=x) + others[0])

    def make(shape):
        return torch.randint(-2, 3, tuple(shape), device=triton_device).float()

    generator = random.Random(seed)
    while math.prod((shapes := random_shapes(generator, 4000, 1 + seed % 3))[0]) > 6000:
        pass
    inputs = [LAYOUTS[generator.choice([*LAYOUTS])](make, shapes[0]), *map(make, shapes[1:])]
    inputs, grad = [each.requires_grad_() for each in inputs], make(shapes[0])
    actual, expected = (
        (y, *torch.autograd.grad(y, inputs, grad)) for y in (nv.fuse(function)(*inputs), function(*inputs))
    )
    assert_close(actual, expected, rtol=0, atol=0)
