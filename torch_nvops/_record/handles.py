"""What stands for a tensor while calls are being recorded."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Final

import torch
from torch import Tensor

if TYPE_CHECKING:
    from .signatures import Signature

# A plain tuple, since one is made for every operand of every call: shape, dtype, device and layout.
TensorType = tuple[torch.Size, torch.dtype, torch.device, torch.layout]
SHAPE: Final = 0
DTYPE: Final = 1
DEVICE: Final = 2
LAYOUT: Final = 3

type_of: Callable[[Tensor], TensorType] = attrgetter("shape", "dtype", "device", "layout")


def bytes_of(type: TensorType) -> int:
    return type[0].numel() * type[1].itemsize


class Handle:
    """A tensor, or the step that will give one. It is *pending* until it has its tensor.

    It has no `__init__`, which would double the cost of making one. Whoever makes it sets what will be read.
    """

    __slots__ = (
        "claims",
        "mailbox",
        "number",
        "origin",
        "place",
        "position",
        "replayed",
        "scalar",
        "signature",
        "tensor",
    )

    tensor: Any  # a Tensor, or None

    # Of a recorded step:
    signature: Signature
    position: int  # on its tape, while it is pending
    scalar: float | None  # the operand that is a number, in `x * 0.5` and its like

    # Only `nv.patch` sets these:
    claims: int  # how the program may still use it; see `_patch/claims.py`
    place: Any  # where in the model it was recorded
    origin: Any  # how to get it again in backward, or None
    mailbox: Any  # where its readers post their gradients, or None
    number: int  # among the steps of a checkpoint's forward
    replayed: Any  # its step in a checkpoint's recomputation

    # What rewritten code may ask without having it computed:

    @property
    def shape(self) -> torch.Size:
        tensor = self.tensor
        return self.signature.type[0] if tensor is None else tensor.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.signature.type[1] if self.tensor is None else self.tensor.dtype

    @property
    def device(self) -> torch.device:
        return self.signature.type[2] if self.tensor is None else self.tensor.device

    @property
    def layout(self) -> torch.layout:
        return torch.strided if self.tensor is None else self.tensor.layout

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def is_nested(self) -> bool:
        return self.tensor is not None and self.tensor.is_nested

    def size(self, dim: int | None = None) -> torch.Size | int:
        if self.tensor is not None:
            return self.tensor.size() if dim is None else self.tensor.size(dim)
        if dim is None:
            return self.shape
        return self.shape[dim] if type(dim) is int else self.signature.sample.size(dim)

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return self.shape.numel()

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def share(self, claim: int) -> Handle:
        self.claims += claim
        return self

    def release(self, claim: int) -> None:
        self.claims -= claim

    def __repr__(self) -> str:
        """For a debugger, which shows the variables of a rewritten function as they are."""
        if self.tensor is not None:
            return repr(self.tensor)
        return f"<a {self.dtype} tensor of shape {tuple(self.shape)} that nv.patch has not computed yet>"
