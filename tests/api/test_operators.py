"""The forms of each operator, its types and errors, the enums, the choice of back end, and who gets to see a call."""

import enum
import fractions
import inspect
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

import torch_nvops as nv

from ..support.operators import ACTIVATIONS, BY_NAME, DIFFERENTIABLE, OPERATORS, PREDICATES, UNARY
from ..support.subjects import Log, each_subject, gated, inputs, ops, with_gradients

WITH_PARAMETERS = [op for op in ACTIVATIONS if op.parameters]
EXACT_ON_INTEGERS = {
    "relu": torch.relu,
    "abs": torch.abs,
    "neg": torch.neg,
    "sign": torch.sign,
    **dict.fromkeys(("ceil", "floor", "round"), torch.clone),
}


def sample(op, device="cpu"):
    return op.sample(3, 4, dtype=torch.float64, device=device)


def exactly(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, check_device=False)


# Forms


@pytest.mark.slow
@pytest.mark.parametrize("op", OPERATORS, ids=repr)
def test_every_form_gives_the_value(op, device):
    x, named = sample(op, device), op.parameter_sets[min(1, len(op.parameter_sets) - 1)]
    function, packet, values = getattr(nv, op.name), getattr(ops, op.name), named.values()
    expected = op.reference(x, **named).to(device)
    assert_close(function(x, **named), expected)
    assert_close(packet(x, *values), expected)
    assert_close(packet.default(x=x, **named), expected)
    assert_close((nv.activation if op.is_activation else nv.unary)(x, op.name, *values), expected)
    for write in (lambda out: function(x, **named, out=out), lambda out: packet(x, *values, out=out)):
        out = torch.empty_like(expected)
        assert write(out) is out
        assert_close(out, expected)
    exactly(x, sample(op))
    if not op.is_predicate:
        for write in (lambda y: function(y, **named, inplace=True), lambda y: getattr(ops, f"{op.name}_")(y, *values)):
            y = x.clone()
            assert write(y) is y
            assert y._version > 0
            assert_close(y, expected)


@pytest.mark.parametrize("op", [op for op in WITH_PARAMETERS if op.name != "clip"], ids=repr)
def test_defaults(op):
    x = sample(op)
    expected = op.reference(x, **op.parameters)
    assert_close(getattr(nv, op.name)(x), expected)
    assert_close(nv.activation(x, op.name), expected)
    assert_close(getattr(ops, op.name)(x), expected)
    assert_close(getattr(ops, op.name)(x, out=torch.empty_like(x)), expected)
    assert_close(getattr(ops, f"{op.name}_")(x), expected)


@pytest.mark.parametrize("op", WITH_PARAMETERS, ids=repr)
def test_parameters_as_tensors(op):
    x, sets = sample(op), op.parameter_sets[:4]
    columns = {name: x.new_tensor([each[name] for each in sets]) for name in op.parameters}
    expected = torch.stack([op.reference(column, **each) for column, each in zip(x.T, sets, strict=True)], 1)
    function = getattr(nv, op.name)
    assert_close(function(x, **columns), expected)
    assert_close(function(x, **columns, out=x.new_empty(0)), expected)
    assert_close(function(x.clone(), **columns, inplace=True), expected)
    assert_close(getattr(ops, op.name).Tensor(x, *columns.values()), expected)
    assert_close(getattr(ops, f"{op.name}_").Tensor(x.clone(), *columns.values()), expected)


@pytest.mark.parametrize("shape", [(), (2,)])
def test_a_number_beside_a_tensor_is_rounded_as_it_is_alone(shape):
    x = torch.full(shape, 1000.0, dtype=torch.float16)
    y = nv.hard_sigmoid(x, 0.1, torch.full(shape, -99.5, dtype=torch.float16))
    exactly(y, torch.full_like(x, 0.5))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sin", "selu", "leaky_relu", "floor", "isnan"])
