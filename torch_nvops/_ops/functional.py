"""The activations of `torch.nn.functional` that differ from ours, or that we have only as spellings."""

import math

import torch

from .._ir.dtypes import HALVES, computed_in
from .._ir.graph import Node
from .._ir.keeping import keeps_operands, keeps_operands_or_overwritten
from .._ir.op import of_first
from .._ir.value import Value, record
from . import activations as ours
from .records import Gradients, composition, in_result_type
from .reshaping import reshaped
from .selection import number_bounds, where
from .spelling import SPELLINGS, check_fits, retyped, spelled
from .unary import expm1, sign


@spelled("leaky_relu", "floats")
def _leaky_relu(input: Value, negative_slope: float = 0.01) -> Value:
    return record(ours.leaky_relu, input, negative_slope)


@spelled("prelu", "floats")
def _prelu(input: Value, weight: Value) -> Value:
    channels = input.shape[1] if input.ndim > 1 else 1
    slopes = weight.shape.numel()
    if weight.ndim > 1 or slopes not in (1, channels):
        raise RuntimeError(f"prelu: weight must hold 1 or {channels} values in a row, not shape {tuple(weight.shape)}")
    # Each channel's slope broadcasts over the dimensions after it. One for all adds no dimension to the input.
    shape = [slopes] + [1] * (input.ndim - 2) if slopes > 1 else [1] * min(input.ndim, weight.ndim)
    result = record(ours.leaky_relu, input, reshaped(weight, shape))

    # It is the only activation that autocast runs in 16 bits.
    device = weight.device.type
    is_autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    if is_autocast and result.dtype != torch.float64:
        return retyped(result, torch.get_autocast_dtype(device))
    if weight.dtype != input.dtype:
        raise RuntimeError(f"prelu: weight must be {input.dtype} as the input is, not {weight.dtype}")
    return result


spelled("elu", "floats")(lambda input, alpha=1.0: record(ours.elu, input, alpha))
spelled("selu", "floats")(lambda input: record(ours.selu, input, *ours.selu.parameters.values()))
spelled("relu6", "numbers")(lambda input: record(ours.clip, input, 0, 6))


@spelled("hardtanh", "numbers")
def _hardtanh(input: Value, min_val: float = -1.0, max_val: float = 1.0) -> Value:
    if min_val > max_val:
        raise ValueError("hardtanh: min_val cannot be greater than max_val")
    if not input.dtype.is_floating_point:
        check_fits("hardtanh", input, min_val, max_val, dtype=torch.int64)
        min_val, max_val = number_bounds("hardtanh", input.dtype, int(min_val), int(max_val))
        if not input.dtype.is_signed and min_val < 0:
            raise RuntimeError(f"hardtanh: the bounds of {input.dtype} cannot be negative")
    check_fits("hardtanh", input, min_val, max_val, cpu_only=True)
    return record(ours.clip, input, min_val, max_val)


@spelled("gelu", "floats")
def _gelu(input: Value, approximate: str = "none") -> Value:
    if approximate not in ("none", "tanh"):
        raise RuntimeError(f"gelu: approximate must be 'none' or 'tanh', not {approximate!r}")
    return record(ours.gelu_erf if approximate == "none" else ours.gelu_tanh, input)


def _softplus_below_pullback(g: Node, x: Node, inverse: Node, beta: Node, threshold: Node) -> Gradients:
    return where(x * beta > threshold, g, g * ours.softplus_slope(x, inverse, beta)), None, None, None


@composition(autocast="softplus", pullback=_softplus_below_pullback, torch_keeps=keeps_operands)
def softplus_below(x: Node, inverse: Node, beta: Node, threshold: Node) -> Node:
    """Torch's softplus, which is x itself above a threshold. `inverse` is 1 / beta."""
    return where(x * beta > threshold, x, ours.softplus(x, inverse, beta))


@spelled("softplus", "floats")
def _softplus(input: Value, beta: float = 1.0, threshold: float = 20.0) -> Value:
    check_fits("softplus", input, beta, threshold, dtype=computed_in(input.dtype))
    return record(softplus_below, input, 1 / beta if beta else math.inf, beta, threshold)


@spelled("F.glu", "floats")
def _glu(input: Value, dim: int = -1) -> Value:
    if input.shape[dim] % 2:
        raise RuntimeError(f"glu: the size along dim {dim} must be even, not {input.shape[dim]}")
    return record(glu, *SPELLINGS[torch.chunk](input, 2, dim))


@composition()
def glu(value: Node, gate: Node) -> Node:
    return value * ours.sigmoid(gate)


@composition(spellings="logsigmoid", takes="floats", torch_keeps=keeps_operands)
def logsigmoid(x: Node) -> Node:
    return ours.softplus(x, -1, -1)


@composition(
    spellings="hardsigmoid",
    takes="floats",
    pullback=lambda g, x: (where((x > -3) & (x < 3), g * (1 / 6), 0),),
    torch_keeps=keeps_operands,
)
def hardsigmoid(x: Node) -> Node:
    return (ours.clip(x, -3, 3) + 3) / 6  # a product with 1/6 first would move the kinks


@composition(types=of_first, rounds_operands=True, torch_keeps=keeps_operands)
def thresholded(x: Node, threshold: Node, value: Node) -> Node:
    return where(x <= threshold, value, x)


@spelled("threshold", "numbers")
def _threshold(input: Value, threshold: float, value: float) -> Value:
    check_fits("threshold", input, threshold, dtype=torch.float32 if input.dtype in HALVES else None)
    check_fits("threshold", input, value)
    return record(thresholded, input, threshold, value)


@composition(torch_keeps=keeps_operands_or_overwritten)
def celu(x: Node, alpha: Node) -> Node:
    return where(x > 0, x, alpha * expm1(where(x > 0, 0, x) / alpha))


@spelled("celu", "floats")
def _celu(input: Value, alpha: float = 1.0) -> Value:
    if not alpha:
        raise RuntimeError("celu: alpha cannot be 0")
    return record(celu, input, alpha)


@composition(operands_as=in_result_type, rounds_operands=True, torch_keeps=keeps_operands)
def hardshrink(x: Node, lambd: Node) -> Node:
    return where(abs(x) <= lambd, 0, x)


@spelled("hardshrink", "floats")
def _hardshrink(input: Value, lambd: float = 0.5) -> Value:
    check_fits("hardshrink", input, lambd)
    return record(hardshrink, input, lambd)


@composition(torch_keeps=keeps_operands)
def softshrink(x: Node, lambd: Node) -> Node:
    return where(abs(x) <= lambd, 0, x - sign(x) * lambd)


@spelled("softshrink", "floats")
def _softshrink(input: Value, lambd: float = 0.5) -> Value:
    if not 0 <= lambd <= torch.finfo(input.dtype).max:
        raise RuntimeError(f"softshrink: lambd must be between 0 and the largest {input.dtype}, not {lambd}")
    return record(softshrink, input, lambd)


@composition(spellings="tanhshrink", takes="numbers")
def tanhshrink(x: Node) -> Node:
    return x - ours.tanh(x)
