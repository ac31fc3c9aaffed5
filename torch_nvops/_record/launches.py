"""A program, with where its tensors and numbers are found on a tape. It holds no tensors, so it serves every call."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from operator import attrgetter, call
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from .._compat import is_watched
from .._ir.graph import picker
from .._ir.program import Rounding, program_of
from .._ir.scalars import reciprocal
from .._ir.value import Refusal, Value
from .._ops.reshaping import View, view_in
from .._runtime.lookup import router_of
from .._runtime.plan import Plan
from .._runtime.run import slots_without_gradient
from .handles import Handle
from .modes import Modes

if TYPE_CHECKING:
    from .tape import Tape

_scalar_of = attrgetter("scalar")


class Source(NamedTuple):
    """One of some given tensors, or a view of it."""

    position: int
    views: tuple[View, ...] = ()

    def viewed(self, view: View) -> Source:
        return Source(self.position, (*self.views, view))

    def tensor(self, tensors: Any) -> Tensor:
        tensor = tensors[self.position]
        for view in self.views:
            tensor = view.of(tensor)
        return tensor


def source_of(value: Value, given: Mapping[Value, int]) -> Source | None:
    """None unless the value is one of those given, or torch's view of one."""
    if value in given:
        return Source(given[value])
    view = view_in(value)
    base = view and source_of(value.operands[0], given)
    return base.viewed(view) if view and base else None


def sources_of(inputs: Sequence[Value] | Mapping[int, Value], steps: Iterable[Value]) -> dict[int, Source]:
    """By a tensor's id: how it comes from the inputs. Steps that move a view down to the leaves make such tensors."""
    numbered = inputs.items() if isinstance(inputs, Mapping) else enumerate(inputs)
    given = {value: position for position, value in numbered}
    found: dict[int, Source] = {}

    for value in (*given, *steps):
        if source := source_of(value, given):
            _add_with_views(found, value, source)
    return found


def _add_with_views(found: dict[int, Source], value: Value, source: Source) -> None:
    if value.tensor is not None:
        found[id(value.tensor)] = source
    for view, viewed in (value.views or {}).items():
        _add_with_views(found, viewed, source.viewed(view))


def _inverted(scalar: float) -> float:
    return reciprocal(float(scalar))


def _prepared(sources: Sequence[Source], cut_off: Sequence[int], on_tape: Any) -> Sequence[Tensor]:
    tensors = [source.tensor(on_tape) for source in sources]
    for slot in cut_off:
        if tensors[slot].requires_grad:
            tensors[slot] = tensors[slot].detach()
    return tensors


class Launch:
    def __init__(self, results: Sequence[Value], tape: Tape, values: Mapping[int, Value], rounding: Rounding) -> None:
        """`values` is the tape's expansion. It raises if one of the program's tensors is not from the tape."""
        self.program, tensors, numbers = program_of(results, rounding)
        self.numbers = tuple(numbers)

        inputs = {position: value for position, value in values.items() if tape.tensors[position] is not None}
        traced = sources_of(inputs, values.values())
        if any(id(tensor) not in traced for tensor in tensors):
            raise Refusal("a step reads a tensor that is no view of an input")
        self.sources = [traced[id(tensor)] for tensor in tensors]
        self._cut_off = slots_without_gradient(self.program)
        # From the tape's inputs, by position, to the program's tensors.
        self.tensors: Callable[[Any], Sequence[Tensor]] = picker([source.position for source in self.sources])
        if self._cut_off or any(source.views for source in self.sources):
            self.tensors = partial(_prepared, self.sources, self._cut_off)

        carriers = {id(tape.handles[position].scalar): position for position in values if position not in inputs}
        as_written = program_of(results)[2] if rounding == "torch" else self.numbers
        carried = [slot for slot, number in enumerate(as_written) if id(number) in carriers]
        self.pick_carriers = picker([carriers[id(as_written[slot])] for slot in carried])  # from a list by position
        self._has_scalars = bool(carried)
        # Torch on a GPU divides by a number as a product with its reciprocal.
        self._conversions = [float if as_written[slot] is self.numbers[slot] else _inverted for slot in carried]
        slots = range(len(self.numbers))
        self._pick_numbers = picker([len(slots) + carried.index(slot) if slot in carried else slot for slot in slots])

    def direct_plan(self, modes: Modes, tensors: Sequence[Tensor]) -> Plan | None:
        return None if is_watched() else router_of(self.program, modes.backend, modes.is_grad_enabled).plan(tensors)

    def numbers_for(self, handles: Sequence[Handle]) -> Sequence[Any]:
        return self.numbers_with(map(_scalar_of, self.pick_carriers(handles))) if self._has_scalars else self.numbers

    def numbers_with(self, scalars: Iterable[float]) -> Sequence[Any]:
        """`scalars` are those of the steps that `pick_carriers` picks."""
        return self._pick_numbers((*self.numbers, *map(call, self._conversions, scalars)))
