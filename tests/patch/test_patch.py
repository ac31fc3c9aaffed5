"""What `nv.patch` fuses and leaves, and that a patched forward follows everything that the original would."""

import contextlib
import copy
import functools
import gc
import inspect
import itertools
import math
import operator
import random
import re
import weakref

import pytest

pytest.importorskip("hypothesis")

import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import Tensor, nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_nvops as nv

from ..support.memory import bytes_kept
from ..support.twins import Gated, QuickGELU, Twins, defined, module_of, outcome

SCALE = 2.0


@pytest.fixture
def x():
    return torch.randn(4, 8)


# What is fused


def test_a_gated_mlp_is_one_kernel_each_way(launches, triton_device, x):
    twins = Twins(Gated().to(triton_device))
    twins.check(x.to(triton_device))
    assert twins.report.fused == {"": ["silu(x) * y"]}
    assert len(launches) == 2 * 2


FORWARDS = {
    "x * sigmoid(1.702 * x)": QuickGELU.forward,
    "gelu_tanh(x[..., 0:4]) * x[..., 4:8]": lambda self, x: self.gelu(x[:, :4]) * x[:, 4:],
    "silu(x) * y": lambda self, x: F.silu(F.linear(x, self.matrix)) * (x @ self.matrix),
    "t0 = x + y; t0 * sigmoid(1.702 * t0)": lambda self, x: QuickGELU.forward(self, self.linear(x) + self.bias),
    "x * (y * rsqrt(mean(y ** 2) + 1e-06))": lambda self, x: (
        self.bias * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))
    ),
    "(tanh(x / 2.82843) * x) + 1": lambda self, x: (x / math.sqrt(x.shape[-1])).tanh().mul(x).add_(1),
    "elu(x, 0.5) * x": lambda self, x: nv.elu(x, 0.5) * x,
    "softmax(tanh(x / 30) * 30)": lambda self, x: (torch.tanh(x / 30) * 30).softmax(-1),
    "(x * y) + cat(neg(x[..., 4:8]), x[..., 0:4])": lambda self, x: x * self.bias + torch.cat([-x[:, 4:], x[:, :4]], 1),
    "sum(silu(x) * x)": lambda self, x: (F.silu(x) * x).sum(),
    "clip(x, 0, 6)": lambda self, x: F.relu6(x * 1 @ self.matrix),
}


@pytest.mark.slow
@pytest.mark.parametrize("expression", FORWARDS)
def test_runs_are_found(device, x, expression):
    parts = {"matrix": nn.Parameter(torch.randn(8, 8) / 3), "bias": nn.Parameter(torch.randn(8))}
    model = module_of(FORWARDS[expression], gelu=nn.GELU("tanh"), linear=nn.Linear(8, 8), **parts)
    assert Twins(model.to(device)).check(x.to(device)).fused == [expression]


def test_methods_functions_and_partials_are_followed(x):
    def halves(x, dim=-1):
        gate, up = x.chunk(2, dim=dim)
        return gate, up

    class Model(nn.Module):
        act = staticmethod(functools.partial(F.gelu, approximate="tanh"))

        def product(self, gate, up):
            return self.act(gate) * up

        def forward(self, x):
            return self.product(*halves(x))

    assert Twins(Model()).check(x).fused == ["gelu_tanh(x[..., 0:4]) * x[..., 4:8]"]


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8))

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.norm, self.mlp = nn.Linear(8, 8), Norm(), nn.Linear(8, 8)

    def forward(self, x):
        x = x + self.attention(x)
        residual = x
        x = self.mlp(self.norm(x))
        return residual + x


def test_a_residual_and_a_norm_are_one_run_with_two_results(device, x):
    (fused,) = Twins(Block().to(device)).check(x.to(device)).fused
    assert fused == "t0 = y + z; t0, x * (t0 * rsqrt(mean(t0 ** 2) + 1e-06))"


def test_a_run_passes_through_a_decorator(x):
    def forward(self, x, **options):
        return self.inner(x + x.flip(0), **options)

    inner = module_of(torch.enable_grad()(QuickGELU.forward))
    wrapper = module_of(lambda *args, **kwargs: Norm.forward(*args, **kwargs), weight=torch.ones(8))
    (fused,) = Twins(module_of(forward, inner=wrapper)).check(x).all_fused
    assert fused.startswith("t0 = y + z; ")
    assert Twins(inner).check(x).fused == ["x * sigmoid(1.702 * x)"]


