"""The functions and types whose behaviour we know, and the code that is worth entering."""

import enum
import inspect
import math
import numbers
import os
import sys
import types
from collections import OrderedDict
from collections.abc import Callable
from contextvars import ContextVar
from enum import Enum, auto
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.overrides import has_torch_function, has_torch_function_unary, has_torch_function_variadic

from ..._api.gated import gelu_form
from ..._api.parameters import checked_number
from ..._compat import CALL_WITH_HOOKS, PLAIN_TYPES, QUIET_FUNCTIONS, effects_of, native_functions
from ..._ops import FORWARDED, SPELLINGS
from .classes import ClassCache

Function = TypeVar("Function", bound=Callable[..., Any])

# Their methods keep or compare their arguments, and run no code of the user's.
CONTAINERS = {ContextVar, tuple, list, dict, OrderedDict, set, frozenset, str, range, torch.Size, type(os.environ)}
CONTAINERS |= {type(view) for each in ({0: 0}, OrderedDict()) for view in (each.keys(), each.values(), each.items())}
ITERATING_METHODS = {"extend", "join", "sort", "update", "format"}  # but these may

_INERT = {*CONTAINERS, *PLAIN_TYPES, type(None), slice, types.EllipsisType, torch.dtype, torch.device, torch.layout}
_INERT |= {nn.ModuleList, nn.ModuleDict, nn.Sequential, nn.ParameterList, nn.ParameterDict, torch.memory_format, type}
_HARMLESS = "__init__", "__new_member__", "__repr__", "__str__"  # an enum often has these of its own


def is_users_code(function: object) -> bool:
    return type(function) is types.FunctionType and is_entered(str(function.__globals__.get("__name__")), "")


def _is_inert(kind: type) -> bool:
    if not issubclass(kind, numbers.Number | np.generic | enum.Enum):
        return kind in _INERT
    members = [(name, each) for base in kind.__mro__ for name, each in vars(base).items() if name not in _HARMLESS]
    return not any(name.startswith("__") and is_users_code(each) for name, each in members)


# By class: whether operators, indexing, iteration and formatting run no code of the user's.
IS_INERT: ClassCache[type, bool] = ClassCache(4096, _is_inert)


def is_python_member(kind: type, name: str) -> bool:
    return type(inspect.getattr_static(kind, name, None)) is types.FunctionType


# By class: whether `if` can test it without running code of the user's.
HAS_QUIET_TRUTH: ClassCache[type, bool] = ClassCache(
    4096, lambda kind: IS_INERT[kind] or not (is_python_member(kind, "__bool__") or is_python_member(kind, "__len__"))
)


class Role(Enum):
    """What a function may do with its arguments."""

    SPELLED = auto()  # it can be recorded as a step
    FORWARDED = auto()  # it stands for a call that can
    FRESH = auto()  # it only reads them, and its result is new
    VIEW = auto()  # the same, but its result may share the memory of the first
    ALIASING = auto()  # the same, but its results may share the memory of any
    UPDATES = auto()  # like FRESH, but it moves running statistics
    INSPECTS = auto()  # it looks only at their classes, shapes and types
    BUILTIN = auto()  # it runs no code but the special methods of its arguments
    QUIET = auto()  # it touches no tensor and no mode
    CHECKPOINT = auto()


# Operators that are made of others do not say whether they return a view. These do not.
PRODUCTS = {
    *("linear", "bilinear", "matmul", "mm", "bmm", "addmm", "baddbmm", "embedding", "scaled_dot_product_attention"),
    *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)),
}
NORMS = {"batch_norm", "group_norm", "instance_norm", "layer_norm", "rms_norm"}
_POOLS = {f"{kind}_pool{rank}d" for kind in ("max", "avg", "adaptive_avg") for rank in (1, 2, 3)}
_ALSO_FRESH = {"upsample_nearest2d", "upsample_bilinear2d", "pad", "repeat_interleave", "one_hot", "outer"}
_FRESH = PRODUCTS | NORMS | _POOLS | _ALSO_FRESH

# Noise keeps torch's own stream, and the others are no steps.
_NOT_RECORDED = "rand_like", "randn_like", "size", "dim", "numel", "element_size", "is_floating_point", "is_complex"

