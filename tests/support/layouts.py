"""Ways to lay the same values out in memory."""

import torch


def offset(x):
    """Dense, but not aligned to 16 bytes."""
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def reversed_dimensions(x):
    order = list(reversed(range(x.dim())))
    return x.permute(order).contiguous().permute(order)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if x.dim() > 2 else x


def second_half(x):
    return torch.cat([torch.zeros_like(x), x], -1)[..., x.shape[-1] :] if x.dim() else x


def every_other(x):
    return torch.stack([x, torch.zeros_like(x)], -1)[..., 0]


def contiguous(x):
    return x


LAYOUTS = (contiguous, offset, reversed_dimensions, channels_last, second_half, every_other)
