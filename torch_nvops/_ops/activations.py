"""Our activations, each beside its slope.

A smooth activation has three parts, so that derivatives of any order stay accurate in the tails:

    silu          its formula; its pullback is g · silu_slope(x)
    silu_slope    a primitive too, with a formula and a kernel of its own
    the slope's pullback, which is the second derivative, written in other operations

A piecewise-linear one selects with a comparison instead, so that backward can keep one bit an element. The formulas
take tensors, and their parameters as floats or tensors. The pullbacks and ONNX's `otherwise` take `Node`s.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._ir.dtypes import INTEGERS, computed_in
from .._ir.graph import Node
from .._ir.keeping import keeps_operands, keeps_operands_or_overwritten, keeps_result
from .._ir.op import Onnx, promoted
from . import inductor
from .arithmetic import eq
from .records import Gradients, Number, primitive, times
from .selection import maximum, minimum, where
from .unary import FAR, erf, exp, expm1, near, sign

LOG2_E = math.log2(math.e)  # on the CPU, `exp2` is the faster exponential

# Past STRAIGHT, 1 + eˣ is eˣ even in float64, and yet e²ˣ fits in float32.
STRAIGHT = 40.0

# gelu_tanh is x · sigmoid(x · (LINEAR + CUBIC · x²)), since 1 + tanh z = 2 · sigmoid(2z) and the former cancels.
GELU_LINEAR = math.sqrt(8 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR

_activation = partial(primitive, takes_floats=True)


def _times(factor: Number, x: Tensor) -> Tensor:
    """factor · x, where 0 · ±inf is the limit in x, 0."""
    if isinstance(factor, Tensor):
        return factor * torch.where((factor == 0) & x.isinf(), 0, x)
    return factor * (x.clamp(-1, 1) if factor == 0 else x)


def _scaled(factor: Node, x: Node) -> Node:
    """The same in other operations."""
    if factor.known:
        return x if factor.known == 1 else factor * x
    bounded = clip(x, -1, 1)
    return factor * (bounded if factor.known == 0 else where(eq(factor, 0), bounded, x))


def _gating(gate: Callable[[Node], Node], node: str | None = None, since: int = 0, **attributes: Any) -> Onnx:
    """For x · gate(x). The bound changes no result, but keeps -inf · 0 out of it."""
    return Onnx(node, since=since, attributes=lambda: attributes, otherwise=lambda x: maximum(x, -FAR) * gate(x))


def _logistic(z: Tensor) -> tuple[Tensor, Tensor]:
    """p = sigmoid(z) and 1 − p, each accurate in its own tail."""
    return torch.sigmoid(z), torch.sigmoid(-z)


# Piecewise linear


@_activation(
    "activations.relu",
    spellings="relu",
    takes="numbers",
    types=promoted,
    on_integers=lambda x: maximum(x, 0),
    pullback=lambda g, x: (where(x <= 0, 0, g),),
    onnx=Onnx("Relu"),
    torch_keeps=keeps_result,
    has_torchs_bits=True,
)
def relu(x: Tensor) -> Tensor:
    """max(x, 0).

    >>> nv.relu(torch.tensor([-1.0, 2.0]))
    tensor([0., 2.])
    """
    return torch.relu(x)


def _scaled_unless(passes: Node, g: Node, x: Node, alpha: Node) -> Gradients:
    """The gradients of x and of alpha, for a function that is x where it `passes`, and alpha · x elsewhere."""
    return where(passes, g, g * alpha), where(passes, 0, g * x)


@_activation(
    "activations.leaky_relu",
    pullback=lambda g, x, alpha: _scaled_unless(x > 0, g, x, alpha),
    onnx=Onnx("LeakyRelu", attributes=dict, otherwise=lambda x, alpha: where(x < 0, _scaled(alpha, x), x)),
    torch_keeps=keeps_operands_or_overwritten,
    has_torchs_bits=True,
)
def leaky_relu(x: Tensor, alpha: Number = 0.01) -> Tensor:
    """x where x ≥ 0, else alpha·x.

    >>> nv.leaky_relu(torch.tensor([-1.0, 2.0]))
    tensor([-0.0100,  2.0000])
    """
    if isinstance(alpha, Tensor):
        return _times(alpha, x.clamp_max(0)).add_(torch.relu(x))
    return torch.relu(x) if alpha == 0 else F.leaky_relu(x, alpha)


@_activation(
    "activations.leaky_relu_max",
    # The sign of x decides, since α·x may round to x.
    pullback=lambda g, x, alpha: _scaled_unless(((alpha <= 1) & (x > 0)) | ((alpha > 1) & (x < 0)), g, x, alpha),
    onnx=Onnx(
        "LeakyRelu",
        attributes=lambda alpha: {"alpha": alpha} if alpha <= 1 else None,
        otherwise=lambda x, alpha: maximum(x, _scaled(alpha, x)),
    ),
)
def leaky_relu_max(x: Tensor, alpha: Number = 0.2) -> Tensor:
    """max(x, alpha·x): TensorFlow's LeakyRelu. It differs from `leaky_relu` for alpha > 1.

    >>> nv.leaky_relu_max(torch.tensor([-1.0, 2.0]))
    tensor([-0.2000,  2.0000])
    """
    if isinstance(alpha, Tensor) or alpha > 1:
        return torch.maximum(x, _times(alpha, x))
    return torch.relu(x) if alpha == 0 else F.leaky_relu(x, alpha)


@_activation(
    "activations.thresholded_relu",
    pullback=lambda g, x, alpha: (where(x <= alpha, 0, g), g.constant(0)),
    onnx=Onnx("ThresholdedRelu", attributes=dict, otherwise=lambda x, alpha: where(x <= alpha, 0, x)),
)
def thresholded_relu(x: Tensor, alpha: Number = 1.0) -> Tensor:
    """x where x > alpha, else 0.

    >>> nv.thresholded_relu(torch.tensor([-1.0, 2.0]))
    tensor([0., 2.])
    """
    return torch.where(x <= alpha, 0, x) if isinstance(alpha, Tensor) else F.threshold(x, alpha, 0)


def _clipped(x: Node, alpha: Node, beta: Node) -> Node:
    return maximum(minimum(x, beta), alpha)


def _clip_pullback(g: Node, x: Node, alpha: Node, beta: Node) -> Gradients:
    is_alpha = (x <= alpha) | (beta <= alpha)
    is_beta = (x >= beta) & ~is_alpha
    return where((x > alpha) & (x < beta), g, 0), where(is_alpha, g, 0), where(is_beta, g, 0)


def _check_clip(dtype: torch.dtype, alpha: object, beta: object) -> None:
    """An integer bound beyond the type's range does no harm, unless it is the result."""
    if dtype not in INTEGERS:
        return
    limits = torch.iinfo(dtype)
    if isinstance(alpha, int) and alpha > limits.max:
        raise RuntimeError(f"clip: alpha must fit in {dtype}, since it is the result, but is {alpha}")
    if isinstance(alpha, int) and isinstance(beta, int) and max(alpha, beta) < limits.min:
        raise RuntimeError(f"clip: alpha or beta must fit in {dtype}, but they are {alpha} and {beta}")


