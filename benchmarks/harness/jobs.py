"""A run is made of parts, and a part of jobs. A job gives rows, and can compile its kernels ahead in a worker."""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from ..reporting.tables import Row
from ..reporting.targets import Target
from .settings import Settings


class Job(NamedTuple):
    label: str
    measure: Callable[[], list[Row]]
    warm: Callable[[], None] | None = None  # it must pickle
    is_slow_to_warm: bool = False


class Part(NamedTuple):
    title: str
    device: Literal["cuda", "cpu", "any"]  # elsewhere it runs only if asked for, and a GPU's targets are not judged
    jobs: Callable[[Settings], list[Job]]
    section: Callable[[list[Row]], Iterable[str]]  # paragraphs of Markdown
    targets: Callable[[list[Row]], Iterable[Target]] = lambda rows: ()


def failure(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
