"""The steps that join activations into expressions. Operands are float32, float64, int64 or bool."""

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def convert(x: tl.tensor) -> tl.tensor:
    return x  # every step's result is converted to the step's type


@triton.jit
def add(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a + b


@triton.jit
def sub(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a - b


@triton.jit
def mul(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@triton.jit
def fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return tl.fma(a, b, c) if a.dtype.is_floating() else a * b + c


@triton.jit
def div(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.div_rn(a, b) if a.dtype == tl.float32 else a / b


@triton.jit
def short_div(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a / b  # within 2 ulp of float32


@triton.jit
def fmod(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """The remainder with the sign of a. For integers it is 0 where b is 0, since a kernel cannot raise."""
    if a.dtype.is_floating():
        return libdevice.fmod(a, b)  # `%` rounds the quotient
    else:
        return a % tl.where((b == 0) | (b == -1), 1, b)  # the least integer over -1 would overflow


@triton.jit
def atan2(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return libdevice.atan2(a, b)


@triton.jit
def pow(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return libdevice.pow(a, b)


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def where(condition: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where(condition, a, b)


@triton.jit
def lt(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a < b


@triton.jit
def le(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a <= b


@triton.jit
def eq(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a == b


@triton.jit
def ne(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a != b


@triton.jit
def bitwise_and(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a & b


@triton.jit
def bitwise_or(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a | b


@triton.jit
def bitwise_xor(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a ^ b


@triton.jit
def checked_index(index: tl.tensor, count: tl.tensor) -> tl.tensor:
    return tl.where((index >= 0) & (index < count), index, -1)
