"""Finds a function's syntax tree, and compiles a new one that can take its place."""

import __future__

import ast
import linecache
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import CodeType
from typing import Any

Function = ast.FunctionDef | ast.Lambda
_FUTURE = __future__.annotations.compiler_flag


class NotRewritable(Exception):
    """The function must run as it is. The message says why."""


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _compile(source: Any, flags: int = 0, file: str = "") -> Any:
    with warnings.catch_warnings(action="ignore"):  # they were given when the file was imported
        return compile(source, file, "exec", flags, dont_inherit=True)


def _first_line(node: Any) -> int:
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))


def nameless(code: CodeType) -> CodeType:
    """Some decorators, such as `torch.no_grad`, rename their wrapper's code for the sake of tracebacks."""
    return code.replace(co_name="", co_qualname="")


def _compiled(tree: ast.Module, flags: int = 0) -> dict[CodeType, CodeType]:
    return {nameless(each): each for each in _codes(_compile(tree, flags))}


@lru_cache(maxsize=16)
def _parsed(text: str) -> tuple[ast.Module, dict[CodeType, CodeType]]:
    return (tree := _compile(text, ast.PyCF_ONLY_AST)), _compiled(tree)


def _functions(node: ast.AST, code: CodeType, class_name: str) -> Iterator[tuple[Function, str]]:
    """Those that the code may have come from, the innermost last. Lambdas can share a line."""
    if isinstance(node, ast.FunctionDef) and (node.name, _first_line(node)) == (code.co_name, code.co_firstlineno):
        yield node, class_name
    elif isinstance(node, ast.Lambda) and ("<lambda>", node.lineno) == (code.co_name, code.co_firstlineno):
        start, end = (node.body.lineno, node.body.col_offset), (node.body.end_lineno, node.body.end_col_offset)
        if any(start <= (line, column) < end for line, _, column, width in code.co_positions() if width):
            yield node, class_name
    for child in ast.iter_child_nodes(node):
        is_inside = isinstance(node, ast.ClassDef) and child in node.body
        yield from _functions(child, code, node.name if is_inside else class_name)  # type: ignore[attr-defined]


def source_of(code: CodeType, namespace: dict[str, Any]) -> tuple[Function, str]:
    """The function's tree, and the name of the nearest class around it.

    A file may have been edited since it was imported, so its text counts only if it compiles to this very code: whole,
    or statement by statement as in a notebook.
    """
    if not (text := "".join(linecache.getlines(code.co_filename, namespace))):
        raise NotRewritable("its source cannot be found")
    with suppress(SyntaxError, ValueError):
        tree, codes = _parsed(text)
        around = [each for each in tree.body if _first_line(each) <= code.co_firstlineno <= (each.end_lineno or 0)]
        key = nameless(code)
        same = codes.get(key) or _compiled(ast.Module(around, []), code.co_flags & _FUTURE).get(key)
        if found := same and [each for statement in around for each in _functions(statement, same, "")]:
            return found[-1]
    raise NotRewritable("its source is not that of the code that is loaded")


def compile_as(original: CodeType, function: ast.FunctionDef, class_name: str, constants: dict[str, Any]) -> CodeType:
    """Code for the original's globals and closure, in which `constants` replace the strings that key them.

    A function around it supplies the closure's names, and a class mangles private names and serves `super()`.
    """
    class_name = f"___{class_name}"  # mangling drops these underscores
    outer: Any = ast.parse(f"def outer({', '.join(original.co_freevars)}):\n class {class_name}: pass")
    outer.body[0].body[0].body, prefix = [function], f"outer.<locals>.{class_name}.{function.name}"

    def finished(value: Any) -> Any:
        if isinstance(value, CodeType):
            constants_inside = tuple(map(finished, value.co_consts))
            return value.replace(co_consts=constants_inside, co_qualname=finished(value.co_qualname))
        if isinstance(value, str) and value.startswith(prefix):
            return original.co_qualname + value.removeprefix(prefix)
        return constants.get(value, value) if isinstance(value, str) else value

    module = _compile(ast.fix_missing_locations(outer), original.co_flags & _FUTURE, original.co_filename)
    code = next(each for each in _codes(module) if each.co_qualname == prefix)
    if code.co_freevars != original.co_freevars:
        raise NotRewritable("its closure cannot be rebuilt")
    return finished(code).replace(co_name=original.co_name)
