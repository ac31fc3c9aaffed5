"""The index and the fills' noise, made on the host with NumPy, for any part of a tensor.

A part is a `Box`. So a large fill is made block by block, and only its result ever has its size:

    columns 1 and 2 of a (2, 4) tensor    Box(start=1, shape=(2, 2), strides=(4, 1))    indices [[1, 2], [5, 6]]
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..._ir.op import Op
from ..._ir.shapes import Shape, Strides, coalesce, memory_order
from ..._ops.index import index
from ..._ops.random import STREAMS, Stream
from .philox import FILL_STREAM, philox

_GOLDEN = 0x9E3779B9
_GROUPS_AT_ONCE = 2**14  # so that Philox's rounds stay in cache


class Box(NamedTuple):
    """The indices start + Σ coordinate · stride."""

    start: int
    shape: Shape
    strides: Strides


def _words(seed: int, counters: NDArray[np.uint64], lanes: int) -> NDArray[Any]:
    """One word for each lane of each counter."""
    words = philox(seed, counters, FILL_STREAM).reshape(-1)
    if lanes == 8:  # w and w·GOLDEN are a point of a lattice that covers the square evenly
        return np.stack([words, words * _GOLDEN], -1).reshape(-1)
    return words if lanes == 4 else words.view(np.uint64)


def _uniform(words: NDArray[Any], out: NDArray[Any]) -> None:
    size = words.itemsize
    digits = 24 if size == 4 else 53
    words >>= 8 * size - digits
    out[:] = words.view(f"i{size}")
    out *= 2.0**-digits


def _normal(words: NDArray[Any], out: NDArray[Any]) -> None:
    """Box and Muller's transform of each pair of words."""
    size = words.itemsize
    unit = 2.0 ** (-8 * size)
    radius = np.sqrt(-2 * np.log(words[::2].astype(out.dtype) * unit + unit / 2))
    angle = words.view(f"i{size}")[1::2].astype(out.dtype) * (math.tau * unit)
    np.multiply(radius, np.cos(angle), out=out[::2])
    np.multiply(radius, np.sin(angle), out=out[1::2])


def _of_groups(stream: Stream, seed: int, groups: NDArray[np.int64]) -> NDArray[Any]:
    """The elements of these groups, one after the other. One call of Philox makes a group."""
    counters, lanes = groups.reshape(-1).view(np.uint64), stream.lanes
    values = np.empty(len(counters) * lanes, np.float64 if stream.dtype == torch.float64 else np.float32)
    transform = _normal if stream.distribution == "normal" else _uniform
    for first in range(0, len(counters), _GROUPS_AT_ONCE):
        end = first + _GROUPS_AT_ONCE
        transform(_words(seed, counters[first:end], lanes), values[first * lanes : end * lanes])
    return values


def _index_in(box: Box) -> Tensor:
    indices = torch.full((), box.start, device="cpu")
    for size, stride in zip(box.shape, box.strides, strict=True):
        indices = torch.add(indices[..., None], torch.arange(size, device="cpu"), alpha=stride)
    return indices


def _noise_in(stream: Stream, seed: int | Tensor, box: Box) -> Tensor:
    """It is made in runs of consecutive indices, whichever dimension those lie along."""
    order = memory_order(box.strides)
    sizes, (strides,) = coalesce(box.shape, order, [box.strides])
    length = sizes.pop(0) if strides[0] == 1 else 1
    if sizes:
        starts = _index_in(Box(box.start, tuple(sizes[::-1]), tuple(strides[::-1][: len(sizes)])))
        firsts, skews = np.divmod(starts.numpy().reshape(-1, 1), stream.lanes)
        groups = firsts + np.arange(-(-(skews.max() + length) // stream.lanes))
        runs = _of_groups(stream, int(seed), groups).reshape(len(groups), -1)
        values = np.take_along_axis(runs, skews + np.arange(length), 1) if skews.any() else runs[:, :length]
    else:
        first, skew = divmod(box.start, stream.lanes)
        groups = np.arange(first, -(-(box.start + length) // stream.lanes))
        values = _of_groups(stream, int(seed), groups)[skew : skew + length]
    outermost_first = order[::-1]
    made = torch.from_numpy(values).reshape([box.shape[d] for d in outermost_first])
    return made.movedim(tuple(range(len(order))), tuple(outermost_first))


def noise_at(stream: Stream, indices: Tensor, seed: int) -> Tensor:
    """At any indices. Neighbours that lie in one group share its making."""
    groups, places = torch.unique_consecutive(indices // stream.lanes, return_inverse=True)
    values = torch.from_numpy(_of_groups(stream, seed, groups.numpy()))
    return values[places * stream.lanes + indices % stream.lanes]


# What makes an instruction's value, from its operands and then a box.
MAKERS: dict[Op, Callable[..., Tensor]] = {
    index: _index_in,
    **{stream.whole: partial(_noise_in, stream) for stream in STREAMS.values()},
}
