"""`recompute=True`: where a call saves a private result that backward can make again, the graph keeps a recipe instead.

    h = silu(gate) * up      a launch of ours. It keeps gate and up, so h gets an `Origin`
    y = down(h)              runs under our hooks, which put that origin in the place of h

A recipe is our own launch again, or torch's own operator, so the bits are forward's. Only the calls that read such a
result, and some that make one, run under hooks. A result is no longer dropped once other code has had it, since
that may write to it.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from .._compat import autocast_types, base_of, current_saved_tensor_hooks, hidden_from_dynamo, pop_hooks, push_hooks
from .._ir.shapes import Strides
from .._record.handles import Handle
from .._record.modes import Modes
from .._runtime.plan import Plan
from .._runtime.recompute import MAX_DEPTH, recompute_scope
from .._runtime.recompute.recipe import Rerun, laid_out_as, rerun_of, run_again
from .._runtime.recompute.saved import Reader, Remade, Saved, Shared, kept_by
from .claims import ANY, PUBLIC, Bundle, private_handle

if TYPE_CHECKING:
    from .recorder import Recorder

DROPPED = "dropped"  # the source of such an event


class Origin:
    """How backward can get a handle's memory without its being kept once more."""

    __slots__ = ("base", "depth", "is_lost", "offset", "remake_bytes", "source", "was_dropped")

    def __init__(self, tensor: Tensor, source: Callable[[], Saved | None], depth: int, remake_bytes: int = 0) -> None:
        # No id: a `reshape` that copies passes its origin on, and the id would then go to another tensor.
        self.base = weakref.ref(base_of(tensor))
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
        if self.is_lost or base_of(tensor) is not self.base():
            return None
        whole = self.source()
        return whole and Remade(whole, tensor.shape, tensor.stride(), tensor.storage_offset() - self.offset)

    def drop(self, tensor: Tensor, recorder: Recorder) -> Saved | None:
        """The same, for a tensor that a call is saving. None unless that saves memory."""
        saved = self.saved_as(tensor) if self.depth else None
        if saved is not None and not self.was_dropped:
            self.was_dropped = True
            place = recorder.place
            recorder.events.append((DROPPED, place, place, None, (tensor.nbytes, self.remake_bytes), None))
        return saved


@hidden_from_dynamo
def _unpack(saved: Saved) -> Tensor:
    return saved.read()


class _Entry:
    """What the graph holds for a saved tensor. What goes into it is settled once the call has returned."""

    __slots__ = ("depth", "saved", "tensor")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor: Any = tensor
        self.saved: Any = None
        self.depth = 0

    def read(self) -> Tensor:
        return self.saved.read()


