"""Expressions that the CPU has a faster way to compute, mostly by a kernel that torch has for an activation.

A shortcut is a pattern, and what replaces it. Both are functions of the same operands; the last few may be required to
be numbers. What is replaced never depends on the data or on its size, so neither do an element's bits.
"""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..._ir.graph import Code, Graph, Node
from ..._ir.op import NUMBER, TENSOR, Op
from ..._ops import activations as nv
from ..._ops import functional
from ..._ops.arithmetic import eq
from ..._ops.fills import affine
from ..._ops.selection import maximum, where
from ..._ops.unary import FAR, erfc, exp2
from .evaluation import by_formulas
from .kernels import Kernel, as_number, exact, kernel

aten = torch.ops.aten
Expression = Callable[..., Node]
_BOTH = (torch.float32, torch.float64)
# Torch takes erfc and tanh from MKL. Each costs about 4 products on Intel's processors, and 4 times that on AMD's.
IS_MKL_FAST = torch.backends.mkl.is_available() and "Intel" in torch.cpu.get_capabilities()["cpu_name"]


class Shortcut(NamedTuple):
    pattern: Code
    replacement: Expression
    dtypes: tuple[torch.dtype, ...]

    @property
    def is_one_step(self) -> bool:
        return sum(bool(each.operands) for each in self.pattern.instructions) == 1


SHORTCUTS: dict[Op, list[Shortcut]] = defaultdict(list)  # by the pattern's last operation


def _pattern(expression: Expression, numbers: int) -> Code:
    graph, count = Graph(), len(inspect.signature(expression).parameters)
    leaves = [graph.add(TENSOR if i < count - numbers else NUMBER, (), torch.float32, i) for i in range(count)]
    return graph.extract([expression(*leaves).position]).unmarked


def shortcut(pattern: Expression, replacement: Expression, numbers: int = 0, dtypes: Any = (torch.float32,)) -> None:
    code = _pattern(pattern, numbers)
    SHORTCUTS[code.instructions[code.results[0]].op].append(Shortcut(code, replacement, dtypes))


def _with_numbers(own: Kernel, count: int) -> Expression:
    """A call whose last operands are passed as Python numbers."""

    def call(*operands: Any) -> Node:
        model = next(each for each in operands if isinstance(each, Node))
        nodes = [each if isinstance(each, Node) else model.constant(each) for each in operands]
        return own(*nodes[: len(nodes) - count], *map(as_number, nodes[len(nodes) - count :]))

    return call


def _native(
    pattern: Expression,
    function: Callable[..., Tensor],
    numbers: int = 0,
    *,
    serves: Callable[..., bool] | None = None,
    dtypes: Any = (torch.float32,),
    **traits: Any,
) -> Expression:
    """Has one kernel replace the pattern. For numbers that it does not serve, the pattern's own formulas run."""
    code = _pattern(pattern, numbers)

    def guarded(*operands: Any, out: Tensor | None = None) -> Tensor:
        assert serves
        if serves(*operands[-numbers:]):
            return function(*operands, out=out)
        wide = [each.to(torch.promote_types(each.dtype, torch.float32)) for each in operands[:-numbers]]
        (value,) = by_formulas(code, wide, operands, (), wide[0].device)
        return value.to(operands[0].dtype) if out is None else out.copy_(value)

    call = _with_numbers(kernel(guarded if serves else function, takes_halves=True, **traits), numbers)
    shortcut(pattern, call, numbers, dtypes)
    return call


def _backward(operator: Any, arguments: Callable[..., tuple[Any, ...]] | None = None) -> Callable[..., Tensor]:
    """These call their `out` `grad_input`."""

    def call(*operands: Any, out: Tensor | None = None) -> Tensor:
        given = arguments(*operands) if arguments else operands
        return operator.default(*given) if out is None else operator.grad_input(*given, grad_input=out)

    return call


def _moderate(*numbers: float) -> bool:
    """Whether products with these neither overflow nor bring an underflow to light."""
    return all(2**-10 < abs(each) < 2**10 for each in numbers)


