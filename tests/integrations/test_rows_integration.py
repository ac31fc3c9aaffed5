"""Code over rows with the rest of PyTorch: transforms, autocast, compilers, ONNX and DTensors."""

import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close

import torch_nvops as nv

from ..support import recipes
from ..support.dtensors import check, placed
from ..support.ranks import on_ranks
from ..support.recipes import RECIPES
from ..support.row_cases import FP64, REDUCTIONS, VIEWS, as_tuple, each_recipe, leaves

pytestmark = pytest.mark.slow


def block(x, weight):
    """Several reductions, a slice, neighbouring pairs and a broadcast operand."""
    h = recipes.rope(F.layer_norm(x, x.shape[-1:], weight), 0.6, 0.8)
    return recipes.paired_gate(h).softmax(-1) * x.amax(-1, keepdim=True)


def loss(x, weight):
    return block(x, weight).square().mean()


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, weight):
        return self.function(x, weight)


def written_out(function):
    """Torch's own layer_norm has wrong derivatives from the third on, and under torch.func from the second."""

    def layer_norm(x, shape, weight=1, eps=1e-5):
        return (x - x.mean(-1, True)) / (x.var(-1, False, True) + eps).sqrt() * weight

    return mock.patch.object(F, "layer_norm", layer_norm)(function)


def derivatives(function, inputs, order):
    """Each is the gradient of a number made from the last."""
    found = [as_tuple(function(*inputs))]
    for _ in range(order):
        number = sum(each.sin().sum() for each in found[-1])
        found.append(torch.autograd.grad(number, inputs, create_graph=True, materialize_grads=True))
    return found


@pytest.mark.parametrize("width", [8, 520])  # only wide rows save their statistics
@pytest.mark.parametrize("function", [block, loss])
def test_higher_derivatives(device, function, width):
    inputs = leaves([(2, width), (width,)], device, FP64)
    assert_close(derivatives(nv.fuse(function), inputs, 2), derivatives(function, inputs, 2))


@each_recipe
def test_third_derivatives(recipe):
    inputs = leaves(RECIPES[recipe](2, 2, 6), "cpu", FP64)
    assert_close(derivatives(nv.fuse(recipe), inputs, 3), derivatives(written_out(recipe), inputs, 3))


@pytest.mark.parametrize("name", REDUCTIONS | VIEWS)
def test_tangents_and_second_derivatives_of_every_step(name):
    function, (x, tangent) = (REDUCTIONS | VIEWS)[name], leaves([(2, 24)] * 2, "cpu", FP64)
    assert_close(*(torch.func.jvp(f, (x,), (tangent,)) for f in (nv.fuse(function), function)))
    assert_close(derivatives(nv.fuse(function), [x], 2), derivatives(function, [x], 2))


@pytest.mark.parametrize("function", [block, loss])
def test_forward_mode(device, function):
    x, weight, *tangents = leaves([(3, 8), (8,)] * 2, device, FP64)
    with forward_ad.dual_level():
        duals = list(map(forward_ad.make_dual, (x, weight), tangents))
        assert_close(*(tuple(forward_ad.unpack_dual(f(*duals))) for f in (nv.fuse(function), function)))


TRANSFORMS = {
    "vmap": lambda f: torch.vmap(f, (0, None)),
    "vmap over columns": lambda f: torch.vmap(f, (2, None)),
    "vmap over weights": lambda f: lambda x, w: torch.vmap(f, (None, 0))(x, torch.stack([w, 2 * w])),
    "per-sample gradients": lambda f: torch.vmap(torch.func.grad(lambda *xs: f(*xs).square().sum(), 1), (0, None)),
    "jacrev": lambda f: torch.func.jacrev(f, 1),
    "jacfwd": lambda f: torch.func.jacfwd(f, 1),
    "hessian": lambda f: torch.func.hessian(lambda *xs: f(*xs).square().sum(), 1),
}


@pytest.mark.parametrize("function", [block, loss])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(device, name, function):
    inputs = leaves([(2, 4, 4), (4,)], device, FP64)
    assert_close(TRANSFORMS[name](nv.fuse(function))(*inputs), TRANSFORMS[name](written_out(function))(*inputs))


@pytest.mark.parametrize("name", REDUCTIONS)
def test_autocast(device, name):
    (x,) = leaves([(3, 8)], device, torch.bfloat16)
    with torch.autocast(device.type, torch.bfloat16):
        actual, expected = nv.fuse(REDUCTIONS[name])(x), REDUCTIONS[name](x)
    assert actual.dtype == expected.dtype
    assert_close(actual.double(), REDUCTIONS[name](x.double()), rtol=2**-7, atol=1e-6)


@pytest.mark.parametrize("function", [block, loss])
def test_one_compiled_graph_serves_every_number_of_rows(function):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(nv.fuse(function), backend=counter, fullgraph=True, dynamic=True)
    for rows in (3, 5):
        inputs = leaves([(rows, 8), (8,)], "cpu")
        assert_close(*((y := f(*inputs), torch.autograd.grad(y.sum(), inputs)) for f in (compiled, function)))
    assert counter.frame_count == 1


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    example, other = (tuple(leaves([(rows, 8), (8,)], "cpu")) for rows in (3, 5))
    shapes = ({0: torch.export.Dim.DYNAMIC}, None)
    program = torch.export.export(Model(nv.fuse(block)), example, dynamic_shapes=shapes, strict=strict)
    assert_close(program.module()(*other), block(*other))


def test_onnx():
    onnxruntime, _ = map(pytest.importorskip, ("onnxruntime", "onnxscript"))
    x, weight = torch.randn(3, 8), torch.randn(8)
    model = nv.onnx.export(Model(nv.fuse(block)).eval(), (x, weight), verbose=False).model_proto
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    (y,) = session.run(None, {"x": x.numpy(), "weight": weight.numpy()})
    assert_close(torch.from_numpy(y), block(x, weight))


@on_ranks
def test_dtensors_sharded_along_rows_and_across_them():
    for placements in itertools.product((Shard(0), Shard(1), Replicate()), (Shard(0), Replicate())):
        check(nv.fuse(block), block, leaves([(5, 12), (12,)], "cpu", FP64), placements)


@on_ranks
def test_a_total_of_dtensors():
    wholes = leaves([(5, 12), (12,)], "cpu", FP64)
    for placement in (Shard(0), Shard(1)):
        tensors = list(map(placed, wholes, (placement, Replicate())))
        actual, expected = nv.fuse(loss)(*tensors).full_tensor(), loss(*wholes)
        assert_close(actual, expected)
        grads = [grad.full_tensor() for grad in torch.autograd.grad(actual, tensors)]
        assert_close(grads, torch.autograd.grad(expected, wholes))


@on_ranks
def test_whole_rows_need_no_communication():
    tensors = list(map(placed, leaves([(6, 12), (12,)], "cpu"), (Shard(0), Replicate())))
    with CommDebugMode() as communication:
        assert nv.fuse(block)(*tensors).placements == (Shard(0),)
    assert communication.get_total_counts() == 0
