"""Follows a forward's reads and calls. No layer runs and nothing is written, so a trace can always be abandoned.

torch.fx would not do: it lets a forward read and write real state unseen, and patches nn.Module for every thread.
"""

import functools
import inspect
import math
import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._compat import calls_only_forward, children
from .bytecode import UNDECIDED
from .guards import ARGS, KWARGS, MODULE, NUMBERS, Guards, is_constant
from .nodes import DROPOUTS, FUSIBLE, Effect, Refusal, effect_of, method, torch_dropout
from .recording import MAX_NODES, Foreign, Recording, sort_of
from .sandbox import run_inside
from .standins import Known, Sort, StandIn, Symbol, length
from .subclass import original_class

_KNOWN = (nn.Module, ModuleType, type, FunctionType, BuiltinFunctionType, functools.partial)
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_FIXED_METADATA = ("dtype", "ndim", "device", "is_cuda")
_METADATA = (*_FIXED_METADATA, "shape", "requires_grad", "size", "dim", "numel", "is_floating_point")
_FALSE_WHEN_PATCHED = (torch.jit.is_scripting, torch.jit.is_tracing, torch.compiler.is_compiling)
_UNTRACED = object()


class Mode(NamedTuple):
    numbers_vary: bool = False  # numbers are read by each call, and not built in
    survey: bool = False  # the arguments are made up
    training: bool = True  # what a survey takes every module's flag to be


