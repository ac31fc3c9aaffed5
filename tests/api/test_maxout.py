"""Maxout, against `torch.max`, which also lets NaN win and gives a tie to the first."""

import io
import math
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.utils.checkpoint import checkpoint

import torch_nvops as nv

from ..conftest import TRITON_DEVICE, needs_gpu
from ..support.layouts import LAYOUTS, channels_last
from ..support.memory import bytes_kept
from ..support.subjects import Log

each_grouping = pytest.mark.parametrize("grouping", ["adjacent", "strided"])


def reference(x, pieces, dim=-1, grouping="adjacent"):
    dim %= x.dim()
    count = x.shape[dim] // pieces
    if grouping == "adjacent":
        return x.unflatten(dim, (count, pieces)).max(dim + 1).values
    return x.unflatten(dim, (pieces, count)).max(dim).values


def awkward(shape, dtype=torch.float32):
    """Full of ties, NaN and infinities."""
    values = torch.tensor([-2, -1, 0, 0, 1, 1, 2, 2, math.inf, -math.inf, math.nan], dtype=dtype)
    return values[torch.randint(len(values), shape)]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, check_device=False)


def check(x, *arguments, device, layout=torch.clone, grad_layout=torch.clone, function=nv.maxout):
    ours, x = layout(x.to(device, copy=True)).requires_grad_(), x.clone().requires_grad_()
    y, expected = function(ours, *arguments), reference(x, *arguments)
    incoming = torch.randn(expected.shape).to(x.dtype)
    assert_same(y, expected)
    assert_same(*map(torch.autograd.grad, (y, expected), (ours, x), (grad_layout(incoming.to(device)), incoming)))


def test_small_cases(device):
    x = torch.tensor([1.0, 1.0, math.nan, math.inf], device=device, requires_grad=True)
    y = nv.maxout(x, 2)
    y.sum().backward()  # a gradient with stride 0
    assert_same(y, torch.tensor([1, math.nan]))
    assert x.grad.tolist() == [1, 0, 1, 0]


@pytest.mark.slow
@each_grouping
@pytest.mark.parametrize("pieces", [1, 2, 3, 4, 9])
def test_values_and_gradients(device, pieces, grouping):
    for shape, dim in [((3, 16 * pieces), -1), ((2, 3 * pieces, 8), 1), ((1027 * pieces,), 0)]:
        check(awkward(shape, torch.bfloat16), pieces, dim, grouping, device=device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_few_results_of_many_pieces(device, dtype):
    x = torch.randint(-200, 1, (9, 700)).to(dtype)
    x[0, [650, 30, 690]], x[1, 699], x[2], x[3, 5] = math.nan, 1, -math.inf, math.inf
    check(x, 700, device=device)
    check(x.t().contiguous(), 700, 0, device=device)
    integers = torch.randint(-3, 3, (2, 1500)) + 2**62
    assert_same(nv.maxout(integers.to(device), 1500), reference(integers, 1500))
    assert_same(nv.maxout(integers.to(device) > 2**62, 1500), reference(integers > 2**62, 1500))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_float_types(device, dtype):
    check(awkward((5, 21), dtype), 3, device=device)
    check(torch.randn(6, 8, dtype=dtype), 2, 0, device=device)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64], ids=str)
def test_integers_stay_exact(device, dtype):
    x = torch.randint(-3, 3, (70,))
    x = x > 0 if dtype == torch.bool else (x + torch.iinfo(dtype).max).to(dtype)  # which wraps to both ends
    assert_same(nv.maxout(x.to(device), 2), reference(x, 2))


@pytest.mark.parametrize(("pieces", "size"), [(2, 1), (256, 1), (257, 8)])
def test_backward_keeps_only_the_winners(device, pieces, size):
    x = torch.randn(3, pieces)
    x[0, -1] = 9
    check(x, pieces, device=device)
    assert bytes_kept(nv.maxout, x.to(device).requires_grad_(), pieces) == 3 * size


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, layout):
    x = awkward((2, 16, 3, 8))
    check(x, 2, 1, device=device, layout=layout)
    check(x, 2, -1, "strided", device=device, grad_layout=layout)
    out = layout(torch.zeros(2, 16, 3, 4, device=device))
    version = out._version
    assert nv.maxout(x.to(device), 2, out=out) is out
    assert_same(out, reference(x, 2))
    assert out._version > version
    strides = nv.maxout(layout(x).to(device), 2, 1).stride()
    assert strides == layout(x)[:, :8].neg().stride() == nv.maxout(layout(x.to("meta")), 2, 1).stride()


