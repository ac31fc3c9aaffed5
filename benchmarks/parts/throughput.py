"""Device time forward and backward, beside the peers and a plain copy, for each kind of kernel."""

import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import torch

from ..harness.jobs import Job, Part, failure
from ..harness.settings import MIB, Settings, has, name_of
from ..harness.timing import phase_times
from ..reporting.estimates import Estimate, median, ratio
from ..reporting.tables import NAMES, Row, by_contender, grouped, shown, table
from ..reporting.targets import Target
from ..workloads import EVERY_CASE
from ..workloads.cases import FILLS, FUSED, MAXOUTS, OPERATORS, SUMS, Case, Data
from ..workloads.contenders import check, implementation, kept_for_backward, phases
from ..workloads.losses import LOSSES
from ..workloads.rows import OTHER_WIDTHS, ROWS
from ..workloads.stages import GROUP_NORMS, WIDE_ROWS

WAYS = ("forward", "backward")
_EVERY_WIDTH = (*ROWS, *OTHER_WIDTHS)
Contenders = dict[str, Row]
_METHOD = """\
Each figure is the median of {rounds} rounds, in which the contenders and a plain copy take turns. Results and gradients
are first checked against the eager formula in float32. Forward runs as in training. A result holds {mib:g} MiB, unless
the case names a smaller shape. On a GPU, times are between CUDA events, with no data in the cache; a round counts only
if the host had queued all of it before the device began, so no launch cost is in them.

- **×** is the peer's time over ours: above 1, we are faster.
- **Of copy** is the bytes that the operation must move, over our time, as a share of the copy's bandwidth. Each input
  and each output counts once, and a parameter not at all.
- **Kept** is the bytes that autograd saves, inputs included, for each element of the result.
- torch.compile runs in its default mode with static shapes. What Liger overwrites is restored outside the timing.

Cells give forward / backward, and ratios also / both together. `benchmarks/workloads/` defines every case."""


def data_sets(case: Case, size: int, dtype: torch.dtype, settings: Settings) -> list[Data]:
    """Small ones are timed several in a row, since a GPU's clock is too coarse for one."""
    first = case.data(size, dtype, settings.device)
    is_small = settings.on_gpu and first.elements * dtype.itemsize < 32 * MIB
    more = 7 if is_small else 0
    return [first, *(case.data(size, dtype, settings.device) for _ in range(more))]


def _warm(name: str, dtype: torch.dtype, contenders: Sequence[str], settings: Settings) -> None:
    data = EVERY_CASE[name].data(settings.size, dtype, settings.device)
    for contender in contenders:
        if contender != "eager":
            for call in phases(implementation(EVERY_CASE[name], contender), [data]).values():
                call()