def test_opcheck(name):
    """All are registered alike, so one of each kind: smooth, with parameters, with a bit mask, flat, and bool."""
    op = BY_NAME[name]
    x = sample(op).T.requires_grad_()
    checks = ("test_schema", "test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic")
    torch.library.opcheck(getattr(ops, op.name).default, (x, *op.parameters.values()), test_utils=checks)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overload", "arguments", "keywords"),
    [
        (ops.clip.Tensor, lambda x, w: (x, w, w.detach().abs()), {}),
        (ops.elu_.default, lambda x, w: (x.detach(), 0.5), {}),
        (ops.elu_.Tensor, lambda x, w: (x.detach(), w.detach()), {}),
        (ops.elu.out, lambda x, w: (x.detach(), 0.5), {"out": torch.zeros(3, 4, dtype=torch.float64)}),
        (ops.activation.default, lambda x, w: (x, 9, None, 0.25), {}),
        (ops.unary.default, lambda x, w: (x, 6), {}),
        (ops.dropout.default, lambda x, w: (x, 0.5, False), {}),
    ],
    ids=lambda each: each.name() if hasattr(each, "name") else "",
)
def test_opcheck_of_the_other_overloads(overload, arguments, keywords):
    torch.library.opcheck(overload, arguments(*inputs()), keywords)


def test_softplus_takes_its_parameters_by_name_only():
    assert inspect.signature(nv.softplus).parameters["alpha"].kind is inspect.Parameter.KEYWORD_ONLY


# In place and out=


def test_out_may_be_empty_strided_or_of_another_type(device):
    x = torch.randn(3, 4, device=device)
    wide = torch.zeros(3, 8, device=device)
    for out in (x.new_empty(0), x.new_empty(4, 3).T, wide[:, ::2], x.double(), x.bfloat16()):
        version = out._version
        assert nv.relu(x, out=out) is out
        assert out._version > version
        exactly(out, x.relu().to(out.dtype))
    assert not wide[:, 1::2].any()
    exactly(nv.isnan(x, out=torch.ones_like(x)), torch.zeros_like(x))


def test_out_may_overlap_the_input(device):
    for source, target in [(slice(0, -1), slice(1, None)), (slice(1, None), slice(0, -1)), (slice(None), slice(None))]:
        memory = torch.randn(5000, device=device)
        expected = -memory[source]
        exactly(nv.neg(memory[source], out=memory[target]), expected)


def test_in_place_on_a_view_writes_only_the_view(device):
    x = torch.full((4, 6), -1.0, device=device)
    expected = x.clone()
    expected[1:, ::2] = 0
    nv.relu(x[1:, ::2], inplace=True)
    exactly(x, expected)


def test_in_place_makes_one_pass(launches, triton_device):
    x = torch.randn(8, device=triton_device, requires_grad=True) * 1
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        nv.relu(x, inplace=True)
    (call,) = (event for event in profile.events() if event.name == "nvops::relu_")
    assert not {"aten::clone", "nvops::relu"} & {event.name for event in profile.events()}
    assert call.cpu_parent is None and len(launches) == 1


def inference_tensor(x):
    with torch.inference_mode():
        return x.clone()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: x.requires_grad_(), "leaf"),
        (lambda x: x.requires_grad_()[1:], "view of a leaf"),
        (lambda x: (x.requires_grad_() * 1).chunk(2)[0], "multiple views"),
        (lambda x: x[:1].expand(4), "single memory location"),
        (inference_tensor, "[iI]nference"),
    ],
)
@pytest.mark.parametrize("write", [lambda x: nv.relu(x, inplace=True), ops.relu_], ids=["function", "operator"])
def test_in_place_is_refused_where_torch_refuses(make, message, write, device):
    x = make(torch.full((4,), -1.0, device=device))
    with pytest.raises(RuntimeError, match=message):
        write(x)
    assert (x == -1).all()


