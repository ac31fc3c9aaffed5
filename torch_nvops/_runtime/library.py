"""Registers operators in `torch.ops.nvops`."""

import hashlib
import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.compiler.config
from torch import Tensor

from .._backends.eager.evaluation import Evaluation, moved
from .._compat import FakeTensorMode, FunctionalTensorMode, OpOverload, hidden_from_dynamo, lacks_onnx_translation
from .._ir.dtypes import computed_in
from .._ir.lowering import domain_of, lower, shape_in
from .._ir.program import Program, parse
from .autograd import run_directly, run_dispatched
from .plan import direct_plan, plan_for

LIBRARY = torch.library.Library("nvops", "DEF")
Rule = Callable[..., Any]
Call = tuple[Program, Sequence[Tensor], Sequence[Any]]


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


def on_one_device(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """As in torch, a 0-dimensional CPU tensor may join tensors on another device."""
    if len(tensors) == 1 or len({tensor.device for tensor in tensors}) == 1:
        return tensors
    devices = {tensor.device for tensor in tensors if tensor.dim() or not tensor.is_cpu}
    if len(devices) > 1:
        raise RuntimeError(f"nvops: expected all tensors on one device, but got {', '.join(sorted(map(str, devices)))}")
    device = devices.pop()
    return [moved(tensor, device) for tensor in tensors]


def _by_formulas(program: Program, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> list[Tensor]:
    shapes = [tensor.shape for tensor in tensors]
    code, domain = lower(program, shapes), domain_of(program, shapes)
    values = Evaluation(code, tensors, numbers, shapes, tensors[0].device).whole()
    wholes = [value.expand(shape_in(domain, width)) for value, width in zip(values, code.widths, strict=True)]
    # Compilers drop the copy, which keeps a result from being an input or another result.
    return [each.to(dtype, copy=True) for each, dtype in zip(summed(program, wholes), program.dtypes, strict=True)]


def summed(program: Program, results: Sequence[Tensor], first_dim: int = 0) -> list[Tensor]:
    """The results of `program.without_totals`, made into those of `program`."""
    return [
        each.reshape(*each.shape[:first_dim], math.prod(each.shape[first_dim:])).sum(-1).to(dtype) if is_total else each
        for each, dtype, is_total in zip(results, program.dtypes, program.totals, strict=True)
    ]


def _one_example(tensor: Tensor, dim: int | None) -> Tensor:
    """Its shape and type, without its values."""
    return tensor.new_empty(()).expand([size for d, size in enumerate(tensor.shape) if d != dim])


def _with_batch_first(tensors: Sequence[Tensor], dims: Sequence[int | None], size: int) -> list[Tensor]:
    """Every tensor gets the batch, so that every result has it, whichever tensors it reads."""
    batches = [t.expand(size, *t.shape) if d is None else t.movedim(d, 0) for t, d in zip(tensors, dims, strict=True)]
    rank = max(batch.dim() for batch in batches)
    return [batch[(slice(None), *[None] * (rank - batch.dim()))] for batch in batches]


def define_pointwise(schema: str, call_of: Callable[..., Call], *tags: torch.Tag) -> OpOverload:
    """An operator that runs a program. `call_of` takes the operator's arguments."""
    returns_list = schema.endswith("[]")

    def shaped(run: Callable[..., Sequence[Tensor]], *args: Any) -> Any:
        program, tensors, numbers = call_of(*args)
        results = run(program, on_one_device(tensors), numbers)
        return list(results[: len(program.results)]) if returns_list else results[0]

    def kernel(*args: Any) -> Any:
        return shaped(lambda program, tensors, numbers: plan_for(program, tensors).forward(tensors, numbers), *args)

    def with_autograd(*args: Any) -> Any:
        program, tensors, numbers = call_of(*args)
        plan = direct_plan(program, tensors)
        results = (
            run_directly(plan, tensors, numbers)
            if plan
            else run_dispatched(program, on_one_device(tensors), numbers, op, args)
        )
        return list(results[: len(program.results)]) if returns_list else results[0]

    def formulas(*args: Any) -> Any:
        return shaped(_by_formulas, *args)

    def batched(info: Any, dims: Any, *args: Any) -> Any:
        if returns_list:
            text, tensors, numbers = args
            program, tensors = parse(text), _with_batch_first(on_one_device(tensors), dims[1], info.batch_size)
            results = summed(program, op(program.without_totals.text, tensors, numbers), 1)
            return results, [0] * len(results)
        if len(args) == 1 or not isinstance(args[1], Tensor):
            return op(*args), dims[0]
        # Errors and promotion go by one example, whose operands may have no dimensions.
        (dtype,) = call_of(*map(_one_example, args, dims))[0].dtypes
        tensors = _with_batch_first(on_one_device(args), dims, info.batch_size)
        if call_of(*tensors)[0].dtypes != (dtype,):
            return op(*[tensor.to(computed_in(dtype)) for tensor in tensors]).to(dtype), 0
        return op(*tensors), 0

    op = define(schema, kernel, *tags, meta=formulas, autograd=with_autograd, batched=batched, formula=formulas)
    return op


FUSED = define_pointwise(
    "_fused(str program, Tensor[] tensors, Scalar[] numbers) -> Tensor[]",
    lambda text, tensors, numbers: (parse(text), tensors, numbers),
)
