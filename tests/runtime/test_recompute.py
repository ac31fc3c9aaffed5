"""nv.recompute: what it drops, and that no gradient changes by a bit."""

import contextlib
import copy
import gc
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import torch_nvops as nv

from ..support.memory import bytes_kept
from ..support.ranks import on_ranks

ROWS, WIDTH = 16, 24
CHANGED = "modified by an inplace operation"


def leaves(*shapes, device="cpu", dtype=torch.float32):
    return [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]


class Watched(list):
    """Weak references to the memory of the tensors that pass through."""

    def __call__(self, tensor):
        self.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    @property
    def held(self):
        if gc.isenabled():
            gc.collect(1)  # Triton's interpreter leaves its arguments in cycles
        return [each() is not None for each in self]


def gradients(loss, inputs, **options):
    return torch.autograd.grad(loss, [each for each in inputs if each.requires_grad], **options)


def assert_same_bits(found, expected):
    for a, b in zip(found, expected, strict=True):
        assert torch.equal(*(each.detach().contiguous().flatten().view(torch.uint8) for each in (a, b)))


def compare(forward, inputs, backward=gradients, outer=contextlib.nullcontext):
    """Checks the gradients of `forward(watch)`, and says which watched tensors are held at its end under recompute."""
    found = []
    for scope in (contextlib.nullcontext, nv.recompute):
        torch.manual_seed(1)
        with outer(), scope():
            loss = forward(watch := Watched())
        held = watch.held
        found.append(backward(loss, inputs))
    assert_same_bits(*found)
    return held


def project(y, weight):
    """A loss whose graph keeps y only for the weight's gradient."""
    return F.linear(y, weight).float().sin().sum()


@nv.fuse
def rms_norm(x, weight):
    return F.rms_norm(x, x.shape[-1:], weight)


@nv.fuse
def layer_norm(x, weight, bias):
    return F.layer_norm(x, x.shape[-1:], weight, bias)


