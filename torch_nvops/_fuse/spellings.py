"""How torch's functions and Tensor methods are recorded. Each keeps torch's meaning, and its argument names."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._api.activations import activation
from .._api.dropout import dropout
from .._api.operator import OPERATORS
from .._api.unary import unary
from .._ir.dtypes import HALVES, check_dtype
from .trace import SPELLINGS, Proxy, binary, is_autocast, record, refuse, reshaped

Spelling = Callable[..., Any]
_SELU = tuple(OPERATORS["selu"].defaults.values())
_PRODUCT_EXPONENTS = range(-4, 9)  # past these, the rounding errors of the products exceed pow's
_ROOTS = {0.5: "sqrt", -0.5: "rsqrt"}
# Before torch 2.14, x got all of the gradient at a bound. Now it gets none, or half if the bound is a tensor.
_CLAMP_SHARES = (0, 0.5) if torch.__version__ >= "2.14.0a0" else (1, 1)


def _in_place(spelling: Spelling, name: str) -> Spelling:
    return lambda input, *args, **kwargs: Proxy.overwrite(input, spelling(input, *args, **kwargs), name)


def _install(name: str, spelling: Spelling, namespaces: tuple[Any, ...]) -> None:
    for namespace in namespaces:
        if hasattr(namespace, name):
            SPELLINGS[getattr(namespace, name)] = spelling


def spelled(names: str, spelling: Spelling) -> None:
    """Wherever torch has a function or a method of one of these names, or its in-place form."""
    for name in names.split():
        _install(name, spelling, (torch, torch.special, Tensor, F))
        _install(f"{name}_", _in_place(spelling, f"{name}_"), (torch, Tensor, F))


def with_inplace_flag(name: str, arity: int, spelling: Spelling) -> None:
    """The same for a function of `F` whose last argument, after `arity` others, is `inplace`."""

    def flagged(input: Tensor, *args: Any, inplace: bool = False, **kwargs: Any) -> Tensor:
        if len(args) > arity:
            args, inplace = args[:arity], args[arity]
        result = spelling(input, *args, **kwargs)
        return Proxy.overwrite(input, result, name) if inplace and result is not input else result

    spelled(name, spelling)
    _install(name, flagged, (F,))


def operator(name: str, spelling: Spelling) -> None:
    """A Python operator, with its reflected and augmented forms. As methods they skip torch's slow search for one."""
    forms = {
        f"__{name}__": spelling,
        f"__r{name}__": lambda a, b: spelling(b, a),
        f"__i{name}__": _in_place(spelling, f"__i{name}__"),
    }
    for method, form in forms.items():
        if hasattr(Tensor, method):
            SPELLINGS[getattr(Tensor, method)] = form
            setattr(Proxy, method, form)


def _as_proxy(tensor: Tensor, *others: Any) -> Proxy:
    """A tensor from outside the function as a proxy, in the trace that one of `others` belongs to."""
    if isinstance(tensor, Proxy):
        return tensor
    trace = next(other.owning_trace for other in others if isinstance(other, Proxy))
    return trace.proxy(trace.lift(tensor, "fuse"))


def _of_one(name: str) -> Spelling:
    return lambda input: record(name, input)


def _scaled(name: str) -> Spelling:
    return lambda input, other, *, alpha=1: record(name, input, other if alpha == 1 else other * alpha)


def _logical(name: str) -> Spelling:
    return lambda input, other: record(name, input != 0, other != 0)


def _div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is not None:
        refuse(f"div with rounding_mode={rounding_mode!r}")
    return record("div", input, other)


def _dividing(divisor: Proxy, dividend: Any) -> Tensor:
    """Torch takes a number over a tensor through `reciprocal`, which autocast widens."""
    quotient = record("div", dividend, divisor)
    widens = quotient.dtype in HALVES and not isinstance(dividend, Tensor) and is_autocast(divisor.owning_trace)
    return _retyped(quotient, torch.float32) if widens else quotient


def _pow(input: Any, exponent: Any) -> Tensor:
    if isinstance(exponent, int | float):
        if not input.is_floating_point() and isinstance(exponent, int) and exponent >= 0:
            return record("power", input, detail=int(exponent))
        if input.is_floating_point() and exponent in _PRODUCT_EXPONENTS and exponent:
            return record("power", input, detail=int(exponent))
        if exponent in _ROOTS:
            return record("root", input, detail=_ROOTS[exponent])
    return record("pow", input, exponent)


def _round(input: Tensor, *, decimals: int = 0) -> Tensor:
    return refuse("round with decimals") if decimals else record("round", input)


def _sign(input: Tensor) -> Tensor:
    sign = record("sign", input)
    return record("where", record("isnan", input), 0, sign) if input.is_floating_point() else sign


def _clamp(input: Tensor, min: Any = None, max: Any = None) -> Tensor:
    if min is None and max is None:
        raise RuntimeError("clamp: at least one of min and max must be given")
    input = _as_proxy(input, min, max)
    share = _CLAMP_SHARES[isinstance(min, Tensor) or isinstance(max, Tensor)]
    for name, bound in (("maximum", min), ("minimum", max)):
        if bound is not None:
            input = record(name, input, bound, detail=share)
    return input


