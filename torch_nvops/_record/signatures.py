"""What one call of a torch function gives, worked out once for its operands' types and its other arguments.

    callee = Callee(torch.mean, SPELLINGS[torch.mean])
    signature, operands = callee.look_up(modes, (x, -1), {"keepdim": True})

Here `operands` is `[x]`, and `signature.type` has the shape of x with a last size of 1. For an x with more rows there
is another signature, with the same `kind` and the same `variant`.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property, lru_cache, partial
from types import EllipsisType, NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from .._caching import Cache
from .._compat import without_modes
from .._ir.graph import picker
from .._ir.op import Kind, Op
from .._ir.program import program_of
from .._ir.seeds import Draw, seeds_supplied_by
from .._ir.shapes import broadcast
from .._ir.value import Value, leaf, upstream
from .._ops.reshaping import PENDING, Permute
from .._ops.spelling import Spelling
from .handles import LAYOUT, Handle, TensorType, type_of
from .launches import Source, sources_of
from .modes import Modes

EXACT_INTEGERS = range(-(2**53), 2**53)  # those that a handle may carry as its scalar
_MOST_PARTS = 16  # of a `split` or an `unbind`
# Equality tells two values of one such type apart, so they can be part of a key. For floats it does not: -0.0 == 0.0.
KEY_TYPES = {int, bool, str, NoneType, EllipsisType, torch.dtype, torch.device, torch.Size, torch.memory_format}
CONSTANT_TYPES = KEY_TYPES | {float}
_BOUNDS = {int, NoneType}
_ANY_SCALAR = 0.7310585  # stands for every number, to see whether a spelling only passes it on


class Line(NamedTuple):
    file: str
    number: int

    @property
    def is_torchs(self) -> bool:
        return self.file.startswith(torch.__path__[0] + os.sep)  # and so not torchvision's


class _Operand(NamedTuple):
    """Stands for a tensor among a call's arguments."""

    index: int  # type: ignore[assignment]


_SCALAR = object()  # stands for the number that a handle carries


def _filled(template: Any, operands: Sequence[Any], scalar: float | None) -> Any:
    kind = type(template)
    if kind is _Operand:
        return operands[template.index]
    if kind is tuple or kind is list:
        return kind([_filled(each, operands, scalar) for each in template])
    return scalar if template is _SCALAR else template


def _has_gaps(template: Any) -> bool:
    if type(template) is tuple or type(template) is list:
        return any(map(_has_gaps, template))
    return type(template) is _Operand or template is _SCALAR


class Arguments:
    """A call's arguments, with gaps for its tensors."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args = args
        self.kwargs = kwargs
        are_nested = any(_has_gaps(each) for each in args if type(each) in (tuple, list))
        self._pick = None  # from `(*args, scalar, *operands)`, unless a gap is inside a list or has a keyword
        if not (are_nested or any(map(_has_gaps, kwargs.values()))):
            self._pick = picker([*map(self._place_of, range(len(args)))])

    def _place_of(self, place: int) -> int:
        each = self.args[place]
        if type(each) is _Operand:
            return len(self.args) + 1 + each.index
        return len(self.args) if each is _SCALAR else place

    def call(self, function: Callable[..., Any], operands: Sequence[Any], scalar: float | None) -> Any:
        if self._pick is not None:
            return function(*self._pick((*self.args, scalar, *operands)), **self.kwargs)
        kwargs = {name: _filled(each, operands, scalar) for name, each in self.kwargs.items()}
        return function(*_filled(self.args, operands, scalar), **kwargs)


@dataclass(frozen=True, eq=False)
class StepKind:
    """All that decides how a step is fused. Equal kinds are one object."""

    callee: Callee
    modes: Modes
    ops: tuple[Op, ...]  # that it expands into, the last first
    part: int | None  # which of the call's results it is, if that gives a tuple
    writes: bool  # into its first operand
    is_random: bool
    result: Hashable  # see `_outline`
    operands: tuple[Hashable, ...]
    is_full: tuple[bool, ...]  # for each operand, whether it is at least as large as the result

    @property
    def aliases(self) -> bool:
        return self.callee.spelling.aliases


_interned_kind = lru_cache(maxsize=8192)(StepKind)
_variants: Cache[Hashable, object] = Cache(8192, lambda _: object())


@lru_cache(maxsize=256)
def leading_pattern(*types: TensorType) -> tuple[Hashable, Sequence[int]]:
    """The types with their leading sizes numbered, and the size that each number stands for. 0 and 1 stay.

    Shapes (5, 7, 64) and (7, 1) give (2, 3, 64) and (3, 1), with the sizes 0, 1, 5 and 7.
    """
    numbers = {0: 0, 1: 1}
    pattern = [
        (*[numbers.setdefault(size, len(numbers)) for size in shape[:-1]], shape[-1:], *others)
        for shape, *others in types
    ]
    return tuple(pattern), tuple(numbers)


def _stays_within_rows(result: Value, steps: Sequence[Value], operands: Sequence[Value]) -> bool:
    """Whether the steps read the operands as they are, and leave the leading dimensions to broadcasting."""
    given = {*map(id, operands)}
    for step in steps:
        if step.tensor is not None:
            if id(step) not in given:
                return False
        elif step.op is PENDING or step.op.kind not in (Kind.ELEMENTWISE, Kind.REDUCTION, Kind.VIEW):
            return False
    try:
        return result.shape[:-1] == broadcast(each.shape[:-1] for each in operands)
    except RuntimeError:  # `x.type_as(y)` takes any y
        return False


def _is_slice_of_rows(arguments: Arguments) -> bool:
    """`x[..., a:b]`. What any other view's arguments mean may depend on the leading sizes."""
    match arguments.args:
        case _, (EllipsisType(), slice()):
            return True
    return False


