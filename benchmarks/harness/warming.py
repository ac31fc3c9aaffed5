"""Fills Triton's and Inductor's disk caches from many processes at once. Compiling is most of a run's work."""

import multiprocessing
import os
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path

import torch

from .jobs import Job, Warm, failure
from .settings import cores

_SECONDS = 300  # at most
_WORKER_MEMORY = 4 * 2**30


def use_caches(folder: Path) -> None:
    """Both compilers key their caches by the source, so the folder can be kept across changes to the code."""
    folder = folder.resolve()
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
    os.environ.setdefault("TRITON_CACHE_DIR", str(folder / "triton"))  # left unset, Inductor moves it in mid-run
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # or each process starts a pool of its own


def _error_of(warm: Warm) -> str | None:
    try:
        warm()
    except Exception as error:  # not every exception pickles
        return failure(error)
    finally:
        torch.cuda.empty_cache()
    return None


def workers_that_fit() -> int:
    free_memory, _ = torch.cuda.mem_get_info()
    return min(cores(), free_memory // _WORKER_MEMORY - 2)


def warm_caches(jobs: Sequence[Job], workers: int) -> None:
    """A job that fails here, or for which there is no time, only stays cold: it compiles when it is measured."""
    slowest_first = sorted(jobs, key=lambda job: not job.is_slow_to_warm)
    warm_ups = [(job.label, warm) for job in slowest_first for warm in job.warm_ups]
    workers = min(workers, len(warm_ups))
    if workers < 2:
        return
    start = time.time()
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        labels = {pool.submit(_error_of, warm): label for label, warm in warm_ups}
        with suppress(TimeoutError):
            for future in as_completed(labels, _SECONDS):
                error = future.exception() or future.result()
                if error:
                    print(f"not compiled ahead: {labels[future]}: {error}")
        pool.shutdown(cancel_futures=True)
    _forget_block_sizes(since=start)


def _forget_block_sizes(since: float) -> None:
    """Inductor chose its block sizes by timing them on a crowded device. Let it choose again on a quiet one."""
    folder = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    for choice in Path(folder).rglob("*.best_config") if folder else ():
        if choice.stat().st_mtime >= since:
            choice.unlink()
