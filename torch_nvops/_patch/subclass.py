"""Tells a patched module's class from its own."""

from torch import nn

ORIGINAL_CLASS = "_nvops_original_class"


def original_class(module: nn.Module) -> type[nn.Module]:
    cls = type(module)
    return cls.__dict__.get(ORIGINAL_CLASS, cls)
