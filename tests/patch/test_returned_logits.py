"""Soft-capped logits that a model returns are written by the launch of their loss, and still have their own node."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_nvops as nv

from ..support.twins import Twins, module_of

CLASSES = 40


def capped(self, h, labels):
    logits = torch.tanh(self.head(h) / self.cap) * self.cap
    return F.cross_entropy(logits.float().view(-1, CLASSES), labels.view(-1)), logits


def shifted(self, h, labels):
    logits = torch.tanh(self.head(h) / self.cap) * self.cap
    return F.cross_entropy(logits[:, :-1].reshape(-1, CLASSES), labels[:, 1:].reshape(-1)), logits


def with_another_reader(self, h, labels):
    logits = torch.tanh(self.head(h) / self.cap) * self.cap
    doubled = logits * 2
    loss = F.cross_entropy(logits.view(-1, CLASSES), labels.view(-1))
    return torch.atleast_1d(loss)[0] + doubled.cumsum(0).mean(), logits


def twins_and_batch(device, forward=capped, dtype=torch.float32):
    twins = Twins(module_of(forward, head=nn.Linear(8, CLASSES), cap=3.0).to(device, dtype))
    return twins, (torch.randn(2, 9, 8).to(device, dtype) * 4, torch.randint(CLASSES, (2, 9), device=device))


def of_the_loss(model, loss, logits):
    return torch.autograd.grad(loss, model.head.weight)


def of_both(model, loss, logits):
    return torch.autograd.grad(loss + logits.sin().mean(), model.head.weight)


def of_the_logits_alone(model, loss, logits):
    return torch.autograd.grad(logits.sin().mean(), model.head.weight)


def by_the_logits(model, loss, logits):
    return torch.autograd.grad(loss, [logits, model.head.weight])


def with_a_hook(model, loss, logits):
    logits.register_hook(lambda gradient: gradient.flip(-1))
    logits.retain_grad()
    loss.backward()
    return logits.grad, model.head.weight.grad


def after_a_write(model, loss, logits):
    logits.mul_(2)
    return torch.autograd.grad(loss + logits.mean(), model.head.weight)


def second_order(model, loss, logits):
    (gradient,) = torch.autograd.grad(loss, model.head.weight, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), [logits, model.head.weight])


USES = [of_the_loss, of_both, of_the_logits_alone, by_the_logits, with_a_hook, after_a_write, second_order]


@pytest.mark.parametrize("use", USES, ids=lambda use: use.__name__)
def test_every_use_of_the_results_is_as_in_torch(device, use):
    twins, batch = twins_and_batch(device)
    for cap in (3.0, 5.0):  # the second call repeats the first one's decision
        outcomes = []
        for model in twins:
            model.cap = cap
            loss, logits = model(*batch)
            outcomes.append((loss, logits, logits.stride(), use(model, loss, logits)))
        assert_close(outcomes[1], outcomes[0])
    assert len(twins.fused) == 1


@pytest.mark.parametrize("forward", [shifted, with_another_reader], ids=lambda forward: forward.__name__)
def test_other_ways_to_write_it(device, forward):
    twins, batch = twins_and_batch(device, forward)
    expected, actual = (by_the_logits(model, *model(*batch)) for model in twins)
    assert_close(actual, expected)


def test_forward_reads_the_logits_in_one_launch(launches, triton_device):
    twins, batch = twins_and_batch(triton_device)
    twins.patched(*batch)
    with_the_cap = len(launches)
    nv.fuse(F.cross_entropy)(torch.randn(18, CLASSES, device=triton_device), batch[1].view(-1))
    assert with_the_cap == len(launches) - with_the_cap


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_bits_are_the_same_in_every_mode(device, dtype):
    twins, batch = twins_and_batch(device, dtype=dtype)
    model = twins.patched
    results = model(*batch)
    gradients = of_the_loss(model, *results)
    with torch.no_grad():
        assert_close(model(*batch), results, rtol=0, atol=0)

    checkpointed = checkpoint(model, *batch, use_reentrant=False)
    assert_close(checkpointed, results, rtol=0, atol=0)
    assert_close(of_the_loss(model, *checkpointed), gradients)

    with nv.recompute():
        assert_close(of_the_loss(model, *model(*batch)), gradients, rtol=0, atol=0)
    nv.patch(model, recompute=True)
    assert_close(of_the_loss(model, *model(*batch)), gradients, rtol=0, atol=0)


def test_uncapped_logits_that_the_program_keeps_may_be_overwritten():
    def forward(self, h, labels):
        self.raw = raw = self.head(h)
        logits = torch.tanh(raw / self.cap) * self.cap
        return F.cross_entropy(logits.view(-1, CLASSES), labels.view(-1)), logits

    twins, batch = twins_and_batch("cpu", forward)
    gradients = []
    for model in twins:
        results = model(*batch)
        model.raw.zero_()
        gradients.append(of_the_loss(model, *results))
    assert_close(*gradients)
