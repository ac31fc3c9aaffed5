"""A run as pictures."""

from collections.abc import Iterable
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .parts.throughput import WAYS, share_of_copy, times_of
from .reporting.estimates import median
from .reporting.tables import NAMES, Row, by_contender, grouped

# Okabe and Ito's
_COLOURS = {"eager": "#bbbbbb", "compiled": "#e69f00", "liger": "#009e73", "ours": "#0072b2", "recompute": "#56b4e9"}
_PLOTTED_MODELS = ("Llama with its loss", "Llama with LoRA", "Llama", "Qwen3", "Gemma 3", "GPT-2", "DiT")


def _panels(rows: int, columns: int, size: tuple[float, float], **shared: bool) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=size, layout="constrained")
    panels = list(figure.subplots(rows, columns, squeeze=False, **shared).flat)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_axisbelow(True)
    return figure, panels


def _name_rows(axes: Axes, names: list[str]) -> None:
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.5, -0.5)


def _bars(axes: Axes, groups: dict[str, dict[str, float]], label: str) -> None:
    """A group of bars for each name, with one for each contender."""
    height = 0.84 / max(map(len, groups.values()))
    for middle, figures in enumerate(groups.values()):
        for i, (key, figure) in enumerate(figures.items()):
            place = middle + height * (i - (len(figures) - 1) / 2)
            bars = axes.barh(place, figure, 0.9 * height, color=_COLOURS[key], label=NAMES[key])
            axes.bar_label(bars, fmt=label, padding=2, fontsize=8)
    axes.margins(x=0.08)
    _name_rows(axes, list(groups))


def _expressions(rows: list[Row]) -> Figure:
    dtypes = grouped(rows, "dtype")
    figure, panels = _panels(1, len(dtypes), (11, 1.6 + 0.65 * len(grouped(rows, "case"))))
    for axes, ((dtype,), own) in zip(panels, dtypes.items(), strict=True):
        groups = {
            name: {key: median(times_of(row, "both")).value / 1e3 for key, row in contenders.items()}
            for (name,), contenders in by_contender(own, "case").items()
        }
        _bars(axes, groups, "%.3g")
        axes.set(title=dtype, xlabel="ms, forward and backward (less is better)")
    return figure


def _over_eager(rows: list[Row], name: str, titles: dict[str, str]) -> Figure:
    """A panel for each figure of the rows, as a percentage of eager's."""
    groups = by_contender(rows, name)
    figure, panels = _panels(1, len(titles), (9, 1.3 + 0.145 * len(rows)), sharey=True)
    for axes, (field, title) in zip(panels, titles.items(), strict=True):
        shares = {
            model: {key: 100 * row[field] / own["eager"][field] for key, row in own.items()}
            for (model,), own in groups.items()
        }
        _bars(axes, shares, "%.0f")
        axes.set(title=title, xlabel="% of eager PyTorch (less is better)")
    return figure


def _counts(rows: list[Row]) -> Figure | None:
    if not (rows := [row for row in rows if row["name"] in _PLOTTED_MODELS]):
        return None
    figure = _over_eager(
        rows, "name", {"moved": "Bytes moved outside matrix products", "kept": "Memory kept for backward"}
    )
    figure.suptitle("A training step in bfloat16: counted bytes, not GPU timings", fontweight="bold")
    return figure


def _models(rows: list[Row]) -> Figure:
    titles = {"time": "Time of a step"} | ({"peak": "Peak memory"} if "peak" in rows[0] else {})
    return _over_eager([row | {"time": median(row["time"]).value} for row in rows], "model", titles)


def _operators(rows: list[Row]) -> Figure:
    dtypes = list(grouped(rows, "dtype").items())[:2]  # float16 looks like bfloat16
    names = list(dict.fromkeys(row["case"] for row in rows))
    figure, panels = _panels(1, 2 * len(dtypes), (11, 2 + 0.19 * len(names)), sharex=True, sharey=True)
    for axes, (dtype, own, way) in zip(panels, [(d, own, w) for (d,), own in dtypes for w in WAYS], strict=True):
        for (key,), points in grouped((row for row in own if way in row), "contender").items():
            shares = [100 * share_of_copy(row, way).value for row in points]
            places = [names.index(row["case"]) for row in points]
            size, layer = (22, 3) if key == "ours" else (48, 2)
            axes.scatter(shares, places, size, _COLOURS[key], label=NAMES[key], zorder=layer)
        axes.axvline(90, color="black", linewidth=0.7, linestyle=":")
        axes.grid(axis="y", color="#eeeeee")
        axes.set(title=f"{dtype}, {way}", xlabel="% of the copy bandwidth")
        _name_rows(axes, names)
    panels[0].set_xlim(left=0)
    return figure


def _sizes(rows: list[Row]) -> Figure:
    series = sorted(grouped(rows, "mode", "case", "dtype").items())
    figure, panels = _panels(2, len(series) // 2, (11, 6.5), sharex=True, sharey=True)
    for axes, ((mode, name, dtype), own) in zip(panels, series, strict=True):
        for key in filter(own[0].__contains__, NAMES):
            sizes, times = [row["elements"] for row in own], [row[key] for row in own]
            axes.loglog(sizes, times, ".-", color=_COLOURS[key], label=NAMES[key])
        axes.grid(color="#eeeeee")
        axes.set(title=f"{name}, {dtype}, {mode}", xlabel="elements", ylabel="µs a call")
        axes.label_outer()
    return figure


_PLOTS = {
    "models": _models,
    "rows": _expressions,
    "fused": _expressions,
    "operators": _operators,
    "sizes": _sizes,
    "counts": _counts,
}


def _add_legend(figure: Figure) -> None:
    """One for all the panels, with each contender once."""
    handles = {}
    for axes in figure.axes:
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True):
            handles[label] = handle
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=len(handles), frameon=False)


def draw(results: dict, out: Path, parts: Iterable[str] = _PLOTS) -> None:
    for part in parts:
        path = out / f"{part}.png"
        path.unlink(missing_ok=True)  # an earlier run's
        rows = results["parts"].get(part)
        figure = _PLOTS[part](rows) if rows and part in _PLOTS else None
        if figure is None:
            continue
        _add_legend(figure)
        if not figure.get_suptitle():
            figure.suptitle(results["run"]["gpu"] or results["run"]["cpu"])
        figure.savefig(path, dpi=110)
