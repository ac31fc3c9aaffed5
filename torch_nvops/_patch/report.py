"""What `nv.patch` did, and why it did no more."""

from collections.abc import Sequence


class Notes:
    """What is known of one module. Its calls add to it."""

    def __init__(self, expected: Sequence[str] = ()) -> None:
        self.expected = list(expected)  # the runs that were seen when it was patched, until its first call
        self.fused: dict[str, None] = {}
        self.left: dict[str, None] = {}

    def fuse(self, expression: str) -> None:
        _add(self.fused, expression)

    def leave(self, reason: str) -> None:
        _add(self.left, reason)


def _add(lines: dict[str, None], line: str) -> None:
    if len(lines) < 16:  # a number that changes at every step would give a line for each
        lines[line] = None


class PatchReport:
    """What `nv.patch` returns. It is live: a module is traced when it is called, and the report then tells the outcome.

    `fused`, `left` and `pending` map a module's name, as in `named_modules()`, to lines of text for people.
    """

    def __init__(self, modules: Sequence[tuple[str, str, Notes]]) -> None:
        self._modules = modules

    @property
    def fused(self) -> dict[str, list[str]]:
        """The expressions that have run as one operation."""
        return {name: list(notes.fused) for name, _, notes in self._modules if notes.fused}

    @property
    def left(self) -> dict[str, list[str]]:
        """Why a forward, or a run in it, stays as it was."""
        return {name: list(notes.left) for name, _, notes in self._modules if notes.left}

    @property
    def pending(self) -> dict[str, list[str]]:
        """The runs found in modules that have not been called yet."""
        return {name: list(notes.expected) for name, _, notes in self._modules if notes.expected}

    def __repr__(self) -> str:
        sections = {"Fused": self.fused, "Pending until the first call": self.pending, "Left": self.left}
        count = len(self._modules)
        quiet = count - len({name for section in sections.values() for name in section})
        lines = [f"Modules: {count}; fused: {len(self.fused)}; pending: {len(self.pending)}; nothing to fuse: {quiet}"]
        classes = {name: cls for name, cls, _ in self._modules}
        for title, section in sections.items():
            alike: dict[tuple[str, ...], list[str]] = {}
            for name, texts in section.items():
                alike.setdefault((classes[name], *texts), []).append(name or "the model")
            lines += [f"{title}:"] * bool(alike)
            for (cls, *texts), (first, *others) in alike.items():
                place = f"{first} and {len(others)} more" if others else first
                lines += [f"  {cls}: {place}", *(f"      {text}" for text in texts)]
        return "\n".join(lines)
