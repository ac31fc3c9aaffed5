"""Plans the small launch that finishes folds: the gradient of a broadcast operand, a loss, a group's moments.

A kernel with many blocks leaves each block's *part* of a fold in memory. For a bias of 1,024 whose
gradient 64 blocks share, that is 64 × 1,024 partial sums. `finisher` gives what adds those up. In a
stage, one launch finishes several folds, and goes on to the steps that follow them: see `finishing`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._compat import quick_allocator
from ..._ir.shapes import coalesce, reach
from ...triton_kernels.finish import Finish, Tile, finish, shorten
from ...triton_kernels.steps import Body
from ..task import Buffer
from .blocks import TUNING as BLOCKS
from .blocks import ceil_div
from .launch import TRITON_TYPES, Kernel, Pointer, dividers, index_type, load, typed


@dataclass
class Tuning:
    """Chosen once. Nothing is tuned at run time."""

    warps: int = 8
    bytes_per_thread: int = 64  # of parts, loaded at once
    shares: int = 512  # the blocks that share a fold which is too long for one


TUNING = Tuning()
STATE_SIZES = {"sum": 1, "max": 1, "moments": 3}  # the numbers in a part
_RESULTS_PER_BLOCK = (256, 16, 4, 1)  # few choices, since each is a kernel to compile


class Dimensions(NamedTuple):
    """Some dimensions of a tensor, merged where they can be, from the innermost."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def of(shape: Sequence[int], strides: Sequence[int], order: Sequence[int]) -> "Dimensions":
        sizes, (own,) = coalesce(tuple(shape), order, [tuple(strides)])
        return Dimensions(tuple(sizes), tuple(own))

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(self.sizes)

    @property
    def layout(self) -> tuple[Any, ...]:
        """As the kernel takes them."""
        return dividers(self.sizes), self.strides


class Operand(NamedTuple):
    """A tensor that a finishing launch reads or writes."""

    dtype: torch.dtype
    results: Dimensions  # where each result lies, or its first part
    content: str = "values"  # or a fold
    parts: Dimensions = Dimensions((1,), (0,))

    @property
    def is_fold(self) -> bool:
        return self.content != "values"

    @property
    def part_bytes(self) -> int:
        return self.dtype.itemsize * STATE_SIZES.get(self.content, 1)

    @property
    def bytes_per_result(self) -> int:
        return self.part_bytes * self.parts.count

    @property
    def largest_offset(self) -> int:
        last = reach(*self.results) + reach(*self.parts)
        return (last + 1) * STATE_SIZES.get(self.content, 1)

    @property
    def geometry(self) -> tuple[Any, ...]:
        return (self.results.layout, self.parts.layout, self.parts.count) if self.is_fold else self.results.layout


class Epilogue(NamedTuple):
    """The steps that a finishing launch evaluates."""

    body: Body
    reads: tuple[tuple[int, int], ...]  # what they start from: pairs of an input and a number of its state
    numbers: tuple[torch.dtype, ...]


_ONLY_THE_SUM = Epilogue(Body((), (), (0,)), ((0, 0),), ())
Finishing = Callable[[Sequence[Tensor], Sequence[Any]], None]  # takes the inputs and outputs, then the numbers


def most_terms(dtype: torch.dtype, fold: str = "sum") -> int:
    """How many parts a fold may have, to be sure of one launch."""
    return (BLOCKS.small_bytes - 8) // (dtype.itemsize * STATE_SIZES[fold])


