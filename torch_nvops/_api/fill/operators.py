"""The fills in `torch.ops.nvops`, and the ways from a checked fill to its result.

    _computed    on plain tensors and numbers: one launch
    _dispatch    through the public operator, for a mode, a tracer or the profiler to see
    lowered      from there, in private operators that autograd, vmap and compilers know

An operator has an overload for each kind of parameter, since a schema cannot say "a number or a tensor".
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_exporting

from ..._backends.eager.evaluation import as_tensor
from ..._compat import OpOverload, are_plain, below_autograd, hidden_from_dynamo, is_direct, is_transforming, is_watched
from ..._fuse.proxy import Proxy
from ..._fuse.trace import active_trace
from ..._ir.dtypes import FLOATS, check_tensor
from ..._ir.program import program_of
from ..._ir.value import refuse
from ..._ops import Forwarded
from ..._ops.fills import exact_type
from ..._ops.random import draw_seed
from ..._runtime.autograd import run_dispatched
from ..._runtime.destination import check_target, is_writable
from ..._runtime.library import LIBRARY, define, define_composite
from ..._runtime.lookup import needs_of, plan_for
from ..._runtime.sharding import load_sharding_rules, on_dtensors
from .. import noise  # noqa: F401 (it registers the operators that make noise)
from ..enums import FillOperation, operator_name
from .arguments import LINSPACE, NORMAL, UNIFORM, FillCall, checked
from .steps import record_random, step_of, write_random

_PARAMETERS = {
    "": "Scalar alpha=0, Scalar beta=1",
    ".Tensor": "Tensor alpha, Tensor beta",
    ".steps": "Scalar alpha, Scalar[] beta",
}
_MIXED = {".Tensor_Scalar": "Tensor alpha, Scalar beta=1", ".Scalar_Tensor": "Scalar alpha, Tensor beta"}
_ALL_PARAMETERS = _PARAMETERS | _MIXED
_SOURCE = "SymInt? seed=None, Generator? generator=None"
_PLACE = "ScalarType? dtype=None, Device? device=None"
_RANDOM = torch.Tag.nondeterministic_seeded
_OPERATORS: dict[str, OpOverload] = {}
_HAVE_FLOAT64 = ("cpu", "cuda", "meta")  # any other device gets a copy of the CPU's fill


def _is_direct(fill: FillCall) -> bool:
    """Whether the call may go straight to its kernel."""
    return not is_compiling() and is_direct(fill.tensors())


def _can_be_a_step(fill: FillCall) -> bool:
    has_plain_parameters = are_plain(fill.tensors())
    return has_plain_parameters and fill.device.type in ("cpu", "cuda") and not is_transforming()


def as_step(fill: FillCall) -> Forwarded | None:
    """The call to record, if the fill can join other steps."""
    return step_of(fill) if not is_compiling() and _can_be_a_step(fill) else None


@hidden_from_dynamo
def _computed(fill: FillCall) -> Tensor:
    if fill.device.type not in _HAVE_FLOAT64:
        seed = fill.seed
        if seed is None and fill.name != LINSPACE:
            seed = int(draw_seed(fill.device, fill.generator))
        return _computed(fill._replace(device=torch.device("cpu"), seed=seed)).to(fill.device)
    function, args, _ = step_of(fill)
    return function(*args)


def _as_tensor(value: Any, fill: FillCall) -> Tensor:
    if isinstance(value, tuple):
        return torch.stack([_as_tensor(step, fill) for step in value])
    return value if isinstance(value, Tensor) else as_tensor(value, exact_type(fill.dtype), fill.device)


def _dispatch(name: str, first: Any, fill: FillCall, **place: Any) -> Tensor:
    """Call the overload of the operator `name` that takes the fill's parameters."""
    source = {} if fill.name == LINSPACE else {"seed": fill.seed, "generator": fill.generator}
    if fill.tensors():
        overload = ".Tensor"
        parameters = _as_tensor(fill.alpha, fill), _as_tensor(fill.beta, fill)
    else:
        overload = ".steps" if isinstance(fill.beta, tuple) else ""
        parameters = fill.alpha, fill.beta
    return _OPERATORS[name + overload](first, *parameters, **source, **place)


def create(fill: FillCall) -> Tensor:
    trace = None if is_compiling() else active_trace()
    if trace is not None:
        has_proxy = Proxy in map(type, fill.tensors())
        if has_proxy or (trace.has_plain_arguments and _can_be_a_step(fill)):
            return trace.call_fill(step_of(fill, trace.own))
    if _is_direct(fill) and not is_watched():
        return _computed(fill)
    load_sharding_rules(fill.tensors())
    return _dispatch(fill.name, fill.shape, fill, dtype=fill.dtype, device=fill.device)


def _checked_overwrite(
    operation: str, tensor: Tensor, alpha: Any = 0, beta: Any = 1, seed: Any = None, generator: Any = None
) -> FillCall:
    check_tensor(operation, "tensor", tensor)
    if any(type(each) is Proxy for each in (tensor, alpha, beta)):  # the Dynamo of torch 2.11 cannot trace an `in` here
        refuse(operation, "use nv.fill_uniform or nv.fill_normal, which are steps")
    if tensor.dtype not in FLOATS:
        raise TypeError(f"{operation}: tensor must be a floating-point tensor, not a {tensor.dtype} one")
    check_target(operation, "tensor", tensor.dtype, tensor)
    name = UNIFORM if operation == "uniform_" else NORMAL
    return checked(operation, name, tensor.shape, alpha, beta, seed, generator, tensor.dtype, tensor.device)


