"""The tensors that a fused function's body sees. Each hands the calls that are made with it to its trace."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._caching import Cache
from .._compat import as_subclass
from .._ir.value import Value, refuse
from .._ops import SPELLINGS
from .._record.handles import Handle, type_of
from .._record.signatures import EXACT_INTEGERS, Callee, Signature

if TYPE_CHECKING:
    from .trace import Trace

_NOTHING = torch.empty(0, device="meta")


class FusedCallee(Callee):
    capacity = 2048  # every fused function shares it


CALLEES: Cache[Any, Callee] = Cache(4096, lambda function: FusedCallee(function, SPELLINGS[function]))


class Proxy(Tensor):
    """It is a Tensor, so that `isinstance` and torch's dispatch treat it as one.

    Usually it has a `handle` on its trace's tape. Where the recorder cannot serve, as for a tensor subclass, the step
    was expanded at once, and it has only its `value`.
    """

    __slots__ = ("handle", "is_aliased", "owner", "value")
    owner: Trace
    handle: Any
    value: Any
    is_aliased: bool  # torch would have given it the memory of another tensor, or another its memory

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


def proxy_of(trace: Trace, handle: Handle | None, value: Value | None = None, is_aliased: bool = False) -> Proxy:
    proxy = as_subclass(Proxy, _NOTHING)
    proxy.owner = trace
    proxy.handle = handle
    proxy.value = value
    proxy.is_aliased = is_aliased
    return proxy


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
    """The same, with a short way for plain arithmetic on two handles, or on one and a number."""
    callee = FusedCallee(function, SPELLINGS[function])
    otherwise = _operator(function)

    def method(self: Proxy, other: Any) -> Any:
        trace, left = self.owner, self.handle
        kind = type(other)
        if left is None or not trace.is_open or trace.modes.is_grad_enabled is not torch.is_grad_enabled():
            return otherwise(self, other)
        operands: tuple[Handle, ...]
        if kind is float or (kind is int and other in EXACT_INTEGERS):
            operands, scalar, right_type = (left,), other, None
        elif kind is Proxy and other.owner is trace and other.handle is not None:
            right = other.handle
            operands, scalar = (left, right), None
            right_type = right.signature.type if right.tensor is None else type_of(right.tensor)
        else:
            return otherwise(self, other)
        left_type = left.signature.type if left.tensor is None else type_of(left.tensor)
        modes = trace.step_modes()
        signature = callee.outcomes.get((modes, left_type, right_type))
        if signature is None:
            signature = callee.look_up_binary(modes, left_type, right_type)
        if type(signature) is not Signature:
            return otherwise(self, other)
        return proxy_of(trace, trace.record(signature, operands, scalar))

    return method


_TAKE_ANY_NUMBER = "add", "sub", "mul", "truediv", "lt", "le", "gt", "ge", "eq", "ne"
for _name in (*_TAKE_ANY_NUMBER, "mod", "pow", "and", "or", "xor"):
    for _form in (f"__{_name}__", f"__r{_name}__", f"__i{_name}__"):
        if hasattr(Tensor, _form):
            _is_quick = _name in _TAKE_ANY_NUMBER and _form != f"__i{_name}__"
            setattr(Proxy, _form, (_quick_operator if _is_quick else _operator)(getattr(Tensor, _form)))
