"""`nv.recompute`: saved-tensor hooks that keep a recipe in the place of a result of ours."""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import saved_tensors_hooks

from ..._backends.task import Buffer
from ..._compat import (
    PLAIN_TYPES,
    Hooks,
    are_hooks_allowed,
    are_plain,
    base_of,
    cast_source,
    current_saved_tensor_hooks,
    hidden_from_dynamo,
    is_torchs_view,
    is_under_checkpoint_hooks,
    version_of,
)
from ..plan import Plan
from .recipe import Claim, Recipe, rerun_of
from .saved import Dropped, Kept, Original, Reader, Saved, View, kept_by

# Backward makes a whole chain of recipes at once, so an endless one would save nothing at the peak.
MAX_DEPTH = 4


def _shared(keeper: weakref.ref[Kept | Reader]) -> Saved | None:
    saved = keeper()
    return saved and saved.share()


class _Scope:
    """The state of one `with`."""

    def __init__(self) -> None:
        self.recipes = weakref.WeakKeyDictionary[Any, Recipe]()  # by autograd node
        self.keepers = weakref.WeakValueDictionary[tuple[int, int], Any]()  # by a tensor's id and version

    def pack(self, tensor: Tensor, outer: Hooks | None) -> Saved:
        """Outer hooks get every tensor that is not dropped. As in autograd, changes in place are then their affair."""
        if (found := self._droppable(tensor)) and (dropped := found[1](is_checked=not outer)):
            return dropped
        saved: Any = kept_by(outer, tensor)
        # A parameter is not kept anyway: FSDP and ZeRO free it until backward reaches its own module.
        if type(tensor) is Tensor and not isinstance(base_of(tensor), torch.nn.Parameter):
            saved.stands_for = weakref.ref(tensor)
            self.keepers[id(tensor), version_of(tensor)] = saved
        return saved

    def source_of(self, tensor: Tensor) -> Callable[[], Dropped | None] | None:
        """If this result has a recipe: a function that drops it."""
        found = self._droppable(tensor)
        return found and found[1]

    def _keeper(self, tensor: Tensor) -> Kept | Reader | None:
        saved = self.keepers.get((id(tensor), version_of(tensor)))
        return saved if saved and saved.stands_for() is tensor else None

    def _droppable(self, tensor: Tensor) -> tuple[Recipe, Callable[..., Dropped | None]] | None:
        """If this is a result that has a recipe, a cast of one, or a view of either: the recipe, and how to use it."""
        if type(tensor) not in PLAIN_TYPES:
            return None
        base = base_of(tensor)
        node, index = (cast := cast_source(base)) or (base.grad_fn, base.output_nr)
        if not isinstance(node, FunctionCtx) or not (recipe := self.recipes.get(node)):
            return None
        original = recipe.originals.get(index)
        is_result = original and original.is_unchanged() and (cast or original.tensor() is base)
        if not (is_result and base.device == recipe.rerun.plan.site.device and is_torchs_view(tensor, base)):
            return None
        view = View(tensor.shape, tensor.stride(), int(tensor.storage_offset() - base.storage_offset()))
        if cast:
            buffer = Buffer(base.dtype, base.shape, base.stride())
            return recipe, partial(recipe.drop_cast, index, buffer, Original(base), view)
        return recipe, partial(recipe.drop, index, view)

    def note(
        self, plan: Plan, tensors: Sequence[Any], numbers: Sequence[Any], results: Sequence[Tensor], in_place: bool
    ) -> None:
        rerun = rerun_of(plan, tuple(i for i in range(len(plan.outputs)) if self._keeper(results[i])))
        node = next((results[i].grad_fn for i in rerun.outputs if results[i].requires_grad), None)
        if not isinstance(node, FunctionCtx):
            return
        claims, copied, depth, tensors = dict[int, Claim](), dict[int, Tensor](), 1, [*tensors, *results]
        for slot in rerun.plan.code.slots:
            if keeper := self._keeper(tensor := tensors[slot]):
                claims[slot] = partial(_shared, weakref.ref(keeper))
            elif found := self._droppable(tensor):
                claims[slot], depth = found[1], max(depth, found[0].depth + 1)
            else:
                copied[slot] = tensor
        if depth <= MAX_DEPTH and _are_small([*copied.values()], [plan.outputs[i] for i in rerun.outputs]):
            claims |= {slot: Kept(tensor.detach().clone()).share for slot, tensor in copied.items()}
            self.recipes[node] = Recipe(rerun, claims, numbers, results, depth, in_place)


def _are_small(tensors: Sequence[Tensor], results: Sequence[Buffer]) -> bool:
    """Whether these are broadcast operands, such as a norm's weight, that are worth copying to drop any one result."""
    size, longest = sum(each.nbytes for each in tensors), max([0, *(each.numel() for each in tensors)])
    return all(2 * size < each.nbytes and longest < math.prod(each.shape) for each in results)


SCOPES: list[_Scope] = []  # those that are open, on any thread


@dataclass
class _Pack:
    scope: _Scope
    outer: Hooks | None

    @hidden_from_dynamo
    def __call__(self, tensor: Tensor) -> Saved:
        return self.scope.pack(tensor, self.outer)


@hidden_from_dynamo
def _unpack(saved: Saved) -> Tensor:
    return saved.read()


def _ours() -> _Pack | None:
    """None under inner hooks too, such as a checkpoint's: they decide what is kept."""
    hooks = current_saved_tensor_hooks()
    return hooks[0] if hooks and type(hooks[0]) is _Pack else None


@hidden_from_dynamo
def note(
    plan: Plan, tensors: Sequence[Any], numbers: Sequence[Any], results: Sequence[Tensor], in_place: bool = False
) -> None:
    """Gives a call a recipe, if it can have one. `plan` made the results, and autograd has just saved what it needs."""
    if (ours := _ours()) and are_plain(results):
        ours.scope.note(plan, tensors, numbers, results, in_place)


@contextmanager
def recompute_scope() -> Iterator[_Scope | None]:
    """None where nothing can be dropped, or an outer scope does it."""
    # torch.func.grad forbids hooks.
    # A checkpoint keeps nothing, and must see the same tensors saved when it runs its function again.
    if not are_hooks_allowed() or _ours() or is_under_checkpoint_hooks():
        yield None
        return
    scope = _Scope()
    SCOPES.append(scope)
    try:
        with saved_tensors_hooks(_Pack(scope, current_saved_tensor_hooks()), _unpack):
            yield scope
    finally:
        SCOPES.remove(scope)
        scope.recipes.clear()  # the graph holds the hooks, and so the scope


@contextmanager
def recompute() -> Iterator[None]:
    """Drop the results of ours that later operations would keep for backward, and compute them again there.

    It does so where the inputs of a result are kept anyway. Gradients do not change by a bit.

    >>> x, layer = torch.randn(8, 4, requires_grad=True), torch.nn.Linear(4, 2)
    >>> with nv.recompute():
    ...     loss = layer(nv.gelu_erf(x)).sum()  # keeps x, but not its GELU
    >>> loss.backward()
    """
    if torch.compiler.is_compiling():
        yield
        return
    with recompute_scope():
        yield
