"""What may stand between a call and its kernel: modes, transforms, tracers and the profiler."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
import torch._subclasses.functional_tensor
import torch.utils._python_dispatch

from .names import never, nothing, owner_of, private, private_class

FakeTensorMode = private_class("_subclasses.fake_tensor.FakeTensorMode", "torch.compile")
FunctionalTensorMode = private_class("_subclasses.functional_tensor.FunctionalTensorMode", "torch.compile")
TorchDispatchMode: Any = private_class("utils._python_dispatch.TorchDispatchMode", "nv.seeded")

is_transforming = private("_C._are_functorch_transforms_active", "torch.func", never)
is_jit_tracing = private("_C._is_tracing", "torch.jit.trace", never)
count_dispatch_modes = private("_C._len_torch_dispatch_stack", "dispatch modes", lambda: 0)
forward_ad = owner_of("autograd.forward_ad._current_level", "forward mode", -1)

without_modes = private("_C._DisableTorchDispatch", "dispatch modes", contextlib.nullcontext)
# Entering a TorchDispatchMode takes several microseconds, and imports Dynamo.
push_dispatch_mode = private("_C._push_on_torch_dispatch_stack", "outside tensors in nv.fuse")
pop_dispatch_mode = private("_C._pop_torch_dispatch_stack", "outside tensors in nv.fuse")

_dispatch_mode_at = private("_C._get_dispatch_stack_at", "nv.patch under dispatch modes")
_has_function_mode = private("_C._is_torch_function_mode_enabled", "function modes", never)
_function_modes = private("overrides._get_current_function_mode_stack", "nv.patch under function modes")
_infra_mode = private("_C._get_dispatch_mode", "nv.recompute under make_fx", nothing)
_is_any_autocast_enabled = private("_C._is_any_autocast_enabled", "a shortcut", lambda: True)
_profiler = owner_of("autograd.profiler._is_profiler_enabled", "its names in the profiler", False)


def may_have_tangents() -> bool:
    return forward_ad._current_level >= 0 or is_transforming()


def is_watched() -> bool:
    """Whether the profiler or a function mode expects to see operators by name."""
    return _profiler._is_profiler_enabled or _has_function_mode()


def is_redefining() -> bool:
    """Whether a tracer, a transform or a function mode other than a default device may redefine torch's calls."""
    if is_transforming() or is_jit_tracing() or forward_ad._current_level >= 0:
        return True
    return _has_function_mode() and any(type(mode).__name__ != "DeviceContext" for mode in _function_modes())


def is_making_a_graph() -> bool:
    """Whether `make_fx` is recording. It would not see a kernel that is launched directly."""
    return count_dispatch_modes() > 0 and _infra_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def is_checkpointing_selectively() -> bool:
    """Whether a selective checkpoint is storing the results of operators, or handing them out again."""
    names = (type(_dispatch_mode_at(place)).__name__ for place in range(count_dispatch_modes()))
    return any(name in ("_CachingTorchDispatchMode", "_CachedTorchDispatchMode") for name in names)


def autocast_types() -> tuple[torch.dtype | None, ...]:
    """The type that autocast narrows to on the CPU and on a GPU, or None where it is off."""
    if not _is_any_autocast_enabled():
        return None, None
    return tuple(
        torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None for device in ("cpu", "cuda")
    )


def callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_running(function: Callable[..., Any]) -> bool:
    """Whether this call comes from `function`, by way of any others."""
    return any(frame.f_code is function.__code__ for frame in callers())


def is_asked_by_torchscript() -> bool:
    """Whether the caller's caller is TorchScript's front end, which reads a function's globals and closure."""
    return str(sys._getframe(2).f_globals.get("__name__")).startswith(("torch.jit.", "torch._jit_internal"))


def is_making_a_dtensor() -> bool:
    """Whether this call comes from a factory of `torch.distributed.tensor`."""
    return any(frame.f_code.co_name == "_dtensor_init_helper" for frame in callers())


def lacks_onnx_translation(op: object) -> bool:
    """Whether `torch.onnx.export` is preparing a graph, and has no translation of this operator."""
    exports = [frame for frame in callers() if frame.f_code.co_name == "decompose_with_registry"]
    return any(not frame.f_locals["registry"].is_registered(op) for frame in exports)
