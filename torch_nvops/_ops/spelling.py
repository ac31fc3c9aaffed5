"""The table that says how each of torch's functions and Tensor methods is recorded.

A spelling keeps torch's meaning, its argument names and its errors. It takes values, tensors and numbers:

    @spelled("celu", "floats")
    def _celu(input, alpha=1.0):
        return record(celu, input, alpha)

That enters `torch.celu` and `F.celu` in `SPELLINGS`, and also their in-place forms: `torch.celu_`, `F.celu_`, and
`F.celu(x, inplace=True)`. Each raises for an input that is no float.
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

from .._compat import is_torchs_own
from .._ir.dtypes import check_cast, computed_in
from .._ir.keeping import KeepingRule
from .._ir.op import OPS, Op
from .._ir.value import Value, record, refuse

Takes = Literal["any", "numbers", "floats"]  # "numbers" are floats and integers, but not bool
Operand = Value | Tensor | float
Function = TypeVar("Function", bound=Callable[..., Any])
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}  # torch takes these too


def _with_torchs_names(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {_NUMPY_NAMES.get(name, name): each for name, each in kwargs.items()}


@dataclass(frozen=True)
class Spelling:
    name: str
    record: Callable[..., Any]  # gives a value, several, or the very operand where torch returns its input
    writes: bool = False  # it overwrites its first argument, with the value that it gives
    inplace_at: int | None = None  # it does so if its argument `inplace`, which has this position, is true
    aliases: bool = False  # what it gives may share memory with its first argument
    casts: bool = False  # it is an explicit cast, even if it changes nothing

    # How the call runs if it is not fused, where the records of its steps cannot tell
    keeps: KeepingRule | None = None  # for backward. Otherwise its last step's `torch_keeps` says
    is_many_operators: bool = False  # so it gains from fusion even alone
    is_exact: bool = False  # it gives the same bits as when it is fused
    # For a call with indices. It takes the call's arguments, and reads only the shape of the first.
    has_valid_indices: Callable[..., bool] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not kwargs:
            return self.record(*args)
        if kwargs.pop("out", None) is not None:
            refuse(f"{self.name} with out=", "return the result")
        try:
            return self.record(*args, **_with_torchs_names(kwargs))
        except TypeError as error:
            _, _, keyword = str(error).partition("unexpected keyword argument ")
            if keyword:
                refuse(f"{self.name} with the argument {keyword}", "leave it out, or make the call outside")
            raise

    def can_index(self, *args: Any, **kwargs: Any) -> bool:
        return self.has_valid_indices is None or self.has_valid_indices(*args, **_with_torchs_names(kwargs))

    def overwrites(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        if self.inplace_at is None:
            return self.writes
        is_positional = len(args) > self.inplace_at
        return bool(args[self.inplace_at] if is_positional else kwargs.get("inplace"))

    def in_place(self, name: str) -> "Spelling":
        """The form that always overwrites its first argument, as `add_` is of `add`."""

        @functools.wraps(self.record)
        def overwriting(input: Value, *args: Any, **kwargs: Any) -> Value:
            with _without_autocast():
                return stored_in(input, self.record(input, *args, **kwargs), name)

        return replace(self, name=name, record=overwriting, writes=True)

    def with_inplace_flag(self, position: int) -> "Spelling":
        """The form that takes `inplace` at this position, as `F.relu` does."""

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
    if 1 in target.shape:  # in such a dimension, a new tensor might get another stride than the target has
        return record(OPS["retype"], value, target, detail=target.dtype)
    return retyped(value, target.dtype)


def retyped(value: Value, dtype: torch.dtype) -> Value:
    """The value under another dtype, without the rounding of an explicit cast."""
    return value if value.dtype == dtype else record(OPS["retype"], value, detail=dtype)


def _parameter(name: str, default: float | None) -> inspect.Parameter:
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Parameter(name, kind, default=inspect.Parameter.empty if default is None else default)


def plainly(op: Op) -> Callable[..., Value]:
    """Records an operation whose operands are torch's arguments."""
    defaults = {"input": None, **op.parameters}
    signature = inspect.Signature([_parameter(name, default) for name, default in defaults.items()])
    count = len(defaults)

    def spelling(*args: Any, **kwargs: Any) -> Value:
        if kwargs or len(args) != count:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            args = bound.args
        return record(op, *args)

    spelling.__signature__ = signature  # type: ignore[attr-defined]
    return spelling


