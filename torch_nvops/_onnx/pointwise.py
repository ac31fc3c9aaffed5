"""An activation or a unary operation: the node that its record names, or else the nodes of its definition."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from onnxscript import opset18
from onnxscript.onnx_opset import all_opsets

from .._api.operator import Operator
from .._ir import value as recorded
from .._ir.dtypes import NUMBER_TYPES, TENSOR_TYPES, TYPES, Type, Weight
from .._ir.graph import Graph
from .._ir.op import CONSTANT, TENSOR, Op, boolean
from .._ops.casts import convert
from .._ops.selection import where
from .values import Value, cast, dtype_of, is_value, typed, usual, wide

_TAKE_INTEGERS = ("Abs", "Clip", "Sign")  # Relu does too, but not in ONNX Runtime


def _one_node(op: Op, operands: Sequence[Any], dtype: torch.dtype, opset: int) -> Value | None:
    """`dtype` is that of the operands. None where the node is missing, or cannot take the parameters."""
    onnx = op.onnx
    if not (onnx and onnx.node and onnx.since <= opset):
        return None
    if op.on_integers and not dtype.is_floating_point and onnx.node not in _TAKE_INTEGERS:
        return None
    attributes: dict[str, Any] | None = {}
    if onnx.attributes:
        if any(map(is_value, operands[1:])):  # a symbolic size is a value too
            return None
        attributes = onnx.attributes(**dict(zip(op.parameters, map(float, operands[1:]), strict=True)))
    if attributes is None:
        return None
    inputs = [each if op is where and i == 0 else cast(each, dtype) for i, each in enumerate(operands[: onnx.inputs])]
    node = getattr(all_opsets["", max(onnx.since, opset18.version)], onnx.node)(*inputs, **attributes)
    return typed(node, torch.bool if op.types is boolean else dtype)


def _nodes(op: Op, operands: Sequence[Any], dtype: torch.dtype, opset: int) -> Value:
    """An operand is a graph value or a number."""
    if op is convert:
        return cast(operands[0], dtype)
    if (node := _one_node(op, operands, dtype, opset)) is not None:
        return node
    graph = Graph()
    leaves = [
        graph.add(TENSOR, (), dtype, i) if is_value(x) else graph.add(CONSTANT, (), dtype, x)
        for i, x in enumerate(operands)
    ]
    definition = (not dtype.is_floating_point and op.on_integers) or (op.onnx and op.onnx.otherwise) or op.definition
    if not definition:
        raise NotImplementedError(f"onnx.export: {op.name} has no translation")
    code, values = graph.extract([definition(*leaves).position]).unmarked, list[Any]()
    for step, own, result_dtype, detail, _ in code.instructions:
        if not own:
            values.append(cast(operands[detail], dtype) if step is TENSOR else detail)
        else:
            work = result_dtype if step is convert else code.instructions[own[-1]].dtype
            values.append(_nodes(step, [values[operand] for operand in own], work, opset))
    result = values[code.results[0]]
    return result if len(values) > 1 else typed(opset18.Identity(result), dtype)


def _type(argument: Any, is_tensor: bool) -> Type:
    if is_tensor:
        return TENSOR_TYPES[dtype_of(argument)][argument.shape.rank() > 0]
    return TYPES[dtype_of(argument), Weight.NUMBER] if is_value(argument) else NUMBER_TYPES[type(argument)]


def translation(operator: Operator, opset: int, on_tensors: bool) -> Callable[..., Value]:
    op = operator.op

    def translate(x: Value, *given: Value | float) -> Value:
        operands = [x, *given, *[*operator.defaults.values()][len(given) :]]
        if operator.gives_bool:
            return _nodes(op, operands, wide(dtype_of(x)), opset)
        types = _type(x, True), *(_type(parameter, on_tensors) for parameter in operands[1:])
        dtype = recorded.result_type(op, None, torch.get_default_dtype(), False, *types).dtype
        node = _one_node(op, operands, usual(dtype), opset)
        return cast(_nodes(op, operands, wide(dtype), opset) if node is None else node, dtype)

    return translate
