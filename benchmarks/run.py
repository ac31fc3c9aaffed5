"""Runs the parts in turn. Each job is noted as it ends, and each part is written up as it ends."""

import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

import torch

from . import report
from .harness.jobs import Job, failure
from .harness.journal import Journal
from .harness.settings import Settings, describe
from .harness.warming import warm_caches, workers_that_fit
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


def _jobs_of(part: str, settings: Settings) -> dict[str, Job]:
    """By their names in the journal. Two jobs may have the same label."""
    return {
        f"{position}: {job.label}": job
        for position, job in enumerate(PARTS[part].jobs(settings))
        if any(fnmatch(job.label, pattern) for pattern in settings.labels)
    }


def _measure(parts: Sequence[str], settings: Settings, journal: Journal) -> Iterator[tuple[str, list[Row]]]:
    """Compiles for all of these parts at once, and then gives the rows of each in turn."""
    jobs = {part: _jobs_of(part, settings) for part in parts}
    left = {
        part: {name: job for name, job in own.items() if not journal.has_succeeded(part, name)}
        for part, own in jobs.items()
    }
    if settings.on_gpu and any(left.values()):
        with _announced(f"compiling for {', '.join(parts)}"):
            warm_caches([job for own in left.values() for job in own.values()], workers_that_fit())
    for part in parts:
        with _announced(f"{part}, {len(left[part])} of {len(jobs[part])} jobs"):
            for name, job in left[part].items():
                journal.add(part, name, _rows(job))
        yield part, [row for name in jobs[part] for row in journal.rows_of(part, name)]


def run(settings: Settings, parts: Sequence[str], out: Path, resume: bool = False) -> dict:
    """With `resume`, the jobs that succeeded in `out` are not run again, and its other parts stay in the results."""
    machine = describe(settings)
    conditions = {name: value for name, value in machine.items() if name != "date"} | {"quick": settings.quick}
    journal = Journal(out, conditions, resume)
    results: dict = {"run": machine, "quick": settings.quick, "failures": [], "parts": {}}
    if resume and (out / report.JSON).exists():
        results = report.load(out)
    else:
        (out / report.JSON).unlink(missing_ok=True)  # or a later `resume` would take an older run's parts

    # The first part is the headline. It does not wait for the kernels of the others.
    for group in (parts[:1], parts[1:]):
        for part, rows in _measure(group, settings, journal):
            results["parts"][part] = [row for row in rows if "error" not in row]
            results["failures"] = [each for each in results["failures"] if not each.startswith(f"{part}:")]
            results["failures"] += [f"{part}: {row['error']}" for row in rows if "error" in row]
            report.publish(results, out, [part])
    return results
