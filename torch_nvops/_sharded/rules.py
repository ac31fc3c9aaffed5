"""What an operator does when its call reaches DTensor's own dispatch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .._dispatch.library import FUSED, LIBRARY
from .._internals import OpOverload

_AUTOGRAD = torch.DispatchKeySet(torch.DispatchKey.AutogradCPU)


def _set_rule(op: OpOverload, rule: Callable[..., Any]) -> None:
    def dispatch(subclass: type, func: OpOverload, types: Any, args: Any, kwargs: Any) -> Any:
        return rule(*args, **kwargs)

    torch.library.register_torch_dispatch(op, DTensor, dispatch, lib=LIBRARY)


def register() -> None:
    for name in torch.ops.nvops:
        packet = getattr(torch.ops.nvops, name)
        for op in (getattr(packet, overload) for overload in packet.overloads()):
            is_composite = op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
            # These turn to the shards at their Autograd key, whatever the device. Inference mode has skipped it.
            if is_composite or op is FUSED or torch.Tag.pointwise in op.tags:
                _set_rule(op, partial(op.redispatch, _AUTOGRAD))
