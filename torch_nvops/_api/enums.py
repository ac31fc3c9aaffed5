"""TensorRT's enums, and the ways in which people spell their members."""

import numbers
import operator
from collections.abc import Sequence
from enum import Enum, IntEnum
from typing import Any


class ActivationType(IntEnum):
    RELU = 0
    SIGMOID = 1
    TANH = 2
    LEAKY_RELU = 3
    ELU = 4
    SELU = 5
    SOFTSIGN = 6
    SOFTPLUS = 7
    CLIP = 8
    HARD_SIGMOID = 9
    SCALED_TANH = 10
    THRESHOLDED_RELU = 11
    GELU_ERF = 12
    GELU_TANH = 13


class UnaryOperation(IntEnum):
    EXP = 0
    LOG = 1
    SQRT = 2
    RECIP = 3
    ABS = 4
    NEG = 5
    SIN = 6
    COS = 7
    TAN = 8
    SINH = 9
    COSH = 10
    ASIN = 11
    ACOS = 12
    ATAN = 13
    ASINH = 14
    ACOSH = 15
    ATANH = 16
    CEIL = 17
    FLOOR = 18
    ERF = 19
    NOT = 20
    SIGN = 21
    ROUND = 22
    ISINF = 23
    ISNAN = 24


class FillOperation(IntEnum):
    LINSPACE = 0
    RANDOM_UNIFORM = 1
    RANDOM_NORMAL = 2


# The operators' names. Those that have a number stand at that index.
ACTIVATIONS = [member.name.lower() for member in ActivationType]
UNARY_OPERATIONS = tuple("logical_not" if member.name == "NOT" else member.name.lower() for member in UnaryOperation)
FILLS = ("fill_linspace", "fill_uniform", "fill_normal")

_NAMES: dict[str, Sequence[str]] = {
    "ActivationType": ACTIVATIONS,
    "UnaryOperation": UNARY_OPERATIONS,
    "FillOperation": FILLS,
}


def _folded(spelling: str) -> str:
    """So that "LEAKY_RELU" and "LeakyRelu" are one."""
    return spelling.replace("_", "").lower()


def _spellings(enum: type[IntEnum]) -> dict[str | int, str]:
    """From each number and each folded name, to the operator's name."""
    names = _NAMES[enum.__name__]
    table: dict[str | int, str] = {_folded(name): name for name in names}
    for member in enum:
        for spelling in (member.value, _folded(member.name), _folded(f"k{member.name}")):
            table[spelling] = names[member]
    return table


_SPELLINGS = {enum.__name__: _spellings(enum) for enum in (ActivationType, UnaryOperation, FillOperation)}


def add_activation(name: str) -> None:
    """Lets an activation that TensorRT has no number for be chosen by its name."""
    if name not in ACTIVATIONS:
        ACTIVATIONS.append(name)
        _SPELLINGS[ActivationType.__name__][_folded(name)] = name


def operator_name(operation: str, op: Any, enum: type[IntEnum]) -> str:
    """The operator that `op` means: a member of `enum` or of TensorRT's enum of that name, its number, or its name."""
    key: str | int | None = None
    if isinstance(op, str):
        key = _folded(op)
    elif type(op).__name__ == enum.__name__:
        key = _folded(op.name)
    elif isinstance(op, numbers.Integral) and not isinstance(op, bool | Enum):
        key = operator.index(op)  # which makes torch.compile look at the value
    spellings = _SPELLINGS[enum.__name__]
    if key is None or key not in spellings:
        unnumbered = _NAMES[enum.__name__][len(enum) :]
        choices = ", ".join([*(f"{member.name} ({member.value})" for member in enum), *unnumbered])
        raise ValueError(f"{operation}: op must be one of {choices}; got {op!r}")
    return spellings[key]


def member(operation: str, op: Any, enum: type[IntEnum]) -> IntEnum | str:
    """`op` as a member of `enum`, or as the operator's name if it has no number."""
    name = operator_name(operation, op, enum)
    number = _NAMES[enum.__name__].index(name)
    return enum(number) if number < len(enum) else name
