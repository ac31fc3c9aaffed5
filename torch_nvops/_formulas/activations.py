"""The activations and their slopes."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from . import inductor

ONE_PASS = frozenset({"relu", "sigmoid", "tanh", "leaky_relu", "thresholded_relu", "clip", "elu"})
"""The values that are one torch call when their parameters are floats."""

LOG2_E = math.log2(math.e)  # on the CPU, `exp2` is the faster exponential

# e^-FAR is 0 even in float64. Clamping x to it changes no finite result, and keeps inf · 0 out of the tails.
FAR = 1000.0
# Past STRAIGHT, 1 + eˣ is eˣ even in float64, and yet e²ˣ fits in float32.
STRAIGHT = 40.0

# gelu_tanh is x · sigmoid(x · (LINEAR + CUBIC · x²)), since 1 + tanh z = 2 · sigmoid(2z) and the former cancels.
GELU_LINEAR = math.sqrt(8 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR


def _times(factor: Tensor | float, x: Tensor) -> Tensor:
    """factor · x, where 0 · ±inf is the limit in x, 0."""
    if isinstance(factor, Tensor):
        return factor * torch.where((factor == 0) & x.isinf(), 0, x)
    return factor * (x.clamp(-1, 1) if factor == 0 else x)


def _logistic(z: Tensor) -> tuple[Tensor, Tensor]:
    """p = sigmoid(z) and 1 − p, each accurate in its own tail."""
    return torch.sigmoid(z), torch.sigmoid(-z)


def relu(x: Tensor) -> Tensor:
    return torch.relu(x)


def leaky_relu(x: Tensor, alpha: Tensor | float) -> Tensor:
    if isinstance(alpha, Tensor):
        return _times(alpha, x.clamp_max(0)).add_(torch.relu(x))
    return torch.relu(x) if alpha == 0 else F.leaky_relu(x, alpha)


def leaky_relu_max(x: Tensor, alpha: Tensor | float) -> Tensor:
    if isinstance(alpha, Tensor) or alpha > 1:
        return torch.maximum(x, _times(alpha, x))
    return leaky_relu(x, alpha)


def thresholded_relu(x: Tensor, alpha: Tensor | float) -> Tensor:
    return torch.where(x <= alpha, 0, x) if isinstance(alpha, Tensor) else F.threshold(x, alpha, 0)


def clip(x: Tensor, alpha: Tensor | float, beta: Tensor | float) -> Tensor:
    if isinstance(alpha, Tensor) or isinstance(beta, Tensor):
        return x.clamp_max(beta).clamp_min(alpha)
    return x.clamp(alpha, max(alpha, beta))


def hard_sigmoid(x: Tensor, alpha: Tensor | float, beta: Tensor | float) -> Tensor:
    return (_times(alpha, x) + beta).clamp_(0, 1)


def hard_swish(x: Tensor) -> Tensor:
    x = x.clamp_min(-3)
    return (x + 3).clamp_max_(6).mul_(1 / 6).mul_(x)  # torch's own multiplies by x first, which overflows


def hard_swish_slope(x: Tensor) -> Tensor:
    x = F.hardtanh(x, -3, 3)
    return torch.sub(x + 1.5, (x / 3).trunc(), alpha=1.5) / 3  # it jumps by ½ at each end; dividing last keeps 0 exact


def sigmoid(x: Tensor) -> Tensor:
    return torch.sigmoid(x)


def sigmoid_slope(x: Tensor) -> Tensor:
    p, q = _logistic(x)
    return p * q


def tanh(x: Tensor) -> Tensor:
    return torch.tanh(x)


def tanh_slope(x: Tensor) -> Tensor:
    return 4 * sigmoid_slope(2 * x)


def scaled_tanh(x: Tensor, alpha: Tensor | float, beta: Tensor | float) -> Tensor:
    return alpha * _times(beta, x).tanh_()


def scaled_tanh_slope(x: Tensor, alpha: Tensor | float, beta: Tensor | float) -> Tensor:
    p, q = _logistic(_times(beta, x))
    sech = 2 * p * q / torch.addcmul(p * p, q, q)
    return (alpha * sech) * (beta * sech)  # sech² alone could underflow, and alpha · beta overflow


def elu(x: Tensor, alpha: Tensor | float) -> Tensor:
    if isinstance(alpha, Tensor) or inductor.may_compile(x):
        return torch.relu(x) + alpha * inductor.expm1_of_negative(x.clamp_max(0))
    return F.elu(x, alpha)


def elu_slope(x: Tensor, alpha: Tensor | float) -> Tensor:
    return selu_slope(x, alpha, 1.0)


def selu(x: Tensor, alpha: Tensor | float, beta: Tensor | float) -> Tensor:
    return _times(beta, elu(x, alpha))


def selu_slope(x: Tensor, alpha: Tensor | float, beta: Tensor | float) -> Tensor:
    root = torch.exp2(x.clamp_max(0) * (LOG2_E / 2))  # eˣ itself underflows before alpha · beta · eˣ does
    positive = torch.relu(x).sign()
    return torch.addcmul(positive, 1 - positive, alpha * root) * (beta * root)


def softsign(x: Tensor) -> Tensor:
    x = x.clamp(-(2.0**60), 2.0**60)
    return x / x.abs().add_(1)


def softsign_slope(x: Tensor) -> Tensor:
    return (1 + x.abs()).reciprocal().square()


def softplus(x: Tensor, alpha: Tensor | float, beta: Tensor | float) -> Tensor:
    if not isinstance(alpha, Tensor) and not isinstance(beta, Tensor) and 2**-20 < abs(beta) < 2**20:
        y = F.softplus(x, beta, STRAIGHT)  # it divides by beta
        return y if alpha * beta == 1 else _times(alpha * beta, y)
    z = _times(beta, x)
    line = torch.where(z > 0, _times(alpha * beta, x), 0)  # z may overflow where alpha · z does not
    return line.add_(alpha * z.abs().neg_().exp_().log1p_())


def softplus_slope(x: Tensor, alpha: Tensor | float, beta: Tensor | float) -> Tensor:
    p, q = _logistic(_times(beta, x) * 0.5)  # sigmoid(βx) itself underflows before alpha · beta · sigmoid(βx) does
    return (alpha * p) * (beta * p / torch.addcmul(p * p, q, q))


def silu(x: Tensor) -> Tensor:
    return F.silu(x.clamp_min(-FAR), inplace=True)


def silu_slope(x: Tensor) -> Tensor:
    x = x.clamp(-FAR, FAR)
    p, q = _logistic(x)
    return torch.addcmul(p, p, x * q)


def gelu_erf(x: Tensor) -> Tensor:
    x = x.clamp_min(-FAR)
    return (x * -math.sqrt(0.5)).erfc_().mul_(0.5).mul_(x)  # torch's own takes 1 + erf, which cancels in the lower tail


def gelu_erf_slope(x: Tensor) -> Tensor:
    x = x.clamp(-FAR, FAR)
    bell = torch.exp2(x * x * (-LOG2_E / 2))
    return torch.addcmul(0.5 * torch.erfc(x * -math.sqrt(0.5)), x, bell, value=1 / math.sqrt(2 * math.pi))


def _odd_cubic(x: Tensor, linear: float, cubic: float) -> Tensor:
    return torch.addcmul(x.new_full((), linear), x, x, value=cubic) * x


def gelu_tanh(x: Tensor) -> Tensor:
    x = x.clamp_min(-FAR)
    return _odd_cubic(x, GELU_LINEAR, GELU_CUBIC).sigmoid_().mul_(x)


def gelu_tanh_slope(x: Tensor) -> Tensor:
    x = x.clamp(-FAR, FAR)
    p, q = _logistic(_odd_cubic(x, GELU_LINEAR, GELU_CUBIC))
    return torch.addcmul(p, p, _odd_cubic(x, GELU_LINEAR, 3 * GELU_CUBIC) * q)


def mish(x: Tensor) -> Tensor:
    e = x.clamp_max(STRAIGHT).mul_(LOG2_E).exp2_()
    n = (e + 2).mul_(e)
    return (n / (n + 2)).mul_(x.clamp_min(-FAR))  # tanh(softplus(x)) = n / (n + 2)


def mish_slope(x: Tensor) -> Tensor:
    x = x.clamp(-FAR, FAR)
    p, q = _logistic(x)  # tanh(softplus(x)) = (1 - q²) / (1 + q²)
    denominator = 1 + q * q
    return p / denominator * (1 + q + 4 * x * q * q / denominator)
