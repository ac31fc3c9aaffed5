"""Calls of every spelling, made from the names of its arguments, and their comparison with torch's own."""

# ruff: noqa: RUF024 (the lists of choices are shared, and never changed)
import collections
import inspect
import math
import warnings
from functools import cache
from typing import NamedTuple

import torch

import torch_nvops as nv
from torch_nvops._ops import SPELLINGS

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
DTYPES = [*FLOATS, torch.int64, torch.int32, torch.uint8, torch.bool]
ORDINARY = [-6, -3, -2.5, -1, -0.5, 0, 0.3, 0.5, 1, 2, 3, 25]
SIZE = len(ORDINARY) + 4


@cache
def points(dtype):
    """Kinks, ties and the edges of the type."""
    if dtype.is_floating_point:
        return torch.tensor([*ORDINARY, torch.finfo(dtype).max, math.inf, -math.inf, math.nan], dtype=dtype)
    if dtype == torch.bool:
        return torch.arange(SIZE) % 2 == 1
    limits = torch.iinfo(dtype)
    return torch.tensor([*map(int, ORDINARY), limits.min, limits.max, 200, 7]).to(dtype)


class Sample(NamedTuple):
    """A tensor. Those of a call lie across each other, so that every pair of points meets."""

    dtype: torch.dtype | None = None  # or the input's
    rank: int = 2
    is_probability: bool = False

    def make(self, dtype, position, by_rows):
        line = points(self.dtype or dtype)
        line = line.clamp(0, 1) if self.is_probability and line.is_floating_point() else line
        if self.rank < 2:
            return line[torch.arange(SIZE) % 11] if self.rank else line[6]
        if by_rows:  # each row has ordinary points, and one point of its own
            return line[(torch.arange(SIZE) + torch.arange(SIZE)[:, None]) % 11].diagonal_scatter(line)
        return [line[:, None], line, line.roll(5)][min(position, 2)].expand(SIZE, SIZE).contiguous()


TENSORS = [Sample(), *map(Sample, DTYPES), *(Sample(dtype, 0) for dtype in (torch.float64, torch.int64))]
NUMBERS = [0.3, 2, True, -1, 0, 0.5, 300, -1e9, 1e-100, 1e39, 2**40, math.inf, math.nan]
FACTORS = [0.5, 2, 0, -1.5]
LAST = [-1, 1, 2]

# By an argument's name, or by the function's and the argument's. The first of each list is the usual one.
CHOICES = {
    **dict.fromkeys(["other", "exponent", "min", "max"], TENSORS + NUMBERS),
    **dict.fromkeys(["end", "target", "tensor1", "tensor2"], TENSORS),
    **dict.fromkeys(["fill_value", "threshold", "nan", "posinf", "neginf"], NUMBERS),
    **dict.fromkeys(["mask", "condition"], [Sample(torch.bool), Sample(torch.int64)]),
    **dict.fromkeys(["negative_slope", "lambd", "delta", "beta", "alpha"], FACTORS),
    **dict.fromkeys(["weight", "bias", "pos_weight"], [Sample(None, 1), None, Sample(torch.float32, 1)]),
    **dict.fromkeys(["keepdim", "unbiased"], [True, False]),
    **dict.fromkeys(["add.alpha", "sub.alpha", "subtract.alpha", "rsub.alpha"], [1, 2, 0.5, True, 300, -1e9]),
    **dict.fromkeys(["p", "ord"], [2, 1]),
    "exponent": [*TENSORS, *NUMBERS, 3, -2, -0.5, 2.0, 11],
    "value": NUMBERS,
    "masked_fill.value": [*NUMBERS, Sample(None, 0), Sample(torch.float64, 0), Sample()],
    "addcmul.value": FACTORS,
    "addcdiv.value": FACTORS,
    "binary_cross_entropy_with_logits.target": [each._replace(is_probability=True) for each in TENSORS],
    "kl_div.target": [each._replace(is_probability=True) for each in TENSORS],
    "log_target": [False, True],
    "lerp.weight": [*TENSORS, 0.3, 1, 0],
    "min_val": [-1, 0, 0.3, -1e9],
    "max_val": [2, 0.5, 300, math.inf],
    "dim": LAST,
    "correction": [None, 0, 2.5, 99],
    "normalized_shape": [[SIZE], [3]],
    "eps": [1e-3],
    "logit.eps": [None, 0.3, 1e-6],
    "rms_norm.eps": [None, 1e-3],
    "approximate": ["none", "tanh", "fast"],
    "reduction": ["none", "mean", "sum", "all"],
    "dtype": [None, torch.float64, torch.float16, torch.int64],
    "type.dtype": DTYPES,
    **dict.fromkeys(["mse_loss.weight", "l1_loss.weight", "huber_loss.weight"], [None]),
}


