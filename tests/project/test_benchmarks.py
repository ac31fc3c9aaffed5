"""The benchmark's checks, counts, clocks and reports. No test here depends on how long anything takes."""

import dataclasses
import pickle
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import torch_nvops as nv
from benchmarks import report
from benchmarks.harness import timing
from benchmarks.harness.jobs import Job, Part
from benchmarks.harness.journal import OtherConditions
from benchmarks.harness.settings import CPU, MIB, Settings, describe
from benchmarks.kernels.counting import count
from benchmarks.kernels.launches import launches_of, replaced_loader
from benchmarks.parts import PARTS, host_calls, host_growth, host_models, sizes, sweep
from benchmarks.reporting.estimates import median
from benchmarks.run import run
from benchmarks.static import launches_by_way
from benchmarks.workloads import EVERY_CASE
from benchmarks.workloads.cases import CASES, OPERATORS, Data
from benchmarks.workloads.contenders import WrongResult, check, compiled, phases, train

from ..support.operators import BY_NAME

pytestmark = pytest.mark.slow

TINY = Settings(CPU, True, MIB, 2, ("relu", "isnan", "fill_normal", "chain"), (), (torch.float32,), is_tiny=True)


def data(case, dtype=torch.float32):
    return case.data(2**18 * dtype.itemsize, dtype, CPU)


def test_every_operator_is_measured():
    assert {case.name for case in OPERATORS} == set(BY_NAME)


@pytest.mark.parametrize("name", EVERY_CASE)
def test_both_spellings_of_a_case_agree(name):
    for dtype in (torch.bfloat16, torch.float32):
        check(EVERY_CASE[name], EVERY_CASE[name].ours, data(EVERY_CASE[name], dtype))


@pytest.mark.parametrize(
    ("name", "wrong", "complaint"),
    [
        ("gelu_erf", nv.silu, "result 0 is off"),
        ("relu", lambda x: x.relu().detach() + (x - x.detach()), "gradient 0 is off"),
        ("exp", lambda x: torch.where(x > 4, torch.nan, x.exp()), "result 0 is off"),
        ("dropout_residual", lambda x, residual: nv.dropout(x, 0.2) + residual, "the wrong share"),
        ("fill_normal", lambda x: torch.rand(x.numel()), "the mean or the deviation"),
    ],
)
def test_a_wrong_result_is_caught(name, wrong, complaint):
    with pytest.raises(WrongResult, match=complaint):
        check(CASES[name], wrong, data(CASES[name]))


@pytest.mark.parametrize("name", EVERY_CASE)
def test_no_more_bytes_are_counted_than_our_kernels_are_given(name):
    """Or the share of the bandwidth would flatter us."""
    case = EVERY_CASE[name]
    blank = case.data(MIB, torch.bfloat16, CPU, blank=True)
    for way, launches in launches_by_way(case, blank).items():
        given = {each.data_ptr(): each.nbytes for each in tree_leaves(launches) if torch.is_tensor(each)}
        assert sum(given.values()) >= case.bytes_per_element(way, torch.bfloat16) * blank.elements


def test_a_contender_that_overwrites_its_inputs_gets_them_afresh():
    x, seen = torch.randn(8, requires_grad=True), []
    original = x.detach().clone()

    def overwriting(own):
        seen.append(own.detach().clone())
        own.data.zero_()
        return own * 2

    for call in [*phases(overwriting, [Data([x], [torch.ones(8)])], overwrites=True).values()] * 2:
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
    with sweep.tuned(sweep.Knob("pointwise", "warps", before), 16):
        assert warps() == 16
    assert warps() == before


def test_every_tuning_constant_changes_what_some_probe_launches():
    turned = {knob for _, knob in sweep.trials(256 * MIB, 1, sweep.knobs())}
    turned |= {knob for _, knob in sweep.trials(16 * MIB, 1, [knob for knob in sweep.knobs() if knob not in turned])}
    assert turned == set(sweep.knobs())
    assert {knob.module for knob in turned} >= {"pointwise", "sums", "row_tiling", "maxout"}


