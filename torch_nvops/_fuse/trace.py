"""Proxies, and the recording that they write to."""

from __future__ import annotations

import numbers
import threading
import weakref
from collections.abc import Callable, Sequence
from sys import getrefcount
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._compat import as_subclass, version_of
from .._ir.dtypes import NUMBER_KINDS, Kind, check_tensor
from .._ir.program import Program
from .._ir.shapes import Shape, broadcast
from .._ir.steps import WIDENED_BY_AUTOCAST
from .._runtime.destination import check_cast
from .._runtime.run import run
from .history import EMPTY, program_of, with_number, with_step, with_step_on_number, with_tensor

_NOTHING = torch.empty(0, device="meta")

# What each torch function or Tensor method does to proxies. The module `spellings` fills it.
SPELLINGS: dict[Callable[..., Any], Callable[..., Any]] = {}


class Proxy(Tensor):
    """Stands for a tensor inside a fused function. It is a Tensor, so `isinstance` and torch's dispatch treat it so."""

    __slots__ = ("owner", "position")
    owner: weakref.ref[Trace]  # weak, or a spare proxy would keep a finished call's tensors alive
    position: int

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        spelling = SPELLINGS.get(func)
        if spelling is None or (kwargs and kwargs.get("out") is not None):
            name = getattr(func, "__name__", str(func))
            name = func.__self__.__name__ if name in ("__get__", "__set__") else name
            refuse(f"{name} with out=" if spelling else _EXPLAINED.get(name, name))
        if not kwargs:
            return spelling(*args)
        try:
            return spelling(*args, **kwargs)
        except TypeError as error:
            if keyword := str(error).partition("unexpected keyword argument ")[2]:
                refuse(f"{func.__name__} with the argument {keyword}")
            raise

    @property
    def owning_trace(self) -> Trace:
        return self.owner() or refuse("an intermediate that was kept after its fused function returned")

    @property
    def kind(self) -> Kind:
        return self.owning_trace.history.steps[self.position].kind

    @property
    def source(self) -> Tensor | None:
        """The tensor that this proxy stands for, unless it is an intermediate."""
        return self.owning_trace.sources.get(self.position)

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.kind.dtype

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return torch.Size(self.owning_trace.shape_of(self.position))

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        sources = self.owning_trace.sources_of(self.position)
        return next((tensor for tensor in sources if not tensor.is_cpu), sources[0]).device

    @property
    def requires_grad(self) -> bool:  # type: ignore[override]
        sources = self.owning_trace.sources_of(self.position)
        return self.is_floating_point() and any(tensor.requires_grad for tensor in sources)

    def is_floating_point(self) -> bool:
        return self.kind.dtype.is_floating_point

    def __repr__(self) -> str:  # type: ignore[override]
        if not self.owner():
            return "<an intermediate of a fused function that has returned>"
        return f"<a {self.dtype} tensor of shape {tuple(self.shape)} inside a fused function>"

    def overwrite(self: Tensor, value: Tensor, name: str) -> Tensor:
        """An in-place operation: from now on this proxy stands for `value`, in the type that it had."""
        if not isinstance(self, Proxy) or self.source is not None:
            refuse(f"in-place {name} on an input: only an intermediate may be changed")
        if self.position in self.owning_trace.aliased:
            refuse(f"in-place {name} on a tensor that shares its memory with another through detach()")
        assert isinstance(value, Proxy)
        if value.kind.dtype != self.kind.dtype:
            check_cast(name, "its first operand", value.kind.dtype, self)
            value = record("retype", value, detail=self.kind.dtype)
        self.position = value.position
        return self


def _size(proxy: Proxy, dim: int | None = None) -> Any:
    return proxy.shape if dim is None else proxy.shape[dim]


SPELLINGS |= {
    Tensor.layout.__get__: lambda proxy: torch.strided,  # type: ignore[attr-defined]
    Tensor.is_nested.__get__: lambda proxy: False,  # type: ignore[attr-defined]
    Tensor.is_cuda.__get__: lambda proxy: proxy.device.type == "cuda",  # type: ignore[attr-defined]
    Tensor.ndim.__get__: lambda proxy: len(proxy.shape),  # type: ignore[attr-defined]
    Tensor.dim: lambda proxy: len(proxy.shape),
    Tensor.size: _size,
    Tensor.numel: lambda proxy: proxy.shape.numel(),
    torch.is_floating_point: Proxy.is_floating_point,
}
_EXPLAINED = {
    "__bool__": "`if` on a tensor (bool): use torch.where",
    "__getitem__": "indexing (__getitem__): index the tensor before the call",
}


class Refusal(RuntimeError):
    """Becomes a TypeError on leaving the fused function. Any sooner, and torch's `+=` and `@` would swallow it."""


def refuse(operation: str) -> NoReturn:
    raise Refusal(f"fuse: cannot fuse {operation}")


class _Thread(threading.local):
    def __init__(self) -> None:
        self.spares: dict[int, Any] = {}  # by position


_thread = _Thread()


