"""The activations.

Each takes `inplace=True` or `out=`. A parameter is a real number, or a tensor that broadcasts and gets a gradient.
"""

from typing import Any

from torch import Tensor

from .._runtime.library import define_composite
from .enums import ActivationType, operator_name
from .operator import OPERATORS, Parameter, register


@register
def relu(x: Tensor, *, inplace: bool = False, out: Tensor | None = None) -> Tensor:
    """max(x, 0).

    >>> nv.relu(torch.tensor([-1.0, 2.0]))
    tensor([0., 2.])
    """
    return OPERATORS["relu"].call(x, (), inplace, out)


@register
def sigmoid(x: Tensor, *, inplace: bool = False, out: Tensor | None = None) -> Tensor:
    """1 / (1 + e⁻ˣ).

    >>> nv.sigmoid(torch.tensor([-1.0, 2.0]))
    tensor([0.2689, 0.8808])
    """
    return OPERATORS["sigmoid"].call(x, (), inplace, out)


@register
def tanh(x: Tensor, *, inplace: bool = False, out: Tensor | None = None) -> Tensor:
    """The hyperbolic tangent.

    >>> nv.tanh(torch.tensor([-1.0, 2.0]))
    tensor([-0.7616,  0.9640])
    """
    return OPERATORS["tanh"].call(x, (), inplace, out)


@register
def leaky_relu(x: Tensor, alpha: Parameter = 0.01, *, inplace: bool = False, out: Tensor | None = None) -> Tensor:
    """x where x ≥ 0, else alpha·x.

    >>> nv.leaky_relu(torch.tensor([-1.0, 2.0]))
    tensor([-0.0100,  2.0000])
    """
    return OPERATORS["leaky_relu"].call(x, (alpha,), inplace, out)


@register
def elu(x: Tensor, alpha: Parameter = 1.0, *, inplace: bool = False, out: Tensor | None = None) -> Tensor:
    """x where x ≥ 0, else alpha·(eˣ − 1).

    >>> nv.elu(torch.tensor([-1.0, 2.0]))
    tensor([-0.6321,  2.0000])
    """
    return OPERATORS["elu"].call(x, (alpha,), inplace, out)


