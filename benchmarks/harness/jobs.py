"""A run is a list of jobs. Each gives rows of one part's table, and can compile its kernels ahead in a worker."""

from collections.abc import Callable
from typing import Any, NamedTuple

Row = dict[str, Any]


class Job(NamedTuple):
    label: str
    measure: Callable[[], list[Row]]
    warm: Callable[[], None] | None = None  # it must pickle
    is_slow_to_warm: bool = False


def failure(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
