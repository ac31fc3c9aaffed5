"""The implementations of a case, checked against a reference and ready to be timed."""

import importlib.util
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from ..harness.timing import Phases
from .cases import DROPPED, Case

Function = Callable[..., Tensor]
NAMES = {"ours": "nvops", "eager": "eager", "compiled": "torch.compile", "liger": "Liger"}


class WrongResult(Exception):
    pass


def compiled(function: Function, dynamic: bool = False) -> Function:
    """Dynamo starts afresh and must capture the whole graph, so its limit on recompiles cannot leave a call eager."""
    torch.compiler.reset()
    return torch.compile(lambda *inputs: function(*inputs), fullgraph=True, dynamic=dynamic)


def has_liger() -> bool:
    return importlib.util.find_spec("liger_kernel") is not None


def implementation(case: Case, contender: str) -> Function:
    if contender == "compiled":
        return compiled(case.eager)
    if contender == "liger":
        return pkgutil.resolve_name(f"liger_kernel.ops.{case.liger}").apply
    return getattr(case, contender)


@contextmanager
def kept_for_backward(excluded: Iterable[Tensor] = ()) -> Iterator[dict[int, int]]:
    """Collects the bytes of each storage that autograd saves, by its address."""
    sizes, skipped = {}, {tensor.untyped_storage().data_ptr() for tensor in excluded}

    def pack(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in skipped:
            sizes[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        yield sizes


def _copies(inputs: Sequence[Tensor], dtype: torch.dtype | None = None) -> list[Tensor]:
    return [each.detach().to(dtype, copy=True).requires_grad_(each.requires_grad) for each in inputs]


def _with_gradients(result: Tensor, inputs: Sequence[Tensor], grad: Tensor) -> list[Tensor]:
    gradients = torch.autograd.grad(result, inputs, grad.view_as(result)) if inputs[0].requires_grad else ()
    return [result.detach(), *gradients]


def _expect(holds: bool | Tensor, complaint: str) -> None:
    if not holds:
        raise WrongResult(complaint)


def check(case: Case, function: Function, inputs: Sequence[Tensor], grad: Tensor) -> None:
    """Compares the result and the gradients with the eager formula in float32, on the very inputs that are timed."""
    own, wide, named = _copies(inputs), _copies(inputs, torch.float32), {}
    found = _with_gradients(function(*own), own, grad)
    if case.drops:  # the first gradient shows which mask was drawn
        keep = found[1] != 0
        _expect(abs(keep.float().mean() - (1 - DROPPED)) < 0.01, "the wrong share is dropped")
        named["dropout"] = lambda x: x * keep / (1 - DROPPED)
    expected = _with_gradients(case.eager(*wide, **named), wide, grad.float())
    tolerance = max(torch.finfo(inputs[0].dtype).eps, 1e-4)
    for i, (value, reference) in enumerate(zip(found, expected, strict=True)):
        what, value, reference = f"gradient {i - 1}" if i else "the result", value.float(), reference.float()
        _expect(value.shape == reference.shape, f"{what} has shape {tuple(value.shape)}")
        if case.random:
            moments = zip(torch.std_mean(value), torch.std_mean(reference), strict=True)
            _expect(all(abs(a - b) < 0.02 for a, b in moments), "the mean or the deviation is off")
        else:  # summed, since the contenders may differ at the few elements that sit on a kink
            error, scale = (value - reference).abs().sum(), reference.abs().sum()
            _expect(error <= tolerance * scale, f"{what} is off by {error / scale:.2g} of its size")


def phases(function: Function, inputs: Sequence[Tensor], grad: Tensor, overwrites: bool = False) -> Phases:
    """A forward call as in training, then its backward. One that `overwrites` its inputs gets them afresh."""
    if not inputs[0].requires_grad:
        return {"forward": lambda: function(*inputs)}
    own, results = _copies(inputs) if overwrites else inputs, []

    def restore() -> None:
        for copy, original in zip(own, inputs, strict=True):
            copy.detach().copy_(original.detach())

    both = {
        "forward": lambda: results.append(function(*own)),
        "backward": lambda: torch.autograd.grad(results.pop(), own, grad),
    }
    return {"restore": restore, **both} if overwrites else both
