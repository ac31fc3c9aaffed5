"""Allocating a kernel's results without the dispatcher, as Inductor's code does, and copy-on-write clones."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from .names import FAST_ROUTE, has, private

_EMPTY = {"cpu": "_C._dynamo.guards._empty_strided_cpu", "cuda": "_C._dynamo.guards._empty_strided_cuda"}
_QUICK_EMPTY = {kind: private(path, FAST_ROUTE) for kind, path in _EMPTY.items() if has(path)}
_CURRENT_GPU = "_C._cuda_getDevice"
_current_gpu = private(_CURRENT_GPU, FAST_ROUTE) if has(_CURRENT_GPU) else torch.cuda.current_device
_count_gpus = cache(torch.cuda.device_count)

_LAZY_CLONES = "Tensor._lazy_clone", "_C._data_address", "_C._autograd._get_current_graph_task_keep_graph"
can_clone_lazily = all(map(has, _LAZY_CLONES))
# `address_of` gives that of the storage. Unlike `data_ptr`, it does not end the sharing.
lazy_clone, address_of, is_graph_retained = (private(path, "copy-on-write clones") for path in _LAZY_CLONES)


def quick_allocator(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    """Takes half the usual time. It makes plain tensors, which no mode or transform sees being made."""
    usual = partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
    if device.type not in _QUICK_EMPTY:
        return usual
    quick = partial(_QUICK_EMPTY[device.type], tuple(shape), tuple(strides), dtype)
    if device.type == "cpu" or _count_gpus() == 1:
        return quick
    index = device.index  # the quick way takes no device, and allocates on the current one
    return lambda: quick() if _current_gpu() == index else usual()
