"""Runs a fill as one launch."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from ..._ir.shapes import coalesce, reach
from ...triton_kernels.fill import Linspace, Random, linspace, random
from ..fill_task import LinspaceRunner, LinspaceTask, RandomRunner, RandomTask, exact_type
from .launch import TRITON_TYPES, Kernel, Pointer, dividers, index_type, load, typed


@dataclass
class Tuning:
    """Chosen once. Nothing is tuned at run time."""

    warps: int = 4
    bytes_per_thread: int = 64


TUNING = Tuning()


def _argument(source: torch.dtype | None, as_number: Any) -> Any:
    return as_number if source is None else Pointer(source, aligned=False)


def _in_memory(task: RandomTask | LinspaceTask) -> tuple[bool, ...]:
    return tuple(source is not None for source in task.sources)


def prepare_random(task: RandomTask) -> RandomRunner:
    out, lanes, start = task.out, task.lanes, task.start
    sizes, (strides, indices) = coalesce(out.shape, reversed(range(len(out.shape))), [out.strides, task.index_strides])
    if indices[0] != 1:  # one column of a larger tensor: every run is one element
        sizes, strides, indices = [1, *sizes], [1, *strides], [1, *indices]
    length, stride = sizes[0], strides[0]
    index = index_type(max(reach(sizes, strides) + 2 * lanes * stride, start + reach(sizes, indices)))

    starts_whole = not any(each % lanes for each in (start, *indices[1:]))
    ends_whole = len(sizes) == 1 or length % lanes == 0
    is_wide = starts_whole and ends_whole and out.aligned and stride == 1 and not any(s % lanes for s in strides[1:])
    sizes[0] = -(-(length + (0 if starts_whole else lanes - 1)) // lanes)
    strides[0], indices[0] = stride * lanes, lanes
    if is_wide:
        strides, indices = [s // lanes for s in strides], [i // lanes for i in indices]
        start, length = start // lanes, math.prod(out.shape)
    order = sorted(range(len(sizes)), key=lambda d: strides[d] if d else stride)  # neighbouring threads write together
    sizes, strides, indices = ([each[d] for d in order] for each in (sizes, strides, indices))
    count = math.prod(sizes)
    index = torch.promote_types(index, index_type(count * lanes))

    geometry = dividers(sizes), tuple(strides), tuple(indices), start, count, (length, stride)
    specialisation = Random(
        normal=task.normal,
        lanes=lanes,
        groups=32 * TUNING.warps * (1 if lanes == 2 else TUNING.bytes_per_thread // 16),  # float64 would spill
        in_memory=_in_memory(task),
        access="wide" if is_wide else "contiguous" if stride == 1 else "scattered",
        run=order.index(0),
        index_type=TRITON_TYPES[index],
    )
    parameters = map(_argument, task.sources, (torch.float64, torch.float64, torch.int64))
    arguments = (Pointer(out.dtype, is_wide), *parameters, *typed(geometry, index))
    launch = load(Kernel(random, arguments, (specialisation,), TUNING.warps), task.device)
    blocks = -(-count // specialisation.groups)
    return lambda out, alpha, beta, seed: launch(blocks, out, alpha, beta, seed, *geometry)


def prepare_linspace(task: LinspaceTask) -> LinspaceRunner:
    dtype, shape = task.out.dtype, task.out.shape
    lanes = 16 // dtype.itemsize if len(shape) > 1 and shape[-1] * dtype.itemsize % 16 == 0 else 1
    count, exact = math.prod(shape) // lanes, exact_type(dtype)
    index, geometry = index_type(count * lanes), (dividers([shape[-1] // lanes, *shape[-2::-1]]), count)
    groups = 32 * TUNING.warps * TUNING.bytes_per_thread // max(dtype.itemsize, 4) // lanes
    specialisation = Linspace(lanes, groups, _in_memory(task), TRITON_TYPES[exact], TRITON_TYPES[index])
    parameters = map(_argument, task.sources, (exact, (exact,) * len(shape)))
    arguments = (Pointer(dtype, task.out.aligned), *parameters, *typed(geometry, index))
    launch = load(Kernel(linspace, arguments, (specialisation,), TUNING.warps), task.device)
    blocks = -(-count // groups)
    return lambda out, alpha, steps: launch(blocks, out, alpha, steps, *geometry)
