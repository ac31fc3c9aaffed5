"""What stands for a dropped result must never stand for another tensor."""

import torch

from torch_nvops._patch.dropping import Origin
from torch_nvops._runtime.recompute.saved import Kept


def test_an_origin_does_not_pass_to_a_tensor_that_takes_a_freed_ones_address():
    result = torch.ones(4)
    origin = Origin(result, Kept(result.clone()).share, depth=1)
    assert torch.equal(origin.saved_as(result[1:]).read(), result[1:])

    del result
    others = [torch.zeros(4) for _ in range(1000)]  # Python soon uses the address again
    assert [origin.saved_as(each) for each in others] == [None] * len(others)