def test_a_hook_that_changes_the_winners_is_refused(device):
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved[:1], lambda saved: saved):
        y = nv.maxout(torch.ones(8, device=device, requires_grad=True), 2)
    with pytest.raises(RuntimeError, match=r"came back as torch\.uint8 of shape \(1,\)"):
        y.sum().backward()


def test_broadcast_and_empty_inputs(device):
    check(awkward((1, 8)).expand(4, 8), 2, device=device, layout=lambda x: x[:1].expand(4, 8))
    check(torch.ones(4, 8), 2, 0, device=device, layout=lambda x: x[:1].expand(4, 8))
    for shape in [(0, 4), (3, 0)]:
        check(torch.ones(shape), 2, device=device)


@pytest.mark.slow
def test_many_rows(device):
    assert torch.equal(nv.maxout(torch.ones(65536, 2, 1, device=device), 2, 1).cpu(), torch.ones(65536, 1, 1))


@each_grouping
@pytest.mark.parametrize(("dim", "layout"), [(-1, torch.clone), (1, torch.clone), (1, channels_last)])
def test_usual_layouts_take_one_wide_launch_each_way(launches, triton_device, dim, layout, grouping):
    x = layout(torch.randn(2, 16, 2, 16, dtype=torch.bfloat16, device=triton_device)).requires_grad_()
    y = nv.maxout(x, 2, dim, grouping)
    y.backward(torch.ones_like(y))
    assert [kernel.constants[0].wide for kernel in launches] == [(True, True, True)] * 2


def test_lengths_compile_one_kernel_and_write_no_winners(launches, triton_device):
    for n in (2, 3, 16, 17, 2000):
        nv.maxout(torch.ones(2 * n, device=triton_device), 2)
    (kernel,) = set(launches)
    assert len(kernel.arguments[0]) == 2


def test_out_may_be_empty_wider_or_part_of_the_input(device):
    x = torch.randn(5000, device=device)
    expected = reference(x, 2)
    assert_same(torch.ops.nvops.maxout(x, 2, out=x.new_empty(0)), expected)
    assert_same(nv.maxout(x, 2, out=expected.double() * 0), expected.double())
    assert_same(nv.maxout(x, 2, out=x[2500:]), expected)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: nv.maxout([1, 2], 2), TypeError, "maxout: x must be a tensor"),
        (lambda x: nv.maxout(x.cfloat(), 2), TypeError, "x must be float16"),
        (lambda x: nv.maxout(x.to_sparse(), 2), TypeError, "x must be a dense tensor"),
        (lambda x: nv.maxout(x, 2.0), TypeError, "pieces must be an int"),
        (lambda x: nv.maxout(x, 0), ValueError, "pieces must be at least 1"),
        (lambda x: nv.maxout(x, 3), ValueError, "3 does not divide 4"),
        (lambda x: torch.ops.nvops.maxout(x.to("meta"), 3), ValueError, "3 does not divide 4"),
        (lambda x: nv.maxout(x, 2, 2), IndexError, "dim must be"),
        (lambda x: nv.maxout(x.sum(), 1), IndexError, "dim must be"),
        (lambda x: vmap(lambda row: torch.ops.nvops.maxout(row, 2, -2))(x), IndexError, "dim must be"),
        (lambda x: nv.maxout(x, 2, grouping="split"), ValueError, "'adjacent' or 'strided'"),
        (lambda x: nv.maxout(x, 2, out=x.clone()), ValueError, "out must have shape"),
        (lambda x: nv.maxout(x, 2, out=x[:, :2].long()), RuntimeError, "can't be cast"),
        (lambda x: nv.maxout(x.requires_grad_(), 2, out=torch.empty(0)), RuntimeError, "automatic differentiation"),
        (lambda x: nv.nn.Maxout(-1), ValueError, "Maxout: pieces must be at least 1"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(2, 4))


def test_the_module():
    layer, x = nv.nn.Maxout(2), torch.randn(6, 4)
    assert repr(layer) == "Maxout(pieces=2, dim=-1, grouping=adjacent)"
    layer.pieces, layer.dim, layer.grouping = 3, 0, "strided"
    assert_same(layer(x), reference(x, 3, 0, "strided"))
    assert_same(torch.fx.symbolic_trace(torch.nn.Sequential(layer))(x), layer(x))


