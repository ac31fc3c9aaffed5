"""TensorRT's fill layer."""

import torch
from torch import Tensor

from .._api.enums import FILLS, FillOperation
from .._api.fill import Device, Size, Steps, fill
from .._api.fill.arguments import LINSPACE, checked, checked_device, checked_dtype
from .._api.operator import Parameter
from ._layers import ChosenByEnum


class Fill(ChosenByEnum):
    """TensorRT's fill layer. `forward` overrides arguments for one call, and the result follows the module's `.to`.

    >>> layer = nv.nn.Fill((3,), "LINSPACE", beta=2).double()
    >>> layer(alpha=1)
    tensor([1., 3., 5.], dtype=torch.float64)
    """

    _enum = FillOperation
    _shown = ("shape", "op", "alpha", "beta", "seed")
    _like: Tensor

    def __init__(
        self,
        shape: Size,
        op: FillOperation | int | str,
        alpha: Parameter = 0,
        beta: Steps = 1,
        *,
        seed: int | None = None,
        dtype: torch.dtype | None = None,
        device: Device | None = None,
    ) -> None:
        super().__init__()
        self.shape, self.op, self.alpha, self.beta, self.seed = shape, op, alpha, beta, seed
        first = checked("Fill", FILLS[self.op], shape, alpha, beta, seed, None, dtype, device)
        # An empty buffer is what `.to` moves and converts.
        self.register_buffer("_like", torch.empty(0, dtype=first.dtype, device=first.device), persistent=False)

    @property
    def dtype(self) -> torch.dtype:
        return self._like.dtype

    @dtype.setter
    def dtype(self, dtype: torch.dtype) -> None:
        self._like = self._like.new_empty(0, dtype=checked_dtype("Fill", LINSPACE, dtype))  # `op` may change next

    @property
    def device(self) -> torch.device:
        return self._like.device

    @device.setter
    def device(self, device: Device) -> None:
        self._like = self._like.new_empty(0, device=checked_device("Fill", device))

    def forward(self, shape: Size | None = None, alpha: Parameter | None = None, beta: Steps | None = None) -> Tensor:
        return fill(
            self.shape if shape is None else shape,
            self.op,
            self.alpha if alpha is None else alpha,
            self.beta if beta is None else beta,
            seed=self.seed,
            dtype=self.dtype,
            device=self.device,
        )
