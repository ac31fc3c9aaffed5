"""The tensors that a fused function's body sees. Each hands the calls that are made with it to its trace."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, is_grad_enabled

from .._caching import Cache
from .._compat import as_subclass, autocast_types
from .._ir.value import Value, refuse
from .._ops import SPELLINGS
from .._record.handles import Handle, type_of
from .._record.signatures import CONSTANT_TYPES, EXACT_INTEGERS, Callee, Signature
from .trails import NUMBER

if TYPE_CHECKING:
    from .trace import Trace

_NOTHING = torch.empty(0, device="meta")


class FusedCallee(Callee):
    capacity = 2048  # every fused function shares it


CALLEES: Cache[Any, Callee] = Cache(4096, lambda function: FusedCallee(function, SPELLINGS[function]))


class Proxy(Tensor):
    """It is a Tensor, so that `isinstance` and torch's dispatch treat it as one.

    Usually it has a `handle` on its trace's tape. While the body follows a trail, it gets that only if it is asked for.
    Where the recorder cannot serve, as for a tensor subclass, the step was expanded at once. It then has a `value`.
    """

    __slots__ = ("owner", "trail_index")
    owner: Trace
    trail_index: Any  # None unless it is an argument, or a step of the trail
    value: Any = None
    is_aliased = False  # torch would have given it the memory of another tensor, or another its memory

    @cached_property
    def handle(self) -> Any:
        return self.owner.handle_at(self.trail_index)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return spell(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        """A few functions, such as `torch.as_tensor`, do not ask `__torch_function__`."""
        refuse("a call that takes the tensor as plain data, as torch.as_tensor does", "convert it with .to(dtype)")

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return (self.handle or self.value).dtype

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return (self.handle or self.value).shape

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return (self.handle or self.value).device

    @property
    def requires_grad(self) -> bool:  # type: ignore[override]
        value = self.owner.value_of(self)
        return (value.tensor is not None or self.owner.modes.is_grad_enabled) and value.requires_grad

    def __repr__(self) -> str:  # type: ignore[override]
        if not self.owner.is_open:
            return "<an intermediate of a fused function that has returned>"
        return f"<a {self.dtype} tensor of shape {tuple(self.shape)} inside a fused function>"


def proxy_of(trace: Trace, handle: Handle | None, value: Value | None = None) -> Proxy:
    proxy = as_subclass(Proxy, _NOTHING)
    proxy.owner = trace
    proxy.trail_index = None
    proxy.handle = handle
    proxy.value = value
    return proxy


def next_on_trail(trace: Trace, scalar: float | None = None) -> Proxy:
    proxy = as_subclass(Proxy, _NOTHING)
    proxy.owner = trace
    proxy.trail_index = len(trace.scalars)
    trace.scalars.append(scalar)
    return proxy


def call_key(trace: Trace, arguments: Iterable[Any]) -> list[Any] | None:
    """What tells these arguments from others on a trail. None if one is neither on it nor a constant."""
    key: list[Any] = []
    for each in arguments:
        kind = type(each)
        if kind is Proxy and each.owner is trace and each.trail_index is not None:
            key.append(each.trail_index)
        elif kind in CONSTANT_TYPES:
            key += kind, each or repr(each)  # -0.0 == 0.0
        elif kind is tuple or kind is list or kind is slice:
            inner = call_key(trace, (each.start, each.stop, each.step) if kind is slice else each)
            if inner is None:
                return None
            key += kind, *inner, None
        else:
            return None
    return key


def _first_proxy(arguments: Iterable[Any]) -> Proxy | None:
    for each in arguments:
        if type(each) is Proxy:
            return each
        if type(each) in (tuple, list) and (found := _first_proxy(each)) is not None:
            return found
    return None


def spell(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Records a call that has a proxy among its arguments."""
    proxy = args[0] if args and type(args[0]) is Proxy else _first_proxy((*args, *kwargs.values()))
    if proxy is None:
        refuse(
            f"{getattr(function, '__name__', function)} with a tensor inside this container", "pass a tuple or a list"
        )
    return proxy.owner.call(function, args, kwargs)


def _operator(function: Callable[..., Any]) -> Callable[..., Any]:
    """As a method, an operator skips torch's slow search for one."""

    def method(self: Proxy, other: Any) -> Any:
        return NotImplemented if other is None else self.owner.call(function, (self, other), {})

    return method


def _quick_operator(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same, with a short way for plain arithmetic on two proxies, or on one and a number."""
    callee = FusedCallee(function, SPELLINGS[function])
    otherwise = _operator(function)

    def the_long_way(self: Proxy, other: Any, scalar: float | None, key: tuple[Any, ...]) -> Any:
        trace = self.owner
        if not trace.is_open or trace.modes.is_grad_enabled is not is_grad_enabled():
            return otherwise(self, other)
        proxies = (self, other) if scalar is None else (self,)
        operands = [proxy.handle for proxy in proxies]
        if None in operands:
            return otherwise(self, other)
        types = [each.signature.type if each.tensor is None else type_of(each.tensor) for each in operands]
        signature_key = trace.step_modes(), types[0], types[1] if scalar is None else None
        signature = callee.outcomes.get(signature_key) or callee.look_up_binary(*signature_key)
        if type(signature) is not Signature:
            return otherwise(self, other)
        result = proxy_of(trace, trace.record(signature, operands, scalar))
        trace.extend_trail(key, proxies, result)
        return result

    def method(self: Proxy, other: Any) -> Any:
        trace, kind = self.owner, type(other)
        if kind is float or (kind is int and other in EXACT_INTEGERS):
            second, scalar = NUMBER, other
        elif kind is Proxy and other.owner is trace:
            second, scalar = other.trail_index, None
        else:
            return otherwise(self, other)
        key = callee, self.trail_index, second, trace.is_open, is_grad_enabled(), autocast_types()
        waypoint = trace.waypoint.next.get(key)
        if waypoint is None:
            return the_long_way(self, other, scalar, key)
        trace.waypoint = waypoint
        return next_on_trail(trace, scalar)

    return method


_TAKE_ANY_NUMBER = "add", "sub", "mul", "truediv", "lt", "le", "gt", "ge", "eq", "ne"
for _name in (*_TAKE_ANY_NUMBER, "mod", "pow", "and", "or", "xor"):
    for _form in (f"__{_name}__", f"__r{_name}__", f"__i{_name}__"):
        if hasattr(Tensor, _form):
            _is_quick = _name in _TAKE_ANY_NUMBER and _form != f"__i{_name}__"
            setattr(Proxy, _form, (_quick_operator if _is_quick else _operator)(getattr(Tensor, _form)))
