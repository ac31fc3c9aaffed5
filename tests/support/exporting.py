"""Exports a function."""

import torch
from torch.export import Dim

from .subjects import inputs


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, w):
        return self.function(x, w)


def exported(function, **options):
    example = inputs(requires_grad=False)
    return torch.export.export(Calls(function), example, dynamic_shapes=({0: Dim("rows")}, None), **options)