def test_a_run_passes_through_a_transpose(device):
    def forward(self, x):
        q = self.norm(x).transpose(1, 2)
        first, second = q.chunk(2, -1)
        return q * self.table + torch.cat((-second, first), -1)

    twins = Twins(module_of(forward, norm=Norm(), table=torch.randn(3, 8, device=device)).to(device))
    x = torch.randn(2, 3, 4, 8, device=device)
    (fused,) = twins.check(x).all_fused
    assert "rsqrt" in fused
    assert "cat" in fused
    assert twins.patched(x).stride() == twins.plain(x).stride()


def test_a_sequential_is_fused_across_its_children(x):
    twins = Twins(nn.Sequential(nn.Linear(8, 8), nn.SiLU(), nn.Tanh(), nn.Linear(8, 8))).check(x)
    assert twins.fused == ["tanh(silu(x))"]
    for model in twins:
        model.insert(2, nn.Softsign())
    assert "tanh(softsign(silu(x)))" in twins.check(x).fused


@pytest.mark.parametrize("inplace", [False, True])
def test_relu6_alone_keeps_a_bit_and_relu_is_left(device, inplace):
    x = torch.randn(8, 64, device=device, requires_grad=True) * 5
    relu6, relu = (
        Twins(nn.ReLU6(inplace)).check(x),
        Twins(nn.Sequential(nn.Linear(64, 64), nn.ReLU()).to(device)).check(x),
    )
    assert bytes_kept(relu6.patched, x.clone()) == x.numel() // 8
    assert (relu.report.fused, relu.report.left) == ({}, {"1": ["relu: alone, and backward would keep no less"]})


def test_a_run_is_left_if_backward_would_keep_more(x):
    """The next layer keeps the ReLU's result anyway, so even one bit more is a loss."""
    twins = Twins(module_of(lambda self, x, y: self.next(F.relu(x + y)), next=nn.Linear(8, 8))).check(x, x.flip(0))
    assert not twins.fused
    assert "add, relu: backward would keep more" in twins.left
    with torch.no_grad():
        assert_close(twins.patched(x, x.flip(0)), twins.plain(x, x.flip(0)))
    assert twins.fused == ["relu(x + y)"]


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: F.silu(x[:, :4] + x[:, 4:] + x[:, 2:6] + x[:, 1:5]).tanh(),
        lambda self, x: (F.silu(x) * x).max(1)[0],
        lambda self, x: torch.round(F.silu(x) * x, decimals=-3) + x,
        lambda self, x: F.prelu(F.silu(x) * x, x[0]),
    ],
)
def test_the_rest_of_a_run_is_fused(x, forward):
    twins = Twins(module_of(forward)).check(x)
    assert any("silu" in expression for expression in twins.fused)


def test_the_report_is_live(x):
    model = nn.Sequential(Gated(), Gated(), nn.ReLU())
    report = nv.patch(model)
    assert ({"0", "1"} < report.pending.keys(), report.fused) == (True, {})
    assert "Pending until the first call:\n  Sequential: the model\n  Gated: 0 and 1 more" in str(report)
    model(x)
    assert not report.pending
    line = Gated.forward.__code__.co_firstlineno + 1
    assert f"Fused:\n  Gated: 0 and 1 more\n      silu(x) * y\n          twins.py:{line}: moves" in str(report)
    assert "ReLU: 2\n      relu: alone, and backward would keep no less" in str(report)


def test_the_report_counts_what_a_run_saves(x):
    twins, hidden = Twins(Gated()).check(x), 4 * 16 * 4
    (run,) = twins.report.runs
    assert run[:4] == ("", "silu(x) * y", inspect.getfile(Gated), Gated.forward.__code__.co_firstlineno + 1)
    assert run.bytes_kept == bytes_kept(twins.plain, x) - bytes_kept(twins.patched, x) == hidden
    assert run.bytes_moved == (5 + 9 - 3 - 5) * hidden  # the tensors read and written each way: by torch, then fused


@pytest.mark.parametrize(
    ("exclude", "fused"),
    [(Gated, ["1"]), ([QuickGELU], ["0", "2.0"]), ("2", ["0", "1"]), (["*.act", "1"], []), ((), ["0", "1", "2.0"])],
)
def test_excluded_modules_run_as_they_are(x, exclude, fused):
    twins = Twins(nn.Sequential(Gated(), QuickGELU(), nn.Sequential(Gated())))
    twins.report = nv.patch(twins.patched, exclude=exclude)
    assert [*twins.check(x).report.fused] == fused
    assert [*nv.patch(copy.deepcopy(twins.patched), exclude=exclude).left] == [
        name for name, lines in twins.report.left.items() if lines == ["excluded"]
    ]