@pytest.mark.slow
def test_derivatives_of_two_orders(device):
    x = torch.randn(2, 6, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(nv.maxout, (x, 3), check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda x: nv.maxout(x, 3) ** 3, x, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("arguments", [(2,), (3, 0, "strided"), (10,)])
@pytest.mark.parametrize("function", [nv.maxout, torch.ops.nvops.maxout], ids=["nv", "ops"])
@pytest.mark.filterwarnings("error:.*batching rule")
def test_transforms(function, arguments):
    xs = torch.randint(1, 4, (3, 2, 10)).double()
    x = xs[:, 0]

    def results(maxout):
        def loss(x):
            return maxout(x, *arguments).pow(3).sum()

        return [
            *(transform(lambda x: maxout(x, *arguments))(x) for transform in (jacrev, jacfwd)),
            hessian(loss)(x),
            jvp(lambda x: jvp(loss, (x,), (x,))[1], (x,), (x,)),
            vmap(grad(loss), 1)(xs),
            grad(lambda xs: vmap(loss, 1)(xs).sum())(xs),
        ]

    torch.testing.assert_close(results(function), results(reference))


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [(2,), (2, 1, "strided")])
def test_opcheck(arguments):
    x = channels_last(torch.randn(2, 4, 3, 6)).requires_grad_()
    torch.library.opcheck(torch.ops.nvops.maxout.default, (x, *arguments))


@pytest.mark.slow
def test_a_new_length_is_no_recompile():
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(nv.nn.Maxout(3, grouping="strided"), backend=counter, fullgraph=True, dynamic=True)
    for n in range(2, 6):
        check(awkward((n + 5, 3 * n)), 3, -1, "strided", device="cpu", function=lambda x, *_: compiled(x))
    assert counter.frame_count == 1


@pytest.mark.slow
def test_inductor_keeps_ties_nan_strides_and_one_byte():
    def both(maxout):
        return lambda x: torch.cat([maxout(x, pieces, 1).movedim(1, -1).view(-1) for pieces in (2, 12)])

    compiled = torch.compile(both(nv.maxout), fullgraph=True)
    x = channels_last(awkward((1, 24, 3, 1))).to(TRITON_DEVICE).requires_grad_()
    y, expected = compiled(x), both(lambda *arguments: channels_last(reference(*arguments)))(x)
    incoming = torch.randn_like(y)
    assert_same((y, *torch.autograd.grad(y, x, incoming)), (expected, *torch.autograd.grad(expected, x, incoming)))
    assert bytes_kept(compiled, x) == y.numel()


def test_export_keeps_one_node():
    model, file = torch.nn.Sequential(torch.nn.Linear(4, 6), nv.nn.Maxout(3)), io.BytesIO()
    program = torch.export.export(model, (torch.randn(3, 4),), dynamic_shapes=[{0: torch.export.Dim("rows")}])
    torch.export.save(program.run_decompositions(), file)
    program, x = torch.export.load(file), torch.randn(5, 4)
    calls = [str(node.target) for node in program.graph.nodes if node.op == "call_function"]
    assert calls[-2:] == ["aten.addmm.default", "nvops.maxout.default"]
    assert_same(program.module()(x), model(x))


def test_modes_change_nothing(device):
    def under(mode, *arguments):
        with mode:
            return nv.maxout(*arguments)

    x, log = awkward((2, 8, 3, 2)), Log()
    for mode in (log, torch.autocast(device.type, torch.bfloat16), torch.autograd.graph.save_on_cpu()):
        check(x, 2, 1, device=device, layout=channels_last, function=partial(under, mode))
    check(x, 2, device=device, function=lambda *arguments: checkpoint(nv.maxout, *arguments, use_reentrant=False))
    assert log.names.count("nvops::maxout") == 1
    with torch.inference_mode():
        assert_same(nv.maxout(x.to(device).clone(), 2), reference(x, 2))


@needs_gpu
def test_a_cuda_graph_follows_its_input():
    x, graph = torch.zeros(64, device="cuda"), torch.cuda.CUDAGraph()
    nv.maxout(x, 2)  # compiles
    with torch.cuda.graph(graph):
        y = nv.maxout(x, 2)
    x.normal_()
    graph.replay()
    assert_same(y, reference(x, 2))


@needs_gpu
@each_grouping
def test_more_than_2_to_the_31_elements(grouping):
    x = torch.zeros(2**31 + 16, dtype=torch.float16, device="cuda")
    x[-1] = 2
    y = nv.maxout(x.requires_grad_(), 2, grouping=grouping)
    y.backward(y.detach())
    assert y[-2:].tolist() == x.grad[-2:].tolist() == [0, 2]


@pytest.mark.parametrize("grouping", ["adjacent", "strided"])
def test_batched_gradients(device, grouping):
    x = torch.tensor([1.0, 4, 3, 2], device=device)
    jacobian = torch.autograd.functional.jacobian(lambda x: nv.maxout(x, 2, grouping=grouping), x, vectorize=True)
    assert jacobian.argmax(1).tolist() == ([1, 2] if grouping == "adjacent" else [2, 1])
