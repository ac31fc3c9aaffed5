"""The eager back end on the CPU: blocks, tables and shortcuts change no bit, and it keeps no more than torch."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import grad
from torch.testing import assert_close

import torch_nvops as nv
from torch_nvops._backends.eager import cpu, shortcuts
from torch_nvops._caching import forget_plans

from ..support.accuracy import check, errors_against_float64
from ..support.drop_ins import DROP_INS
from ..support.memory import bytes_kept
from ..support.operators import ACTIVATIONS, BY_NAME, DIFFERENTIABLE, INF, NAN

TYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]
EXPRESSIONS = {
    "gated": lambda x, w: F.gelu(x + w) * F.silu(x),
    "chain": lambda x, w: torch.tanh(F.silu(x * 1.5 + 0.25)) * w,
    "selection": lambda x, w: torch.where((x > 0) ^ (x < w), x.exp(), -w) + F.relu6(x) * (x <= 1),
    "rounded": lambda x, w: F.mish((x + w).to(x.dtype)) * F.softplus(x, 2, 3),
    "softmax": lambda x, w: torch.softmax(30 * torch.tanh(x / 30) * w, -1),
    "norm": lambda x, w: F.layer_norm(torch.sigmoid(x), x.shape[-1:], w),
    "halves": lambda x, w: torch.cat([-x[..., 7:], F.elu(x[..., :7])], -1) * w,
    "noise": lambda x, w: F.dropout(F.gelu(x, approximate="tanh"), 0.25) * w,
}


@pytest.fixture(autouse=True)
def eager():
    with nv.backend("eager"):
        yield


@contextmanager
def tuned(module=cpu, **constants):
    def forget():
        forget_plans()
        cpu.for_the_cpu.cache_clear()

    with pytest.MonkeyPatch.context() as patch:
        for name, value in constants.items():
            patch.setattr(module, name, value)
        forget()
        yield
    forget()


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def assert_equal(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def both_ways(function, *inputs):
    """The result and the gradients. The incoming one is a function of the first input's element."""
    torch.manual_seed(0)
    inputs = [each.detach().requires_grad_() for each in inputs]
    result = function(*inputs)
    return result.detach(), *grad(result, inputs, inputs[0].detach().nan_to_num(1, 2, 3))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("op", DIFFERENTIABLE, ids=repr)
def test_an_element_does_not_depend_on_its_place(op, dtype):
    def function(x):
        return getattr(nv, op.name)(x, **op.parameters)

    x = torch.cat([op.sample(253, dtype=dtype), torch.tensor([NAN, INF, -INF], dtype=dtype)])
    whole = torch.stack(both_ways(function, x))
    assert_equal(torch.cat([torch.stack(both_ways(function, part)) for part in x.split(15)], 1), whole)
    assert_equal(torch.stack(both_ways(function, x[1::2])), whole[:, 1::2])
    assert_equal(torch.stack(both_ways(function, x[5])), whole[:, 5])
    assert_equal(function(x), whole[0])


