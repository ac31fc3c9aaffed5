"""The promised accuracy and special values of every operator and its derivative."""

import math
from functools import cache

import pytest
import torch

import torch_nvops as nv

from ..support.accuracy import (
    FUNCTIONS,
    SHORT,
    allowed_ulps,
    assert_accurate,
    check,
    errors_against_float64,
    may_amplify,
    value_and_slope,
)
from ..support.operators import BY_NAME, INF, NAN, PREDICATES, mp, rounded

FLOATS = [*SHORT, torch.float32, torch.float64]
SMOOTH = [op for op in FUNCTIONS if not op.piecewise_linear]
KEEP_ZERO = ["sin", "tan", "sinh", "tanh", "asin", "atan", "asinh", "atanh", "erf", "softsign", "sqrt", "ceil"]
CASES = [
    pytest.param(op, parameters, id="-".join([op.name, *(f"{p:g}" for p in parameters.values())]))
    for op in FUNCTIONS
    for parameters in op.parameter_sets
]

# Kinks, zero crossings, thresholds of overflow and underflow, and the places where a formula changes its method.
LANDMARKS = [0.5, 0.7517915, 0.7524614, 1, 1.1924312, 1.2784645, 1.5, 2.5, 3, 15, 20, 40, 87.4, 88.7, 89.4, 104]
LANDMARKS += [709.7, 710.4, 1 / 128, 1 / 32, 1 / 16, 65536, 2**23, 2**30, 2**52, 2**64]
LANDMARKS += [math.pi / 2, math.pi, 252.89821, 355, 52174, 16367173 * 2.0**72]  # very near multiples of π/2


@cache
def exact_value(op, parameters, x, slope):
    return (op.exact_slope if slope else op.exact)(x, **dict(parameters))


def errors_against_mpmath(op, parameters, x, result, *, slope):
    """Each error as a share of what is allowed, for float32 and float64."""
    info, parameters = torch.finfo(x.dtype), tuple(rounded(parameters, x.dtype).items())
    negligible, nudge = (1e-300, mp.mpf(2**-50)) if x.dtype == torch.float64 else (1e-35, mp.mpf(2**-21))
    overflow, ulps = mp.ldexp(1, math.frexp(info.max)[1]), allowed_ulps(op, x.dtype, slope)

    def bounded(y):
        return min(max(mp.mpf(y), -overflow), overflow)

    def error(x, y):
        if math.isnan(y):
            return INF
        expected = bounded(exact_value(op, parameters, x, slope))
        binade = math.frexp(min(max(float(abs(expected)), info.tiny), info.max))[1] - 1
        allowed, difference = max(math.ldexp(ulps * info.eps, binade), negligible), abs(bounded(y) - expected)
        if difference > allowed / 2 and may_amplify(op, slope):
            nearby = (bounded(exact_value(op, parameters, x * (1 + n), slope)) for n in (-nudge, nudge))
            allowed = max(allowed, *(abs(other - expected) for other in nearby))
        return float(difference / allowed)

    return torch.tensor([error(*pair) for pair in zip(x.tolist(), result.tolist(), strict=True)])


def every_finite(dtype):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    return x[x.isfinite()]


def wide_sample(op, dtype, count):
    """Inputs inside the domain: the landmarks, and `count` each at several scales, near 1 and over all exponents."""
    info, generator = torch.finfo(dtype), torch.Generator().manual_seed(0)

    def uniform(low, high):
        return low + (high - low) * torch.rand(count, dtype=torch.float64, generator=generator)

    def signed(x):
        return x * uniform(-1, 1).sign()

    marks = torch.tensor([*LANDMARKS, info.max, info.tiny, info.tiny * info.eps], dtype=torch.float64)
    parts = [marks, -marks, *(uniform(-end, end) for end in (1, 3, 15, 110, 760))]
    parts += [signed(uniform(-30, 30).exp2()), signed(1 + signed(uniform(math.log2(info.eps), 0).exp2()))]
    parts += [signed(uniform(math.log2(info.tiny * info.eps), math.log2(info.max)).exp2())]
    x = torch.cat(parts).to(dtype)
    return x[(op.domain[0] < x) & (x < op.domain[1]) & (x != 0)]


