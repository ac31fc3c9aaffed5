"""The steps that a call has recorded so far. A call that repeats an earlier one pays one look-up for each."""

from functools import lru_cache
from typing import Any

import torch

from .._ir.dtypes import HALVES, NUMBER_KINDS, SUPPORTED, TENSOR_KINDS, Kind, check_dtype
from .._ir.program import Program, extract
from .._ir.steps import Step, result_kind

MAX_STEPS = 256


class History:
    """Immutable, and compared by identity."""

    __slots__ = ("default", "last", "steps")

    def __init__(self, steps: tuple[Step, ...], default: torch.dtype) -> None:
        self.steps, self.default, self.last = steps, default, len(steps) - 1


EMPTY = {default: History((), default) for default in SUPPORTED}  # by torch's default dtype


@lru_cache(maxsize=2048)
def with_tensor(history: History, dtype: torch.dtype, rank: int) -> History:
    check_dtype("fuse", "an operand", dtype)
    return _with_leaf(history, Step("tensor", (), TENSOR_KINDS[dtype][rank > 0]))


@lru_cache(maxsize=2048)
def with_number(history: History, number_type: type) -> History:
    return _with_leaf(history, Step("number", (), NUMBER_KINDS[number_type]))


@lru_cache(maxsize=2048)
def _with_leaf(history: History, leaf: Step) -> History:
    return History((*history.steps, leaf), history.default)


@lru_cache(maxsize=4096)
def with_step(history: History, name: str, detail: Any, widened: bool, *operands: int) -> History:
    steps = history.steps
    if sum(bool(step.operands) for step in steps) == MAX_STEPS:
        raise ValueError(f"fuse: the function has more than {MAX_STEPS} steps, which is the limit; split it")
    kind = result_kind(name, tuple(steps[operand].kind for operand in operands), detail, history.default)
    if widened and kind.dtype in HALVES:
        kind = Kind(torch.float32, kind.weight)
    return History((*steps, Step(name, operands, kind, detail)), history.default)


@lru_cache(maxsize=2048)
def with_step_on_number(history: History, name: str, operand: int, number_type: type) -> History:
    return with_step(with_number(history, number_type), name, None, False, operand, history.last + 1)


@lru_cache(maxsize=1024)
def program_of(history: History, *results: int) -> tuple[Program, list[int] | None, list[int] | None]:
    """The program that computes `results`, and which tensors and numbers it reads: None, twice, if it reads all."""
    program, tensor_slots, number_slots = extract(history.steps, results)
    return (program, None, None) if program.steps == history.steps else (program, tensor_slots, number_slots)