shortcut(lambda x, a, b: affine(x, a, b), lambda x, a, b: x * a + b, dtypes=_BOTH)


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


_exactly = partial(_native, is_exact=True, dtypes=_BOTH)
_exactly(lambda x: nv.relu(x), _relu, only_copies=True)
_exactly(lambda x, alpha: nv.leaky_relu(x, alpha), _leaky_relu, 1)
shortcut(  # alpha is a tensor. Where it is 0, the bound keeps 0 · -inf out.
    lambda x, alpha: nv.leaky_relu(x, alpha),
    lambda x, alpha: (
        maximum(nv.clip(x, -math.inf, 0), where(eq(alpha, 0), -1, alpha.constant(-math.inf))) * alpha + nv.relu(x)
    ),
    dtypes=_BOTH,
)
_exactly(lambda x, alpha, beta: nv.clip(x, alpha, beta), _clip, 2)
_exactly(lambda x: functional.hardsigmoid(x), _hardsigmoid)
above = _exactly(lambda g, x, at: where(x <= at, 0, g), _backward(aten.threshold_backward), 1, only_copies=True)
shortcut(lambda x, alpha: nv.thresholded_relu(x, alpha), lambda x, alpha: above(x, x, alpha), 1, _BOTH)
_exactly(
    lambda g, x, alpha: where(x > 0, g, g * alpha), _backward(aten.leaky_relu_backward, lambda *own: (*own, False)), 1
)
# These two treat NaN otherwise outside a vector.
_native(lambda g, x: where((x > -3) & (x < 3), g * (1 / 6), 0), _backward(aten.hardsigmoid_backward))
_native(
    lambda g, x, alpha, beta: where((x > alpha) & (x < beta), g, 0),
    _backward(aten.hardtanh_backward),
    2,
    dtypes=_BOTH,
    only_copies=True,
)

shortcut(lambda x: nv.hard_swish(x), lambda x: functional.hardsigmoid(_from(x, -3)) * _from(x, -3))
_native(lambda g, x: g * nv.hard_swish_slope(x), lambda g, x, out: aten.hardswish_backward(g, x), fills_out=False)


# Exponentials. Torch's kernels are accurate enough in float32 only.


def _selu(x: Tensor, alpha: float, beta: float = 1.0, out: Tensor | None = None) -> Tensor:
    return aten.elu.default(x, alpha, beta) if out is None else aten.elu.out(x, alpha, beta, out=out)


def _softplus(x: Tensor, _: float, beta: float, threshold: float, out: Tensor | None = None) -> Tensor:
    operands = x, beta, min(threshold, nv.STRAIGHT)
    return F.softplus(*operands) if out is None else aten.softplus.out(*operands, out=out)


def _is_torchs_softplus(inverse: float, beta: float, _: float) -> bool:
    return _moderate(beta) and abs(inverse * beta - 1) < 2**-22


_selu_backward = _backward(aten.elu_backward, lambda g, x, alpha, beta=1.0: (g, alpha, beta, 1.0, False, x))
_softplus_backward = _backward(aten.softplus_backward, lambda g, x, _, beta, t: (g, x, beta, min(t, nv.STRAIGHT)))
_native(lambda x, alpha: nv.elu(x, alpha), _selu, 1, cost=10)
_native(lambda x, alpha, beta: nv.selu(x, alpha, beta), _selu, 2, serves=_moderate, cost=10)
_native(lambda g, x, alpha: g * nv.elu_slope(x, alpha), _selu_backward, 1, serves=_moderate)
_native(lambda g, x, alpha, beta: g * nv.selu_slope(x, alpha, beta), _selu_backward, 2, serves=_moderate)
_native(
    lambda x, inverse, beta, threshold: functional.softplus_below(x, inverse, beta, threshold),
    _softplus,
    3,
    serves=_is_torchs_softplus,
    cost=12,
)
_native(
    lambda g, x, inverse, beta, threshold: where(x * beta > threshold, g, g * nv.softplus_slope(x, inverse, beta)),
    _softplus_backward,
    3,
    serves=_is_torchs_softplus,
)


