"""Which local variables may hold a pending value, and how the rest of the function will use each."""

import ast
import inspect
from collections.abc import Iterable
from enum import IntEnum
from types import CodeType

from .source import Function

COMPREHENSIONS = ast.ListComp, ast.SetComp, ast.DictComp
UNTOUCHED = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, ast.GeneratorExp, ast.pattern


class Need(IntEnum):
    NONE = 0
    OPERAND = 1  # only in arithmetic, or for its shape or type: nobody can ask for its gradient, or write to it
    ANY = 2


Live = dict[str, Need]


def merged(*states: Live) -> Live:
    return {name: max(state.get(name, Need.NONE) for state in states) for each in states for name in each}


def names_in(nodes: Iterable[ast.AST]) -> Live:
    return {each.id: Need.ANY for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name)}


def parameters(code: CodeType) -> tuple[str, ...]:
    """All but `**kwargs`."""
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & inspect.CO_VARARGS)]


def holders(function: Function, code: CodeType) -> set[str]:
    """The parameters and assigned variables that no other scope can see."""
    body = function.body if isinstance(function.body, list) else [function.body]
    nodes = [each for statement in body for each in ast.walk(statement)]
    assigned = [each for each in nodes if isinstance(each, ast.Assign | ast.AnnAssign | ast.AugAssign)]
    names = {each.id for node in assigned for each in ast.walk(node) if isinstance(each, ast.Name)}
    names |= {name for name in parameters(code) if "__" not in name}  # a private one is mangled there, not in the tree
    names -= names_in(each for each in nodes if isinstance(each, (*COMPREHENSIONS, *UNTOUCHED))).keys()
    return names & {*code.co_varnames} - {"self", *code.co_cellvars}
