"""Exported files, checked by ONNX and run by ONNX Runtime. An export takes seconds, so each holds many operators."""

import math
from functools import cache

import pytest
import scipy.stats
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import torch_nvops as nv

from ..support.operators import ACTIVATIONS, BY_NAME, OPERATORS, rounded

pytestmark = pytest.mark.slow

onnx, onnxruntime, onnxscript = map(pytest.importorskip, ("onnx", "onnxruntime", "onnxscript"))  # an optional extra

CASES = [(op, parameters) for op in OPERATORS for parameters in op.parameter_sets]
NEWER_NODES = {"gelu_erf": 20, "gelu_tanh": 20, "mish": 18, "hard_swish": 14, "silu": math.inf}  # TensorRT has no Swish
DROP_INS = [name for name in nv.nn.__all__ if hasattr(nn, name)]


@pytest.fixture(scope="module", autouse=True)
def torchs_translations_listed_once():
    """Each export would parse the source of all of them again, which takes a second."""
    from torch.onnx._internal._lazy_import import onnxscript_apis

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(onnxscript_apis, "get_torchlib_ops", cache(onnxscript_apis.get_torchlib_ops))
        yield


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, inputs):
        return self.function(*inputs)


def exported(function, *inputs, dynamic=False, **options):
    """The checked model. With `dynamic`, the first dimension of each input may vary."""
    shapes = ([{0: torch.export.Dim.DYNAMIC} for _ in inputs],) if dynamic else None
    model = nv.onnx.export(
        Model(function), (list(inputs),), dynamic_shapes=shapes, verbose=False, **options
    ).model_proto
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} <= {""}
    assert not model.functions
    check_for_tensorrt(model)
    return model


def check_for_tensorrt(model):
    """What onnx-tensorrt's parser refuses."""
    constants = {each.name for each in model.graph.initializer}
    for node in model.graph.node:
        assert node.op_type != "Dropout"
        if node.op_type.startswith("Random"):
            assert onnx.helper.get_node_attr_value(node, "dtype") == onnx.TensorProto.FLOAT
            assert constants.isdisjoint(node.input)


def feeds(model, inputs):
    return {each.name: tensor.numpy() for each, tensor in zip(model.graph.input, inputs, strict=True)}


def session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def run(model, *inputs):
    return [torch.from_numpy(array) for array in session(model).run(None, feeds(model, inputs))]


def nodes_behind(model):
    """For each output, the nodes that compute it."""
    behind = {}
    for node in model.graph.node:
        earlier = [each for name in node.input for each in behind.get(name, [])]
        behind[node.output[0]] = [*{id(each): each for each in earlier}.values(), node]
    return [behind.get(output.name, []) for output in model.graph.output]


def inside(op, dtype, length):
    """Inputs across the operator's domain, with its kinks' neighbourhoods."""
    x = op.sample(length, dtype=torch.float64)
    return (x if op.domain[1] < math.inf or op.domain[0] > -math.inf else 2 * x).to(dtype)


def check_values(op, parameters, x, actual):
    """ONNX Runtime's nodes are good to about 1e-6 of their range, which a parameter then scales."""
    expected = op.reference(x, **rounded(parameters, x.dtype)).to(torch.bool if op.is_predicate else x.dtype)
    scale = (
        1
        if op.piecewise_linear and op.name != "hard_sigmoid"
        else math.prod(max(1, abs(p)) for p in parameters.values())
    )
    rtol = 1e-3 if x.dtype == torch.float16 else 1e-5
    assert_close(actual, expected, rtol=rtol, atol=1e-6 * scale, msg=lambda text: f"{op} {parameters}: {text}")


def every_case(cases):
    return lambda *inputs: [getattr(nv, op.name)(x, **p) for (op, p), x in zip(cases, inputs, strict=True)]


@pytest.fixture(scope="module")
def in_float32():
    return exported(every_case(CASES), *[inside(op, torch.float32, 4) for op, _ in CASES], dynamic=True)


def test_every_operator_at_another_length(in_float32):
    inputs = [inside(op, torch.float32, 301) for op, _ in CASES]
    for (op, parameters), x, actual in zip(CASES, inputs, run(in_float32, *inputs), strict=True):
        check_values(op, parameters, x, actual)


