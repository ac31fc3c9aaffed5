"""Reading an attribute. That may run a property, a `__getattr__` or a `__getattribute__`, which might write.

While steps are pending, such code is entered, so that they are computed only if it does. Otherwise it runs as it is,
which is quicker. Its own arithmetic is never fused.
"""

import inspect
from collections.abc import Callable
from operator import attrgetter
from types import FunctionType
from typing import Any

from torch import nn

from ..._compat import REGISTRIES
from ..._record.handles import Handle
from ..claims import Bundle, borrowed, real, thread
from .classes import ClassCache
from .known import is_python_member
from .quiet import is_quiet

Enter = Callable[[Any], Callable[..., Any]]  # gives what to call in a function's place
_MODULE_GETATTR = nn.Module.__getattr__
_PARAMETERS, _BUFFERS, _MODULES = REGISTRIES


def _is_computed(member: object) -> bool:
    """Whether looking up this member of a class runs Python code."""
    return type(member) is property or is_python_member(type(member), "__get__")


def without_fallback(enter: Enter, owner: Any, name: str) -> Any:
    """`object.__getattribute__`."""
    member = _computed_member(type(owner), name) if _IS_COMPUTED[type(owner), name] else None
    if type(member) is property and member.fget is not None:
        return real(enter(member.fget)(owner))
    if member is not None:
        thread.recorder.flush()
    return object.__getattribute__(owner, name)


def _computed_member(kind: type, name: str) -> Any:
    member = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)
    return member if _is_computed(member) and not getattr(member, "is_quiet", False) else None


_IS_COMPUTED: ClassCache[tuple[type, str], bool] = ClassCache(8192, lambda key: _computed_member(*key) is not None)


def _in_full(enter: Enter, name: str, owner: Any) -> Any:
    """As Python does it."""
    kind = type(owner)
    try:
        if type(kind.__getattribute__) is FunctionType:
            return real(enter(kind.__getattribute__)(owner, name))
        return without_fallback(enter, owner, name)
    except AttributeError:
        fallback = inspect.getattr_static(kind, "__getattr__", None)
        if fallback is None:
            raise
    return real(enter(fallback)(owner, name))


def _with_care(enter: Enter, name: str) -> Callable[[Any], Any]:
    def get(owner: Any) -> Any:
        recorder = thread.recorder
        if recorder.has_pending_steps():
            return recorder.run_paused(_in_full, enter, name, owner)
        recorder.modes = None
        return getattr(owner, name)

    return get


def _part_getter(name: str) -> Callable[[nn.Module], Any]:
    """Python gets to a module's parts only by raising and catching an error."""

    def get(module: nn.Module) -> Any:
        state = module.__dict__
        if name in state:
            return state[name]
        try:
            for registry in (_MODULES, _PARAMETERS, _BUFFERS):  # a name is in one at most
                if name in state[registry]:
                    return state[registry][name]
        except KeyError:  # `__init__` has not run
            pass
        return getattr(module, name)

    return get


def is_plain_part(kind: type, name: str) -> bool:
    """Whether the class is a module's, and leaves this name to the instance and its registries."""
    is_usual = (
        kind.__getattribute__ is object.__getattribute__ and getattr(kind, "__getattr__", None) is _MODULE_GETATTR
    )
    return is_usual and not any(name in vars(base) for base in kind.__mro__)


def getter_for(enter: Enter, name: str, kind: type) -> Callable[[Any], Any]:
    """What reads this attribute from an owner of this class. It has an ANY claim on the owner."""
    plain = attrgetter(name) if "." not in name else lambda owner: getattr(owner, name)
    if kind is Handle or kind is Bundle:
        obtain = borrowed if name == "requires_grad" else real
        return lambda owner: plain(obtain(owner))
    fallback = inspect.getattr_static(kind, "__getattr__", None)
    has_own_lookup = is_python_member(kind, "__getattribute__")
    if has_own_lookup or _IS_COMPUTED[kind, name]:
        if fallback in (None, _MODULE_GETATTR) and is_quiet(kind, name):
            return plain
        is_usual = has_own_lookup or kind.__getattribute__ is object.__getattribute__
        return _with_care(enter, name) if is_usual else lambda owner: plain(_flushed(owner))
    if type(fallback) is not FunctionType or any(name in vars(base) for base in kind.__mro__):
        return plain
    if fallback is _MODULE_GETATTR:
        return _part_getter(name)
    return _with_care(enter, name) if kind.__getattribute__ is object.__getattribute__ else plain


def _flushed(owner: Any) -> Any:
    thread.recorder.flush()
    return owner
