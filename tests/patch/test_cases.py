"""A patched model is the plain model: small programs of each kind that a patch can get wrong, silently or not.

Each test runs one program on a model and on its patched copy. The plain model is the oracle.
"""

import collections
import contextlib
import copy
import ctypes
import enum
import gc
import io
import pdb
import sys
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import torch_nvops as nv

from ..support.programs import (
    assert_same,
    block,
    each_of,
    expressions_in,
    loss_of,
    sample,
    train,
    with_and_without_recompute,
)
from ..support.twins import module_of

aten = torch.ops.aten


def gated(self, x):
    return self.c(F.silu(self.a(x)) * self.b(x))


# A checkpoint's two passes


def checkpointed(model, **options):
    return train(model, partial(checkpoint, model, **{"use_reentrant": False} | options))


def sets_a_number(self, x):
    h = self.b(x) * x
    if self.kept is None:
        self.kept = 0.25
    return F.silu(self.c(h * self.kept)) * x


def caches_a_table(self, x):
    h = torch.tanh(self.a(x)) * x
    if self.kept is None:
        self.kept = torch.arange(8.0, dtype=x.dtype).sin() + 2
    return self.c(torch.sigmoid(h * self.kept) * self.b(x))


def logs_once(self, x):
    h = torch.sigmoid(self.a(x)) * self.b(x)
    if self.kept is None:
        self.kept = h.detach().abs().max().item()
    return self.c(torch.tanh(h) * x)


def keeps_its_first_activation(self, x):
    h = x * torch.sigmoid(self.a(x))
    g = h * self.w
    if self.kept is None:
        self.kept = h
    return self.c(g * self.b(x) + h)


def skips_a_check_at_first(self, x):
    h = F.gelu(self.a(x)) * x
    if self.kept and not h.detach().isfinite().all():
        raise FloatingPointError
    self.kept = True
    return self.c(h * self.b(x))


@pytest.mark.slow
@with_and_without_recompute
@pytest.mark.parametrize("use_reentrant", [False, True])
@each_of("forward", sets_a_number, caches_a_table, logs_once, keeps_its_first_activation, skips_a_check_at_first)
def test_a_branch_that_only_one_pass_of_a_checkpoint_takes(forward, use_reentrant, recompute):
    assert assert_same(block(forward), partial(checkpointed, use_reentrant=use_reentrant), recompute).fused


def test_nested_checkpoints_with_such_a_branch():
    def forward(self, x):
        return checkpoint(self.inner, torch.tanh(self.a(x)) * x, use_reentrant=False) * self.b(x)

    assert assert_same(block(forward, inner=block(sets_a_number)), checkpointed).fused


def test_two_backward_passes_through_such_a_checkpoint():
    def program(model):
        y = checkpoint(model, sample(), use_reentrant=False)
        loss_of(y).backward(retain_graph=True)
        y.square().sum().backward()

    assert assert_same(block(sets_a_number), program).fused


def test_references_do_not_decide_how_a_checkpoint_is_cut():
    model = module_of(lambda self, x: (1 - x.cumprod(0)) * self.child(x), child=nn.Identity())
    model.child.register_forward_hook(lambda *_: None)
    nv.patch(model)
    x = torch.tensor([2.0, 3.0], requires_grad=True)
    checkpoint(model, x, use_reentrant=False).sum().backward()
    assert x.grad.tolist() == [-12, -11]


def test_references_do_not_decide_what_is_fused():
    def fused_with(hook):
        model = block(gated)
        model.a.register_forward_hook(hook)
        report = nv.patch(model)
        train(model)
        return report.fused

    held = []
    assert fused_with(lambda module, args, result: held.append(result)) == fused_with(lambda *_: None)


class PassThrough(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def debugger():
    """Like a debugger, it looks at the variables of each frame."""

    def trace(frame, event, argument):
        seen.append(dict(frame.f_locals))
        return trace

    seen, before = [], sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)


def flop_counter():
    return FlopCounterMode(display=False)


def global_hook():
    return nn.modules.module.register_module_forward_hook(lambda *_: None)


def around_one_pass(watcher, which):
    """The contexts for forward and for backward."""
    return (watcher, contextlib.nullcontext) if which == "forward" else (contextlib.nullcontext, watcher)


@pytest.mark.parametrize("which", ["forward", "backward"])
@pytest.mark.parametrize("use_reentrant", [False, True])
@each_of("watcher", PassThrough, debugger, global_hook)
def test_a_recomputed_dropout_has_forwards_mask_whatever_watches_one_pass(watcher, use_reentrant, which):
    around_forward, around_backward = around_one_pass(watcher, which)
    nv.patch(model := nn.Sequential(nn.Dropout(0.5)))
    x = torch.ones(256, requires_grad=True)
    with around_forward():
        y = checkpoint(model, x, use_reentrant=use_reentrant)
    with around_backward():
        y.sum().backward()
    assert_close(x.grad, y.detach())


