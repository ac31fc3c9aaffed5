"""The thread's settings that decide what a call gives."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache

import torch

from .._backends import forced_backend
from .._compat import autocast_types


@dataclass(frozen=True, eq=False)
class Modes:
    """Equal modes are one object, which is quick to hash."""

    backend: str  # the one that is forced, or ""
    is_grad_enabled: bool
    is_inference: bool
    default_dtype: torch.dtype
    autocast: tuple[torch.dtype | None, ...]  # on the CPU and on a GPU
    current_gpu: int | None  # what the device "cuda" means

    def autocast_dtype(self, device: torch.device) -> torch.dtype | None:
        return dict(zip(("cpu", "cuda"), self.autocast, strict=True)).get(device.type)

    @contextmanager
    def restored(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self.is_inference))
            stack.enter_context(torch.set_grad_enabled(self.is_grad_enabled))
            for device, own, present in zip(("cpu", "cuda"), self.autocast, autocast_types(), strict=True):
                if own != present:
                    stack.enter_context(torch.autocast(device, own, enabled=own is not None))
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(self.default_dtype)
            yield


_interned = lru_cache(maxsize=None)(Modes)


def present_modes() -> Modes:
    return _interned(
        forced_backend(),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        autocast_types(),
        torch.cuda.current_device() if torch.cuda.is_initialized() else None,
    )
