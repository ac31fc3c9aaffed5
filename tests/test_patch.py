"""What `nv.patch` fuses and leaves, and that a patched forward follows everything that the original would."""

import copy
import functools
import gc
import math
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import Tensor, nn
from torch.testing import assert_close

import torch_nvops as nv

from .memory import bytes_kept

SCALE, CALLS = 2.0, 0


class QuickGELU(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(1.702 * x)


class Gated(nn.Module):
    def __init__(self, p=0.0):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(8, 16), nn.Linear(8, 16), nn.Linear(16, 8)
        self.act, self.drop = nn.SiLU(), nn.Dropout(p)

    def forward(self, x):
        return self.down(self.drop(self.act(self.gate(x)) * self.up(x)))


def module_of(forward, **attributes):
    module = type("Custom", (nn.Module,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def outcome(model, *args, **kwargs):
    """The results, the arguments afterwards, and all gradients."""
    leaves = [a.detach().requires_grad_() if isinstance(a, Tensor) and a.is_floating_point() else a for a in args]
    inputs = [leaf.clone() if isinstance(leaf, Tensor) else copy.copy(leaf) for leaf in leaves]
    torch.manual_seed(1)
    result = model(*inputs, **kwargs)
    outputs = [t for t in (result if isinstance(result, tuple) else [result]) if isinstance(t, Tensor)]
    loss = sum((t * torch.linspace(1, 2, t.numel(), device=t.device).view(t.shape)).sum() for t in outputs)
    wanted = [t for t in (*leaves, *model.parameters()) if isinstance(t, Tensor) and t.requires_grad]
    return result, inputs, torch.autograd.grad(loss, wanted, allow_unused=True, materialize_grads=True)


class Twins:
    """A model and a patched copy."""

    def __init__(self, model):
        self.plain, self.patched = model, copy.deepcopy(model)
        self.report = nv.patch(self.patched)

    def __iter__(self):
        return iter((self.plain, self.patched))

    def check(self, *args, **kwargs):
        for _ in range(2):  # the call that traces, and one that does not
            expected = outcome(self.plain, *args, **kwargs)
            assert_close(outcome(self.patched, *args, **kwargs), expected, rtol=1e-5, atol=1e-5)
        return self

    @property
    def fused(self):
        return self.report.fused.get("", [])

    @property
    def left(self):
        return "\n".join(self.report.left.get("", []))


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
    "gelu_tanh(x) * y": lambda self, x: self.gelu(x[:, :4]) * x[:, 4:],
    "silu(x) * y": lambda self, x: F.silu(F.linear(x, self.matrix)) * (x @ self.matrix),
    "gelu_erf(x + y)": lambda self, x: F.gelu(self.linear(x) + self.bias),
    "z * (y * rsqrt(x + 1e-06))": lambda self, x: self.bias * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)),
    "(tanh(x / 2.82843) * x) + 1": lambda self, x: (x / math.sqrt(x.shape[-1])).tanh().mul(x).add_(1),
    "elu(x, 0.5) * x": lambda self, x: nv.elu(x, 0.5) * x,
    "clip(x, 0, 6)": lambda self, x: F.relu6(x * 1 @ self.matrix),
}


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

    assert Twins(Model()).check(x).fused == ["gelu_tanh(x) * y"]


def test_a_sequential_is_fused_across_its_children(x):
    twins = Twins(nn.Sequential(nn.Linear(8, 8), nn.SiLU(), nn.Tanh(), nn.Linear(8, 8))).check(x)
    assert twins.fused == ["tanh(silu(x))"]
    for model in twins:
        model.insert(2, nn.Softsign())
    assert "tanh(softsign(silu(x)))" in twins.check(x).fused


@pytest.mark.parametrize("inplace", [False, True])
def test_relu6_alone_keeps_a_bit_and_relu_is_left(device, inplace):
    x = torch.randn(8, 64, device=device, requires_grad=True) * 5
    relu6, relu = Twins(nn.ReLU6(inplace)).check(x), Twins(nn.ReLU(inplace))
    assert bytes_kept(relu6.patched, x.clone()) == x.numel() // 8
    assert type(relu.patched) is nn.ReLU
    assert "no less" in relu.left


def test_a_run_is_left_if_backward_would_keep_more(x):
    """The next layer keeps the ReLU's result anyway, so even one bit more is a loss."""
    twins = Twins(module_of(lambda self, x, y: self.next(F.relu(x + y)), next=nn.Linear(8, 8))).check(x, x.flip(0))
    assert (twins.fused, twins.left) == ([], "add, relu: backward would keep more")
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
def test_the_rest_of_a_declined_run_is_fused(x, forward):
    twins = Twins(module_of(forward)).check(x)
    assert twins.left
    assert any("silu" in expression for expression in twins.fused)


def test_the_report_is_live(x):
    model = nn.Sequential(Gated(), Gated(), nn.ReLU())
    report = nv.patch(model)
    assert (report.pending, report.fused) == ({"0": ["silu, mul"], "1": ["silu, mul"]}, {})
    assert "Pending until the first call:\n  Gated: 0 and 1 more\n      silu, mul" in str(report)
    model(x)
    assert not report.pending
    assert "Fused:\n  Gated: 0 and 1 more\n      silu(x) * y\nLeft:" in str(report)
    assert "ReLU: 2\n      relu: alone, and backward would keep no less" in str(report)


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


def test_a_number_that_changes_at_every_step_stays_fused(x):
    twins = Twins(module_of(lambda self, x: F.silu(x * self.scale) * x, scale=0.0))
    for step in range(80):
        twins.plain.scale = twins.patched.scale = step / 80
        twins.check(x)
    assert bytes_kept(twins.patched, x.requires_grad_()) == x.nbytes
    assert not twins.left