@pytest.mark.slow
@with_and_without_recompute
@pytest.mark.parametrize("which", ["forward", "backward"])
@each_of("watcher", PassThrough, debugger, global_hook, flop_counter)
def test_something_watches_only_one_pass_of_a_checkpoint(watcher, which, recompute):
    around_forward, around_backward = around_one_pass(watcher, which)

    def program(model):
        with around_forward():
            y = checkpoint(model, sample(requires_grad=False), use_reentrant=False)
        with around_backward():
            loss_of(y).backward()
        return y

    assert_same(nn.Sequential(block(gated), nn.Tanh(), nn.Sigmoid(), block(gated)), program, recompute)


def test_a_hook_is_added_before_a_checkpoint_is_recomputed():
    def forward(self, x):
        return self.c(self.act(self.a(x)) * self.b(x))

    def program(model):
        call = partial(checkpoint, model, use_reentrant=False)
        return train(model, call, lambda model: model.act.register_forward_hook(lambda *_: None))

    assert assert_same(block(forward, act=nn.SiLU()), program).fused


@with_and_without_recompute
@pytest.mark.parametrize("is_hooked", [False, True])
@pytest.mark.parametrize(
    "saved",
    [[aten.mm.default, aten.addmm.default], [aten.mul.Tensor], [aten.silu.default, aten.addmm.default]],
    ids=str,
)
def test_a_selective_checkpoint(saved, is_hooked, recompute):
    model = block(gated)
    if is_hooked:
        model.b.register_forward_hook(lambda *_: None)
    contexts = partial(create_selective_checkpoint_contexts, saved)
    assert_same(model, partial(checkpointed, context_fn=contexts), recompute)


def adds_to_a_loss(self, x):
    h = self.a(x)
    self.kept += h.square().mean()  # a number in forward, and a tensor in the recomputation
    return self.b(torch.tanh(h) * x)


def notes_a_mean_once(self, x):
    h = torch.tanh(self.a(x)) * x
    if type(self.kept) is int:
        self.kept = h.mean() + 1
    return self.b(h * 2)


@each_of("forward", adds_to_a_loss, notes_a_mean_once)
def test_last_steps_that_save_nothing_need_not_come_again(forward):
    def program(model):
        return train(model, lambda x: checkpoint(model, x, use_reentrant=False) + model.kept)

    assert expressions_in(assert_same(block(forward, kept=0), program))


def test_the_report_counts_nothing_as_kept_inside_a_checkpoint():
    assert assert_same(block(gated)).bytes_kept > 0
    assert assert_same(block(gated), checkpointed).bytes_kept == 0


def writes_through_an_alias(self, x):
    h = self.a(x) * x
    waiting = torch.tanh(h)
    h.detach().mul_(0.75)
    return self.c(waiting * self.b(x))


def writes_to_a_layers_result(self, x):
    h = self.a(x)
    waiting = torch.tanh(h)
    Writes(h).halve()
    return self.c(waiting * self.b(x))


def writes_to_a_sum(self, x):
    h = self.a(x) + x
    waiting = torch.sigmoid(h)
    Writes(h).halve()
    return self.c(waiting * self.b(x))


def activates_in_place(self, x):
    h = self.a(x)
    waiting = torch.tanh(h)
    h.relu_()
    return self.c(waiting * self.b(x)) * self.a(h)


def is_stored_only_in_the_second_pass(self, x):
    h = self.a(x)
    waiting = torch.tanh(h)
    if self.kept is not None:
        self.kept = h
    h.mul_(3)
    y = self.c(waiting * self.b(x)) * self.a(h)
    self.kept = True
    return y


def scales_in_place(self, x):
    h = self.a(x).cumsum(0)
    waiting = torch.sigmoid(h + 1)
    h *= 3
    return self.c(waiting * self.b(x)) * self.a(h)


@each_of(
    "forward",
    writes_through_an_alias,
    writes_to_a_layers_result,
    writes_to_a_sum,
    activates_in_place,
    scales_in_place,
    is_stored_only_in_the_second_pass,
)
def test_a_value_that_waits_is_not_recomputed_from_what_was_written_since(forward):
    assert expressions_in(assert_same(block(forward), checkpointed))


# Graphs that `detach` or a comparison cuts


def distils(student, teacher):
    return (student - (teacher / 0.04).detach()).square().mean()


def reads_data(student, teacher):
    return torch.tanh(student * (teacher * 2).data)


