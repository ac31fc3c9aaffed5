"""Code as the steps that a kernel unrolls."""

import pkgutil
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from ... import triton_kernels
from ..._ir.graph import Code, Graph, Instruction, Node, picker
from ..._ir.op import BITS, CONSTANT, NUMBER, OPS, TENSOR, Kind
from ..._ops.index import index
from ..._ops.rows import row_sum
from ...triton_kernels.row_reductions import divided_by_row, odd_row_sum
from ...triton_kernels.steps import Statement
from .launch import TRITON_TYPES
from .precision import is_short_quotient, shortened

# The Triton functions that the records name. A wrong name fails here, at import.
KERNELS: dict[str, Any] = {
    name: pkgutil.resolve_name(f"{triton_kernels.__name__}.{name}")
    for op in OPS.values()
    for name in (op.kernel, op.short_kernel)
    if name
}
UNUSED_POINTER = 0  # an index has no memory, so the first result stands in its place among the pointers
_PYTHON_TYPES = {torch.bool: int, torch.int64: int}


class Unrolled(NamedTuple):
    reads: list[Instruction]  # tensors, bit masks and indices
    numbers: list[Instruction]  # constants too: as arguments they cost nothing, and need no case of their own
    steps: tuple[Statement, ...]
    results: tuple[int, ...]
    constants: list[Any]
    pick_numbers: Callable[[Sequence[Any]], Sequence[Any]]  # the kernel's, from `[*constants, *the call's numbers]`


def with_indices(code: Code) -> Code:
    """Noise as ordinary steps: each takes the index as its first operand, in the place of a detail."""
    graph, nodes = Graph(), list[Node]()
    for op, positions, dtype, detail, width in code.instructions:
        operands = [nodes[position] for position in positions]
        if op.kind is Kind.RANDOM and op is not index and detail is not None:
            operands.insert(0, graph.add(index, (), torch.int64, detail, width))
            detail = None
        nodes.append(graph.add(op, operands, dtype, detail, width))
    return graph.extract([nodes[result].position for result in code.results], is_exact=code.is_exact)


def kernels_of(code: Code, dtypes: tuple[torch.dtype, ...]) -> dict[int, Any]:
    """The Triton function for each position that has one. `dtypes` are those that the results are stored in."""
    short, chosen = shortened(code, dtypes), {}
    for position, (op, operands, *_) in enumerate(code.instructions):
        if op is row_sum and code.instructions[operands[0]].width % 8:
            chosen[position] = odd_row_sum
        elif position not in short and is_short_quotient(code, position):
            chosen[position] = divided_by_row
        elif name := (position in short and op.short_kernel) or op.kernel:
            chosen[position] = KERNELS[name]
    return chosen


@lru_cache(maxsize=1024)
def unroll(code: Code, dtypes: tuple[torch.dtype, ...]) -> Unrolled:
    """For code without views."""
    code = with_indices(code)
    instructions, kernels = code.instructions, kernels_of(code, dtypes)
    reads = [p for p, each in enumerate(instructions) if each.op in (TENSOR, BITS, index)]
    numbers = [p for p, each in enumerate(instructions) if each.op in (NUMBER, CONSTANT)]
    place = {position: i for i, position in enumerate(reads + numbers)}
    steps: list[Statement] = []
    for position, kernel in kernels.items():
        op, operands, dtype, *_ = instructions[position]
        assert op.kind is not Kind.VIEW
        steps.append(Statement(kernel, tuple(place[operand] for operand in operands), TRITON_TYPES[dtype]))
        place[position] = len(reads) + len(numbers) + len(steps) - 1
    given = [instructions[p] for p in numbers]
    return Unrolled(
        [instructions[p] for p in reads],
        given,
        tuple(steps),
        tuple(place[result] for result in code.results),
        [_PYTHON_TYPES.get(each.dtype, float)(each.detail) for each in given],
        picker([len(given) + each.detail if each.op is NUMBER else i for i, each in enumerate(given)]),
    )
