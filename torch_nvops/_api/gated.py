"""Ready-made fused functions: the gates, such as `silu(gate) * up`, and an activation after a bias.

Each is a function under `nv.fuse`. A gate on plain float tensors skips the recording, and runs a program that it keeps.
"""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._compat import PLAIN_TYPES, is_stand_in, is_watched
from .._fuse.fuse import fuse
from .._ir.dtypes import FLOATS, check_tensor
from .._ir.program import Program, program_of
from .._ir.value import Value, leaf, record
from .._ops.arithmetic import mul
from .._ops.views import take
from .._runtime.autograd import run_directly
from .._runtime.lookup import direct_plan
from .activations import resolve
from .enums import ActivationType
from .integers import checked_integer
from .operator import OPERATORS, Parameter


def gelu_form(operation: str, approximate: str) -> str:
    """The name of our activation for torch's `approximate`."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f"{operation}: approximate must be 'none' or 'tanh', not {approximate!r}")
    return "gelu_erf" if approximate == "none" else "gelu_tanh"


def _checked_dim(operation: str, dim: Any, x: Tensor) -> int:
    """Counted from the front."""
    if not -x.dim() <= checked_integer(operation, "dim", dim) < x.dim():
        raise IndexError(f"{operation}: dim must be in [{-x.dim()}, {x.dim() - 1}], not {dim}")
    return dim % x.dim()


@fuse
def _gated(name: str, gate: Tensor, up: Tensor) -> Tensor:
    return OPERATORS[name].call(gate, (), False, None) * up


@fuse
def _biased(name: str, x: Tensor, bias: Tensor, parameters: tuple[Any, ...]) -> Tensor:
    return OPERATORS[name].call(x + bias, parameters, False, None)


@fuse
def _gated_halves(name: str, whole: Tensor, gate: int) -> Tensor:
    halves = whole.chunk(2, -1)
    return _gated(name, halves[gate], halves[1 - gate])


def _rows(dtype: torch.dtype, width: int = 1) -> Value:
    return leaf(torch.empty(width, dtype=dtype, device="meta"))


def _program(name: str, gate: Value, up: Value) -> Program:
    return program_of([record(mul, record(OPERATORS[name].op, gate), up)])[0]


@lru_cache(maxsize=256)
def _program_on_two(name: str, gate: torch.dtype, up: torch.dtype) -> Program:
    return _program(name, _rows(gate), _rows(up))


@lru_cache(maxsize=256)
def _program_on_halves(name: str, dtype: torch.dtype, width: int, gate: int) -> Program:
    whole, middle = _rows(dtype, width), width // 2
    halves = [record(take, whole, detail=columns) for columns in (range(middle), range(middle, width))]
    return _program(name, halves[gate], halves[1 - gate])


def _is_usual(tensor: Tensor) -> bool:
    return type(tensor) in PLAIN_TYPES and tensor.dtype in FLOATS and tensor.ndim > 0


def _unrecorded(program: Program, *tensors: Tensor) -> Tensor | None:
    """None, if something has to see the call. Recording a gate would take longer than all the rest."""
    plan = None if is_watched() else direct_plan(program, tensors)
    return run_directly(plan, tensors, ())[0] if plan else None


def _gate_rows(name: str, whole: Tensor, gate: int) -> Tensor:
    if not is_compiling() and _is_usual(whole):
        result = _unrecorded(_program_on_halves(name, whole.dtype, int(whole.shape[-1]), gate), whole)
        if result is not None:
            return result
    return _gated_halves(name, whole, gate)


def gate_halves(operation: str, name: str, whole: Tensor, dim: int, *, gate: int) -> Tensor:
    """The activation `name` of half number `gate`, times the other half. The gradient is written as one tensor."""
    if not is_stand_in(whole):
        check_tensor(operation, "input", whole)
        if whole.size(_checked_dim(operation, dim, whole)) % 2:
            error = RuntimeError if operation == "GLU" else ValueError  # as torch's GLU does
            raise error(f"{operation}: the input's size along dim {dim} must be even, not {whole.size(dim)}")
    if dim == -1:
        return _gate_rows(name, whole, gate)
    return _gate_rows(name, whole.transpose(dim, -1), gate).transpose(dim, -1)


def _gate(operation: str, name: str, gate: Tensor, up: Tensor) -> Tensor:
    for argument, value in (("gate", gate), ("up", up)):
        if not is_stand_in(value):
            check_tensor(operation, argument, value)
    if not is_compiling() and gate is not up and _is_usual(gate) and _is_usual(up):
        result = _unrecorded(_program_on_two(name, gate.dtype, up.dtype), gate, up)
        if result is not None:
            return result
    return _gated(name, gate, up)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) · up.

    >>> nv.swiglu(torch.tensor([0.0, 1.0]), torch.tensor([3.0, 2.0]))
    tensor([0.0000, 1.4621])
    """
    return _gate("swiglu", "silu", gate, up)


def geglu(gate: Tensor, up: Tensor, approximate: str = "none") -> Tensor:
    """gelu(gate) · up, where `approximate` is "none" or "tanh" as in torch."""
    return _gate("geglu", gelu_form("geglu", approximate), gate, up)


def reglu(gate: Tensor, up: Tensor) -> Tensor:
    """relu(gate) · up."""
    return _gate("reglu", "relu", gate, up)


def bias_activation(
    x: Tensor,
    bias: Tensor,
    op: ActivationType | int | str,
    alpha: Parameter | None = None,
    beta: Parameter | None = None,
    dim: int = -1,
) -> Tensor:
    """The activation `op` of x + bias, where `bias` has one value for each index along `dim`.

    >>> nv.bias_activation(torch.zeros(2, 3), torch.tensor([-1.0, 1.0]), "relu", dim=0)
    tensor([[0., 0., 0.],
            [1., 1., 1.]])
    """
    name, parameters = resolve("bias_activation", op, alpha, beta)
    check_tensor("bias_activation", "x", x)
    check_tensor("bias_activation", "bias", bias)
    dim = _checked_dim("bias_activation", dim, x)
    if bias.shape != (x.shape[dim],):
        raise ValueError(f"bias_activation: bias must have shape ({x.shape[dim]},), not {tuple(bias.shape)}")
    trailing = x.dim() - 1 - dim
    if trailing:
        bias = bias.reshape([x.shape[dim]] + [1] * trailing)
    return _biased(name, x, bias, parameters)
