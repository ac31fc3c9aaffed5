"""Python's operators, subscripts, tests and loops, as rewritten code does them."""

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.nn import Parameter

from ..._caching import Cache
from ..._compat import is_stopping_recomputation
from ..._ir.value import Value
from ..._ops import SPELLINGS, Spelling
from ..._record.handles import Handle
from ..._record.signatures import EXACT_INTEGERS, Line, Signature
from ..claims import ANY, DEFERRED, OPERAND, Bundle, bundled, real, release_all, thread
from ..recorder import Shortcuts
from . import mappings
from .known import CONTAINERS, HAS_QUIET_TRUTH, IS_INERT
from .natives import fresh_handler, has_inert_items, view_handler
from .steps import NOT_RECORDED, PatchedCallee, is_regular_slice, record_call, spelled_handler

# By the names of their nodes in a syntax tree.
BINARY = {
    **{"Add": "add", "Sub": "sub", "Mult": "mul", "Div": "truediv", "Pow": "pow", "Mod": "mod"},
    **{"FloorDiv": "floordiv", "MatMult": "matmul", "LShift": "lshift", "RShift": "rshift"},
    **{"BitAnd": "and", "BitOr": "or", "BitXor": "xor"},
    **{"Lt": "lt", "LtE": "le", "Gt": "gt", "GtE": "ge", "Eq": "eq", "NotEq": "ne"},
}
UNARY = {"USub": "neg", "Invert": "invert"}
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
_TAKE_ANY_NUMBER = {"add", "sub", "mul", "truediv", *_MIRRORED}  # an exponent's value decides what a power becomes

_TENSORS = frozenset((Handle, Tensor, Parameter))
_NUMBERS = frozenset((int, float))
_NUMPY_NUMBERS = frozenset((np.float64, np.float32, np.int64, np.int32))  # as from `np.sqrt(width)`
_ARITHMETIC = _TENSORS | _NUMBERS | {bool}
_SEQUENCES = frozenset(CONTAINERS)
_BOUNDS = frozenset((int, type(None)))
_SMALL_INDEX = 4


def _flushed_unless_inert(*values: Any) -> None:
    for each in values:
        if not IS_INERT[type(each)]:
            thread.recorder.flush()


def _as_any(operand: Any, claim: int) -> Any:
    """An operator's claim on it becomes that of a call."""
    if type(operand) in DEFERRED:
        operand.claims += ANY - claim
    return operand


def _is_exact_integer(value: Any) -> bool:
    return type(value) is int and value in EXACT_INTEGERS


def _either_way(name: str) -> Spelling | None:
    """The spelling of a binary operator, whichever operand is the tensor."""
    methods = f"__{name}__", f"__{_MIRRORED.get(name, 'r' + name)}__"
    direct, reflected = (SPELLINGS.get(getattr(Tensor, each, None)) for each in methods)  # type: ignore[arg-type]
    if direct is None or reflected is None:
        return None
    return replace(direct, record=lambda a, b: direct(a, b) if type(a) is Value else reflected(b, a))


