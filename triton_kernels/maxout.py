"""Maxout's two kernels.

Both walk the result in groups of 16 bytes, or element by element where the layout has no such groups. Operand 0 is
the one that has all the pieces: the input, or its gradient. Operand 1 is the result, or its gradient. Operand 2, if
there is one, holds the number of each winning piece. Where few results have many pieces each, threads share the pieces.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from .indexing import aligned, offset_of, unravel
from .lanes import columns_of, joined, log2_ceiling


@dataclass(frozen=True)
class Maxout:
    """All that the kernels are specialised on."""

    pieces: int  # 0 if there are too many to unroll
    lanes: int  # elements in a group
    groups: int  # in a block
    wide: tuple[bool, ...]  # for each operand: whether a group is contiguous and aligned
    interleaved: bool  # in operand 0, a group has the pieces of each of its elements side by side
    has_tail: bool  # elements may be left after the last whole group
    across: int  # the pieces that threads take side by side; 0 if each takes all the pieces of its own elements
    index_type: tl.dtype


@triton.jit
def spread(
    pointer: tl.tensor, offset: tl.tensor, stride: tl.tensor, WIDE: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """The pointers to the groups that start at these offsets."""
    lane = tl.arange(0, LANES)[None, :]
    return pointer + (aligned(offset, LANES)[:, None] + lane if WIDE else offset[:, None] + lane * stride)


@triton.jit
def offsets_of(group: tl.tensor, dividers: tl.tuple, strides: tl.tuple, LANES: tl.constexpr) -> tl.tuple:
    coordinates = unravel(group, dividers)
    offsets = ()
    for i in tl.static_range(len(strides)):
        offsets = offsets + (offset_of((coordinates[0] * LANES,) + coordinates[1:], strides[i]),)
    return offsets


@triton.jit
def challenge(best: tl.tensor, winner: tl.tensor, value: tl.tensor, piece: tl.tensor) -> tl.tuple:
    """A later piece wins if it is larger, or if it is the first NaN."""
    if value.dtype.is_floating():
        a, b = (best, value) if value.dtype.is_fp64() else (best.to(tl.float32), value.to(tl.float32))
        stays = (b <= a) | (a != a)
    else:
        stays = value <= best
    return tl.where(stays, best, value), tl.where(stays, winner, piece)


@triton.jit
def best_interleaved(x: tl.tensor, offset: tl.tensor, exists: tl.tensor, K: tl.constexpr) -> tl.tuple:
    PIECES: tl.constexpr = K.pieces
    values = ()
    for i in tl.static_range(PIECES):
        values = values + columns_of(tl.load(spread(x, offset + i * K.lanes, 1, True, K.lanes), exists))
    bests, winners = (), ()
    for lane in tl.static_range(len(values) // PIECES):
        best, winner = values[lane * PIECES], tl.zeros(offset.shape, tl.int32)
        for piece in tl.static_range(1, PIECES):
            best, winner = challenge(best, winner, values[lane * PIECES + piece], piece)
        bests, winners = bests + (best,), winners + (winner,)
    return joined(bests), joined(winners)


@triton.jit
def best_across(x: tl.tensor, pieces: tl.tuple, exists: tl.tensor, K: tl.constexpr) -> tl.tuple:
    count, hop = pieces
    first = tl.arange(0, K.across).to(K.index_type)[None, :]
    best = tl.load(x + first * hop, exists)
    winner = tl.broadcast_to(first, best.shape)
    for done in range(K.across, count, K.across):
        piece = first + done
        value = tl.load(x + piece * hop, exists & (piece < count))
        best, winner = challenge(best, winner, tl.where(piece < count, value, best), piece)
    if best.dtype.is_floating():
        best = best if best.dtype.is_fp64() else best.to(tl.float32)
    is_nan = best != best
    wins = tl.where(tl.sum(is_nan.to(tl.int32), 1, keep_dims=True) > 0, is_nan, best == tl.max(best, 1, keep_dims=True))
    winner = tl.min(tl.where(wins, winner, count - 1), 1, keep_dims=True)
    return tl.load(x + winner * hop, exists), winner  # read again, since a maximum may give the other zero


@triton.jit
def forward_tile(
    pointers: tl.tuple,
    offsets: tl.tuple,
    strides: tl.tuple,
    pieces: tl.tuple,
    exists: tl.tensor,
    K: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    if LANES > 1 and K.interleaved:
        best, winner = best_interleaved(pointers[0], offsets[0], exists, K)
    elif K.across:
        best, winner = best_across(pointers[0] + offsets[0][:, None], pieces, exists, K)
    else:
        x = spread(pointers[0], offsets[0], strides[0][0], K.wide[0], LANES)
        hop = aligned(pieces[1], LANES)
        best, winner = tl.load(x, exists), tl.zeros(x.shape, K.index_type)
        PIECES: tl.constexpr = K.pieces
        if PIECES:
            for piece in tl.static_range(1, PIECES):
                best, winner = challenge(best, winner, tl.load(x + piece * hop, exists), piece)
        else:
            for piece in tl.range(1, pieces[0], loop_unroll_factor=4):
                best, winner = challenge(best, winner, tl.load(x + piece * hop, exists), piece)
    tl.store(spread(pointers[1], offsets[1], strides[1][0], K.wide[1], LANES), best, exists)
    if len(pointers) > 2:
        tl.store(spread(pointers[2], offsets[2], strides[2][0], K.wide[2], LANES), winner, exists)


@triton.jit
def route_interleaved(
    x: tl.tensor, grad: tl.tensor, winner: tl.tensor, first: tl.tensor, count: tl.tensor, K: tl.constexpr
) -> None:
    """Neighbouring threads write neighbouring bytes, since memory takes half-written sectors slowly."""
    PADDED: tl.constexpr = 1 << log2_ceiling(K.pieces)
    grads, winners, values = columns_of(grad), columns_of(winner), ()
    for i in tl.static_range(K.lanes * PADDED):
        if i < K.lanes * K.pieces:
            values = values + (tl.where(winners[i // K.pieces] == i % K.pieces, grads[i // K.pieces], 0),)
        else:
            values = values + (tl.zeros_like(grads[0]),)
    row = tl.arange(0, K.groups * PADDED)
    group, part = first + row // PADDED, row % PADDED
    pointers = spread(x, (group * K.pieces + part) * K.lanes, 1, True, K.lanes)  # the gradient is dense
    tl.store(pointers, tl.reshape(joined(values), pointers.shape), ((group < count) & (part < K.pieces))[:, None])


@triton.jit
def backward_tile(
    pointers: tl.tuple,
    offsets: tl.tuple,
    strides: tl.tuple,
    pieces: tl.tuple,
    exists: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    K: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    grad = tl.load(spread(pointers[1], offsets[1], strides[1][0], K.wide[1], LANES), exists)
    winner = tl.load(spread(pointers[2], offsets[2], strides[2][0], K.wide[2], LANES), exists)
    if LANES > 1 and K.interleaved:
        route_interleaved(pointers[0], grad, winner, first, count, K)
    elif K.across:
        for done in range(0, pieces[0], K.across):
            piece = done + tl.arange(0, K.across).to(K.index_type)[None, :]
            x = pointers[0] + (offsets[0][:, None] + piece * pieces[1])
            tl.store(x, tl.where(winner == piece, grad, 0), exists & (piece < pieces[0]))
    else:
        x = spread(pointers[0], offsets[0], strides[0][0], K.wide[0], LANES)
        hop = aligned(pieces[1], LANES)
        for piece in range(K.pieces if K.pieces else pieces[0]):
            tl.store(x + piece * hop, tl.where(winner == piece, grad, 0), exists)


@triton.jit
def maxout(
    pointers: tl.tuple,
    strides: tl.tuple,
    dividers: tl.tuple,
    pieces: tl.tuple,
    size: tl.tensor,
    K: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    """`size` counts the result's elements. `pieces` is their number, and the stride from one to the next."""
    first, count = tl.program_id(0).to(K.index_type) * K.groups, size // K.lanes
    group = first + tl.arange(0, K.groups)
    offsets, exists = offsets_of(group, dividers, strides, K.lanes), group[:, None] < count
    if BACKWARD:
        backward_tile(pointers, offsets, strides, pieces, exists, first, count, K, K.lanes)
    else:
        forward_tile(pointers, offsets, strides, pieces, exists, K, K.lanes)
    if K.has_tail:  # noqa: SIM102 (the first is decided when compiling)
        if first == 0:
            index = count * K.lanes + tl.arange(0, K.lanes)
            tail, left = offsets_of(index, dividers, strides, 1), index[:, None] < size
            if BACKWARD:
                backward_tile(pointers, tail, strides, pieces, left, first, count, K, 1)
            else:
                forward_tile(pointers, tail, strides, pieces, left, K, 1)
