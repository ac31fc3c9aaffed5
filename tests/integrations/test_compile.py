"""torch.compile. Inductor's builds are slow, so most tests stop at the graphs that it would be given."""

import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor import metrics
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_nvops as nv
from torch_nvops._ops import arithmetic
from torch_nvops._runtime import library

from ..conftest import TRITON_DEVICE, needs_gpu
from ..support.drop_ins import DROP_INS, outcome, with_kinks
from ..support.operators import BY_NAME, OPERATORS
from ..support.subjects import SUBJECTS, each_subject, gated, inputs, ops, with_gradients

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    """The function in one graph, and a count of the times that it is compiled."""
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, backend=counter, fullgraph=True, **options), counter


@each_subject
def test_one_graph_serves_every_length(subject):
    function, counter = compiled(subject.ours, dynamic=True)
    for rows in (3, 5, 32):
        tensors = inputs(rows)
        assert_close(with_gradients(function, *tensors), with_gradients(subject.torchs, *tensors))
    assert counter.frame_count == 1


def test_the_compiler_sees_no_operator_of_ours():
    def note(graph, _):
        names.update(str(node.target) for node in graph.graph.nodes)
        return graph

    def function(x, w):
        return sum(subject.ours(x, w) for subject in SUBJECTS)

    names = set()
    with_gradients(compiled(function, aot_autograd(fw_compiler=note, bw_compiler=note))[0], *inputs())
    assert "aten.sigmoid.default" in names and not [name for name in names if "nvops" in name]


def test_inference_mode():
    tensors = inputs(requires_grad=False)
    with torch.inference_mode():
        actual = compiled(lambda x, w: [subject.ours(x, w) for subject in SUBJECTS])[0](*tensors)
    assert_close(actual, [subject.torchs(*tensors) for subject in SUBJECTS])


def kinks_and_special_values(op, device):
    values = [*op.kinks(**op.parameters), math.nan, math.inf, -math.inf, 0, -1e-8, *op.sample(8).tolist()]
    return torch.tensor(values[:8], dtype=torch.float64, device=device, requires_grad=True)


def assert_as_in_eager_mode(table, backend, device):
    def function(tensors):
        return [getattr(nv, op.name)(x, **op.parameters) for op, x in zip(table, tensors, strict=True)]

    def by_name(function):
        results = function(tensors)
        gradients = torch.autograd.grad([y.sum() for y in results if y.requires_grad], tensors, allow_unused=True)
        return dict(zip(table, zip(results, gradients, strict=True), strict=True))

    tensors = [kinks_and_special_values(op, device) for op in table]
    with nv.backend("eager"):
        expected = by_name(function)
    assert_close(
        by_name(torch.compile(function, backend=backend, fullgraph=True)), expected, rtol=1e-14, atol=0, equal_nan=True
    )


def test_kinks_and_special_values_of_every_operator():
    assert_as_in_eager_mode(OPERATORS, "aot_eager", "cpu")


def test_kinks_and_special_values_through_inductor():
    names = ("relu", "elu", "clip", "hard_sigmoid", "thresholded_relu", "leaky_relu_max", "hard_swish", "sign", "round")
    assert_as_in_eager_mode([BY_NAME[name] for name in names], "inductor", TRITON_DEVICE)


def test_inductor_fuses_us_with_our_neighbours():
    x = torch.randn(64, device=TRITON_DEVICE)
    metrics.reset()
    with torch._inductor.config.patch(fx_graph_cache=False):
        y = torch.compile(lambda x: nv.softsign(x + 1) * 2, fullgraph=True)(x)
    assert metrics.generated_kernel_count == 1
    assert_close(y, F.softsign(x + 1) * 2)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_new_numbers_are_exact_and_need_no_new_graph(backend):
    function, counter = compiled(lambda x, a, b: (nv.leaky_relu(-x / 5, a), nv.clip(x, 0, b)), backend, dynamic=True)
    x = torch.full((2,), 5.0, dtype=torch.float64, device=TRITON_DEVICE)
    for slope, bound in [(0.1, 2), (0.3, 3), (1e-50, 4)]:
        assert [y.tolist() for y in function(x, slope, bound)] == [[-slope] * 2, [bound] * 2]
    assert counter.frame_count == 1
    assert function(x, 0.0, 1)[1].tolist() == [1, 1]


