"""Bit masks in torch operations: element i, in the result's memory order, is bit i % 8 of byte i // 8."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._ir.shapes import memory_order
from ..task import Buffer


def pack(mask: Tensor, layout: Buffer) -> Tensor:
    flat = mask.expand(layout.shape).permute(memory_order(layout.strides)[::-1]).reshape(-1)
    if len(flat) % 8 or flat.stride(0) != 1:
        flat = F.pad(flat, (0, -len(flat) % 8)).clone(memory_format=torch.contiguous_format)
    # The product moves the low bit of each of a word's 8 bytes into its top byte.
    return (flat.view(torch.int64) * 0x0102040810204080).bitwise_right_shift_(56).to(torch.uint8)


def unpack(bits: Tensor, layout: Buffer) -> Tensor:
    # Copy the byte into each of a word's 8, and keep bit i in byte i.
    words = (bits.to(torch.int64) * 0x0101010101010101) & (0x8040201008040201 - 2**64)
    return words.view(torch.uint8)[: math.prod(layout.shape)].bool().as_strided(layout.shape, layout.strides)