def _extremum(name: str) -> Spelling:
    def spelling(input: Tensor, other: Any = None, *args: Any, **kwargs: Any) -> Tensor:
        return record(name, input, other) if isinstance(other, Tensor) else refuse(f"{name[:3]} as a reduction")

    return spelling


def _where(condition: Tensor, input: Any = None, other: Any = None) -> Tensor:
    return refuse("where with one argument") if input is None else record("where", condition, input, other)


def _masked_fill(input: Tensor, mask: Tensor, value: Any) -> Tensor:
    return record("masked_fill", input, mask, value)


def _detach(input: Proxy) -> Tensor:
    detached = record("detach", input)
    input.owning_trace.aliased += input.position, detached.position
    return detached


def _clone(input: Tensor, *, memory_format: torch.memory_format = torch.preserve_format) -> Tensor:
    if memory_format not in (torch.preserve_format, torch.contiguous_format):
        refuse(f"clone to {memory_format}")
    return record("copy" if memory_format == torch.preserve_format else "contiguous", input)


def _retyped(value: Proxy, dtype: torch.dtype) -> Tensor:
    """The value under another dtype, without the rounding of a cast."""
    return value if value.dtype == dtype else record("retype", value, detail=dtype)


def _hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0) -> Tensor:
    if min_val > max_val:
        raise ValueError("hardtanh: min_val cannot be greater than max_val")
    bounds = (min_val, max_val) if input.is_floating_point() else (int(min_val), int(max_val))
    return record("clip", input, *bounds)


def _softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    smooth = record("softplus", input, 1 / beta if beta else float("inf"), beta)
    return record("where", (input if beta == 1 else input * beta) > threshold, input, smooth)


def _gelu(input: Tensor, approximate: str = "none") -> Tensor:
    if approximate not in ("none", "tanh"):
        raise RuntimeError(f"gelu: approximate must be 'none' or 'tanh', not {approximate!r}")
    return record("gelu_erf" if approximate == "none" else "gelu_tanh", input)


def _logsigmoid(input: Tensor) -> Tensor:
    return _retyped(record("softplus", input, -1.0, -1.0), input.dtype)


def _prelu(input: Tensor, weight: Tensor) -> Tensor:
    input = _as_proxy(input, weight)
    channels = input.shape[1] if input.dim() > 1 else 1
    if weight.dim() > 1 or weight.numel() not in (1, channels):
        raise RuntimeError(f"prelu: weight must hold 1 or {channels} values in a row, not shape {tuple(weight.shape)}")
    slopes = reshaped(weight, [-1] + [1] * (input.dim() - 2) if weight.numel() > 1 else [1] * input.dim())
    result = record("leaky_relu", input, slopes)
    if torch.is_autocast_enabled(weight.device.type) and result.dtype != torch.float64:
        return _retyped(result, torch.get_autocast_dtype(weight.device.type))
    return result


def _cast(input: Proxy, dtype: torch.dtype) -> Tensor:
    check_dtype("fuse", "the dtype of a cast", dtype)
    if dtype != input.dtype:
        return record("cast", input, detail=dtype)
    if dtype in HALVES and input.source is None:  # it still rounds; and as in torch, it gives the same tensor
        rounded = record("cast", input, detail=dtype).position
        input.owning_trace.aliased += (rounded,) * (input.position in input.owning_trace.aliased)
        input.position = rounded
    return input


def _check_device(operation: str, input: Tensor, device: Any) -> None:
    is_device = isinstance(device, str | torch.device)
    if device is not None and not (is_device and torch.empty(0, device=device).device == input.device):
        refuse(f"{operation} with {device}: only the dtype may change")


def _to(input: Tensor, *args: Any, copy: bool = False, non_blocking: bool = False, **kwargs: Any) -> Tensor:
    dtype = input.dtype
    for argument in (*args, *kwargs.values()):
        if isinstance(argument, Tensor):
            dtype, argument = argument.dtype, argument.device
        if isinstance(argument, torch.dtype):
            dtype = argument
        elif isinstance(input, Proxy) and argument not in (None, torch.preserve_format):
            _check_device("to", input, argument)
        elif isinstance(argument, torch.device):
            input = input.to(argument)
    if not isinstance(input, Proxy):
        return input.to(dtype, copy=copy)
    result = _cast(input, dtype)
    return record("copy", input) if copy and result is input else result


def _full_like(input: Tensor, fill_value: Any, *, dtype: torch.dtype | None = None, device: Any = None) -> Tensor:
    _check_device("a tensor like another", input, device)
    anywhere = record("lt", input, input)
    return record("cast", record("where", anywhere, fill_value, fill_value), detail=dtype or input.dtype)


for _name in "exp expm1 log log1p sqrt rsqrt sin cos tan sinh cosh ceil floor erf isinf isnan logical_not".split():  # noqa: SIM905
    spelled(_name, _of_one(_name))
