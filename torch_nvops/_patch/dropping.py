"""`recompute=True`: where a call saves a private result that backward can make again, the graph keeps a recipe instead.

    h = silu(gate) * up      a launch of ours. It keeps gate and up, so h gets an `Origin`
    y = down(h)              runs under our hooks, which put that origin in the place of h

A recipe is our own launch again, or torch's own operator, so the bits are forward's. Only the calls that make or read
such a result run under hooks. A result is no longer dropped once other code has had it, since that may write to it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from .._compat import autocast_types, base_of, current_saved_tensor_hooks, hidden_from_dynamo, pop_hooks, push_hooks
from .._record.handles import Handle
from .._record.modes import Modes
from .._runtime.plan import Plan
from .._runtime.recompute import MAX_DEPTH, recompute_scope
from .._runtime.recompute.recipe import laid_out_as, rerun_of, run_again
from .._runtime.recompute.saved import Reader, Remade, Saved, Shared, View, kept_by
from .claims import ANY, PUBLIC, Bundle, private_handle

if TYPE_CHECKING:
    from .recorder import Recorder

DROPPED = "dropped"  # the source of such an event


class Origin:
    """How backward can get a handle's memory without its being kept once more."""

    __slots__ = ("base", "depth", "is_lost", "offset", "remake_bytes", "source", "was_dropped")

    def __init__(self, tensor: Tensor, source: Callable[[], Saved | None], depth: int, remake_bytes: int = 0) -> None:
        self.base = id(base_of(tensor))  # only compared while a handle holds the tensor
        self.offset: Any = tensor.storage_offset()  # torch types it as a SymInt
        self.source = source
        self.depth = depth  # the most launches that lead up to it. With none, it is kept anyway.
        self.remake_bytes = remake_bytes  # that making it again moves
        self.is_lost = False
        self.was_dropped = False

    @classmethod
    def unknown(cls, tensor: Tensor) -> Origin:
        """It gives backward nothing. It only notes whether other code has had the memory."""
        return cls(tensor, lambda: None, depth=0)

    def saved_as(self, tensor: Tensor) -> Saved | None:
        """What can stand for this tensor, if it is a view of the same memory."""
        if self.is_lost or id(base_of(tensor)) != self.base:
            return None
        whole = self.source()
        return whole and Remade(whole, View(tensor.shape, tensor.stride(), tensor.storage_offset() - self.offset))


class _Slot:
    """What the graph holds for a saved tensor. What goes into it is settled once the call has returned."""

    __slots__ = ("depth", "saved", "tensor")
    tensor: Any
    saved: Any
    depth: int


@hidden_from_dynamo
def _unpack(slot: _Slot) -> Tensor:
    return slot.saved.read()


