"""The tensors that a fused function's body sees. Each holds a value, and records the steps that are taken with it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import as_subclass
from .._ir.dtypes import HALVES
from .._ir.value import Value, leaf, record, refuse
from .._ops import SPELLINGS, Spelling
from .._ops.casts import cast
from .._ops.rows import total
from .advice import refuse_function
from .trace import Trace

_NOTHING = torch.empty(0, device="meta")
_SCALARS = frozenset((bool, int, float, str))


class Proxy(Tensor):
    """It is a Tensor, so that `isinstance` and torch's dispatch treat it as one."""

    __slots__ = ("is_aliased", "owner", "value")
    is_aliased: bool  # torch would have given it the memory of another tensor, or another its memory
    owner: Trace
    value: Value

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return spell(SPELLINGS.get(func) or refuse_function(func), args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        """A few functions, such as `torch.as_tensor`, do not ask `__torch_function__`."""
        refuse("a call that takes the tensor as plain data, as torch.as_tensor does", "convert it with .to(dtype)")

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.value.type.dtype

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return self.value.shape

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.value.device

    @property
    def requires_grad(self) -> bool:  # type: ignore[override]
        return (self.value.tensor is not None or self.owner.grad_mode) and self.value.requires_grad

    def __repr__(self) -> str:  # type: ignore[override]
        if not self.owner.is_open:
            return "<an intermediate of a fused function that has returned>"
        return f"<a {self.dtype} tensor of shape {tuple(self.shape)} inside a fused function>"


def proxy_of(value: Value, trace: Trace, is_aliased: bool = False) -> Proxy:
    proxy: Any = as_subclass(Proxy, _NOTHING)  # type: ignore[arg-type]
    proxy.value, proxy.owner, proxy.is_aliased = value, trace, is_aliased
    return proxy


def _unwrapped(arguments: Iterable[Any], proxies: list[Proxy], outside: list[Tensor]) -> list[Any]:
    values: list[Any] = []
    for each in arguments:
        if type(each) is Proxy:
            proxies.append(each)
            values.append(each.value)
        elif type(each) in _SCALARS:
            values.append(each)
        elif isinstance(each, Tensor):
            outside.append(each)
            values.append(leaf(each))
        else:
            values.append(type(each)(_unwrapped(each, proxies, outside)) if type(each) in (tuple, list) else each)
    return values


def spell(spelling: Spelling, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Records a call that has a proxy among its arguments."""
    proxies: list[Proxy] = []
    outside: list[Tensor] = []
    values, named = _unwrapped(args, proxies, outside), kwargs
    if kwargs and not _SCALARS.issuperset(map(type, kwargs.values())):
        named = dict(zip(kwargs, _unwrapped(kwargs.values(), proxies, outside), strict=True))
    trace = proxies[0].owner
    for proxy in proxies:
        if proxy.owner is not trace:
            refuse(f"{spelling.name} of a value from another call of a fused function", "return it from that call")
    result = trace.run(spelling, values, named, outside)
    if spelling.aliases:
        trace.check_grad_mode(spelling.name)
    if type(result) is not Value:
        if not (type(result) is tuple and result and type(result[0]) is Value):
            return result  # a size, or the like
        proxies[0].is_aliased = True
        return tuple(proxy_of(each, trace, True) for each in result)
    first = args[0] if args else next(iter(kwargs.values()))
    if type(first) is Proxy and result is first.value:
        if spelling.casts and result.tensor is None and result.dtype in HALVES and result.op is not total:
            first.value = record(cast, result, detail=result.dtype)  # it still rounds, and gives the same tensor
        return first
    trace.check_grad_mode(spelling.name)
    if spelling.overwrites(args, kwargs):
        return _overwritten(first, result, spelling.name)
    if spelling.aliases:
        proxies[0].is_aliased = True
    return proxy_of(result, trace, spelling.aliases)


def _overwritten(target: Tensor, value: Value, name: str) -> Tensor:
    if type(target) is not Proxy or target.value.tensor is not None:
        refuse(f"in-place {name} on an input", "write the out-of-place form, and return its result")
    if target.is_aliased:
        refuse(
            f"in-place {name} on a tensor that shares its memory through detach() or a view",
            "write the out-of-place form",
        )
    target.value = value
    return target


def _method(spelling: Spelling) -> Callable[..., Any]:
    """As a method, an operator skips torch's slow search for one. Plain arithmetic skips `spell` too."""
    recording, is_plain = spelling.record, not spelling.writes

    def method(self: Proxy, other: Any) -> Any:
        trace = self.owner
        if is_plain and trace.is_open and trace.grad_mode is torch.is_grad_enabled():
            if type(other) is Proxy and other.owner is trace:
                return proxy_of(recording(self.value, other.value), trace)
            if type(other) is float or type(other) is int:
                return proxy_of(recording(self.value, other), trace)
        return NotImplemented if other is None else spell(spelling, (self, other), {})

    return method


for _name in ("add", "sub", "mul", "truediv", "mod", "pow", "and", "or", "xor", "lt", "le", "gt", "ge", "eq", "ne"):
    for _form in (f"__{_name}__", f"__r{_name}__", f"__i{_name}__"):
        if hasattr(Tensor, _form):
            setattr(Proxy, _form, _method(SPELLINGS[getattr(Tensor, _form)]))
