"""Dropout and noise. Each is a function of a seed and the element's index, so backward makes it again."""

import numbers
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat import is_transforming
from .._ir.dtypes import HALVES
from .._ir.graph import Node
from .._ir.keeping import Kept, UnfusedCall
from .._ir.op import Op, boolean, of_first
from .._ir.seeds import seed_from
from .._ir.value import Value, record
from .casts import check_device, to_dtype
from .index import indexed, numbered_like
from .records import composition, primitive
from .selection import minimum, where, with_mask_at
from .spelling import spelled


class _NoiseSeeds(threading.local):
    """`nv.seeded` sets `source`, which then gives the seeds of noise in the place of torch's generator."""

    source: Callable[[], int] | None = None


noise_seeds = _NoiseSeeds()


def draw_seed(device: torch.device, generator: torch.Generator | None = None) -> Tensor:
    """A seed from torch's generator, left on the device: no wait, and a CUDA graph draws a new one at each replay."""
    if is_transforming():  # only a factory follows vmap's `randomness`
        return torch.randint(2**63 - 1, (), generator=generator, device=device)
    # The same draw, in a form that Inductor does not replace with random numbers of its own.
    return torch.empty((), dtype=torch.int64, device=device).random_(2**63 - 1, generator=generator)


def _draw_noise_seed(device: torch.device) -> Tensor:
    source = noise_seeds.source
    return torch.full((), source(), device=device) if source else draw_seed(device)


@indexed("draws.keep", types=boolean, has_torchs_bits=True)
def keep(seed: Tensor, threshold: int, shape: Sequence[int], device: torch.device) -> Tensor:
    return torch.ops.nvops._keep_mask(seed, shape, threshold)


def _keeps_a_mask(call: UnfusedCall) -> Kept:
    """Of a byte an element at least. Our seed counts as a part of it."""
    return Kept([1], hidden_bytes=call.result.elements)


@composition(torch_keeps=_keeps_a_mask, has_torchs_bits=True, **with_mask_at(1, of_first))
def dropout(x: Node, keep: Node, scale: Node) -> Node:
    return x * where(keep, scale, 0)  # a product, so that NaN stays NaN


def drops(x: Tensor | Value, p: Any, training: bool) -> bool:
    """Checks dropout's arguments, and says whether there is anything to do."""
    if not isinstance(p, numbers.Real | torch.SymFloat | torch.SymInt):
        raise TypeError(f"dropout: p must be a real number, not {'a tensor' if type(p) is Value else type(p).__name__}")
    if not 0 <= float(p) <= 1:
        raise ValueError(f"dropout: p must be between 0 and 1, not {p}")
    if training and p and not x.dtype.is_floating_point:
        raise TypeError(f"dropout: x must be a floating-point tensor, not {x.dtype}")
    return bool(training and p)


@spelled("F.dropout")
def record_dropout(input: Value, p: float = 0.5, training: bool = True, *, seed: Any = None) -> Value:
    if not drops(input, p, training):
        return input
    if seed is None:
        seed = seed_from(partial(draw_seed, input.device), input.device)
    mask = numbered_like(input, keep, seed, min(round(float(p) * 2**32), 2**32 - 1))
    return record(dropout, input, mask, 1 / (1 - float(p)) if p < 1 else 0.0)


spelled("torch.dropout")(lambda input, p, train: record_dropout(input, p, train))


class Stream(NamedTuple):
    """Noise with α = 0 and β = 1, before it is rounded to 16 bits. docs/fills.md defines it for good."""

    distribution: str
    lanes: int  # the elements that one call of Philox makes
    dtype: torch.dtype
    whole: Op  # for each element of a shape, from a seed
    at: Op  # from an index and a seed


def _stream(name: str, distribution: str, bits: int) -> Stream:
    dtype = torch.float64 if bits == 64 else torch.float32

    @indexed(f"draws.{name}", name=name, types=lambda *_: dtype)
    def whole(seed: Tensor | int, shape: Sequence[int], device: torch.device) -> Tensor:
        seed = seed if isinstance(seed, Tensor) else torch.full((), seed, device=device)
        return torch.ops.nvops._noise(seed, name, shape)

    @primitive(
        f"draws.{name}",
        name=f"{name}_at",
        types=lambda *_: dtype,
        gives=lambda _: dtype,
        operands_as=lambda *_: [torch.int64] * 2,
        pullback=lambda *_: (None, None),
    )
    def at(index: Tensor, seed: Tensor) -> Tensor:
        return torch.ops.nvops._noise_at(index, seed, name)

    return Stream(distribution, 128 // bits, dtype, whole, at)


STREAMS = {
    f"{distribution}{bits}": _stream(f"{distribution}{bits}", distribution, bits)
    for distribution in ("uniform", "normal")
    for bits in (16, 32, 64)
}


def stream_of(distribution: str, dtype: torch.dtype) -> Stream:
    """The two 16-bit types share one."""
    return STREAMS[f"{distribution}{8 * dtype.itemsize}"]


def _noise_like(distribution: str, input: Value, dtype: torch.dtype, device: Any) -> Value:
    check_device("noise", input, device)
    if not dtype.is_floating_point:
        raise RuntimeError(f"noise must be of a floating-point type, not {dtype}")
    seed = seed_from(partial(_draw_noise_seed, input.device), input.device)
    return numbered_like(input, stream_of(distribution, dtype).whole, seed)


@spelled("rand_like")
def _rand_like(input: Value, *, dtype: torch.dtype | None = None, device: Any = None) -> Value:
    dtype = dtype or input.dtype
    noise = _noise_like("uniform", input, dtype, device)
    if dtype in HALVES:  # it must not round up to 1
        noise = record(minimum, noise, 1 - torch.finfo(dtype).eps / 2)
    return to_dtype(noise, dtype)


@spelled("randn_like")
def _randn_like(input: Value, *, dtype: torch.dtype | None = None, device: Any = None) -> Value:
    dtype = dtype or input.dtype
    return to_dtype(_noise_like("normal", input, dtype, device), dtype)