def test_every_operator_in_float16():
    inputs = [inside(op, torch.float16, 301) for op, _ in CASES]
    for (op, parameters), x, actual in zip(
        CASES, inputs, run(exported(every_case(CASES), *inputs), *inputs), strict=True
    ):
        check_values(op, parameters, x, actual)


def test_what_onnx_has_is_one_node_with_our_parameters(in_float32):
    renamed = {"recip": "Reciprocal", "isinf": "IsInf", "isnan": "IsNaN", "gelu_erf": "Gelu", "gelu_tanh": "Gelu"}
    for (op, parameters), nodes in zip(CASES, nodes_behind(in_float32), strict=True):
        alpha, beta = parameters.get("alpha"), parameters.get("beta")
        composed = {
            "scaled_tanh": True,
            "silu": True,
            "logical_not": True,  # of a float
            "softplus": (alpha, beta) != (1, 1),
            "clip": op.name == "clip" and alpha > beta,
            "leaky_relu_max": op.name == "leaky_relu_max" and alpha > 1,
        }
        if composed.get(op.name):
            assert len(nodes) <= 4, (op, parameters)
            continue
        (node,) = nodes
        assert node.op_type == renamed.get(op.name, op.name.removesuffix("_max").title().replace("_", ""))
        floats = {each.name: each.f for each in node.attribute if each.type == onnx.AttributeProto.FLOAT}
        if op.name not in ("clip", "softplus"):
            assert [floats[name] for name in sorted(floats)] == list(rounded(parameters, torch.float32).values())


def check_special_values(op, parameters, actual):
    expected = torch.tensor([*op.limit_values(**parameters), math.nan])
    assert_close(actual, expected, equal_nan=True, msg=lambda text: f"{op} {parameters}: {actual}")


SPECIAL = torch.tensor([-math.inf, math.inf, math.nan])


def test_compositions_keep_limits_and_nan(in_float32):
    results = run(in_float32, *[SPECIAL] * len(CASES))
    for (op, parameters), nodes, actual in zip(CASES, nodes_behind(in_float32), results, strict=True):
        if op.is_predicate:
            assert_close(actual, op.reference(SPECIAL))
        elif len(nodes) > 1:
            check_special_values(op, parameters, actual)


def test_tensor_parameters_broadcast():
    operators = [op for op in ACTIVATIONS if op.parameters]

    def function(x):
        columns = [
            {name: torch.tensor([[p[name]] for p in op.parameter_sets]) for name in op.parameters} for op in operators
        ]
        return [getattr(nv, op.name)(x, **parameters) for op, parameters in zip(operators, columns, strict=True)]

    x = 2 * torch.randn(301)
    model = exported(function, x, dynamic=True)
    for op, values, special in zip(operators, run(model, x), run(model, SPECIAL), strict=True):
        for row, parameters in enumerate(op.parameter_sets):
            check_values(op, parameters, x, values[row])
            check_special_values(op, parameters, special[row])


@pytest.mark.parametrize("opset", [13, 18, 24])
def test_other_opsets(opset):
    cases = [(BY_NAME[name], {}) for name in NEWER_NODES]
    inputs = [inside(op, torch.float32, 301) for op, _ in cases]
    model = exported(every_case(cases), *inputs, dynamic=True, opset_version=opset)
    assert [each.version for each in model.opset_import] == [opset]
    results = zip(nodes_behind(model), run(model, *inputs), run(model, *[SPECIAL] * len(cases)), strict=True)
    for (op, _), x, (nodes, actual, special) in zip(cases, inputs, results, strict=True):
        assert (len(nodes) == 1) == (opset >= NEWER_NODES[op.name])
        check_values(op, {}, x, actual)
        if len(nodes) > 1:
            check_special_values(op, {}, special)