def test_an_unpatched_part_is_left(x):
    twins = Twins(nn.Sequential(Gated(), Gated()))
    nv.unpatch(twins.patched[0])
    assert [*twins.check(x).report.fused] == ["1"]


@pytest.mark.parametrize("options", [{"exclude": [nn.ReLU()]}, {"exclude": 3}, {"exclude": int}, {"recompute": "yes"}])
def test_a_bad_option_changes_nothing(options):
    model = Gated()
    with pytest.raises(TypeError, match=f"patch: {next(iter(options))}"):
        nv.patch(model, **options)
    assert vars(model).keys() == vars(Gated()).keys()


@pytest.mark.parametrize("function", [nv.patch, nv.unpatch])
def test_only_a_module_is_taken(function):
    with pytest.raises(TypeError, match=f"{function.__name__}: model must be a torch.nn.Module, not list"):
        function([nn.ReLU6()])


# What may change between calls


def test_train_eval_and_p_are_followed(device):
    x = torch.ones(64, 64, device=device)
    model = module_of(lambda self, x: self.drop(x * 3) + 1, drop=nn.Dropout(0.5)).eval()
    report = nv.patch(model)
    for p, training in [(0.5, False), (0.5, True), (0.75, True), (0.75, False), (0.0, True), (0.5, True)]:
        model.drop.p = p
        y = model.train(training)(x)
        dropped = p if training else 0
        assert y.max() == 3 / (1 - dropped) + 1
        assert abs((y == 1).float().mean().item() - dropped) < 0.04
    model.drop.eval()
    assert (model(x) == 4).all()
    assert "dropout(x * 3, 0.75) + 1" in report.fused[""]


def test_a_replaced_child_is_followed(x):
    twins = Twins(Gated()).check(x)
    for child in (nn.GELU(), nn.GELU("tanh"), nn.LeakyReLU(0.1), nn.LeakyReLU(0.3), nn.LayerNorm(16), QuickGELU()):
        twins.plain.act = twins.patched.act = child
        twins.check(x)
    assert {"gelu_erf(x) * y", "gelu_tanh(x) * y", "leaky_relu(x, 0.1) * y"} < set(twins.fused)
    for model in twins:
        del model.act
        model.act = torch.cos
    twins.check(x)


def test_globals_closures_functions_and_classes_are_followed(x, monkeypatch):
    shift = 1.0
    twins = Twins(module_of(lambda self, x: self.act(x * SCALE + shift) * F.silu(x), act=QuickGELU())).check(x)
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    twins.check(x)
    shift = -1.0
    twins.check(x)
    monkeypatch.setattr(F, "silu", torch.sin)
    twins.check(x)
    monkeypatch.setattr(QuickGELU, "forward", lambda self, x: x.cos())
    assert len(twins.check(x).fused) == 5
    monkeypatch.setattr(type(twins.plain), "forward", lambda self, x: x * x.exp())
    twins.check(x)


def test_a_number_that_is_read_by_a_parent_and_by_its_child(x):
    def forward(self, x):
        return self.act(self.first(x) * self.act.negative_slope) * x

    twins = Twins(module_of(forward, first=nn.Linear(8, 8), act=nn.LeakyReLU(0.1))).check(x)
    twins.plain.act.negative_slope = twins.patched.act.negative_slope = 0.5
    assert twins.check(x).fused


@pytest.mark.slow
def test_a_number_that_changes_at_every_step_stays_fused(x):
    twins = Twins(module_of(lambda self, x: F.silu(x * self.scale) * x, scale=0.0))
    for step in range(80):
        twins.plain.scale = twins.patched.scale = step / 80
        twins.check(x)
    assert bytes_kept(twins.patched, x.requires_grad_()) == x.nbytes
    assert not twins.left


def test_replaced_parameters_and_types_are_followed(x):
    twins = Twins(module_of(lambda self, x: F.silu(x) * self.weight, weight=nn.Parameter(torch.randn(8)))).check(x)
    for weight in (torch.randn(4, 1), torch.tensor(2.0), torch.randn(8).double()):
        twins.plain.weight = twins.patched.weight = nn.Parameter(weight)
        twins.check(x).check(x[:, None, None, :]).check(x[:0, None])


