"""Dropout and noise. Each is a function of a seed and the element's index, so backward makes it again."""

import numbers
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._compat import is_transforming
from .._ir.graph import Node
from .._ir.op import Kind, Op, boolean, of_detail, of_first
from .._ir.value import Value, leaf, record
from .casts import check_device
from .records import composition, primitive
from .selection import where, with_mask_at
from .spelling import spelled

# The first operand of a step gives only the shape. A formula gets that shape and the dtype after the other operands.
_random = partial(
    primitive, kind=Kind.RANDOM, reads_first=False, operands_as=lambda types, _: [torch.int64] * len(types)
)


class _NoiseSeeds(threading.local):
    """`nv.seeded` sets `source`, which then gives the seeds of noise in the place of torch's generator."""

    source: Callable[[], int] | None = None


noise_seeds = _NoiseSeeds()


def draw_seed(device: torch.device, generator: torch.Generator | None = None) -> Tensor:
    """A seed from torch's generator, left on the device: no wait, and a CUDA graph draws a new one at each replay."""
    if is_transforming():  # only a factory follows vmap's `randomness`
        return torch.randint(2**63 - 1, (), generator=generator, device=device)
    # The same draw, in a form that Inductor does not replace with random numbers of its own.
    return torch.empty((), dtype=torch.int64, device=device).random_(2**63 - 1, generator=generator)


def _drawn(op: Op, like: Value, dtype: torch.dtype, *numbers: int, seed: Any = None) -> Value:
    seed = draw_seed(like.device) if seed is None else seed
    if is_transforming():  # under vmap it has a shape that no level sees whole, so it is made here, once
        assert op.formula
        return leaf(op.formula(seed, *numbers, like.shape, dtype))
    return record(op, like, seed, *numbers, detail=dtype)


@_random("arithmetic.keep", types=boolean)
def keep(seed: Tensor, threshold: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.ops.nvops._keep_mask(seed, shape, threshold)


@composition(**with_mask_at(1, of_first))
def dropout(x: Node, keep: Node, scale: Node) -> Node:
    return x * where(keep, scale, 0)  # a product, so that NaN stays NaN


def drops(x: Tensor | Value, p: Any, training: bool) -> bool:
    """Checks dropout's arguments, and says whether there is anything to do."""
    if not isinstance(p, numbers.Real | torch.SymFloat | torch.SymInt):
        raise TypeError(f"dropout: p must be a real number, not {'a tensor' if type(p) is Value else type(p).__name__}")
    if not 0 <= float(p) <= 1:
        raise ValueError(f"dropout: p must be between 0 and 1, not {p}")
    if training and p and not x.dtype.is_floating_point:
        raise TypeError(f"dropout: x must be a floating-point tensor, not {x.dtype}")
    return bool(training and p)


@spelled("F.dropout")
def record_dropout(input: Value, p: float = 0.5, training: bool = True, *, seed: Any = None) -> Value:
    if not drops(input, p, training):
        return input
    mask = _drawn(keep, input, torch.bool, min(round(float(p) * 2**32), 2**32 - 1), seed=seed)
    return record(dropout, input, mask, 1 / (1 - float(p)) if p < 1 else 0.0)


spelled("torch.dropout")(lambda input, p, train: record_dropout(input, p, train))


def _fill(name: str, seed: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    zero, one = (torch.full((), value, dtype=torch.float64, device=seed.device) for value in (0, 1))
    return torch.ops.nvops._seeded_fill(seed, zero, one, name, shape, dtype, dtype)


@_random(None, types=of_detail)
def uniform(seed: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return _fill("fill_uniform", seed, shape, dtype)


@_random(None, types=of_detail)
def normal(seed: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return _fill("fill_normal", seed, shape, dtype)


def _noise(op: Op) -> Callable[..., Value]:
    def spelling(input: Value, *, dtype: torch.dtype | None = None, device: Any = None) -> Value:
        check_device("noise", input, device)
        if not (dtype := dtype or input.dtype).is_floating_point:
            raise RuntimeError(f"{op.name} noise must be of a floating-point type, not {dtype}")
        seed = torch.full((), noise_seeds.source(), device=input.device) if noise_seeds.source else None
        return _drawn(op, input, dtype, seed=seed)

    return spelling


spelled("rand_like")(_noise(uniform))
spelled("randn_like")(_noise(normal))
