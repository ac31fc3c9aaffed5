"""What the host pays while the device always waits: for single calls, for whole models, and as a model goes on.

Each job runs in a process of its own, so that what is new to it is new to every cache.
"""

from collections.abc import Iterator
from functools import partial

from ..harness.jobs import Job, Part
from ..harness.processes import on_triton
from ..harness.settings import Settings, has
from ..reporting.tables import Row
from ..reporting.targets import Target
from . import host_calls, host_growth, host_models

_MOCKED = """\
With no GPU, Triton's launcher calls a mock of the driver, so the driver's own time is left out. Torch's operators
compute on the CPU, on one thread, and the clock is the process's CPU time."""
# Each table's module, with the fields that mark its rows.
_TABLES = {host_calls: {"route"}, host_models: {"model"}, host_growth: {"lengths", "steps"}}


def _jobs(settings: Settings) -> list[Job]:
    if not has("triton"):
        return []
    rounds = 15 if settings.quick else 45
    jobs = [Job("calls", partial(on_triton, host_calls.measure, rounds), partial(on_triton, host_calls.measure, 1))]
    if has("transformers"):
        for name in list(host_models.MODELS)[: 1 if settings.quick else None]:
            measure = partial(on_triton, host_models.measure, name)
            jobs.append(Job(name, partial(measure, rounds), partial(measure, 1), is_slow_to_warm=True))
        lengths = host_growth.LENGTHS // 4 if settings.quick else host_growth.LENGTHS
        jobs.append(Job("lengths", partial(on_triton, host_growth.over_lengths, lengths)))
    jobs.append(Job("scan", partial(on_triton, host_growth.along_a_scan, 5)))
    return jobs


def _marked(rows: list[Row], fields: set[str]) -> list[Row]:
    return [row for row in rows if not fields.isdisjoint(row)]


def _section(rows: list[Row]) -> Iterator[str]:
    yield "Times are medians, among many calls in a row."
    if rows[0].get("is_mocked"):
        yield _MOCKED
    for module, fields in _TABLES.items():
        if _marked(rows, fields):
            yield from module.section(_marked(rows, fields))


def _targets(rows: list[Row]) -> Iterator[Target]:
    for module, fields in _TABLES.items():
        yield from module.targets(_marked(rows, fields))


PART = Part("Host cost", "any", _jobs, _section, _targets)