def test_arguments_that_are_none_or_named(x):
    def forward(self, x, residual=None, *, scale=None, **others):
        if residual is not None:
            x = x * residual
        if scale is None:
            scale = others.get("fallback", 2)
        return F.silu(x) * scale

    twins = Twins(module_of(forward)).check(x).check(x, None).check(x, x.flip(0)).check(x, residual=x.flip(0))
    twins.check(x, scale=3.0).check(x, scale=x).check(x, fallback=5).check(x)
    assert {"silu(x) * 2", "silu(x * y) * 2", "silu(x) * 3", "silu(x) * y"} <= set(twins.fused)
    with pytest.raises(TypeError, match="missing 1 required positional argument"):
        twins.patched()


def test_one_tensor_given_twice_and_then_two(x):
    twins = Twins(module_of(lambda self, a, b: F.silu(a) * b))
    assert_close(twins.patched(x, x), F.silu(x) * x)
    assert_close(twins.patched(x, x + 1), F.silu(x) * (x + 1))


def test_a_cast_that_depends_on_a_weight_is_kept(x):
    def forward(self, x):
        x = F.silu(self.first(x)) * x
        if isinstance(self.w.weight, Tensor) and x.dtype != self.w.weight.dtype:
            x = x.to(self.w.weight.dtype)
        return self.w(x)

    twins = Twins(module_of(forward, first=nn.Linear(8, 8), w=nn.Linear(8, 8))).check(x)
    for model in twins:
        model.w.double()
    assert twins.check(x).patched(x).dtype == torch.float64
    assert twins.fused == ["silu(x) * y", "float64(silu(x) * y)"]


def test_branches_on_data_and_checks_of_shapes(x):
    def forward(self, x):
        if x.shape[-1] != 8:
            raise ValueError(f"expected 8 features, not {x.shape[-1]}")
        x = self.norm(x)
        return F.silu(x) * x if x.sum() > 0 else F.gelu(x) * x

    twins = Twins(module_of(forward, norm=nn.PReLU())).check(x.abs()).check(-x.abs())
    assert twins.fused == ["silu(x) * x", "gelu_erf(x) * x"]
    with pytest.raises(ValueError, match="expected 8 features, not 3"):
        twins.patched(x[:, :3])


def test_values_that_are_not_tensors_behave_as_ever(x):
    twins = Twins(module_of(lambda self, a, b: self.child(a) * 2 + b, child=nn.Identity()))
    assert twins.patched([1], [2]) == [1, 1, 2]
    assert twins.patched(3, 4) == 10
    for odd in (x.to(torch.complex64), x.to_sparse(), x.long(), x[0, 0]):
        assert_close(twins.patched(odd, odd), twins.plain(odd, odd))
    with pytest.raises(RuntimeError, match=r"size|broadcast"):
        twins.patched(x, x[:, :3])


# Hooks


@pytest.mark.slow
@pytest.mark.parametrize("when", ["before", "after", "after a call"])
@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
@pytest.mark.parametrize("everywhere", [False, True])
def test_hooks_on_an_inlined_child_fire(x, when, kind, everywhere):
    model, seen = Gated(), []
    if when != "before":
        nv.patch(model)
    if when == "after a call":
        model(x)
    register = getattr(
        *((nn.modules.module, f"register_module_{kind}_hook") if everywhere else (model.act, f"register_{kind}_hook"))
    )
    with register(lambda module, *_: seen.append(module)):
        nv.patch(model)
        outcome(model, x)
    if everywhere:  # torch remembers which kind of backward hook it was given
        nn.modules.module._global_is_full_backward_hook = None
    outcome(model, x)
    assert seen.count(model.act) == 1


def test_what_a_hook_changes_in_the_middle_of_a_call_is_seen(x):
    def forward(self, x):
        y = self.first(x)
        return F.silu(y) * self.seen * (self.scale if self.flag else 1)

    def hook(model, _, inputs, output):
        model.seen, model.scale, model.flag = output.detach(), model.scale + 1, not model.flag

    twins = Twins(module_of(forward, first=nn.Linear(8, 8), seen=None, scale=1.0, flag=False))
    for model in twins:
        model.first.register_forward_hook(functools.partial(hook, model))
    assert twins.check(x).check(x).fused


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        x.detach().numpy()[...] *= 2
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


class Quantised(nn.Linear):
    def forward(self, x):
        with torch.no_grad():
            weight = (self.weight * 16).round() / 16
        return Doubled.apply(F.linear(x, weight, self.bias))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", ["hooked", "quantised"])
