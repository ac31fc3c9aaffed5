"""A recorded expression as a list of steps. It holds no tensors and no sizes but those of slices, so it keys caches."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property, lru_cache
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .dtypes import NUMBER_TYPES, SUPPORTED, TYPES, Type, Weight, computed_in
from .frames import Dims, Frame
from .graph import Code, reachable
from .op import CONSTANT, COUNT, NUMBER, OPS, TENSOR, Kind, Op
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
        return _interned(steps, self.results, self.rounding, self.by_rows, self.is_derived)

    @cached_property
    def unrounded(self) -> Program:
        """Gives its results in the types that they are computed in."""
        wide = [computed_in(dtype) for dtype in self.dtypes]
        last = [
            Step(OPS["retype"], (result,), TYPES[dtype, Weight.TENSOR], dtype)
            for result, dtype in zip(self.results, wide, strict=True)
        ]
        results = tuple(range(len(self.steps), len(self.steps) + len(last)))
        return _interned((*self.steps, *last), results, self.rounding, self.by_rows, self.is_derived)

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


_interned = lru_cache(maxsize=2048)(Program)
_is_cpu = attrgetter("is_cpu")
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
    steps, *rest = _decoded(json.loads(text))
    return _interned(tuple(map(Step._make, steps)), *rest)


@lru_cache(maxsize=2048)
def _of_steps(rounding: DeviceRounding, results: tuple[int, ...], *steps: Any) -> Program:
    """A leaf is given as its type alone."""

    def step_of(each: Any) -> Step:
        if isinstance(each, Type):
            return Step(NUMBER if each.weight == Weight.NUMBER else TENSOR, (), each)
        return Step._make(each)

    check_length(sum(not isinstance(each, Type) for each in steps))
    full = tuple(map(step_of, steps))
    by_rows = any(step.op.kind.is_by_rows for step in full)
    return _interned(full, results, rounding, by_rows)


def _list(values: Sequence[Any], places: dict[Any, int], steps: list, tensors: list, numbers: list) -> tuple[int, ...]:
    positions: tuple[int, ...] = ()
    for value in values:
        if type(value) is not Value:
            positions += (len(steps),)
            steps.append(NUMBER_TYPES[type(value)])
            numbers.append(value)
            continue
        key = value if (tensor := value.tensor) is None else id(tensor)
        if key not in places:
            if tensor is None:
                step: Any = value.op, _list(value.operands, places, steps, tensors, numbers), value.type, value.detail
            else:
                step = value.type
                tensors.append(tensor)
            places[key] = len(steps)
            steps.append(step)
        positions += (places[key],)
    return positions


def program_of(values: Sequence[Value], rounding: Rounding = "once") -> tuple[Program, list[Tensor], list[Any]]:
    """The program that computes the values, and the tensors and numbers to call it with."""
    steps: list[Any] = []
    tensors: list[Tensor] = []
    numbers: list[Any] = []
    results = _list(values, {}, steps, tensors, numbers)
    if rounding == "once":
        return _of_steps(rounding, results, *steps), tensors, numbers
    on_cpu = tuple(map(_is_cpu, tensors))
    if all(on_cpu):
        return _of_steps("torch on the CPU", results, *steps), tensors, numbers
    program, inverted = _on_gpu(_of_steps(rounding, results, *steps), on_cpu)
    for slot in inverted:
        numbers[slot] = reciprocal(numbers[slot])
    return program, tensors, numbers


@lru_cache(maxsize=2048)
def _on_gpu(program: Program, on_cpu: tuple[bool, ...]) -> tuple[Program, list[int]]:
    steps, inverted = as_on_gpu(program.steps, on_cpu)
    return _interned(tuple(steps), program.results, program.rounding, program.by_rows), inverted


def one_step(op: Op, types: Sequence[Type], default: torch.dtype) -> Program:
    step = op, tuple(range(len(types))), result_type(op, None, default, False, *types), None
    return _of_steps("once", (len(types),), *types, step)


@lru_cache(maxsize=1024)
def part_of(program: Program, results: tuple[int, ...]) -> tuple[Program, list[int], list[int]]:
    """The program that computes these steps, and the slots of the tensors and numbers that it reads."""
    steps = program.steps
    moved = reachable([step.operands for step in steps], results)
    needed = [steps[old]._replace(operands=tuple(moved[o] for o in steps[old].operands)) for old in moved]

    def slots(op: Op) -> list[int]:
        positions = [position for position, step in enumerate(steps) if step.op is op]
        return [slot for slot, position in enumerate(positions) if position in moved]

    return _of_steps(program.rounding, tuple(moved[r] for r in results), *needed), slots(TENSOR), slots(NUMBER)


def with_tensor_at(program: Program, position: int) -> Program:
    """Reads one more tensor in the place of this step."""
    steps = (*program.steps[:position], Step(TENSOR, (), program.steps[position].type), *program.steps[position + 1 :])
    return _interned(steps, program.results, program.rounding, program.by_rows)


class Raised(NamedTuple):
    """Derived code as a program, so that it can go wherever a recorded one can."""

    program: Program
    # What becomes each of its tensors: a position in the code, or a frame. For a frame any tensor of its shape will
    # do, since none of its values is read. A staged step has two such operands, and as its detail the groups of each.
    tensors: list[int | Frame]
    numbers: list[int]  # the positions that become its numbers


@lru_cache(maxsize=1024)
def raised(code: Code, dtypes: tuple[torch.dtype, ...]) -> Raised:
    """With results of these types."""
    steps: list[Step] = []
    tensors: dict[int | Frame, int] = {}  # each with its step
    numbers: list[int] = []

    def add_step(op: Op, operands: Sequence[int], dtype: torch.dtype, detail: Any = None) -> int:
        steps.append(Step(op, tuple(operands), TYPES[dtype, Weight.TENSOR], detail))
        return len(steps) - 1

    def tensor_for(source: int | Frame, dtype: torch.dtype) -> int:
        if source not in tensors:
            tensors[source] = add_step(TENSOR, (), dtype)
        return tensors[source]

    places: list[int] = []  # of each instruction's step
    for position, (op, positions, dtype, detail, _) in enumerate(code.instructions):
        operands = [places[each] for each in positions]
        if op in (NUMBER, CONSTANT, COUNT):
            numbers.append(position)
            steps.append(Step(NUMBER, (), NUMBER_TYPES[float if dtype.is_floating_point else int]))
            places.append(add_step(OPS["cast"], [len(steps) - 1], dtype, dtype))
        elif op.kind in (Kind.LEAF, Kind.RANDOM):
            places.append(tensor_for(position, dtype))
        elif op.kind is Kind.STAGED:
            frames = detail.source, detail.target
            operands += [tensor_for(frame.ungrouped(), torch.uint8) for frame in frames]
            places.append(add_step(op, operands, dtype, tuple(frame.groups for frame in frames)))
        else:
            places.append(add_step(OPS["cast"] if op is OPS["convert"] else op, operands, dtype, detail))

    results = tuple(
        add_step(OPS["retype"], [places[result]], dtype, dtype)
        for result, dtype in zip(code.results, dtypes, strict=True)
    )
    return Raised(_interned(tuple(steps), results, "once", code.by_rows, True), list(tensors), numbers)
