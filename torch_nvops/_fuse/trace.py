"""The recording of one call of a fused function."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._compat import PLAIN_TYPES, autocast_types, is_transforming
from .._ir.dtypes import HALVES
from .._ir.program import Rounding
from .._ir.value import MAX_STEPS, Refusal, Value, leaf, record, refuse, upstream
from .._ops import SPELLINGS, Spelling
from .._ops.casts import cast
from .._record.handles import Handle
from .._record.modes import Modes, present_modes
from .._record.signatures import UNCHANGED, UNKNOWN, Answer, Signature
from .._record.tape import Tape
from .advice import refuse_function
from .evaluate import evaluate
from .proxy import CALLEES, Proxy, proxy_of
from .watch import WriteWatch

_LONGEST_TAPE = 2 * MAX_STEPS  # beyond it, steps are expanded at once, which finds a program that is too long


class _Thread(threading.local):
    trace: Trace | None = None


thread = _Thread()


def active_trace() -> Trace | None:
    """That of the fused function whose body is running."""
    return thread.trace


def _round(value: Value) -> Value:
    """A cast to the type that it has already. Intermediates are float32, so it still rounds."""
    return record(cast, value, detail=value.dtype)


SPELLINGS[_round] = Spelling("round to its type", _round)


class Trace(Tape):
    def __init__(self, rounding: Rounding) -> None:
        super().__init__()
        self.rounding = rounding
        self.modes = present_modes()
        self.is_open = True
        self.watch = WriteWatch()
        self.arguments: dict[int, Proxy] = {}  # by the tensor's id
        self.values: dict[int, Value] = {}  # by position, for the steps that have been expanded
        self.takes_handles = not is_transforming()  # a transform's tensors look plain, and are not

    def step_modes(self) -> Modes:
        """The body may turn autocast on or off."""
        return self.modes if autocast_types() == self.modes.autocast else present_modes()

    def argument(self, tensor: Tensor) -> Proxy:
        proxy = self.arguments.get(id(tensor))
        if proxy is not None:
            return proxy
        if type(tensor) is Proxy:
            refuse("a value from another call of a fused function", "return it from that call")
        if self.takes_handles and type(tensor) in PLAIN_TYPES:
            handle = Handle()
            handle.tensor = tensor
            proxy = proxy_of(self, handle)
        else:
            proxy = proxy_of(self, None, leaf(tensor))
        self.arguments[id(tensor)] = proxy
        self.watch.add_argument(tensor)
        return proxy

    def value_of(self, proxy: Proxy) -> Value:
        if proxy.value is None:
            handle = proxy.handle
            if handle.tensor is None:
                proxy.value = self.expand([handle.position], self.values)[handle.position]
            else:
                proxy.value = leaf(handle.tensor)
        return proxy.value

    def record(self, signature: Signature, operands: Sequence[Any], scalar: float | None = None) -> Handle:
        handle = self.append(signature, operands, scalar)
        if not self.recording.is_checked:  # so that a step that cannot follow the others raises from its own line
            self.expand([handle.position], self.values)
            self.recording.is_checked = True
        return handle

    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Records a call of one of torch's functions or ours, and gives what that would."""
        if not self.is_open:
            refuse("an intermediate that was kept after its fused function returned", "return it instead")
        proxies: list[Proxy] = []
        unwrapped = self._unwrapped(args, proxies)
        named = dict(zip(kwargs, self._unwrapped(kwargs.values(), proxies), strict=True)) if kwargs else kwargs
        try:
            if function not in SPELLINGS:
                refuse_function(function)
            return self._call(function, args, kwargs, unwrapped, named, proxies)
        except Refusal:
            if not proxies or any(map(self._depends_on_an_argument, proxies)):
                raise
        # A fill, or a step on one: nothing is lost by computing it now.
        return function(
            *_replaced(args, self._computed), **{k: _replaced(v, self._computed) for k, v in kwargs.items()}
        )

    def _unwrapped(self, arguments: Iterable[Any], proxies: list[Proxy]) -> list[Any]:
        """With each proxy's handle in its place. One without a handle stays, and the recorder then declines."""
        unwrapped = []
        for each in arguments:
            kind = type(each)
            if kind is Proxy:
                if each.owner is not self:
                    refuse("a value from another call of a fused function", "return it from that call")
                proxies.append(each)
                each = each.handle or each
            elif kind is tuple or kind is list:
                each = kind(self._unwrapped(each, proxies))
            elif isinstance(each, Tensor):
                self.watch.add_outside(each)
            unwrapped.append(each)
        return unwrapped

    def _call(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        unwrapped: Sequence[Any],
        named: dict[str, Any],
        proxies: Sequence[Proxy],
    ) -> Any:
        callee = CALLEES[function]
        spelling = callee.spelling
        first = args[0] if args else next(iter(kwargs.values()))
        outcome, operands = UNKNOWN, list[Any]()
        # Whether an argument is contiguous already is not in its type.
        if self.takes_handles and len(self.handles) < _LONGEST_TAPE and spelling.name != "contiguous":
            outcome, operands = callee.look_up(self.step_modes(), unwrapped, named)  # type: ignore[assignment]

        results: list[Proxy]
        if type(outcome) is Signature:
            operands += [draw() for draw in outcome.draws]
            results = [proxy_of(self, self.record(part, operands)) for part in outcome.parts or (outcome,)]
            is_tuple = bool(outcome.parts)
        elif type(outcome) is Answer:
            return outcome.value
        elif outcome is UNCHANGED:
            return self._unchanged(first, spelling)
        else:
            expanded = self._expand_now(spelling, args, kwargs)
            if type(first) is Proxy and expanded is first.value:
                return self._unchanged(first, spelling)
            is_tuple = type(expanded) is tuple and bool(expanded) and type(expanded[0]) is Value
            if not is_tuple and type(expanded) is not Value:
                return expanded  # a size, or the like
            results = [proxy_of(self, None, value) for value in (expanded if is_tuple else [expanded])]

        self._check_grad_mode(spelling)
        if spelling.overwrites(args, kwargs):
            return _overwritten(first, results[0], spelling.name)
        if spelling.aliases:
            for proxy in (*proxies[:1], *results):
                proxy.is_aliased = True
        return tuple(results) if is_tuple else results[0]

    def _expand_now(self, spelling: Spelling, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        def as_value(tensor: Tensor) -> Value:
            return self.value_of(tensor) if type(tensor) is Proxy else leaf(tensor)

        return spelling(*_replaced(args, as_value), **{k: _replaced(v, as_value) for k, v in kwargs.items()})

    def _unchanged(self, first: Any, spelling: Spelling) -> Any:
        if spelling.aliases:
            self._check_grad_mode(spelling)
        if spelling.casts and type(first) is Proxy and first.dtype in HALVES and _is_intermediate(first):
            _take_over(first, self.call(_round, (first,), {}))
        return first

    def _check_grad_mode(self, spelling: Spelling) -> None:
        if self.modes.is_grad_enabled is not torch.is_grad_enabled():
            refuse(f"{spelling.name} inside torch.no_grad or a custom autograd.Function", "use detach()")

    def _depends_on_an_argument(self, proxy: Proxy) -> bool:
        leaves = [each for each in upstream([self.value_of(proxy)]) if each.tensor is not None]
        views_too = [base for each in leaves for base in (each.tensor, getattr(each.tensor, "_base", None))]
        return any(id(tensor) in self.arguments for tensor in views_too)

    def _computed(self, tensor: Tensor) -> Tensor:
        return evaluate([self.value_of(tensor)], self.rounding)[0] if type(tensor) is Proxy else tensor

    def close(self) -> None:
        self.is_open = False
        self.arguments = {}  # the proxies point back here
        self.watch.close()


def _replaced(argument: Any, replace: Callable[[Tensor], Any]) -> Any:
    if type(argument) in (tuple, list):
        return type(argument)(map(partial(_replaced, replace=replace), argument))
    return replace(argument) if isinstance(argument, Tensor) else argument


def _is_intermediate(proxy: Proxy) -> bool:
    return (proxy.handle or proxy.value).tensor is None


def _take_over(target: Proxy, source: Proxy) -> None:
    target.handle = source.handle
    target.value = source.value


def _overwritten(target: Any, result: Proxy, name: str) -> Proxy:
    if type(target) is not Proxy or not _is_intermediate(target):
        refuse(f"in-place {name} on an input", "write the out-of-place form, and return its result")
    if target.is_aliased:
        refuse(
            f"in-place {name} on a tensor that shares its memory through detach() or a view",
            "write the out-of-place form",
        )
    _take_over(target, result)
    return target
