"""Subclasses of torch's activation modules, with the same constructors, meaning and `state_dict`."""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._api import activations as nv
from .._api.gated import gate_halves, gelu_form
from .._api.parameters import checked_number
from .._backends import backend_for, forced_backend
from .._compat import PLAIN_TYPES, is_direct, is_watched
from .._fuse.fuse import fuse
from .._ir.dtypes import FLOATS
from .._patch.helpers.known import only_inspects

# Torch means these three otherwise than our functions of like names, so they are fused from its own.
_prelu = fuse(F.prelu)
_softplus = fuse(F.softplus)
_hardsigmoid = fuse(F.hardsigmoid)
_HALF_END = torch.finfo(torch.float16).max


def _is_nested(input: Tensor) -> bool:
    """Our operators refuse nested tensors, but a TransformerEncoder makes them unasked. They get torch's forward."""
    return isinstance(input, Tensor) and input.is_nested


def _are_ascending_numbers(values: tuple[float, ...]) -> bool:
    return all(type(each) in (int, float) for each in values) and all(a < b for a, b in pairwise(values))


@only_inspects
def _is_torchs_job(input: Tensor, *ascending: float) -> bool:
    """For the piecewise-linear layers. On the CPU we would call the same kernels, but from Python in backward too.

    Torch keeps our rules only if the given numbers ascend: a slope above 0, and bounds in order that fit the type.
    """
    if _is_nested(input):
        return True
    if torch.compiler.is_compiling() or type(input) not in PLAIN_TYPES or not input.is_cpu:
        return False
    if input.dtype not in FLOATS or not is_direct((input,)) or is_watched():
        return False
    return _are_ascending_numbers(ascending) and backend_for(input.device, forced_backend()) == "eager"


def _bound(module: nn.Hardtanh, argument: str, input: Tensor) -> float:
    operation = type(module).__name__
    value = checked_number(operation, argument, getattr(module, argument))
    if not isinstance(input, Tensor) or input.is_floating_point():
        return float(value)
    if not math.isfinite(value):
        raise RuntimeError(f"{operation}: {argument} must be finite for {input.dtype}, not {value}")
    return int(value)  # torch keeps an integer's type


def _hardtanh(module: nn.Hardtanh, input: Tensor) -> Tensor:
    if _is_torchs_job(input, -_HALF_END, module.min_val, module.max_val, _HALF_END):
        return nn.Hardtanh.forward(module, input)
    low, high = _bound(module, "min_val", input), _bound(module, "max_val", input)
    return nv.clip(input, low, high, inplace=module.inplace)


class ReLU(nn.ReLU):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) if _is_torchs_job(input) else nv.relu(input, inplace=self.inplace)


class ReLU6(nn.ReLU6):
    def forward(self, input: Tensor) -> Tensor:
        return _hardtanh(self, input)


class Hardtanh(nn.Hardtanh):
    def forward(self, input: Tensor) -> Tensor:
        return _hardtanh(self, input)


class LeakyReLU(nn.LeakyReLU):
    def forward(self, input: Tensor) -> Tensor:
        if _is_torchs_job(input, 0, self.negative_slope, _HALF_END):
            return super().forward(input)
        return nv.leaky_relu(input, self.negative_slope, inplace=self.inplace)


class PReLU(nn.PReLU):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) if _is_nested(input) else _prelu(input, self.weight)


class ELU(nn.ELU):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) if _is_nested(input) else nv.elu(input, self.alpha, inplace=self.inplace)


class SELU(nn.SELU):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) if _is_nested(input) else nv.selu(input, inplace=self.inplace)


class Sigmoid(nn.Sigmoid):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) if _is_nested(input) else nv.sigmoid(input)


class Tanh(nn.Tanh):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) if _is_nested(input) else nv.tanh(input)


class Softsign(nn.Softsign):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) if _is_nested(input) else nv.softsign(input)


class Softplus(nn.Softplus):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) if _is_nested(input) else _softplus(input, self.beta, self.threshold)


class Hardsigmoid(nn.Hardsigmoid):
    def forward(self, input: Tensor) -> Tensor:
        if _is_nested(input):
            return super().forward(input)
        return nv.hard_sigmoid(input, 1 / 6, 0.5, inplace=True) if self.inplace else _hardsigmoid(input)


class Hardswish(nn.Hardswish):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) if _is_nested(input) else nv.hard_swish(input, inplace=self.inplace)


class GELU(nn.GELU):
    def forward(self, input: Tensor) -> Tensor:
        if _is_nested(input):
            return super().forward(input)
        return nv.activation(input, gelu_form("GELU", self.approximate))


class SiLU(nn.SiLU):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) if _is_nested(input) else nv.silu(input, inplace=self.inplace)


class Mish(nn.Mish):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) if _is_nested(input) else nv.mish(input, inplace=self.inplace)


class GLU(nn.GLU):
    def forward(self, input: Tensor) -> Tensor:
        if _is_nested(input):
            return super().forward(input)
        return gate_halves("GLU", "sigmoid", input, self.dim, gate=1)
