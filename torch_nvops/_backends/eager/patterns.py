"""How a shortcut is declared: a pattern in code, and a faster way to compute it on the CPU.

    shortcut(lambda x: silu(x), lambda x: torchs_silu(clip(x, -FAR, inf)))     other steps replace it
    as_one_kernel(lambda x, alpha: elu(x, alpha), torchs_elu, numbers=1)       one call replaces it

The pattern and its replacement are functions of the same operands. The last few may be required to be numbers. What is
replaced never depends on the data or on its size, so neither do an element's bits.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._ir.graph import Code, Graph, Node
from ..._ir.op import NUMBER, TENSOR, Op
from .evaluation import by_formulas
from .kernels import Kernel, as_number, kernel

Expression = Callable[..., Node]
Dtypes = tuple[torch.dtype, ...]
FLOAT32: Dtypes = (torch.float32,)
BOTH_FLOATS: Dtypes = (torch.float32, torch.float64)


class Shortcut(NamedTuple):
    pattern: Code
    replacement: Expression
    dtypes: Dtypes  # in which it is accurate enough

    @property
    def is_one_step(self) -> bool:
        return sum(bool(each.operands) for each in self.pattern.instructions) == 1


SHORTCUTS: dict[Op, list[Shortcut]] = defaultdict(list)  # by the pattern's last operation


def _code_of(pattern: Expression, numbers: int) -> Code:
    graph = Graph()
    tensors = len(inspect.signature(pattern).parameters) - numbers
    kinds = [TENSOR] * tensors + [NUMBER] * numbers
    leaves = [graph.add(kind, (), torch.float32, slot) for slot, kind in enumerate(kinds)]
    return graph.extract([pattern(*leaves).position]).unmarked


def shortcut(pattern: Expression, replacement: Expression, *, numbers: int = 0, dtypes: Dtypes = FLOAT32) -> None:
    code = _code_of(pattern, numbers)
    last_op = code.instructions[code.results[0]].op
    SHORTCUTS[last_op].append(Shortcut(code, replacement, dtypes))


def taking_numbers(callee: Kernel, numbers: int) -> Expression:
    """A step that passes its last operands to the kernel as Python numbers."""

    def step(*operands: Node | float) -> Node:
        model = next(each for each in operands if isinstance(each, Node))
        nodes = [each if isinstance(each, Node) else model.constant(each) for each in operands]
        tensors = len(nodes) - numbers
        return callee(*nodes[:tensors], *map(as_number, nodes[tensors:]))

    return step


def _only_where(
    serves: Callable[..., bool], function: Callable[..., Tensor], pattern: Code, numbers: int
) -> Callable[..., Tensor]:
    """The function, for the numbers that it serves. For others, the pattern's own formulas run."""

    def guarded(*operands: Any, out: Tensor | None = None) -> Tensor:
        if serves(*operands[-numbers:]):
            return function(*operands, out=out)
        wide = [each.to(torch.promote_types(each.dtype, torch.float32)) for each in operands[:-numbers]]
        (value,) = by_formulas(pattern, wide, operands, (), wide[0].device)
        return value.to(operands[0].dtype) if out is None else out.copy_(value)

    return guarded


def as_one_kernel(
    pattern: Expression,
    function: Callable[..., Tensor],
    *,
    numbers: int = 0,
    serves: Callable[..., bool] | None = None,
    dtypes: Dtypes = FLOAT32,
    **traits: Any,
) -> Expression:
    """Has one call replace the pattern, and gives that call as a step. `traits` are the fields of a `Kernel`."""
    if serves:
        function = _only_where(serves, function, _code_of(pattern, numbers), numbers)
    step = taking_numbers(kernel(function, takes_halves=True, **traits), numbers)
    shortcut(pattern, step, numbers=numbers, dtypes=dtypes)
    return step
