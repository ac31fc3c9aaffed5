"""An activation or a unary operation: the node that its record names, or else the nodes of its definition.

nv.elu(x, 0.5)      Elu(x, alpha=0.5)
nv.elu(x, alpha)    no attribute can hold a tensor, so the steps of a definition, each translated in turn
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from onnxscript import opset18
from onnxscript.onnx_opset import all_opsets

from .._api.operator import Operator
from .._ir import value as recorded
from .._ir.dtypes import NUMBER_TYPES, TENSOR_TYPES, TYPES, Type, Weight
from .._ir.graph import Code, Graph, Node
from .._ir.op import CONSTANT, TENSOR, Op, boolean
from .._ops.casts import convert
from .._ops.selection import where
from .values import Operand, Value, cast, dtype_of, is_value, typed, usual, wide

_TAKE_INTEGERS = ("Abs", "Clip", "Sign")  # Relu does too, but not in ONNX Runtime


def _attributes(op: Op, parameters: Sequence[Operand]) -> dict[str, Any] | None:
    """None, if the node cannot take these parameters."""
    assert op.onnx
    if not op.onnx.attributes:
        return {}
    if any(map(is_value, parameters)):  # a symbolic size is a value too
        return None
    by_name = dict(zip(op.parameters, map(float, parameters), strict=True))
    return op.onnx.attributes(**by_name)


def _one_node(op: Op, operands: Sequence[Operand], dtype: torch.dtype, opset: int) -> Value | None:
    """`dtype` is that of the operands. None where the node is missing, or cannot take the parameters."""
    onnx = op.onnx
    if not (onnx and onnx.node and onnx.since <= opset):
        return None
    if op.on_integers and not dtype.is_floating_point and onnx.node not in _TAKE_INTEGERS:
        return None
    attributes = _attributes(op, operands[1:])
    if attributes is None:
        return None

    conditions = 1 if op is where else 0  # they stay bool
    inputs = [*operands[:conditions], *(cast(each, dtype) for each in operands[conditions : onnx.inputs])]
    nodes = all_opsets["", max(onnx.since, opset18.version)]
    output = getattr(nodes, onnx.node)(*inputs, **attributes)
    return typed(output, torch.bool if op.types is boolean else dtype)


def _definition_of(op: Op, dtype: torch.dtype) -> Callable[..., Node]:
    if op.on_integers and not dtype.is_floating_point:
        return op.on_integers
    if op.onnx and op.onnx.otherwise:
        return op.onnx.otherwise
    if op.definition:
        return op.definition
    raise NotImplementedError(f"onnx.export: {op.name} has no translation")


def _expanded(op: Op, operands: Sequence[Operand], dtype: torch.dtype) -> Code:
    """The operation in simpler ones. An operand that is a graph value is the tensor in the slot of its position."""
    graph = Graph()
    leaves = [
        graph.add(TENSOR, (), dtype, slot) if is_value(operand) else graph.add(CONSTANT, (), dtype, operand)
        for slot, operand in enumerate(operands)
    ]
    result = _definition_of(op, dtype)(*leaves)
    return graph.extract([result.position]).unmarked


def _nodes(op: Op, operands: Sequence[Operand], dtype: torch.dtype, opset: int) -> Value:
    if op is convert:
        return cast(operands[0], dtype)
    node = _one_node(op, operands, dtype, opset)
    if node is not None:
        return node

    code = _expanded(op, operands, dtype)
    values: list[Operand] = []
    for each in code.instructions:
        if each.op is TENSOR:
            values.append(cast(operands[each.detail], dtype))
        elif each.op is CONSTANT:
            values.append(each.detail)
        else:
            # The last operand has the type of the work, even where the first is a condition or the result is one.
            work = each.dtype if each.op is convert else code.instructions[each.operands[-1]].dtype
            values.append(_nodes(each.op, [values[operand] for operand in each.operands], work, opset))
    result = values[code.results[0]]
    is_its_own_operand = len(values) == 1
    return typed(opset18.Identity(result), dtype) if is_its_own_operand else result


def _type(operand: Operand, is_tensor: bool) -> Type:
    if not is_value(operand):
        return NUMBER_TYPES[type(operand)]
    if is_tensor:
        return TENSOR_TYPES[dtype_of(operand)][operand.shape.rank() > 0]
    return TYPES[dtype_of(operand), Weight.NUMBER]  # a symbolic number


def translation(operator: Operator, opset: int, on_tensors: bool) -> Callable[..., Value]:
    """For the overload whose parameters are tensors, or else for the one whose parameters are numbers."""
    op, defaults = operator.op, list(operator.defaults.values())

    def translate(x: Value, *given: Value | float) -> Value:
        parameters = [*given, *defaults[len(given) :]]
        operands = [x, *parameters]
        if operator.gives_bool:
            return _nodes(op, operands, wide(dtype_of(x)), opset)
        types = _type(x, True), *(_type(parameter, on_tensors) for parameter in parameters)
        dtype = recorded.result_type(op, None, torch.get_default_dtype(), False, *types).dtype
        node = _one_node(op, operands, usual(dtype), opset)
        if node is None:
            node = _nodes(op, operands, wide(dtype), opset)
        return cast(node, dtype)

    return translate