_NATIVE = {each for each in native_functions() if inspect.isroutine(each)}
_BY_FUNCTION: dict[Any, Role] = {
    **dict.fromkeys(filter(callable, vars(math).values()), Role.BUILTIN),
    **dict.fromkeys((abs, all, any, bool, dict, divmod, enumerate, float, int, len, list, max, min), Role.BUILTIN),
    **dict.fromkeys((range, repr, reversed, round, set, slice, sorted, str, sum, tuple, zip), Role.BUILTIN),
    **dict.fromkeys((callable, isinstance, issubclass, type, torch.is_tensor), Role.INSPECTS),
    **dict.fromkeys((has_torch_function, has_torch_function_unary, has_torch_function_variadic), Role.INSPECTS),
    **dict.fromkeys((torch.numel, torch.is_floating_point, torch.is_complex), Role.INSPECTS),
    **dict.fromkeys((Tensor.size, Tensor.dim, Tensor.numel, Tensor.element_size), Role.INSPECTS),
    **dict.fromkeys((Tensor.is_floating_point, Tensor.is_complex, Tensor.get_device), Role.INSPECTS),
    **dict.fromkeys((Tensor.stride, Tensor.is_contiguous, Tensor.item, Tensor.tolist), Role.FRESH),
    **dict.fromkeys((Tensor.contiguous, Tensor.cpu, Tensor.cuda), Role.VIEW),
    **dict.fromkeys((id, os.getenv, torch.finfo, torch.iinfo, torch.Size, torch.device), Role.QUIET),
    # Not entering these is quicker, and lets the report name the line that calls them.
    **dict.fromkeys((F.pad, F.interpolate, F.max_pool1d, F.max_pool2d, F.max_pool3d), Role.FRESH),
    F.grouped_mm: Role.FRESH,  # of a mixture of experts
    torch.einsum: Role.ALIASING,
    **dict.fromkeys((torch.is_grad_enabled, torch.is_autocast_enabled, torch.get_autocast_dtype), Role.QUIET),
    **dict.fromkeys((torch.jit.is_tracing, torch.jit.is_scripting, torch.get_default_dtype), Role.QUIET),
    **dict.fromkeys((torch.compiler.is_compiling, torch.compiler.is_exporting, *QUIET_FUNCTIONS), Role.QUIET),
    **dict.fromkeys((torch.are_deterministic_algorithms_enabled, torch.is_inference_mode_enabled), Role.QUIET),
    **dict.fromkeys((torch.broadcast_shapes, torch.promote_types, torch.cuda.is_available), Role.QUIET),
    **dict.fromkeys((torch.compiler.is_dynamo_compiling, torch.amp.is_autocast_available), Role.QUIET),
    **dict.fromkeys((gelu_form, checked_number), Role.QUIET),
    torch.utils.checkpoint.checkpoint: Role.CHECKPOINT,
}


def only_inspects(function: Function) -> Function:
    """Marks a function of our own layers that looks at nothing but its arguments' classes, shapes and types."""
    _BY_FUNCTION[function] = Role.INSPECTS
    return function


@lru_cache(maxsize=4096)
def native_role(name: str) -> Role | None:
    """That of the ATen operator, by its schemas. None if it writes, or there is none."""
    effects = None if name.startswith("_") or name in ("backward", "record_stream") else effects_of(name)
    if effects is None:
        return None
    if effects.writes:
        return Role.UPDATES if name in NORMS else None
    return Role.ALIASING if effects.may_alias and name not in _FRESH else Role.FRESH


def role_of(function: Any) -> Role | None:
    """None for a function that we do not know."""
    if function in _BY_FUNCTION:
        return _BY_FUNCTION[function]
    if function in FORWARDED:
        return Role.FORWARDED
    if function in SPELLINGS and SPELLINGS[function].name not in _NOT_RECORDED:
        return Role.SPELLED
    return native_role(function.__name__) if function in _NATIVE else None


def is_known(function: Any) -> bool:
    """Quicker than `role_of`, for Python functions."""
    return function in SPELLINGS or function in _BY_FUNCTION or function in FORWARDED


_NOT_ENTERED = {*sys.stdlib_module_names, "torch", "torch_nvops", "triton", "numpy", "pandas"}
_ENTERED = (
    *("torch.nn.modules.", "torch.nn.functional", "torch_nvops.nn"),
    *("torch.utils._contextlib", "torch.amp.autocast_mode"),  # `no_grad` and `autocast` as decorators
)
_HOOK_RUNNERS = tuple(f"Module.{name}" for name in CALL_WITH_HOOKS)


def is_entered(module_name: str, qualified_name: str) -> bool:
    """All code is, but that of Python, torch and ourselves. Of torch, the layers are, and the way to a hooked one."""
    if module_name == nn.Module.__module__:
        return qualified_name.startswith(_HOOK_RUNNERS)
    if module_name == torch.utils.checkpoint.__name__:
        return qualified_name.startswith("checkpoint_sequential")
    return module_name.startswith(_ENTERED) or module_name.partition(".")[0] not in _NOT_ENTERED