def _taking(takes: Takes, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, after a check of its input's type."""
    if takes == "any":
        return function

    @functools.wraps(function)
    def checked(input: Value, *args: Any, **kwargs: Any) -> Any:
        is_taken = input.dtype.is_floating_point or (takes == "numbers" and input.dtype != torch.bool)
        if not is_taken:
            raise RuntimeError(f"{name}: torch takes only {takes} here, not {input.dtype}")
        return function(input, *args, **kwargs)

    return checked


_NAMESPACES = {"torch": torch, "special": torch.special, "linalg": torch.linalg, "Tensor": Tensor, "F": F}


def _namespaces(prefix: str) -> list[Any]:
    return [_NAMESPACES[prefix]] if prefix else [*_NAMESPACES.values()]


def _functions_named(name: str) -> list[Callable[..., Any]]:
    """Torch's functions and methods of this name: "sum" is in every namespace, and "Tensor.sum" in one.

    One that a library has put in the place of torch's may mean something else.
    """
    prefix, _, bare_name = name.rpartition(".")
    functions: list[Any] = []
    for namespace in _namespaces(prefix):
        found = getattr(namespace, bare_name, None)
        if inspect.isgetsetdescriptor(found):  # a property, as `Tensor.mT`
            found = found.__get__
        if is_torchs_own(found):
            functions.append(found)
    return functions


def _enter(name: str, spelling: Spelling) -> None:
    prefix, _, bare_name = name.rpartition(".")
    if not any(hasattr(namespace, bare_name) for namespace in _namespaces(prefix)):
        raise TypeError(f"torch has no function or method named {name}")
    for function in _functions_named(name):
        # Only those that are written in Python have a signature, and only those take `inplace`.
        parameters = list(inspect.signature(function).parameters) if inspect.isfunction(function) else []
        has_flag = "inplace" in parameters
        SPELLINGS[function] = spelling.with_inplace_flag(parameters.index("inplace")) if has_flag else spelling
    if not spelling.aliases:
        in_place = spelling.in_place(f"{spelling.name}_")
        SPELLINGS.update(dict.fromkeys(_functions_named(f"{name}_"), in_place))


def spelled(names: str, takes: Takes = "any", **fields: Any) -> Callable[[Function], Function]:
    """Enters a function in the table wherever torch has one of these names, or its in-place form.

    `fields` are the others of its `Spelling`.
    """

    def enter(function: Function) -> Function:
        for name in names.split():
            _, _, bare_name = name.rpartition(".")
            _enter(name, Spelling(bare_name, _taking(takes, bare_name, function), **fields))
        return function

    return enter


def operator(name: str, function: Callable[..., Value]) -> None:
    """A Python operator, with its reflected and augmented forms."""
    plain = Spelling(f"__{name}__", function)
    reflected = Spelling(f"__r{name}__", lambda input, other: function(other, input))
    for spelling in (plain, reflected, plain.in_place(f"__i{name}__")):
        SPELLINGS.update(dict.fromkeys(_functions_named(f"Tensor.{spelling.name}"), spelling))


def check_fits(
    operation: str, input: Value, *numbers: object, dtype: torch.dtype | None = None, cpu_only: bool = False
) -> None:
    """Torch refuses a number that overflows the type that it is converted to: `dtype`, or else the input's.

    `cpu_only` marks an operation whose GPU kernel keeps the number in float32 beside a 16-bit input.
    """
    dtype = dtype or input.dtype
    for number in numbers:
        if not isinstance(number, int | float) or _fits(number, dtype):
            continue
        stays_wide = cpu_only and dtype.is_floating_point and input.device.type != "cpu"
        if not (stays_wide and _fits(number, computed_in(dtype))):
            raise RuntimeError(f"{operation}: {number} cannot be converted to {dtype} without overflow")


def _fits(number: float, dtype: torch.dtype) -> bool:
    if dtype.is_floating_point:
        return abs(number) <= torch.finfo(dtype).max or not math.isfinite(number)
    if dtype == torch.bool:
        return True
    limits = torch.iinfo(dtype)
    wraps = isinstance(number, int) and not dtype.is_signed  # an unsigned type takes small negative integers
    least = -limits.max if wraps else limits.min
    return least <= number <= limits.max
