"""The helpers that rewritten code calls. Each defers a step, enters another function, or lets Python go on as ever.

Before code that we cannot see runs, everything pending is computed. For pure code only its own arguments are.
"""

import inspect
import itertools
import operator
import weakref
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodDescriptorType, MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._compat import PLAIN_TYPES, REGISTRIES, has_hooks, is_in_backward
from .._ops.random import draw_seed, record_dropout
from .._ops.spelling import Spelling
from .known import CONTAINERS, DEFERRABLE, INERT, ITERATING_METHODS, PURE, VIEWS, is_entered
from .pending import NOT_DEFERRED, Pending, as_operand, bundled, defer, flush, lent, look_alike, real, taken, thread
from .report import EXCLUDED, STATE, Notes, notes_of
from .rewrite import METADATA, rewrite
from .source import NotRewritable

MODULE_CALL, _MODULE_GETATTR = nn.Module.__call__, nn.Module.__getattr__
_CALLS = itertools.count(1)
_TENSORS = {Pending, *PLAIN_TYPES}
_FUNCTIONS = {FunctionType, BuiltinFunctionType, MethodDescriptorType, type}
_IS_LINEAR_INTACT = F.linear in PURE and getattr(nn.Linear.forward, "__globals__", None) is vars(nn.modules.linear)
_LINEAR = _IS_LINEAR_INTACT and (F.linear, nn.Linear.forward)  # some libraries replace these


def real_items(values: tuple[Any, ...]) -> Any:
    return tuple(map(real, values)) if Pending in map(type, values) else values


def real_values(values: dict[str, Any]) -> dict[str, Any]:
    """In place: the dictionary is a function's own `**kwargs`."""
    for name, value in values.items():
        if type(value) is Pending:
            values[name] = real(value)
    return values


def flushed(value: Any) -> Any:
    flush()
    return value


def written(value: Any) -> Any:
    if type(value) not in CONTAINERS:
        flush(value)
    return value


