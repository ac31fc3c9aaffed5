"""Runs a fill on the host, block by block, and gives the fills' formulas in torch operations."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..._ir.dtypes import computed_in
from ..._ir.shapes import coalesce
from ..fill_task import LinspaceRunner, LinspaceTask, RandomRunner, RandomTask, exact_type
from .philox import FILL_STREAM, philox

BLOCK = 2**16
_GOLDEN = 0x9E3779B9


def linspace(alpha: Tensor, steps: Tensor, ranges: Sequence[tuple[int, int]]) -> Tensor:
    """alpha + Σ steps[d]·i_d, for the i_d from each range's start up to its end."""
    value = alpha
    for d, (start, end) in enumerate(ranges):
        index = torch.arange(start, end, device=alpha.device) | 0  # or Inductor folds it all into 32-bit indexing
        step = steps[d] if start else steps[d].where((index != 0) | ~steps[d].isinf(), 0)  # 0·∞ would be NaN
        value = value[..., None] + step * index.to(alpha.dtype)
    return value


def affine(normal: bool, alpha: Tensor, beta: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The offset and the scale that turn standard noise into a random fill, in the type of the computation."""
    return alpha.to(computed_in(dtype)), (beta if normal else beta - alpha).to(computed_in(dtype))


def bounds(alpha: Tensor, beta: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The first and last numbers of a type that a uniform fill may give. No limits, if none lies in [alpha, beta).

    The last is below beta as rounded too, since that is what torch compares with in `x < beta`.
    """
    wide = computed_in(dtype)
    nearest, infinity = alpha.to(wide).to(dtype), torch.full((), math.inf, dtype=dtype, device=alpha.device)
    low = torch.where(nearest.double() < alpha, nearest.nextafter(infinity), nearest)
    high = beta.to(wide).to(dtype).nextafter(-infinity).maximum(low)
    exists = low.double() < beta
    return low.where(exists, -infinity).to(wide), high.where(exists, infinity).to(wide)


def _words(seed: int, counters: NDArray[np.uint64], lanes: int) -> NDArray[Any]:
    """One word for each lane of each counter."""
    words = philox(seed, counters, FILL_STREAM).reshape(-1)
    if lanes == 8:  # w and w·GOLDEN are a point of a lattice that covers the square evenly
        return np.stack([words, words * _GOLDEN], -1).reshape(-1)
    return words if lanes == 4 else words.view(np.uint64)


def _standard_uniform(words: NDArray[Any]) -> NDArray[Any]:
    size = words.itemsize
    digits = 24 if size == 4 else 53
    words >>= 8 * size - digits
    result = words.view(f"i{size}").astype(f"f{size}")
    result *= 2.0**-digits
    return result


def _standard_normal(words: NDArray[Any]) -> NDArray[Any]:
    """Box and Muller's transform of each pair of words. The result takes their memory."""
    size = words.itemsize
    unit, result = 2.0 ** (-8 * size), words.view(f"f{size}")
    radius = np.sqrt(-2 * np.log(words[::2].astype(result.dtype) * unit + unit / 2))
    angle = words.view(f"i{size}")[1::2].astype(result.dtype) * (math.tau * unit)
    np.multiply(radius, np.cos(angle), out=result[::2])
    np.multiply(radius, np.sin(angle), out=result[1::2])
    return result


def _noise(task: RandomTask, seed: int, start: int, shape: Sequence[int]) -> NDArray[Any]:
    """Standard noise for a part of the task's tensor, made in runs of consecutive indices."""

    def of_groups(counters: NDArray[np.int64]) -> NDArray[Any]:
        words = _words(seed, counters.reshape(-1).view(np.uint64), task.lanes)
        return _standard_normal(words) if task.normal else _standard_uniform(words)

    sizes, (strides,) = coalesce(tuple(shape), reversed(range(len(shape))), [task.index_strides])
    length = sizes.pop(0) if strides[0] == 1 else 1
    if not sizes:
        first, skew = divmod(start, task.lanes)
        return of_groups(np.arange(first, -(-(start + length) // task.lanes)))[skew : skew + length]
    starts = np.array([[start]])
    for size, stride in zip(reversed(sizes), reversed(strides), strict=False):
        starts = (starts + np.arange(size) * stride).reshape(-1, 1)
    firsts, skews = np.divmod(starts, task.lanes)
    runs = of_groups(firsts + np.arange(-(-(skews.max() + length) // task.lanes))).reshape(len(starts), -1)
    return np.take_along_axis(runs, skews + np.arange(length), 1)


def _blocks(shape: Sequence[int]) -> Iterator[tuple[slice, ...]]:
    """Boxes of at most BLOCK elements that cover a shape."""
    if not shape:
        yield ()
        return
    rows = max(BLOCK // math.prod(shape[1:]), 1)
    for start in range(0, shape[0], rows):
        for rest in _blocks(shape[1:]):
            yield slice(start, min(start + rows, shape[0])), *rest


def _on_host(value: Any, dtype: torch.dtype) -> Tensor:
    return (
        value.detach().to("cpu", dtype) if isinstance(value, Tensor) else torch.tensor(value, dtype=dtype, device="cpu")
    )


def prepare_random(task: RandomTask) -> RandomRunner:
    def run(out: Tensor, alpha: Any, beta: Any, seed: Any) -> None:
        alpha, beta, seed = _on_host(alpha, torch.float64), _on_host(beta, torch.float64), int(seed)
        offset, scale = (each.item() for each in affine(task.normal, alpha, beta, out.dtype))
        limits = None if task.normal else [each.item() for each in bounds(alpha, beta, out.dtype)]
        for box in _blocks(out.shape):
            start = task.start + sum(s.start * stride for s, stride in zip(box, task.index_strides, strict=True))
            part = out.detach()[box]
            values = torch.from_numpy(_noise(task, seed, start, part.shape)).view(part.shape)
            if (offset, scale) != (0, 1):
                values.mul_(scale).add_(offset)
            part.copy_(values.clamp_(*limits) if limits else values)

    return run


def prepare_linspace(task: LinspaceTask) -> LinspaceRunner:
    shape, exact = task.out.shape, exact_type(task.out.dtype)

    def run(out: Tensor, alpha: Any, steps: Any) -> None:
        alpha, steps, out = _on_host(alpha, exact), _on_host(steps, exact).reshape(-1), out.view(shape)
        for box in _blocks(shape):
            out[box] = linspace(alpha, steps, [(each.start, each.stop) for each in box])

    return run
