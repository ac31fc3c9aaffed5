"""A patched model under copying, pickling, checkpointing, autocast, compilers, threads and replicas."""

import copy
import gc
import inspect
import io
import pickle
import pickletools
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import torch_nvops as nv

from ..conftest import needs_gpu
from ..support.memory import bytes_kept
from ..support.twins import Gated, Twins, defined, module_of, outcome


@pytest.fixture
def x():
    return torch.randn(4, 8)


def is_fused(model, x):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(x)
    return any(event.name.startswith("nvops::") for event in profile.events())


def test_it_looks_the_same_from_outside(x):
    plain, patched = Twins(Gated(0.1).eval()).check(x)
    assert [*map(type, patched.modules())] == [*map(type, plain.modules())]
    assert repr(patched) == repr(plain)
    assert inspect.signature(patched.forward) == inspect.signature(plain.forward)
    assert_close(patched.state_dict(), plain.state_dict())
    assert [name for name, _ in patched.named_modules()] == [name for name, _ in plain.named_modules()]


def test_patching_twice_is_harmless_and_one_unpatch_undoes_it(x):
    twins = Twins(Gated(0.1).eval()).check(x)
    classes = [type(module) for module in twins.patched.modules()]
    assert nv.patch(twins.patched).fused == twins.report.fused
    assert [type(module) for module in twins.check(x).patched.modules()] == classes
    nv.unpatch(twins.patched)
    for plain, patched in zip(*(model.modules() for model in twins), strict=True):
        assert (type(patched), vars(patched).keys()) == (type(plain), vars(plain).keys())
    assert not is_fused(twins.patched, x)


def test_a_shared_module_serves_each_parent(x):
    shared = Gated()
    twins = Twins(nn.Sequential(shared, shared.act, nn.Tanh(), shared)).check(x)
    assert twins.report.fused["0"] == ["silu(x) * y"]


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_patched_and_stands_alone(x, duplicate):
    twins = Twins(Gated()).check(x)
    original, twins.patched = twins.patched, duplicate(twins.patched)
    nn.init.zeros_(original.up.weight)
    nv.unpatch(original)
    assert is_fused(twins.check(x).patched, x)
    nv.unpatch(twins.patched)
    assert type(twins.patched) is Gated


def test_a_shallow_copy_is_its_own_module(x):
    nv.patch(model := module_of(lambda self, x: F.silu(x) * self.scale, scale=2.0))
    twin = copy.copy(model)
    twin.scale = 3.0
    del model
    assert_close(twin(x), F.silu(x) * 3)
    assert is_fused(twin, x)


