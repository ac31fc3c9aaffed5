"""An activation or a unary operation: ONNX's own node where it has the same meaning, else a composition."""

from collections.abc import Callable
from typing import Any

import torch
from onnxscript import opset18 as op
from onnxscript.onnx_opset import all_opsets

from .._api.operator import Operator
from .._ir.dtypes import NUMBER_KINDS, TENSOR_KINDS, Kind, Weight
from .._ir.steps import result_kind
from . import compositions
from .values import Value, cast, dtype_of, is_value, typed, usual, wide

# The other nodes are the operators' names in CamelCase, and older than any opset that the exporter reaches.
_NODES = {
    "recip": "Reciprocal",
    "gelu_erf": "Gelu",
    "gelu_tanh": "Gelu",
    "silu": "Swish",
    "leaky_relu_max": "LeakyRelu",
}
_SINCE = {"HardSwish": 14, "Mish": 18, "Gelu": 20, "Swish": 24}
_ON_INTEGERS: dict[str, Callable[[Value], Value]] = {
    **dict.fromkeys(("ceil", "floor", "round"), op.Identity),
    "relu": lambda x: op.Max(x, 0),  # ONNX Runtime has no Relu for int64
}
_PREDICATES: dict[str, Callable[[Value], Value]] = {
    "logical_not": lambda x: op.Not(cast(x, torch.bool)),
    "isnan": lambda x: op.IsNaN(_as_float(x)),
    "isinf": lambda x: op.IsInf(_as_float(x)),
}


def _as_float(x: Value) -> Value:
    return x if dtype_of(x) == torch.float64 else cast(x, torch.float32)


def _attributes(name: str, **numbers: float) -> dict[str, Any] | None:
    """The attributes that give ONNX's node our meaning, if there are any."""
    match name:
        case "selu":
            return {"alpha": numbers["alpha"], "gamma": numbers["beta"]}
        case "gelu_tanh":
            return {"approximate": "tanh"}
        case "softplus":
            return {} if numbers["alpha"] == numbers["beta"] == 1 else None
        case "leaky_relu_max":
            return numbers if numbers["alpha"] <= 1 else None
        case "scaled_tanh":
            return None
    return numbers


def _one_node(name: str, opset: int, x: Value, dtype: torch.dtype, numbers: dict[str, float]) -> Value | None:
    if name == "clip":
        if numbers["alpha"] > numbers["beta"]:  # ONNX's would give beta
            return None
        return op.Clip(*[cast(each, dtype) for each in (x, *numbers.values())])
    if name in _ON_INTEGERS and not dtype.is_floating_point:
        return _ON_INTEGERS[name](cast(x, dtype))
    node = _NODES.get(name) or name.title().replace("_", "")
    attributes, since = _attributes(name, **{key: float(n) for key, n in numbers.items()}), _SINCE.get(node, 0)
    if attributes is None or opset < since:
        return None
    return getattr(all_opsets["", max(since, op.version)], node)(cast(x, dtype), **attributes)


def _kind(argument: Any, is_tensor: bool) -> Kind:
    if is_tensor:
        return TENSOR_KINDS[dtype_of(argument)][argument.shape.rank() > 0]
    return Kind(dtype_of(argument), Weight.NUMBER) if is_value(argument) else NUMBER_KINDS[type(argument)]


def translation(operator: Operator, opset: int, on_tensors: bool) -> Callable[..., Value]:
    name = operator.name

    def translate(x: Value, *given: Value | float) -> Value:
        if name in _PREDICATES:
            return _PREDICATES[name](x)
        parameters: dict[str, Any] = operator.defaults | dict(zip(operator.defaults, given, strict=False))
        kinds = _kind(x, True), *(_kind(parameter, on_tensors) for parameter in parameters.values())
        dtype = result_kind(name, kinds, None, torch.get_default_dtype()).dtype
        is_fixed = not any(map(is_value, parameters.values()))  # a symbolic size is a value too
        if is_fixed and (node := _one_node(name, opset, x, usual(dtype), parameters)) is not None:
            return cast(typed(node, usual(dtype)), dtype)
        operands = [cast(each, wide(dtype)) if is_value(each) else each for each in (x, *parameters.values())]
        return cast(typed(getattr(compositions, name)(*operands), wide(dtype)), dtype)

    return translate
