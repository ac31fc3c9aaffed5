"""A recorded expression as a list of steps.

It holds no tensors, no numbers, and no sizes but those of slices, so one program serves many calls and
can key a cache. For `silu(x + bias) * 2.0`:

    0 tensor      2 add 0 1     4 number
    1 tensor      3 silu 2      5 mul 3 4    → result

A call then brings its tensors and its numbers in the order of those leaves. The place of each is its *slot*.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .dtypes import NUMBER_TYPES, SUPPORTED, TYPES, Type, Weight, computed_in
from .frames import Dims
from .graph import reachable
from .op import NUMBER, OPS, TENSOR, Kind, Op
from .scalars import as_on_gpu, reciprocal
from .value import Value, check_length, result_type

Rounding = Literal["once", "torch"]
DeviceRounding = Rounding | Literal["torch on the CPU"]  # which treats scalars in its own way


class Step(NamedTuple):
    """An operation on earlier steps, or a leaf: the call's next tensor or number."""

    op: Op
    operands: tuple[int, ...]
    type: Type  # of the result, as torch would type it
    detail: Any = None


@dataclass(frozen=True, eq=False)
class Program:
    """Equal programs are one object, so it is quick to hash.

    All its tensors broadcast to one shape, which every result has. A program that works `by_rows` broadcasts all but
    the last dimension, and each result has its own width. In one that `is_staged`, each step has the shape that
    torch would give it.
    """

    steps: tuple[Step, ...]
    results: tuple[int, ...]
    rounding: DeviceRounding
    by_rows: bool
    is_derived: bool = False  # it is a derivative, so its own gradients are zeros where others have none

    @cached_property
    def dtypes(self) -> tuple[torch.dtype, ...]:
        return tuple(self.steps[result].type.dtype for result in self.results)

    @cached_property
    def is_staged(self) -> bool:
        return any(step.op.kind is Kind.STAGED for step in self.steps)

    @cached_property
    def has_rows(self) -> list[bool]:
        """For each tensor, whether its last dimension is a row, whose width the code must know."""
        tensors = [position for position, step in enumerate(self.steps) if step.op is TENSOR]
        if not self.is_staged:
            return [self.by_rows] * len(tensors)
        with_rows = _meeting_rows(self.steps)
        return [position in with_rows for position in tensors]

    @cached_property
    def keeping_rank(self) -> Program:
        """No reduction drops a dimension, so that a batch can stand in front of them all."""
        steps = tuple(
            step._replace(detail=replace(step.detail, rank=None)) if isinstance(step.detail, Dims) else step
            for step in self.steps
        )
        return interned_program(steps, self.results, self.rounding, self.by_rows, self.is_derived)

    @cached_property
    def unrounded(self) -> Program:
        """Gives its results in the types that they are computed in."""
        wide = [computed_in(dtype) for dtype in self.dtypes]
        last = [
            Step(OPS["retype"], (result,), TYPES[dtype, Weight.TENSOR], dtype)
            for result, dtype in zip(self.results, wide, strict=True)
        ]
        results = tuple(range(len(self.steps), len(self.steps) + len(last)))
        return interned_program((*self.steps, *last), results, self.rounding, self.by_rows, self.is_derived)

    @cached_property
    def text(self) -> str:
        """The program as an operator's argument. It lives only as long as a trace: nothing stores it."""
        return json.dumps([self.steps, self.results, self.rounding, self.by_rows, self.is_derived], default=_encoded)


def _meeting_rows(steps: Sequence[Step]) -> set[int]:
    """The steps along rows, and all that are linked to them by more than a scalar.

    In `x.logsumexp(-1).sum() / mask.sum()` the mask is not, so its last size may change freely.
    """
    scalars: set[int] = set()
    linked: list[set[int]] = []
    for position, (op, operands, type, detail) in enumerate(steps):
        members = {position, *operands} - scalars
        if op.kind is Kind.LEAF:
            is_scalar = type.weight != Weight.TENSOR
        elif isinstance(detail, Dims):
            is_scalar = detail.rank == 0
        else:
            is_scalar = op.kind is Kind.ELEMENTWISE and scalars.issuperset(operands)
        if is_scalar:
            scalars.add(position)
        touched = [each for each in linked if not each.isdisjoint(members)]
        linked = [each for each in linked if each.isdisjoint(members)]
        linked.append(members.union(*touched))
    return set().union(*(each for each in linked if any(steps[member].op.kind.is_by_rows for member in each)))


interned_program = lru_cache(maxsize=2048)(Program)
_DTYPES = {str(dtype): dtype for dtype in SUPPORTED}


