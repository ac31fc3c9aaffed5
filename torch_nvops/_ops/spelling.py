"""The table that says how each of torch's functions and Tensor methods is recorded.

A spelling keeps torch's meaning, its argument names and its errors. It takes values, tensors and numbers.
"""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from .._ir.dtypes import check_cast, computed_in
from .._ir.op import OPS, Op
from .._ir.value import Value, record, refuse

Takes = Literal["any", "numbers", "floats"]  # "numbers" are floats and integers, but not bool
Function = TypeVar("Function", bound=Callable[..., Any])
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}  # torch takes these too


@dataclass(frozen=True)
class Spelling:
    name: str
    record: Callable[..., Any]  # gives a value, several, or the very operand where torch returns its input
    writes: bool = False  # it overwrites its first argument, with the value that it gives
    inplace_at: int | None = None  # it does so if its argument `inplace`, which has this position, is true
    aliases: bool = False  # what it gives may share memory with its first argument
    casts: bool = False  # it is an explicit cast, even if it changes nothing

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not kwargs:
            return self.record(*args)
        if kwargs.pop("out", None) is not None:
            refuse(f"{self.name} with out=", "return the result")
        if "axis" in kwargs or "keepdims" in kwargs:
            kwargs = {_NUMPY_NAMES.get(name, name): each for name, each in kwargs.items()}
        try:
            return self.record(*args, **kwargs)
        except TypeError as error:
            if keyword := str(error).partition("unexpected keyword argument ")[2]:
                refuse(f"{self.name} with the argument {keyword}", "leave it out, or make the call outside")
            raise

    def overwrites(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        if self.inplace_at is None:
            return self.writes
        return bool(args[self.inplace_at] if len(args) > self.inplace_at else kwargs.get("inplace"))

    def in_place(self, name: str) -> "Spelling":
        @functools.wraps(self.record)
        def overwriting(input: Value, *args: Any, **kwargs: Any) -> Value:
            with _without_autocast():
                return stored_in(input, self.record(input, *args, **kwargs), name)

        return Spelling(name, overwriting, writes=True)

    def with_inplace_flag(self, position: int) -> "Spelling":
        @functools.wraps(self.record)
        def flagged(*args: Any, inplace: bool = False, **kwargs: Any) -> Value:
            result = self.record(*args[:position], **kwargs)
            return stored_in(args[0], result, self.name) if inplace or any(args[position:]) else result

        return replace(self, record=flagged, inplace_at=position)


SPELLINGS: dict[Callable[..., Any], Spelling] = {}


class Forwarded(NamedTuple):
    """A call of a function that is in `SPELLINGS`, and that also runs as it is on tensors."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


# Public functions that only choose another, as `nv.unary(x, "kLOG")` chooses `nv.log(x)`. Each entry takes the
# function's arguments, and is called at every call. It gives None for a call that cannot be recorded.
FORWARDED: dict[Callable[..., Any], Callable[..., Forwarded | None]] = {}


@contextlib.contextmanager
def _without_autocast() -> Iterator[None]:
    """Autocast leaves in-place operations alone."""
    devices = [device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]
    for device in devices:
        torch.set_autocast_enabled(device, False)
    try:
        yield
    finally:
        for device in devices:
            torch.set_autocast_enabled(device, True)


def stored_in(target: Value, value: Value, operation: str) -> Value:
    """`value`, as an in-place operation leaves it in `target`."""
    if value.shape != target.shape:
        raise RuntimeError(f"{operation}: the result has shape {tuple(value.shape)}, not {tuple(target.shape)}")
    check_cast(operation, "its first operand", value.dtype, target.dtype)
    return retyped(value, target.dtype)


def retyped(value: Value, dtype: torch.dtype) -> Value:
    """The value under another dtype, without the rounding of an explicit cast."""
    return value if value.dtype == dtype else record(OPS["retype"], value, detail=dtype)


def plainly(op: Op) -> Callable[..., Value]:
    """Records an operation whose operands are torch's arguments."""
    kind = inspect.Parameter
    parameters = {"input": None, **op.parameters}
    signature = inspect.Signature(
        [
            kind(name, kind.POSITIONAL_OR_KEYWORD, default=kind.empty if d is None else d)
            for name, d in parameters.items()
        ]
    )
    count = len(parameters)

    def spelling(*args: Any, **kwargs: Any) -> Value:
        if kwargs or len(args) != count:
            (bound := signature.bind(*args, **kwargs)).apply_defaults()
            args = bound.args
        return record(op, *args)

    spelling.__signature__ = signature  # type: ignore[attr-defined]
    return spelling


def _taking(takes: Takes, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def checked(input: Value, *args: Any, **kwargs: Any) -> Any:
        if not input.dtype.is_floating_point and (takes == "floats" or input.dtype == torch.bool):
            raise RuntimeError(f"{name}: torch takes only {takes} here, not {input.dtype}")
        return function(input, *args, **kwargs)

    return function if takes == "any" else checked


def _places(name: str) -> list[Callable[..., Any]]:
    """Torch's functions and methods of this name. With a dot in it, only the one."""
    namespaces = {"torch": torch, "special": torch.special, "linalg": torch.linalg, "Tensor": Tensor, "F": F}
    within, _, name = name.rpartition(".")
    found = (getattr(namespace, name, None) for key, namespace in namespaces.items() if within in ("", key))
    functions = [each.__get__ if inspect.isgetsetdescriptor(each) else each for each in found]
    return [each for each in functions if callable(each) and not isinstance(each, type)]


def spelled(names: str, takes: Takes = "any", **flags: bool) -> Callable[[Function], Function]:
    """Enters a function in the table wherever torch has one of these names, or its in-place form."""

    def enter(function: Function) -> Function:
        for name in names.split():
            bare = name.rpartition(".")[2]
            spelling = Spelling(bare, _taking(takes, bare, function), **flags)  # type: ignore[arg-type]
            if not (places := _places(name)):
                raise TypeError(f"torch has no function or method named {name}")
            for place in places:
                own = inspect.signature(place).parameters if inspect.isfunction(place) else {}
                SPELLINGS[place] = spelling.with_inplace_flag([*own].index("inplace")) if "inplace" in own else spelling
            if not spelling.aliases:
                SPELLINGS.update(dict.fromkeys(_places(f"{name}_"), spelling.in_place(f"{bare}_")))
        return function

    return enter


def operator(name: str, function: Callable[..., Value]) -> None:
    """A Python operator, with its reflected and augmented forms."""
    plain = Spelling(f"__{name}__", function)
    reflected = Spelling(f"__r{name}__", lambda input, other: function(other, input))
    for spelling in (plain, reflected, plain.in_place(f"__i{name}__")):
        SPELLINGS.update(dict.fromkeys(_places(f"Tensor.{spelling.name}"), spelling))


def check_fits(
    operation: str, input: Value, *numbers: Any, dtype: torch.dtype | None = None, cpu_only: bool = False
) -> None:
    """Torch refuses a number that overflows the type that it is converted to. On a GPU that is often float32."""
    dtype = dtype or input.dtype
    for number in numbers:
        if not isinstance(number, int | float) or _fits(number, dtype):
            continue
        if not (
            cpu_only and input.device.type != "cpu" and dtype.is_floating_point and _fits(number, computed_in(dtype))
        ):
            raise RuntimeError(f"{operation}: {number} cannot be converted to {dtype} without overflow")


def _fits(number: float, dtype: torch.dtype) -> bool:
    if dtype.is_floating_point:
        return abs(number) <= 65504 or abs(number) <= torch.finfo(dtype).max or not math.isfinite(number)
    if dtype == torch.bool:
        return True
    limits = torch.iinfo(dtype)
    wraps = isinstance(number, int) and not limits.min  # an unsigned type takes small negative integers
    return (-limits.max if wraps else limits.min) <= number <= limits.max
