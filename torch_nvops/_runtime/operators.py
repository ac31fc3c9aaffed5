"""Operators that run a program: each activation and unary operation, and `_fused` for any other."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._backends.eager.evaluation import by_formulas, fitted, moved
from .._backends.task import Buffer
from .._compat import OpOverload
from .._ir.dtypes import computed_in
from .._ir.lowering import lower
from .._ir.program import Program, parse
from .._ir.shapes import Shape
from .autograd import run_dispatched
from .layouts import result_shapes, results_of
from .library import define
from .lookup import plan_for

Call = tuple[Program, Sequence[Tensor], Sequence[Any]]


def on_one_device(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """As in torch, a 0-dimensional CPU tensor may join tensors on another device."""
    if len(tensors) == 1 or len({tensor.device for tensor in tensors}) == 1:
        return tensors
    devices = {tensor.device for tensor in tensors if tensor.dim() or not tensor.is_cpu}
    if len(devices) > 1:
        raise RuntimeError(f"nvops: expected all tensors on one device, but got {', '.join(sorted(map(str, devices)))}")
    device = devices.pop()
    return [moved(tensor, device) for tensor in tensors]


def _in_torch_operations(program: Program, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> list[Tensor]:
    shapes = [tensor.shape for tensor in tensors]
    values = by_formulas(lower(program, shapes), tensors, numbers, shapes, tensors[0].device)
    results = zip(values, result_shapes(program, shapes), program.dtypes, strict=True)
    # Compilers drop the copy, which keeps a result from being an input or another result.
    return [fitted(value, shape).to(dtype, copy=True) for value, shape, dtype in results]


def _unfilled(program: Program, tensors: Sequence[Tensor], _: Any) -> list[Tensor]:
    """The results' shapes, types and strides."""
    inputs = [Buffer(tensor.dtype, tuple(tensor.shape), tensor.stride()) for tensor in tensors]
    code = lower(program, [each.shape for each in inputs])
    _, results = results_of(program, inputs, code.widths, tensors[0].device)
    return [tensors[0].new_empty_strided(each.shape, each.strides, dtype=each.dtype) for each in results]


def _example_shape(tensor: Tensor, dim: int | None) -> Shape:
    return tuple(size for d, size in enumerate(tensor.shape) if d != dim)


def _one_example(tensor: Tensor, dim: int | None) -> Tensor:
    """Its shape and type, without its values."""
    return tensor.new_empty(()).expand(_example_shape(tensor, dim))


def _with_batch_first(tensors: Sequence[Tensor], dims: Sequence[int | None], size: int, least: int = 1) -> list[Tensor]:
    """Every tensor gets the batch, so that every result has it, and at least `least` dimensions."""
    batches = [t.expand(size, *t.shape) if d is None else t.movedim(d, 0) for t, d in zip(tensors, dims, strict=True)]
    rank = max(least, *(batch.dim() for batch in batches))
    return [batch[(slice(None), *[None] * (rank - batch.dim()))] for batch in batches]


def define_program(schema: str, call_of: Callable[..., Call], *tags: torch.Tag) -> OpOverload:
    """An operator that runs a program. `call_of` takes the operator's arguments."""
    returns_list = schema.endswith("[]")

    def taking_arguments(run: Callable[..., Sequence[Tensor]], with_call: bool = False) -> Callable[..., Any]:
        def rule(*args: Any) -> Any:
            program, tensors, numbers = call_of(*args)
            results = run(program, on_one_device(tensors), numbers, *((op, args) if with_call else ()))
            return list(results[: len(program.results)]) if returns_list else results[0]

        return rule

    kernel = taking_arguments(lambda program, tensors, numbers: plan_for(program, tensors).forward(tensors, numbers))
    autograd, formula = taking_arguments(run_dispatched, with_call=True), taking_arguments(_in_torch_operations)

    def batched(info: Any, dims: Any, *args: Any) -> Any:
        if returns_list:
            text, tensors, numbers = args
            program = parse(text)
            batches = _with_batch_first(on_one_device(tensors), dims[1], info.batch_size, 1 + program.by_rows)
            results = op(program.keeping_rank.text, batches, numbers)
            if program.is_staged:
                shapes = result_shapes(program, list(map(_example_shape, tensors, dims[1])))
                results = [each.reshape(len(each), *shape) for each, shape in zip(results, shapes, strict=True)]
            return results, [0] * len(results)
        if len(args) == 1 or not isinstance(args[1], Tensor):
            return op(*args), dims[0]
        # Errors and promotion go by one example, whose operands may have no dimensions.
        (dtype,) = call_of(*map(_one_example, args, dims))[0].dtypes
        tensors = _with_batch_first(on_one_device(args), dims, info.batch_size)
        if call_of(*tensors)[0].dtypes != (dtype,):
            return op(*[tensor.to(computed_in(dtype)) for tensor in tensors]).to(dtype), 0
        return op(*tensors), 0

    meta = taking_arguments(_unfilled) if returns_list else formula
    op = define(schema, kernel, *tags, meta=meta, autograd=autograd, batched=batched, formula=formula)
    return op


FUSED = define_program(
    "_fused(str program, Tensor[] tensors, Scalar[] numbers) -> Tensor[]",
    lambda text, tensors, numbers: (parse(text), tensors, numbers),
)
