"""Huge pages for large CPU results, as NumPy asks for. Faulting small ones in takes longer than most formulas do."""

import ctypes
import mmap
import sys

from torch import Tensor

_LEAST = 2**25  # bytes; from here on glibc maps each allocation afresh, so the advice ends with the tensor


def on_huge_pages(fresh: Tensor) -> Tensor:
    if sys.platform == "linux" and fresh.nbytes >= _LEAST:
        start = fresh.data_ptr() & -mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(fresh.nbytes), mmap.MADV_HUGEPAGE)
    return fresh
