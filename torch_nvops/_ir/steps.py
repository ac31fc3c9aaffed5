"""The steps that a program can record: the type of each one's result, and the instructions that it becomes."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch

from .dtypes import Kind, Weight, computed_in, promote
from .graph import Node, apply, compare, where


class Step(NamedTuple):
    """An operation on earlier steps, or a leaf: the call's next "tensor" or "number"."""

    name: str
    operands: tuple[int, ...]
    kind: Kind  # of the result, as torch would type it
    detail: Any = None


def _integer_power(x: Node, exponent: int) -> Node:
    if exponent < 0:
        return _integer_power(apply("recip", x), -exponent)
    if exponent <= 1:
        return x if exponent else x.constant(1)
    root = _integer_power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


# The steps that keep integers exact, each with its form on int64. All others promote integers to floats.
_ON_INTEGERS: dict[str, Callable[..., Node]] = {
    **{name: partial(apply, name) for name in ("add", "sub", "mul", "maximum", "minimum")},
    **dict.fromkeys(("ceil", "floor", "round"), lambda x: x),
    "relu": lambda x: apply("maximum", x, 0),
    "abs": lambda x: apply("maximum", x, -x),
    "neg": lambda x: -x,
    "sign": lambda x: apply("maximum", apply("minimum", x, 1), -1),
    "clip": lambda x, alpha, beta: apply("maximum", apply("minimum", x, beta), alpha),
}
_TESTS: dict[str, Callable[..., Node]] = {
    **{name: partial(compare, name) for name in ("lt", "le", "eq", "ne")},
    "gt": lambda a, b: a > b,
    "ge": lambda a, b: a >= b,
    "logical_not": lambda x: compare("eq", x, 0),
    "isnan": lambda x: compare("ne", x, x),
    "isinf": lambda x: compare("eq", apply("abs", x), math.inf) if x.dtype.is_floating_point else x < x,
}
_BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not")
_KEEP_TYPE = (*_ON_INTEGERS, *_BITWISE, "power", "copy", "contiguous", "first_half", "detach")

# CUDA autocast gives these in float32, as it does torch's operators of the same meaning.
WIDENED_BY_AUTOCAST = frozenset(
    (
        "exp",
        "expm1",
        "log",
        "log1p",
        "recip",
        "rsqrt",
        "tan",
        "sinh",
        "cosh",
        "asin",
        "acos",
        "softplus",
        "pow",
        "power",
        "root",
    )
)


@lru_cache(maxsize=4096)
def result_kind(name: str, kinds: tuple[Kind, ...], detail: Any, default: torch.dtype) -> Kind:
    """Types one step, or raises where torch would."""
    weight = max(Weight.ZERO_DIM, *(kind.weight for kind in kinds))
    if name in ("cast", "retype"):
        return Kind(detail, weight)
    if name in _TESTS or name == "keep":
        return Kind(torch.bool, weight)
    if name == "masked_fill":
        if kinds[1].dtype != torch.bool:
            raise RuntimeError(f"masked_fill: the mask must be bool, not {kinds[1].dtype}")
        return Kind(kinds[0].dtype, weight)
    if name == "where":
        if kinds[0].dtype != torch.bool:
            raise RuntimeError(f"where: the condition must be bool, not {kinds[0].dtype}")
        return Kind(promote(kinds[1:], default), weight)
    dtype = promote(kinds, default)
    if name in _BITWISE and dtype.is_floating_point:
        raise RuntimeError(f"{name}: the operands must be integers or bool, not {dtype}")
    if name in ("sub", "neg") and any(kind.dtype == torch.bool for kind in kinds):
        raise RuntimeError(f"{name}: an operand is bool; use logical_not or ^")
    if name == "pow" and not dtype.is_floating_point:
        raise TypeError("pow: an integer can be raised only to a Python integer that is not negative")
    return Kind(dtype if dtype.is_floating_point or name in _KEEP_TYPE else default, weight)


def _in_common_type(kinds: list[Kind], operand: Callable[[int, torch.dtype], Node]) -> list[Node]:
    """As torch compares: in bfloat16, x == 0.1 holds where x is the nearest number to 0.1."""
    common = promote(kinds, torch.float32)
    work = torch.int64 if common == torch.bool else computed_in(common)
    nodes = [operand(i, work) for i in range(len(kinds))]
    return [node if kind.dtype == common else node.to(common).to(work) for node, kind in zip(nodes, kinds, strict=True)]


def lower(step: Step, kinds: list[Kind], operand: Callable[[int, torch.dtype], Node]) -> Node:
    """The step's value, in the type that it is computed in. `operand(i, dtype)` gives an operand in that dtype."""
    name, _, (dtype, _), detail = step
    work = computed_in(dtype)
    if name == "cast":
        return operand(0, computed_in(kinds[0].dtype)).to(dtype).to(work)
    if name == "keep":
        seed = operand(1, torch.int64)
        return seed.graph.add("keep", (seed, operand(2, torch.int64)), torch.bool, detail)
    if name == "where":
        return where(operand(0, torch.bool), operand(1, work), operand(2, work))
    if name == "masked_fill":
        filling = operand(2, computed_in(kinds[2].dtype) if not dtype.is_floating_point else work).to(work)
        return where(operand(1, torch.bool), filling, operand(0, work))
    if name == "dropout":  # a product, so that NaN stays NaN
        return operand(0, work) * where(operand(1, torch.bool), operand(2, work), 0)
    if name in _TESTS:
        return _TESTS[name](*_in_common_type(kinds, operand))
    if work == torch.bool and name not in _BITWISE:
        work = torch.int64
    nodes = [operand(i, work) for i in range(len(kinds))]
    if name in ("copy", "contiguous", "first_half", "retype"):
        result = nodes[0]
    elif name == "detach":
        result = apply("convert", *nodes, detail="detach")
    elif name == "power":
        result = _integer_power(nodes[0], detail)
    elif name == "root":
        result = apply(detail, *nodes)
    elif name == "bitwise_not":
        result = ~nodes[0]
    elif work == torch.int64 and name in _ON_INTEGERS:
        result = _ON_INTEGERS[name](*nodes)
    else:
        result = apply(name, *nodes, detail=detail)
    return result if dtype.is_floating_point else result.to(dtype).to(computed_in(dtype))  # integers wrap