def test_a_run_waits_for_a_layer_that_cannot_reach_its_inputs(mode, kind):
    model, x = Gated(), torch.randn(2, 3, 8)
    if kind == "hooked":
        for layer in (model.gate, model.up):
            layer.register_forward_hook(lambda *_: None)
    else:
        model.gate, model.up = Quantised(8, 16), Quantised(8, 16)
    twins = Twins(model)
    with mode():
        assert_close(twins.patched(x), twins.plain(x))
    assert twins.fused == ["silu(x) * y"]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("alias", [lambda t: t, Tensor.detach, Tensor.numpy, Tensor.flatten, lambda t: t.data])
def test_a_run_does_not_wait_for_a_layer_that_can(mode, alias):
    twins, x, seen = Twins(Gated()), torch.randn(2, 3, 8), []
    for model in twins:
        model.gate.register_forward_hook(lambda _, inputs, output: seen.append(alias(output)))
        model.up.register_forward_hook(lambda *_: operator.setitem(seen[-1], ..., 0))
    with mode():
        assert_close(twins.patched(x), twins.plain(x))


def test_a_run_does_not_wait_for_a_layer_that_is_given_a_part_of_it(x):
    def forward(self, x):
        hidden = self.first(x) * 2
        return (hidden + 1) * 3 + self.writer(hidden.view(-1)).view(4, 8)

    twins = Twins(module_of(forward, first=nn.Linear(8, 8), writer=module_of(lambda self, x: Doubled.apply(x))))
    with torch.no_grad():
        assert_close(twins.patched(x), twins.plain(x))


def test_a_forward_set_on_an_instance_is_respected(x):
    twins = Twins(Gated()).check(x)
    for model in twins:
        model.act.forward = torch.tanh
    twins.check(x)
    model = QuickGELU()
    model.forward = torch.tanh
    nv.patch(model)
    assert torch.equal(model(x), x.tanh())
    nv.unpatch(model)
    assert model.forward is torch.tanh


# In-place operations and aliases


def used_again(self, x):
    y = x * 2
    return self.relu(y) + y


def through_a_view(self, x):
    y = x * 2
    self.relu(y.view(-1))
    return F.silu(y) * y


def through_a_cast(self, x):
    y = x * 2
    self.relu(y.float())
    return F.silu(y) * y


def read_before_the_write(self, x):
    y = x * 2 + 1
    x += 1
    return F.silu(y) * x


def changed_after_use(self, x):
    y = torch.sigmoid(x * 2) + 1
    x.mul_(2)
    return y, x


def written_by_a_layer(self, x):
    return (x * 2 + 1) * self.writer(x), F.silu(x) * x


def written_by_a_layer_through_an_alias(self, x):
    return (self.alias(x) * 2 + 1) * self.writer(x)


def a_buffer_that_a_layer_updates(self, x):
    return (self.norm.running_mean[:] * 2 + 1) * self.norm(x)


@pytest.mark.slow
@pytest.mark.parametrize(
    "forward",
    [
        used_again,
        through_a_view,
        through_a_cast,
        read_before_the_write,
        changed_after_use,
        written_by_a_layer,
        written_by_a_layer_through_an_alias,
        a_buffer_that_a_layer_updates,
        lambda self, x: self.relu(x) * F.silu(x),
        lambda self, x: F.relu6(x[1:], inplace=True).sum() + x,
    ],
)
def test_writes_are_seen_where_they_were(device, x, forward):
    writer = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(8, 8))
    model = module_of(forward, relu=nn.ReLU(inplace=True), writer=writer, alias=nn.Flatten(), norm=nn.BatchNorm1d(8))
    Twins(model.to(device)).check(x.to(device))


def chain(self, x):
    """Torch keeps the results of its steps, and a fused run the input."""
    return torch.tanh(x * 2).sigmoid().exp() + 1


@pytest.mark.parametrize("hooks", [contextlib.nullcontext, torch.autograd.graph.save_on_cpu])
def test_the_caller_may_change_what_torch_would_not_have_kept(x, hooks):
    twins, gradients = Twins(module_of(chain)), []
    for model in twins:
        hidden = x.requires_grad_().clone()
        with hooks():
            hidden += model(hidden)
        gradients.append(torch.autograd.grad(hidden.square().sum(), x))
    assert_close(*gradients)
    assert twins.fused


WRITES = [
    lambda h: h.mul_(2),
    lambda h: operator.iadd(h, 1),
    lambda h: h[1:].zero_(),
    lambda h: h.data.neg_(),
    lambda h: F.relu(h, inplace=True),
    lambda h: torch.add(h.detach(), 1, out=h.detach()),
    Doubled.apply,
]


