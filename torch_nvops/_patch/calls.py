"""The helpers that rewritten code calls. Each defers a step, enters another function, or lets Python go on as ever.

Before code that we cannot see runs, everything pending is computed. Code that is known to write nothing and to change
no mode is *pure*: only its own arguments are.
"""

import builtins
import inspect
import math
import operator
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._compat import PLAIN_TYPES, has_hooks, is_in_backward, native_functions
from .._ops.random import draw_seed, record_dropout
from .._ops.spelling import SPELLINGS, Spelling
from .pending import NOT_DEFERRED, Bundle, Pending, as_operand, before_write, defer, flush, real, thread
from .report import EXCLUDED, STATE, Notes, notes_of
from .rewrite import METADATA, rewrite
from .source import NotRewritable

MODULE_CALL = nn.Module.__call__
_SEQUENCES = {tuple, list, dict, OrderedDict, set, frozenset, str, range, torch.Size}
_SEQUENCES |= {type(view) for each in ({}, OrderedDict()) for view in (each.keys(), each.values(), each.items())}
# Operators, indexing and iteration on these run no code of the user's.
_INERT = {*_SEQUENCES, *PLAIN_TYPES, int, float, bool, type(None), torch.dtype, torch.device}
_INERT |= {nn.ModuleList, nn.ModuleDict, nn.Sequential, nn.ParameterList, nn.ParameterDict}
_TENSORS = {Pending, *PLAIN_TYPES}
_ANSWERED = METADATA | {"is_cuda", "is_cpu", "is_floating_point", "is_nested", "is_sparse", "layout", "element_size"}


def real_items(values: tuple[Any, ...]) -> Any:
    return tuple(map(real, values)) if Pending in map(type, values) else values


def real_values(values: dict[str, Any]) -> dict[str, Any]:
    return {k: real(v) for k, v in values.items()} if Pending in map(type, values.values()) else values


def flushed(value: Any) -> Any:
    flush()
    return value


def written(value: Any) -> Any:
    if type(value) not in _SEQUENCES:
        before_write(value)
    return value


