"""The cases whose reductions take several launches: a group norm with its activation, and very wide rows."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .cases import Shape, batch_of, fused, with_bias
from .rows import rms_norm

_CHANNELS, _GROUPS, _SIDE = 256, 32, 64


def group_norm_silu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.silu(F.group_norm(x, _GROUPS, weight, bias))


def _images(shape: Shape) -> list[Shape]:
    """Smaller ones, if the elements do not make one of the full size."""
    side = min(_SIDE, math.isqrt(math.prod(shape) // _CHANNELS))
    return [batch_of((_CHANNELS, side, side), shape), (_CHANNELS,), (_CHANNELS,)]


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x


# Each tensor counts once, though the inputs are read twice: for the statistics, and then to use those.
GROUP_NORMS = (
    fused("group_norm_silu", group_norm_silu, (2, 3), shapes=_images, columns=1024),
    fused(
        "group_norm_silu_channels_last",
        group_norm_silu,
        (2, 3),
        shapes=_images,
        columns=1024,
        into_domain=_channels_last,
    ),
)
WIDE_ROWS = (
    fused("softmax_32000", lambda x: x.softmax(-1), (2, 3), columns=32000),
    fused("rms_norm_16384", rms_norm, (2, 3), shapes=with_bias, columns=16384),
)