@pytest.mark.slow
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("how", ["pending", "kept", "kept under hooks", "checkpointed", "returned"])
def test_the_model_may_change_what_torch_would_not_have_kept(x, write, how):
    def inner(self, x):
        hidden = self.first(x)
        y = chain(self, hidden)
        if how != "pending":
            y = self.second(y)
        if how != "returned":
            write(hidden)
        return self.second(y), hidden

    def forward(self, x):
        with torch.autograd.graph.save_on_cpu() if how == "kept under hooks" else contextlib.nullcontext():
            return checkpoint(self.inner, x, use_reentrant=False) if how == "checkpointed" else self.inner(x)

    twins = Twins(module_of(forward, inner=module_of(inner, first=nn.Linear(8, 8), second=nn.Linear(8, 8))))
    gradients = []
    for model in twins:
        y, hidden = model(x)
        if how == "returned":
            write(hidden)
        gradients.append(torch.autograd.grad(y.sum() + hidden.sum(), [*model.parameters()]))
    assert_close(*gradients)
    assert twins.all_fused


def test_a_stored_tensor_may_be_changed_after_forward(x):
    def forward(self, x):
        self.hidden = self.first(x)
        return chain(self, self.hidden)

    twins = Twins(module_of(forward, first=nn.Linear(8, 8)))
    for model in twins:
        with torch.autograd.graph.save_on_cpu():
            y = model(x)
        model.hidden.mul_(2)
        y.sum().backward()
    assert_close(*(model.first.weight.grad for model in twins))
    assert twins.fused


@pytest.mark.parametrize("change", [lambda bias: bias.detach().add_(1), lambda bias: bias.untyped_storage().resize_(0)])
@pytest.mark.parametrize("shape", [(8,), (1, 8)])
def test_no_parameter_is_kept_that_torch_does_not_keep(device, x, change, shape):
    def forward(self, x):
        return self.act(x @ self.matrix + self.bias.view(shape))

    parts = {"matrix": nn.Parameter(torch.randn(8, 8)), "bias": nn.Parameter(torch.randn(8))}
    twins, gradients = Twins(module_of(forward, act=QuickGELU(), **parts).to(device)), []
    for model in twins:
        y = model(x.to(device))
        change(model.bias)
        gradients.append(torch.autograd.grad(y.sum(), model.matrix))
    assert_close(*gradients)
    assert "+" in twins.fused[0]


def test_an_input_may_be_changed_whether_or_not_it_was_dense():
    twins = Twins(module_of(lambda self, x: (x.contiguous() * 2).tanh().exp()))
    for layout in (Tensor.t, Tensor.contiguous):
        leaf, gradients = torch.randn(8, 8, requires_grad=True), []
        for model in twins:
            y = model(given := layout(leaf.clone()))
            given.zero_()
            gradients.append(torch.autograd.grad(y.sum(), leaf))
        assert_close(*gradients)
    assert twins.fused


def test_a_run_reaches_into_a_child(x):
    twins = Twins(nn.Sequential(nn.Linear(8, 8), nn.SiLU(), module_of(lambda self, x: F.relu(x).square()))).check(x)
    assert twins.report.fused == {"": ["relu(silu(x)) ** 2"]}


def test_results_that_were_aliases_still_are(x):
    model = module_of(lambda self, x: self.drop(x.float()).to(x.dtype), drop=nn.Dropout()).eval()
    relu6 = nn.ReLU6(inplace=True)
    nv.patch(nn.ModuleList([model, relu6]))
    assert model(x) is x
    assert relu6(x) is x
    with pytest.raises(RuntimeError, match="leaf Variable"):
        relu6(x.requires_grad_())


