"""Maxout (Goodfellow et al. 2013), as a function and as an operator.

Its program works along the last dimension. Any other is moved there and back, by views.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_exporting
from torch.overrides import handle_torch_function

from .._compat import below_autograd, is_direct, is_stand_in, is_watched, without_modes
from .._fuse.proxy import Proxy, spell
from .._ir.dtypes import check_dtype, check_tensor
from .._ir.program import Program, program_of
from .._ir.value import Value, record
from .._ops import SPELLINGS, Spelling
from .._ops.maxout import Grouping, Groups, largest, record_maxout, split
from .._runtime.autograd import run_directly, run_dispatched, run_into
from .._runtime.destination import check_out, is_writable
from .._runtime.library import define, define_composite
from .._runtime.lookup import direct_plan, plan_for
from .._runtime.sharding import load_sharding_rules, on_dtensors
from .integers import checked_integer
from .operator import spell_operator


def maxout(x: Tensor, pieces: int, dim: int = -1, grouping: str = "adjacent", *, out: Tensor | None = None) -> Tensor:
    """The largest of each group of `pieces` values along `dim`. NaN wins, and the first of a tie gets the gradient.

    With n results, "adjacent" groups j·pieces … j·pieces + pieces − 1, and "strided" groups j, j + n, j + 2n, ….

    >>> x = torch.tensor([1.0, 2.0, 4.0, 3.0])
    >>> nv.maxout(x, 2), nv.maxout(x, 2, grouping="strided")
    (tensor([2., 4.]), tensor([4., 3.]))
    """
    if not is_compiling():
        if type(x) is Proxy:
            return spell(maxout, (x, pieces, dim, grouping), {} if out is None else {"out": out})
        are_usual = out is None and type(pieces) is type(dim) is int and type(grouping) is str
        if are_usual and is_direct((x,)) and not is_watched():
            return _along(_remembered_groups(x.ndim, x.dtype, pieces, dim, grouping), x, _directly)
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


def _groups_of(rank: int, dtype: torch.dtype, pieces: int, dim: int, grouping: str) -> Groups:
    check_dtype("maxout", "x", dtype)
    check_arguments("maxout", pieces, dim, grouping)
    if not -rank <= dim < rank:
        raise IndexError(f"maxout: dim must be one of x's {rank} dimensions, not {dim}")
    return Groups(int(pieces), int(dim) % rank, grouping == "adjacent")


_remembered_groups = lru_cache(maxsize=1024)(_groups_of)


def _check_divides(groups: Groups, shape: Sequence[int]) -> None:
    pieces, dim, size = groups.pieces, groups.dim, shape[groups.dim]
    if size % pieces:
        raise ValueError(f"maxout: pieces must divide x's size along dim {dim}, but {pieces} does not divide {size}")


def _groups(x: Tensor | Value, pieces: int, dim: int = -1, grouping: str = "adjacent") -> Groups:
    if not isinstance(x, Value):
        check_tensor("maxout", "x", x)
    groups = _groups_of(x.ndim, x.dtype, pieces, dim, grouping)
    _check_divides(groups, x.shape)
    return groups


def _record(x: Value, pieces: int, dim: int = -1, grouping: str = "adjacent") -> Value:
    return record_maxout(x, _groups(x, pieces, dim, grouping))


@lru_cache(maxsize=1024)
def _program(grouping: Grouping, dtype: torch.dtype) -> Program:
    with without_modes():
        rows = torch.empty(grouping[0], dtype=dtype, device="meta")
    return program_of([record(largest, rows, detail=grouping)])[0]


def _along(groups: Groups, x: Tensor, of_rows: Callable[[Groups, Tensor], Tensor]) -> Tensor:
    """`of_rows` gives the maxout along the last dimension."""
    _check_divides(groups, x.shape)
    if groups.dim == x.ndim - 1:
        return of_rows(groups, x)
    return of_rows(groups, x.movedim(groups.dim, -1)).movedim(-1, groups.dim)


def _directly(groups: Groups, rows: Tensor) -> Tensor:
    plan = direct_plan(_program(groups.detail, rows.dtype), (rows,))
    return run_directly(plan, (rows,), ())[0] if plan else _through_the_operator(groups, rows)


def _without_autograd(groups: Groups, rows: Tensor) -> Tensor:
    return plan_for(_program(groups.detail, rows.dtype), (rows,)).forward((rows,), ())[0]


def _through_the_operator(groups: Groups, rows: Tensor) -> Tensor:
    return _MAXOUT(rows, groups.pieces, -1, groups.grouping)


def _dispatch(groups: Groups, x: Tensor) -> Tensor:
    load_sharding_rules((x,))
    return _MAXOUT(x, groups.pieces, groups.dim, groups.grouping)


def _write(groups: Groups, x: Tensor, out: Tensor) -> Tensor:
    check_out("maxout", out, (x,), groups.result_shape(x.shape), x.dtype)
    if out.dtype != x.dtype or not is_writable(out, x):
        return out.copy_(_dispatch(groups, x))
    run_into(_program(groups.detail, x.dtype), (x.movedim(groups.dim, -1),), (), out.movedim(groups.dim, -1))
    return out


def _of_rows_with_autograd(groups: Groups, rows: Tensor) -> Tensor:
    arguments = rows, groups.pieces, -1, groups.grouping
    return run_dispatched(_program(groups.detail, rows.dtype), (rows,), (), _MAXOUT, arguments)[0]


def _with_autograd(x: Tensor, *arguments: Any) -> Tensor:
    groups = _groups(x, *arguments)
    if load_sharding_rules((x,)):  # turn to the shards above autograd, which then keeps one byte there too
        return on_dtensors.maxout(groups, x)
    if is_exporting():  # the graph keeps this one node, which is differentiated when the graph runs
        return below_autograd(_MAXOUT, x, *arguments)()
    if groups.dim != x.ndim - 1:
        return _along(groups, x, _through_the_operator)
    if isinstance(x.shape[-1], torch.SymInt):  # code is made for one width, so each group becomes a row
        pieces, axis = split(x, groups.detail)
        return _of_rows_with_autograd(groups, pieces.movedim(axis, -1)).squeeze(-1)
    return _of_rows_with_autograd(groups, x)


def _empty(x: Tensor, *arguments: Any) -> Tensor:
    pieces, dim, _ = _groups(x, *arguments)
    return torch.empty_like(x.narrow(dim, 0, x.shape[dim] // pieces))


def _formula(x: Tensor, *arguments: Any) -> Tensor:
    formula = largest.formula
    assert formula
    values = _along(_groups(x, *arguments), x, lambda groups, rows: formula(rows, groups.detail))
    return _empty(x, *arguments).copy_(values)  # the copy only sets the strides


def _batched(info: Any, dims: Any, x: Tensor, pieces: int, dim: int = -1, grouping: str = "adjacent") -> Any:
    x = x.movedim(dims[0], 0)
    groups = _groups_of(x.ndim - 1, x.dtype, pieces, dim, grouping)
    return _MAXOUT(x, pieces, groups.dim + 1, grouping), 0


_PARAMETERS = 'Tensor x, int pieces, int dim=-1, str grouping="adjacent"'
_MAXOUT = define(
    f"maxout({_PARAMETERS}) -> Tensor",
    lambda x, *arguments: _along(_groups(x, *arguments), x, _without_autograd),
    meta=_empty,
    autograd=_with_autograd,
    batched=_batched,
    formula=_formula,
)
define_composite(
    f"maxout.out({_PARAMETERS}, *, Tensor(a!) out) -> Tensor(a!)",
    lambda x, *arguments, out: _write(_groups(x, *arguments), x, out),
)
SPELLINGS[maxout] = Spelling("maxout", _record)
spell_operator(_MAXOUT, SPELLINGS[maxout])
