"""A function of plain arithmetic is recorded without being run again. Whatever it could notice must still count."""

import copy
import math
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_nvops as nv

SCALE = 2.0
THIS_MODULE = sys.modules[__name__]


def rotate_half(x):
    return torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), dim=-1)


def rope(q, k, cos, sin, dim=0):
    cos = cos.unsqueeze(dim)
    sin = sin.unsqueeze(dim)
    return q * cos + rotate_half(q) * sin, k * cos + rotate_half(k) * sin


def scaled(x, shift=1.0):
    return torch.tanh(x * SCALE * math.sqrt(2.0)) + shift


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8))
        self.eps = 1e-3

    def normed(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)

    def forward(self, x):
        return self.weight * scaled(self.normed(x.float()))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = Norm()
        self.q = nn.Linear(8, 8)
        self.k = nn.Linear(8, 8)
        self.angles = nn.Parameter(torch.randn(16, 8))

    def forward(self, x):
        h = self.norm(x)
        cos, sin = torch.cos(self.angles[: x.shape[1]]), torch.sin(self.angles[: x.shape[1]])
        self.tables = cos.detach(), sin.detach()  # they are public, as a model's are
        q, k = rope(self.q(h), self.k(h), cos, sin)
        return q @ k.mT


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def twins(plain):
    patched = copy.deepcopy(plain)
    nv.patch(patched)
    return plain, patched


def assert_same_step(plain, patched, x, run=lambda model, x: model(x)):
    outcomes = []
    for model in (plain, patched):
        result = run(model, x)
        outcomes.append([result, *torch.autograd.grad(result.square().sum(), [*model.parameters()])])
    assert_close(outcomes[1], outcomes[0], rtol=1e-4, atol=1e-4)


def functions_run_by(call):
    names = set()
    sys.setprofile(lambda frame, event, _: event == "call" and names.add(frame.f_code.co_name))
    try:
        call()
    finally:
        sys.setprofile(None)
    return names


def test_a_repeated_formula_is_not_run_and_fuses_the_same(device):
    plain, patched = twins(Block().to(device))
    reports = []
    for length in (5, 5, 5, 7, 5):
        assert_same_step(plain, patched, torch.randn(3, length, 8, device=device))
        reports.append([run.expression for run in nv.patch(patched).runs])
    assert reports[0]
    assert all(each == reports[0] for each in reports)
    run = functions_run_by(lambda: patched(torch.randn(3, 5, 8, device=device)))
    assert run.isdisjoint(["rope", "rotate_half", "scaled", "normed"])


def test_a_checkpoint_repeats_a_formula_that_forward_did_not_run():
    plain, patched = twins(Block())
    for _ in range(3):
        assert_same_step(
            plain, patched, torch.randn(3, 5, 8), lambda model, x: checkpoint(model, x, use_reentrant=False)
        )


def _other_scaled(x, shift=1.0):
    return x * 3.0 - shift


CHANGES = {
    "an attribute": lambda patch, norm: patch.setattr(norm, "eps", 0.5),
    "a number that becomes a tensor": lambda patch, norm: patch.setattr(norm, "eps", torch.full((1,), 0.5)),
    "a parameter": lambda patch, norm: patch.setattr(norm, "weight", nn.Parameter(torch.ones(1))),
    "a global": lambda patch, norm: patch.setattr(THIS_MODULE, "SCALE", 0.25),
    "a global function": lambda patch, norm: patch.setattr(THIS_MODULE, "scaled", _other_scaled),
    "a function's code": lambda patch, norm: patch.setattr(scaled, "__code__", _other_scaled.__code__),
    "a default": lambda patch, norm: patch.setattr(scaled, "__defaults__", (5.0,)),
    "a function of torch's": lambda patch, norm: patch.setattr(torch, "tanh", torch.sin),
    "a method of the class": lambda patch, norm: patch.setattr(Norm, "normed", lambda self, x: x + 1),
    "a method of the instance": lambda patch, norm: patch.setattr(norm, "normed", torch.exp),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_calls_counts(change, monkeypatch):
    plain, patched = twins(Block())
    x = torch.randn(3, 5, 8)
    for _ in range(3):
        patched(x)
    for model in (plain, patched):
        CHANGES[change](monkeypatch, model.norm)
    for _ in range(3):
        assert_same_step(plain, patched, x)


def difference(a, b):
    return (a - b) * 2 + b


def inverse(x, number):
    return 1 / (x * x * number)


def rectified(x):
    return F.relu(x, True) * 2


def picked(x, index):
    return (x * 2, x * 3)[index] + 1


def flattened(x):
    return (x * 2).view(-1) + 1


def made_dense(x):
    return x.contiguous()


def drawn_in_vain(x):
    torch.rand_like(x)
    return x * 2 + 1


def _arguments(kind):
    x, y = torch.randn(2, 4, 4).unbind()
    return {
        "one tensor twice, then two": (difference, [(x, x), (x, y), (y, y)]),
        "the sign of a zero": (inverse, [(x, 0.0), (x, -0.0)]),
        "a write": (rectified, [(x,), (y,)]),
        "a tensor as an index": (picked, [(x, torch.tensor(0)), (x, torch.tensor(1))]),
        "strides": (made_dense, [(x,), (x.T,)]),
        "a draw": (drawn_in_vain, [(x,), (y,)]),
    }[kind]


@pytest.mark.parametrize(
    "kind", ["one tensor twice, then two", "the sign of a zero", "a write", "a tensor as an index", "strides", "a draw"]
)
def test_what_the_types_of_the_arguments_do_not_show(kind):
    function, calls = _arguments(kind)
    models = twins(Calls(function))
    for arguments in [each for each in calls for _ in range(3)]:
        outcomes = []
        for model in models:
            torch.manual_seed(1)
            own = copy.deepcopy(arguments)
            result = model(*own)
            outcomes.append([result, result.stride(), own, torch.get_rng_state()])
        assert_close(outcomes[1], outcomes[0])


def test_a_view_that_the_strides_forbid_raises_after_others_have_passed():
    _, patched = twins(Calls(flattened))
    x = torch.randn(4, 4)
    for _ in range(3):
        assert_close(patched(x), flattened(x))
    with pytest.raises(RuntimeError, match="view size is not compatible"):
        patched(x.T)


def test_each_call_draws_as_the_first_did(device):
    model = nn.Sequential(nn.Tanh(), nn.Dropout(0.5), nn.Tanh())
    nv.patch(model)
    x = torch.ones(64, 8, device=device)
    results = []
    for seed in (1, 2, 3, 1):
        torch.manual_seed(seed)
        results.append(model(x))
    assert torch.equal(results[3], results[0])
    assert not torch.equal(results[2], results[1])
    assert model.eval()(x).all()


def test_no_tensor_of_a_call_is_kept_for_later_ones():
    _, patched = twins(Calls(rope))
    for _ in range(3):
        arguments = [torch.randn(shape) for shape in [(3, 5, 8), (3, 5, 8), (5, 8), (5, 8)]]
        storages = [weakref.ref(each.untyped_storage()) for each in arguments]
        patched(*arguments)
        del arguments
        assert [each() for each in storages] == [None] * 4
