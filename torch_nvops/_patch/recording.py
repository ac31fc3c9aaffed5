"""The nodes of one path through a forward, and what is known at its end."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

from torch import Tensor, nn

from .guards import Guards, is_constant
from .nodes import FUSIBLE, Effect, Node, Refusal, effect_of, unpack, with_keywords
from .standins import Known, Sort, StandIn, Symbol

MAX_NODES = 2000
# How to build each container from its parts, and how to take it apart.
_CONTAINERS: dict[type, tuple[Callable[..., Any], Callable[[Any], Sequence[Any]]]] = {
    tuple: (lambda *items: items, tuple),
    list: (lambda *items: list(items), tuple),
    slice: (slice, operator.attrgetter("start", "stop", "step")),
    dict: (lambda *parts: dict(zip(parts[::2], parts[1::2], strict=True)), lambda d: sum(d.items(), ())),
}


class Foreign(IntEnum):
    """The code that has run so far without being traced, and so what it may have replaced since the guards ran."""

    NONE = 0
    CHILDREN = 1  # anything of their own; elsewhere numbers, tensors and containers
    ANYTHING = 2  # hooks or unknown functions: flags too


class Undecided(BaseException):
    """The path has come to a branch on this register, and has no answer for it."""


def sort_of(value: Any) -> Sort:
    if isinstance(value, StandIn):
        return value.__sort__ if isinstance(value, Symbol) else Sort.OBJECT
    if is_constant(value) or (type(value) is tuple and all(sort_of(item) is Sort.SCALAR for item in value)):
        return Sort.SCALAR
    return Sort.TENSOR if isinstance(value, Tensor) else Sort.OBJECT


class Recording:
    def __init__(self, guards: Guards, answers: Sequence[bool]) -> None:
        self.guards, self._answers = guards, answers
        self.nodes: list[Node] = []
        self.branches: list[int] = []  # how many nodes came before each
        self.attributes: set[int] = set()  # the registers that hold a module's or another object's state
        self.foreign = Foreign.NONE
        self.tested: set[str] = set()  # the names that are operands of `is`
        self.inlined_modules: list[nn.Module] = []
        self._touched: set[int] = set()  # the ids of the modules that were given to untraced code
        self._typed: set[int] = set()  # the results whose type is guarded
        self._inlined: object = None  # set inside a child's forward
        self._is_nested = False

    @contextmanager
    def nested(self, is_child: bool) -> Iterator[None]:
        """For tracing through a call. An exception leaves everything as it was."""
        before: dict[str, Any] = {
            name: value.copy() if isinstance(value, list | set) else value for name, value in vars(self).items()
        }
        registers = len(self.guards.values)
        self._is_nested, self._inlined = True, self._inlined or (object() if is_child else None)
        try:
            yield
        except Exception:
            vars(self).update(before)
            self.guards.forget_after(registers)
            raise
        self._is_nested, self._inlined = before["_is_nested"], before["_inlined"]

    def is_guarded(self, value: StandIn) -> bool:
        return value.__register__ >= 0

    def has_known_type(self, value: Symbol) -> bool:
        return self.is_guarded(value) or value.__register__ in self._typed

    def is_touched(self, value: Any) -> bool:
        return isinstance(value, Known) and id(self.real(value)) in self._touched

    def real(self, value: Any) -> Any:
        """What a guarded value is in the traced call."""
        if isinstance(value, StandIn) and not self.is_guarded(value):
            raise Refusal("uses a class that it computes")
        if type(value) is tuple:
            return tuple(map(self.real, value))
        return self.guards.values[value.__register__] if isinstance(value, StandIn) else value

    def register(self, value: Any, is_shared: bool = False) -> int:
        """`is_shared`: the value goes to code that could change it, which the trace's own copy would not show."""
        if isinstance(value, Symbol) and value.__method__:
            return self.read_now(getattr, *value.__method__).__register__
        if isinstance(value, StandIn):
            if is_shared and isinstance(value, Known) and isinstance(module := self.real(value), nn.Module):
                self._touched.update(map(id, module.modules()))
            return value.__register__
        if is_constant(value):
            return self.guards.constant(value)
        if type(value) not in _CONTAINERS or (is_shared and type(value) in (list, dict)):
            raise Refusal(f"hands a {type(value).__name__} of its own to other code")
        build, parts = _CONTAINERS[type(value)]
        operands = tuple([self.register(part, is_shared) for part in parts(value)])
        return self._append(build, operands, Effect.READS, type(value).__name__)

    def _append(self, function: Callable[..., Any], operands: tuple[int, ...], effect: Effect, name: str) -> int:
        if self._inlined and effect not in FUSIBLE and (effect, name) != (Effect.READS, "getattr"):
            raise Refusal("is not elementwise")
        if len(self.nodes) == MAX_NODES:
            raise Refusal(f"makes more than {MAX_NODES} calls")
        self.nodes.append(Node(function, operands, -1 - len(self.nodes), effect, name, self._inlined))
        return self.nodes[-1].result

    def record(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        effect: Effect,
        name: str,
        sort: Sort = Sort.ANYTHING,
    ) -> Symbol:
        is_foreign = effect is Effect.UNKNOWN or function is operator.call
        operands = tuple([self.register(value, is_foreign) for value in (*args, *kwargs.values())])
        if is_foreign:
            self.foreign = max(self.foreign, Foreign.ANYTHING if effect is Effect.UNKNOWN else Foreign.CHILDREN)
        register = self._append(with_keywords(function, tuple(kwargs)) if kwargs else function, operands, effect, name)
        return Symbol(self, register, sort=sort, method=None)  # type: ignore[arg-type]

    def read_now(
        self, fetch: Any, owner: StandIn, key: Any, sort: Sort = Sort.ANYTHING, effect: Effect = Effect.READS
    ) -> Symbol:
        """A read that each call makes at this point, and not among its guards."""
        symbol = self.record(fetch, (owner, key), {}, effect, "getattr", sort)
        self.attributes.add(symbol.__register__)
        return symbol

    def operate(self, name: str, *operands: Any) -> Symbol:
        """One of Python's operators."""
        special, sorts = f"__{name}__", {sort_of(each) for each in operands[: 1 if name == "getitem" else None]}
        if sorts == {Sort.SCALAR}:
            return self.record(getattr(operator, special), operands, {}, Effect.READS, name, Sort.SCALAR)
        if name == "getitem" or (name == "matmul" and Sort.OBJECT not in sorts):
            effect = Effect.READS
        elif Sort.OBJECT in sorts:
            effect = Effect.UNKNOWN
        else:
            effect = effect_of(getattr(Tensor, special, None), special, (), {})
        return self.record(getattr(operator, special), operands, {}, effect, name)

    def unpack(self, value: Symbol, count: int) -> list[Symbol]:
        sort = Sort.SCALAR if value.__sort__ is Sort.SCALAR else Sort.ANYTHING
        items = self.record(unpack, (value, count), {}, Effect.READS, "unpack", sort)
        return [items[i] for i in range(count)]

    def branch(self, condition: Symbol) -> bool:
        if self._is_nested:
            raise Refusal("branches inside a function that it calls")
        register = self.register(condition)
        if len(self.branches) == len(self._answers):
            raise Undecided(register)
        self.branches.append(len(self.nodes))
        return self._answers[len(self.branches) - 1]
