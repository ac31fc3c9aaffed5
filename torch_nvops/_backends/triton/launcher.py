"""One call's work on the host: allocate the results, launch the kernel, and finish its sums."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..._ir.graph import picker
from .launch import Launch
from .steps import Unrolled


class PartialSums(NamedTuple):
    result: int  # the one whose place they take in the kernel
    allocate: Callable[[], Tensor]
    finish: Callable[[Tensor, Tensor], None]


def launcher_of(launch: Launch, pointers: Sequence[int], unrolled: Unrolled) -> Callable[..., list[Tensor]]:
    """A `Launcher`, once it is given the blocks, the kernel's last arguments and the partial sums.

    The kernel's pointers are these places in `[*results, *tensors]`.
    """
    pick_pointers, constants, pick_numbers = picker(pointers), unrolled.constants, unrolled.pick_numbers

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