def _overwrite(tensor: Tensor, fill: FillCall) -> Tensor:
    if load_sharding_rules((tensor,)):
        return on_dtensors.overwrite(tensor, fill)
    if not is_writable(tensor, *fill.tensors()) or needs_of([tensor, *fill.tensors()]):
        return tensor.copy_(create(fill))
    write_random(fill, tensor)
    return tensor


def overwrite(operation: str, tensor: Tensor, *arguments: Any) -> Tensor:
    """The body of `nv.uniform_` and `nv.normal_`."""
    fill = _checked_overwrite(operation, tensor, *arguments)
    if is_compiling() or is_watched():
        return _dispatch(operation, tensor, fill)
    return _overwrite(tensor, fill)


def _seeded_fill(*args: Any) -> Tensor:
    program, tensors, numbers = program_of([record_random(*args)])
    return plan_for(program, tensors).forward(tensors, numbers)[0]


def _seeded_fill_with_autograd(*args: Any) -> Tensor:
    return run_dispatched(*program_of([record_random(*args)]), _SEEDED_FILL, args)[0]


# `random_like`, in a form that a compiler cannot see into. It would drop the roundings that find a uniform's bounds.
_SEEDED_FILL = define(
    "_seeded_fill(Tensor like, str name, Tensor alpha, Tensor beta, Tensor seed, ScalarType dtype) -> Tensor",
    _seeded_fill,
    meta=lambda like, name, alpha, beta, seed, dtype: like.new_empty(like.shape, dtype=dtype),
    autograd=_seeded_fill_with_autograd,
)


def lowered(fill: FillCall) -> Tensor:
    """The fill in operations that can be differentiated, batched and compiled, with no number baked in."""
    seed = fill.seed
    if seed is not None and not isinstance(seed, Tensor):
        seed = as_tensor(seed, torch.int64, fill.device)
    alpha, beta = _as_tensor(fill.alpha, fill), _as_tensor(fill.beta, fill)
    function, args, _ = step_of(fill._replace(alpha=alpha, beta=beta, seed=seed))
    return function(*args) if fill.name == LINSPACE or is_transforming() else _SEEDED_FILL(*args)


def _given(operation: str, name: str, shape: Any, alpha: Any = 0, beta: Any = 1, **named: Any) -> FillCall:
    """The dispatcher leaves out the arguments that equal their defaults."""
    keywords = [named.get(keyword) for keyword in ("seed", "generator", "dtype", "device")]
    return checked(operation, name, shape, alpha, beta, *keywords)


def _define_factory(schema: str, name: str, *tags: torch.Tag) -> OpOverload:
    def taking_arguments(body: Callable[[FillCall], Tensor]) -> Callable[..., Tensor]:
        return hidden_from_dynamo(lambda *args, **kwargs: body(_given(name, name, *args, **kwargs)))

    def with_autograd(*args: Any, **kwargs: Any) -> Tensor:
        if is_exporting():  # the graph keeps the public operator, which is differentiated when the graph runs
            return below_autograd(op, *args, **kwargs)()
        fill = _given(name, name, *args, **kwargs)
        if load_sharding_rules(fill.tensors()):
            return on_dtensors.create(fill)
        return _computed(fill) if _is_direct(fill) else lowered(fill)

    op = define(schema, taking_arguments(_computed), *tags, autograd=with_autograd, formula=taking_arguments(lowered))
    # A factory may have no tensor among its arguments, so vmap and fake tensors need other hooks than usual.
    LIBRARY.impl(op.name(), taking_arguments(lowered), "FuncTorchVmapMode")
    torch.library.register_fake(op.name(), taking_arguments(FillCall.empty), lib=LIBRARY)
    return op


def _by_enum(shape: Any, op: int, *parameters: Any, **named: Any) -> Tensor:
    return create(_given("fill", operator_name("fill", op, FillOperation), shape, *parameters, **named))


def _by_name(name: str, *args: Any, **named: Any) -> Tensor:
    return create(_given(name, name, *args, **named))


def _in_place(operation: str, tensor: Tensor, *parameters: Any, **named: Any) -> Tensor:
    return _overwrite(tensor, _checked_overwrite(operation, tensor, *parameters, **named))


def _define_named(name: str, overload: str, keywords: str, *tags: torch.Tag) -> None:
    schema = f"{name}{overload}(SymInt[] shape, {_ALL_PARAMETERS[overload]}, *, {keywords}) -> Tensor"
    if overload in _MIXED:  # the number becomes a tensor too
        define_composite(schema, partial(_by_name, name), *tags)
    else:
        _OPERATORS[name + overload] = _define_factory(schema, name, *tags)


def _define_overload(overload: str) -> None:
    """Of every fill that has it."""
    parameters = _ALL_PARAMETERS[overload]
    schema = f"fill{overload}(SymInt[] shape, int op, {parameters}, *, {_SOURCE}, {_PLACE}) -> Tensor"
    define_composite(schema, _by_enum, _RANDOM)
    _define_named(LINSPACE, overload, _PLACE)
    if overload == ".steps":
        return
    for name, in_place in ((UNIFORM, "uniform_"), (NORMAL, "normal_")):
        _define_named(name, overload, f"{_SOURCE}, {_PLACE}", _RANDOM)
        schema = f"{in_place}{overload}(Tensor(a!) tensor, {parameters}, *, {_SOURCE}) -> Tensor(a!)"
        _OPERATORS[in_place + overload] = define_composite(schema, partial(_in_place, in_place), _RANDOM)


for _overload in _ALL_PARAMETERS:
    _define_overload(_overload)
