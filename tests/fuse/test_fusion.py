"""What `nv.fuse` promises beyond values: launches, memory, fresh state, errors and plain Python behaviour."""

import copy
import dataclasses
import inspect
import operator
import pickle
import weakref
from collections import OrderedDict, namedtuple
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import torch_nvops as nv

from ..conftest import needs_gpu
from ..support.layouts import channels_last, contiguous, every_other
from ..support.memory import bytes_kept
from ..support.subjects import long_program


@nv.fuse
def bias_gelu_dropout(x, bias, p=0.1):
    """A transformer's feed-forward middle."""
    return F.dropout(F.gelu(x + bias), p)


def leaves(device, *shapes, dtype=torch.float32):
    return [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]


def assert_same_both_ways(actual, expected, inputs):
    grad = torch.randn_like(expected)
    assert_close(actual, expected)
    assert_close(torch.autograd.grad(actual, inputs, grad), torch.autograd.grad(expected, inputs, grad))


@pytest.mark.parametrize(
    ("function", "shapes", "backward"),
    [
        (nv.swiglu, [(64, 32), (64, 32)], 1),
        (nv.fuse(lambda x: nv.tanh(nv.silu(x * 2 + 1)) / 3), [(99,)], 1),
        (nv.fuse(lambda x, y: nv.swiglu(x, nv.geglu(y, x))), [(8,), (8,)], 1),
        (nv.fuse(torch.add), [(8,), (8,)], 0),
        (bias_gelu_dropout, [(8, 32), (32,)], 1),
        (bias_gelu_dropout, [(64, 32), (32,)], 2),
    ],
)
def test_launches(launches, triton_device, function, shapes, backward):
    y = function(*leaves(triton_device, *shapes))
    assert len(launches) == 1
    y.backward(torch.ones_like(y))
    assert len(launches) == 1 + backward


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "shapes", "per_element"),
    [
        (nv.swiglu, [(256, 64), (256, 64)], 4),
        (bias_gelu_dropout, [(256, 64), (64,)], 2),
        (nv.fuse(lambda x, residual: F.dropout(x, 0.1) + residual), [(256, 64), (256, 64)], 0),
        (nv.fuse(lambda x, residual: F.relu(x + residual)), [(256, 64), (256, 64)], 1 / 8),
        (nv.fuse(lambda x, y: x * y.detach()), [(256, 64), (256, 64)], 2),
    ],
)
def test_bytes_kept(device, function, shapes, per_element):
    seed_and_bias = 8 + 64 * 2
    kept = bytes_kept(function, *leaves(device, *shapes, dtype=torch.bfloat16))
    assert 0 <= kept - per_element * 256 * 64 <= seed_and_bias


@pytest.mark.slow
def test_a_long_program(device):
    inputs = leaves(device, (3, 20), (3, 20), (20,), (3, 1), dtype=torch.float64)
    assert_same_both_ways(nv.fuse(long_program)(*inputs), long_program(*inputs), inputs)


def test_only_needed_gradients_are_computed(launches, triton_device):
    x, bias = leaves(triton_device, (16, 8), (8,))
    nv.bias_activation(x, bias.detach(), "tanh").sum().backward()
    assert [len(kernel.constants[0].outputs) for kernel in launches] == [1, 1]


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "dim"), [((256, 128), -1), ((32, 16, 8, 8), 1), ((64, 12, 7, 7), 1)], ids=str)
def test_a_bias_needs_no_full_size_temporary(triton_device, shape, dim):
    x, bias = leaves(triton_device, shape, shape[dim], dtype=torch.bfloat16)
    y = nv.bias_activation(x.detach(), bias, "silu", dim=dim)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        y.backward(x)
    allocated = sum(max(e.cpu_memory_usage, e.device_memory_usage) for e in profile.events() if "empty" in e.name)
    assert 0 < allocated <= x.nbytes / 4


@pytest.mark.slow
def test_a_broadcast_gradient_is_summed_in_float32_and_repeatably(device):
    x, bias = leaves(device, (4096, 8), (8,), dtype=torch.bfloat16)
    y, grad = nv.bias_activation(x, bias, "sigmoid"), torch.rand_like(x)
    first, second = (torch.autograd.grad(y, bias, grad, retain_graph=True)[0] for _ in range(2))
    sigmoid = (x.double() + bias.double()).sigmoid()
    assert torch.equal(first, second)
    assert_close(first.double(), (grad * sigmoid * (1 - sigmoid)).sum(0), rtol=2**-8, atol=0)


