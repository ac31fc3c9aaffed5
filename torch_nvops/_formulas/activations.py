"""The activations and their slopes."""

import torch
from torch import Tensor

ONE_PASS: frozenset[str] = frozenset()


def relu(x: Tensor) -> Tensor:
    return torch.where(x < 0, 0.0, x)


def sigmoid(x: Tensor) -> Tensor:
    return 1 / (1 + torch.exp(-x))


def sigmoid_slope(x: Tensor) -> Tensor:
    e = torch.exp(-torch.abs(x))
    return e / ((1 + e) * (1 + e))


def tanh(x: Tensor) -> Tensor:
    return torch.tanh(x)


def tanh_slope(x: Tensor) -> Tensor:
    return 4 * sigmoid_slope(2 * x)


def leaky_relu(x: Tensor, alpha: Tensor | float) -> Tensor:
    return torch.where(x >= 0, x, alpha * x)


def leaky_relu_max(x: Tensor, alpha: Tensor | float) -> Tensor:
    return torch.where(alpha * x > x, alpha * x, x)


def elu(x: Tensor, alpha: Tensor | float) -> Tensor:
    return torch.where(x > 0, x, alpha * torch.expm1(x))


def elu_slope(x: Tensor, alpha: Tensor | float) -> Tensor:
    return torch.where(x > 0, 1.0, alpha * torch.exp(x))


def selu(x: Tensor, alpha: Tensor | float, beta: Tensor | float) -> Tensor:
    return beta * elu(x, alpha)


def selu_slope(x: Tensor, alpha: Tensor | float, beta: Tensor | float) -> Tensor:
    return beta * elu_slope(x, alpha)


def softsign(x: Tensor) -> Tensor:
    return x / (1 + torch.abs(x))


def softsign_slope(x: Tensor) -> Tensor:
    r = 1 / (1 + torch.abs(x))
    return r * r


def softplus(x: Tensor, alpha: Tensor | float, beta: Tensor | float) -> Tensor:
    z = beta * x
    return alpha * (relu(z) + torch.log1p(torch.exp(-torch.abs(z))))


def softplus_slope(x: Tensor, alpha: Tensor | float, beta: Tensor | float) -> Tensor:
    return alpha * beta * sigmoid(beta * x)


def clip(x: Tensor, alpha: Tensor | float, beta: Tensor | float) -> Tensor:
    y = torch.where(x > beta, beta, x)
    return torch.where(y < alpha, alpha, y)


def hard_sigmoid(x: Tensor, alpha: Tensor | float, beta: Tensor | float) -> Tensor:
    y = alpha * x + beta
    return torch.where(y > 1, 1.0, relu(y))


def scaled_tanh(x: Tensor, alpha: Tensor | float, beta: Tensor | float) -> Tensor:
    return alpha * tanh(beta * x)


def scaled_tanh_slope(x: Tensor, alpha: Tensor | float, beta: Tensor | float) -> Tensor:
    return alpha * beta * tanh_slope(beta * x)


def thresholded_relu(x: Tensor, alpha: Tensor | float) -> Tensor:
    return torch.where(x <= alpha, 0.0, x)


def gelu_erf(x: Tensor) -> Tensor:
    return 0.5 * x * torch.erfc(x * -0.7071067811865476)


def gelu_erf_slope(x: Tensor) -> Tensor:
    return 0.5 * torch.erfc(x * -0.7071067811865476) + 0.3989422804014327 * x * torch.exp(-0.5 * x * x)


def gelu_tanh(x: Tensor) -> Tensor:
    return x * sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))


def gelu_tanh_slope(x: Tensor) -> Tensor:
    z = x * (1.5957691216057308 + 0.07135481627260025 * x * x)
    return sigmoid(z) + x * (1.5957691216057308 + 0.21406444881780073 * x * x) * sigmoid_slope(z)


def silu(x: Tensor) -> Tensor:
    return x * sigmoid(x)


def silu_slope(x: Tensor) -> Tensor:
    return sigmoid(x) + x * sigmoid_slope(x)


def mish(x: Tensor) -> Tensor:
    return x * tanh(torch.log1p(torch.exp(x)))


def mish_slope(x: Tensor) -> Tensor:
    s = torch.log1p(torch.exp(x))
    return tanh(s) + x * tanh_slope(s) * sigmoid(x)


def hard_swish(x: Tensor) -> Tensor:
    return torch.where(x >= 3, x, torch.where(x <= -3, 0.0, x * (x + 3) / 6))


def hard_swish_slope(x: Tensor) -> Tensor:
    return torch.where(x >= 3, 1.0, torch.where(x <= -3, 0.0, (x + 1.5) / 3))
