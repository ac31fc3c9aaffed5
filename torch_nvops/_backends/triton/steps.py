"""Code as the steps that a kernel unrolls.

A kernel keeps one tuple of values: what it has read, then the numbers, then each step's result. A
step names a Triton function and its operands' places in that tuple. For `silu(x) * 2` in float32:

    0  read x        1  number        2  silu(0)        3  mul(2, 1)
"""

import pkgutil
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch

from ... import triton_kernels
from ..._ir.graph import Code, Graph, Instruction, Node, picker
from ..._ir.op import BITS, CONSTANT, NUMBER, OPS, TENSOR, Kind
from ..._ops.index import index
from ..._ops.rows import row_sum
from ...triton_kernels.row_reductions import divided_by_row, odd_row_sum
from ...triton_kernels.steps import Body, Statement
from .blocks import GROUP
from .launch import TRITON_TYPES
from .lookups import LOAD_AT
from .precision import is_short_quotient, shortened

Formula = Callable[..., object]  # a Triton function

# The Triton functions that the records name. A wrong name fails here, at import.
KERNELS: dict[str, Formula] = {
    name: pkgutil.resolve_name(f"{triton_kernels.__name__}.{name}")
    for op in (*OPS.values(), LOAD_AT)
    for name in (op.kernel, op.short_kernel)
    if name
}


class Unrolled(NamedTuple):
    reads: list[Instruction]  # tensors, bit masks and indices
    numbers: list[Instruction]  # constants too: as arguments they cost nothing, and need no case
    steps: tuple[Statement, ...]
    results: tuple[int, ...]
    constants: list[float | None]  # by number. None for those that the call gives.
    # Takes `[*constants, *the call's numbers]`, and gives the kernel's numbers.
    pick_numbers: Callable[[Sequence[float | None]], Sequence[float]]

    @property
    def number_types(self) -> tuple[torch.dtype, ...]:
        return tuple(number.dtype for number in self.numbers)

    @property
    def body(self) -> Body:
        number_types = tuple(TRITON_TYPES[dtype] for dtype in self.number_types)
        return Body(number_types, self.steps, self.results)


def with_indices(code: Code) -> Code:
    """Noise as ordinary steps: each takes the index as its first operand, in the place of a detail."""

    def with_index(graph: Graph, position: int, operands: list[Node]) -> Node:
        each = code.instructions[position]
        if each.op.kind is not Kind.RANDOM or each.op is index or each.detail is None:
            return graph.copy(each, operands)
        indices = graph.add(index, (), torch.int64, each.detail, each.width)
        return graph.copy(each._replace(detail=None), [indices, *operands])

    return code.rebuilt(with_index)


def _formulas(code: Code, dtypes: tuple[torch.dtype, ...]) -> dict[int, Formula]:
    """The Triton function for each position that is a step."""
    short = shortened(code, dtypes)
    chosen = {}
    for position, (op, operands, *_) in enumerate(code.instructions):
        assert op.kind is not Kind.VIEW
        if op is row_sum and code.instructions[operands[0]].width % GROUP:
            chosen[position] = odd_row_sum
        elif position in short and op.short_kernel:
            chosen[position] = KERNELS[op.short_kernel]
        elif is_short_quotient(code, position):
            chosen[position] = divided_by_row
        elif op.kernel:
            chosen[position] = KERNELS[op.kernel]
    return chosen


def _constant(number: Instruction) -> float | None:
    if number.op is NUMBER:
        return None
    return float(number.detail) if number.dtype.is_floating_point else int(number.detail)


@lru_cache(maxsize=1024)
def unroll(code: Code, dtypes: tuple[torch.dtype, ...]) -> Unrolled:
    """For code without views. `dtypes` are those that the results are stored in."""
    code = with_indices(code)
    instructions = dict(enumerate(code.instructions))
    reads = {p: each for p, each in instructions.items() if each.op in (TENSOR, BITS, index)}
    numbers = {p: each for p, each in instructions.items() if each.op in (NUMBER, CONSTANT)}
    formulas = _formulas(code, dtypes)
    places = {position: place for place, position in enumerate([*reads, *numbers, *formulas])}

    steps = []
    for position, formula in formulas.items():
        operands = tuple(places[operand] for operand in instructions[position].operands)
        steps.append(Statement(formula, operands, TRITON_TYPES[instructions[position].dtype]))

    sources = []
    for i, number in enumerate(numbers.values()):
        sources.append(len(numbers) + number.detail if number.op is NUMBER else i)
    return Unrolled(
        reads=list(reads.values()),
        numbers=list(numbers.values()),
        steps=tuple(steps),
        results=tuple(places[result] for result in code.results),
        constants=[_constant(number) for number in numbers.values()],
        pick_numbers=picker(sources),
    )
