"""What a forward is given, while it is traced, in place of everything that is not a constant.

Their own attributes start with two underscores, which traced code may not name.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, NoReturn

from .bytecode import unpacked_count
from .nodes import Refusal

if TYPE_CHECKING:
    from .tracer import Tracer


class Sort(Enum):
    """What is known of a symbol's value."""

    TENSOR = auto()
    SCALAR = auto()  # not a tensor, and immutable: a number, a shape, a dtype
    OBJECT = auto()  # anything else but None
    ANYTHING = auto()


class StandIn:
    __slots__ = ("__register__", "__tracer__")
    __register__: int
    __tracer__: Tracer

    def __init__(self, tracer: Tracer, register: int, **others: Any) -> None:
        for name, value in {"tracer": tracer, "register": register, **others}.items():
            object.__setattr__(self, f"__{name}__", value)

    def __getattr__(self, name: str) -> Any:
        return self.__tracer__.attribute(self, name)

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise Refusal(f"writes the attribute {name}")

    def __delattr__(self, name: str) -> NoReturn:
        raise Refusal(f"deletes the attribute {name}")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__tracer__.call(self, args, kwargs)

    def __getitem__(self, key: Any) -> Any:
        return self.__tracer__.item(self, key)


class Known(StandIn):
    """A module, a function, a class or a namespace. The trace may look inside it, and guards what it finds."""

    __slots__ = ()

    def __len__(self) -> int:
        return self.__tracer__.guards.exact(length, self.__register__)

    def __bool__(self) -> bool:
        return self.__tracer__.guards.exact(truth, self.__register__)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.__tracer__.members(self))


class Symbol(StandIn):
    """A value that each call brings or computes anew. What is done with it is recorded."""

    __slots__ = ("__method__", "__sort__")
    __sort__: Sort
    __method__: tuple[Symbol, str] | None  # its owner and name, if it may be a method of a tensor

    def __bool__(self) -> bool:
        return self.__tracer__.branch(self)

    def __iter__(self) -> Iterator[Any]:
        count = unpacked_count(sys._getframe(1))
        if count is None:
            raise Refusal("loops over a value that it computes")
        return iter(self.__tracer__.unpack(self, count))

    def __setitem__(self, key: Any, value: Any) -> None:
        self.__tracer__.operate("setitem", self, key, value)


def length(owner: Any, _: None) -> int:
    return len(owner)


def truth(owner: Any, _: None) -> bool:
    return bool(owner)


def _refused(*_: Any) -> NoReturn:
    raise Refusal("turns a value that it computes into a Python number, length or text")


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    return lambda *operands: operands[0].__tracer__.operate(name, *(operands[::-1] if reflected else operands))


for _name in ("hash", "repr", "str", "format", "index", "int", "float", "len", "contains", "eq", "ne"):
    setattr(StandIn, f"__{_name}__", _refused)
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert"):
    setattr(Symbol, f"__{_name}__", _operator(_name))
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor"):
    setattr(Symbol, f"__{_name}__", _operator(_name))
    setattr(Symbol, f"__i{_name}__", _operator(f"i{_name}"))
    setattr(Symbol, f"__r{_name}__", _operator(_name, reflected=True))
