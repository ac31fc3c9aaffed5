"""Huge pages for large CPU results, as NumPy asks for. Faulting small ones in takes longer than most formulas do."""

import ctypes
import mmap
import sys
from collections.abc import Callable

import torch
from torch import Tensor

from ..task import Buffer

_LEAST = 2**22  # bytes; so many hold a whole huge page, wherever they start
_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None


def with_huge_pages(buffer: Buffer, device: torch.device) -> Callable[[], Tensor]:
    """The buffer's allocator."""
    allocate = buffer.allocator(device)
    size = ctypes.c_size_t(buffer.nbytes)
    if not _LIBC or buffer.nbytes < _LEAST:
        return allocate

    def advised() -> Tensor:
        fresh = allocate()
        first_page = fresh.data_ptr() & -mmap.PAGESIZE
        _LIBC.madvise(ctypes.c_void_p(first_page), size, mmap.MADV_HUGEPAGE)
        return fresh

    return advised
