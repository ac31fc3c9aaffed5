"""Tells from their source which properties only look things up. Most do, and reading those needs no care.

@property
def merged(self):
    return bool(self.merged_adapters)
"""

import ast
from types import FunctionType

from ..rewriting.source import NotRewritable, source_of

_LOOKING = {"super", "__getattribute__", "isinstance", "bool", "len", "get"}
_LOGGING = {"warn", "warning", "warning_once"}
_ACTING = ast.BinOp, ast.AugAssign, ast.With, ast.For, ast.While, ast.comprehension, ast.Delete, ast.Yield, ast.Await


def _only_looks(call: ast.Call) -> bool:
    name = getattr(call.func, "id", None) or getattr(call.func, "attr", None)
    if name in ("getattr", "hasattr"):  # with a variable, it could ask any object for anything
        return len(call.args) > 1 and isinstance(call.args[1], ast.Constant)
    return name in _LOOKING or name in _LOGGING


def _names_read_from_self(function: FunctionType) -> set[str] | None:
    """None unless the function only looks things up."""
    try:
        tree, _ = source_of(function.__code__, function.__globals__)
    except NotRewritable:
        return None
    body = tree.body if isinstance(tree.body, list) else [tree.body]
    nodes = [node for statement in body for node in ast.walk(statement)]
    in_errors = {id(each) for node in nodes if isinstance(node, ast.Raise) for each in ast.walk(node)}

    names = set()
    for node in (each for each in nodes if id(each) not in in_errors):
        if isinstance(node, _ACTING):
            return None
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            return None
        if isinstance(node, ast.Call) and not _only_looks(node):
            return None
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "self":
            names.add(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value.isidentifier():
            names.add(node.value)
    return names


def is_quiet(kind: type, name: str) -> bool:
    """Whether reading this attribute of an instance runs only code that looks things up."""
    hooks = [vars(base).get("__getattribute__") for base in kind.__mro__]
    functions = [each for each in hooks if type(each) is FunctionType]
    names, seen = [name], set()
    while functions or names:
        if functions:
            further = _names_read_from_self(functions.pop())
            if further is None:
                return False
            names += further
        elif (name := names.pop()) not in seen:
            members = [vars(base)[name] for base in kind.__mro__ if name in vars(base)]
            for member in members:  # `super()` may lead to any of them
                if type(member) is property and type(member.fget) is FunctionType:
                    seen.add(name)
                    functions.append(member.fget)
                elif type(getattr(type(member), "__get__", None)) is FunctionType:
                    return False
    return True
