"""Protects the tensors that a fused run keeps for backward and torch would not, since the model may overwrite them.

Parameters, buffers and the model's arguments are kept as copies. An activation is copied only when a write is near.
"""

import weakref
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.graph import saved_tensors_hooks

from .._compat import PLAIN_TYPES, are_hooks_allowed, base_of, version_of
from .._ir.program import Program
from .._runtime.recompute import hooks_on_kept, outer_hooks
from .._runtime.run import run


class _Saved:
    """Hooks turn off autograd's check for a write, so this makes its own. `hooks` are those that were in force."""

    def __init__(self, tensor: Tensor, hooks: Any) -> None:
        self.tensor, self.version, self.hooks, self.is_copy = tensor.detach(), version_of(tensor), hooks, False
        self.layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        if hooks:
            self.packed = hooks[0](tensor)
            self.tensor.data = tensor.new_empty(0)  # it still shares the version, but no longer the memory

    def rescue(self, storage: UntypedStorage) -> None:
        if version_of(self.tensor) == self.version:
            self.tensor, self.is_copy = self.tensor.new_empty(0).set_(storage, *self.layout).clone(), True

    def unpack(self) -> Tensor:
        if not self.is_copy and version_of(self.tensor) != self.version:
            raise RuntimeError(
                f"nv.patch: a tensor of shape {tuple(self.layout[1])} that is needed for gradient computation has been "
                "modified by an inplace operation; if the plain model allows this, exclude the module that reads it"
            )
        return self.hooks[1](self.packed) if self.hooks and not self.is_copy else self.tensor


def _storages(value: Any, depth: int = 8) -> list[UntypedStorage]:
    if depth and isinstance(value, tuple | list | dict):
        items = value.values() if isinstance(value, dict) else value
        return [each for item in items for each in _storages(item, depth - 1)]
    return [value.untyped_storage()] if type(value) in PLAIN_TYPES and value.layout is torch.strided else []


class Watch:
    """The exposed tensors of one call of a patched model."""

    def __init__(self, arguments: Any) -> None:
        self._arguments = arguments
        self.watched: dict[weakref.ref[UntypedStorage], list[weakref.ref[_Saved]]] = {}

    @cached_property
    def _foreign(self) -> set[weakref.ref[UntypedStorage]]:
        return {*map(weakref.ref, _storages(self.__dict__.pop("_arguments")))}

    def run(self, program: Program, tensors: list[Tensor], numbers: Any, exposed: Sequence[int]) -> Sequence[Tensor]:
        """Runs a program that keeps the tensors in these slots where torch would not."""
        if are_hooks_allowed() and not any(tensors[slot].is_inference() for slot in exposed):
            with self._saving([tensors[slot] for slot in exposed], tensors):
                return run(program, tensors, numbers)
        return run(program, [each.clone() if i in exposed else each for i, each in enumerate(tensors)], numbers)

    def _saving(self, exposed: Sequence[Tensor], inputs: Sequence[Tensor]) -> saved_tensors_hooks:
        """The hooks for one run. They outlive it, so they hold no tensor."""
        outer, foreign, watched = outer_hooks(), self._foreign, self.watched
        is_exposed = dict.fromkeys(map(id, inputs), False) | dict.fromkeys(map(id, exposed), True)

        def pack(tensor: Tensor) -> _Saved:
            if not is_exposed.get(id(tensor), tensor.requires_grad):  # any other is a result, or one of our own extras
                return _Saved(tensor, outer)
            key = weakref.ref(storage := tensor.untyped_storage())
            if base_of(tensor).grad_fn is None or key in foreign or storage.nbytes() > tensor.nbytes:
                return _Saved(tensor.detach().clone(), outer)
            watched.setdefault(key, []).append(weakref.ref(saved := _Saved(tensor, outer)))
            return saved

        return hooks_on_kept(pack, _Saved.unpack)

    def rescue(self, value: Any, is_result: bool = False) -> None:
        """The tensors in `value` are about to be written, or to reach code that might write them."""
        for storage in _storages(value) if self.watched else ():
            for reference in self.watched.pop(weakref.ref(storage), ()):
                if (saved := reference()) and not (is_result and saved.hooks):  # a copy would undo a checkpoint
                    saved.rescue(storage)