DROPPED = {
    "tanh": lambda x, up, w, b: nv.tanh(x),
    "parameter": lambda x, up, w, b: nv.elu(x, 0.3),
    "module": lambda x, up, w, b: nv.nn.GELU()(x),
    "operator": lambda x, up, w, b: torch.ops.nvops.mish(x),
    "in place": lambda x, up, w, b: nv.silu(x * 2, inplace=True),
    "swiglu": lambda x, up, w, b: nv.swiglu(x, up),
    "bias": lambda x, up, w, b: nv.bias_activation(x, b, "gelu_tanh"),
    "rms_norm": lambda x, up, w, b: rms_norm(x, w),
    "layer_norm": lambda x, up, w, b: layer_norm(x, w, b),
    "fused dropout": lambda x, up, w, b: nv.fuse(lambda x: nv.dropout(nv.gelu_erf(x), 0.5))(x),
    "dropout after ours": lambda x, up, w, b: nv.dropout(nv.gelu_erf(x), 0.5),
    "dropout after torch's": lambda x, up, w, b: nv.dropout(x.softmax(-1), 0.5),
    "noise": lambda x, up, w, b: nv.fuse(lambda x: (x + torch.randn_like(x)).sin())(x),
    "strided": lambda x, up, w, b: nv.swiglu(*torch.cat([x, up], -1)[:, 1:].unfold(-1, WIDTH, WIDTH - 1).unbind(1)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DROPPED)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_result_is_dropped(device, name, dtype):
    *inputs, weight = leaves(*[(ROWS, WIDTH)] * 2, WIDTH, WIDTH, (5, WIDTH), device=device, dtype=dtype)
    assert compare(lambda watch: project(watch(DROPPED[name](*inputs)), weight), [inputs[0], weight]) == [False]


KEPT = {
    "bits": nv.fuse(lambda x, up: nv.relu(x + up)),
    "dropout": lambda x, up: nv.dropout(x, 0.5),
    "sum": nv.fuse(lambda x, up: x + up),
    "one of two": nv.fuse(lambda x, up: x.sin() + up),
    "result": nv.fuse(lambda x, up: (x + up).exp(), rounding="torch"),
    "detached": lambda x, up: nv.swiglu(x, up).detach(),
    "no gradient": lambda x, up: nv.swiglu(x.detach(), up.detach()),
}


@pytest.mark.parametrize("name", KEPT)
def test_nothing_is_dropped_where_that_would_keep_more(name):
    x, up, weight = leaves((ROWS, WIDTH), (ROWS, WIDTH), (5, WIDTH))

    def held(scope):
        with scope():
            watch = Watched()
            loss = project(watch(KEPT[name](watch(x + 1), watch(up + 1))), weight)  # noqa: F841
        return watch.held

    assert held(nv.recompute) == held(contextlib.nullcontext)
    assert held(nv.recompute)[2]


def test_a_weight_as_large_as_the_result_is_not_copied():
    x, weight = leaves((1, WIDTH), (5, WIDTH))
    scale = nn.Parameter(torch.randn(WIDTH))
    assert compare(lambda watch: project(watch(rms_norm(x, scale)), weight), [x, scale, weight]) == [True]


def test_inputs_are_freed_by_their_own_backward():
    x, weight = leaves((ROWS, WIDTH), (5, WIDTH))
    with nv.recompute():
        y = nv.tanh((watch := Watched())(x * 2))
        project(y, weight).backward()
        assert watch.held == [False]
        loss = project(watch(y), weight)
        expected = gradients(project(y.detach(), weight), [weight])
        del y
    assert watch.held == [False, True]
    assert_same_bits(gradients(loss, [weight]), expected)


def test_an_unused_graph_is_freed_without_the_collector():
    (x,), watch = leaves((ROWS, WIDTH)), Watched()
    gc.disable()
    try:
        with nv.recompute():
            watch(watch(nv.tanh(watch(x * 2))).sin().exp())
            assert watch.held == [False] * 3
    finally:
        gc.enable()


VIEWS = {
    "rows": lambda y: y.view(2, -1, WIDTH),
    "offset": lambda y: y[3::2],
    "transposed": lambda y: y.t().t(),
    "expanded": lambda y: y[1].expand(4, -1),
    "chunk": lambda y: y.chunk(2)[1],
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_of_a_result_is_dropped(name):
    x, weight = leaves((ROWS, WIDTH), (5, WIDTH))
    assert compare(lambda watch: project(VIEWS[name](watch(nv.tanh(x))), weight), [x, weight]) == [False]


def test_a_view_of_another_type_is_kept():
    (x,) = leaves((ROWS, 2))
    assert compare(lambda watch: torch.view_as_complex(watch(nv.tanh(x))).sin().real.sum(), [x]) == [True]


def test_a_channels_last_result_is_dropped(device):
    x, conv = torch.randn(2, 4, 5, 5, device=device), nn.Conv2d(4, 4, 3, device=device)
    x = x.to(memory_format=torch.channels_last).requires_grad_()
    assert compare(lambda watch: conv(watch(nv.mish(x))).sum(), [x, conv.weight]) == [False]


def residual_norm(x, residual, weight):
    total = x + residual
    wide = total.float()
    return total, weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def residual_layer_norm(x, residual, weight):
    return (total := x + residual), F.layer_norm(total, x.shape[-1:], weight, weight)


@pytest.mark.slow
@pytest.mark.parametrize("function", [residual_norm, residual_layer_norm])
@pytest.mark.parametrize("width", [WIDTH, 1000])
@pytest.mark.parametrize(
    ("dtype", "rounding"), [(torch.float32, "once"), (torch.bfloat16, "torch"), (torch.bfloat16, "once")], ids=str
)
def test_a_norm_starts_from_the_saved_sum_if_that_is_what_it_read(device, function, width, dtype, rounding):
    x, residual, scale, weight = inputs = leaves((8, width), (8, width), width, (5, width), device=device, dtype=dtype)

    def forward(watch):
        total, y = nv.fuse(function, rounding=rounding)(watch(x * 2), watch(residual * 2), scale)
        return project(watch(y), weight) + watch(total).sum()

    is_rounded_as_read = dtype == torch.float32 or rounding == "torch"
    assert compare(forward, inputs) == [False, False, not is_rounded_as_read, True]


@pytest.mark.parametrize("activation", [nv.silu, nv.mish, nv.gelu_erf, lambda x: F.silu(F.normalize(x, dim=-1))])
def test_the_cpus_blocks_may_end_elsewhere_in_the_second_run(activation):
    x, up, bias, weight = inputs = leaves((3, 401, 173), (3, 401, 173), (3, 1, 173), (2, 173))
    both = nv.fuse(lambda x, up, bias: ((total := x + up + bias), activation(total)))
    assert compare(lambda watch: project(watch(both(x * 2, up * 2, bias)[1]), weight), inputs) == [False]


@pytest.mark.slow
def test_a_step_keeps_the_kernel_that_forward_chose(device):
    """Alone, the 16-bit result would take the short formula. Beside the float32 one it takes the long one."""
    x, weight = inputs = leaves((64, 256), (5, 256), device=device)
    both = nv.fuse(lambda x: ((y := nv.gelu_erf(x)).half(), y))
    assert compare(lambda watch: project(watch(both(x)[0]), weight.half()), inputs) == [False]


@pytest.mark.slow
def test_a_saved_result_is_no_start_if_a_step_would_change_its_kernel(triton_device):
    """The saved sum makes the GELU take the long formula, which the product alone would not."""
    x, up, weight = leaves((64, 256), (64, 256), (5, 256), device=triton_device)
    gate = torch.randn(256, device=triton_device)

    @nv.fuse
    def both(x, up, gate):
        total = x + up + (smooth := nv.gelu_erf(gate))
        return total, (total.sin() * smooth).half()

    assert compare(lambda watch: project(watch(both(x * 2, up * 2, gate)[1]), weight.half()), [x, weight]) == [True]


class Probe(torch.autograd.Function):
    """A layer that saves its input, and shows what backward gives it."""

    @staticmethod
    def forward(ctx, y, watch):
        ctx.watch = watch
        ctx.save_for_backward(y)
        return y.sum()

    @staticmethod
    def backward(ctx, grad):
        return ctx.watch(ctx.saved_tensors[0]) * grad, None


@pytest.mark.parametrize("cast", [lambda y: y, lambda y: y.view(-1).bfloat16()], ids=["result", "cast"])
def test_readers_share_one_recomputation_which_the_last_one_frees(launches, triton_device, cast):
    (x,), watch, held = leaves((ROWS, WIDTH), device=triton_device), Watched(), []
    with nv.recompute():
        y = nv.tanh(x)
        y.register_hook(lambda _: held.append(watch.held))
        loss = sum(Probe.apply(cast(y), watch) for _ in "qkv")
        del y
    for _ in range(2):
        launches.clear()
        loss.backward(retain_graph=True)
        assert len(launches) == 2
    assert held == [[False] * 3, [False] * 6]


def test_two_results_are_made_by_one_launch(launches, triton_device):
    (x,) = leaves((ROWS, WIDTH), device=triton_device)
    with nv.recompute():
        loss = torch.mul(*nv.fuse(lambda x: (x.sin(), x.cos()))(x)).sum()
    launches.clear()
    loss.backward()
    assert len(launches) == 2
    torch.testing.assert_close(x.grad, torch.cos(2 * x))


def test_a_result_that_is_still_held_is_not_made_again(launches, triton_device):
    x, weight = leaves((ROWS, WIDTH), (5, WIDTH), device=triton_device)
    with nv.recompute():
        loss = project(y := nv.tanh(x), weight)
    loss.backward()
    assert len(launches) == 2 and y.requires_grad


def test_a_pass_that_skips_a_reader_leaves_nothing_behind():
    (x,), watch = leaves((ROWS, WIDTH)), Watched()
    with nv.recompute():
        y = nv.tanh(x)
        losses = [Probe.apply(y, watch) for _ in range(2)]
        del y
    losses[0].backward(retain_graph=True)
    assert watch.held == [False]


def test_a_long_chain_keeps_some_links():
    (x,) = leaves((ROWS, WIDTH))

    def forward(watch, y=x):
        for _ in range(500):
            y = watch(nv.asinh(y))
        return y.sin().sum()

    assert sum(compare(forward, [x])) == 100


@pytest.mark.parametrize("layer", [project, lambda y, w: torch.addmm(w[:, 0], y.view(-1, WIDTH), w.t()).float().sum()])
def test_autocasts_copy_is_dropped(device, layer):
    x, weight = inputs = leaves((2, ROWS, WIDTH), (5, WIDTH), device=device)

    class Casts(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args, kwargs):
            result = op(*args, **kwargs)
            return (
                self.watch(result) if op is torch.ops.aten._to_copy.default and result.numel() == x.numel() else result
            )

    def forward(watch):
        y, (mode := Casts()).watch = watch(nv.gelu_erf(x)), watch
        with torch.autocast(device.type, torch.bfloat16), mode:
            return layer(y, weight) + layer(y, weight)

    assert compare(forward, inputs) == [False] * 3


def test_a_cast_of_a_transposed_result_is_right():
    (x,) = leaves((WIDTH, WIDTH))
    compare(lambda watch: nv.tanh(x).t().bfloat16().sin().sum(), [x])
    assert compare(lambda watch: watch(nv.tanh(x.t()).bfloat16()).sin().sum(), [x]) == [False]


@pytest.mark.parametrize("changed", ["input", "result", "weight", "torch's result"])
def test_a_change_in_place_raises_autograds_error(device, changed):
    x, weight = leaves((ROWS, WIDTH), (5, WIDTH), device=device)
    with nv.recompute():
        tensors = {"input": x * 2, "weight": weight}
        tensors["result"] = nv.tanh(tensors["input"])
        tensors["torch's result"] = F.linear(tensors["result"], weight).exp()
        loss = tensors["torch's result"].sum()
    tensors[changed].detach()[0].zero_()
    tensors.clear()
    with pytest.raises(RuntimeError, match=CHANGED):
        loss.backward()


class Doubled(torch.autograd.Function):
    """Writes as a custom kernel does: autograd is not told."""

    @staticmethod
    def forward(ctx, y):
        y.data.mul_(2)
        return y.view_as(y)

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


def _replace_data(y):
    y.data = y.data * 2
    return y


def _scaled_unseen(y):
    y.detach().mul_(2)
    return y


@pytest.mark.parametrize("change", [lambda y: y.mul_(2), _scaled_unseen, _replace_data, Doubled.apply])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_result_that_is_changed_before_it_is_read_is_kept(change, dtype):
    (x,) = leaves((ROWS, WIDTH))

    def forward(watch):
        y = change(nv.tanh(x))
        return watch(y.to(dtype)).sin().sum()

    assert compare(forward, [x]) == [True]


def test_a_cast_that_is_changed_before_it_is_read_is_kept():
    (x,) = leaves((ROWS, WIDTH))
    assert compare(lambda watch: watch(_scaled_unseen(nv.tanh(x).bfloat16())).sin().sum(), [x]) == [True]


def test_a_bias_that_backward_does_not_need_may_change(device):
    x, scale, weight = inputs = leaves((ROWS, WIDTH), WIDTH, (5, WIDTH), device=device)
    bias = torch.randn(WIDTH, device=device)

    def forward(watch):
        loss = project(watch(layer_norm(x, scale, own := bias.clone())), weight)
        own.zero_()
        return loss

    assert compare(forward, inputs) == [False]


class Block(nn.Module):
    def __init__(self, dropout=0.25):
        super().__init__()
        self.scale, self.bias = nn.Parameter(torch.randn(WIDTH)), nn.Parameter(torch.randn(WIDTH))
        self.gate, self.up, self.down = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.dropout = dropout

    def forward(self, x, watch=lambda y: y):
        y = watch(layer_norm(x, self.scale, self.bias))
        return x + self.down(watch(nv.dropout(nv.swiglu(self.gate(y), self.up(y)), self.dropout)))


@pytest.fixture
def block(device):
    """A loss of it, and what the loss depends on."""
    module, (x,) = Block().to(device), leaves((ROWS, WIDTH), device=device)
    return lambda watch: module(x, watch).sin().sum(), [x, *module.parameters()]


def test_retain_graph(block):
    def twice(loss, inputs):
        return gradients(loss, inputs, retain_graph=True) + gradients(loss, inputs)

    assert compare(*block, twice) == [False, False]


@pytest.mark.slow
def test_create_graph(block):
    def second(loss, inputs):
        return gradients(sum(each.square().sum() for each in gradients(loss, inputs, create_graph=True)), inputs)

    assert compare(*block, second) == [False, False]


def test_a_derivative_inside_the_scope(device):
    net = nn.Sequential(nn.Linear(2, WIDTH), nv.nn.Tanh(), nn.Linear(WIDTH, WIDTH), nv.nn.Tanh(), nn.Linear(WIDTH, 1))
    net, (x,) = net.to(device), leaves((ROWS, 2), device=device)

    def forward(watch):
        (slope,) = gradients((u := net(x)).sum(), [x], create_graph=True)
        return (u + gradients(slope.sum(), [x], create_graph=True)[0]).square().sum()

    compare(forward, [*net.parameters()])


@pytest.mark.slow
@pytest.mark.parametrize("trained", [[0], [1, 2], [3], [7, 8]], ids=["input", "norm", "gate", "down"])
def test_frozen_layers(block, trained):
    for i, each in enumerate(block[1]):
        each.requires_grad_(i in trained)
    held = compare(*block)
    assert held == [trained == [3], trained == [7, 8]]  # where nothing before the layer needs a gradient


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("scope_is", ["outside", "inside", "around backward"])
def test_checkpoints(device, reentrant, scope_is):
    module, (x,) = Block().to(device), leaves((ROWS, WIDTH), device=device)

    def step(scope):
        torch.manual_seed(1)
        x.grad, watch, off = module.zero_grad(), Watched(), contextlib.nullcontext

        def inner(x):
            with scope() if scope_is == "inside" else off():
                return module(x)

        with scope() if scope_is == "around backward" else off():
            with scope() if scope_is == "outside" else off():
                loss = checkpoint(inner, watch(nv.tanh(x)), use_reentrant=reentrant).sin().sum()
            assert watch.held == [scope is off or scope_is == "inside"]
            loss.backward()
        return [each.grad for each in (x, *module.parameters())]

    assert_same_bits(step(nv.recompute), step(contextlib.nullcontext))


class Offload(saved_tensors_hooks):
    """Like some offloaders it gives each tensor back only once, and in a layout of its own."""

    def __init__(self):
        self.store, self.packed = {}, 0
        super().__init__(self.pack, self.store.pop)

    def pack(self, tensor):
        self.packed += 1
        self.store[self.packed] = tensor.detach().clone(memory_format=torch.contiguous_format)
        return self.packed


@pytest.mark.slow
@pytest.mark.parametrize("outer", [save_on_cpu, Offload])
def test_outer_hooks(block, outer):
    assert compare(*block, outer=outer) == [False, False]


def test_outer_hooks_get_all_but_the_results_and_may_change_strides(device):
    x, up, weight = leaves((WIDTH, ROWS), WIDTH, (5, WIDTH), device=device)
    found = []
    for scope in (contextlib.nullcontext, nv.recompute):
        with (hooks := Offload()), scope():
            loss = (nv.swiglu(x.t(), up.expand(ROWS, -1)) * weight[0].detach()).sum()
            loss = loss + (nv.swiglu(x.t(), up.expand(ROWS, -1)).unsqueeze(-2) * weight).sum(0)[0, 0]
        found.append((hooks.packed, gradients(loss, [x, up, weight])))
        assert not hooks.store
    assert found[1][0] == found[0][0] - 1
    torch.testing.assert_close(found[1][1], found[0][1])


def test_inner_hooks_get_every_tensor():
    x, weight = leaves((ROWS, WIDTH), (5, WIDTH))

    def forward(watch):
        y = watch(nv.tanh(x))
        with saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor):
            return project(y, weight)

    assert compare(forward, [x, weight]) == [True]


def test_scopes_nest_and_end_with_an_error():
    x, weight = leaves((ROWS, WIDTH), (5, WIDTH))

    def forward(watch):
        with pytest.raises(KeyError), nv.recompute():
            y = watch(nv.tanh(x))
            raise KeyError
        return project(y, weight)

    assert compare(forward, [x, weight]) == [False]
    loss = forward(watch := Watched())
    assert watch.held == [True] and loss.requires_grad


def on_a_thread(function, *args):
    results = []
    thread = threading.Thread(target=lambda: results.append(function(*args)))
    thread.start()
    thread.join()
    return results[0]


def test_the_scope_is_local_to_its_thread():
    x, weight = leaves((ROWS, WIDTH), (5, WIDTH))
    assert compare(lambda watch: on_a_thread(lambda: project(watch(nv.tanh(x)), weight)), [x, weight]) == [True]


def test_backward_on_another_thread_uses_the_back_end_of_forward(launches, triton_device):
    x, weight = leaves((ROWS, WIDTH), (5, WIDTH), device=triton_device)

    def backward(loss, inputs):
        with nv.backend("eager"):
            return gradients(loss, inputs)

    compare(lambda watch: project(nv.tanh(x), weight), [x, weight], lambda *call: on_a_thread(backward, *call))
    assert len(launches) == 2 + 3


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args, kwargs):
        return op(*args, **kwargs)


