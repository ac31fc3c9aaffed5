"""One call's work on the host: allocate the results, launch the kernel, and finish its sums."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from ..._ir.graph import picker
from ..task import Launcher
from .launch import Launch
from .steps import Unrolled
from .sums import Finisher


class PartialSums(NamedTuple):
    result: int  # the one whose place they take in the kernel
    allocate: Callable[[], Tensor]
    finish: Finisher


def launcher_of(launch: Launch, pointers: Sequence[int], unrolled: Unrolled) -> Callable[..., list[Tensor]]:
    """A `Launcher`, once `partial` has given it the blocks, the kernel's last arguments and the partial sums.

    The kernel's pointers are these places in `[*results, *tensors]`.
    """
    pick_pointers = picker(pointers)
    constants, pick_numbers = unrolled.constants, unrolled.pick_numbers

    def run(
        blocks: int,
        geometry: Sequence[Any],
        sums: Sequence[PartialSums],
        allocators: Sequence[Callable[[], Tensor]],
        tensors: Sequence[Any],
        numbers: Sequence[Any],
        *given: Tensor,
    ) -> list[Tensor]:
        results = [*given]
        for allocate in allocators[len(given) :] if given else allocators:
            results.append(allocate())
        written = results.copy() if sums else results
        for i, allocate, _ in sums:
            written[i] = allocate()
        launch(blocks, pick_pointers((*written, *tensors)), pick_numbers((*constants, *numbers)), *geometry)
        for i, _, finish in sums:
            finish(written[i], results[i])
        return results

    return run


def unfinished(launcher: Launcher) -> tuple[Launcher, Sequence[PartialSums]]:
    """For a stage: a launcher that must be given the partial sums as its results, and leaves them as they are."""
    assert isinstance(launcher, partial)
    blocks, geometry, sums = launcher.args
    return partial(launcher.func, blocks, geometry, ()), sums
