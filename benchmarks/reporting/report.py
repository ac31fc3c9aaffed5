"""A run as JSON, as Markdown and as a few lines for the terminal."""

import json
import statistics
from collections.abc import Iterator
from pathlib import Path

from ..harness.jobs import Row
from ..parts import host
from ..parts.sizes import overtakes_at
from ..workloads.cases import COLUMNS
from ..workloads.contenders import NAMES
from .figures import WAYS, by_case, grouped, shown, speedup, table
from .targets import judge

JSON, MARKDOWN = "results.json", "results.md"
_DEVICE_CLOCK = (
    "Times are the device's, between CUDA events. Each round is queued behind a backlog of copies, and counts only if "
    "the host had queued all of it before the device began, so no launch cost is in them."
)
_METHOD = """\
For fused expressions, operators and the sweep, a tensor of the result's shape and the input's type holds {mib:g} MiB,
in rows of {columns:,} (or images of 256 × 32 × 32). Inputs are normally distributed, and moved into the operator's
domain. Results and gradients are first checked against the eager formula in float32. Forward runs as in training.
The contenders and a plain copy take turns, and each figure is the median of {rounds} rounds (fewer in the sweep).
{clock}

- **×** is the peer's time over ours: above 1, we are faster.
- **Of copy** is the bytes that the operation must move, over our time, as a share of the copy's bytes read and written
  over its time. Each input and each output counts once; a bias does not count. A bit mask counts as ⅛ byte an element,
  written forward and read backward in place of the input; maxout's index as 1 byte; a dropout mask as nothing.
- **Kept** is the bytes that autograd saves, inputs included, for each element of the result.
- torch.compile runs in its default mode with static shapes. Liger's SwiGLU and GeGLU write their gradients over their
  inputs, which are restored outside the timing.

`benchmarks/workloads/cases.py` defines every case."""


def _machine(run: dict) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    return f"{run['gpu'] or 'No GPU'}; {run['cpu']}, {run['threads']} threads; {versions}; {run['date']}."


def _noise(results: dict) -> Iterator[str]:
    if rows := [row for part in ("fused", "operators") for row in results["parts"].get(part, ())]:
        bandwidth, spread = (statistics.median(row[key] for row in rows) for key in ("copy_gbps", "spread"))
        yield f"A copy moves {bandwidth:,.0f} GB/s. A time's interquartile range is typically {spread:.1%} of it."


def _throughput(rows: list[Row], image: str) -> Iterator[str]:
    yield f"![The table as a plot]({image})"
    for (dtype,), own in grouped(rows, "dtype").items():
        peers = [peer for peer in list(NAMES)[1:] if any(row["contender"] == peer for row in own)]
        header = ["case", "µs", "of copy", *(f"× {NAMES[peer]}" for peer in peers)]
        lines = []
        for (name, _), contenders in by_case(own).items():
            ours = contenders["ours"]
            cells = [[shown(ours.get(way), ",.0f") for way in WAYS]]
            cells += [[shown(ours.get(f"{way}_share"), ".0%") for way in WAYS]]
            for peer in peers:
                cells += [[shown(speedup(contenders, peer, way), ".2f") for way in (*WAYS, "both")]]
            cells += [[shown(contenders.get(key, {}).get("kept"), ".2f") for key in ("ours", *peers)]]
            lines.append([name, *(" / ".join(each) if set(each) != {"–"} else "" for each in cells)])
        yield f"### {dtype}\n\nForward / backward, and for ratios / both together."
        yield table([*header, "kept: " + " / ".join(NAMES[key] for key in ("ours", *peers))], lines)


def _host(rows: list[Row]) -> Iterator[str]:
    yield f"Wall time in µs of a forward call on {host.ELEMENTS} float32 elements, among many in a row."
    if rows and rows[0].get("is_mocked"):
        yield (
            "With no GPU, Triton's launcher calls a mock of the driver, so the driver's own time is left out. "
            "The rows of plain PyTorch compute on the CPU."
        )
    lines = [[f"`{row['route']}`", f"{row['no_grad']:.1f}", f"{row['grad']:.1f}"] for row in rows]
    yield table(["route", "no grad", "grad"], lines)


def _sweep(rows: list[Row]) -> Iterator[str]:
    yield "Share of the copy bandwidth, forward / backward, under other values of each kernel's `TUNING`. Ours is bold."
    for (kernel, dtype), own in grouped(rows, "kernel", "dtype").items():
        names, lines = list(dict.fromkeys(row["case"] for row in own)), {}
        for row in own:
            label = tuple(f"**{value}**" if row["is_default"] else str(value) for value in row["tuning"].values())
            shares = [f"{row[f'{way}_share']:.1%}" for way in WAYS if way in row]
            lines.setdefault(label, {})[row["case"]] = " / ".join(shares)
        knobs = [knob.replace("_", " ") for knob in own[0]["tuning"]]
        cells = [[*label, *(shares.get(name, "") for name in names)] for label, shares in lines.items()]
        yield f"### {kernel}, {dtype}\n\n{table([*knobs, *names], cells, labels=0)}"