def test_in_place_on_a_parameter_without_grad_mode(device):
    weight = torch.nn.Parameter(torch.tensor([-1.0, 2.0], device=device))
    with torch.no_grad():
        nv.relu(weight, inplace=True)
    assert weight.tolist() == [0, 2] and weight.is_leaf and weight.requires_grad


# Types


@pytest.mark.parametrize("name", EXACT_ON_INTEGERS)
def test_integers_stay_exact(name, device):
    x = torch.tensor([-(2**62) - 1, -1, 0, 2**53 + 1], device=device)
    exactly(getattr(nv, name)(x), EXACT_ON_INTEGERS[name](x))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])
def test_narrow_integers_wrap_as_in_torch(dtype):
    x = torch.tensor([torch.iinfo(dtype).min, 0, 5, torch.iinfo(dtype).max], dtype=dtype)
    for name, expected in EXACT_ON_INTEGERS.items():
        exactly(getattr(nv, name)(x), expected(x))


def test_clip_keeps_integers_only_between_integer_bounds(device):
    x = torch.tensor([-3, 2**53 + 1, 2**60], device=device)
    assert nv.clip(x, 0, 2**53 + 3).tolist() == [0, 2**53 + 1, 2**53 + 3]
    exactly(nv.clip(x, 0, 1.5), torch.tensor([0, 1.5, 1.5]))


@pytest.mark.parametrize("op", [op for op in DIFFERENTIABLE if op.name not in EXACT_ON_INTEGERS], ids=repr)
def test_integers_and_bool_promote(op):
    for x in (torch.tensor([0, 1, 2], dtype=torch.int16), torch.tensor([False, True])):
        exactly(getattr(nv, op.name)(x, **op.parameters), getattr(nv, op.name)(x.float(), **op.parameters))


def test_promotion_follows_the_default_dtype():
    x = torch.tensor([1, 2])
    assert nv.exp(x).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert_close(nv.exp(x), torch.exp(x))
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("op", PREDICATES, ids=repr)
def test_predicates(op):
    floats = torch.tensor([0, -0.0, 2, torch.inf, torch.nan], requires_grad=True)
    for x in (floats, torch.tensor([0, 2**62]), torch.tensor([False, True])):
        exactly(getattr(nv, op.name)(x), getattr(torch, op.name)(x))
    assert not hasattr(ops, f"{op.name}_")


def test_a_float64_parameter_is_not_rounded(device):
    assert nv.leaky_relu(torch.tensor(-1.0, dtype=torch.float64, device=device), 0.1).item() == -0.1


class Level(enum.IntEnum):
    TWO = 2


@pytest.mark.parametrize(
    "two", [2, np.float32(2), np.float64(2), np.int8(2), fractions.Fraction(2), Level.TWO], ids=repr
)
def test_any_real_number_is_a_parameter(two):
    assert nv.leaky_relu(torch.tensor(-1.0), two).item() == -2
    assert nv.leaky_relu(torch.tensor(-1.0), two, inplace=True).item() == -2


