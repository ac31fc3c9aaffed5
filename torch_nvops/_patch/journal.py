"""The data that a patched module holds: its options, and what its calls have done."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from .._record.signatures import Line

STATE = "_nvops_patch"  # the attribute that holds a module's notes. Pickles name it, so it can never change.
EXCLUDED = False  # in the place of notes

_OLDER_EVENTS = 1024  # a number that changes at every step makes a new event each time
_stamps = itertools.count(1)


class Options(NamedTuple):
    recompute: bool = False
    excluded_classes: tuple[type, ...] = ()  # they hold for modules that are added later, too


class Place(NamedTuple):
    """Where in a model something happens."""

    notes: Notes  # of the innermost patched module that is running
    line: Line | None  # on which the model's own code called that module


class Event(NamedTuple):
    """Something that the report tells. Calls log these as plain tuples, which are quicker to make."""

    source: Any  # an action, a function that we leave to torch, or a reason
    first: Place
    last: Place
    detail: Any  # whatever else tells it from others. For a run: the launch, its numbers, and whether it may keep any
    sizes: Any  # the signatures of an action's steps, or bytes
    plan: Any


_identity_of = itemgetter(slice(4))


class Journal:
    """The events of the calls that began at one module."""

    def __init__(self) -> None:
        self.latest: Sequence[Any] = ()
        self.stamp = 0  # later calls have larger ones
        self.history: dict[Any, Any] = {}  # the latest of each event

    def add_call(self, events: Sequence[Any]) -> None:
        self.latest = events
        self.stamp = next(_stamps)
        self.history.update(zip(map(_identity_of, events), events, strict=True))
        if len(self.history) > 2 * (len(events) + _OLDER_EVENTS):
            recent = [*list(self.history.values())[-_OLDER_EVENTS:], *events]
            self.history = dict(zip(map(_identity_of, recent), recent, strict=True))


class Notes:
    """All that a patched instance holds. It refers to no module, so any copy of the instance can share it."""

    def __init__(self, module_class: type, options: Options, is_root: bool) -> None:
        self.module_class = module_class
        self.options = options
        self.is_root = is_root  # it was given to `nv.patch` itself
        self.own_journal = Journal()
        self.journal: Journal | None = None  # of the latest call that reached this module
        self.place = Place(self, None)

    def entered(self, line: Line | None, journal: Journal) -> Place:
        """Notes that a call has reached the module from this line."""
        self.journal = journal
        if self.place.line is not line:
            self.place = Place(self, line)
        return self.place

    def __reduce__(self) -> Any:
        from .install import restore  # it imports this module

        return restore, (self.module_class, "notes", (*self.options, self.is_root))


def notes_in(module: Any) -> Notes | None:
    """None unless the module is patched."""
    state = module.__dict__.get(STATE)
    if state and type(state) is not Notes:  # pickles of 0.1.0 and 0.2.0 have True or "recompute"
        state = module.__dict__[STATE] = Notes(type(module), Options(recompute=state == "recompute"), is_root=True)
    return state or None
