"""Chooses the kernels for a task."""

from collections.abc import Callable

from ..task import Sizer, Task
from . import pointwise, rows, staged


def prepare(task: Task, larger: Callable[[], Task | None]) -> Sizer | None:
    """None, if no kernel can run it. `larger` gives the same task with larger leading sizes, if it has any."""
    if task.code.is_staged or staged.chunking().is_needed_by(task.code):
        return staged.prepare(task, larger())
    return rows.prepare(task) if task.code.by_rows else pointwise.prepare(task)
