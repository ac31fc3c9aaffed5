"""Which elements of a DTensor this rank holds. DTensor gives only one offset, but a shard may have gaps."""

import itertools
from collections.abc import Iterator

from torch import Tensor
from torch.distributed.tensor import DTensor

from .internals import cut_of

Runs = list[range]  # of indices along one dimension, in the order in which a shard holds them


def _chunk(runs: Runs, count: int, index: int) -> Runs:
    """What `torch.chunk` gives of the runs laid end to end."""
    size = -(-sum(map(len, runs)) // count)
    start, parts = size * index, []
    for run in runs:
        parts.append(run[max(start, 0) : max(start + size, 0)])
        start -= len(run)
    return [part for part in parts if part]


def boxes(tensor: DTensor, shard: Tensor) -> Iterator[tuple[Tensor, tuple[int, ...]]]:
    """Views that tile this rank's shard, each with the index of its first element in the whole."""
    mesh, held = tensor.device_mesh, [[range(size)] for size in tensor.shape]
    if (coordinate := mesh.get_coordinate()) is None:
        return
    for axis, placement in enumerate(tensor.placements):
        if cut := cut_of(placement):
            dim, count = cut
            stretches = [_chunk(held[dim], count, index) for index in range(count)]
            held[dim] = [run for stretch in stretches for run in _chunk(stretch, mesh.size(axis), coordinate[axis])]
    starts = [itertools.accumulate(map(len, runs), initial=0) for runs in held]
    for box in itertools.product(*map(zip, starts, held)):
        yield shard[tuple(slice(start, start + len(run)) for start, run in box)], tuple(run.start for _, run in box)
