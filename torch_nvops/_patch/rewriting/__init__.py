"""Rewrites a function so that its operators and calls go through helpers. All its other Python stays.

    h = self.act(x) * 2
    self.seen = h

becomes, in effect:

    h = times(act_site.method(self)(x), 2)
    flushed(self).seen = real(h)

A handle may be in a local variable, a tuple, an argument or a result. Everywhere else it is made `real`.

source         finds a function's syntax tree, and compiles the new one
variables      which variables may hold a handle
liveness       how each will be used later
expressions    rewrites expressions
statements     rewrites statements. Both walk backwards, so they know every variable's later uses.
"""

import ast
import inspect
import weakref
from types import CodeType, FunctionType
from typing import Any

from ..._caching import Cache
from .expressions import Sites, changed
from .source import NotRewritable, compile_as, nameless, source_of
from .statements import StatementRewriter

Rewritten = CodeType | str  # or why the function runs as it is; "" if nobody would expect otherwise

_REWRITTEN: dict[int, Rewritten] = {}  # by the id of the original code
# Some decorators make a copy of their wrapper's code each time that they are applied.
_by_content: Cache[tuple[CodeType, str], Rewritten] = Cache(8192)


def _rewrite(code: CodeType, namespace: dict[str, Any], sites: Sites) -> CodeType:
    if code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        raise NotRewritable("it is a generator or a coroutine")
    function, class_name = source_of(code, namespace)
    rewriter = StatementRewriter(function, code, class_name, namespace, sites)
    # Defaults and annotations are never evaluated: the new function is given the original's.
    new = changed(ast.parse("def inner(): pass").body[0], args=function.args, body=rewriter.body())
    new.lineno = code.co_firstlineno
    new.end_lineno = function.end_lineno
    return compile_as(code, new, class_name, rewriter.constants)


def _rewrite_or_say_why(code: CodeType, namespace: dict[str, Any], sites: Sites) -> Rewritten:
    if not sites.is_entered(str(namespace.get("__name__")), code.co_qualname):
        return ""
    key = nameless(code), code.co_filename
    if key not in _by_content:
        try:
            _by_content.put(key, _rewrite(code, namespace, sites))
        except (NotRewritable, RecursionError, SyntaxError, ValueError) as error:  # as for blocks nested too deeply
            _by_content.put(key, str(error))
    found = _by_content[key]
    if isinstance(found, str):
        return f"{code.co_qualname} runs as it is: {found}"
    return found.replace(co_name=code.co_name, co_qualname=code.co_qualname)


def rewritten_code(function: FunctionType, sites: Sites) -> Rewritten:
    code = function.__code__
    found = _REWRITTEN.get(id(code))
    if found is None:
        found = _REWRITTEN[id(code)] = _rewrite_or_say_why(code, function.__globals__, sites)
        weakref.finalize(code, _REWRITTEN.pop, id(code), None)
    return found


__all__ = ["Sites", "rewritten_code"]
