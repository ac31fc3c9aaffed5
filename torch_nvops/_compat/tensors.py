"""What kind of tensor this is, and whether a kernel may be launched on it directly."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from .modes import count_dispatch_modes, forward_ad, is_watched
from .names import FAST_ROUTE, has, never, private, warn_of_loss

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
MISALIGNED = 15  # the bits of an address that keep it from being a multiple of 16

as_subclass = private("Tensor._make_subclass", FAST_ROUTE, lambda kind, tensor: tensor.as_subclass(kind))
is_view = private("Tensor._is_view", FAST_ROUTE, lambda tensor: True)
shares_storage = private("_C._is_alias_of", FAST_ROUTE, lambda a, b: a.untyped_storage() is b.untyped_storage())
is_legacy_batched = private("_C._functorch.is_legacy_batchedtensor", "is_grads_batched", never)

_KEY_NAMES = "_C._dispatch_keys", "_C._dispatch_tls_local_include_set", "_C.DispatchKeySet.raw_repr"
_MISSING_KEY_NAME = next((path for path in _KEY_NAMES if not has(path)), None)
_keys_of = private("_C._dispatch_keys", FAST_ROUTE)
_thread_keys = private("_C._dispatch_tls_local_include_set", FAST_ROUTE)
_GUARDS = "_C._dynamo.guards.TensorGuards"
_TensorGuards = private(_GUARDS, FAST_ROUTE) if has(_GUARDS) else None


def _all_keys_but(*names: str) -> int:
    if _MISSING_KEY_NAME:
        return -1
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, names[0]))
    for name in names[1:]:
        keys = keys.add(getattr(torch._C.DispatchKey, name))
    return ~keys.raw_repr()


# Modes, transforms and tracers add a key to the thread; wrappers, lazy negation and other layouts, to the tensor.
_UNUSUAL_THREAD = _all_keys_but("BackendSelect", "ADInplaceOrView")
_UNUSUAL_TENSOR = _all_keys_but(
    "CPU", "CUDA", "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA", "ADInplaceOrView"
)


def are_plain(tensors: Iterable[Any]) -> bool:
    """Whether these are ordinary CPU or GPU tensors, whose memory a kernel may read as it stands."""
    if _MISSING_KEY_NAME:
        warn_of_loss(_MISSING_KEY_NAME, FAST_ROUTE)
        return False
    for tensor in tensors:
        if type(tensor) not in PLAIN_TYPES or _keys_of(tensor).raw_repr() & _UNUSUAL_TENSOR:
            return False
    return True


def is_direct(tensors: Iterable[Any]) -> bool:
    """Whether nothing but backward-mode autograd stands between a call on these tensors and its kernel."""
    return are_plain(tensors) and not _thread_keys().raw_repr() & _UNUSUAL_THREAD and forward_ad._current_level < 0


def matcher(tensors: Sequence[Tensor], leading: Mapping[int, int]) -> Callable[..., bool]:
    """Tests, in one C++ call, for distinct tensors with these types, geometry, dispatch keys and `requires_grad`.

    The thread's own keys count too: a mode, a transform or autocast that has begun or ended since fails the test.
    `leading` gives, by position, how many of a tensor's first sizes may differ, with the strides that follow from them.
    Give it dense tensors only: one that has no strides aborts the process.
    """
    if _TensorGuards is None:
        warn_of_loss(_GUARDS, FAST_ROUTE)
        return never
    sizes: list[list[int | None]] = [list(tensor.shape) for tensor in tensors]
    strides: list[list[int | None]] = [list(tensor.stride()) for tensor in tensors]
    for position, count in leading.items():
        sizes[position][:count] = [None] * count
        strides[position][: count - 1] = [None] * (count - 1)
    return _TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def escapes_matcher() -> bool:
    """What `matcher` does not see: tangents, and in newer versions of torch the modes of its own tracers."""
    return forward_ad._current_level >= 0 or count_dispatch_modes() > 0


def guard_for(tensors: Sequence[Tensor] | None) -> Callable[[Sequence[Tensor]], bool]:
    """Tests for tensors just like these, on which a kernel may be launched directly. For None, it always fails."""
    if tensors is None or any(tensor.data_ptr() & MISALIGNED for tensor in tensors):
        return never
    matches = matcher(tensors, {})

    def guard(others: Sequence[Tensor]) -> bool:
        if not matches(*others) or forward_ad._current_level >= 0 or count_dispatch_modes() or is_watched():
            return False
        for tensor in others:  # noqa: SIM110 (a generator is slower)
            if tensor.data_ptr() & MISALIGNED:
                return False
        return True

    return guard


def is_stand_in(value: object) -> bool:
    """Whether this takes a tensor's place without being one, as torch.fx's proxies do."""
    return not isinstance(value, Tensor) and torch.overrides.is_tensor_like(value)


version_of: Callable[[Tensor], int] = attrgetter("_version")


def base_of(tensor: Tensor) -> Tensor:
    base = tensor._base
    return tensor if base is None else base