def test_other_types():
    def function(whole, small, flag, double):
        brief = double.bfloat16()
        return [
            *(op(x) for op in (nv.relu, nv.abs, nv.neg, nv.sign, nv.ceil, nv.round, nv.isnan) for x in (whole, small)),
            *(op(x) for op in (nv.sigmoid, nv.logical_not, nv.isinf) for x in (whole, small, flag)),
            nv.clip(whole, -1, 2**53 + 1),
            nv.clip(small, 3, 1),
            nv.clip(small, 0.5, 2),
            nv.leaky_relu(small, double),
            nv.leaky_relu(double.float(), double[0]),
            nv.clip(double, 0.1, 0.3),
            nv.scaled_tanh(double, 0.1, 0.3),
            nv.silu(double),
            *(op(brief).float() for op in (nv.elu, nv.sin, nv.silu, nv.isinf)),
        ]

    whole, small = torch.tensor([-5, 0, 2, 2**53 + 3]), torch.tensor([0, 1, 2, 200], dtype=torch.uint8)
    inputs = whole, small, whole > 0, torch.tensor([-1.1, 0.0, 0.2, 2.3], dtype=torch.float64)
    for actual, expected in zip(run(exported(function, *inputs), *inputs), function(*inputs), strict=True):
        assert_close(actual, expected, **({"rtol": 1e-14, "atol": 0} if expected.dtype == torch.float64 else {}))


def test_every_way_to_call():
    def function(x):
        ops = torch.ops.nvops
        return [
            nv.elu(x + 0, 0.5, inplace=True),
            nv.elu(x, 0.5, out=torch.empty_like(x)),
            nv.activation(x, "Elu", 0.5),
            ops.elu(x, alpha=0.5),
            ops.elu_(x + 0, 0.5),
            ops.elu_(x + 0, torch.tensor(0.5)),
            ops.elu(x, 0.5, out=torch.empty_like(x)),
            ops.activation(x, 4, 0.5),
            ops.unary(nv.elu(-x.neg(), 0.5).neg(), 5),
            nv.elu(x, x.shape[0]) - (x.shape[0] - 0.5) * nv.elu(x.clamp_max(0)),
        ]

    x = torch.randn(7)
    for actual in run(exported(function, torch.ones(3), dynamic=True), x):
        assert_close(actual, F.elu(x, 0.5))


def test_fused_functions_and_modules(tmp_path):
    @nv.fuse
    def fused(x, bias):
        return nv.dropout(torch.where(x > 0, nv.gelu_tanh(x + bias), F.silu(x) ** 2), 0.5, training=False)

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(4, 6)
            self.layers = nn.ModuleList(getattr(nv.nn, name)() for name in [*DROP_INS, "SwiGLU", "GeGLU"])
            self.layers.append(nv.nn.ScaledTanh(nn.Parameter(torch.rand(6)), 0.5))
            self.layers.append(nv.fuse(nn.Sequential(nn.Tanh(), nn.Dropout(), nv.nn.Unary("exp"))))

        def forward(self, x):
            x, bias = self.linear(x), self.linear.bias
            return [fused(x, bias), nv.bias_activation(x, bias, "selu"), *(layer(x) for layer in self.layers)]

    network, path, x = Network().eval(), tmp_path / "network.onnx", 3 * torch.randn(9, 4)
    nv.onnx.export(network, (x[:3],), path, input_names=["x"], dynamic_shapes=({0: "batch"},), verbose=False)
    onnx.checker.check_model(path, full_check=True)
    assert_close(run(onnx.load(path), x), network(x))


@pytest.mark.parametrize("dynamic", [False, True])
def test_dropout_in_training_draws_each_time(dynamic):
    def function(x):
        fused = nv.fuse(lambda x: nv.dropout(x + 0, 0.25))
        dropped = [nv.dropout(x, 0.25), fused(x), F.dropout(x, 0.25), nv.dropout(x.double(), 0.25)]
        return [*dropped, nv.dropout(x.half(), 0.25), nv.dropout(x, 1), F.dropout(x, training=False), nv.dropout(x[0])]

    x = torch.ones(4000)
    model = exported(function, x, dynamic=dynamic)
    running = session(model)
    first, second = ([*map(torch.from_numpy, running.run(None, feeds(model, [x])))] for _ in range(2))
    draws, (nothing, everything, single) = first[:5] + second[:5], first[5:]
    assert len({tuple((draw == 0).tolist()) for draw in draws}) == 10
    for draw, like in zip(draws, function(x)[:5] * 2, strict=True):
        assert_close(draw.unique(), torch.tensor([0, 4 / 3], dtype=like.dtype))
        assert 0.2 < (draw == 0).float().mean() < 0.3
    assert_close([nothing, everything], [0 * x, x])
    assert single.tolist() in (0, 2)


