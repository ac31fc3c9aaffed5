"""The public form of an activation or a unary operation: its operators, and its function in `nv`.

`public(elu)` gives `nv.elu(x, alpha=1.0, *, inplace=False, out=None)`, and registers:

    nvops::elu(Tensor x, Scalar alpha=1.0)          nvops::elu_(Tensor(a!) x, Scalar alpha=1.0)
    nvops::elu.Tensor(Tensor x, Tensor alpha)       nvops::elu_.Tensor(Tensor(a!) x, Tensor alpha)
    nvops::elu.out(Tensor x, Scalar alpha=1.0, *, Tensor(a!) out)

The two on the left run a program of one step. The others write that program's result, directly where they can.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import handle_torch_function

from .._backends.eager.evaluation import as_tensor
from .._compat import PLAIN_TYPES, OpOverload, is_direct, is_stand_in, is_transforming, is_view, is_watched
from .._fuse.proxy import Proxy, spell
from .._ir.derivatives import gradient_of
from .._ir.dtypes import NUMBER_TYPES, TENSOR_TYPES, check_dtype, check_tensor
from .._ir.keeping import Kept, UnfusedCall
from .._ir.lowering import lower
from .._ir.op import Op, boolean, promoted
from .._ir.program import Program, one_step
from .._ir.value import Value, record
from .._ops import SPELLINGS, Spelling
from .._runtime.autograd import run_directly, run_into
from .._runtime.derived import PUBLIC
from .._runtime.destination import check_in_place, check_out, is_writable
from .._runtime.library import LIBRARY, define_composite
from .._runtime.lookup import direct_plan, needs_of, plan_for
from .._runtime.operators import Call, define_program
from .parameters import SYMBOLIC, check_joins, checked_number, dispatch, tensors_among
from .parameters import Parameter as Parameter


def _number_type(parameter: Any) -> type:
    """Its type, unless it is an int that a kernel cannot take."""
    return object if type(parameter) is int and parameter.bit_length() > 63 else type(parameter)


def _read_if_free(parameter: Tensor) -> Tensor | float:
    """Its one value, if reading that waits for no device."""
    is_at_hand = type(parameter) in PLAIN_TYPES and parameter.is_cpu and not is_transforming()
    return parameter.item() if is_at_hand and parameter.dim() == 0 else parameter


@lru_cache(maxsize=4096)
def _program_for(op: Op, dtype: torch.dtype, default: torch.dtype, *kinds: type) -> Program | None:
    """The program for parameters of these types, if they are Python's own numbers."""
    check_dtype(op.name, "x", dtype)
    if not all(each in NUMBER_TYPES for each in kinds):
        return None
    return one_step(op, [TENSOR_TYPES[dtype][1], *(NUMBER_TYPES[each] for each in kinds)], default)


def _scalar_schema(name: str, default: float | None) -> str:
    return f", Scalar {name}" if default is None else f", Scalar {name}={default!r}"