@pytest.mark.parametrize(
    ("dtype", "measure", "allowed"),
    [
        (torch.float16, errors_against_float64, 1),
        (torch.bfloat16, errors_against_float64, 1),
        (torch.float32, errors_against_float64, 4),
        (torch.float64, errors_against_mpmath, 4),
    ],
)
def test_the_measures_count_ulps(dtype, measure, allowed):
    x, three_ulps_off = torch.tensor([[-1.0], [1 + 3 * torch.finfo(dtype).eps]], dtype=dtype)
    assert measure(BY_NAME["neg"], {}, x, three_ulps_off, slope=False).item() == 3 / allowed


@pytest.mark.slow
@pytest.mark.parametrize("dtype", SHORT, ids=str)
@pytest.mark.parametrize(("op", "parameters"), CASES)
def test_every_16_bit_input(device, few_blocks, op, parameters, dtype):
    check(errors_against_float64, op, parameters, every_finite(dtype).to(device))


@pytest.mark.slow
@pytest.mark.parametrize(("op", "parameters"), CASES)
def test_float32(device, few_blocks, op, parameters):
    check(errors_against_float64, op, parameters, wide_sample(op, torch.float32, 2048).to(device))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", SHORT, ids=str)
@pytest.mark.parametrize("op", SMOOTH, ids=repr)
def test_16_bit_result_of_an_unrounded_input(triton_device, few_blocks, op, dtype):
    """As in a fused chain, where the cheaper formulas meet every float32."""
    x = wide_sample(op, torch.float32, 2048).to(triton_device)
    result = nv.fuse(lambda x: FUNCTIONS[op](x).to(dtype))(x)
    assert_accurate(errors_against_float64, op, op.parameters, x, result, slope=False)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("op", "parameters"), CASES)
def test_against_mpmath(device, op, parameters, dtype):
    x = wide_sample(op, dtype, 32 if dtype == torch.float64 else 4)
    check(errors_against_mpmath, op, parameters, x.to(device))


@pytest.mark.slow
@pytest.mark.parametrize(("op", "parameters"), CASES)
def test_slope_through_torch_func(device, op, parameters):
    x = wide_sample(op, torch.float32, 128).to(device)
    slope = torch.func.grad(lambda x: FUNCTIONS[op](x, **parameters).sum())(x)
    assert_accurate(errors_against_float64, op, parameters, x, slope, slope=True)


@pytest.mark.slow
def test_compiled_for_the_cpu():
    """The operators whose torch namesakes Inductor gets wrong there."""
    ops = [BY_NAME[name] for name in ("elu", "asinh", "acosh", "atanh", "erf")]
    inputs = [wide_sample(op, torch.float32, 2048) for op in ops]
    compiled = torch.compile(lambda: [getattr(nv, op.name)(x) for op, x in zip(ops, inputs, strict=True)])
    for op, x, result in zip(ops, inputs, compiled(), strict=True):
        assert_accurate(errors_against_float64, op, op.parameters, x, result, slope=False)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("op", "parameters"), CASES)
def test_infinities_and_nan(device, op, parameters, dtype):
    value, slope = value_and_slope(op, parameters, torch.tensor([-INF, INF, NAN], dtype=dtype, device=device))
    limits = torch.tensor([*op.limit_values(**rounded(parameters, dtype)), NAN], dtype=torch.float64)
    torch.testing.assert_close(value.cpu(), limits.to(dtype), rtol=torch.finfo(dtype).eps, atol=0, equal_nan=True)
    assert not slope[~value.isnan()].isnan().any()
    assert op.piecewise_linear or slope[2].isnan()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("op", "parameters"), [case for case in CASES if case.values[0].kinks(**case.values[1])])
