"""Rewrites statements, from the last to the first, and keeps each variable's claim at what its later uses need.

A *holder* is a variable that may hold a handle. Its *claim* is a number for how it will still be used: OPERAND for
arithmetic alone, and the larger ANY for anything else. `claims.py` has an example.
"""

import ast
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from ..claims import ANY, DEFERRED, bundled, discarded, real, thread
from .expressions import LOAD, STORE, ExpressionRewriter, backwards, changed, runs_code_at_once
from .liveness import Live, merged, names_in
from .variables import parameters

Result = TypeVar("Result")


class _Jumps(NamedTuple):
    """What is live after a `break` and after a `continue`."""

    after_break: Live
    after_continue: Live


def _assign(name: str, value: ast.expr) -> ast.stmt:
    return ast.Assign([ast.Name(name, STORE)], value)


class StatementRewriter(ExpressionRewriter):
    jumps = _Jumps({}, {})

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        parts = backwards(lambda old: [ast.copy_location(new, old) for new in self.statement(old)], statements)
        return [each for part in parts for each in part]

    # Claims

    def adjust(self, name: str, change: int) -> list[ast.stmt]:
        """Changes the variable's claim, if it holds a handle."""
        if not change:
            return []
        call = self.on_claims(name, "share" if change > 0 else "release", abs(change))
        return [ast.If(self.has_type_in(name, DEFERRED), [ast.Expr(call)], [])]

    def if_bound(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        handler = ast.ExceptHandler(self.constant(NameError), None, [ast.Pass()])
        return [ast.Try([each], [handler], [], []) for each in statements]

    def released(self, before: Live) -> list[ast.stmt]:
        """Lowers the claims that are needed less from here on than they were before."""
        statements = []
        for name in sorted(self.holders & before.keys()):
            held = max(before[name], self.live_on_error.get(name, 0))
            statements += self.adjust(name, min(self.later_claim(name) - held, 0))
        return self.if_bound(statements)

    # Assignments

    def target(self, node: Any) -> Any:
        match node:
            case ast.Name(name):
                self.live.pop(name, None)
                return node
            case ast.Attribute(owner):
                return changed(node, value=self.call(self.operators.flushed, self.real(owner)))
            case ast.Subscript(owner, index):
                index = self.index(index)
                return changed(node, slice=index, value=self.call(self.operators.with_item_written, self.real(owner)))
            case ast.Starred(inner):
                return changed(node, value=self.target(inner))
        return changed(node, elts=backwards(self.target, node.elts))

    def plain_assignment(self, targets: list[ast.expr], value: ast.expr) -> list[ast.stmt]:
        """Of a value that is no handle, and so has no claim."""
        is_unpacked = any(isinstance(each, ast.Tuple | ast.List) for each in targets)
        names = [each.id for target in targets for each in ast.walk(target) if isinstance(each, ast.Name)]
        if not self.live_on_error.keys().isdisjoint(self.holders.intersection(names)):
            return self.assignment(targets, lambda: self.value(value))  # it releases the old value
        return [ast.Assign(backwards(self.target, targets), self.iterated(value) if is_unpacked else self.real(value))]

    def assignment(self, targets: list[ast.expr], rewrite_value: Callable[[], ast.expr]) -> list[ast.stmt]:
        """The value comes with an ANY claim, or each of its items does."""
        is_unpacked = any(isinstance(each, ast.Tuple | ast.List) for each in targets)
        stored: list[Any] = targets[0].elts if is_unpacked and len(targets) == 1 else targets  # type: ignore[attr-defined]
        if not all(isinstance(each, ast.Name) and each.id in self.holders for each in stored):
            targets = backwards(self.target, targets)
            value = self.call(real, rewrite_value())
            return [ast.Assign(targets, self.call(self.operators.iterated, value) if is_unpacked else value)]

        names = list(dict.fromkeys(each.id for each in stored))
        # The first name inherits the value's claim. It is adjusted last, so the sum of claims never touches 0.
        inherited = {name: ANY if is_unpacked or name == names[0] else 0 for name in names}
        after = [each for name in names[::-1] for each in self.adjust(name, self.later_claim(name) - inherited[name])]
        targets = backwards(self.target, targets)
        value = rewrite_value()
        if is_unpacked:
            value = self.call(self.operators.unpacked, value)

        # An exception's handler could read the old value, so that is released only once the new one is computed.
        release_old = [each for name in names for each in self.adjust(name, -self.live_on_error.get(name, 0))]
        if not release_old:
            return [ast.Assign(targets, value), *after]
        forget = ast.Delete([ast.Name(".value", ast.Del())])
        return [
            _assign(".value", value),
            *self.if_bound(release_old),
            ast.Assign(targets, ast.Name(".value", LOAD)),
            forget,
            *after,
        ]

    def _holds_keywords(self, display: ast.Dict) -> bool:
        """As in `options = {"hidden": hidden}`, before `f(**options)`. That need not make the tensor public."""
        are_names = all(isinstance(key, ast.Constant) and isinstance(key.value, str) for key in display.keys)
        return are_names and any(isinstance(each, ast.Name) and each.id in self.holders for each in display.values)

    def _keywords(self, display: ast.Dict) -> ast.expr:
        return self.call(bundled, changed(display, values=backwards(self.value, display.values)))

    def augmented_assignment(self, node: ast.AugAssign) -> list[ast.stmt]:
        """`target op= value`, which evaluates the parts of its target once."""
        parts = {field: part for field in ("value", "slice") if (part := getattr(node.target, field, None))}
        target = changed(node.target, **{field: ast.Name(f".{field} of target", LOAD) for field in parts})
        name = self.operators.BINARY[type(node.op).__name__]

        def rewrite_value() -> ast.expr:
            other = self.operand(node.value)
            helper = self.operators.augmented(name, self.line_of(node), other.claim)
            return self.call(helper, self.value(changed(target, ctx=LOAD)), other.value)

        update = self.assignment([target], rewrite_value)
        start = backwards(lambda field: _assign(f".{field} of target", self.index(parts[field])), [*parts])
        return [*start, *update, *(ast.Delete([ast.Name(f".{field} of target", ast.Del())]) for field in parts)]

    # Control flow

    def branches(self, *blocks: list[ast.stmt]) -> list[list[ast.stmt]]:
        after = self.live
        rewritten = []
        for block in blocks:
            self.live = dict(after)
            rewritten.append((self.block(block), self.live))
        before = merged(*(live for _, live in rewritten))
        results = []
        for block, live in rewritten:
            self.live = live  # which `released` reads
            is_error = bool(block) and isinstance(block[-1], ast.Raise)
            results.append(block if is_error else self.released(before) + block)
        self.live = before
        return results

    def loop(self, node: ast.For | ast.While) -> ast.stmt:
        """A turn may read what the one before has set, so the body is rewritten until its needs settle."""
        outer, after = self.jumps, dict(self.live)
        orelse = self.block(node.orelse)
        on_exit = at_head = self.live
        while True:
            self.jumps = _Jumps(after, at_head)
            self.live = dict(at_head)
            body = self.block(node.body)
            in_body = dict(self.live)
            target = self.target(node.target) if isinstance(node, ast.For) else None
            at_branch = merged(self.live, on_exit)
            self.live = dict(at_branch)
            test = self.condition(node.test) if isinstance(node, ast.While) else None
            if merged(self.live, at_head) == at_head:
                break
            at_head = merged(self.live, at_head)
        self.jumps = outer

        self.live = in_body
        body = self.released(at_branch) + body
        self.live = on_exit
        orelse = self.released(at_branch) + orelse
        self.live = dict(at_head)
        if isinstance(node, ast.While):
            return ast.While(test, body, orelse)  # type: ignore[arg-type]
        return ast.For(target, self.iterated(node.iter), body, orelse)  # type: ignore[arg-type]

    def live_on_error_during(self, needed: Live, rewrite: Callable[[], Result]) -> Result:
        """Rewrites code from any point of which control may pass to something that needs these variables."""
        outer = self.live_on_error
        self.live_on_error = merged(outer, needed)
        result = rewrite()
        self.live_on_error = outer
        self.live = merged(self.live, needed)
        return result

    def try_statement(self, node: ast.Try | ast.TryStar) -> list[ast.stmt]:
        def handler(each: ast.ExceptHandler) -> ast.ExceptHandler:
            return changed(each, body=self.block(each.body), type=self.real(each.type))

        def parts() -> ast.stmt:
            finalbody = self.block(node.finalbody)
            handlers = backwards(handler, node.handlers)
            orelse = self.block(node.orelse)
            return changed(node, body=self.block(node.body), handlers=handlers, orelse=orelse, finalbody=finalbody)

        needed = merged(self.live, names_in([*node.handlers, *node.orelse, *node.finalbody]), *self.jumps)
        afterwards = self.released(needed)
        return [self.live_on_error_during(needed, parts), *afterwards]

    def _boundary(self, claimed: Iterable[str]) -> Any:
        """What to call at an end of a `with` block.

        A flush lets values wait that are only operands. The caller's may, but those of this function must not.
        """
        has_own_values = any(name in self.holders and self.later_claim(name) < ANY for name in claimed)
        return self.operators.computed_all if has_own_values else self.operators.flushed

    def with_statement(self, items: list[ast.withitem], body: list[ast.stmt]) -> list[ast.stmt]:
        """A context may set the grad mode, autocast, the stream or the device, so its steps must not cross its ends."""
        if not items:
            return self.block(body)
        at_end = ast.Expr(self.call(self._boundary(self.live), ast.Constant(None)))
        inner = self.live_on_error_during(dict(self.live), lambda: self.with_statement(items[1:], body))
        target = items[0].optional_vars and self.target(items[0].optional_vars)
        context = self.call(self._boundary(self.live), self.real(items[0].context_expr))
        # Making the context may already record an event or wait for one.
        at_start = ast.Expr(self.call(self._boundary(self.live), ast.Constant(None)))
        return [at_start, ast.With([ast.withitem(context, target)], [ast.Try(inner, [], [], [at_end])])]

    def statement(self, node: ast.stmt) -> list[ast.stmt]:
        match node:
            case ast.Assign([ast.Name()] as targets, ast.Dict() as display) if self._holds_keywords(display):
                return self.assignment(targets, lambda: self._keywords(display))
            case ast.Assign(targets, value) if not self.variables.may_hold(value):
                return self.plain_assignment(targets, value)
            case ast.Assign(targets, value):
                return self.assignment(targets, lambda: self.value(value))
            case ast.AnnAssign(target, _, ast.expr() as given):
                return self.assignment([target], lambda: self.value(given))
            case ast.AugAssign():
                return self.augmented_assignment(node)
            case ast.Delete(targets):
                return [ast.Delete(backwards(self.target, targets))]
            case ast.Expr(ast.Constant()):
                return [node]
            case ast.Expr(value):
                return [ast.Expr(self.call(discarded, self.value(value)))]
            case ast.Return(result):
                self.live = {}
                return [ast.Return(result and self.value(result))]
            case ast.Break():
                self.live = dict(self.jumps.after_break)
            case ast.Continue():
                self.live = dict(self.jumps.after_continue)
            case ast.If(test, body, orelse):
                body, orelse = self.branches(body, orelse)
                return [ast.If(self.condition(test), body, orelse)]
            case ast.For() | ast.While():
                return [self.loop(node)]
            case ast.Try() | ast.TryStar():
                return self.try_statement(node)
            case ast.With(items, body):
                return self.with_statement(items, body)
            case ast.Match(subject, cases):
                *bodies, _ = self.branches(*(each.body for each in cases), [])
                cases = backwards(lambda each: changed(each, guard=self.real(each.guard), body=bodies.pop()), cases)
                return [ast.Match(self.guarded(subject), cases)]
            case ast.Assert(test, message):
                message = self.real(message)
                return [ast.Assert(self.condition(test), message)]
            case ast.Raise():
                return [self.children(node)]
            case ast.FunctionDef() | ast.ClassDef() if runs_code_at_once(node):
                return [ast.Expr(self.call(self.operators.flushed, ast.Constant(None))), node]
        return [node]

    def body(self) -> list[ast.stmt]:
        """That of the whole function. Each argument comes with an ANY claim."""
        function, names = self.function, parameters(self.code)
        original = function.body
        if not isinstance(original, list):
            original = [ast.copy_location(ast.Return(original), original)]
        statements = self.block(original)

        starred = names[self.code.co_argcount + self.code.co_kwonlyargcount :]
        start = [_assign(name, self.call(bundled, ast.Name(name, LOAD))) for name in starred]
        for name in names:
            if name in self.holders:
                start += self.adjust(name, self.later_claim(name) - ANY)
            else:
                made_real = _assign(name, self.call(real, ast.Name(name, LOAD)))
                start.append(ast.If(self.has_type_in(name, DEFERRED), [made_real], []))

        # The report says in which module a run lies. A function outside a class may be any module's forward.
        name = self.code.co_name
        may_be_forward = name.startswith("forward") or name.endswith(("forward", "<lambda>")) or not self.class_name
        if names[:1] != ("self",) or not may_be_forward:
            return start + statements
        enter = _assign(".caller", self.call(self.sites.enter, ast.Name("self", LOAD)))
        recorder = ast.Attribute(self.constant(thread), "recorder", LOAD)
        leave = ast.Assign([ast.Attribute(recorder, "place", STORE)], ast.Name(".caller", LOAD))
        return [*start, enter, ast.Try(statements, [], [], [leave])]
