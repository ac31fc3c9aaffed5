"""Backward's two uses of a small operand, such as a weight, that the program may change before then.

For `sigmoid(x * w)` torch keeps w, and the sigmoid's result. We keep no result, and compute it again from w. So after
`w.data.clamp_(...)`, torch's backward has the old sigmoid and the new w, and ours must have the same. The step's value
therefore comes from a copy of w, and its derivative from w itself.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from torch import Tensor

from ..._ir.value import Value, leaf, record
from ..._ops.casts import detach, with_gradient_of
from ..._ops.reshaping import View
from ..._record.recordings import with_operands
from ..._record.tape import Tape, own_scalar


@dataclass(frozen=True)
class _Copy(View):
    """As a view, it is taken of the input at every call."""

    def of(self, tensor: Tensor) -> Tensor:
        return tensor.detach().clone()


def expand_with_copies(tape: Tape, results: Sequence[int], frozen: Collection[int]) -> dict[int, Value]:
    """Like `tape.expand`, where the inputs at the `frozen` positions give their values through copies."""
    steps = tape.recording.steps
    values: dict[int, Value] = {}
    copies: dict[int, Value] = {}
    for position in with_operands(steps, results):
        kind, operands, _ = steps[position]
        if kind is None:
            values[position] = leaf(tape.tensors[position])
            if position in frozen:
                copies[position] = leaf(_Copy().of(tape.tensors[position]))
                values[position].views = {_Copy(): copies[position]}
            continue
        handle = tape.handles[position]
        scalar = own_scalar(handle)
        value = handle.signature.expand([values[each] for each in operands], scalar)
        if not copies.keys().isdisjoint(operands):
            from_copies = handle.signature.expand([copies.get(each, values[each]) for each in operands], scalar)
            is_floating = value.dtype.is_floating_point
            value = record(with_gradient_of, record(detach, from_copies), value) if is_floating else from_copies
        values[position] = value
    return values
