"""Unrolls a program into straight-line code, while Triton compiles the kernel.

The steps are a constant of the kernel, so no source is generated. With the values `(x, 2.0)`:

    Statement(silu, (0,))      values[2] = silu(values[0])
    Statement(mul, (2, 1))     values[3] = mul(values[2], values[1])
"""

from collections.abc import Callable
from dataclasses import dataclass

import triton
import triton.language as tl


@dataclass(frozen=True)
class Statement:
    """A step of a program, as one line of a kernel."""

    formula: Callable[..., tl.tensor]
    operands: tuple[int, ...]  # indices into [*values, *earlier steps]
    dtype: tl.dtype


@dataclass(frozen=True)
class Body:
    """What a kernel computes. Triton cannot pass a plain tuple between functions, but it can pass this."""

    number_types: tuple[tl.dtype, ...]
    steps: tuple[Statement, ...]
    results: tuple[int, ...]


@triton.jit
def tiles_of(numbers: tl.tuple, BODY: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    tiles = ()
    for i in tl.static_range(len(numbers)):
        tiles = tiles + (tl.full((ROWS, COLUMNS), numbers[i], BODY.number_types[i]),)
    return tiles


@triton.jit
def evaluate(values: tl.tuple, BODY: tl.constexpr) -> tl.tuple:
    """`values` are tiles of one rank that broadcast. A step's result has only the shape that its operands give it."""
    for i in tl.static_range(len(BODY.steps)):
        operands = ()
        for j in tl.static_range(len(BODY.steps[i].operands)):
            operands = operands + (values[BODY.steps[i].operands[j]],)
        values = values + (BODY.steps[i].formula(*operands).to(BODY.steps[i].dtype),)
    results = ()
    for i in tl.static_range(len(BODY.results)):
        results = results + (values[BODY.results[i]],)
    return results
