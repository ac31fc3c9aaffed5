"""The bytes of a launch, and whether it fills a GPU."""

import torch
from torch.utils._pytree import tree_leaves


def bytes_of(launch):
    return sum(each.nbytes for each in tree_leaves(launch.arguments) if isinstance(each, torch.Tensor))


def assert_fills_a_gpu(launches):
    """Each has two blocks for each of an H100's SMs, or so little work that all of its blocks finish at once."""
    assert launches
    for launch in launches:
        assert launch.blocks >= 264 or bytes_of(launch) <= launch.blocks * 32 * 1024, (launch.blocks, launch.kernel)
