"""Fills Triton's and Inductor's disk caches from many processes at once. Compiling is most of a run's work."""

import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path

import torch

from .jobs import Job, failure
from .settings import cores

_SECONDS = 300  # at most
_WORKER_MEMORY = 4 * 2**30


def use_caches(folder: Path) -> None:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
    os.environ.setdefault("TRITON_CACHE_DIR", str(folder / "triton"))  # left unset, Inductor moves it in mid-run
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # or each process starts a pool of its own


def _warm(warm: Callable[[], None]) -> str | None:
    try:
        warm()
    except Exception as error:  # not every exception pickles
        return failure(error)
    finally:
        torch.cuda.empty_cache()
    return None


def warm_caches(jobs: Sequence[Job], folder: Path) -> None:
    """A job that fails here, or for which there is no time, only stays cold: it is run again when it is measured."""
    jobs = sorted((job for job in jobs if job.warm), key=lambda job: not job.is_slow_to_warm)
    workers = min(cores(), torch.cuda.mem_get_info()[0] // _WORKER_MEMORY - 2, len(jobs))
    if workers < 2:
        return
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        labels = {pool.submit(_warm, job.warm): job.label for job in jobs}
        with suppress(TimeoutError):
            for future in as_completed(labels, _SECONDS):
                if error := future.exception() or future.result():
                    print(f"not compiled ahead: {labels[future]}: {error}")
        pool.shutdown(cancel_futures=True)
    # Inductor chose its block sizes by timing them on a crowded device. Let it choose again on a quiet one.
    for choice in folder.rglob("*.best_config"):
        choice.unlink()
