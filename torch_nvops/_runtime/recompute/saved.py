"""What a graph holds in the place of a saved tensor."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..._compat import Hooks, after_backward, backward_pass_id, version_of
from ..._ir.shapes import Shape, Strides


class Saved(Protocol):
    def read(self) -> Tensor: ...


def kept_by(hooks: Hooks | None, tensor: Tensor) -> Kept | Reader:
    """As autograd would keep it under these hooks. As there, changes in place are then the hooks' affair."""
    if hooks is None:
        return Kept(tensor)
    packed, unpack = hooks.pack(tensor), hooks.unpack
    return Reader(Shared(lambda: [unpack(packed)]))  # some hooks may unpack only once


def _changed_in_place(tensor: Tensor, shape: Shape, version: int) -> RuntimeError:
    """Autograd's own error, which it does not raise under hooks."""
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace operation: "
        f"[{tensor.type()} {list(shape)}] is at version {version_of(tensor)}; expected version {version} instead. "
        "Hint: torch.autograd.set_detect_anomaly(True) shows the operation that saved it."
    )


class Kept:
    """A tensor kept as autograd keeps it."""

    def __init__(self, tensor: Tensor) -> None:
        # A result would hold its own node in a cycle. A leaf must stay itself, since ZeRO swaps a parameter's data.
        self.tensor = tensor if tensor.is_leaf else tensor.detach()
        self.version = version_of(tensor)

    def read(self) -> Tensor:
        if version_of(self.tensor) != self.version:
            raise _changed_in_place(self.tensor, self.tensor.shape, self.version)
        return self.tensor

    def share(self) -> Kept:
        return self


class Shared:
    """Tensors that are made once in a backward pass, however many readers they have."""

    def __init__(self, make: Callable[[], Sequence[Tensor]]) -> None:
        self.make = make
        self.readers: list[weakref.ref[Reader]] = []


def _stream_of(tensor: Tensor) -> Any:
    return tensor.is_cuda and torch.cuda.current_stream(tensor.device)


def _take_back(readers: Sequence[weakref.ref[Reader]]) -> None:
    for each in readers:
        if reader := each():
            reader.handed = None


class Reader:
    """The first one to read hands each of the others its tensor. So a tensor is freed by its last reader."""

    def __init__(self, shared: Shared, index: int = 0) -> None:
        self.shared = shared
        self.index = index
        self.handed: tuple[Tensor, Any] | None = None  # with the stream that made it
        shared.readers.append(weakref.ref(self))

    def read(self) -> Tensor:
        handed, self.handed = self.handed, None
        if handed and handed[1] == _stream_of(handed[0]):
            return handed[0]
        tensors, readers = self.shared.make(), self.shared.readers
        if len(readers) > 1 and backward_pass_id() >= 0:
            stream = _stream_of(tensors[self.index])
            for each in readers:
                if (other := each()) and other is not self:
                    other.handed = tensors[other.index], stream
            after_backward(partial(_take_back, readers))  # a pass need not reach them all
        return tensors[self.index]

    def share(self) -> Reader:
        return Reader(self.shared, self.index)


class Original:
    """Watches a tensor without keeping its memory."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.version, self.address = weakref.ref(tensor), version_of(tensor), tensor.data_ptr()
        self.counter = tensor.detach()  # it shares the version counter, even after its data is replaced
        self.counter.data = self.counter.new_empty(0)

    def is_unchanged(self) -> bool:
        tensor = self.tensor()
        return version_of(self.counter) == self.version and (tensor is None or tensor.data_ptr() == self.address)


class View(NamedTuple):
    shape: Shape
    strides: Strides
    offset: int  # from the start of its base

    def of(self, base: Tensor) -> Tensor:
        if not self.offset and base.shape == self.shape and base.stride() == self.strides:
            return base
        return base.as_strided(self.shape, self.strides, base.storage_offset() + self.offset)


class Remade:
    """A view of a private tensor that is made again."""

    __slots__ = ("offset", "shape", "strides", "whole")

    def __init__(self, whole: Any, shape: Shape, strides: Strides, offset: int) -> None:
        self.whole = whole
        self.shape = shape
        self.strides = strides
        self.offset = offset  # from the start of the whole

    def read(self) -> Tensor:
        whole = self.whole.read()
        return whole.as_strided(self.shape, self.strides, whole.storage_offset() + self.offset)

    def share(self) -> Remade:
        return Remade(self.whole.share(), self.shape, self.strides, self.offset)


class Dropped(NamedTuple):
    """A view of a tensor that is made again, unless the program still holds it."""

    reader: Reader
    original: Original
    view: View | None
    is_checked: bool  # a change in place is an error, although it would do no harm

    def read(self) -> Tensor:
        original, view = self.original, self.view
        base = original.tensor()
        if self.is_checked and version_of(original.counter) != original.version:
            assert view
            raise _changed_in_place(original.counter, view.shape, original.version)
        base = base.detach() if base is not None and original.is_unchanged() else self.reader.read()
        return view.of(base) if view else base

    def share(self) -> Dropped:
        return self._replace(reader=self.reader.share())
