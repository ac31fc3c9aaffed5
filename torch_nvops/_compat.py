"""Every private name of torch that the package uses."""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode as FunctionalTensorMode
from torch.autograd import forward_ad, profiler
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

OpOverload = torch._ops.OpOverload
is_transforming = torch._C._are_functorch_transforms_active
is_jit_tracing = torch._C._is_tracing
as_subclass = Tensor._make_subclass
_forward_mode = forward_ad._set_fwd_grad_enabled
_is_forward_mode_enabled = torch._C._is_fwd_grad_enabled

_keys_of = torch._C._dispatch_keys
_thread_keys = torch._C._dispatch_tls_local_include_set
_dispatch_modes = torch._C._len_torch_dispatch_stack
_has_function_mode = torch._C._is_torch_function_mode_enabled


def _bits(*names: str) -> int:
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, names[0]))
    for name in names[1:]:
        keys = keys.add(getattr(torch._C.DispatchKey, name))
    return keys.raw_repr()


# Modes, transforms and tracers add a key to the thread; wrappers, lazy negation and other layouts, to the tensor.
_UNUSUAL_THREAD = ~_bits("BackendSelect", "ADInplaceOrView")
_UNUSUAL_TENSOR = ~_bits("CPU", "CUDA", "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA", "ADInplaceOrView")
PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def are_plain(tensors: Iterable[Any]) -> bool:
    """Whether these are ordinary CPU or GPU tensors, whose memory a kernel may read as it stands."""
    for tensor in tensors:
        if type(tensor) not in PLAIN_TYPES or _keys_of(tensor).raw_repr() & _UNUSUAL_TENSOR:
            return False
    return True


def is_direct(tensors: Iterable[Any]) -> bool:
    """Whether nothing but backward-mode autograd stands between a call on these tensors and its kernel."""
    return not _thread_keys().raw_repr() & _UNUSUAL_THREAD and forward_ad._current_level < 0 and are_plain(tensors)


def matcher(tensors: Sequence[Tensor], leading: Mapping[int, int]) -> Callable[..., bool]:
    """Tests, in one C++ call, for distinct tensors with these types, geometry, dispatch keys and `requires_grad`.

    The thread's own keys count too: a mode, a transform or autocast that has begun or ended since fails the test.
    `leading` gives, by position, how many of a tensor's first sizes may differ, with the strides that follow from them.
    Give it dense tensors only: one that has no strides aborts the process.
    """

    def but_first(count: int, values: Sequence[int]) -> list[int | None]:
        return [None if d < count else value for d, value in enumerate(values)]

    sizes: Any = [but_first(leading.get(i, 0), each.shape) for i, each in enumerate(tensors)]
    strides: Any = [but_first(leading.get(i, 0) - 1, each.stride()) for i, each in enumerate(tensors)]
    return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def may_have_tangents() -> bool:
    return forward_ad._current_level >= 0 or is_transforming()


def escapes_matcher() -> bool:
    """What `matcher` does not see: tangents, and in newer versions of torch the modes of its own tracers."""
    return forward_ad._current_level >= 0 or _dispatch_modes() > 0


def is_watched() -> bool:
    """Whether the profiler or a function mode expects to see operators by name."""
    return profiler._is_profiler_enabled or _has_function_mode()


