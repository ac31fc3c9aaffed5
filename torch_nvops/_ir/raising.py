"""From code back to a program, the reverse of lowering.

Under a transform or a mode, a backward pass has to go through the dispatcher, where `_fused` takes
only programs. Each instruction becomes a step, and all that is not computed becomes an argument.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from .dtypes import NUMBER_TYPES, TYPES, Weight
from .frames import Frame
from .graph import Code
from .op import CONSTANT, COUNT, NUMBER, OPS, TENSOR, Kind, Op
from .program import Program, Step, interned_program


class Raised(NamedTuple):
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
    return Raised(interned_program(tuple(steps), results, "once", code.by_rows, True), list(tensors), numbers)
