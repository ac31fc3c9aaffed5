"""Code evaluated with torch operations: for the eager back end, and for compilers."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..._ir.graph import Code, Instruction
from ..._ir.op import BITS, CONSTANT, COUNT, NUMBER, TENSOR, Kind, Op
from ..._ir.shapes import Shape

Tensors = Sequence[Any] | Mapping[int, Any]  # by slot


def _rounded(number: Any, dtype: torch.dtype) -> Any:
    if not dtype.is_floating_point:
        return number
    return ctypes.c_float(number).value if dtype == torch.float32 else float(number)


def as_tensor(number: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    if isinstance(number, int | float) and not torch.compiler.is_dynamo_compiling():  # there any number may be symbolic
        return torch.full((), _rounded(number, dtype), dtype=dtype, device=device)
    # A product is how torch.compile passes a symbolic number at run time. Any other use recompiles for each value.
    wide = torch.float64 if isinstance(number, float | torch.SymFloat) else torch.int64
    return (torch.ones((), dtype=wide, device=device) * number).to(dtype)


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`. One value on the CPU travels as a kernel's argument: a copy would wait for the device."""
    if tensor.is_cpu and device.type != "cpu" and tensor.numel() == 1:
        return torch.ones(tensor.shape, dtype=tensor.dtype, device=device) * tensor.reshape(())
    return tensor.to(device)


def fitted(value: Tensor, shape: Sequence[int]) -> Tensor:
    """A computed value in the shape of its result. It may be smaller, or have more leading dimensions of size 1."""
    surplus = value.ndim - len(shape)
    return (value.reshape(value.shape[surplus:]) if surplus > 0 else value).expand(shape)


def source(
    code: Code,
    instruction: Instruction,
    tensors: Tensors,
    numbers: Sequence[Any],
    shapes: Sequence[Shape],
    device: torch.device,
) -> Any:
    """The tensor or number that a leaf stands for; or the whole of an index or of noise."""
    op, operands, _, detail, _ = instruction
    if op.kind is Kind.RANDOM:
        assert op.formula
        given = [source(code, code.instructions[operand], tensors, numbers, shapes, device) for operand in operands]
        return op.formula(*given, detail.shape(shapes), device)
    if op is COUNT:
        return detail.count(shapes)
    return tensors[detail] if op in (TENSOR, BITS) else numbers[detail] if op is NUMBER else detail


@lru_cache(maxsize=1024)
def _last_uses(code: Code) -> list[list[int]]:
    """For each position, the values that it is the last to read."""
    last = {operand: position for position, each in enumerate(code.instructions) for operand in each.operands}
    dying: list[list[int]] = [[] for _ in code.instructions]
    for operand, position in last.items():
        if operand not in code.results:
            dying[position].append(operand)
    return dying


def by_formulas(
    code: Code,
    tensors: Tensors,
    numbers: Sequence[Any],
    shapes: Sequence[Shape],
    device: torch.device,
    formulas: Mapping[Op, Callable[..., Tensor]] = {},
) -> list[Tensor]:
    """The code's results, not yet broadcast to the domain. `formulas` stand in for the records' own."""
    code = code.unmarked
    values: dict[int, Tensor] = {}
    floats: dict[int, float] = {}
    for position, (each, dying) in enumerate(zip(code.instructions, _last_uses(code), strict=True)):
        op, operands, dtype, detail, _ = each
        if op in (NUMBER, CONSTANT, COUNT):
            number = source(code, each, tensors, numbers, shapes, device)
            values[position] = as_tensor(number, dtype, device)
            if isinstance(number, int | float):
                floats[position] = _rounded(number, dtype)
        elif op.kind in (Kind.LEAF, Kind.RANDOM):
            values[position] = source(code, each, tensors, numbers, shapes, device)
        else:
            given: list[Any] = [values[operand] for operand in operands]
            if op.takes_floats:
                given[1:] = [floats.get(operand, values[operand]) for operand in operands[1:]]
            formula = formulas.get(op) or op.formula
            assert formula
            if op.kind is Kind.STAGED:
                given += [detail.source.shape(shapes), detail.target.shape(shapes)]
            elif detail is not None:
                given.append(detail)
            values[position] = formula(*given)
        for operand in dying:
            del values[operand]
    return [values[result] for result in code.results]
