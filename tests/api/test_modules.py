"""The elementwise modules of `nv.nn`."""

import copy
import inspect
import math
import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torch_nvops as nv

from ..support.drop_ins import DROP_INS, outcome, with_kinks
from ..support.operators import BY_NAME
from ..support.subjects import with_gradients

WITH_INPLACE = [name for name in DROP_INS if "inplace" in inspect.signature(getattr(torch.nn, name)).parameters]


def assert_same(actual, expected):
    assert_close(actual, expected, rtol=1e-7, atol=1e-7)  # torch's Hardsigmoid takes its slope from float32


@pytest.mark.slow
@pytest.mark.parametrize("name", DROP_INS)
def test_a_drop_in_means_what_torchs_class_does(name, device):
    x = with_kinks(device)
    for arguments in {(), DROP_INS[name]}:
        ours, torchs = getattr(nv.nn, name)(*arguments), getattr(torch.nn, name)(*arguments)
        assert isinstance(ours, type(torchs)) and repr(ours) == repr(torchs)
        assert_close(ours.state_dict(), torchs.state_dict())
        assert_same(outcome(ours, x), outcome(torchs, x))


@pytest.mark.parametrize("name", WITH_INPLACE)
def test_a_drop_in_in_place(name):
    ours, x = getattr(nv.nn, name)(*DROP_INS[name], inplace=True), with_kinks()
    assert ours(y := x * 1) is y
    assert_same(outcome(ours, x), outcome(getattr(torch.nn, name)(*DROP_INS[name]), x))


@pytest.mark.parametrize("name", DROP_INS)
def test_a_drop_in_keeps_the_type_and_the_layout(name):
    x = torch.randn(2, 4, 3, 2).bfloat16().contiguous(memory_format=torch.channels_last)
    ours, torchs = (getattr(layers, name)(*DROP_INS[name]).bfloat16() for layers in (nv.nn, torch.nn))
    assert_close(ours(x), torchs(x), check_stride=True)
    assert_close(ours(x[:0]), torchs(x[:0]))


@pytest.mark.parametrize("name", ["ReLU", "ReLU6", "Hardtanh", "Sigmoid", "Tanh", "Softsign"])
def test_a_drop_in_on_integers(name):
    x = torch.arange(-8, 8)
    assert_close(getattr(nv.nn, name)(*DROP_INS[name])(x), getattr(torch.nn, name)(*DROP_INS[name])(x))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
@pytest.mark.parametrize("name", DROP_INS)
def test_a_drop_in_on_a_nested_tensor(name, layout):
    x = torch.nested.nested_tensor([torch.randn(2, 4), torch.randn(3, 4)], layout=layout)
    try:
        expected = getattr(torch.nn, name)()(x)
    except RuntimeError as error:
        with pytest.raises(type(error), match=re.escape(str(error)[:40])):
            getattr(nv.nn, name)()(x)
    else:
        assert_close(getattr(nv.nn, name)()(x).unbind(), expected.unbind())


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("name", ["GELU", "ReLU"])
def test_a_hooked_transformer_encoder_in_eval_mode(name):
    def encoded(layers):
        torch.manual_seed(0)
        layer = torch.nn.TransformerEncoderLayer(8, 2, 16, activation=getattr(layers, name)(), batch_first=True)
        encoder, nested = torch.nn.TransformerEncoder(layer, 1).eval(), []
        encoder.layers[0].linear1.register_forward_hook(lambda _, __, output: nested.append(output.is_nested))
        with torch.no_grad():
            y = encoder(torch.randn(2, 3, 8), src_key_padding_mask=torch.arange(3) > torch.tensor([[1], [2]]))
        assert nested == [True]
        return y

    assert_close(encoded(nv.nn), encoded(torch.nn))


@pytest.mark.parametrize("shape", [(), (5,), (3, 1), (0, 1, 2)])
def test_prelu_of_any_rank(shape):
    x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    assert_same(outcome(nv.nn.PReLU(), x), outcome(torch.nn.PReLU(), x))


@pytest.mark.parametrize(
    ("module", "name", "parameters"),
    [
        (nv.nn.Activation("kSELU", 2, 3), "selu", {"alpha": 2, "beta": 3}),
        (nv.nn.Activation(nv.ActivationType.HARD_SIGMOID, beta=0.25), "hard_sigmoid", {"alpha": 0.2, "beta": 0.25}),
        (nv.nn.Activation("mish"), "mish", {}),
        (nv.nn.Unary(6), "sin", {}),
        (nv.nn.Clip(-1, 2), "clip", {"alpha": -1, "beta": 2}),
        (nv.nn.ScaledTanh(2, 3), "scaled_tanh", {"alpha": 2, "beta": 3}),
        (nv.nn.ThresholdedReLU(), "thresholded_relu", {"alpha": 1}),
        (nv.nn.LeakyReLUMax(), "leaky_relu_max", {"alpha": 0.2}),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_layers(module, name, parameters):
    x, op = with_kinks(), BY_NAME[name]
    assert_close(module(x), op.reference(x, **parameters))
    assert_close(nv.fuse(module)(x), op.reference(x, **parameters))
    assert not module.state_dict()
    changed, doubled = copy.deepcopy(module), {argument: 2 * value for argument, value in parameters.items()}
    for argument, value in doubled.items():
        setattr(changed, argument, value)
    assert_close(changed(x), op.reference(x, **doubled))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("Activation", ("elu", 0.5)),
        ("Unary", ("sin",)),
        ("Clip", (-1, 2)),
        ("ScaledTanh", ()),
        ("ThresholdedReLU", ()),
        ("LeakyReLUMax", ()),
    ],
)
def test_a_layer_in_place(name, arguments, device):
    x, layer = with_kinks(device), getattr(nv.nn, name)
    in_place, plain = layer(*arguments, inplace=True), layer(*arguments, inplace=False)
    assert in_place(y := x * 1) is y and plain(y) is not y
    assert_same(outcome(in_place, x), outcome(plain, x))
    assert_close(nv.fuse(in_place)(x), plain(x))
    assert repr(in_place) == repr(plain)[:-1] + ", inplace=True)"


