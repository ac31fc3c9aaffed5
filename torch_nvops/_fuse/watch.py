"""A fused function's steps run only when it returns, so nothing that they read may be written before."""

from typing import Any, NoReturn

from torch import Tensor

from .._compat import are_plain, pop_dispatch_mode, push_dispatch_mode, shares_storage, version_of, written_by
from .._ir.value import refuse


def _refuse_write() -> NoReturn:
    refuse(
        "a write to a tensor that an earlier step reads", "the steps run when the function returns, so write afterwards"
    )


class WriteWatch:
    """A version counter shows a write to an argument. It misses one through `.data`, and inference tensors have none.

    So once the body reads a tensor from outside, or has an inference tensor, this also watches torch's operators.
    """

    __slots__ = ("addresses", "is_watching", "read", "versions")

    def __init__(self) -> None:
        self.is_watching = False
        self.read: list[Tensor] = []
        self.versions: list[tuple[Tensor, int]] = []
        self.addresses: list[tuple[Tensor, int]] = []  # an assignment to `.data` is no operator

    def add_argument(self, tensor: Tensor) -> None:
        self.read.append(tensor)
        if tensor.is_inference():
            self._watch_operators()
        else:
            self.versions.append((tensor, version_of(tensor)))

    def add_outside(self, tensor: Tensor) -> None:
        self.read.append(tensor)
        if are_plain((tensor,)):
            self.addresses.append((tensor, tensor.data_ptr()))
        self._watch_operators()

    def _watch_operators(self) -> None:
        if not self.is_watching:
            self.is_watching = True
            push_dispatch_mode(self)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for written in written_by(func, args, kwargs or {}):
            if any(shares_storage(written, tensor) for tensor in self.read):
                _refuse_write()
        return func(*args, **kwargs or {})

    def check_unwritten(self) -> None:
        for tensor, version in self.versions:
            if version_of(tensor) != version:
                _refuse_write()
        for tensor, address in self.addresses:
            if tensor.data_ptr() != address:
                _refuse_write()

    def close(self) -> None:
        if self.is_watching:
            self.is_watching = False
            pop_dispatch_mode(None)