class _Call:
    """Runs a call under our hooks, and settles what it saves."""

    def __init__(self, recorder: Recorder, origins: Sequence[Origin | None]) -> None:
        self.recorder = recorder
        self.origins = [each for each in origins if each is not None and not each.is_lost]
        self.outer = current_saved_tensor_hooks()
        self.slots: list[_Slot] = []

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        slots = []

        def pack(tensor: Tensor) -> _Slot:
            slot = _Slot()
            slot.tensor, slot.saved, slot.depth = tensor, None, 0
            slots.append(slot)
            return slot

        push_hooks(pack, _unpack)
        try:
            return function(*args, **kwargs)
        finally:
            pop_hooks()
            self.slots = slots.copy()
            slots.clear()  # the graph holds the hook

    def drop(self, slot: _Slot, origin: Origin, like: Tensor) -> bool:
        slot.saved = origin.saved_as(like) if origin.depth else None
        if slot.saved is None:
            return False
        slot.depth = origin.depth
        if not origin.was_dropped:
            origin.was_dropped = True
            place = self.recorder.place
            self.recorder.events.append((DROPPED, place, place, None, (like.nbytes, origin.remake_bytes), None))
        return True

    def settle(self, slot: _Slot) -> None:
        if slot.saved is not None:
            return
        for origin in self.origins:
            if self.drop(slot, origin, slot.tensor):
                return
        slot.saved = kept_by(self.outer, slot.tensor)

    def finish(self) -> None:
        for slot in self.slots:
            self.settle(slot)
            slot.tensor = None

    def slot_of(self, tensor: Tensor) -> _Slot | None:
        for slot in self.slots:
            if slot.tensor is tensor:
                return slot
        return None

    def _slot_of_a_reshaping(self, tensor: Tensor) -> _Slot | None:
        """`instance_norm` saves its input as a batch of one."""
        for slot in self.slots:
            saved = slot.tensor
            is_all_of_it = saved.numel() == tensor.numel() and saved.storage_offset() == tensor.storage_offset()
            if base_of(saved) is base_of(tensor) and is_all_of_it and saved.is_contiguous() and tensor.is_contiguous():
                return slot
        return None

    def ingredients(self, tensors: Sequence[Tensor], result: Tensor, updates: bool = False) -> _Ingredients | None:
        """How backward gets the inputs of a recipe. None if that would keep more than is kept anyway.

        An operator that `updates` running statistics gets copies of all but its first input, so they move only once.
        """
        found: list[Any] = []
        depth = copied_bytes = 0
        for tensor in tensors:
            # A parameter is not kept anyway: FSDP and ZeRO free it until backward reaches its own module.
            is_copied = type(base_of(tensor)) is Parameter or (updates and bool(found))
            slot = None if is_copied else self.slot_of(tensor) or self._slot_of_a_reshaping(tensor)
            if slot is not None:
                self.settle(slot)
                shared = slot.saved.share()
                found.append(shared if slot.tensor is tensor else _Reshaped(shared, tensor.shape))
                depth = max(depth, slot.depth)
                continue
            origin = next((each for each in self.origins if each.base == id(base_of(tensor))), None)
            saved = origin.saved_as(tensor) if origin and not is_copied else None
            if origin and saved:
                depth = max(depth, origin.depth)
            elif tensor.numel() < result.numel():
                copied_bytes += tensor.nbytes
            else:
                return None
            found.append(saved)
        if depth >= MAX_DEPTH or 2 * copied_bytes >= result.nbytes:
            return None
        found = [saved or _Copy(tensor.detach().clone()) for saved, tensor in zip(found, tensors, strict=True)]
        return _Ingredients(found, depth + 1, sum([tensor.nbytes for tensor in tensors]))

    def origin_if_kept(self, result: Tensor) -> Origin | None:
        slot = self.slot_of(result)
        if slot is None:
            return None
        self.settle(slot)
        return Origin(result, slot.saved.share, depth=0)


class _Ingredients(NamedTuple):
    saved: Sequence[Saved]
    depth: int
    nbytes: int


class _Reshaped(NamedTuple):
    saved: Saved
    shape: torch.Size

    def read(self) -> Tensor:
        return self.saved.read().reshape(self.shape)


class _Copy(NamedTuple):
    """Of a small operand, such as a norm's weight."""

    tensor: Tensor

    def read(self) -> Tensor:
        return self.tensor


def _origins_in(arguments: Any) -> list[Origin | None]:
    found = []
    for each in arguments:
        if type(each) is Handle:
            found.append(each.origin)
        elif type(each) is Bundle:
            found += _origins_in(each.items)
    return found


