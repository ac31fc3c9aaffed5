"""Connects the operators to their forms on DTensors."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .._compat import OpOverload
from .._runtime.library import LIBRARY
from .._runtime.operators import FUSED
from .._runtime.sharding import on_dtensors
from .fill import create_sharded, overwrite_sharded
from .maxout import maxout_sharded
from .pointwise import run_sharded

_AUTOGRAD = torch.DispatchKeySet(torch.DispatchKey.AutogradCPU)  # one kernel serves every device


def _rule(subclass: type, op: OpOverload, types: Any, args: Any, kwargs: Any) -> Any:
    """An operator turns to the shards at its Autograd key. Inference mode skips that key, so this goes back to it."""
    return op.redispatch(_AUTOGRAD, *args, **kwargs)


def register() -> None:
    on_dtensors.run, on_dtensors.maxout = run_sharded, maxout_sharded
    on_dtensors.create, on_dtensors.overwrite = create_sharded, overwrite_sharded
    for name in torch.ops.nvops:
        packet = getattr(torch.ops.nvops, name)
        for op in (getattr(packet, overload) for overload in packet.overloads()):
            if op is FUSED or not name.startswith("_"):  # the other private operators only ever meet shards
                torch.library.register_torch_dispatch(op, DTensor, _rule, lib=LIBRARY)