class _Call:
    """A call whose result may get a recipe, which then shares what the call has saved."""

    def __init__(self, recorder: Recorder, origins: Sequence[Origin | None]) -> None:
        self.recorder = recorder
        self.origins = [each for each in origins if each is not None and not each.is_lost]
        self.outer = current_saved_tensor_hooks()
        self.entries: list[_Entry] = []

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Under our hooks. `finish` must follow."""
        entries = []

        def pack(tensor: Tensor) -> _Entry:
            entries.append(_Entry(tensor))
            return entries[-1]

        push_hooks(pack, _unpack)
        try:
            return function(*args)
        finally:
            pop_hooks()
            self.entries = entries.copy()
            entries.clear()  # the graph holds the hook

    def drop(self, entry: _Entry, origin: Origin, like: Tensor) -> bool:
        entry.saved = origin.drop(like, self.recorder)
        entry.depth = 0 if entry.saved is None else origin.depth
        return entry.saved is not None

    def settle(self, entry: _Entry) -> Any:
        if entry.saved is None:
            for origin in self.origins:
                if origin.depth and self.drop(entry, origin, entry.tensor):
                    break
            else:
                entry.saved = kept_by(self.outer, entry.tensor)
        return entry.saved

    def finish(self) -> None:
        for entry in self.entries:
            self.settle(entry)
            entry.tensor = None

    def entry_of(self, tensor: Tensor) -> _Entry | None:
        for entry in self.entries:
            if entry.tensor is tensor:
                return entry
        return None

    def entry_of_a_reshaping(self, tensor: Tensor) -> _Entry | None:
        """`instance_norm` saves its input as a batch of one."""
        for entry in self.entries:
            saved = entry.tensor
            is_all_of_it = saved.numel() == tensor.numel() and saved.storage_offset() == tensor.storage_offset()
            if base_of(saved) is base_of(tensor) and is_all_of_it and saved.is_contiguous() and tensor.is_contiguous():
                return entry
        return None

    def ingredients(self, inputs: Iterable[tuple[Tensor, _Entry | None]], result: Tensor) -> _Ingredients | None:
        """How backward gets the inputs of a recipe. None if that would keep more than is kept anyway.

        Each comes with the entry in which the call has saved it. One with `_COPIED` is always copied.
        """
        found: list[Any] = []
        to_copy = []
        depth = nbytes = copied_bytes = 0
        for tensor, entry in inputs:
            nbytes += tensor.nbytes
            # A parameter is not kept anyway: FSDP and ZeRO free it until backward reaches its own module.
            if entry is _COPIED or type(base_of(tensor)) is Parameter:
                saved = None
            elif entry is not None:
                saved = self.settle(entry).share()
                saved = saved if entry.tensor is tensor else _Reshaped(saved, tensor.shape)
                depth = max(depth, entry.depth)
            else:
                origin = next((each for each in self.origins if each.base() is base_of(tensor)), None)
                saved = origin and origin.saved_as(tensor)
                depth = max(depth, origin.depth) if origin and saved else depth
            if saved is None:
                if tensor.numel() >= result.numel():
                    return None
                copied_bytes += tensor.nbytes
                to_copy.append((len(found), tensor))
            found.append(saved)
        if depth >= MAX_DEPTH or 2 * copied_bytes >= result.nbytes:
            return None
        for place, tensor in to_copy:
            found[place] = _Copy(tensor.detach().clone())
        return _Ingredients(found, depth + 1, nbytes)

    def origin_of_kept(self, result: Tensor, entry: _Entry) -> Origin:
        return Origin(result, self.settle(entry).share, depth=0)


_COPIED: Any = object()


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


def droppable_in(arguments: Iterable[Any]) -> list[Origin]:
    """The origins of those arguments that backward could make again. Their handles have tensors by now."""
    found = []
    for each in arguments:
        if type(each) is Handle:
            found += [each.origin] if each.origin is not None and each.origin.depth else []
        elif type(each) is Bundle:
            found += droppable_in(each.items)
    return found


def run_reader(recorder: Recorder, origins: list[Origin], function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A call whose result has no recipe. It may drop the arguments that have these origins."""
    outer = current_saved_tensor_hooks()

    def pack(tensor: Tensor) -> Saved:
        for origin in origins:
            saved = origin.drop(tensor, recorder)
            if saved is not None:
                return saved
        return kept_by(outer, tensor)

    push_hooks(pack, _unpack)
    try:
        return function(*args, **kwargs)
    finally:
        pop_hooks()
        origins = recorder = None  # type: ignore[assignment] # the graph holds the hook


class _LaunchRecipe(NamedTuple):
    """What a plan alone says about making its results again. Slots count the inputs, then the results."""

    kept: dict[int, int]  # the slots of the results that it saves, by their numbers
    rerun: Rerun  # of the others
    saved: dict[int, int]  # by slot, the place among what it saves
    borrowed: list[int]  # the large inputs of the rerun that it does not save. Their origins have to serve.


@lru_cache(maxsize=256)
def _recipe_of(plan: Plan) -> _LaunchRecipe:
    gradient = plan.gradient
    assert gradient is not None
    inputs, outputs = plan.inputs, plan.outputs
    saved = {}
    for place, slot in enumerate(gradient.saved):  # backward's slots have the results' gradients in between
        saved[slot if slot < len(inputs) else slot - gradient.first_output + len(inputs)] = place
    kept = {index: len(inputs) + index for index in range(len(outputs)) if len(inputs) + index in saved}
    rerun = rerun_of(plan, tuple(kept))
    count = max([0, *(math.prod(outputs[index].shape) for index in rerun.outputs)])
    unsaved = [slot for slot in rerun.plan.code.slots if slot not in saved]
    return _LaunchRecipe(kept, rerun, saved, [slot for slot in unsaved if math.prod(inputs[slot].shape) >= count])


