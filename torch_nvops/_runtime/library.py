"""Registers operators in `torch.ops.nvops`."""

import hashlib
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.compiler.config

from .._compat import FakeTensorMode, FunctionalTensorMode, OpOverload, hidden_from_dynamo, lacks_onnx_translation

LIBRARY = torch.library.Library("nvops", "DEF")
Rule = Callable[..., Any]


def _tag_of(package: Path) -> str:
    sources = b"".join(path.read_bytes() for path in sorted(package.rglob("*.py")))
    return f"nvops-{hashlib.sha256(sources).hexdigest()[:16]}"


_CACHE_TAG = _tag_of(Path(__file__).parents[1])


def _declare(schema: str, tags: Sequence[torch.Tag]) -> OpOverload:
    LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    name, _, overload = schema.partition("(")[0].partition(".")
    return getattr(getattr(torch.ops.nvops, name), overload or "default")


def define(
    schema: str,
    kernel: Rule,
    *tags: torch.Tag,
    meta: Rule | None = None,
    autograd: Rule | None = None,
    batched: Rule | None = None,
    formula: Rule | None = None,
) -> OpOverload:
    """An operator with a kernel of its own.

    torch.compile traces `formula` in its place, and so can fuse it with its neighbours. Export keeps the one node.
    """
    op = _declare(schema, tags)
    for key, rule in (("CompositeExplicitAutograd", kernel), ("Meta", meta), ("Autograd", autograd)):
        if rule:
            LIBRARY.impl(op.name(), hidden_from_dynamo(rule), key)
    if batched:
        torch.library.register_vmap(op.name(), hidden_from_dynamo(batched), lib=LIBRARY)
    if formula:
        rule = partial(_when_traced, hidden_from_dynamo(formula))
        torch.library.register_torch_dispatch(op.name(), FunctionalTensorMode, rule, lib=LIBRARY)
        torch.library.register_torch_dispatch(op.name(), FakeTensorMode, _tag_caches, lib=LIBRARY)
    return op


def define_composite(schema: str, body: Rule, *tags: torch.Tag) -> OpOverload:
    """An operator made of others. Autograd, vmap and compilers look through it."""
    op = _declare(schema, tags)
    kernel = hidden_from_dynamo(lambda *args, **kwargs: body(*args, **kwargs))  # `body` may be a public function
    LIBRARY.impl(op.name(), kernel, "CompositeImplicitAutograd")
    LIBRARY.impl(op.name(), kernel, "FuncTorchBatched")
    if "!" in schema:
        LIBRARY.impl(op.name(), kernel, "Functionalize")
    return op


def _when_traced(formula: Rule, mode: Any, op: OpOverload, types: Any, args: Any, kwargs: Any) -> Any:
    if not torch.compiler.is_exporting():
        with mode:
            return formula(*args, **kwargs)
    if lacks_onnx_translation(op):
        raise RuntimeError(
            f"torch.onnx.export has no translation of {op}. Call nv.onnx.export (torch_nvops.onnx.export) instead: "
            "it takes the same arguments."
        )
    return mode.__torch_dispatch__(op, types, args, kwargs)


def _tag_caches(mode: Any, *call: Any) -> Any:
    """The compiler's caches know our operators by name, not by their formulas, so the key needs our version.

    The compiler calls them on fake tensors before it looks there. At import would be too early: the setting may be
    replaced, or be local to a thread.
    """
    if _CACHE_TAG not in torch.compiler.config.cache_key_tag:
        torch.compiler.config.cache_key_tag += _CACHE_TAG
    return mode.__torch_dispatch__(*call)
