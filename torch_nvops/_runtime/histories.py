"""Makes sure that a backward pass from one result of a launch gives no zeros to the inputs of another.

    h = a + b
    return h + 1, norm(h) * scale

One autograd node stands for h and for the product. If only h gets a gradient, backward still walks the history of
`scale`, with None. Torch's nodes and ours pass None on. A custom Function is given zeros in its place, so its inputs
would get zeros where torch leaves None. Results therefore share a launch only if no such Function lies that way.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from .._compat import is_foreign_function

_LONGEST_WALK = 64  # nodes. A longer one would take more time than a second launch.


def histories_pass_none_on(tensors: Iterable[Tensor]) -> bool:
    """Whether that is sure for these inputs."""
    waiting: list[Any] = []
    for tensor in tensors:
        node = tensor.grad_fn
        if node is not None:
            waiting.append(node)
    if not waiting:  # the usual case: they are parameters
        return True

    seen = {*waiting}
    while waiting:
        node = waiting.pop()
        if len(seen) > _LONGEST_WALK or is_foreign_function(node):
            return False
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                waiting.append(earlier)
    return True