def binary(name: str, line: Line, left_claim: int, right_claim: int) -> Callable[[Any, Any], Any]:
    function = getattr(operator, f"__{name}__")
    spelling = _either_way(name)
    callee = PatchedCallee(function, spelling, line) if spelling else None
    at_once = fresh_handler(function, name, line)

    def in_general(left: Any, right: Any) -> Any:
        left_kind, right_kind = type(left), type(right)
        if left_kind in _ARITHMETIC and right_kind in _ARITHMETIC:
            if left_kind not in _TENSORS and right_kind not in _TENSORS:
                return function(left, right)
            operands = _as_any(left, left_claim), _as_any(right, right_claim)
            result = record_call(callee, operands, None) if callee else NOT_RECORDED
            return at_once(*operands) if result is NOT_RECORDED else result
        if left_kind in _TENSORS and right_kind in _NUMPY_NUMBERS:
            return (helper if callee else in_general)(left, right.item())
        if right_kind in _TENSORS and left_kind in _NUMPY_NUMBERS:
            return (helper if callee else in_general)(left.item(), right)
        if name == "add" and Bundle in (left_kind, right_kind):
            sides = [each.items if type(each) is Bundle else each for each in (left, right)]
            if all(type(each) is tuple for each in sides):
                first = left.open(left_claim) if left_kind is Bundle else left
                second = right.open(right_claim) if right_kind is Bundle else right
                return bundled(first + second)
        left, right = real(left), real(right)
        _flushed_unless_inert(left, right)
        return function(left, right)

    if callee is None:
        return in_general
    takes_any_number = name in _TAKE_ANY_NUMBER
    shortcuts: Shortcuts = Cache(callee.capacity)

    def with_any_number(tensor: Any, number: float, is_number_first: bool) -> Any:
        """The number travels with the handle, and is no part of the signature."""
        recorder = thread.recorder
        modes = recorder.modes or recorder.read_modes()
        if modes is None or tensor.is_nested:
            return NOT_RECORDED
        own = tensor.shape, tensor.dtype, tensor.device, tensor.layout
        types = (None, own) if is_number_first else (own, None)
        signature = callee.outcomes.get((modes, *types)) or callee.look_up_binary(modes, *types)
        if type(signature) is not Signature or not signature.is_routine:
            return NOT_RECORDED
        handle = recorder.record(signature, (tensor,), number)
        release_all((tensor,), right_claim if is_number_first else left_claim)
        return handle

    def the_long_way(left: Any, right: Any, key: tuple[Any, ...], scalar: float | None) -> Any:
        recorder = thread.recorder
        recorder.forget_new_inputs()
        if scalar is None:
            result = in_general(left, right)
        else:
            is_number_first = type(left) in _NUMBERS
            result = with_any_number(right if is_number_first else left, scalar, is_number_first)
            if result is NOT_RECORDED:
                return in_general(left, right)
        if shortcut := recorder.shortcut_to(result, key):
            shortcuts.put(key, shortcut)
        return result

    def helper(left: Any, right: Any) -> Any:
        """Most of a model's steps come this way, and all its comparisons of numbers."""
        left_kind, right_kind = type(left), type(right)
        operands: tuple[Any, ...]
        if left_kind in _TENSORS:
            recorder = thread.recorder
            if right_kind in _TENSORS:
                scalar, operands = None, (left, right)
                key = recorder.modes, recorder.recording, recorder.key_of(left), recorder.key_of(right)
            elif takes_any_number and (right_kind is float or _is_exact_integer(right)):
                scalar, operands = right, (left,)
                key = recorder.modes, recorder.recording, recorder.key_of(left), None
            else:
                return in_general(left, right)
        elif right_kind not in _TENSORS:
            return function(left, right) if IS_INERT[left_kind] and IS_INERT[right_kind] else in_general(left, right)
        elif takes_any_number and (left_kind is float or _is_exact_integer(left)):
            recorder = thread.recorder
            scalar, operands = left, (right,)
            key = recorder.modes, recorder.recording, None, recorder.key_of(right)
        else:
            return in_general(left, right)

        shortcut = shortcuts.get(key)
        if shortcut is None:
            return the_long_way(left, right, key, scalar)
        handle = recorder.take(shortcut, operands, scalar)
        if left_kind is Handle:
            left.claims -= left_claim
        if right_kind is Handle:
            right.claims -= right_claim
        return handle

    return helper


def unary(name: str, line: Line, claim: int) -> Callable[[Any], Any]:
    function = getattr(operator, f"__{name}__")
    of_tensor = spelled_handler(getattr(Tensor, f"__{name}__"), line)

    def helper(operand: Any) -> Any:
        if type(operand) is Handle or type(operand) in _TENSORS:
            return of_tensor(_as_any(operand, claim))
        return function(guarded(real(operand)))

    return helper


def augmented(name: str, line: Line, claim: int) -> Callable[[Any, Any], Any]:
    """`target += other`. It has an ANY claim on the target, and the given one on the other."""
    function = getattr(operator, f"__i{name}__")
    spelling = SPELLINGS.get(getattr(Tensor, f"__i{name}__", None))  # type: ignore[arg-type]
    callee = PatchedCallee(function, spelling, line) if spelling else None
    out_of_place = binary(name, line, ANY, claim)

    def helper(target: Any, other: Any) -> Any:
        kind = type(target)
        if kind in _NUMBERS or kind is tuple or (kind is Bundle and type(target.items) is tuple):
            return out_of_place(target, other)
        if kind in _TENSORS and callee:
            result = record_call(callee, (target, _as_any(other, claim)), None)
            if result is not NOT_RECORDED:
                return result
        target, other = real(target), real(other)
        if kind in _TENSORS or not (IS_INERT[kind] and IS_INERT[type(other)]):
            thread.recorder.flush()
        return function(target, other)

    return helper


def _is_worth_recording(owner: Any, index: Any) -> bool:
    """An index that moves at each turn of a loop would give a new signature each time."""
    items = index if type(index) is tuple else (index,)
    last = items[-1] if items else None
    is_pending = type(owner) is Handle and owner.tensor is None
    if type(last) is slice and (len(items) == owner.ndim or items[0] is ...) and owner.ndim:
        bounds = last.start, last.stop, last.step
        if all(each is None or type(each) is int for each in bounds) and (last.step or 1) > 0 and not owner.is_nested:
            width = owner.shape[-1]
            if is_regular_slice(range(width)[last], width):
                items = items[:-1]
                if not is_pending:
                    return all(each is ... or each == slice(None) for each in items if not isinstance(each, Tensor))
    if not is_pending:
        return False
    numbers = [n for each in items for n in ((each.start, each.stop) if type(each) is slice else (each,))]
    return all(each is None or each is ... or (type(each) is int and abs(each) < _SMALL_INDEX) for each in numbers)


