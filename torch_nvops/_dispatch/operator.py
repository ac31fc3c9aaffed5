"""An activation or a unary operation: its registered forms, and the way from `nv.NAME` to a kernel."""

import inspect
import numbers
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._backends.evaluation import as_tensor
from .._fusion.trace import Proxy, record
from .._internals import is_direct, is_view, is_watched
from .._program.dtypes import NUMBER_KINDS, TENSOR_KINDS, check_dtype, check_tensor, computed_in
from .._program.program import Program, one_step
from .._program.steps import WIDENED_BY_AUTOCAST
from .autograd import needs_of, run_directly, run_into
from .destination import check_cast, check_out, is_writable, overlap
from .library import LIBRARY, Call, define_composite, define_pointwise
from .sharding import load_sharding_rules

Parameter = float | Tensor
_SYMBOLIC = {torch.SymFloat: float, torch.SymInt: int, torch.SymBool: bool}


@lru_cache(maxsize=4096)
def _on_numbers(name: str, dtype: torch.dtype, default: torch.dtype, *types: type) -> Program | None:
    """The program for parameters of these types, if they are Python's own numbers."""
    check_dtype(name, "x", dtype)
    if not all(each in NUMBER_KINDS for each in types):
        return None
    return one_step(name, [TENSOR_KINDS[dtype][1], *(NUMBER_KINDS[each] for each in types)], default)


def checked_number(operation: str, argument: str, value: Any) -> Any:
    """A real number as one of Python's own; a tensor as it is."""
    if isinstance(value, Tensor):
        check_tensor(operation, argument, value)
    elif not isinstance(value, int | float | torch.SymInt | torch.SymFloat) or type(value).__module__ == "numpy":
        if not isinstance(value, numbers.Real):
            raise TypeError(f"{operation}: {argument} must be a real number or a tensor, not {type(value).__name__}")
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return value


