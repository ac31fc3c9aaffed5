"""Proxies, and the recording that they write to."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._backends.strides import Shape, broadcast
from .._dispatch.destination import check_cast
from .._dispatch.run import run
from .._internals import as_subclass
from .._program.dtypes import HALVES, NUMBER_KINDS, TENSOR_KINDS, Kind, check_tensor
from .._program.program import Program, extract
from .._program.steps import WIDENED_BY_AUTOCAST, result_kind

MAX_STEPS = 256
_NOTHING = torch.empty(0, device="meta")
_NUMBER_STEPS = {number_type: ("number", (), kind, None) for number_type, kind in NUMBER_KINDS.items()}

# What each torch function or Tensor method does to proxies. The module `spellings` fills it.
SPELLINGS: dict[Callable[..., Any], Callable[..., Any]] = {}


class Proxy(Tensor):
    """Stands for a tensor inside a fused function. It is a Tensor, so `isinstance` and torch's dispatch treat it so."""

    __slots__ = ("position", "trace")
    trace: Trace
    position: int

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        spelling = SPELLINGS.get(func)
        if spelling is None or (kwargs and kwargs.get("out") is not None):
            name = getattr(func, "__name__", str(func))
            name = func.__self__.__name__ if name in ("__get__", "__set__") else name
            refuse(f"{name} with out=" if spelling else _EXPLAINED.get(name, name))
        return spelling(*args, **kwargs) if kwargs else spelling(*args)

    @property
    def kind(self) -> Kind:
        return self.trace.steps[self.position][2]

    @property
    def source(self) -> Tensor | None:
        """The tensor that this proxy stands for, unless it is an intermediate."""
        return self.trace.sources.get(self.position)

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.kind.dtype

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return torch.Size(self.trace.shape_of(self.position))

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return max(self.trace.sources_of(self.position), key=lambda tensor: not tensor.is_cpu).device

    @property
    def requires_grad(self) -> bool:  # type: ignore[override]
        sources = self.trace.sources_of(self.position)
        return self.is_floating_point() and any(tensor.requires_grad for tensor in sources)

    def is_floating_point(self) -> bool:
        return self.kind.dtype.is_floating_point

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a {self.dtype} tensor of shape {tuple(self.shape)} inside a fused function>"

    def overwrite(self: Tensor, value: Tensor, name: str) -> Tensor:
        """An in-place operation: from now on this proxy stands for `value`, in the type that it had."""
        if not isinstance(self, Proxy) or self.source is not None:
            refuse(f"in-place {name} on an input: only an intermediate may be changed")
        assert isinstance(value, Proxy)
        if value.kind.dtype != self.kind.dtype:
            check_cast(name, "its first operand", value.kind.dtype, self)
            value = record("retype", value, detail=self.kind.dtype)
        self.position = value.position
        return self


SPELLINGS |= {
    Tensor.layout.__get__: lambda proxy: torch.strided,  # type: ignore[attr-defined]
    Tensor.is_nested.__get__: lambda proxy: False,  # type: ignore[attr-defined]
    Tensor.is_cuda.__get__: lambda proxy: proxy.device.type == "cuda",  # type: ignore[attr-defined]
    Tensor.ndim.__get__: lambda proxy: len(proxy.shape),  # type: ignore[attr-defined]
    Tensor.dim: lambda proxy: len(proxy.shape),
    Tensor.size: lambda proxy, dim=None: proxy.shape if dim is None else proxy.shape[dim],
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


class Trace:
    """The steps of one call of a fused function, as plain tuples, with the tensors and numbers that they read."""

    __slots__ = ("default", "grad_mode", "numbers", "operations", "positions", "sources", "steps")

    def __init__(self) -> None:
        self.steps: list[Any] = []
        self.sources: dict[int, Tensor] = {}  # by position
        self.positions: dict[int, int] = {}  # by the tensor's id
        self.numbers: list[Any] = []
        self.operations = 0
        self.default = torch.get_default_dtype()
        self.grad_mode: bool | None = torch.is_grad_enabled()  # None once the call has returned

    def proxy(self, position: int) -> Proxy:
        proxy: Proxy = as_subclass(Proxy, _NOTHING)  # type: ignore[arg-type,assignment]
        proxy.trace, proxy.position = self, position
        return proxy

    def argument(self, tensor: Tensor) -> Proxy:
        return self.proxy(self.lift(tensor, "fuse"))

    def lift(self, value: Any, operation: str) -> int:
        """The position of an operand that is not one of this trace's proxies."""
        position = len(self.steps)
        if type(value) in _NUMBER_STEPS:
            self.steps.append(_NUMBER_STEPS[type(value)])
            self.numbers.append(value)
        elif type(value) is Proxy:
            refuse(f"{operation} of a value from another call of a fused function")
        elif isinstance(value, Tensor):
            if id(value) in self.positions:
                return self.positions[id(value)]
            check_tensor(operation, "an operand", value)
            self.steps.append(("tensor", (), TENSOR_KINDS[value.dtype][value.dim() > 0], None))
            self.sources[position], self.positions[id(value)] = value, position
        elif isinstance(value, numbers.Real | torch.SymInt | torch.SymFloat):
            return self.lift(
                int(value) if isinstance(value, numbers.Integral | torch.SymInt) else float(value), operation
            )
        else:
            raise TypeError(f"{operation}: an operand must be a tensor or a real number, not {type(value).__name__}")
        return position

    def sources_of(self, position: int) -> list[Tensor]:
        _, slots, _ = extract(tuple(self.steps[: position + 1]), (position,))
        tensors = list(self.sources.values())
        return [tensors[slot] for slot in slots]

    def shape_of(self, position: int) -> Shape:
        return broadcast(tensor.shape for tensor in self.sources_of(position))

    def call(self, results: tuple[int, ...]) -> tuple[Program, list[Tensor], list[Any]]:
        program, tensor_slots, number_slots = extract(tuple(self.steps), results)
        tensors, numbers = list(self.sources.values()), self.numbers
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
            trace = operand.trace
            break
    else:
        refuse(f"{name} with a tensor in this place")
    if trace.grad_mode is not torch.is_grad_enabled():
        if trace.grad_mode is None:
            refuse(f"{name} of an intermediate that was kept after its fused function returned")
        refuse(f"{name} inside torch.no_grad or a custom autograd.Function: use detach()")
    trace.operations += 1
    if trace.operations > MAX_STEPS:
        raise ValueError(f"fuse: the function has more than {MAX_STEPS} steps, which is the limit; split it")
    steps = trace.steps
    positions = tuple([o.position if type(o) is Proxy and o.trace is trace else trace.lift(o, name) for o in operands])
    kind = result_kind(name, tuple([steps[position][2] for position in positions]), detail, trace.default)
    if name in WIDENED_BY_AUTOCAST and kind.dtype in HALVES and _is_autocast(trace):
        kind = Kind(torch.float32, kind.weight)
    steps.append((name, positions, kind, detail))
    return trace.proxy(len(steps) - 1)


def _is_autocast(trace: Trace) -> bool:
    return torch.is_autocast_enabled("cuda") and any(tensor.is_cuda for tensor in trace.sources.values())


def reshaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """A parameter in another shape. Only a real tensor can take one, so a proxy is evaluated first."""
    if isinstance(tensor, Proxy):
        return tensor.trace.argument(tensor.trace.evaluate([tensor.position])[tensor.position].reshape(shape))
    return tensor.reshape(shape)
