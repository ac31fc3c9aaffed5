"""Rewrites a function so that its operators and calls go through the helpers of `calls`. All other Python stays.

`h = self.act(x) * 2; self.seen = h` becomes, in effect:

    h = Mult(method(self, "act")(x), 2)
    flushed(self).seen = real(h)

A pending value may be in a local variable, a tuple, an argument or a result. Everywhere else it is made `real`. The
walk goes backwards, so it knows a variable's later uses, and lets go of a pending value at the last one.
"""

import ast
import copy
import inspect
import re
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

from .liveness import UNTOUCHED, Live, Need, holders, merged, names_in, parameters
from .source import Function, NotRewritable, compile_as, source_of

METADATA = {"shape", "dtype", "device", "ndim", "size", "dim", "numel", "is_cuda", "is_floating_point"}
# These look at their caller's frame, so no helper may stand between.
_READS_CALLER = re.compile("super|globals|warn|warning|warning_once|debug|info|error|exception|critical")
_READS_LOCALS = re.compile(r"(locals|eval|exec|breakpoint|.*\b_getframe|.*\bcurrentframe)\(.*|(vars|dir)\(\)")
_LOAD, _STORE = ast.Load(), ast.Store()


def _is_deferrable(node: ast.AST) -> bool:
    """Whether this is a call, an operator or a subscript whose result may be pending."""
    match node:
        case ast.UnaryOp(op, operand):
            return isinstance(op, ast.USub | ast.Invert) and not isinstance(operand, ast.Constant)
        case ast.BinOp(op=ast.FloorDiv()) | ast.Subscript(ast.Attribute(attr="shape")):
            return False
    return isinstance(node, ast.Call | ast.BinOp | ast.Subscript)


def _assign(name: str, value: ast.expr) -> ast.stmt:
    return ast.Assign([ast.Name(name, _STORE)], value)


def _changed(node: Any, **fields: Any) -> Any:
    node = copy.copy(node)
    vars(node).update(fields)
    return node


def _backwards(visit: Callable[[Any], Any], nodes: Sequence[Any]) -> list[Any]:
    return [visit(node) for node in reversed(nodes)][::-1]


