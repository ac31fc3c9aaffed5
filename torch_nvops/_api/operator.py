"""An activation or a unary operation: its registered forms, and the way from `nv.NAME` to a kernel."""

import inspect
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import handle_torch_function

from .._compat import PLAIN_TYPES, OpOverload, is_direct, is_stand_in, is_transforming, is_view, is_watched
from .._fuse.trace import Proxy, record
from .._ir.dtypes import NUMBER_KINDS, TENSOR_KINDS, check_dtype, check_tensor
from .._ir.program import Program, one_step
from .._ir.steps import WIDENED_BY_AUTOCAST
from .._runtime.autograd import run_directly, run_into
from .._runtime.destination import check_in_place, check_out, is_writable, overlap
from .._runtime.library import LIBRARY, Call, define_composite, define_pointwise
from .._runtime.plan import direct_plan, needs_of, plan_for
from .parameters import SYMBOLIC, check_joins, checked_number, dispatch, tensors_among
from .parameters import Parameter as Parameter


@lru_cache(maxsize=4096)
def _on_numbers(name: str, dtype: torch.dtype, default: torch.dtype, *types: type) -> Program | None:
    """The program for parameters of these types, if they are Python's own numbers."""
    check_dtype(name, "x", dtype)
    if not all(each in NUMBER_KINDS for each in types):
        return None
    return one_step(name, [TENSOR_KINDS[dtype][1], *(NUMBER_KINDS[each] for each in types)], default)


