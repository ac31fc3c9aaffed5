"""A run as pictures."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..harness.jobs import Row
from ..workloads.contenders import NAMES
from .figures import WAYS, by_case, grouped, time_of

_COLOURS = {"ours": "#0072b2", "eager": "#999999", "compiled": "#e69f00", "liger": "#009e73"}  # Okabe and Ito's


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


def _fused(rows: list[Row]) -> Figure:
    dtypes, names = grouped(rows, "dtype"), list(dict.fromkeys(row["case"] for row in rows))
    figure, panels = _panels(1, len(dtypes), (11, 1.6 + 0.65 * len(names)), sharey=True)
    for axes, ((dtype,), own) in zip(panels, dtypes.items(), strict=True):
        for (name, _), contenders in by_case(own).items():
            for i, (key, row) in enumerate(contenders.items()):
                place = names.index(name) + 0.21 * (i - (len(contenders) - 1) / 2)
                bars = axes.barh(place, time_of(row, "both") / 1e3, 0.19, color=_COLOURS[key], label=NAMES[key])
                axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
        axes.set(title=dtype, xlabel="ms, forward and backward (less is better)")
        axes.margins(x=0.08)
        _name_rows(axes, names)
    return figure


def _operators(rows: list[Row]) -> Figure:
    dtypes = list(grouped(rows, "dtype").items())[:2]  # float16 looks like bfloat16
    names = list(dict.fromkeys(row["case"] for row in rows))
    figure, panels = _panels(1, 2 * len(dtypes), (11, 2 + 0.19 * len(names)), sharex=True, sharey=True)
    for axes, (dtype, own, way) in zip(panels, [(d, own, w) for (d,), own in dtypes for w in WAYS], strict=True):
        for (key,), points in grouped((row for row in own if way in row), "contender").items():
            shares, places = [100 * row[f"{way}_share"] for row in points], [names.index(row["case"]) for row in points]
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


def draw(results: dict, out: Path) -> None:
    for part, plot in {"fused": _fused, "operators": _operators, "sizes": _sizes}.items():
        path = out / f"{part}.png"
        path.unlink(missing_ok=True)  # an earlier run's
        if rows := results["parts"].get(part):
            figure = plot(rows)
            pairs = [zip(*axes.get_legend_handles_labels(), strict=True) for axes in figure.axes]
            legend = {label: handle for own in pairs for handle, label in own}
            figure.legend(legend.values(), legend, loc="outside lower center", ncols=len(legend), frameon=False)
            figure.suptitle(results["run"]["gpu"] or results["run"]["cpu"])
            figure.savefig(path, dpi=100)
