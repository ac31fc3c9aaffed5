"""The callables that `nv.fuse` returns."""

import functools
import inspect
import pkgutil
import threading
import types
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar, overload

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from .._dispatch.run import run
from .._internals import children, is_jit_tracing
from . import spellings  # noqa: F401 (it fills the table that proxies look up)
from .printing import describe
from .trace import Proxy, Refusal, Trace

P = ParamSpec("P")
R = TypeVar("R")


class _Thread(threading.local):
    is_tracing = False


_thread = _Thread()


def _mapped(function: Callable[[Tensor], Any], value: Any) -> Any:
    """`function` applied to the tensors in nested tuples, lists and dicts."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*[_mapped(function, item) for item in value])
    if type(value) in (tuple, list):
        return type(value)([_mapped(function, item) for item in value])
    return {key: _mapped(function, item) for key, item in value.items()} if type(value) is dict else value


def _traced(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Trace, Any]:
    trace, before, _thread.is_tracing = Trace(), _thread.is_tracing, True
    try:
        proxies = [trace.argument(arg) if type(arg) is Tensor else _mapped(trace.argument, arg) for arg in args]
        return trace, function(*proxies, **(kwargs and _mapped(trace.argument, kwargs)))
    except Refusal as refusal:
        raise TypeError(*refusal.args).with_traceback(refusal.__traceback__) from None
    finally:
        _thread.is_tracing = before


def _positions(trace: Trace, returned: Any) -> list[int]:
    found: list[Tensor] = []
    _mapped(found.append, returned)
    return [each.position for each in found if isinstance(each, Proxy) and each.owning_trace is trace]


def call_fused(function: Callable[..., R], args: tuple[Any, ...], kwargs: dict[str, Any]) -> R:
    # Compilers and tracers see ordinary operators, and an outer fused function records the steps as its own.
    if is_compiling() or is_jit_tracing() or _thread.is_tracing:
        return function(*args, **kwargs)
    trace, returned = _traced(function, args, kwargs)
    if type(returned) is Proxy and returned.owner is trace.owner and returned.position not in trace.sources:
        return run(*trace.call((returned.position,)))[0]  # type: ignore[return-value]
    values = trace.evaluate(_positions(trace, returned))
    return _mapped(lambda t: values[t.position] if isinstance(t, Proxy) and t.owning_trace is trace else t, returned)


def expression_of(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    with torch.random.fork_rng(devices=[a.device for a in args if isinstance(a, Tensor) and a.is_cuda]):
        trace, returned = _traced(function, args, kwargs)
    names = {id(value): name for name, value in inspect.signature(function).bind(*args, **kwargs).arguments.items()}
    program, tensors, numbers = trace.call(tuple(_positions(trace, returned)))
    return describe(program, [names.get(id(tensor), f"input{i}") for i, tensor in enumerate(tensors)], numbers)


class FusedFunction(Generic[P, R]):
    """What `nv.fuse` makes of a function."""

    __qualname__: str

    def __init__(self, function: Callable[P, R]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return call_fused(self._function, args, kwargs)

    def expression(self, *args: P.args, **kwargs: P.kwargs) -> str:
        """What a call with these arguments fuses, as text. No kernel runs."""
        return expression_of(self._function, args, kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"fuse({getattr(self, '__qualname__', self._function)})"

    def __reduce__(self) -> Any:
        # As a decorator it has taken the function's name, and is then pickled by that name as the function would be.
        try:
            has_the_name = pkgutil.resolve_name(f"{self.__module__}:{self.__qualname__}") is self
        except (AttributeError, ImportError, ValueError):
            has_the_name = False
        return self.__qualname__ if has_the_name else (fuse, (self._function,))


class FusedSequential(nn.Sequential):
    """What `nv.fuse` makes of a module. It shares the children, so a Sequential's `state_dict` keys stay."""

    def _steps(self, input: Tensor, *others: Any, **named: Any) -> Any:
        if any(getattr(module, "inplace", False) for module in self.modules()):
            input = input.clone()  # it costs nothing once fused, and leaves the caller's tensor alone
        for module in self:
            input, others, named = module(input, *others, **named), (), {}
        return input

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return call_fused(self._steps, args, kwargs)

    def expression(self, *args: Any, **kwargs: Any) -> str:
        """What a call with these arguments fuses, as text. No kernel runs."""
        return expression_of(self._steps, args, kwargs)


@overload
def fuse(function: nn.Module) -> FusedSequential: ...  # type: ignore[overload-overlap]
@overload
def fuse(function: Callable[P, R]) -> FusedFunction[P, R]: ...
def fuse(function: Any) -> Any:
    """Make an elementwise function or module run as one kernel forward and one backward.

    >>> @nv.fuse
    ... def gated(x, bias, up):
    ...     return F.relu(x + bias) * up
    >>> x, bias, up = torch.tensor([[-3.0, 1.0]]), torch.tensor([1.0, 2.0]), torch.tensor([[5.0, 5.0]])
    >>> gated(x, bias, up)
    tensor([[ 0., 15.]])
    >>> print(gated.expression(x, bias, up))
    relu(x + bias) * up
    """
    if isinstance(function, nn.Module):
        is_chain = type(function) in (nn.Sequential, FusedSequential)
        fused = FusedSequential(OrderedDict(children(function))) if is_chain else FusedSequential(function)
        fused.training = function.training
        return fused
    if not callable(function):
        raise TypeError(f"fuse: expected a function or a module, not {type(function).__name__}")
    return FusedFunction(function)