def test_no_parameter_of_any_operator_needs_a_new_graph():
    def function(x, *numbers):
        return sum(getattr(nv, op.name)(x, **dict(zip(op.parameters, numbers, strict=False))) for op in table)

    table, (x, _) = [op for op in OPERATORS if op.parameters], inputs()
    ours, counter = compiled(function, dynamic=True)
    for numbers in [(0.3, 0.7), (-2.5, 0.1), (1.5, -3.0)]:
        actual, expected = (with_gradients(lambda x, f=f, n=numbers: f(x, *n), x) for f in (ours, function))
        assert_close(actual, expected)
    assert counter.frame_count == 1


def test_integer_bounds_beside_integers_stay_exact():
    function, counter = compiled(lambda x, low, high: nv.clip(x, low, high), dynamic=True)
    for high in (2**53 + 1, 2**53 + 3):
        assert function(torch.tensor([0, 2**60]), 2, high).tolist() == [2, high]
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x, number: nv.clip(x, number / 10, x.abs()),
        lambda x, number: nv.leaky_relu(x, np.float64(0.1)) * number,
        lambda x, number: nv.leaky_relu(x, 1 / x.shape[0]) * number,
        lambda x, number: nv.activation(x, number),
    ],
    ids=["beside a tensor", "NumPy's", "from a size", "as op"],
)
def test_other_kinds_of_number(function):
    ours, x = compiled(function, dynamic=True)[0], torch.randn(6)
    for number in (3, 4):
        assert_close(ours(x, number), function(x, number))


def test_writes_to_an_argument():
    def function(x, y, out):
        nv.neg(x, out=out)
        nv.relu(x[1:], inplace=True)
        ops.abs(x, out=y)

    x, y, out = torch.tensor([-1.0, -2, 3]), torch.zeros(3), torch.zeros(3)
    compiled(function)[0](x, y, out)
    assert [each.tolist() for each in (x, y, out)] == [[-1, 0, 3], [1, 0, 3], [1, 2, -3]]


def test_modules():
    layers = [getattr(nv.nn, name)(*arguments) for name, arguments in DROP_INS.items()]
    layers += [nv.nn.Activation("kELU"), nv.nn.Unary("sin"), nv.nn.Clip(-1, 2), nv.nn.SwiGLU(), nv.nn.GeGLU(dim=0)]
    layers += [nv.nn.ReLU(inplace=True), nv.fuse(torch.nn.Sequential(nv.nn.ScaledTanh(), torch.nn.ReLU(inplace=True)))]
    model, x = Branches(layers), with_kinks()
    assert_close(outcome(compiled(model)[0], x), outcome(model, x), rtol=1e-7, atol=1e-7)


class Branches(torch.nn.ModuleList):
    def forward(self, x):
        return torch.cat([layer(x * 1).flatten() for layer in self])


def test_a_changed_attribute_is_followed():
    layer, x = nv.nn.Activation("leaky_relu", 0.5), torch.tensor([-2.0])
    function, _ = compiled(layer)
    assert function(x).item() == -1
    layer.alpha = 0.25
    assert function(x).item() == -0.5
    layer.op = "relu"
    assert function(x).item() == 0


def test_ready_made_functions_and_a_fused_function_as_the_whole():
    def function(x, w):
        return (
            nv.swiglu(x, w)
            + nv.geglu(x, w)
            + nv.reglu(x, w)
            + nv.bias_activation(x.T, w, nv.ActivationType.ELU, dim=0).T
        )

    tensors = inputs()
    for each in (function, gated):
        assert_close(with_gradients(compiled(each, dynamic=True)[0], *tensors), with_gradients(each, *tensors))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_dropout_draws_as_in_eager_mode(backend):
    def function(x):
        return nv.dropout(x, 0.3) + 3 * nv.dropout(x, 0.3)

    ours, counter = compiled(function, backend, dynamic=True)
    for length in (50, 61):
        x = torch.randn(length, device=TRITON_DEVICE, requires_grad=True)
        torch.manual_seed(length)
        actual = with_gradients(ours, x)
        torch.manual_seed(length)
        assert_close(actual, with_gradients(function, x))
    assert counter.frame_count == 1