# Errors


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.to(torch.complex64),
        lambda x: x.to(torch.float8_e4m3fn),
        lambda x: x.to(torch.uint16),
        lambda x: x.to_sparse(),
        lambda x: x.to_sparse_csr(),
        lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8),
        lambda x: torch.nested.nested_tensor(list(x)),
    ],
    ids=["complex", "float8", "uint16", "coo", "csr", "quantised", "nested"],
)
def test_unsupported_tensors(make):
    x = make(torch.ones(2, 2))
    for call in (nv.elu, lambda x: nv.elu(x, inplace=True), ops.elu, ops.elu_):
        call(torch.ones(2, 2))  # so that the short cut has something to compare with
        with pytest.raises(TypeError, match="elu: x must be"):
            call(x)
    fused = nv.fuse(F.elu)
    fused(torch.ones(2, 2))
    with pytest.raises(TypeError, match="fuse: an operand must be"):
        fused(x)
    with pytest.raises(TypeError, match="elu: alpha must be"):
        nv.elu(torch.ones(2, 2), x)
    with pytest.raises(TypeError, match="elu: out must be"):
        nv.elu(torch.ones(2, 2), out=x)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: nv.elu([1.0]), TypeError, "elu: x must be a tensor, not list"),
        (lambda x: nv.elu(x.numpy()), TypeError, "elu: x must be a tensor, not ndarray"),
        (lambda x: nv.elu(x, "1", inplace=True), TypeError, "elu: alpha must be a real number or a tensor, not str"),
        (lambda x: nv.selu(x, 1, 1j), TypeError, "selu: beta must be a real number"),
        (lambda x: ops.selu_(x, 1, 1j), TypeError, "selu: beta must be a real number"),
        (lambda x: nv.clip(x, None, 1), TypeError, "clip: alpha must be a real number"),
        (lambda x: nv.activation(x, "clip", 0), ValueError, "activation: clip needs beta"),
        (lambda x: nv.elu(x, torch.ones(2)), RuntimeError, r"elu: alpha must broadcast with shape \(3,\)"),
        (lambda x: ops.clip(x, torch.ones(2, 1), torch.ones(4, 1)), RuntimeError, "clip: beta must broadcast"),
        (lambda x: nv.elu(x, torch.ones(3, device="meta")), RuntimeError, "elu: alpha must be on cpu"),
        (lambda x: nv.elu(x, torch.ones(1, 3), inplace=True), RuntimeError, "elu: in place, x must have shape"),
        (lambda x: nv.elu(x, inplace=True, out=x), ValueError, "elu: inplace must be False"),
        (lambda x: nv.isnan(x, inplace=True), ValueError, "isnan: inplace must be False, since the result is bool"),
        (lambda x: nv.exp(x.long(), inplace=True), RuntimeError, "exp: the result is torch.float32"),
        (lambda x: nv.exp(x, out=x.long()), RuntimeError, "exp: the result is torch.float32"),
        (lambda x: nv.exp(x, out=[]), TypeError, "exp: out must be a tensor"),
        (lambda x: nv.exp(torch.ones(4), out=x), ValueError, r"exp: out must have shape \(4,\)"),
        (lambda x: nv.exp(x, out=x.to("meta")), RuntimeError, "exp: out must be on cpu"),
        (lambda x: nv.exp(torch.ones(3, requires_grad=True), out=x), RuntimeError, "exp: out= does not support"),
        (lambda x: ops.exp(x, out=torch.ones(3, requires_grad=True)), RuntimeError, "exp: out= does not support"),
        (lambda x: nv.elu(x, torch.ones(3, requires_grad=True), out=x), RuntimeError, "elu: out= does not support"),
        (lambda x: nv.dropout(x, 1.5), ValueError, "dropout: p must be between 0 and 1"),
        (lambda x: ops.dropout(x, float("nan")), ValueError, "dropout: p must be between 0 and 1"),
        (lambda x: ops.dropout(x, 1j), TypeError, "dropout: p must be a real number"),
        (lambda x: nv.dropout(x.long()), TypeError, "dropout: x must be a floating-point tensor"),
    ],
)
def test_bad_arguments_raise_before_anything_is_written(call, error, message):
    x = torch.full((3,), -1.0)
    with pytest.raises(error, match=message):
        call(x)
    assert x.tolist() == [-1] * 3 and x._version == 0


@pytest.mark.parametrize("inplace", [False, True])
def test_an_int_parameter_beyond_int64(inplace, device):
    x = torch.tensor([-1.0, 2.0], device=device)
    assert nv.leaky_relu(x.clone(), 2**70, inplace=inplace).tolist() == [-(2**70), 2]
    assert nv.clip(x.long(), -(2**63), 2**63 - 1, inplace=inplace).tolist() == [-1, 2]
    with pytest.raises(ValueError, match=r"elu: alpha must fit in torch\.float64"):
        nv.elu(x, 10**400, inplace=inplace)
    with pytest.raises(ValueError, match=r"clip: beta must fit in torch\.int64"):
        nv.clip(x.long(), 0, 2**63, inplace=inplace)
    assert x.tolist() == [-1, 2]