@_activation(
    "activations.clip",
    types=promoted,
    operands_as=lambda types, dtype: [computed_in(dtype)] * len(types),  # so that no bound wraps around
    check=_check_clip,
    on_integers=_clipped,
    pullback=_clip_pullback,
    onnx=Onnx("Clip", 3, attributes=lambda alpha, beta: {} if alpha <= beta else None, otherwise=_clipped),
    torch_keeps=keeps_operands,
    has_torchs_bits=True,
)
def clip(x: Tensor, alpha: Number, beta: Number) -> Tensor:
    """max(alpha, min(beta, x)). Unlike `torch.clamp`, it is alpha where alpha > beta.

    >>> nv.clip(torch.tensor([-1.0, 2.0]), 0, 1.5)
    tensor([0.0000, 1.5000])
    """
    if isinstance(alpha, Tensor) or isinstance(beta, Tensor):
        return x.clamp_max(beta).clamp_min(alpha)
    return x.clamp(alpha, max(alpha, beta))


def _hard_sigmoid_pullback(g: Node, x: Node, alpha: Node, beta: Node) -> Gradients:
    rise = alpha * x  # adding β first would round a small rise away
    passed = where((rise <= -beta) | (rise >= 1 - beta), 0, g)
    return passed * alpha, passed * x, passed


