"""Lean autograd Functions, the engine's state, saved-tensor hooks, and the nodes of a graph."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function, forward_ad
from torch.autograd.function import FunctionCtx

from .names import FAST_ROUTE, has, nothing, private, warn_of_loss
from .tensors import are_plain

_HOOKS = "nv.recompute, and nv.patch under a checkpoint"

backward_pass_id = private("_C._current_graph_task_id", _HOOKS, lambda: -1)  # -1 outside backward
after_backward = private("autograd.Variable._execution_engine.queue_callback", "nv.recompute")
are_hooks_allowed = private("_C._autograd._saved_tensors_hooks_is_enabled", "nv.recompute", lambda: False)
push_hooks = private("_C._autograd._push_saved_tensors_default_hooks", _HOOKS)
pop_hooks = private("_C._autograd._pop_saved_tensors_default_hooks", _HOOKS)
top_hooks = private("_C._autograd._top_saved_tensors_default_hooks", "nv.recompute and nv.patch")
# Cheaper than `no_grad`, and so is each call inside.
without_autograd = private("_C._AutoDispatchBelowADInplaceOrView", FAST_ROUTE, torch.no_grad)

is_forward_mode_enabled = private("_C._is_fwd_grad_enabled", "forward mode", lambda: True)
_forward_mode = private("autograd.forward_ad._set_fwd_grad_enabled", "forward mode", contextlib.nullcontext)
_below_autograd = private("_C._AutoDispatchBelowAutograd", "modes, transforms and compilers")
_is_one_level_allowed = private("_C._functorch.get_single_level_autograd_function_allowed", "torch.func", nothing)
_allow_one_level = private("_C._functorch.set_single_level_autograd_function_allowed", "torch.func", nothing)
_BARE_FUNCTION = "autograd.function._SingleLevelFunction"


class Hooks(NamedTuple):
    pack: Callable[[Tensor], Any]
    unpack: Callable[[Any], Tensor]


def current_saved_tensor_hooks() -> Hooks | None:
    hooks = top_hooks(False)
    return hooks and Hooks(*hooks)


def applier(function: type[Function]) -> Callable[..., Any]:
    """`function.apply` without the part that `Function` adds, which is slow and sends torch.func down its own path."""
    if not has(_BARE_FUNCTION):
        warn_of_loss(_BARE_FUNCTION, "torch.func")
        return function.apply
    names = ("forward", "backward", "jvp", "_compiled_autograd_key")
    members = {name: staticmethod(getattr(function, name)) for name in names if hasattr(function, name)}
    bare: Any = type(function.__name__, (private(_BARE_FUNCTION, "torch.func"),), members)
    return bare.apply


def dispatched_applier(function: type[Function]) -> Callable[..., Any]:
    """The same for an operator's Autograd key. It acts on one level of torch.func, as a built-in derivative does."""

    def jvp(*args: Any) -> Any:
        with _forward_mode(True):  # autograd turns it off here, which would give an outer jvp a silent zero
            return function.jvp(*args)

    apply = applier(type(function.__name__, (function,), {"jvp": staticmethod(jvp)}))

    def on_one_level(*args: Any) -> Any:
        before = _is_one_level_allowed()
        _allow_one_level(True)
        try:
            return apply(*args)
        finally:
            _allow_one_level(bool(before))

    return on_one_level


def below_autograd(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Callable[[], Any]:
    """The rest of a call that has reached the Autograd key, to run inside an autograd.Function's forward.

    Such a forward starts with both modes of autograd off, but the outer levels of torch.func need them as they were.
    """
    backward_mode = torch.is_grad_enabled()
    forward_mode = is_forward_mode_enabled()

    def proceed() -> Any:
        with torch.set_grad_enabled(backward_mode), _forward_mode(forward_mode), _below_autograd():
            return op(*args, **kwargs)

    return proceed


def primal(tensor: Tensor) -> Tensor:
    """The tensor without this level's tangent. There is only ever one level of forward mode: torch.func nests above."""
    return forward_ad.unpack_dual(tensor, level=0).primal


# Autograd nodes that return their inputs: those of a module's backward hooks, and of FSDP2.
_IDENTITIES = ("BackwardHookFunctionBackward", "RegisterPostBackwardFunctionBackward")
_RESHAPES = ("ViewBackward0", "ReshapeAliasBackward0", *_IDENTITIES)


def is_torchs_view(tensor: Tensor, base: Tensor) -> bool:
    """Whether only torch's own views lie between. Another library's Function may write without bumping the version."""
    node: Any = tensor.grad_fn
    index = tensor.output_nr
    while node is not base.grad_fn:
        is_identity = type(node).__name__ in _IDENTITIES
        if node is None or (isinstance(node, FunctionCtx) and not is_identity):
            return False
        node, index = node.next_functions[index if is_identity else 0]
    return tensor.dtype == base.dtype and are_plain((tensor,))


def is_foreign_function(node: Any) -> bool:
    """Whether it is the node of another library's Function, in Python or in C++."""
    if not isinstance(node, FunctionCtx):
        return type(node).__name__ == "CppFunction"
    return getattr(getattr(node, "_forward_cls", None), "__module__", None) != __name__  # `applier` makes ours


def cast_source(tensor: Tensor) -> tuple[Any, int] | None:
    """If this is an unchanged `x.to(...)` or `x.view(shape).to(...)`: the node that made x, and which output x is."""
    node: Any = tensor.grad_fn
    if type(node).__name__ != "ToCopyBackward0" or tensor._version:
        return None
    node, index = node.next_functions[0]
    while type(node).__name__ in _RESHAPES:
        node, index = node.next_functions[index]
    return node, index
