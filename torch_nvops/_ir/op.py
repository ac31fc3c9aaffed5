"""The record that defines an operation. `_ops` has one for each, and everything else reads its rules from there.

A *primitive* says how each back end computes it, and what its derivative is. A *composition* is only
written in other operations, and gets all of that from them:

    exp         formula: torch.exp      kernel: "unary.exp"      pullback: g * exp(x)
    softsign    definition: x / (1 + abs(x))
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch

from .dtypes import Type, promote
from .keeping import KeepingRule, keeps_nothing
from .shapes import Shape, Strides

if TYPE_CHECKING:
    from .graph import Node
    from .value import Value

# From the operands' types, the step's detail and the default dtype, to the result's dtype. It raises where torch would.
TypeRule = Callable[[Sequence[Type], Any, torch.dtype], torch.dtype]


class Kind(Enum):
    """Which elements of its operands an element of the result depends on."""

    LEAF = auto()  # it has no operands
    ELEMENTWISE = auto()  # those at its own index
    REDUCTION = auto()  # all of its row, which is the last dimension
    VIEW = auto()  # one from elsewhere in its row
    STAGED = auto()  # all along the dimensions that its detail names, so later steps need a later launch
    RANDOM = auto()  # none: it depends on its own index, and as noise on a seed

    @property
    def is_by_rows(self) -> bool:
        return self in (Kind.REDUCTION, Kind.VIEW)


class Onnx(NamedTuple):
    """The standard node of the same meaning. The functions take the operation's own parameters."""

    node: str | None = None
    inputs: int = 1  # how many of the operands it takes as inputs
    since: int = 0  # the opset that has it
    attributes: Callable[..., dict[str, Any] | None] | None = None  # it gives None for parameters that the node refuses
    otherwise: Callable[..., Node] | None = None  # the same in other operations, for where the node does not serve


# The type rules that many operations share


def promoted(types: Sequence[Type], _: object, default: torch.dtype) -> torch.dtype:
    return promote(types, default)


def floating(types: Sequence[Type], _: object, default: torch.dtype) -> torch.dtype:
    dtype = promote(types, default)
    return dtype if dtype.is_floating_point else default


def boolean(*_: object) -> torch.dtype:
    return torch.bool


def of_first(types: Sequence[Type], *_: object) -> torch.dtype:
    return types[0].dtype


def of_detail(_: object, detail: torch.dtype, __: object) -> torch.dtype:
    return detail


OPS: dict[str, Op] = {}