# At ±inf or near overflow these give the limit, where torch's formula gives NaN or inf; or the other way round for var.
OWN_LIMITS = {
    "gelu",
    "silu",
    "mish",
    "hardswish",
    "softsign",
    "softplus",
    "leaky_relu",
    "prelu",
    "var",
    "layer_norm",
    "std",
    "binary_cross_entropy_with_logits",
}
CASTS = {"type", "int", "long", "short", "sum", "full_like"}  # to an integer, out of its range: undefined in torch
# Torch's own float64 is no better than float32 here: it has float32 constants, or its formula cancels.
INEXACT = {"hardsigmoid", "addcdiv", "binary_cross_entropy_with_logits"}


def arguments_of(spelling):
    """The first argument's name, and the choices for each other one. Those that it lacks keep their defaults."""
    first, *others = inspect.signature(spelling.record).parameters.values()
    name = spelling.name.strip("_")
    found = {each: CHOICES.get(f"{name}.{each.name}", CHOICES.get(each.name)) for each in others}
    return first.name, {each: choices for each, choices in found.items() if choices}


def calls_of(spelling):
    """The usual call, then each choice for each argument with the usual ones for the rest."""
    _, choices = arguments_of(spelling)
    usual = {each: own[0] for each, own in choices.items()}
    yield usual
    for each, own in choices.items():
        yield from (usual | {each: choice} for choice in own[1:])


def outcome(function, tensors, with_gradients=True):
    """The result and the gradients, or the error."""
    inputs = [each.clone().requires_grad_(with_gradients and each.is_floating_point()) for each in tensors]
    try:
        with warnings.catch_warnings(action="ignore"):
            result = function(*inputs)
            if result is NotImplemented:
                raise TypeError("unsupported operand")
            if result.requires_grad:
                weights = torch.arange(result.numel(), device=result.device) % 3 + 1
                result.backward(weights.view(result.shape).to(result.dtype))
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        return outcome(function, tensors, False) if with_gradients else error  # torch lacks some derivatives
    gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in inputs]
    return [result.detach(), *(gradients if with_gradients else ())]


def is_by_rows(call):
    return any(each.name in ("dim", "normalized_shape") for each in call)


def bound(function, spelling, call, dtype, device="cpu"):
    """The call as a function of its tensors, and those tensors."""
    first, _ = arguments_of(spelling)
    samples = [Sample(torch.bool if first == "condition" else None), *(v for v in call.values() if type(v) is Sample)]

    def run(x, *others):
        rest, args, kwargs = iter(others), [x.clone() if spelling.writes else x], {}
        for each, value in call.items():
            value = next(rest) if isinstance(value, Sample) else value
            if each.default is each.empty:
                args.append(value)
            elif value is not None:
                kwargs[each.name] = value
        return function(*args, **kwargs)

    return run, [each.make(dtype, position, is_by_rows(call)).to(device) for position, each in enumerate(samples)]


def moderate(tensors, shape, by_rows):
    """Where, in a result or a gradient of this shape, nothing infinite or huge takes part."""
    extreme = torch.zeros(SIZE, SIZE, dtype=torch.bool, device=tensors[0].device)
    for each in tensors:
        extreme |= ~(each.double().abs() < 6e4)
    if by_rows:
        extreme = extreme.any(1, keepdim=True).expand(SIZE, SIZE)
    return (extreme[:, 0] if by_rows and len(shape) == 1 else extreme.sum_to_size(shape)) == 0


