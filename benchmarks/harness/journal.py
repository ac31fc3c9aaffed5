"""The rows of each finished job, written as it ends, so that a run that was cut off can go on.

The file has one JSON object on each line. The first says where the run was made, and each other is a job:

    {"gpu": "NVIDIA H100", "cpu": "...", "versions": {...}, "quick": false}
    {"part": "models", "job": "0: Qwen3-0.6B", "rows": [...]}
"""

import json
from contextlib import suppress
from pathlib import Path

from ..reporting.tables import Row

FILE = "jobs.jsonl"


class OtherConditions(Exception):
    """The run to resume was made on another machine, with other versions, or with another sample of the cases."""


class Journal:
    def __init__(self, folder: Path, conditions: dict, resume: bool) -> None:
        self._path = folder / FILE
        self._rows: dict[tuple[str, str], list[Row]] = {}
        earlier_conditions, *entries = (self._read() if resume else []) or [conditions]
        if earlier_conditions != conditions:
            differing = [name for name, value in conditions.items() if earlier_conditions.get(name) != value]
            raise OtherConditions(f"{self._path} is of a run that differs in: {', '.join(differing)}")
        self._path.write_text(json.dumps(conditions) + "\n", encoding="utf-8")
        for entry in entries:
            self.add(entry["part"], entry["job"], entry["rows"])

    def _read(self) -> list[dict]:
        entries = []
        with suppress(FileNotFoundError, json.JSONDecodeError):  # the last line may have been cut off
            for line in self._path.read_text(encoding="utf-8").splitlines():
                entries.append(json.loads(line))
        return entries

    def add(self, part: str, job: str, rows: list[Row]) -> None:
        self._rows[part, job] = rows
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"part": part, "job": job, "rows": rows}) + "\n")

    def has_succeeded(self, part: str, job: str) -> bool:
        rows = self._rows.get((part, job))
        return rows is not None and not any("error" in row for row in rows)

    def rows_of(self, part: str, job: str) -> list[Row]:
        return self._rows[part, job]
