"""Which elements of a DTensor this rank holds. DTensor gives only one offset, but a shard may have gaps.

Where FSDP cuts a dimension that tensor parallelism has cut already, a rank can hold rows 0, 1, 4 and 5 of 8. Those
are two *runs*, `[range(0, 2), range(4, 6)]`. One run of each dimension makes a *box*.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor
from torch.distributed.tensor import DTensor

from .internals import cut_of

Runs = list[range]  # of indices along one dimension, in the order in which a shard holds them


def _chunk(runs: Runs, count: int, index: int) -> Runs:
    """What `torch.chunk` gives of the runs laid end to end."""
    size = -(-sum(map(len, runs)) // count)
    start = size * index  # counted from the beginning of the run at hand
    parts = []
    for run in runs:
        parts.append(run[max(start, 0) : max(start + size, 0)])
        start -= len(run)
    return [part for part in parts if part]


def _held(tensor: DTensor, coordinate: Sequence[int]) -> list[Runs]:
    """Along each dimension, the indices of the rank at this place in the mesh."""
    held = [[range(size)] for size in tensor.shape]
    for axis, placement in enumerate(tensor.placements):
        cut = cut_of(placement)
        if cut is None:
            continue
        stretches = [_chunk(held[cut.dim], cut.stretches, index) for index in range(cut.stretches)]
        ranks = tensor.device_mesh.size(axis)
        held[cut.dim] = [run for stretch in stretches for run in _chunk(stretch, ranks, coordinate[axis])]
    return held


class _Side(NamedTuple):
    """Of a box, along one dimension."""

    in_shard: slice
    start_in_whole: int


def _sides(runs: Runs) -> list[_Side]:
    starts = itertools.accumulate(map(len, runs), initial=0)
    return [_Side(slice(start, start + len(run)), run.start) for start, run in zip(starts, runs, strict=False)]


def boxes(tensor: DTensor, shard: Tensor) -> Iterator[tuple[Tensor, tuple[int, ...]]]:
    """Views that tile this rank's shard, each with the index of its first element in the whole."""
    coordinate = tensor.device_mesh.get_coordinate()
    if coordinate is None:  # this rank is not in the mesh
        return
    for box in itertools.product(*map(_sides, _held(tensor, coordinate))):
        view = shard[tuple(side.in_shard for side in box)]
        yield view, tuple(side.start_in_whole for side in box)