@dataclass(eq=False, repr=False)
class Op:
    """A step may carry a `detail`, such as a cast's dtype or a slice's columns. The rules get it after the operands."""

    name: str
    kind: Kind = Kind.ELEMENTWISE
    doc: str | None = None
    parameters: Mapping[str, Any] = field(default_factory=dict)  # the operands after the first, with their defaults
    sign: str | None = None  # how it prints between two operands

    # Types and shapes
    types: TypeRule = floating
    operands_as: Callable[[Sequence[Type], torch.dtype], Sequence[torch.dtype]] | None = None  # or the result's dtype
    check: Callable[..., None] | None = None  # (the result's dtype, *parameters): raises for numbers that cannot serve
    rounds_operands: bool = False  # it sees each operand as torch would have stored it
    # Beside 16-bit tensors, torch keeps a number in float32 and rounds a tensor without dimensions. Some of its
    # kernels instead treat both in one way: see `scalars.py`.
    scalars_on_cpu: Literal["rounded", "kept"] | None = None
    scalars_on_gpu: Literal["rounded", "kept"] | None = None
    takes_bool: bool = False  # others compute on bool as on integers
    widened_on: tuple[str, ...] = ()  # the types of device where autocast runs it in float32
    widened_by_float32: bool = False  # but only if an operand is float32 already, however few dimensions it has
    shape: Callable[[Sequence[Shape], Any], Shape] | None = None  # or the operands' shapes broadcast
    is_contiguous: bool = False  # others follow the strides of their operands
    strides: Callable[[Shape, Strides], Strides] | None = None  # or by this rule, from its first operand's layout
    reads_first: bool = True  # whether the first operand gives its values, or only its shape

    # Values
    definition: Callable[..., Node] | None = None
    on_integers: Callable[..., Node] | None = None  # a definition for int64
    formula: Callable[..., torch.Tensor] | None = None  # in torch operations
    gives: Callable[[Any], torch.dtype] | None = None  # from its detail, the type of its instruction; or its operands'
    takes_floats: bool = False  # the formula is faster given its parameters as Python floats
    kernel: str | None = None  # "module.function" in triton_kernels
    short_kernel: str | None = None  # a cheaper one, for a value that is about to be rounded to 16 bits
    is_exact: bool = False  # IEEE 754 fixes its bits
    onnx: Onnx | None = None

    # Derivatives. A composition needs neither rule, but may bring a pullback that is cheaper or more exact.
    pullback: Callable[..., Sequence[Node | None]] | None = None  # (g, *operands): a gradient for each operand
    pushforward: Callable[..., Node] | None = None  # (tangents, *operands); an elementwise pullback serves as one
    is_worth_saving: bool = False  # derivatives read it, and it is far smaller than what it is made from

    # Torch's operator of the same meaning, which a patched model weighs a fused run against
    torch_keeps: KeepingRule = keeps_nothing
    has_torchs_bits: bool = False  # so a run of such steps may be fused in one grad mode and left in the other
    passes_gradient_on: bool = False  # its backward launches nothing

    # Takes over the recording of any step that has this one's result as an operand.
    intercept: Callable[[Op, Sequence[Any], Any], Value] | None = None

    def __post_init__(self) -> None:
        if self.name in OPS:
            raise TypeError(f"{self.name}: another operation has this name")
        missing = [rule for rule in self._required() if getattr(self, rule) is None]
        if missing:
            raise TypeError(f"{self.name}: the operation's record lacks {' and '.join(missing)}")
        OPS[self.name] = self

    def _required(self) -> list[str]:
        if self.kind is Kind.LEAF or self.intercept:
            return []
        rules = [] if self.definition else ["formula"]
        if self.kind is Kind.ELEMENTWISE and self.formula:
            rules.append("kernel")
        if self.kind is Kind.STAGED and self.formula:
            rules.append("pushforward")
        if self.formula and self.kind is not Kind.RANDOM and self.types is not boolean:
            rules.append("pullback")
        if self.kind.is_by_rows:
            rules.append("shape")
        if self.kind.is_by_rows and (self.formula or self.pullback):
            rules.append("pushforward")
        return rules

    def __call__(self, *operands: Node | float, detail: Any = None) -> Node:
        """Adds the operation to the graph of its operands."""
        graph = next(each.graph for each in operands if not isinstance(each, int | float))
        return graph.apply(self, operands, detail)

    def __repr__(self) -> str:
        return self.name


# The leaves. In Code, the detail of the first three is a slot among the call's tensors or numbers.
TENSOR = Op("tensor", Kind.LEAF)
BITS = Op("bits", Kind.LEAF)  # a bool tensor, stored 8 elements to a byte
NUMBER = Op("number", Kind.LEAF)
CONSTANT = Op("constant", Kind.LEAF)  # its detail is its value
COUNT = Op("count", Kind.LEAF)  # a number: the elements that a staged reduction takes together, as a mean needs


def _mark(*arguments: Any) -> Node:
    *operands, value, composition = arguments
    return value.graph.add(MARKED, [*operands, value], value.dtype, composition)


# The value of a composition that has its own pullback. The detail is that composition; the operands are its operands,
# then its value. Only derivatives look at this: back ends get the value itself.
MARKED: Op = Op(
    "marked",
    definition=_mark,
    operands_as=lambda types, _: [each.dtype for each in types],
    takes_bool=True,
    shape=lambda shapes, _: shapes[-1],
)
