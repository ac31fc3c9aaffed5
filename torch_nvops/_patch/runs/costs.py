"""What a run moves and keeps for backward: in torch, one step at a time, and as one launch each way."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from ..._ir.keeping import Kept, Sized, UnfusedCall
from ..._ir.op import Op
from ..._ops.arithmetic import div, mul
from ..._ops.group_norm import group_norm_on_cpu
from ..._record.handles import TensorType, bytes_of
from ..._record.launches import Launch
from ..._record.recordings import Step
from ..._record.signatures import Signature, StepKind
from ..._runtime.plan import Plan
from ..._runtime.saving import slots_kept_already

_SEED: TensorType = (torch.Size(), torch.int64, torch.device("cpu"), torch.strided)
LOSS_SHRINKS = 16  # a loss or a statistic is at least so many times smaller than its input
_NEGLIGIBLE = 128  # times smaller


def main_op(kind: StepKind) -> Op:
    """The last one that computes anything."""
    return next((op for op in kind.ops if op.name not in ("retype", "view", "contiguous")), kind.ops[0])


def name_of(kind: StepKind) -> str:
    return main_op(kind).name if len(kind.ops) == 1 else kind.callee.spelling.name.strip("_")


def is_exact(kind: StepKind) -> bool:
    """Whether we give torch's own bits, so that the step may be fused in one grad mode and left in the other."""
    if kind.callee.spelling.is_exact:
        return True
    if div in kind.ops and len(kind.operands) < 2:  # a GPU multiplies by a reciprocal, in a way that torch may change
        return False
    return all(op.has_torchs_bits for op in kind.ops)


def is_many_operators(kind: StepKind) -> bool:
    """Torch runs some single calls as several passes."""
    if group_norm_on_cpu in kind.ops and kind.modes.backend != "triton":
        return False  # there it has one kernel, and the eager back end takes several passes
    return kind.callee.spelling.is_many_operators


def kept_unfused(signature: Signature, needs: Sequence[bool]) -> Kept:
    """What the call keeps for backward as the program wrote it. `needs` marks the operands that want a gradient."""
    kind = signature.kind
    shape, dtype, device, _ = signature.type
    is_as_on_a_gpu = device.type != "cpu" or kind.modes.backend == "triton"
    call = UnfusedCall(
        operands=[Sized(*type[:2]) for type in (*signature.operand_types, *[_SEED] * len(signature.draws))],
        needs=needs,
        result=Sized(shape, dtype),
        writes=kind.writes,
        args=signature.arguments.args,
        kwargs=signature.arguments.kwargs,
        statistic_size=max(dtype.itemsize, 4) if is_as_on_a_gpu else dtype.itemsize,
    )
    rule = kind.callee.spelling.keeps or main_op(kind).torch_keeps
    kept = rule(call)
    if kind.ops in ((mul,), (div,)):
        return kept
    # Where torch wants a number, as for a slope or an `eps`, it also takes a scalar tensor. It reads that at once.
    may_be_numbers = {index for index, each in enumerate(signature.operand_types) if not (each[0] or needs[index])}
    return kept._replace(operands=[index for index in kept.operands if index not in may_be_numbers])


def _reached_by_backward(steps: Sequence[Step], signatures: Mapping[int, Signature]) -> set[int]:
    """From the last step. Behind a `detach` or a comparison, torch's graph is freed, or at least never checked."""
    reached = {max(signatures)}
    for position in sorted(signatures, reverse=True):
        is_cut = main_op(steps[position].kind).name == "detach" or not signatures[position].type[1].is_floating_point
        if position in reached and not is_cut:
            reached.update(steps[position].operands)
    return reached


