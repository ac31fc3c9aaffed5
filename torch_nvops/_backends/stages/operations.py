"""The instructions that exist only while code is being split into stages."""

import copy
from functools import cache

from ..._ir.graph import Node
from ..._ir.op import OPS, Kind, Op
from ..._ops.rows import row_max, row_sum


def _marker(name: str) -> Op:
    return Op(name, Kind.LEAF)  # it is never computed, so it needs none of an operation's rules


# A value that one stage writes to memory, and later ones read.
STORED = _marker("stored")
# A result of the task. The detail is its slot.
WRITTEN = _marker("written")
# The reductions of one chunk of a wide row. Each has width 1 in the stage that visits the chunk.
CHUNK_SUM, CHUNK_MAX = _marker("chunk_sum"), _marker("chunk_max")
IN_A_KERNEL = {CHUNK_SUM: row_sum, CHUNK_MAX: row_max}
# A value of each chunk, stored. Later stages read it as a row with a column for each chunk.
PER_CHUNK = _marker("per_chunk")


def stored(value: Node) -> Node:
    return value.graph.add(STORED, [value], value.dtype)


@cache
def short_form(op: Op) -> Op:
    """The operation with only its short kernel. A stage cannot see what follows it, so this is chosen before."""
    form = copy.copy(op)
    form.kernel, form.short_kernel = op.short_kernel, None
    return form


def own_form(op: Op) -> Op:
    return OPS[op.name]


def is_fold(op: Op) -> bool:
    return op.kind is Kind.STAGED


def ends_a_stage(op: Op) -> bool:
    return is_fold(op) or op in (STORED, WRITTEN, PER_CHUNK)