# Enums


def test_enums_have_tensorrts_numbers():
    names = {
        nv.ActivationType: "RELU SIGMOID TANH LEAKY_RELU ELU SELU SOFTSIGN SOFTPLUS CLIP HARD_SIGMOID SCALED_TANH "
        "THRESHOLDED_RELU GELU_ERF GELU_TANH",
        nv.UnaryOperation: "EXP LOG SQRT RECIP ABS NEG SIN COS TAN SINH COSH ASIN ACOS ATAN ASINH ACOSH ATANH CEIL "
        "FLOOR ERF NOT SIGN ROUND ISINF ISNAN",
        nv.FillOperation: "LINSPACE RANDOM_UNIFORM RANDOM_NORMAL",
    }
    for kind, members in names.items():
        assert [(member, member.name) for member in kind] == list(enumerate(members.split()))


def tensorrt_member(kind, name, number):
    """What pybind11 makes of a C++ enum: no `Enum` and no `int`, but with a name and a number."""
    return type(kind, (), {"name": name, "value": number, "__index__": lambda self: number})()


@pytest.mark.parametrize(("kind", "table"), [(nv.ActivationType, ACTIVATIONS), (nv.UnaryOperation, UNARY)])
def test_every_spelling_of_every_member(kind, table):
    name = "activation" if kind is nv.ActivationType else "unary"
    for member, op in zip(kind, table, strict=False):
        x, values, upper = sample(op), op.parameters.values(), member.name
        expected = op.reference(x, **op.parameters)
        words = [upper, f"k{upper}", upper.lower(), upper.title().replace("_", "")]
        for spelling in (member, int(member), np.int32(member), *words, tensorrt_member(kind.__name__, upper, +member)):
            assert_close(getattr(nv, name)(x, spelling, *values), expected)
        assert_close(getattr(ops, name)(x, member, *values), expected)


@pytest.mark.parametrize(
    "op",
    [14, -1, True, 1.0, None, "", "swish", "exp", nv.UnaryOperation.EXP, tensorrt_member("UnaryOperation", "EXP", 0)],
    ids=lambda op: type(op).__name__,
)
def test_an_unknown_op_lists_the_choices(op):
    with pytest.raises(ValueError, match=r"activation: op must be one of RELU \(0\), .*GELU_TANH \(13\), .*mish"):
        nv.activation(torch.ones(1), op)


def test_operators_refuse_an_unknown_number():
    with pytest.raises(ValueError, match=r"activation: op must be one of"):
        ops.activation(torch.ones(1), 14)
    with pytest.raises(ValueError, match=r"unary: op must be one of EXP \(0\)"):
        ops.unary(torch.ones(1), 25)


def test_activation_ignores_parameters_that_the_operator_lacks():
    x = torch.randn(5)
    exactly(nv.activation(x, "relu", 3, 4), x.relu())
    assert_close(nv.activation(x, "elu", 3, 4), F.elu(x, 3))
    assert_close(nv.activation(x, "softplus", beta=2), 2 * F.softplus(x, 2))


# Back ends


def test_backend_nests_and_is_restored(launches, triton_device):
    x = torch.randn(4, device=triton_device)
    with pytest.raises(KeyError), nv.backend("eager"):
        nv.relu(x)
        raise KeyError
    assert not launches
    nv.relu(x)
    assert len(launches) == 1
    with pytest.raises(ValueError, match="backend: name must be 'triton' or 'eager'"), nv.backend("cuda"):
        pass


def run_python(code, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "NVOPS_BACKEND"}
    subprocess.run([sys.executable, "-c", code], env=inherited | environment, cwd=Path(__file__).parents[2], check=True)


