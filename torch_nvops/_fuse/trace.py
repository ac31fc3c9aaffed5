"""The state of one call of a fused function. Its steps run only when it returns, so nothing they read may change."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._compat import are_plain, pop_dispatch_mode, push_dispatch_mode, shares_storage, version_of, written_by
from .._ir.value import refuse
from .._ops import Spelling


def _refuse_write() -> NoReturn:
    refuse(
        "a write to a tensor that an earlier step reads", "the steps run when the function returns, so write afterwards"
    )


class Trace:
    """A version counter shows a write to an argument. It misses one through `.data`, and inference tensors have none.

    So once the body reads a tensor from outside, or has an inference tensor, the trace also watches torch's operators.
    """

    __slots__ = ("addresses", "grad_mode", "is_open", "is_watching", "read", "versions")

    def __init__(self) -> None:
        self.grad_mode, self.is_open, self.is_watching = torch.is_grad_enabled(), True, False
        self.read: list[Tensor] = []
        self.addresses: list[tuple[Tensor, int]] = []  # an assignment to `.data` is no operator
        self.versions: list[tuple[Tensor, int]] = []

    def add_argument(self, tensor: Tensor) -> None:
        self.read.append(tensor)
        if not tensor.is_inference():
            self.versions.append((tensor, version_of(tensor)))
        elif not self.is_watching:
            self._watch()

    def _watch(self) -> None:
        self.is_watching = True
        push_dispatch_mode(self)  # type: ignore[arg-type]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for written in written_by(func, args, kwargs or {}):
            if any(shares_storage(written, tensor) for tensor in self.read):
                _refuse_write()
        return func(*args, **kwargs or {})

    def run(self, spelling: Spelling, args: Sequence[Any], kwargs: dict[str, Any], outside: list[Tensor]) -> Any:
        if not self.is_open:
            refuse("an intermediate that was kept after its fused function returned", "return it instead")
        if not (self.is_watching or outside):
            return spelling(*args, **kwargs) if kwargs else spelling.record(*args)
        self.read += outside
        self.addresses += [(tensor, tensor.data_ptr()) for tensor in outside if are_plain((tensor,))]
        if self.is_watching:
            pop_dispatch_mode(None)  # a spelling writes nothing, and is faster unwatched
        try:
            return spelling(*args, **kwargs)
        finally:
            self._watch()

    def check_grad_mode(self, name: str) -> None:
        if self.grad_mode is not torch.is_grad_enabled():
            refuse(f"{name} inside torch.no_grad or a custom autograd.Function", "use detach()")

    def close(self) -> None:
        self.is_open = False
        if self.is_watching:
            pop_dispatch_mode(None)

    def check_unwritten(self) -> None:
        for tensor, version in self.versions:
            if version_of(tensor) != version:
                _refuse_write()
        for tensor, address in self.addresses:
            if tensor.data_ptr() != address:
                _refuse_write()