class Tracer(Recording):
    def __init__(self, guards: Guards, answers: Sequence[bool], mode: Mode) -> None:
        super().__init__(guards, answers)
        self._mode = mode

    def trace(self, forward: FunctionType) -> int:
        """The register of the forward's result."""
        args = [self.read(operator.getitem, ARGS, i) for i in range(self.guards.exact(length, ARGS))]
        kwargs = {key: self.read(operator.getitem, KWARGS, key) for key in self.guards.exact(_keys, KWARGS)}
        self.attributes.clear()
        return self.register(run_inside(self, forward, (Known(self, MODULE), *args), kwargs))

    def _aspect(self, value: Any) -> Callable[[Any], Any] | None:
        varies = self._mode.numbers_vary and type(value) in NUMBERS
        is_whole = is_constant(value) or (isinstance(value, _KNOWN) and not isinstance(value, nn.Module))
        return None if is_whole and not varies else type

    def stand_in(self, register: int) -> Any:
        value = self.guards.values[register]
        if isinstance(value, _KNOWN):
            return Known(self, register)
        if self._aspect(value) is None:
            return value
        self.attributes.add(register)
        return Symbol(self, register, sort=sort_of(value), method=None)

    def _is_settled(self, value: Any, name: str) -> bool:
        """Whether a value that the guards read at the start of a call can be taken to be there still."""
        if self.foreign is Foreign.NONE or isinstance(value, _KNOWN) or (self._inlined and name == "inplace"):
            return True
        is_flag = isinstance(value, bool | str | torch.dtype) or (value is None and name in self.tested)
        return self.foreign is Foreign.CHILDREN and (is_flag or bool(self._inlined and is_constant(value)))

    def read(self, fetch: Callable[[Any, Any], Any], owner: int, key: Any, name: str | None = None) -> Any:
        value, name = fetch(self.guards.values[owner], key), name or key
        if self._is_settled(value, name):
            return self.stand_in(self.guards.read(fetch, owner, key, self._aspect))
        if name in self.tested and (self.foreign is Foreign.ANYTHING or isinstance(value, bool)):
            raise Refusal(UNDECIDED)
        if value is None:
            return self.read_now(fetch, Known(self, owner), key)
        self.guards.read(fetch, owner, key, lambda _: type)
        symbol = self.read_now(fetch, Known(self, owner), key, sort_of(value))
        if self.foreign is Foreign.CHILDREN:
            self._typed.add(symbol.__register__)
        return symbol

    def attribute(self, owner: StandIn, name: str) -> Any:
        if isinstance(owner, Symbol):
            return self._attribute_of_symbol(owner, name)
        real, register = self.real(owner), owner.__register__
        static = inspect.getattr_static(real, name, None)
        is_inherited = static is not getattr(real, "__dict__", {}).get(name)
        is_computed = (
            is_inherited and hasattr(type(static), "__get__") and not isinstance(static, FunctionType | staticmethod)
        )
        if is_computed or self.is_touched(owner):
            if name in self.tested:
                raise Refusal(UNDECIDED)
            return self.read_now(getattr, owner, name, effect=Effect.UNKNOWN if is_computed else Effect.READS)
        if name == "training" and self._mode.survey:
            return self._mode.training
        if not hasattr(real, name):
            self.guards.exact(hasattr, register, name)
            raise AttributeError(name)
        if isinstance(value := getattr(real, name), MethodType) and value.__self__ is real:
            return functools.partial(Known(self, self.guards.read(_function_of, register, name, lambda _: None)), owner)
        is_child = isinstance(real, nn.Module) and static is None and children(real).get(name, _UNTRACED) is value
        return self.read(_child_of if is_child else getattr, register, name)

    def _attribute_of_symbol(self, owner: Symbol, name: str) -> Any:
        is_tensor = owner.__sort__ is Sort.TENSOR
        if is_tensor and self.is_guarded(owner) and self.foreign is Foreign.NONE and not self._mode.survey:
            if name in _FIXED_METADATA:
                return self.guards.exact(getattr, owner.__register__, name)
            if name == "dim":
                return lambda: owner.ndim
        if name in self.tested:
            raise Refusal(UNDECIDED)
        may_be_tensor = is_tensor or owner.__sort__ is Sort.ANYTHING
        if may_be_tensor and callable(getattr(Tensor, name, None)):  # it gets a register only if it is not called
            return Symbol(self, -1 - MAX_NODES, sort=Sort.ANYTHING, method=(owner, name))
        return self.read_now(
            getattr, owner, name, Sort.SCALAR if may_be_tensor and name in _METADATA else Sort.ANYTHING
        )

    def item(self, owner: StandIn, key: Any) -> Any:
        if isinstance(owner, Known) and is_constant(key) and self._is_container(owner, "__getitem__"):
            return self.read(operator.getitem, owner.__register__, key)
        return self.operate("getitem", owner, key)

    def members(self, owner: Known) -> list[Any]:
        if not self._is_container(owner, "__iter__"):
            raise Refusal("loops over something other than torch's containers")
        members = self.guards.read(_members, owner.__register__, None, lambda _: len)
        return [self.read(operator.getitem, members, i) for i in range(len(self.guards.values[members]))]

    def _is_container(self, owner: Known, name: str) -> bool:
        function = getattr(type(self.real(owner)), name, None)
        return not self.is_touched(owner) and any(function is getattr(each, name) for each in _CONTAINERS)

    def call(self, callee: StandIn, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if isinstance(callee, Symbol):
            if callee.__method__ is None:
                return self._call_untraced(callee, args, kwargs, Effect.UNKNOWN)
            owner, name = callee.__method__
            if name in _METADATA:
                return self.record(method(name), (owner, *args), kwargs, Effect.READS, name, Sort.SCALAR)
            effect = effect_of(getattr(Tensor, name), name, (owner, *args), kwargs)
            return self.record(method(name), (owner, *args), kwargs, effect, name)
        function = self.real(callee)
        if isinstance(function, nn.Module):
            return self._call_child(callee, args, kwargs)
        if type(function) is functools.partial and is_constant((*function.args, *function.keywords.values())):
            keywords = dict(self.guards.exact(_keywords, callee.__register__))
            return self.read(getattr, callee.__register__, "func")(*function.args, *args, **keywords | kwargs)
        return self._call_function(callee, function, args, kwargs)

    def _call_untraced(self, callee: StandIn, args: tuple[Any, ...], kwargs: dict[str, Any], effect: Effect) -> Symbol:
        return self.record(operator.call, (callee, *args), kwargs, effect, "call")

    def _call_function(self, callee: StandIn, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "call")
        if function in _FALSE_WHEN_PATCHED:
            return False
        if any(function is each for each in vars(math).values()):
            if is_constant((*args, *kwargs.values())):
                return function(*args, **kwargs)
            return self.record(function, args, kwargs, Effect.READS, name, Sort.SCALAR)
        if function in DROPOUTS:
            input, p, training, inplace = operands = DROPOUTS[function](*args, **kwargs)
            if training is False or (type(p) in NUMBERS and p == 0):
                return input
            if type(inplace) is bool:
                return self.record(torch_dropout, operands, {}, FUSIBLE[inplace], "dropout")
        effect = effect_of(function, name, args, kwargs)
        if effect is not Effect.UNKNOWN:
            return self.record(function, args, kwargs, effect, name)
        is_users = isinstance(function, FunctionType) and not str(function.__module__).startswith(
            ("torch.", "torch_nvops")
        )
        result = self._trace_through(function, args, kwargs, is_child=False) if is_users else _UNTRACED
        return self._call_untraced(callee, args, kwargs, effect) if result is _UNTRACED else result

    def _call_child(self, child: StandIn, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A child that is elementwise throughout joins the trace. Any other is called as it stands, hooks and all."""
        forward = self.guards.exact(forward_of, child.__register__)
        if isinstance(forward, FunctionType) and not self.is_touched(child):
            result = self._trace_through(forward, (child, *args), kwargs, is_child=True)
            if result is not _UNTRACED:
                self.inlined_modules.append(self.real(child))
                return result
        result = self._call_untraced(child, args, kwargs, Effect.LAYER)
        if forward is None:
            self.foreign = Foreign.ANYTHING
        return result

    def _trace_through(
        self, function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any], is_child: bool
    ) -> Any:
        if _are_immutable((*args, *kwargs.values())):  # or a failed attempt might leave a list changed
            with suppress(Exception), self.nested(is_child):
                return run_inside(self, function, args, kwargs)
        return _UNTRACED


def _are_immutable(values: tuple[Any, ...]) -> bool:
    return all(_are_immutable(v) if type(v) is tuple else isinstance(v, StandIn) or is_constant(v) for v in values)


def _keys(kwargs: dict[str, Any], _: None) -> tuple[str, ...]:
    return tuple(kwargs)


def _keywords(function: "functools.partial[Any]", _: None) -> tuple[tuple[str, Any], ...]:
    return tuple(function.keywords.items())


def _members(container: Any, _: None) -> tuple[Any, ...]:
    return tuple(container)


def _child_of(module: nn.Module, name: str) -> Any:
    """As `getattr`, which finds a child only after a slow failure."""
    return module.__dict__.get(name, children(module)[name])


def _function_of(owner: Any, name: str) -> Any:
    bound = getattr(owner, name)
    return bound.__func__ if bound.__self__ is owner else None


def forward_of(module: nn.Module, _: None) -> Any:
    """The function that a call of the module amounts to, if there is one."""
    return original_class(module).forward if calls_only_forward(module) else None
