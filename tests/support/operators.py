"""The table of operators that drives the tests.

Each value and slope is written once, in terms of a library of functions `m`. With mpmath it is exact, and with NumPy it
is a float64 reference for whole tensors, good enough to judge float32 and 16-bit results.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import mpmath
import numpy as np
import scipy.special
import torch

INF, NAN = math.inf, math.nan
INVERTIBLE = ["sin", "cos", "tan", "sinh", "cosh", "tanh"]
SHARED = [*INVERTIBLE, "exp", "expm1", "log", "log1p", "sqrt", "ceil", "floor", "sign", "isinf", "isnan"]

mp = mpmath.mp.clone()
mp.prec = 160

MPMATH = SimpleNamespace(
    **{name: getattr(mp, name) for name in SHARED},
    **{f"a{name}": getattr(mp, f"a{name}") for name in INVERTIBLE},
    number=mp.mpf,
    pi=mp.pi,
    rint=mp.nint,
    erf=mp.erf,
    ncdf=lambda x: mp.ncdf(min(max(x, -100), 100)),  # mpmath overflows far out, where the rest is under 1e-2000
    sigmoid=lambda x: 1 / (1 + mp.exp(-x)),
    softplus=lambda x: mp.log1p(mp.exp(x)),
    where=lambda condition, a, b: mp.mpf(a if condition else b),
    maximum=max,
    minimum=min,
)
NUMPY = SimpleNamespace(
    **{name: getattr(np, name) for name in SHARED},
    **{f"a{name}": getattr(np, f"arc{name}") for name in INVERTIBLE},
    number=float,
    pi=np.pi,
    rint=np.rint,
    erf=scipy.special.erf,
    ncdf=scipy.special.ndtr,
    sigmoid=scipy.special.expit,
    softplus=lambda x: np.logaddexp(x, 0),
    where=np.where,
    maximum=np.maximum,
    minimum=np.minimum,
)


def rounded(parameters, dtype):
    """The parameters as an operator uses them on inputs of this type."""
    return {name: float(p if dtype == torch.float64 else np.float32(p)) for name, p in parameters.items()}


@dataclass(frozen=True, eq=False)
class Operator:
    name: str
    value: Callable  # (m, x, **parameters)
    slope: Callable | None  # likewise; None where the result is bool
    limits: Callable | tuple[float, float]  # the values at -inf and inf, or a function from the parameters to them
    parameter_sets: tuple[dict[str, float], ...] = ({},)  # the first holds the defaults, except that clip has none
    domain: tuple[float, float] = (-INF, INF)  # outside it the value is NaN
    kinks: Callable = lambda **_: {}  # from the parameters to {x: the slope there}
    piecewise_linear: bool = False

    def __repr__(self):
        return self.name

    @property
    def parameters(self):
        return self.parameter_sets[0]

    @property
    def is_activation(self):
        return self in ACTIVATIONS

    @property
    def is_predicate(self):
        return self.slope is None

    def limit_values(self, **parameters):
        return self.limits(**parameters) if callable(self.limits) else self.limits

    def exact(self, x, **parameters):
        """The value at a finite number of the domain, by mpmath."""
        return _exact(self.value, x, parameters)

    def exact_slope(self, x, **parameters):
        return _exact(self.slope, x, parameters)

    def reference(self, x, **parameters):
        """The values at a tensor of finite numbers, as a float64 (or bool) tensor on the CPU."""
        return _reference(self.value, x, parameters)

    def reference_slope(self, x, **parameters):
        return _reference(self.slope, x, parameters)

    def sample(self, *shape, dtype=torch.float32, device="cpu", seed=0):
        """Normally distributed inputs, moved well inside the domain."""
        x = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
        low, high = self.domain
        if high < INF:
            x = 0.95 * high * x.tanh()
        elif low > -INF:
            x = low + 0.05 + x.abs()
        return x.to(device, dtype)


def _exact(formula, x, parameters):
    return mp.mpf(formula(MPMATH, mp.mpf(x), **{name: mp.mpf(p) for name, p in parameters.items()}))


def _reference(formula, x, parameters):
    with np.errstate(all="ignore"):
        return torch.as_tensor(np.asarray(formula(NUMPY, x.detach().cpu().double().numpy(), **parameters)))


def alphas(*values):
    return tuple({"alpha": alpha} for alpha in values)


def pairs(*values):
    return tuple({"alpha": alpha, "beta": beta} for alpha, beta in values)


def sign(factor):
    return (factor > 0) - (factor < 0)


def unbounded(factor):
    """The limit of factor · x as x grows."""
    return factor * INF if factor else 0.0


def flat(m, x):
    return 0 * x


def npdf(m, x):
    return m.exp(-x * x / 2) / m.sqrt(2 * m.pi)


def gelu_tanh(m, x):
    """x/2 · (1 + tanh z), written so that it does not cancel."""
    return x * m.sigmoid(2 * m.sqrt(2 / m.pi) * (x + m.number("0.044715") * x**3))


def gelu_tanh_slope(m, x):
    scale, cubic = m.sqrt(2 / m.pi), m.number("0.044715")
    z = scale * (x + cubic * x**3)
    return m.sigmoid(2 * z) + x / 2 * scale * (1 + 3 * cubic * x**2) / m.cosh(z) ** 2


ACTIVATIONS = (
    Operator(
        "relu",
        lambda m, x: m.maximum(x, 0),
        lambda m, x: m.where(x > 0, 1.0, 0.0),
        limits=(0, INF),
        kinks=lambda: {0: 0},
        piecewise_linear=True,
    ),
    Operator("sigmoid", lambda m, x: m.sigmoid(x), lambda m, x: m.sigmoid(x) * m.sigmoid(-x), limits=(0, 1)),
    Operator("tanh", lambda m, x: m.tanh(x), lambda m, x: m.cosh(x) ** -2, limits=(-1, 1)),
    Operator(
        "leaky_relu",
        lambda m, x, alpha: m.where(x >= 0, x, alpha * x),
        lambda m, x, alpha: m.where(x > 0, 1.0, alpha),
        limits=lambda alpha: (unbounded(-alpha), INF),
        parameter_sets=alphas(0.01, 0.0, -1.5, 3e4),
        kinks=lambda alpha: {0: alpha},
        piecewise_linear=True,
    ),
    Operator(
        "elu",
        lambda m, x, alpha: m.where(x >= 0, x, alpha * m.expm1(x)),
        lambda m, x, alpha: m.where(x > 0, 1.0, alpha * m.exp(x)),
        limits=lambda alpha: (-alpha, INF),
        parameter_sets=alphas(1.0, 0.0, -0.7, 1e6),
        kinks=lambda alpha: {0: alpha},
    ),
    Operator(
        "selu",
        lambda m, x, alpha, beta: beta * m.where(x > 0, x, alpha * m.expm1(x)),
        lambda m, x, alpha, beta: beta * m.where(x > 0, 1.0, alpha * m.exp(x)),
        limits=lambda alpha, beta: (-alpha * beta, unbounded(beta)),
        parameter_sets=pairs((1.6732632423543772, 1.0507009873554805), (2.0, 0.0), (0.0, -2.0), (-1e3, 300.0)),
        kinks=lambda alpha, beta: {0: alpha * beta},
    ),
    Operator("softsign", lambda m, x: x / (1 + abs(x)), lambda m, x: (1 + abs(x)) ** -2, limits=(-1, 1)),
    Operator(
        "softplus",
        lambda m, x, alpha, beta: alpha * m.softplus(beta * x),
        lambda m, x, alpha, beta: alpha * beta * m.sigmoid(beta * x),
        limits=lambda alpha, beta: tuple(
            unbounded(alpha) if z > 0 else 0 if z < 0 else alpha * math.log(2) for z in (-beta, beta)
        ),
        parameter_sets=pairs((1.0, 1.0), (0.2, 5.0), (-1.5, -0.3), (2.0, 0.0), (0.0, 2.0), (1e4, 100.0)),
    ),
    Operator(
        "clip",
        lambda m, x, alpha, beta: m.maximum(alpha, m.minimum(beta, x)),
        lambda m, x, alpha, beta: m.where((alpha < x) & (x < beta), 1.0, 0.0),
        limits=lambda alpha, beta: (alpha, max(alpha, beta)),
        parameter_sets=pairs((-0.5, 1.25), (2.0, -1.0), (0.0, INF), (-1e6, 0.1)),
        kinks=lambda alpha, beta: {alpha: 0, beta: 0},
        piecewise_linear=True,
    ),
    Operator(
        "hard_sigmoid",
        lambda m, x, alpha, beta: m.maximum(0, m.minimum(1, alpha * x + beta)),
        lambda m, x, alpha, beta: m.where((-beta < alpha * x) & (alpha * x < 1 - beta), alpha, 0.0),
        limits=lambda alpha, beta: tuple(min(max(unbounded(a) + beta, 0), 1) for a in (-alpha, alpha)),
        parameter_sets=pairs((0.2, 0.5), (-0.25, 0.75), (0.0, 0.3), (1024.0, -2.0)),
        kinks=lambda alpha, beta: {-beta / alpha: 0, (1 - beta) / alpha: 0} if alpha else {},
        piecewise_linear=True,
    ),
    Operator(
        "scaled_tanh",
        lambda m, x, alpha, beta: alpha * m.tanh(beta * x),
        lambda m, x, alpha, beta: alpha * beta / m.cosh(beta * x) ** 2,
        limits=lambda alpha, beta: (-alpha * sign(beta), alpha * sign(beta)),
        parameter_sets=pairs((1.0, 1.0), (1.7159, -2 / 3), (2.0, 0.0), (0.0, 2.0), (-1e4, 100.0)),
    ),
    Operator(
        "thresholded_relu",
        lambda m, x, alpha: m.where(x > alpha, x, 0.0),
        lambda m, x, alpha: m.where(x > alpha, 1.0, 0.0),
        limits=(0, INF),
        parameter_sets=alphas(1.0, 0.0, -0.3, 1e6),
        kinks=lambda alpha: {alpha: 0},
        piecewise_linear=True,
    ),
    Operator("gelu_erf", lambda m, x: x * m.ncdf(x), lambda m, x: m.ncdf(x) + x * npdf(m, x), limits=(0, INF)),
    Operator("gelu_tanh", gelu_tanh, gelu_tanh_slope, limits=(0, INF)),
    Operator(
        "leaky_relu_max",
        lambda m, x, alpha: m.maximum(x, alpha * x),
        lambda m, x, alpha: m.where(x > alpha * x, 1.0, alpha),
        limits=lambda alpha: (unbounded(-alpha), INF),
        parameter_sets=alphas(0.2, 0.0, -1.5, 3e4),
        kinks=lambda alpha: {0: alpha},
        piecewise_linear=True,
    ),
    Operator(
        "silu",
        lambda m, x: x * m.sigmoid(x),
        lambda m, x: m.sigmoid(x) + x * m.sigmoid(x) * m.sigmoid(-x),
        limits=(0, INF),
    ),
    Operator(
        "mish",
        lambda m, x: x * m.tanh(m.softplus(x)),
        lambda m, x: m.tanh(m.softplus(x)) + x * m.sigmoid(x) / m.cosh(m.softplus(x)) ** 2,
        limits=(0, INF),
    ),
    Operator(
        "hard_swish",
        lambda m, x: x * m.maximum(0, m.minimum(6, x + 3)) / 6,
        lambda m, x: m.where(x <= -3, 0.0, m.where(x >= 3, 1.0, (2 * x + 3) / 6)),
        limits=(0, INF),
        kinks=lambda: {-3: 0, 3: 1},
    ),
)

UNARY = (
    Operator("exp", lambda m, x: m.exp(x), lambda m, x: m.exp(x), limits=(0, INF)),
    Operator("log", lambda m, x: m.log(x), lambda m, x: 1 / x, limits=(NAN, INF), domain=(0, INF)),
    Operator("sqrt", lambda m, x: m.sqrt(x), lambda m, x: 0.5 / m.sqrt(x), limits=(NAN, INF), domain=(0, INF)),
    Operator("recip", lambda m, x: 1 / x, lambda m, x: -1 / x**2, limits=(0, 0)),
    Operator(
        "abs", lambda m, x: abs(x), lambda m, x: m.sign(x), (INF, INF), kinks=lambda: {0: 0}, piecewise_linear=True
    ),
    Operator("neg", lambda m, x: -x, lambda m, x: 0 * x - 1, limits=(INF, -INF), piecewise_linear=True),
    Operator("sin", lambda m, x: m.sin(x), lambda m, x: m.cos(x), limits=(NAN, NAN)),
    Operator("cos", lambda m, x: m.cos(x), lambda m, x: -m.sin(x), limits=(NAN, NAN)),
    Operator("tan", lambda m, x: m.tan(x), lambda m, x: m.cos(x) ** -2, limits=(NAN, NAN)),
    Operator("sinh", lambda m, x: m.sinh(x), lambda m, x: m.cosh(x), limits=(-INF, INF)),
    Operator("cosh", lambda m, x: m.cosh(x), lambda m, x: m.sinh(x), limits=(INF, INF)),
    Operator("asin", lambda m, x: m.asin(x), lambda m, x: 1 / m.sqrt(1 - x * x), limits=(NAN, NAN), domain=(-1, 1)),
    Operator("acos", lambda m, x: m.acos(x), lambda m, x: -1 / m.sqrt(1 - x * x), limits=(NAN, NAN), domain=(-1, 1)),
    Operator("atan", lambda m, x: m.atan(x), lambda m, x: 1 / (1 + x * x), limits=(-math.pi / 2, math.pi / 2)),
    Operator("asinh", lambda m, x: m.asinh(x), lambda m, x: 1 / m.sqrt(x * x + 1), limits=(-INF, INF)),
    Operator("acosh", lambda m, x: m.acosh(x), lambda m, x: 1 / m.sqrt(x * x - 1), limits=(NAN, INF), domain=(1, INF)),
    Operator("atanh", lambda m, x: m.atanh(x), lambda m, x: 1 / (1 - x * x), limits=(NAN, NAN), domain=(-1, 1)),
    Operator("ceil", lambda m, x: m.ceil(x), flat, limits=(-INF, INF), kinks=lambda: {1: 0}, piecewise_linear=True),
    Operator("floor", lambda m, x: m.floor(x), flat, limits=(-INF, INF), kinks=lambda: {1: 0}, piecewise_linear=True),
    Operator("erf", lambda m, x: m.erf(x), lambda m, x: 2 / m.sqrt(m.pi) * m.exp(-x * x), limits=(-1, 1)),
    Operator("logical_not", lambda m, x: x == 0, None, limits=(False, False)),
    Operator("sign", lambda m, x: m.sign(x), flat, limits=(-1, 1), kinks=lambda: {0: 0}, piecewise_linear=True),
    Operator("round", lambda m, x: m.rint(x), flat, limits=(-INF, INF), kinks=lambda: {0.5: 0}, piecewise_linear=True),
    Operator("isinf", lambda m, x: m.isinf(x), None, limits=(True, True)),
    Operator("isnan", lambda m, x: m.isnan(x), None, limits=(False, False)),
)

OPERATORS = ACTIVATIONS + UNARY
BY_NAME = {op.name: op for op in OPERATORS}
PREDICATES = tuple(op for op in OPERATORS if op.is_predicate)
DIFFERENTIABLE = tuple(op for op in OPERATORS if not op.is_predicate)
