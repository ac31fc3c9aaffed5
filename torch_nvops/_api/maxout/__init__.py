"""Maxout (Goodfellow et al. 2013), as a function and as an operator."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import handle_torch_function

from ..._backends import forced_backend
from ..._backends.eager.maxout import Groups, largest
from ..._compat import below_autograd, is_direct, is_stand_in, is_watched
from ..._ir.dtypes import check_dtype, check_tensor
from ..._runtime.destination import check_out, is_writable
from ..._runtime.library import define, define_composite
from ..._runtime.planning import geometry
from ..._runtime.sharding import load_sharding_rules, on_dtensors
from ..integers import checked_integer
from .autograd import run_directly, run_dispatched
from .plan import forward_plan


def maxout(x: Tensor, pieces: int, dim: int = -1, grouping: str = "adjacent", *, out: Tensor | None = None) -> Tensor:
    """The largest of each group of `pieces` values along `dim`. NaN wins, and the first of a tie gets the gradient.

    With n results, "adjacent" groups j·pieces … j·pieces + pieces − 1, and "strided" groups j, j + n, j + 2n, ….

    >>> x = torch.tensor([1.0, 2.0, 4.0, 3.0])
    >>> nv.maxout(x, 2), nv.maxout(x, 2, grouping="strided")
    (tensor([2., 4.]), tensor([4., 3.]))
    """
    if not is_compiling():
        are_usual = out is None and type(pieces) is type(dim) is int and type(grouping) is str
        if are_usual and is_direct((x,)) and not is_watched():
            return run_directly(_remembered_groups(x.shape, x.dtype, pieces, dim, grouping), x)
        if is_stand_in(x):
            return handle_torch_function(maxout, (x,), x, pieces, dim, grouping, out=out)
    groups = _groups(x, pieces, dim, grouping)
    return _dispatch(groups, x) if out is None else _write(groups, x, out)


def check_arguments(operation: str, pieces: Any, dim: Any, grouping: Any) -> None:
    checked_integer(operation, "dim", dim)
    if checked_integer(operation, "pieces", pieces) < 1:
        raise ValueError(f"{operation}: pieces must be at least 1, not {pieces}")
    if grouping not in ("adjacent", "strided"):
        raise ValueError(f"{operation}: grouping must be 'adjacent' or 'strided', not {grouping!r}")


def _groups_of(shape: Sequence[int], dtype: torch.dtype, pieces: int, dim: int, grouping: str) -> Groups:
    check_dtype("maxout", "x", dtype)
    check_arguments("maxout", pieces, dim, grouping)
    if not -len(shape) <= dim < len(shape):
        raise IndexError(f"maxout: dim must be one of x's {len(shape)} dimensions, not {dim}")
    if shape[dim] % pieces:
        raise ValueError(
            f"maxout: pieces must divide x's size along dim {dim}, but {pieces} does not divide {shape[dim]}"
        )
    return Groups(int(pieces), int(dim) % len(shape), grouping == "adjacent")


_remembered_groups = lru_cache(maxsize=1024)(_groups_of)


def _groups(x: Tensor, pieces: int, dim: int = -1, grouping: str = "adjacent") -> Groups:
    check_tensor("maxout", "x", x)
    return _groups_of(x.shape, x.dtype, pieces, dim, grouping)


def _dispatch(groups: Groups, x: Tensor) -> Tensor:
    load_sharding_rules((x,))
    return _MAXOUT(x, groups.pieces, groups.dim, groups.grouping)


def _write(groups: Groups, x: Tensor, out: Tensor) -> Tensor:
    check_out("maxout", out, (x,), groups.result_shape(x.shape), x.dtype)
    if out.dtype != x.dtype or not is_writable(out, x):
        return out.copy_(_dispatch(groups, x))
    forward_plan(groups, forced_backend(), geometry(x), False, geometry(out))(x, out)
    torch.autograd.graph.increment_version(out)
    return out


def _kernel(x: Tensor, *arguments: Any) -> Tensor:
    return forward_plan(_groups(x, *arguments), forced_backend(), geometry(x), False)(x)[0]


def _with_autograd(x: Tensor, *arguments: Any) -> Tensor:
    groups = _groups(x, *arguments)
    if is_direct((x,)):
        return run_directly(groups, x)
    if load_sharding_rules((x,)):  # turn to the shards above autograd, which then keeps one byte there too
        return on_dtensors.maxout(groups, x)
    return run_dispatched(groups, x, below_autograd(_MAXOUT, x, *arguments))


def _empty(x: Tensor, *arguments: Any) -> Tensor:
    pieces, dim, _ = _groups(x, *arguments)
    return torch.empty_like(x.narrow(dim, 0, x.shape[dim] // pieces))


def _formula(x: Tensor, *arguments: Any) -> Tensor:
    return _empty(x, *arguments).copy_(largest(_groups(x, *arguments), x))  # the copy only sets the strides


def _batched(info: Any, dims: Any, x: Tensor, pieces: int, dim: int = -1, grouping: str = "adjacent") -> Any:
    x = x.movedim(dims[0], 0)
    groups = _groups_of(x.shape[1:], x.dtype, pieces, dim, grouping)
    return _MAXOUT(x, pieces, groups.dim + 1, grouping), 0


_PARAMETERS = 'Tensor x, int pieces, int dim=-1, str grouping="adjacent"'
_MAXOUT = define(
    f"maxout({_PARAMETERS}) -> Tensor",
    _kernel,
    meta=_empty,
    autograd=_with_autograd,
    batched=_batched,
    formula=_formula,
)
define_composite(
    f"maxout.out({_PARAMETERS}, *, Tensor(a!) out) -> Tensor(a!)",
    lambda x, *arguments, out: _write(_groups(x, *arguments), x, out),
)
