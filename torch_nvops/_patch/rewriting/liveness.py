"""How the rest of a function will use each of its variables."""

import ast
from collections.abc import Iterable

from ..claims import ANY

# By variable: the claim that its later uses need, OPERAND or ANY. One that is not listed needs none.
Live = dict[str, int]


def merged(*states: Live) -> Live:
    return {name: max(state.get(name, 0) for state in states) for each in states for name in each}


def names_in(nodes: Iterable[ast.AST]) -> Live:
    return {each.id: ANY for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name)}