class Trace:
    """The steps of one call of a fused function, with the tensors and numbers that they read."""

    aliased: tuple[int, ...] = ()  # the positions that detach() has joined
    outside: tuple[tuple[Tensor, int], ...] = ()  # the tensors that came as no argument, each with its version

    def __init__(self) -> None:
        self.history = EMPTY[torch.get_default_dtype()]
        self.sources: dict[int, Tensor] = {}  # by position
        self.positions: dict[int, int] = {}  # by the tensor's id
        self.numbers: list[Any] = []
        self.grad_mode = torch.is_grad_enabled()
        self.owner, self.spares = weakref.ref(self), _thread.spares

    def proxy(self, position: int) -> Proxy:
        """Making a tensor takes as long as the rest of a step, so one that nobody holds any more is used again."""
        spares = self.spares
        if getrefcount(spares.get(position)) > 2:
            spares[position] = as_subclass(Proxy, _NOTHING)  # type: ignore[arg-type]
        proxy = spares[position]
        proxy.owner, proxy.position = self.owner, position
        return proxy

    def argument(self, tensor: Tensor) -> Proxy:
        return self.proxy(self._lift_tensor(tensor, "fuse"))

    def _lift_tensor(self, tensor: Tensor, operation: str) -> int:
        if id(tensor) in self.positions:
            return self.positions[id(tensor)]
        if type(tensor) is Proxy:
            refuse(f"{operation} of a value from another call of a fused function")
        if tensor.layout is not torch.strided or tensor.is_nested:
            check_tensor(operation, "an operand", tensor)
        self.history = with_tensor(self.history, tensor.dtype, tensor.ndim)
        self.positions[id(tensor)] = position = self.history.last
        self.sources[position] = tensor
        return position

    def lift(self, value: Any, operation: str) -> int:
        """The position of an operand that is not one of this trace's proxies."""
        if type(value) not in NUMBER_KINDS:
            if isinstance(value, Tensor):
                position = self._lift_tensor(value, operation)
                self.outside += () if value.is_inference() else ((value, version_of(value)),)
                return position
            if not isinstance(value, numbers.Real | torch.SymInt | torch.SymFloat):
                raise TypeError(
                    f"{operation}: an operand must be a tensor or a real number, not {type(value).__name__}"
                )
            value = int(value) if isinstance(value, numbers.Integral | torch.SymInt) else float(value)
        self.history = with_number(self.history, type(value))  # type: ignore[arg-type]
        self.numbers.append(value)
        return self.history.last

    def sources_of(self, position: int) -> list[Tensor]:
        return [self.sources[position]] if position in self.sources else self.call((position,))[1]

    def shape_of(self, position: int) -> Shape:
        return broadcast(tensor.shape for tensor in self.sources_of(position))

    def call(self, results: tuple[int, ...]) -> tuple[Program, list[Tensor], list[Any]]:
        program, tensor_slots, number_slots = program_of(self.history, *results)
        tensors, numbers = [*self.sources.values()], self.numbers[:]
        if tensor_slots is None or number_slots is None:
            return program, tensors, numbers
        return program, [tensors[slot] for slot in tensor_slots], [numbers[slot] for slot in number_slots]

    def evaluate(self, results: Sequence[int]) -> dict[int, Tensor]:
        """The tensors for these positions: one program for each shape among them."""
        by_shape: dict[Any, list[int]] = {}
        values = {position: self.sources[position] for position in results if position in self.sources}
        for position in dict.fromkeys(results):
            if position not in values:
                by_shape.setdefault(str(self.shape_of(position)), []).append(position)  # a symbolic size has no hash
        for group in by_shape.values():
            values.update(zip(group, run(*self.call(tuple(group))), strict=False))
        return values


def record(name: str, *operands: Any, detail: Any = None) -> Proxy:
    """Add a step. At least one operand is a proxy."""
    for operand in operands:
        if type(operand) is Proxy:
            owner = operand.owner
            trace = owner() or operand.owning_trace
            break
    else:
        refuse(f"{name} with a tensor in this place")
    if trace.grad_mode is not torch.is_grad_enabled():
        refuse(f"{name} inside torch.no_grad or a custom autograd.Function: use detach()")
    positions = []
    for each in operands:
        positions.append(each.position if type(each) is Proxy and each.owner is owner else trace.lift(each, name))
    widened = name in WIDENED_BY_AUTOCAST and is_autocast(trace)
    trace.history = history = with_step(trace.history, name, detail, widened, *positions)
    return trace.proxy(history.last)


def binary(name: str) -> Callable[[Any, Any], Proxy]:
    """`record` for arithmetic and comparisons, which most steps are, without its loops."""

    def spelling(input: Any, other: Any) -> Proxy:
        trace = input.owner() if type(input) is Proxy else None
        if trace is None or trace.grad_mode is not torch.is_grad_enabled():
            return record(name, input, other)
        if type(other) in NUMBER_KINDS:
            trace.history = history = with_step_on_number(trace.history, name, input.position, type(other))  # type: ignore[arg-type]
            trace.numbers.append(other)
        else:
            second = other.position if type(other) is Proxy and other.owner is input.owner else trace.lift(other, name)
            trace.history = history = with_step(trace.history, name, None, False, input.position, second)
        return trace.proxy(history.last)

    return spelling


def is_autocast(trace: Trace) -> bool:
    return torch.is_autocast_enabled("cuda") and any(tensor.is_cuda for tensor in trace.sources.values())


def reshaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """A parameter in another shape. Only a real tensor can take one, so a proxy is evaluated first."""
    if isinstance(tensor, Proxy):
        trace = tensor.owning_trace
        return trace.argument(trace.evaluate([tensor.position])[tensor.position].reshape(shape))
    return tensor.reshape(shape)
