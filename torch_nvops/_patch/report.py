"""What `nv.patch` did, and why it did no more. It is worked out from the modules' journals whenever it is read."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from .._fuse.printing import describe
from .._record.signatures import Line
from .dropping import DROPPED
from .helpers.natives import LeftToTorch
from .install import may_fuse
from .journal import EXCLUDED, STATE, Event, Journal, Notes, notes_in
from .runs.actions import TorchCall
from .runs.costs import estimate_savings
from .runs.fusion import Fusion

_INPUT_NAMES = "xyzuvwabcdefgh"
_MOST_PRINTED = 20  # kinds of things that were left
_WORTH_PRINTING = 1000  # times less than the plain step moves in all that the report tells of
_NOT_LISTED = "empty", "new_empty", "grouped_mm"  # they only allocate, or are products


class Run(NamedTuple):
    """A fused run, and the bytes that its latest call saved: in traffic (an estimate) and in what backward keeps."""

    module: str
    expression: str
    file: str
    line: int
    bytes_moved: int
    bytes_kept: int


class Unfused(NamedTuple):
    """Something that ran as it is, and the bytes that it moved (an estimate; 0 where they are not known)."""

    module: str
    reason: str
    file: str
    line: int
    bytes_moved: int


class _Module(NamedTuple):
    name: str
    class_name: str
    notes: Notes | None
    fixed_reason: str  # why it is never fused, if so
    may_fuse: bool
    has_code: bool  # a ModuleList has none


def _describe_modules(model: nn.Module) -> list[_Module]:
    found = []
    for name, module in model.named_modules():
        reason = "excluded" if module.__dict__.get(STATE) is EXCLUDED else ""
        if isinstance(module, torch.jit.ScriptModule):
            reason = "its forward is not a Python function"
        notes = notes_in(module)
        has_children = next(module.children(), None) is not None
        is_wanted = notes is not None and ("forward" in vars(module) or may_fuse(type(module), has_children))
        has_code = not isinstance(module, nn.ModuleList | nn.ModuleDict)
        found.append(_Module(name, type(module).__name__, notes, reason, is_wanted, has_code))
    return found


def _line_of(event: Event, lines: Sequence[Line | None]) -> Line:
    """The last of these that is in the model's own code, or else where that code called the module."""
    known = [line for line in reversed(lines) if line]
    own = [line for line in known if not line.is_torchs]
    return next(filter(None, (*own, event.last.line, *known)), Line("", 0))


def _expression(event: Event) -> str:
    launch, numbers, _ = event.detail
    if launch.as_written:
        launch, numbers = launch.as_written, launch.as_written.numbers
    inputs = sorted({source.position for source in launch.sources}, key=event.source.order_of_inputs.index)
    ranks = [inputs.index(source.position) for source in launch.sources]
    names = [_INPUT_NAMES[rank] if rank < len(_INPUT_NAMES) else f"x{rank}" for rank in ranks]
    return "; ".join(describe(launch.program, names, numbers).splitlines())


def _size(count: int) -> str:
    for name, unit in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if abs(count) >= unit:
            return f"{count / unit:.1f} {name}"
    return f"{count} B"


def _change(count: int) -> str:
    return f"{_size(abs(count))} {'less' if count >= 0 else 'more'}"