STEPS = {
    "add": "c = a + b",
    "mul": "c = a * b",
    "scale": "c = a * 0.5 - 0.1",
    "silu": "c = F.silu(a)",
    "tanh": "c = a.tanh()",
    "softmax": "c = a.softmax(-1)",
    "same": "c = a.double()",
    "name": "c = a",
    "detach": "c = a.detach()",
    "view": "c = a[:]",
    "transpose": "c = a.t()",
    "roll": "c = torch.cat([a[:, 1:], b[:, :1]], -1)",
    "split": "c = torch.cat(a.split(2, 1)[::-1], 1)",
    "pair": "c, b = b, a * 2",
    "mean": "c = a - b.mean(0)",
    "centre": "c = a - b.mean(-1)[:, None]",
    "add_": "c = a.add_(b * 1)",
    "+=": "a += 1",
    "part": "a[:, :1] *= 2",
    "clip_": "c = F.hardtanh(a, -0.3, 0.3, True)",
    "linear": "c = self.linear(a)",
    "alias": "c = self.alias(a)",
    "writer": "c = self.writer(a)",
    "loop": "for _ in range(2): c = c * a.sigmoid()",
    "branch": "c = a * 2 if b.sum() > 0 else c",
    "no_grad": "with torch.no_grad(): c = a * b + 1",
    "spread": "c = (lambda *rest, **named: rest[1].mul_(rest[0]))(*(a, b * 2), **{})",
    "stored": "self.seen.append(a)",
}
variables = st.sampled_from("wxyz")


@pytest.mark.slow
@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from(list(STEPS)), variables, variables, variables), min_size=3, max_size=10))
def test_random_forwards_with_writes_and_aliases(steps):
    """The first line is always fused. Stored values must get torch's gradients too."""
    lines = [re.sub(r"\b[abc]\b", lambda m: names["abc".index(m[0])], STEPS[step]) for step, *names in steps]  # noqa: B023
    lines = ["w = z = self.linear(F.silu(x * 1.5) * 3)", *lines, "return w * 2 + x, z"]
    forward = defined("def forward(self, x, y):\n" + "".join(f"    {line}\n" for line in lines))
    torch.manual_seed(0)
    writer = nn.Sequential(nn.LeakyReLU(0.5, inplace=True), nn.Linear(3, 3))
    twins = Twins(module_of(forward, linear=nn.Linear(3, 3), alias=nn.Flatten(), writer=writer, seen=[]).double())
    x, y = torch.randn(2, 3, 3, dtype=torch.float64)

    def stored_gradients(model):
        model.seen.clear()
        loss = sum(each.square().sum() for each in model(*(each.clone().requires_grad_() * 1 for each in (x, y))))
        wanted = [each for each in model.seen if each.requires_grad]
        return model.seen, wanted and loss.requires_grad and torch.autograd.grad(loss, wanted, materialize_grads=True)

    try:
        outcome(twins.plain, x, y)
        expected = stored_gradients(twins.plain)
    except RuntimeError:  # it overwrites something that torch keeps
        assume(False)
    assert_close(stored_gradients(twins.patched), expected)
    assert "silu(x * 1.5) * 3" in twins.check(x, y).fused
    assert "runs as it is" not in twins.left


# Rounding and memory


def test_sums_products_and_casts_give_torchs_own_bits(device):
    def forward(self, x, scale, shift):
        step = scale.abs() / 7 + 1
        return x * (1 + scale) + shift, ((x / step).round().clamp(-8, 7) * step).float()

    twins = Twins(module_of(forward))
    inputs = [torch.randn(16, 64, dtype=torch.bfloat16, device=device, requires_grad=True) for _ in range(3)]
    for mode in (torch.no_grad, torch.enable_grad):
        with mode():
            assert_close(twins.patched(*inputs), twins.plain(*inputs), rtol=0, atol=0)
    assert "(x * (1 + y)) + z" in twins.fused


CLOSE_CALLS = [
    lambda self, a, b, c: torch.tanh(a + b + c),
    lambda self, a, b, c: F.gelu(a + b) * (b + c),
    lambda self, a, b, c: F.silu(a * b) * c.exp(),
    lambda self, a, b, c: (a * torch.sigmoid(b + c)).erf(),
    lambda self, a, b, c: F.layer_norm(a + b, (1024,)) * (1 + c[:1]),
    lambda self, a, b, c: (a * 0.3 + b).softmax(-1) * c,
    lambda self, a, b, c: F.dropout(torch.sigmoid(a + b + c)) * F.dropout(a),
    lambda self, a, b, c: F.relu(a + b) * c,
    lambda self, a, b, c: F.gelu(a[:, :256] * 2),
]


@pytest.mark.slow
@pytest.mark.parametrize("forward", CLOSE_CALLS)
def test_whatever_needs_a_gradient_the_bits_are_the_same_and_no_more_is_kept(forward):
    twins, inputs = Twins(module_of(forward)), torch.randn(3, 4, 1024)
    torch.manual_seed(1)
    with torch.no_grad():
        expected = twins.patched(*inputs)
    for needs in itertools.product([False, True], repeat=3):
        leaves = [each.clone().requires_grad_(needed) for each, needed in zip(inputs, needs, strict=True)]
        torch.manual_seed(1)
        assert torch.equal(twins.patched(*leaves), expected)
        assert bytes_kept(twins.patched, *leaves) <= bytes_kept(twins.plain, *leaves)


