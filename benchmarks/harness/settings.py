"""How much a run measures, and the machine that it runs on."""

import importlib.util
import os
import platform
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import torch

from torch_nvops._backends import backend_for, forced_backend

from ..workloads import EVERY_CASE
from ..workloads.cases import FUSED, MAXOUTS, SUMS, Case
from ..workloads.losses import LOSSES
from ..workloads.rows import OTHER_WIDTHS, ROWS
from ..workloads.stages import GROUP_NORMS, WIDE_ROWS

MIB = 2**20
CPU = torch.device("cpu")
ROOT = Path(__file__).parents[2]
_QUICK_CASES = ("relu", "gelu_erf", "tanh", "maxout", "fill_normal", "swiglu", "bias_gelu_dropout", "chain", "rms_norm")
# torch.compile takes seconds for each case, so of the single operators it gets only the commonest.
_EXPRESSIONS = (*MAXOUTS, *FUSED, *SUMS, *ROWS, *OTHER_WIDTHS, *GROUP_NORMS, *WIDE_ROWS, *LOSSES)
_COMPILED_CASES = ("relu", "gelu_erf", "silu", "tanh", *(case.name for case in _EXPRESSIONS))


@dataclass(frozen=True)
class Settings:
    device: torch.device
    quick: bool
    size: int  # bytes in a result
    rounds: int
    cases: tuple[str, ...]
    compiled: tuple[str, ...]  # the cases that torch.compile also runs
    dtypes: tuple[torch.dtype, ...] = (torch.bfloat16, torch.float32)
    is_tiny: bool = False  # a rehearsal, on the least that runs
    labels: tuple[str, ...] = ("*",)  # glob patterns of the jobs to run

    @classmethod
    def choose(cls, device: torch.device, quick: bool) -> "Settings":
        cases = _QUICK_CASES if quick else tuple(EVERY_CASE)
        if device.type == "cuda":
            return cls(device, quick, 256 * MIB, 15, cases, _COMPILED_CASES)
        if quick:
            return cls(device, quick, 8 * MIB, 5, cases, ("swiglu",), (torch.float32,))
        return cls(device, quick, 32 * MIB, 5, cases, _COMPILED_CASES)

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def on_triton(self) -> bool:
        return backend_for(self.device, forced_backend()) == "triton"

    def chosen(self, cases: Iterable[Case]) -> list[str]:
        return [case.name for case in cases if case.name in self.cases]


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def has(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if "model name" in line), platform.machine())


def _versions() -> dict[str, str]:
    found = {"Python": platform.python_version(), "torch": str(torch.__version__)}
    for package in ("triton", "liger-kernel", "transformers", "peft", "diffusers"):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def describe(settings: Settings) -> dict:
    return {
        "date": time.strftime("%Y-%m-%d", time.gmtime()),
        "gpu": torch.cuda.get_device_name(settings.device) if settings.on_gpu else None,
        "cpu": _processor(),
        "threads": torch.get_num_threads(),
        "versions": _versions(),
    }
