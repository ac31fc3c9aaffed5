"""Tables that go by an object's class, and that keep no class alive.

`weight_norm` and the other parametrizations make a class for each module, and that class refers to its module. A weak
table would be too slow. But only the collector ever frees a class, so it is enough to let go just before that runs.

An entry holds what a class's members meant when it was made. So each step first looks whether one of those classes has
gained or lost a member, or is called in another way, as under `mock.patch.object`.
"""

import gc
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ..._caching import Cache, Item, Key
from ..._compat import INNER_CALL
from ..._record.handles import Handle

_CLASSES = 64  # at one place in the code
_OLDEST_GENERATION = 2
_IMMUTABLE = 1 << 8  # among a class's flags
_filled_tables: weakref.WeakValueDictionary[int, Cache[Any, Any]] = weakref.WeakValueDictionary()
_to_forget: list[tuple[weakref.ref[Any], Any]] = []  # tables, and keys in them


def _is_kept_by_its_module(kind: type) -> bool:
    return getattr(sys.modules.get(kind.__module__), "__dict__", {}).get(kind.__qualname__) is kind


def _forget_other_classes(phase: str, details: dict[str, int]) -> None:
    while _to_forget and phase == "start" and details["generation"] == _OLDEST_GENERATION:
        reference, key = _to_forget.pop()
        table = reference()
        if table is not None:
            table.pop(key, None)


def _let_go_in_time(table: dict[Any, Any], key: Any, kind: type) -> None:
    if kind.__module__ != "builtins" and not _is_kept_by_its_module(kind):
        if _forget_other_classes not in gc.callbacks:
            gc.callbacks.append(_forget_other_classes)
        _to_forget.append((weakref.ref(table), key))


class _AsSeen(NamedTuple):
    """A class, when it first went into a table."""

    members: Mapping[str, Any]  # they stay up to date
    member_count: int
    call: Any
    inner_call: Any


class _Watched(dict[type, _AsSeen]):
    """The classes in all tables, and their bases. A plain dict would take no weak reference."""


_watched = _Watched()


def forget_changed_classes() -> None:
    """That is rare, so it empties every table."""
    for members, count, call, inner_call in [*_watched.values()]:
        if len(members) != count or members.get("__call__") is not call or members.get(INNER_CALL) is not inner_call:
            for table in (*_filled_tables.values(), _watched):
                table.clear()
            return


class ClassCache(Cache[Key, Item]):
    """A key is a class, or a tuple that starts with one."""

    def put(self, key: Key, item: Item) -> Item:
        kind: Any = key[0] if isinstance(key, tuple) else key
        _let_go_in_time(self, key, kind)
        _filled_tables[id(self)] = self
        for base in (Tensor if kind is Handle else kind).__mro__:
            if not (base.__flags__ & _IMMUTABLE or base in _watched):
                _let_go_in_time(_watched, base, base)
                members = vars(base)
                _watched[base] = _AsSeen(members, len(members), members.get("__call__"), members.get(INNER_CALL))
        return super().put(key, item)


class ByClass(ClassCache[type, Callable[..., Any]]):
    """What to do at one place in the code, by an object's class. Rewritten code reads `table[type(owner)](owner)`."""

    # It is a constant of a code object, which some tools hash.
    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__

    def __init__(self, make: Callable[[type], Callable[..., Any]]) -> None:
        super().__init__(_CLASSES, make)

    def apply(self, owner: Any) -> Any:
        """For an owner that is no variable, and so cannot be named twice."""
        return self[type(owner)](owner)
