"""Whether a run may be fused, and whether that pays, judged by what torch's own operations do on tiny tensors."""

import math
from collections.abc import Sequence
from concurrent.futures import Future
from operator import itemgetter
from threading import Thread
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._backends import backend
from .._compat import shares_storage, version_of
from .._ir.shapes import broadcast
from .nodes import Declined, Node
from .programs import Fused


class Behaviour(NamedTuple):
    """What a run does unfused. Inputs are named by their registers."""

    operations: int  # those that are not, for these inputs, the identity
    dtype: torch.dtype
    written: list[int]
    result_is: int | None  # an input whose memory the result shares
    kept: list[int]
    others_kept: list[tuple[torch.Size, int]]  # the shape and the item size of each intermediate, but for the result


def _tiny(tensor: Tensor, needs_gradient: bool) -> Tensor:
    shape = [1 if size == 1 else 2 for size in tensor.shape]
    return torch.ones(shape, dtype=tensor.dtype, device="cpu", requires_grad=needs_gradient).clone()


def _drop(input: Tensor, p: float, training: bool, inplace: bool) -> Tensor:
    """Keeps what dropout keeps on a GPU, and draws nothing."""
    mask = torch.ones_like(input, dtype=torch.bool)
    return input if not (training and p) else input.mul_(mask) if inplace else input * mask


def _tensors(inputs: dict[int, Any]) -> dict[int, Tensor]:
    return {register: value for register, value in inputs.items() if isinstance(value, Tensor)}


def _observe(nodes: Sequence[Node], inputs: dict[int, Any], with_gradients: bool) -> Behaviour:
    tiny = {register: _tiny(t, with_gradients and t.requires_grad) for register, t in _tensors(inputs).items()}
    others = {r: torch.device("cpu") if type(value) is torch.device else value for r, value in inputs.items()}
    values, saved, operations = others | tiny, list[Tensor](), 0
    with backend("eager"), torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.detach()), lambda t: t):
        for node in nodes:
            operands: list[Any] = [values[operand] for operand in node.operands]
            before = [(each, version_of(each)) for each in operands if isinstance(each, Tensor)]
            try:
                result = values[node.result] = (_drop if node.drops else node.function)(*operands)
            except Exception as error:  # most likely the real operation is about to raise it too
                raise Declined(f"{node.name} raises {type(error).__name__}", node) from error
            if not isinstance(result, Tensor):
                raise Declined(f"{node.name} gives no tensor", node)
            operations += not any(shares_storage(result, t) and version_of(t) == version for t, version in before)

    def is_among(tensor: Tensor, tensors: Sequence[Tensor]) -> bool:
        return any(shares_storage(tensor, other) for other in tensors)

    return Behaviour(
        operations,
        result.dtype,
        [register for register, tensor in tiny.items() if version_of(tensor)],
        next((register for register, tensor in tiny.items() if shares_storage(tensor, result)), None),
        [register for register, tensor in tiny.items() if is_among(tensor, saved)],
        [(t.shape, t.itemsize) for i, t in enumerate(saved) if not is_among(t, [result, *tiny.values(), *saved[:i]])],
    )


def observe(nodes: Sequence[Node], inputs: dict[int, Any], with_gradients: bool) -> Behaviour:
    """A new thread has none of the caller's modes, saved-tensor hooks or checkpoints, which must not see this."""
    future: Future[Behaviour] = Future()

    def work() -> None:
        try:
            future.set_result(_observe(nodes, inputs, with_gradients))
        except Exception as error:
            future.set_exception(error)

    Thread(target=work).start()  # an executor takes no work once the main thread has ended
    return future.result()


def bits_saved(
    unfused: Behaviour, fused: Fused, needs: tuple[bool, ...], inputs: dict[int, Any]
) -> tuple[int, list[int]]:
    """How much less backward keeps if the run is fused, at worst; and the inputs that it then keeps.

    At worst the next layer keeps the result anyway, as a convolution or a Linear does, so that keeping it costs
    torch nothing. Parameters cost nothing either.
    """
    tensors = _tensors(inputs)
    shape = [max(size, 1) for size in broadcast(tensor.shape for tensor in tensors.values())]

    def bits(part: Sequence[int], itemsize: int) -> int:
        return 8 * itemsize * math.prod(size for size, n in zip(shape[::-1], part[::-1], strict=False) if n != 1)

    def of_inputs(kept: list[int]) -> int:
        return sum(bits(t.shape, t.itemsize) for r, t in tensors.items() if r in kept and type(t) is not nn.Parameter)

    before = of_inputs([r for r in unfused.kept if r != unfused.result_is]) + sum(bits(*t) for t in unfused.others_kept)
    gradients = [fused.program.gradient(needs, with_bits) for with_bits in (False, True)]
    choices = [([fused.sources[slot] for slot in each.kept], each.bit_count) for each in gradients]
    return max(
        ((before - of_inputs(kept) - masks * math.prod(shape), kept) for kept, masks in choices), key=itemgetter(0)
    )