def test_maxout():
    def function(x):
        along = [nv.maxout(x, 3, dim, grouping) for dim in (0, -2, 2) for grouping in ("adjacent", "strided")]
        halves = [nv.maxout(x.half(), 2), nv.maxout(x.bfloat16(), 2).float(), nv.nn.Maxout(2)(x)]
        return [*along, *halves, nv.maxout(x, 1), torch.ops.nvops.maxout((x > 0).short(), 2), nv.maxout(x > 0, 2)]

    x = torch.randn(9, 3, 6)
    x[0, 0, 1], x[4, 1, 3], x[8, 2, 5] = math.nan, math.inf, math.nan
    model = exported(function, torch.ones(6, 3, 6), dynamic=True)
    assert_close(run(model, x), function(x), rtol=0, atol=0, equal_nan=True)
    assert_close(run(model, x)[0], x.view(3, 3, 3, 6).amax(1), equal_nan=True)


def test_linspace():
    def function(x):
        n = x.shape[0]
        return [
            nv.fill_linspace((n, 4), 1, (100, 10)),
            nv.fill_linspace((n, 4), 0.5, 0.1, dtype=torch.float16),
            nv.fill_linspace((n,), 2**53 + 1, dtype=torch.int64),
            nv.fill_linspace((2, n), x[0].view(1), torch.stack([x[1], x[2]]), dtype=torch.float64),
            nv.fill((2, n), "LINSPACE", n, x[1]),
            nv.fill_linspace((2, 3), 0, (n, 1), dtype=torch.int32),
            nv.fill_linspace((n,), 2, math.inf),
            nv.fill_linspace((n,), 2, x[0].abs() / 0),
            nv.fill_linspace((), 3),
            nv.fill_linspace((n, 0)),
            torch.ops.nvops.fill_linspace([n]),
            nv.nn.Fill((2, 3), "LINSPACE", 1, (100, 10))(),
        ]

    x = torch.randn(7)
    results = run(exported(function, torch.ones(4), dynamic=True), x)
    assert_close(results, function(x))
    assert results[0][1].tolist() == [101, 111, 121, 131]
    assert results[2][-1].item() == 2**53 + 7


def test_linspace_needs_no_float64_where_an_equal_graph_exists():
    def function(x):
        return [
            nv.fill_linspace((2**24 + x.shape[0],), -(2**24), 1)[-4:],  # float32 cannot hold these indices
            nv.fill_linspace((x.shape[0], 3), -0.75, (2**-10, 1000), dtype=torch.float16),
            nv.fill_linspace((300_000,), -29_999.9, 0.1),
        ]

    x = torch.ones(7)
    model = exported(function, torch.ones(4), dynamic=True, optimize=False)
    graph = onnx.shape_inference.infer_shapes(model).graph
    assert onnx.TensorProto.DOUBLE not in {value.type.tensor_type.elem_type for value in graph.value_info}
    rows, columns = torch.arange(7.0).double()[:, None], torch.arange(3.0).double()
    expected = [
        torch.tensor([3.0, 4, 5, 6]),
        (-0.75 + rows * 2**-10 + columns * 1000).half(),
        (-29_999.9 + 0.1 * torch.arange(300_000).double()).float(),
    ]
    assert_close(run(model, x), expected, rtol=0, atol=1e-11)