class _Expressions:
    def __init__(self, function: Function, code: CodeType, helpers: dict[str, Any]) -> None:
        self.holders, self.locals = holders(function, code), {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        self.helpers, self.constants = helpers, dict[str, Any]()
        self.live: Live = {}
        self.live_on_error: Live = {}  # what the code that catches an exception from here will read

    def helper(self, name: str) -> ast.expr:
        """A constant, which needs no name in the function's scopes. Python warns of calling a bare one."""
        self.constants[f"\0{name}"] = self.helpers[name]
        return ast.IfExp(ast.Constant(True), ast.Constant(f"\0{name}"), ast.Constant(None))

    def call(self, name: str, *arguments: ast.expr) -> ast.expr:
        return ast.Call(self.helper(name), list(arguments), [])

    def is_pending(self, name: str) -> ast.expr:
        return ast.Compare(self.call("type", ast.Name(name, _LOAD)), [ast.Is()], [self.helper("Pending")])

    def later_use(self, name: str) -> Need:
        return max(self.live.get(name, Need.NONE), self.live_on_error.get(name, Need.NONE))

    def weakened(self, name: str) -> ast.expr:
        """What a variable that holds a pending value needs to hold from here on."""
        return self.call("as_operand", ast.Name(name, _LOAD)) if self.later_use(name) else ast.Constant(None)

    def real(self, node: Any) -> Any:
        """The expression, whose value is never pending."""
        match node:
            case ast.Name(name) if name in self.holders:
                self.live[name] = Need.ANY
                return ast.IfExp(self.is_pending(name), self.call("real", node), node)
            case _ if _is_deferrable(node):
                return ast.copy_location(self.call("real", self.value(node)), node)
            case ast.Compare(left, [ast.Is() | ast.IsNot()], [ast.Constant()]):
                return _changed(node, left=self.operand(left))
            case ast.Attribute(owner, name) if name in METADATA:
                return _changed(node, value=self.call("look_alike", self.operand(owner)))
            case ast.Attribute(ast.Name() as owner, name) if not self.is_direct(node):
                getter = self.call("getter_for", self.call("type", owner), ast.Constant(name))
                return ast.copy_location(ast.Call(getter, [self.value(owner), ast.Constant(name)], []), node)
            case ast.Attribute(owner, name) if not self.is_direct(node):
                return ast.copy_location(self.call("attribute", self.value(owner), ast.Constant(name)), node)
            case ast.Starred(value) | ast.NamedExpr(_, value):
                return _changed(node, value=self.iterated(value) if type(node) is ast.Starred else self.real(value))
            case ast.Dict(keys, values):
                pairs = _backwards(self.real, [each for pair in zip(keys, values, strict=True) for each in pair])
                return _changed(node, keys=pairs[::2], values=pairs[1::2])
            case ast.comprehension(_, items, tests):
                return _changed(node, ifs=[*map(self.real, tests)], iter=self.iterated(items))
        return node if node is None or isinstance(node, UNTOUCHED) else self.children(node)

    def iterated(self, node: ast.expr) -> ast.expr:
        match node:
            case ast.Call(ast.Name("enumerate" | "zip"), items, []) if ast.Starred not in map(type, items):
                return _changed(node, args=_backwards(self.iterated, items), func=self.real(node.func))
        return self.call("iterated", self.real(node))

    def children(self, node: Any) -> Any:
        """Its fields are in the order that Python evaluates them."""
        node = copy.copy(node)
        for field, value in reversed([*ast.iter_fields(node)]):
            if isinstance(value, ast.expr):
                setattr(node, field, self.real(value))
            elif isinstance(value, list) and value and isinstance(value[0], ast.expr | ast.keyword | ast.comprehension):
                setattr(node, field, _backwards(self.real, value))
        return node

    def value(self, node: ast.expr, use: Need = Need.ANY) -> ast.expr:
        """The expression, whose value may be pending."""
        return ast.copy_location(self._value(node, use), node)

    def _value(self, node: ast.expr, use: Need) -> ast.expr:
        match node:
            case ast.Name(name) if name in self.holders:
                later, weakened = self.later_use(name), self.weakened(name)
                self.live[name] = max(use, self.live.get(name, use))
                if later >= use:
                    return node
                both = ast.Tuple([node, ast.NamedExpr(ast.Name(name, _STORE), weakened)], _LOAD)
                return ast.IfExp(self.is_pending(name), ast.Subscript(both, ast.Constant(0), _LOAD), node)
            case ast.UnaryOp() | ast.BinOp() | ast.Subscript() if not _is_deferrable(node):
                pass
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op).__name__ in self.helpers:
                return self.call(type(op).__name__, *_backwards(self.operand, [left, right]))
            case ast.UnaryOp(op, operand):
                return self.call(type(op).__name__, self.operand(operand))
            case ast.Call():
                return self.called(node)
            case ast.Subscript(owner, index):
                index = self.index(index)
                return self.call("item", self.value(owner), index)
            case ast.IfExp(test, body, orelse):
                after = dict(self.live)
                orelse, other, self.live = self.value(orelse, use), self.live, after
                body, self.live = self.value(body, use), merged(self.live, other)
                return ast.IfExp(self.real(test), body, orelse)
            case ast.Tuple():
                return self.bundle(node)
        return self.real(node)

    def operand(self, node: ast.expr) -> ast.expr:
        return self.value(node, Need.OPERAND)

    def bundle(self, node: ast.Tuple | ast.List) -> ast.expr:
        return self.call("bundled", _changed(node, elts=_backwards(self.value, node.elts)))

    def index(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Slice):
            bounds = [each or ast.Constant(None) for each in (node.lower, node.upper, node.step)]
            return self.call("slice", *_backwards(self.real, bounds))
        if isinstance(node, ast.Tuple):
            return _changed(node, elts=_backwards(self.index, node.elts))
        return self.real(node)

    def is_direct(self, node: ast.expr) -> bool:
        """Whether Python itself looks this up: a private name, which it mangles, or a global's, as `F.silu` is."""
        if isinstance(node, ast.Attribute):
            return (node.attr.startswith("__") and not node.attr.endswith("__")) or self.is_direct(node.value)
        return isinstance(node, ast.Name) and node.id not in self.locals

    def any_pending(self, nodes: Sequence[Any]) -> ast.expr:
        """Tests whether any of these arguments may be pending, before they are evaluated."""
        tests: list[ast.expr] = [ast.Constant(False)]
        for node in nodes:
            match node:
                case ast.keyword(None | "out" | "inplace"):
                    return ast.Constant(True)
                case ast.keyword(_, value) | ast.Starred(value):
                    tests.append(self.any_pending([value]))
                case ast.Tuple(items) | ast.List(items):
                    tests.append(self.any_pending(items))
                case ast.Name(name) if name in self.holders:
                    tests.append(self.is_pending(name))
                case _ if _is_deferrable(node) or isinstance(node, ast.IfExp | ast.Compare):
                    return ast.Constant(True)
        return ast.BoolOp(ast.Or(), tests) if tests[1:] else tests[0]

    def called(self, node: ast.Call) -> ast.expr:
        def argument(each: Any) -> Any:
            if isinstance(each, ast.keyword):
                return _changed(each, value=argument(each.value) if each.arg else self.real(each.value))
            if isinstance(each, ast.Starred):
                return _changed(each, value=self.call("unpacked", self.value(each.value)))
            return self.bundle(each) if isinstance(each, ast.List) else self.value(each)

        if _READS_LOCALS.fullmatch(text := ast.unparse(_changed(node, args=node.args[:1], keywords=[]))):
            raise NotRewritable(f"it calls {text.partition('(')[0]}(), which sees its variables")
        if _READS_CALLER.fullmatch(name := getattr(node.func, "id", "") or getattr(node.func, "attr", "")):
            node = self.children(node)
            return node if name == "super" else _changed(node, func=self.call("flushed", node.func))
        test = self.any_pending([*node.args, *node.keywords])
        keywords, arguments = _backwards(argument, node.keywords), _backwards(argument, node.args)
        if any(isinstance(each, ast.Starred) for each in node.args) or not all(each.arg for each in keywords):
            arguments = [ast.Starred(self.call("lent", *arguments), _LOAD)]
        if isinstance(node.func, ast.Attribute) and not self.is_direct(node.func):
            owner = self.value(node.func.value, Need.OPERAND if node.func.attr in METADATA else Need.ANY)
            return ast.Call(self.call("method", owner, ast.Constant(node.func.attr), test), arguments, keywords)
        return ast.Call(self.call("callee", self.real(node.func), test), arguments, keywords)


