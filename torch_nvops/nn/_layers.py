"""The elementwise modules that torch does not have. Their arguments are attributes, and may be set later."""

from enum import IntEnum
from typing import Any

from torch import Tensor, nn

from .._api import activations as nv
from .._api.enums import ActivationType, UnaryOperation, member
from .._api.gated import geglu, gelu_form, swiglu
from .._api.halves import gate_halves
from .._api.operator import Parameter
from .._api.unary import unary


class Layer(nn.Module):
    """Shows the attributes that `_shown` names."""

    _shown: tuple[str, ...] = ()

    def extra_repr(self) -> str:
        values = {name: getattr(self, name) for name in self._shown}
        return ", ".join(f"{name}={_shown(value)}" for name, value in values.items() if value is not None)


def _shown(value: Any) -> Any:
    return f"tensor{tuple(value.shape)}" if isinstance(value, Tensor) else getattr(value, "name", value)


class ChosenByEnum(Layer):
    """Its `op` may be set in any spelling, and reads as a member of `_enum`."""

    _enum: type[IntEnum]
    op: Any

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, member(type(self).__name__, value, self._enum) if name == "op" else value)


class Activation(ChosenByEnum):
    """TensorRT's activation layer. A parameter left as None takes the activation's default.

    >>> layer = nv.nn.Activation("LeakyRelu", 0.5)
    >>> layer.alpha = 0.25
    >>> layer(torch.tensor([-4.0, 4.0]))
    tensor([-1.,  4.])
    """

    _enum, _shown = ActivationType, ("op", "alpha", "beta")

    def __init__(self, op: ActivationType | int | str, alpha: Parameter | None = None, beta: Parameter | None = None):
        super().__init__()
        self.op, self.alpha, self.beta = op, alpha, beta

    def forward(self, input: Tensor) -> Tensor:
        return nv.activation(input, self.op, self.alpha, self.beta)


class Unary(ChosenByEnum):
    """TensorRT's unary layer."""

    _enum, _shown = UnaryOperation, ("op",)

    def __init__(self, op: UnaryOperation | int | str) -> None:
        super().__init__()
        self.op = op

    def forward(self, input: Tensor) -> Tensor:
        return unary(input, self.op)


class Clip(Layer):
    """max(alpha, min(beta, x))."""

    _shown = ("alpha", "beta")

    def __init__(self, alpha: Parameter, beta: Parameter) -> None:
        super().__init__()
        self.alpha, self.beta = alpha, beta

    def forward(self, input: Tensor) -> Tensor:
        return nv.clip(input, self.alpha, self.beta)


class ScaledTanh(Layer):
    """alpha·tanh(beta·x)."""

    _shown = ("alpha", "beta")

    def __init__(self, alpha: Parameter = 1.0, beta: Parameter = 1.0) -> None:
        super().__init__()
        self.alpha, self.beta = alpha, beta

    def forward(self, input: Tensor) -> Tensor:
        return nv.scaled_tanh(input, self.alpha, self.beta)


class ThresholdedReLU(Layer):
    """x where x > alpha, else 0."""

    _shown = ("alpha",)

    def __init__(self, alpha: Parameter = 1.0) -> None:
        super().__init__()
        self.alpha = alpha

    def forward(self, input: Tensor) -> Tensor:
        return nv.thresholded_relu(input, self.alpha)


class LeakyReLUMax(Layer):
    """max(x, alpha·x): TensorFlow's LeakyRelu."""

    _shown = ("alpha",)

    def __init__(self, alpha: Parameter = 0.2) -> None:
        super().__init__()
        self.alpha = alpha

    def forward(self, input: Tensor) -> Tensor:
        return nv.leaky_relu_max(input, self.alpha)


class SwiGLU(Layer):
    """silu(gate) · up. Given one tensor, its first half along `dim` is the gate; torch's GLU gates with the second."""

    _shown = ("dim",)

    def __init__(self, dim: int = -1) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, gate: Tensor, up: Tensor | None = None) -> Tensor:
        return gate_halves("SwiGLU", "silu", gate, self.dim, gate=0) if up is None else swiglu(gate, up)


class GeGLU(Layer):
    """gelu(gate) · up. Given one tensor, its first half along `dim` is the gate."""

    _shown = ("approximate", "dim")

    def __init__(self, approximate: str = "none", dim: int = -1) -> None:
        super().__init__()
        gelu_form("GeGLU", approximate)
        self.approximate, self.dim = approximate, dim

    def forward(self, gate: Tensor, up: Tensor | None = None) -> Tensor:
        if up is None:
            return gate_halves("GeGLU", gelu_form("GeGLU", self.approximate), gate, self.dim, gate=0)
        return geglu(gate, up, self.approximate)
