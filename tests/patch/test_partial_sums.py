"""In a patched model, partial sums stay small against the data that they sum."""

import torch
from torch import nn

import torch_nvops as nv
from benchmarks.kernels.launches import launches_of


class NormBeforeHeads(nn.Module):
    """As in OLMo 2, whose queries are normalised across all heads, and then rotated head by head."""

    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x, cos, sin):
        h = x.float()
        h = (self.weight * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6))).to(x.dtype)
        heads = h.view(*x.shape[:-1], -1, 64).transpose(1, 2)
        return heads * cos + torch.cat((-heads[..., 32:], heads[..., :32]), -1) * sin


def test_a_norm_is_not_repeated_for_every_head():
    """Each head would leave a whole float32 row of the input's gradient."""
    model = NormBeforeHeads(512).bfloat16()
    nv.patch(model)
    x = torch.empty(2, 256, 512, dtype=torch.bfloat16, requires_grad=True)
    cos, sin = torch.empty(2, 256, 64, dtype=torch.bfloat16)

    def step():
        y = model(x, cos, sin)
        y.backward(torch.empty_like(y))

    finishes = [each for each in launches_of(step) if each.kernel.function.__name__ == "finish"]
    assert len(finishes) == 1
    partials, _ = finishes[0].arguments[0]
    assert partials.nbytes <= x.nbytes / 4