class Operator:
    """Registers `NAME` and `NAME_`, each with a `Tensor` overload if there are parameters, and `NAME.out`."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        """The public `function` gives the name, and the parameters with their defaults."""
        self.function, self.name = function, function.__name__
        parameters = [p for p in inspect.signature(function).parameters.values() if p.name in ("alpha", "beta")]
        self.defaults = {p.name: None if p.default is p.empty else p.default for p in parameters}
        self._default_values = tuple(self.defaults.values())
        self.widens = self.name in WIDENED_BY_AUTOCAST
        self.gives_bool = self.name in ("logical_not", "isinf", "isnan")

        scalars = "".join(f", Scalar {p}" + ("" if d is None else f"={d!r}") for p, d in self.defaults.items())
        tensors = "".join(f", Tensor {parameter}" for parameter in self.defaults)
        self._in_place: list[OpOverload] = []
        self.on_numbers = self._register("", scalars, self._call_on_numbers)
        self.on_tensors = self._register(".Tensor", tensors, self._call_on_tensors) if tensors else self.on_numbers
        schema = f"{self.name}.out(Tensor x{scalars}, *, Tensor(a!) out) -> Tensor(a!)"
        self._into_out = define_composite(schema, self._out_overload)

    def _register(self, overload: str, parameters: str, call_of: Any) -> OpOverload:
        op = define_pointwise(f"{self.name}{overload}(Tensor x{parameters}) -> Tensor", call_of, torch.Tag.pointwise)
        if self.widens:
            torch.library.register_autocast(op, "cuda", torch.float32, lib=LIBRARY)
        if not self.gives_bool:
            schema = f"{self.name}_{overload}(Tensor(a!) x{parameters}) -> Tensor(a!)"
            self._in_place.append(define_composite(schema, self._inplace_overload))
        return op

    def _completed(self, parameters: tuple[Any, ...]) -> tuple[Any, ...]:
        """The dispatcher leaves out trailing arguments that equal their defaults."""
        return parameters + self._default_values[len(parameters) :]

    def _call_on_numbers(self, x: Tensor, *parameters: Any) -> Call:
        parameters = self._completed(parameters)
        program = _on_numbers(self.name, x.dtype, torch.get_default_dtype(), *map(type, parameters))
        if program is None or x.layout is not torch.strided or x.is_nested:
            self._checked(x, parameters)
            types = [SYMBOLIC.get(type(parameter), type(parameter)) for parameter in parameters]
            program = _on_numbers(self.name, x.dtype, torch.get_default_dtype(), *types)
        assert program is not None
        return program, (x,), parameters

    def _call_on_tensors(self, *tensors: Tensor) -> Call:
        self._checked(tensors[0], tensors[1:])
        for position, name in enumerate(self.defaults, 1):
            check_joins(self.name, name, tensors[position], tensors[:position])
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
        given = dict(zip(self.defaults, parameters, strict=False)) | named
        return record(self.name, x, *(self.defaults | given).values())

    def call(self, x: Tensor, parameters: tuple[Any, ...], inplace: bool, out: Tensor | None) -> Tensor:
        """The body of `nv.NAME`."""
        if not is_compiling():
            if type(x) in PLAIN_TYPES and out is None and not inplace and not is_watched():
                program = _on_numbers(self.name, x.dtype, torch.get_default_dtype(), *map(type, parameters))
                is_widened = self.widens and torch.is_autocast_enabled("cuda")
                is_dense = x.layout is torch.strided and not x.is_nested
                if program and is_dense and not is_widened and (plan := direct_plan(program, (x,))):
                    return run_directly(plan, (x,), parameters)[0]
            if type(x) is Proxy or Proxy in map(type, (*parameters, out)):
                if out is not None:
                    raise TypeError(f"fuse: cannot fuse {self.name} with out=")
                result = record(self.name, x, *parameters)
                return Proxy.overwrite(x, result, self.name) if inplace else result
            if is_stand_in(x):
                named = dict(zip(self.defaults, parameters, strict=True))
                return handle_torch_function(self.function, (x,), x, **named, inplace=inplace, out=out)
        checked = self._checked(x, parameters)
        if not inplace and out is None:
            return dispatch(self.on_numbers, self.on_tensors, x, checked)
        if inplace and (out is not None or self.gives_bool):
            reason = "the result is bool" if self.gives_bool else "out= is given"
            raise ValueError(f"{self.name}: inplace must be False, since {reason}")
        if out is None:
            if is_compiling() or is_watched() or not is_direct((x,)):
                return dispatch(self._in_place[0], self._in_place[-1], x, checked)
            return self._write(x, checked, x, inplace=True)
        check_tensor(self.name, "out", out)
        if not is_compiling() and is_watched() and not tensors_among(checked):
            return self._into_out(x, *checked, out=out)
        return self._write(x, checked, out, inplace=False)

    def _write(self, x: Tensor, parameters: Sequence[Any], out: Tensor, inplace: bool) -> Tensor:
        tensors = [x, *tensors_among(parameters)]
        is_read_again = inplace  # x, by backward, after it has been overwritten
        if len(tensors) == 1 and not is_compiling() and is_direct(tensors):
            program, _, numbers = self._call_on_numbers(x, *parameters)
            if not inplace:
                check_out(self.name, out, tensors, x.shape, program.dtypes[0])
            needs = needs_of(tensors)
            # A leaf or a view that needs a gradient goes through copy_, which knows which of those may be written.
            guarded = needs and (x.is_leaf or is_view(x))
            fits = program.dtypes[0] == out.dtype and is_writable(out) and (out is x or not overlap(x, out))
            if fits and not guarded:
                run_into(program, tensors, numbers, out)
                return out
            gradient = plan_for(program, tensors, needs).gradient
            is_read_again = bool(gradient and gradient.kept)
        elif not is_transforming():  # under vmap, a tensor does not tell that it needs a gradient
            is_read_again = inplace and needs_of(tensors) is not None
        result = dispatch(self.on_numbers, self.on_tensors, x.clone() if is_read_again else x, parameters)
        if inplace:
            check_in_place(self.name, x, result)
        else:
            check_out(self.name, out, tensors, result.shape, result.dtype)
        return out.copy_(result)


OPERATORS: dict[str, Operator] = {}
Function = TypeVar("Function", bound=Callable[..., Tensor])


def register(function: Function) -> Function:
    """Make the operator that has this public function's name and parameters."""
    OPERATORS[function.__name__] = Operator(function)
    return function