class Operator:
    """All the public forms of one operation."""

    def __init__(self, op: Op, by_name_only: bool) -> None:
        if not (op.onnx or op.definition):
            raise TypeError(f"{op.name}: the operation's record lacks onnx, which a public operator needs")
        self.op = op
        self.name = op.name
        self.defaults = dict(op.parameters)  # None for a parameter that must be given
        self._default_values = tuple(self.defaults.values())
        self.gives_bool = op.types is boolean
        self.function = _public_function(self, by_name_only)
        PUBLIC[op] = self._as_formula

        scalars = "".join(_scalar_schema(name, default) for name, default in self.defaults.items())
        tensors = "".join(f", Tensor {name}" for name in self.defaults)
        self._in_place: list[OpOverload] = []  # on numbers, then on tensors if there are parameters
        self.on_numbers = self._register("", scalars, self._call_on_numbers)
        self.on_tensors = self._register(".Tensor", tensors, self._call_on_tensors) if tensors else self.on_numbers
        schema = f"{self.name}.out(Tensor x{scalars}, *, Tensor(a!) out) -> Tensor(a!)"
        self._into_out = define_composite(schema, self._out_overload)

        # The spellings come last, since a new overload changes the hash of its packet, which is a key of theirs.
        plain = Spelling(self.name, self._record, keeps=self._kept)
        self.spelling = SPELLINGS[self.function] = plain.with_inplace_flag(1 + len(self.defaults))
        spell_operator(self.on_numbers, plain)
        spell_operator(self.on_tensors, plain)
        for overload in self._in_place:
            spell_operator(overload, plain.in_place(f"{self.name}_"))

    def _register(self, overload: str, parameters: str, call_of: Callable[..., Call]) -> OpOverload:
        """Registers an overload and its in-place form, and gives the first."""
        op = define_program(f"{self.name}{overload}(Tensor x{parameters}) -> Tensor", call_of, torch.Tag.pointwise)
        for device in self.op.widened_on:
            torch.library.register_autocast(op, device, torch.float32, lib=LIBRARY)
        if not self.gives_bool:
            schema = f"{self.name}_{overload}(Tensor(a!) x{parameters}) -> Tensor(a!)"
            self._in_place.append(define_composite(schema, self._inplace_overload))
        return op

    def bound(self, given: tuple[Any, ...], named: dict[str, Any], by_name_only: bool = False) -> tuple[Any, ...]:
        """All the parameters, in order. It raises as Python would."""
        most = 0 if by_name_only else len(self.defaults)
        if len(given) > most:
            raise TypeError(f"{self.name}() takes {most + 1} positional arguments but {len(given) + 1} were given")
        rest = [*self.defaults][len(given) :]
        for name in named:
            if name not in rest:
                problem = "multiple values for" if name in self.defaults else "an unexpected keyword"
                raise TypeError(f"{self.name}() got {problem} argument {name!r}")
        for name in rest:
            if name not in named and self.defaults[name] is None:
                raise TypeError(f"{self.name}() missing the argument {name!r}")
            given += (named[name] if name in named else self.defaults[name],)  # `get` would make compile trace both
        return given

    # As a step of a fused function, or of a derivative

    def _record(self, x: Value, *parameters: Any, **named: Any) -> Value:
        parameters = self.bound(parameters, named)
        result = record(self.op, x, *parameters)
        if self.op.check:
            self.op.check(result.dtype, *parameters)
        return result

    def _kept(self, call: UnfusedCall) -> Kept:
        """What the operator keeps where it runs alone, which is not what torch's does."""
        types = [TENSOR_TYPES[torch.float32][1], *[NUMBER_TYPES[float]] * len(self.defaults)]
        program = one_step(self.op, types, torch.float32)
        least = gradient_of(lower(program, [()]), program.dtypes, (True,), (), True)
        if least.has_bits:  # the CPU keeps more
            return Kept(hidden_bytes=call.result.elements // 8)
        return Kept([0] if least.saved else [])

    def _as_formula(self, x: Tensor, *parameters: Parameter) -> Tensor:
        """The public operator, for an exported derivative, which may hold no other."""
        if not tensors_among(parameters):
            return self.on_numbers(x, *parameters)
        tensors = [each if isinstance(each, Tensor) else as_tensor(each, x.dtype, x.device) for each in parameters]
        return self.on_tensors(x, *tensors)

    # As an operator

    def _completed(self, parameters: tuple[Any, ...]) -> tuple[Any, ...]:
        """The dispatcher leaves out trailing arguments that equal their defaults."""
        return parameters + self._default_values[len(parameters) :]

    def _call_on_numbers(self, x: Tensor, *parameters: Any) -> Call:
        parameters = self._completed(parameters)
        program = _program_for(self.op, x.dtype, torch.get_default_dtype(), *map(type, parameters))
        if program is None or x.layout is not torch.strided or x.is_nested:
            self._checked(x, parameters)  # it raises, unless a parameter is only symbolic
            kinds = [SYMBOLIC.get(type(parameter), type(parameter)) for parameter in parameters]
            program = _program_for(self.op, x.dtype, torch.get_default_dtype(), *kinds)
        assert program is not None
        if self.op.check:
            self.op.check(program.dtypes[0], *parameters)
        return program, (x,), parameters

    def _call_on_tensors(self, *tensors: Tensor) -> Call:
        self._checked(tensors[0], tensors[1:])
        for position, name in enumerate(self.defaults, 1):
            check_joins(self.name, name, tensors[position], tensors[:position])
        types = [TENSOR_TYPES[tensor.dtype][tensor.dim() > 0] for tensor in tensors]
        program = one_step(self.op, types, torch.get_default_dtype())
        if self.op.check and not program.dtypes[0].is_floating_point:
            self.op.check(program.dtypes[0], *map(_read_if_free, tensors[1:]))
        return program, tensors, ()

    def _inplace_overload(self, x: Tensor, *parameters: Any) -> Tensor:
        return self._write_in_place(x, self._completed(parameters))

    def _out_overload(self, x: Tensor, *parameters: Any, out: Tensor) -> Tensor:
        return self._write_out(x, self._completed(parameters), out)

    # As a function

    def _checked(self, x: Tensor, parameters: Sequence[Any]) -> list[Any]:
        check_tensor(self.name, "x", x)
        as_integer = self.op.types is promoted and not x.is_floating_point()
        named = zip(self.defaults, parameters, strict=True)
        return [checked_number(self.name, name, value, as_integer) for name, value in named]

    def call(self, x: Tensor, parameters: tuple[Any, ...], inplace: bool, out: Tensor | None) -> Tensor:
        """The body of `nv.NAME`."""
        if not is_compiling():
            # The usual call goes straight to its plan. This is written out, since each call of a helper would show.
            if type(x) in PLAIN_TYPES and out is None and not inplace and not is_watched():
                program = _program_for(self.op, x.dtype, torch.get_default_dtype(), *map(_number_type, parameters))
                is_widened = self.op.widened_on and any(map(torch.is_autocast_enabled, self.op.widened_on))
                is_dense = x.layout is torch.strided and not x.is_nested
                plan = direct_plan(program, (x,)) if program and is_dense and not is_widened else None
                if program and plan:
                    if self.op.check:
                        self.op.check(program.dtypes[0], *parameters)
                    return run_directly(plan, (x,), parameters)[0]
            if type(x) is Proxy or Proxy in map(type, (*parameters, out)):
                flags = {"inplace": inplace, "out": out} if inplace or out is not None else {}
                return spell(self.function, (x, *parameters), flags)
            if is_stand_in(x):
                named = dict(zip(self.defaults, parameters, strict=True))
                return handle_torch_function(self.function, (x,), x, **named, inplace=inplace, out=out)

        checked = self._checked(x, parameters)
        if inplace:
            if out is not None or self.gives_bool:
                reason = "the result is bool" if self.gives_bool else "out= is given"
                raise ValueError(f"{self.name}: inplace must be False, since {reason}")
            if is_compiling() or is_watched() or not is_direct((x,)):
                return dispatch(self._in_place[0], self._in_place[-1], x, checked)
            return self._write_in_place(x, checked)
        if out is None:
            return dispatch(self.on_numbers, self.on_tensors, x, checked)
        check_tensor(self.name, "out", out)
        if not is_compiling() and is_watched() and not tensors_among(checked):
            return self._into_out(x, *checked, out=out)
        return self._write_out(x, checked, out)

    # Into the caller's tensor. A kernel writes it where it may. Otherwise `copy_` does, which knows torch's rules.

    def _write_in_place(self, x: Tensor, parameters: Sequence[Parameter]) -> Tensor:
        tensors = [x, *tensors_among(parameters)]
        if _is_lone_and_direct(tensors):
            program, _, numbers = self._call_on_numbers(x, *parameters)
            needs = needs_of(tensors)
            may_be_forbidden = needs and (x.is_leaf or is_view(x))
            if program.dtypes[0] == x.dtype and is_writable(x) and not may_be_forbidden:
                run_into(program, tensors, numbers, x)
                return x
            gradient = plan_for(program, tensors, needs).gradient
            backward_reads_x = bool(gradient and 0 in gradient.saved)
        else:  # under vmap, a tensor does not tell that it needs a gradient
            backward_reads_x = is_transforming() or needs_of(tensors) is not None
        result = dispatch(self.on_numbers, self.on_tensors, x.clone() if backward_reads_x else x, parameters)
        check_in_place(self.name, x, result)
        return x.copy_(result)

    def _write_out(self, x: Tensor, parameters: Sequence[Parameter], out: Tensor) -> Tensor:
        tensors = [x, *tensors_among(parameters)]
        if _is_lone_and_direct(tensors):
            program, _, numbers = self._call_on_numbers(x, *parameters)
            check_out(self.name, out, tensors, x.shape, program.dtypes[0])
            other_reads = () if out is x else (x,)
            if program.dtypes[0] == out.dtype and is_writable(out, *other_reads):
                run_into(program, tensors, numbers, out)
                return out
        result = dispatch(self.on_numbers, self.on_tensors, x, parameters)
        check_out(self.name, out, tensors, result.shape, result.dtype)
        return out.copy_(result)


def _is_lone_and_direct(tensors: Sequence[Tensor]) -> bool:
    """Whether every parameter is a number, and nothing has to see the call."""
    return len(tensors) == 1 and not is_compiling() and is_direct(tensors)


def _signature(operator: Operator, function: Callable[..., Tensor], by_name_only: bool) -> inspect.Signature:
    """The function's, with the operation's own parameters in the place of `*parameters` and `**named`."""
    signature = inspect.signature(function)
    x, inplace, out = (signature.parameters[name] for name in ("x", "inplace", "out"))
    kind = inspect.Parameter.KEYWORD_ONLY if by_name_only else inspect.Parameter.POSITIONAL_OR_KEYWORD
    own = []
    for name, default in operator.defaults.items():
        shown = inspect.Parameter.empty if default is None else default
        own.append(inspect.Parameter(name, kind, default=shown, annotation=Parameter))
    return signature.replace(parameters=[x, *own, inplace, out])


def _public_function(operator: Operator, by_name_only: bool) -> Callable[..., Tensor]:
    complete = -1 if by_name_only else len(operator.defaults)  # so many positional parameters need no binding
    defaults = tuple(operator.defaults.values())
    has_defaults = None not in defaults

    def function(x: Tensor, *parameters: Any, inplace: bool = False, out: Tensor | None = None, **named: Any) -> Tensor:
        if has_defaults and not parameters and not named:
            parameters = defaults
        elif named or len(parameters) != complete:
            parameters = operator.bound(parameters, named, by_name_only)
        return operator.call(x, parameters, inplace, out)

    # torch.compile counts its recompilations by code object, so each function gets its own.
    function.__code__ = function.__code__.replace(co_name=operator.name, co_qualname=operator.name)
    function.__name__ = function.__qualname__ = operator.name
    function.__doc__ = operator.op.doc
    function.__signature__ = _signature(operator, function, by_name_only)  # type: ignore[attr-defined]
    return function


OPERATORS: dict[str, Operator] = {}


def spell_operator(overload: OpOverload, spelling: Spelling) -> None:
    """Lets a fused function call it, as `torch.ops.nvops.NAME` and as `NAME.OVERLOAD`."""
    SPELLINGS[overload] = SPELLINGS[overload.overloadpacket] = spelling


def public(op: Op, *, by_name_only: bool = False) -> Callable[..., Tensor]:
    """Registers the operation in `torch.ops.nvops`, and gives `NAME(x, <parameters>, *, inplace=False, out=None)`."""
    OPERATORS[op.name] = Operator(op, by_name_only)
    return OPERATORS[op.name].function
