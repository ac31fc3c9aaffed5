"""Programs on DTensors. The shards take the same route as any plain tensor: one kernel each way."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from .._compat import are_plain
from .._ir.program import Program, extract
from .._ir.steps import Step
from .._runtime.plan import needs_of, plan_for
from .._runtime.run import run
from .placing import Placed, result_of
from .seeds import seed_of_shard
from .shards import from_shard, on_one_mesh, to_shard


def run_on_shards(program: Program, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> list[Tensor]:
    operands = on_one_mesh(tensors)
    mesh, result = operands[0].device_mesh, result_of(operands)
    masks = _masks(program, operands)
    for position, (_, mask) in masks.items():
        if mask.placements != result.aligned_to(mask.shape):
            return _with_mask_made_first(program, operands, numbers, position)

    wanted = [result.aligned_to(operand.shape) for operand in operands]
    shards = [to_shard(operand, own, result.placements) for operand, own in zip(operands, wanted, strict=True)]
    for slot, mask in masks.values():
        shards[slot] = seed_of_shard(shards[slot], mesh, mask.placements)
    kept = [operands[slot] for slot in _kept(program, shards) if operands[slot].placements == wanted[slot]]
    values = run(program, shards, numbers)[: len(program.results)]
    return [from_shard(value, mesh, result.placements, result.shape, kept) for value in values]


def _kept(program: Program, shards: Sequence[Tensor]) -> Sequence[int]:
    """The slots that backward will read."""
    needs = needs_of(shards)
    gradient = plan_for(program, shards, needs).gradient if needs and are_plain(shards) else None
    return gradient.kept if gradient else ()


def _masks(program: Program, operands: Sequence[DTensor]) -> dict[int, tuple[int, Placed]]:
    """For the position of each dropout mask, the slot of its seed, and where the tensor that it masks would lie."""
    masks = {}
    for position, step in enumerate(program.steps):
        if step.name == "keep":
            masked, (seed,) = (extract(program.steps, (operand,))[1] for operand in step.operands[:2])
            masks[position] = seed, result_of([operands[slot] for slot in masked])
    return masks


def _with_mask_made_first(
    program: Program, operands: Sequence[DTensor], numbers: Sequence[Any], position: int
) -> list[Tensor]:
    """A mask depends on how it is cut, and another program of the same call may read it too.

    So one that this program would cut otherwise is made as if alone, and then moved like any other operand.
    """

    def run_part(steps: tuple[Step, ...], results: tuple[int, ...], tensors: Sequence[Tensor]) -> list[Tensor]:
        part, tensor_slots, number_slots = extract(steps, results)
        return run_on_shards(part, [tensors[s] for s in tensor_slots], [numbers[s] for s in number_slots])

    before, (keep, *after) = program.steps[:position], program.steps[position:]
    (mask,) = run_part(program.steps, (position,), operands)
    slot = sum(step.name == "tensor" for step in before)
    steps = (*before, Step("tensor", (), keep.kind), *after)
    return run_part(steps, program.results, [*operands[:slot], mask, *operands[slot:]])
