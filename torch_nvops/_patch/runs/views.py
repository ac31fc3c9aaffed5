"""Makes sure that a run with a view of an intermediate gives torch's strides.

A launch reads such a view as views of its inputs: `(a + b).T.sin()` runs as `(a.T + b.T).sin()`. The values are the
same, and nearly always so are the strides. Whether they are depends on the inputs' strides, which a decision does not
know. So the run is laid out twice on tensors without data, as one launch and one step at a time, and the verdict is
kept for all inputs that lie alike.

The same goes for a launch that reads a copy of an input. The copy has no gaps, which can show in dimensions of size 1.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from ..._backends.task import Buffer
from ..._caching import Cache
from ..._compat import without_modes
from ..._ir.program import program_of
from ..._ir.shapes import Shape, Strides, dense, memory_order
from ..._ir.value import Refusal, Value, leaf, upstream
from ..._ops.reshaping import PENDING
from ..._record.handles import TensorType, type_of
from ..._record.launches import sources_of
from ..._record.recordings import Step, with_operands
from ..._record.signatures import sample_of
from ..._record.tape import Tape
from ..._runtime.strides import layouts_of
from .actions import copy_of

_VERDICTS = 256


def viewed_intermediates(steps: Sequence[Step], values: Mapping[int, Value], results: Sequence[int]) -> list[int]:
    """The steps of a launch that are views, or that a view was moved through. A scalar has no strides to get wrong."""
    with_strides = [position for position in results if values[position].shape]
    read = {operand for position in with_operands(steps, with_strides) for operand in steps[position].operands}
    intermediates = [position for position in sorted(read) if steps[position].kind]
    return [position for position in intermediates if values[position].op is PENDING or values[position].views]


@lru_cache(maxsize=1024)
def _arrangement(shape: Shape, strides: Strides) -> Hashable:
    """Dense tensors whose dimensions lie in one order are laid out alike, whatever their sizes."""
    order = memory_order(strides)
    return tuple(order) if strides == dense(shape, order) else (shape, strides)


def _without_data(shape: Shape, strides: Strides, dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


def _as_launched(
    value: Value, values: Mapping[int, Value], inputs: Mapping[int, Tensor], copied: Collection[int] = ()
) -> Tensor:
    """A tensor without data that lies as a launch's result would. `inputs` has such tensors, by their positions."""
    if value.op is PENDING:
        return value.detail.of(_as_launched(value.operands[0], values, inputs, copied))
    program, samples, _ = program_of([value])
    sources = sources_of({position: values[position] for position in inputs}, upstream([value, *values.values()]))
    buffers = []
    for sample in samples:
        source = sources[id(sample)]
        read = copy_of(source.tensor(inputs)) if source.position in copied else source.tensor(inputs)
        buffers.append(Buffer(read.dtype, tuple(read.shape), read.stride()))
    (layout,) = layouts_of(program, buffers, value.device)
    if layout is None or layout.shape != value.shape:
        raise Refusal("the result's strides do not follow from the inputs'")
    return _without_data(*layout, value.dtype)


def _gives_torchs_strides(tape: Tape, results: Sequence[int], copied: Collection[int]) -> bool:
    steps = tape.recording.steps
    types: dict[int, TensorType] = {}
    in_torch: dict[int, Tensor] = {}  # without data
    fused: dict[int, Value] = {}
    inputs: dict[int, Tensor] = {}
    for position in with_operands(steps, results):
        kind, operands, _ = steps[position]
        if kind is None:
            tensor = tape.tensors[position]
            types[position] = type_of(tensor)
            fused[position] = leaf(sample_of(types[position]))
            in_torch[position] = inputs[position] = _without_data(tensor.shape, tensor.stride(), tensor.dtype)
            continue

        signature, scalar = tape.handles[position].signature, tape.handles[position].scalar
        types[position] = signature.type
        fused[position] = signature.expand([fused[each] for each in operands], scalar)
        if kind.aliases:
            view = signature.run([in_torch[each] for each in operands], scalar)
            in_torch[position] = view if kind.part is None else view[kind.part]
        else:  # alone, a step follows the rule of torch's operator
            leaves = {each: leaf(sample_of(types[each])) for each in operands}
            alone = signature.expand([leaves[each] for each in operands], scalar)
            in_torch[position] = _as_launched(alone, leaves, {each: in_torch[each] for each in operands})

    return all(
        _as_launched(fused[position], fused, inputs, copies).stride() == in_torch[position].stride()
        for position in results
        for copies in {(), tuple(copied)}  # some calls need no copies after all
    )


class HasTorchsStrides:
    """The question for one launch. Its `results` and the inputs that it gets `copied` are positions on the tape."""

    def __init__(self, steps: Sequence[Step], results: Sequence[int], copied: Collection[int]) -> None:
        positions = with_operands(steps, results)
        self.results = results
        self.copied = copied
        self.inputs = [position for position in positions if steps[position].kind is None]
        self.steps = [position for position in positions if steps[position].kind]
        self.verdicts: Cache[Hashable, bool] = Cache(_VERDICTS)

    def __call__(self, tape: Tape) -> bool:
        tensors, handles = tape.tensors, tape.handles
        arrangements = [_arrangement(tensors[each].shape, tensors[each].stride()) for each in self.inputs]
        key = *arrangements, *[handles[each].signature.variant for each in self.steps]
        verdict = self.verdicts.get(key)
        if verdict is None:
            verdict = self.verdicts.put(key, self._verdict(tape))
        return verdict

    def _verdict(self, tape: Tape) -> bool:
        try:
            with without_modes():
                return _gives_torchs_strides(tape, self.results, self.copied)
        except (RuntimeError, ValueError):  # these sizes or strides do not allow one of the views
            return False
