"""The casts before a product: fused, shared or dropped, with torch's bits in forward and its graph in backward."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_nvops as nv

from ..support.memory import bytes_kept
from ..support.twins import module_of

ROWS, WIDTH = 16, 32


def three_readers(self, x):
    h = x * self.scale + x * x
    return self.q(h) * self.k(h) + self.v(h)


def adapter(self, name, x):
    wide = x.float()
    for _ in range(1):  # as in PEFT, where the cast is still live while it is read
        result = self.base(x) + getattr(self, name)(wide) * 2.0
    return result.to(x.dtype)


def adapters(self, x):
    h = x * self.scale.to(x.dtype) + x * x
    return adapter(self, "q", h) * adapter(self, "k", h) + adapter(self, "v", h)


def of_a_product(self, x):
    h = self.base(x.bfloat16()).float()
    return self.q(h) * self.k(h)


def attention(self, x):
    q, k = (x * self.scale + 1)[None], (x * x + self.scale)[None]
    return F.scaled_dot_product_attention(q, k, q)


def hooked_afterwards(self, x):
    h = x * self.scale + x * x
    y = self.q(h) * self.k(h)
    h.register_hook(lambda gradient: gradient * 3)
    return y + self.v(h)


def cast_hooked_afterwards(self, x):
    wide = (x * self.scale + x * x).bfloat16()
    y, wide = self.base(wide), wide.float()
    y = y + self.q(wide)
    wide.register_hook(lambda gradient: gradient * 3)
    return y


def source_hooked_afterwards(self, x):
    h = (x * self.scale + x * x).bfloat16()
    y = self.base(h) + self.q(h.float()) + self.k(h.float())
    h.register_hook(lambda gradient: gradient * 3)
    return y


def differentiated_afterwards(self, x):
    h = x * self.scale + x * x
    y = self.q(h) * self.k(h)
    (slope,) = torch.autograd.grad(y.sum(), h, create_graph=True)
    return y + slope


def used_afterwards(self, x):
    h = x * self.scale + x * x
    return self.q(h) * self.k(h) + h


def written_between(self, x):
    g = self.base(x.bfloat16()).float()
    h = g * 3 + self.scale
    y = F.linear(h, self.q.weight.detach())  # which does not keep h
    g.add_(1)
    h.add_(2)
    return y * self.k(h) + g


def cast_written_afterwards(self, x):
    h = self.base(x.bfloat16())
    first, second = h.float(), h.float()
    with torch.no_grad():
        y = self.q(first) + self.k(second)
    first += 1
    return y + self.v(first) + self.v(second)


def source_written_after_a_round_trip(self, x):
    h = self.base(x.bfloat16())
    h += self.q(h.float())
    return h * h


def one_of_two_casts_written(self, x):
    h = self.base(x.bfloat16())
    first, second = h.float(), h.float()
    y = F.linear(first, self.q.weight.detach()) + self.k(second)
    first.mul_(2)
    return y + first + second


def hooked_through_a_view(self, x):
    h = (x * self.scale + x * x).bfloat16()
    y = self.q(h.float()) * self.k(h.float())
    h.view(-1)._base.register_hook(lambda gradient: gradient * 3)
    return y


def with_a_pass_inside_backward(self, x):
    h = x * self.scale + x * x
    first, second = self.q(h), self.k(h)
    total = second.sum()
    first.register_hook(lambda _: torch.autograd.grad(total, x, retain_graph=True) and None)
    return first + total


FORWARDS = [
    *(source_written_after_a_round_trip, one_of_two_casts_written, hooked_through_a_view),
    *(three_readers, adapters, of_a_product, attention, hooked_afterwards, cast_hooked_afterwards),
    *(source_hooked_afterwards, differentiated_afterwards, used_afterwards, written_between, cast_written_afterwards),
]


def block(forward, device):
    linears = {name: nn.Linear(WIDTH, WIDTH) for name in "qkv"}
    base, scale = nn.Linear(WIDTH, WIDTH).bfloat16(), nn.Parameter(torch.randn(WIDTH))
    x = torch.randn(ROWS, WIDTH, device=device, dtype=torch.bfloat16 if forward is adapters else torch.float32)
    return module_of(forward, base=base, scale=scale, **linears).to(device), x.requires_grad_()


def autocast(device, enabled=True):
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled)


def step(model, x, call):
    y = call(model, x)
    wanted = [x, *model.parameters()]
    return y, torch.autograd.grad(y.float().sum(), wanted, allow_unused=True)


WAYS = {"kept": {}, "recomputed": {"recompute": True}, "checkpointed": {}}


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("is_autocast", [False, True])
@pytest.mark.parametrize("forward", FORWARDS)
def test_forward_has_torchs_bits_and_backward_its_gradients(forward, is_autocast, way):
    plain, x = block(forward, device := torch.device("cpu"))
    nv.patch(patched := copy.deepcopy(plain), **WAYS[way])
    call = partial(checkpoint, use_reentrant=False) if way == "checkpointed" else lambda model, x: model(x)
    with autocast(device, is_autocast):
        y, expected = step(plain, x, call)
        for _ in range(2):
            own_y, gradients = step(patched, x, call)
            assert torch.equal(own_y, y)
            for own, torchs in zip(gradients, expected, strict=True):
                scale = 0 if torchs is None else torchs.abs().max().item()
                assert_close(own, torchs, rtol=0, atol=0.02 * scale)


def test_a_backward_pass_inside_another_loses_no_gradient():
    plain, x = block(with_a_pass_inside_backward, device := torch.device("cpu"))
    nv.patch(patched := copy.deepcopy(plain))
    for model in (plain, patched):
        with autocast(device):
            model(x).float().sum().backward(retain_graph=True)
    assert_close(patched.scale.grad, plain.scale.grad, rtol=0, atol=0.02 * plain.scale.grad.abs().max().item())


def read_and_returned(self, x):
    h = x * x + self.scale
    return self.q(h), h


@pytest.mark.parametrize(
    ("dtype", "factor"), [(torch.float16, 65536.0), (torch.float16, 1e-8), (torch.bfloat16, 1.003)]
)
def test_a_values_own_gradient_is_not_rounded_to_its_readers_type(dtype, factor):
    model, x = block(read_and_returned, torch.device("cpu"))
    nv.patch(model)
    with torch.autocast("cpu", dtype):
        _, h = model(x)
    (h * factor).sum().backward()
    assert_close(model.scale.grad, torch.full((WIDTH,), ROWS * factor), rtol=1e-6, atol=0)


@pytest.mark.parametrize(("forward", "is_autocast"), [(three_readers, True), (adapters, False), (adapters, True)])
def test_the_gradients_of_several_readers_are_added_in_our_kernel(launches, triton_device, forward, is_autocast):
    plain, x = block(forward, triton_device)
    nv.patch(patched := copy.deepcopy(plain))
    with autocast(triton_device, is_autocast):
        (y, expected), (own_y, gradients) = (step(model, x, lambda model, x: model(x)) for model in (plain, patched))
    assert torch.equal(own_y, y)
    assert_close(gradients[0], expected[0], rtol=0, atol=0.02 * expected[0].abs().max().item())
    # x and the scale, and three gradients at least
    assert max(len(getattr(kernel.constants[0], "inputs", ())) for kernel in launches) >= 5


@pytest.mark.parametrize(
    ("forward", "is_autocast", "copies_saved"),
    [(three_readers, True, [2, 2]), (adapters, False, [4, 4]), (adapters, True, [2, 2])],
)
def test_equal_casts_are_kept_once(forward, is_autocast, copies_saved):
    """`copies_saved` has the bytes of an element in each."""
    plain, x = block(forward, device := torch.device("cpu"))
    nv.patch(patched := copy.deepcopy(plain))
    with autocast(device, is_autocast):
        assert bytes_kept(plain, x) - bytes_kept(patched, x) >= sum(copies_saved) * x.numel()


def cast_beside_another(self, x):
    return x @ (torch.tanh(x) * self.scale)  # forward casts the second operand itself, and leaves x to autocast


def cast_before_another(self, x):
    h = x.cumsum(0)  # only the recomputation records its cast
    for layer in (self.a, self.b):
        h = layer(h) + x
    return torch.tanh(h * 0.1) * h


@pytest.mark.parametrize(("forward", "tolerance"), [(cast_beside_another, 1e-4), (cast_before_another, 2e-2)])
def test_a_checkpoint_does_not_take_one_cast_for_another(forward, tolerance):
    plain = module_of(forward, a=nn.Linear(8, 8), b=nn.Linear(8, 8), scale=nn.Parameter(torch.randn(8)))
    patched = copy.deepcopy(plain)
    nv.patch(patched)
    x = torch.randn(8, 8, requires_grad=True)
    gradients = []
    for model in (plain, patched):
        with torch.autocast("cpu", torch.bfloat16):
            result = checkpoint(model, x, use_reentrant=False)
        loss = result.float().square().sum()
        gradients.append(torch.autograd.grad(loss, [x, *model.parameters()], allow_unused=True))
    assert_close(gradients[1], gradients[0], rtol=tolerance, atol=tolerance)