def _sizes(rows: list[Row]) -> Iterator[str]:
    yield (
        "Wall time of a call among many in a row, host cost included, on the same tensors: small ones stay in the "
        "cache. Training is forward and backward. Here torch.compile has dynamic shapes."
    )
    yield "![Time against size](sizes.png)"
    peers, lines = [key for key in NAMES if key in rows[0]], []
    for labels, own in grouped(rows, "case", "dtype", "mode").items():
        ends = [pick(own, key=lambda row: row["elements"]) for pick in (min, max)]
        times = [" / ".join(shown(row.get(peer), ",.0f") for peer in peers) for row in ends]
        size = overtakes_at(own)
        lines.append([*labels, f"{size:,}" if size else "never", *times])
    sizes = [f"µs at {row['elements']:,}: {' / '.join(NAMES[peer] for peer in peers)}" for row in ends]
    yield table(["case", "dtype", "mode", "faster than eager from (elements)", *sizes], lines, labels=3)


def _models(rows: list[Row]) -> Iterator[str]:
    yield (
        "Forward and backward of a transformers model with random weights and no attention dropout: eager / patched. "
        "Kept leaves out the parameters, and the peak is what the step adds to them."
    )
    columns, lines = {"ms": "ms", "kept_mib": "kept, MiB", "peak_mib": "peak, MiB"}, []
    for labels, (plain, patched) in grouped(rows, "model", "shape").items():
        pairs = [(plain[key], patched[key]) for key in columns]
        lines.append([*labels, *(f"{a:,.1f} / {b:,.1f} ({b / a - 1:+.0%})" if a else "–" for a, b in pairs)])
    yield table(["model", "size", *columns.values()], lines, labels=2)


def _first_call(rows: list[Row]) -> Iterator[str]:
    yield (
        "Seconds in a fresh process with empty disk caches, after torch and the device have started. The first "
        "function also pays for loading the compiler, and the second does not."
    )
    lines = [
        [
            f"{'first' if row['is_first'] else 'second'}: {row['case']}",
            "forward" if row["way"] == "forward" else "forward and backward",
            *(f"{figure:.2f}" for figure in (row["ours"], row["compiled"], row["ours"] / row["compiled"])),
        ]
        for row in rows
    ]
    yield table(["function", "call", NAMES["ours"], NAMES["compiled"], "ratio"], lines, labels=2)


def _cpu(rows: list[Row], elements: int) -> Iterator[str]:
    yield f"Forward on {elements:,} float32 elements, with no gradient."
    lines = [
        [row["case"], f"{row['ours'] / 1e3:.1f}", f"{row['eager'] / 1e3:.1f}", f"{row['eager'] / row['ours']:.2f}"]
        for row in rows
    ]
    yield table(["case", "nvops, ms", "eager, ms", "× eager"], lines)


def _paragraphs(results: dict) -> Iterator[str]:
    run, targets = results["run"], judge(results)
    yield f"# Benchmark results\n\nWritten by `python -m benchmarks{' --quick' * run['quick']}`. {_machine(run)}"
    yield from _noise(results)
    if results["failures"]:
        yield "## Failures\n\n" + "\n".join(f"- {failure}" for failure in results["failures"])
    yield "## Targets"
    yield table(["target", "verdict", "figure"], [[each.goal, each.verdict, each.evidence] for each in targets], 3)
    for target in targets:
        if len(target.misses) > 1:
            yield (
                f"Missed, of “{target.goal}”: " + "; ".join(f"{m} {target.figures[m]:.3f}" for m in target.misses) + "."
            )
    clock = _DEVICE_CLOCK if run["gpu"] else "Times are wall times on the CPU."
    yield "## Method\n\n" + _METHOD.format(columns=COLUMNS, clock=clock, **run)
    sections = {
        "fused": ("Fused expressions", lambda rows: _throughput(rows, "fused.png")),
        "operators": ("Operators", lambda rows: _throughput(rows, "operators.png")),
        "host": ("Host cost", _host),
        "sizes": ("Sizes", _sizes),
        "first-call": ("First call", _first_call),
        "models": ("Whole models", _models),
        "sweep": ("Block sizes and warps", _sweep),
        "cpu": ("CPU", lambda rows: _cpu(rows, run["cpu_elements"])),
    }
    for part, (title, section) in sections.items():
        if rows := results["parts"].get(part):
            yield f"## {title}"
            yield from section(rows)


def save(results: dict, out: Path) -> None:
    rounded = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.5g}"))
    text = json.dumps(rounded, separators=(",", ":"))
    (out / JSON).write_text(text.replace("},{", "},\n{") + "\n", encoding="utf-8")  # a row on each line
    (out / MARKDOWN).write_text("\n\n".join(_paragraphs(rounded)) + "\n", encoding="utf-8")


def load(out: Path) -> dict:
    return json.loads((out / JSON).read_text(encoding="utf-8"))


def summary(results: dict) -> str:
    lines, targets = [_machine(results["run"]), *_noise(results)], judge(results)
    for (name, dtype), contenders in by_case(results["parts"].get("fused", ())).items():
        ratios = [f"{speedup(contenders, peer, 'both'):.2f}× {NAMES[peer]}" for peer in contenders if peer != "ours"]
        lines.append(f"  {name:<19}{dtype:<9}{', '.join(ratios)}")
    lines += [f"{target.verdict:<7}{target.goal}: {target.evidence}" for target in targets if target.figures]
    if unmeasured := sum(not target.figures for target in targets):
        lines.append(f"{unmeasured} targets are unmeasured in this run.")
    lines += [f"FAILED {failure}" for failure in results["failures"][:10]]
    lines.append("Seconds: " + ", ".join(f"{part} {seconds:.0f}" for part, seconds in results["seconds"].items()))
    return "\n".join(lines)