def _tile(folds: Sequence[Operand], results: int, largest_offset: int) -> tuple[Tile, torch.dtype]:
    longest = max(folds, key=lambda each: each.bytes_per_result)
    per_thread = TUNING.bytes_per_thread // (16 if longest.content == "moments" else 4)
    parts = max(32 * TUNING.warps * per_thread // results, 1)
    along_memory = results == 1 or (longest.parts.count > 1 and longest.parts.strides[0] == 1)
    index = index_type(max(largest_offset, longest.parts.count + TUNING.shares * parts))
    return Tile(results, parts, int(along_memory), TRITON_TYPES[index]), index


def _shortened(fold: Operand, device: torch.device) -> tuple[Operand, Callable[[Tensor], Tensor]]:
    """The same fold in fewer parts, and the launch that makes those."""
    results, shares = fold.results.count, TUNING.shares
    fewer = fold._replace(results=Dimensions((results,), (shares,)), parts=Dimensions((shares,), (1,)))
    allocate = quick_allocator((results * shares * STATE_SIZES[fold.content],), (1,), fold.dtype, device)
    tile, index = _tile([fold], 1, fold.largest_offset)
    pointer, geometry = Pointer(fold.dtype, aligned=False), fold.geometry
    kernel = Kernel(shorten, (pointer, pointer, typed(geometry, index)), (fold.content, shares, tile), TUNING.warps)
    launch = load(kernel, device)

    def run(parts: Tensor) -> Tensor:
        shorter = allocate()
        launch(results * shares, parts, shorter, geometry)
        return shorter

    return fewer, run


def finishing(
    inputs: Sequence[Operand], outputs: Sequence[Operand], epilogue: Epilogue, device: torch.device
) -> Finishing:
    """It takes one launch, and one more for each fold that has few results and very many parts."""
    count = outputs[0].results.count
    operands = [*inputs, *outputs]
    in_small_block = BLOCKS.small_bytes // sum(each.bytes_per_result for each in operands)
    longest = max(range(len(inputs)), key=lambda i: inputs[i].bytes_per_result)
    if not in_small_block and count < BLOCKS.enough and inputs[longest].parts.count > TUNING.shares:
        fewer, make_fewer = _shortened(inputs[longest], device)
        rest = finishing([*inputs[:longest], fewer, *inputs[longest + 1 :]], outputs, epilogue, device)

        def run(tensors: Sequence[Tensor], numbers: Sequence[Any]) -> None:
            rest((*tensors[:longest], make_fewer(tensors[longest]), *tensors[longest + 1 :]), numbers)

        return run

    most = max(in_small_block, min(count // BLOCKS.enough, 16), 1)
    per_block = next(choice for choice in _RESULTS_PER_BLOCK if choice <= most)
    largest_offset = max(count, *(each.largest_offset for each in operands))
    tile, index = _tile([each for each in inputs if each.is_fold], per_block, largest_offset)
    contents = tuple(each.content for each in inputs)
    specialisation = Finish(**vars(epilogue.body), contents=contents, reads=epilogue.reads, tile=tile)
    geometry = tuple(each.geometry for each in operands)
    pointers = tuple(Pointer(each.dtype, aligned=False) for each in operands)
    arguments = pointers, epilogue.numbers, *typed((geometry, count), index)
    launch = load(Kernel(finish, arguments, (specialisation,), TUNING.warps), device)
    blocks = ceil_div(count, per_block)
    return lambda tensors, numbers: launch(blocks, tensors, numbers, geometry, count)


@dataclass(frozen=True)
class Finisher:
    """Call it with the parts and the result. A stage only reads `parts`, so the kernel is loaded at the first call."""

    parts: Operand
    dtype: torch.dtype
    device: torch.device

    @cached_property
    def _launch(self) -> Finishing:
        result = Operand(self.dtype, Dimensions((self.parts.results.count,), (1,)))
        return finishing([self.parts], [result], _ONLY_THE_SUM, self.device)

    def __call__(self, parts: Tensor, result: Tensor) -> None:
        self._launch((parts, result), ())


def finisher(
    partials: Buffer, summed: Sequence[bool], dtype: torch.dtype, device: torch.device, fold: str = "sum"
) -> Finisher:
    """Folds `partials` over the marked dimensions, into a result of this type.

    The other dimensions are listed from the innermost of the result, which has no gaps.
    """
    kept = Dimensions.of(partials.shape, partials.strides, [d for d, mark in enumerate(summed) if not mark])
    parts = Dimensions.of(partials.shape, partials.strides, [d for d, mark in enumerate(summed) if mark])
    return Finisher(Operand(partials.dtype, kept, fold, parts), dtype, device)
