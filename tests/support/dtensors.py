"""Placing a tensor on a mesh, and comparing a call on it with the call on the whole."""

import functools

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.testing import assert_close

from .ranks import SIZE


@functools.cache
def mesh(*shape):
    return init_device_mesh("cpu", shape or (SIZE,))


def placed(whole, placement):
    """`whole` as a new leaf DTensor. Its partial sums are 2 · whole and -whole."""
    if placement.is_partial():
        tensor = DTensor.from_local(whole.detach() * (2, -1)[dist.get_rank()], mesh(), [placement])
    else:
        tensor = distribute_tensor(whole.detach().clone(), mesh(), [placement], src_data_rank=None)
    return tensor.requires_grad_(whole.requires_grad)


def check(function, reference, wholes, placements):
    """Compares the value and the gradients with those of `reference` on whole tensors. Gives the value."""
    tensors = list(map(placed, wholes, placements))
    actual, expected = function(*tensors), reference(*wholes)
    assert_close(actual.full_tensor(), expected)
    upstream = torch.randn_like(expected)
    grads = torch.autograd.grad(actual, tensors, placed(upstream, Shard(0)))
    assert_close([grad.full_tensor() for grad in grads], torch.autograd.grad(expected, wholes, upstream))
    return actual
