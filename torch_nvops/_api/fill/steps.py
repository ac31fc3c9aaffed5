"""A checked fill as a call of a function on tensors and numbers, which has a spelling like any other.

    nv.fill_normal((3, 4), 0, 2, seed=7)    random_like(shaped((3, 4)), "fill_normal", 0.0, 2.0, 7, torch.float32)

Inside a fused function that call is recorded. Anywhere else it is a program of its own.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from ..._backends.eager.evaluation import moved
from ..._compat import is_transforming
from ..._ir.program import Program, program_of
from ..._ir.shapes import Shape, dense
from ..._ir.value import Value, leaf, record
from ..._ops import SPELLINGS, Forwarded, Spelling, fills
from ..._ops.index import numbered_like, shaped
from ..._ops.random import Stream, draw_seed, stream_of
from ..._runtime.autograd import run_into
from ..._runtime.run import run
from ..parameters import Parameter
from .arguments import LINSPACE, NORMAL, FillCall

_CPU = torch.device("cpu")


def _operand(parameter: Parameter | Value) -> fills.Parameter:
    return leaf(parameter) if isinstance(parameter, Tensor) else parameter


def _alone(value: Value) -> Tensor:
    return run(*program_of([value]))[0]


def _record_linspace(
    likes: Sequence[Tensor | Value], alpha: Parameter, steps: Sequence[Parameter], dtype: torch.dtype
) -> Value:
    return fills.linspace([*map(leaf, likes)], _operand(alpha), [*map(_operand, steps)], dtype)


def _stream(name: str, dtype: torch.dtype) -> Stream:
    return stream_of("normal" if name == NORMAL else "uniform", dtype)


def _scaled(noise: Value, name: str, alpha: Parameter, beta: Parameter, dtype: torch.dtype) -> Value:
    return record(fills.as_normal if name == NORMAL else fills.as_uniform, noise, alpha, beta, detail=dtype)


def record_random(
    like: Tensor | Value, name: str, alpha: Parameter, beta: Parameter, seed: int | Tensor, dtype: torch.dtype
) -> Value:
    return _scaled(numbered_like(leaf(like), _stream(name, dtype).whole, seed), name, alpha, beta, dtype)


@lru_cache(maxsize=256)
def _linspace_on_numbers(dtype: torch.dtype, rank: int, *kinds: type) -> Program:
    """For finite numbers of these types. The program reads the likes, and then alpha and the steps."""
    alpha, *steps = (kind() for kind in kinds)
    likes = [shaped((1,) * rank, _CPU) for _ in steps]
    return program_of([_record_linspace(likes, alpha, steps, dtype)])[0]


@lru_cache(maxsize=256)
def _random_on_numbers(name: str, dtype: torch.dtype, rank: int, is_drawn: bool) -> Program:
    """Recording takes longer than a launch. The program reads the like, the seed, alpha and beta, in this order."""
    seed = torch.zeros((), dtype=torch.int64, device=_CPU) if is_drawn else 0
    return program_of([record_random(shaped((1,) * rank, _CPU), name, 0.0, 1.0, seed, dtype)])[0]


def linspace_like(likes: Sequence[Tensor], alpha: Parameter, steps: Sequence[Parameter], dtype: torch.dtype) -> Tensor:
    numbers = alpha, *steps
    if is_transforming() or not all(type(each) in (int, float) and math.isfinite(each) for each in numbers):
        return _alone(_record_linspace(likes, alpha, steps, dtype))
    return run(_linspace_on_numbers(dtype, likes[0].ndim, *map(type, numbers)), likes, numbers)[0]


def random_like(
    like: Tensor, name: str, alpha: Parameter, beta: Parameter, seed: int | Tensor, dtype: torch.dtype
) -> Tensor:
    if is_transforming() or type(alpha) is not float or type(beta) is not float:
        return _alone(record_random(like, name, alpha, beta, seed, dtype))
    program = _random_on_numbers(name, dtype, like.ndim, isinstance(seed, Tensor))
    if isinstance(seed, Tensor):
        return run(program, (like, seed), (alpha, beta))[0]
    return run(program, (like,), (seed, alpha, beta))[0]


SPELLINGS[linspace_like] = Spelling("fill_linspace", _record_linspace, is_exact=True)
SPELLINGS[random_like] = Spelling("fill", record_random, is_exact=True)


def _scalar(parameter: Parameter, device: torch.device) -> Parameter:
    """A parameter of one element, without dimensions and on the fill's device."""
    if not isinstance(parameter, Tensor):
        return parameter
    if parameter.device != device:
        parameter = moved(parameter, device)
    return parameter.reshape(()) if parameter.ndim else parameter


def _axes(shape: Sequence[int], device: torch.device) -> tuple[Tensor, ...]:
    """For each dimension, a shape in which the index is the coordinate along it."""
    return tuple(shaped((size, *[1] * (len(shape) - 1 - d)), device) for d, size in enumerate(shape))


def _random_parameters(fill: FillCall) -> tuple[Parameter, Parameter, int | Tensor]:
    """alpha, beta and the seed, which is drawn here if there is none."""
    seed = draw_seed(fill.device, fill.generator) if fill.seed is None else fill.seed
    return _scalar(fill.alpha, fill.device), _scalar(fill.beta, fill.device), seed


def step_of(fill: FillCall, own: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> Forwarded:
    """`own` is applied to the tensors that are made here."""
    shape, device = fill.shape, fill.device
    if fill.name != LINSPACE:
        alpha, beta, seed = _random_parameters(fill)
        if fill.seed is None:
            assert isinstance(seed, Tensor)
            seed = own(seed)
        return Forwarded(random_like, (own(shaped(shape, device)), fill.name, alpha, beta, seed, fill.dtype), {})

    steps = fill.beta
    if isinstance(steps, Tensor) and steps.numel() > 1:
        steps = steps.unbind()
    if isinstance(steps, tuple):
        likes = _axes(shape, device)
    else:
        likes, steps = (shaped(shape, device),), (steps,)
    steps = tuple(_scalar(step, device) for step in steps)
    return Forwarded(linspace_like, (tuple(map(own, likes)), _scalar(fill.alpha, device), steps, fill.dtype), {})


def write_random(fill: FillCall, out: Tensor, offsets: Shape | None = None) -> None:
    """Writes the fill into `out`. With `offsets`, `out` is the part of it that starts there, and no other is made."""
    alpha, beta, seed = _random_parameters(fill)
    if offsets is None or out.shape == fill.shape:
        value = record_random(out, fill.name, alpha, beta, seed, fill.dtype)
    else:
        strides = dense(fill.shape)
        start = sum(offset * stride for offset, stride in zip(offsets, strides, strict=True))
        index = _record_linspace(_axes(out.shape, out.device), start, strides, torch.int64)
        value = _scaled(record(_stream(fill.name, fill.dtype).at, index, seed), fill.name, alpha, beta, fill.dtype)
    program, tensors, numbers = program_of([value])
    run_into(program, tensors, numbers, out)
