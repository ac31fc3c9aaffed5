"""What a traced forward is made of."""

import inspect
import operator
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._api.operator import OPERATORS
from .._ops import SPELLINGS

Registers = list[Any]


class Refusal(Exception):
    """A forward does something that a recording of it could get wrong. The message follows the word "it"."""


class Effect(Enum):
    """What a call may do besides giving its result, and so which calls may change places with it."""

    ELEMENTWISE = auto()
    IN_PLACE = auto()  # elementwise, and writes its first argument
    READS = auto()
    LAYER = auto()  # may write its arguments and its own state
    UNKNOWN = auto()


FUSIBLE = (Effect.ELEMENTWISE, Effect.IN_PLACE)


@dataclass(frozen=True, eq=False)
class Node:
    """One call. It reads the registers `operands` and writes the register `result`."""

    function: Callable[..., Any]
    operands: tuple[int, ...]
    result: int
    effect: Effect
    name: str
    inlined: object = None  # the same for the nodes from one call of a child

    def execute(self, registers: Registers) -> Any:
        return self.function(*[registers[operand] for operand in self.operands])

    @property
    def drops(self) -> bool:
        return self.function is torch_dropout


class Declined(Exception):
    """A run is not fused as it stands. Without the node `culprit`, the rest of it may still be."""

    def __init__(self, reason: str, culprit: Node) -> None:
        self.reason, self.culprit = reason, culprit


def names_of(nodes: Sequence[Node]) -> str:
    return ", ".join(node.name for node in nodes)


def torch_dropout(input: Tensor, p: float, training: bool, inplace: bool) -> Tensor:
    """Every spelling of dropout is recorded as this one."""
    return F.dropout(input, p, training, inplace)


# Each gives the arguments for `torch_dropout`.
DROPOUTS: dict[Any, Callable[..., tuple[Any, ...]]] = {
    F.dropout: lambda input, p=0.5, training=True, inplace=False: (input, p, training, inplace),
    torch.dropout: lambda input, p, train: (input, p, train, False),
}


def method(name: str) -> Callable[..., Any]:
    return lambda owner, /, *args, **kwargs: getattr(owner, name)(*args, **kwargs)


def with_keywords(function: Callable[..., Any], names: tuple[str, ...]) -> Callable[..., Any]:
    """`function`, taking these keyword arguments as its last positional ones."""
    count = len(names)
    return lambda *args: function(*args[:-count], **dict(zip(names, args[-count:], strict=True)))


def unpack(iterable: Any, count: int) -> tuple[Any, ...]:
    items = tuple(iterable)
    if len(items) != count:
        raise ValueError(f"{'too many' if len(items) > count else 'not enough'} values to unpack (expected {count})")
    return items


_AUGMENTED = {f"__{name}__" for name in dir(operator) if name[0] == "i" and hasattr(operator, f"__{name[1:]}__")}
_BUILT_IN = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)


def _is_ours(function: Any) -> bool:
    """Whether this is `nv.NAME` for an activation or a unary operation."""
    return getattr(function, "__module__", None) == "torch_nvops" and getattr(function, "__name__", "") in OPERATORS


def effect_of(function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Effect:
    """For a function, or for the Tensor method that `name` means."""
    flag = kwargs.get("inplace", False)
    if isinstance(function, types.FunctionType) and "inplace" in function.__code__.co_varnames:
        flag = inspect.signature(function).bind(*args, **kwargs).arguments.get("inplace", False)
    if kwargs.get("out") is not None or not isinstance(flag, int):
        return Effect.UNKNOWN
    writes = flag or name in _AUGMENTED or (name.endswith("_") and not name.endswith("__"))
    if _is_ours(function) or (isinstance(function, (*_BUILT_IN, types.FunctionType)) and function in SPELLINGS):
        return Effect.IN_PLACE if writes else Effect.ELEMENTWISE
    home = getattr(function, "__module__", None) or ""
    is_method = function is getattr(Tensor, name, None)
    if writes or not (is_method or home.partition(".")[0] == "torch"):
        return Effect.UNKNOWN
    # Batch and instance normalisation write their running statistics, whatever their names and schemas say.
    if home in ("torch.nn.functional", "torch.functional") or "_norm" in name:
        return Effect.LAYER
    is_operator = (is_method or isinstance(function, _BUILT_IN)) and hasattr(torch.ops.aten, name)
    return Effect.READS if is_operator else Effect.UNKNOWN