def test_a_deleted_model_is_freed_at_once(x):
    nv.patch(model := Gated())
    gc.disable()
    try:
        model(x).sum().backward()
        weight, model = weakref.ref(model.up.weight), None
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.slow
def test_a_pickle_names_one_public_place_and_loads_elsewhere(tmp_path, x):
    model = nn.Sequential(nn.Linear(8, 8), nn.SiLU(), nn.Tanh())
    nv.patch(model)
    torch.save((model, x, model(x).detach()), tmp_path / "model.pt")
    texts = {
        text for _, text, _ in pickletools.genops(pickle.dumps(model)) if "nvops" in str(text) or "patch" in str(text)
    }
    assert texts == {"torch_nvops", "patch.restore", "_nvops_patch"}
    script = f"""
import torch
model, x, expected = torch.load({str(tmp_path / "model.pt")!r}, weights_only=False)
torch.testing.assert_close(model(x), expected)
import torch_nvops as nv
assert nv.patch(model).fused == {{"": ["tanh(silu(x))"]}}
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])


def test_a_replica_uses_its_own_parameters(x):
    model = module_of(lambda self, x: F.silu(x) * self.weight, weight=nn.Parameter(torch.ones(8)))
    nv.patch(model)
    model(x)
    replica = model._replicate_for_data_parallel()  # as nn.DataParallel does for each device
    replica.weight = model.weight * 3
    assert_close(replica(x), F.silu(x) * 3)
    assert_close(model(x), F.silu(x))
    assert is_fused(replica, x.requires_grad_())


@needs_gpu
def test_data_parallel(x):
    twins = Twins(Gated().cuda())
    (replica,) = nn.parallel.replicate(twins.patched, [0])
    assert_close(nn.parallel.parallel_apply([replica], [x.cuda()])[0], twins.plain(x.cuda()))
    assert twins.fused


def test_threads_may_make_the_first_call_together():
    plain, patched = Twins(nn.Sequential(Gated(), Gated()))
    batches = [torch.randn(rows, 8) for rows in range(1, 17)]
    with ThreadPoolExecutor(4) as threads:
        assert_close(list(threads.map(patched, batches)), list(map(plain, batches)))


def test_a_class_derived_later_is_left_alone(x):
    model = module_of(lambda self, x: F.silu(x) * self.weight, weight=nn.Parameter(torch.full((8,), 2.0)))
    nv.patch(model)
    parametrize.register_parametrization(model, "weight", nn.Softsign())
    assert_close(model(x), F.silu(x) * 2 / 3)
    nv.unpatch(model)
    assert not is_fused(model, x)
    parametrize.remove_parametrizations(model, "weight")
    assert_close(model(x), F.silu(x) * 2 / 3)


def test_a_class_that_registers_its_subclasses_is_not_derived_from(x):
    class Registered(Gated):
        def __init_subclass__(cls):
            raise AssertionError

    assert Twins(Registered()).check(x).fused


SAVE_PRODUCTS = partial(create_selective_checkpoint_contexts, lambda _, op, *a, **k: "mm" in str(op))
CHECKPOINTS = [{"use_reentrant": True}, {"use_reentrant": False}, {"use_reentrant": False, "context_fn": SAVE_PRODUCTS}]
DROPPING = [
    Gated.forward,
    lambda self, x: self.drop(x.float()),
    lambda self, x: self.drop(torch.sigmoid(x + x.flip(0) + x.flip(1))) * self.drop(x),  # split only for gradients
]


@pytest.mark.slow
@pytest.mark.parametrize("forward", DROPPING)
@pytest.mark.parametrize("options", CHECKPOINTS)
def test_a_checkpoint_recomputes_the_same_masks_from_the_first_call(device, x, options, forward):
    model = module_of(forward, **dict(Gated(0.5).named_children())).to(device)
    nv.patch(model)
    results = []
    for call in (partial(checkpoint, model, **options), model):
        leaf = x.to(device).clone().requires_grad_()
        torch.manual_seed(1)
        (y := call(leaf)).square().sum().backward()
        results.append((y, leaf.grad))
    assert_close(*results)


def test_a_checkpoint_may_be_watched_only_in_forward(x):
    """The counter brings a dispatch mode and global hooks."""
    twins = Twins(nn.Sequential(Gated(), nn.ReLU6(inplace=True)))
    for model in twins:
        with FlopCounterMode(display=False):
            y = checkpoint(model, x, use_reentrant=False)
        y.sum().backward()
    assert_close(*([p.grad for p in model.parameters()] for model in twins))


def test_a_hook_may_be_removed_before_a_checkpoint_is_recomputed(x):
    twins = Twins(Gated())
    for model in twins:
        with model.act.register_forward_hook(lambda *_: None):
            y = checkpoint(model, x, use_reentrant=False)
        y.sum().backward()
    assert_close(*([p.grad for p in model.parameters()] for model in twins))


def test_a_function_mode_sees_torchs_own_calls(x):
    class Swapping(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return args[0].cos() if func is F.silu else func(*args, **kwargs or {})

    twins = Twins(Gated())
    with Swapping():
        assert not twins.check(x).fused
    with torch.device("cpu"):
        assert twins.check(x).fused


@pytest.mark.slow
def test_autocast(device, x):
    model = nn.Sequential(Gated(), module_of(lambda self, x: F.silu(x) * x.pow(2)))
    twins, x = Twins(model.to(device)), x.to(device)
    twins.check(x)
    with torch.autocast(device.type, torch.bfloat16):
        assert_close(outcome(twins.patched, x), outcome(twins.plain, x), rtol=0.05, atol=0.01)
        assert bytes_kept(twins.patched, x) < bytes_kept(twins.plain, x)


def test_inference_mode_and_the_meta_device(x):
    twins = Twins(nn.Sequential(Gated(), nn.ReLU6(inplace=True)))
    with torch.inference_mode():
        assert_close(twins.patched(x), twins.plain(x))
        assert nv.patch(nn.ReLU6()).pending
    with torch.device("meta"):
        model = Gated(0.1)
        nv.patch(model)
        assert model(torch.empty(4, 8)).shape == (4, 8)
    assert twins.check(x).report.fused


def test_second_derivatives_and_transforms(x):
    def second(model):
        leaf = x.clone().requires_grad_()
        (first,) = torch.autograd.grad(model(leaf).sum(), leaf, create_graph=True)
        return torch.autograd.grad(first.square().sum(), leaf)

    def tangent(model):
        with torch.autograd.forward_ad.dual_level():
            return torch.autograd.forward_ad.unpack_dual(model(torch.autograd.forward_ad.make_dual(x, x))).tangent

    twins = Twins(nn.Sequential(Gated(), nn.Hardtanh(-0.1, 0.1, inplace=True)))
    for derivative in (second, tangent, lambda model: torch.func.vmap(torch.func.jacrev(model))(x)):
        assert_close(*map(derivative, twins))


@pytest.mark.slow
def test_compile_export_and_fx_see_the_original(x):
    twins = Twins(Gated(0.1).eval()).check(x)
    compiled = torch.compile(twins.patched, fullgraph=True, backend="aot_eager")
    assert_close(outcome(compiled, x), outcome(twins.plain, x))
    for strict in (False, True):
        shapes = {"x": {0: torch.export.Dim("rows")}}
        programs = [torch.export.export(model, (x,), dynamic_shapes=shapes, strict=strict) for model in twins]
        plain, patched = ([n.target for n in program.graph.nodes if n.op == "call_function"] for program in programs)
        assert plain == patched
        assert_close(programs[1].module()(x[:3]), twins.plain(x[:3]))
    assert_close(torch.fx.symbolic_trace(twins.patched)(x), twins.plain(x))


def test_fx_traces_a_root_that_takes_any_keywords(x):
    def forward(self, x, **kw):
        return self.inner(x) * 2

    twins = Twins(module_of(forward, inner=Gated())).check(x)
    graphs = [torch.fx.symbolic_trace(model) for model in twins]
    assert graphs[0].code == graphs[1].code
    nv.patch(graphs[1])
    assert_close(copy.deepcopy(graphs[1])(x), twins.plain(x))
    assert is_fused(graphs[1], x)


@pytest.mark.slow
def test_many_patched_models_compile_and_a_graph_break_runs_the_original(x):
    def forward(self, x):
        torch._dynamo.graph_break()
        return self.inner(x) * 2

    twins = Twins(module_of(forward, inner=Gated()))
    assert_close(torch.compile(twins.patched, backend="eager")(x), twins.plain(x))
    assert not twins.report.fused
    for i in range(10):
        nv.patch(model := module_of(defined(f"def forward(self, x): return x.sin() * {i}")))
        assert_close(torch.compile(model, backend="eager", fullgraph=True)(x), x.sin() * i)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_sees_the_original(x):
    twins = Twins(Gated(0.1).eval()).check(x)
    for scripted in (torch.jit.trace(twins.patched, x), torch.jit.script(twins.patched)):
        assert_close(scripted(x), twins.plain(x))
        assert not nv.patch(scripted).pending
    assert is_fused(twins.patched, x)


class WithFactor(nn.Module):
    def forward(self, x, factor=2):
        return torch.sigmoid(x) * x * factor


class CallsSuper(WithFactor):
    def __call__(self, x):
        return super().__call__(x) + 1

    def forward(self, x):
        return super().forward(x, 3)


def test_a_forward_that_calls_a_patched_class_by_super_compiles_whole():
    x = torch.randn(3)
    nv.patch(WithFactor())
    nv.patch(patched := CallsSuper())
    for model in (patched, CallsSuper()):
        compiled = torch.compile(nn.Sequential(model), fullgraph=True, backend="eager")
        assert_close(compiled(x), torch.sigmoid(x) * x * 3 + 1)