def test_unseeded_fills_become_random_nodes():
    count = 20_000

    def function(x):
        return [
            each
            for fill, fill_ in ((nv.fill_uniform, nv.uniform_), (nv.fill_normal, nv.normal_))
            for each in (
                fill((count,), 1, 3),
                fill((count,), 1, 3),
                fill(x.shape, 1, 3, dtype=torch.float64),
                fill(x.shape, 1, 3, dtype=torch.float16),
                fill(x.shape, 1, 3, dtype=torch.bfloat16).float(),
                fill(x.shape, x[0], 3 * x[0].view(1)),
                fill_(x * 2, 1, 3),
            )
        ]

    model = exported(function, torch.ones(4), dynamic=True)
    assert [[node.op_type for node in nodes] for nodes in nodes_behind(model)[::7]] == [
        ["RandomUniform", "Clip"],
        ["RandomNormal"],
    ]
    running = session(model)
    first, second = (running.run(None, feeds(model, [torch.ones(count)])) for _ in range(2))
    assert len({draw.tobytes() for draw in first + second}) == 28
    for position, draw in enumerate(first[:7]):
        assert draw.min() >= 1
        assert draw.max() <= 3 if position == 5 else draw.max() < 3  # a beta that is a tensor may be reached
        assert scipy.stats.kstest(draw, scipy.stats.uniform(1, 2).cdf).statistic < 0.03  # chance fails once in 10¹²
    for draw in first[7:]:
        assert scipy.stats.kstest(draw, scipy.stats.norm(1, 3).cdf).statistic < 0.03
    for draw in first[2], first[9]:  # float64: the bits that float32 lacks are random too
        assert scipy.stats.kstest(draw * 2**30 % 1, "uniform").statistic < 0.03


def test_a_random_scalar():
    x = torch.ones(1)
    uniform, normal = run(exported(lambda x: [x[0] * nv.fill_uniform((), 2, 3), nv.fill_normal((), 5, 0)], x), x)
    assert 2 <= uniform.tolist() < 3 and normal.tolist() == 5


def test_uniform_stays_below_beta():
    x = torch.ones(1000)
    (draw,) = run(exported(lambda x: nv.fill_uniform(x.shape, 2**23, 2**23 + 2), x, dynamic=True), x)
    assert draw.unique().tolist() == [2**23, 2**23 + 1]


def test_seeded_fills_keep_their_values():
    def function(x):
        return [
            nv.fill(shape, op, alpha, 3, seed=seed, dtype=dtype)
            for op in ("RANDOM_UNIFORM", "RANDOM_NORMAL")
            for shape, seed, dtype in (
                ((3, 5), 7, torch.float32),
                ((9,), 2**64 - 1, torch.float16),
                ((), 1, torch.float64),
            )
            for alpha in (-1, x)
        ]

    x = torch.tensor(0.5)
    results = run(exported(function, torch.tensor(2.0)), x)
    assert_close(results[::2], function(x)[::2], rtol=0, atol=0)
    assert_close(results, function(x))
    with pytest.raises(torch.onnx.OnnxExporterError, match="fill_normal with a seed is stored as a constant"):
        exported(lambda x: nv.fill_normal(x.shape, seed=1), torch.ones(4), dynamic=True)


def test_own_translations_win_and_an_exported_program_is_taken():
    program = torch.export.export(Model(lambda x: nv.elu(nv.relu(x))), ([torch.ones(3)],))
    table = {torch.ops.nvops.relu.default: lambda x: onnxscript.opset18.Abs(x)}
    graph = nv.onnx.export(program, custom_translation_table=table, verbose=False).model.graph
    assert [node.op_type for node in graph] == ["Abs", "Elu"]
    assert len(table) == 1


@pytest.mark.parametrize("layer", [nv.nn.ReLU(), nv.nn.Maxout(2), Model(lambda *x: nv.fill_normal((2,)))])
def test_torchs_own_export_points_to_ours(layer):
    with pytest.raises(torch.onnx.OnnxExporterError, match=r"no translation of nvops\..*Call nv\.onnx\.export"):
        torch.onnx.export(layer.eval(), (torch.ones(2),), verbose=False)


def test_torchs_own_export_takes_a_table_of_the_users():
    table = {torch.ops.nvops.relu.default: lambda x: onnxscript.opset18.Abs(x)}
    program = torch.onnx.export(nv.nn.ReLU().eval(), (torch.ones(2),), custom_translation_table=table, verbose=False)
    assert [node.op_type for node in program.model.graph] == ["Abs"]


def test_the_torchscript_exporter_is_refused():
    with pytest.raises(ValueError, match="dynamo must be True"):
        nv.onnx.export(nv.nn.ReLU(), (torch.ones(3),), dynamo=False)
