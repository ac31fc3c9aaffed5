"""What a call keeps for backward if it is not fused. A patched model may never keep more than that.

Each record names one of these rules as its `torch_keeps`:

    exp      keeps_result          its derivative is its result
    sin      keeps_operands
    add      keeps_nothing

A rule may leave something out, which only hides a gain. It must never name more than is kept.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch


class Sized(NamedTuple):
    shape: Sequence[int]
    dtype: torch.dtype

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.elements * self.dtype.itemsize


class UnfusedCall(NamedTuple):
    operands: Sequence[Sized]  # its tensors, in the order of its arguments, and then any seed
    needs: Sequence[bool]  # marks those that want a gradient
    result: Sized
    writes: bool  # into its first operand
    args: Sequence[Any]  # as they were written, with a stand-in for each tensor
    kwargs: dict[str, Any]
    statistic_size: int  # the bytes of a mean or a deviation: a GPU keeps those in float32 at least


class Kept(NamedTuple):
    operands: Sequence[int] = ()  # by their places
    result: bool = False
    hidden_bytes: int = 0  # in tensors that the program never sees: masks, statistics, intermediates


KeepingRule = Callable[[UnfusedCall], Kept]


def keeps_nothing(call: UnfusedCall) -> Kept:
    return Kept()


def keeps_result(call: UnfusedCall) -> Kept:
    return Kept(result=True)


def keeps_operands(call: UnfusedCall) -> Kept:
    return Kept(range(len(call.operands)))


def keeps_operands_or_overwritten(call: UnfusedCall) -> Kept:
    """In place, the derivative is taken from the result. Other operators then keep a copy of their input."""
    return keeps_result(call) if call.writes else keeps_operands(call)


def keeps_mask(call: UnfusedCall) -> Kept:
    return Kept([[operand.dtype for operand in call.operands].index(torch.bool)])


def keeps_operands_and_statistics(count: int) -> KeepingRule:
    """For a norm with so many numbers for each row."""

    def rule(call: UnfusedCall) -> Kept:
        normalised_shape = call.kwargs.get("normalized_shape") or call.args[1]
        rows = math.prod(call.result.shape[: -len(normalised_shape)])
        return Kept(range(len(call.operands)), hidden_bytes=count * rows * call.statistic_size)

    return rule
