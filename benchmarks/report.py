"""A run as JSON, as Markdown and as a few lines for the terminal."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from .harness.settings import has
from .parts import PARTS
from .reporting.tables import table
from .reporting.targets import Target

JSON = "results.json"
MARKDOWN = "results.md"
_VERDICTS = (
    "A figure is a median, and its range in brackets holds the middle half of the rounds and the median's 95% "
    "confidence interval. Where the bound lies within that range, the verdict is *unclear*."
)


def judge(results: dict) -> list[Target]:
    """The targets of the parts that ran. A GPU's are left unmeasured by a run on the CPU."""
    targets = []
    for name, rows in results["parts"].items():
        part = PARTS[name]
        is_judged = part.device != "cuda" or results["run"]["gpu"]
        is_complete = not any(failure.startswith(f"{name}:") for failure in results["failures"])
        for target in part.targets(rows if is_judged else []):
            targets.append(target._replace(is_complete=is_complete))
    return targets


def _machine(run: dict) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    return f"{run['gpu'] or 'No GPU'}; {run['cpu']}, {run['threads']} threads; {versions}; {run['date']}."


def _verdicts(targets: list[Target]) -> Iterator[str]:
    yield f"## Targets\n\n{_VERDICTS}"
    lines = [[target.goal, target.verdict, target.evidence] for target in targets]
    yield table(["target", "verdict", "figure"], lines, labels=3)
    for target in targets:
        misses = target.judged("missed")
        if len(misses) > 1:  # the table shows only the worst
            listed = "; ".join(f"{label} {figure:.3f}" for label, figure in misses.items())
            yield f"Missed, of “{target.goal}”: {listed}."


def _paragraphs(results: dict, out: Path) -> Iterator[str]:
    quick = " --quick" if results["quick"] else ""
    command = f"python -m benchmarks{quick} --only {' '.join(results['parts'])}"
    yield f"# Benchmark results\n\nWritten by `{command}`. {_machine(results['run'])}"
    if results["failures"]:
        yield "## Failures\n\n" + "\n".join(f"- {failure}" for failure in results["failures"])
    targets = judge(results)
    if targets:
        yield from _verdicts(targets)
    for name, rows in results["parts"].items():
        if not rows:
            continue
        yield f"## {PARTS[name].title}"
        if (out / f"{name}.png").exists():
            yield f"![The tables below as a plot]({name}.png)"
        yield from PARTS[name].section(rows)


def _to_five_digits(text: str) -> float:
    return float(f"{float(text):.5g}")


def save(results: dict, out: Path) -> None:
    rounded = json.loads(json.dumps(results), parse_float=_to_five_digits)
    one_row_a_line = json.dumps(rounded, separators=(",", ":")).replace("},{", "},\n{")
    (out / JSON).write_text(one_row_a_line + "\n", encoding="utf-8")
    (out / MARKDOWN).write_text("\n\n".join(_paragraphs(rounded, out)) + "\n", encoding="utf-8")


def publish(results: dict, out: Path, changed_parts: Iterable[str]) -> None:
    """Saves the results, with new plots of the parts that have changed."""
    save(results, out)  # first, so that a plot that fails loses nothing
    if has("matplotlib"):
        from .plots import draw

        draw(results, out, changed_parts)
        save(results, out)


def load(out: Path) -> dict:
    return json.loads((out / JSON).read_text(encoding="utf-8"))


def summary(results: dict) -> str:
    targets = judge(results)
    lines = [_machine(results["run"])]
    lines += [f"{target.verdict:<8}{target.goal}: {target.evidence}" for target in targets if target.measured]
    unmeasured = sum(not target.measured for target in targets)
    if unmeasured:
        lines.append(f"{unmeasured} targets of these parts are unmeasured.")
    lines += [f"FAILED {failure}" for failure in results["failures"][:10]]
    return "\n".join(lines)