def test_the_sweep_times_each_value_of_a_knob(triton_device, launches):
    knob = next(knob for knob in sweep.knobs() if knob[:2] == ("pointwise", "warps"))
    settings = dataclasses.replace(TINY, device=triton_device, rounds=1)
    (row,) = sweep.measure("gelu_erf", 2**14, knob, settings)
    assert {kernel.warps for kernel in launches[-6:]} == {knob.default, *map(int, row["others"])} == set(knob.values)


@pytest.mark.parametrize(
    ("contender", "moved", "launches", "kept", "peak"),
    [("eager", 14, 5, 2, 4), ("ours", 8, 2, 1, 3), ("compiled", 8, 2, 1, 3), ("liger", 8, 2, 1, 1)],
)
def test_a_step_is_counted(contender, moved, launches, kept, peak):
    """In tensors. Eager moves 2 + 3 forward and 3 + 3 + 3 backward; Liger writes its gradients over its inputs."""
    if contender == "liger":
        pytest.importorskip("liger_kernel")
    case = CASES["swiglu"]
    function, blank = compiled(case.eager) if contender == "compiled" else getattr(case, contender), data(case)
    counts = count(lambda: function(*blank.inputs), partial(train, function, blank))
    assert counts == (moved * MIB, launches, kept * MIB, peak * MIB)


def test_a_tensor_that_a_kernel_reads_in_halves_counts_once():
    halves, x = nv.fuse(lambda x: x[:, :32] * x[:, 32:]), torch.ones(4, 64)
    assert count(partial(halves, x), partial(halves, x))[:2] == (1.5 * x.nbytes, 1)


def test_products_views_and_expanded_tensors_move_nothing():
    def step():
        return torch.cat([F.linear(x, x).T, x[:1].expand(8, 8)]).reshape(-1).zero_()

    x = torch.ones(8, 8)
    assert count(step, step)[:2] == (4 * (64 + 8 + 128 + 128), 2)


def test_the_scratch_of_a_product_is_not_in_the_peak():
    step = partial(F.conv2d, torch.ones(1, 4, 10, 10).double(), torch.ones(2, 4, 3, 3).double())  # unfolds its input
    assert count(step, step).peak == 8 * (2 * 8 * 8)


@pytest.mark.parametrize(
    ("samples", "low", "high"), [(range(1, 6), 1, 5), (range(1, 16), 4, 12), (range(1, 46), 12, 34), ([13], 10, 16.9)]
)
def test_the_range_of_a_median(samples, low, high):
    assert median(samples)[1:] == pytest.approx((low, high))


def made_up_run(gpu):
    def timed(case, contender, forward, backward, noise=0):
        times = {"forward": [forward * (1 + noise * i) for i in range(-2, 3)], "backward": [backward] * 5}
        copy = {"copy": [95] * 5, "copy_bytes": MIB, "bytes": {"forward": MIB, "backward": MIB}}
        return {"case": case, "dtype": "bfloat16", "contender": contender, "kept": 2, **times, **copy}

    def on_the_host(comparison, ours):
        return {"model": "Llama", "comparison": comparison, "ours": [ours] * 5, "peer": [100] * 5}

    def on_cpu(case, ours):
        return {"kind": "drop-in", "case": case, "dtype": "float32", "ours": [ours] * 5, "eager": [1] * 5}

    steps = {"eager": 12, "compiled": 9, "ours": 10, "recompute": 10.2}
    parts = {
        "operators": [timed("relu", "ours", 100, 110), timed("relu", "eager", 98, 150)],
        "fused": [timed("swiglu", "ours", 100, 100), timed("swiglu", "compiled", 90, 120)],
        "rows": [timed("rope", "ours", 100, 100, noise=0.03), timed("rope", "liger", 104, 100)],
        "models": [{"model": "a", "size": "", "contender": key, "time": [ms] * 5} for key, ms in steps.items()],
        "sweep": [{"knob": "k", "default": 4, "case": "relu", "mib": 1, "usual": [10] * 5, "others": {"2": [8] * 5}}],
        "host": [
            on_the_host("training", 130),
            on_the_host("no grad", 130),
            {"route": "nv.elu", "grad": [6] * 5, "backward": [22] * 5},
            {"route": "autograd.Function around kernel[grid](...)", "grad": [10] * 5, "backward": [20] * 5},
            {"lengths": 500, "objects": 1000, "peak": 400},
            {"lengths": 2000, "objects": 1010, "peak": 600},
            {"steps": 100, "eager": [5] * 5, "ours": [10] * 5},
            {"steps": 3000, "eager": [5] * 5, "ours": [11] * 5},
        ],
        "first-call": [
            {"case": "chain", "is_first": True, "way": "both", "ours": [1], "compiled": [5]},
            {"case": "chain", "is_first": False, "way": "both", "ours": [1], "compiled": [1]},
        ],
        "cpu": [on_cpu("ReLU", 1), on_cpu("Mish", 4)],
    }
    return {"run": describe(TINY) | {"gpu": gpu}, "quick": False, "failures": [], "parts": parts}


