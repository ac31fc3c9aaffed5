"""Programs on DTensors. The shards take the same route as any plain tensor: one kernel each way."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from .._compat import are_plain
from .._ir.dtypes import computed_in
from .._ir.frames import resized
from .._ir.lowering import domain_of
from .._ir.op import TENSOR, Kind
from .._ir.program import Program, part_of, with_tensor_at
from .._ops.reductions import mean_over, sum_over
from .._runtime.layouts import result_shapes
from .._runtime.lookup import needs_of, plan_for
from .._runtime.run import run
from .placing import Placed, result_of
from .seeds import seed_of_shard
from .shards import from_shard, on_one_mesh, to_shard


def run_sharded(program: Program, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> list[Tensor]:
    if program.is_staged:
        return _cut_at_first_reduction(program, tensors, numbers)
    return _on_shards(program, tensors, numbers)


def _on_shards(program: Program, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> list[Tensor]:
    operands = on_one_mesh(tensors)
    mesh, result = operands[0].device_mesh, _placed(program, operands)
    masks = _masks(program, operands)
    for position, (_, mask) in masks.items():
        if mask.placements != result.aligned_to(mask.shape):
            return _with_mask_made_first(program, operands, numbers, position)

    wanted = [result.aligned_to(operand.shape) for operand in operands]
    shards = [to_shard(operand, own, result.placements) for operand, own in zip(operands, wanted, strict=True)]
    for slot, mask in masks.values():
        if slot is not None:
            shards[slot] = seed_of_shard(shards[slot], mesh, mask.placements)
    saved = [operands[slot] for slot in _saved_slots(program, shards) if operands[slot].placements == wanted[slot]]
    values = run(program, shards, numbers)[: len(program.results)]
    shapes = result_shapes(program, [each.shape for each in operands])
    return [
        from_shard(value, mesh, result.placements, shape, saved) for value, shape in zip(values, shapes, strict=True)
    ]


def _placed(program: Program, operands: Sequence[DTensor]) -> Placed:
    """Where the work lies. Its shape has size 1 along whatever is reduced, so that is never split over ranks."""
    domain = domain_of(program, [operand.shape for operand in operands])
    reduced = {dim: 1 for step in program.steps if step.op.kind is Kind.STAGED for dim in step.detail.dims}
    return result_of(operands, resized(domain, reduced))


def _saved_slots(program: Program, shards: Sequence[Tensor]) -> Sequence[int]:
    """The inputs that backward will read."""
    needs = needs_of(shards)
    gradient = plan_for(program, shards, needs).gradient if needs and are_plain(shards) else None
    return [slot for slot in gradient.saved if slot < len(shards)] if gradient else ()


def _masks(program: Program, operands: Sequence[DTensor]) -> dict[int, tuple[int | None, Placed]]:
    """By position, each random step's seed slot and the placement of the tensor that gives it its shape.

    A fill's index, or its noise from a number, has no slot. Its shape is replicated, so it is never cut.
    """
    masks = {}
    for position, step in enumerate(program.steps):
        if step.op.kind is Kind.RANDOM:
            like = part_of(program, step.operands[:1])[1]
            seed = next(iter(part_of(program, step.operands[1:2])[1]), None) if step.operands[1:] else None
            masks[position] = seed, _placed(program, [operands[slot] for slot in like])
    return masks


def _run_part(
    whole: Program, results: tuple[int, ...], tensors: Sequence[Tensor], numbers: Sequence[Any]
) -> list[Tensor]:
    part, tensor_slots, number_slots = part_of(whole, results)
    own = [tensors[slot] for slot in tensor_slots]
    if len(part.steps) == 1:  # an input
        return own * len(results)
    return run_sharded(part, own, [numbers[slot] for slot in number_slots])


def _with_value_given(
    program: Program, tensors: Sequence[Tensor], numbers: Sequence[Any], position: int, value: Tensor
) -> list[Tensor]:
    slot = sum(step.op is TENSOR for step in program.steps[:position])
    tensors = [*tensors[:slot], value, *tensors[slot:]]
    rest = with_tensor_at(program, position)
    if program.is_staged:  # the results may have different shapes, so each is a program of its own
        return [_run_part(rest, (result,), tensors, numbers)[0] for result in program.results]
    return _run_part(rest, program.results, tensors, numbers)


def _cut_at_first_reduction(program: Program, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> list[Tensor]:
    """The ranks may have to talk at a staged step, so the steps after it are another program.

    A sum is left to DTensor, which adds up each rank's own terms. For any other, its dimensions are gathered.
    """
    position, step = next((i, step) for i, step in enumerate(program.steps) if step.op.kind is Kind.STAGED)
    is_sum = step.op in (sum_over, mean_over)
    part, tensor_slots, number_slots = part_of(program, (step.operands[0] if is_sum else position,))
    own = [tensors[slot] for slot in tensor_slots]
    own_numbers = [numbers[slot] for slot in number_slots]
    (shape,) = result_shapes(part, [each.shape for each in own])
    if is_sum:
        terms = own[0] if len(part.steps) == 1 else _on_shards(part.unrounded, own, own_numbers)[0]
        value = terms.sum(step.detail.dims, keepdim=True, dtype=computed_in(step.type.dtype))
        if step.op is mean_over:
            value = value / math.prod(terms.shape[dim] for dim in step.detail.dims)
        shape = step.detail.shape_after(shape)
    else:
        (value,) = _on_shards(part.keeping_rank, own, own_numbers)
    return _with_value_given(program, tensors, numbers, position, value.reshape(shape).to(step.type.dtype))


def _with_mask_made_first(
    program: Program, operands: Sequence[DTensor], numbers: Sequence[Any], position: int
) -> list[Tensor]:
    """A mask's values depend on how it is sharded, and another program of the same call may need the same mask.

    So if this program would shard it differently, it is made on its own and then moved like any other operand.
    """
    (mask,) = _run_part(program, (position,), operands, numbers)
    return _with_value_given(program, operands, numbers, position, mask)
