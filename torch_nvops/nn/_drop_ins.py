"""Subclasses of torch's activation modules, with the same constructors, meaning and `state_dict`."""

import torch.nn.functional as F
from torch import Tensor, nn

from .._api import activations as nv
from .._api.gated import gelu_form
from .._api.halves import gate_halves
from .._fuse.fuse import fuse

_prelu, _softplus, _hardsigmoid = fuse(F.prelu), fuse(F.softplus), fuse(F.hardsigmoid)


def _hardtanh(module: nn.Hardtanh, input: Tensor) -> Tensor:
    number = (
        int if isinstance(input, Tensor) and not input.is_floating_point() else float
    )  # torch keeps an integer's type
    return nv.clip(input, number(module.min_val), number(module.max_val), inplace=module.inplace)


class ReLU(nn.ReLU):
    def forward(self, input: Tensor) -> Tensor:
        return nv.relu(input, inplace=self.inplace)


class ReLU6(nn.ReLU6):
    def forward(self, input: Tensor) -> Tensor:
        return _hardtanh(self, input)


class Hardtanh(nn.Hardtanh):
    def forward(self, input: Tensor) -> Tensor:
        return _hardtanh(self, input)


class LeakyReLU(nn.LeakyReLU):
    def forward(self, input: Tensor) -> Tensor:
        return nv.leaky_relu(input, self.negative_slope, inplace=self.inplace)


class PReLU(nn.PReLU):
    def forward(self, input: Tensor) -> Tensor:
        return _prelu(input, self.weight)


class ELU(nn.ELU):
    def forward(self, input: Tensor) -> Tensor:
        return nv.elu(input, self.alpha, inplace=self.inplace)


class SELU(nn.SELU):
    def forward(self, input: Tensor) -> Tensor:
        return nv.selu(input, inplace=self.inplace)


class Sigmoid(nn.Sigmoid):
    def forward(self, input: Tensor) -> Tensor:
        return nv.sigmoid(input)


class Tanh(nn.Tanh):
    def forward(self, input: Tensor) -> Tensor:
        return nv.tanh(input)


class Softsign(nn.Softsign):
    def forward(self, input: Tensor) -> Tensor:
        return nv.softsign(input)


class Softplus(nn.Softplus):
    def forward(self, input: Tensor) -> Tensor:
        return _softplus(input, self.beta, self.threshold)


class Hardsigmoid(nn.Hardsigmoid):
    def forward(self, input: Tensor) -> Tensor:
        if self.inplace:
            return nv.hard_sigmoid(input, 1 / 6, 0.5, inplace=True)
        return _hardsigmoid(input)


class Hardswish(nn.Hardswish):
    def forward(self, input: Tensor) -> Tensor:
        return nv.hard_swish(input, inplace=self.inplace)


class GELU(nn.GELU):
    def forward(self, input: Tensor) -> Tensor:
        return nv.activation(input, gelu_form("GELU", self.approximate))


class SiLU(nn.SiLU):
    def forward(self, input: Tensor) -> Tensor:
        return nv.silu(input, inplace=self.inplace)


class Mish(nn.Mish):
    def forward(self, input: Tensor) -> Tensor:
        return nv.mish(input, inplace=self.inplace)


class GLU(nn.GLU):
    def forward(self, input: Tensor) -> Tensor:
        return gate_halves("GLU", "sigmoid", input, self.dim, gate=1)
