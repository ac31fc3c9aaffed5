"""Gives torch's own uniform and normal draws the stream of our fills.

This needs a dispatch mode. A function mode would see a `torch.nn.init` function, but not the draws inside it.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._backends.eager.philox import SEEDED_STREAM, philox
from .._compat import OpOverload, TorchDispatchMode, is_making_a_dtensor, is_running
from .._ops.random import noise_seeds
from .fill import normal_, uniform_
from .fill.arguments import signed
from .integers import checked_integer

aten = torch.ops.aten

_OURS: dict[Any, Callable[..., Tensor]] = {aten.uniform_: uniform_, aten.normal_: normal_}
# How each factory allocates its result, and what it then draws.
_FACTORIES: dict[Any, tuple[Callable[..., Tensor], Any]] = {
    aten.rand: (torch.empty, aten.uniform_),
    aten.randn: (torch.empty, aten.normal_),
    aten.rand_like: (torch.empty_like, aten.uniform_),
    aten.randn_like: (torch.empty_like, aten.normal_),
}


def seeded(seed: int) -> AbstractContextManager[None]:
    """In this thread, make the n-th of torch's uniform and normal draws depend only on `seed` and n.

    So an initialiser gives the same weights on any device and under any sharding. Torch's generators do not move.

    >>> with nv.seeded(0):
    ...     torch.nn.init.xavier_uniform_(torch.empty(1, 3))
    tensor([[ 0.7723,  0.7023, -1.1582]])
    """
    return _seeded(checked_integer("seeded", "seed", seed))


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """As a decorator, it counts from 0 in each call."""
    mode = _Seeded(seed)
    outer = noise_seeds.source
    noise_seeds.source = mode.next_seed
    try:
        with mode:
            yield
    finally:
        noise_seeds.source = outer


class _Seeded(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.seed = seed
        self.draws = 0

    def next_seed(self) -> int:
        (words,) = philox(self.seed, np.array([self.draws], np.uint64), SEEDED_STREAM)
        low, high = words[:2].tolist()
        self.draws += 1
        return signed(low | high << 32)

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op = getattr(func, "overloadpacket", None)  # a higher-order operator has none
        options = dict(kwargs or {})
        if options.pop("generator", None) is None:
            if op in _OURS:
                return self._draw(op, *args)
            if op in _FACTORIES:
                allocate, draw = _FACTORIES[op]
                if is_making_a_dtensor():  # it draws a plain shard, so every rank would get the same
                    raise RuntimeError(f"seeded: cannot make a DTensor with {func}; fill an empty one instead")
                return self._draw(draw, _allocated(allocate, *args, **options))
            if op is aten.normal:
                return self._normal(*args, **options)
            if op is aten.randperm and is_running(torch.nn.init.sparse_):  # it picks the zeros this way
                return self._draw(aten.uniform_, torch.empty(args, dtype=torch.float64)).argsort(stable=True)
        return func(*args, **(kwargs or {}))

    def _draw(self, op: Any, tensor: Tensor, alpha: float = 0.0, beta: float = 1.0) -> Tensor:
        """A draw counts on the meta device too, so that it does not matter where a model was first made."""
        # A trial draw raises torch's own error for a bad type or bound.
        op(torch.empty(1, dtype=tensor.dtype, device="cpu"), alpha, beta, generator=torch.Generator())
        if tensor.is_complex() and op is aten.normal_:
            beta /= math.sqrt(2)  # each part has half of the variance
        real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        with torch.no_grad():  # autograd has seen the call already
            _OURS[op](real, alpha, beta, seed=self.next_seed())
        return tensor

    def _normal(self, mean: Any, std: Any = 1.0, size: Any = None, **options: Any) -> Tensor:
        """`torch.normal`, in all of its overloads. `options` holds `out`, or what a factory takes."""
        if size is not None:
            return self._draw(aten.normal_, _allocated(torch.empty, size, **options), mean, std)
        if not isinstance(std, Tensor):
            values = self._draw(aten.normal_, torch.empty_like(mean), 0.0, std)
        elif std.is_meta or (std >= 0).all():
            dtype = (mean if isinstance(mean, Tensor) else std).dtype
            values = self._draw(aten.normal_, torch.empty_like(std + mean, dtype=dtype)).mul_(std)
        else:
            raise RuntimeError("normal expects all elements of std >= 0.0")
        values.add_(mean)
        return options["out"].resize_(values.shape).copy_(values) if options else values


def _allocated(allocate: Callable[..., Tensor], like: Any, out: Tensor | None = None, **options: Any) -> Tensor:
    """`like` is a shape or a tensor."""
    return allocate(like, **options) if out is None else out.resize_(getattr(like, "shape", like))
