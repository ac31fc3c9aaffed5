"""A run is made of parts, and a part of jobs. A job gives rows, and can compile its kernels ahead in workers."""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from ..reporting.tables import Row
from ..reporting.targets import Target
from .settings import Settings

Warm = Callable[[], object]  # compiles kernels. It must pickle


class Job(NamedTuple):
    label: str
    measure: Callable[[], list[Row]]
    warm: Warm | list[Warm] | None = None  # several run side by side
    is_slow_to_warm: bool = False

    @property
    def warm_ups(self) -> list[Warm]:
        if self.warm is None:
            return []
        return self.warm if isinstance(self.warm, list) else [self.warm]


class Part(NamedTuple):
    title: str
    device: Literal["cuda", "cpu", "any"]  # elsewhere it runs only if asked for, and a GPU's targets are not judged
    jobs: Callable[[Settings], list[Job]]
    section: Callable[[list[Row]], Iterable[str]]  # paragraphs of Markdown
    targets: Callable[[list[Row]], Iterable[Target]] = lambda rows: ()


def failure(error: Exception) -> str:
    """The error on one short line."""
    message = " ".join(str(error).split())
    return f"{type(error).__name__}: {message[:300]}"
