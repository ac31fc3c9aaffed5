"""Which local variables may hold a handle, and how the rest of the function will use each."""

import ast
import inspect
import re
from collections.abc import Iterable
from types import CodeType

from ..claims import ANY
from .source import Function

COMPREHENSIONS = ast.ListComp, ast.SetComp, ast.DictComp
UNTOUCHED = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, ast.GeneratorExp, ast.pattern

# By variable: the claim that its later uses need, OPERAND or ANY. One that is not listed needs none.
Live = dict[str, int]


def merged(*states: Live) -> Live:
    return {name: max(state.get(name, 0) for state in states) for each in states for name in each}


def names_in(nodes: Iterable[ast.AST]) -> Live:
    return {each.id: ANY for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name)}


def parameters(code: CodeType) -> tuple[str, ...]:
    """With `*args` and `**kwargs` at the end."""
    starred = bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred]


def unassigned_keywords(function: Function) -> str | None:
    """The name of its `**kwargs`, if that always stays what it came as."""
    name = function.args.kwarg.arg if function.args.kwarg else None
    stored = {each.id for each in ast.walk(function) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
    return None if name in stored else name


def holders(function: Function, code: CodeType) -> set[str]:
    """The parameters and assigned variables that no other scope can see."""
    body = function.body if isinstance(function.body, list) else [function.body]
    nodes = [each for statement in body for each in ast.walk(statement)]
    assignments = [each for each in nodes if isinstance(each, ast.Assign | ast.AnnAssign | ast.AugAssign)]
    names = {*names_in(assignments), *parameters(code)}

    in_other_scopes = names_in(each for each in nodes if isinstance(each, (*COMPREHENSIONS, *UNTOUCHED)))
    texts = [each.value for each in nodes if isinstance(each, ast.Constant) and isinstance(each.value, str)]
    in_queries = {name for text in texts for name in re.findall(r"@(\w+)", text)}  # pandas reads its caller's variables
    # A private name is mangled in the code, and not in the tree.
    plain = {name for name in code.co_varnames if "__" not in name}
    return names & plain - in_other_scopes.keys() - in_queries - {"self", *code.co_cellvars}