def _measure(name: str, dtype: torch.dtype, contenders: Sequence[str], settings: Settings) -> list[Row]:
    """A row for each contender. One that fails is not timed, and does not stop the others."""
    case = EVERY_CASE[name]
    rows = []
    ready = {}  # the phases of those that passed the check
    sets = data_sets(case, settings.size, dtype, settings)
    elements = sets[0].elements
    for contender in contenders:
        row = {"case": name, "dtype": name_of(dtype), "contender": contender}
        rows.append(row)
        try:
            function = implementation(case, contender)
            if contender != "eager":
                check(case, function, sets[0])
            with kept_for_backward() as kept:
                function(*sets[0].inputs)
            row["kept"] = sum(kept.values()) / elements
            ready[contender] = phases(function, sets, overwrites=contender == "liger")
        except Exception as error:
            traceback.print_exc()
            row["error"] = f"{name}, {name_of(dtype)}, {contender}: {failure(error)}"

    source = torch.randn(settings.size // 4, device=settings.device)
    copy = {"copy": {"forward": partial(torch.empty_like(source).copy_, source)}}
    times = phase_times(ready | copy, settings.device, settings.rounds)
    for row in rows:
        if row["contender"] in ready:
            row |= {way: [time / len(sets) for time in times[row["contender"], way]] for way in case.ways}
            row["bytes"] = {way: case.bytes_per_element(way, dtype) * elements for way in case.ways}
            row |= {"copy": times["copy", "forward"], "copy_bytes": 2 * settings.size}
    return rows


def _job(name: str, dtype: torch.dtype, settings: Settings) -> Job:
    contenders = ["ours", "eager"]
    if name in settings.compiled and dtype in settings.dtypes:
        contenders.append("compiled")
    if EVERY_CASE[name].liger and settings.on_triton and has("liger_kernel"):
        contenders.append("liger")
    return Job(
        f"{name} {name_of(dtype)}",
        partial(_measure, name, dtype, contenders, settings),
        partial(_warm, name, dtype, contenders, settings),
        is_slow_to_warm="compiled" in contenders,
    )


def _jobs(cases: Sequence[Case], settings: Settings) -> list[Job]:
    dtypes = list(settings.dtypes)
    if OPERATORS[0] in cases and settings.on_gpu and not settings.quick:
        dtypes.append(torch.float16)
    return [_job(name, dtype, settings) for dtype in dtypes for name in settings.chosen(cases)]


def times_of(row: Row, way: str) -> list[float]:
    """`way` may also be "both", for the sum of each round's."""
    if way != "both":
        return row.get(way, [])
    each_way = [row[own] for own in WAYS if own in row]
    return [sum(times) for times in zip(*each_way, strict=True)]


def share_of_copy(row: Row, way: str) -> Estimate | None:
    if way not in row:
        return None
    return ratio([time * row["bytes"][way] / row["copy_bytes"] for time in row["copy"]], row[way])


def _speedup(peer: str, contenders: Contenders, way: str) -> Estimate | None:
    theirs = times_of(contenders[peer], way) if peer in contenders else None
    return ratio(theirs, times_of(contenders["ours"], way)) if theirs else None


def _joined(figures: Iterable[object], spec: str) -> str:
    """A cell of several figures, or an empty one if there is none."""
    figures = list(figures)
    return " / ".join(shown(each, spec) for each in figures) if any(each is not None for each in figures) else ""


def _line(name: str, contenders: Contenders, peers: Sequence[str]) -> list[str]:
    ours = contenders["ours"]
    return [
        name,
        _joined((median(ours[way]) if way in ours else None for way in WAYS), ",.1f"),
        _joined((share_of_copy(ours, way) for way in WAYS), ".0%"),
        *(_joined((_speedup(peer, contenders, way) for way in (*WAYS, "both")), ".2f") for peer in peers),
        _joined((contenders.get(key, {}).get("kept") for key in ("ours", *peers)), ".2f"),
    ]


def _section(rows: list[Row]) -> Iterator[str]:
    yield _METHOD.format(rounds=len(rows[0]["copy"]), mib=rows[0]["copy_bytes"] / 2 / MIB)
    bandwidth = median(row["copy_bytes"] / time / 1e3 for row in rows for time in row["copy"])
    yield f"The copy moves {bandwidth.with_range(',.0f')} GB/s."
    for (dtype,), own in grouped(rows, "dtype").items():
        peers = [peer for (peer,) in grouped(own, "contender") if peer != "ours"]
        kept = "kept: " + " / ".join(NAMES[key] for key in ("ours", *peers))
        header = [dtype, "µs", "of copy", *(f"× {NAMES[peer]}" for peer in peers), kept]
        yield table(header, [_line(name, each, peers) for (name,), each in by_contender(own, "case").items()])


def _figures(
    rows: list[Row], cases: Sequence[Case], ways: Sequence[str], figure: Callable[[Contenders, str], Estimate | None]
) -> dict[str, Estimate | None]:
    names = {case.name for case in cases}
    return {
        f"{name}, {dtype}" + ("" if way == "both" else f", {way}"): figure(contenders, way)
        for (name, dtype), contenders in by_contender(rows, "case", "dtype").items()
        for way in ways
        if name in names
    }


def _near_copy(rows: list[Row], what: str, cases: Sequence[Case], bound: float) -> Target:
    figures = _figures(rows, cases, WAYS, lambda contenders, way: share_of_copy(contenders["ours"], way))
    return Target(f"{what}, each way: share of the copy bandwidth", bound, figures)


def _faster(
    rows: list[Row], what: str, cases: Sequence[Case], peer: str, bound: float, ways: Sequence[str] = ("both",)
) -> Target:
    how = {WAYS: "each way", ("both",): "both ways together"}.get(ways, ways[0])
    return Target(
        f"{what}, {how}: speed over {NAMES[peer]}", bound, _figures(rows, cases, ways, partial(_speedup, peer))
    )


def _operator_targets(rows: list[Row]) -> Iterator[Target]:
    for what, cases in (("Activations and unary operations", OPERATORS), ("Maxout and fills", (*MAXOUTS, *FILLS))):
        yield _near_copy(rows, what, cases, 0.9)
        yield _faster(rows, what, cases, "eager", 0.97, WAYS)
    yield _faster(rows, "ReLU", [EVERY_CASE["relu"]], "eager", 1.15)
    yield _faster(rows, "Maxout", MAXOUTS, "eager", 2)
    yield _faster(rows, "fill_normal", [EVERY_CASE["fill_normal"]], "eager", 1, ("forward",))


def _fused_targets(rows: list[Row]) -> Iterator[Target]:
    yield _faster(rows, "Fused expressions", FUSED, "compiled", 1)
    yield _faster(rows, "Gradients that are hard to sum", SUMS, "compiled", 1)
    yield _faster(rows, "SwiGLU and GeGLU", FUSED, "liger", 1)
    for way in ("forward", "both"):
        yield _faster(rows, "Five-step chain", [EVERY_CASE["chain"]], "eager", 4, (way,))


def _row_targets(rows: list[Row]) -> Iterator[Target]:
    yield _near_copy(rows, "Rows", _EVERY_WIDTH, 0.85)
    yield _faster(rows, "Rows", _EVERY_WIDTH, "compiled", 1)
    yield _faster(rows, "RMSNorm and RoPE", _EVERY_WIDTH, "liger", 1)


def _stage_targets(rows: list[Row]) -> Iterator[Target]:
    yield _faster(rows, "GroupNorm + SiLU", GROUP_NORMS, "eager", 1.5, WAYS)
    yield _faster(rows, "GroupNorm + SiLU", GROUP_NORMS, "compiled", 1)
    yield _faster(rows, "Wide rows", WIDE_ROWS, "compiled", 1)


def _loss_targets(rows: list[Row]) -> Iterator[Target]:
    """Both ways together, since Liger computes the gradient in forward."""
    yield _faster(rows, "Cross-entropy", LOSSES, "liger", 1)
    yield _faster(rows, "Cross-entropy", LOSSES, "compiled", 1)


OPERATOR_PART = Part("Operators", "cuda", partial(_jobs, (*OPERATORS, *MAXOUTS, *FILLS)), _section, _operator_targets)
FUSED_PART = Part("Fused expressions", "cuda", partial(_jobs, (*FUSED, *SUMS)), _section, _fused_targets)
ROW_PART = Part("Norms, softmax and RoPE", "cuda", partial(_jobs, _EVERY_WIDTH), _section, _row_targets)
LOSS_PART = Part("Cross-entropy", "cuda", partial(_jobs, LOSSES), _section, _loss_targets)
STAGE_PART = Part(
    "GroupNorm and wide rows", "cuda", partial(_jobs, (*GROUP_NORMS, *WIDE_ROWS)), _section, _stage_targets
)
