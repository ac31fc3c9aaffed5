"""Reductions over any dimensions, and the steps after them, on both back ends, against float64 torch."""


import pytest
import torch

from .staged import FUNCTIONS, check, leaves

BF16, FP32, FP64 = torch.bfloat16, torch.float32, torch.float64


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients(device, name):
    function, *shapes = FUNCTIONS[name]
    check(function, leaves(shapes, device))