def _by_module(modules: Sequence[_Module], lines: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    grouped: dict[str, dict[str, None]] = {module.name: {} for module in modules}
    for name, line in lines:
        grouped[name][line] = None
    return {name: list(own) for name, own in grouped.items() if own}


class _Reading:
    """A model's journals as they stand now."""

    def __init__(self, modules: Sequence[_Module]) -> None:
        self.modules = modules
        self._paths = {module.notes: module.name.split(".") for module in modules if module.notes}
        self._mere_lists = {module.name for module in modules if module.name and not module.has_code}
        journals = {notes.journal: None for notes in self._paths if notes.journal}
        self._journals: list[Journal] = sorted(journals, key=lambda journal: journal.stamp)

    def _ours(self, events: Iterable[Any]) -> Iterator[Event]:
        return (event for event in map(Event._make, events) if event.last.notes in self._paths)

    def history(self) -> list[Event]:
        return [event for journal in self._journals for event in self._ours(list(journal.history.values()))]

    def latest(self) -> list[Event]:
        """The model's latest call, and those of its parts that have been called on their own since."""
        root = self.modules[0].notes
        since = root.journal.stamp if root and root.journal else 0
        return [event for each in self._journals if each.stamp >= since for event in self._ours(each.latest)]

    def _module_of(self, event: Event) -> str:
        """The innermost one whose code runs all its steps."""
        paths: Any = [self._paths.get(place.notes, []) for place in (event.first, event.last)]
        name = ".".join(os.path.commonprefix(paths))  # noqa: RUF071
        while name in self._mere_lists:
            name = name.rpartition(".")[0]
        return name

    def runs(self, events: Iterable[Event]) -> Iterator[Run]:
        for event in events:
            fusion = event.source
            if type(fusion) is Fusion:
                unfused = fusion.unfused(event.sizes)
                launch, _, may_keep = event.detail
                savings = estimate_savings(unfused, fusion.all_steps, launch, fusion.results, event.plan)
                kept = savings.bytes_kept if may_keep else 0  # inside a checkpoint, torch keeps nothing either
                line = _line_of(event, [each.kind.callee.line for each in event.sizes])
                yield Run(self._module_of(event), _expression(event), *line, savings.bytes_moved, kept)

    def unfused(self, events: Iterable[Event]) -> Iterator[Unfused]:
        for event in events:
            source, module = event.source, self._module_of(event)
            if type(source) is TorchCall:
                line = _line_of(event, [event.sizes[0].kind.callee.line])
                moved = source.unfused(event.sizes[0]).moved
                for place, reason in enumerate(source.reasons):
                    yield Unfused(module, reason, *line, 0 if place else moved)
            elif type(source) is LeftToTorch and not source.name.startswith(_NOT_LISTED):
                reason = f"{source.name}: there is no fused form of this call"
                yield Unfused(module, reason, *_line_of(event, [source.line]), event.sizes)
            elif type(source) is str and source is not DROPPED:
                yield Unfused(module, source, *_line_of(event, [event.detail]), 0)


class PatchReport:
    """What `nv.patch` returns. It is live: it follows the model as that is called, changed or unpatched.

    `fused`, `left` and `pending` map a module's name, as in `named_modules()`, to lines of text for people. They and
    `runs` tell of all calls so far. The totals, `unfused` and the printed form tell of the latest step.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)
        self._modules = _describe_modules(model)  # as last seen, in case the model is deleted

    def _read(self) -> _Reading:
        model = self._model()
        if model is not None:
            self._modules = _describe_modules(model)
        return _Reading(self._modules)

    @property
    def runs(self) -> list[Run]:
        """The fused runs: `module`, `expression`, `file`, `line`, `bytes_moved` and `bytes_kept`."""
        reading = self._read()
        by_text = {run[:2]: run for run in reading.runs([*reading.history(), *reading.latest()])}
        return list(by_text.values())

    @property
    def fused(self) -> dict[str, list[str]]:
        """The expressions that have run as one operation."""
        runs = self.runs
        return _by_module(self._modules, [(run.module, run.expression) for run in runs])

    @property
    def left(self) -> dict[str, list[str]]:
        """Why a function, or a step in it, stays as it was."""
        reading = self._read()
        fixed = [(module.name, module.fixed_reason) for module in reading.modules if module.fixed_reason]
        found = [(each.module, each.reason) for each in reading.unfused(reading.history())]
        return _by_module(reading.modules, fixed + found)

    @property
    def pending(self) -> dict[str, list[str]]:
        """The modules that may have something to fuse, and have not been called yet."""
        modules = self._read().modules
        return {each.name: ["forward"] for each in modules if each.may_fuse and each.notes and not each.notes.journal}

    @property
    def unfused(self) -> list[Unfused]:
        """What the latest step left as it was, largest first: `module`, `reason`, `file`, `line`, `bytes_moved`."""
        reading = self._read()
        moved: dict[tuple[Any, ...], int] = {}
        for *where, count in reading.unfused(reading.latest()):
            moved[tuple(where)] = moved.get(tuple(where), 0) + count  # type: ignore[operator]
        found = [Unfused(*where, count) for where, count in moved.items()]  # type: ignore[call-arg]
        found += [Unfused(each.name, each.fixed_reason, "", 0, 0) for each in reading.modules if each.fixed_reason]
        return sorted(found, key=lambda each: -each.bytes_moved)

    def _totals(self) -> tuple[int, int]:
        reading = self._read()
        events = reading.latest()
        runs = list(reading.runs(events))
        dropped = [event.sizes for event in events if event.source is DROPPED]
        moved = sum(run.bytes_moved for run in runs) - sum(remaking for _, remaking in dropped)
        return moved, sum(run.bytes_kept for run in runs) + sum(size for size, _ in dropped)

    @property
    def bytes_moved(self) -> int:
        """How much less the latest step moved than the plain model's, with what recomputation added. An estimate."""
        return self._totals()[0]

    @property
    def bytes_kept(self) -> int:
        """How much less the latest step kept for backward, with what recomputation dropped."""
        return self._totals()[1]

    def __repr__(self) -> str:
        reading = self._read()
        classes = {module.name: module.class_name for module in reading.modules}
        runs = {run[:2]: run for run in reading.runs(reading.latest())}
        fused = _by_module(reading.modules, [(run.module, _printed_run(run)) for run in runs.values()])
        unfused, pending = self.unfused, self.pending

        moved, kept = self._totals()
        quiet = len(classes.keys() - fused.keys() - pending.keys() - {each.module for each in unfused})
        lines = [f"Latest step: moves {_change(moved)}, keeps {_change(kept)}"]
        if not any(module.notes and module.notes.journal for module in reading.modules):
            lines = ["No step yet" if any(module.notes for module in reading.modules) else "Not patched"]
        lines.append(f"Modules: {len(classes)}; fused: {len(fused)}; pending: {len(pending)}; nothing to fuse: {quiet}")
        lines += _left_section(unfused, classes, moved)
        lines += _section("Fused", fused, classes)
        lines += _section("Pending until the first call", {name: [] for name in pending}, classes)
        return "\n".join(lines)


def _printed_run(run: Run) -> str:
    savings = f"moves {_change(run.bytes_moved)}, keeps {_change(run.bytes_kept)}"
    return f"{run.expression}\n          {os.path.basename(run.file)}:{run.line}: {savings}"


def _heading(class_name: str, names: Sequence[str]) -> str:
    first, others = names[0] or "the model", len(names) - 1
    return f"  {class_name}: {first} and {others} more" if others else f"  {class_name}: {first}"


def _section(title: str, texts: dict[str, list[str]], classes: dict[str, str]) -> list[str]:
    """Modules of one class with the same texts are listed once."""
    alike: dict[tuple[str, ...], list[str]] = {}
    for name, own in texts.items():
        alike.setdefault((classes[name], *own), []).append(name)
    lines = [f"{title}:"] if alike else []
    for (class_name, *own), names in alike.items():
        lines += [_heading(class_name, names), *(f"      {text}" for text in own)]
    return lines


def _left_section(unfused: Sequence[Unfused], classes: dict[str, str], bytes_saved: int) -> list[str]:
    """What moves next to nothing, as the arithmetic on positions and masks does, is only counted."""
    least = (max(bytes_saved, 0) + sum(each.bytes_moved for each in unfused)) / _WORTH_PRINTING
    alike: dict[tuple[str, str, str, int], list[Unfused]] = {}
    for each in unfused:
        alike.setdefault((classes[each.module], each.reason, each.file, each.line), []).append(each)
    groups = sorted(alike.values(), key=lambda group: -sum(each.bytes_moved for each in group))
    printed = [group for group in groups if not 0 < sum(each.bytes_moved for each in group) < least][:_MOST_PRINTED]

    lines = ["Left, largest first:"] if groups else []
    for group in printed:
        first, moved = group[0], sum(each.bytes_moved for each in group)
        lines += [_heading(classes[first.module], [each.module for each in group]), f"      {first.reason}"]
        if first.file:
            lines.append(
                f"          {os.path.basename(first.file)}:{first.line}" + f": moves {_size(moved)}" * (moved > 0)
            )
    if len(groups) > len(printed):
        lines.append(f"  {len(groups) - len(printed)} small ones, which `unfused` lists")
    return lines
