"""Reductions, views and noise over the last dimension, on both back ends, against float64 torch."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torch_nvops as nv
from benchmarks.kernels.launches import forget_plans, launches_of
from torch_nvops._backends.triton import blocks, columns, row_tiling

from ..support import recipes
from ..support.launch_sizes import assert_fills_a_gpu, bytes_of
from ..support.layouts import LAYOUTS, contiguous
from ..support.memory import bytes_kept
from ..support.recipes import RECIPES
from ..support.row_cases import BF16, FP32, FP64, REDUCTIONS, VIEWS, as_tuple, each_recipe, leaves

INF, NAN = math.inf, math.nan


def check(function, inputs, layout=contiguous):
    """Values and gradients, to a few roundings of the largest. `layout` is that of the incoming gradients."""
    wide = [x.detach().cpu().double().requires_grad_() for x in inputs]
    results, expected = as_tuple(nv.fuse(function)(*inputs)), as_tuple(function(*wide))
    upstream = [layout(torch.randn_like(result)) for result in results]
    before = [each.clone() for each in upstream]
    results += torch.autograd.grad(results, inputs, upstream)
    expected += torch.autograd.grad(expected, wide, [each.cpu().double() for each in before])
    assert all(map(torch.equal, upstream, before))  # a residual branch may share them
    error = torch.finfo(inputs[0].dtype).eps * (2 if inputs[0].dtype.itemsize == 2 else 32)
    for result, exact in zip(results, expected, strict=True):
        assert result.dtype == inputs[0].dtype
        assert_close(result.cpu().double(), exact, rtol=0, atol=error * exact.abs().max().item())


@pytest.fixture
def small_chunks(monkeypatch, triton_device):
    """Rows of a few dozen then take the paths of very wide ones."""
    monkeypatch.setattr(row_tiling, "TUNING", row_tiling.Tuning(widest=16, chunk=8, spread_columns=16))
    forget_plans()
    yield triton_device
    forget_plans()


@pytest.mark.slow
@each_recipe
@pytest.mark.parametrize(("width", "dtype"), [(64, BF16), (40, FP64), (301, FP32)], ids=str)
def test_recipes(device, recipe, width, dtype):
    check(recipe, leaves(RECIPES[recipe](2, 3, width), device, dtype))


@pytest.mark.slow
@each_recipe
def test_recipes_in_slabs(triton_device, recipe):
    """Three slabs of 256, of which the last is partly padding."""
    check(recipe, leaves(RECIPES[recipe](1, 3, 576), triton_device, BF16))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["amax", "std", "column", "shift", "chunk", "odds alone", "reduced after", "total"])
def test_reductions_and_views_in_slabs(triton_device, name):
    check((REDUCTIONS | VIEWS)[name], leaves([(2, 1056)], triton_device))


@pytest.mark.slow
@each_recipe
def test_recipes_in_chunks(small_chunks, recipe):
    check(recipe, leaves(RECIPES[recipe](2, 2, 40), small_chunks))


@pytest.mark.slow
@pytest.mark.parametrize("name", REDUCTIONS | VIEWS)
def test_reductions_and_views(device, name):
    check((REDUCTIONS | VIEWS)[name], leaves([(2, 3, 24)], device))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["amax", "var", *VIEWS])
def test_reductions_and_views_in_chunks(small_chunks, name):
    check((REDUCTIONS | VIEWS)[name], leaves([(2, 24)], small_chunks))


@pytest.mark.slow
@pytest.mark.parametrize("width", [1, 2, 8192, 8193, 20000])
def test_the_narrowest_and_the_widest_rows(device, width):
    check(lambda x, w: F.log_softmax(x, -1) * w + x * w, leaves([(2, width), (width,)], device))


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS[1:])
@pytest.mark.parametrize("recipe", [recipes.residual_norm, recipes.ada_layer_norm, recipes.rope, recipes.paired_gate])
def test_layouts(device, recipe, layout):
    check(recipe, leaves(RECIPES[recipe](2, 3, 16), device, layout=layout), layout)


@pytest.mark.parametrize("dim", [0, -1])
def test_expanded_inputs_weights_and_gradients(device, dim):
    def expanded(x):
        return x.narrow(dim, 0, 1).expand(x.shape)

    x, residual, weight = leaves([(3, 16), (3, 16), (16,)], device)
    check(recipes.residual_norm, [x, expanded(residual), expanded(weight)], expanded)


@pytest.mark.slow
def test_each_operand_is_summed_over_its_own_dimensions(device):
    shapes = [(2, 3, 5, 8), (8,), (2, 1, 1, 8), (3, 1, 1), (5, 8), ()]
    check(lambda x, a, b, c, d, e: (x * a + b).softmax(-1) * c + d * e, leaves(shapes, device))
    check(lambda a, b: (a * b).softmax(-1), leaves([(3, 1, 8), (4, 8)], device))


@pytest.mark.slow
def test_a_block_sums_many_tiles(small_chunks, monkeypatch):
    monkeypatch.setattr(blocks.TUNING, "enough", 2)
    monkeypatch.setattr(blocks.TUNING, "small_bytes", 0)
    row_tiling.TUNING.bytes_per_thread = 8
    for width in (16, 24):
        check(recipes.llama_norm, leaves([(11, width), (width,)], small_chunks))


def test_a_slice_of_very_many_pieces(device):
    check(lambda x: x.sin()[..., ::40] * x.sum(-1, keepdim=True), leaves([(2, 2000)], device))


def test_integers_stay_exact(device):
    x = torch.randint(-(2**55), -1, (3, 37), device=device)
    function = lambda x: (x.sum(-1), x.amax(-1), x.amin(-1), (x < -(2**54)).sum(-1))  # noqa: E731
    assert_close(nv.fuse(function)(x), function(x), rtol=0, atol=0)


def special_rows(width, device):
    x = torch.randn(7, width, device=device)
    x[0, -1], x[1, 0], x[2, 1], x[3], x[4, :2], x[5] = NAN, INF, -INF, -INF, torch.tensor([INF, -INF]), 0
    return x


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("name", REDUCTIONS)
def test_nan_infinite_and_empty_rows(device, name):
    function = REDUCTIONS[name]
    for x in (special_rows(11, device), torch.empty(0, 5, device=device)):
        assert_close(nv.fuse(function)(x), function(x), equal_nan=True)
    empty = torch.empty(3, 0, device=device)
    if name in ("amax", "amin"):
        with pytest.raises(IndexError):
            nv.fuse(function)(empty)
    else:
        assert_close(nv.fuse(function)(empty), function(empty), equal_nan=True)


@pytest.mark.parametrize("name", ["amax", "logsumexp", "softmax"])
def test_nan_and_infinite_rows_in_chunks(small_chunks, name):
    x = special_rows(40, small_chunks)
    x[6, :32] = -INF
    assert_close(nv.fuse(REDUCTIONS[name])(x), REDUCTIONS[name](x), equal_nan=True)


@pytest.mark.parametrize("name", ["amax", "1-norm", "2-norm", "std", "normalize", "softmax"])
def test_gradients_at_ties_zeros_and_masked_columns(device, name):
    x = torch.tensor(
        [[1.0, 3, 3], [0, 0, 0], [-INF if name == "softmax" else 0, 1, 2]], device=device, requires_grad=True
    )
    upstream = torch.randn_like(REDUCTIONS[name](x))
    assert_close(*(torch.autograd.grad(f(x), x, upstream) for f in (nv.fuse(REDUCTIONS[name]), REDUCTIONS[name])))


@pytest.mark.parametrize("name", ["var", "layer_norm"])
def test_a_large_mean_does_not_spoil_a_variance(device, name):
    x = torch.randn(3, 300, device=device) + 1e4
    assert_close(
        nv.fuse(REDUCTIONS[name])(x).double(), REDUCTIONS[name](x.double()), rtol=1e-5, atol=2e-3 * (name != "var")
    )


def test_sums_of_16_bits_are_in_float32(device):
    x = torch.full((2, 4096), 300.0, dtype=torch.float16, device=device)
    assert nv.fuse(lambda x: (x * x).mean(-1).sqrt())(x).tolist() == [300, 300]


@pytest.mark.parametrize("dtype", [BF16, FP32, FP64], ids=str)
def test_rms_norm_takes_torchs_epsilon(device, dtype):
    x = torch.full((2, 8), 1e-8 if dtype == FP64 else 1e-4, dtype=dtype, device=device)
    assert_close(nv.fuse(lambda x: F.rms_norm(x, (8,)))(x), F.rms_norm(x, (8,)))


@pytest.mark.parametrize("recipe", [recipes.llama_norm, recipes.gemma_norm, recipes.rope])
def test_rounding_as_torch_does(device, recipe):
    """Small whole numbers have exact sums, so only a root's last bit can differ, which 16 bits seldom show."""
    x, *others = leaves(RECIPES[recipe](4, 64), device, BF16)
    x = (4 * x).round()
    assert (nv.fuse(recipe, rounding="torch")(x, *others) != recipe(x, *others)).sum() <= (recipe is not recipes.rope)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
