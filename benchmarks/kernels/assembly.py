"""Compiles a kernel for a GPU that need not be there, and reads its machine code."""

import os
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from torch_nvops._backends.triton.launch import Kernel

Forms = Mapping[str, Any]  # a compiled kernel at each stage: "ptx", "cubin", "amdgcn"
TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
_SASS_LINE = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(?:@!?\w+\s+)?([A-Z][\w.]*)([^;]*);", re.MULTILINE)
_SASS_WIDTHS = {"128": 16, "64": 8, "U16": 2, "S16": 2, "U8": 1, "S8": 1}
_AMD_WIDTHS = {"dwordx4": 16, "dwordx3": 12, "dwordx2": 8, "dword": 4, "short": 2, "byte": 1}


class Resources(NamedTuple):
    """Of one thread."""

    registers: int
    spilled: int  # bytes


class Code(NamedTuple):
    """Counted over a thread's whole code, rarely taken branches included."""

    instructions: int
    widths: Counter[int]  # the loads and stores of global memory, by their bytes
    loops: bool
    in_loop: int = 0  # the instructions of its longest loop, on NVIDIA's GPUs

    @property
    def wide_share(self) -> float:
        return 16 * self.widths[16] / sum(width * count for width, count in self.widths.items())


def as_if_on(target: str) -> AbstractContextManager:
    """A kernel that asks `is_cuda()` hears from the active driver, so the target stands in for that."""
    driver = SimpleNamespace(get_current_target=lambda: TARGETS[target])
    return mock.patch.object(type(triton.runtime.driver), "active", driver)


def compile_for(kernel: Kernel, target: str) -> Forms:
    with as_if_on(target):
        return kernel.compile(TARGETS[target]).asm


def _cuobjdump(option: str, forms: Forms) -> str:
    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    with tempfile.NamedTemporaryFile() as file:
        file.write(forms["cubin"])
        file.flush()
        environment = os.environ | {"NVDISASM_PATH": str(tool.parent)}
        return subprocess.check_output([tool, option, file.name], text=True, env=environment, stderr=subprocess.PIPE)


def _number_after(label: str, text: str) -> int:
    return int(re.findall(rf"{label}:\s*(\d+)", text)[0])


def resources(forms: Forms) -> Resources:
    if "amdgcn" in forms:
        listing = forms["amdgcn"]
        return Resources(_number_after("vgpr_count", listing), 4 * _number_after("vgpr_spill_count", listing))
    usage = _cuobjdump("-res-usage", forms)
    # The stack also holds the arrays that the code declares, as libdevice's sine does for huge arguments.
    arrays = sum(-(-int(size) // 8) * 8 for size in re.findall(r"__local_depot\d+\[(\d+)\]", forms["ptx"]))
    return Resources(_number_after("REG", usage), max(0, _number_after("STACK", usage) - arrays))


class _SassLine(NamedTuple):
    address: int
    opcode: str
    modifiers: list[str]  # "LDG.E.128" has "E" and "128"
    operands: str

    @property
    def is_global_access(self) -> bool:
        return self.opcode in ("LDG", "STG") and "CONSTANT" not in self.modifiers  # not libdevice's tables

    @property
    def width(self) -> int:
        return next((_SASS_WIDTHS[each] for each in self.modifiers if each in _SASS_WIDTHS), 4)


def _sass_lines(listing: str) -> Iterator[_SassLine]:
    for address, instruction, operands in _SASS_LINE.findall(listing):
        opcode, *modifiers = instruction.split(".")
        if opcode != "NOP":
            yield _SassLine(int(address, 16), opcode, modifiers, operands)


def _nvidia(listing: str) -> Code:
    lines = list(_sass_lines(listing))
    loops = []  # the length of each, which a branch backwards closes
    for branch in (line for line in lines if line.opcode == "BRA"):
        start = int(branch.operands.split()[-1], 16)
        if start < branch.address:
            loops.append(sum(start <= line.address <= branch.address for line in lines))
    widths = Counter(line.width for line in lines if line.is_global_access)
    return Code(len(lines), widths, bool(loops), max(loops, default=0))


def _amd(listing: str) -> Code:
    code = re.findall(r"^\t((?:[sv]|ds|global|buffer|scratch)_\w+)", listing, re.MULTILINE)
    accesses = [op for op in code if re.match("(global|buffer)_(load|store)", op)]
    widths = Counter(next(width for name, width in _AMD_WIDTHS.items() if name in op) for op in accesses)
    return Code(len(code), widths, "Loop Header" in listing)


def disassemble(forms: Forms) -> Code:
    return _amd(forms["amdgcn"]) if "amdgcn" in forms else _nvidia(_cuobjdump("-sass", forms))