@lru_cache(maxsize=256)
def _resized(type: TensorType, old_sizes: Sequence[int], new_sizes: Sequence[int]) -> TensorType:
    shape = type[0]
    leading = [new_sizes[old_sizes.index(size)] for size in shape[:-1]]
    return torch.Size((*leading, *shape[-1:])), *type[1:]


@lru_cache(maxsize=256)
def _outlines(result: TensorType, *operands: TensorType) -> tuple[Hashable, tuple[Hashable, ...], tuple[bool, ...]]:
    """A `StepKind`'s `result`, `operands` and `is_full`."""
    count = result[0].numel()
    is_full = tuple([each[0].numel() >= count for each in operands])
    return _outline(result, result), tuple([_outline(each, result) for each in operands]), is_full


def _outline(type: TensorType, result: TensorType) -> Hashable:
    """A type without its sizes. All but small tensors are alike, and so are fused alike."""
    shape = type[0]
    count = shape.numel()
    rows = shape[:-1].numel()
    return (
        type[1:],
        tuple(size == 1 for size in shape),
        min(count, 256).bit_length(),
        min(rows, 16).bit_length(),
        min(count // max(result[0].numel(), 1), 16),  # how much of it a slice takes
    )


def sample_of(type: TensorType) -> Tensor:
    """Stands for a tensor that may not exist yet, and takes no memory."""
    with without_modes():
        return torch.empty((), dtype=type[1], device=type[2]).expand(type[0])


class Signature:
    """A call that can be recorded as a step."""

    kind: StepKind
    variant: object  # the same for signatures that expand into the same program, with the same numbers
    parts: tuple[Signature, ...] = ()  # one for each result, if the call gives a tuple
    stays_within_rows = False  # so other leading sizes would change nothing but its shape

    def __init__(
        self,
        arguments: Arguments,
        operand_types: Sequence[TensorType],
        type: TensorType,
        draws: Sequence[Draw],
    ) -> None:
        self.arguments = arguments
        self.operand_types = operand_types  # without the seeds, which follow the others
        self.type = type
        self.draws = draws
        self.is_routine = False  # the front end has nothing to do for it but to record it
        self.needs_dense_base = False  # it is a view that torch refuses for some strides

    @cached_property
    def sample(self) -> Tensor:
        return sample_of(self.type)

    def expand(self, operands: Sequence[Value], scalar: float | None) -> Value:
        """The step as a `Value`."""
        seeds = iter(operands[len(self.operand_types) :])
        if self.draws:
            with seeds_supplied_by(lambda *_: next(seeds)):  # type: ignore[arg-type, return-value]
                result = self.arguments.call(self.kind.callee.spelling, operands, scalar)
        else:
            result = self.arguments.call(self.kind.callee.spelling, operands, scalar)
        return result if self.kind.part is None else result[self.kind.part]

    def run(self, operands: Sequence[Tensor], scalar: float | None) -> Any:
        """Makes the call as the program wrote it."""
        return self.arguments.call(self.kind.callee.function, operands, scalar)


class Answer(NamedTuple):
    """The call gives no tensor, but a size or the like."""

    value: Any


class NoStep(Enum):
    UNCHANGED = "the call returns its first argument"
    UNKNOWN = "the call has to be made, or expanded, on its real arguments"


UNCHANGED, UNKNOWN = NoStep.UNCHANGED, NoStep.UNKNOWN
Outcome = Signature | Answer | NoStep


class _OtherArgument(Exception):
    """An argument that cannot be part of a key."""


def _gather(arguments: Iterable[Any], key: list[Any], operands: list[Any]) -> None:
    """Lists a call's tensors and handles in `operands`, and all that its signature depends on in `key`."""
    for each in arguments:
        kind = type(each)
        if kind is Handle:
            key.append(each.signature.type if each.tensor is None else type_of(each.tensor))
            operands.append(each)
        elif kind in KEY_TYPES:
            key += kind, each
        elif kind is Tensor or kind is Parameter:
            key.append(type_of(each))
            operands.append(each)
        elif kind is tuple or kind is list:
            key.append(kind)
            _gather(each, key, operands)
            key.append(None)
        elif kind is slice and type(each.start) in _BOUNDS and type(each.stop) in _BOUNDS:
            key += kind, each.start, each.stop
            _gather((each.step,), key, operands)
        elif isinstance(each, float):
            key += float, each or repr(each)  # -0.0 == 0.0
        elif isinstance(each, Enum):
            key += kind, each
        else:
            raise _OtherArgument


def _template(argument: Any, indices: Iterator[int]) -> Any:
    """The argument with gaps for its tensors."""
    kind = type(argument)
    if kind is tuple or kind is list:
        return kind([_template(each, indices) for each in argument])
    return _Operand(next(indices)) if kind is Handle or isinstance(argument, Tensor) else argument


def _with_gaps(args: Sequence[Any], kwargs: dict[str, Any] | None) -> Arguments:
    indices = itertools.count()
    positional = _template(tuple(args), indices)
    return Arguments(positional, {name: _template(each, indices) for name, each in (kwargs or {}).items()})


def _binary_arguments(left: TensorType | None, right: TensorType | None) -> Arguments:
    indices = itertools.count()
    return Arguments(tuple(_SCALAR if each is None else _Operand(next(indices)) for each in (left, right)), {})


class Callee:
    """A function that has a spelling, and the signatures of its recent calls. In a patched model, of one line's."""

    capacity = 256  # signatures

    def __init__(self, function: Callable[..., Any], spelling: Spelling, line: Line | None = None) -> None:
        self.function = function
        self.spelling = spelling
        self.line = line
        self.outcomes: Cache[tuple[Any, ...], Outcome] = Cache(self.capacity)
        # By a key without leading sizes: one call's outcome, and its leading sizes.
        self._families: Cache[tuple[Any, ...], tuple[Outcome, Sequence[int]]] = Cache(self.capacity)

    def accepts(self, signature: Signature) -> bool:
        """A front end may leave some calls to torch."""
        return True

    def look_up(self, modes: Modes, args: Sequence[Any], kwargs: dict[str, Any] | None) -> tuple[Outcome, list[Any]]:
        """What the call gives, and its operands: the tensors and handles among its arguments."""
        key: list[Any] = [modes]
        operands: list[Any] = []
        try:
            _gather(args, key, operands)
            if kwargs:
                key += kwargs
                _gather(kwargs.values(), key, operands)
        except (_OtherArgument, RuntimeError):  # a nested tensor has no shape
            return UNKNOWN, operands
        outcome = self.outcomes.get(whole_key := tuple(key))
        if outcome is None:
            outcome = self.outcomes.put(whole_key, self._outcome(whole_key, partial(_with_gaps, args, kwargs)))
        return outcome, operands

    def look_up_binary(self, modes: Modes, left: TensorType | None, right: TensorType | None) -> Outcome:
        """For an operator, whose key `(modes, left, right)` has just missed in `outcomes`.

        None stands for any Python number, which each handle then carries as its `scalar`. If the number's value
        matters to the step, the outcome is UNKNOWN, and `look_up` knows more.
        """
        key = modes, left, right
        takes_any_number = (left and right) or (left or right)[1].is_floating_point  # type: ignore[index]
        outcome = self._outcome(key, partial(_binary_arguments, left, right)) if takes_any_number else UNKNOWN
        return self.outcomes.put(key, outcome)

    def _outcome(self, key: tuple[Any, ...], arguments: Callable[[], Arguments]) -> Outcome:
        """A step within rows is expanded once for all batch sizes and lengths. In a key, only the types are tuples."""
        types = [each for each in key if type(each) is tuple]
        pattern, sizes = leading_pattern(*types)
        family = pattern, *[tuple if type(each) is tuple else each for each in key]
        known = self._families.get(family)
        if known is None:
            outcome = self._expanded(key[0], arguments(), types)
            is_cast = outcome is UNCHANGED and self.spelling.casts
            if is_cast or (type(outcome) is Signature and outcome.stays_within_rows):
                self._families.put(family, (outcome, sizes))
            return outcome

        example, its_sizes = known
        if type(example) is not Signature:
            return example
        signature = self.resized(example, its_sizes, sizes)
        self._families[family] = signature, sizes
        return signature

    def resized(self, example: Signature, old_sizes: Sequence[int], new_sizes: Sequence[int]) -> Signature:
        """The signature of a step within rows, for other leading sizes."""
        if old_sizes == new_sizes:
            return example
        result, *types = [_resized(each, old_sizes, new_sizes) for each in (example.type, *example.operand_types)]
        signature = Signature(example.arguments, types, result, ())
        kind = example.kind
        if _outlines(result, *types) != (kind.result, kind.operands, kind.is_full):
            kind = self._kind(kind.modes, signature, kind.ops, None)
        signature.kind = kind
        signature.variant = example.variant
        signature.is_routine = example.is_routine
        signature.stays_within_rows = True
        return signature

    def _expanded(self, modes: Modes, arguments: Arguments, types: Sequence[TensorType]) -> Outcome:
        if not types or any(each[LAYOUT] is not torch.strided for each in types):
            return UNKNOWN
        draws: list[Draw] = []
        seeds: list[Value] = []

        def supply(draw: Draw, device: torch.device) -> Any:
            draws.append(draw)
            seeds.append(leaf(sample_of((torch.Size(), torch.int64, device, torch.strided))))
            return seeds[-1]

        try:
            operands = [leaf(sample_of(each)) for each in types]
            with without_modes(), seeds_supplied_by(supply):
                result = arguments.call(self.spelling, operands, _ANY_SCALAR)
        except Exception:  # the real call will raise it, from the right place
            return UNKNOWN

        if result is operands[0]:
            return UNCHANGED
        results = result if isinstance(result, tuple) and not isinstance(result, torch.Size) else (result,)
        if not any(type(each) is Value for each in results):
            return Answer(result) if results else UNKNOWN
        if len(results) > _MOST_PARTS or any(each.tensor is not None for each in results):
            return UNKNOWN

        steps = upstream(results)
        traced = sources_of([*operands, *seeds], steps)
        if any(each.tensor is not None and id(each.tensor) not in traced for each in steps):
            return UNKNOWN  # the spelling made a tensor of its own
        result_types = [(each.shape, each.dtype, each.device, torch.strided) for each in results]
        signatures = [Signature(arguments, types, each, draws) for each in result_types]
        for part, (signature, value) in enumerate(zip(signatures, results, strict=True)):
            ops = tuple(each.op for each in upstream([value]) if each.tensor is None)
            signature.kind = self._kind(modes, signature, ops, part if results is result else None)
            if not (self._set_variant(signature, value, traced) and self.accepts(signature)):
                return UNKNOWN
        if results is result:
            signatures[0].parts = tuple(signatures)
        elif not draws and (not self.spelling.aliases or _is_slice_of_rows(arguments)):
            signatures[0].stays_within_rows = _stays_within_rows(result, steps, operands)
        return signatures[0]

    def _kind(self, modes: Modes, signature: Signature, ops: tuple[Op, ...], part: int | None) -> StepKind:
        result, operands, is_full = _outlines(signature.type, *signature.operand_types)
        return _interned_kind(
            self,
            modes,
            ops,
            part,
            self.spelling.overwrites(signature.arguments.args, signature.arguments.kwargs),
            bool(signature.draws),
            result,
            operands,
            is_full + (False,) * len(signature.draws),
        )

    def _set_variant(self, signature: Signature, value: Value, traced: Mapping[int, Source]) -> bool:
        """False if the call has a scalar that the program does not take as it is."""
        steps = upstream([value])
        has_scalar = any(each is _SCALAR for each in signature.arguments.args)
        views = [each.detail for each in steps if each.op is PENDING]
        views += [view for each in steps if each.tensor is not None for view in traced[id(each.tensor)].views]
        if not all(type(view) is Permute for view in views):
            signature.variant = object()  # a reshape's sizes go into the launch
            return not has_scalar
        while value.op is PENDING:
            value = value.operands[0]
        if value.tensor is not None:
            signature.variant = _variants[tuple(views)]
            return True
        program, _, numbers = program_of([value])
        signature.variant = _variants[program, repr(numbers), *views]
        return not has_scalar or [each for each in numbers if each is _ANY_SCALAR] == numbers == [_ANY_SCALAR]