def test_a_row_over_one_number_has_torchs_bits(device, dtype):
    every_value = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).to(device)
    divisors = torch.tensor([30, -0.37, 3e4, 1e-7, 1e-39, 3e38, 0, INF, NAN], device=device).to(dtype)[:, None]
    x = every_value.view(8, 1, 8192).expand(8, len(divisors), 8192)
    quotient, _ = nv.fuse(lambda x, by: (x / by, x.amax(-1)), rounding="torch")(x, divisors)
    assert_close(quotient, x / divisors, rtol=0, atol=0, equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize("width", [72, 1001, 1152])
def test_a_rows_bits_are_its_own(device, width):
    function = nv.fuse(lambda x, w: F.layer_norm(x, (width,), w).softmax(-1))
    (x, weight), upstream = leaves([(9, width), (width,)], device), torch.randn(9, width, device=device)

    def bits(rows, layout=contiguous):
        own = layout(x.detach()[rows]).requires_grad_()
        y = function(own, weight)
        return torch.stack([y, *torch.autograd.grad(y, own, layout(upstream[rows]))])

    together = bits(slice(None))
    for rows, layout in zip([slice(7, 8), slice(1, 4), slice(2, 9)], LAYOUTS, strict=False):
        assert torch.equal(bits(rows, layout), together[:, rows])


@pytest.mark.slow
@pytest.mark.parametrize("rounding", ["once", "torch"])
@pytest.mark.parametrize("recipe", [recipes.residual_norm, recipes.capped_softmax])
def test_the_same_bits_with_and_without_gradients(device, recipe, rounding):
    function, inputs = nv.fuse(recipe, rounding=rounding), leaves(RECIPES[recipe](8, 2048), device, torch.float16)
    assert_close(function(*inputs), torch.no_grad()(function)(*inputs), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("noise", [torch.rand_like, torch.randn_like, lambda x: F.dropout(torch.ones_like(x), 0.3)])
@pytest.mark.parametrize("width", [32, 21])
def test_noise_is_that_of_elementwise_code_in_both_passes(device, noise, width):
    (x,) = leaves([(3, width)], device)
    torch.manual_seed(1)
    drawn = nv.fuse(lambda x: noise(x) + 0 * x)(x.detach()).cpu().double()

    def function(x, drawn):
        return (x.softmax(-1) * drawn)[..., 8:]

    torch.manual_seed(1)
    y, wide = nv.fuse(lambda x: function(x, noise(x)))(x), x.detach().cpu().double().requires_grad_()
    expected = function(wide, drawn)
    assert_close(y.cpu(), expected.float())
    assert_close(torch.autograd.grad(y.sum(), x)[0].cpu(), torch.autograd.grad(expected.sum(), wide)[0].float())


def test_offsets_past_32_bits(device):
    memory = torch.empty(2**31 + 3, dtype=torch.int8, device=device)  # untouched pages cost no memory
    for strides in ((2**30, 1), (1, 2**30)):
        x = memory.as_strided((3, 3), strides).copy_(torch.arange(9).view(3, 3))
        assert nv.fuse(lambda x: x.sum(-1) + x[..., -1])(x).tolist() == [5, 17, 29]


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe", [recipes.llama_norm, recipes.residual_norm, recipes.ada_layer_norm, recipes.capped_softmax]
)
@pytest.mark.parametrize("rounding", ["once", "torch"])
def test_backward_keeps_one_tensor_and_a_few_numbers_a_row(device, recipe, rounding):
    x, *others = leaves(RECIPES[recipe](1, 4, 1024), device, BF16)
    parameters = sum(each.nbytes for each in others if each.shape != x.shape)
    assert bytes_kept(nv.fuse(recipe, rounding=rounding), x, *others) - parameters <= 2.1 * x.numel()


def step_of(recipe, *shape, dtype=BF16):
    """The launches of forward and backward. Tables of rotations need no gradient."""
    learned = {recipes.rope: 1, recipes.paired_rope: 1, recipes.norm_and_rope: 2}.get(recipe, 3)
    inputs = [torch.empty(own, dtype=dtype, requires_grad=i < learned) for i, own in enumerate(RECIPES[recipe](*shape))]

    def step():
        results = as_tuple(nv.fuse(recipe)(*inputs))
        torch.autograd.backward(results, [torch.empty_like(each) for each in results])

    return launches_of(step)


@each_recipe
def test_one_launch_each_way_and_one_for_each_sum(recipe):
    sums = {recipes.ada_layer_norm: 2, recipes.soft_cross_entropy: 1}.get(recipe, "norm" in recipe.__name__)
    launches = step_of(recipe, 4, 1024, 1024)
    assert len(launches) == 2 + sums
    assert all(each.blocks >= 264 for each in launches if each.kernel.function.__name__ == "rows")


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape", [(2, 256, 512), (1, 300, 1024), (4, 700, 128), (64, 1024, 1024), (3, 99, 2048)], ids=str
)
@pytest.mark.parametrize("recipe", [recipes.residual_norm, recipes.ada_layer_norm, recipes.norm_and_rope])
def test_every_launch_fills_a_gpu_or_is_small(recipe, shape):
    assert_fills_a_gpu(step_of(recipe, *shape))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1, 16384, 4096), (64, 256, 1152), (5, 4000, 768), (48, 512, 8192)], ids=str)