@pytest.mark.parametrize(
    ("claim", "verdict", "figure"),
    [
        ("unary operations, each way: share", "missed", "worst 0.864 (relu, bfloat16, backward)"),
        ("unary operations, each way: speed", "met", "worst 0.980 (relu, bfloat16, forward)"),
        ("ReLU, both", "met", "1.181"),
        ("expressions, both ways together: speed over torch.compile", "met", "1.050"),
        ("GeGLU", "unmeasured", ""),
        ("RoPE", "unclear", "1.020 [0.990, 1.052]"),
        ("model's step", "missed", "worst 1.111 (a, torch.compile)"),
        ("With recompute", "met", "1.020"),
        ("tuning constant", "missed", "0.800 (k = 2, relu, 1 MiB)"),
        ("First call", "met", "0.200"),
        ("forward under no_grad", "met", "1.300 (Llama)"),
        ("training step over eager's", "missed", "1.300 (Llama)"),
        (", grad: `nv.elu`", "met", "0.600"),
        ("backward: `nv.elu`", "missed", "1.100"),
        ("all the lengths", "missed", "worst 1.500 (peak)"),
        ("a step of a scan", "met", "1.100"),
        ("Hardtanh", "met", "1.000"),
        ("drop-ins, geometric mean", "missed", "2.000"),
    ],
)
def test_targets_are_judged(claim, verdict, figure, tmp_path):
    results = made_up_run("A GPU")
    (target,) = [target for target in report.judge(results) if claim in target.claim]
    assert target.verdict == verdict
    assert figure in target.evidence if figure else not target.evidence
    report.save(results, tmp_path)
    assert f"| {target.goal} | {verdict} | {target.evidence} |" in (tmp_path / report.MARKDOWN).read_text("utf-8")


def test_a_target_is_not_met_if_a_job_failed():
    results = made_up_run("A GPU") | {"failures": ["operators: elu"]}
    assert [target.verdict for target in report.judge(results) if "ReLU, both" in target.claim] == ["unclear"]


def test_gpu_targets_are_not_judged_on_the_cpu():
    assert {each.verdict for each in report.judge(made_up_run(None)) if "both ways" in each.claim} == {"unmeasured"}


def test_a_run_writes_its_files(tmp_path):
    pytest.importorskip("matplotlib")
    results = run(TINY, ["fused", "operators", "sizes", "derivatives"], tmp_path)
    assert results["failures"] == []
    names = {"jobs.jsonl", "results.json", "results.md", "fused.png", "operators.png", "sizes.png"}
    assert {path.name for path in tmp_path.iterdir()} == names
    kept = {row["contender"]: row["kept"] for row in report.load(tmp_path)["parts"]["fused"]}
    assert kept == {"ours": 4, "eager": 8}  # the input; against the input of silu and the result of tanh


def test_the_parts_with_models_run(tmp_path):
    pytest.importorskip("transformers")
    results = run(dataclasses.replace(TINY, rounds=1, cases=("chain",)), ["models", "counts", "cpu"], tmp_path)
    assert results["failures"] == []
    llama = {row["contender"]: row for row in results["parts"]["counts"] if row["name"] == "Llama"}
    assert llama["recompute"]["kept"] < llama["ours"]["kept"] < llama["eager"]["kept"]
    assert [row["contender"] for row in results["parts"]["models"]] == ["eager", "ours", "recompute"]
    assert {row["kind"] for row in results["parts"]["cpu"]} == {"drop-in", "fused", "model", "forward"}


