"""The derivative of every formula, as a rule that turns the result's gradient g into one for each operand.

The rules are linear in g and elementwise, so the same ones push tangents forward. A piecewise-linear function selects
with a comparison: no infinite gradient meets a zero slope, and backward can keep the comparison's bit and not x.
"""

from collections.abc import Callable

from .graph import Node, apply, compare, where

Pullbacks = tuple[Node | None, ...]


def _zero(g: Node, *operands: Node) -> Pullbacks:
    return tuple(g.constant(0) for _ in operands)


def _scaled_below(below: Node, g: Node, x: Node, alpha: Node) -> Pullbacks:
    return where(below, g * alpha, g), where(below, g * x, 0)


def _leaky_relu_max(g: Node, x: Node, alpha: Node) -> Pullbacks:
    # The sign of x decides, since α·x may round to x.
    return _scaled_below(((alpha <= 1) & (x <= 0)) | ((alpha > 1) & (x >= 0)), g, x, alpha)


def _exponential_part(x: Node) -> Node:
    return apply("expm1", where(x > 0, 0, x))


def _elu(g: Node, x: Node, alpha: Node) -> Pullbacks:
    return g * apply("elu_slope", x, alpha), g * _exponential_part(x)


def _selu(g: Node, x: Node, alpha: Node, beta: Node) -> Pullbacks:
    part = _exponential_part(x)
    return g * apply("selu_slope", x, alpha, beta), g * (beta * part), g * where(x > 0, x, alpha * part)


def _softplus(g: Node, x: Node, alpha: Node, beta: Node) -> Pullbacks:
    by_beta = alpha * x * apply("sigmoid", beta * x)
    return g * apply("softplus_slope", x, alpha, beta), g * apply("softplus", x, 1, beta), g * by_beta


def _clip(g: Node, x: Node, alpha: Node, beta: Node) -> Pullbacks:
    low, high = (x <= alpha) | (beta <= alpha), x >= beta
    return where((x <= alpha) | high, 0, g), where(low, g, 0), where(high & ~low, g, 0)


def _hard_sigmoid(g: Node, x: Node, alpha: Node, beta: Node) -> Pullbacks:
    rise = alpha * x  # adding β first would round a small rise away
    passed = where((rise <= -beta) | (rise >= 1 - beta), 0, g)
    return passed * alpha, passed * x, passed


def _scaled_tanh(g: Node, x: Node, alpha: Node, beta: Node) -> Pullbacks:
    by_beta = alpha * (x * apply("tanh_slope", beta * x))
    return g * apply("scaled_tanh_slope", x, alpha, beta), g * apply("tanh", beta * x), g * by_beta


def _div(g: Node, a: Node, b: Node) -> Pullbacks:
    return g / b, -(g * (a / b / b))


def _pow(g: Node, a: Node, b: Node) -> Pullbacks:
    # The two limits that torch defines, with the operand that would give 0·inf kept out of the unused branch.
    flat, vanishes = compare("eq", b, 0), compare("eq", a, 0) & (b >= 0)
    by_base = b * apply("pow", where(flat & compare("eq", a, 0), 1, a), b - 1)
    by_exponent = apply("pow", a, b) * apply("log", where(vanishes, 1, a))
    return g * by_base, g * by_exponent


def _choice(g: Node, loses: Node, wins: Node, share: float) -> Pullbacks:
    """`share` is the part of a tie's gradient that the first operand gets."""
    if share in (0, 1):
        first = wins if share == 0 else ~loses
        return where(first, g, 0), where(first, 0, g)
    tied = where(loses | wins, g, g * share)
    return where(loses, 0, tied), where(wins, 0, tied)


# A formula that is not listed has a twin named NAME_slope.
PULLBACKS: dict[str, Callable[..., Pullbacks]] = {
    "relu": lambda g, x: (where(x <= 0, 0, g),),
    "leaky_relu": lambda g, x, alpha: _scaled_below(x <= 0, g, x, alpha),
    "leaky_relu_max": _leaky_relu_max,
    "elu": _elu,
    "selu": _selu,
    "softplus": _softplus,
    "clip": _clip,
    "hard_sigmoid": _hard_sigmoid,
    "scaled_tanh": _scaled_tanh,
    "thresholded_relu": lambda g, x, alpha: (where(x <= alpha, 0, g), g.constant(0)),
    "abs": lambda g, x: (g * apply("sign", x),),
    "neg": lambda g, x: (-g,),
    **dict.fromkeys(("sign", "ceil", "floor", "round"), _zero),
    "add": lambda g, a, b: (g, g),
    "sub": lambda g, a, b: (g, -g),
    "mul": lambda g, a, b: (g * b, g * a),
    "div": _div,
    "pow": _pow,
    "maximum": lambda g, a, b, share=0.5: _choice(g, a < b, a > b, share),
    "minimum": lambda g, a, b, share=0.5: _choice(g, a > b, a < b, share),
    "where": lambda g, condition, a, b: (None, where(condition, g, 0), where(condition, 0, g)),
}


def pull_back(name: str, g: Node, operands: list[Node], detail: float | None) -> Pullbacks:
    if name not in PULLBACKS:
        return (g * apply(f"{name}_slope", *operands),)
    return PULLBACKS[name](g, *operands) if detail is None else PULLBACKS[name](g, *operands, detail)
