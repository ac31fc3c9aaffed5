"""The cases that reduce or rearrange the last dimension, written as model code writes them."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from .cases import Case, Shape, batch_of, fused, in_liger, with_bias

_WIDTH, _EPS = 4096, 1e-6
_TOKENS, _HEADS, _HEAD_SIZE = 64, 32, 128


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.to(torch.float32)
    wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + _EPS)
    return weight * wide.to(x.dtype)


def residual_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, weight), total


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], weight, bias, _EPS)


def modulated_layer_norm(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:]) * (1 + scale[:, None]) + shift[:, None]


def capped_softmax(x: Tensor) -> Tensor:
    return torch.softmax(30 * torch.tanh(x / 30), -1)


def _rotate_half(x: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat((-second, first), -1)


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return q * cos + _rotate_half(q) * sin, k * cos + _rotate_half(k) * sin


_layer_norm_in_liger = in_liger("layer_norm:LigerLayerNormFunction", _EPS)
_liger_rope = in_liger("rope:LigerRopeFunction")


def _rope_in_liger(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """It wants the heads before the tokens. These are views, and its kernel sees the same memory as ours."""
    rotated = _liger_rope(q.transpose(1, 2), k.transpose(1, 2), cos.transpose(0, 1), sin.transpose(0, 1))
    return tuple(each.transpose(1, 2) for each in rotated)


def _with_weight_and_bias(shape: Shape) -> list[Shape]:
    return [shape, shape[-1:], shape[-1:]]


def _modulated(shape: Shape) -> list[Shape]:
    images = batch_of((min(256, shape[0]), shape[-1]), shape)
    return [images, *[(images[0], shape[-1])] * 2]


def _heads(shape: Shape) -> list[Shape]:
    return [batch_of((_TOKENS, _HEADS, _HEAD_SIZE), shape)] * 2 + [(_TOKENS, 1, _HEAD_SIZE)] * 2


ROWS = (
    fused(
        "rms_norm",
        rms_norm,
        (2, 3),
        shapes=with_bias,
        columns=_WIDTH,
        liger=in_liger("rms_norm:LigerRMSNormFunction", _EPS),
    ),
    fused(
        "residual_rms_norm",
        residual_rms_norm,
        (4, 4),  # backward reads the sum and two gradients, and writes one that both inputs share
        shapes=lambda shape: [shape, *with_bias(shape)],
        columns=_WIDTH,
        results=2,
        liger=in_liger("fused_add_rms_norm:LigerFusedAddRMSNormFunction", _EPS),
    ),
    fused("modulated_layer_norm", modulated_layer_norm, (2, 3), shapes=_modulated, columns=1024),
    fused("capped_softmax", capped_softmax, (2, 3), columns=_WIDTH),
    fused("rope", rope, (4, 4), shapes=_heads, results=2, tables=2, liger=_rope_in_liger),
)


def _at_widths(name: str, *widths: int) -> list[Case]:
    (case,) = (each for each in ROWS if each.name == name)
    return [replace(case, name=f"{name}_{width}", columns=width) for width in widths]


# Widths that models have, and that are no power of two. No multiple of 128 is padded more than 4,224.
OTHER_WIDTHS = (
    *_at_widths("rms_norm", 2304, 5120),
    *_at_widths("residual_rms_norm", 3584, 7168),
    *_at_widths("modulated_layer_norm", 1152, 3072),
    *_at_widths("capped_softmax", 768, 4224),
    fused(
        "layer_norm_5120", layer_norm, (2, 3), shapes=_with_weight_and_bias, columns=5120, liger=_layer_norm_in_liger
    ),
)
