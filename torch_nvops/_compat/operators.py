"""What torch's schemas and dispatcher know of its operators."""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from .names import never, private, private_class

if TYPE_CHECKING:
    from torch._ops import OpOverload as OpOverload
else:
    OpOverload = private_class("_ops.OpOverload", "its operators")

_has_kernel = private("_C._dispatch_has_kernel_for_dispatch_key", "autocast's rules", never)
_schemas_of = private("_C._jit_get_schemas_for_operator", "fusion across torch's calls", lambda name: [])

# Their schemas do not own up to the running statistics that they move.
_WRITES_UNDECLARED = {"batch_norm", "native_batch_norm", "cudnn_batch_norm", "instance_norm", "batch_norm_update_stats"}


class Effects(NamedTuple):
    """What a call of an operator may do to its arguments, unless it is given `out`."""

    writes: bool
    may_alias: bool  # a result may share memory with an argument


def effects_of(name: str) -> Effects | None:
    """For all overloads of the ATen operator. None if there is no such operator."""
    schemas = [each for each in _schemas_of(f"aten::{name}") if "Tensor" in str(each)]
    if not schemas:
        return None
    writes = name in _WRITES_UNDECLARED
    may_alias = name.startswith("unsafe_")  # `unsafe_split` and its like give views, and do not say so
    for schema in schemas:
        if any(argument.is_out for argument in schema.arguments):
            continue
        writes |= any(argument.alias_info and argument.alias_info.is_write for argument in schema.arguments)
        may_alias |= any(result.alias_info for result in schema.returns) or _is_composite(schema)
    return Effects(writes, may_alias)


def _is_composite(schema: Any) -> bool:
    """Such an operator is made of others, and may return a view without saying so, as `einsum` does."""
    name = f"{schema.name}.{schema.overload_name}".removesuffix(".")
    try:
        return _has_kernel(name, "CompositeImplicitAutograd")
    except RuntimeError:  # only TorchScript has this overload
        return False


def autocast_devices(operator: str) -> tuple[str, ...]:
    """The types of device on which autocast has a rule for this ATen operator."""
    return tuple(each for each in ("cuda", "cpu") if _has_kernel(f"aten::{operator}", f"Autocast{each.upper()}"))


def native_functions() -> list[Any]:
    """The C++ functions behind `torch`, `F`, `torch.linalg`, `torch.special` and Tensor's methods."""
    names = "_VariableFunctions", "_nn", "_linalg", "_special", "_fft", "TensorBase"
    places = [getattr(torch._C, name, None) for name in names]
    return [getattr(place, name, None) for place in places if place for name in dir(place)]


def written_by(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that this call of an operator overwrites."""
    arguments = op._schema.arguments
    given = dict(zip((each.name for each in arguments), args, strict=False)) | kwargs
    written = [given.get(each.name) for each in arguments if each.alias_info and each.alias_info.is_write]
    if given.get("training") or given.get("use_input_stats"):  # batch norm's schema does not own up to these
        written += given.get("running_mean"), given.get("running_var")
    lists = (each if isinstance(each, list) else [each] for each in written)
    return [tensor for each in lists for tensor in each if isinstance(tensor, Tensor)]
