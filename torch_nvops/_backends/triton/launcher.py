"""From a specialised kernel to a call's work on the host: allocate, launch, and finish the sums.

The pointwise and the row kernel take the same kinds of arguments, and are prepared in the same three steps:

    once for a family of calls      run = load_run(task, Specialised(...), ...)    compiles
    once for each size              launcher = partial(run, *Grid(...))            a few integers
    at each call                    launcher(allocators, tensors, numbers)
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import call
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from ..._ir.graph import picker
from ..task import Launcher, Task
from .launch import Integers, Kernel, Pointer, load, typed
from .partials import PartialSums
from .steps import Unrolled


class Specialised(NamedTuple):
    """A kernel whose parameters are its pointers, its numbers, some integers, and one constant."""

    function: triton.JITFunction
    constant: Hashable
    pointers: Sequence[Pointer]  # of the inputs, then the outputs
    index_type: torch.dtype  # of the integers
    warps: int
    resident: int | None  # see `Kernel`


class Grid(NamedTuple):
    """All that a task's size decides of its launch."""

    blocks: int
    integers: tuple[Integers, ...]
    sums: Sequence[PartialSums] = ()


def load_run(
    task: Task, kernel: Specialised, unrolled: Unrolled, places: Sequence[int], example: Grid
) -> Callable[..., list[Tensor]]:
    """A function that is a `Launcher` once it is given a grid.

    `places` are those of the pointers, in `[*results, *tensors]`. Any grid's integers are nested as the example's are.
    """
    arguments = tuple(kernel.pointers), unrolled.number_types, *typed(example.integers, kernel.index_type)
    launch = load(Kernel(kernel.function, arguments, (kernel.constant,), kernel.warps, kernel.resident), task.device)

    pick_pointers = picker(places)
    constants, pick_numbers = unrolled.constants, unrolled.pick_numbers

    def run(
        blocks: int,
        integers: Sequence[Integers],
        sums: Sequence[PartialSums],
        allocators: Sequence[Callable[[], Tensor]],
        tensors: Sequence[Tensor | None],
        numbers: Sequence[float],
        *given: Tensor,
    ) -> list[Tensor]:
        results = [*given, *map(call, allocators[len(given) :])] if given else [*map(call, allocators)]
        if not sums:
            launch(blocks, pick_pointers((*results, *tensors)), pick_numbers((*constants, *numbers)), *integers)
            return results
        written = results.copy()
        for i, allocate, _ in sums:
            written[i] = allocate()
        launch(blocks, pick_pointers((*written, *tensors)), pick_numbers((*constants, *numbers)), *integers)
        for i, _, finish in sums:
            finish(written[i], results[i])
        return results

    return run


def unfinished(launcher: Launcher) -> tuple[Launcher, Sequence[PartialSums]]:
    """For a stage: a launcher that must be given the partial sums as its results, and leaves them as they are."""
    assert isinstance(launcher, partial)
    grid = Grid(*launcher.args)
    return partial(launcher.func, *grid._replace(sums=())), grid.sums
