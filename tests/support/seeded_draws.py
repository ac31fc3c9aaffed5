"""The initialisers that `nv.seeded` takes, and what they should draw."""

from functools import partial

import torch
from torch.nn import init

from .philox import WORD, call, normal

INITIALISERS = {
    **{name: getattr(init, f"{name}_") for name in ("uniform", "normal", "orthogonal")},
    **{f"{a}_{b}": getattr(init, f"{a}_{b}_") for a in ("xavier", "kaiming") for b in ("uniform", "normal")},
    "trunc_normal": partial(init.trunc_normal_, a=-1, b=1),
    "trunc_normal_in_a_tail": partial(init.trunc_normal_, a=1, b=2),
    "sparse": partial(init.sparse_, sparsity=0.5),
}


def seed_of(seed, draw):
    low, high, _, _ = call(seed % 2**64, draw, stream=2)
    return low + WORD * high


def normal_draw(seed, draw, count=4):
    return torch.tensor([normal(seed_of(seed, draw), index, torch.float32) for index in range(count)])