def compares(student, teacher):
    return torch.tanh(student) * (teacher > 0)


def selects(student, teacher):
    return torch.where(teacher.sigmoid() > 0.5, student * 2, student.exp())


def casts_to_integers(student, teacher):
    return torch.tanh(student + (teacher * 3).long())


def takes_only_a_shape(student, teacher):
    return torch.tanh(student * 2 + torch.ones_like(teacher))


def shifts_by_a_maximum(student, teacher):
    return (student - teacher.amax(-1, keepdim=True).detach()).exp()


each_cut = each_of(
    "cut", distils, reads_data, compares, selects, casts_to_integers, takes_only_a_shape, shifts_by_a_maximum
)


@each_cut
@with_and_without_recompute
def test_a_cut_branch_gets_no_gradient(cut, recompute):
    model = block(lambda self, x: cut(self.a(x), self.b(x)))
    assert_same(model, recompute=recompute)
    assert model.b.weight.grad is None


@each_cut
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_cut_branch_with_runs_of_its_own_gets_no_gradient(cut, dtype):
    """AdamW would decay a parameter whose gradient is zeros."""
    model = block(lambda self, x: cut(self.a(x), self.b(F.silu(self.c(x)) * x))).to(dtype)
    nv.patch(model)
    model(sample().to(dtype)).sum().backward()
    assert [layer.weight.grad is None for layer in (model.a, model.b, model.c)] == [False, True, True]


@pytest.mark.slow
@each_cut
@pytest.mark.parametrize("rounding", ["once", "torch"])
def test_a_cut_argument_of_a_fused_function_is_no_part_of_the_graph(device, cut, rounding):
    student, leaf = (torch.randn(16, 8, device=device, requires_grad=True) for _ in range(2))
    teacher = leaf.tanh()
    nv.fuse(cut, rounding=rounding)(student, teacher).sum().backward()
    assert student.grad is not None
    assert leaf.grad is None
    teacher.sum().backward()  # its graph has not been freed


@each_cut
def test_a_fused_result_of_cut_arguments_alone_needs_no_gradient(cut):
    assert not nv.fuse(cut)(sample(requires_grad=False), sample()).requires_grad


@each_cut
@pytest.mark.parametrize("order", [1, -1], ids=["actor first", "critic first"])
def test_an_actor_and_a_critic_each_have_their_own_backward(cut, order):
    def forward(self, x):
        value = self.b(self.c(x).tanh())
        return cut(self.a(x), value), (value - 1).square()

    def program(model):
        for loss in model(sample(requires_grad=False))[::order]:
            loss.sum().backward()

    assert_same(block(forward), program)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["patch", "fuse"])
def test_a_detached_state_frees_the_steps_before(how):
    def update(state, drive):
        return torch.tanh((0.9 * state).detach() + drive)

    step = nv.fuse(update) if how == "fuse" else update
    model = block(lambda self, x, state: step(state, self.a(x)))
    if how == "patch":
        nv.patch(model)
    state, inputs = torch.zeros(16, 8, dtype=torch.float64), []
    for _ in range(4):
        x = sample()
        inputs.append(weakref.ref(x))
        state = model(x, state)
        state.sum().backward()
    del x
    gc.collect()
    assert [each() is not None for each in inputs] == [False, False, False, True]


def test_a_result_that_the_loss_ignores_gives_no_gradient():
    def forward(self, x):
        shared = torch.sigmoid(self.a(x) * 2)
        return shared * self.b(x), shared * self.c(x) * self.w

    assert assert_same(block(forward), lambda model: loss_of(model(sample())[0]).backward()).fused


# Writes that autograd does not see


def through_data(tensor):
    tensor.data.round_()


def through_numpy(tensor):
    tensor.detach().numpy()[...] *= 0.5


def through_dlpack(tensor):
    torch.from_dlpack(tensor.detach()).mul_(0.5)


