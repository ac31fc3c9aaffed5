"""What stands for a dropped result must never stand for another tensor."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import torch_nvops as nv
from torch_nvops._patch.dropping import Origin
from torch_nvops._runtime.recompute.saved import Kept


def test_an_origin_does_not_pass_to_a_tensor_that_takes_a_freed_ones_address():
    result = torch.ones(4)
    origin = Origin(result, Kept(result.clone()).share, depth=1)
    assert torch.equal(origin.saved_as(result[1:]).read(), result[1:])

    del result
    others = [torch.zeros(4) for _ in range(1000)]  # Python soon uses the address again
    assert [origin.saved_as(each) for each in others] == [None] * len(others)


class Chain(nn.Module):
    """Results that can each be made again from the one before, and then an activation in place."""

    def __init__(self, length):
        super().__init__()
        self.norms = nn.ModuleList(nn.BatchNorm1d(8) for _ in range(length))
        self.last = nn.Linear(8, 8)

    def forward(self, x):
        for norm in self.norms:
            x = norm(x)
        return self.last(F.elu(x, inplace=True))


@pytest.mark.parametrize("length", range(1, 7))
def test_an_activation_in_place_keeps_its_result_where_a_chain_of_recipes_ends(length):
    plain = Chain(length)
    patched = copy.deepcopy(plain)
    nv.patch(patched, recompute=True)
    x = torch.randn(64, 8)
    expected, actual = (
        torch.autograd.grad(model(x).square().sum(), [*model.parameters()]) for model in (plain, patched)
    )
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)
