"""The ways to fold many values into one, a part at a time.

What is known of a part is its *state*, a tuple of tiles. Two states merge into that of both parts, so a
thread, then a block, then the finishing launch can each take their turn:

    fold         state                       of [1, 2] and [6]
    "sum"        (sum,)                      (3,) and (6,)                  → (9,)
    "max"        (largest,)                  (2,) and (6,)                  → (6,)
    "moments"    (count, mean, variance)     (2, 1.5, 0.25) and (1, 6, 0)   → (3, 3, 4.67)

Moments are updated as Welford (1962) and merged as Chan, Golub and LeVeque (1979) do. Nothing is squared
but differences, so a large mean does not spoil a variance.
"""

import triton
import triton.language as tl

from .arithmetic import maximum


@triton.jit
def empty(FOLD: tl.constexpr, like: tl.tensor) -> tl.tuple:
    """The state of no values, in the shape and type of `like`. For a 16-bit type it is in float32."""
    zeros = tl.full(like.shape, 0, tl.float32 if like.dtype.primitive_bitwidth == 16 else like.dtype)
    if FOLD == "max":
        state = (tl.full(like.shape, float("-inf") if like.dtype.is_floating() else -(2**63), zeros.dtype),)
    elif FOLD == "sum":
        state = (zeros,)
    else:
        state = (zeros, zeros, zeros)
    return state


@triton.jit
def of_one(FOLD: tl.constexpr, like: tl.tuple, value: tl.tensor, exists: tl.tensor) -> tl.tuple:
    """The state of each value by itself, in the shapes of `like`."""
    nothing = empty(FOLD, value)[0]
    own = tl.where(exists, value, nothing)
    if FOLD == "moments":
        state = (tl.where(exists, 1, tl.zeros_like(like[0])), own, nothing)
    else:
        state = (own,)
    return state


@triton.jit
def with_one_more(FOLD: tl.constexpr, state: tl.tuple, value: tl.tensor, exists: tl.tensor, nth: tl.tensor) -> tl.tuple:
    """The value is the `nth` wherever it exists, so one division serves the whole tile."""
    if FOLD == "moments":
        count, mean, variance = state
        share = tl.where(exists, 1 / nth.to(value.dtype), 0)
        before = tl.where(exists, value - mean, 0)
        after = tl.fma(-share, before, before)
        variance = tl.fma(tl.fma(before, after, -variance), share, variance)
        state = (count + exists.to(count.dtype), tl.fma(before, share, mean), variance)
    else:
        state = merged(FOLD, state, of_one(FOLD, state, value, exists))
    return state


@triton.jit
def merged(FOLD: tl.constexpr, a: tl.tuple, b: tl.tuple) -> tl.tuple:
    if FOLD == "sum":
        state = (a[0] + b[0],)
    elif FOLD == "max":
        state = (maximum(a[0], b[0]),)
    else:
        count = a[0] + b[0]
        share = tl.where(a[0] == 0, 1, b[0] / tl.maximum(count, 1))  # a quotient of equals may miss 1
        gap = b[1] - a[1]
        between = (gap * share) * (gap * (1 - share))
        state = (count, a[1] + gap * share, a[2] + (b[2] - a[2]) * share + between)
    return state


@triton.jit
def merged_along(FOLD: tl.constexpr, state: tl.tuple, AXIS: tl.constexpr) -> tl.tuple:
    """The axis stays, with size 1."""
    if FOLD == "sum":
        state = (tl.sum(state[0], AXIS, keep_dims=True),)
    elif FOLD == "max":
        state = (tl.reduce(state[0], AXIS, maximum, keep_dims=True),)  # `tl.max` would drop a NaN
    else:
        counts, means, variances = state
        count = tl.sum(counts, AXIS, keep_dims=True)
        shares = counts / tl.maximum(count, 1)
        # Measured from one of the means, equal values have exactly their own mean, and no variance.
        pivot = tl.max(tl.where(counts > 0, means, float("-inf")), AXIS, keep_dims=True)
        pivot = tl.where(count > 0, pivot, 0)
        gaps = tl.where(counts > 0, means - pivot, 0)
        rest = tl.sum(shares * gaps, AXIS, keep_dims=True)
        gaps -= rest
        state = (count, pivot + rest, tl.sum(shares * variances + shares * gaps * gaps, AXIS, keep_dims=True))
    return state


@triton.jit
def store_state(pointer: tl.tensor, place: tl.tensor, state: tl.tuple, exists: tl.tensor) -> None:
    """The numbers of one state lie side by side."""
    for i in tl.static_range(len(state)):
        tl.store(pointer + (place * len(state) + i), state[i], exists)


@triton.jit
def load_state(FOLD: tl.constexpr, pointer: tl.tensor, place: tl.tensor, exists: tl.tensor) -> tl.tuple:
    nothing = empty(FOLD, place.to(pointer.dtype.element_ty))
    state = ()
    for i in tl.static_range(len(nothing)):
        state = state + (tl.load(pointer + (place * len(nothing) + i), exists, nothing[i]),)
    return state