def subscript(line: Line) -> Callable[[Any, Any], Any]:
    """`owner[index]`, with an ANY claim on the owner."""
    callee = PatchedCallee(operator.getitem, SPELLINGS[Tensor.__getitem__], line)

    at_once = view_handler(operator.getitem)
    shortcuts: Shortcuts = Cache(callee.capacity)

    def of_tensor(owner: Any, index: Any) -> Any:
        recorder = thread.recorder
        key: Any = None
        if type(index) is tuple and len(index) == 2 and index[0] is ... and type(index[1]) is slice:
            start, stop, step = index[1].start, index[1].stop, index[1].step
            if type(start) in _BOUNDS and type(stop) in _BOUNDS and type(step) in _BOUNDS:
                key = recorder.modes, recorder.recording, recorder.key_of(owner), start, stop, step
                if shortcut := shortcuts.get(key):
                    if type(owner) is Handle:
                        owner.claims -= ANY
                    return recorder.take(shortcut, (owner,))
                recorder.forget_new_inputs()

        result = record_call(callee, (owner, index), None) if _is_worth_recording(owner, index) else NOT_RECORDED
        if result is NOT_RECORDED:
            return at_once(owner, index)
        if key and (shortcut := recorder.shortcut_to(result, key)):
            shortcuts.put(key, shortcut)
        return result

    def helper(owner: Any, index: Any) -> Any:
        kind = type(owner)
        if kind in _SEQUENCES:
            return owner[index]
        if kind in _TENSORS:
            return of_tensor(owner, index)
        if kind is not Bundle:
            return owner[index] if IS_INERT[kind] else mappings.item_of(owner, index)
        if type(owner.items) is dict:
            return real(owner)[index]
        picked = owner.items[index]
        for each in picked if type(index) is slice else (picked,):
            if type(each) in DEFERRED:
                each.share(ANY)
        owner.release(ANY)
        return bundled(picked) if type(index) is slice else picked

    return helper


def contains(item: Any, container: Any) -> bool:
    """`item in container`, with an ANY claim on the container."""
    if IS_INERT[type(item)] and IS_INERT[type(container)]:
        return item in (container if has_inert_items(container) else flushed(container))
    if getattr(type(container), "__contains__", None) is Mapping.__contains__:
        return mappings.has_key(container, item)
    return guarded(item) in guarded(real(container))


def guarded(value: Any) -> Any:
    """For a value whose special methods are about to be used."""
    if not IS_INERT[type(value)]:
        thread.recorder.flush()
    return value


def tested(value: Any) -> Any:
    """For a value whose truth is about to be asked."""
    if type(value) is bool or value is None:
        return value
    value = real(value)
    if not HAS_QUIET_TRUTH[type(value)]:
        thread.recorder.flush()
    return value


def flushed(value: Any) -> Any:
    thread.recorder.flush()
    return value


def computed_all(value: Any) -> Any:
    """At the ends of a `with` block, which may be a stream's: this function's own values must not wait."""
    recorder = thread.recorder
    if not is_stopping_recomputation():
        recorder.compute_all()
    recorder.flush()
    return value


class _FlushingOwner(NamedTuple):
    """The index is evaluated after the owner, and may record steps again. So the flush waits for the write itself."""

    owner: Any

    def __setitem__(self, index: Any, value: Any) -> None:
        thread.recorder.flush()
        self.owner[index] = value

    def __delitem__(self, index: Any) -> None:
        thread.recorder.flush()
        del self.owner[index]


def with_item_written(owner: Any) -> Any:
    """For the owner of an item that is about to be set or deleted."""
    return owner if type(owner) in _SEQUENCES else _FlushingOwner(owner)


def _flushing(items: Any) -> Iterator[Any]:
    recorder = thread.recorder
    recorder.flush()
    try:
        for each in items:
            yield each
            recorder.flush()
    except GeneratorExit:  # after a `break`, the generator is about to leave its `with` blocks
        recorder.flush()
        raise


def iterated(items: Any) -> Any:
    """A generator's own code runs at every turn of a loop."""
    if IS_INERT[type(items)]:
        return items
    return _flushing(items) if hasattr(items, "__iter__") else flushed(items)


def unpacked(value: Any) -> Any:
    """For `*value`, and for several targets. Each item comes with an ANY claim."""
    if type(value) is Bundle and type(value.items) is not dict:
        return value.open()
    return value if type(value) in _SEQUENCES else iterated(real(value))


def unpacked_keywords(value: Any) -> Any:
    """The same for `**value`."""
    if type(value) is dict:
        return value
    return value.open() if type(value) is Bundle and type(value.items) is dict else guarded(real(value))


def as_operand(value: Any) -> Any:
    """Weakens the claim on an intermediate result that goes into an operator."""
    if type(value) in DEFERRED:
        value.claims += OPERAND - ANY
    return value
