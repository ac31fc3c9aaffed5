"""The activations and their slopes, in float32 and float64."""

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def relu(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0.0, x)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + libdevice.exp(-x))


@triton.jit
def sigmoid_slope(x: tl.tensor) -> tl.tensor:
    e = libdevice.exp(-tl.abs(x))
    return e / ((1 + e) * (1 + e))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return libdevice.tanh(x)


@triton.jit
def tanh_slope(x: tl.tensor) -> tl.tensor:
    return 4 * sigmoid_slope(2 * x)


@triton.jit
def leaky_relu(x: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    return tl.where(x >= 0, x, alpha * x)


@triton.jit
def leaky_relu_max(x: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    return tl.where(alpha * x > x, alpha * x, x)


@triton.jit
def elu(x: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, x, alpha * libdevice.expm1(x))


@triton.jit
def elu_slope(x: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, 1.0, alpha * libdevice.exp(x))


@triton.jit
def selu(x: tl.tensor, alpha: tl.tensor, beta: tl.tensor) -> tl.tensor:
    return beta * elu(x, alpha)


@triton.jit
def selu_slope(x: tl.tensor, alpha: tl.tensor, beta: tl.tensor) -> tl.tensor:
    return beta * elu_slope(x, alpha)


@triton.jit
def softsign(x: tl.tensor) -> tl.tensor:
    return x / (1 + tl.abs(x))


@triton.jit
def softsign_slope(x: tl.tensor) -> tl.tensor:
    r = 1 / (1 + tl.abs(x))
    return r * r


@triton.jit
def softplus(x: tl.tensor, alpha: tl.tensor, beta: tl.tensor) -> tl.tensor:
    z = beta * x
    return alpha * (relu(z) + libdevice.log1p(libdevice.exp(-tl.abs(z))))


@triton.jit
def softplus_slope(x: tl.tensor, alpha: tl.tensor, beta: tl.tensor) -> tl.tensor:
    return alpha * beta * sigmoid(beta * x)


@triton.jit
def clip(x: tl.tensor, alpha: tl.tensor, beta: tl.tensor) -> tl.tensor:
    y = tl.where(x > beta, beta, x)
    return tl.where(y < alpha, alpha, y)


@triton.jit
def hard_sigmoid(x: tl.tensor, alpha: tl.tensor, beta: tl.tensor) -> tl.tensor:
    y = alpha * x + beta
    return tl.where(y > 1, 1.0, relu(y))


@triton.jit
def scaled_tanh(x: tl.tensor, alpha: tl.tensor, beta: tl.tensor) -> tl.tensor:
    return alpha * tanh(beta * x)


@triton.jit
def scaled_tanh_slope(x: tl.tensor, alpha: tl.tensor, beta: tl.tensor) -> tl.tensor:
    return alpha * beta * tanh_slope(beta * x)


@triton.jit
def thresholded_relu(x: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    return tl.where(x <= alpha, 0.0, x)


@triton.jit
def gelu_erf(x: tl.tensor) -> tl.tensor:
    return 0.5 * x * libdevice.erfc(x * -0.7071067811865476)


@triton.jit
def gelu_erf_slope(x: tl.tensor) -> tl.tensor:
    return 0.5 * libdevice.erfc(x * -0.7071067811865476) + 0.3989422804014327 * x * libdevice.exp(-0.5 * x * x)


@triton.jit
def gelu_tanh(x: tl.tensor) -> tl.tensor:
    return x * sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))


@triton.jit
def gelu_tanh_slope(x: tl.tensor) -> tl.tensor:
    z = x * (1.5957691216057308 + 0.07135481627260025 * x * x)
    return sigmoid(z) + x * (1.5957691216057308 + 0.21406444881780073 * x * x) * sigmoid_slope(z)


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * sigmoid(x)


@triton.jit
def silu_slope(x: tl.tensor) -> tl.tensor:
    return sigmoid(x) + x * sigmoid_slope(x)


@triton.jit
def mish(x: tl.tensor) -> tl.tensor:
    return x * tanh(libdevice.log1p(libdevice.exp(x)))


@triton.jit
def mish_slope(x: tl.tensor) -> tl.tensor:
    s = libdevice.log1p(libdevice.exp(x))
    return tanh(s) + x * tanh_slope(s) * sigmoid(x)


@triton.jit
def hard_swish(x: tl.tensor) -> tl.tensor:
    return tl.where(x >= 3, x, tl.where(x <= -3, 0.0, x * (x + 3) / 6))


@triton.jit
def hard_swish_slope(x: tl.tensor) -> tl.tensor:
    return tl.where(x >= 3, 1.0, tl.where(x <= -3, 0.0, (x + 1.5) / 3))