def test_intermediates_are_rounded_only_at_a_cast(device):
    x = torch.tensor([2**-10], dtype=torch.bfloat16, device=device)
    assert nv.fuse(lambda x: x + 1 - 1)(x).item() == 2**-10
    assert nv.fuse(lambda x: (x + 1).bfloat16() - 1)(x).item() == 0


def test_mixed_dtypes_get_gradients_of_their_own_type(device):
    (x,), (scale,) = leaves(device, (5, 16), dtype=torch.float16), leaves(device, (16,))
    assert_same_both_ways(nv.swiglu(x, scale), F.silu(x.float()) * scale, (x, scale))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (nv.swiglu, F.silu),
        (nv.reglu, F.relu),
        (nv.geglu, F.gelu),
        (lambda gate, up: nv.geglu(gate, up, "tanh"), nn.GELU("tanh")),
    ],
)
def test_gated_halves_of_a_projection(device, ours, theirs):
    (projection,) = leaves(device, (5, 48))
    gate, up = projection.chunk(2, -1)
    assert_same_both_ways(ours(gate, up), theirs(gate) * up, projection)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [contiguous, channels_last, every_other])
@pytest.mark.parametrize(
    ("shape", "dim"), [((4, 48), -1), ((2, 6, 5), 1), ((2, 3), 0), ((3, 2), 1), ((0, 4), 1)], ids=str
)
def test_both_halves_get_their_gradient_in_one_buffer(device, monkeypatch, shape, dim, layout):
    whole = layout(torch.randn(shape, device=device)).requires_grad_()
    first, second = whole.chunk(2, dim)
    monkeypatch.delattr(torch, "cat")
    assert_same_both_ways(nv.nn.SwiGLU(dim)(whole), F.silu(first) * second, whole)
    assert_same_both_ways(nv.nn.GLU(dim)(whole), F.glu(whole, dim), whole)


