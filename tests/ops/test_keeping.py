"""What the records say of an unfused call is true: what it keeps for backward, and whether we give its bits."""

import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torch_nvops as nv
from benchmarks.kernels.launches import replaced_loader
from torch_nvops._ops import SPELLINGS
from torch_nvops._patch.runs.costs import is_exact, kept_unfused
from torch_nvops._record.modes import present_modes
from torch_nvops._record.signatures import Callee, Signature

from ..support.calls import BY_NAME, bound, calls_of
from ..support.operators import OPERATORS

WITHOUT_A_DERIVATIVE = ("acosh_", "asinh_", "atanh_")  # in torch


def signature_of(function, args, kwargs):
    """None for a call that is no single step."""
    signature, operands = Callee(function, SPELLINGS[function]).look_up(present_modes(), tuple(args), kwargs)
    return (signature, operands) if isinstance(signature, Signature) else (None, ())


def address(tensor):
    return tensor.untyped_storage().data_ptr()


def overstated(function, args, kwargs):
    """What the records name, but the call does not keep."""
    signature, operands = signature_of(function, args, kwargs)
    needs = [each.requires_grad for each in operands]
    if not any(needs):
        return []
    kept = kept_unfused(signature, needs + [False] * len(signature.draws))

    saved = {}
    with torch.autograd.graph.saved_tensors_hooks(
        lambda each: saved.setdefault(address(each), each), lambda each: each
    ):
        result = function(*args, **kwargs)
    if not result.requires_grad or SPELLINGS[function].name in WITHOUT_A_DERIVATIVE:
        return []
    named = {f"operand {place}": operands[place] for place in kept.operands if place < len(operands)}
    named |= {"the result": result} if kept.result else {}
    # An operator that writes keeps a copy of its input instead.
    copied = named.pop("operand 0").nbytes if signature.kind.writes and "operand 0" in named else 0
    missing = [name for name, tensor in named.items() if address(tensor) not in saved]

    visible = {address(each) for each in (*operands, result)}
    hidden = sum(each.untyped_storage().nbytes() for at, each in saved.items() if at not in visible)
    if kept.hidden_bytes + copied > hidden:
        missing.append(f"{kept.hidden_bytes + copied - hidden} hidden bytes")
    return missing


def random_like(sample):
    if not sample.is_floating_point():
        return sample
    return (torch.randn(sample.shape) * 2).to(sample.dtype)


def fresh_arguments(spelled, tensors, wanted=()):
    """Of copies of the tensors. Those at the `wanted` places need a gradient."""
    copies = [each.clone().requires_grad_(i in wanted and each.is_floating_point()) for i, each in enumerate(tensors)]
    return spelled(*copies)


def calls_named(name):
    """A function, what makes arguments on which it succeeds, and a description."""
    for function, spelling, is_first in BY_NAME[name]:
        for call in calls_of(spelling) if is_first else ():
            spelled, samples = bound(lambda *args, **kwargs: (args, kwargs), spelling, call, torch.float32)
            arguments = partial(fresh_arguments, spelled, [*map(random_like, samples)])
            try:
                args, kwargs = arguments(wanted={0, 1, 2})
                if function(*args, **kwargs) is not NotImplemented:
                    yield function, arguments, f"{spelling.name} with {[*call.values()]}"
            except (RuntimeError, TypeError, ValueError, IndexError):
                continue


@pytest.mark.slow
@pytest.mark.parametrize("name", BY_NAME)
def test_every_spelling(name):
    found = []
    with warnings.catch_warnings(action="ignore"):
        for function, arguments, description in calls_named(name):
            for wanted in ({0}, {1}, {0, 1, 2}):
                args, kwargs = arguments(wanted)
                found += [f"{description} does not keep {each}" for each in overstated(function, args, kwargs)]

            signature, _ = signature_of(function, *arguments())
            if signature and is_exact(signature.kind):
                args, kwargs = arguments()
                fused = nv.fuse(
                    lambda args, kwargs, call=function: call(args[0].clone(), *args[1:], **kwargs), rounding="torch"
                )
                assert_close(
                    fused(args, kwargs), function(*args, **kwargs), rtol=0, atol=0, equal_nan=True, msg=description
                )
    assert found == []


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def labels(*shape):
    return torch.randint(8, shape)


OTHER_CALLS = {
    "dropout": lambda: (F.dropout, leaf(16, 8), 0.5),
    "group_norm": lambda: (F.group_norm, leaf(2, 8, 4), 2, leaf(8), leaf(8)),
    "group_norm without a weight": lambda: (F.group_norm, leaf(2, 8, 4), 4),
    "instance_norm": lambda: (F.instance_norm, leaf(2, 8, 4)),
    "layer_norm over two": lambda: (F.layer_norm, leaf(2, 8, 4), (8, 4), leaf(8, 4)),
    "softmax over channels": lambda: (torch.softmax, leaf(2, 8, 4), 1),
    "amax over channels": lambda: (torch.amax, leaf(2, 8, 4), 1),
    "var over channels": lambda: (torch.var, leaf(2, 8, 4), 1),
    "logsumexp over channels": lambda: (torch.logsumexp, leaf(2, 8, 4), 1),
    "cross_entropy": lambda: (F.cross_entropy, leaf(16, 8), labels(16)),
    "cross_entropy with soft targets": lambda: (F.cross_entropy, leaf(16, 8), torch.rand(16, 8)),
    "nll_loss": lambda: (F.nll_loss, leaf(16, 8), labels(16)),
    "gather": lambda: (torch.gather, leaf(16, 8), -1, labels(16, 1)),
    "take_along_dim": lambda: (torch.take_along_dim, leaf(16, 8), labels(16, 1), -1),
    "nv.dropout": lambda: (nv.dropout, leaf(16, 8), 0.5),
    "nv.maxout": lambda: (nv.maxout, leaf(16, 8), 2),
}


@pytest.mark.parametrize("name", OTHER_CALLS)
def test_calls_with_arguments_of_their_own(name):
    function, *args = OTHER_CALLS[name]()
    signature, operands = signature_of(function, args, {})
    assert any(kept_unfused(signature, [each.requires_grad for each in operands] + [False] * len(signature.draws)))
    assert overstated(function, args, {}) == []


@pytest.mark.parametrize("op", OPERATORS, ids=repr)
def test_our_own_operators_as_a_gpu_runs_them(op):
    with replaced_loader(lambda kernel, device: lambda *arguments: None):
        assert overstated(getattr(nv, op.name), [leaf(16, 8)], op.parameters) == []
