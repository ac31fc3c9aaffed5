"""One call of a fused function: its body runs on proxies, and the values that it returns are computed."""

import copy
import dataclasses
import gc
import inspect
import threading
import types
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._compat import PLAIN_TYPES, is_jit_tracing
from .._ir.program import Rounding, program_of
from .._ir.value import Refusal, Value, leaf, refuse
from .._ops.reshaping import PENDING, view_in
from .._runtime.run import run
from .evaluate import evaluate
from .printing import describe
from .proxy import Proxy, proxy_of
from .trace import Trace

R = TypeVar("R")


class _Thread(threading.local):
    rounding: Rounding | None = None  # of the fused function whose body is running


_thread = _Thread()


def _mapped(function: Callable[[Any], Any], value: Any, leaves: type = Tensor) -> Any:
    """`function` applied to the leaves of nested tuples, lists and dicts."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*[_mapped(function, item, leaves) for item in value])
    if type(value) in (tuple, list):
        return type(value)([_mapped(function, item, leaves) for item in value])
    if type(value) is dict:
        return {key: _mapped(function, item, leaves) for key, item in value.items()}
    return function(value) if isinstance(value, leaves) else value


def _holds_proxy(value: Any) -> bool:
    found = [value]
    for _ in range(4):
        opaque = (Tensor, type, types.ModuleType, types.FunctionType, torch.nn.Module)
        found = gc.get_referents(*[each for each in found if not isinstance(each, opaque)])
        if Proxy in map(type, found):
            return True
    return False


def _in_results(function: Callable[[Tensor], Any], returned: Any) -> Any:
    """The same, also in dataclasses, namespaces and other kinds of dict. As arguments, those are not copied."""

    def visit(value: Any) -> Any:
        if isinstance(value, Tensor):
            return function(value)
        if isinstance(value, dict):
            value = copy.copy(value)
            for key, item in list(value.items()):
                value[key] = _in_results(function, item)
        elif isinstance(value, types.SimpleNamespace):
            value = type(value)(**_in_results(function, vars(value)))
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = copy.copy(value)
            for field in dataclasses.fields(value):
                object.__setattr__(value, field.name, _in_results(function, getattr(value, field.name)))
        elif _holds_proxy(value):
            refuse(f"a result inside a {type(value).__name__}", "return a tuple, a list, a dict or a dataclass")
        return value

    return _mapped(visit, returned, object)


def _refuse_other_call() -> NoReturn:
    refuse("a value from another call of a fused function", "return it from that call")


def _argument(trace: Trace, known: dict[int, Proxy], tensor: Tensor) -> Proxy:
    if (proxy := known.get(id(tensor))) is None:
        if type(tensor) is Proxy:
            _refuse_other_call()
        proxy = known[id(tensor)] = proxy_of(leaf(tensor), trace)
        trace.add_argument(tensor)
    return proxy


def _collect(trace: Trace, values: list[Value], tensor: Tensor) -> Tensor:
    if type(tensor) is Proxy:
        values.append(tensor.value if tensor.owner is trace else _refuse_other_call())
    return tensor


def _traced(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], rounding: Rounding
) -> tuple[Any, list[Value], Rounding]:
    """What the body returns, the values in that, and how to round them."""
    trace, before, _thread.rounding = Trace(), _thread.rounding, rounding
    known: dict[int, Proxy] = {}
    values: list[Value] = []
    try:
        proxies = []
        for arg in args:
            is_plain = type(arg) in PLAIN_TYPES
            proxies.append(_argument(trace, known, arg) if is_plain else _mapped(partial(_argument, trace, known), arg))
        if kwargs:
            returned = function(*proxies, **_mapped(partial(_argument, trace, known), kwargs))
        else:
            returned = function(*proxies)
        trace.check_unwritten()
        if type(returned) is Proxy:
            _collect(trace, values, returned)
        else:
            _in_results(partial(_collect, trace, values), returned)
        return returned, values, _thread.rounding
    except Refusal as refusal:
        raise TypeError(*refusal.args).with_traceback(refusal.__traceback__) from None
    finally:
        _thread.rounding = before
        trace.close()


def call_fused(function: Callable[..., R], args: tuple[Any, ...], kwargs: dict[str, Any], rounding: Rounding) -> R:
    if is_compiling() or is_jit_tracing():  # they see ordinary operators
        return function(*args, **kwargs)
    if _thread.rounding:  # an outer fused function records the steps as its own, and rounds them if either asks for it
        if rounding == "torch":
            _thread.rounding = rounding
        return function(*args, **kwargs)
    returned, values, rounding = _traced(function, args, kwargs, rounding)
    if type(returned) is Proxy and values[0].tensor is None and not view_in(values[0]):
        return run(*program_of(values, rounding))[0]  # type: ignore[return-value]
    tensors = dict(zip(values, evaluate(values, rounding), strict=True))
    return _in_results(lambda tensor: tensors[tensor.value] if type(tensor) is Proxy else tensor, returned)


def expression_of(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    with torch.random.fork_rng(devices=[a.device for a in args if isinstance(a, Tensor) and a.is_cuda]):
        _, values, _ = _traced(function, args, kwargs, "once")
    for i in range(len(values)):
        while values[i].op is PENDING:
            values[i] = values[i].operands[0]
    names = {id(value): name for name, value in inspect.signature(function).bind(*args, **kwargs).arguments.items()}
    program, tensors, numbers = program_of(values)
    return describe(program, [names.get(id(tensor), f"input{i}") for i, tensor in enumerate(tensors)], numbers)
