"""Keeps a large tensor as it is now, at no cost unless the program writes to it.

    logits = self.head(h)
    return F.cross_entropy(logits.float(), labels), logits

Torch keeps the log-probabilities, so the caller may overwrite the logits before backward. We keep the logits, and a
copy would cost a good part of what fusing saves. So backward gets a copy-on-write clone, which shares their memory
until either side asks for a pointer that it could write through.

Our own kernels ask for such pointers too. So the clone is made after the launch, as the tensor is saved, and backward
lets go of it before it reads the original.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._compat import (
    address_of,
    are_hooks_allowed,
    can_clone_lazily,
    current_saved_tensor_hooks,
    hidden_from_dynamo,
    is_direct,
    is_graph_retained,
    lazy_clone,
    pop_hooks,
    push_hooks,
)
from ..._record.handles import Handle
from ..._runtime.recompute.saved import Kept, Saved
from ..claims import PUBLIC

SMALLEST = 2**20  # bytes. A smaller tensor is quicker to copy.


def has_never_left(handle: Handle) -> bool:
    """Whether no other code has had this memory. A write through NumPy's or CuPy's pointer would go unnoticed."""
    return handle.claims < PUBLIC or (handle.origin is not None and not handle.origin.is_lost)


def can_take_snapshot(tensor: Tensor) -> bool:
    if not (can_clone_lazily and are_hooks_allowed() and is_direct([tensor])) or tensor.is_inference():
        return False
    # Torch makes the real copy on the default stream, whichever is current.
    if tensor.is_cuda and torch.cuda.current_stream(tensor.device) != torch.cuda.default_stream(tensor.device):
        return False
    storage = tensor.untyped_storage()
    owns_its_memory = storage.resizable() and (tensor.is_cuda or not storage.is_shared())
    return owns_its_memory and storage.nbytes() <= 2 * tensor.nbytes  # a clone holds all of it


def _clone(tensor: Tensor) -> Tensor:
    """Torch clones the whole storage. It is given one element, or profilers would show a copy that is not made."""
    one_element = lazy_clone(tensor.detach().as_strided((), ()))
    return one_element.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class _Snapshot:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = _clone(tensor)
        self.original = weakref.ref(tensor.untyped_storage())

    def read(self) -> Tensor:
        storage, clone = self.original(), self.tensor
        is_last_use = not (is_graph_retained() or torch.is_grad_enabled())
        if storage is not None and is_last_use:
            original = clone.new_empty(0).set_(storage) if storage.nbytes() else None
            if original is not None and address_of(original) == address_of(clone):
                self.tensor = original.as_strided(clone.shape, clone.stride(), clone.storage_offset())
        return self.tensor


@hidden_from_dynamo
def _unpack(saved: Saved) -> Tensor:
    return saved.read()


def with_snapshots(tensors: Sequence[Tensor], launch: Callable[..., Any], *args: Any) -> Any:
    """Runs a launch, which saves snapshots in the place of these tensors. Any hooks in force get the clones."""
    chosen = {*map(id, tensors)}  # the graph holds the hook, and so must not hold the tensors
    outer = current_saved_tensor_hooks()

    def pack(tensor: Tensor) -> Any:
        if outer is not None:
            return outer.pack(_clone(tensor) if id(tensor) in chosen else tensor)
        return _Snapshot(tensor) if id(tensor) in chosen else Kept(tensor)

    push_hooks(pack, _unpack if outer is None else outer.unpack)
    try:
        return launch(*args)
    finally:
        pop_hooks()
