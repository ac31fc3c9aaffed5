"""A run as JSON, as Markdown and as a few lines for the terminal."""

import json
from collections.abc import Iterator
from pathlib import Path

from .parts import PARTS
from .reporting.tables import table
from .reporting.targets import Target

JSON, MARKDOWN = "results.json", "results.md"
_VERDICTS = (
    "A figure is a median, and its range in brackets holds the middle half of the rounds and the median's 95% "
    "confidence interval. Where the bound lies within that range, the verdict is *unclear*."
)


def judge(results: dict) -> list[Target]:
    """The targets of the parts that ran. A GPU's are left unmeasured by a run on the CPU."""
    targets = []
    for name, rows in results["parts"].items():
        is_judged = PARTS[name].device != "cuda" or results["run"]["gpu"]
        is_complete = not any(failure.startswith(f"{name}:") for failure in results["failures"])
        targets += [each._replace(is_complete=is_complete) for each in PARTS[name].targets(rows if is_judged else [])]
    return targets


def _machine(run: dict) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    return f"{run['gpu'] or 'No GPU'}; {run['cpu']}, {run['threads']} threads; {versions}; {run['date']}."


def _paragraphs(results: dict, out: Path) -> Iterator[str]:
    command = f"python -m benchmarks{' --quick' * results['quick']} --only {' '.join(results['parts'])}"
    yield f"# Benchmark results\n\nWritten by `{command}`. {_machine(results['run'])}"
    if results["failures"]:
        yield "## Failures\n\n" + "\n".join(f"- {failure}" for failure in results["failures"])
    if targets := judge(results):
        yield f"## Targets\n\n{_VERDICTS}"
        yield table(["target", "verdict", "figure"], [[each.goal, each.verdict, each.evidence] for each in targets], 3)
    for target in targets:
        if len(misses := target.judged("missed")) > 1:
            yield f"Missed, of “{target.goal}”: " + "; ".join(f"{key} {misses[key]:.3f}" for key in misses) + "."
    for name, rows in results["parts"].items():
        if rows:
            yield f"## {PARTS[name].title}"
            if (out / f"{name}.png").exists():
                yield f"![The tables below as a plot]({name}.png)"
            yield from PARTS[name].section(rows)


def save(results: dict, out: Path) -> None:
    rounded = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.5g}"))
    text = json.dumps(rounded, separators=(",", ":"))
    (out / JSON).write_text(text.replace("},{", "},\n{") + "\n", encoding="utf-8")  # a row on each line
    (out / MARKDOWN).write_text("\n\n".join(_paragraphs(rounded, out)) + "\n", encoding="utf-8")


def load(out: Path) -> dict:
    return json.loads((out / JSON).read_text(encoding="utf-8"))


def summary(results: dict) -> str:
    lines, targets = [_machine(results["run"])], judge(results)
    lines += [f"{target.verdict:<8}{target.goal}: {target.evidence}" for target in targets if target.measured]
    if unmeasured := sum(not target.measured for target in targets):
        lines.append(f"{unmeasured} targets of these parts are unmeasured.")
    return "\n".join([*lines, *(f"FAILED {failure}" for failure in results["failures"][:10])])
