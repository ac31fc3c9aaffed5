"""TensorRT's three fills."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._ops import FORWARDED, Forwarded
from ..enums import FillOperation, operator_name
from ..operator import Parameter
from .arguments import LINSPACE, NORMAL, UNIFORM, checked
from .operators import as_step, create, overwrite

Size = Sequence[int] | Tensor
Steps = Parameter | Sequence[float]
Device = torch.device | str | int


def fill_linspace(
    shape: Size,
    alpha: Parameter = 0,
    beta: Steps = 1,
    *,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
) -> Tensor:
    """alpha + Σ beta[d]·i_d at the index (i₀, i₁, …). A single step counts through the elements in row-major order.

    >>> nv.fill_linspace((2, 3), 1, (100, 10), dtype=torch.int64)
    tensor([[  1,  11,  21],
            [101, 111, 121]])
    """
    return create(checked(LINSPACE, LINSPACE, shape, alpha, beta, None, None, dtype, device))


def fill_uniform(
    shape: Size,
    alpha: Parameter = 0,
    beta: Parameter = 1,
    *,
    seed: int | None = None,
    generator: torch.Generator | None = None,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
) -> Tensor:
    """Uniform in [alpha, beta), also after rounding. With a seed, an element depends only on its row-major index.

    >>> nv.fill_uniform((4,), seed=0)
    tensor([0.3990, 0.8805, 0.7357, 0.6055])
    """
    return create(checked(UNIFORM, UNIFORM, shape, alpha, beta, seed, generator, dtype, device))


def fill_normal(
    shape: Size,
    alpha: Parameter = 0,
    beta: Parameter = 1,
    *,
    seed: int | None = None,
    generator: torch.Generator | None = None,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
) -> Tensor:
    """Normal, with mean alpha and deviation beta. With a seed, an element depends only on its row-major index.

    >>> nv.fill_normal((4,), seed=0)
    tensor([ 0.9911, -0.9247, -0.6176, -0.4821])
    """
    return create(checked(NORMAL, NORMAL, shape, alpha, beta, seed, generator, dtype, device))


def fill(
    shape: Size,
    op: FillOperation | int | str,
    alpha: Parameter = 0,
    beta: Steps = 1,
    *,
    seed: int | None = None,
    generator: torch.Generator | None = None,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
) -> Tensor:
    """The fill that `op` names.

    >>> nv.fill((3,), nv.FillOperation.LINSPACE, 1, 0.5)
    tensor([1.0000, 1.5000, 2.0000])
    """
    name = operator_name("fill", op, FillOperation)
    return create(checked("fill", name, shape, alpha, beta, seed, generator, dtype, device))


def uniform_(
    tensor: Tensor,
    alpha: Parameter = 0,
    beta: Parameter = 1,
    *,
    seed: int | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Write `fill_uniform`'s values into a tensor of any layout.

    >>> nv.uniform_(torch.empty(2, 2).t(), seed=0)
    tensor([[0.3990, 0.8805],
            [0.7357, 0.6055]])
    """
    return overwrite("uniform_", tensor, alpha, beta, seed, generator)


def normal_(
    tensor: Tensor,
    alpha: Parameter = 0,
    beta: Parameter = 1,
    *,
    seed: int | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Write `fill_normal`'s values into a tensor of any layout.

    >>> nv.normal_(torch.empty(2), 10, 2, seed=0)
    tensor([11.9823,  8.1507])
    """
    return overwrite("normal_", tensor, alpha, beta, seed, generator)


def _forwarded(
    name: str,
    shape: Size,
    alpha: Parameter = 0,
    beta: Steps = 1,
    *,
    seed: int | None = None,
    generator: torch.Generator | None = None,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
) -> Forwarded | None:
    return as_step(checked(name, name, shape, alpha, beta, seed, generator, dtype, device))


def _forwarded_by_enum(shape: Size, op: FillOperation | int | str, *args: Any, **kwargs: Any) -> Forwarded | None:
    return _forwarded(operator_name("fill", op, FillOperation), shape, *args, **kwargs)


FORWARDED[fill_linspace] = partial(_forwarded, LINSPACE)
FORWARDED[fill_uniform] = partial(_forwarded, UNIFORM)
FORWARDED[fill_normal] = partial(_forwarded, NORMAL)
FORWARDED[fill] = _forwarded_by_enum
