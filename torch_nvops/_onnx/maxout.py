"""Maxout as the Max of slices. ReduceMax would need a reshape, and ONNX Runtime's loses NaN."""

from itertools import pairwise

from onnxscript import opset18 as op

from .values import Value, cast, dtype_of, typed, usual

_END = 2**63 - 1


def maxout(x: Value, pieces: int, dim: int = -1, grouping: str = "adjacent") -> Value:
    dtype = dtype_of(x)
    dim %= x.shape.rank()
    x = cast(x, usual(dtype))
    if grouping == "adjacent":
        members = [op.Slice(x, [piece], [_END], [dim], [pieces]) for piece in range(pieces)]
    else:
        count = op.Div(op.Gather(op.Shape(x), [dim]), [pieces])
        ends = [op.Mul(count, [piece]) for piece in range(pieces + 1)]
        members = [op.Slice(x, start, end, [dim]) for start, end in pairwise(ends)]
    return cast(typed(op.Max(*members), usual(dtype)), dtype)
