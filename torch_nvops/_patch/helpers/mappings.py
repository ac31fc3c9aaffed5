"""Reading from a `Mapping` that is written in Python, such as transformers' table of attention functions.

That table is read between RoPE and attention. As unknown code it would end RoPE's run, and autocast's cast could not
join that. So `__getitem__` is entered, as a property is, and pending steps are computed only if it writes.
"""

from collections.abc import Mapping
from types import FunctionType
from typing import Any

from .. import entry
from ..claims import real, thread
from .classes import ClassCache
from .known import is_python_member

_IS_PYTHON_MAPPING: ClassCache[type, bool] = ClassCache(
    1024, lambda kind: issubclass(kind, Mapping) and is_python_member(kind, "__getitem__")
)


def item_of(owner: Any, key: Any) -> Any:
    """`owner[key]`, for an owner whose class we do not know."""
    recorder = thread.recorder
    if _IS_PYTHON_MAPPING[type(owner)] and recorder.has_pending_steps():
        return recorder.run_paused(_entered, type(owner).__getitem__, owner, key)
    recorder.flush()
    return owner[key]


def _entered(method: FunctionType, owner: Any, key: Any) -> Any:
    return real(entry.callee_of(method)(owner, key))


def has_key(owner: Mapping[Any, Any], key: Any) -> bool:
    """`Mapping.__contains__`."""
    try:
        item_of(owner, key)
    except KeyError:
        return False
    return True


def get(self: Mapping[Any, Any], key: Any, default: Any = None) -> Any:
    """`Mapping.get`."""
    try:
        return item_of(self, key)
    except KeyError:
        return default
