"""The insides of `nn.Module`."""

from operator import itemgetter
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType

from torch import nn
from torch.nn.modules import module as everywhere

from .names import private

REGISTRIES = "_parameters", "_buffers", "_modules"  # where a module looks for its parts, in order
INNER_CALL = "_call_impl"
CALL_WITH_HOOKS = "_wrapped_call_impl", INNER_CALL  # the methods that lead from `__call__` to `forward`

# Those methods, and `torch.nn.functional`, call these to look at a setting or to read an argument.
_QUIET = (
    *("_C._get_tracing_state", "nn._reduction.get_enum", "nn._reduction.legacy_get_string"),
    *("nn._reduction.legacy_get_enum", "_check", "_check_value", "_check_with"),
)
QUIET_FUNCTIONS = tuple(private(path, "a shortcut") for path in _QUIET)


def is_torchs_own(function: object) -> bool:
    """As against a replacement, even one that has taken torch's name for it."""
    if type(function) is FunctionType:
        return str(function.__globals__.get("__name__")).partition(".")[0] == "torch"
    return isinstance(function, BuiltinFunctionType | MethodDescriptorType | MethodWrapperType | WrapperDescriptorType)


def has_torchs_inner_call(module_class: type) -> bool:
    """Whether only torch's own code, with its hooks, leads from `Module.__call__` to the `forward`."""
    return is_torchs_own(nn.Module.__call__) and is_torchs_own(getattr(module_class, INNER_CALL, None))


def has_global_hooks() -> bool:
    forward = everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks
    return bool(forward or everywhere._global_backward_hooks or everywhere._global_backward_pre_hooks)


hooks_in = itemgetter("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")  # a `__dict__`
COMPILED_CALL = "_compiled_call_impl"  # in the `__dict__` of a module that has been compiled


def has_legacy_backward_hook(module: nn.Module) -> bool:
    """Such a hook is put on the module's last operation, so it sees whether that was fused."""
    own = module._backward_hooks and module._is_full_backward_hook is False
    return bool(own or (everywhere._global_backward_hooks and everywhere._global_is_full_backward_hook is False))
