"""The activations in several nodes, where ONNX's own is missing or cannot take the parameters.

x is typed. A parameter is a number, or a value of x's type. ±inf gives the limit, as far as the nodes themselves do.
"""

import math

from onnxscript import opset18 as op

from .._formulas.activations import FAR, GELU_CUBIC, GELU_LINEAR
from .values import Value, cast, dtype_of, is_value, typed


def _like(x: Value, parameter: Value | float) -> Value:
    return cast(parameter, dtype_of(x))


def _times(factor: Value | float, x: Value) -> Value:
    """factor · x, where 0 · ±inf is the limit in x, 0."""
    if is_value(factor) or factor == 0:
        bounded = op.Clip(x, _like(x, -1), _like(x, 1))
        product = op.Mul(_like(x, factor), op.Where(op.Equal(factor, 0), bounded, x) if is_value(factor) else bounded)
        return typed(product, dtype_of(x))
    return x if factor == 1 else typed(op.Mul(_like(x, factor), x), dtype_of(x))


def _finite_below(x: Value) -> Value:
    """Changes no result of x · gate(x), but keeps -inf · 0 out of it."""
    return op.Max(x, _like(x, -FAR))


def leaky_relu(x: Value, alpha: Value) -> Value:
    return op.Where(op.Less(x, 0), _times(alpha, x), x)


def leaky_relu_max(x: Value, alpha: Value | float) -> Value:
    return op.Max(x, _times(alpha, x))


def thresholded_relu(x: Value, alpha: Value) -> Value:
    return op.Where(op.LessOrEqual(x, alpha), _like(x, 0), x)


def clip(x: Value, alpha: Value | float, beta: Value | float) -> Value:
    return op.Max(op.Min(x, _like(x, beta)), _like(x, alpha))


def hard_sigmoid(x: Value, alpha: Value | float, beta: Value | float) -> Value:
    return op.Clip(op.Add(_times(alpha, x), _like(x, beta)), _like(x, 0), _like(x, 1))


def hard_swish(x: Value) -> Value:
    return op.Mul(_finite_below(x), op.HardSigmoid(x, alpha=1 / 6, beta=0.5))


def scaled_tanh(x: Value, alpha: Value | float, beta: Value | float) -> Value:
    return op.Mul(_like(x, alpha), op.Tanh(_times(beta, x)))


def elu(x: Value, alpha: Value | float) -> Value:
    return op.Where(op.Less(x, 0), op.Mul(_like(x, alpha), op.Elu(x)), x)


def selu(x: Value, alpha: Value | float, beta: Value | float) -> Value:
    return _times(beta, typed(elu(x, alpha), dtype_of(x)))


def softplus(x: Value, alpha: Value | float, beta: Value | float) -> Value:
    return _times(alpha, typed(op.Softplus(_times(beta, x)), dtype_of(x)))


def silu(x: Value) -> Value:
    return op.Mul(_finite_below(x), op.Sigmoid(x))


def mish(x: Value) -> Value:
    return op.Mul(_finite_below(x), op.Tanh(op.Softplus(x)))


def gelu_erf(x: Value) -> Value:
    gate = op.Add(op.Erf(_times(math.sqrt(0.5), x)), _like(x, 1))
    return op.Mul(_finite_below(x), op.Mul(gate, _like(x, 0.5)))


def gelu_tanh(x: Value) -> Value:
    factor = op.Add(op.Mul(_times(GELU_CUBIC, x), x), _like(x, GELU_LINEAR))
    return op.Mul(_finite_below(x), op.Sigmoid(op.Mul(factor, x)))
