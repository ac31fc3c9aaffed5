"""The callables that `nv.fuse` returns."""

import copy
import functools
import pkgutil
import types
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar, overload

from torch import Tensor, nn

from .._ir.program import Rounding
from .call import call_fused, expression_of

P = ParamSpec("P")
R = TypeVar("R")


def _method(function: Any, rounding: Rounding) -> Any:
    """A plain function, since that is the only kind of method that torch.compile and torch.export take."""

    @functools.wraps(function)
    def method(*args: Any, **kwargs: Any) -> Any:
        return call_fused(function, args, kwargs, rounding)

    method.expression = FusedFunction(function, rounding).expression  # type: ignore[attr-defined]
    return method


class FusedFunction(Generic[P, R]):
    """What `nv.fuse` makes of a function."""

    __qualname__: str

    def __init__(self, function: Callable[P, R], rounding: Rounding = "once") -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._rounding = function, rounding

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return call_fused(self._function, args, kwargs, self._rounding)

    def expression(self, *args: P.args, **kwargs: P.kwargs) -> str:
        """What a call with these arguments fuses, as text. No kernel runs."""
        return expression_of(self._function, args, kwargs)

    def __set_name__(self, owner: type, name: str) -> None:
        if isinstance(self._function, types.FunctionType):
            setattr(owner, name, _method(self._function, self._rounding))

    def __repr__(self) -> str:
        return f"fuse({getattr(self, '__qualname__', self._function)})"

    def __reduce__(self) -> Any:
        # As a decorator it has taken the function's name, and is then pickled by that name as the function would be.
        try:
            has_the_name = pkgutil.resolve_name(f"{self.__module__}:{self.__qualname__}") is self
        except (AttributeError, ImportError, ValueError):
            has_the_name = False
        return (
            self.__qualname__ if has_the_name else (functools.partial(fuse, rounding=self._rounding), (self._function,))
        )


class FusedSequential(nn.Sequential):
    """What `nv.fuse` makes of a module. It shares a Sequential's children and hooks, so `state_dict` keys stay."""

    rounding: Rounding = "once"

    def _steps(self, input: Tensor, *others: Any, **named: Any) -> Any:
        if any(getattr(module, "inplace", False) for module in self.modules()):
            input = input.clone()  # it costs nothing once fused, and leaves the caller's tensor alone
        for module in self:
            input, others, named = module(input, *others, **named), (), {}
        return input

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return call_fused(self._steps, args, kwargs, self.rounding)

    def expression(self, *args: Any, **kwargs: Any) -> str:
        """What a call with these arguments fuses, as text. No kernel runs."""
        return expression_of(self._steps, args, kwargs)


@overload
def fuse(function: nn.Module, *, rounding: Rounding = "once") -> FusedSequential: ...  # type: ignore[overload-overlap]
@overload
def fuse(function: Callable[P, R], *, rounding: Rounding = "once") -> FusedFunction[P, R]: ...
@overload
def fuse(*, rounding: Rounding) -> Callable[[Callable[P, R]], FusedFunction[P, R]]: ...
def fuse(function: Any = ..., *, rounding: Rounding = "once") -> Any:
    """Make a function or module of elementwise steps and steps along rows run as one kernel forward and one backward.

    Intermediates stay in float32. With `rounding="torch"`, each is rounded to the type that torch would give it.

    >>> @nv.fuse
    ... def gated(x, bias, up):
    ...     return F.relu(x + bias) * up
    >>> x, bias, up = torch.tensor([[-3.0, 1.0]]), torch.tensor([1.0, 2.0]), torch.tensor([[5.0, 5.0]])
    >>> gated(x, bias, up)
    tensor([[ 0., 15.]])
    >>> print(gated.expression(x, bias, up))
    relu(x + bias) * up
    """
    if rounding not in ("once", "torch"):
        raise ValueError(f"fuse: rounding must be 'once' or 'torch', not {rounding!r}")
    if function is ...:
        return functools.partial(fuse, rounding=rounding)
    if isinstance(function, nn.Module):
        fused = copy.copy(function) if type(function) in (nn.Sequential, FusedSequential) else FusedSequential(function)
        fused.__class__ = FusedSequential
        vars(fused).update(training=function.training, rounding=rounding)
        return fused
    if isinstance(function, type) and issubclass(function, nn.Module):
        raise TypeError(f"fuse: function is the class {function.__name__}; pass an instance, {function.__name__}(...)")
    if not callable(function):
        raise TypeError(f"fuse: expected a function or a module, not {type(function).__name__}")
    is_method = isinstance(function, types.FunctionType) and function.__code__.co_varnames[:1] == ("self",)
    return _method(function, rounding) if is_method else FusedFunction(function, rounding)
