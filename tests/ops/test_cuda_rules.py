"""The rules that torch follows only on a GPU: autocast's types, and arithmetic with scalars from the CPU."""

import contextlib
import math
import warnings

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

import torch_nvops as nv
from torch_nvops._ir.program import program_of
from torch_nvops._ir.value import leaf
from torch_nvops._ops import SPELLINGS
from torch_nvops._runtime.run import run

from ..conftest import GPU, needs_gpu
from ..support.autocast_types import calls_named, type_of
from ..support.calls import BY_NAME
from ..support.twins import Twins, module_of

# Autocast


@contextlib.contextmanager
def on_cuda(autocast=None):
    """Without a GPU, fake tensors show which types torch would choose. `torch.autocast` would turn itself off."""
    before = torch.get_autocast_dtype("cuda")
    with contextlib.nullcontext() if GPU else FakeTensorMode(), warnings.catch_warnings(action="ignore"):
        torch.set_autocast_enabled("cuda", autocast is not None)
        torch.set_autocast_dtype("cuda", autocast or before)
        try:
            yield
        finally:
            torch.set_autocast_enabled("cuda", False)
            torch.set_autocast_dtype("cuda", before)


def type_on_cuda(function, samples, autocast=None):
    with on_cuda(autocast):
        return type_of(function, *[torch.ones(each.shape, dtype=each.dtype, device="cuda") for each in samples])


def is_faked_truly(function, samples):
    """Fake tensors accept some calls that real ones refuse, and give a few others another type."""
    wide = [each.float() if each.dtype == torch.bfloat16 else each for each in samples]
    with warnings.catch_warnings(action="ignore"):
        return type_of(function, *wide) == type_on_cuda(function, wide)


@pytest.mark.slow
@pytest.mark.parametrize("name", BY_NAME)
def test_every_spellings_type_under_cudas_autocast(name):
    departures = []
    for description, spelled, samples in calls_named(name):
        theirs = type_on_cuda(spelled, samples, torch.bfloat16)
        ours = type_on_cuda(nv.fuse(spelled), samples, torch.bfloat16)
        if ours != theirs and theirs is not None and is_faked_truly(spelled, samples):
            departures.append(f"{description}: {ours}, not {theirs}")
    assert departures == []


@pytest.mark.parametrize("function", [torch.addcmul, torch.addcdiv, lambda x, y, scalar: torch.atan2(x + y, scalar)])
def test_a_float32_scalar_widens_what_autocast_promotes(function):
    samples = [torch.ones(4).bfloat16(), torch.ones(4).bfloat16(), torch.ones(())]
    assert type_on_cuda(nv.fuse(function), samples, torch.bfloat16) == torch.float32
    assert type_on_cuda(nv.fuse(function), samples) == torch.bfloat16


def test_autocast_promotes_only_its_own_16_bit_type_and_nothing_in_place():
    samples = [torch.ones(4).half()] * 3
    for function, expected in [(torch.addcmul, None), (lambda x, y, z: (x + y).addcmul_(y, z), torch.float16)]:
        assert type_on_cuda(function, samples, torch.bfloat16) == expected
        assert type_on_cuda(nv.fuse(function), samples, torch.bfloat16) == expected


def inverse_square(self, x):
    return 1.0 / (x * x + 1e-6)


@needs_gpu
def test_a_reflected_quotient_does_not_overflow_under_autocast():
    twins = Twins(module_of(inverse_square))
    x = torch.full((64, 64), 0.001, dtype=torch.float16, device="cuda")
    with torch.autocast("cuda"):
        expected = twins.plain(x)
        assert_close(twins.patched(x), expected, rtol=0, atol=0)
        assert_close(nv.fuse(inverse_square, rounding="torch")(None, x), expected, rtol=0, atol=0)
    assert expected.isfinite().all()


# Arithmetic with scalars

SCALAR = torch.tensor(0.1)  # it stays on the CPU


def in_float32(formula):
    return lambda x: formula(x.float()).to(x.dtype)


def times_reciprocal(divisor):
    return in_float32(lambda x: x * torch.tensor(1 / divisor))


# Each is an operator's name, its operands with None for the tensor, and what torch's CUDA kernel computes.
ARITHMETIC = [
    ("div", (None, 30.0), times_reciprocal(30.0)),
    ("div", (None, 0.3), times_reciprocal(0.3)),
    ("div", (None, 7), times_reciprocal(7)),
    ("div", (None, -0.0), lambda x: x * -math.inf),
    ("div", (None, SCALAR), times_reciprocal(SCALAR.item())),
    ("div", (SCALAR, None), lambda x: (SCALAR.to(x.dtype).float() / x.float()).to(x.dtype)),
    ("div", (0.3, None), lambda x: (torch.tensor(0.3).to(x.dtype).float() / x.float()).to(x.dtype)),
    ("mul", (None, SCALAR), in_float32(lambda x: x * SCALAR)),
    ("mul", (SCALAR, None), in_float32(lambda x: x * SCALAR)),
    ("add", (None, SCALAR), in_float32(lambda x: x + SCALAR)),
    ("add", (None, 0.1), in_float32(lambda x: x + 0.1)),
    ("sub", (SCALAR, None), in_float32(lambda x: SCALAR - x)),
    ("sub", (257, None), in_float32(lambda x: 257 - x)),
]


def as_if_on_a_gpu(record, x):
    """Records the steps for a tensor that is not on the CPU, and runs that program on `x`, wherever that is."""
    stand_in = torch.empty_like(x, device="meta")
    program, tensors, numbers = program_of([record(leaf(stand_in))], "torch")
    return run(program, [x if each is stand_in else each for each in tensors], numbers)[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("name", "operands", "formula"), ARITHMETIC, ids=[f"{n}{o}" for n, o, _ in ARITHMETIC])
def test_scalars_from_the_cpu_are_treated_as_cuda_treats_them(device, dtype, name, operands, formula):
    def apply(function, x):
        return function(*[x if each is None else each for each in operands])

    x, operator = torch.randn(512).to(dtype), getattr(torch, name)
    expected, x = formula(x), x.to(device)
    actual = as_if_on_a_gpu(lambda value: apply(SPELLINGS[operator], value), x)
    assert_close(actual.cpu(), expected, rtol=0, atol=0)
    if x.is_cuda:
        assert_close(apply(operator, x).cpu(), expected, rtol=0, atol=0)


def test_steps_on_the_cpus_scalars_alone_follow_the_cpus_rules():
    divide = SPELLINGS[torch.div]
    x, scalar = torch.randn(512), torch.tensor(7.0)
    assert scalar / 30.0 != scalar * (1 / 30.0)
    actual = as_if_on_a_gpu(lambda value: divide(value, divide(leaf(scalar), 30.0)), x)
    assert_close(actual, x * torch.tensor(1 / (scalar / 30.0).item()), rtol=0, atol=0)


def test_the_gradients_of_a_quotient_by_a_scalar_from_the_cpu(device):
    inputs = torch.randn(64, device=device, requires_grad=True), torch.tensor(0.3, requires_grad=True)
    actual = as_if_on_a_gpu(lambda value: SPELLINGS[torch.div](value, leaf(inputs[1])), inputs[0])
    expected = inputs[0] / inputs[1]
    assert_close(torch.autograd.grad(actual.sum(), inputs), torch.autograd.grad(expected.sum(), inputs))