class Unfused:
    """The cost of a run in torch."""

    def __init__(self, steps: Sequence[Step], signatures: Mapping[int, Signature], needs: Sequence[bool]) -> None:
        """`signatures` has the run's steps, by position. `needs` marks the tape's inputs that want a gradient."""
        self.types: dict[int, TensorType] = {}  # of the steps and their inputs
        self.bases: dict[int, int] = {}  # for each view, the position of its memory
        self.kept: set[int] = set()  # positions, never of views
        self.hidden_bytes = 0  # that it keeps besides: masks, statistics, the intermediates inside an operator
        self.moved = 0  # for backward an estimate: one pass for each operand, and one to add each further gradient
        self._varies = {position for position, is_needed in enumerate(needs) if is_needed}
        self._has_gradient: set[int] = set()
        self._reached = _reached_by_backward(steps, signatures)
        for position, signature in signatures.items():
            self._add(position, steps[position], signature)

    def _add(self, position: int, step: Step, signature: Signature) -> None:
        operand_types = [*signature.operand_types, *[_SEED] * len(signature.draws)]
        self.types |= dict(zip(step.operands, operand_types, strict=True)) | {position: signature.type}
        needs = [operand in self._varies for operand in step.operands]
        bases = [self.bases.get(operand, operand) for operand in step.operands]
        op = main_op(step.kind)
        if any(needs) and op.name != "detach" and signature.type[1].is_floating_point:
            self._varies.add(position)
        if step.kind.aliases:
            self.bases[position] = bases[0]
            return

        self.moved += self.size([position]) + sum(map(bytes_of, operand_types))
        if position not in self._varies or position not in self._reached:
            return
        kept = kept_unfused(signature, needs)
        self.kept |= {bases[index] for index in kept.operands} | ({position} if kept.result else set())
        self.hidden_bytes += kept.hidden_bytes
        self.moved += 4 * kept.hidden_bytes  # written and read, as is its gradient
        passes = 0 if op.passes_gradient_on else 3 if kept.operands or kept.result else 2
        for base, type, is_needed in zip(bases, operand_types, needs, strict=True):
            if is_needed:
                self.moved += passes * self.size([position]) + 3 * bytes_of(type) * (base in self._has_gradient)
                self._has_gradient.add(base)

    def size(self, positions: Iterable[int]) -> int:
        return sum(bytes_of(self.types[position]) for position in positions)


class Savings(NamedTuple):
    bytes_moved: int
    bytes_kept: int
    keeps_more: bool  # than torch, for some model around the run


def saved_positions(launch: Launch, results: Sequence[int], plan: Plan | None) -> set[int]:
    """The inputs and results that the launch keeps for backward."""
    if plan is None or plan.gradient is None:
        return set()
    by_slot = [*(source.position for source in launch.sources), *results, *results]
    return {by_slot[slot] for slot in plan.gradient.saved if slot < len(by_slot)}


def estimate_savings(
    unfused: Unfused, steps: Sequence[Step], launch: Launch, results: Sequence[int], plan: Plan | None
) -> Savings:
    """At worst other layers keep the results and the inputs anyway, so that only intermediates are a sure gain."""
    inputs = [source.position for source in launch.sources]
    moved = unfused.moved - unfused.size({*inputs, *results})
    saved = saved_positions(launch, results, plan)
    kept_already: set[int] = set()
    extra_bytes = 0
    if plan and plan.gradient:
        extra_bytes = sum(each.nbytes for each in plan.extras(plan.gradient))
        kept_already = {inputs[slot] for slot in slots_kept_already(plan.code)}
        with_gradient = {position for position, needs in zip(inputs, plan.gradient.needs, strict=True) if needs}
        moved -= unfused.size([*saved, *results, *with_gradient])

    saved_only_by_us = saved - unfused.kept - kept_already
    freed = unfused.kept - saved - {results[-1]}
    freed_inputs = {position for position in freed if steps[position].kind is None}
    intermediate_bytes_freed = unfused.size(freed - freed_inputs - {*results}) + unfused.hidden_bytes
    kept = unfused.size(freed_inputs) + intermediate_bytes_freed - unfused.size(saved_only_by_us) - extra_bytes
    # A loss keeps its logits in the place of their log-probabilities. A few numbers a row do not outweigh its traffic.
    is_loss = LOSS_SHRINKS * unfused.size(results) <= unfused.size(saved)
    allowance = extra_bytes if is_loss and _NEGLIGIBLE * extra_bytes <= unfused.size(saved) else 0
    return Savings(moved, kept, kept < -allowance or unfused.size(saved_only_by_us) > intermediate_bytes_freed)
