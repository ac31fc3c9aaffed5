"""The implementations of a case, checked against a reference and ready to be timed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain

import torch
from torch import Tensor

from ..harness.timing import Phases
from .cases import DROPPED, Case, Data

Function = Callable[..., Tensor | tuple[Tensor, ...]]


class WrongResult(Exception):
    pass


def compiled(function: Function, dynamic: bool = False) -> Function:
    """Dynamo starts afresh and must capture the whole graph, so its limit on recompiles cannot leave a call eager."""
    torch.compiler.reset()
    return torch.compile(lambda *inputs: function(*inputs), fullgraph=True, dynamic=dynamic)


def implementation(case: Case, contender: str) -> Function:
    return compiled(case.eager) if contender == "compiled" else getattr(case, contender)


@contextmanager
def kept_for_backward() -> Iterator[dict[int, int]]:
    """Collects the bytes of each storage that autograd saves, by its address."""
    sizes = {}

    def pack(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        sizes[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        yield sizes


def _copy(data: Data, dtype: torch.dtype | None = None) -> Data:
    def copied(x: Tensor) -> Tensor:
        return x.detach().to(dtype if x.is_floating_point() else None, copy=True).requires_grad_(x.requires_grad)

    return Data([*map(copied, data.inputs)], [*map(copied, data.grads)])


def _gradients(results: Tensor | Sequence[Tensor], data: Data) -> Sequence[Tensor]:
    wanted = [each for each in data.inputs if each.requires_grad]
    return torch.autograd.grad(results, wanted, data.grads) if wanted else ()


def train(function: Function, data: Data) -> None:
    """Forward, then backward."""
    _gradients(function(*data.inputs), data)


def _results_and_gradients(function: Function, data: Data, **named: object) -> dict[str, Tensor]:
    results = function(*data.inputs, **named)
    found = {"result": [results] if torch.is_tensor(results) else results, "gradient": _gradients(results, data)}
    return {f"{kind} {i}": each.detach() for kind, own in found.items() for i, each in enumerate(own)}


def _expect(holds: bool | Tensor, complaint: str) -> None:
    if not holds:
        raise WrongResult(complaint)


def expect_close(found: Tensor, expected: Tensor, what: str) -> None:
    """Of a whole network, whose errors add up from layer to layer."""
    error = (found.float() - expected.float()).norm() / expected.float().norm()
    _expect(error < max(8 * torch.finfo(found.dtype).eps, 1e-4), f"{what} is off by {error:.2g} of its size")


def check(case: Case, function: Function, data: Data) -> None:
    """Compares the results and the gradients with the eager formula in float32, on the very inputs that are timed."""
    found = _results_and_gradients(function, _copy(data))
    named = {}
    if case.drops:  # the first gradient shows which mask was drawn
        keep = found["gradient 0"] != 0
        _expect(abs(keep.float().mean() - (1 - DROPPED)) < 0.01, "the wrong share is dropped")
        named["dropout"] = lambda x: x * keep / (1 - DROPPED)
    tolerance = max(torch.finfo(data.inputs[0].dtype).eps, 1e-4)
    for what, reference in _results_and_gradients(case.eager, _copy(data, torch.float32), **named).items():
        value, reference = found[what].float(), reference.float()
        _expect(value.shape == reference.shape, f"{what} has shape {tuple(value.shape)}")
        if case.random:
            moments = zip(torch.std_mean(value), torch.std_mean(reference), strict=True)
            _expect(all(abs(a - b) < 0.02 for a, b in moments), "the mean or the deviation is off")
        else:  # summed, since the contenders may differ at the few elements that sit on a kink
            error = (value - reference).abs().sum()
            scale = reference.abs().sum()
            _expect(error <= tolerance * scale, f"{what} is off by {error / scale:.2g} of its size")


def phases(function: Function, sets: Sequence[Data], overwrites: bool = False) -> Phases:
    """A forward call on each set as in training, then their backwards. One that `overwrites` gets its data afresh."""
    own = [*map(_copy, sets)] if overwrites else sets
    results = []

    def restore() -> None:
        for copy, original in zip(own, sets, strict=True):
            for target, source in zip(chain(*copy), chain(*original), strict=True):
                target.detach().copy_(source.detach())

    def forward() -> None:
        results.clear()
        results.extend(function(*data.inputs) for data in own)

    def backward() -> None:
        for i, data in enumerate(own):
            results[i] = _gradients(results[i], data)  # held, so that each set writes to memory of its own
        results.clear()

    calls = {"restore": restore} if overwrites else {}
    calls["forward"] = forward
    if own[0].inputs[0].requires_grad:
        calls["backward"] = backward
    return calls