@pytest.mark.parametrize("observer", [Passing, torch.profiler.profile, lambda: torch.device("cpu")])
def test_an_observer_sees_the_saving(observer):
    module, (x,) = Block(), leaves((ROWS, WIDTH))
    assert compare(lambda watch: module(x, watch).sum(), [x, *module.parameters()], outer=observer) == [False, False]


@pytest.mark.slow
def test_it_does_nothing_under_compilers_and_transforms():
    x, weight = leaves((ROWS, WIDTH), (5, WIDTH))

    def loss(x, weight):
        with nv.recompute():
            return project(nv.tanh(x), weight)

    expected = gradients(project(x.tanh(), weight), [x, weight])
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(gradients(compiled(x, weight), [x, weight]), expected)
    torch.testing.assert_close(torch.func.grad(loss, (0, 1))(x, weight), expected)
    traced = make_fx(lambda x, weight: gradients(loss(x, weight), [x, weight]))(*leaves(x.shape, weight.shape))
    torch.testing.assert_close(traced(x, weight), expected)


def _with_a_tangent(loss, x, weight):
    with forward_ad.dual_level():
        (grad,) = gradients(loss(forward_ad.make_dual(x, torch.ones_like(x)), weight), [weight])
        return forward_ad.unpack_dual(grad)


