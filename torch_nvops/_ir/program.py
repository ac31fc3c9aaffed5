"""A recorded expression as a list of steps. It holds no tensors and no sizes but those of slices, so it keys caches."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .dtypes import NUMBER_TYPES, SUPPORTED, TYPES, Type, Weight, computed_in
from .graph import Code, reachable
from .op import CONSTANT, NUMBER, OPS, TENSOR, Kind, Op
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
    the last dimension, and each result has its own width. A total is then summed to one number.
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
    def totals(self) -> tuple[bool, ...]:
        return tuple(self.steps[result].op is OPS["total"] for result in self.results)

    @cached_property
    def without_totals(self) -> Program:
        """Gives each total's terms in its place, unrounded."""

        def terms(step: Step) -> Step:
            return step._replace(op=OPS["terms"], type=TYPES[computed_in(step.type.dtype), Weight.TENSOR])

        steps = tuple(terms(step) if step.op is OPS["total"] else step for step in self.steps)
        return _interned(steps, self.results, self.rounding, self.by_rows, self.is_derived)

    @cached_property
    def text(self) -> str:
        """The program as an operator's argument. It lives only as long as a trace: nothing stores it."""
        return json.dumps([self.steps, self.results, self.rounding, self.by_rows, self.is_derived], default=_encoded)


_interned = lru_cache(maxsize=2048)(Program)
_is_cpu = attrgetter("is_cpu")
_DTYPES = {str(dtype): dtype for dtype in SUPPORTED}


def _encoded(value: Any) -> dict[str, Any]:
    if isinstance(value, Type):
        return {"type": (value.dtype, value.weight)}
    if isinstance(value, range):
        return {"range": (value.start, value.stop, value.step)}
    return {"op" if isinstance(value, Op) else "dtype": str(value)}


def _decoded(value: Any) -> Any:
    match value:
        case {"type": parts}:
            return TYPES[_decoded(parts)]
        case {"range": parts}:
            return range(*parts)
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
    by_rows = any(step.op.kind.is_by_rows and step.op is not OPS["total"] for step in full)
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


@lru_cache(maxsize=1024)
def raised(code: Code, dtypes: tuple[torch.dtype, ...]) -> tuple[Program, list[int], list[int]]:
    """Derived code as a program with results of these types, so that it can go wherever a recorded one can.

    Also gives the positions in the code that become its tensors, noise among them, and those that become its numbers.
    """
    steps: list[Step] = []
    places, tensors, numbers = list[int](), list[int](), list[int]()
    for position, (op, operands, dtype, detail, _) in enumerate(code.instructions):
        if op in (NUMBER, CONSTANT):
            numbers.append(position)
            steps.append(Step(NUMBER, (), NUMBER_TYPES[float if dtype.is_floating_point else int]))
            steps.append(Step(OPS["cast"], (len(steps) - 1,), TYPES[dtype, Weight.TENSOR], dtype))
        elif op.kind in (Kind.LEAF, Kind.RANDOM):
            tensors.append(position)
            steps.append(Step(TENSOR, (), TYPES[dtype, Weight.TENSOR]))
        else:
            own = tuple(places[operand] for operand in operands)
            steps.append(Step(OPS["cast"] if op is OPS["convert"] else op, own, TYPES[dtype, Weight.TENSOR], detail))
        places.append(len(steps) - 1)
    for result, dtype in zip(code.results, dtypes, strict=True):
        steps.append(Step(OPS["retype"], (places[result],), TYPES[dtype, Weight.TENSOR], dtype))
    results = tuple(range(len(steps) - len(dtypes), len(steps)))
    return _interned(tuple(steps), results, "once", code.by_rows, True), tensors, numbers
