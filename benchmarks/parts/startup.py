"""What a fresh process pays once: the import, and a fused function's first call with cold caches."""

import json
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from ..harness.jobs import Job, Part
from ..harness.processes import with_cold_caches
from ..harness.settings import MIB, Settings, cores
from ..harness.timing import synchronize
from ..reporting.estimates import median, ratio
from ..reporting.tables import NAMES, Row, table
from ..reporting.targets import Target
from ..workloads.cases import CASES

_IN_ORDER = ("bias_gelu_dropout", "chain")  # the second finds the compiler loaded
_IMPORT = "import time, torch; t = time.thread_time(); import torch_nvops; print(time.thread_time() - t)"


def _in_fresh_processes(codes: list[str]) -> list:
    with ThreadPoolExecutor(max(1, cores() // 4)) as pool:  # each has four cores to itself
        return list(pool.map(with_cold_caches, codes))


def print_first_calls(contender: str, device: str) -> None:
    """The seconds until forward is done, and until backward is too, for each case."""
    where = torch.device(device)
    seconds = []
    for name in _IN_ORDER:
        inputs, (grad,) = CASES[name].data(8 * MIB, torch.bfloat16, where)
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
    repeats = 4 if cores() >= 16 else 1
    code = "from benchmarks.parts.startup import print_first_calls; print_first_calls({!r}, {!r})"
    pair = [code.format(contender, str(settings.device)) for contender in ("ours", "compiled")]
    runs = _in_fresh_processes(pair * repeats)
    runs_of = {"ours": runs[0::2], "compiled": runs[1::2]}
    rows = []
    for position, name in enumerate(_IN_ORDER):
        for way in ("forward", "both"):
            seconds = {contender: [run[position][way] for run in own] for contender, own in runs_of.items()}
            rows.append({"case": name, "is_first": position == 0, "way": way} | seconds)
    return rows


def _first_call_section(rows: list[Row]) -> Iterator[str]:
    yield (
        "Seconds in a fresh process with empty disk caches, after torch and the device have started. The first "
        "function also pays for loading the compiler, and the second does not."
    )
    lines = [
        [
            f"{'first' if row['is_first'] else 'second'}: {row['case']}",
            "forward" if row["way"] == "forward" else "forward and backward",
            *(f"{median(row[key]):.2f}" for key in ("ours", "compiled")),
        ]
        for row in rows
    ]
    yield table(["function", "call", NAMES["ours"], NAMES["compiled"]], lines, labels=2)


def _first_call_targets(rows: list[Row]) -> Iterator[Target]:
    figures = {row["way"]: ratio(row["ours"], row["compiled"]) for row in rows if row["is_first"]}
    yield Target("First call in a fresh process: time over torch.compile's", 1 / 3, figures, at_most=True)


def _imports(count: int) -> list[Row]:
    _, *seconds = _in_fresh_processes([_IMPORT] * (1 + count))  # the first may have to write the bytecode
    return [{"seconds": seconds}]


def _import_jobs(settings: Settings) -> list[Job]:
    return [Job("fresh processes", partial(_imports, 1 if settings.quick else 5))]


def _import_section(rows: list[Row]) -> Iterator[str]:
    yield f"`import torch_nvops` adds {median(rows[0]['seconds']):.2f} s of CPU time to `import torch`."


def _import_targets(rows: list[Row]) -> Iterator[Target]:
    figures = {"after torch": median(rows[0]["seconds"])} if rows else {}
    yield Target("import torch_nvops: seconds", 0.3, figures, at_most=True)


FIRST_CALL = Part(
    "First call",
    "cuda",
    lambda settings: [] if settings.quick else [Job("fresh processes", partial(_first_calls, settings))],
    _first_call_section,
    _first_call_targets,
)
IMPORT = Part("Import", "any", _import_jobs, _import_section, _import_targets)
