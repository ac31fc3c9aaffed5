"""Expressions that the CPU has a faster way to compute, mostly by a kernel that torch has for an activation.

`patterns.py` says how they are declared. Each must keep the accuracy and the limits of the operation that it replaces,
which is why many of torch's kernels get a clipped operand.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..._ir.graph import Node
from ..._ops import activations as nv
from ..._ops import functional
from ..._ops.arithmetic import eq
from ..._ops.fills import affine
from ..._ops.selection import maximum, where
from ..._ops.unary import FAR, erfc, exp2
from .kernels import exact, kernel
from .patterns import BOTH_FLOATS, as_one_kernel, shortcut, taking_numbers

aten = torch.ops.aten
# Torch takes erfc and tanh from MKL. Each costs about 4 products on Intel's processors, and 4 times that on AMD's.
IS_MKL_FAST = torch.backends.mkl.is_available() and "Intel" in torch.cpu.get_capabilities()["cpu_name"]


def _backward(operator: Any, arguments: Callable[..., tuple[Any, ...]] | None = None) -> Callable[..., Tensor]:
    """One of ATen's backward operators, which call their `out` `grad_input`. `arguments` makes theirs from ours."""

    def call(*operands: Any, out: Tensor | None = None) -> Tensor:
        given = arguments(*operands) if arguments else operands
        return operator.default(*given) if out is None else operator.grad_input(*given, grad_input=out)

    return call


def _are_moderate(*numbers: float) -> bool:
    """Whether products with these neither overflow nor bring an underflow to light."""
    return all(2**-10 < abs(each) < 2**10 for each in numbers)


shortcut(lambda x, a, b: affine(x, a, b), lambda x, a, b: x * a + b, dtypes=BOTH_FLOATS)


# Piecewise linear


def _relu(x: Tensor, out: Tensor | None = None) -> Tensor:
    return torch.clamp_min(x, 0, out=out)


def _leaky_relu(x: Tensor, alpha: float, out: Tensor | None = None) -> Tensor:
    if not alpha:  # 0 · -inf
        return _relu(x, out)
    return aten.leaky_relu.default(x, alpha) if out is None else aten.leaky_relu.out(x, alpha, out=out)


def _clip(x: Tensor, alpha: float, beta: float, out: Tensor | None = None) -> Tensor:
    bounds = [alpha, alpha if alpha > beta else beta]
    if x.dtype.itemsize == 2 and max(abs(alpha), abs(beta)) > torch.finfo(x.dtype).max:  # torch would refuse them
        bounds = torch.tensor(bounds, dtype=torch.float32, device="cpu").to(x.dtype).tolist()
    return torch.clamp(x, *bounds, out=out)


def _hardsigmoid(x: Tensor, out: Tensor | None = None) -> Tensor:
    return F.hardsigmoid(x) if out is None else aten.hardsigmoid.out(x, out=out)


_as_exact_kernel = partial(as_one_kernel, is_exact=True, dtypes=BOTH_FLOATS)
_as_exact_kernel(lambda x: nv.relu(x), _relu, only_copies=True)
_as_exact_kernel(lambda x, alpha: nv.leaky_relu(x, alpha), _leaky_relu, numbers=1)
shortcut(  # alpha is a tensor. Where it is 0, the bound keeps 0 · -inf out.
    lambda x, alpha: nv.leaky_relu(x, alpha),
    lambda x, alpha: (
        maximum(nv.clip(x, -math.inf, 0), where(eq(alpha, 0), -1, alpha.constant(-math.inf))) * alpha + nv.relu(x)
    ),
    dtypes=BOTH_FLOATS,
)
_as_exact_kernel(lambda x, alpha, beta: nv.clip(x, alpha, beta), _clip, numbers=2)
_as_exact_kernel(lambda x: functional.hardsigmoid(x), _hardsigmoid)
# above(g, x, at) is g where x > at, and 0 elsewhere. The CPU makes every selection with it.
above = _as_exact_kernel(
    lambda g, x, at: where(x <= at, 0, g), _backward(aten.threshold_backward), numbers=1, only_copies=True
)
shortcut(
    lambda x, alpha: nv.thresholded_relu(x, alpha), lambda x, alpha: above(x, x, alpha), numbers=1, dtypes=BOTH_FLOATS
)
_as_exact_kernel(
    lambda g, x, alpha: where(x > 0, g, g * alpha),
    _backward(aten.leaky_relu_backward, lambda *own: (*own, False)),
    numbers=1,
)
# These two treat NaN otherwise outside a vector.
as_one_kernel(lambda g, x: where((x > -3) & (x < 3), g * (1 / 6), 0), _backward(aten.hardsigmoid_backward))
as_one_kernel(
    lambda g, x, alpha, beta: where((x > alpha) & (x < beta), g, 0),
    _backward(aten.hardtanh_backward),
    numbers=2,
    dtypes=BOTH_FLOATS,
    only_copies=True,
)