def test_a_compiled_checkpoint_drops_the_same_elements_again():
    function, _ = compiled(lambda x: checkpoint(lambda x: nv.dropout(x) * x, x, use_reentrant=False))
    y = function(x := torch.ones(100, requires_grad=True))
    y.sum().backward()
    assert_close(x.grad, 2 * y)


def test_transforms_inside_a_compiled_function():
    def derivatives(silu, x):
        return torch.func.vmap(torch.func.grad(silu))(x), torch.func.jvp(silu, (x,), (x,))[1]

    x = torch.randn(5)
    assert_close(compiled(derivatives)[0](nv.silu, x), derivatives(F.silu, x))


@pytest.mark.parametrize("name", ["smooth", "bit mask", "fused pair"])
def test_compiled_autograd_of_an_eager_forward(name):
    (subject,), tensors = (each for each in SUBJECTS if each.name == name), inputs()
    y = subject.ours(*tensors).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        y.backward()
    assert_close([each.grad for each in tensors], list(torch.autograd.grad(subject.torchs(*tensors).sum(), tensors)))


def with_a_break(x, w):
    y = nv.dropout(nv.elu(x + w))
    torch._dynamo.graph_break()
    return y * x


def from_an_uncompiled_frame(x, w):
    return ops.dropout(ops.leaky_relu_(ops.elu(x, w))) * ops.sin(x)


@pytest.mark.parametrize(
    "function",
    [
        nv.fuse(with_a_break),
        torch.compiler.disable(from_an_uncompiled_frame, recursive=False),
        lambda x, w: nv.relu(x.detach(), out=x.new_empty(0)) * w * x,
    ],
    ids=["in a fused function", "around operators", "at a resized out"],
)
def test_graph_breaks(function):
    tensors = inputs()
    torch.manual_seed(1)
    actual = with_gradients(torch.compile(lambda x, w: function(x * 2, w), backend="aot_eager"), *tensors)
    torch.manual_seed(1)
    assert_close(actual, with_gradients(lambda x, w: function(x * 2, w), *tensors))


def test_backward_of_an_eager_call_inside_a_compiled_function():
    x = torch.ones(64, requires_grad=True)
    y = nv.dropout(x)
    torch.compile(lambda y: y.sum().backward(), backend="aot_eager")(y)
    assert_close(x.grad, y)


def test_the_caches_key_survives_another_tag_and_another_thread():
    def tag_after_compiling():
        with torch.compiler.config.patch(cache_key_tag="mine"):
            torch.compile(nv.relu, backend=lambda graph, _: tags.append(torch.compiler.config.cache_key_tag) or graph)(
                x
            )

    tags, x = [], torch.ones(2)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(tag_after_compiling).result()
    assert tags[0].startswith("minenvops-")


def test_a_changed_formula_is_not_served_from_the_cache(tmp_path, monkeypatch):
    def value():
        torch.compiler.reset()
        with torch.compiler.config.patch(cache_key_tag=""):
            return torch.compile(lambda x: nv.neg(x))(torch.ones(1, device=TRITON_DEVICE)).item()

    assert value() == -1
    package = shutil.copytree(Path(nv.__file__).parent, tmp_path / "torch_nvops")
    with (package / "_ops" / "arithmetic.py").open("a") as formulas:
        formulas.write("def neg(x): return x * 7")
    monkeypatch.setattr(arithmetic.neg, "formula", lambda x: x * 7)  # as importing that copy would
    monkeypatch.setattr(library, "_CACHE_TAG", library._tag_of(package))
    assert value() == 7


@needs_gpu
def test_inductors_cuda_graphs():
    function = torch.compile(lambda x: nv.dropout(nv.relu(x)), mode="reduce-overhead", fullgraph=True)
    masks = [function(torch.ones(256, device="cuda")).tolist() for _ in range(4)]
    assert masks[2] != masks[3] and set(masks[3]) == {0, 2}