def is_stand_in(value: Any) -> bool:
    """Whether this takes a tensor's place without being one, as torch.fx's proxies do."""
    return not isinstance(value, Tensor) and torch.overrides.is_tensor_like(value)


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def applier(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without the part that `Function` adds, which is slow and sends torch.func down its own path."""
    names = ("forward", "backward", "jvp", "_compiled_autograd_key")
    members = {name: staticmethod(getattr(function, name)) for name in names}
    bare: Any = type(function.__name__, (torch.autograd.function._SingleLevelFunction,), members)
    return bare.apply


def dispatched_applier(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """The same for an operator's Autograd key. It acts on one level of torch.func, as a built-in derivative does."""

    def jvp(*args: Any) -> Any:
        with _forward_mode(True):  # autograd turns it off here, which would give an outer jvp a silent zero
            return function.jvp(*args)

    apply = applier(type(function.__name__, (function,), {"jvp": staticmethod(jvp)}))

    def on_one_level(*args: Any) -> Any:
        before = torch._C._functorch.get_single_level_autograd_function_allowed()
        torch._C._functorch.set_single_level_autograd_function_allowed(True)
        try:
            return apply(*args)
        finally:
            torch._C._functorch.set_single_level_autograd_function_allowed(before)

    return on_one_level


def below_autograd(op: OpOverload, *args: Any, **kwargs: Any) -> Callable[[], Any]:
    """The rest of a call that has reached the Autograd key, to run inside an autograd.Function's forward.

    Such a forward starts with both modes of autograd off, but the outer levels of torch.func need them as they were.
    """
    backward, forward = torch.is_grad_enabled(), _is_forward_mode_enabled()

    def proceed() -> Any:
        with torch.set_grad_enabled(backward), _forward_mode(forward), torch._C._AutoDispatchBelowAutograd():
            return op(*args, **kwargs)

    return proceed


def primal(tensor: Tensor) -> Tensor:
    """The tensor without this level's tangent. There is only ever one level of forward mode: torch.func nests above."""
    return forward_ad.unpack_dual(tensor, level=0).primal


shares_storage = torch._C._is_alias_of  # type: ignore[attr-defined]


def version_of(tensor: Tensor) -> int:
    return tensor._version


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


# Autograd nodes that return their inputs: those of a module's backward hooks, and of FSDP2.
_IDENTITIES = ("BackwardHookFunctionBackward", "RegisterPostBackwardFunctionBackward")
_RESHAPES = ("ViewBackward0", "ReshapeAliasBackward0", *_IDENTITIES)


def is_torchs_view(tensor: Tensor, base: Tensor) -> bool:
    """Whether only torch's own views lie between. Another library's Function may write without bumping the version."""
    node: Any
    node, index = tensor.grad_fn, tensor.output_nr
    while node is not base.grad_fn:
        is_identity = type(node).__name__ in _IDENTITIES
        if node is None or (isinstance(node, torch.autograd.function.FunctionCtx) and not is_identity):
            return False
        node, index = node.next_functions[index if is_identity else 0]
    return tensor.dtype == base.dtype and are_plain((tensor,))


def cast_source(tensor: Tensor) -> tuple[Any, int] | None:
    """If this is an unchanged `x.to(...)` or `x.view(shape).to(...)`: the node that made x, and which output x is."""
    node: Any = tensor.grad_fn
    if type(node).__name__ != "ToCopyBackward0" or tensor._version:
        return None
    node, index = node.next_functions[0]
    while type(node).__name__ in _RESHAPES:
        node, index = node.next_functions[index]
    return node, index


def is_making_a_graph() -> bool:
    """Whether `make_fx` is recording. It would not see a kernel that is launched directly."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def _other_owners(tensor: Tensor) -> tuple[int, int]:
    users = torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)
    return users, 0 if tensor._base is None else sys.getrefcount(tensor._base)


_NO_OTHER_OWNERS = {_other_owners(torch.empty(2, device="cpu")), _other_owners(torch.empty(2, device="cpu")[1:])}


def are_private(tensors: list[Tensor], references: list[int]) -> bool:
    """Whether nothing can reach their memory but this list, and so many other references to each."""
    is_counted = [*map(sys.getrefcount, tensors)] == [count + 2 for count in references]
    return is_counted and all(_other_owners(each) in _NO_OTHER_OWNERS for each in tensors)


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling the module does more than call its `forward`: it has hooks, or has been compiled."""
    everywhere = torch.nn.modules.module
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or everywhere._global_forward_hooks
        or everywhere._global_forward_pre_hooks
        or everywhere._global_backward_hooks
        or everywhere._global_backward_pre_hooks
        or module._compiled_call_impl
    )


REGISTRIES = "_parameters", "_buffers", "_modules"  # where a module looks for its parts, in order
REPLICATE = "_replicate_for_data_parallel"  # the method that copies a module for nn.DataParallel


def native_functions() -> list[Any]:
    """The C++ functions behind `torch`, `F`, `torch.linalg`, `torch.special` and Tensor's methods."""
    places = [getattr(torch._C, name) for name in ("_VariableFunctions", "_nn", "_linalg", "_special", "TensorBase")]
    return [getattr(place, name, None) for place in places for name in dir(place)]


def is_redefining() -> bool:
    """Whether a tracer, a transform or a function mode, other than a default device, may redefine torch's calls."""
    if is_transforming() or is_jit_tracing() or forward_ad._current_level >= 0:
        return True
    modes = torch.overrides._get_current_function_mode_stack() if _has_function_mode() else ()
    return any(type(mode).__name__ != "DeviceContext" for mode in modes)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def hidden_from_dynamo(function: Callable[..., Any]) -> Any:
    """After a graph break, Dynamo traces every frame that starts, even an operator's kernel. This stops it.

    `torch.compiler.disable` would too, but it imports Dynamo and slows each call.
    """
    frames = torch._C._dynamo.eval_frame
    never = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(never, never))
    return function


