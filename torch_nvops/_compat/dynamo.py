"""Keeps Dynamo out of our own frames, and lets it see past our descriptors. Only the latter imports it."""

import importlib
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from .names import has, nothing, private, private_class, warn_of_loss

Function = TypeVar("Function", bound=Callable[..., Any])

_FRAMES = "_C._dynamo.eval_frame"
_FEATURE = "graph breaks under torch.compile"
_set_strategy = private(f"{_FRAMES}.set_code_exec_strategy", _FEATURE, nothing)
_Strategy = private(f"{_FRAMES}._FrameExecStrategy", _FEATURE, nothing)
_Action = private_class(f"{_FRAMES}._FrameAction", _FEATURE)

dynamo_callback = private(f"{_FRAMES}.get_eval_frame_callback", _FEATURE, nothing)  # None outside a compiled function


def _skip(function: Function, action_for_callees: str) -> Function:
    if has(f"{_FRAMES}._FrameAction") and has(f"{_FRAMES}._FrameExecStrategy"):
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


@cache
def show_functions_to_dynamo(*descriptor_types: type) -> None:
    """For `super().forward(x)`, Dynamo reads the base class's `__dict__` and traces only a function."""
    importlib.import_module("torch._dynamo")  # slow, but any optimizer does it too
    owner = "_dynamo.variables.misc.SuperVariable"
    path = f"{owner}._resolved_getattr_and_source"
    if not has(path):
        warn_of_loss(path, "whole graphs under torch.compile, where a forward calls super()")
        return
    resolve = private(path, _FEATURE)

    def resolve_to_a_function(variable: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        found, source = resolve(variable, *args, **kwargs)
        if type(found) in descriptor_types:
            found = found.__get__(None, variable.objvar.python_type())
        return found, source

    private(owner, _FEATURE)._resolved_getattr_and_source = resolve_to_a_function