def test_halves_have_higher_derivatives(device):
    inputs = leaves(device, (2, 4), dtype=torch.float64)
    assert torch.autograd.gradcheck(nv.nn.GeGLU(), inputs, fast_mode=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(nv.nn.GeGLU(), inputs, fast_mode=True)


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_bias_activation(device, dim):
    x, bias = leaves(device, (4, 4, 4), (4,))
    expected = F.elu(x + bias.view(4, 1, 1).movedim(0, dim), 0.3)
    assert_same_both_ways(nv.bias_activation(x, bias, nv.ActivationType.ELU, 0.3, dim=dim), expected, (x, bias))


@pytest.mark.slow
def test_derivatives_of_any_order(device):
    @nv.fuse
    def several(x, bias, alpha):
        shifted = x + bias
        return nv.elu(shifted, alpha) * x, nv.relu(shifted), bias.exp()

    inputs = leaves(device, (2, 3), (3,), (), dtype=torch.float64)
    assert torch.autograd.gradcheck(several, inputs, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(several, inputs, fast_mode=True)


def test_a_scalar_on_the_cpu_is_not_copied_to_the_device():
    """A copy would wait for the device, and could not be captured in a CUDA graph."""
    x, scale = torch.ones(3, device="meta"), torch.tensor(2.0)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        assert nv.swiglu(x, scale).is_meta
    assert not [event for event in profile.events() if event.name == "aten::_to_copy" and event.input_shapes[0] == []]


@needs_gpu
def test_a_scalar_on_the_cpu_joins_tensors_on_the_gpu():
    (x,), (scale,) = leaves("cuda", 5), leaves("cpu", ())
    assert_same_both_ways(nv.swiglu(x, scale), F.silu(x) * scale, (x, scale))


def test_results_keep_their_structure():
    Pair = namedtuple("Pair", "first second")
    x, y = torch.randn(3), torch.randn(2, 1)
    result = nv.fuse(lambda both, *, by: {"pair": Pair(both[0] * by, both[0] + both[1]), "rest": [both[1], 7]})(
        [x, y], by=y
    )
    assert_close(result["pair"].first, x * y)
    assert_close(result["pair"].second, x + y)
    assert result["rest"][0] is y
    assert result["rest"][1] == 7


def test_results_in_dataclasses_and_other_dicts():
    Output = dataclasses.make_dataclass("Output", ["hidden", "extras"], frozen=True)
    x = torch.randn(3)
    output = nv.fuse(lambda x: Output(x * 2, OrderedDict(shifted=[x + 1])))(x)
    assert_close((output.hidden, output.extras["shifted"][0]), (x * 2, x + 1))


def test_new_numbers_compile_nothing(launches, triton_device):
    scaled = nv.fuse(lambda x, scale: nv.relu(x) * scale + 1 / scale)
    for scale in (0.5, 1.0, 2.0, 16.0):
        assert scaled(torch.ones(1, device=triton_device), scale).item() == scale + 1 / scale
    assert len(set(launches)) == 1


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.shift = nn.Parameter(torch.randn(4)), 1.0

    @nv.fuse
    def forward(self, x):
        return x * self.weight + self.shift if self.training else -x


def test_outside_values_are_followed(device):
    module, x = Scaled().to(device), torch.randn(3, 4, device=device)
    for module.shift in (1.0, 2, torch.randn(4, device=device)):
        module.weight = nn.Parameter(torch.randn(4, device=device))
        assert_same_both_ways(module(x), x * module.weight + module.shift, module.weight)
    assert_close(module.eval()(x), -x)


@pytest.mark.slow
def test_a_fused_method_compiles_exports_and_can_be_patched():
    class Assigned(nn.Module):
        def forward(self, x):
            return F.silu(x) * x

    Assigned.forward = nv.fuse(Assigned.forward)
    model, x = nn.Sequential(Scaled(), Assigned()), torch.randn(3, 4)
    scaled = x * model[0].weight + 1
    expected = F.silu(scaled) * scaled
    assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(x), expected)
    assert_close(torch.export.export(model, (x,)).module()(x), expected)
    nv.patch(model)
    assert_close(model(x), expected)


def test_a_sequential_keeps_its_hooks():
    plain, x = nn.Sequential(nn.Tanh()), torch.randn(3)
    plain.register_forward_hook(lambda module, inputs, output: output.sum())
    assert_close(nv.fuse(plain)(x), x.tanh().sum())


def test_work_on_outside_tensors_alone_keeps_its_gradient(device):
    x, log_scale = leaves(device, (3, 4), (4,))
    actual = nv.fuse(lambda x: torch.addcmul(log_scale, log_scale, log_scale).exp() * x)(x)
    assert_same_both_ways(actual, (log_scale + log_scale**2).exp() * x, (x, log_scale))


def test_a_sequential(launches, triton_device):
    plain = nn.Sequential(nn.ReLU(inplace=True), nn.PReLU(4), nv.nn.ScaledTanh(2, 3), nn.Dropout()).to(triton_device)
    fused, (x,) = nv.fuse(plain).eval(), leaves(triton_device, (3, 4))
    y = fused(x)
    assert len(launches) == 1
    assert_same_both_ways(y, 2 * torch.tanh(3 * x.relu()), x)
    assert list(fused.state_dict()) == list(plain.state_dict())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copies(duplicate):
    x = torch.randn(3, 4)
    assert_close(duplicate(bias_gelu_dropout)(x, x, p=0), F.gelu(2 * x))
    assert_close(duplicate(nv.fuse(F.softplus))(x), F.softplus(x))
    for module in (Scaled(), nv.fuse(nn.Sequential(nn.PReLU(), nn.Tanh()))):
        twin, expected = duplicate(module), module(x)
        nn.init.zeros_(next(module.parameters()))
        assert_close(twin(x), expected)


@pytest.mark.slow
def test_threads():
    shifted = nv.fuse(lambda x, shift: torch.tanh(x + shift) * x)

    def work(shift):
        for length in range(1, 30):
            (x,) = leaves("cpu", length)
            assert_same_both_ways(shifted(x, shift), torch.tanh(x + shift) * x, x)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(8)))


def test_it_looks_like_the_function():
    assert bias_gelu_dropout.__doc__ == "A transformer's feed-forward middle."
    assert list(inspect.signature(bias_gelu_dropout).parameters) == ["x", "bias", "p"]