def test_endless_variety_ends_in_the_original(x):
    twins = Twins(module_of(lambda self, x, tag="": F.silu(x) * x * len(tag)))
    for length in range(20):
        twins.check(x, tag="a" * length)
    assert "more than 16 forms" in twins.left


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
    assert twins.fused == ["silu(x) * y"]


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


def test_a_forward_set_on_an_instance_is_respected(x):
    twins = Twins(Gated()).check(x)
    for model in twins:
        model.act.forward = torch.tanh
    twins.check(x)
    model = QuickGELU()
    model.forward = torch.tanh
    assert nv.patch(model).left == {"": ["its forward is set on the instance"]}
    assert type(model) is QuickGELU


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


def test_the_caller_may_change_what_torch_would_not_have_kept(x):
    model = module_of(lambda self, x: torch.tanh(x * 2).sigmoid() + 1)
    report = nv.patch(model)
    hidden = x.requires_grad_().clone()
    hidden += model(hidden)
    (grad,) = torch.autograd.grad(hidden.sum(), x)
    assert_close(grad, torch.autograd.grad((x + torch.tanh(x * 2).sigmoid()).sum(), x)[0])
    assert "other code may change" in report.left[""][0]


def test_a_parent_fuses_what_its_child_alone_may_not(x):
    twins = Twins(nn.Sequential(nn.Linear(8, 8), module_of(lambda self, x: F.relu(x).square()))).check(x)
    assert twins.report.fused == {"": ["relu(x) ** 2"]}


def test_results_that_were_aliases_still_are(x):
    model = module_of(lambda self, x: self.drop(x.float()).to(x.dtype), drop=nn.Dropout()).eval()
    relu6 = nn.ReLU6(inplace=True)
    nv.patch(nn.ModuleList([model, relu6]))
    assert model(x) is x
    assert relu6(x) is x
    with pytest.raises(RuntimeError, match="leaf Variable"):
        relu6(x.requires_grad_())


STEPS = {
    "add": lambda self, a, b: a + b,
    "mul": lambda self, a, b: a * b,
    "scale": lambda self, a, b: a * 0.5 - 0.1,
    "silu": lambda self, a, b: F.silu(a),
    "tanh": lambda self, a, b: a.tanh(),
    "same": lambda self, a, b: a.double(),
    "detach": lambda self, a, b: a.detach(),
    "view": lambda self, a, b: a[:],
    "mean": lambda self, a, b: a - b.mean(0),
    "add_": lambda self, a, b: a.add_(b),
    "clip_": lambda self, a, b: F.hardtanh(a, -0.3, 0.3, True),
    "linear": lambda self, a, b: self.linear(a),
    "alias": lambda self, a, b: self.alias(a),
    "writer": lambda self, a, b: self.writer(a),
}


class Scripted(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.steps = tuple((a, b) for _, a, b in steps)
        for i, (name, _, _) in enumerate(steps):
            setattr(self, f"step{i}", STEPS[name])
        self.linear, self.alias = nn.Linear(3, 3), nn.Flatten()
        self.writer = nn.Sequential(nn.LeakyReLU(0.5, inplace=True), nn.Linear(3, 3))

    def forward(self, x, y):
        values = [x, y]
        for i, (a, b) in enumerate(self.steps):
            values.append(getattr(self, f"step{i}")(self, values[-1 - a % len(values)], values[-1 - b % len(values)]))
        return values[-1] * 2 + values[len(values) // 2] + x


@settings(max_examples=150)
@given(st.lists(st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 2), st.integers(0, 4)), min_size=2, max_size=8))
def test_random_forwards_with_writes_and_aliases(steps):
    torch.manual_seed(0)
    twins, (x, y) = Twins(Scripted(steps).double()), torch.randn(2, 2, 3, dtype=torch.float64)
    try:
        outcome(twins.plain, x, y)
    except RuntimeError:  # it overwrites something that torch keeps
        assume(False)
    assert twins.check(x, y).fused or twins.left


# Side effects


def counts(self, x):
    self.count += 1
    return F.silu(x) * self.count


def counts_globally(self, x):
    global CALLS
    CALLS += 1
    return F.silu(x) * x


def without_gradients(self, x):
    with torch.no_grad():
        scale = F.silu(x) * 2
    return scale * x


def catches(self, x):
    try:
        return F.silu(x) * x[:, :3]
    except RuntimeError:
        return x


def may_get_none(self, x):
    extra = self.nothing(x)
    return F.silu(x) * x if extra is None else x + extra


def shares_a_list(self, x):
    found = []
    self.collector(found, x)
    return F.silu(x) * len(found)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (counts, "writes the attribute count"),
        (counts_globally, "writes a global"),
        (without_gradients, "`with` block"),
        (catches, "`try`"),
        (may_get_none, "uses `is`"),
        (shares_a_list, "hands a list of its own"),
        (lambda self, x: F.silu(x) * x * len(x), "into a Python number"),
        (lambda self, x: sum(F.silu(row) * row for row in x), "loops over"),
        (lambda self, x: F.silu(x) * x if type(x) is Tensor else x, "uses `is`"),
        (lambda self, x: print(end="") or F.silu(x) * x, "calls print()"),
        (torch.enable_grad()(lambda self, x: F.silu(x) * x), "decorator"),
    ],
)
def test_what_cannot_be_traced_is_left_and_says_why(x, forward, reason):
    children = {
        "nothing": module_of(lambda self, x: x.__dict__.get("no")),
        "collector": module_of(lambda self, to, x: to.append(x)),
    }
    twins = Twins(module_of(forward, count=0, **children)).check(x)
    assert reason in twins.left
    assert type(twins.patched) is type(twins.plain)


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
