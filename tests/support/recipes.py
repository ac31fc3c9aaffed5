"""Functions over rows, as people write them. Each has the shapes of its arguments, given that of the first."""

import torch
import torch.nn.functional as F


def widened(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def llama_norm(x, weight):
    h = widened(x)
    return weight * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def gemma_norm(x, weight):
    h = widened(x)
    return (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6) * (1 + widened(weight))).type_as(x)


def residual_norm(x, residual, weight):
    h = x + residual
    return llama_norm(h, weight), h


def ada_layer_norm(x, scale, shift):
    return F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale[:, None]) + shift[:, None]


def capped_softmax(x):
    return torch.softmax(30 * torch.tanh(x / 30), -1)


def rope(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), dim=-1) * sin


def paired_rope(x, cos, sin):
    a, b = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    return torch.stack((a * cos - b * sin, a * sin + b * cos), -1).flatten(-2)


def paired_gate(h):
    return F.silu(h[..., ::2]) * (h[..., 1::2] + 1)


def norm_and_rope(x, weight, cos, sin):
    return rope(llama_norm(x, weight), cos, sin)


def soft_cross_entropy(x, target):
    return -(F.log_softmax(x, -1) * target).sum(-1).mean()


RECIPES = {
    llama_norm: lambda *shape: [shape, shape[-1:]],
    gemma_norm: lambda *shape: [shape, shape[-1:]],
    residual_norm: lambda *shape: [shape, shape, shape[-1:]],
    ada_layer_norm: lambda *shape: [shape, *[(shape[0], shape[-1])] * 2],
    capped_softmax: lambda *shape: [shape],
    rope: lambda *shape: [shape, *[shape[-2:]] * 2],
    paired_rope: lambda *shape: [(*shape[:-1], 2 * shape[-1]), *[shape[-2:]] * 2],
    paired_gate: lambda *shape: [(*shape[:-1], 2 * shape[-1])],
    norm_and_rope: lambda *shape: [shape, shape[-1:], *[shape[-2:]] * 2],
    soft_cross_entropy: lambda *shape: [shape, shape],
}
