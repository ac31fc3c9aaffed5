"""Finds the checkpoints of `torch.utils.checkpoint` around a call. Torch offers no hook for state of ours in them."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from .autograd import is_forward_mode_enabled, pop_hooks, push_hooks, top_hooks
from .modes import callers
from .names import nothing, private

Wrapper = TypeVar("Wrapper")
_current_node = private("_C._current_autograd_node", "nv.backend under a checkpoint", nothing)


class Checkpoint(NamedTuple):
    """One whose forward is running."""

    state: Any  # torch's own record of it
    is_reentrant: bool

    @property
    def function(self) -> Callable[..., Any]:
        """What backward will call to run it again."""
        return self.state.run_function if self.is_reentrant else self.state.recompute_fn

    def replace_function(self, function: Callable[..., Any]) -> None:
        setattr(self.state, "run_function" if self.is_reentrant else "recompute_fn", function)

    def wrapper(self, kind: type[Wrapper]) -> Wrapper | None:
        """The one of this class among those that we have put around its function. Each holds the next as `function`."""
        function: Any = self.function
        while function is not None and type(function) is not kind:
            function = getattr(function, "function", None)
        return function

    def saved_so_far(self) -> list[object]:
        """It grows by one for each tensor that forward saves."""
        return [] if self.is_reentrant else self.state.weak_holders


def _is_made_by(pack: object, class_name: str) -> bool:
    return getattr(pack, "__qualname__", "").startswith(class_name)


def checkpoint_of(pack: Any) -> Checkpoint | None:
    """The checkpoint, if this is the pack hook of its forward."""
    if not _is_made_by(pack, "_checkpoint_hook."):
        return None
    return Checkpoint(pack.__closure__[pack.__code__.co_freevars.index("frame")].cell_contents, is_reentrant=False)


def is_recomputation_hook(pack: object) -> bool:
    return _is_made_by(pack, "_recomputation_hook.")


def _pack_hooks() -> list[object]:
    """All that are in force. Torch shows only the top of their stack."""
    stack = []
    while hooks := top_hooks(True):
        stack.append(hooks)
        pop_hooks()
    for hooks in reversed(stack):
        push_hooks(*hooks)
    return [pack for pack, _ in stack]


def reentrant_checkpoints() -> list[Checkpoint]:
    """From the innermost. They show only on Python's stack."""
    # Each is an autograd.Function, so forward mode is off inside it.
    if is_forward_mode_enabled() or torch.is_inference_mode_enabled():
        return []
    found = []
    for frame in callers():
        if frame.f_code.co_name == "forward" and "run_function" in frame.f_code.co_names:
            context = frame.f_locals.get("ctx")
            if hasattr(context, "run_function"):
                found.append(Checkpoint(context, is_reentrant=True))
    return found


def enclosing_checkpoints() -> list[Checkpoint]:
    return [*filter(None, map(checkpoint_of, _pack_hooks())), *reentrant_checkpoints()]


def is_under_checkpoint_hooks() -> bool:
    """Whether a checkpoint that is not reentrant is running its function, for the first time or again."""
    return any(checkpoint_of(pack) or is_recomputation_hook(pack) for pack in _pack_hooks())


def is_stopping_recomputation() -> bool:
    """Whether the exception by which a checkpoint ends its recomputation early is passing."""
    return type(sys.exception()).__name__ == "_StopRecomputationError"


def is_recomputing() -> bool:
    """Whether backward is running a checkpoint's function again."""
    return hasattr(_current_node(), "run_function") or any(map(is_recomputation_hook, _pack_hooks()))