def _opaque(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = real_items(args), real_values(kwargs)
    before_write((args, kwargs))
    return function(*args, **kwargs)


def _writing(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = real_items(args), real_values(kwargs)
    before_write(kwargs.get("out", args[:1] or kwargs))
    return function(*args, **kwargs)


def _pure(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not kwargs:
        return function(*map(real, args))
    if "out" in kwargs or kwargs.get("inplace"):
        return _writing(function, *args, **kwargs)
    return function(*real_items(args), **real_values(kwargs))


def _builtin(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """It is pure unless it is given a generator or a key to run."""
    for each in args:
        if kwargs or (type(each) not in _INERT and (type(each) is Pending or isinstance(each, Iterator))):
            return (_pure if type(each) is Pending and not kwargs else _opaque)(function, *args, **kwargs)
    return function(*args, **real_values(kwargs)) if kwargs else function(*args)


def _isinstance(value: Any, classes: Any) -> bool:
    if type(value) is Pending:
        node = value.node
        value = node.result if node.result is not None else node.step.form.sample if node.step else node.items
    return isinstance(value, real(classes))


def _spelled(function: Any, spelling: Spelling, /, *args: Any, **kwargs: Any) -> Any:
    if (result := defer(function, spelling, args, kwargs)) is not NOT_DEFERRED:
        return result
    return (_writing if spelling.overwrites(args, kwargs) else _pure)(function, *args, **kwargs)


def _view(function: Any, spelling: Spelling, /, *args: Any, **kwargs: Any) -> Any:
    if args and type(args[0]) is Pending and (result := defer(function, spelling, args, kwargs)) is not NOT_DEFERRED:
        return result
    return function(*map(real, args), **real_values(kwargs)) if kwargs else function(*map(real, args))


_SEEDED = Spelling("dropout", lambda input, seed, p, inplace: record_dropout(input, p, True, seed=seed), inplace_at=3)


def _dropout(input: Any, p: Any = 0.5, training: Any = True, inplace: Any = False) -> Any:
    """The seed is drawn now, so that the draws keep their order however the run is cut."""
    is_tensor = type(input) in _TENSORS and _isinstance(input, Tensor)
    if is_tensor and type(p) in (int, float) and 0 <= p <= 1 and type(training) is bool:
        if not (training and p):
            return input
        seed = draw_seed(attribute(input, "device"))
        if (result := defer(_dropout, _SEEDED, (input, seed, p, bool(inplace)))) is not NOT_DEFERRED:
            return result
    return (_writing if inplace else _pure)(F.dropout, input, p, training, inplace)


def _operator(name: str, in_place: bool = False) -> Callable[[Any, Any], Any]:
    function = getattr(operator, f"__{'i' * in_place}{name}__")
    spelling = SPELLINGS.get(getattr(Tensor, f"__{'i' * in_place}{name}__", None))  # type: ignore[arg-type]

    def helper(a: Any, b: Any) -> Any:
        if type(a) in _TENSORS or type(b) in _TENSORS:
            if in_place and not _isinstance(a, Tensor) and type(a) in (int, float):
                return HELPERS[_OPERATORS[name]](a, b)
            if spelling and (result := defer(function, spelling, (a, b))) is not NOT_DEFERRED:
                return result
            a, b = real(a), real(b)
        if type(a) not in _INERT or type(b) not in _INERT or (in_place and type(a) in _TENSORS):
            before_write(a if in_place else None)
        return function(a, b)

    return helper


def _unary(name: str) -> Callable[[Any], Any]:
    function, spelling = getattr(operator, name), SPELLINGS[getattr(Tensor, name)]

    def helper(a: Any) -> Any:
        result = defer(function, spelling, (a,)) if type(a) in _TENSORS else NOT_DEFERRED
        return function(real(a)) if result is NOT_DEFERRED else result

    return helper


def bundled(items: Any) -> Any:
    return Pending(Bundle(items)) if Pending in map(type, items) else items


def _flushing(items: Any) -> Iterator[Any]:
    for each in items:
        yield each
        flush()


def iterated(items: Any) -> Any:
    """A generator's own code runs at every turn of a loop."""
    return items if type(items) in _INERT or not hasattr(items, "__iter__") else _flushing(flushed(items))


def unpacked(value: Any) -> Any:
    if type(value) is Pending and value.node.step is None and value.node.result is None:
        return value.node.items
    return value if type(value) is tuple else iterated(real(value))


_GETITEM = SPELLINGS[Tensor.__getitem__]


def item(owner: Any, index: Any) -> Any:
    kind = type(owner)
    if kind is Pending and owner.node.step is None:
        return unpacked(owner)[index] if type(index) is int else real(owner)[index]
    if kind is Pending or (kind is Tensor and type(index) is tuple and index and type(index[-1]) is slice):
        result = defer(operator.getitem, _GETITEM, (owner, index))
        return real(owner)[index] if result is NOT_DEFERRED else result
    return (owner if kind in _INERT else flushed(owner))[index]


@lru_cache(maxsize=1024)
def _properties(cls: type) -> frozenset[str]:
    return frozenset(name for base in cls.__mro__ for name, each in vars(base).items() if type(each) is property)


def attribute(owner: Any, name: str) -> Any:
    """A property is a call, and is entered like one."""
    kind = type(owner)
    if kind is Pending:
        node = owner.node
        return getattr(
            node.step.form.sample if node.result is None and node.step and name in _ANSWERED else real(owner), name
        )
    if kind in _INERT or name not in _properties(kind):
        return getattr(owner, name)
    getter = getattr(getattr(kind, name, None), "fget", None)
    if getter is None or kind.__getattribute__ is not object.__getattribute__:
        return getattr(flushed(owner), name)
    try:
        return real(callee(getter)(owner))
    except AttributeError:
        if not hasattr(kind, "__getattr__"):
            raise
    return kind.__getattr__(owner, name)


def method(owner: Any, name: str) -> Any:
    kind = type(owner)
    if kind is Pending and owner.node.step and name in _ANSWERED:
        return partial(_pure, attribute(owner, name))
    is_tensor = kind is Tensor or kind is nn.Parameter or (kind is Pending and owner.node.step)
    if is_tensor and (handler := _handlers().get(getattr(Tensor, name, None))):
        return MethodType(handler, owner)
    return callee(attribute(owner, name))


@lru_cache(maxsize=1)
def _handlers() -> dict[Any, Any]:
    """What to call in the place of the functions that we know."""
    pure = (
        "abs all any bool callable dict enumerate float getattr hasattr int iter len list max min range reversed round"
    )
    python = [getattr(builtins, name) for name in f"{pure} set slice str tuple type zip".split()]
    handlers: dict[Any, Any] = {
        each: partial(_builtin, each) for each in (*python, *filter(callable, vars(math).values()))
    }
    hidden_writes = "batch_norm", "instance_norm", "fake_quant", "rrelu", "backward", "record_stream"
    for each in native_functions():
        if not each.__name__.startswith("_") and not any(word in each.__name__ for word in hidden_writes):
            handlers[each] = partial(_writing if each.__name__.endswith("_") else _pure, each)
    questions = torch.is_grad_enabled, torch.is_autocast_enabled, torch.finfo, torch.iinfo, torch.Size, torch.device
    questions += torch.jit.is_tracing, torch.jit.is_scripting, torch.compiler.is_compiling, torch.einsum
    questions += F.has_torch_function, F.has_torch_function_unary, F.has_torch_function_variadic
    handlers |= {each: partial(_pure, each) for each in questions}
    for function, spelling in SPELLINGS.items():
        if spelling.name in _ANSWERED or spelling.name in _LEFT_TO_TORCH:
            handlers[function] = partial(_pure, function)
        else:
            is_view = spelling.aliases and spelling.name not in ("chunk", "split")
            handlers[function] = partial(_view if is_view else _spelled, function, spelling)
    handlers |= {each: partial(_opaque, each) for each, spelling in SPELLINGS.items() if "dropout" in spelling.name}
    return handlers | {
        F.dropout: _dropout,
        isinstance: _isinstance,
        torch.is_tensor: lambda obj: _isinstance(obj, Tensor),
    }


# Noise keeps torch's own stream. What the others give depends on strides, which a pending value does not have.
_LEFT_TO_TORCH = {"rand_like", "randn_like", "contiguous", "zeros_like", "ones_like", "full_like"}
_NOT_ENTERED = {*sys.stdlib_module_names, "torch", "torch_nvops", "triton", "numpy"}
_ENTERED = "torch.nn.modules.", "torch.nn.functional", "torch.utils._contextlib", "torch_nvops.nn"
_codes: dict[int, CodeType | str | None] = {}  # by the id of the original: the rewritten code, or why there is none


def _rewritten(function: FunctionType) -> CodeType | str | None:
    code, place = function.__code__, str(function.__globals__.get("__name__"))
    result: CodeType | str | None = None
    if place.partition(".")[0] not in _NOT_ENTERED or (place.startswith(_ENTERED) and place != nn.Module.__module__):
        try:
            result = rewrite(code, function.__globals__, HELPERS)
        except (NotRewritable, RecursionError, SyntaxError) as error:  # Python limits how deeply blocks may nest
            result = f"{code.co_qualname} runs as it is: {error}"
    _codes[id(code)] = result
    weakref.finalize(code, _codes.pop, id(code), None)
    return result


def _entered(function: FunctionType, notes: Notes | None = None) -> Any:
    """Made anew for each call, so that it follows the function's code, defaults and closure."""
    code = _codes[key] if (key := id(function.__code__)) in _codes else _rewritten(function)
    if type(code) is not CodeType:
        if code:
            (notes or thread.notes).leave(code)
        return partial(_opaque, function)
    entered = FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    entered.__kwdefaults__ = function.__kwdefaults__
    return entered


def forward_of(module: nn.Module, notes: Notes | None, forward: Any) -> Any:
    """The module's `forward`, rewritten. `forward` is the one that is set on the instance, if any."""
    if notes:
        notes.was_called = True
    if forward is None and type(function := type(module).forward) is FunctionType:
        return MethodType(_entered(function, notes), module)
    return callee(module.forward if forward is None else forward)


def _module_call(module: nn.Module) -> Any:
    """A module is entered if it is patched or has no children, and if calling it would only call its `forward`."""
    notes = module.__dict__.get(STATE)
    if type(notes) is not Notes and (notes is EXCLUDED or (not (notes := notes_of(module)) and [*module.children()])):
        return partial(_opaque, MODULE_CALL, module)
    is_hooked = has_hooks(module)
    if notes and is_hooked != notes.was_hooked:
        if (
            is_in_backward()
        ):  # a checkpoint must repeat the runs of its forward, though the hooks have since been removed
            is_hooked = True
        else:
            notes.was_hooked = is_hooked
    if is_hooked:
        return partial(_opaque, MODULE_CALL, module)
    forward = module.__dict__.get("forward")
    return forward_of(module, notes, forward.inner if isinstance(forward, Entry) else forward)


class Entry:
    """A patched module's `forward`, as `install` sets it on the instance. Rewritten code goes past it."""

    inner: Any
    __self__: Any


def callee(function: Any) -> Any:
    """What to call in its place, with arguments that may be pending."""
    kind = type(function)
    if kind is FunctionType:
        return _handlers().get(function) or _entered(function)
    if kind is MethodType:
        owner = function.__self__
        if function.__func__ is MODULE_CALL:
            return _module_call(owner)
        is_excluded = isinstance(owner, nn.Module) and owner.__dict__.get(STATE) is EXCLUDED
        return partial(_opaque, function) if is_excluded else MethodType(callee(function.__func__), owner)
    if kind is BuiltinFunctionType or kind is type or inspect.ismethoddescriptor(function):
        if type(getattr(function, "__self__", None)) in _SEQUENCES:
            return partial(_builtin, function)
        return _handlers().get(function) or partial(_opaque, function)
    if kind is partial:
        return partial(callee(function.func), *function.args, **function.keywords)
    if (call := kind.__call__) is MODULE_CALL:
        return _module_call(function)
    if isinstance(function, Entry) and (notes := notes_of(function.__self__)):
        return forward_of(function.__self__, notes, function.inner)
    if type(inspect.getattr_static(kind, "__call__", None)) is FunctionType:
        return callee(MethodType(call, function))
    return partial(_opaque, function)


def enter(owner: Any) -> Notes:
    caller = thread.notes
    if isinstance(owner, nn.Module) and type(notes := owner.__dict__.get(STATE)) is Notes:
        thread.notes = notes
    return caller


def leave(caller: Notes) -> None:
    thread.notes = caller


# By Python's names for them, the names of their nodes in a syntax tree.
_OPERATORS = {"add": "Add", "sub": "Sub", "mul": "Mult", "truediv": "Div", "pow": "Pow", "mod": "Mod"}
_OPERATORS |= {"floordiv": "FloorDiv", "matmul": "MatMult", "lshift": "LShift", "rshift": "RShift"}
_OPERATORS |= {"and": "BitAnd", "or": "BitOr", "xor": "BitXor"}
_COMPARISONS = {"lt": "Lt", "le": "LtE", "gt": "Gt", "ge": "GtE", "eq": "Eq", "ne": "NotEq"}
HELPERS: dict[str, Any] = {
    **{node: _operator(name) for name, node in (_OPERATORS | _COMPARISONS).items()},
    **{f"i{node}": _operator(name, in_place=True) for name, node in _OPERATORS.items()},
    "USub": _unary("__neg__"),
    "Invert": _unary("__invert__"),
    **{each.__name__: each for each in (type, slice, NameError, Pending, real, real_items, real_values, as_operand)},
    **{each.__name__: each for each in (callee, method, attribute, item, bundled, unpacked, iterated)},
    **{each.__name__: each for each in (flushed, written, enter, leave)},
}
