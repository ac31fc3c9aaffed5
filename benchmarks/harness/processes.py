"""Measurements that need a process of their own: a cold start, a mock of the driver, or memory from a clean slate."""

import json
import os
import pkgutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from ..kernels import mock_driver
from .settings import CPU, ROOT

_SECONDS = 900  # at most


def last_line_of(code: str, environment: Mapping[str, str]) -> Any:
    """What the code prints last in a fresh process, read as JSON."""
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=_SECONDS)
    if done.returncode:
        raise RuntimeError(done.stderr[-250:])
    return json.loads(done.stdout.splitlines()[-1])


def with_cold_caches(code: str) -> Any:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cold:
        environment = os.environ | {
            "TRITON_CACHE_DIR": f"{cold}/triton",
            "TORCHINDUCTOR_CACHE_DIR": cold,
            "TMPDIR": cold,  # Inductor keeps its precompiled headers there
        }
        environment.pop("TORCHINDUCTOR_COMPILE_THREADS", None)
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
        return last_line_of(code, environment)


def on_triton(measure: Callable[..., list[dict]], *arguments: str | int) -> list[dict]:
    """The rows of `measure(device, *arguments)`, from a fresh process. Without a GPU, the driver is a mock."""
    name = f"{measure.__module__}:{measure.__name__}"
    code = f"from {__name__} import _print_rows; _print_rows({name!r}, *{arguments!r})"
    # `nv.backend` would add a cost of its own.
    return last_line_of(code, os.environ | {"TRITON_INTERPRET": "0", "NVOPS_BACKEND": "triton"})


def _print_rows(name: str, *arguments: str | int) -> None:
    measure = pkgutil.resolve_name(name)
    if torch.cuda.is_available():
        print(json.dumps(measure(torch.device("cuda"), *arguments)))
        return
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # no kernel runs, so torch's operators read whatever was in memory
    with tempfile.TemporaryDirectory() as folder:
        mock_driver.install(Path(folder))
        print(json.dumps([row | {"is_mocked": True} for row in measure(CPU, *arguments)]))
