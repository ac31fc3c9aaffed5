"""Calls that differ in their leading sizes share a family of plans. That must never show in a result."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F

import torch_nvops as nv
from benchmarks.kernels.launches import forget_plans, launches_of, replaced_loader
from torch_nvops._backends.triton import tasks
from torch_nvops._record import signatures
from torch_nvops._runtime import plan

from ..support.memory import bytes_kept

WIDTH = 24


def randn(*shape):
    return torch.randn(shape)


def whole(*leading):
    return [randn(*leading, WIDTH)]


def with_weight(*leading):
    return [randn(*leading, WIDTH), randn(WIDTH)]


CALLS = {
    "elu": (nv.elu, whole),
    "bits": (nv.relu, lambda *leading: [randn(*leading)]),
    "in place": (lambda x: nv.tanh(x * 1, inplace=True), whole),
    "chunks": (lambda x: nv.swiglu(*x.chunk(2, -1)), whole),
    "halves": (nv.nn.SwiGLU(), whole),
    "bias": (nv.fuse(lambda x, bias: F.dropout(F.gelu(x + bias))), with_weight),
    "odd bias": (nv.fuse(lambda x, bias: F.relu(x + bias)), lambda *leading: [randn(*leading, 5), randn(5)]),
    "slope": (nv.leaky_relu, lambda *leading: [randn(*leading, WIDTH), randn()]),
    "gate": (nv.fuse(lambda x, gate: F.silu(x) * gate), lambda *leading: [randn(*leading, WIDTH), randn(*leading, 1)]),
    "broadcast in turn": (nv.swiglu, lambda b, t: [randn(b, t, 8), randn(b if t % 2 else 1, t, 8)]),
    "transposed in turn": (nv.elu, lambda b, t: [randn(b, t) if t % 2 else randn(t, b).t()]),
    "channels_last": (nv.elu, lambda b, t: [randn(b * t, 2, 3, 4).permute(0, 3, 1, 2)]),
    "norm": (nv.fuse(lambda x, weight: F.rms_norm(x, (WIDTH,), weight)), with_weight),
    "norm and gate": (nv.fuse(lambda x, g: x.softmax(-1) * g), lambda b, t: [randn(b, t, WIDTH), randn(b, 1, WIDTH)]),
    "loss": (nv.fuse(lambda x, weight: (x * weight).square().mean()), with_weight),
}
LEADING = [(1, 6), (3, 7), (2, 7), (1, 1), (4, 1), (2, 0), (3, 96), (3, 8)]


def results(name, leading, device):
    function, make = CALLS[name]
    torch.manual_seed(0)
    inputs = [each.to(device).requires_grad_() for each in make(*leading)]
    y = function(*inputs)
    return [y, *torch.autograd.grad(y, inputs, torch.randn(y.shape).to(device))]


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_earlier_shapes_change_nothing(device, name):
    forget_plans()
    in_turn = [results(name, leading, device) for leading in LEADING]
    for leading, found in zip(LEADING[1:], in_turn[1:], strict=True):
        forget_plans()
        for actual, alone in zip(found, results(name, leading, device), strict=True):
            torch.testing.assert_close(actual, alone, rtol=0, atol=0, equal_nan=True)
            assert all(n < 2 or a == b for n, a, b in zip(alone.shape, actual.stride(), alone.stride(), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["elu", "bits", "in place", "chunks", "halves", "bias", "odd bias", "gate", "norm", "loss"]
)
def test_new_sizes_are_not_planned_anew(monkeypatch, name):
    prepared, prepare = [], tasks.prepare
    monkeypatch.setattr(tasks, "prepare", lambda task, larger: prepared.append(task) or prepare(task, larger))
    launches_of(lambda: [results(name, (2, length), "cpu") for length in range(1000, 1100)])
    assert 2 <= len(prepared) <= 4


def test_large_sizes_get_their_own_kernels():
    """32-bit indices must not be carried past 2^31, nor a sum that one block took to where it takes many."""

    def call(rows):
        inputs = [torch.empty(shape, dtype=torch.bfloat16, requires_grad=True) for shape in ((rows, 4096), 4096)]
        torch.autograd.grad(y := CALLS["bias"][0](*inputs), inputs, y)

    sizes = (2, 2**10, 2**19 + 1, 2**17, 3)
    in_turn = launches_of(lambda: [call(rows) for rows in sizes])
    alone = [launch for rows in sizes for launch in launches_of(lambda rows=rows: call(rows))]
    assert [each[:2] for each in in_turn] == [each[:2] for each in alone]


@pytest.mark.parametrize("order", [1, -1])
def test_what_is_saved_follows_the_size(triton_device, order):
    """A bit for each element is less than the weight for a few rows only."""
    function, weight = nv.fuse(lambda x, weight: torch.where(weight > 0, x, 0)), torch.randn(64, device=triton_device)
    forget_plans()
    for rows in [2, 8, 31, 33, 100][::order]:
        x = torch.randn(rows, 64, device=triton_device, requires_grad=True)
        assert bytes_kept(function, x, weight) == min(rows * 8, weight.nbytes)


def test_a_saved_tensor_of_another_size_is_refused(device):
    for rows in (4, 5):
        nv.elu(torch.ones(rows, 8, device=device, requires_grad=True)).sum().backward()
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved[:4], lambda saved: saved):
        y = nv.elu(torch.ones(5, 8, device=device, requires_grad=True))
    with pytest.raises(RuntimeError, match="came back as"):
        y.sum().backward()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bits", "bias", "norm", "halves"])
def test_evicted_plans_are_freed_at_once(monkeypatch, name):
    alive, made = weakref.WeakSet(), plan.Plan.__init__
    monkeypatch.setattr(plan.Plan, "__init__", lambda self, *args: alive.add(self) or made(self, *args))

    launches_of(lambda: results(name, (1, 500), "cpu"))  # imports, and derives the code
    gc.collect()
    gc.disable()
    try:
        with replaced_loader(lambda *_: lambda *_: None):
            for length in range(2, 400):
                results(name, (1, length), "cpu")
            assert 64 <= len(alive) < 150
        assert not alive
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        assert not [each for each in gc.garbage if str(getattr(each, "__module__", "")).startswith("torch_nvops")]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.enable()


def test_steps_within_rows_are_not_expanded_again_at_a_new_length(monkeypatch):
    def function(x, scale, weight):
        wide = x.float()
        return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6) * scale).type_as(x) * weight

    def check(batch, length):
        inputs = torch.randn(batch, length, 8), torch.randn(batch, 1, 1), torch.randn(length, 8)
        torch.testing.assert_close(fused(*inputs), function(*inputs))

    fused = nv.fuse(function)
    check(2, 3)
    check(3, 3)  # equal sizes are another pattern
    monkeypatch.delattr(signatures.Callee, "_expanded")
    for batch, length in [(3, 2), (7, 300), (300, 5), (4, 4)]:
        check(batch, length)
