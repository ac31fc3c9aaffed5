"""Autocast, checkpointing, saved-tensor hooks, inference mode, the meta device, and what only a GPU has."""

import contextlib
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import torch_nvops as nv

from ..conftest import GPU, needs_gpu
from ..support.operators import OPERATORS
from ..support.subjects import each_subject, inputs, with_gradients

# Autocast

COUNTERPARTS = {
    **dict.fromkeys(("leaky_relu", "leaky_relu_max"), F.leaky_relu),
    **dict.fromkeys(("gelu_erf", "gelu_tanh"), F.gelu),
    "clip": F.hardtanh,
    "hard_sigmoid": F.hardsigmoid,
    "hard_swish": F.hardswish,
    "scaled_tanh": torch.tanh,
    "thresholded_relu": lambda x: F.threshold(x, 1, 0),
    "recip": torch.reciprocal,
}


@pytest.fixture(params=["cpu", "cuda"])
def autocast_device(request):
    """Turns autocast on. Without a GPU, fake tensors still show which types torch would choose on one."""
    with FakeTensorMode() if request.param == "cuda" and not GPU else contextlib.nullcontext():
        torch.set_autocast_enabled(request.param, True)
        yield request.param
        torch.set_autocast_enabled(request.param, False)


@pytest.mark.slow
def test_autocast_gives_torchs_types(autocast_device):
    x = torch.ones(3, 4, dtype=torch.bfloat16, device=autocast_device)
    for op in OPERATORS:
        counterpart = COUNTERPARTS.get(op.name) or getattr(torch, op.name, None) or getattr(F, op.name)
        expected = counterpart(x).dtype
        assert getattr(nv, op.name)(x, **op.parameters).dtype == expected, op
        assert getattr(torch.ops.nvops, op.name)(x, *op.parameters.values()).dtype == expected, op
    assert nv.exp(x.double()).dtype == torch.float64
    assert nv.exp(x, inplace=True).dtype == nv.exp(x, out=torch.empty_like(x)).dtype == torch.bfloat16


def test_autocast_in_fused_functions_and_modules(autocast_device):
    x = torch.ones(3, 4, dtype=torch.get_autocast_dtype(autocast_device), device=autocast_device)
    for function in (lambda x: x.exp() * x, lambda x: x**2, F.silu, F.logsigmoid, lambda x: nv.log(x)):
        assert nv.fuse(function)(x).dtype == function(x).dtype
    for name, options in {"Softplus": {}, "GLU": {}, "Hardsigmoid": {}, "PReLU": {"device": autocast_device}}.items():
        with torch.no_grad():
            assert getattr(nv.nn, name)(**options)(x).dtype == getattr(torch.nn, name)(**options)(x).dtype, name


def test_training_under_autocast(device):
    def gradients(activation):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), activation, torch.nn.Linear(8, 1)).to(device)
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(torch.randn(16, 8, device=device)).float().square().mean()
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    assert_close(gradients(nv.nn.LeakyReLU(0.25)), gradients(torch.nn.LeakyReLU(0.25)))


@needs_gpu
def test_autocast_keeps_exp_from_overflowing():
    x = torch.full((2,), 12.0, dtype=torch.float16, device="cuda", requires_grad=True)
    with torch.autocast("cuda"):
        results = nv.exp(x), nv.fuse(torch.exp)(x)
    for y in results:
        assert_close(y, torch.full((2,), 162754.8, device="cuda"))
        assert_close(torch.autograd.grad(y.sum() / 1024, x)[0], torch.full_like(x, 162754.8 / 1024))


# Checkpointing


def selective(policy):
    contexts = partial(create_selective_checkpoint_contexts, policy)
    return partial(checkpoint, use_reentrant=False, context_fn=contexts)


def save_ours(ctx, op, *args, **kwargs):
    return CheckpointPolicy.MUST_SAVE if op is torch.ops.nvops.silu.default else CheckpointPolicy.PREFER_RECOMPUTE


each_checkpoint = pytest.mark.parametrize(
    "checkpointed",
    [partial(checkpoint, use_reentrant=True), partial(checkpoint, use_reentrant=False), selective(save_ours)],
    ids=["reentrant", "hooks", "selective"],
)


@pytest.mark.slow
@each_subject
@each_checkpoint
def test_checkpointing(subject, checkpointed, device):
    tensors = inputs(device=device)
    checkpointed(subject.ours, *tensors).sum().backward()
    assert_close([each.grad for each in tensors], list(torch.autograd.grad(subject.torchs(*tensors).sum(), tensors)))


@each_checkpoint
@pytest.mark.parametrize("dropout", [nv.dropout, nv.fuse(lambda x: F.dropout(F.relu(x)))], ids=["alone", "fused"])
def test_a_checkpoint_drops_the_same_elements_again(dropout, checkpointed, device):
    x = torch.ones(100, device=device, requires_grad=True)
    y = checkpointed(lambda x: dropout(x) * x, x)
    torch.rand(1, device=device)
    y.sum().backward()
    assert_close(x.grad, 2 * y)


@each_subject
def test_a_checkpoint_may_be_repeated_on_another_back_end_and_route(subject, triton_device):
    tensors = inputs(device=triton_device)
    expected = torch.autograd.grad(subject.torchs(*tensors).sum(), tensors)
    with FlopCounterMode(display=False):
        y = checkpoint(subject.ours, *tensors, use_reentrant=False)
    assert_close(torch.autograd.grad(y.sum(), tensors), expected)
    with nv.backend("eager"):
        y = checkpoint(subject.ours, *tensors, use_reentrant=False)
    assert_close(torch.autograd.grad(y.sum(), tensors), expected)


# Saved-tensor hooks


