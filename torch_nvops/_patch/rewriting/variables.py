"""What a function's variables and expressions may hold. The less that is, the fewer helpers they need.

    def forward(self, x):         x is a *holder*: it may hold a handle
        length = x.shape[1]       length is *inert*: a number, whose operators run no code of the user's
        scale = self.scale        scale is neither: it may be anything but a handle

A variable is of one of these sorts throughout its function.
"""

import ast
import inspect
import re
from collections.abc import Iterator
from types import CodeType

from .liveness import names_in
from .source import Function

COMPREHENSIONS = ast.ListComp, ast.SetComp, ast.DictComp
UNTOUCHED = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, ast.GeneratorExp, ast.pattern


def parameters(code: CodeType) -> tuple[str, ...]:
    """With `*args` and `**kwargs` at the end."""
    starred = bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred]


def unassigned_keywords(function: Function) -> str | None:
    """The name of its `**kwargs`, if that always stays what it came as."""
    name = function.args.kwarg.arg if function.args.kwarg else None
    stored = {each.id for each in ast.walk(function) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
    return None if name in stored else name


def _assignments(nodes: list[ast.AST]) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Each target, and its value."""
    for node in nodes:
        match node:
            case ast.Assign(targets, value):
                yield from ((target, value) for target in targets)
            case ast.AnnAssign(target, _, ast.expr() as given):
                yield target, given
            case ast.AugAssign(target, op, value):
                yield target, ast.BinOp(target, op, value)


def _unshared(nodes: list[ast.AST], code: CodeType) -> set[str]:
    """The variables that no other scope can see."""
    in_other_scopes = names_in(each for each in nodes if isinstance(each, (*COMPREHENSIONS, *UNTOUCHED)))
    texts = [each.value for each in nodes if isinstance(each, ast.Constant) and isinstance(each.value, str)]
    in_queries = {name for text in texts for name in re.findall(r"@(\w+)", text)}  # pandas reads its caller's variables
    # A private name is mangled in the code, and not in the tree.
    plain = {name for name in code.co_varnames if "__" not in name}
    return plain - in_other_scopes.keys() - in_queries - {"self", *code.co_cellvars}


def _bound_otherwise(nodes: list[ast.AST], targets: list[ast.expr]) -> set[str]:
    """The variables that a loop, an import, a pattern or the like may set."""
    assigned = {id(each) for target in targets for each in ast.walk(target)}
    names = set()
    for node in nodes:
        if isinstance(node, ast.Name):
            names |= {node.id} if isinstance(node.ctx, ast.Store) and id(node) not in assigned else set()
        else:
            given = (getattr(node, field, None) for field in ("name", "asname", "rest"))
            names |= {each.partition(".")[0] for each in given if isinstance(each, str)}
    return names


class Variables:
    def __init__(self, function: Function, code: CodeType) -> None:
        body = function.body if isinstance(function.body, list) else [function.body]
        nodes = [each for statement in body for each in ast.walk(statement)]
        assignments = [(names_in([target]).keys(), value) for target, value in _assignments(nodes)]
        unshared = _unshared(nodes, code)

        # A variable is inert until one of its values may not be. Holders are found the other way round.
        targets = [target for target, _ in _assignments(nodes)]
        self._inert = unshared - {*parameters(code)} - _bound_otherwise(nodes, targets)
        while doubted := self._inert & {n for names, value in assignments if not self.is_inert(value) for n in names}:
            self._inert -= doubted

        self.holders: set[str] = set()
        found = unshared & {*parameters(code)}
        while True:
            self.holders |= found
            found = unshared & {name for names, value in assignments if self.may_hold(value) for name in names}
            if found <= self.holders:
                break

    def is_inert(self, node: ast.AST) -> bool:
        """Whether it gives a number, a bool, a string or a shape, and so needs no helper of its own.

        Should some object's `shape` be a tensor after all, arithmetic on that is only left unfused.
        """
        match node:
            case ast.Constant() | ast.JoinedStr() | ast.UnaryOp(ast.Not()) | ast.Attribute(attr="ndim" | "shape"):
                return True
            case ast.Name(name):
                return name in self._inert
            case ast.Subscript(ast.Attribute(attr="shape")):
                return True
            case ast.UnaryOp(_, operand):
                return self.is_inert(operand)
            case ast.BinOp(left, _, right):
                return self.is_inert(left) and self.is_inert(right)
            case ast.Compare(left, ops, others):
                is_bool = all(isinstance(op, ast.Is | ast.IsNot | ast.In | ast.NotIn) for op in ops)
                return is_bool or all(map(self.is_inert, (left, *others)))
        return False

    def may_give_a_handle(self, node: ast.AST) -> bool:
        """Whether this is a call, an operator or a subscript that goes through a helper."""
        if self.is_inert(node):
            return False
        match node:
            case ast.UnaryOp(op):
                return isinstance(op, ast.USub | ast.Invert)
            case ast.Compare(_, ops, others):
                return len(ops) == 1 and not any(isinstance(getattr(each, "value", None), str) for each in others)
            case ast.Call(ast.Name("super")):
                return False
        return isinstance(node, ast.Call | ast.BinOp | ast.Subscript)

    def may_hold(self, node: ast.AST) -> bool:
        """Whether its value may be a handle, or a bundle with one in it."""
        match node:
            case ast.Name(name):
                return name in self.holders
            case ast.Tuple(items) | ast.List(items) | ast.Dict(_, items):
                return any(map(self.may_hold, items))
            case ast.Starred(value):
                return self.may_hold(value)
            case ast.IfExp(_, body, orelse):
                return self.may_hold(body) or self.may_hold(orelse)
        return self.may_give_a_handle(node)
