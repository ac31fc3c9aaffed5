"""Programs on DTensors. The shards take the same route as any plain tensor: one kernel each way."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from .._compat import are_plain
from .._ir.lowering import domain_of, lower, shape_in
from .._ir.op import TENSOR, Kind
from .._ir.program import Program, part_of, with_tensor_at
from .._runtime.lookup import needs_of, plan_for
from .._runtime.run import run
from .placing import Placed, result_of
from .seeds import seed_of_shard
from .shards import from_shard, on_one_mesh, to_shard


def run_sharded(program: Program, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> list[Tensor]:
    if True in program.totals:
        terms = run_sharded(program.without_totals, tensors, numbers)
        return [
            each.sum().to(dtype) if is_total else each
            for each, dtype, is_total in zip(terms, program.dtypes, program.totals, strict=True)
        ]
    operands = on_one_mesh(tensors)
    mesh, result = operands[0].device_mesh, _placed(program, operands)
    masks = _masks(program, operands)
    for position, (_, mask) in masks.items():
        if mask.placements != result.aligned_to(mask.shape):
            return _with_mask_made_first(program, operands, numbers, position)

    wanted = [result.aligned_to(operand.shape) for operand in operands]
    shards = [to_shard(operand, own, result.placements) for operand, own in zip(operands, wanted, strict=True)]
    for slot, mask in masks.values():
        shards[slot] = seed_of_shard(shards[slot], mesh, mask.placements)
    saved = [operands[slot] for slot in _saved_slots(program, shards) if operands[slot].placements == wanted[slot]]
    values = run(program, shards, numbers)[: len(program.results)]
    shapes = [shape_in(result.shape, width) for width in lower(program, [each.shape for each in operands]).widths]
    return [
        from_shard(value, mesh, result.placements, shape, saved) for value, shape in zip(values, shapes, strict=True)
    ]


def _placed(program: Program, operands: Sequence[DTensor]) -> Placed:
    """Where the work lies. A program by rows has a domain of size 1 along them, so a row is never split over ranks."""
    return result_of(operands, domain_of(program, [operand.shape for operand in operands]))


def _saved_slots(program: Program, shards: Sequence[Tensor]) -> Sequence[int]:
    """The inputs that backward will read."""
    needs = needs_of(shards)
    gradient = plan_for(program, shards, needs).gradient if needs and are_plain(shards) else None
    return [slot for slot in gradient.saved if slot < len(shards)] if gradient else ()


def _masks(program: Program, operands: Sequence[DTensor]) -> dict[int, tuple[int, Placed]]:
    """By position, each random step's seed slot and the placement of the tensor that gives it its shape."""
    masks = {}
    for position, step in enumerate(program.steps):
        if step.op.kind is Kind.RANDOM:
            like, (seed,) = (part_of(program, (operand,))[1] for operand in step.operands[:2])
            masks[position] = seed, _placed(program, [operands[slot] for slot in like])
    return masks


def _with_mask_made_first(
    program: Program, operands: Sequence[DTensor], numbers: Sequence[Any], position: int
) -> list[Tensor]:
    """A mask's values depend on how it is sharded, and another program of the same call may need the same mask.

    So if this program would shard it differently, it is made on its own and then moved like any other operand.
    """

    def run_part(whole: Program, results: tuple[int, ...], tensors: Sequence[Tensor]) -> list[Tensor]:
        part, tensor_slots, number_slots = part_of(whole, results)
        return run_sharded(part, [tensors[s] for s in tensor_slots], [numbers[s] for s in number_slots])

    (mask,) = run_part(program, (position,), operands)
    slot = sum(step.op is TENSOR for step in program.steps[:position])
    return run_part(with_tensor_at(program, position), program.results, [*operands[:slot], mask, *operands[slot:]])