@each_subject
def test_hooks_may_give_back_another_layout(subject, device):
    def pack(tensor):
        return tensor.detach().cpu().clone()

    def unpack(tensor):
        return torch.stack([torch.zeros_like(tensor), tensor], -1).to(device)[..., 1]

    tensors = inputs(device=device)
    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        actual = with_gradients(subject.ours, *tensors)
    assert_close(actual, with_gradients(subject.torchs, *tensors))


@pytest.mark.parametrize("function", [nv.relu, nv.elu])
@pytest.mark.parametrize("unpack", [torch.Tensor.half, lambda tensor: tensor[1:]], ids=["type", "shape"])
def test_hooks_that_give_back_another_tensor_raise(function, unpack, device):
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, unpack):
        y = function(torch.randn(64, device=device, requires_grad=True))
    with pytest.raises(RuntimeError, match="saved for backward"):
        y.sum().backward()


@pytest.mark.slow
@each_subject
def test_offloading_and_mutation_of_saved_tensors(subject, device):
    tensors = inputs(device=device)
    expected = with_gradients(subject.torchs, *tensors)
    with torch.autograd.graph.save_on_cpu():
        assert_close(with_gradients(subject.ours, *tensors), expected)
    with torch.autograd.graph.allow_mutation_on_saved_tensors():
        y = subject.ours(between := tensors[0] * 1, tensors[1])
        nv.exp(between, inplace=True)
        assert_close(with_gradients(lambda *_: y, *tensors), expected)


# Modes


@each_subject
def test_inference_mode(subject, device):
    tensors = inputs(device=device)
    expected = subject.torchs(*tensors)
    with torch.inference_mode():
        y, copies = subject.ours(*tensors), [each.clone() for each in tensors]
        assert y.is_inference() and not y.requires_grad
        assert_close((y, subject.ours(*copies)), (expected, expected))
        with torch.enable_grad():
            assert_close(subject.ours(*tensors), expected)
    assert_close(subject.ours(*copies), expected)


def test_inference_mode_bumps_the_version_of_an_ordinary_tensor(device):
    x = torch.ones(4, device=device)
    with torch.inference_mode():
        nv.neg(x, inplace=True)
    assert x._version > 0 and x.tolist() == [-1] * 4


@each_subject
def test_meta_device(subject):
    tensors = inputs(device="meta", dtype=torch.bfloat16)
    assert_close(with_gradients(subject.ours, *tensors), with_gradients(subject.torchs, *tensors))


def test_meta_results_have_the_real_types_and_strides():
    dense = torch.ones(2, 3, 4, 6, dtype=torch.bfloat16)
    for x in (dense.contiguous(memory_format=torch.channels_last), dense.mT[..., ::2], dense[0, 0, 0].expand(5, 6)):
        meta = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
        for function in (nv.dropout, *(partial(getattr(nv, op.name), **op.parameters) for op in OPERATORS)):
            assert_close(function(meta), function(x), check_device=False, check_stride=True)


@pytest.mark.slow
@each_subject
def test_deterministic_mode(subject, device):
    tensors = inputs(device=device)
    expected = with_gradients(subject.torchs, *tensors)
    torch._C._set_deterministic_algorithms(True)  # it also fills new tensors with NaN
    try:
        first, second = (with_gradients(subject.ours, *tensors) for _ in range(2))
    finally:
        torch._C._set_deterministic_algorithms(False)
    assert_close(first, expected)
    assert_close(first, second, rtol=0, atol=0)


# On a GPU


def captured(step):
    """The graph of `step`, and the tensors into which its replays write."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step()
    return graph, results


def as_leaves(tensors):
    return [tensor.detach().requires_grad_() for tensor in tensors]


@needs_gpu
@each_subject
def test_cuda_graph(subject):
    tensors = inputs(device="cuda", requires_grad=False)
    graph, results = captured(lambda: with_gradients(subject.ours, *as_leaves(tensors)))
    for tensor in tensors:
        tensor.normal_()
    graph.replay()
    assert_close(results, with_gradients(subject.torchs, *as_leaves(tensors)))


@needs_gpu
def test_a_cuda_graph_drops_other_elements_at_each_replay():
    def step():
        y = nv.dropout(x := torch.ones(256, device="cuda", requires_grad=True))
        return y, *torch.autograd.grad(y.sum(), x)

    graph, (y, gradient) = captured(step)
    graph.replay()
    first = y.clone()
    graph.replay()
    assert not torch.equal(y, first)
    assert torch.equal(gradient, y)


@needs_gpu
def test_kernels_run_on_the_current_stream():
    def step(x, incoming):
        y = nv.elu(x)
        return y, *torch.autograd.grad(y, x, incoming)

    step(*as_leaves(torch.zeros(2, 1024, device="cuda")))  # compiling would outlast the wait below
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        values = torch.zeros(2, 1024, device="cuda")
        torch.cuda._sleep(10**8)
        results = step(*as_leaves(values.fill_(3)))
    torch.cuda.synchronize()
    assert_close(results, tuple(values))


@needs_gpu
def test_a_parameter_of_one_element_may_stay_on_the_cpu():
    x, slope = torch.randn(8, device="cuda"), torch.tensor(0.5, requires_grad=True)
    y = nv.leaky_relu(x, slope)
    assert_close(y, F.leaky_relu(x, 0.5))
    assert_close(torch.autograd.grad(y.sum(), slope)[0], x.clamp_max(0).sum().cpu())


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each_subject
def test_a_tensor_on_another_gpu(subject):
    tensors = inputs(device="cuda:1")
    with torch.cuda.device(0):
        actual = with_gradients(subject.ours, *tensors)
        assert torch.cuda.current_device() == 0
    assert_close(actual, with_gradients(subject.torchs, *tensors))