OF_TORCH = """exp exp2 expm1 reciprocal relu rsqrt sigmoid sqrt tan tanh abs acos acosh asin asinh atan atanh cos cosh
    erf erfc log log10 log1p log2 logit sin sinh square neg floor sign"""
OF_F = """celu elu gelu hardswish hardshrink hardsigmoid leaky_relu logsigmoid mish selu silu softplus softshrink
    softsign relu6 tanhshrink"""
OF_ROWS = "softmax log_softmax logsumexp amax amin var std norm mean"
UNARY = [
    *(getattr(torch, name) for name in OF_TORCH.split()),
    *(getattr(F, name) for name in OF_F.split()),
    *(functools.partial(getattr(torch, name), dim=-1) for name in OF_ROWS.split()),
    lambda x: x.clamp(0, 1),
    lambda x: F.layer_norm(x, (8,)),
    lambda x: F.elu_(x * 1),
    lambda x: x / (x + 1),
    lambda x: x.masked_fill(x > 0, 0),
]


@pytest.mark.slow
@pytest.mark.parametrize("function", UNARY)
def test_a_gain_is_never_overstated(x, function):
    """The table of what torch keeps is checked against torch."""
    twins = Twins(module_of(lambda self, x: function(F.silu(x)) * 2))
    before, after = (bytes_kept(model, x.requires_grad_()) for model in twins)
    assert twins.fused
    assert 0 <= sum(run.bytes_kept for run in twins.report.runs) <= before - after


@pytest.mark.slow
def test_a_sum_in_a_loop_holds_few_of_its_terms(x):
    def forward(self, x):
        total = 0
        for _ in range(20):
            total += x.flip(0) * 2
        return total

    def chained(self, x):
        for _ in range(300):
            x = x.sin() * 1.01
        return x

    fused = Twins(module_of(forward)).check(x).fused
    assert 3 <= max(each.count("* 2") for each in fused) <= 5
    assert Twins(module_of(chained)).check(x).fused


def test_decoding_is_left_to_torch():
    twins, state = Twins(Gated().eval()), torch.randn(2, 1, 8)
    assert "decoding" in twins.check(state).left
    assert not twins.fused
    assert twins.check(state.expand(2, 2, 8)).fused
    assert Twins(Gated()).check(state).fused


# Side effects


def test_other_side_effects_happen_once_a_call_and_in_order(x):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.log, self.cache, self.count, self.random = [], {}, 0, random.Random(0)
            self.register_buffer("steps", torch.zeros(()))

        def bump(self):
            self.count += 1

        @property
        def ticket(self):
            self.log.append("ticket")
            return len(self.log)

        def forward(self, x):
            self.steps.add_(1)
            self.log.append(self.count)
            self.bump()
            self.cache["last"] = x.detach()
            scale = self.count + self.ticket + self.random.random()
            return F.silu(x * scale) * torch.rand_like(x) * self.steps

    twins = Twins(Model()).check(x).check(x)
    assert twins.fused
    assert twins.patched.log == twins.plain.log == [0, "ticket", 1, "ticket", 2, "ticket", 3, "ticket"]
    assert_close(twins.patched.cache["last"], x)


def test_what_a_child_leaves_on_itself_is_read_after_its_call(x):
    def route(self, x):
        self.penalty, self.calls = x.square().mean(), self.calls + 1
        return x

    def forward(self, x):
        return F.silu(self.router(x)) * self.router.penalty * self.router.calls

    assert Twins(module_of(forward, router=module_of(route, penalty=None, calls=0))).check(x).check(x + 1).fused


def test_tensors_are_freed_as_early_as_ever(x):
    seen, alive = [], []

    def hook(_, inputs, output):
        alive.append(sum(each() is not None for each in seen))
        seen.append(weakref.ref(output))

    model = nn.Sequential(*[layer for _ in range(4) for layer in (nn.Linear(8, 8), nn.SiLU(), nn.Tanh())])
    for linear in model[::3]:
        linear.register_forward_hook(hook)
    report = nv.patch(model)
    gc.disable()
    try:
        with torch.no_grad():
            x = x.clone()
            model(x)
        given, x = weakref.ref(x), None
        assert given() is None
    finally:
        gc.enable()
    assert report.fused
    assert alive == [0, 0, 0, 0]
