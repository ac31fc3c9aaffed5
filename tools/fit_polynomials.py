"""Derive the polynomials and the split constants of our formulas: `python tools/fit_polynomials.py`."""

from collections.abc import Callable

import mpmath as mp
import numpy as np

Function = Callable[[mp.mpf], mp.mpf]

mp.mp.prec = 256


def show(name: str, values: list[str], note: str) -> None:
    print(f"{name} = tl.constexpr(({', '.join(values)}))  # {note}")


def fit(name: str, f: Function, end: float, degree: int, unit: Function, *, pinned: bool = False) -> None:
    """Print the polynomial p, constant term first, that minimises the largest |p - f| / unit from 0 to end.

    `pinned` keeps the constant term at f's limit at 0. The method is Lawson's: least squares, reweighted by the error.
    """
    nodes = end * np.sin(np.linspace(1e-6, np.pi / 2, 2000)) ** 2
    target, units = (np.array([float(g(mp.mpf(x))) for x in nodes]) for g in (f, unit))
    fixed = [float(f(mp.mpf(2) ** -100))] if pinned else []
    powers = np.arange(len(fixed), degree + 1)
    basis, wanted = (nodes[:, None] / end) ** powers / units[:, None], (target - sum(fixed)) / units
    weights = np.ones_like(nodes)
    for _ in range(1000):
        root = np.sqrt(weights)
        solution = np.linalg.lstsq(basis * root[:, None], wanted * root, rcond=None)[0]
        weights *= np.abs(basis @ solution - wanted)
        weights /= weights.sum()
    coefficients = np.array([*fixed, *solution / float(end) ** powers], dtype=np.float32)
    error = np.abs(np.polynomial.polynomial.polyval(nodes, coefficients.astype(float)) - target) / units
    show(name, [str(c) for c in coefficients], f"{error.max():.3f} ulp")


def fit_fraction(name: str, f: Function, end: float, levels: int, unit: Function) -> None:
    """The same for f ≈ (a + c₀ + b₁ / (a + c₁ + ...)) / scale. The quotient is linearised around the last solution."""
    nodes = end * np.sin(np.linspace(0, np.pi / 2, 2000)) ** 2
    target, units = (np.array([float(g(mp.mpf(x))) for x in nodes]) for g in (f, unit))
    basis = np.hstack([np.vander(nodes, levels + 2), -target[:, None] * np.vander(nodes, levels)])
    weights, divisor = np.ones_like(nodes), np.ones_like(nodes)
    for turn in range(300):
        root = np.sqrt(weights) / (units * divisor)
        solution = np.linalg.lstsq(basis * root[:, None], target * nodes**levels * root, rcond=None)[0]
        above, below = solution[: levels + 2], np.array([1, *solution[levels + 2 :]])
        divisor = np.polyval(below, nodes)
        error = np.abs(np.polyval(above, nodes) / divisor - target) / units
        if turn > 5:  # by now the divisor has settled
            weights *= error / (weights @ error)
    scale, terms, above = 1 / above[0], [], above / above[0]
    while len(below) > 1:
        quotient, rest = np.polydiv(above, below)
        terms += [quotient[1], rest[0]]
        above, below = below, rest / rest[0]
    values = ", ".join(str(np.float32(each)) for each in (*terms, above[1]))
    print(f"{name} = {np.float32(scale)!s}, ({values})  # {error.max():.3f} ulp")


def split(name: str, value: mp.mpf, widths: list[int]) -> None:
    """Print `value` as a sum of positive floats with these numbers of significant bits."""
    pieces = []
    for width in widths:
        mantissa, exponent = mp.frexp(value)
        pieces.append(mp.ldexp(mp.floor(mp.ldexp(mantissa, width)), exponent - width))
        value -= pieces[-1]
    show(name, [repr(float(piece)) for piece in pieces], f"leaves {float(value):.1e}")


def short_ulp(y: mp.mpf) -> mp.mpf:
    """The smallest relative size of a 16-bit ulp near y: float16's, or bfloat16's where float16 has run out."""
    return min(max(2**-11, 2**-24 / abs(y)), 2**-8)


def gelu_slope(x: mp.mpf) -> mp.mpf:
    return mp.ncdf(x) + x * mp.npdf(x)


