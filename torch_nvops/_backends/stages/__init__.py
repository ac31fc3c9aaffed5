"""Splits a task whose reductions no one launch can hold into *stages*, each of which is an ordinary task.

A *pass* walks a large domain. It may write results, and may *fold* values into smaller ones: sum them,
or take their maximum or moments. A *finish* reads what was folded and does the small steps that follow.
For `silu((x − x.mean(0)) * w)`:

    pass      reads x                 folds   s = Σ x
    finish    reads s                 writes  m = s / count
    pass      reads x, m and w        writes  silu((x − m) * w)

A large value is never written for a later stage, which computes it again from the inputs. All of this
happens beneath autograd, to forward and backward code alike, so a call stays one node with one plan.

    sizes.py      with the sizes known, drops the sums that have one term, and lays groups out as a dimension
    as_rows.py    turns a short reduction over other dimensions into one along rows
    wide_rows.py  turns a reduction of a very wide row into reductions of its chunks, and one of theirs
    stores.py     marks the values that pass from one stage to another
    schedule.py   shares those values among as few stages as it can, and makes a task of each
"""

from ..task import Task
from .as_rows import LongestRows, as_rows
from .operations import short_form
from .schedule import Split, Stage, scheduled
from .sizes import with_sizes
from .stores import with_stores
from .wide_rows import Chunking, in_chunks

__all__ = ["Chunking", "LongestRows", "Split", "Stage", "short_form", "split"]


def split(task: Task, chunking: Chunking | None = None, longest: LongestRows | None = None) -> Split | None:
    """None, if a tensor is empty, or if dimensions are cut into groups in more ways than one.

    A back end whose blocks hold rows says how long those may be.
    """
    sized = with_sizes(task)
    if sized is None:
        return None
    if longest:
        sized = as_rows(sized, longest)
    if chunking and chunking.is_needed_by(sized.code):
        sized = sized._replace(code=in_chunks(sized.code, chunking))
    return scheduled(task, sized._replace(code=with_stores(sized)), chunking)
