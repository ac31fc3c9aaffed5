"""Dropout whose mask is a function of a seed and the element's index, so that backward makes it again."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function

from .._backends import backend_for, forced_backend
from .._backends.eager.dropout import keep_mask
from .._compat import hidden_from_dynamo, is_direct, is_stand_in, is_watched
from .._fuse.evaluate import evaluate
from .._fuse.proxy import Proxy, spell
from .._ir.dtypes import check_tensor
from .._ir.keeping import Kept
from .._ir.program import program_of
from .._ir.value import leaf, record
from .._ops import SPELLINGS, Spelling
from .._ops.random import drops, keep, record_dropout
from .._runtime.library import LIBRARY, define, define_composite
from .._runtime.lookup import plan_for
from .._runtime.sharding import load_sharding_rules
from .operator import spell_operator


def dropout(x: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    """Zero each element with probability p, and scale the others by 1 / (1 − p). Backward keeps only a seed.

    >>> nv.dropout(torch.ones(1000), 0.5).unique()
    tensor([0., 2.])
    """
    if is_stand_in(x):
        return handle_torch_function(dropout, (x,), x, p, training)
    check_tensor("dropout", "x", x)
    if not drops(x, p, training):
        return x
    if not torch.compiler.is_compiling():
        if type(x) is Proxy:
            return spell(dropout, (x, p), {})
        if is_direct((x,)) and not is_watched():
            return _alone(x, float(p))
    load_sharding_rules((x,))
    return _DROPOUT(x, float(p))


def _alone(x: Tensor, p: float) -> Tensor:
    return evaluate([record_dropout(leaf(x), p)])[0]


@hidden_from_dynamo
def _operator(x: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    check_tensor("dropout", "x", x)
    if not drops(x, p, training):
        return x.clone()
    # An exported program that is taken apart must be left with public operators.
    return F.dropout(x, p) if torch.compiler.is_exporting() else _alone(x, float(p))


def _keep_mask(seed: Tensor, shape: list[int], threshold: int) -> Tensor:
    if backend_for(seed.device, forced_backend()) == "triton":
        program, tensors, scalars = program_of([record(keep, seed.expand(shape), seed, threshold)])
        return plan_for(program, tensors).forward(tensors, scalars)[0]
    return torch.from_numpy(keep_mask(int(seed), math.prod(shape), threshold).reshape(shape)).to(seed.device)


def _batched_keep_mask(info: Any, dims: Any, seeds: Tensor, shape: list[int], threshold: int) -> tuple[Tensor, int]:
    return _KEEP_MASK(seeds.sum(dims[0]), [info.batch_size, *shape], threshold), 0


_DROPOUT = define_composite(
    "dropout(Tensor x, Scalar p=0.5, bool training=True) -> Tensor", _operator, torch.Tag.nondeterministic_seeded
)
SPELLINGS[dropout] = Spelling(
    "dropout", lambda x, p=0.5, training=True: record_dropout(x, p, training), keeps=lambda call: Kept([1])
)  # only its seed
spell_operator(_DROPOUT, SPELLINGS[dropout])
LIBRARY.impl("dropout", _operator, "FuncTorchVmapMode")  # `randomness` holds for an x that is not batched, too
_KEEP_MASK = define(
    "_keep_mask(Tensor seed, SymInt[] shape, int threshold) -> Tensor",
    _keep_mask,
    meta=lambda seed, shape, _: seed.new_empty(shape, dtype=torch.bool),
    batched=_batched_keep_mask,
)