def through_a_pointer(tensor):
    ctypes.memset(tensor.data_ptr(), 0, tensor.nbytes // 2)


def by_assigning_data(tensor):
    tensor.data = tensor.data * 0.5


UNSEEN_WRITES = (through_data, through_numpy, through_dlpack, through_a_pointer, by_assigning_data)


@with_and_without_recompute
@each_of("write", *UNSEEN_WRITES)
def test_an_unseen_write_to_a_result(write, recompute):
    def forward(self, x):
        h = F.silu(self.a(x)) * self.b(x)
        write(h)
        return self.c(h)

    assert_same(block(forward), recompute=recompute)


@with_and_without_recompute
@each_of("write", *UNSEEN_WRITES)
def test_an_unseen_write_to_an_input_of_a_run(write, recompute):
    def forward(self, x):
        u = self.a(x)
        h = torch.sigmoid(u * 2) * self.b(x)
        y = self.c(h)
        write(u)
        return y + u

    assert_same(block(forward), recompute=recompute)


@each_of("write", *UNSEEN_WRITES)
def test_an_unseen_write_comes_after_the_steps_before_it(write):
    def forward(self, x):
        u = self.a(x)
        h = torch.tanh(u + 1) * 2
        write(u)
        return h + u

    assert_same(block(forward))


def scales_and_gates(self, x):
    return self.b(torch.sigmoid(self.a(x) * 2) * self.c(x))


def stores_its_input(self, x):
    self.kept = u = self.a(x)
    return self.b(torch.sigmoid(u * 2) * self.c(x))


def appends_its_input(self, x):
    u = self.a(x)
    y = self.b(torch.sigmoid(u * 2) * self.c(x))
    self.outside.append(u)
    return y


@with_and_without_recompute
@each_of("write", through_data, through_numpy, torch.Tensor.zero_)
@pytest.mark.parametrize("way_out", ["hook", "attribute", "list", "result"])
def test_a_write_before_backward_to_a_tensor_that_got_out(way_out, write, recompute):
    """Plain torch does not keep `a`'s result, so it may be overwritten."""

    def returns_its_input(self, x):
        u = self.a(x)
        return self.b(torch.sigmoid(u * 2) * self.c(x)), u

    def program(model):
        if way_out == "hook":
            model.a.register_forward_hook(lambda module, args, result: model.outside.append(result.detach()))
        y = model(sample())
        y, escaped = y if way_out == "result" else (y, model.kept if way_out == "attribute" else model.outside[0])
        write(escaped.detach())
        loss_of(y).backward()

    forwards = {"hook": scales_and_gates, "attribute": stores_its_input, "list": appends_its_input}
    assert_same(block(forwards.get(way_out, returns_its_input), outside=[]), program, recompute)


@with_and_without_recompute
def test_an_array_that_a_hook_took_is_scaled_before_backward(recompute):
    def program(model):
        arrays = []
        model.a.register_forward_hook(lambda module, args, result: arrays.append(result.detach().numpy()))
        return train(model, before_backward=lambda _: arrays[0].__imul__(3))

    assert_same(block(scales_and_gates), program, recompute)


@with_and_without_recompute
def test_a_parameter_that_torch_does_not_keep_is_clamped_before_backward(recompute):
    model = block(lambda self, x: self.b(torch.tanh(torch.sigmoid(self.a(x) + self.w)) * self.c(x)))
    assert_same(model, partial(train, before_backward=lambda model: model.w.data.clamp_(-0.5, 0.5)), recompute)


@with_and_without_recompute
def test_a_parameter_that_is_clamped_before_backward_gets_torchs_gradient(recompute):
    def program(model):
        model.a.requires_grad_(False)
        y = model(sample(requires_grad=False))
        model.w.data.clamp_(-0.5, 0.5)
        loss_of(y).backward()

    assert_same(block(lambda self, x: self.b(torch.sigmoid(self.a(x) * self.w))), program, recompute)


@with_and_without_recompute
def test_a_factor_that_torch_keeps_too_is_clamped_before_backward(recompute):
    """Torch's backward has the old sigmoid and the new factor."""
    model = block(lambda self, x: self.b(torch.sigmoid(self.a(x) * self.w)))
    program = partial(train, before_backward=lambda model: model.w.data.clamp_(-0.5, 0.5))
    assert assert_same(model, program, recompute).fused


@with_and_without_recompute
def test_an_argument_is_refilled_before_backward(recompute):
    """A data loader may reuse its buffer. Plain torch keeps only the sigmoid."""

    def program(model):
        array = sample(requires_grad=False).numpy()
        y = model(torch.from_numpy(array))
        array[...] = 0
        loss_of(y).backward()

    assert_same(block(lambda self, x: self.b(torch.tanh(torch.sigmoid(x + self.w)) * 2)), program, recompute)


class Writes:
    """Each of its special methods halves a tensor."""

    def __init__(self, tensor):
        self.tensor = tensor

    def halve(self, *_):
        self.tensor.mul_(0.5)
        return 1

    __len__ = __contains__ = __getitem__ = __index__ = halve
    attribute = property(halve)

    def __bool__(self):
        return bool(self.halve())

    def __getattr__(self, name):
        return self.halve()


@pytest.mark.parametrize("way", ["len", "in", "if", "getattr", "property", "getitem"])
def test_a_write_from_a_special_method(way):
    def forward(self, x):
        u = self.a(x)
        writes = Writes(u)
        h = torch.tanh(u + 1) * 2
        if way == "len":
            len(writes)
        elif way == "in":
            _ = 0 in writes
        elif way == "if":
            _ = 1 if writes else 0
        elif way == "getattr":
            _ = writes.missing
        elif way == "property":
            _ = writes.attribute
        else:
            _ = writes[0]
        return h + u

    assert expressions_in(assert_same(block(forward)))


class Doubling(enum.Enum):
    ONCE = 1

    def __mul__(self, tensor):
        return tensor.mul_(2)


class Term(Writes):
    __radd__ = __eq__ = Writes.halve


@pytest.mark.parametrize("way", ["sum", "in", "enum"])
def test_a_write_from_what_looks_like_plain_data(way):
    def forward(self, x):
        u = self.a(x)
        terms = [Term(u)]
        h = torch.tanh(u + 1) * 2
        if way == "sum":
            sum(terms)
        elif way == "in":
            _ = 0 in terms
        else:
            Doubling.ONCE * u
        return h + u

    assert expressions_in(assert_same(block(forward)))


def test_a_classs_own_test_of_its_instances_sees_the_tensor():
    class ByValue(type):
        def __instancecheck__(cls, tensor):
            return tensor.is_contiguous() and bool((tensor > 0).all())

    positive = ByValue("Positive", (), {})

    def forward(self, x):
        h = torch.sigmoid(self.a(x)) + 1
        return h * (2 if isinstance(h, (int, positive)) else 3)

    assert_same(block(forward))


# What torch does not keep may be overwritten, and walked twice


@with_and_without_recompute
def test_a_state_is_updated_in_place_by_several_calls(recompute):
    def forward(self, x):
        self.v += self.a(x)
        return torch.tanh(torch.sigmoid(self.v - 1) * 2)

    def program(model):
        model.v = torch.zeros(16, 8, dtype=torch.float64)
        sum(loss_of(model(sample() * step)) for step in range(3)).backward()
        return model.v

    assert_same(block(forward), program, recompute)


@with_and_without_recompute
def test_a_checkpoints_result_is_overwritten(recompute):
    def forward(self, x):
        h = checkpoint(self.inner, x, use_reentrant=False)
        g = torch.sigmoid(h * 2) * self.b(x)
        h += g
        return self.c(h)

    assert_same(block(forward, inner=block(lambda self, x: x + self.a(x))), recompute=recompute)


@with_and_without_recompute
def test_the_caller_overwrites_a_result(recompute):
    def program(model):
        y = model(sample())
        y += 1
        loss_of(y).backward()

    model = block(lambda self, x: self.a(x).softmax(-1) * 2 + x)
    assert_same(model, program, recompute)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: x + self.w + self.a.bias,
        lambda self, x: -(x + self.w).float().double() - self.a.bias,
        lambda self, x: torch.cat([x + self.w, x - self.a.bias], -1),
    ],
    ids=["sum", "casts", "cat"],
)
def test_two_backward_passes_through_steps_that_keep_nothing(forward):
    def program(model):
        x = sample()
        y = model(x)
        for _ in range(2):
            y.backward(torch.ones_like(y))
        return x.grad

    assert_same(block(forward), program)