def _with_a_graph_break(x, weight):
    with nv.recompute():
        y = nv.tanh(x)
        torch._dynamo.graph_break()
        return project(y, weight)


INSIDE = {
    "vmap": lambda loss, x, w: gradients(torch.vmap(loss, (0, None))(x, w).sum(), [x, w]),
    "batched gradients": lambda loss, x, w: gradients(
        loss(x, w), [x, w], grad_outputs=torch.arange(3.0), is_grads_batched=True
    ),
    "forward over reverse": _with_a_tangent,
    "compiled layer": lambda _, x, w: gradients(torch.compile(project, backend="aot_eager")(nv.tanh(x), w), [x, w]),
    "graph break": lambda _, x, w: gradients(torch.compile(_with_a_graph_break, backend="eager")(x, w), [x, w]),
    "sparse": lambda _, x, w: gradients(torch.sparse.mm(w.to_sparse(), nv.tanh(x).t()).sum(), [x, w]),
    "empty": lambda loss, x, w: gradients(loss(x[:0], w), [x, w]),
}


@pytest.mark.parametrize("name", INSIDE)
def test_what_else_may_run_inside(name):
    call = lambda x, weight: project(nv.tanh(x), weight), *leaves((ROWS, WIDTH), (5, WIDTH))
    expected = INSIDE[name](*call)
    with nv.recompute():
        assert_same_bits(INSIDE[name](*call), expected)


