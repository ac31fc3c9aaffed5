"""The eager back end takes several passes for what torch's GroupNorm does in one. Alone, it saves no memory either."""

import torch
from torch import nn
from torch.testing import assert_close

import torch_nvops as nv

from ..support.twins import Twins


def test_a_lone_group_norm_is_torchs_own():
    twins, x = Twins(nn.Sequential(nn.GroupNorm(2, 8))), torch.randn(2, 8, 4, 4)
    with nv.backend("eager"):
        assert_close(twins.patched(x), twins.plain(x), rtol=0, atol=0)
    assert twins.all_fused == []


def test_triton_fuses_it(triton_device):
    twins = Twins(nn.Sequential(nn.GroupNorm(2, 8)).to(triton_device))
    twins.check(torch.randn(2, 8, 4, 4, device=triton_device))
    assert len(twins.all_fused) == 1
