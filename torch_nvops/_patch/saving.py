"""Protects the tensors that a fused run keeps for backward and torch would not, since the model may overwrite them.

Parameters, buffers and the model's arguments are kept as copies. An activation is copied only when a write is near.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from .._compat import PLAIN_TYPES, base_of, version_of
from .._runtime.recompute import hooks_on_kept, outer_hooks


class _Saved:
    """Hooks turn off autograd's check for a write, so this makes its own."""

    def __init__(self, tensor: Tensor, hooks: tuple[Callable[..., Any], Callable[..., Any]] | None) -> None:
        self.witness, self.version = tensor.detach(), version_of(tensor)
        self.layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        self.copy: Tensor | None = None
        self.hooks = hooks
        if hooks:
            self.packed = hooks[0](tensor)
            self.witness.data = tensor.new_empty(0)  # it still shares the version, but no longer the memory

    def rescue(self, storage: torch.UntypedStorage) -> None:
        if self.copy is None and version_of(self.witness) == self.version:
            self.copy = self.witness = self.witness.new_empty(0).set_(storage, *self.layout).clone()

    def unpack(self) -> Tensor:
        tensor = self.hooks[1](self.packed) if self.hooks else self.witness  # a checkpoint counts its unpacks
        if self.copy is None and version_of(self.witness) != self.version:
            raise RuntimeError(
                f"nv.patch: a tensor of shape {tuple(self.layout[1])} that is needed for gradient computation has been "
                "modified by an inplace operation; if the plain model allows this, exclude the module that read it"
            )
        return tensor if self.copy is None else self.copy


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, tuple | list | dict):
        return [each for item in (value.values() if isinstance(value, dict) else value) for each in _tensors_in(item)]
    return [value] if type(value) in PLAIN_TYPES and value.layout is torch.strided else []


class Watch:
    """The exposed tensors of one call of a patched model."""

    def __init__(self, arguments: Any) -> None:
        self._arguments, self._foreign = arguments, None
        self.watched = weakref.WeakKeyDictionary[torch.UntypedStorage, list[weakref.ref[_Saved]]]()

    def saving(self, safe: Sequence[Tensor]) -> saved_tensors_hooks:
        """The hooks for one run. `safe` are the inputs that torch keeps too."""
        if self._foreign is None:
            self._foreign = {each.untyped_storage() for each in _tensors_in(self._arguments)}
        outer, kept_anyway = outer_hooks(), {id(base_of(each)) for each in safe}
        foreign, watched = self._foreign, self.watched

        def pack(tensor: Tensor) -> _Saved:
            base = base_of(tensor)
            if id(base) in kept_anyway or not base.is_floating_point():
                return _Saved(tensor, outer)
            storage = tensor.untyped_storage()
            if base.grad_fn is None or storage in foreign or storage.nbytes() > tensor.nbytes:
                return _Saved(tensor.detach().clone(), outer)
            saved = _Saved(tensor, outer)
            watched.setdefault(storage, []).append(weakref.ref(saved))
            return saved

        return hooks_on_kept(pack, _Saved.unpack)

    def rescue(self, value: Any, is_result: bool = False) -> None:
        """The tensors in `value` are about to be written, or to reach code that might write them."""
        for storage in [each.untyped_storage() for each in _tensors_in(value)] if self.watched else ():
            for reference in self.watched.pop(storage, ()):
                if (saved := reference()) and not (
                    is_result and saved.hooks
                ):  # copies would undo a checkpoint's saving
                    saved.rescue(storage)
