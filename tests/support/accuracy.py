"""Errors in ulps against an independent reference, and the promised bounds on them."""

import math

import torch
import torch.nn.functional as F

import torch_nvops as nv

from .operators import DIFFERENTIABLE, INF, NAN, Operator, rounded

SHORT = [torch.float16, torch.bfloat16]
FUSED_ONLY = [
    Operator("expm1", lambda m, x: m.expm1(x), lambda m, x: m.exp(x), limits=(-1, INF)),
    Operator("log1p", lambda m, x: m.log1p(x), lambda m, x: 1 / (1 + x), limits=(NAN, INF), domain=(-1, INF)),
    Operator("rsqrt", lambda m, x: 1 / m.sqrt(x), lambda m, x: -0.5 / m.sqrt(x) ** 3, limits=(NAN, 0), domain=(0, INF)),
]
FUNCTIONS = {op: getattr(nv, op.name) for op in DIFFERENTIABLE}
FUNCTIONS |= {op: nv.fuse(getattr(torch, op.name)) for op in FUSED_ONLY}


def allowed_ulps(op, dtype, slope):
    return 1 if dtype in SHORT else 16 if slope else 8 if op.is_activation else 4


def may_amplify(op, slope):
    """Whether the error may also be what a small relative change in x would cause."""
    return op.is_activation or (slope and op.name == "erf")


def errors_against_float64(op, parameters, x, result, *, slope):
    """Each error as a share of what is allowed, for types up to float32."""
    info, ulps = torch.finfo(result.dtype), allowed_ulps(op, result.dtype, slope)
    formula, parameters = op.reference_slope if slope else op.reference, rounded(parameters, x.dtype)
    overflow = 2.0 ** math.ceil(math.log2(info.max))  # infinity counts as the number after the largest
    wide, result = x.cpu().double(), result.cpu().double().clamp(-overflow, overflow)

    def exact(x):
        return formula(x, **parameters).clamp(-overflow, overflow)

    expected = exact(wide)
    ulp = info.eps * expected.abs().clamp(info.tiny, info.max).log2().floor().exp2()
    allowed = (ulps * ulp).clamp(min=1e-35)
    if may_amplify(op, slope):
        for nudge in (1 - 2**-21, 1 + 2**-21):
            allowed = allowed.maximum((exact(wide * nudge) - expected).abs())
    errors = ((result - expected).abs() / allowed).nan_to_num(INF)
    undefined = (wide < op.domain[0]) | (wide > op.domain[1])
    return torch.where(undefined, torch.where(result.isnan() | slope, 0, INF), errors)


def assert_accurate(measure, op, parameters, x, result, *, slope):
    errors = measure(op, parameters, x, result, slope=slope)
    i = errors.argmax()
    what = f"{op.name}{'′' * slope}({x[i].item()!r}) = {result[i].item()!r}"
    assert errors[i] <= 1, f"{what} has {errors[i]:.3g} times the allowed error; {(errors > 1).sum()} inputs fail"


def value_and_slope(op, parameters, x):
    """Whole groups of 8, so that on a GPU every test here runs the same two kernels of an operator and a type."""
    padded = F.pad(x, (0, -len(x) % 8)).requires_grad_()
    y = FUNCTIONS[op](padded, **parameters)
    return y.detach()[: len(x)], torch.autograd.grad(y, padded, torch.ones_like(y))[0][: len(x)]


def check(measure, op, parameters, x):
    value, slope = value_and_slope(op, parameters, x)
    assert value.dtype == slope.dtype == x.dtype
    assert_accurate(measure, op, parameters, x, value, slope=False)
    assert_accurate(measure, op, parameters, x, slope, slope=True)
