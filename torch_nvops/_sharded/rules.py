"""An operator turns to the shards at its Autograd key. Inference mode skips that key, so it is sent back."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .._compat import OpOverload
from .._runtime.library import FUSED, LIBRARY

_AUTOGRAD = torch.DispatchKeySet(torch.DispatchKey.AutogradCPU)  # one kernel serves every device


def _rule(subclass: type, op: OpOverload, types: Any, args: Any, kwargs: Any) -> Any:
    return op.redispatch(_AUTOGRAD, *args, **kwargs)


def register() -> None:
    for name in torch.ops.nvops:
        packet = getattr(torch.ops.nvops, name)
        for op in (getattr(packet, overload) for overload in packet.overloads()):
            if op is FUSED or not name.startswith("_"):  # the other private operators only ever meet shards
                torch.library.register_torch_dispatch(op, DTensor, _rule, lib=LIBRARY)