def _encoded(value: Any) -> dict[str, Any]:
    if isinstance(value, Type):
        return {"type": (value.dtype, value.weight)}
    if isinstance(value, range):
        return {"range": (value.start, value.stop, value.step)}
    if isinstance(value, Dims):
        return {"dims": astuple(value)}
    return {"op" if isinstance(value, Op) else "dtype": str(value)}


def _decoded(value: Any) -> Any:
    match value:
        case {"type": parts}:
            return TYPES[_decoded(parts)]
        case {"range": parts}:
            return range(*parts)
        case {"dims": parts}:
            return Dims(*_decoded(parts))
        case {"op": name}:
            return OPS[name]
        case {"dtype": name}:
            return _DTYPES[name]
    return tuple(map(_decoded, value)) if isinstance(value, list) else value


@lru_cache(maxsize=1024)
def parse(text: str) -> Program:
    """The reverse of `Program.text`."""
    steps, *rest = _decoded(json.loads(text))
    return interned_program(tuple(map(Step._make, steps)), *rest)


@lru_cache(maxsize=2048)
def _of_steps(steps: tuple[Step, ...], results: tuple[int, ...], rounding: DeviceRounding) -> Program:
    check_length(sum(step.op.kind is not Kind.LEAF for step in steps))
    return interned_program(steps, results, rounding, any(step.op.kind.is_by_rows for step in steps))


class _Listing:
    """Lists values as steps, each after its operands."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.tensors: list[Tensor] = []
        self.numbers: list[Any] = []
        self._positions: dict[Value | int, int] = {}

    def _add(self, step: Step) -> int:
        self.steps.append(step)
        return len(self.steps) - 1

    def position_of(self, value: Value | float) -> int:
        if not isinstance(value, Value):  # equal numbers stay apart, since they may differ in the next call
            self.numbers.append(value)
            return self._add(Step(NUMBER, (), NUMBER_TYPES[type(value)]))
        key = value if value.tensor is None else id(value.tensor)  # two leaves may stand for one tensor
        if key not in self._positions:
            operands = tuple(map(self.position_of, value.operands))
            self._positions[key] = self._add(Step(value.op, operands, value.type, value.detail))
            if value.tensor is not None:
                self.tensors.append(value.tensor)
        return self._positions[key]


def program_of(values: Sequence[Value], rounding: Rounding = "once") -> tuple[Program, list[Tensor], list[Any]]:
    """The program that computes the values, and the tensors and numbers to call it with."""
    listing = _Listing()
    results = tuple(map(listing.position_of, values))
    steps, tensors, numbers = tuple(listing.steps), listing.tensors, listing.numbers
    if rounding == "once":
        return _of_steps(steps, results, rounding), tensors, numbers

    on_cpu = tuple(tensor.is_cpu for tensor in tensors)
    if all(on_cpu):
        return _of_steps(steps, results, "torch on the CPU"), tensors, numbers
    program, inverted = _on_gpu(_of_steps(steps, results, rounding), on_cpu)
    for slot in inverted:
        numbers[slot] = reciprocal(numbers[slot])
    return program, tensors, numbers


@lru_cache(maxsize=2048)
def _on_gpu(program: Program, on_cpu: tuple[bool, ...]) -> tuple[Program, list[int]]:
    steps, inverted = as_on_gpu(program.steps, on_cpu)
    return interned_program(tuple(steps), program.results, program.rounding, program.by_rows), inverted


def one_step(op: Op, types: Sequence[Type], default: torch.dtype) -> Program:
    """An operation on leaves of these types. `default` is torch's default dtype."""
    leaves = [Step(NUMBER if each.weight == Weight.NUMBER else TENSOR, (), each) for each in types]
    step = Step(op, tuple(range(len(types))), result_type(op, None, default, False, *types))
    return _of_steps((*leaves, step), (len(types),), "once")


@lru_cache(maxsize=1024)
def part_of(program: Program, results: tuple[int, ...]) -> tuple[Program, list[int], list[int]]:
    """The program that computes these steps, and the slots of the tensors and numbers that it reads."""
    steps = program.steps
    moved = reachable([step.operands for step in steps], results)
    needed = [steps[old]._replace(operands=tuple(moved[o] for o in steps[old].operands)) for old in moved]

    def slots(op: Op) -> list[int]:
        positions = [position for position, step in enumerate(steps) if step.op is op]
        return [slot for slot, position in enumerate(positions) if position in moved]

    part = _of_steps(tuple(needed), tuple(moved[result] for result in results), program.rounding)
    return part, slots(TENSOR), slots(NUMBER)


def with_tensor_at(program: Program, position: int) -> Program:
    """Reads one more tensor in the place of this step."""
    steps = list(program.steps)
    steps[position] = Step(TENSOR, (), steps[position].type)
    return interned_program(tuple(steps), program.results, program.rounding, program.by_rows)
