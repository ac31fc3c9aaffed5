"""The activations.

Each takes `inplace=True` or `out=`. A parameter is a real number, or a tensor that broadcasts and gets a gradient.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._ir.op import Op
from .._ir.value import Value
from .._ops import FORWARDED, Forwarded, Spelling
from .._ops import activations as ops
from .._runtime.library import define_composite
from .enums import ActivationType, add_activation, operator_name
from .operator import OPERATORS, Parameter, public, spell_operator


def _activation(op: Op, *, by_name_only: bool = False) -> Callable[..., Tensor]:
    add_activation(op.name)
    return public(op, by_name_only=by_name_only)


relu = _activation(ops.relu)
sigmoid = _activation(ops.sigmoid)
tanh = _activation(ops.tanh)
leaky_relu = _activation(ops.leaky_relu)
elu = _activation(ops.elu)
selu = _activation(ops.selu)
softsign = _activation(ops.softsign)
softplus = _activation(ops.softplus, by_name_only=True)
clip = _activation(ops.clip)
hard_sigmoid = _activation(ops.hard_sigmoid)
scaled_tanh = _activation(ops.scaled_tanh)
thresholded_relu = _activation(ops.thresholded_relu)
gelu_erf = _activation(ops.gelu_erf)
gelu_tanh = _activation(ops.gelu_tanh)
leaky_relu_max = _activation(ops.leaky_relu_max)
silu = _activation(ops.silu)
mish = _activation(ops.mish)
hard_swish = _activation(ops.hard_swish)


def resolve(operation: str, op: Any, alpha: Parameter | None, beta: Parameter | None) -> tuple[str, tuple[Any, ...]]:
    """The activation that `op` names, and its parameters. alpha and beta are the first two."""
    name = operator_name(operation, op, ActivationType)
    given, parameters = (alpha, beta), []
    for position, (argument, default) in enumerate(OPERATORS[name].defaults.items()):
        value = given[position] if position < len(given) else None
        if value is None and default is None:
            raise ValueError(f"{operation}: {name} needs {argument}, which has no default")
        parameters.append(default if value is None else value)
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


def _record(x: Value, op: int, alpha: Any = None, beta: Any = None) -> Value:
    name, parameters = resolve("activation", op, alpha, beta)
    return OPERATORS[name].spelling(x, *parameters)


def _forwarded(x: Tensor, op: Any, alpha: Any = None, beta: Any = None, **flags: Any) -> Forwarded:
    name, parameters = resolve("activation", op, alpha, beta)
    operator = OPERATORS[name]
    named = dict(zip(operator.defaults, parameters, strict=True))
    return Forwarded(operator.function, (x,), named | flags)


FORWARDED[activation] = _forwarded
spell_operator(
    define_composite("activation(Tensor x, int op, Scalar? alpha=None, Scalar? beta=None) -> Tensor", activation),
    Spelling("activation", _record),
)
