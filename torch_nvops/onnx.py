"""Export to standard ONNX. It needs the extra `torch-nvops[onnx]`."""

from __future__ import annotations

import os
from typing import Any

import torch

__all__ = ["export"]


def export(
    model: torch.nn.Module | torch.export.ExportedProgram,
    args: tuple[Any, ...] = (),
    f: str | os.PathLike[str] | None = None,
    **options: Any,
) -> torch.onnx.ONNXProgram:
    """`torch.onnx.export`, with a translation of every nvops operator into standard nodes.

    An operator that ONNX has becomes that one node. An entry of your own `custom_translation_table` overrides ours.

    >>> program = nv.onnx.export(nv.nn.Activation("Selu", 2.0).eval(), (torch.ones(4),), verbose=False)
    >>> [node.op_type for node in program.model.graph]
    ['Selu']
    """
    if not options.get("dynamo", True):
        raise ValueError("onnx.export: dynamo must be True, since the TorchScript exporter takes no translations")
    from ._onnx import translations  # onnxscript is optional, and slow to import

    table = translations(options.get("opset_version")) | dict(options.pop("custom_translation_table", None) or {})
    program = torch.onnx.export(model, args, f, custom_translation_table=table, **options)
    assert program is not None
    return program
