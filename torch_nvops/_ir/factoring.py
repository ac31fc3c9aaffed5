"""Takes a row's own numbers out of a sum over that row, so that the sum need not wait for them.

    Σ (a · x + b · y)    →    a · Σ x + b · Σ y        where a and b are the same along the row

A value is *late* if it depends on what the sum should not wait for. A late value that is linear in its
late parts is a list of `Term`s: a late *factor* times an early *basis*. This changes the roundings, so
it is used only where it spares a wide row a pass over memory.
"""

import operator
from collections.abc import Callable
from typing import NamedTuple

from .graph import Node
from .op import OPS, Op

_MOST_TERMS = 4  # each becomes a sum of its own


class Term(NamedTuple):
    """None stands for 1."""

    factor: Node | None
    basis: Node | None


Terms = list[Term] | None  # None, if a value has no such form


def _position(node: Node | None) -> int:
    return -1 if node is None else node.position


def product(a: Node | None, b: Node | None) -> Node | None:
    """In a fixed order, so that equal products are one value."""
    if a is None or b is None:
        return a or b
    return a * b if a.position <= b.position else b * a


def is_broadcast(node: Node) -> bool:
    """Whether it repeats one number along a row."""
    return node.op is OPS["place"] and node.instruction.detail == ((range(node.width),), node.width)


class Factoring:
    def __init__(self, is_late: Callable[[Node], bool]) -> None:
        self.is_late = is_late
        self._found: dict[int, Terms] = {}

    def terms(self, node: Node) -> Terms:
        if not self.is_late(node):
            return [Term(None, node)]
        if node.width == 1:
            return [Term(node, None)]
        if node.position not in self._found:
            terms = self.of_step(node.op, node) if node.dtype.is_floating_point else None
            self._found[node.position] = terms if terms and len(terms) <= _MOST_TERMS else None
        return self._found[node.position]

    def of_step(self, op: Op, node: Node) -> Terms:
        """For a late value as wide as the row, which `op` gives."""
        if op is OPS["where"]:
            return self._selected(node)
        if op not in (OPS["add"], OPS["sub"], OPS["neg"], OPS["mul"], OPS["div"]) and not is_broadcast(node):
            return None
        forms = [self.terms(operand) for operand in node.operands]
        if None in forms:
            return None
        first, last = forms[0] or [], forms[-1] or []
        one = node.constant(1)

        if op is OPS["mul"]:
            return [Term(product(a.factor, b.factor), product(a.basis, b.basis)) for a in first for b in last]
        if op is OPS["div"]:
            divisor = node.operands[1]
            if not self.is_late(divisor):
                return [Term(factor, (basis or one) / divisor) for factor, basis in first]
            return [Term((factor or one) / divisor, basis) for factor, basis in first] if divisor.width == 1 else None
        if op in (OPS["neg"], OPS["sub"]):
            last = [Term(-factor, basis) if factor else Term(None, -(basis or one)) for factor, basis in last]
        return _collected(first + last, one) if len(forms) == 2 else last

    def _selected(self, node: Node) -> Terms:
        condition, *choices = node.operands
        forms = [[] if each.known == 0 else self.terms(each) for each in choices]
        if self.is_late(condition) or None in forms:
            return None
        one, zero = node.constant(1), node.constant(0)
        where = OPS["where"]
        if_true = [Term(factor, where(condition, basis or one, zero)) for factor, basis in forms[0] or []]
        if_false = [Term(factor, where(condition, zero, basis or one)) for factor, basis in forms[1] or []]
        return _collected(if_true + if_false, one)


def _collected(terms: list[Term], one: Node) -> list[Term]:
    """Terms that share their basis, or else their factor, become one."""
    result: list[Term] = []
    for factor, basis in terms:
        for i, other in enumerate(result):
            if _position(other.basis) == _position(basis):
                result[i] = Term((other.factor or one) + (factor or one), basis)
                break
            if _position(other.factor) == _position(factor):
                result[i] = Term(factor, (other.basis or one) + (basis or one))
                break
        else:
            result.append(Term(factor, basis))
    return result


def sum_of_terms(
    terms: list[Term], like: Node, sum_of: Callable[[Node], Node], times: Callable[[Node, Node], Node] = operator.mul
) -> Node:
    """Σ factor · sum_of(basis), for the terms of `like`."""
    sums = []
    for factor, basis in terms:
        summed = sum_of((basis or like.constant(1)).with_width(like.width))
        sums.append(times(factor, summed) if factor else summed)
    return sum(sums[1:], sums[0])
