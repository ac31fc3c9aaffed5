"""How to make a call's results again, bit for bit."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._backends.task import Buffer
from ..._backends.triton.precision import shortened
from ..._compat import MISALIGNED, count_dispatch_modes, without_modes
from ..._ir.derivatives import Gradient
from ..._ir.graph import Code, Graph, Instruction, reachable
from ..._ir.op import TENSOR, Kind
from ..._ir.shapes import Strides
from ..._ops.casts import convert
from ..._ops.views import place, take
from ..plan import Plan, plan_of
from .saved import Dropped, Original, Reader, Saved, Shared, View

# Starts to keep an input. It gives None if whoever kept that input has let go of it since.
Claim = Callable[[], Saved | None]


class Rerun(NamedTuple):
    plan: Plan  # its slots are the call's inputs, then the call's results
    outputs: Mapping[int, int]  # where it gives each result of the call


def _stored(instructions: Sequence[Instruction], position: int, dtype: torch.dtype) -> int | None:
    """The position of the value that a result holds exactly. There is none if it is rounded only as it is written."""
    each = instructions[position]
    if each.dtype == dtype:
        return position
    return each.operands[0] if each.op is convert and instructions[each.operands[0]].dtype == dtype else None


def _sums_in_other_pieces(code: Code, rest: Code) -> bool:
    """A row is summed piece by piece, and its pieces come from slices and joins. Some of those may be gone."""
    before, after = ([each.op for each in part.instructions if each.op in (take, place)] for part in (code, rest))
    return before != after and any(each.op.kind is Kind.REDUCTION for each in rest.instructions)


@lru_cache(maxsize=1024)
def _starting_from(gradient: Gradient, kept: tuple[int, ...], wanted: tuple[int, ...]) -> Code | None:
    """Forward's code for the wanted results, which reads the kept ones. None if its bits could differ."""
    code, dtypes = gradient.forward.unmarked, (*gradient.dtypes, *gradient.extra_dtypes)
    read_back = {
        position: Instruction(TENSOR, (), dtypes[i], len(gradient.needs) + i, code.widths[i])
        for i in kept
        if (position := _stored(code.instructions, code.results[i], dtypes[i])) is not None
    }
    results = [code.results[i] for i in wanted]
    rest = Graph(code.instructions).extract(results, read_back, is_exact=code.is_exact)
    if _sums_in_other_pieces(code, rest):
        return None
    # Whether a step takes its short kernel depends on all of its uses, and some are gone.
    moved = reachable([read_back.get(p, each).operands for p, each in enumerate(code.instructions)], results)
    before, after = shortened(code, dtypes), shortened(rest, tuple(dtypes[i] for i in wanted))
    changed = [rest.instructions[new].op for old, new in moved.items() if (old in before) != (new in after)]
    return rest if read_back and not any(op.short_kernel for op in changed) else None


def rerun_of(plan: Plan, kept: tuple[int, ...]) -> Rerun:
    if kept not in plan.reruns:
        plan.reruns[kept] = _new_rerun(plan, kept)
    return plan.reruns[kept]


def _new_rerun(plan: Plan, kept: tuple[int, ...]) -> Rerun:
    """For the results that are not kept. The call's own plan gives the same bits for certain.

    Residual + norm keeps the sum and not its terms, so it needs a new plan that starts from the sum.
    """
    wanted = tuple(i for i, output in enumerate(plan.outputs) if output.shape and i not in kept)
    if kept and wanted and plan.gradient and (code := _starting_from(plan.gradient, kept, wanted)):
        rest = plan_of(code, plan.site, [*plan.inputs, *plan.outputs], [plan.outputs[i] for i in wanted])
        return Rerun(rest, {i: output for output, i in enumerate(wanted)})
    return Rerun(plan, {i: i for i in wanted})


def _laid_out(tensor: Tensor, buffer: Buffer, device: torch.device) -> Tensor:
    """As forward saw it: a copy or another hook may have changed its strides."""
    fits = (tensor.dtype, tensor.shape, tensor.stride(), tensor.device) == (*buffer[:3], device)
    if fits and not (buffer.aligned and tensor.data_ptr() & MISALIGNED):
        return tensor
    return _copied_into(buffer.allocate(device), tensor)


def laid_out_as(tensor: Tensor, strides: Strides) -> Tensor:
    """The same for one of torch's operators, which minds no alignment."""
    if tensor.stride() == strides:
        return tensor
    return _copied_into(tensor.new_empty_strided(tensor.shape, strides), tensor)


def _copied_into(copy: Tensor, tensor: Tensor) -> Tensor:
    once = tuple(slice(None if stride else 1) for stride in copy.stride())  # an expanded dimension is written once
    copy[once].copy_(tensor.detach()[once])
    return copy


def run_again(plan: Plan, inputs: Mapping[int, Any], numbers: Sequence[Any], in_place: bool) -> Sequence[Tensor]:
    if torch.is_grad_enabled():
        with torch.no_grad():
            return run_again(plan, inputs, numbers, in_place)
    device, buffers = plan.site.device, plan.inputs
    tensors: list[Any] = [None] * len(buffers)
    for slot, saved in inputs.items():
        tensors[slot] = _laid_out(saved.read(), buffers[slot].stored, device)
    targets = [plan.outputs[0].allocate(device)] if in_place else []
    if not count_dispatch_modes():
        return plan.forward(tensors, numbers, *targets)
    with without_modes():  # in forward too, a mode did not see the eager back end's own calls
        return plan.forward(tensors, numbers, *targets)


def _cast(result: Saved, buffer: Buffer) -> Sequence[Tensor]:
    tensor = result.read()
    return [buffer.allocate(tensor.device).copy_(tensor.reshape(buffer.shape))]


class Recipe:
    """It keeps nothing alive until one of its results is dropped."""

    def __init__(
        self,
        rerun: Rerun,
        claims: Mapping[int, Claim],
        numbers: Sequence[Any],
        results: Sequence[Tensor],
        depth: int,
        in_place: bool,
    ) -> None:
        self.rerun, self.claims, self.numbers, self.in_place = rerun, claims, numbers, in_place
        self.depth = depth  # the most launches that lead up to its results, one after the other
        self.originals = {index: Original(results[index]) for index in rerun.outputs}
        self._in_use = weakref.WeakValueDictionary[Any, Shared]()  # the results, and each kind of cast

    def drop(self, index: int, view: View | None, is_checked: bool = False) -> Dropped | None:
        if not (shared := self._in_use.get(None)):
            inputs = {slot: claim() for slot, claim in self.claims.items()}
            if None in inputs.values():
                return None
            shared = self._in_use[None] = Shared(
                partial(run_again, self.rerun.plan, inputs, self.numbers, self.in_place)
            )
        return Dropped(Reader(shared, self.rerun.outputs[index]), self.originals[index], view, is_checked)

    def drop_cast(
        self, index: int, buffer: Buffer, original: Original, view: View, is_checked: bool = False
    ) -> Dropped | None:
        """Autocast makes a copy for each layer. They are made again as one."""
        if not (shared := self._in_use.get((index, buffer))):
            if not (result := self.drop(index, None)):
                return None
            shared = self._in_use[index, buffer] = Shared(partial(_cast, result, buffer))
        return Dropped(Reader(shared), original, view, is_checked)
