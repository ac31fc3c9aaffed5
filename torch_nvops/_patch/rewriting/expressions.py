"""Rewrites expressions, from the last one that is evaluated to the first.

An expression is rewritten in one of two ways. As a *value* it may give a handle, with a claim that its consumer must
release. Made *real*, it gives what the original gives.
"""

import ast
import copy
import re
from collections.abc import Callable, Sequence
from types import CodeType, ModuleType
from typing import Any, NamedTuple, TypeVar

from ..._compat import PLAIN_TYPES
from ..._record.handles import Handle
from ..._record.signatures import Line
from ..claims import ANY, DEFERRED, OPERAND, bundled, discarded, real
from .liveness import Live, merged
from .source import Function, NotRewritable
from .variables import COMPREHENSIONS, UNTOUCHED, Variables, unassigned_keywords

Node = TypeVar("Node", bound=ast.AST)
LOAD, STORE = ast.Load(), ast.Store()

# A handle answers these itself, whatever its claims.
METADATA = {"shape", "dtype", "device", "layout", "ndim", "is_cuda", "is_nested"}
_METADATA_METHODS = {"size", "dim", "numel", "is_floating_point"}
_HAS_METADATA = frozenset((Handle, *PLAIN_TYPES))

# These look at their caller's frame, so no helper may stand between.
_READS_CALLER = re.compile("globals|warn|warning|warning_once|debug|info|error|exception|critical")
_READS_LOCALS = re.compile(
    r"(locals|eval|exec|breakpoint|.*\b_getframe|.*\bcurrentframe|.*\bset_trace|.*\binspect\.stack)\(.*|(vars|dir)\(\)"
)


class Sites(NamedTuple):
    """Makes the helpers that rewritten code calls. Most are made for one place in the code."""

    call: Callable[..., Any]
    getters: Callable[[str], Any]
    operators: Any  # the module
    enter: Callable[[Any], Any]
    is_entered: Callable[[str, str], bool]


class Operand(NamedTuple):
    value: ast.expr
    claim: int  # that the operator gets on it


def changed(node: Any, **fields: Any) -> Any:
    node = copy.copy(node)
    vars(node).update(fields)
    return node


def backwards(visit: Callable[[Any], Any], nodes: Sequence[Any]) -> list[Any]:
    return [visit(node) for node in reversed(nodes)][::-1]


def runs_code_at_once(node: ast.AST) -> bool:
    """For a nested scope, which stays as it is: whether making it calls anything."""
    match node:
        case ast.GeneratorExp(generators=[first, *_]):
            eager: list[Any] = [first.iter]
        case ast.Lambda(args) | ast.FunctionDef(args=args, decorator_list=[]):
            eager = [*args.defaults, *filter(None, args.kw_defaults)]
        case _:
            return not isinstance(node, ast.pattern)
    return any(not isinstance(each, ast.Name | ast.Constant) for each in eager)