@pytest.mark.parametrize("cut", [torch.Tensor.detach, lambda h: h > 0.3], ids=["detach", "comparison"])
def test_what_only_a_graph_that_is_cut_off_keeps_may_be_written(cut):
    def program(model):
        x = sample().clone()
        y = model(x)
        x.detach().mul_(0.5)
        loss_of(y).backward()

    assert_same(block(lambda self, x: cut(2 / (1.5 + x.square())) * self.w), program)


# Copies, hooks and streams


def clone_with_parameters(module, scale):
    """As libraries for meta-learning do."""
    twin = module.__new__(type(module))
    twin.__dict__ = module.__dict__.copy()
    twin._parameters = {name: each * scale for name, each in module._parameters.items()}
    twin._modules = {name: clone_with_parameters(child, scale) for name, child in module._modules.items()}
    return twin


def weighted(self, x):
    return self.c(F.silu(self.a(x)) * self.w)


@with_and_without_recompute
def test_a_twin_made_from_the_dict_uses_its_own_parameters(recompute):
    assert_same(nn.Sequential(block(weighted)), lambda model: train(clone_with_parameters(model, 3)), recompute)


def test_functional_call_uses_the_given_parameters():
    def program(model):
        tripled = {name: each * 3 for name, each in model.named_parameters()}
        return train(model, partial(torch.func.functional_call, model, tripled))

    assert assert_same(block(weighted), program).fused


def test_forwards_function_can_be_bound_to_another_instance():
    def program(model):
        other = clone_with_parameters(model, 3)
        return train(other, model.forward.__func__.__get__(other))

    assert_same(block(weighted), program)


