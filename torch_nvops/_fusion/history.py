"""The steps that a call has recorded so far. A call that repeats an earlier one pays one look-up for each."""

from functools import lru_cache
from typing import Any

import torch

from .._program.dtypes import HALVES, SUPPORTED, Kind
from .._program.program import Program, extract
from .._program.steps import Step, result_kind

MAX_STEPS = 256


class History:
    """Immutable, and compared by identity."""

    __slots__ = ("default", "last", "steps")

    def __init__(self, steps: tuple[Step, ...], default: torch.dtype) -> None:
        self.steps, self.default, self.last = steps, default, len(steps) - 1


EMPTY = {default: History((), default) for default in SUPPORTED}  # by torch's default dtype


@lru_cache(maxsize=2048)
def with_leaf(history: History, name: str, kind: Kind) -> History:
    return History((*history.steps, Step(name, (), kind)), history.default)


@lru_cache(maxsize=4096)
def with_step(history: History, name: str, detail: Any, widened: bool, *operands: int) -> History:
    steps = history.steps
    if sum(bool(step.operands) for step in steps) == MAX_STEPS:
        raise ValueError(f"fuse: the function has more than {MAX_STEPS} steps, which is the limit; split it")
    kind = result_kind(name, tuple(steps[operand].kind for operand in operands), detail, history.default)
    if widened and kind.dtype in HALVES:
        kind = Kind(torch.float32, kind.weight)
    return History((*steps, Step(name, operands, kind, detail)), history.default)


@lru_cache(maxsize=1024)
def program_of(history: History, *results: int) -> tuple[Program, list[int] | None, list[int] | None]:
    """The program that computes `results`, and which tensors and numbers it reads: None, twice, if it reads all."""
    program, tensor_slots, number_slots = extract(history.steps, results)
    return (program, None, None) if program.steps == history.steps else (program, tensor_slots, number_slots)
