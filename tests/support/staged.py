"""Functions whose reductions take several stages, each with the shapes of its arguments; and how to check one."""

import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import torch_nvops as nv
from benchmarks.kernels.launches import launches_of

IMAGES = (2, 6, 3, 5)


def group_norm_silu(x, weight, bias):
    return F.silu(F.group_norm(x, 2, weight, bias))


def modulated_group_norm(x, time, weight, scale):
    total = x + time[:, :, None, None]
    return total, F.group_norm(total, 3, weight) * (1 + scale[:, :, None, None])


def channel_norm(x, weight):
    """As ConvNeXt writes it."""
    mean = x.mean(1, keepdim=True)
    variance = (x - mean).pow(2).mean(1, keepdim=True)
    return weight[:, None, None] * (x - mean) / torch.sqrt(variance + 1e-6)


def masked_loss(logits, picked, mask):
    return ((logits.logsumexp(-1) - picked) * mask).sum() / mask.exp().sum()


def per_sequence_loss(logits, mask):
    return ((logits.logsumexp(-1) * mask).sum(-1) / mask.exp().sum(-1)).mean()


FUNCTIONS = {
    "quotient of totals": (lambda x, mask: (x * mask).sum() / mask.square().sum(), (3, 7), (3, 7)),
    "totals of two shapes": (lambda a, b: a.square().mean() + 1e-1 * b.sin().mean(), (4, 8), (3, 5, 7)),
    "a total used by elements": (lambda x, w: x * w / (x * w).square().mean().sqrt(), (5, 9), (9,)),
    "a total of a constant": (lambda x: torch.ones_like(x).sum() * x.sin(), (3, 4)),
    "a reduction that gives a shape": (lambda x, y: torch.ones_like(x.softmax(0)) * y + 0 * x[0, 0], (3, 4), (4,)),
    "a total of one row": (lambda x, y: x.logsumexp(-1).sum() * y, (1, 6), (2, 5)),
    "stacked totals": (lambda x: torch.stack([x.sum(), x.amax(), x.std()]) * 2, (3, 4)),
    "masked loss": (masked_loss, (2, 3, 11), (2, 3), (2, 3)),
    "per-sequence loss": (per_sequence_loss, (2, 3, 11), (2, 3)),
    "a loss and its rows": (lambda x: (rows := x.logsumexp(-1), (rows - rows.mean()).square().mean()), (5, 12)),
    "sum": (lambda x: x.sin().sum((0, 2)) * 2, IMAGES),
    "mean": (lambda x: x - x.mean(0), IMAGES),
    "mean as a vector": (lambda x: x * x.mean((0, 2, 3))[:, None, None], IMAGES),
    "amax": (lambda x: x / x.abs().amax((1, 3), keepdim=True), IMAGES),
    "amin": (lambda x: x.amin(1).sin(), IMAGES),
    "var": (lambda x: x.var((0, 1)) + x.var(), IMAGES),
    "std": (lambda x: x.std((2, 3), correction=0), IMAGES),
    "logsumexp": (lambda x: x.logsumexp((0, 3)), IMAGES),
    "norms": (lambda x: x.norm(1, 1) * torch.linalg.vector_norm(x) + x.norm(dim=1), IMAGES),
    "softmax": (lambda x, w: (x * w).softmax(1) * x, IMAGES, (6, 1, 1)),
    "log_softmax": (lambda x: F.log_softmax(x, 0), IMAGES),
    "normalize": (lambda x: F.normalize(x), IMAGES),
    "softmax of sums": (lambda x: x.sum(-1).softmax(-1), (3, 4, 5)),
    "columns of rows": (lambda x, w: (x.softmax(-1) * w).sum(0).softmax(-1), (3, 8), (8,)),
    "maximum of rows": (lambda x: x.softmax(-1) / x.softmax(-1)[..., 2:].amax(), (3, 8)),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, (3, 5), w, b), IMAGES, (3, 5), (3, 5)),
    "rms_norm": (lambda x, w: F.rms_norm(x, (3, 5), w, 1e-6), IMAGES, (3, 5)),
    "channel norm": (channel_norm, IMAGES, (6,)),
    "group_norm": (group_norm_silu, IMAGES, (6,), (6,)),
    "modulated group_norm": (modulated_group_norm, IMAGES, (2, 6), (6,), (2, 6)),
    "one group": (lambda x, b: F.group_norm(x, 1, torch.ones_like(b), b), (2, 4, 5), (4,)),
    "groups of features": (lambda x, w: F.group_norm(x, 2, w).softmax(-1), (3, 8), (8,)),
    "two groupings": (lambda x: F.group_norm(x, 2) * F.group_norm(x, 3), IMAGES),
    "instance_norm": (lambda x, w: F.instance_norm(x, weight=w).relu(), IMAGES, (6,)),
}


def leaves(shapes, device, dtype=torch.float32):
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]


def as_tuple(results):
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def check(function, inputs, rounding="once"):
    """Values, strides and gradients, to a few roundings of the largest."""
    wide = [x.detach().double().requires_grad_() for x in inputs]
    results, expected = as_tuple(nv.fuse(function, rounding=rounding)(*inputs)), as_tuple(function(*wide))
    assert [each.stride() for each in results] == [each.stride() for each in expected]
    upstream = [torch.randn_like(result) for result in results]
    results += torch.autograd.grad(results, inputs, upstream)
    expected += torch.autograd.grad(expected, wide, [each.double() for each in upstream])
    error = torch.finfo(inputs[0].dtype).eps * (2 if inputs[0].dtype.itemsize == 2 else 32)
    for result, exact in zip(results, expected, strict=True):
        assert result.dtype == inputs[0].dtype
        assert_close(result.double(), exact, rtol=0, atol=error * exact.abs().max().item())


def both_ways(function, *inputs):
    """The launches of forward, and those of backward. They are only prepared, so the tensors may hold anything."""
    inputs = [each.requires_grad_() for each in inputs]
    fused = nv.fuse(function)

    def step():
        results = as_tuple(fused(*inputs))
        torch.autograd.grad(results, inputs, [torch.empty_like(each) for each in results])

    forward = launches_of(lambda: fused(*inputs))
    return forward, launches_of(step)[len(forward) :]


def bytes_moved(launches):
    """Each launch counts each of its tensors once."""
    of_each = ({id(t): t.nbytes for t in tree_leaves(each.arguments) if torch.is_tensor(t)} for each in launches)
    return sum(sum(sizes.values()) for sizes in of_each)