def run_reader(recorder: Recorder, given: Sequence[Any], function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A call whose result has no recipe. `given` are the arguments as they came, whose handles now have tensors."""
    origins = _origins_in(given)
    if not any(origin and origin.depth for origin in origins):
        return function(*args, **kwargs)
    call = _Call(recorder, origins)
    try:
        return call.run(function, *args, **kwargs)
    finally:
        call.finish()


def run_launch(
    recorder: Recorder,
    launch: Callable[[], Sequence[Tensor]],
    plan: Plan,
    tensors: Sequence[Tensor],
    origins: Sequence[Origin | None],
    numbers: Sequence[Any],
) -> tuple[Sequence[Tensor], list[Origin | None]]:
    """A launch of ours: its results, and their origins."""
    call = _Call(recorder, origins)
    try:
        results = call.run(launch)[: len(plan.family.outputs)]
        made = [call.origin_if_kept(result) for result in results]
        rerun = rerun_of(plan, tuple([index for index, origin in enumerate(made) if origin]))
        if not rerun.outputs:
            return results, made
        slots = rerun.plan.code.slots
        everything = (*tensors, *results)
        # Where the launch was given a copy of an input, that is what it saved.
        inputs = [_as_saved(call, plan, slot, everything[slot]) for slot in slots]
        ingredients = call.ingredients(inputs, results[next(iter(rerun.outputs))])
        if ingredients:
            by_slot = dict(zip(slots, ingredients.saved, strict=True))
            shared = Shared(partial(run_again, rerun.plan, by_slot, numbers, False))
            for index, place in rerun.outputs.items():
                nbytes = ingredients.nbytes + results[index].nbytes
                made[index] = Origin(results[index], partial(Reader, shared, place), ingredients.depth, nbytes)
        return results, made
    finally:
        call.finish()


def _as_saved(call: _Call, plan: Plan, slot: int, tensor: Tensor) -> Tensor:
    saved = plan.gradient.saved if plan.gradient else []
    if slot >= len(plan.family.inputs) or slot not in saved or len(call.slots) < len(saved):
        return tensor
    return call.slots[saved.index(slot)].tensor


def _torch_again(
    function: Callable[[list[Tensor]], Tensor],
    saved: Sequence[Saved],
    layouts: Sequence[View],
    writes: bool,
    modes: Modes,
) -> list[Tensor]:
    inputs = [laid_out_as(each.read(), layout.strides) for each, layout in zip(saved, layouts, strict=True)]
    with torch.no_grad():
        if writes:
            inputs[0] = inputs[0].clone()
        if autocast_types() == modes.autocast:
            return [function(inputs)]
        with modes.restored(), torch.no_grad():
            return [function(inputs)]


def run_remakeable(
    recorder: Recorder,
    function: Callable[[Sequence[Tensor]], Any],
    tensors: Sequence[Tensor],
    origins: Sequence[Origin | None],
    writes: bool = False,
    updates: bool = False,
) -> tuple[Tensor, Origin | None]:
    """One of torch's own activations or norms, which takes these tensors: its result, and the origin of that."""
    call = _Call(recorder, origins)
    try:
        result = call.run(function, tensors)
        if not result.requires_grad:
            return result, None
        own_slot = call.slot_of(result)
        inputs = [*tensors]
        if writes:
            inputs[0] = _before_the_write(call, result, origins[0])
        ingredients = None if inputs[0] is None else call.ingredients(inputs, result, updates)
        if writes and origins[0]:
            origins[0].is_lost = True  # that memory now holds the result
        if ingredients is None:
            return result, call.origin_if_kept(result)

        layouts = [View(each.shape, each.stride(), 0) for each in inputs]
        shared = Shared(partial(_torch_again, function, ingredients.saved, layouts, writes, recorder.tape_modes))
        origin = Origin(result, partial(Reader, shared), ingredients.depth, ingredients.nbytes + result.nbytes)
        if own_slot is not None:
            call.drop(own_slot, origin, result)
        return result, origin
    finally:
        call.finish()


def _before_the_write(call: _Call, target: Tensor, origin: Origin | None) -> Any:
    """What stands for the input of an in-place operator: torch's copy of it, or the target while its origin holds."""
    own_slot = call.slot_of(target)
    copies = [
        slot for slot in call.slots if slot is not own_slot and type(slot.tensor.grad_fn).__name__ == "CloneBackward0"
    ]
    if copies and copies[0].tensor.stride() == target.stride():
        if origin:
            call.drop(copies[0], origin, target)
        return copies[0].tensor
    if origin is None or not origin.depth or origin.is_lost:
        return None
    return target.view_as(target)  # no slot has this very tensor


def run_step(recorder: Recorder, handle: Handle, handles: Sequence[Handle], operands: Sequence[Tensor]) -> Tensor:
    """A step that is left to torch."""
    signature = handle.signature
    function = partial(signature.run, scalar=handle.scalar)
    origins = [each.origin for each in handles]
    result, handle.origin = run_remakeable(recorder, function, operands, origins, signature.kind.writes)
    return result


def run_ours(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A fused function, or another of our calls that has a launch of its own."""
    with recompute_scope() as scope:
        result = function(*args, **kwargs)
        source = scope and type(result) is Tensor and scope.source_of(result)
    if not source:
        return result
    handle = private_handle(result, ANY | PUBLIC)
    handle.origin = Origin(result, source, depth=1, remake_bytes=2 * result.nbytes)
    return handle