class _Statements(_Expressions):
    after_jump: dict[type, Live]  # by `Break` and `Continue`

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        parts = _backwards(lambda old: [ast.copy_location(new, old) for new in self.statement(old)], statements)
        return [each for part in parts for each in part]

    def released(self, before: Live) -> list[ast.stmt]:
        """Lets go of the pending values that are needed less from here on. A variable may be unbound."""
        names = sorted(name for name in self.holders & before.keys() if self.later_use(name) < before[name])
        checks = [ast.If(self.is_pending(name), [_assign(name, self.weakened(name))], []) for name in names]
        handler = ast.ExceptHandler(self.helper("NameError"), None, [ast.Pass()])
        return [ast.Try([each], [handler], [], []) for each in checks]

    def branches(self, *blocks: list[ast.stmt]) -> list[list[ast.stmt]]:
        after, rewritten = self.live, []
        for block in blocks:
            self.live = dict(after)
            rewritten.append((self.block(block), self.live))
        before, results = merged(*(live for _, live in rewritten)), []
        for block, self.live in rewritten:
            results.append(block if block and isinstance(block[-1], ast.Raise) else self.released(before) + block)
        self.live = before
        return results

    def target(self, node: Any) -> Any:
        match node:
            case ast.Name(name):
                self.live.pop(name, None)
                return node
            case ast.Attribute(owner):
                return _changed(node, value=self.call("written", self.real(owner)))
            case ast.Subscript(owner, index):
                index = self.index(index)
                return _changed(node, slice=index, value=self.call("written", self.real(owner)))
            case ast.Starred(inner):
                return _changed(node, value=self.target(inner))
        return _changed(node, elts=_backwards(self.target, node.elts))

    def assignment(self, targets: list[ast.expr], value: Callable[[], ast.expr]) -> list[ast.stmt]:
        is_unpacked = any(isinstance(each, ast.Tuple | ast.List) for each in targets)
        names: list[Any] = targets[0].elts if is_unpacked and len(targets) == 1 else targets  # type: ignore[attr-defined]
        may_hold = all(isinstance(each, ast.Name) and each.id in self.holders for each in names)
        released = self.released(names_in(names)) if may_hold else []
        targets, result = _backwards(self.target, targets), value()
        result = result if may_hold else self.call("real", result)
        return [ast.Assign(targets, self.call("unpacked", result) if is_unpacked else result), *released]

    def update(self, target: ast.expr, op: ast.operator, value: ast.expr) -> list[ast.stmt]:
        """`target op= value`, which evaluates the parts of its target once."""
        parts = {field: part for field in ("value", "slice") if (part := getattr(target, field, None))}
        self.locals |= {f".{field}" for field in parts}
        target = _changed(target, **{field: ast.Name(f".{field}", _LOAD) for field in parts})
        operands = [_changed(target, ctx=_LOAD), value]
        done: list[ast.stmt] = [ast.Delete([ast.Name(f".{field}", ast.Del())]) for field in parts]
        helper = f"i{type(op).__name__}"
        update = self.assignment([target], lambda: self.call(helper, *_backwards(self.value, operands)))
        return [*_backwards(lambda field: _assign(f".{field}", self.index(parts[field])), [*parts]), *update, *done]

    def loop(self, node: ast.For | ast.While) -> ast.stmt:
        outer, after = self.after_jump, dict(self.live)
        orelse = self.block(node.orelse)
        start = merged(self.live, names_in([node.test if isinstance(node, ast.While) else node.target]))
        for _ in range(2):  # the first pass finds what a later turn reads
            self.after_jump, self.live = {ast.Break: after, ast.Continue: start}, dict(start)
            body = self.block(node.body)
            start = merged(start, self.live)
        self.after_jump = outer
        if isinstance(node, ast.While):
            self.live = start
            return ast.While(self.real(node.test), body, orelse)
        target, self.live = self.guarded(start, lambda: self.target(node.target)), dict(start)
        return ast.For(target, self.iterated(node.iter), body, orelse)

    def guarded(self, needed: Live, rewrite: Callable[[], Any]) -> Any:
        """Rewrites code from any point of which control may pass to something that needs these variables."""
        outer, self.live_on_error = self.live_on_error, merged(self.live_on_error, needed)
        result = rewrite()
        self.live_on_error, self.live = outer, merged(self.live, needed)
        return result

    def attempt(self, node: ast.Try | ast.TryStar) -> ast.stmt:
        def handler(each: ast.ExceptHandler) -> ast.ExceptHandler:
            return _changed(each, body=self.block(each.body), type=self.real(each.type))

        def parts() -> ast.stmt:
            last, handlers = self.block(node.finalbody), _backwards(handler, node.handlers)
            orelse, body = self.block(node.orelse), self.block(node.body)
            return _changed(node, body=body, handlers=handlers, orelse=orelse, finalbody=last)

        later = names_in([*node.handlers, *node.orelse, *node.finalbody])
        return self.guarded(merged(self.live, later, *self.after_jump.values()), parts)

    def managed(self, items: list[ast.withitem], body: list[ast.stmt]) -> list[ast.stmt]:
        """A context may set the grad mode, autocast, the stream or the device, so nothing pending crosses its ends."""
        if not items:
            return self.block(body)
        inner = self.guarded(dict(self.live), lambda: self.managed(items[1:], body))
        target = items[0].optional_vars and self.target(items[0].optional_vars)
        item = ast.withitem(self.call("flushed", self.real(items[0].context_expr)), target)
        return [ast.With([item], [ast.Try(inner, [], [], [ast.Expr(self.call("flushed", ast.Constant(None)))])])]

    def statement(self, node: ast.stmt) -> list[ast.stmt]:
        match node:
            case ast.Assign(targets, value):
                return self.assignment(targets, lambda: self.value(value))
            case ast.AnnAssign(target, _, ast.expr() as given):
                return self.assignment([target], lambda: self.value(given))
            case ast.AugAssign(target, op, value):
                return self.update(target, op, value)
            case ast.Delete(targets):
                return [ast.Delete(_backwards(self.target, targets))]
            case ast.Expr(value):
                return [ast.Expr(self.value(value))]
            case ast.Return(result):
                self.live = {}
                return [ast.Return(result and self.value(result))]
            case ast.Break() | ast.Continue():
                self.live = dict(self.after_jump[type(node)])
            case ast.If(test, body, orelse):
                body, orelse = self.branches(body, orelse)
                return [ast.If(self.real(test), body, orelse)]
            case ast.For() | ast.While():
                return [self.loop(node)]
            case ast.Try() | ast.TryStar():
                return [self.attempt(node)]
            case ast.With(items, body):
                return self.managed(items, body)
            case ast.Match(subject, cases):
                *bodies, _ = self.branches(*(each.body for each in cases), [])
                cases = _backwards(lambda each: _changed(each, guard=self.real(each.guard), body=bodies.pop()), cases)
                return [ast.Match(self.real(subject), cases)]
            case ast.Assert() | ast.Raise():
                return [self.children(node)]
        return [node]

    def body(self, function: Function, code: CodeType) -> list[ast.stmt]:
        def pass_through(name: str, helper: str) -> ast.stmt:
            return _assign(name, self.call(helper, ast.Name(name, _LOAD)))

        body, names, start, self.after_jump = function.body, parameters(code), list[ast.stmt](), {}
        body = self.block(body if isinstance(body, list) else [ast.copy_location(ast.Return(body), body)])
        for name in names:
            taking = [pass_through(name, "taken"), *[pass_through(name, "real")] * (name not in self.holders)]
            is_tuple = function.args.vararg and name == names[-1]
            start += taking if is_tuple else [ast.If(self.is_pending(name), taking, [])]
        start += self.released(dict.fromkeys(names, Need.ANY))
        start += [pass_through(function.args.kwarg.arg, "real_values")] if function.args.kwarg else []
        if names[:1] != ("self",):
            return start + body
        leave = ast.Expr(self.call("leave", ast.Name(".caller", _LOAD)))
        return [_assign(".caller", self.call("enter", ast.Name("self", _LOAD))), ast.Try(start + body, [], [], [leave])]


def rewrite(code: CodeType, namespace: dict[str, Any], helpers: dict[str, Any]) -> CodeType:
    if code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        raise NotRewritable("it is a generator or a coroutine")
    function, class_name = source_of(code, namespace)
    rewriter = _Statements(function, code, helpers)
    # Defaults and annotations are never evaluated: the new function is given the original's.
    new: Any = _changed(ast.parse("def inner(): pass").body[0], args=function.args, body=rewriter.body(function, code))
    new.lineno, new.end_lineno = code.co_firstlineno, function.end_lineno
    return compile_as(code, new, class_name, rewriter.constants)