def differences(name, call, run, tensors, reference=None):
    """How the fused call departs from torch's. Where torch is inexact, its result in float64 counts too."""
    ours, theirs = outcome(nv.fuse(run, rounding="torch"), tensors), outcome(reference or run, tensors)
    if isinstance(ours, Exception) or isinstance(theirs, Exception):
        if not isinstance(ours, Exception) and "round_vml_cpu" not in str(theirs):  # a gap of torch 2.11's
            yield f"only torch raises: {theirs}"
        elif (
            isinstance(ours, Exception)
            and not isinstance(theirs, Exception)
            and not ("cannot fuse" in str(ours) and not theirs[0].is_floating_point())
        ):
            yield f"only we raise: {ours}"
        return
    if (ours[0].dtype, ours[0].shape) != (theirs[0].dtype, theirs[0].shape) or len(ours) < len(theirs):
        yield f"we give {ours[0].dtype} {ours[0].shape}, not {theirs[0].dtype} {theirs[0].shape}; or no gradient"
        return
    eps = max([torch.finfo(t.dtype).eps for t in (*tensors, theirs[0]) if t.is_floating_point()], default=0)
    eps = max(eps, 2**-23) if name in INEXACT else eps
    has_extreme_number = any(isinstance(n, float) and n and not 1e-30 < abs(n) < 6e4 for n in call.values())
    exact, theirs = (
        None,
        theirs[:1] if name.startswith("logical") else theirs,
    )  # in place, torch leaves a stale gradient
    for i, (actual, expected) in enumerate(zip(ours, theirs, strict=False)):
        if not actual.is_floating_point():
            agrees = actual == expected
        else:
            agrees = actual.isclose(expected, 8 * eps, 8 * eps, equal_nan=True)
        if not agrees.all() and (i or name in OWN_LIMITS or (name in CASTS and not actual.is_floating_point())):
            # A gradient at such places depends on how a formula is written.
            agrees |= (
                ~moderate(
                    [*tensors, *theirs[:1] * (i and theirs[0].ndim != 1)],
                    actual.shape,
                    is_by_rows(call),
                )
                | has_extreme_number
            )
            agrees |= ~expected.isfinite() & bool(i)
        if not agrees.all() and actual.is_floating_point():
            exact = exact or outcome(run, [t if t.dtype == torch.bool else t.double() for t in tensors])
            if not isinstance(exact, Exception):
                agrees |= actual.isclose(exact[i].to(actual.dtype), 8 * eps, 8 * eps, equal_nan=True)
        if not agrees.all():
            at = tuple((~agrees).nonzero()[0].tolist())
            given = [each.expand(SIZE, SIZE)[at].item() for each in tensors] if len(at) == 2 else at
            yield f"{f'gradient {i}' if i else 'value'} at {given} is {actual[at].item()}, not {expected[at].item()}"


# These take arguments of other kinds, and have tests of their own.
ELSEWHERE = """cat concat concatenate stack dropout rand_like randn_like to type_as layout is_nested is_sparse
    len element_size is_complex is_cuda is_cpu ndim dim size numel is_floating_point
    cross_entropy nll_loss gather take_along_dim"""


def spellings():
    """Each function of torch's in the table, and whether it is the first to be recorded in its way."""
    seen = set()
    for function, spelling in SPELLINGS.items():
        is_ours = "nvops" in f"{function} {getattr(function, '__module__', '')}"
        if not (is_ours or spelling.aliases or spelling.name.strip("_") in ELSEWHERE.split()):
            way = inspect.unwrap(spelling.record), spelling.writes
            yield function, spelling, way not in seen
            seen.add(way)


BY_NAME = collections.defaultdict(list)
for each in spellings():
    BY_NAME[each[1].name.strip("_")].append(each)
