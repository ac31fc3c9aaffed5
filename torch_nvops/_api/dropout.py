"""Dropout whose mask is a function of a seed and the element's index, so that backward makes it again."""

import math
import numbers
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function

from .._backends import forced_backend, uses_triton
from .._backends.eager.philox import draw_seed, philox
from .._compat import hidden_from_dynamo, is_direct, is_stand_in, is_transforming, is_watched
from .._fuse.trace import Proxy, Trace, record
from .._ir.dtypes import check_tensor
from .._runtime.library import LIBRARY, define, define_composite
from .._runtime.plan import plan_for
from .._runtime.sharding import load_sharding_rules

_STREAM = 1  # the third word of Philox's counter; the fills use 0
_GROUPS_AT_ONCE = 2**13


def dropout(x: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    """Zero each element with probability p, and scale the others by 1 / (1 − p). Backward keeps only a seed.

    >>> nv.dropout(torch.ones(1000), 0.5).unique()
    tensor([0., 2.])
    """
    if is_stand_in(x):
        return handle_torch_function(dropout, (x,), x, p, training)
    if not _drops(x, p, training):
        return x
    if not torch.compiler.is_compiling():
        if type(x) is Proxy:
            return record_dropout(x, float(p), draw_seed(x.device))
        if is_direct((x,)) and not is_watched():
            return _alone(x, float(p))
    load_sharding_rules((x,))
    return _DROPOUT(x, float(p))


def _drops(x: Tensor, p: Any, training: bool) -> bool:
    """Checks the arguments, and says whether there is anything to do."""
    check_tensor("dropout", "x", x)
    if not isinstance(p, numbers.Real | torch.SymFloat | torch.SymInt):
        raise TypeError(f"dropout: p must be a real number, not {type(p).__name__}")
    if not 0 <= float(p) <= 1:
        raise ValueError(f"dropout: p must be between 0 and 1, not {p}")
    if training and p and not x.is_floating_point():
        raise TypeError(f"dropout: x must be a floating-point tensor, not {x.dtype}")
    return bool(training and p)


def record_dropout(x: Proxy, p: float, seed: Tensor) -> Proxy:
    threshold = min(round(p * 2**32), 2**32 - 1)
    # Under vmap the mask has a shape that no level sees whole, so it is made here, once.
    keep = _KEEP_MASK(seed, x.shape, threshold) if is_transforming() else record("keep", x, seed, threshold)
    return record("dropout", x, keep, 1 / (1 - p) if p < 1 else 0.0)


def _alone(x: Tensor, p: float) -> Tensor:
    trace = Trace()
    position = record_dropout(trace.argument(x), p, draw_seed(x.device)).position
    return trace.evaluate([position])[position]


@hidden_from_dynamo
def _operator(x: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    if not _drops(x, p, training):
        return x.clone()
    # An exported program that is taken apart must be left with public operators.
    return F.dropout(x, p) if torch.compiler.is_exporting() else _alone(x, float(p))


@hidden_from_dynamo
def _keep_mask(seed: Tensor, shape: list[int], threshold: int) -> Tensor:
    if uses_triton(seed.device, forced_backend()):
        trace = Trace()
        like = trace.argument(seed.expand(shape))
        program, tensors, scalars = trace.call((record("keep", like, seed, threshold).position,))
        return plan_for(program, tensors).forward(tensors, scalars)[0]
    count, key = math.prod(shape), int(seed)
    keep = np.empty((-(-count // 8), 4, 2), dtype=bool)
    for start in range(0, len(keep), _GROUPS_AT_ONCE):
        part = keep[start : start + _GROUPS_AT_ONCE]
        words = philox(key, np.arange(start, start + len(part), dtype=np.uint64), _STREAM)
        part[..., 0], part[..., 1] = words >= threshold, (words << 16 | words >> 16) >= threshold
    return torch.from_numpy(keep.reshape(-1)[:count].reshape(shape)).to(seed.device)


def _batched_keep_mask(info: Any, dims: Any, seeds: Tensor, shape: list[int], threshold: int) -> tuple[Tensor, int]:
    return _KEEP_MASK(seeds.sum(dims[0]), [info.batch_size, *shape], threshold), 0


_DROPOUT = define_composite(
    "dropout(Tensor x, Scalar p=0.5, bool training=True) -> Tensor", _operator, torch.Tag.nondeterministic_seeded
)
LIBRARY.impl("dropout", _operator, "FuncTorchVmapMode")  # `randomness` holds for an x that is not batched, too
_KEEP_MASK = define("_keep_mask(Tensor seed, SymInt[] shape, int threshold) -> Tensor")
LIBRARY.impl("_keep_mask", _keep_mask, "CompositeExplicitAutograd")
LIBRARY.impl("_keep_mask", lambda seed, shape, _: seed.new_empty(shape, dtype=torch.bool), "Meta")
torch.library.register_vmap(_KEEP_MASK, _batched_keep_mask, lib=LIBRARY)
