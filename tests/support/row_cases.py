"""Reductions and views over the last dimension, and inputs for them."""

import math

import pytest
import torch
import torch.nn.functional as F

from . import recipes
from .layouts import contiguous
from .recipes import RECIPES

BF16, FP32, FP64 = torch.bfloat16, torch.float32, torch.float64
each_recipe = pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.__name__)
REDUCTIONS = {
    "sum": lambda x: x.sum(-1),
    "mean": lambda x: x.mean(-1, keepdim=True),
    "amax": lambda x: x.amax(-1),
    "amin": lambda x: x.amin(-1),
    "var": lambda x: x.var(-1),
    "std": lambda x: x.std(-1, correction=0),
    "logsumexp": lambda x: x.logsumexp(-1),
    "1-norm": lambda x: x.norm(1, -1),
    "2-norm": lambda x: torch.linalg.vector_norm(x, dim=-1),
    "softmax": lambda x: x.softmax(-1),
    "log_softmax": lambda x: F.log_softmax(x, -1),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "rms_norm": lambda x: F.rms_norm(x, x.shape[-1:], eps=1e-6),
    "normalize": lambda x: F.normalize(x, dim=-1),
}
VIEWS = {
    "slice": lambda x: x.sin()[..., 3:-2],
    "column": lambda x: x * x.sin()[..., 5:6] + x[..., -1].unsqueeze(-1),
    "shift": lambda x: x[..., 1:] * x[..., :-1],
    "steps": lambda x: x.sin()[..., 1::3] * x[..., ::2][..., :8],
    "odds alone": lambda x: x.sin()[..., 1::2],
    "chunk": lambda x: math.prod(x.sin().chunk(3, -1)),
    "split": lambda x: torch.cat(x.sin().split([3, 16, 5], -1)[::-1], -1) * x,
    "results of two widths": lambda x: x.sin().split([8, 16], -1),
    "unbind": lambda x: torch.stack(x[..., :3].sin().unbind(-1)[::-1], -1),
    "part is rotated": lambda x: torch.cat([recipes.rope(x[..., :8], 0.6, 0.8), x[..., 8:]], -1),
    "reduced after": lambda x: torch.cat([x[..., ::2].sin(), x[..., :5], x.mean(-1, keepdim=True)], -1).softmax(-1),
    "reduced before": lambda x: x.softmax(-1)[..., 4:9] / x[..., 12:].amax(-1, keepdim=True),
    "total": lambda x: torch.cat([x[..., 2:].sin(), x[..., :1]], -1).square().sum() * 3 / -7,
}


def leaves(shapes, device, dtype=FP32, layout=contiguous):
    return [layout(torch.randn(shape).to(device, dtype)).requires_grad_() for shape in shapes]


def as_tuple(results):
    return tuple(results) if isinstance(results, tuple | list) else (results,)
