"""Tells from its source whether a function is a *formula*: nothing but arithmetic on its arguments.

    def forward(self, x):
        variance = x.pow(2).mean(-1, keepdim=True)
        return self.weight * (x * torch.rsqrt(variance + self.eps))

It has no loop, stores nothing, and cannot branch on a tensor's elements or strides. So what it records follows from its
*inputs*, here `x`, `self.weight` and `self.eps`, for as long as its globals stay what they are, here `torch.rsqrt`.
"""

import ast
import builtins
import inspect
import math
from collections.abc import Callable
from functools import partial
from operator import call, is_
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from ..._compat import PLAIN_TYPES, REGISTRIES
from ..._ops import SPELLINGS
from ..._record.signatures import CONSTANT_TYPES
from ..rewriting.expressions import METADATA
from ..rewriting.source import NotRewritable, source_of
from .attributes import is_plain_part

ABSENT = object()

_PARAMETERS, _BUFFERS, _ = REGISTRIES
_DEPEND_ON_STRIDES = "contiguous", "view", "view_as"
# Given a tensor, these would read its element. So their arguments may name no variable, and not `self`.
_OF_NUMBERS = {float, *filter(callable, vars(math).values())}
_PLAIN_NODES = (
    *(ast.Constant, ast.BinOp, ast.Subscript, ast.Slice, ast.Tuple, ast.List, ast.keyword, ast.UnaryOp),
    *(ast.Assign, ast.Return, ast.Expr, ast.operator, ast.USub, ast.Invert, ast.Load),
)


class _NoFormula(Exception):
    pass


def is_constant(value: object) -> bool:
    if type(value) is tuple:
        return all(type(each) is int for each in value)
    return type(value) in CONSTANT_TYPES


def attribute_of(state: dict[str, Any], name: str) -> Any:
    """A module's own attribute, parameter or buffer, from its `__dict__`."""
    if name in state:
        return state[name]
    parameters = state[_PARAMETERS]
    return parameters[name] if name in parameters else state[_BUFFERS].get(name, ABSENT)


class Formula:
    def __init__(self, function: FunctionType, module: nn.Module | None) -> None:
        """With a `module`, the function is a method of its class."""
        self.attributes: list[str] = []  # those of the module that are inputs
        self.methods: list[str] = []  # those of its class that are called. The instance must not hide them.
        self._readers: list[Callable[[], Any]] = []
        self._values: list[Any] = []
        self._watching: set[tuple[Any, ...]] = set()
        self._functions: set[FunctionType] = set()
        self._add_function(function, module)

    def is_current(self) -> bool:
        """Whether all its globals and the functions that it calls are as they were."""
        return all(map(is_, map(call, self._readers), self._values))

    def _watched(self, reader: Callable[..., Any], *args: Any) -> Any:
        value = reader(*args)
        if (reader, args) not in self._watching:
            self._watching.add((reader, args))
            self._readers.append(partial(reader, *args))
            self._values.append(value)
        return value

    def _add_function(self, function: FunctionType, module: nn.Module | None) -> None:
        if function in self._functions:
            return
        self._functions.add(function)
        code = self._watched(getattr, function, "__code__")
        defaults = self._watched(getattr, function, "__defaults__") or ()
        if code.co_freevars or code.co_kwonlyargcount or not all(map(is_constant, defaults)):
            raise _NoFormula
        tree, _ = source_of(code, function.__globals__)
        if tree.args.vararg or tree.args.kwarg or (module is not None and code.co_varnames[:1] != ("self",)):
            raise _NoFormula
        for node in tree.body if isinstance(tree.body, list) else [tree.body]:
            self._add(node, function, module)

    def _add(self, node: ast.AST, function: FunctionType, module: nn.Module | None) -> None:
        variables = function.__code__.co_varnames
        inner: list[Any] = []
        match node:
            case ast.Name("self") if module is not None:
                raise _NoFormula
            case ast.Name(name) if name in variables:
                pass
            case ast.Tuple(targets, ast.Store()):
                inner = targets
            case ast.Compare(left, [ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE()], [ast.Constant()]):
                inner = [left]
            case ast.If(ast.Compare(left, [ast.Is() | ast.IsNot()], [ast.Constant(None)]), body, orelse):
                inner = [left, *body, *orelse]
            case ast.Attribute(ast.Name("self"), name, ast.Load()) if module is not None:
                self._add_attribute(module, name)
            case ast.Name(ctx=ast.Load()) | ast.Attribute(ctx=ast.Load()) if _is_global(node, variables):
                _require(is_constant(self._global(node, function)))
            case ast.Attribute(owner, name, ast.Load()) if name in METADATA:
                inner = [owner]
            case ast.Call(callee, args, keywords):
                inner = [*self._add_callee(callee, [*args, *keywords], function, module), *args, *keywords]
            case _:
                _require(isinstance(node, _PLAIN_NODES))
                inner = [*ast.iter_child_nodes(node)]
        for each in inner:
            self._add(each, function, module)

    def _add_attribute(self, module: nn.Module, name: str) -> None:
        _require(is_plain_part(type(module), name) and not name.startswith("__"))
        value = attribute_of(module.__dict__, name)
        _require(type(value) in PLAIN_TYPES or is_constant(value))
        if name not in self.attributes:
            self.attributes.append(name)

    def _add_callee(
        self, callee: ast.expr, arguments: list[ast.AST], function: FunctionType, module: nn.Module | None
    ) -> list[ast.expr]:
        """It gives the parts of the callee that are still to be checked."""
        variables = function.__code__.co_varnames
        match callee:
            case ast.Attribute(ast.Name("self"), name) if module is not None:
                owner = next((base for base in type(module).__mro__ if name in vars(base)), None)
                _require(owner is not None and type(vars(owner)[name]) is FunctionType)
                self.methods.append(name)
                self._add_function(self._watched(getattr, type(module), name), module)
            case ast.Name() | ast.Attribute() if _is_global(callee, variables):
                found = self._global(callee, function)
                _require(inspect.isroutine(found) or found is float)
                if found in _OF_NUMBERS:
                    names = {each.id for node in arguments for each in ast.walk(node) if isinstance(each, ast.Name)}
                    _require(names.isdisjoint(variables))
                elif found not in SPELLINGS:
                    _require(type(found) is FunctionType)
                    self._add_function(found, None)
            case ast.Attribute(owner_node, name):
                _require(self._watched(getattr, Tensor, name, None) in SPELLINGS and name not in _DEPEND_ON_STRIDES)
                return [owner_node]
            case _:
                raise _NoFormula
        return []

    def _global(self, node: Any, function: FunctionType) -> Any:
        """The value of a name such as `EPS` or `torch.nn.functional.silu`."""
        if isinstance(node, ast.Name):
            value = self._watched(function.__globals__.get, node.id, ABSENT)
            return self._watched(vars(builtins).get, node.id, ABSENT) if value is ABSENT else value
        library = self._global(node.value, function)
        _require(isinstance(library, ModuleType))
        return self._watched(vars(library).get, node.attr, ABSENT)


def _require(condition: bool) -> None:
    if not condition:
        raise _NoFormula


def _is_global(node: ast.AST, variables: tuple[str, ...]) -> bool:
    while isinstance(node, ast.Attribute):
        node = node.value
    return isinstance(node, ast.Name) and node.id not in variables and not node.id.startswith("__")


def formula_of(function: FunctionType, module: nn.Module | None = None) -> Formula | None:
    try:
        return Formula(function, module)
    except (_NoFormula, NotRewritable, RecursionError):
        return None
