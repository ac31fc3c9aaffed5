"""The callables that `nv.fuse` returns."""

import copy
import dataclasses
import functools
import inspect
import pkgutil
import threading
import types
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar, overload

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from .._compat import is_jit_tracing, version_of
from .._runtime.run import run
from . import spellings  # noqa: F401 (it fills the table that proxies look up)
from .printing import describe
from .trace import Proxy, Refusal, Trace, refuse

P = ParamSpec("P")
R = TypeVar("R")


class _Thread(threading.local):
    is_tracing = False


_thread = _Thread()


def _mapped(function: Callable[[Any], Any], value: Any, leaf: type = Tensor) -> Any:
    """`function` applied to the leaves of nested tuples, lists and dicts."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*[_mapped(function, item, leaf) for item in value])
    if type(value) in (tuple, list):
        return type(value)([_mapped(function, item, leaf) for item in value])
    if type(value) is dict:
        return {key: _mapped(function, item, leaf) for key, item in value.items()}
    return function(value) if isinstance(value, leaf) else value


def _in_results(function: Callable[[Tensor], Any], returned: Any) -> Any:
    """The same for tensors, also in dataclasses and in other kinds of dict. As arguments, those are not copied."""

    def visit(value: Any) -> Any:
        if isinstance(value, Tensor):
            return function(value)
        if isinstance(value, dict):
            value = copy.copy(value)
            for key, item in list(value.items()):
                value[key] = _in_results(function, item)
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = copy.copy(value)
            for field in dataclasses.fields(value):
                object.__setattr__(value, field.name, _in_results(function, getattr(value, field.name)))
        return value

    return _mapped(visit, returned, object)


def _traced(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Trace, Any]:
    trace, before, _thread.is_tracing = Trace(), _thread.is_tracing, True
    try:
        proxies = []
        for arg in args:
            proxies.append(trace.argument(arg) if type(arg) is Tensor else _mapped(trace.argument, arg))
        returned = function(*proxies, **_mapped(trace.argument, kwargs)) if kwargs else function(*proxies)
        for tensor, version in trace.outside:
            if version_of(tensor) != version:
                refuse("a write to a tensor that an earlier step reads: the steps run only when the function returns")
        return trace, returned
    except Refusal as refusal:
        raise TypeError(*refusal.args).with_traceback(refusal.__traceback__) from None
    finally:
        _thread.is_tracing = before


def _positions(trace: Trace, returned: Any) -> list[int]:
    found: list[Tensor] = []
    _in_results(lambda tensor: found.append(tensor) or tensor, returned)  # type: ignore[func-returns-value]
    return [each.position for each in found if isinstance(each, Proxy) and each.owning_trace is trace]


def call_fused(function: Callable[..., R], args: tuple[Any, ...], kwargs: dict[str, Any]) -> R:
    # Compilers and tracers see ordinary operators, and an outer fused function records the steps as its own.
    if is_compiling() or is_jit_tracing() or _thread.is_tracing:
        return function(*args, **kwargs)
    trace, returned = _traced(function, args, kwargs)
    if type(returned) is Proxy and returned.owner is trace.owner and returned.position not in trace.sources:
        return run(*trace.call((returned.position,)))[0]  # type: ignore[return-value]
    values = trace.evaluate(_positions(trace, returned))
    return _in_results(
        lambda t: values[t.position] if isinstance(t, Proxy) and t.owning_trace is trace else t, returned
    )


def expression_of(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    with torch.random.fork_rng(devices=[a.device for a in args if isinstance(a, Tensor) and a.is_cuda]):
        trace, returned = _traced(function, args, kwargs)
    names = {id(value): name for name, value in inspect.signature(function).bind(*args, **kwargs).arguments.items()}
    program, tensors, numbers = trace.call(tuple(_positions(trace, returned)))
    return describe(program, [names.get(id(tensor), f"input{i}") for i, tensor in enumerate(tensors)], numbers)


def _method(function: Any) -> Any:
    """A plain function, since that is the only kind of method that torch.compile and torch.export take."""

    @functools.wraps(function)
    def method(*args: Any, **kwargs: Any) -> Any:
        return call_fused(function, args, kwargs)

    method.expression = FusedFunction(function).expression  # type: ignore[attr-defined]
    return method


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

    def __set_name__(self, owner: type, name: str) -> None:
        if isinstance(self._function, types.FunctionType):
            setattr(owner, name, _method(self._function))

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
    """What `nv.fuse` makes of a module. It shares a Sequential's children and hooks, so `state_dict` keys stay."""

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
    if type(function) in (nn.Sequential, FusedSequential):
        fused = copy.copy(function)
        fused.__class__ = FusedSequential
        return fused
    if isinstance(function, nn.Module):
        fused = FusedSequential(function)
        fused.training = function.training
        return fused
    if not callable(function):
        raise TypeError(f"fuse: expected a function or a module, not {type(function).__name__}")
    is_method = isinstance(function, types.FunctionType) and function.__code__.co_varnames[:1] == ("self",)
    return _method(function) if is_method else FusedFunction(function)
