"""Keeps the narrow term of a sum, where an earlier launch keeps the wide one anyway.

Under autocast a residual is float32, and what each block adds to it has 16 bits:

    h1 = h0 + y0;  norm(h1)      keeps h1
    h2 = h1 + y1;  norm(h2)      keeps h1 again, which costs nothing, and y1, which is half of h2
    h3 = h2 + y2;  norm(h3)      keeps h3, since nothing keeps h2
"""

from collections.abc import Sequence
from typing import Any

from ..._ir.value import Value, leaf, record
from ..._ops.casts import kept_already
from ..._record.tape import Tape


def expand_with_kept(tape: Tape, results: Sequence[int], kept: int) -> dict[int, Value]:
    """Like `tape.expand`, where the input at the position `kept` is marked as free to keep."""
    given = leaf(tape.tensors[kept])
    values = tape.expand(results, {kept: record(kept_already, given)})
    return values | {kept: given}


def is_kept_by_its_launch(position: int, tape: Tape) -> bool:
    """Whether this input is a result that a launch of ours has saved for its own backward."""
    tensor = tape.tensors[position]
    node: Any = tensor.grad_fn
    if type(node).__name__ not in ("FusedBackward", "DispatchedFusedBackward"):
        return False
    plan, _ = node.call
    return plan.gradient.first_output + tensor.output_nr in plan.gradient.saved
