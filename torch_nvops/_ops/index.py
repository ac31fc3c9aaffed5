"""The index of an element, as a leaf of a program.

It is read like a tensor, but has no memory: a kernel knows it from where it is. LINSPACE is arithmetic on the index,
noise is a function of it, and picking one column of each row is a comparison with it:

    index like a (2, 3) tensor    [[0, 1, 2], [3, 4, 5]]
    columns_of(x)                 [0, 1, 2], in every row
"""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from .._compat import is_transforming
from .._ir.frames import Frame
from .._ir.graph import Node
from .._ir.op import Kind, Op
from .._ir.value import Value, leaf, record
from .records import primitive

# Makes an operation that depends on the index. The first operand of its step gives only the shape in which the elements
# are numbered. Its formula gets the other operands, then that shape and the device.
indexed = partial(
    primitive, kind=Kind.RANDOM, reads_first=False, operands_as=lambda types, _: [torch.int64] * len(types)
)


@indexed(None, types=lambda *_: torch.int64)
def index(shape: Sequence[int], device: torch.device) -> Tensor:
    """Each element's place in row-major order."""
    return (torch.arange(math.prod(shape), device=device) | 0).view(shape)  # or Inductor would compute in 32 bits


def shaped(shape: Sequence[int], device: torch.device) -> Tensor:
    """A tensor that only gives a step its shape. It has one byte, which nothing reads."""
    return torch.empty_strided(shape, [0] * len(shape), dtype=torch.uint8, device=device)


def numbered_like(like: Value, op: Op, *operands: Value | Tensor | int) -> Value:
    """Records an `indexed` operation."""
    if is_transforming():  # under vmap it has a shape that no level sees whole, so it is made here, once
        assert op.formula
        given = [each.tensor if isinstance(each, Value) else each for each in operands]
        return leaf(op.formula(*given, like.shape, like.device))
    return record(op, like, *operands)


def columns_of(x: Node) -> Node:
    """The index within a row of x. It takes its shape from no input, so it is the same in every row."""
    return x.graph.add(index, (), torch.int64, Frame(width=x.width), x.width)
