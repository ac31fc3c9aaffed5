"""Finds a function's syntax tree, and compiles a new one that can take its place."""

import __future__

import ast
import linecache
import warnings
from collections.abc import Iterator, Mapping
from functools import cached_property, lru_cache
from types import CodeType
from typing import Any, NamedTuple

Function = ast.FunctionDef | ast.Lambda


class NotRewritable(Exception):
    """The function must run as it is. The message says why."""


class Source(NamedTuple):
    function: Function
    class_name: str  # of the nearest class around it, which mangles its private names
    imports: list[ast.stmt]  # of its file: Python compiles a call on an imported name differently


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _compile(statements: list[ast.stmt], like: CodeType) -> CodeType:
    flags = like.co_flags & __future__.annotations.compiler_flag
    with warnings.catch_warnings(action="ignore"):  # they were given when the file was imported
        return compile(ast.Module(statements, []), like.co_filename, "exec", flags, dont_inherit=True)


def _first_line(node: Any) -> int:
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))


class _File:
    def __init__(self, text: str) -> None:
        with warnings.catch_warnings(action="ignore"):
            self._statements = ast.parse(text).body

    @cached_property
    def imports(self) -> list[ast.stmt]:
        def visit(node: ast.AST) -> Iterator[ast.stmt]:
            if isinstance(node, ast.Import | ast.ImportFrom):
                yield node
            elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.expr):
                for child in ast.iter_child_nodes(node):
                    yield from visit(child)

        return [each for statement in self._statements for each in visit(statement)]

    def find(self, code: CodeType) -> Source | None:
        """Only the statement that holds the function is compiled: with the imports, or alone as a notebook does."""
        line = code.co_firstlineno
        for statement in self._statements:
            if not _first_line(statement) <= line <= (statement.end_lineno or 0):
                continue
            if any(code in _codes(_compile([*imports, statement], code)) for imports in (self.imports, [])):
                found = [*_functions(statement, code, "")]
                return Source(*found[-1], self.imports) if found else None
        return None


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


_file = lru_cache(maxsize=16)(_File)


def source_of(code: CodeType, namespace: dict[str, Any]) -> Source:
    """A file may have been edited since it was imported, so its text counts only if it compiles to this very code."""
    text = "".join(linecache.getlines(code.co_filename, namespace))
    if not text:
        raise NotRewritable("its source cannot be found")
    try:
        source = _file(text).find(code)
    except (SyntaxError, ValueError):
        source = None
    if source is None:
        raise NotRewritable("its source is not that of the code that is loaded")
    return source


def compile_as(original: CodeType, source: Source, body: list[ast.stmt], constants: Mapping[str, Any]) -> CodeType:
    """The function with another body, for the same globals and closure. `constants` replace the strings that key them.

    A function around it supplies the closure's names, and a class mangles private names and serves `super()`.
    """
    class_name = f"___{source.class_name}"  # mangling drops these underscores
    text = f"def outer({', '.join(original.co_freevars)}):\n class {class_name}:\n  def inner(): pass"
    outer: Any = ast.parse(text).body[0]
    inner = outer.body[0].body[0]
    arguments = source.function.args
    inner.args = ast.arguments(
        *([ast.arg(each.arg) for each in group] for group in (arguments.posonlyargs, arguments.args)),
        arguments.vararg and ast.arg(arguments.vararg.arg),
        [ast.arg(each.arg) for each in arguments.kwonlyargs],
        [None] * len(arguments.kwonlyargs),
        arguments.kwarg and ast.arg(arguments.kwarg.arg),
        [],
    )
    inner.body, inner.lineno, inner.end_lineno = body, original.co_firstlineno, source.function.end_lineno
    prefix = f"outer.<locals>.{class_name}.inner"

    def finished(value: Any) -> Any:
        if isinstance(value, CodeType):
            return value.replace(
                co_consts=tuple(map(finished, value.co_consts)), co_qualname=finished(value.co_qualname)
            )
        if isinstance(value, str) and value.startswith(prefix):
            return original.co_qualname + value.removeprefix(prefix)
        return constants.get(value, value) if isinstance(value, str) else value

    module = _compile([*source.imports, ast.fix_missing_locations(outer)], original)
    code = next(each for each in _codes(module) if each.co_qualname == prefix)
    if code.co_freevars != original.co_freevars:
        raise NotRewritable("its closure cannot be rebuilt")
    return finished(code).replace(co_name=original.co_name)
