"""The calls that have been recorded and not yet computed."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from .._ir.value import Value, leaf
from .handles import Handle
from .recordings import EMPTY, Recording, with_operands
from .signatures import Signature


class Tape:
    """Its three sequences run side by side: `recording.steps`, `handles` and `tensors`."""

    # The handle of an input that came as a bare tensor.
    NO_HANDLE: Any = None

    def __init__(self) -> None:
        self.recording: Recording = EMPTY
        self.handles: list[Handle] = []
        self.tensors: list[Any] = []  # None for a step
        self.input_positions: dict[int, int] = {}  # by the tensor's id

    def append(self, signature: Signature, operands: Sequence[Handle | Tensor], scalar: float | None = None) -> Handle:
        """Records a step. Its operands are those of `Callee.look_up`, and then its seeds."""
        handles = self.handles
        key: tuple[Any, ...] = (signature.kind,)
        for operand in operands:
            if type(operand) is Handle:
                tensor = operand.tensor
                if tensor is None:
                    key += (operand.position,)
                    continue
            else:
                tensor, operand = operand, self.NO_HANDLE
            position = self.input_positions.setdefault(id(tensor), len(handles))
            if position == len(handles):
                handles.append(operand)  # type: ignore[arg-type]
                self.tensors.append(tensor)
            key += (position,)
        self.recording = self.recording.extended[key]

        handle = Handle()
        handle.tensor = None
        handle.signature = signature
        handle.scalar = scalar
        handle.position = len(handles)
        handles.append(handle)
        self.tensors.append(None)
        return handle

    def expand(self, positions: Iterable[int], values: dict[int, Value] | None = None) -> dict[int, Value]:
        """By position: the `Value`s of these steps and of all that they are made from, on the real inputs.

        It adds to `values`, if given. So after an error, that shows how far it got.
        """
        values = {} if values is None else values
        steps = self.recording.steps
        for position in with_operands(steps, positions):
            if position in values:
                continue
            if steps[position].kind is None:
                values[position] = leaf(self.tensors[position])
                continue
            handle = self.handles[position]
            operands = [values[operand] for operand in steps[position].operands]
            values[position] = handle.signature.expand(operands, own_scalar(handle))
        return values


def own_scalar(handle: Handle) -> float | None:
    """A float that no other step has, so that it can be found among a program's numbers by its identity."""
    if handle.scalar is not None:
        handle.scalar = float.fromhex(float(handle.scalar).hex())
    return handle.scalar