def _opaque(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = real_items(args), real_values(kwargs)
    flush((args, kwargs, function.__self__) if type(function) is BuiltinFunctionType else (args, kwargs))
    return function(*args, **kwargs)


def _pure(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if Pending in map(type, args):
        args = tuple(map(real, args))
    if not kwargs:
        return function(*args)
    is_writing = "out" in kwargs or kwargs.get("inplace")
    return _opaque(function, *args, **kwargs) if is_writing else function(*args, **real_values(kwargs))


def _spelled(function: Any, spelling: Spelling, /, *args: Any, **kwargs: Any) -> Any:
    is_wanted = (args and type(args[0]) is Pending) or function not in VIEWS
    if is_wanted and (result := defer(function, spelling, args, kwargs)) is not NOT_DEFERRED:
        return result
    return (_opaque if spelling.overwrites(args, kwargs) else _pure)(function, *args, **kwargs)


_SEEDED = Spelling("dropout", lambda input, seed, p, inplace: record_dropout(input, p, True, seed=seed), inplace_at=3)


def _dropout(input: Any, p: Any = 0.5, training: Any = True, inplace: Any = False) -> Any:
    """The seed is drawn now, so that the draws keep their order however the run is cut."""
    if type(like := look_alike(input)) is Tensor and type(p) in (int, float) and 0 <= p <= 1 and type(training) is bool:
        if not (training and p):
            return input
        if (result := defer(_dropout, _SEEDED, (input, draw_seed(like.device), p, inplace))) is not NOT_DEFERRED:
            return result
    return _opaque(F.dropout, input, p, training, inplace)


def _operator(name: str, in_place: bool = False) -> Callable[..., Any]:
    function = getattr(operator, method := f"__{'i' * in_place}{name}__")
    spelling = DEFERRABLE.get(getattr(Tensor, method, None))  # type: ignore[arg-type]

    def helper(*operands: Any) -> Any:
        if (first := type(operands[0])) in _TENSORS or type(operands[-1]) in _TENSORS:
            if in_place and first in (int, float):
                return HELPERS[_OPERATORS[name]](*operands)
            if spelling and (result := defer(function, spelling, operands)) is not NOT_DEFERRED:
                return result
            operands = real_items(operands)
        if not INERT.issuperset(map(type, operands)) or (in_place and first in _TENSORS):
            flush(operands[0] if in_place else None)
        return function(*operands)

    return helper


def _flushing(items: Any) -> Iterator[Any]:
    try:
        for each in items:
            yield each
            flush()
    except GeneratorExit:  # after a `break`, the generator is about to leave its `with` blocks
        flush()
        raise


def iterated(items: Any) -> Any:
    """A generator's own code runs at every turn of a loop."""
    return items if type(items) in INERT or not hasattr(items, "__iter__") else _flushing(flushed(items))


def unpacked(value: Any) -> Any:
    if type(value) is Pending and value.node.step is None and value.node.result is None:
        return value.node.operands
    return value if type(value) is tuple else iterated(real(value))


_GETITEM = DEFERRABLE[Tensor.__getitem__]


def item(owner: Any, index: Any) -> Any:
    kind = type(owner)
    if kind is Pending and owner.node.step is None:
        return unpacked(owner)[index] if type(index) is int else real(owner)[index]
    if kind is Pending or (kind is Tensor and type(index) is tuple and index and type(index[-1]) is slice):
        result = defer(operator.getitem, _GETITEM, (owner, index))
        return real(owner)[index] if result is NOT_DEFERRED else result
    return (owner if kind in INERT else flushed(owner))[index]


def _part(module: nn.Module, name: str) -> Any:
    """Python gets to a module's parts only by raising and catching an error."""
    if name in (own := module.__dict__):
        return own[name]
    for registry in REGISTRIES:
        if registry in own and name in own[registry]:
            return own[registry][name]
    return getattr(module, name)


def _property(owner: Any, name: str) -> Any:
    """It is a call, and is entered like one."""
    kind: Any = type(owner)
    member = getattr(kind, name, None)
    if type(member) is not property or not member.fget or kind.__getattribute__ is not object.__getattribute__:
        return getattr(flushed(owner), name)
    try:
        return real(callee(member.fget)(owner))
    except AttributeError:
        if not hasattr(kind, "__getattr__"):
            raise
        return kind.__getattr__(owner, name)


@lru_cache(maxsize=8192)
def getter_for(kind: Any, name: str) -> Callable[[Any, str], Any]:
    """What stands for `getattr` with an owner of this class. Mostly that is `getattr` itself."""
    if kind is Pending:
        return lambda owner, name: getattr(real(owner), name)
    if any(name in vars(base) for base in kind.__mro__):
        return _property if _is_computed(kind, name) else getattr
    is_usual = kind.__getattribute__ is object.__getattribute__
    return _part if is_usual and getattr(kind, "__getattr__", None) is _MODULE_GETATTR else getattr


def attribute(owner: Any, name: str) -> Any:
    kind: Any = type(owner)
    return getter_for(kind, name)(owner, name)


def method(owner: Any, name: str, may_get_pending: bool) -> Any:
    kind: Any = type(owner)
    if kind is Pending:
        node, function = owner.node, getattr(Tensor, name, None)
        if node.result is None and node.step and function in DEFERRABLE and name not in METADATA:
            return MethodType(_HANDLERS[function], owner)
        kind = type(owner := look_alike(owner) if name in METADATA else real(owner))
    if kind in PLAIN_TYPES and type(function := getattr(Tensor, name, None)) in _FUNCTIONS:
        return MethodType(callee(function) if may_get_pending or function not in PURE else function, owner)
    if kind in CONTAINERS and not may_get_pending and name not in ITERATING_METHODS and hasattr(kind, name):
        return getattr(owner, name)
    return callee(getter_for(kind, name)(owner, name), may_get_pending)


@lru_cache(maxsize=8192)
def _is_computed(kind: Any, name: str) -> bool:
    """Whether looking this up runs Python code, as a property or another descriptor does."""
    member = type(inspect.getattr_static(kind, name, None))
    return member is property or type(inspect.getattr_static(member, "__get__", None)) is FunctionType


def _reflecting(function: Any, owner: object, name: Any, *default: Any) -> Any:
    """`getattr` or `hasattr`, which may run a property."""
    kind: Any = type(owner)
    return (_opaque if _is_computed(kind, name) else _pure)(function, owner, name, *default)


_HANDLERS: dict[Any, Any] = {  # what to call in the place of each function that we know
    **{each: partial(_pure, each) for each in PURE},
    **{function: partial(_spelled, function, spelling) for function, spelling in DEFERRABLE.items()},
    **{each: partial(_reflecting, each) for each in (getattr, hasattr)},
    F.dropout: _dropout,
    isinstance: lambda value, classes: isinstance(look_alike(value), real(classes)),
    torch.is_tensor: lambda obj: isinstance(look_alike(obj), Tensor),
}
_codes: dict[int, CodeType | str] = {}  # by the id of the original: the rewritten code, or why there is none


def _rewritten(code: CodeType, namespace: dict[str, Any]) -> CodeType | str:
    try:
        _codes[id(code)] = rewrite(code, namespace, HELPERS) if is_entered(str(namespace.get("__name__"))) else ""
    except (NotRewritable, RecursionError, SyntaxError, ValueError) as error:  # as for blocks nested too deeply
        _codes[id(code)] = f"{code.co_qualname} runs as it is: {error}"
    weakref.finalize(code, _codes.pop, id(code), None)
    return _codes[id(code)]


def _entered(function: FunctionType, notes: Notes | None = None) -> Any:
    """Made anew for each call, so that it follows the function's code, defaults and closure."""
    if (code := _codes.get(id(function.__code__))) is None:
        code = _rewritten(function.__code__, function.__globals__)
    if type(code) is str:
        if code:
            (notes or thread.notes).leave(code)
        return partial(_opaque, function)
    entered = FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)  # type: ignore[arg-type]
    if code.co_kwonlyargcount:  # type: ignore[union-attr]
        entered.__kwdefaults__ = function.__kwdefaults__
    return entered


def forward_of(module: nn.Module, notes: Notes | None, forward: Any) -> Any:
    """The module's `forward`, rewritten. `forward` is the one that is set on the instance, if any."""
    if notes:
        notes.was_called = True
    if forward is None and type(function := type(module).forward) is FunctionType:
        return MethodType(_entered(function, notes), module)
    return callee(module.forward if forward is None else forward)


def _called_whole(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs, caller = real_items(args), real_values(kwargs), enter(None)
    try:
        return _opaque(MODULE_CALL, module, *args, **kwargs)
    finally:
        leave(caller)


def _linear(module: nn.Linear, input: Any) -> Any:
    """Half of a transformer's modules are these, and there is nothing in them to rewrite."""
    return F.linear(real(input), _part(module, "weight"), _part(module, "bias"))


def _module_call(module: nn.Module) -> Any:
    """A module is entered if it is patched or has no children, and if calling it would only call its `forward`."""
    own, notes, is_hooked = module.__dict__, notes_of(module), has_hooks(module)
    if notes and is_hooked != notes.was_hooked:
        # A checkpoint must repeat the runs of its forward, even if the hooks have since been removed.
        is_hooked = notes.was_hooked = is_hooked or is_in_backward()
    if is_hooked or (not notes and (own.get(STATE) is EXCLUDED or own[REGISTRIES[-1]])):
        return partial(_called_whole, module)
    if (
        (forward := own.get("forward")) is None
        and type(module) is nn.Linear
        and (F.linear, nn.Linear.forward) == _LINEAR
    ):
        return MethodType(_linear, module)
    return forward_of(module, notes, forward.inner if isinstance(forward, Entry) else forward)


class Entry:
    """A patched module's `forward`, as `install` sets it on the instance. Rewritten code goes past it."""

    inner: Any
    __self__: Any


def callee(function: Any, may_get_pending: bool = True) -> Any:
    """What to call in its place. Where it can, that is the function itself, with no frame of ours between."""
    kind = type(function)
    if kind in _FUNCTIONS:
        if handler := _HANDLERS.get(function):
            return handler if may_get_pending or function not in PURE else function
        if kind is FunctionType:
            return _entered(function)
        if type(getattr(function, "__self__", None)) in CONTAINERS and function.__name__ not in ITERATING_METHODS:
            return partial(_pure, function) if may_get_pending else function
        return partial(_opaque, function) if may_get_pending or flushed(thread.watch).watched else function
    if kind is MethodType:
        owner, function = function.__self__, function.__func__
        if function is MODULE_CALL:
            return _module_call(owner)
        if isinstance(owner, nn.Module) and owner.__dict__.get(STATE) is EXCLUDED:
            return MethodType(partial(_opaque, function), owner)
        return MethodType(callee(function), owner)
    if kind.__call__ is MODULE_CALL:
        return _module_call(function)
    if kind is partial:
        return partial(callee(function.func), *function.args, **function.keywords)
    if isinstance(function, Entry) and (notes := notes_of(function.__self__)):
        return forward_of(function.__self__, notes, function.inner)
    if type(call := inspect.getattr_static(kind, "__call__", None)) is FunctionType:
        return callee(MethodType(call, function))
    return partial(_opaque, function)


def enter(owner: Any) -> tuple[Notes, int]:
    caller, thread.call = (thread.notes, thread.call), next(_CALLS)
    if isinstance(owner, nn.Module) and type(notes := owner.__dict__.get(STATE)) is Notes:
        thread.notes = notes
    return caller


def leave(caller: tuple[Notes, int]) -> None:
    thread.notes, thread.call = caller


# By Python's names for them, the names of their nodes in a syntax tree.
_OPERATORS = {"add": "Add", "sub": "Sub", "mul": "Mult", "truediv": "Div", "pow": "Pow", "mod": "Mod"}
_OPERATORS |= {"floordiv": "FloorDiv", "matmul": "MatMult", "lshift": "LShift", "rshift": "RShift"}
_OPERATORS |= {"and": "BitAnd", "or": "BitOr", "xor": "BitXor"}
_COMPARISONS = {"lt": "Lt", "le": "LtE", "gt": "Gt", "ge": "GtE", "eq": "Eq", "ne": "NotEq"}
HELPERS: dict[str, Any] = {
    **{node: _operator(name) for name, node in (_OPERATORS | _COMPARISONS).items()},
    **{f"i{node}": _operator(name, in_place=True) for name, node in _OPERATORS.items()},
    "USub": _operator("neg"),
    "Invert": _operator("invert"),
    **{each.__name__: each for each in (type, slice, NameError, Pending, real, real_values, as_operand, lent, taken)},
    **{each.__name__: each for each in (callee, method, attribute, getter_for, item, bundled, unpacked, iterated)},
    **{each.__name__: each for each in (flushed, written, look_alike, enter, leave)},
}