shortcut(lambda x: nv.hard_swish(x), lambda x: functional.hardsigmoid(_at_least(x, -3)) * _at_least(x, -3))
as_one_kernel(lambda g, x: g * nv.hard_swish_slope(x), lambda g, x, out: aten.hardswish_backward(g, x), fills_out=False)


# Exponentials. Torch's kernels are accurate enough in float32 only.


def _selu(x: Tensor, alpha: float, beta: float = 1.0, out: Tensor | None = None) -> Tensor:
    return aten.elu.default(x, alpha, beta) if out is None else aten.elu.out(x, alpha, beta, out=out)


def _softplus(x: Tensor, _: float, beta: float, threshold: float, out: Tensor | None = None) -> Tensor:
    operands = x, beta, min(threshold, nv.STRAIGHT)
    return F.softplus(*operands) if out is None else aten.softplus.out(*operands, out=out)


def _is_torchs_softplus(inverse: float, beta: float, _: float) -> bool:
    return _are_moderate(beta) and abs(inverse * beta - 1) < 2**-22


_selu_backward = _backward(aten.elu_backward, lambda g, x, alpha, beta=1.0: (g, alpha, beta, 1.0, False, x))
_softplus_backward = _backward(
    aten.softplus_backward, lambda g, x, _, beta, threshold: (g, x, beta, min(threshold, nv.STRAIGHT))
)
as_one_kernel(lambda x, alpha: nv.elu(x, alpha), _selu, numbers=1, cost=10)
as_one_kernel(lambda x, alpha, beta: nv.selu(x, alpha, beta), _selu, numbers=2, serves=_are_moderate, cost=10)
as_one_kernel(lambda g, x, alpha: g * nv.elu_slope(x, alpha), _selu_backward, numbers=1, serves=_are_moderate)
as_one_kernel(
    lambda g, x, alpha, beta: g * nv.selu_slope(x, alpha, beta), _selu_backward, numbers=2, serves=_are_moderate
)
as_one_kernel(
    lambda x, inverse, beta, threshold: functional.softplus_below(x, inverse, beta, threshold),
    _softplus,
    numbers=3,
    serves=_is_torchs_softplus,
    cost=12,
)
as_one_kernel(
    lambda g, x, inverse, beta, threshold: where(x * beta > threshold, g, g * nv.softplus_slope(x, inverse, beta)),
    _softplus_backward,
    numbers=3,
    serves=_is_torchs_softplus,
)


def _silu(x: Tensor, out: Tensor | None = None) -> Tensor:
    return F.silu(x, inplace=out is x) if out is None or out is x else aten.silu.out(x, out=out)


def _numpys_tanh(x: Tensor, out: Tensor | None = None) -> Tensor:
    """`Tensor.numpy` would forbid resizing the tensor for ever."""
    return torch.from_numpy(np.asarray(np.tanh(np.from_dlpack(x.detach()))))


def _at_least(x: Node, low: float) -> Node:
    return nv.clip(x, low, math.inf)


silu = kernel(_silu, cost=4)
silu_backward = kernel(_backward(aten.silu_backward))
sigmoid_backward = kernel(_backward(aten.sigmoid_backward))  # g · (1 − y) · y, which is accurate for y ≤ ½
shortcut(lambda x: nv.silu(x), lambda x: silu(_at_least(x, -FAR)))
shortcut(lambda g, x: g * nv.silu_slope(x), lambda g, x: silu_backward(g, nv.clip(x, -FAR, FAR)))
shortcut(lambda g, x: g * nv.sigmoid_slope(x), lambda g, x: sigmoid_backward(g, nv.sigmoid(-abs(x))))
shortcut(lambda g, x: g * nv.tanh_slope(x), lambda g, x: sigmoid_backward(g, nv.sigmoid(abs(x) * -2)) * 4)
torchs_tanh = kernel(torch.tanh, cost=3)
numpys_tanh = exact(_numpys_tanh, fills_out=False, cost=6)
shortcut(lambda x: nv.tanh(x), lambda x: torchs_tanh(x) if IS_MKL_FAST else numpys_tanh(x))