@register
def selu(
    x: Tensor,
    alpha: Parameter = 1.6732632423543772,
    beta: Parameter = 1.0507009873554805,
    *,
    inplace: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """beta·x where x > 0, else beta·alpha·(eˣ − 1).

    >>> nv.selu(torch.tensor([-1.0, 2.0]))
    tensor([-1.1113,  2.1014])
    """
    return OPERATORS["selu"].call(x, (alpha, beta), inplace, out)


@register
def softsign(x: Tensor, *, inplace: bool = False, out: Tensor | None = None) -> Tensor:
    """x / (1 + |x|).

    >>> nv.softsign(torch.tensor([-1.0, 2.0]))
    tensor([-0.5000,  0.6667])
    """
    return OPERATORS["softsign"].call(x, (), inplace, out)


@register
def softplus(
    x: Tensor, *, alpha: Parameter = 1.0, beta: Parameter = 1.0, inplace: bool = False, out: Tensor | None = None
) -> Tensor:
    """alpha·log(1 + e^(beta·x)), with no threshold. Pass them by name: in `F.softplus(x, 2)`, 2 is beta.

    >>> nv.softplus(torch.tensor([-1.0, 2.0]))
    tensor([0.3133, 2.1269])
    """
    return OPERATORS["softplus"].call(x, (alpha, beta), inplace, out)


@register
def clip(x: Tensor, alpha: Parameter, beta: Parameter, *, inplace: bool = False, out: Tensor | None = None) -> Tensor:
    """max(alpha, min(beta, x)). Unlike `torch.clamp`, it is alpha where alpha > beta.

    >>> nv.clip(torch.tensor([-1.0, 2.0]), 0, 1.5)
    tensor([0.0000, 1.5000])
    """
    return OPERATORS["clip"].call(x, (alpha, beta), inplace, out)


@register
def hard_sigmoid(
    x: Tensor, alpha: Parameter = 0.2, beta: Parameter = 0.5, *, inplace: bool = False, out: Tensor | None = None
) -> Tensor:
    """max(0, min(1, alpha·x + beta)). The default slope is ONNX's; torch's is 1/6.

    >>> nv.hard_sigmoid(torch.tensor([-1.0, 2.0]))
    tensor([0.3000, 0.9000])
    """
    return OPERATORS["hard_sigmoid"].call(x, (alpha, beta), inplace, out)


@register
def scaled_tanh(
    x: Tensor, alpha: Parameter = 1.0, beta: Parameter = 1.0, *, inplace: bool = False, out: Tensor | None = None
) -> Tensor:
    """alpha·tanh(beta·x).

    >>> nv.scaled_tanh(torch.tensor([-1.0, 2.0]))
    tensor([-0.7616,  0.9640])
    """
    return OPERATORS["scaled_tanh"].call(x, (alpha, beta), inplace, out)


@register
def thresholded_relu(x: Tensor, alpha: Parameter = 1.0, *, inplace: bool = False, out: Tensor | None = None) -> Tensor:
    """x where x > alpha, else 0.

    >>> nv.thresholded_relu(torch.tensor([-1.0, 2.0]))
    tensor([0., 2.])
    """
    return OPERATORS["thresholded_relu"].call(x, (alpha,), inplace, out)


@register
def gelu_erf(x: Tensor, *, inplace: bool = False, out: Tensor | None = None) -> Tensor:
    """x·Φ(x), where Φ is the normal distribution function.

    >>> nv.gelu_erf(torch.tensor([-1.0, 2.0]))
    tensor([-0.1587,  1.9545])
    """
    return OPERATORS["gelu_erf"].call(x, (), inplace, out)


@register
def gelu_tanh(x: Tensor, *, inplace: bool = False, out: Tensor | None = None) -> Tensor:
    """x·(1 + tanh(√(2/π)·(x + 0.044715·x³))) / 2.

    >>> nv.gelu_tanh(torch.tensor([-1.0, 2.0]))
    tensor([-0.1588,  1.9546])
    """
    return OPERATORS["gelu_tanh"].call(x, (), inplace, out)


@register
def leaky_relu_max(x: Tensor, alpha: Parameter = 0.2, *, inplace: bool = False, out: Tensor | None = None) -> Tensor:
    """max(x, alpha·x): TensorFlow's LeakyRelu. It differs from `leaky_relu` for alpha > 1.

    >>> nv.leaky_relu_max(torch.tensor([-1.0, 2.0]))
    tensor([-0.2000,  2.0000])
    """
    return OPERATORS["leaky_relu_max"].call(x, (alpha,), inplace, out)


@register
def silu(x: Tensor, *, inplace: bool = False, out: Tensor | None = None) -> Tensor:
    """x·sigmoid(x).

    >>> nv.silu(torch.tensor([-1.0, 2.0]))
    tensor([-0.2689,  1.7616])
    """
    return OPERATORS["silu"].call(x, (), inplace, out)


@register
def mish(x: Tensor, *, inplace: bool = False, out: Tensor | None = None) -> Tensor:
    """x·tanh(log(1 + eˣ)).

    >>> nv.mish(torch.tensor([-1.0, 2.0]))
    tensor([-0.3034,  1.9440])
    """
    return OPERATORS["mish"].call(x, (), inplace, out)


@register
def hard_swish(x: Tensor, *, inplace: bool = False, out: Tensor | None = None) -> Tensor:
    """x·max(0, min(1, x/6 + 1/2)).

    >>> nv.hard_swish(torch.tensor([-1.0, 2.0]))
    tensor([-0.3333,  1.6667])
    """
    return OPERATORS["hard_swish"].call(x, (), inplace, out)


def resolve(operation: str, op: Any, alpha: Parameter | None, beta: Parameter | None) -> tuple[str, tuple[Any, ...]]:
    """The activation that `op` names, and its parameters with defaults filled in."""
    name = operator_name(operation, op, ActivationType)
    defaults, parameters = OPERATORS[name].defaults, []
    for argument, value in (("alpha", alpha), ("beta", beta)):
        if argument in defaults:
            parameters.append(defaults[argument] if value is None else value)
            if parameters[-1] is None:
                raise ValueError(f"{operation}: {name} needs {argument}, which has no default")
    return name, tuple(parameters)


def activation(
    x: Tensor,
    op: ActivationType | int | str,
    alpha: Parameter | None = None,
    beta: Parameter | None = None,
    *,
    inplace: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """The activation that `op` names. As in TensorRT, a parameter that it does not have is ignored.

    >>> nv.activation(torch.tensor([-1.0, 2.0]), "kLEAKY_RELU", 0.5)
    tensor([-0.5000,  2.0000])
    """
    name, parameters = resolve("activation", op, alpha, beta)
    return OPERATORS[name].call(x, parameters, inplace, out)


define_composite("activation(Tensor x, int op, Scalar? alpha=None, Scalar? beta=None) -> Tensor", activation)
