"""What `nv.patch` did, and why it did no more."""

import os
from collections.abc import Sequence
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import nn

STATE = "_nvops_patch"  # the attribute that holds a module's notes. Pickles name it, so it can never change.
EXCLUDED = False
_MAX_LINES = 32  # a number that changes at every step would give a line for each
_TORCH = os.path.dirname(torch.__file__) + os.sep


class Run(NamedTuple):
    """A fused run, and the bytes that its latest call saved: in traffic (an estimate) and in what backward keeps."""

    module: str
    expression: str
    file: str
    line: int
    bytes_moved: int
    bytes_kept: int


class Notes:
    """What is known of one patched module. Its calls add to it."""

    def __init__(self, recompute: bool = False) -> None:
        self.recompute, self.was_called, self.was_hooked = recompute, False, False
        self.outcomes: dict[str, list[Any]] = {}  # by text: the latest decision, and the site of each step

    def __reduce__(self) -> Any:
        return (str, ("recompute",)) if self.recompute else (bool, (True,))  # all that a copy or a pickle keeps

    def add(self, decision: Any, nodes: Sequence[Any]) -> None:
        """A run that ended in this module."""
        if outcome := self.outcomes.get(decision.text):
            outcome[0] = decision
        elif len(self.outcomes) < _MAX_LINES:
            self.outcomes[decision.text] = [decision, [node.site for node in nodes]]

    def leave(self, reason: str) -> None:
        self.outcomes[reason] = [None, [(self,)]]


def notes_of(module: nn.Module) -> Notes | None:
    """None unless the module is patched."""
    state = module.__dict__.get(STATE)
    if state and type(state) is not Notes:
        state = module.__dict__[STATE] = Notes(state == "recompute")
    return state or None


def _place(sites: Sequence[tuple[Notes, CodeType, int]]) -> tuple[str, int]:
    """The file and line of the last step that is not in torch's own code."""
    _, code, offset = next((each for each in sites[::-1] if not each[1].co_filename.startswith(_TORCH)), sites[-1])
    return code.co_filename, next(line or 0 for start, end, line in code.co_lines() if start <= offset < end)


def _size(count: int) -> str:
    return next(
        (f"{count / unit:.1f} {name}" for name, unit in (("MB", 1e6), ("kB", 1e3)) if count >= unit), f"{count} B"
    )


class PatchReport:
    """What `nv.patch` returns. It is live: runs are found as the model is called, and the report then lists them.

    `fused`, `left` and `pending` map a module's name, as in `named_modules()`, to lines of text for people.
    """

    def __init__(self, modules: Sequence[tuple[str, str, Notes, bool]]) -> None:
        """Each module's name, its class's name, its notes, and whether it may have something to fuse."""
        self._modules = modules

    def _outcomes(self, is_fused: bool) -> dict[tuple[str, str], Any]:
        """By module and text. Each belongs to the innermost module that holds all its steps."""
        paths: dict[Notes, Any] = {notes: name.split(".") for name, _, notes, _ in self._modules}
        return {
            (".".join(os.path.commonprefix([paths.get(site[0], []) for site in sites])), text): (decision, sites)  # noqa: RUF071
            for notes in paths
            for text, (decision, sites) in list(notes.outcomes.items())
            if hasattr(decision, "program") == is_fused
        }

    def _by_module(self, lines: Sequence[tuple[str, str]]) -> dict[str, list[str]]:
        grouped: dict[str, list[str]] = {name: [] for name, *_ in self._modules}
        for name, line in lines:
            grouped[name].append(line)
        return {name: own for name, own in grouped.items() if own}

    @property
    def runs(self) -> list[Run]:
        """The fused runs: `module`, `expression`, `file`, `line`, `bytes_moved` and `bytes_kept`."""
        found = self._outcomes(is_fused=True).items()
        return [Run(*key, *_place(sites), fused.bytes_moved, fused.bytes_kept) for key, (fused, sites) in found]

    @property
    def fused(self) -> dict[str, list[str]]:
        """The expressions that have run as one operation."""
        return self._by_module([run[:2] for run in self.runs])

    @property
    def left(self) -> dict[str, list[str]]:
        """Why a function, or a run in it, stays as it was."""
        return self._by_module([*self._outcomes(is_fused=False)])

    @property
    def pending(self) -> dict[str, list[str]]:
        """The modules that may have something to fuse, and have not been called yet."""
        return {name: ["forward"] for name, _, notes, may_fuse in self._modules if may_fuse and not notes.was_called}

    def __repr__(self) -> str:
        described = []
        for name, expression, file, line, moved, kept in self.runs:
            saving = f"{os.path.basename(file)}:{line}: moves {_size(moved)} less, keeps {_size(kept)} less"
            described += [(name, expression), (name, f"    {saving}")]
        fused, pending = self._by_module(described), self.pending
        waiting = {name: list[str]() for name in pending}
        sections = {"Fused": fused, "Pending until the first call": waiting, "Left": self.left}
        count = len(self._modules)
        quiet = count - len({name for section in sections.values() for name in section})
        lines = [f"Modules: {count}; fused: {len(fused)}; pending: {len(pending)}; nothing to fuse: {quiet}"]
        classes = {name: cls for name, cls, *_ in self._modules}
        for title, section in sections.items():
            alike: dict[tuple[str, ...], list[str]] = {}
            for name, texts in section.items():
                alike.setdefault((classes[name], *texts), []).append(name or "the model")
            lines += [f"{title}:"] * bool(alike)
            for (cls, *texts), (first, *others) in alike.items():
                place = f"{first} and {len(others)} more" if others else first
                lines += [f"  {cls}: {place}", *(f"      {text}" for text in texts)]
        return "\n".join(lines)