def test_other_instances_of_the_class_do_not_notice():
    model = block(weighted)
    other = copy.deepcopy(model)
    report = nv.patch(model)
    train(other)
    assert vars(other).keys() == vars(block(weighted)).keys()
    assert not report.fused


@pytest.mark.filterwarnings("ignore:.*backward hook")
@pytest.mark.parametrize("register", ["register_backward_hook", "register_full_backward_hook"])
@pytest.mark.parametrize("is_child", [False, True])
def test_a_backward_hook_sees_torchs_gradients(register, is_child):
    def program(model):
        seen = []
        getattr(model[1] if is_child else model, register)(lambda module, *gradients: seen.append(gradients))
        train(model)
        return seen

    swish = module_of(lambda self, x: x * torch.sigmoid(x))
    assert_same(nn.Sequential(nn.Tanh(), swish, nn.Tanh()) if is_child else swish, program)


@pytest.mark.parametrize("form", ["with", "call"])
def test_a_launch_comes_before_a_streams_wait(launches, triton_device, form):
    """The wait stands for `wait_stream`: a function in C, which orders only the work that is already queued."""
    launched_before_the_wait = []
    wait = ctypes.CFUNCTYPE(None)(lambda: launched_before_the_wait.append(len(launches)))

    def side_stream():
        wait()
        return contextlib.nullcontext()

    def in_with(self, x):
        h = F.silu(self.a(x)) * self.b(x)
        with side_stream():
            return self.c(h)

    def after_call(self, x):
        h = F.silu(self.a(x)) * self.b(x)
        context = side_stream()
        with context:
            return self.c(h)

    nv.patch(model := block(in_with if form == "with" else after_call).to(triton_device))
    model(sample().to(triton_device))
    assert launched_before_the_wait == [len(launches)] == [1]


# Strides, and errors in their place


def channels_last(*shape):
    return sample(*shape).contiguous(memory_format=torch.channels_last)


STRIDED = {
    "logsigmoid": lambda x: F.logsigmoid(x * 2).view(2, -1),
    "rms_norm": lambda x: F.rms_norm(x * 2, (4,)).permute(0, 2, 3, 1).view(2, -1),
    "cat": lambda x: torch.cat([x * 2, x.sin()], -1).permute(0, 2, 3, 1).view(2, -1),
    "slice": lambda x: (x * 2 + 1)[..., :2],
    "transpose": lambda x: (x * 2 + 1).mT,
    "expansion": lambda x: (x[:, :1] * 2 + 1).expand(2, 3, 4, 4),
    "in place": lambda x: (x[:1, :, :1, :1] * 2).sigmoid_(),
    "size 1": lambda x: (x[:1].flatten(2).mT.contiguous().mT.reshape(1, 3, 4, 4) + x[:1]) / 1.0,
}


@pytest.mark.parametrize("name", STRIDED)
def test_results_have_torchs_strides(name):
    function = STRIDED[name]
    assert_same(block(lambda self, x: function(x)), lambda model: model(channels_last(2, 3, 4, 4)))


def test_a_first_stride_chooses_the_next_convolutions_layout():
    def forward(self, x, y):
        return self.convolution((x.mT.reshape(1, 64, 24, 24) + y) / 1.0)

    model = block(forward, convolution=nn.Conv2d(64, 4, 1))
    assert_same(model, lambda model: model(sample(1, 576, 64), channels_last(1, 64, 24, 24)))


def tries_a_view(self, x):
    h = torch.tanh(self.a(x).mT * 2)
    try:
        h = h.view(-1)
    except RuntimeError:
        h = h.sum(-1)
    return h


def tries_shapes_that_do_not_match(self, x):
    h = torch.tanh(self.a(x) * 2)
    try:
        h = h * self.w[:3]
    except RuntimeError:
        h = h + 1
    return h


def tries_to_overwrite_an_expansion(self, x):
    h = (self.a(x)[:1] * 2).expand(16, 8)
    try:
        h += x
    except RuntimeError:
        h = h - x
    return h


def tries_to_overwrite_a_parameter(self, x):
    try:
        self.w.mul_(torch.tanh(x[0] * 2))
    except RuntimeError:
        return x * self.w + 1
    return x


@each_of(
    "forward",
    tries_a_view,
    tries_shapes_that_do_not_match,
    tries_to_overwrite_an_expansion,
    tries_to_overwrite_a_parameter,
)
def test_an_error_is_raised_where_torch_raises_it(forward):
    assert_same(block(forward))


def test_a_view_that_the_strides_forbid_raises():
    nv.patch(model := block(lambda self, x: torch.tanh(self.a(x).mT * 2).view(-1) + 1))
    with pytest.raises(RuntimeError, match="view size is not compatible"):
        model(sample())