def test_slope_at_kinks(device, op, parameters, dtype):
    kinks = op.kinks(**rounded(parameters, dtype))
    x, expected = (torch.tensor(list(v), dtype=dtype, device=device) for v in (kinks, kinks.values()))
    torch.testing.assert_close(value_and_slope(op, parameters, x)[1], expected, rtol=torch.finfo(dtype).eps, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", KEEP_ZERO)
def test_zero_keeps_its_sign(device, name, dtype):
    value, _ = value_and_slope(BY_NAME[name], {}, torch.tensor([0.0, -0.0], dtype=dtype, device=device))
    assert value.tolist() == [0, 0]
    assert value.signbit().tolist() == [False, True]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_a_result_does_not_depend_on_its_neighbours(device, name, dtype):
    """Huge angles take a path of their own, which a whole block enters together."""
    x = torch.randn(512, 2, device=device).to(dtype)
    alone = getattr(nv, name)(x)
    x[:, 1] = torch.tensor([1e5, -3e38, INF, NAN], device=device).repeat(128)
    assert torch.equal(getattr(nv, name)(x)[:, 0], alone[:, 0])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("op", PREDICATES, ids=repr)
def test_predicates(device, op, dtype):
    info = torch.finfo(dtype)
    x = torch.tensor([0, info.tiny * info.eps, 1, info.max, INF, NAN], dtype=dtype)
    x = torch.cat([x, -x])
    torch.testing.assert_close(getattr(nv, op.name)(x.to(device)).cpu(), op.reference(x))


@pytest.mark.parametrize(
    ("name", "x", "value", "slope"),
    [
        ("gelu_tanh", 11, 11, 1),
        ("gelu_tanh", -6, -8.43965e-11, None),
        ("elu", -1e-8, -1e-8, 1),
        ("elu", 89, 89, 1),
        ("elu", -20, -1, 2.0611536e-9),
        ("softplus", 100, 100, 1),
        ("softplus", -12.3392, 4.376758e-6, None),
        ("log", 1e-40, -92.10341, None),
        ("log", 0, -INF, INF),
        ("recip", 0, INF, -INF),
        ("sqrt", 0, 0, INF),
        ("atanh", -1, -INF, INF),
        ("acosh", 1, 0, INF),
        ("floor", -1e-40, -1, 0),
        ("round", 2.5, 2, 0),
    ],
)
def test_known_values(device, name, x, value, slope):
    results = value_and_slope(BY_NAME[name], {}, torch.tensor([x], dtype=torch.float32, device=device))
    assert results[0].item() == pytest.approx(value, rel=1e-5, abs=0)
    assert slope is None or results[1].item() == pytest.approx(slope, rel=1e-5, abs=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", ["silu", "mish", "gelu_erf", "gelu_tanh", "hard_swish", "softplus"])
def test_large_inputs_pass_unchanged(device, name, dtype):
    x = torch.tensor([50, 1e4, 1e20, torch.finfo(dtype).max], dtype=dtype, device=device)
    assert torch.equal(getattr(nv, name)(x), x)


@pytest.mark.slow
@pytest.mark.parametrize("op", SMOOTH, ids=repr)
def test_higher_derivatives(device, op):
    """An unused branch leaks no NaN into them, and a branch at 0 leaves no false kink."""
    parameters = op.parameters
    smooth_at_zero = op.domain[0] < 0 and op.name not in ("recip", "softsign") and 0 not in op.kinks(**parameters)
    points = op.sample(4, dtype=torch.float64).tolist() + [0.0] * smooth_at_zero
    far = [-1e300, -800.0, -100.0, 100.0, 800.0, 1e300] if op.is_activation else []
    x = torch.tensor(points + far, dtype=torch.float64, device=device, requires_grad=True)
    (derivative,) = torch.autograd.grad(FUNCTIONS[op](x, **parameters).sum(), x, create_graph=True)
    for order in (1, 2):
        total = derivative.sum() + 0 * x.sum()  # a constant derivative has no graph
        (derivative,) = torch.autograd.grad(total, x, create_graph=True)
        expected = [float(mp.diff(lambda x: op.exact_slope(x, **parameters), p, order)) for p in points]
        assert derivative[: len(points)].tolist() == pytest.approx(expected, rel=1e-10, abs=1e-12)
        assert derivative.isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize(("op", "parameters"), CASES)
def test_the_table_differentiates_its_own_values(op, parameters):
    for x in (op.sample(6, dtype=torch.float64) * (2 if op.is_activation else 1)).tolist():
        expected = mp.diff(lambda x: op.exact(x, **parameters), x)
        assert mp.almosteq(op.exact_slope(x, **parameters), expected, 1e-30, 1e-30)
