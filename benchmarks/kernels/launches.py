"""Collects the kernels that a call would launch, without compiling or running them."""

import pkgutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple
from unittest import mock

import torch_nvops as nv
from torch_nvops._backends import triton as triton_back_end
from torch_nvops._caching import forget_plans

if TYPE_CHECKING:  # Triton may be missing
    from torch_nvops._backends.triton.launch import Kernel


class Launch(NamedTuple):
    kernel: "Kernel"
    blocks: int
    arguments: tuple[Any, ...]


def back_ends() -> list[ModuleType]:
    """The modules of the Triton back end."""
    names = [each.name for each in pkgutil.iter_modules(triton_back_end.__path__)]
    return [pkgutil.resolve_name(f"{triton_back_end.__name__}.{name}") for name in names]


@contextmanager
def replaced_loader(load: Callable[..., Callable[..., None]]) -> Iterator[None]:
    """Force Triton, with `load` in the place of the one that compiles a kernel and gives its launch."""
    with ExitStack() as stack, nv.backend("triton"):
        for back_end in back_ends():
            if hasattr(back_end, "load"):
                stack.enter_context(mock.patch.object(back_end, "load", load))
        forget_plans()
        stack.callback(forget_plans)
        yield


def launches_of(call: Callable[[], object]) -> list[Launch]:
    """Nothing is compiled or run, so the call's tensors may be on the CPU and hold anything."""
    launches: list[Launch] = []
    with replaced_loader(lambda kernel, _: lambda blocks, *rest: launches.append(Launch(kernel, blocks, rest))):
        call()
    return launches
