"""How a spelling gets a seed, although it runs only once for many calls.

A spelling says how the seed is drawn, and leaves the drawing to whoever records it:

    seed = seed_from(partial(draw_seed, device), device)

The recorder draws at every call, in the program's own order, and passes the seed as one more operand.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

Draw = Callable[[], Tensor]  # gives an int64 tensor without dimensions
Supplier = Callable[[Draw, torch.device], Tensor]


class _Thread(threading.local):
    supplier: Supplier | None = None


_thread = _Thread()


def seed_from(draw: Draw, device: torch.device) -> Tensor:
    """`draw` may be kept and called again, so it must read any state only when it is called."""
    supplier = _thread.supplier
    return draw() if supplier is None else supplier(draw, device)


@contextmanager
def seeds_supplied_by(supplier: Supplier) -> Iterator[None]:
    outer = _thread.supplier
    _thread.supplier = supplier
    try:
        yield
    finally:
        _thread.supplier = outer
