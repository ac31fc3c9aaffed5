"""The package's one kind of table that must not grow without end."""

import weakref
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, TypeVar

Key = TypeVar("Key")
Item = TypeVar("Item")


class Cache(OrderedDict[Key, Item]):
    """A dict that forgets its oldest entry when it is full. A hit costs what it costs in any dict.

    After `squares = Cache(2, lambda n: n * n)` and reading `squares[2]`, `[3]` and `[4]`, it holds the last two.
    """

    def __init__(self, capacity: int, make: Callable[[Key], Item] | None = None) -> None:
        """With `make`, a missing entry is made from its key."""
        self.capacity = capacity
        self.make = make

    def __missing__(self, key: Key) -> Item:
        if self.make is None:
            raise KeyError(key)
        return self.put(key, self.make(key))

    def put(self, key: Key, item: Item) -> Item:
        self[key] = item
        if len(self) > self.capacity:
            with suppress(KeyError):  # another thread may have emptied it meanwhile
                self.popitem(last=False)
        return item


def cached_method(method: Any, capacity: int = 256) -> Callable[..., Any]:
    """A bound method's recent results, for its own instance to hold. That makes no reference cycle."""
    return lru_cache(capacity)(partial(method.__func__, weakref.proxy(method.__self__)))


# Plans hold loaded kernels, so they must go when the tuning or the loader is changed.
_plan_caches: list[Any] = []
_plan_tables: weakref.WeakValueDictionary[int, Cache[Any, Any]] = weakref.WeakValueDictionary()


def plan_cache(function: Callable[..., Item]) -> Callable[..., Item]:
    _plan_caches.append(lru_cache(maxsize=4096)(function))
    return _plan_caches[-1]


def plan_table(capacity: int) -> Cache[Any, Any]:
    table: Cache[Any, Any] = Cache(capacity)
    _plan_tables[id(table)] = table
    return table


def forget_plans() -> None:
    for cache in _plan_caches:
        cache.cache_clear()
    for table in [*_plan_tables.values()]:
        table.clear()
