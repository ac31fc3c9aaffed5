"""The kernels of the three fills. A *group* is the 16 bytes of a random fill that one Philox call makes."""

from dataclasses import dataclass

import triton
import triton.language as tl

from .arithmetic import fma
from .draws import normal, rounded, uniform, words_of
from .indexing import offset_of, unravel
from .lanes import joined


@dataclass(frozen=True)
class Random:
    """All that the random kernel is specialised on."""

    normal: bool
    lanes: int  # elements in a group
    groups: int  # in a block
    in_memory: tuple[bool, ...]  # for alpha, beta and the seed: whether the argument is a pointer
    # How a group lies: "wide", in 16 aligned bytes; "contiguous"; or "scattered". A wide one's offset counts groups.
    access: str
    run: int  # the coordinate that counts groups along a run of consecutive indices
    index_type: tl.dtype


@dataclass(frozen=True)
class Linspace:
    """All that the linspace kernel is specialised on."""

    lanes: int  # elements in a group, which share their outer coordinates
    groups: int  # in a block
    in_memory: tuple[bool, ...]  # for alpha and beta
    computed_in: tl.dtype
    index_type: tl.dtype


@triton.jit
def fetch(argument: tl.tensor, IN_MEMORY: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.load(argument).to(DTYPE) if IN_MEMORY else tl.full((), argument, DTYPE)


@triton.jit
def random(
    out: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    seed: tl.tensor,
    dividers: tl.tuple,
    strides: tl.tuple,
    index_strides: tl.tuple,
    start: tl.tensor,
    count: tl.tensor,
    run: tl.tuple,
    K: tl.constexpr,
) -> None:
    """Walks `count` groups. Their coordinates give an offset in memory and, from `start`, a row-major index.

    `run` is the length and the stride of a run. Where groups are wide, all of them count as one run.
    """
    length, stride = run
    first = tl.program_id(0).to(K.index_type) * K.groups
    group = first + tl.arange(0, K.groups)
    coordinates = unravel(group, dividers)
    place, index = offset_of(coordinates, strides), start + offset_of(coordinates, index_strides)

    words = words_of(fetch(seed, K.in_memory[2], tl.int64), index if K.access == "wide" else index // K.lanes, K.lanes)
    a, b = fetch(alpha, K.in_memory[0], tl.float64), fetch(beta, K.in_memory[1], tl.float64)
    values = normal(words, a, b, out.dtype.element_ty) if K.normal else uniform(words, a, b, out.dtype.element_ty)

    lane = tl.arange(0, K.lanes)[None, :]
    if K.access == "wide":
        pointers, tile = out + (place[:, None] * K.lanes + lane), joined(values)
        if (first + K.groups) * K.lanes <= length:  # a mask that can change within a group would split the access
            tl.store(pointers, tile)
        else:
            tl.store(pointers, tile, group[:, None] * K.lanes + lane < length)
    else:
        skew = index % K.lanes  # a run may start within a group
        position = tl.where(group < count, coordinates[K.run] * K.lanes - skew, length)
        if K.access == "contiguous":
            positions = position[:, None] + lane
            tl.store(out + ((place - skew)[:, None] + lane), joined(values), (positions >= 0) & (positions < length))
        else:
            for i in tl.static_range(len(values)):
                tl.store(out + (place + (i - skew) * stride), values[i], (position + i >= 0) & (position + i < length))


@triton.jit
def linspace_at(group: tl.tensor, alpha: tl.tensor, beta: tl.tensor, dividers: tl.tuple, K: tl.constexpr) -> tl.tensor:
    coordinates = unravel(group, dividers)
    coordinates = (coordinates[0] * K.lanes + tl.arange(0, K.lanes)[None, :],) + coordinates[1:]
    value = fetch(alpha, K.in_memory[0], K.computed_in)
    for d in tl.static_range(len(coordinates)):
        step = fetch(beta + d if K.in_memory[1] else beta[d], K.in_memory[1], K.computed_in)
        index = coordinates[len(coordinates) - 1 - d]
        if K.computed_in.is_floating():  # 0·∞ would be NaN
            step = tl.where(index == 0, tl.where(tl.abs(step) == float("inf"), 0, step), step)
        value = fma(step, index.to(K.computed_in), value)
    return value


@triton.jit
def linspace(
    out: tl.tensor, alpha: tl.tensor, beta: tl.tensor, dividers: tl.tuple, count: tl.tensor, K: tl.constexpr
) -> None:
    """`beta` is a tuple of steps, or points to them. `count` is the number of groups."""
    first = tl.program_id(0).to(K.index_type) * K.groups
    group = first + tl.arange(0, K.groups)[:, None]
    pointers = out + (group * K.lanes + tl.arange(0, K.lanes)[None, :])
    # Values computed before the branch would reach it by way of shared memory.
    if first + K.groups <= count:
        tl.store(pointers, rounded(linspace_at(group, alpha, beta, dividers, K), out.dtype.element_ty))
    else:
        tl.store(pointers, rounded(linspace_at(group, alpha, beta, dividers, K), out.dtype.element_ty), group < count)
