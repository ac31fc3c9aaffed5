"""One call of each kind, beside the same thing in plain torch, for the tests of how we meet the rest of torch.

Each takes `x` of shape (..., 4) and a weight `w` of shape (4,).
"""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import torch_nvops as nv


class Subject(NamedTuple):
    name: str
    ours: Callable
    torchs: Callable


def _gated(x, w):
    return F.silu(x + w) * x * 0.5


def _pair(x, w):
    return F.relu(x * w), torch.tanh(x)


def _masked(x, w):
    return F.relu(x + w) * 3


gated, pair, masked = nv.fuse(_gated), nv.fuse(_pair), nv.fuse(_masked)
ops = torch.ops.nvops

SUBJECTS = (
    Subject("smooth", lambda x, w: nv.silu(x * w), lambda x, w: F.silu(x * w)),
    Subject("bit mask", lambda x, w: nv.leaky_relu(x * w, 0.1) * x, lambda x, w: F.leaky_relu(x * w, 0.1) * x),
    Subject("tensor parameter", lambda x, w: nv.scaled_tanh(x, 1.5, w), lambda x, w: 1.5 * torch.tanh(w * x)),
    Subject("in place", lambda x, w: nv.elu(x.sin() * w, 0.7, inplace=True), lambda x, w: F.elu(x.sin() * w, 0.7)),
    Subject("operator", lambda x, w: ops.selu(x * w), lambda x, w: F.selu(x * w)),
    Subject("operator in place", lambda x, w: ops.sin_(x.exp() * w), lambda x, w: torch.sin(x.exp() * w)),
    Subject("operator by enum", lambda x, w: ops.activation(x * w, 4, 0.3), lambda x, w: F.elu(x * w, 0.3)),
    Subject("fused", gated, _gated),
    Subject("fused pair", lambda x, w: torch.mul(*pair(x, w)), lambda x, w: torch.mul(*_pair(x, w))),
    Subject("fused bit mask", lambda x, w: masked(x, w) * x, lambda x, w: _masked(x, w) * x),
)

each_subject = pytest.mark.parametrize("subject", SUBJECTS, ids=lambda subject: subject.name)


def inputs(rows=3, *, device="cpu", dtype=torch.float64, requires_grad=True):
    return tuple(
        torch.randn(shape, dtype=dtype).to(device).requires_grad_(requires_grad) for shape in [(rows, 4), (4,)]
    )


def with_gradients(function, *tensors):
    """The result, then the gradient of each tensor for an incoming gradient that is not uniform."""
    y = function(*tensors)
    incoming = torch.ones_like(y) + torch.arange(y.numel(), dtype=y.dtype, device=y.device).view(y.shape).sin()
    return y, *torch.autograd.grad(y, tensors, incoming)


class Log(TorchDispatchMode):
    """Lists the operators that reach it."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.name())
        return func(*args, **(kwargs or {}))


ACTIVATIONS = (torch.tanh, torch.nn.functional.silu, torch.nn.functional.gelu, torch.nn.functional.mish)


def long_program(*tensors):
    """64 steps."""
    y = tensors[0]
    for i in range(32):
        other = tensors[(i + 1) % len(tensors)]
        y = ACTIVATIONS[i % 4](y + other if i % 2 else y * other)
    return y