@_activation(
    "activations.hard_sigmoid",
    pullback=_hard_sigmoid_pullback,
    onnx=Onnx("HardSigmoid", attributes=dict, otherwise=lambda x, alpha, beta: clip(_scaled(alpha, x) + beta, 0, 1)),
)
def hard_sigmoid(x: Tensor, alpha: Number = 0.2, beta: Number = 0.5) -> Tensor:
    """max(0, min(1, alpha·x + beta)). The default slope is ONNX's; torch's is 1/6.

    >>> nv.hard_sigmoid(torch.tensor([-1.0, 2.0]))
    tensor([0.3000, 0.9000])
    """
    return (_times(alpha, x) + beta).clamp_(0, 1)


@_activation("activations.hard_swish_slope", pullback=lambda g, x: (where(abs(x) >= 3, 0, g * (1 / 3)),))
def hard_swish_slope(x: Tensor) -> Tensor:
    x = F.hardtanh(x, -3, 3)
    return torch.sub(x + 1.5, (x / 3).trunc(), alpha=1.5) / 3  # it jumps by ½ at each end; dividing last keeps 0 exact


@_activation(
    "activations.hard_swish",
    spellings="hardswish",
    takes="floats",
    pullback=times(hard_swish_slope),
    onnx=_gating(lambda x: hard_sigmoid(x, 1 / 6, 0.5), "HardSwish", 14),
    torch_keeps=keeps_operands,
)
def hard_swish(x: Tensor) -> Tensor:
    """x·max(0, min(1, x/6 + 1/2)).

    >>> nv.hard_swish(torch.tensor([-1.0, 2.0]))
    tensor([-0.3333,  1.6667])
    """
    x = x.clamp_min(-3)
    return (x + 3).clamp_max_(6).mul_(1 / 6).mul_(x)  # torch's own multiplies by x first, which overflows


# Sigmoid and tanh


@_activation("activations.sigmoid_slope", pullback=times(lambda x: tanh(x * -0.5) * sigmoid_slope(x)))
def sigmoid_slope(x: Tensor) -> Tensor:
    p, q = _logistic(x)
    return p * q


@_activation(
    "activations.sigmoid",
    spellings="sigmoid expit",
    pullback=times(sigmoid_slope),
    onnx=Onnx("Sigmoid"),
    torch_keeps=keeps_result,
)
def sigmoid(x: Tensor) -> Tensor:
    """1 / (1 + e⁻ˣ).

    >>> nv.sigmoid(torch.tensor([-1.0, 2.0]))
    tensor([0.2689, 0.8808])
    """
    return torch.sigmoid(x)


@_activation("activations.tanh_slope", pullback=times(lambda x: -2 * tanh(x) * tanh_slope(x)))
def tanh_slope(x: Tensor) -> Tensor:
    p, q = _logistic(2 * x)
    return 4 * (p * q)


@_activation(
    "activations.tanh",
    short_kernel="short.tanh",
    spellings="tanh",
    pullback=times(tanh_slope),
    onnx=Onnx("Tanh"),
    torch_keeps=keeps_result,
)
def tanh(x: Tensor) -> Tensor:
    """The hyperbolic tangent.

    >>> nv.tanh(torch.tensor([-1.0, 2.0]))
    tensor([-0.7616,  0.9640])
    """
    return torch.tanh(x)


def _scaled_tanh_slope_pullback(g: Node, x: Node, alpha: Node, beta: Node) -> Gradients:
    z = near(_scaled(beta, x))
    by_x = -2 * beta * tanh(z) * scaled_tanh_slope(x, alpha, beta)
    by_beta = alpha * tanh_slope(z) * (1 - 2 * z * tanh(z))
    return g * by_x, g * scaled_tanh_slope(x, 1, beta), g * by_beta


@_activation("activations.scaled_tanh_slope", pullback=_scaled_tanh_slope_pullback)
def scaled_tanh_slope(x: Tensor, alpha: Number, beta: Number) -> Tensor:
    p, q = _logistic(_times(beta, x))
    sech = 2 * p * q / torch.addcmul(p * p, q, q)
    return (alpha * sech) * (beta * sech)  # sech² alone could underflow, and alpha · beta overflow


def _scaled_tanh_pullback(g: Node, x: Node, alpha: Node, beta: Node) -> Gradients:
    return g * scaled_tanh_slope(x, alpha, beta), g * tanh(beta * x), g * (alpha * (x * tanh_slope(beta * x)))