@pytest.mark.parametrize("recipe", [recipes.llama_norm, recipes.ada_layer_norm])
def test_long_lived_blocks_come_in_full_waves(recipe, shape):
    backward = step_of(recipe, *shape)[1]
    wave = 132 * backward.kernel.resident
    assert backward.blocks <= wave or backward.blocks / (math.ceil(backward.blocks / wave) * wave) >= 0.85


def test_partial_sums_stay_small():
    _, backward, *sums = step_of(recipes.ada_layer_norm, 64, 1024, 1024)
    partials = sum(map(bytes_of, sums))  # written once and read once
    assert 2 * partials <= 0.04 * (bytes_of(backward) - partials)


@pytest.mark.parametrize("width", [8192, 5001, 1152])
def test_a_sum_has_the_same_bits_in_any_program(triton_device, width):
    """`nv.recompute` runs a part of a program."""
    x, *others = torch.randn(10, 2, width, device=triton_device)
    among_many, _ = nv.fuse(lambda x, *others: (x.sum(-1), sum(others, x)))(x, *others)
    assert torch.equal(nv.fuse(lambda x: x.sum(-1))(x), among_many)


@pytest.mark.slow
def test_row_counts_cause_no_compiles_and_widths_few():
    def kernels(rows, widths):
        launches = [each for shape in itertools.product(rows, widths) for each in step_of(recipes.llama_norm, *shape)]
        return {each.kernel for each in launches if each.kernel.function.__name__ == "rows"}

    assert len(kernels([2, 3, 16, 17, 1000, 4096], [1024])) == 2
    assert len(kernels([5], range(524, 1025, 25))) <= 2 * 3


def test_arithmetic_on_columns():
    ranges = {range(start, stop, step) for start in range(4) for stop in (0, 5, 12, 13) for step in (1, 2, 3, 4, 6)}
    for a, b in itertools.product(ranges, repeat=2):
        common = columns.intersection(a, b)
        assert list(common) == [column for column in a if column in b]
        assert sorted(itertools.chain(*columns.difference(a, b))) == [column for column in a if column not in b]
        assert not common or columns.select(a, columns.indices_in(a, common)) == common
