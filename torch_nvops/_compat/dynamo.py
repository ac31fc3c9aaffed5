"""Keeps Dynamo out of our own frames, without importing it."""

from collections.abc import Callable
from typing import Any, TypeVar

from .names import has, nothing, private, private_class

Function = TypeVar("Function", bound=Callable[..., Any])

_FRAMES = "_C._dynamo.eval_frame"
_FEATURE = "graph breaks under torch.compile"
_set_strategy = private(f"{_FRAMES}.set_code_exec_strategy", _FEATURE, nothing)
_Strategy = private(f"{_FRAMES}._FrameExecStrategy", _FEATURE, nothing)
_Action = private_class(f"{_FRAMES}._FrameAction", _FEATURE)

dynamo_callback = private(f"{_FRAMES}.get_eval_frame_callback", _FEATURE, nothing)  # None outside a compiled function


def _skip(function: Function, action_for_callees: str) -> Function:
    if has(f"{_FRAMES}._FrameAction"):
        _set_strategy(function.__code__, _Strategy(_Action.SKIP, getattr(_Action, action_for_callees)))
    return function


def hidden_from_dynamo(function: Function) -> Function:
    """After a graph break, Dynamo traces every frame that starts, even an operator's kernel. This stops it.

    `torch.compiler.disable` would too, but it imports Dynamo and slows each call.
    """
    return _skip(function, "SKIP")


def skipped_by_dynamo(function: Function) -> Function:
    """Dynamo does not start a trace at this function, but at the one that it calls."""
    return _skip(function, "DEFAULT")
