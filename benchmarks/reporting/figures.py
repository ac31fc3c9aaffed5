"""Reading the rows of a run, and writing Markdown tables."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from ..harness.jobs import Row

Contenders = dict[str, Row]  # one case's rows, by contender
WAYS = ("forward", "backward")


def grouped(rows: Iterable[Row], *keys: str) -> dict[tuple, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[key] for key in keys)].append(row)
    return dict(groups)


def by_case(rows: Iterable[Row]) -> dict[tuple[str, str], Contenders]:
    """By case and dtype, for the cases where we were timed."""
    cases = {key: {row["contender"]: row for row in own} for key, own in grouped(rows, "case", "dtype").items()}
    return {key: contenders for key, contenders in cases.items() if "ours" in contenders}


def time_of(row: Row, way: str) -> float | None:
    """`way` may also be "both"."""
    return sum(row.get(each, 0) for each in WAYS) if way == "both" else row.get(way)


def speedup(contenders: Contenders, peer: str, way: str) -> float | None:
    """The peer's time over ours."""
    theirs = time_of(contenders[peer], way) if peer in contenders else None
    return theirs and theirs / time_of(contenders["ours"], way)


def shown(value: float | None, spec: str, unit: str = "") -> str:
    return "–" if value is None else f"{value:{spec}}{unit}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> str:
    """The first `labels` columns are text, and the others figures."""
    rule = ["---" if i < labels else "--:" for i in range(len(header))]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))
