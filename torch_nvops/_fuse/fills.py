"""A fill inside a fused function is a step where it can be, and otherwise the tensor that it is outside.

x * nv.fill_linspace(x.shape)          a step
x * nv.fill_linspace(x.shape).t()      written first: the view would change each element's index
nv.fill_linspace(w.shape) @ w          written first: a matmul is no step (see `Trace.call`)
"""

from .._ir.graph import Node
from .._ir.op import of_first
from .._ir.value import Value, record
from .._ops import SPELLINGS, Spelling
from .._ops.records import composition
from .._ops.reshaping import WRITTEN_FOR_VIEWS
from .evaluate import evaluate


@composition(types=of_first)
def whole_fill(x: Node) -> Node:
    """Marks the last of a fill's steps."""
    return x


def mark_as_fill(value: Value) -> Value:
    return record(whole_fill, value)


SPELLINGS[mark_as_fill] = Spelling("fill", mark_as_fill, is_exact=True)
WRITTEN_FOR_VIEWS[whole_fill] = lambda value: evaluate([value])[0]