def test_backend_is_local_to_its_thread(launches, triton_device):
    def elsewhere():
        with nv.backend("eager"):
            yield

    with ThreadPoolExecutor(1) as thread:
        inside = elsewhere()
        thread.submit(next, inside).result()
        nv.relu(torch.ones(4, device=triton_device))
        assert len(launches) == 1
        thread.submit(nv.relu, torch.ones(4, device=triton_device)).result()
        assert len(launches) == 1
        thread.submit(inside.close).result()


@pytest.mark.slow
def test_the_package_works_without_triton():
    run_python(
        """
import sys
sys.modules["triton"] = None
import torch, torch_nvops as nv

x = torch.linspace(-1, 1, 64, requires_grad=True)
nv.fuse(lambda x: nv.dropout(nv.relu(x), 0.5) + nv.elu(x))(x).sum().backward()
assert x.grad.count_nonzero() == 64
with nv.backend("triton"):
    try:
        nv.relu(x)
    except ImportError:
        pass
    else:
        sys.exit("forcing Triton fell back in silence")
"""
    )


# The short cut must not hide a call from anything that expects to see it


@each_subject
def test_under_a_dispatch_mode(subject, device):
    tensors = inputs(device=device)
    with Log() as log:
        actual = with_gradients(subject.ours, *tensors)
    assert any(name.startswith("nvops::") for name in log.names)
    assert_close(actual, with_gradients(subject.torchs, *tensors))


@each_subject
def test_a_dispatch_mode_around_only_one_direction(subject):
    tensors = inputs()
    expected = torch.autograd.grad(subject.torchs(*tensors).sum(), tensors)
    with Log():
        y = subject.ours(*tensors).sum()
    assert_close(torch.autograd.grad(y, tensors), expected)
    y = subject.ours(*tensors).sum()
    with Log():
        assert_close(torch.autograd.grad(y, tensors), expected)


