"""A tensor's geometry. A plan holds all that the geometry decides."""

import torch
from torch import Tensor

from .._backends.task import Buffer
from .._compat import MISALIGNED
from .._ir.shapes import Shape, Strides

Geometry = tuple[torch.dtype, Shape, Strides, bool, torch.device]  # a Buffer's fields, then the device


def geometry(tensor: Tensor) -> Geometry:
    return tensor.dtype, tensor.shape, tensor.stride(), not tensor.data_ptr() & MISALIGNED, tensor.device


def buffer_of(at: Geometry) -> Buffer:
    return Buffer(at[0], tuple(at[1]), at[2], at[3])


def saved_buffer(expected: Buffer, device: torch.device, at: Geometry | None) -> Buffer:
    """An unpack hook or `module.half()` can change a saved tensor, which the kernel would then misread."""
    dtype, shape, *_ = expected.stored
    if at and (at[0], at[1], at[-1]) != (dtype, shape, device):
        raise RuntimeError(
            f"nvops: a tensor saved for backward was {dtype} of shape {shape} on {device}, "
            f"but came back as {at[0]} of shape {tuple(at[1])} on {at[-1]}"
        )
    return buffer_of(at) if at and not expected.packed else expected
