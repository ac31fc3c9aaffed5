"""What a fresh process pays once: the import, and a fused function's first call with cold caches."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from ..harness.jobs import Job, Row
from ..harness.settings import ROOT, Settings, cores
from ..harness.timing import synchronize
from ..workloads.cases import CASES, COLUMNS

_IN_ORDER = ("bias_gelu_dropout", "chain")  # the second finds the compiler loaded
_IMPORT = "import time, torch; t = time.perf_counter(); import torch_nvops; print(time.perf_counter() - t)"


def in_fresh_process(code: str) -> object:
    """What the code prints last, as JSON."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cold:
        environment = os.environ | {"TRITON_CACHE_DIR": f"{cold}/triton", "TORCHINDUCTOR_CACHE_DIR": cold}
        environment |= {"TMPDIR": cold}  # Inductor keeps its precompiled headers there
        environment.pop("TORCHINDUCTOR_COMPILE_THREADS", None)
        command = [sys.executable, "-c", code]
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600)
    if done.returncode:
        raise RuntimeError(done.stderr[-250:])
    return json.loads(done.stdout.splitlines()[-1])


def _in_fresh_processes(codes: list[str]) -> list:
    with ThreadPoolExecutor(max(1, cores() // 4)) as pool:  # each has four cores to itself
        return list(pool.map(in_fresh_process, codes))


def print_first_calls(contender: str, device: str) -> None:
    """The seconds until forward is done, and until backward is too, for each case."""
    where, seconds = torch.device(device), []
    for name in _IN_ORDER:
        inputs = CASES[name].inputs((512, COLUMNS), torch.bfloat16, where)
        grad = torch.randn_like(inputs[0])
        # Autograd's first run starts its threads and imports SymPy, whoever wrote the operator.
        torch.autograd.grad(inputs[0] * 2, inputs[0], grad)
        synchronize(where)
        start = time.perf_counter()
        result = (CASES[name].ours if contender == "ours" else torch.compile(CASES[name].eager))(*inputs)
        synchronize(where)
        forward = time.perf_counter() - start
        torch.autograd.grad(result, inputs, grad)
        synchronize(where)
        seconds.append({"forward": forward, "both": time.perf_counter() - start})
    print(json.dumps(seconds))


def _first_calls(settings: Settings) -> list[Row]:
    contenders = ["ours", "compiled"] * (2 if cores() >= 16 else 1)
    code = "from benchmarks.parts.startup import print_first_calls; print_first_calls({!r}, {!r})"
    runs = _in_fresh_processes([code.format(contender, str(settings.device)) for contender in contenders])
    return [
        {"case": name, "is_first": not i, "way": way}
        | {contenders[j]: statistics.mean(run[i][way] for run in runs[j::2]) for j in range(2)}
        for i, name in enumerate(_IN_ORDER)
        for way in ("forward", "both")
    ]


def _import(settings: Settings) -> list[Row]:
    return [{"seconds": statistics.median(_in_fresh_processes([_IMPORT] * (1 if settings.quick else 3)))}]


def first_call(settings: Settings) -> list[Job]:
    return [Job("fresh processes", partial(_first_calls, settings))]


def import_time(settings: Settings) -> list[Job]:
    return [Job("fresh processes", partial(_import, settings))]