# Code that looks at its caller


def test_a_debugger_stops_in_the_forward_and_shows_tensors():
    def forward(self, x):
        h = torch.sigmoid(self.a(x)) * 2
        self.debugger.set_trace()
        return h + 1

    nv.patch(model := block(forward))
    commands, shown = io.StringIO("p type(h).__name__, tuple(h.shape)\ncontinue\n"), io.StringIO()
    model.debugger = pdb.Pdb(stdin=commands, stdout=shown, nosigint=True, readrc=False)
    model(sample())
    assert "forward()" in shown.getvalue()
    assert "('Tensor', (16, 8))" in shown.getvalue()


def test_pandas_finds_a_variable_of_the_forward():
    pandas = pytest.importorskip("pandas")
    table = pandas.DataFrame({"a": [1, 2, 3]})

    def forward(self, x):
        h, k = torch.sigmoid(self.a(x)) * 2, 1  # noqa: F841 (the query reads it)
        return h * len(table.query("a > @k"))

    assert_same(block(forward))


def test_a_function_finds_the_forward_right_above_it():
    def callers_name(_):
        return sys._getframe(1).f_code.co_name

    def looks_up(self, x):
        h = torch.sigmoid(self.a(x)) * 2
        return sys._getframe().f_code.co_name, callers_name(h)

    nv.patch(model := block(looks_up))
    assert model(sample()) == ("looks_up", "looks_up")


@with_and_without_recompute
@each_of("transform", torch.func.grad, torch.func.jacrev, torch.func.jacfwd)
def test_a_transform_inside_a_forward(transform, recompute):
    def forward(self, x):
        def energy(position):
            return (torch.tanh(self.a(position)) * self.w).sum()

        force = transform(energy)(F.silu(self.b(x)) * x)
        return self.c(torch.sigmoid(force) * x)

    assert assert_same(block(forward), recompute=recompute).fused


@with_and_without_recompute
def test_autograd_inside_a_forward(recompute):
    def forward(self, x):
        h = F.silu(self.b(x)) * x
        (force,) = torch.autograd.grad(self.a(torch.tanh(h) * h).sum(), h, create_graph=True)
        return self.c(force * h)

    assert assert_same(block(forward), recompute=recompute).fused


# Fusion stays on


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.norm(x + self.a(self.norm(x))),
        lambda self, x: self.norm(self.a(self.norm(x)) + x),
    ],
    ids=["residual first", "residual last"],
)
def test_a_residual_joins_the_next_norm_on_either_side(forward):
    report = assert_same(block(forward, norm=nn.LayerNorm(8)))
    assert any("layer_norm" in each and "+" in each for each in expressions_in(report))


def test_a_residual_joins_the_next_blocks_norm():
    def forward(self, x):
        x = x + self.a(self.first(x))
        x = x + self.b(self.second(x))
        return x

    blocks = [block(forward, first=nn.LayerNorm(8), second=nn.LayerNorm(8)) for _ in range(2)]
    report = assert_same(nn.Sequential(*blocks))
    assert sum("layer_norm" in each and "+" in each for each in expressions_in(report)) >= 2


def checkpoints_a_method(self, x):
    return checkpoint(self.method, x, use_reentrant=False)


def checkpoints_a_method_reentrantly(self, x):
    return checkpoint(self.method, x, use_reentrant=True)


def checkpoints_a_closure(self, x):
    return checkpoint(lambda h: self.c(F.silu(self.a(h)) * self.b(h)), x, use_reentrant=False)


def checkpoints_a_partial(self, x):
    return checkpoint(partial(gated, self), x, use_reentrant=False)


@torch.autocast("cpu", enabled=False)
def under_autocast(self, x):
    return self.c(F.silu(self.a(x)) * self.b(x))


@torch.enable_grad()
def under_a_grad_mode(self, x):
    return self.c(F.silu(self.a(x)) * self.b(x))


@each_of(
    "forward",
    checkpoints_a_method,
    checkpoints_a_method_reentrantly,
    checkpoints_a_closure,
    checkpoints_a_partial,
    under_autocast,
    under_a_grad_mode,
)
def test_what_a_module_calls_is_fused(forward):
    model = block(forward)
    type(model).method = gated
    assert "silu(x) * y" in expressions_in(assert_same(model))


def adds_a_layer(model):
    model.append(nn.Sequential(block(gated)))
    return 2


def replaces_a_layer(model):
    model[0] = nn.Sequential(block(gated))
    return 1


def deletes_each_forward(model):
    for module in model.modules():
        vars(module).pop("forward", None)
    return 1