@_activation(
    "activations.scaled_tanh",
    short_kernel="short.scaled_tanh",
    pullback=_scaled_tanh_pullback,
    onnx=Onnx(otherwise=lambda x, alpha, beta: alpha * tanh(_scaled(beta, x))),
)
def scaled_tanh(x: Tensor, alpha: Number = 1.0, beta: Number = 1.0) -> Tensor:
    """alpha·tanh(beta·x).

    >>> nv.scaled_tanh(torch.tensor([-1.0, 2.0]))
    tensor([-0.7616,  0.9640])
    """
    return alpha * _times(beta, x).tanh_()


# Exponential units, softsign and softplus


def _exponential_part(x: Node) -> Node:
    """eˣ − 1 where x ≤ 0, and 0 elsewhere."""
    return expm1(where(x > 0, 0, x))


def _exponential_linear(x: Tensor, alpha: Number) -> Tensor:
    if isinstance(alpha, Tensor) or inductor.may_compile(x):
        return torch.relu(x) + alpha * inductor.expm1_of_negative(x.clamp_max(0))
    return F.elu(x, alpha)


def _exponential_linear_slope(x: Tensor, alpha: Number, beta: Number) -> Tensor:
    root = torch.exp2(x.clamp_max(0) * (LOG2_E / 2))  # eˣ itself underflows before alpha · beta · eˣ does
    positive = torch.relu(x).sign()
    return torch.addcmul(positive, 1 - positive, alpha * root) * (beta * root)


def _elu_slope_pullback(g: Node, x: Node, alpha: Node) -> Gradients:
    return where(x > 0, 0, g * elu_slope(x, alpha)), where(x > 0, 0, g * elu_slope(x, 1))


@_activation("activations.elu_slope", pullback=_elu_slope_pullback)
def elu_slope(x: Tensor, alpha: Number) -> Tensor:
    return _exponential_linear_slope(x, alpha, 1.0)


@_activation(
    "activations.elu",
    short_kernel="short.elu",
    pullback=lambda g, x, alpha: (g * elu_slope(x, alpha), g * _exponential_part(x)),
    onnx=Onnx("Elu", attributes=dict, otherwise=lambda x, alpha: where(x < 0, alpha * elu(x, 1), x)),
    torch_keeps=keeps_operands_or_overwritten,
)
def elu(x: Tensor, alpha: Number = 1.0) -> Tensor:
    """x where x ≥ 0, else alpha·(eˣ − 1).

    >>> nv.elu(torch.tensor([-1.0, 2.0]))
    tensor([-0.6321,  2.0000])
    """
    return _exponential_linear(x, alpha)


def _selu_slope_pullback(g: Node, x: Node, alpha: Node, beta: Node) -> Gradients:
    by_x = where(x > 0, 0, g * selu_slope(x, alpha, beta))
    by_alpha = where(x > 0, 0, g * selu_slope(x, 1, beta))
    return by_x, by_alpha, g * elu_slope(x, alpha)


@_activation("activations.selu_slope", pullback=_selu_slope_pullback)
def selu_slope(x: Tensor, alpha: Number, beta: Number) -> Tensor:
    return _exponential_linear_slope(x, alpha, beta)


def _selu_pullback(g: Node, x: Node, alpha: Node, beta: Node) -> Gradients:
    part = _exponential_part(x)
    return g * selu_slope(x, alpha, beta), g * (beta * part), g * where(x > 0, x, alpha * part)


@_activation(
    "activations.selu",
    short_kernel="short.selu",
    pullback=_selu_pullback,
    onnx=Onnx(
        "Selu",
        attributes=lambda alpha, beta: {"alpha": alpha, "gamma": beta},
        otherwise=lambda x, alpha, beta: _scaled(beta, elu(x, alpha)),
    ),
    torch_keeps=keeps_operands_or_overwritten,
)
def selu(x: Tensor, alpha: Number = 1.6732632423543772, beta: Number = 1.0507009873554805) -> Tensor:
    """beta·x where x > 0, else beta·alpha·(eˣ − 1).

    >>> nv.selu(torch.tensor([-1.0, 2.0]))
    tensor([-1.1113,  2.1014])
    """
    return _times(beta, _exponential_linear(x, alpha))


