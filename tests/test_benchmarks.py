"""The benchmark's checks, counts, clocks and reports. No test here depends on how long anything takes."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch
from torch.utils._pytree import tree_leaves

import torch_nvops as nv
from benchmarks.harness import timing
from benchmarks.harness.settings import MIB, Settings, describe
from benchmarks.kernels.launches import launches_of
from benchmarks.parts import host, sizes, sweep, throughput
from benchmarks.reporting import plots, report
from benchmarks.reporting.targets import judge
from benchmarks.run import run
from benchmarks.workloads.cases import CASES, OPERATORS
from benchmarks.workloads.contenders import WrongResult, check, phases

from .operators import BY_NAME

CPU = torch.device("cpu")
SMALL = Settings(CPU, True, MIB, 2, ("relu", "isnan", "fill_normal", "chain"), (), (torch.float32,), 2**18)


def data(case, dtype=torch.float32):
    return throughput._data(case, dtype, dataclasses.replace(SMALL, size=2**18 * dtype.itemsize))


def test_every_operator_is_measured():
    assert {case.name for case in OPERATORS} == set(BY_NAME)


@pytest.mark.parametrize("name", CASES)
def test_both_spellings_of_a_case_agree(name):
    for dtype in (torch.bfloat16, torch.float32):
        check(CASES[name], CASES[name].ours, *data(CASES[name], dtype))


@pytest.mark.parametrize(
    ("name", "wrong", "complaint"),
    [
        ("gelu_erf", nv.silu, "the result is off"),
        ("relu", lambda x: x.relu().detach() + (x - x.detach()), "gradient 0 is off"),
        ("exp", lambda x: torch.where(x > 4, torch.nan, x.exp()), "the result is off"),
        ("dropout_residual", lambda x, residual: nv.dropout(x, 0.2) + residual, "the wrong share"),
        ("fill_normal", lambda x: torch.rand(x.numel()), "the mean or the deviation"),
    ],
)
def test_a_wrong_result_is_caught(name, wrong, complaint):
    with pytest.raises(WrongResult, match=complaint):
        check(CASES[name], wrong, *data(CASES[name]))


@pytest.mark.parametrize("name", CASES)
def test_no_more_bytes_are_counted_than_our_kernels_are_given(name):
    """Or the share of the bandwidth would flatter us."""
    case = CASES[name]
    inputs, grad = data(case, torch.bfloat16)
    launches = launches_of(lambda: [call() for call in phases(case.ours, inputs, grad).values()])
    for way, launch in zip(case.ways, launches[: len(case.ways)], strict=True):
        given = sum(each.nbytes for each in tree_leaves(launch.arguments) if torch.is_tensor(each))
        assert given >= case.bytes_per_element(way, torch.bfloat16) * grad.numel()


def test_a_contender_that_overwrites_its_inputs_gets_them_afresh():
    x, seen = torch.randn(8, requires_grad=True), []
    original = x.detach().clone()

    def overwriting(own):
        seen.append(own.detach().clone())
        own.data.zero_()
        return own * 2

    for call in [*phases(overwriting, [x], torch.ones(8), overwrites=True).values()] * 2:
        call()
    assert [torch.equal(each, original) for each in (*seen, x)] == [True] * 3


class Device:
    """Stands in for CUDA's events. Each call takes its stated time, and a short backlog is done too soon."""

    def __init__(self, enough):
        self.enough, self.clock, self.backlog = enough, 0.0, 0

    def copy(self):
        self.backlog += 1

    def takes(self, ms):
        def call():
            self.clock += ms if self.backlog >= self.enough else 1e3  # it has waited for the host

        return call

    def event(self):
        event = SimpleNamespace(at=self.clock, query=lambda: self.backlog < self.enough)
        event.synchronize = lambda: setattr(self, "backlog", 0)
        event.elapsed_time = lambda end: end.at - event.at
        return event


def test_only_rounds_with_the_host_ahead_count(monkeypatch):
    device = Device(enough=50)
    monkeypatch.setattr(timing, "_event", device.event)
    contenders = {"a": {"forward": device.takes(1), "backward": device.takes(2)}, "b": {"forward": device.takes(4)}}
    rounds = list(timing._device_rounds(contenders, 3, device.copy))
    expected = {("a", "forward"): 1e3, ("a", "backward"): 2e3, ("b", "forward"): 4e3}
    assert [dict(zip(*each, strict=True)) for each in rounds] == [expected] * 3
    assert [keys[0][0] for keys, _ in rounds] == ["a", "b", "a"]

    device.enough = 10**6
    with pytest.raises(RuntimeError, match="cannot get ahead"):
        list(timing._device_rounds(contenders, 3, device.copy))


@pytest.mark.parametrize(("ours", "size"), [((3, 1, 3, 1, 1), 8), ((1, 1, 1, 1, 1), 1), ((1, 1, 1, 1, 2), None)])
def test_overtaking_is_for_good(ours, size):
    assert sizes.overtakes_at([{"elements": 2**i, "ours": time, "eager": 2} for i, time in enumerate(ours)]) == size


