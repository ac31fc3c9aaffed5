"""A part of a random fill, as a rank makes its shard."""

from torch_nvops._api.fill.arguments import FillCall
from torch_nvops._api.fill.steps import write_random


def write_part(out, name, shape, offsets, seed, alpha=0.0, beta=1.0):
    write_random(FillCall(name, tuple(shape), alpha, beta, seed, None, out.dtype, out.device), out, offsets)