def main() -> None:
    def log1p_ratio(e: mp.mpf) -> mp.mpf:
        return mp.log1p(e) / e

    def sine_ratio(square: mp.mpf) -> mp.mpf:
        return mp.sinc(mp.sqrt(square))

    def cosine(square: mp.mpf) -> mp.mpf:
        return mp.cos(mp.sqrt(square))

    def expm1_ratio(x: mp.mpf) -> mp.mpf:
        return mp.expm1(x) / x

    def arctangent_ratio(square: mp.mpf) -> mp.mpf:
        return mp.atan(mp.sqrt(square)) / mp.sqrt(square)

    def arccosine_ratio(a: mp.mpf) -> mp.mpf:
        return mp.acos(a) / mp.sqrt(1 - a)

    def arccosine_unit(a: mp.mpf) -> mp.mpf:
        """It also serves asin = π/2 - acos, from 1/16 on."""
        return 2**-11 * min(mp.acos(a), mp.asin(max(a, 1 / 16))) / mp.sqrt(1 - a)

    def mills(u: mp.mpf) -> mp.mpf:
        """Φ(-a) / e^(-a²/2), in u = a / (a + 3)."""
        a = 3 * u / (1 - u)
        return mp.ncdf(-a) * mp.exp(a**2 / 2)

    def mills_unit(u: mp.mpf) -> mp.mpf:
        """The tail amplifies the rounding of a by a², so it needs that much less precision."""
        return 2**-24 * mills(u) * max(1, 3 * u / (1 - u)) ** 2

    def relative(f: Function, bits: int) -> Function:
        return lambda x: f(x) * 2**-bits

    def hazard(a: mp.mpf) -> mp.mpf:
        return mp.npdf(a) / mp.ncdf(-a)

    print("# The CPU's shortcuts.py")
    fit_fraction("_SCALE, _FRACTION", hazard, 13, 3, lambda a: 2**-24 * hazard(a) * max(1, a) ** 2)

    print("# activations.py")
    fit("LOG1P", log1p_ratio, 1, 8, relative(log1p_ratio, 24), pinned=True)
    fit("EXPM1", expm1_ratio, -1, 6, relative(expm1_ratio, 24), pinned=True)
    fit("MILLS", mills, 13 / (13 + 3), 7, mills_unit, pinned=True)

    print("# unary.py")
    fit("ARCTANGENT", arctangent_ratio, 1, 8, relative(arctangent_ratio, 24), pinned=True)

    print("# short.py")
    fit("LOG1P", log1p_ratio, 1, 5, relative(log1p_ratio, 11), pinned=True)
    fit("SINE", sine_ratio, 0.63, 2, relative(sine_ratio, 11), pinned=True)  # 0.63 is a little over (π/4)²
    fit("COSINE", cosine, 0.63, 2, relative(cosine, 11), pinned=True)
    fit("ARCTANGENT", arctangent_ratio, 1, 4, relative(arctangent_ratio, 11), pinned=True)
    fit("ARCCOSINE", arccosine_ratio, 1 - 1e-9, 4, arccosine_unit, pinned=True)
    split("QUARTER_TURN", mp.pi / 2, [24] * 3)
    split("TURNS", 1 / (2 * mp.pi), [29] * 6)

    # The rest are exponents of 2, so an absolute error in them is a relative one in the result.
    dip = mp.findroot(lambda a: gelu_slope(-a), 0.75)
    print(f"GELU_DIP = tl.constexpr({float(dip)!r})")

    def normal_tail(a: mp.mpf) -> mp.mpf:
        return mp.log(mp.ncdf(-a), 2)

    def slope_tail(a: mp.mpf) -> mp.mpf:
        return mp.log(gelu_slope(-a) / (dip - a), 2)

    def erfc_exponent(a: mp.mpf) -> mp.mpf:
        return mp.log(mp.erfc(a), 2) / a

    # Past 13, GELU and its slope are under 1e-35. The value's tail is about the normal density.
    fit("NORMAL_TAIL", normal_tail, 13, 8, lambda a: short_ulp(mp.npdf(a)) / mp.ln2, pinned=True)
    fit("GELU_SLOPE_TAIL", slope_tail, 13, 9, lambda a: short_ulp(gelu_slope(-max(a, 1))) / mp.ln2)
    fit("ERFC", erfc_exponent, 4, 4, lambda a: 2**-11 * mp.erf(a) / (a * mp.erfc(a) * mp.ln2))


if __name__ == "__main__":
    main()