def _silu(x: Tensor, out: Tensor | None = None) -> Tensor:
    return F.silu(x, inplace=out is x) if out is None or out is x else aten.silu.out(x, out=out)


def _numpys_tanh(x: Tensor, out: Tensor | None = None) -> Tensor:
    """`Tensor.numpy` would forbid resizing the tensor for ever."""
    return torch.from_numpy(np.asarray(np.tanh(np.from_dlpack(x.detach()))))


def _from(x: Node, low: float) -> Node:
    return nv.clip(x, low, math.inf)


silu, silu_backward = kernel(_silu, cost=4), kernel(_backward(aten.silu_backward))
sigmoid_backward = kernel(_backward(aten.sigmoid_backward))  # g · (1 − y) · y, which is accurate for y ≤ ½
shortcut(lambda x: nv.silu(x), lambda x: silu(_from(x, -FAR)))
shortcut(lambda g, x: g * nv.silu_slope(x), lambda g, x: silu_backward(g, nv.clip(x, -FAR, FAR)))
shortcut(lambda g, x: g * nv.sigmoid_slope(x), lambda g, x: sigmoid_backward(g, nv.sigmoid(-abs(x))))
shortcut(lambda g, x: g * nv.tanh_slope(x), lambda g, x: sigmoid_backward(g, nv.sigmoid(abs(x) * -2)) * 4)
torchs_tanh, numpys_tanh = kernel(torch.tanh, cost=3), exact(_numpys_tanh, fills_out=False, cost=6)
shortcut(lambda x: nv.tanh(x), lambda x: torchs_tanh(x) if IS_MKL_FAST else numpys_tanh(x))


# GELU. Torch's own cancels in the lower tail. Where `erfc` is slow, a continued fraction takes its place.

# Φ(−a) = SCALE · φ(a) / F, where F = a + c₀ + b₁ / (a + c₁ + b₂ / ...). From tools/fit_polynomials.py.
_SCALE, _FRACTION = 0.99958974, (-0.01608417, 1.2839519, 2.4125736, -11.084066, 3.4959173, 16.82801, 1.7196535)
_GELU_END = 15.0  # φ is 0 from here on
_ERFC_END = 12.9  # GELU and its slope are under 1e-35 beyond this, where erfc underflows and takes 30 times as long


def _add_product(a: Tensor, b: Tensor, c: Tensor, factor: float, out: Tensor | None = None) -> Tensor:
    return torch.addcmul(a, b, c, value=factor, out=out)


def _add_quotient(a: Tensor, b: Tensor, c: Tensor, factor: float, out: Tensor | None = None) -> Tensor:
    return torch.addcdiv(a, b, c, value=factor, out=out)


def _add_multiple(a: Tensor, b: Tensor, factor: float, out: Tensor | None = None) -> Tensor:
    return torch.add(a, b, alpha=factor, out=out)


add_multiple = _with_numbers(kernel(_add_multiple), 1)
add_product, add_quotient = _with_numbers(kernel(_add_product), 1), _with_numbers(exact(_add_quotient), 1)


def _density(x: Node) -> Node:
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
    return add_product(nv.GELU_LINEAR, x, x, cubic) * x


def _gelu_tanh_gate(x: Node) -> tuple[Node, Node]:
    """The bounded x, and the gate's argument. The value and the slope share them, and the gate."""
    x = nv.clip(x, -FAR, FAR)
    return x, _odd_cubic(x, nv.GELU_CUBIC)


def _gelu_tanh_slope(x: Node) -> Node:
    x, z = _gelu_tanh_gate(x)
    return add_product(nv.sigmoid(z), nv.sigmoid(z), _odd_cubic(x, 3 * nv.GELU_CUBIC) * nv.sigmoid(-z), 1)


shortcut(lambda x: nv.gelu_tanh(x), lambda x: nv.sigmoid(_gelu_tanh_gate(x)[1]) * _from(x, -FAR))
shortcut(lambda x: nv.gelu_tanh_slope(x), _gelu_tanh_slope)
