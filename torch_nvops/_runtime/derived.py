"""Runs derived code on the dispatched route, where a transform, a mode or a compiler has to see it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._backends.eager.evaluation import Evaluation, source
from .._compat import is_legacy_batched
from .._ir.graph import Code
from .._ir.op import Op
from .._ir.program import raised
from .._ir.shapes import Shape

# The operations that have a public operator, each with a call of it. `_api` fills this in.
PUBLIC: dict[Op, Callable[..., Tensor]] = {}


def dispatch_code(
    code: Code,
    dtypes: tuple[torch.dtype, ...],
    tensors: Sequence[Any],
    numbers: Sequence[Any],
    shapes: Sequence[Shape],
    device: torch.device,
) -> Sequence[Tensor]:
    """The results, which torch can differentiate again. Each still has to be broadcast to the domain."""
    # Compilers fuse for themselves, an exported program may hold only public operators, and the vmap behind
    # `is_grads_batched` cannot batch an operator on lists. All three get the code step by step.
    if torch.compiler.is_compiling() or not code.slots or any(is_legacy_batched(tensors[slot]) for slot in code.slots):
        return Evaluation(code, tensors, numbers, shapes, device).whole(PUBLIC)
    program, *positions = raised(code, dtypes)
    leaves = ([source(code, code.instructions[p], tensors, numbers, shapes) for p in each] for each in positions)
    return torch.ops.nvops._fused.default(program.text, *leaves)
