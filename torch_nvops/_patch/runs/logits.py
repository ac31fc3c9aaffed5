"""One forward launch for logits that the program keeps, and for their loss.

    logits = torch.tanh(x / 30) * 30
    return F.cross_entropy(logits.float(), labels), logits

The caller may hook the logits or differentiate by them, so they need an autograd node of their own. They need no launch
of their own, though. Their node is made first, for a stand-in without memory. The loss's launch then reads x, writes
the logits on its way, and sends its gradient to the stand-in, which takes the written values. Backward is two launches,
and both read x, so the logits are not kept.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..._caching import Cache
from ..._compat import applier
from ..._ir.value import Value, leaf, record
from ..._ops.casts import detach, with_gradient_of
from ..._ops.reshaping import View
from ..._record.recordings import with_operands
from ..._record.tape import Tape
from ..._runtime.autograd import Fused
from ..._runtime.lookup import plan_for
from ..._runtime.plan import Plan
from ..._runtime.readers import alias, without_memory
from ..claims import thread
from .fusion import Fusion, RunLaunch

if TYPE_CHECKING:
    from ..recorder import Recorder

_VARIANTS = 16


class Unlaunched(torch.autograd.Function):
    """The node of a launch that saves its only input, and whose result another launch will write."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Plan, Sequence[Any]], x: Tensor) -> Tensor:
        plan, _ = ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x)
        return without_memory(x, plan.outputs[0].dtype)

    backward = staticmethod(Fused.backward)


_apply_unlaunched = applier(Unlaunched)


@dataclass(frozen=True)
class _StandIn(View):
    """As a view, it is found at every call. It gives an alias, so that a write to the logits is none to it."""

    position: int

    def of(self, tensor: Tensor) -> Tensor:
        recorder = thread.recorder
        _, stand_in = recorder.stand_ins[id(recorder.handles[self.position])]
        return alias(stand_in, without_memory(stand_in, stand_in.dtype))


def _expand_with_stand_in(tape: Tape, results: Sequence[int]) -> dict[int, Value]:
    """Like `tape.expand`, where the loss's gradient goes to the stand-in, and not on to x."""
    logits, loss = results
    values = tape.expand([logits])
    x = next(value for value in values.values() if value.tensor is not None)
    view = _StandIn(logits)
    x.views = {view: leaf(view.of(x.tensor))}  # type: ignore[arg-type]
    written = record(detach, values[logits])
    as_read = record(with_gradient_of, written, x.views[view])
    return tape.expand([loss], values | {logits: as_read}) | {logits: written}


def saves_only_its_input(plan: Plan) -> bool:
    """Then it costs nothing that the loss keeps that input in the place of the logits."""
    return plan.gradient is not None and plan.gradient.saved == [0]


class LogitsWithLoss:
    """The action, for logits that want a gradient. They are elementwise steps on one private input."""

    def __init__(self, fusion: Fusion) -> None:
        """`fusion` has the logits and the loss as its results."""
        self.fusion = fusion
        fusion.expand = _expand_with_stand_in
        self.logits, _ = fusion.results
        self.input, *self.steps = with_operands(fusion.all_steps, [self.logits])
        self.launches: Cache[Hashable, RunLaunch] = Cache(_VARIANTS)

    def _of_logits(self, tape: Tape) -> tuple[Plan, Sequence[Any]]:
        """The plan and the numbers of the launch that is left out."""
        variants = tuple(tape.handles[position].signature.variant for position in self.steps)
        launch = self.launches.get(variants)
        if launch is None:
            launch = self.launches.put(variants, RunLaunch(tape, tape.expand([self.logits]), [self.logits]))
        return plan_for(launch.program, [tape.tensors[self.input]], (True,)), launch.numbers_for(tape.handles)

    def is_possible(self, recorder: Recorder) -> bool:
        """A checkpoint's recomputation would not make the stand-in again."""
        if recorder.log is not None or recorder.has_inference_tensors:
            return False
        plan, _ = self._of_logits(recorder)
        return id(recorder.handles[self.logits]) not in recorder.stand_ins and saves_only_its_input(plan)

    def run(self, recorder: Recorder) -> bool:
        stand_in = _apply_unlaunched(self._of_logits(recorder), recorder.tensors[self.input])
        recorder.add_stand_in(recorder.handles[self.logits], stand_in)  # the recorder fills it after this action
        return self.fusion.run(recorder)