class Plain(nn.Module):
    """Writes to the input of its norm, which torch does not keep and a fused norm does."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.scale = nn.Parameter(torch.randn(WIDTH))

    def forward(self, x):
        x = self.first(x)
        wide = x.float()
        y = self.scale * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)
        x += self.second(y)
        return x


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_patched_model_recomputes(device, checkpointed):
    (x,), found, kept = leaves((ROWS, WIDTH), device=device, dtype=torch.bfloat16), [], []
    for recompute in (False, True):
        torch.manual_seed(0)
        nv.patch(model := Plain().to(device, torch.bfloat16), recompute=recompute)
        model = copy.deepcopy(model)
        kept.append(bytes_kept(model, x))
        loss = (checkpoint(model, x, use_reentrant=False) if checkpointed else model(x)).sin().sum()
        found.append(gradients(loss, [x, *model.parameters()]))
    assert kept[0] - kept[1] == x.nbytes
    assert_same_bits(*found)


class Norm(nn.LayerNorm):
    def forward(self, x):
        return self.watch(layer_norm(x, self.weight, self.bias))


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["DDP", "FSDP2"])
@on_ranks
def test_data_parallel(wrapper):
    """Under FSDP2 the norm's weight has no memory while the Linear's backward runs."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    norm = Norm(WIDTH)
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), norm, nn.Linear(WIDTH, WIDTH), Block())
    nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
    if wrapper == "DDP":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        mesh = init_device_mesh("cpu", (2,))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
    x = torch.randn(2, ROWS, WIDTH)[torch.distributed.get_rank()]

    def forward(watch):
        norm.watch = watch
        return model(x).sin().sum()

    def backward(loss, parameters):
        model.zero_grad()
        loss.backward()
        return [each.grad if wrapper == "DDP" else each.grad.to_local() for each in parameters]

    assert compare(forward, [*model.parameters()], backward) == [False]


def test_a_norm_of_a_joined_row_is_made_again_with_forwards_bits(device):
    def joined_norm(a, b, weight):
        joined = torch.cat([a[..., 4:], b[..., :4]], -1)
        return joined, F.rms_norm(joined, (8,), weight, 0.1)

    shapes = [(16, 8), (16, 8), (8,), (16, 8)]
    *inputs, factor = (torch.randn(each, dtype=torch.float64, device=device, requires_grad=True) for each in shapes)
    with nv.recompute():
        _, normed = nv.fuse(joined_norm, rounding="torch")(*inputs)
        expected, total = normed.detach().clone(), (normed * factor).sum()
        del normed
    assert torch.equal(torch.autograd.grad(total, factor)[0], expected)
