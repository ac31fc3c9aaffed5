"""We call Triton's launcher ourselves. Over a mock of libcuda, the kernel must get the very arguments that we gave."""

import ctypes
import multiprocessing
import re
import struct
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
import triton

import torch_nvops as nv
from benchmarks.kernels import mock_driver
from benchmarks.kernels.assembly import TARGETS
from benchmarks.kernels.launches import replaced_loader
from torch_nvops._backends.triton import launch as triton_launch

from ..conftest import GPU

pytestmark = pytest.mark.slow

FORMATS = {torch.float32: "f", torch.float64: "d", torch.int32: "i", torch.int64: "q", torch.bool: "?"}


def packed(types, values):
    for kind, value in zip(types, values, strict=True):
        if isinstance(kind, tuple):
            yield from packed(kind, value)
        else:
            yield struct.pack(FORMATS[kind], value) if kind in FORMATS else struct.pack("P", value.data_ptr())


def call_everything():
    x, bias = (torch.ones(shape, dtype=torch.bfloat16, requires_grad=True) for shape in [(64, 128), (128,)])
    nv.fuse(lambda x, bias: nv.dropout(nv.elu(x + bias, 2), 0.25))(x, bias).backward(x)
    nv.fuse(lambda x: torch.where((x > 2**40) & True, x * 0.1, 7))(torch.ones(3, dtype=torch.int64))
    nv.leaky_relu(torch.ones(3, dtype=torch.float64), 0.1)
    nv.maxout(x, 2).sum().backward()
    nv.fill_normal((5, 3), 0.1, 2, seed=-1)
    nv.fill_linspace((5, 3), 2**53 + 1, (3, -1), dtype=torch.int64)


def launches_over_the_mock(folder):
    """For each launch, alone and then under Triton's profiler: what the driver got, and what it should have."""
    cuda, received, expected, heard = mock_driver.install(folder), [], [], []

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))
    def on_launch(config, parameters):
        blocks, _, _, threads, _, _, _, stream = struct.unpack("7IP", ctypes.string_at(config, 40))
        sizes = expected[-1].pop()
        received.append([blocks, threads, stream, [ctypes.string_at(parameters[i], n) for i, n in enumerate(sizes)]])

    def load(kernel, device, real=triton_launch.load):
        ptx, launch = kernel.compile(TARGETS["sm_90"]).asm["ptx"], real(kernel, device)
        declared = re.findall(r"\.param \.[a-z](\d+)", ptx[ptx.index(".entry") :].partition(")")[0])
        sizes = [-(-int(bits) // 8) for bits in declared[:-2]]  # Triton adds two pointers to scratch memory

        def noted(blocks, *arguments):
            expected.append(
                [blocks, 32 * kernel.warps, mock_driver.STREAM, list(packed(kernel.arguments, arguments)), sizes]
            )
            launch(blocks, *arguments)

        return noted

    ctypes.c_void_p.in_dll(cuda, "on_launch").value = ctypes.cast(on_launch, ctypes.c_void_p).value
    with replaced_loader(load):
        call_everything()
        triton.knobs.runtime.launch_enter_hook.add(heard.append)
        call_everything()
    return received, expected, len(heard)


@pytest.mark.skipif(GPU, reason="every other test launches for real")
def test_the_driver_gets_our_arguments(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        received, expected, heard = pool.submit(launches_over_the_mock, tmp_path).result()
    assert len(received) == 2 * 9
    assert received == expected
    assert heard == 9