def run_launch(
    recorder: Recorder,
    launch: Callable[[], Sequence[Tensor]],
    plan: Plan,
    tensors: Sequence[Tensor],
    origins: Sequence[Origin | None],
    numbers: Sequence[Any],
    saves_copies: bool,
) -> tuple[Sequence[Tensor], dict[int, Origin]]:
    """A launch of ours: its results, and the origins of some, by their numbers."""
    kept, rerun, saved, borrowed = _recipe_of(plan)
    may_drop_inputs = any(each.depth and not each.is_lost for each in filter(None, origins))
    has_recipe = rerun.outputs and None not in map(origins.__getitem__, borrowed)
    if not (may_drop_inputs or has_recipe or kept):
        return launch(), {}

    call = _Call(recorder, origins)
    # Without any of these, the launch saves the very tensors that its plan names, and a recipe can just hold them too.
    needs_hooks = saves_copies or call.outer or may_drop_inputs
    try:
        results = call.run(launch) if needs_hooks else launch()
        everything = [*tensors, *results]
        entries: dict[int, _Entry] = {}
        for slot, place in saved.items():
            if slot < len(tensors) + len(plan.outputs) and not (needs_hooks and place >= len(call.entries)):
                entries[slot] = call.entries[place] if needs_hooks else _Entry(everything[slot])

        made = {}
        for index, slot in kept.items():
            if slot in entries and entries[slot].tensor is results[index]:  # and no copy
                made[index] = call.origin_of_kept(results[index], entries[slot])
        if not has_recipe:
            return results, made

        needed = rerun.plan.code.slots
        # Where the launch was given a copy of an input, that is what it saved.
        inputs = [(entries[s].tensor, entries[s]) if s in entries else (everything[s], None) for s in needed]
        ingredients = call.ingredients(inputs, results[next(iter(rerun.outputs))])
        if ingredients:
            by_slot = dict(zip(needed, ingredients.saved, strict=True))
            shared = Shared(partial(run_again, rerun.plan, by_slot, numbers, False))
            for index, place in rerun.outputs.items():
                nbytes = ingredients.nbytes + results[index].nbytes
                made[index] = Origin(results[index], partial(Reader, shared, place), ingredients.depth, nbytes)
        return results, made
    finally:
        call.finish()


def _torch_again(
    function: Callable[[list[Tensor]], Tensor],
    saved: Sequence[Saved],
    layouts: Sequence[Strides],
    writes: bool,
    modes: Modes,
) -> list[Tensor]:
    inputs = [laid_out_as(each.read(), layout) for each, layout in zip(saved, layouts, strict=True)]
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
        own_entry = call.entry_of(result)
        inputs = [*tensors]
        if writes:
            inputs[0] = _before_the_write(call, result, origins[0])
        ingredients = None
        if inputs[0] is not None:
            entries = [call.entry_of(each) or call.entry_of_a_reshaping(each) for each in inputs]
            if writes and entries[0] is own_entry:  # that is the same memory, but after the write
                entries[0] = None
            if updates:  # running statistics must move only once
                entries[1:] = [_COPIED] * len(entries[1:])
            ingredients = call.ingredients(zip(inputs, entries, strict=True), result)
        if writes and origins[0]:
            origins[0].is_lost = True  # that memory now holds the result
        if ingredients is None:
            return result, call.origin_of_kept(result, own_entry) if own_entry else None

        layouts = [each.stride() for each in inputs]
        shared = Shared(partial(_torch_again, function, ingredients.saved, layouts, writes, recorder.tape_modes))
        origin = Origin(result, partial(Reader, shared), ingredients.depth, ingredients.nbytes + result.nbytes)
        if own_entry is not None:
            call.drop(own_entry, origin, result)
        return result, origin
    finally:
        call.finish()


def _before_the_write(call: _Call, target: Tensor, origin: Origin | None) -> Any:
    """What stands for the input of an in-place operator: torch's copy of it, or the target while its origin holds."""
    own_entry = call.entry_of(target)
    others = [entry for entry in call.entries if entry is not own_entry]
    copies = [entry for entry in others if type(entry.tensor.grad_fn).__name__ == "CloneBackward0"]
    if copies and copies[0].tensor.stride() == target.stride():
        if origin:
            call.drop(copies[0], origin, target)
        return copies[0].tensor
    if origin is None or not origin.depth or origin.is_lost:
        return None
    return target.view_as(target)  # no entry has this very tensor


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