def skipped_by_dynamo(function: Callable[..., Any]) -> Any:
    """Dynamo does not start a trace at this function, but at the one that it calls."""
    frames = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


dynamo_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback  # None outside a compiled function
backward_pass_id = torch._C._current_graph_task_id  # -1 outside backward
after_backward = torch.autograd.Variable._execution_engine.queue_callback
are_hooks_allowed = torch._C._autograd._saved_tensors_hooks_is_enabled  # type: ignore[attr-defined]
_innermost_hooks = torch._C._autograd._top_saved_tensors_default_hooks


def current_saved_tensor_hooks() -> Any:
    """The pair of hooks in force, or None."""
    return _innermost_hooks(False)


def _hooks_of(kind: str) -> list[Any]:
    """The pack hooks in force that torch's class `kind` made. Torch shows only the top of their stack."""
    stack = []
    while hooks := _innermost_hooks(True):
        stack.append(hooks)
        torch._C._autograd._pop_saved_tensors_default_hooks()
    for hooks in reversed(stack):
        torch._C._autograd._push_saved_tensors_default_hooks(*hooks)
    return [pack for pack, _ in stack if getattr(pack, "__qualname__", "").startswith(f"{kind}.")]


def _callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def is_running(function: Callable[..., Any]) -> bool:
    """Whether this call comes from `function`, by way of any others."""
    return any(frame.f_code is function.__code__ for frame in _callers())


def is_making_a_dtensor() -> bool:
    """Whether this call comes from a factory of `torch.distributed.tensor`."""
    return any(frame.f_code.co_name == "_dtensor_init_helper" for frame in _callers())


def lacks_onnx_translation(op: OpOverload) -> bool:
    """Whether `torch.onnx.export` is preparing a graph, and has no translation of this operator."""
    exports = [frame for frame in _callers() if frame.f_code.co_name == "decompose_with_registry"]
    return any(not frame.f_locals["registry"].is_registered(op) for frame in exports)


def enclosing_checkpoints() -> list[tuple[Any, str]]:
    """The checkpoints whose forward is running, each with the attribute that holds the function to run again."""
    found = []
    if _innermost_hooks(True):
        for pack in _hooks_of("_checkpoint_hook"):
            found.append((pack.__closure__[pack.__code__.co_freevars.index("frame")].cell_contents, "recompute_fn"))
    # A reentrant one shows only on Python's stack. It is an autograd.Function, so forward mode is off inside it.
    if not _is_forward_mode_enabled() and not torch.is_inference_mode_enabled():
        for frame in _callers():
            code = frame.f_code
            is_candidate = code.co_name == "forward" and "run_function" in code.co_names
            if is_candidate and hasattr(ctx := frame.f_locals.get("ctx"), "run_function"):
                found.append((ctx, "run_function"))
    return found


def is_under_checkpoint_hooks() -> bool:
    """Whether a checkpoint that is not reentrant is running its function, for the first time or again."""
    return bool(_innermost_hooks(True) and (_hooks_of("_checkpoint_hook") or _hooks_of("_recomputation_hook")))


def is_stopping_recomputation() -> bool:
    """Whether the exception by which a checkpoint ends its recomputation early is passing."""
    return type(sys.exception()).__name__ == "_StopRecomputationError"


def is_recomputing() -> bool:
    """Whether backward is running a checkpoint's function again."""
    return hasattr(torch._C._current_autograd_node(), "run_function") or bool(_hooks_of("_recomputation_hook"))


def autocast_devices(operator: str) -> tuple[str, ...]:
    """The types of device on which autocast has a rule for this ATen operator."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return tuple(each for each in ("cuda", "cpu") if has_kernel(f"aten::{operator}", f"Autocast{each.upper()}"))


without_autograd = torch._C._AutoDispatchBelowADInplaceOrView  # cheaper than `no_grad`, and so is each call inside
without_modes = torch._C._DisableTorchDispatch
is_legacy_batched = torch._C._functorch.is_legacy_batchedtensor
# Entering a TorchDispatchMode takes several microseconds, and imports Dynamo.
push_dispatch_mode, pop_dispatch_mode = torch._C._push_on_torch_dispatch_stack, torch._C._pop_torch_dispatch_stack


def written_by(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that this call of an operator overwrites."""
    given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
    written = [given.get(each.name) for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]
    if given.get("training") or given.get("use_input_stats"):  # batch norm's schema does not own up to these
        written += given.get("running_mean"), given.get("running_var")
    return [t for each in written for t in (each if isinstance(each, list) else [each]) if isinstance(t, Tensor)]