for _name in ("sin", "cos", "tan", "sinh", "cosh", "tanh"):
    spelled(f"a{_name} arc{_name}", _of_one(f"a{_name}"))
spelled("abs absolute", _of_one("abs"))
spelled("neg negative", _of_one("neg"))
spelled("reciprocal", _of_one("recip"))
spelled("sigmoid expit", _of_one("sigmoid"))
spelled("tanh", _of_one("tanh"))
spelled("softsign", _of_one("softsign"))
spelled("bitwise_not", _of_one("bitwise_not"))
spelled("detach", _detach)
spelled("clone", _clone)
spelled("round", _round)
spelled("sign sgn", _sign)
spelled("square", lambda input: record("power", input, detail=2))

spelled("add", _scaled("add"))
spelled("sub subtract", _scaled("sub"))
spelled("rsub", lambda input, other, *, alpha=1: _scaled("sub")(other, input, alpha=alpha))
spelled("mul multiply", binary("mul"))
spelled("div divide true_divide", _div)
spelled("pow", _pow)
spelled("lt less", binary("lt"))
spelled("le less_equal", binary("le"))
spelled("gt greater", binary("gt"))
spelled("ge greater_equal", binary("ge"))
spelled("eq", binary("eq"))
spelled("ne not_equal", binary("ne"))
for _name in ("and", "or", "xor"):
    spelled(f"bitwise_{_name}", binary(f"bitwise_{_name}"))
    spelled(f"logical_{_name}", _logical(f"bitwise_{_name}"))
    operator(_name, binary(f"bitwise_{_name}"))
for _name in ("add", "sub", "mul", "lt", "le", "gt", "ge", "eq", "ne"):
    operator(_name, binary(_name))
operator("truediv", binary("div"))
Proxy.__rtruediv__ = SPELLINGS[Tensor.__rtruediv__] = _dividing  # type: ignore[method-assign,assignment]
operator("pow", _pow)
operator("neg", _of_one("neg"))
operator("abs", _of_one("abs"))
operator("invert", _of_one("bitwise_not"))
operator("pos", lambda input: input)

spelled("maximum max", _extremum("maximum"))
spelled("minimum min", _extremum("minimum"))
spelled("clamp clip", _clamp)
spelled("clamp_min", lambda input, min: _clamp(input, min=min))
spelled("clamp_max", lambda input, max: _clamp(input, max=max))
spelled("masked_fill", _masked_fill)
_install("masked_fill", lambda *args, **kwargs: record("contiguous", _masked_fill(*args, **kwargs)), (torch, Tensor))
spelled("zeros_like", partial(_full_like, fill_value=0))
spelled("ones_like", partial(_full_like, fill_value=1))
spelled("full_like", _full_like)
SPELLINGS[torch.where] = _where
SPELLINGS[Tensor.where] = lambda input, condition, other: record("where", condition, input, other)

with_inplace_flag("relu", 0, _of_one("relu"))
with_inplace_flag("silu", 0, _of_one("silu"))
with_inplace_flag("mish", 0, _of_one("mish"))
with_inplace_flag("hardswish", 0, _of_one("hard_swish"))
with_inplace_flag("relu6", 0, lambda input: record("clip", input, 0, 6))
with_inplace_flag("hardsigmoid", 0, lambda input: (record("clip", input, -3, 3) + 3) / 6)  # 1/6 would move the kinks
with_inplace_flag("hardtanh", 2, _hardtanh)
with_inplace_flag("leaky_relu", 1, lambda input, negative_slope=0.01: record("leaky_relu", input, negative_slope))
with_inplace_flag("elu", 1, lambda input, alpha=1.0: record("elu", input, alpha))
with_inplace_flag("selu", 0, lambda input: record("selu", input, *_SELU))
with_inplace_flag("threshold", 2, lambda input, threshold, value: _masked_fill(input, input <= threshold, value))
with_inplace_flag("dropout", 2, lambda input, p=0.5, training=True: dropout(input, p, training))
SPELLINGS[torch.dropout] = lambda input, p, train: dropout(input, p, train)
spelled("softplus", _softplus)
spelled("gelu", _gelu)
spelled("logsigmoid", _logsigmoid)
spelled("prelu", _prelu)

spelled("to type_as", _to)
SPELLINGS[Tensor.type] = lambda input, dtype=None: _cast(input, dtype)
for _name in ("float", "double", "half", "bfloat16", "int", "long", "short", "bool"):
    SPELLINGS[getattr(Tensor, _name)] = partial(_cast, dtype=getattr(torch, _name))
_OURS: dict[str, Spelling] = {"activation": activation, "unary": unary, "dropout": dropout}
for _name, _operator in OPERATORS.items():
    _OURS[_name] = _operator.spelling
    if not _operator.gives_bool:
        _OURS[f"{_name}_"] = _in_place(_operator.spelling, f"{_name}_")
for _name, _spelling in _OURS.items():
    _packet = getattr(torch.ops.nvops, _name)
    SPELLINGS |= dict.fromkeys([_packet, *(getattr(_packet, each) for each in _packet.overloads())], _spelling)
