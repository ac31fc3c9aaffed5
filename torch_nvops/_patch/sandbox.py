"""Runs a function's code with stand-ins for its globals, closure and defaults, so that it can reach nothing real."""

from __future__ import annotations

import builtins
import inspect
import operator
from types import CellType, FunctionType
from typing import TYPE_CHECKING, Any

from torch import Tensor

from .bytecode import UNDECIDED, screen
from .guards import is_constant
from .nodes import Effect, Refusal
from .recording import Foreign
from .standins import Known, Sort, StandIn, Symbol

if TYPE_CHECKING:
    from .tracer import Tracer

# These act on their arguments only through methods that the stand-ins have.
_HARMLESS = "abs all any bool dict enumerate float int len list max min range reversed slice str sum tuple zip".split()  # noqa: SIM905
_MISSING = object()


class _Globals(dict[str, Any]):
    def __init__(self, tracer: Tracer, function: FunctionType) -> None:
        self._tracer, self._real = tracer, function.__globals__
        self._register = tracer.guards.constant(self._real)

    def __missing__(self, name: str) -> Any:
        if name in self._real:
            return self._tracer.read(operator.getitem, self._register, name)
        if name in _HARMLESS:
            return getattr(builtins, name)
        if name in ("isinstance", "hasattr", "getattr"):
            return getattr(self, f"_{name}")
        raise Refusal("may raise an error" if name.endswith("Error") else f"calls {name}()")

    def _isinstance(self, value: Any, classes: Any) -> Any:
        tracer = self._tracer
        if not isinstance(value, StandIn) or tracer.is_guarded(value):
            return isinstance(tracer.real(value), tracer.real(classes))
        if isinstance(value, Symbol) and value.__sort__ is Sort.TENSOR and tracer.real(classes) is Tensor:
            return True
        classes = Known(tracer, tracer.guards.constant(tracer.real(classes)))
        return tracer.record(isinstance, (value, classes), {}, Effect.READS, "isinstance", Sort.SCALAR)

    def _hasattr(self, owner: Any, name: str) -> Any:
        if isinstance(owner, Symbol) or self._tracer.is_touched(owner):
            return self._tracer.record(hasattr, (owner, name), {}, Effect.UNKNOWN, "hasattr", Sort.SCALAR)
        return hasattr(owner, name)

    def _getattr(self, owner: Any, name: str, default: Any = _MISSING) -> Any:
        if name.startswith("__"):
            raise Refusal(f"inspects Python objects ({name})")
        return getattr(owner, name) if default is _MISSING or self._hasattr(owner, name) else default


def run_inside(tracer: Tracer, function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    guards = tracer.guards
    code = guards.exact(getattr, guards.constant(function), "__code__")
    tests = screen(code)
    tracer.tested |= tests.names
    free = [
        tracer.read(getattr, guards.constant(cell), "cell_contents", name)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)
    ]

    def default(value: Any) -> Any:
        return value if is_constant(value) else tracer.stand_in(guards.constant(value))

    copy = FunctionType(code, _Globals(tracer, function), closure=tuple(map(CellType, free)))
    copy.__defaults__ = tuple(map(default, function.__defaults__ or ()))
    copy.__kwdefaults__ = {name: default(value) for name, value in (function.__kwdefaults__ or {}).items()}
    for name, value in inspect.signature(copy).bind(*args, **kwargs).arguments.items():
        if name in tests.parameters and isinstance(value, Symbol) and not tracer.has_known_type(value):
            raise Refusal(UNDECIDED)
    result = copy(*args, **kwargs)
    if tracer.foreign is Foreign.ANYTHING and not all(isinstance(value, Known) for value in free):
        raise Refusal("reads a variable of an enclosing function, which a hook or a call could change meanwhile")
    return result