@_activation("activations.softsign_slope", pullback=times(lambda x: -2 * sign(x) * softsign_slope(x) / (1 + abs(x))))
def softsign_slope(x: Tensor) -> Tensor:
    return (1 + x.abs()).reciprocal().square()


@_activation(
    "activations.softsign",
    spellings="softsign",
    takes="numbers",
    pullback=times(softsign_slope),
    onnx=Onnx("Softsign"),
    torch_keeps=keeps_operands,
)
def softsign(x: Tensor) -> Tensor:
    """x / (1 + |x|).

    >>> nv.softsign(torch.tensor([-1.0, 2.0]))
    tensor([-0.5000,  0.6667])
    """
    x = x.clamp(-(2.0**60), 2.0**60)
    return x / x.abs().add_(1)


def _softplus_slope_pullback(g: Node, x: Node, alpha: Node, beta: Node) -> Gradients:
    z = _scaled(beta, x)
    by_x = (alpha * sigmoid_slope(z)) * beta * beta
    return g * by_x, g * softplus_slope(x, 1, beta), g * (alpha * silu_slope(z))


@_activation("activations.softplus_slope", pullback=_softplus_slope_pullback)
def softplus_slope(x: Tensor, alpha: Number, beta: Number) -> Tensor:
    p, q = _logistic(_times(beta, x) * 0.5)  # sigmoid(βx) itself underflows before alpha · beta · sigmoid(βx) does
    return (alpha * p) * (beta * p / torch.addcmul(p * p, q, q))


def _softplus_pullback(g: Node, x: Node, alpha: Node, beta: Node) -> Gradients:
    return g * softplus_slope(x, alpha, beta), g * softplus(x, 1, beta), g * (alpha * x * sigmoid(beta * x))


@_activation(
    "activations.softplus",
    short_kernel="short.softplus",
    autocast="softplus",
    pullback=_softplus_pullback,
    onnx=Onnx(
        "Softplus",
        attributes=lambda alpha, beta: {} if alpha == beta == 1 else None,
        otherwise=lambda x, alpha, beta: _scaled(alpha, softplus(_scaled(beta, x), 1, 1)),
    ),
)
def softplus(x: Tensor, alpha: Number = 1.0, beta: Number = 1.0) -> Tensor:
    """alpha·log(1 + e^(beta·x)), with no threshold. Pass them by name: in `F.softplus(x, 2)`, 2 is beta.

    >>> nv.softplus(torch.tensor([-1.0, 2.0]))
    tensor([0.3133, 2.1269])
    """
    if not isinstance(alpha, Tensor) and not isinstance(beta, Tensor) and 2**-20 < abs(beta) < 2**20:
        y = F.softplus(x, beta, STRAIGHT)  # it divides by beta
        return y if alpha * beta == 1 else _times(alpha * beta, y)
    z = _times(beta, x)
    line = torch.where(z > 0, _times(alpha * beta, x), 0)  # z may overflow where alpha · z does not
    return line.add_(alpha * z.abs().neg_().exp_().log1p_())


# x times a smooth gate


@_activation("activations.silu_slope", pullback=times(lambda x: sigmoid_slope(x) * (2 - near(x) * tanh(x * 0.5))))
def silu_slope(x: Tensor) -> Tensor:
    x = x.clamp(-FAR, FAR)
    p, q = _logistic(x)
    return torch.addcmul(p, p, x * q)


# TensorRT's parser has no Swish.
@_activation(
    "activations.silu",
    spellings="silu",
    takes="floats",
    pullback=times(silu_slope),
    onnx=_gating(sigmoid),
    torch_keeps=keeps_operands,
)
def silu(x: Tensor) -> Tensor:
    """x·sigmoid(x).

    >>> nv.silu(torch.tensor([-1.0, 2.0]))
    tensor([-0.2689,  1.7616])
    """
    return F.silu(x.clamp_min(-FAR), inplace=True)


def _gelu_erf_curvature(x: Node) -> Node:
    square = near(x) * near(x)
    return exp(square * -0.5) * ((2 - square) * (1 / math.sqrt(2 * math.pi)))


