"""Lets the readers of a launch's result hand their gradients straight to its backward kernel.

Three Linears that each read a cast of h give three gradients. Autograd would cast each back and add them, in five
passes. Here each reader gets its own alias of one cast, and the alias's backward posts the gradient as it is:

    q = linear(alias(h, cast, mailbox), ...)        backward: mailbox.post(gradient), and None to autograd

The launch that made h then reads all that has been posted, and adds it in float32. Autograd's graph is still the plain
one. So once anyone could look at h's own gradient, the mailbox is closed, and the gradients take the usual way.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import applier, backward_pass_id, hidden_from_dynamo
from .._ir.dtypes import computed_in
from .._ir.graph import Code, Graph, Node
from .._ir.op import TENSOR
from .._ops.casts import convert

_MOST_POSTED = 6  # each is alive until the launch's backward runs


class Mailbox:
    def __init__(self) -> None:
        self.is_open = True
        self._by_pass: dict[int, list[Tensor]] = {}  # a hook may start a backward pass inside another

    def post(self, gradient: Tensor) -> bool:
        """False if autograd has to take it."""
        if not self.is_open or torch.is_grad_enabled() or torch.compiler.is_compiling():
            return False
        posted = self._by_pass.setdefault(backward_pass_id(), [])
        if len(posted) >= _MOST_POSTED:
            return False
        posted.append(gradient)
        return True

    def collect(self) -> list[Tensor]:
        return self._by_pass.pop(backward_pass_id(), [])


def mailbox_of(result: Tensor) -> Mailbox | None:
    """None unless it is the result of a launch of ours."""
    node: Any = result.grad_fn
    if type(node).__name__ != "FusedBackward":
        return None
    return vars(node).setdefault("mailboxes", {}).setdefault(result.output_nr, Mailbox())


class Alias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, given: tuple[Tensor, Sequence[Mailbox]], source: Tensor) -> Tensor:
        values, ctx.mailboxes = given
        ctx.set_materialize_grads(False)
        return values.detach()

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, Tensor | None]:  # type: ignore[override]
        if gradient is None or not ctx.mailboxes:
            return None, gradient
        *on_the_way, last = ctx.mailboxes
        is_posted = all(each.is_open for each in on_the_way) and last.post(gradient)
        return None, None if is_posted else gradient


_apply_alias = applier(Alias)


def alias(source: Tensor, values: Tensor, mailboxes: Sequence[Mailbox] = ()) -> Tensor:
    """`values`, in the graph's place of a cast of `source`. Its gradient goes to the last mailbox if all are open."""
    if not (source.requires_grad and torch.is_grad_enabled()):
        return values
    return _apply_alias((values, mailboxes), source)


def without_memory(like: Tensor, dtype: torch.dtype) -> Tensor:
    """For a tensor that only has to hold a place in the graph."""
    return like.new_empty_strided(like.shape, (0,) * like.ndim, dtype=dtype)


def with_added_gradients(code: Code, terms: Mapping[int, Sequence[tuple[int, torch.dtype]]]) -> Code:
    """Backward's code, where the gradient in each of these slots is the sum of those in some slots, of some types."""
    graph = Graph()
    nodes: list[Node] = []
    sums: set[int] = set()
    for position, each in enumerate(code.instructions):
        operands = [nodes[operand] for operand in each.operands]
        if each.op is TENSOR and each.detail in terms:
            read = [graph.add(TENSOR, (), dtype, slot, each.width) for slot, dtype in terms[each.detail]]
            first, *others = (term.to(computed_in(each.dtype)) for term in read)
            nodes.append(sum(others, first))
            sums.add(position)
        elif each.op is convert and each.operands[0] in sums:
            nodes.append(operands[0].to(each.dtype))
        else:
            nodes.append(graph.copy(each, operands))
    return graph.extract([nodes[result].position for result in code.results])