def test_op_can_be_read_and_set():
    x, activation, unary = torch.randn(5), nv.nn.Activation("LeakyRelu", 0.5), nv.nn.Unary("logical_not")
    assert activation.op is nv.ActivationType.LEAKY_RELU and unary.op is nv.UnaryOperation.NOT
    assert (repr(activation), repr(unary)) == ("Activation(op=LEAKY_RELU, alpha=0.5)", "Unary(op=NOT)")
    activation.op, unary.op = "kELU", 0
    assert activation.op is nv.ActivationType.ELU and unary.op is nv.UnaryOperation.EXP
    assert_close((activation(x), unary(x)), (F.elu(x, 0.5), x.exp()))
    with pytest.raises(ValueError, match="Activation: op must be one of"):
        activation.op = "exp"


def test_a_layers_parameter_can_be_learned():
    x, layer = with_kinks(), nv.nn.LeakyReLUMax(torch.nn.Parameter(torch.tensor([0.25])))
    assert list(layer.state_dict()) == ["alpha"]
    assert_same(outcome(layer, x), outcome(torch.nn.PReLU(), x))


@pytest.mark.parametrize(
    ("module", "activation"),
    [
        (nv.nn.SwiGLU(), F.silu),
        (nv.nn.SwiGLU(dim=1), F.silu),
        (nv.nn.GeGLU(), F.gelu),
        (nv.nn.GeGLU("tanh", 0), lambda x: F.gelu(x, approximate="tanh")),
    ],
    ids=lambda each: repr(each) if isinstance(each, torch.nn.Module) else "",
)
def test_gated_layers_gate_with_the_first_half(module, activation, device):
    def plain(x):
        gate, up = x.chunk(2, module.dim)
        return activation(gate) * up

    x = with_kinks(device)
    assert_close(with_gradients(module, x), with_gradients(plain, x))
    assert_close(module(*x.chunk(2, module.dim)), plain(x))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: nv.nn.Activation("exp"), ValueError, "Activation: op must be one of"),
        (lambda x: nv.nn.Unary(nv.ActivationType.RELU), ValueError, "Unary: op must be one of"),
        (lambda x: nv.nn.GeGLU("fast"), ValueError, "GeGLU: approximate must be"),
        (lambda x: nv.nn.SwiGLU()(x), ValueError, "SwiGLU: the input's size along dim -1 must be even"),
        (lambda x: nv.nn.SwiGLU(2)(x), IndexError, r"SwiGLU: dim must be in \[-2, 1\], not 2"),
        (lambda x: nv.nn.GeGLU()([1, 2]), TypeError, "GeGLU: input must be a tensor"),
        (lambda x: nv.nn.GLU()(x), RuntimeError, "GLU: the input's size along dim -1 must be even"),
        (lambda x: nv.nn.PReLU(2)(x), RuntimeError, "prelu: weight must hold 1 or 3 values"),
        (lambda x: nv.nn.Hardtanh("a", "b")(x), TypeError, "Hardtanh: min_val must be a real number"),
        (lambda x: nv.nn.Hardtanh(0, math.inf)(x.long()), RuntimeError, "Hardtanh: max_val must be finite"),
        (lambda x: nv.nn.Fill((1,), 0, device=1.5), TypeError, "Fill: device must be"),
        (lambda x: setattr(nv.nn.Fill((1,), 0), "dtype", "float32"), TypeError, "Fill: dtype must be"),
        (lambda x: setattr(nv.nn.Fill((1,), 0), "op", "relu"), ValueError, "Fill: op must be one of"),
        (lambda x: nv.nn.ReLU6()(1.0), TypeError, "x must be a tensor"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(2, 3))


@pytest.mark.parametrize("value", [None, 1.5, "1", True, [1]], ids=repr)
@pytest.mark.parametrize("name", ["SwiGLU", "GeGLU", "GLU", "Maxout"])
def test_a_dim_that_is_no_integer(name, value):
    layer = partial(getattr(nv.nn, name), *[2] * (name == "Maxout"))
    refused = partial(pytest.raises, TypeError, match=f"(?i)^{name}: dim must be an integer")
    with refused():
        layer(dim=value)(torch.ones(2, 2))
    (changed := layer()).dim = value
    with refused():
        changed(torch.ones(2, 2))


def test_a_model_of_drop_ins_can_be_traced_by_fx():
    def model(layers):
        return torch.nn.Sequential(*[getattr(layers, name)(*arguments) for name, arguments in DROP_INS.items()])

    x = with_kinks()
    assert_same(outcome(torch.fx.symbolic_trace(model(nv.nn)), x), outcome(model(torch.nn), x))


def test_training_follows_the_same_path_as_with_torchs_modules(device):
    def trained(layers):
        torch.manual_seed(0)
        first, second = torch.nn.Linear(4, 16), torch.nn.Linear(8, 1)
        model = torch.nn.Sequential(
            first, layers.ReLU(inplace=True), layers.GLU(), layers.PReLU(), second, layers.ELU()
        )
        x = torch.randn(2, 8, 4, dtype=torch.float64).to(device)
        optimiser = torch.optim.SGD(model.to(x).parameters(), 0.1)
        for _ in range(5):
            optimiser.zero_grad()
            F.mse_loss(model(x), x[..., :1].sin()).backward()
            optimiser.step()
        return model.state_dict()

    assert_close(trained(nv.nn), trained(torch.nn))