def test_a_wrong_contender_is_reported_and_not_timed(tmp_path, monkeypatch):
    monkeypatch.setitem(EVERY_CASE, "relu", dataclasses.replace(CASES["relu"], ours=nv.abs))
    results = run(TINY, ["operators"], tmp_path)
    assert "FAILED operators: relu, float32, ours: WrongResult" in report.summary(results)
    timed = [row["case"] for row in results["parts"]["operators"] if row["contender"] == "ours"]
    assert timed == ["isnan", "fill_normal"]


def test_the_hosts_models_and_growth_are_measured(monkeypatch):
    """Its calls are left out here: their peers need Triton's own launcher."""
    pytest.importorskip("peft")
    monkeypatch.setitem(host_models.MODELS, "Llama", host_models.LLAMA._replace(layers=1))
    monkeypatch.setattr(host_growth, "_LONG_SCAN", 110)
    with replaced_loader(lambda kernel, device: lambda *arguments: None):
        rows = host_models.measure(CPU, "Llama", rounds=1)
        rows += host_growth.over_lengths(CPU, 8) + host_growth.along_a_scan(CPU, rounds=1)
    unmeasured = [target.claim for target in PARTS["host"].targets(rows) if not target.measured]
    assert unmeasured == [target.claim for target in host_calls.targets([])]


@pytest.fixture
def made_up_parts(monkeypatch):
    """Two parts of two jobs. Gives the jobs that have run, and by job the errors to raise once."""
    done, errors = [], {}

    def measure(label):
        if label in errors:
            raise errors.pop(label)
        done.append(label)
        return [{"label": label}]

    for part in "ab":
        jobs = [Job(f"{part}{i}", partial(measure, f"{part}{i}")) for i in (1, 2)]
        monkeypatch.setitem(PARTS, part, Part(part, "any", lambda settings, jobs=jobs: jobs, lambda rows: ["text"]))
    return done, errors


def labels_in(results):
    return [row["label"] for rows in results["parts"].values() for row in rows]


def test_a_run_that_was_cut_off_goes_on_where_it_stopped(made_up_parts, tmp_path):
    done, errors = made_up_parts
    errors.update(a1=RuntimeError("out of memory"), b2=KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        run(TINY, ["a", "b"], tmp_path)
    assert (labels_in(report.load(tmp_path)), len(report.load(tmp_path)["failures"])) == (["a2"], 1)
    with (tmp_path / "jobs.jsonl").open("a") as journal:
        journal.write('{"part": "b", "jo')

    results = run(TINY, ["a", "b"], tmp_path, resume=True)
    assert done == ["a2", "b1", "a1", "b2"]
    assert (labels_in(results), results["failures"]) == (["a1", "a2", "b1", "b2"], [])


def test_only_a_resumed_run_keeps_earlier_parts(made_up_parts, tmp_path):
    run(TINY, ["a"], tmp_path)
    assert labels_in(run(TINY, ["b"], tmp_path, resume=True)) == ["a1", "a2", "b1", "b2"]
    assert labels_in(run(dataclasses.replace(TINY, labels=("*2",)), ["b"], tmp_path)) == ["b2"]


def test_a_run_of_another_kind_is_not_resumed(made_up_parts, tmp_path):
    run(TINY, ["a"], tmp_path)
    with pytest.raises(OtherConditions, match="quick"):
        run(dataclasses.replace(TINY, quick=False), ["a"], tmp_path, resume=True)
    assert labels_in(report.load(tmp_path)) == ["a1", "a2"]


def test_the_headline_comes_first():
    assert next(iter(PARTS)) == "models"


@pytest.mark.parametrize("part", ["models", "rows", "host", "sizes"])
def test_warm_ups_can_be_sent_to_another_process(part):
    pytest.importorskip("transformers")
    settings = dataclasses.replace(TINY, cases=("rms_norm",))
    warm_ups = [warm for job in PARTS[part].jobs(settings) for warm in job.warm_ups]
    assert len(pickle.loads(pickle.dumps(warm_ups))) > 0