class Operator:
    """Registers `NAME` and `NAME_`, each with a `Tensor` overload if there are parameters, and `NAME.out`."""

    def __init__(self, name: str, defaults: dict[str, float | None]) -> None:
        self.name, self.defaults = name, defaults
        self.widens = name in WIDENED_BY_AUTOCAST
        self.gives_bool = name in ("logical_not", "isinf", "isnan")
        scalars = "".join(f", Scalar {p}" + ("" if d is None else f"={d!r}") for p, d in defaults.items())
        self.on_numbers = self._register("", scalars, self._call_on_numbers)
        tensors = "".join(f", Tensor {parameter}" for parameter in defaults)
        self.on_tensors = self._register(".Tensor", tensors, self._call_on_tensors) if defaults else self.on_numbers
        define_composite(f"{name}.out(Tensor x{scalars}, *, Tensor(a!) out) -> Tensor(a!)", self._out_overload)

    def _register(self, overload: str, parameters: str, call_of: Any) -> Any:
        op = define_pointwise(f"{self.name}{overload}(Tensor x{parameters}) -> Tensor", call_of, torch.Tag.pointwise)
        if self.widens:
            torch.library.register_autocast(op, "cuda", torch.float32, lib=LIBRARY)
        if not self.gives_bool:
            define_composite(f"{self.name}_{overload}(Tensor(a!) x{parameters}) -> Tensor(a!)", self._inplace_overload)
        return op

    def _completed(self, parameters: Sequence[Any]) -> tuple[Any, ...]:
        """The dispatcher leaves out trailing arguments that equal their defaults."""
        return *parameters, *list(self.defaults.values())[len(parameters) :]

    def _call_on_numbers(self, x: Tensor, *parameters: Any) -> Call:
        parameters = self._completed(parameters)
        types = [_SYMBOLIC.get(type(parameter), type(parameter)) for parameter in parameters]
        program = _on_numbers(self.name, x.dtype, torch.get_default_dtype(), *types)
        if program is None or x.layout != torch.strided or x.is_nested:
            self._checked(x, parameters)
        assert program is not None
        return program, (x,), parameters

    def _call_on_tensors(self, *tensors: Tensor) -> Call:
        self._checked(tensors[0], tensors[1:])
        kinds = [TENSOR_KINDS[tensor.dtype][tensor.dim() > 0] for tensor in tensors]
        return one_step(self.name, kinds, torch.get_default_dtype()), tensors, ()

    def _inplace_overload(self, x: Tensor, *parameters: Any) -> Tensor:
        return self._write(x, self._completed(parameters), x, inplace=True)

    def _out_overload(self, x: Tensor, *parameters: Any, out: Tensor) -> Tensor:
        return self._write(x, self._completed(parameters), out, inplace=False)

    def _checked(self, x: Tensor, parameters: Sequence[Any]) -> list[Any]:
        check_tensor(self.name, "x", x)
        return [checked_number(self.name, name, value) for name, value in zip(self.defaults, parameters, strict=True)]

    def spelling(self, x: Tensor, *parameters: Any, **named: Any) -> Tensor:
        """`torch.ops.nvops.NAME` inside a fused function."""
        return record(self.name, x, *(self.defaults | dict(zip(self.defaults, parameters, strict=False)) | named).values())

    def call(self, x: Tensor, parameters: tuple[Any, ...], inplace: bool, out: Tensor | None) -> Tensor:
        """The body of `nv.NAME`."""
        if not is_compiling():
            if out is None and not inplace and is_direct((x,)):
                program = _on_numbers(self.name, x.dtype, torch.get_default_dtype(), *map(type, parameters))
                if program and not is_watched() and not (self.widens and torch.is_autocast_enabled("cuda")):
                    return run_directly(program, (x,), parameters)[0]
            if Proxy in map(type, (x, *parameters, out)):
                if out is not None:
                    raise TypeError(f"fuse: cannot fuse {self.name} with out=")
                result = record(self.name, x, *parameters)
                return Proxy.overwrite(x, result, self.name) if inplace else result
        checked = self._checked(x, parameters)
        if inplace and (out is not None or self.gives_bool):
            reason = "the result is bool" if self.gives_bool else "out= is given"
            raise ValueError(f"{self.name}: inplace must be False, since {reason}")
        if inplace or out is not None:
            return self._write(x, checked, x if out is None else out, inplace)
        return self._dispatch(x, checked)

    def _dispatch(self, x: Tensor, parameters: Sequence[Any]) -> Tensor:
        load_sharding_rules([x, *parameters])
        if not any(isinstance(parameter, Tensor) for parameter in parameters):
            return self.on_numbers(x, *parameters)
        return self.on_tensors(x, *[p if isinstance(p, Tensor) else _beside(x, p) for p in parameters])

    def _write(self, x: Tensor, parameters: Sequence[Any], out: Tensor, inplace: bool) -> Tensor:
        tensors = [x, *[parameter for parameter in parameters if isinstance(parameter, Tensor)]]
        if len(tensors) == 1 and not is_compiling() and is_direct(tensors):
            program, _, numbers = self._call_on_numbers(x, *parameters)
            if not inplace:
                check_out(self.name, out, tensors, x.shape, program.dtypes[0])
            # A leaf or a view that needs a gradient goes through copy_, which knows which of those may be written.
            guarded = needs_of(tensors) and (x.is_leaf or is_view(x))
            if program.dtypes[0] == out.dtype and not guarded and is_writable(out) and (out is x or not overlap(x, out)):
                run_into(program, tensors, numbers, out)
                return out
        needs_grad = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        result = self._dispatch(x.clone() if inplace and needs_grad else x, parameters)
        if not inplace:
            check_out(self.name, out, tensors, result.shape, result.dtype)
        check_cast(self.name, "x", result.dtype, out)
        return out.copy_(result)


def _beside(x: Tensor, number: Any) -> Tensor:
    """A number as a tensor that promotes with x as the number would."""
    if x.is_floating_point():
        return as_tensor(number, computed_in(x.dtype) if x.dim() else x.dtype, x.device)
    return as_tensor(number, torch.get_default_dtype() if isinstance(number, float) else torch.int64, x.device)


OPERATORS: dict[str, Operator] = {}
Function = TypeVar("Function", bound=Callable[..., Tensor])


def register(function: Function) -> Function:
    """Make the operator that has this public function's name and parameters."""
    signature = inspect.signature(function).parameters
    parameters = [signature[name] for name in ("alpha", "beta") if name in signature]
    defaults = {each.name: None if each.default is each.empty else each.default for each in parameters}
    OPERATORS[function.__name__] = Operator(function.__name__, defaults)
    function.__module__ = "torch_nvops"  # pickles name the public place
    return function
