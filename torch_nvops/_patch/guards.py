"""What a trace read from the module, its arguments and its globals. Every call reads it again, and compares."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch

from .nodes import Registers

MODULE, ARGS, KWARGS = range(3)  # the registers that a call starts with
NUMBERS = (int, float)
_CONSTANTS = (type(None), type(...), bool, *NUMBERS, str, bytes, torch.dtype, torch.device, torch.memory_format)


def is_constant(value: Any) -> bool:
    """Whether the value cannot change, and is told apart from every other by its type and its `repr`."""
    return all(map(is_constant, value)) if type(value) in (tuple, torch.Size) else type(value) in _CONSTANTS


class Read(NamedTuple):
    register: int
    fetch: Callable[[Any, Any], Any]
    owner: int
    key: Any
    aspect: Callable[[Any], Any] | None  # the part of the value that the trace depends on; None for all of it
    expected: Any


class Guards:
    """Fills the registers from 0 upwards, with constants and reads. The nodes' results count down from -1."""

    def __init__(self, *call: Any) -> None:
        self.values: Registers = list(call)  # as they are in the traced call
        self._reads: dict[Any, Read] = {}

    def constant(self, value: Any) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def read(self, fetch: Callable[[Any, Any], Any], owner: int, key: Any, aspect_of: Callable[[Any], Any]) -> int:
        """The register for `fetch(owner, key)`. `aspect_of` chooses, from the value, what of it must stay the same."""
        value = fetch(self.values[owner], key)
        aspect = aspect_of(value)
        entry = fetch, owner, repr(key), aspect
        if entry not in self._reads:
            expected = aspect(value) if aspect else value
            self._reads[entry] = Read(self.constant(value), fetch, owner, key, aspect, expected)
        return self._reads[entry].register

    def exact(self, fetch: Callable[[Any, Any], Any], owner: int, key: Any = None) -> Any:
        return self.values[self.read(fetch, owner, key, lambda _: None)]

    def forget_after(self, count: int) -> None:
        """Drop all but the first `count` registers."""
        del self.values[count:]
        self._reads = {entry: read for entry, read in self._reads.items() if read.register < count}

    def constants(self) -> dict[int, Any]:
        """The registers that hold the same in every call."""
        varying = {MODULE, ARGS, KWARGS, *(read.register for read in self._reads.values())}
        return {register: value for register, value in enumerate(self.values) if register not in varying}

    def where(self, fetch: Callable[[Any, Any], Any], value: Any) -> list[int]:
        """The registers in which `fetch` found this value."""
        return [read.register for read in self._reads.values() if read.fetch is fetch and read.expected is value]

    def checker(self, node_count: int, unchecked: Collection[int] = ()) -> Callable[..., Registers | None]:
        """A function of a call that gives its registers, or None if the trace does not hold for it."""
        reads: list[Any] = [tuple(read) for read in self._reads.values() if read.register not in unchecked]
        blank = list(map(self.constants().get, range(len(self.values) + node_count)))

        def check(*call: Any) -> Registers | None:
            registers = blank.copy()
            registers[:3] = call
            try:
                for register, fetch, owner, key, aspect, expected in reads:
                    value = registers[register] = fetch(registers[owner], key)
                    if aspect:
                        value = aspect(value)
                    if value is not expected and not _is_same_constant(value, expected):
                        return None
            except (AttributeError, LookupError, ValueError):  # it is gone; ValueError is an empty cell's
                return None
            return registers

        return check


def _is_same_constant(value: Any, expected: Any) -> bool:
    return type(value) is type(expected) and is_constant(value) and repr(value) == repr(expected)
