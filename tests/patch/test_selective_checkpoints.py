"""A selective checkpoint pairs its passes' operators by their order, so both must show it the same ones."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import torch_nvops as nv

from ..support import architectures
from ..support.programs import block, each_of, sample

aten = torch.ops.aten


def all_but_views(context, operator, *args, **kwargs):
    return CheckpointPolicy.PREFER_RECOMPUTE if operator.is_view else CheckpointPolicy.MUST_SAVE


POLICIES = {"products": [aten.mm.default, aten.addmm.default], "casts": [aten._to_copy.default], "all": all_but_views}
each_policy = pytest.mark.parametrize("policy", POLICIES)


def options_of(policy):
    return {"use_reentrant": False, "context_fn": partial(create_selective_checkpoint_contexts, POLICIES[policy])}


def assert_same_gradients(plain, forward):
    """To the rounding of bfloat16. Another operator's saved result would be far off."""
    patched = copy.deepcopy(plain)
    report = nv.patch(patched)
    for _ in range(2):
        for model in (plain, patched):
            model.zero_grad()
            with torch.autocast("cpu"):
                y = forward(model).float()
            (y * torch.linspace(1, 2, y.numel()).view(y.shape).sin()).sum().backward()
        actual, expected = map(architectures.gradients_of, (patched, plain))
        assert actual.keys() == expected.keys()
        for name, gradient in expected.items():
            assert (actual[name] - gradient).norm() <= 0.03 * gradient.norm(), name
    assert report.fused


def reads_its_argument(self, x):
    return F.silu(self.a(x)) * self.b(x)


def has_several_readers(self, x):
    h = self.a(x) * x
    centred = h - h.mean(1, keepdim=True)
    return torch.addcmul(F.layer_norm(h, (8,)), h @ centred * 0.2, self.w) / (1.5 + h.square())


def stores_only_when_it_is_recomputed(self, x):
    h = torch.tanh(self.a(x)) * x
    if self.kept is not None:
        self.kept = h
    y = self.b(h.transpose(0, 1) * x)
    self.kept = True if self.kept is None else None
    return y


@each_policy
@each_of("forward", reads_its_argument, has_several_readers, stores_only_when_it_is_recomputed)
def test_a_block(forward, policy):
    def call(model):
        model.kept = None
        return checkpoint(model, sample(8, 8).float(), **options_of(policy))

    assert_same_gradients(block(forward).float(), call)


@pytest.mark.slow
@each_policy
def test_a_llama(policy):
    model, inputs = architectures.build("llama")
    for index, layer in enumerate(model.layers):
        model.layers[index] = Checkpointed(layer, options_of(policy))
    assert_same_gradients(model, lambda model: model(*inputs)[0])


class Checkpointed(nn.Module):
    def __init__(self, layer, options):
        super().__init__()
        self.layer = layer
        self.options = options

    def forward(self, *args, **kwargs):
        return checkpoint(self.layer, *args, **self.options, **kwargs)
