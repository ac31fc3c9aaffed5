"""Reading from a mapping that is written in Python ends no run, unless that writes to a tensor."""

import os
from collections.abc import Mapping

import pytest
import torch
from torch import nn

from ..support.twins import Twins, module_of


class Table(Mapping):
    """It halves its tensor, if it has one, whenever it is read."""

    def __init__(self, tensor=None):
        self.entries = {"scale": 3.0}
        self.tensor = tensor

    def __getitem__(self, key):
        if self.tensor is not None:
            self.tensor.mul_(0.5)
        return self.entries[key]

    def __iter__(self):
        return iter(self.entries)

    def __len__(self):
        return len(self.entries)


def by_index(table):
    return table["scale"]


def by_get(table):
    return table.get("scale", 1.0) + table.get("other", default=2.0)


def by_test(table):
    return 3.0 if "scale" in table and "other" not in table else 0.0


def by_catching(table):
    try:
        return table["other"]
    except KeyError:
        return 2.0


def from_the_environment(_):
    return float(os.environ.get("NVOPS_NO_SUCH_VARIABLE", "2")) + float(os.getenv("NVOPS_NO_SUCH_VARIABLE", "1"))


@pytest.mark.parametrize("read", [by_index, by_get, by_test, by_catching, from_the_environment])
def test_a_run_goes_on_past_a_read(read):
    def forward(self, x):
        h = torch.sigmoid(self.a(x) + 1)
        scale = read(self.table)
        return torch.tanh(h * scale)

    twins = Twins(module_of(forward, a=nn.Linear(8, 8), table=Table())).check(torch.randn(4, 8))
    (run,) = twins.all_fused
    assert "sigmoid" in run and "tanh" in run


@pytest.mark.parametrize("read", [by_index, by_get, by_test, by_catching])
def test_a_read_that_writes_comes_after_the_steps_before_it(read):
    def forward(self, x):
        u = self.a(x)
        table = Table(u)
        h = torch.tanh(u + 1) * 2
        return h * read(table) + u

    assert Twins(module_of(forward, a=nn.Linear(8, 8))).check(torch.randn(4, 8)).all_fused
