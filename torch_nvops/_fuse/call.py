"""One call of a fused function: its body runs on proxies, and the values that it returns are computed."""

import copy
import dataclasses
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._compat import PLAIN_TYPES, is_jit_tracing, tree_map, tree_map_only
from .._ir.program import Rounding, program_of
from .._ir.value import Refusal, refuse
from .._ops.reshaping import PENDING
from .printing import describe
from .proxy import Proxy
from .results import compute
from .trace import Trace, thread

R = TypeVar("R")
_SCALARS = frozenset((bool, int, float, str, types.NoneType))
_DEEPEST_HIDING_PLACE = 4


def _holds_proxy(value: object, depth: int = _DEEPEST_HIDING_PLACE) -> bool:
    """Whether an object that we cannot rebuild has a proxy among its attributes or items."""
    if isinstance(value, Tensor | type | types.ModuleType | types.FunctionType | torch.nn.Module) or not depth:
        return type(value) is Proxy
    if isinstance(value, Iterator):  # it would run after the function has returned
        return True
    slots = [name for base in type(value).__mro__ for name in vars(base).get("__slots__", ())]
    inside = [*getattr(value, "__dict__", {}).values(), *(getattr(value, name, None) for name in slots)]
    if isinstance(value, dict):
        inside += value.values()
    elif isinstance(value, tuple | list | set | frozenset):
        inside += value
    return any(_holds_proxy(each, depth - 1) for each in inside)


def _map_results(function: Callable[[Proxy], Any], returned: Any) -> Any:
    """Replaces the proxies in a pytree, and also in dataclasses, namespaces and other kinds of dict."""

    def visit(value: Any) -> Any:
        if isinstance(value, Tensor):
            return function(value) if type(value) is Proxy else value
        if isinstance(value, dict):
            value = copy.copy(value)
            for key, item in list(value.items()):
                value[key] = _map_results(function, item)
        elif isinstance(value, types.SimpleNamespace):
            value = type(value)(**_map_results(function, vars(value)))
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = copy.copy(value)
            for field in dataclasses.fields(value):
                object.__setattr__(value, field.name, _map_results(function, getattr(value, field.name)))
        elif _holds_proxy(value):
            refuse(f"a result inside a {type(value).__name__}", "return a tuple, a list, a dict or a dataclass")
        return value

    if type(returned) is tuple:
        return tuple([function(each) if type(each) is Proxy else _map_results(function, each) for each in returned])
    return tree_map(visit, returned)


def _as_argument(trace: Trace, value: Any) -> Any:
    if type(value) in PLAIN_TYPES:
        return trace.argument(value)
    if type(value) is tuple and _SCALARS.issuperset(map(type, value)):
        return value
    return value if type(value) in _SCALARS else tree_map_only(Tensor, trace.argument, value)


def _run_body(
    trace: Trace, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, list[Proxy]]:
    """What the body returns, and the proxies in that."""
    thread.trace = trace
    try:
        proxies = [trace.argument(each) if type(each) in PLAIN_TYPES else _as_argument(trace, each) for each in args]
        named = {name: _as_argument(trace, each) for name, each in kwargs.items()} if kwargs else kwargs
        trace.start_trail()
        returned = function(*proxies, **named)
        trace.watch.check_unwritten()
    finally:
        thread.trace = None
        trace.close()

    results: list[Proxy] = []
    if type(returned) is Proxy:
        results.append(returned)
    else:
        _map_results(lambda proxy: results.append(proxy) or proxy, returned)  # type: ignore[func-returns-value]
    for proxy in results:
        if proxy.owner is not trace:
            refuse("a value from another call of a fused function", "return it from that call")
    return returned, results


def _as_type_error(refusal: Refusal) -> TypeError:
    return TypeError(*refusal.args).with_traceback(refusal.__traceback__)


def call_fused(function: Callable[..., R], args: tuple[Any, ...], kwargs: dict[str, Any], rounding: Rounding) -> R:
    if is_compiling() or is_jit_tracing():  # they see ordinary operators
        return function(*args, **kwargs)
    outer = thread.trace
    if outer is not None:  # it records the steps as its own, and rounds them if either function asks for it
        if rounding == "torch":
            outer.rounding = rounding
        return function(*args, **kwargs)

    trace = Trace(rounding)
    try:
        returned, proxies = _run_body(trace, function, args, kwargs)
        tensors = compute(trace, proxies)
    except Refusal as refusal:
        raise _as_type_error(refusal) from None
    if type(returned) is Proxy:
        return tensors[0]  # type: ignore[return-value]
    by_proxy = dict(zip(map(id, proxies), tensors, strict=True))
    return _map_results(lambda proxy: by_proxy[id(proxy)], returned)


def expression_of(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    trace = Trace("once")
    try:
        with torch.random.fork_rng(devices=[a.device for a in args if isinstance(a, Tensor) and a.is_cuda]):
            _, proxies = _run_body(trace, function, args, kwargs)
    except Refusal as refusal:
        raise _as_type_error(refusal) from None

    values = []
    for value in map(trace.value_of, proxies):
        while value.op is PENDING:
            value = value.operands[0]
        values.append(value)
    names = {id(value): name for name, value in inspect.signature(function).bind(*args, **kwargs).arguments.items()}
    program, tensors, numbers = program_of(values)
    return describe(program, [names.get(id(tensor), f"input{i}") for i, tensor in enumerate(tensors)], numbers)
