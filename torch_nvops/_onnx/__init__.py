"""The operators as standard ONNX nodes. A translation takes an operator's arguments, with graph values for tensors."""

from collections.abc import Callable
from typing import Any

import torch

from .._api.operator import OPERATORS
from . import random
from .linspace import linspace
from .maxout import maxout
from .pointwise import translation

_DEFAULT_OPSET = 20  # torch's, or later


def translations(opset: int | None) -> dict[Any, Callable[..., Any]]:
    """A table for `torch.onnx.export`. The other overloads are composites, which the exporter takes apart."""
    nvops, aten = torch.ops.nvops, torch.ops.aten
    table: dict[Any, Callable[..., Any]] = {
        nvops.maxout.default: maxout,
        aten.dropout.default: random.dropout,
        aten.native_dropout.default: random.native_dropout,
    }
    for packet, translate in (
        (nvops.fill_linspace, linspace),
        (nvops.fill_uniform, random.uniform),
        (nvops.fill_normal, random.normal),
    ):
        table |= {getattr(packet, overload): translate for overload in packet.overloads()}
    for operator in OPERATORS.values():
        table[operator.on_numbers] = translation(operator, opset or _DEFAULT_OPSET, on_tensors=False)
        if operator.defaults:
            table[operator.on_tensors] = translation(operator, opset or _DEFAULT_OPSET, on_tensors=True)
    return table
