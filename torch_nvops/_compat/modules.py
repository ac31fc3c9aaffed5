"""The insides of `nn.Module`."""

from typing import Any

from torch import nn
from torch.nn.modules import module as everywhere

from .names import private

REGISTRIES = "_parameters", "_buffers", "_modules"  # where a module looks for its parts, in order
CALL_WITH_HOOKS = "_wrapped_call_impl", "_call_impl"  # the methods that lead from `__call__` to `forward`
QUIET_FUNCTIONS = (private("_C._get_tracing_state", "a shortcut"),)  # those methods call it


def has_global_hooks() -> bool:
    forward = everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks
    return bool(forward or everywhere._global_backward_hooks or everywhere._global_backward_pre_hooks)


def has_own_hooks(state: dict[str, Any]) -> object:
    """Whether the module with this `__dict__` has hooks, or has been compiled."""
    return (
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or "_compiled_call_impl" in state
    )


def has_legacy_backward_hook(module: nn.Module) -> bool:
    """Such a hook is put on the module's last operation, so it sees whether that was fused."""
    own = module._backward_hooks and module._is_full_backward_hook is False
    return bool(own or (everywhere._global_backward_hooks and everywhere._global_is_full_backward_hook is False))
