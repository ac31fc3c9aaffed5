"""Code evaluated with torch operations: for the eager back end, for compilers, and where torch must differentiate."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..._api.enums import ACTIVATIONS, UNARY_OPERATIONS
from ..._formulas import activations, unary
from ..._ir.graph import Code
from ..._ir.shapes import Shape
from ..task import mask_shape

_ARITHMETIC: dict[str, Callable[..., Tensor]] = {
    name: getattr(torch, name)
    for name in "add sub mul div pow maximum minimum where lt le eq ne bitwise_and bitwise_or bitwise_xor".split()  # noqa: SIM905
}
_FORMULAS = vars(activations) | vars(unary) | _ARITHMETIC
ONE_PASS = activations.ONE_PASS | unary.ONE_PASS | _ARITHMETIC.keys()


def _through_operator(name: str) -> Callable[..., Tensor]:
    def value(x: Tensor, *parameters: Any) -> Tensor:
        if any(isinstance(parameter, Tensor) for parameter in parameters):
            parameters = tuple(p if isinstance(p, Tensor) else as_tensor(p, x.dtype, x.device) for p in parameters)
        return getattr(torch.ops.nvops, name)(x, *parameters)

    return value


# The slopes are written to be differentiated. The values are written for speed, so they go through our own operators.
_DIFFERENTIABLE = _FORMULAS | {name: _through_operator(name) for name in (*ACTIVATIONS, *UNARY_OPERATIONS)}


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


@lru_cache(maxsize=1024)
def _last_uses(code: Code) -> list[list[int]]:
    """For each position, the values that it is the last to read."""
    last = {operand: position for position, each in enumerate(code.instructions) for operand in each.operands}
    dying: list[list[int]] = [[] for _ in code.instructions]
    for operand, position in last.items():
        if operand not in code.results:
            dying[position].append(operand)
    return dying


class Evaluation:
    """Code with its numbers bound. `leaves` are the tensors that it reads, by position; `run` takes them or parts."""

    def __init__(
        self,
        code: Code,
        tensors: Sequence[Any] | Mapping[int, Any],
        numbers: Sequence[Any],
        input_shapes: Sequence[Shape],
        device: torch.device,
        *,
        differentiable: bool = False,
    ) -> None:
        self.code, self.leaves, self._dying = code, {}, _last_uses(code)
        self._formulas = _DIFFERENTIABLE if differentiable else _FORMULAS
        self._scalars: dict[int, Any] = {}
        self._parameters: dict[int, float] = {}  # the formulas are faster on Python floats
        for position, (name, operands, dtype, detail) in enumerate(code.instructions):
            if name in ("input", "bits"):
                self.leaves[position] = tensors[detail]
            elif name in ("number", "constant"):
                number = numbers[detail] if name == "number" else detail
                self._scalars[position] = as_tensor(number, dtype, device)
                if isinstance(number, int | float):
                    self._parameters[position] = _rounded(number, dtype)
            elif name == "keep":
                seed, threshold = self.leaves[operands[0]], numbers[code.instructions[operands[1]].detail]
                self.leaves[position] = torch.ops.nvops._keep_mask(seed, mask_shape(detail, input_shapes), threshold)

    def run(self, leaves: Mapping[int, Tensor], where: Callable[..., Tensor] = torch.where) -> list[Tensor]:
        values = self._scalars | dict(leaves)
        for position, (name, operands, dtype, detail) in enumerate(self.code.instructions):
            if position in values:
                continue
            if name == "convert":
                values[position] = values[operands[0]].detach() if detail == "detach" else values[operands[0]].to(dtype)
            elif name in _ARITHMETIC:
                function = where if name == "where" else _ARITHMETIC[name]
                values[position] = function(*[values[operand] for operand in operands])
            else:
                parameters = [self._parameters.get(operand, values[operand]) for operand in operands[1:]]
                values[position] = self._formulas[name](values[operands[0]], *parameters)
            for operand in self._dying[position]:
                del values[operand]
        return [values[result] for result in self.code.results]

    def whole(self) -> list[Tensor]:
        return self.run(self.leaves)