def test_the_sweep_changes_the_kernel_and_puts_the_tuning_back():
    def warps():
        return launches_of(lambda: nv.relu(torch.empty(8)))[0].kernel.warps

    before = warps()
    with sweep.tuned("pointwise", {"warps": 16}) as row:
        assert (warps(), row["is_default"]) == (16, False)
    assert warps() == before


def test_the_sweep_turns_real_knobs():
    for kernel, cases, choices in sweep._SWEEPS:
        case = CASES[cases[0]]
        inputs = [torch.empty(shape, requires_grad="backward" in case.ways) for shape in case.shapes((8192, 8192))]
        calls, seen = phases(case.ours, inputs, torch.empty(8192, 8192)).values(), set()
        for changes in choices:
            with sweep.tuned(kernel, changes):
                seen.add(tuple(launch[:2] for launch in launches_of(lambda: [call() for call in calls])))  # noqa: B023
        assert len(seen) == len(choices)


def made_up_run(gpu):
    def timed(case, contender, forward, backward):
        shares = {"forward_share": 95 / forward, "backward_share": 95 / backward, "spread": 0.01, "copy_gbps": 3000}
        times = {"forward": forward, "backward": backward, "kept": 2}
        return {"case": case, "dtype": "bfloat16", "contender": contender, **times, **shares}

    routes = {host.FUNCTION: 40, host.CUSTOM_OP: 100, host.DIRECT: 20, host.FUSED: 70, host.REGISTERED: 50}
    tuning = {"kernel": "pointwise", "tuning": {"warps": 4}, "is_default": True}
    parts = {
        "operators": [timed("relu", "ours", 100, 110), timed("relu", "eager", 98, 150)],
        "fused": [timed("swiglu", "ours", 100, 100), timed("swiglu", "compiled", 90, 120)],
        "sweep": [timed("relu", "ours", 100, 100) | tuning],
        "host": [{"route": route, "no_grad": time, "grad": time} for route, time in routes.items()],
        "first-call": [
            {"case": "chain", "is_first": True, "way": "both", "ours": 1, "compiled": 4},
            {"case": "chain", "is_first": False, "way": "both", "ours": 1, "compiled": 1},
        ],
        "cpu": [{"case": "exp", "ours": 2, "eager": 1}, {"case": "log", "ours": 1, "eager": 2}],
    }
    return {"run": describe(SMALL) | {"gpu": gpu}, "seconds": {}, "failures": [], "parts": parts}


@pytest.mark.parametrize(
    ("claim", "verdict", "figure"),
    [
        ("unary operations, each way: share", "missed", "worst 0.864 (relu, bfloat16, backward)"),
        ("unary operations, each way: speed", "met", "worst 0.980 (relu, bfloat16, forward)"),
        ("ReLU", "met", "1.181"),
        ("speed over torch.compile", "met", "1.050"),
        ("Liger", "unmeasured", ""),
        ("First call", "met", "0.250"),
        ("nv.elu", "met", "0.500"),
        ("nv.fuse", "missed", "1.750"),
        ("torch.ops", "met", "0.500"),
        ("CPU, single", "met", "1.000"),
    ],
)
def test_targets_are_judged(claim, verdict, figure, tmp_path):
    results = made_up_run("A GPU")
    (target,) = [target for target in judge(results) if claim in target.claim]
    assert target.verdict == verdict
    assert figure in target.evidence if figure else not target.evidence
    report.save(results, tmp_path)
    assert f"| {target.goal} | {verdict} | {target.evidence} |" in (tmp_path / report.MARKDOWN).read_text("utf-8")


def test_gpu_targets_are_not_judged_on_the_cpu():
    assert {target.verdict for target in judge(made_up_run(None)) if "both ways" in target.claim} == {"unmeasured"}


def test_a_run_writes_its_files(tmp_path):
    results = run(SMALL, ["fused", "operators", "sizes", "cpu"], tmp_path)
    plots.draw(results, tmp_path)
    assert results["failures"] == []
    names = {"results.json", "results.md", "fused.png", "operators.png", "sizes.png"}
    assert {path.name for path in tmp_path.iterdir()} == names
    kept = {row["contender"]: row["kept"] for row in report.load(tmp_path)["parts"]["fused"]}
    assert kept == {"ours": 4, "eager": 8}  # the input; against the input of silu and the result of tanh


def test_a_wrong_contender_is_reported_and_not_timed(tmp_path, monkeypatch):
    monkeypatch.setitem(CASES, "relu", dataclasses.replace(CASES["relu"], ours=nv.abs))
    results = run(SMALL, ["operators"], tmp_path)
    assert "FAILED operators: relu, float32, ours: WrongResult" in report.summary(results)
    assert [row["case"] for row in results["parts"]["operators"] if row["contender"] == "ours"] == [
        "isnan",
        "fill_normal",
    ]
