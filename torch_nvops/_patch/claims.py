"""How the program may still use a handle. That decides what is fused, and it follows from the code alone.

Each variable, argument and intermediate result that refers to a handle has a *claim* on it. The rewriter knows every
variable's later uses, and emits the additions and subtractions:

    h = self.a(x)                 ANY            h is passed on below
    residual = h                  ANY + OPERAND  `residual` is only added to something
    y = self.norm(h)              OPERAND        that was the last use of h
    return residual + y           0

A handle is *private* while it has no ANY claim and has never been PUBLIC: then nothing can write to its tensor, hook
it or differentiate by it, now or later. Only a private tensor is kept where torch would not keep it, or is read by a
value that waits while unknown code runs. A claim that is never released, as after an exception, only costs fusion.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from .._record.handles import Handle

OPERAND = 1  # it will only be read by an arithmetic operator
ANY = 1 << 12
PUBLIC = 1 << 48  # a flag: other code has its tensor, or another view of that memory


def level_of(claims: int) -> int:
    """The strongest of them."""
    return next((level for level in (PUBLIC, ANY, OPERAND) if claims >= level), 0)


class _Thread(threading.local):
    recorder: Any = None  # of the patched call that is running


thread = _Thread()


class Bundle:
    """A tuple, a list of arguments or a `**kwargs` that has handles in it. It has one ANY claim on each."""

    __slots__ = ("claims", "is_real", "items")
    items: Any
    claims: int
    is_real: bool  # its items have been replaced by their tensors

    def share(self, claim: int) -> Bundle:
        self.claims += claim
        return self

    def release(self, claim: int) -> None:
        self.claims -= claim
        if not self.claims:
            for each in self.items.values() if type(self.items) is dict else self.items:
                if type(each) in DEFERRED:
                    each.release(ANY)

    def open(self, claim: int = ANY) -> Any:
        """Trades a claim on the bundle for an ANY claim on each of its items."""
        self.claims -= claim
        if self.claims:
            for each in self.items.values() if type(self.items) is dict else self.items:
                if type(each) in DEFERRED:
                    each.claims += ANY
        return self.items

    def __repr__(self) -> str:
        return repr(self.items)


DEFERRED = frozenset((Handle, Bundle))


def bundled(items: Any) -> Any:
    """The tuple, list or dict, as a bundle if there is a handle in it."""
    if not items or DEFERRED.isdisjoint(map(type, items.values() if type(items) is dict else items)):
        return items
    bundle = Bundle()
    bundle.items = items
    bundle.claims = ANY
    bundle.is_real = False
    return bundle


def private_handle(tensor: Tensor, claims: int = ANY) -> Handle:
    """For a tensor that a function we know has just made."""
    handle = Handle()
    handle.tensor = tensor
    handle.claims = claims
    handle.origin = handle.mailbox = None
    return handle


def close_mailbox(handle: Handle) -> None:
    """The program may come to see this value's gradient, so its readers must hand theirs to autograd."""
    if handle.mailbox is not None:
        handle.mailbox.is_open = False


def real(value: Any) -> Any:
    """The value as any code may have it."""
    if type(value) not in DEFERRED:
        return value
    if type(value) is Handle:
        value.claims |= PUBLIC
        tensor = value.tensor
        if tensor is None:
            tensor = thread.recorder.force(value)
        if value.origin is not None:
            value.origin.is_lost = True
        close_mailbox(value)
        return tensor
    if not value.is_real:
        value.is_real = True
        items = value.items
        if type(items) is dict:
            items.update({name: real(each) for name, each in items.items()})
        else:
            value.items = type(items)(map(real, items))
    return value.items


def borrowed(value: Any) -> Any:
    """The value, for a function that only reads it and keeps no alias. This uses up an ANY claim."""
    kind = type(value)
    if kind is Handle:
        value.claims -= ANY
        tensor = value.tensor
        return thread.recorder.force(value) if tensor is None else tensor
    if kind is not Bundle:
        return value
    return real(value) if type(value.items) is dict else type(value.items)(map(borrowed, value.open()))


def look_alike(value: Any) -> Any:
    """Something of the value's class, shape, dtype and device. This uses up an ANY claim."""
    kind = type(value)
    if kind is Handle:
        value.claims -= ANY
        return value.signature.sample if value.tensor is None else value.tensor
    if kind is not Bundle:
        return value
    items = value.open()
    if type(items) is dict:
        return {name: look_alike(each) for name, each in items.items()}
    return type(items)(map(look_alike, items))


def discarded(value: Any) -> Any:
    """Releases the claim of a result that goes into no variable. It can still say its shape and the like."""
    if type(value) in DEFERRED:
        value.release(ANY)
    return value


def release_all(operands: Iterable[Any], claim: int) -> None:
    for each in operands:
        if type(each) is Handle:
            each.claims -= claim
