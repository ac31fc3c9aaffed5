"""Reading the rows of a run, and writing Markdown tables."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

Row = dict[str, Any]  # a time is the list of its samples in µs, one for each round
NAMES = {
    "ours": "nvops",
    "recompute": "nvops with recompute",
    "eager": "eager",
    "compiled": "torch.compile",
    "liger": "Liger",
}


def grouped(rows: Iterable[Row], *keys: str) -> dict[tuple, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[key] for key in keys)].append(row)
    return dict(groups)


def by_contender(rows: Iterable[Row], *keys: str) -> dict[tuple, dict[str, Row]]:
    """The groups in which we were measured."""
    groups = {key: {row["contender"]: row for row in own} for key, own in grouped(rows, *keys).items()}
    return {key: contenders for key, contenders in groups.items() if "ours" in contenders}


def shown(value: Any, spec: str) -> str:
    return "–" if value is None else format(value, spec)


def table(header: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> str:
    """The first `labels` columns are text, and the others figures."""
    rule = ["---" if i < labels else "--:" for i in range(len(header))]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))
