"""What torch does with a call's arguments, and when, happens so in the patched model too."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.autograd.graph import allow_mutation_on_saved_tensors
from torch.utils.checkpoint import checkpoint

from ..support.programs import assert_same, block, each_of, expressions_in, sample, train, with_and_without_recompute


def in_float32(forward):
    """Autocast leaves float64 alone."""
    return block(forward).float()


def forward_alone(model):
    with torch.autocast("cpu"):
        return model(sample(requires_grad=False).float())


# An index or an argument is evaluated before the write


def by_a_mask(self, x):
    h = x * self.w + self.a(x)
    h[self.b(h)[..., 0] > 0] = 0
    return self.c(h)


def by_a_method(self, x):
    h = x * self.w + self.a(x)
    h.scatter_(-1, self.b(h).topk(4).indices, 0.0)
    return self.c(h)


def by_a_copy(self, x):
    h = x * self.w + self.a(x)
    h.copy_(self.b(h).data)
    return self.c(h)


class Logger:
    def __init__(self, tensor):
        self.tensor = tensor

    def info(self, _):
        self.tensor.mul_(0.5)


def by_what_looks_like_logging(self, x):
    h = x * self.w + self.a(x)
    Logger(h).info(self.b(h))
    return self.c(h)


@each_of("forward", by_a_mask, by_a_method, by_a_copy, by_what_looks_like_logging)
def test_a_cast_that_an_argument_makes_does_not_outlive_the_write(forward):
    assert expressions_in(assert_same(in_float32(forward), forward_alone))


def test_views_that_their_schema_does_not_own_up_to():
    def forward(self, x):
        h = self.a(x) * x + 1
        first, second = torch.unsafe_split(h, 4, -1)
        h += 1
        return first * second

    assert expressions_in(assert_same(in_float32(forward), forward_alone))


# Numbers


NUMBERS = {
    "leaky_relu": lambda h, number: F.leaky_relu(h, number),
    "elu": lambda h, number: F.elu(h, alpha=number),
    "softplus": lambda h, number: F.softplus(h, 1, number),
    "hardshrink": lambda h, number: F.hardshrink(h, number),
    "layer_norm": lambda h, number: F.layer_norm(h, (8,), eps=number),
    "addcmul": lambda h, number: torch.addcmul(h, h, h, value=number),
}


@pytest.mark.parametrize("name", NUMBERS)
def test_a_tensor_in_a_numbers_place_is_read_at_once(name):
    def forward(self, x):
        y = torch.tanh(NUMBERS[name](self.a(x) * 2, self.number)) * 2
        self.number.mul_(2)
        return y

    assert expressions_in(assert_same(block(forward, number=torch.tensor(0.25, dtype=torch.float64))))


@pytest.mark.parametrize("number", [np.sqrt(2.0), np.float32(0.5), np.int64(3)], ids=repr)
def test_numpys_numbers_are_numbers(number):
    report = assert_same(block(lambda self, x: number * torch.sigmoid(self.a(x) / number) * x))
    assert len(report.runs) == 1 and not report.unfused


# Indices


PICKS = {
    "cross_entropy": lambda h, labels: F.cross_entropy(h, labels, ignore_index=3),
    "nll_loss": lambda h, labels: F.nll_loss(h, target=labels),
    "gather": lambda h, labels: h.gather(1, labels[:, None]).exp().sum(),
    "gather with axis": lambda h, labels: h.gather(axis=1, index=labels[:, None]).exp().sum(),
    "take_along_dim": lambda h, labels: h.take_along_dim(labels[:, None], dim=-1).exp().sum(),
}


@pytest.mark.parametrize("label", [7, 8, -1, -100])
@pytest.mark.parametrize("name", PICKS)
def test_a_bad_index_on_the_cpu_is_torchs_to_judge(name, label):
    def forward(self, x):
        h = torch.tanh(self.a(x)) * x
        labels = torch.arange(16) % 8
        labels[5] = label
        try:
            loss = PICKS[name](h, labels)
        except (IndexError, RuntimeError):
            return self.b(x).sum()
        return loss * 2

    report = assert_same(block(forward))
    if label == 7:
        assert any("gather" in run or "log_probability" in run for run in expressions_in(report))


# Views, checkpoints and layouts


def test_a_slice_of_a_weight_is_broadcast():
    assert_same(block(lambda self, x: (self.w[:4].unsqueeze(-1) * x[0]).square()))


def test_a_checkpoints_forward_makes_a_cast_twice():
    """The casts of two other values have pushed out the first."""

    def forward(self, x):
        h = x * self.w + x * x
        first = self.a(h)
        others = self.b(x.cumsum(0)) * self.c(x.cumsum(1))
        return self.b(h) * first + others

    def program(model):
        with torch.autocast("cpu"):
            y = checkpoint(model, sample().float(), use_reentrant=False)
        gradients = torch.autograd.grad(y.float().sum(), [model.a.weight, model.c.weight])
        return y, gradients

    assert expressions_in(assert_same(block(forward).float(), program))


@with_and_without_recompute
def test_saved_tensors_may_be_written_where_torch_allows_it(recompute):
    def program(model):
        with allow_mutation_on_saved_tensors():
            return train(model, before_backward=lambda model: model.c.weight.detach().mul_(2))

    def forward(self, x):
        h = F.layer_norm(x, (8,), self.w) * 2
        return self.c(F.silu(self.a(h)) * self.b(h))

    model = block(forward)
    assert expressions_in(assert_same(model, program, recompute))


def test_a_weights_gradient_lies_as_the_weight_does():
    def program(model):
        x = sample(2, 8, 4, 4).contiguous(memory_format=torch.channels_last)
        return torch.autograd.grad(model(x).sum(), model.scale)

    scale = torch.nn.Parameter(torch.randn(8, 1, 1))
    assert expressions_in(assert_same(block(lambda self, x: torch.tanh(x * self.scale) * x, scale=scale), program))