class ExpressionRewriter:
    def __init__(
        self, function: Function, code: CodeType, class_name: str, namespace: dict[str, Any], sites: Sites
    ) -> None:
        self.function = function
        self.code = code
        self.class_name = class_name
        self.namespace = namespace
        self.sites = sites
        self.operators = sites.operators
        self.variables = Variables(function, code)
        self.holders = self.variables.holders
        self.keywords = unassigned_keywords(function)
        self.constants: dict[str, Any] = {}  # by the strings that stand for them until the code is compiled
        self.live: Live = {}
        self.live_on_error: Live = {}  # what the code that catches an exception from here will read

    # Building blocks

    def constant(self, value: Any) -> ast.expr:
        """Any object. It needs no name in the function's scopes. Python warns of calling a bare constant."""
        key = f"\0{id(value)}"
        self.constants[key] = value
        return ast.IfExp(ast.Constant(True), ast.Constant(key), ast.Constant(None))

    def call(self, helper: Any, *arguments: ast.expr) -> ast.expr:
        return ast.Call(self.constant(helper), list(arguments), [])

    def has_type_in(self, name: str, types: frozenset[type]) -> ast.expr:
        return ast.Compare(self.call(type, ast.Name(name, LOAD)), [ast.In()], [self.constant(types)])

    def on_claims(self, name: str, method: str, claim: int) -> ast.expr:
        return ast.Call(ast.Attribute(ast.Name(name, LOAD), method, LOAD), [ast.Constant(claim)], [])

    def later_claim(self, name: str) -> int:
        return max(self.live.get(name, 0), self.live_on_error.get(name, 0))

    def line_of(self, node: ast.AST) -> Line:
        return Line(self.code.co_filename, getattr(node, "lineno", self.code.co_firstlineno))

    def mangled(self, name: str) -> str:
        is_private = name.startswith("__") and not name.endswith("__") and self.class_name.strip("_")
        return f"_{self.class_name.lstrip('_')}{name}" if is_private else name

    def library(self, node: ast.expr) -> ModuleType | None:
        """The Python module that this names, as `F` or `torch.nn` does. Reading from one needs no care."""
        if isinstance(node, ast.Attribute):
            found = getattr(self.library(node.value), "__dict__", {}).get(node.attr)
        else:
            variables = self.code.co_varnames + self.code.co_cellvars + self.code.co_freevars
            found = self.namespace.get(node.id) if isinstance(node, ast.Name) and node.id not in variables else None
        return found if isinstance(found, ModuleType) else None

    # Real expressions

    def real(self, node: Any) -> Any:
        if node is None:
            return None
        if self.variables.may_give_a_handle(node):
            return ast.copy_location(self.call(real, self.value(node)), node)
        return ast.copy_location(self._real(node), node)

    def _real(self, node: Any) -> Any:
        match node:
            case ast.Name(name) if name in self.holders:
                self.live[name] = ANY
                return ast.IfExp(self.has_type_in(name, DEFERRED), self.call(real, node), node)
            case ast.Attribute(owner, name):
                return self.attribute(node, owner, name)
            case ast.Compare(left, [ast.Is() | ast.IsNot()], [ast.Constant()]):
                return changed(node, left=self.glimpsed(left))
            case ast.Compare(item, [ast.In() | ast.NotIn() as op], [ast.Name(name)]) if name == self.keywords:
                # Decorators look for their options there. That needs no claim.
                inside = ast.Attribute(ast.Name(name, LOAD), "items", LOAD)
                keywords = ast.IfExp(self.has_type_in(name, DEFERRED), inside, ast.Name(name, LOAD))
                return ast.Compare(self.real(item), [op], [keywords])
            case ast.Compare(item, [ast.In() | ast.NotIn() as op], [container]):
                container = self.value(container)
                found = self.call(self.operators.contains, self.real(item), container)
                return found if isinstance(op, ast.In) else ast.UnaryOp(ast.Not(), found)
            case ast.Compare(left, ops, comparators) if not self.variables.is_inert(node):
                first, *others = backwards(self.guarded, [left, *comparators])
                return ast.Compare(first, ops, others)
            case ast.Call():
                return self.children(node)  # `super`, which looks at its caller's frame
            case ast.BoolOp(op, values):
                last = self.real(values[-1])
                return ast.BoolOp(op, [*backwards(self.condition, values[:-1]), last])
            case ast.UnaryOp(ast.Not() as op, operand):
                return ast.UnaryOp(op, self.condition(operand))
            case ast.IfExp():
                return self.call(real, self.value(node))
            case ast.FormattedValue(value):
                return changed(node, format_spec=self.real(node.format_spec), value=self.guarded(value))
            case ast.Starred(value):
                return changed(node, value=self.iterated(value))
            case ast.NamedExpr(_, value):
                return changed(node, value=self.real(value))
            case ast.Dict(keys, values):
                pairs = backwards(self.real, [each for pair in zip(keys, values, strict=True) for each in pair])
                return changed(node, keys=pairs[::2], values=pairs[1::2])
            case ast.comprehension(_, items, tests):
                return changed(node, ifs=[*map(self.condition, tests)], iter=self.iterated(items))
            case _ if isinstance(node, UNTOUCHED):
                return self.after_flush(node) if runs_code_at_once(node) else node  # type: ignore[arg-type]
        return self.children(node)

    def after_flush(self, node: ast.expr) -> ast.expr:
        both = ast.Tuple([self.call(self.operators.flushed, ast.Constant(None)), node], LOAD)
        return ast.Subscript(both, ast.Constant(1), LOAD)

    def children(self, node: Any) -> Any:
        """Its fields are in the order that Python evaluates them. Those of a comprehension read no holder."""
        assert not isinstance(node, COMPREHENSIONS) or not self.holders & {getattr(n, "id", "") for n in ast.walk(node)}
        node = copy.copy(node)
        for field, value in reversed([*ast.iter_fields(node)]):
            if isinstance(value, ast.expr):
                setattr(node, field, self.real(value))
            elif isinstance(value, list) and value and isinstance(value[0], ast.expr | ast.keyword | ast.comprehension):
                setattr(node, field, backwards(self.real, value))
        return node

    def glimpsed(self, node: ast.expr) -> ast.expr:
        """For an expression of which only metadata is read. It may give a handle, with no claim."""
        if isinstance(node, ast.Name):
            return node
        return self.call(discarded, self.value(node)) if self.variables.may_give_a_handle(node) else self.real(node)

    def attribute(self, node: ast.Attribute, owner: ast.expr, name: str) -> ast.expr:
        if self.library(owner):
            return node
        if name in METADATA:
            return changed(node, value=self.glimpsed(owner))
        return self.by_class(self.constant(self.sites.getters(self.mangled(name))), owner, self.value)

    def by_class(self, table: ast.expr, node: ast.expr, rewrite: Callable[[ast.expr], ast.expr]) -> ast.expr:
        """`table[type(node)](node)`."""
        if not (isinstance(node, ast.Name) or (isinstance(node, ast.Attribute) and self.library(node.value))):
            return ast.Call(ast.Attribute(table, "apply", LOAD), [rewrite(node)], [])
        looked_at = rewrite(node) if rewrite == self.real else node
        return ast.Call(ast.Subscript(table, self.call(type, looked_at), LOAD), [rewrite(node)], [])

    def guarded(self, node: ast.expr) -> ast.expr:
        """For an expression whose special methods will be used."""
        return self.real(node) if self.variables.is_inert(node) else self.call(self.operators.guarded, self.real(node))

    def condition(self, node: ast.expr) -> ast.expr:
        """For an expression whose truth will be asked."""
        if isinstance(node, ast.BoolOp):
            return changed(node, values=backwards(self.condition, node.values))
        if self.variables.is_inert(node):
            return self.real(node)
        is_value = self.variables.may_give_a_handle(node) or isinstance(node, ast.IfExp)
        return self.call(self.operators.tested, self.value(node) if is_value else self.real(node))

    def iterated(self, node: ast.expr) -> ast.expr:
        match node:
            case ast.Call(ast.Name("enumerate" | "zip"), items, []) if ast.Starred not in map(type, items):
                return changed(node, args=backwards(self.iterated, items), func=self.real(node.func))
        return self.real(node) if self.variables.is_inert(node) else self.call(self.operators.iterated, self.real(node))

    def index(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Slice):
            bounds = [each or ast.Constant(None) for each in (node.lower, node.upper, node.step)]
            return self.call(slice, *backwards(self.real, bounds))
        if isinstance(node, ast.Tuple):
            return changed(node, elts=backwards(self.index, node.elts))
        return self.real(node)

    # Values

    def value(self, node: ast.expr) -> ast.expr:
        """If it gives a handle, the consumer has an ANY claim on it."""
        if isinstance(node, ast.Name) and node.id in self.holders:
            return ast.copy_location(self._variable(node, ANY), node)
        value = self._value(node)
        if value is None:
            return self.real(node)
        return ast.copy_location(value, node)

    def _variable(self, node: ast.Name, claim: int) -> ast.expr:
        """Until here the variable has had the stronger of two claims: this use's, and that of its later uses."""
        weaker = min(claim, self.later_claim(node.id))
        self.live[node.id] = max(claim, self.live.get(node.id, 0))
        if not weaker:
            return node
        return ast.IfExp(self.has_type_in(node.id, DEFERRED), self.on_claims(node.id, "share", weaker), node)

    def _value(self, node: ast.expr) -> ast.expr | None:
        """With an ANY claim. None if it cannot be a handle."""
        operators, line = self.operators, self.line_of(node)
        match node:
            case ast.IfExp(test, body, orelse):
                after = dict(self.live)
                orelse = self.value(orelse)
                in_other_branch, self.live = self.live, after
                body = self.value(body)
                self.live = merged(self.live, in_other_branch)
                return ast.IfExp(self.condition(test), body, orelse)
            case ast.Tuple():
                return self.bundle(node)
            case _ if not self.variables.may_give_a_handle(node):
                return None
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                # The left operand waits while the right is evaluated, which may compute it.
                waits = not isinstance(right, ast.Name | ast.Constant | ast.Attribute)
                second = self.operand(right)
                first = self.operand(left, is_waiting=waits)
                helper = operators.binary(operators.BINARY[type(op).__name__], line, first.claim, second.claim)
                return self.call(helper, first.value, second.value)
            case ast.UnaryOp(op, operand):
                only = self.operand(operand)
                return self.call(operators.unary(operators.UNARY[type(op).__name__], line, only.claim), only.value)
            case ast.Subscript(owner, index):
                index = self.index(index)
                return self.call(operators.subscript(line), self.value(owner), index)
            case ast.Call():
                return self.called(node)
        return None

    def operand(self, node: ast.expr, is_waiting: bool = False) -> Operand:
        """An operator needs only an OPERAND claim. One that it uses at once may as well stay ANY."""
        if isinstance(node, ast.Name) and node.id in self.holders:
            return Operand(ast.copy_location(self._variable(node, OPERAND), node), OPERAND)
        if is_waiting and (self.variables.may_give_a_handle(node) or isinstance(node, ast.IfExp | ast.Tuple)):
            return Operand(self.call(self.operators.as_operand, self.value(node)), OPERAND)
        return Operand(self.value(node), ANY)

    def bundle(self, node: ast.Tuple | ast.List) -> ast.expr:
        def item(each: ast.expr) -> ast.expr:
            return self.starred(each) if isinstance(each, ast.Starred) else self.value(each)

        may_hold = self.variables.may_hold(node)
        items = changed(node, elts=backwards(item, node.elts))
        return self.call(bundled, items) if may_hold else items

    def starred(self, node: ast.Starred) -> ast.expr:
        if self.variables.is_inert(node.value):
            return changed(node, value=self.real(node.value))
        return changed(node, value=self.call(self.operators.unpacked, self.value(node.value)))

    # Calls

    def any_handle(self, nodes: Sequence[Any]) -> ast.expr:
        """Tests whether any of these arguments may be a handle, before they are evaluated.

        One with a call or an operator anywhere inside counts as that. So the flush before unknown code comes after it.
        """
        if any(self.variables.may_give_a_handle(each) for node in nodes for each in ast.walk(node)):
            return ast.Constant(True)
        given = [each for node in nodes for each in _unpacked(node)]
        if any(isinstance(each, ast.IfExp) and self.variables.may_hold(each) for each in given):
            return ast.Constant(True)
        names = [each.id for each in given if isinstance(each, ast.Name) and each.id in self.holders]
        tests = [self.has_type_in(name, DEFERRED) for name in dict.fromkeys(names)]
        if len(tests) > 1:
            return ast.BoolOp(ast.Or(), tests)
        return tests[0] if tests else ast.Constant(False)

    def _argument(self, node: Any) -> Any:
        match node:
            case ast.keyword(None, value):
                return changed(node, value=self.call(self.operators.unpacked_keywords, self.value(value)))
            case ast.keyword(_, value):
                return changed(node, value=self._argument(value))
            case ast.Starred():
                return self.starred(node)
            case ast.List():
                return self.bundle(node)
        return self.value(node)

    def called(self, node: ast.Call) -> ast.expr:
        text = ast.unparse(changed(node, args=node.args[:1], keywords=[]))
        if _READS_LOCALS.fullmatch(text):
            raise NotRewritable(f"it calls {text.partition('(')[0]}(), which sees its variables")
        name = getattr(node.func, "id", "") or getattr(node.func, "attr", "")
        if _READS_CALLER.fullmatch(name):
            node = self.children(node)
            after_arguments = ast.keyword(None, self.call(self.operators.flushed, ast.Dict([], [])))
            return changed(node, keywords=[*node.keywords, after_arguments])

        is_method = isinstance(node.func, ast.Attribute) and not self.library(node.func.value)
        site = self.sites.call(self.line_of(node), self.mangled(name) if is_method else None)
        match node.func:
            case ast.Attribute(ast.Name(owner) as variable, name) if is_method and name in _METADATA_METHODS:
                node = changed(node, keywords=backwards(self.real, node.keywords), args=backwards(self.real, node.args))
                other = self.call(site.without_handles.apply, variable)
                return changed(node, func=ast.IfExp(self.has_type_in(owner, _HAS_METADATA), node.func, other))

        table = ast.IfExp(
            self.any_handle([*node.args, *node.keywords]),
            self.constant(site.with_handles),
            self.constant(site.without_handles),
        )
        keywords = backwards(self._argument, node.keywords)
        arguments = backwards(self._argument, node.args)
        if is_method:
            function = self.by_class(table, node.func.value, self.value)  # type: ignore[attr-defined]
        else:
            function = self.by_class(table, node.func, self.real)
        return ast.Call(ast.copy_location(function, node.func), arguments, keywords)


def _unpacked(node: ast.AST) -> list[ast.AST]:
    """The expressions in an argument whose values are passed as they are."""
    match node:
        case ast.keyword(_, value) | ast.Starred(value):
            return _unpacked(value)
        case ast.Tuple(items) | ast.List(items):
            return [each for item in items for each in _unpacked(item)]
    return [node]
