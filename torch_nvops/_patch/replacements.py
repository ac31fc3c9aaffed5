"""Notices that a function of torch's has been replaced where rewritten code would not see it.

A replaced `F.layer_norm` is simply another function. But a recorded `F.layer_norm` never calls the `torch.layer_norm`
beneath it, and a recorded `x + y` never calls `Tensor.__add__`.
"""

import inspect
from operator import attrgetter

import torch
from torch import Tensor

from .._compat import is_torchs_own
from .._ops import SPELLINGS


def _hidden_names() -> list[str]:
    """As paths from `torch`."""
    in_python = {each.__name__ for each in SPELLINGS if inspect.isfunction(each)}
    operators = {spelling.name for spelling in SPELLINGS.values() if spelling.name.startswith("__")}
    functions = [name for name in in_python if inspect.isroutine(vars(torch).get(name))]
    methods = [f"Tensor.{name}" for name in in_python | operators if inspect.isroutine(getattr(Tensor, name, None))]
    return sorted(functions + methods)


_NAMES = _hidden_names()
_present_functions = attrgetter(*_NAMES)
_ORIGINALS = tuple(each if is_torchs_own(each) else None for each in _present_functions(torch))


def replaced_function() -> str | None:
    """The name of one that is not torch's own."""
    present = _present_functions(torch)
    if present == _ORIGINALS:
        return None
    return next(name for name, now, before in zip(_NAMES, present, _ORIGINALS, strict=True) if now != before)