@_activation("activations.gelu_erf_slope", short_kernel="short.gelu_erf_slope", pullback=times(_gelu_erf_curvature))
def gelu_erf_slope(x: Tensor) -> Tensor:
    x = x.clamp(-FAR, FAR)
    bell = torch.exp2(x * x * (-LOG2_E / 2))
    return torch.addcmul(0.5 * torch.erfc(x * -math.sqrt(0.5)), x, bell, value=1 / math.sqrt(2 * math.pi))


@_activation(
    "activations.gelu_erf",
    short_kernel="short.gelu_erf",
    pullback=times(gelu_erf_slope),
    onnx=_gating(lambda x: (erf(x * math.sqrt(0.5)) + 1) * 0.5, "Gelu", 20),
    torch_keeps=keeps_operands,
)
def gelu_erf(x: Tensor) -> Tensor:
    """x·Φ(x), where Φ is the normal distribution function.

    >>> nv.gelu_erf(torch.tensor([-1.0, 2.0]))
    tensor([-0.1587,  1.9545])
    """
    x = x.clamp_min(-FAR)
    return (x * -math.sqrt(0.5)).erfc_().mul_(0.5).mul_(x)  # torch's own takes 1 + erf, which cancels in the lower tail


def _odd_cubic(x: Tensor, linear: float, cubic: float) -> Tensor:
    return torch.addcmul(x.new_full((), linear), x, x, value=cubic) * x


def _gelu_tanh_argument(x: Node) -> Node:
    return (GELU_CUBIC * x * x + GELU_LINEAR) * x


def _gelu_tanh_curvature(x: Node) -> Node:
    x = near(x)
    z = _gelu_tanh_argument(x)
    rise = GELU_LINEAR + 3 * GELU_CUBIC * x * x  # dz / dx
    return sigmoid_slope(z) * (2 * GELU_LINEAR + 12 * GELU_CUBIC * x * x - x * rise * rise * tanh(z * 0.5))


@_activation("activations.gelu_tanh_slope", pullback=times(_gelu_tanh_curvature))
def gelu_tanh_slope(x: Tensor) -> Tensor:
    x = x.clamp(-FAR, FAR)
    p, q = _logistic(_odd_cubic(x, GELU_LINEAR, GELU_CUBIC))
    return torch.addcmul(p, p, _odd_cubic(x, GELU_LINEAR, 3 * GELU_CUBIC) * q)


@_activation(
    "activations.gelu_tanh",
    pullback=times(gelu_tanh_slope),
    onnx=_gating(lambda x: sigmoid(_gelu_tanh_argument(x)), "Gelu", 20, approximate="tanh"),
    torch_keeps=keeps_operands,
)
def gelu_tanh(x: Tensor) -> Tensor:
    """x·(1 + tanh(√(2/π)·(x + 0.044715·x³))) / 2.

    >>> nv.gelu_tanh(torch.tensor([-1.0, 2.0]))
    tensor([-0.1588,  1.9546])
    """
    x = x.clamp_min(-FAR)
    return _odd_cubic(x, GELU_LINEAR, GELU_CUBIC).sigmoid_().mul_(x)


def _mish_curvature(x: Node) -> Node:
    smooth = softplus(x, 1, 1)
    p = sigmoid(x)
    return tanh_slope(smooth) * p * (2 + near(x) * (sigmoid(-x) - 2 * tanh(smooth) * p))


@_activation("activations.mish_slope", pullback=times(_mish_curvature))
def mish_slope(x: Tensor) -> Tensor:
    x = x.clamp(-FAR, FAR)
    p, q = _logistic(x)  # tanh(softplus(x)) = (1 - q²) / (1 + q²)
    denominator = 1 + q * q
    return p / denominator * (1 + q + 4 * x * q * q / denominator)


@_activation(
    "activations.mish",
    spellings="mish",
    takes="floats",
    pullback=times(mish_slope),
    onnx=_gating(lambda x: tanh(softplus(x, 1, 1)), "Mish", 18),
    torch_keeps=keeps_operands,
)
def mish(x: Tensor) -> Tensor:
    """x·tanh(log(1 + eˣ)).

    >>> nv.mish(torch.tensor([-1.0, 2.0]))
    tensor([-0.3034,  1.9440])
    """
    e = x.clamp_max(STRAIGHT).mul_(LOG2_E).exp2_()
    n = (e + 2).mul_(e)
    return (n / (n + 2)).mul_(x.clamp_min(-FAR))  # tanh(softplus(x)) = n / (n + 2)