class FunctionLog(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.functions = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.functions.append(func)
        return func(*args, **(kwargs or {}))


CALLS = {
    "elu": nv.elu,
    "elu_": lambda x: nv.elu(x, inplace=True),
    "elu.out": lambda x: nv.elu(x, out=torch.empty_like(x)),
    "dropout": nv.dropout,
    "_fused": lambda x: gated(x, x),
}


@pytest.mark.parametrize("name", CALLS)
def test_function_modes_and_the_profiler_see_the_operator(name):
    with FunctionLog() as log:
        CALLS[name](torch.ones(4))
    assert [each.name() for each in log.functions if str(each).startswith("nvops")] == [f"nvops::{name}"]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        CALLS[name](torch.ones(4))
    assert f"nvops::{name.partition('.')[0]}" in [event.name for event in profile.events()]


@pytest.mark.slow
@pytest.mark.parametrize("ours", [nv.sin, ops.sin, nv.fuse(torch.sin)], ids=["function", "operator", "fused"])
def test_a_repeated_call_notices_every_change(ours, device):
    def warm():
        ours(x), ours(x)
        return x

    memory = torch.randn(17, dtype=torch.float64, device=device)
    x = memory[:16].view(4, 4)
    y, slope, ones = x.sin(), x.cos(), torch.ones_like(x)
    for other in (x.T, x[:2], x.float(), memory[1:].view(4, 4), torch._neg_view(x), x.as_subclass(Tagged)):
        warm()
        assert type(ours(other)) is type(other)
        assert_close(ours(other), other.sin())
    assert ours(warm().to("meta")).is_meta

    warm()
    with Log() as log:
        ours(x)
    assert log.names[0].startswith("nvops::")
    for pre_dispatch in (False, True):
        assert "nvops" in make_fx(lambda x: ours(x), pre_dispatch=pre_dispatch)(warm()).code
    if hasattr(torch.jit, "trace"):
        assert_close(torch.jit.trace(lambda x: ours(x), warm())(2 * x), (2 * x).sin())
    warm()
    with FakeTensorMode(allow_non_fake_inputs=True), Log() as log:
        assert isinstance(ours(x), FakeTensor) and log.names[0].startswith("nvops::")
    assert_close(torch.func.vmap(ours)(torch.stack([warm(), x]))[1], y)
    assert_close(torch.func.jvp(ours, (warm(),), (ones,))[1], slope)
    with forward_ad.dual_level():
        assert_close(forward_ad.unpack_dual(ours(forward_ad.make_dual(warm(), ones))).tangent, slope)

    warm().requires_grad_()
    assert_close(torch.autograd.grad(ours(x), x, ones)[0], slope)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not ours(warm()).requires_grad
        assert ours(x).requires_grad


@each_subject
def test_a_default_device_is_not_ours(subject):
    tensors = inputs()
    with torch.device("meta"):
        actual = with_gradients(subject.ours, *tensors)
    assert_close(actual, with_gradients(subject.torchs, *tensors))


class Tagged(torch.Tensor):
    pass


@each_subject
def test_a_subclass_keeps_its_type(subject):
    x, w = inputs()
    actual = with_gradients(subject.ours, x.as_subclass(Tagged), w)
    assert type(actual[0]) is Tagged
    assert_close([each.as_subclass(torch.Tensor) for each in actual], list(with_gradients(subject.torchs, x, w)))


@each_subject
def test_a_wrapper_subclass(subject):
    first, second = inputs(), inputs()
    wrapped = [TwoTensor(a.detach(), b.detach()).requires_grad_() for a, b in zip(first, second, strict=True)]
    actual = with_gradients(subject.ours, *wrapped)
    assert_close([each.a for each in actual], list(with_gradients(subject.torchs, *first)))
    assert_close([each.b for each in actual], list(with_gradients(subject.torchs, *second)))


def test_lazily_negated_and_zero_tensors(device):
    z = torch.randn(6, dtype=torch.complex64, device=device)
    x, expected = z.conj().imag, F.relu(-z.imag)
    exactly(nv.relu(x), expected)
    exactly(nv.relu(x.resolve_neg(), out=z.clone().conj().imag), expected)
    exactly(nv.relu(x, inplace=True), expected)
    exactly(nv.cos(torch._efficientzerotensor(3, device=device)), torch.ones(3))


@pytest.mark.slow
@each_subject
@pytest.mark.parametrize("mode", ["real", "symbolic"])
def test_make_fx(subject, mode):
    graph = make_fx(lambda x, w: with_gradients(subject.ours, x, w), tracing_mode=mode)(*inputs())
    tensors = inputs(3 if mode == "real" else 7)
    assert_close(graph(*[tensor.detach() for tensor in tensors]), with_gradients(subject.torchs, *tensors))


needs_jit_trace = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch no longer has jit.trace")


@each_subject
@needs_jit_trace
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
def test_jit_trace(subject):
    traced = torch.jit.trace(lambda x, w: subject.ours(x, w), inputs())
    tensors = inputs(7)
    assert_close(with_gradients(traced, *tensors), with_gradients(subject.torchs, *tensors))


@each_subject
def test_symbolic_trace(subject):
    traced = torch.fx.symbolic_trace(lambda x, w: subject.ours(x, w))
    tensors = inputs()
    assert_close(with_gradients(traced, *tensors), with_gradients(subject.torchs, *tensors))


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize(
    "trace",
    [
        lambda f, x: make_fx(f)(x),
        pytest.param(lambda f, x: torch.jit.trace(f, x, check_trace=False), marks=needs_jit_trace),
        lambda f, x: torch.fx.symbolic_trace(f),
    ],
    ids=["make_fx", "jit", "fx"],
)
def test_a_traced_dropout_draws_at_every_call(trace):
    x = torch.ones(200)
    traced = trace(lambda x: nv.dropout(x, 0.5), x)
    torch.manual_seed(1)
    actual = traced(x), traced(x)
    torch.manual_seed(1)
    exactly(actual, (nv.dropout(x, 0.5), nv.dropout(x, 0.5)))