def wraps_each_forward(model):
    def wrapped(original):
        return lambda *args: original(*args)

    for module in model.modules():
        module.forward = wrapped(module.forward)
    return 1


def rebinds_each_forward(model):
    for module in model.modules():
        module.forward = module.forward.__func__.__get__(module)
    return 1


def derives_each_class(model):
    for module in model.modules():
        module.__class__ = type("Derived", (type(module),), {})
    return 1


@each_of(
    "change",
    adds_a_layer,
    replaces_a_layer,
    deletes_each_forward,
    wraps_each_forward,
    rebinds_each_forward,
    derives_each_class,
)
def test_a_model_stays_fused_whatever_is_done_to_it(launches, triton_device, change):
    nv.patch(model := nn.Sequential(block(gated)))
    gated_layers = change(model)
    model.to(triton_device)(sample().to(triton_device))
    assert len(launches) == gated_layers


BY_ENUM = {
    "functions": lambda: block(lambda self, x: nv.unary(nv.activation(self.a(x), "kELU") + 2, "kLOG")),
    "numbers": lambda: block(lambda self, x: nv.unary(nv.activation(self.a(x), 4, 0.5) + 2, nv.UnaryOperation.LOG)),
    "modules": lambda: nn.Sequential(nv.nn.Activation("kSIGMOID"), nv.nn.Unary("kLOG")),
    "named modules": lambda: nn.Sequential(nv.nn.ScaledTanh(2, 0.5), nv.nn.Clip(-1, 1), nv.nn.GELU()),
}


@pytest.mark.parametrize("name", BY_ENUM)
def test_our_own_operators_are_fused_however_they_are_named(launches, triton_device, name):
    nv.patch(model := BY_ENUM[name]().to(triton_device))
    model(sample().to(triton_device))
    assert len(launches) == 1


@pytest.mark.parametrize("shape", [(8, 1, 160_000), (1, 1, 160_000), (8, 1, 64, 64)], ids=str)
def test_one_channel_in_eval_mode_is_not_taken_for_decoding(shape):
    report = nv.patch(model := module_of(lambda self, x: x + torch.sin(x * 3).square()).eval())
    with torch.no_grad():
        model(torch.randn(shape))
    assert report.fused


Pair = collections.namedtuple("Pair", ["gate", "up"])


@pytest.mark.parametrize(
    "container",
    [dict, collections.OrderedDict, partial(collections.defaultdict, None)],
    ids=["dict", "OrderedDict", "defaultdict"],
)
def test_a_fused_function_takes_tensors_in_any_dict(launches, triton_device, container):
    def swiglu(named):
        return F.silu(named["gate"]) * named["up"]

    named = container(gate=torch.randn(64, device=triton_device), up=torch.randn(64, device=triton_device))
    assert_close(nv.fuse(swiglu)(named), swiglu(named))
    assert len(launches) == 1


def test_a_fused_function_takes_tensors_in_a_deque_of_named_tuples(launches, triton_device):
    pairs = collections.deque([Pair(*torch.randn(2, 64, device=triton_device))])
    assert_close(nv.fuse(lambda pairs: F.silu(pairs[0].gate) * pairs[0].up)(pairs), F.silu(pairs[0].gate) * pairs[0].up)
    assert len(launches) == 1


@pytest.mark.parametrize("exclude", ["ruoter", ["a", "*.ruoter"]], ids=str)
def test_an_exclusion_that_matches_nothing_is_pointed_out(exclude):
    with pytest.warns(UserWarning, match="ruoter"):
        nv.patch(block(gated, router=nn.Linear(8, 2)), exclude=exclude)


def loss_of_transposed_labels(self, x):
    return F.cross_entropy((x * 2).view(2, 3, 4).transpose(1, 2), torch.zeros(3, 2).long().T, reduction="none")


def picked_by_transposed_labels(self, x):
    return (x * 2).view(2, 3, 4).log_softmax(-1).gather(-1, torch.zeros(1, 3, 2).long().permute(2, 1, 0))


def group_norm_of_rows(self, x):
    return F.group_norm(x.view(6, 4) * 2, 2)


@pytest.mark.parametrize("forward", [loss_of_transposed_labels, picked_by_transposed_labels, group_norm_of_rows])
def test_a_new_result_has_torchs_strides_and_is_no_view(forward):
    x = torch.randn(24, dtype=torch.float64, requires_grad=True)
    report = nv.patch(model := module_of(forward))
    actual, expected = model(x), forward(None, x)
    assert report.fused
    assert_close(actual, expected, check_stride=True)
    assert actual._base is None
    assert_close(*(torch.autograd.grad(each.square().sum(), x) for each in (actual, expected)))