def test_the_expression_can_be_printed():
    @nv.fuse
    def twice(x, scale):
        y = (x + 1) * scale
        return y.float() ** 2 - nv.elu(y, 0.5)

    x, state = torch.ones(2, dtype=torch.float16), torch.get_rng_state()
    assert twice.expression(x, 3) == "t0 = (x + 1) * 3\n(float32(t0) ** 2) - elu(t0, 0.5)"
    assert bias_gelu_dropout.expression(x, x.clone()) == "dropout(gelu_erf(x + bias), 0.1)"
    assert torch.equal(state, torch.get_rng_state())


def without_grad(x):
    with torch.no_grad():
        return x + 1


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x: x.softmax(0).T * 2, "a view that moves"),
        (lambda x: x @ x, "matmul"),
        (lambda x: x if x > 0 else -x, "`if` on a tensor"),
        (lambda x: x[x > 0], "indexing"),
        (lambda x: x.softmax(-1).T.softmax(-1), "a view that moves"),
        (lambda x: float(x), "float"),
        (lambda x: x.max(0), "max as a reduction"),
        (lambda x: torch.linalg.norm(x, 2), "the matrix norm"),
        (lambda x: nn.Linear(2, 2)(x), "linear"),
        (lambda x: x.to("meta"), "only the dtype may change"),
        (lambda x: x.add_(1), "in-place add_ on an input"),
        (lambda x: nv.relu(x, inplace=True), "in-place relu on an input"),
        (lambda x: operator.iadd(torch.ones(2, 2), x), "in-place .*add.* on an input"),
        (lambda x: x // 2, "floor"),
        (lambda x: torch.exp(x, out=torch.empty(2, 2)), "exp with out="),
        (without_grad, "no_grad"),
        (lambda x: (x * 2).detach().clamp_(0, 1), "in-place clamp_ .* through detach"),
        (lambda x, buffer=torch.ones(2): (x * buffer, buffer.mul_(5)), "a write to a tensor"),  # noqa: B008
        (lambda x: torch.zeros_like(x, requires_grad=True), "zeros_like with the argument 'requires_grad'"),
        (lambda x: x.trace(), "trace"),
    ],
)
def test_what_cannot_be_fused_is_named(function, named):
    x = torch.ones(2, 2)
    with pytest.raises(TypeError, match=f"cannot fuse .*{named}"):
        nv.fuse(function)(x)
    assert x.tolist() == [[1, 1], [1, 1]]
    assert nv.fuse(torch.neg)(x).tolist() == [[-1, -1], [-1, -1]]


def test_an_escaped_intermediate_is_refused():
    escaped = []

    @nv.fuse
    def remembering(x):
        escaped.append(x + 1)
        return x * escaped[0]

    remembering(torch.ones(2))
    with pytest.raises(RuntimeError, match="after its fused function returned"):
        escaped[0] * 2
    with pytest.raises(TypeError, match="from another call"):
        remembering(torch.ones(2))


def test_a_finished_call_holds_no_tensor():
    x = torch.ones(2)
    watched = weakref.ref(x)
    bias_gelu_dropout(x, x)
    del x
    assert watched() is None


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nv.fuse(3), TypeError, "fuse: expected a function"),
        (lambda: nv.swiglu(torch.ones(2), torch.ones(3)), RuntimeError, "do not broadcast"),
        (lambda: nv.swiglu(torch.ones(2), torch.ones(2, device="meta")), RuntimeError, "one device"),
        (lambda: nv.swiglu(torch.ones(2), 1), TypeError, "swiglu: up must be a tensor"),
        (lambda: nv.geglu(torch.ones(2), torch.ones(2), "fast"), ValueError, "geglu: approximate"),
        (lambda: nv.fuse(torch.neg)(torch.ones(2, dtype=torch.complex64)), TypeError, "complex64"),
        (lambda: nv.fuse(lambda x: x + 1j)(torch.ones(2)), TypeError, "real number"),
        (lambda: nv.bias_activation(torch.ones(2, 3), torch.ones(2), "relu"), ValueError, r"shape \(3,\)"),
        (lambda: nv.bias_activation(torch.ones(2, 3), torch.ones(3), "relu", dim=2), IndexError, "dim"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_limit_on_steps():
    def repeated(x, times):
        for _ in range(times):
            x = x.sin()
        return x

    (x,) = leaves("cpu", 5, dtype=torch.float64)
    assert_same_both_ways(nv.fuse(repeated)(x, 256), repeated(x, 256), x)
    with pytest.raises(ValueError, match="more than 256 steps"):
        nv.fuse(repeated)(x, 10**12)
