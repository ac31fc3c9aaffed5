"""Runs the parts in turn, and saves after each."""

import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from tqdm import tqdm

from .harness.jobs import Job, Row, failure
from .harness.settings import Settings, describe
from .harness.warming import use_caches, warm_caches
from .parts import cpu, host, models, sizes, startup, sweep, throughput
from .reporting import report

PARTS: dict[str, Callable[[Settings], list[Job]]] = {
    "fused": throughput.fused,
    "operators": throughput.operators,
    "host": host.jobs,
    "sweep": sweep.jobs,
    "sizes": sizes.jobs,
    "models": models.jobs,
    "first-call": startup.first_call,
    "import": startup.import_time,
    "cpu": cpu.jobs,
}
QUICK_PARTS = [part for part in PARTS if part not in ("sweep", "first-call")]


def _rows(job: Job) -> list[Row]:
    """A failure is reported with the results, so that it costs one row and not the run."""
    torch.manual_seed(0)
    try:
        return job.measure()
    except Exception as error:
        traceback.print_exc()
        return [{"error": f"{job.label}: {failure(error)}"}]


def run(settings: Settings, parts: Sequence[str], out: Path) -> dict:
    jobs = {part: PARTS[part](settings) for part in parts}
    results: dict = {"run": describe(settings), "seconds": {}, "failures": [], "parts": {}}
    progress = partial(tqdm, mininterval=0.1 if sys.stderr.isatty() else 15, ascii=not sys.stderr.isatty())
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        if settings.on_gpu:
            start = time.perf_counter()
            use_caches(Path(caches))
            warm_caches([job for own in jobs.values() for job in own], Path(caches), progress)
            results["seconds"]["compiling"] = time.perf_counter() - start
        with progress(total=sum(map(len, jobs.values()))) as bar:
            for part in filter(jobs.get, jobs):
                start, rows = time.perf_counter(), []
                for job in jobs[part]:
                    bar.set_description(f"{part}: {job.label}", refresh=False)
                    rows += _rows(job)
                    bar.update()
                results["parts"][part] = [row for row in rows if "error" not in row]
                results["failures"] += [f"{part}: {row['error']}" for row in rows if "error" in row]
                results["seconds"][part] = time.perf_counter() - start
                report.save(results, out)
                torch.cuda.empty_cache()
    return results
