"""Runs Triton's compiler and launcher with no GPU, over a libcuda that does nothing, on CPU tensors."""

import ctypes
import os
import subprocess
from pathlib import Path

STREAM = 0x5EED


def install(folder: Path) -> ctypes.CDLL:
    """Builds the library in `folder`. It cannot be undone, so call it in a process of its own."""
    import triton
    from triton.backends.nvidia.driver import CudaDriver

    library = str(folder / "libcuda.so.1")
    source = Path(__file__).with_suffix(".c")
    subprocess.check_call(["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, source])
    os.environ["TRITON_LIBCUDA_PATH"] = str(folder)
    cuda = ctypes.CDLL(library)
    driver = CudaDriver()
    driver.get_current_device = lambda: 0
    driver.get_current_stream = lambda _: STREAM
    driver.get_device_capability = lambda _: (9, 0)
    triton.runtime.driver.set_active(driver)
    return cuda