@pytest.mark.slow
@pytest.mark.parametrize("rounding", ["once", "torch"])
@pytest.mark.parametrize("dtype", TYPES[:3], ids=str)
@pytest.mark.parametrize("name", EXPRESSIONS)
def test_blocks_and_tables_change_no_bit(name, dtype, rounding):
    function = nv.fuse(EXPRESSIONS[name], rounding=rounding)
    x, w = torch.randn(7, 3, 270).to(dtype).transpose(0, 1), torch.randn(270).to(dtype)
    *expected, summed = both_ways(function, x, w)
    with tuned(BLOCK=500, TABLES_FROM=0):
        *actual, actual_sum = both_ways(function, x, w)
    assert_equal(actual, expected)
    assert_close(actual_sum, summed, rtol=max(torch.finfo(dtype).eps, 1e-5), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("width", [9, 100, 2**15 + 5])
@pytest.mark.parametrize("name", ["softmax", "norm", "halves"])
def test_a_row_depends_neither_on_the_others_nor_on_the_threads(name, width):
    function, x, w = nv.fuse(EXPRESSIONS[name]), torch.randn(3, width), torch.randn(width)
    with threads(1):
        expected = both_ways(function, x, w)[:2]
    with threads(2):
        assert_equal(both_ways(function, x, w)[:2], expected)
        assert_equal(both_ways(function, x[1:2], w)[:2], tuple(each[1:2] for each in expected))


@pytest.mark.parametrize("dtype", TYPES[:2], ids=str)
def test_kernels_on_16_bits_round_as_torch_does(dtype):
    def function(a, b):
        return torch.cat([(0.1 * a - b / 0.3) * -a, (a / b).abs() + b.relu()], -1)

    a = torch.arange(2**16).to(torch.uint16).view(dtype).view(-1, 64)
    b = a.flatten()[torch.randperm(2**16)].view(-1, 64)
    assert_equal(nv.fuse(function, rounding="torch")(a, b), function(a, b))


@pytest.mark.slow
@pytest.mark.parametrize("op", [op for op in ACTIVATIONS if not op.piecewise_linear], ids=repr)
def test_shortcuts_are_accurate_on_a_fine_grid(op):
    check(errors_against_float64, op, op.parameters, torch.linspace(-20, 20, 2**18))


@pytest.mark.slow
@pytest.mark.parametrize("is_mkl_fast", [False, True])
@pytest.mark.parametrize(("name", "slopes"), [("gelu_erf", [0, 1]), ("tanh", [0, 0])])
def test_the_shortcuts_for_either_kind_of_processor(name, slopes, is_mkl_fast):
    op, every = BY_NAME[name], torch.arange(2**16).to(torch.uint16)
    halves = [x[x.isfinite()] for x in map(every.view, TYPES[:2])]
    with tuned(shortcuts, IS_MKL_FAST=is_mkl_fast):
        for x in (*halves, halves[0].float(), torch.linspace(-20, 20, 2**18)):
            check(errors_against_float64, op, op.parameters, x)
        y = getattr(nv, name)(x := torch.tensor([-INF, INF, NAN], requires_grad=True))
        assert_equal(torch.stack([y, *grad(y.sum(), x)]), torch.tensor([[*op.limits, NAN], [*slopes, NAN]]))
        test_an_element_does_not_depend_on_its_place(op, torch.float32)


@pytest.mark.parametrize(("beta", "threshold"), [(1, 20), (-0.5, 1), (3, 200), (1e-5, 2e-4), (1e5, 20)])
def test_softplus_with_a_threshold(beta, threshold):
    def function(x):
        return F.softplus(x, beta, threshold)

    x = torch.linspace(-50, 50, 128)
    expected = [each.float() for each in both_ways(function, x.double())]
    assert_close(both_ways(nv.fuse(function), x), tuple(expected), rtol=2e-5, atol=1e-33)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_selection_passes_any_value_unchanged(dtype):
    values = torch.tensor([0.0, -0.0, 1, -INF, INF, NAN], dtype=dtype)
    a, b, c = torch.cartesian_prod(values, values, values).T

    def function(a, b, c):
        return torch.where(c > 0, a, b), torch.where((c <= 0) | (a != b), a, b)

    for actual, expected in zip(nv.fuse(function)(a, b, c), function(a, b, c), strict=True):
        assert_equal(actual, expected)
        assert_equal(actual.nan_to_num().signbit(), expected.nan_to_num().signbit())


def test_numbers_that_are_equal_in_python_are_told_apart():
    scaled, x = nv.fuse(lambda x, factor: 1 / (x * factor)), torch.ones(1)
    assert [scaled(x, factor).item() for factor in (0.0, -0.0, 0.0)] == [INF, -INF, INF]


def test_results_are_ordinary_tensors():
    x = torch.randn(100)
    for tensor in (nv.tanh(x), nv.sigmoid(x), x):
        assert tensor.untyped_storage().nbytes() == 400 and tensor.untyped_storage().resizable()


def test_threads_share_a_plan():
    def work(factor):
        with nv.backend("eager"):
            return [function(x, factor) for _ in range(20)]

    function, x = nv.fuse(lambda x, factor: F.gelu(x * factor) + x), torch.randn(2**14)
    with ThreadPoolExecutor(4) as pool:
        for factor, results in enumerate(pool.map(work, range(4))):
            assert_equal(results, [function(x, factor)] * 20)


@pytest.mark.parametrize("name", DROP_INS)
def test_no_drop_in_keeps_more_than_torchs(name):
    x = torch.randn(8, 4, requires_grad=True)
    ours, torchs = (getattr(layers, name)(*DROP_INS[name]) for layers in (nv.nn, torch.nn))
    assert bytes_kept(ours, x) <= bytes_kept(torchs, x)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("name", ["ReLU", "ReLU6", "LeakyReLU", "Hardtanh"])
def test_what_torch_lets_a_program_overwrite_may_be_overwritten(name, inplace):
    """Torch's ReLU keeps its result, which the next layer keeps too. The others keep their input."""

    def network(x, layers):
        between = x * 4
        y = getattr(layers, name)(inplace=inplace)(between)
        if not inplace:
            (between if name == "ReLU" else y).add_(1)
        return y * y

    x = torch.randn(1000, requires_grad=True)
    assert_equal(*(grad(network(x, layers).sum(), x) for layers in (nv.nn, torch.nn)))
    assert bytes_kept(network, x, nv.nn) <= bytes_kept(network, x, torch.nn)


def test_a_lone_activation_keeps_its_input_but_bits_in_place():
    x = torch.randn(1000, requires_grad=True)
    assert bytes_kept(lambda x: nv.clip(x * 2, 0, 1), x) == x.nbytes
    assert bytes_kept(lambda x: nv.clip(x * 2, 0, 1, inplace=True), x) == 125
    assert_equal(grad(nv.relu(x * 2, inplace=True).sum(), x)[0], 2.0 * (x > 0))


def test_drop_ins_keep_our_rules_where_torchs_kernels_would_not():
    x = torch.tensor([-INF, -1, 1], dtype=torch.float16, requires_grad=True)
    assert nv.nn.LeakyReLU(0.0)(x).tolist() == [0, 0, 1]
    assert nv.nn.Hardtanh(-1e6, 0.5)(x).tolist() == [-INF, -1, 0.5]
    assert grad(nv.nn.LeakyReLU(-2.0, inplace=True)(x * 1).sum(), x)[0].tolist() == [-2, -2, 1]


def test_a_table_does_not_divide_by_a_zero_that_the_data_lacks():
    def function(x):
        return 100 % x.exp().sqrt().long()

    x = torch.tensor([1.0, 2, 5], dtype=torch.bfloat16)
    with tuned(TABLES_FROM=0):
        assert_equal(nv.fuse(function)(x), function(x))


def test_bits_are_kept_where_they_replace_several_tensors():
    x, w = (BY_NAME["relu"].sample(1003, seed=seed).requires_grad_() for seed in (0, 1))
    assert bytes_kept(nv.fuse(lambda x, w: 2 * F.relu(x + w)), x, w) == 126


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "function",
    [
        *(nv.relu, nv.leaky_relu, nv.thresholded_relu, nv.elu, nv.selu, lambda x: nv.clip(x, 0, 6)),
        *(nv.nn.Hardsigmoid(), nv.nn.Softplus()),
    ],
)
def test_torchs_own_kernels_are_found(function, dtype, monkeypatch):
    """A pullback that is written another way would still be right, but would miss its shortcut."""
    counts, run = [], cpu.Calls.run
    monkeypatch.setattr(
        cpu.Calls, "run", lambda self, registers: (counts.append(len(self.calls)), run(self, registers))
    )
    both_ways(function, torch.randn(64).to(dtype))
    assert counts == [1, 1]
