"""A checkpoint recomputes on the back end that its forward used, wherever and whenever backward runs."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.distributed._composable import checkpoint as checkpoint_by_hooks
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

import torch_nvops as nv
from torch_nvops._backends import forced_backend

KINDS = {"reentrant": partial(checkpoint, use_reentrant=True), "hooks": partial(checkpoint, use_reentrant=False)}
each_kind = pytest.mark.parametrize("checkpointed", KINDS.values(), ids=KINDS)


@pytest.fixture(autouse=True)
def unforced(monkeypatch):
    monkeypatch.delenv("NVOPS_BACKEND", raising=False)


def forcing(name):
    return nv.backend(name) if name else nullcontext()


def backward_here(y):
    y.sum().backward()
    assert forced_backend() == ""


def backward_elsewhere(y):
    with ThreadPoolExecutor(1) as thread:
        thread.submit(backward_here, y).result()


def backward_forced(y):
    with nv.backend("triton"):
        y.sum().backward()
        assert forced_backend() == "triton"


each_backward = pytest.mark.parametrize("backward", [backward_here, backward_elsewhere, backward_forced])


class Witness(torch.nn.Module):
    """Asks for the back end as an operator does, and notes each answer."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, x):
        self.seen.append(forced_backend())
        return x.sin()

    def always_saw(self, name):
        return len(self.seen) > 1 and set(self.seen) == {name}


def leaf():
    return torch.ones(4, requires_grad=True)


@each_kind
@pytest.mark.parametrize("name", ["eager", "triton"])
@pytest.mark.parametrize("layer", [nv.silu, nv.nn.Maxout(2), lambda x: x * nv.fill_uniform((4,), device=x.device)])
def test_recomputation_launches_what_forward_did(checkpointed, name, layer, launches, triton_device):
    with nv.backend(name):
        y = checkpointed(lambda x: layer(x).sin(), leaf().to(triton_device))
        assert len(launches) == (name == "triton")
        backward_elsewhere(y)
    assert len(launches) >= 2 if name == "triton" else not launches


@each_kind
@each_backward
@pytest.mark.parametrize("name", ["", "eager"])
def test_after_the_with_has_ended(checkpointed, backward, name):
    with forcing(name):
        y = checkpointed(witness := Witness(), leaf())
    backward(y)
    assert witness.always_saw(name)


@each_kind
@each_backward
@pytest.mark.parametrize("name", ["", "eager"])
def test_a_with_inside_the_checkpoint(checkpointed, backward, name):
    first, middle, last = Witness(), Witness(), Witness()

    def function(x):
        with nv.backend("triton"):
            x = first(x)
        x = middle(x)
        with nv.backend("triton"):
            return last(x)

    with forcing(name):
        y = checkpointed(function, leaf())
    backward(y)
    assert first.always_saw("triton") and middle.always_saw(name) and last.always_saw("triton")


@pytest.mark.filterwarnings("ignore:None of the inputs")
@each_kind
@each_backward
@pytest.mark.parametrize("inner", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize(("outside", "between"), [("", ""), ("eager", ""), ("", "eager"), ("triton", "eager")])
def test_nested_checkpoints(checkpointed, backward, inner, outside, between):
    witness = Witness()

    def function(x):
        with forcing(between):
            return inner(witness, x.sin()).sin()

    with forcing(outside), set_checkpoint_early_stop(False):
        y = checkpointed(function, leaf())
    backward(y)
    assert witness.always_saw(between or outside) and len(witness.seen) == 3


@each_kind
def test_under_other_saved_tensor_hooks(checkpointed):
    witness, packed = Witness(), []

    def function(x):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: packed.append(t.shape) or t.detach(), lambda t: t):
            x = witness(x)
        return x.cos()

    with nv.backend("eager"):
        y = checkpointed(function, leaf())
    backward_elsewhere(y)
    assert witness.always_saw("eager") and packed


def test_a_checkpoint_made_of_module_hooks():
    with nv.backend("eager"):
        y = checkpoint_by_hooks(witness := Witness())(leaf())
    backward_elsewhere(y)
    assert witness.always_saw("eager")


@each_kind
def test_a_failed_recomputation_leaves_nothing_forced(checkpointed):
    witness = Witness()
    with nv.backend("eager"):
        y = checkpointed(lambda x: witness(x) if not witness.seen else {}[0], leaf())
    with pytest.raises(KeyError):
        y.sum().backward()
    assert forced_backend() == ""


@each_kind
def test_a_pinned_checkpoint_is_freed_without_a_collection(checkpointed):
    gc.disable()
    try:
        with nv.backend("eager"):
            y = checkpointed(witness := Witness(), leaf())
        held = weakref.ref(witness)
        del y, witness
        assert held() is None
    finally:
        gc.enable()


def test_the_variable_is_read_at_each_call(monkeypatch):
    monkeypatch.setenv("NVOPS_BACKEND", "fastest")
    with pytest.raises(ValueError, match="NVOPS_BACKEND must be 'triton' or 'eager', not 'fastest'"):
        nv.relu(leaf())
    with nv.backend("eager"):
        assert nv.relu(leaf()).tolist() == [1] * 4
    monkeypatch.delenv("NVOPS_BACKEND")
    assert nv.relu(leaf()).tolist() == [1] * 4


def test_a_with_may_be_compiled():
    def function(x):
        with nv.backend("eager"):
            return nv.relu(x)

    assert torch.compile(function, backend="eager", fullgraph=True)(leaf()).tolist() == [1] * 4
    assert forced_backend() == ""
