"""Runs the parts in turn, and saves after each."""

import sys
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from . import report
from .harness.jobs import Job, failure
from .harness.settings import Settings, describe
from .harness.warming import use_caches, warm_caches
from .parts import PARTS
from .reporting.tables import Row


def _rows(job: Job) -> list[Row]:
    """A failure is reported with the results, so that it costs one row and not the run."""
    torch.manual_seed(0)
    try:
        return job.measure()
    except Exception as error:
        traceback.print_exc()
        return [{"error": f"{job.label}: {failure(error)}"}]
    finally:
        torch.cuda.empty_cache()


@contextmanager
def _announced(stage: str) -> Iterator[None]:
    start = time.perf_counter()
    print(f"{stage} ...", file=sys.stderr, flush=True)
    yield
    print(f"{stage} took {time.perf_counter() - start:.0f} s", file=sys.stderr)


def run(settings: Settings, parts: Sequence[str], out: Path) -> dict:
    jobs = {part: PARTS[part].jobs(settings) for part in parts}
    results: dict = {"run": describe(settings), "quick": settings.quick, "failures": [], "parts": {}}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        if settings.on_gpu:
            use_caches(Path(caches))
            with _announced("compiling"):
                warm_caches([job for own in jobs.values() for job in own], Path(caches))
        for part, own in jobs.items():
            with _announced(f"{part}, {len(own)} jobs"):
                rows = [row for job in own for row in _rows(job)]
            results["parts"][part] = [row for row in rows if "error" not in row]
            results["failures"] += [f"{part}: {row['error']}" for row in rows if "error" in row]
            report.save(results, out)
    return results