# GELU. Torch's own cancels in the lower tail. Where `erfc` is slow, a continued fraction takes its place.

# Φ(−a) = SCALE · φ(a) / F, where F = a + c₀ + b₁ / (a + c₁ + b₂ / ...). From tools/fit_polynomials.py.
_SCALE = 0.99958974
_FRACTION = (-0.01608417, 1.2839519, 2.4125736, -11.084066, 3.4959173, 16.82801, 1.7196535)  # c₀, b₁, c₁, ...
_GELU_END = 15.0  # φ is 0 from here on
_ERFC_END = 12.9  # GELU and its slope are under 1e-35 beyond this, where erfc underflows and takes 30 times as long


def _add_product(a: Tensor, b: Tensor, c: Tensor, factor: float, out: Tensor | None = None) -> Tensor:
    return torch.addcmul(a, b, c, value=factor, out=out)


def _add_quotient(a: Tensor, b: Tensor, c: Tensor, factor: float, out: Tensor | None = None) -> Tensor:
    return torch.addcdiv(a, b, c, value=factor, out=out)


def _add_multiple(a: Tensor, b: Tensor, factor: float, out: Tensor | None = None) -> Tensor:
    return torch.add(a, b, alpha=factor, out=out)


add_multiple = taking_numbers(kernel(_add_multiple), numbers=1)  # a + b · factor
add_product = taking_numbers(kernel(_add_product), numbers=1)  # a + b · c · factor
add_quotient = taking_numbers(exact(_add_quotient), numbers=1)  # a + b / c · factor


def _density(x: Node) -> Node:
    """φ(x), the normal distribution's."""
    return exp2(add_product(-math.log2(math.tau) / 2, x, x, -nv.LOG2_E / 2))


def _normal_tail(x: Node) -> tuple[Node, Node, Node]:
    """a, φ(a) and F."""
    a = nv.clip(abs(x), 0, _GELU_END)
    fraction = a + _FRACTION[-1]
    for c, b in reversed([*zip(_FRACTION[::2], _FRACTION[1::2], strict=False)]):
        fraction = add_quotient(a, b, fraction, 1) + c
    return a, _density(a), fraction


def _twice_cdf(x: Node) -> Node:
    return erfc(x * -math.sqrt(0.5))


def _gelu_erf(x: Node) -> Node:
    if IS_MKL_FAST:
        x = above(x, x, -_ERFC_END)
        return add_product(-0.0, _twice_cdf(x), x, 0.5)
    a, density, fraction = _normal_tail(x)
    return add_quotient(nv.relu(x), a * density, fraction, -_SCALE)


def _gelu_erf_slope(x: Node) -> Node:
    if IS_MKL_FAST:
        x = nv.clip(x, -_ERFC_END, _ERFC_END)
        return above(add_multiple(x * _density(x), _twice_cdf(x), 0.5), x, -_ERFC_END)
    a, density, fraction = _normal_tail(x)
    excess = add_quotient(a, _SCALE, fraction, -1) * density  # the slope is −excess at −a, and 1 + excess at a
    return above(add_multiple(1, excess, 2), x, 0) - excess


shortcut(lambda x: nv.gelu_erf(x), _gelu_erf)
shortcut(lambda x: nv.gelu_erf_slope(x), _gelu_erf_slope)


def _odd_cubic(x: Node, cubic: float) -> Node:
    """GELU_LINEAR · x + cubic · x³."""
    return add_product(nv.GELU_LINEAR, x, x, cubic) * x


def _gelu_tanh_gate(x: Node) -> tuple[Node, Node]:
    """The bounded x, and the gate's argument. The value and the slope share them, and the gate."""
    x = nv.clip(x, -FAR, FAR)
    return x, _odd_cubic(x, nv.GELU_CUBIC)


def _gelu_tanh_slope(x: Node) -> Node:
    x, z = _gelu_tanh_gate(x)
    gate = nv.sigmoid(z)
    return add_product(gate, gate, _odd_cubic(x, 3 * nv.GELU_CUBIC) * nv.sigmoid(-z), 1)


shortcut(lambda x: nv.gelu_tanh(x), lambda x: nv.sigmoid(_gelu_tanh_gate(x)[1]) * _at_least(x, -FAR))
shortcut(lambda x: nv.gelu_tanh_slope(x), _gelu_tanh_slope)
