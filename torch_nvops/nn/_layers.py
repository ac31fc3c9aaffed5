"""The elementwise modules that torch does not have. Their arguments are attributes, and may be set later."""

from enum import IntEnum
from typing import Any

from torch import Tensor, nn

from .._api import activations as nv
from .._api.enums import ActivationType, UnaryOperation, member
from .._api.gated import gate_halves, geglu, gelu_form, swiglu
from .._api.integers import checked_integer
from .._api.operator import Parameter
from .._api.unary import unary


class Layer(nn.Module):
    """Shows the attributes that `_shown` names."""

    _shown: tuple[str, ...] = ()

    def extra_repr(self) -> str:
        values = {name: getattr(self, name) for name in self._shown}
        return ", ".join(f"{name}={_brief(value)}" for name, value in values.items() if value is not None)


def _brief(value: object) -> object:
    if isinstance(value, Tensor):
        return f"tensor{tuple(value.shape)}"
    return getattr(value, "name", value)  # an enum's member goes by its name


class Elementwise(Layer):
    """Takes `inplace`, which torchvision and timm pass to every activation."""

    inplace = False  # pickles of 0.1.0 lack it

    def __init__(self, inplace: bool) -> None:
        super().__init__()
        self.inplace = inplace

    def extra_repr(self) -> str:
        return super().extra_repr() + (", inplace=True" if self.inplace else "")


class ChosenByEnum(Layer):
    """Its `op` may be set in any spelling, and reads as a member of `_enum`."""

    _enum: type[IntEnum]
    op: Any

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "op":
            value = member(type(self).__name__, value, self._enum)
        super().__setattr__(name, value)


class Activation(ChosenByEnum, Elementwise):
    """TensorRT's activation layer. A parameter left as None takes the activation's default.

    >>> layer = nv.nn.Activation("LeakyRelu", 0.5)
    >>> layer.alpha = 0.25
    >>> layer(torch.tensor([-4.0, 4.0]))
    tensor([-1.,  4.])
    """

    _enum = ActivationType
    _shown = ("op", "alpha", "beta")

    def __init__(
        self,
        op: ActivationType | int | str,
        alpha: Parameter | None = None,
        beta: Parameter | None = None,
        *,
        inplace: bool = False,
    ) -> None:
        super().__init__(inplace)
        self.op, self.alpha, self.beta = op, alpha, beta

    def forward(self, input: Tensor) -> Tensor:
        return nv.activation(input, self.op, self.alpha, self.beta, inplace=self.inplace)


class Unary(ChosenByEnum, Elementwise):
    """TensorRT's unary layer."""

    _enum = UnaryOperation
    _shown = ("op",)

    def __init__(self, op: UnaryOperation | int | str, *, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.op = op

    def forward(self, input: Tensor) -> Tensor:
        return unary(input, self.op, inplace=self.inplace)


class Clip(Elementwise):
    """max(alpha, min(beta, x))."""

    _shown = ("alpha", "beta")

    def __init__(self, alpha: Parameter, beta: Parameter, *, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.alpha, self.beta = alpha, beta

    def forward(self, input: Tensor) -> Tensor:
        return nv.clip(input, self.alpha, self.beta, inplace=self.inplace)


class ScaledTanh(Elementwise):
    """alpha·tanh(beta·x)."""

    _shown = ("alpha", "beta")

    def __init__(self, alpha: Parameter = 1.0, beta: Parameter = 1.0, *, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.alpha, self.beta = alpha, beta

    def forward(self, input: Tensor) -> Tensor:
        return nv.scaled_tanh(input, self.alpha, self.beta, inplace=self.inplace)


class ThresholdedReLU(Elementwise):
    """x where x > alpha, else 0."""

    _shown = ("alpha",)

    def __init__(self, alpha: Parameter = 1.0, *, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.alpha = alpha

    def forward(self, input: Tensor) -> Tensor:
        return nv.thresholded_relu(input, self.alpha, inplace=self.inplace)


class LeakyReLUMax(Elementwise):
    """max(x, alpha·x): TensorFlow's LeakyRelu."""

    _shown = ("alpha",)

    def __init__(self, alpha: Parameter = 0.2, *, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.alpha = alpha

    def forward(self, input: Tensor) -> Tensor:
        return nv.leaky_relu_max(input, self.alpha, inplace=self.inplace)


class SwiGLU(Layer):
    """silu(gate) · up. Given one tensor, its first half along `dim` is the gate; torch's GLU gates with the second."""

    _shown = ("dim",)

    def __init__(self, dim: int = -1) -> None:
        super().__init__()
        self.dim = checked_integer("SwiGLU", "dim", dim)

    def forward(self, gate: Tensor, up: Tensor | None = None) -> Tensor:
        return gate_halves("SwiGLU", "silu", gate, self.dim, gate=0) if up is None else swiglu(gate, up)


class GeGLU(Layer):
    """gelu(gate) · up. Given one tensor, its first half along `dim` is the gate."""

    _shown = ("approximate", "dim")

    def __init__(self, approximate: str = "none", dim: int = -1) -> None:
        super().__init__()
        gelu_form("GeGLU", approximate)  # a bad one raises now, not at the first call
        self.approximate = approximate
        self.dim = checked_integer("GeGLU", "dim", dim)

    def forward(self, gate: Tensor, up: Tensor | None = None) -> Tensor:
        if up is None:
            return gate_halves("GeGLU", gelu_form("GeGLU", self.approximate), gate, self.dim, gate=0)
        return geglu(gate, up, self.approximate)
