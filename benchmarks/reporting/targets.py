"""The project's performance targets, judged on the rows of a run."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ..parts import host
from ..workloads.cases import CASES, FILLS, FUSED, MAXOUTS, OPERATORS, Case
from .figures import WAYS, Contenders, by_case, speedup

Figures = dict[str, float]  # by what each was measured on


class Target(NamedTuple):
    claim: str
    bound: float
    figures: Figures
    at_most: bool = False

    @property
    def misses(self) -> list[str]:
        """Worst first."""
        sign = -1 if self.at_most else 1
        missed = [label for label, figure in self.figures.items() if not sign * figure >= sign * self.bound]
        return sorted(missed, key=lambda label: sign * self.figures[label])

    @property
    def verdict(self) -> str:
        return "unmeasured" if not self.figures else "missed" if self.misses else "met"

    @property
    def goal(self) -> str:
        return f"{self.claim} {'≤' if self.at_most else '≥'} {self.bound:.3g}"

    @property
    def evidence(self) -> str:
        if not self.figures:
            return ""
        worst = (max if self.at_most else min)(self.figures, key=self.figures.__getitem__)
        figure, count = f"{self.figures[worst]:.3f} ({worst})", len(self.figures)
        if count == 1:
            return figure
        median = statistics.median(self.figures.values())
        return f"worst {figure}, median {median:.3f}; {count - len(self.misses)} of {count} hold"


def _on_gpu(parts: dict) -> Iterator[Target]:
    cases = by_case([*parts.get("operators", ()), *parts.get("fused", ())])

    def over(chosen: Sequence[Case], ways: Sequence[str], figure: Callable[[Contenders, str], float | None]) -> Figures:
        names = {case.name for case in chosen}
        every = {
            f"{name}, {dtype}" + ("" if way == "both" else f", {way}"): figure(contenders, way)
            for (name, dtype), contenders in cases.items()
            for way in ways
            if name in names
        }
        return {label: value for label, value in every.items() if value is not None}

    def against(peer: str, chosen: Sequence[Case], ways: Sequence[str] = ("both",)) -> Figures:
        return over(chosen, ways, lambda contenders, way: speedup(contenders, peer, way))

    for kind, chosen in (("Activations and unary operations", OPERATORS), ("Maxout and fills", (*MAXOUTS, *FILLS))):
        shares = over(chosen, WAYS, lambda contenders, way: contenders["ours"].get(f"{way}_share"))
        yield Target(f"{kind}, each way: share of the copy bandwidth", 0.9, shares)
        yield Target(f"{kind}, each way: speed over eager", 0.97, against("eager", chosen, WAYS))
    yield Target("Fused expressions, both ways together: speed over torch.compile", 1, against("compiled", FUSED))
    yield Target("SwiGLU and GeGLU, both ways together: speed over Liger", 1, against("liger", FUSED))
    yield Target("Five-step chain, forward: speed over eager", 4, against("eager", [CASES["chain"]], ["forward"]))
    yield Target("Five-step chain, both ways together: speed over eager", 4, against("eager", [CASES["chain"]]))
    yield Target("ReLU, both ways together: speed over eager", 1.15, against("eager", [CASES["relu"]]))
    yield Target("Maxout, both ways together: speed over eager", 2, against("eager", MAXOUTS))
    yield Target("fill_normal: speed over torch.randn", 1, against("eager", [CASES["fill_normal"]]))
    first = {row["way"]: row["ours"] / row["compiled"] for row in parts.get("first-call", ()) if row["is_first"]}
    yield Target("First call in a fresh process: time over torch.compile's", 1 / 3, first, at_most=True)


def _on_host(parts: dict) -> Iterator[Target]:
    routes = {row["route"]: row for row in parts.get("host", ())}
    for ours, peer, bound in (
        (host.DIRECT, host.FUNCTION, 0.75),
        (host.FUSED, host.FUNCTION, 1.5),
        (host.REGISTERED, host.CUSTOM_OP, 0.5),
    ):
        ratios = {key.replace("_", " "): routes[ours][key] / routes[peer][key] for key in ("no_grad", "grad") if routes}
        yield Target(f"{ours}: host time over {peer.split()[0]}'s", bound, ratios, at_most=True)
    seconds = {"after torch": parts["import"][0]["seconds"]} if parts.get("import") else {}
    yield Target("import torch_nvops: seconds", 0.3, seconds, at_most=True)


def _on_cpu(parts: dict) -> Iterator[Target]:
    times = {row["case"]: row["ours"] / row["eager"] for row in parts.get("cpu", ())}
    chain = {"float32": 1 / times["chain"]} if "chain" in times else {}
    yield Target("CPU, five-step chain: speed over eager", 2, chain)
    singles = [times[case.name] for case in OPERATORS if case.name in times]
    mean = {f"geometric mean of {len(singles)}": statistics.geometric_mean(singles)} if singles else {}
    yield Target("CPU, single operators: time over eager's", 1.25, mean, at_most=True)
    fills = {case.name: times[case.name] for case in FILLS if case.random and case.name in times}
    yield Target("CPU, random fills: time over eager's", 3, fills, at_most=True)


def judge(results: dict) -> list[Target]:
    parts = results["parts"]
    return [*_on_gpu(parts if results["run"]["gpu"] else {}), *_on_host(parts), *_on_cpu(parts)]
