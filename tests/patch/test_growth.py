"""A patched model must not gather work or memory as it runs."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch_nvops as nv
from torch_nvops._patch import rewriting

from ..support.twins import Gated


class DecoratesAtEachCall(nn.Module):
    def forward(self, x):
        @torch.no_grad()
        def gate(x):
            return torch.sigmoid(x * 2)

        return gate(x) * x + 1


def test_a_decorator_inside_a_forward_is_rewritten_once(monkeypatch):
    model, x = DecoratesAtEachCall(), torch.randn(4, 8)
    expected = model(x)
    report = nv.patch(model)
    model(x)
    rewritten = []
    monkeypatch.setattr(rewriting, "_rewrite", lambda code, *_: rewritten.append(code))
    for _ in range(3):
        assert_close(model(x), expected)
    assert not rewritten
    assert "(x * y) + 1" in report.fused[""]


@pytest.mark.slow
def test_new_lengths_leave_the_number_of_objects_flat():
    model = nn.Sequential(nn.RMSNorm(8), Gated())
    nv.patch(model, recompute=True)

    def objects_after(lengths):
        for length in lengths:
            model(torch.randn(length, 8)).sum().backward()
        for _ in range(3):  # each collection stops tracking one more level of nested tuples
            gc.collect()
        return len(gc.get_objects())

    warm = objects_after(range(300, 850))
    assert objects_after(range(850, 1150)) - warm < 300


def test_a_deleted_model_is_freed_though_a_class_of_its_own_refers_to_it():
    model = Gated()
    nn.utils.parametrizations.weight_norm(model.up)
    nv.patch(model)
    for _ in range(2):
        model(torch.randn(4, 8)).sum().backward()
    layer = weakref.ref(model.up)
    del model
    gc.collect()
    assert layer() is None
