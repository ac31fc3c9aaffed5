"""The recording of one call of a fused function."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from .._compat import PLAIN_TYPES, autocast_types, base_of, is_transforming, version_of
from .._ir.dtypes import HALVES
from .._ir.program import Rounding
from .._ir.value import MAX_STEPS, Refusal, Value, leaf, record, refuse, upstream
from .._ops import SPELLINGS, Forwarded, Spelling
from .._ops.casts import cast
from .._record.handles import Handle, type_of
from .._record.modes import Modes, present_modes
from .._record.signatures import UNCHANGED, UNKNOWN, Answer, Signature
from .._record.tape import Tape
from .advice import refuse_function
from .evaluate import evaluate
from .fills import mark_as_fill
from .proxy import CALLEES, Proxy, call_key, next_on_trail, proxy_of
from .trails import STARTS, TrailStep, Waypoint
from .watch import WriteWatch

_LONGEST_TAPE = 2 * MAX_STEPS  # beyond it, steps are expanded at once, which finds a program that is too long
_OF_ANOTHER_CALL = "a value from another call of a fused function", "return it from that call"
_OF_A_PAST_CALL = "an intermediate that was kept after its fused function returned", "return it instead"
_NO_TRAIL = Waypoint()  # until the body starts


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
        self.own_tensors: dict[int, Tensor] = {}  # by id
        self.values: dict[int, Value] = {}  # by position, for the steps that have been expanded
        self.takes_handles = not is_transforming()  # a transform's tensors look plain, and are not

        # The trail. Its indices count the plain arguments, and then the steps.
        self.waypoint = _NO_TRAIL
        self.sizes: Sequence[int] = ()  # the arguments' leading sizes
        self.given: list[Tensor] = []  # the plain arguments
        self.scalars: list[float | None] = []  # by index
        self.trail_handles: dict[int, Handle] = {}  # by index, as far as the tape has caught up

    def step_modes(self) -> Modes:
        """The body may turn autocast on or off."""
        return self.modes if autocast_types() == self.modes.autocast else present_modes()

    def argument(self, tensor: Tensor) -> Proxy:
        proxy = self.arguments.get(id(tensor))
        if proxy is not None:
            return proxy
        if type(tensor) is Proxy:
            return self.argument(_kept_constant(tensor, _OF_ANOTHER_CALL))
        if not self.takes_handles or type(tensor) not in PLAIN_TYPES:
            proxy = proxy_of(self, None, leaf(tensor))
        elif self.waypoint is _NO_TRAIL:
            proxy = next_on_trail(self)
            self.given.append(tensor)
        else:
            proxy = proxy_of(self, _handle_of(tensor))
        self.arguments[id(tensor)] = proxy
        self.watch.add_argument(tensor)
        return proxy

    def own(self, tensor: Tensor) -> Proxy:
        """For a tensor that we made for a step, such as a seed. No other code has it, so it needs no watch."""
        self.own_tensors[id(tensor)] = tensor
        if not self.takes_handles:
            return proxy_of(self, None, leaf(tensor))
        return proxy_of(self, _handle_of(tensor))

    def start_trail(self) -> None:
        """Once it has all the arguments."""
        try:
            self.waypoint, self.sizes = STARTS[self.modes, *map(type_of, self.given)]
        except RuntimeError:  # a nested tensor has no shape
            self.waypoint = Waypoint()

    def handle_at(self, index: int) -> Handle:
        """It puts the step on the tape, after those that it is made from."""
        handles, count = self.trail_handles, len(self.given)
        if index < count and index not in handles:
            handles[index] = _handle_of(self.given[index])
        for missing in range(count, index + 1):
            if missing not in handles:
                example, its_sizes, operands = self.waypoint.steps[missing - count]
                signature = example.kind.callee.resized(example, its_sizes, self.sizes)
                inputs = [handles.get(each) or self.handle_at(each) for each in operands]
                handles[missing] = self.append(signature, inputs, self.scalars[missing])
        return handles[index]

    def extend_trail(self, key: Hashable, operands: Sequence[Proxy], result: Proxy) -> None:
        """After a step has been recorded the long way. From now on this key leads past it, if it is within rows."""
        indices = [each.trail_index for each in operands]
        handle = result.handle
        if None in indices or not handle.signature.stays_within_rows or handle.signature.kind.writes:
            return
        step = TrailStep(handle.signature, self.sizes, indices)
        self.waypoint = self.waypoint.next.put(key, Waypoint((*self.waypoint.steps, step)))
        result.trail_index = len(self.scalars)
        self.trail_handles[result.trail_index] = handle
        self.scalars.append(handle.scalar)

    @property
    def has_plain_arguments(self) -> bool:
        return self.takes_handles and all(proxy.handle for proxy in self.arguments.values())

    def call_fill(self, fill: Forwarded) -> Tensor:
        return self.call(mark_as_fill, (self.call(*fill),), {})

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
            return _with_replaced(function, args, kwargs, partial(_kept_constant, refusal=_OF_A_PAST_CALL))
        key: Any = call_key(self, (*args, *kwargs.values()))
        if key is not None:
            key = function, is_grad_enabled(), autocast_types(), *key, *kwargs
            waypoint = self.waypoint.next.get(key)
            if waypoint is not None:
                return self._follow_trail(waypoint, args[0] if args else next(iter(kwargs.values())))

        proxies: list[Proxy] = []
        outside: list[Tensor] = []
        unwrapped = self._unwrapped(args, proxies, outside)
        named = kwargs and dict(zip(kwargs, self._unwrapped(kwargs.values(), proxies, outside), strict=True))
        try:
            if function not in SPELLINGS:
                refuse_function(function)
            result = self._call(function, args, kwargs, unwrapped, named, proxies, key)
        except Refusal:
            if not proxies or any(map(self._depends_on_an_argument, proxies)):
                raise
            return self._call_on_computed(function, args, kwargs)
        for tensor in outside:
            self.watch.add_outside(tensor)
        return result

    def _follow_trail(self, waypoint: Waypoint, first: Any) -> Proxy:
        if waypoint is self.waypoint:
            return first
        self.waypoint = waypoint
        result = next_on_trail(self)
        if waypoint.is_view:
            first.is_aliased = result.is_aliased = True
        return result

    def _call_on_computed(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """For a call on fills, or on steps of them: nothing is lost by computing those now."""
        computed: list[tuple[Proxy, Tensor, int]] = []

        def compute(each: Tensor) -> Tensor:
            if type(each) is not Proxy:
                return each
            with torch.inference_mode(False):  # an inference tensor would have no version
                tensor = self.computed(each).clone()  # earlier steps may read it, and the call may write it
            computed.append((each, tensor, version_of(tensor)))
            return tensor

        result = _with_replaced(function, args, kwargs, compute)
        for proxy, tensor, version in computed:
            if version_of(tensor) == version:
                continue
            if proxy.is_aliased:
                refuse("a write to a fill that shares its memory with a view", "write the out-of-place form")
            _take_over(proxy, self.own(tensor))
            result = proxy if result is tensor else result
        return result

    def _unwrapped(self, arguments: Iterable[Any], proxies: list[Proxy], outside: list[Tensor]) -> list[Any]:
        """With each proxy's handle in its place. One without a handle stays, and the recorder then declines."""
        unwrapped = []
        for each in arguments:
            kind = type(each)
            if kind is Proxy:
                if each.owner is not self:
                    each = self.argument(each)
                proxies.append(each)
                each = each.handle or each
            elif kind is tuple or kind is list:
                each = kind(self._unwrapped(each, proxies, outside))
            elif isinstance(each, Tensor):
                outside.append(each)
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
        trail_key: Hashable,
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
            if trail_key and spelling.casts and not _is_rounded_by_a_cast(first):
                self.waypoint.next.put(trail_key, self.waypoint)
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
        if trail_key and type(outcome) is Signature and not is_tuple:
            self.extend_trail(trail_key, proxies, results[0])
        if spelling.aliases:
            for proxy in (*proxies[:1], *results):
                proxy.is_aliased = True
        return tuple(results) if is_tuple else results[0]

    def _expand_now(self, spelling: Spelling, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        def as_value(tensor: Tensor) -> Value:
            if type(tensor) is not Proxy:
                return leaf(tensor)
            return self.value_of(tensor if tensor.owner is self else self.argument(tensor))

        return _with_replaced(spelling, args, kwargs, as_value)

    def _unchanged(self, first: Any, spelling: Spelling) -> Any:
        if spelling.aliases:
            self._check_grad_mode(spelling)
        if spelling.casts and _is_rounded_by_a_cast(first):
            _take_over(first, self.call(_round, (first,), {}))
        return first

    def _check_grad_mode(self, spelling: Spelling) -> None:
        if self.modes.is_grad_enabled is not is_grad_enabled():
            refuse(f"{spelling.name} inside torch.no_grad or a custom autograd.Function", "use detach()")

    def _depends_on_an_argument(self, proxy: Proxy) -> bool:
        leaves = [each for each in upstream([self.value_of(proxy)]) if each.tensor is not None]
        views_too = [base for each in leaves for base in (each.tensor, getattr(each.tensor, "_base", None))]
        return any(id(tensor) in self.arguments for tensor in views_too)

    def computed(self, proxy: Proxy) -> Tensor:
        return evaluate([self.value_of(proxy)], self.rounding)[0]

    def is_made_of_fills(self, proxy: Proxy) -> bool:
        for step in upstream([self.value_of(proxy)]):
            if step.tensor is not None and id(base_of(step.tensor)) not in self.own_tensors:
                return False
        return True

    def close(self) -> None:
        self.is_open = False
        self.arguments = {}  # the proxies point back here
        self.watch.close()


def _replaced(argument: Any, replace: Callable[[Tensor], Any]) -> Any:
    if type(argument) in (tuple, list):
        return type(argument)(map(partial(_replaced, replace=replace), argument))
    return replace(argument) if isinstance(argument, Tensor) else argument


def _with_replaced(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], replace: Callable[[Tensor], Any]
) -> Any:
    return function(*_replaced(args, replace), **{name: _replaced(each, replace) for name, each in kwargs.items()})


def _kept_constant(proxy: Tensor, refusal: tuple[str, str]) -> Tensor:
    """The tensor of a proxy that has outlived its call. It must be made of fills alone, as a cached table is."""
    if type(proxy) is not Proxy:
        return proxy
    owner = proxy.owner
    if owner.is_open or not owner.is_made_of_fills(proxy):
        refuse(*refusal)
    tensor = owner.computed(proxy)
    _take_over(proxy, owner.own(tensor))
    return tensor


def _is_intermediate(proxy: Proxy) -> bool:
    return (proxy.handle or proxy.value).tensor is None


def _is_rounded_by_a_cast(value: Any) -> bool:
    """Even by one to its own type."""
    return type(value) is Proxy and value.dtype in HALVES and _is_intermediate(value)


def _handle_of(tensor: Tensor) -> Handle:
    handle = Handle()
    handle.tensor = tensor
    return handle


def _take_over(target: Proxy, source: Proxy) -> None:
    target.handle = source.handle
    target.value = source.value
    target.trail_index = source.trail_index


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
