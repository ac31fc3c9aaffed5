"""The decorators that make a record, and the rules that many records share.

A primitive has a formula in torch operations, a Triton function and a pullback, which gives its operands' gradients
from the result's, `g`:

    @primitive("unary.exp", spellings="exp", pullback=lambda g, x: (g * exp(x),))
    def exp(x: Tensor) -> Tensor:
        return torch.exp(x)

A composition is written in other operations, and needs none of those:

    @composition(spellings="tanhshrink")
    def tanhshrink(x: Node) -> Node:
        return x - tanh(x)
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import autocast_devices
from .._ir.dtypes import Type
from .._ir.graph import Node
from .._ir.op import Op, TypeRule, promoted
from .spelling import Takes, plainly, spelled

Gradients = Sequence[Node | None]
Number = Tensor | float  # a parameter, as a formula gets it


def _record(function: Callable[..., Any], spellings: str, takes: Takes, autocast: str, rules: dict[str, Any]) -> Op:
    _, *parameters = inspect.signature(function).parameters.values()
    op = Op(
        rules.pop("name", function.__name__),
        doc=inspect.getdoc(function),
        parameters={each.name: None if each.default is each.empty else each.default for each in parameters},
        widened_on=autocast_devices(autocast) if autocast else (),
        **rules,
    )
    if spellings:
        spelled(spellings, takes)(plainly(op))
    return op


def primitive(
    kernel: str | None, *, spellings: str = "", takes: Takes = "any", autocast: str = "", **rules: Any
) -> Callable[[Callable[..., Tensor]], Op]:
    """Makes an operation of its formula, whose signature gives the parameters. `rules` are the other fields of `Op`.

    `spellings` names torch's functions of the same meaning and arguments, and `takes` the types that they accept.
    Under autocast the operation follows the ATen operator that `autocast` names.
    """

    def make(formula: Callable[..., Tensor]) -> Op:
        return _record(formula, spellings, takes, autocast, rules | {"formula": formula, "kernel": kernel})

    return make


def composition(
    *, spellings: str = "", takes: Takes = "any", autocast: str = "", **rules: Any
) -> Callable[[Callable[..., Node]], Op]:
    """The same for a definition in other operations."""

    def make(definition: Callable[..., Node]) -> Op:
        return _record(definition, spellings, takes, autocast, rules | {"definition": definition})

    return make


def times(slope: Callable[[Node], Node]) -> Callable[[Node, Node], Gradients]:
    """The pullback of a function of one operand."""
    return lambda g, x: (g * slope(x),)


def flat(g: Node, *operands: Node) -> Gradients:
    """The pullback of a step function."""
    return [g.constant(0) for _ in operands]


def refusing(
    is_refused: Callable[[Sequence[Type], torch.dtype], bool], why: str, rule: TypeRule = promoted
) -> TypeRule:
    """A type rule that raises where `is_refused` holds for the operands' types and the result's."""

    def checked(types: Sequence[Type], detail: Any, default: torch.dtype) -> torch.dtype:
        dtype = rule(types, detail, default)
        if is_refused(types, dtype):
            raise RuntimeError(f"{why}, but got {' and '.join(str(each.dtype) for each in types)}")
        return dtype

    return checked


def in_result_type(types: Sequence[Type], dtype: torch.dtype) -> list[torch.dtype]:
    """A rule for `operands_as`: each operand is rounded to the result's type first, a number too."""
    return [dtype] * len(types)
