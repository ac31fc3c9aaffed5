"""Backward: first and higher derivatives, what is kept for it, and what may change in between."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd import grad, gradcheck, gradgradcheck
from torch.testing import assert_close

import torch_nvops as nv

from ..support.operators import ACTIVATIONS, BY_NAME, DIFFERENTIABLE
from ..support.subjects import each_subject, inputs, masked, pair, with_gradients

MASKED = [
    BY_NAME[name] for name in ("relu", "leaky_relu", "leaky_relu_max", "clip", "hard_sigmoid", "thresholded_relu")
]


def bound(op):
    return lambda x, **form: getattr(nv, op.name)(x, **op.parameters, **form)


def sample(op, *shape, device="cpu"):
    return op.sample(*shape, dtype=torch.float64, device=device).requires_grad_()


def kept_bytes(function, *arguments):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
        function(*arguments)
    return sum(sizes)


@pytest.mark.slow
@pytest.mark.parametrize("op", DIFFERENTIABLE, ids=repr)
def test_gradcheck(op, device):
    assert gradcheck(bound(op), sample(op, 3, 4, device=device), fast_mode=True)


@pytest.mark.slow
@pytest.mark.parametrize("op", DIFFERENTIABLE, ids=repr)
def test_gradgradcheck_and_forward_mode(op):
    x = sample(op, 4)
    assert gradcheck(bound(op), x, check_forward_ad=True, check_batched_grad=True, check_batched_forward_grad=True)
    assert gradgradcheck(bound(op), x, check_fwd_over_rev=True, check_batched_grad=True)


@pytest.mark.slow
@pytest.mark.parametrize("op", [op for op in ACTIVATIONS if op.parameters], ids=repr)
def test_parameters_get_gradients(op):
    def function(x, *values):
        return getattr(nv, op.name)(x, **dict(zip(op.parameters, values, strict=True)))

    x = sample(op, 2, 3)
    parameters = [
        x.new_full(shape, p, requires_grad=True) for p, shape in zip(op.parameters.values(), [(3,), ()], strict=False)
    ]
    assert gradcheck(function, (x, *parameters), check_forward_ad=True)
    assert gradgradcheck(function, (x, *parameters), check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.slow
@each_subject
def test_first_three_derivatives(subject, device):
    def derivatives(function, x, w):
        found, total = [], function(x, w).sin().sum()
        for _ in range(3):
            found.append(grad(total, (x, w), create_graph=True))
            total = found[-1][0].square().sum() + found[-1][1].sum()
        return found, grad(total, (x, w))

    tensors = inputs(device=device)
    assert_close(derivatives(subject.ours, *tensors), derivatives(subject.torchs, *tensors))


def test_backward_twice_with_the_graph_kept(device):
    x = torch.zeros(1, device=device, requires_grad=True)
    y = nv.silu(nv.exp(x))
    for _ in range(2):
        assert grad(y, x, retain_graph=True)[0].item() == pytest.approx(0.9276705)
    y.backward()
    with pytest.raises(RuntimeError, match="second time"):
        y.backward()


def test_backward_leaves_the_incoming_gradient_alone(device):
    x, incoming = torch.randn(8, device=device, requires_grad=True), torch.ones(8, device=device)
    for function in (nv.relu, nv.elu, nv.fuse(lambda x: x + 1)):
        function(x).backward(incoming)
    assert (incoming == 1).all()


@pytest.mark.parametrize("op", DIFFERENTIABLE, ids=repr)
def test_gradient_in_place(op):
    x = sample(op, 3, 4)
    slope = op.reference_slope(x, **op.parameters)
    y = x * 1
    bound(op)(y, inplace=True)
    assert_close(grad(y.sum(), x)[0], slope)
    y = x * 1
    bound(op)(y[1:], inplace=True)
    assert_close(grad(y.sum(), x)[0], torch.cat([torch.ones_like(slope[:1]), slope[1:]]))


@pytest.mark.parametrize("name", ["relu", "elu"])
def test_second_derivative_in_place(name, device):
    op = BY_NAME[name]
    assert gradgradcheck(
        lambda x: bound(op)(x * x.sin(), inplace=True), sample(op, 3, 4, device=device), fast_mode=True
    )


def test_a_parameter_gets_its_gradient_in_place():
    x, w = inputs()
    y = x.detach().clone()
    nv.leaky_relu(y, w, inplace=True)
    assert_close(grad(y.sum(), w)[0], x.clamp_max(0).sum(0))


def test_overwriting_what_backward_reads_raises(device):
    x = torch.randn(4, device=device, requires_grad=True)
    for write in (lambda t: nv.relu(t, inplace=True), lambda t: nv.relu(t.detach(), out=t.detach()), torch.relu_):
        for read in (torch.sin, nv.sin):
            y = read(between := x * 1)
            write(between)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                y.sum().backward()


@each_subject
def test_a_result_may_be_overwritten(subject):
    tensors = inputs()
    actual = with_gradients(lambda x, w: subject.ours(x, w).mul_(2), *tensors)
    assert_close(actual, with_gradients(lambda x, w: subject.torchs(x, w) * 2, *tensors))


def test_an_unused_result_passes_no_gradient(device):
    x, w = inputs(device=device)
    by_x, by_w = grad(pair(x, w)[1].sum(), (x, w), allow_unused=True)
    assert_close(by_x, x.cosh() ** -2)
    assert by_w is None


@each_subject
def test_a_result_dies_without_the_garbage_collector(subject):
    result = weakref.ref(subject.ours(*inputs()))
    assert result() is None


@pytest.mark.filterwarnings("ignore:Error detected")
def test_anomaly_mode_finds_a_nan(device):
    with torch.autograd.set_detect_anomaly(True), pytest.raises(RuntimeError, match="nan"):
        nv.sqrt(torch.full((2,), -1.0, device=device, requires_grad=True)).sum().backward()


def test_backward_on_another_thread_uses_the_back_end_of_forward(launches, triton_device):
    def backward(y, name):
        with nv.backend(name):
            y.sum().backward()

    x = torch.randn(8, device=triton_device, requires_grad=True)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(backward, nv.elu(x), "eager").result()
        assert len(launches) == 2
        with nv.backend("eager"):
            y = nv.elu(x)
        thread.submit(backward, y, "triton").result()
    assert len(launches) == 2
    assert_close(x.grad, 2 * x.clamp_max(0).exp())


# Bit masks


@pytest.mark.parametrize("op", MASKED, ids=repr)
def test_one_bit_is_kept_for_each_element(op, triton_device):
    x = sample(op, 1003, device=(device := triton_device))
    assert kept_bytes(bound(op), x) == 126
    assert kept_bytes(lambda y: bound(op)(y, inplace=True), x * 1) == 126
    assert kept_bytes(lambda y: bound(op)(y, inplace=True), (x * 1).view(17, 59)) == 126
    between = x * 1
    y = bound(op)(between)
    between.detach().zero_()  # backward reads neither this nor the result
    y.detach().zero_()
    assert_close(grad(y.sum(), x)[0], op.reference_slope(x, **op.parameters).to(device))


@pytest.mark.parametrize("op", MASKED, ids=repr)
def test_second_derivatives_through_a_mask(op, device):
    x = sample(op, 3, 4, device=device)
    slope = op.reference_slope(x, **op.parameters).to(device)
    (first,) = grad(bound(op)(x).sum(), x, create_graph=True)
    assert_close(grad(first.sum(), x)[0], torch.zeros_like(x))
    (first,) = grad(bound(op)(x).square().sum(), x, create_graph=True)
    assert_close(grad(first.sum(), x)[0], 2 * slope**2)


def test_a_second_derivative_is_zero_without_a_mask_too():
    x = torch.randn(4).as_subclass(type("Tagged", (torch.Tensor,), {})).requires_grad_()
    (first,) = grad(nv.relu(x).sum(), x, create_graph=True)
    assert grad(first.sum(), x)[0].tolist() == [0] * 4


def test_no_mask_is_written_without_a_gradient(launches, triton_device):
    x = torch.randn(8, device=triton_device)
    nv.relu(x)
    with torch.no_grad():
        nv.relu(x.requires_grad_())
    nv.relu(x)
    assert [len(kernel.arguments[0]) for kernel in launches] == [2, 2, 3]


def test_small_operands_are_kept_in_place_of_a_larger_mask(device):
    column, row = torch.randn(128, 1, device=device, requires_grad=True), torch.randn(128, device=device)
    assert kept_bytes(masked, column, row) == column.nbytes + row.nbytes
    y = masked(column, row)
    assert_close(grad(y.sum(), column)[0], 3.0 * (column + row > 0).sum(1, keepdim=True))
