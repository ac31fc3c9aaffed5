"""torch.func and forward mode."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.func import functional_call, functionalize, grad, hessian, jacfwd, jacrev, jvp, linearize, vjp, vmap
from torch.testing import assert_close

import torch_nvops as nv

from ..support.operators import DIFFERENTIABLE, OPERATORS, mp
from ..support.subjects import each_subject, inputs, ops, pair, with_gradients


@pytest.fixture(autouse=True)
def without_vmaps_loop():
    torch._C._functorch._set_vmap_fallback_enabled(False)
    yield
    torch._C._functorch._set_vmap_fallback_enabled(True)


def backward_derivative(function):
    return grad(lambda x: function(x).sum())


def forward_derivative(function):
    return lambda x: jvp(function, (x,), (torch.ones_like(x),))[1]


def batched(function):
    return lambda x: vmap(function)(torch.stack([x, x * 2]))[0]


TRANSFORMS = (backward_derivative, forward_derivative, batched)


@pytest.mark.parametrize("silu", [nv.silu, ops.silu], ids=["function", "operator"])
def test_known_derivatives(silu, device):
    one = torch.ones((), device=device)
    assert grad(silu)(one).item() == pytest.approx(0.9276705)
    assert jvp(silu, (one,), (one,))[1].item() == pytest.approx(0.9276705)
    assert grad(grad(silu))(0 * one).item() == 0.5


@pytest.mark.slow
@pytest.mark.parametrize("op", DIFFERENTIABLE, ids=repr)
def test_two_derivatives_of_every_operator(op):
    def function(x):
        return getattr(ops, op.name)(x, *op.parameters.values())

    x = op.sample(5, dtype=torch.float64)
    first = op.reference_slope(x, **op.parameters)
    second = x.new_tensor([float(mp.diff(lambda t: op.exact_slope(t, **op.parameters), each)) for each in x.tolist()])
    for inner in TRANSFORMS[:2]:
        assert_close(inner(function)(x), first)
        for outer in TRANSFORMS[:2]:
            assert_close(outer(inner(function))(x), second)


@pytest.mark.slow
@pytest.mark.parametrize("op", DIFFERENTIABLE, ids=repr)
def test_kinks_and_tails_under_transforms(op):
    def function(x):
        return getattr(nv, op.name)(x, **op.parameters)

    kinks, (low, high) = op.kinks(**op.parameters), op.domain
    tails = [x for x in (-3e38, -1e20, -80.0, -20.0, 1e-8, 20.0, 80.0, 1e20, 3e38) if low < x < high]
    x = torch.tensor([*kinks, *tails])
    expected = torch.cat(
        [x.new_tensor([*kinks.values()]), op.reference_slope(x[len(kinks) :], **op.parameters).float()]
    )
    for derivative in TRANSFORMS[:2]:
        assert_close(derivative(function)(x), expected, rtol=1e-4, atol=1e-35)
        assert not derivative(derivative(function))(x[expected.isfinite()]).isnan().any()


@pytest.mark.parametrize("op", OPERATORS, ids=repr)
def test_vmap_of_every_operator(op):
    x = op.sample(3, 4, dtype=torch.float64)
    actual = vmap(lambda x: getattr(nv, op.name)(x, **op.parameters), in_dims=1, out_dims=1)(x)
    assert_close(actual, op.reference(x, **op.parameters))


@pytest.mark.slow
@each_subject
def test_every_nesting_of_three(subject):
    x, w = inputs(requires_grad=False)
    for nesting in itertools.product(TRANSFORMS, repeat=3):
        ours, torchs = (lambda x: subject.ours(x, w)), (lambda x: subject.torchs(x, w))
        for transform in nesting:
            ours = transform(ours)
            torchs = torchs if transform is batched else backward_derivative(torchs)
        actual = ours(x)
        torch._C._functorch._set_vmap_fallback_enabled(True)
        assert_close(actual, torchs(x), msg=lambda text, nesting=nesting: f"{nesting}: {text}")
        torch._C._functorch._set_vmap_fallback_enabled(False)


@pytest.mark.slow
@each_subject
def test_jacobians_and_hessians(subject, device):
    tensors = inputs(2, device=device, requires_grad=False)
    expected = torch.autograd.functional.jacobian(subject.torchs, tensors)
    assert_close(jacrev(subject.ours, (0, 1))(*tensors), expected)
    assert_close(jacfwd(subject.ours, (0, 1))(*tensors), expected)
    expected = torch.autograd.functional.hessian(lambda *t: subject.torchs(*t).square().sum(), tensors)
    assert_close(hessian(lambda *t: subject.ours(*t).square().sum(), (0, 1))(*tensors), expected)


@pytest.mark.slow
@each_subject
def test_operands_from_different_levels(subject):
    x, w = inputs(requires_grad=False)

    def mixed(function, inner, outer):
        return outer(lambda w: inner(lambda x: function(x, w))(x).sum(0))(w)

    expected = mixed(subject.torchs, backward_derivative, backward_derivative)
    for inner, outer in itertools.product(TRANSFORMS[:2], repeat=2):
        assert_close(mixed(subject.ours, inner, outer), expected)


@each_subject
def test_ordinary_autograd_around_a_transform(subject):
    tensors = inputs()

    def around(function, transform):
        return with_gradients(lambda x, w: transform(lambda x: function(x, w))(x), *tensors)

    assert_close(around(subject.ours, batched), with_gradients(subject.torchs, *tensors))
    for transform in TRANSFORMS[:2]:
        assert_close(around(subject.ours, transform), around(subject.torchs, backward_derivative))


@pytest.mark.slow
@each_subject
def test_dual_tensors(subject, device):
    tensors, tangents = inputs(device=device), inputs(device=device, requires_grad=False)
    y, tangent = torch.autograd.functional.jvp(subject.torchs, tensors, tangents)
    _, curvature = torch.autograd.functional.hvp(lambda *t: subject.torchs(*t).sum(), tensors, tangents)
    with forward_ad.dual_level():
        duals = tuple(map(forward_ad.make_dual, tensors, tangents))
        actual = subject.ours(*duals)
        assert_close(tuple(forward_ad.unpack_dual(actual)), (y, tangent))
        gradients = torch.autograd.grad(actual.sum(), duals)
        assert_close(tuple(forward_ad.unpack_dual(each).tangent for each in gradients), curvature)
        with torch.no_grad():
            assert_close(forward_ad.unpack_dual(subject.ours(*duals)).tangent, tangent)


@pytest.mark.slow
@each_subject
def test_vjp_linearize_and_functionalize(subject):
    tensors, (incoming, _) = inputs(requires_grad=False), inputs(requires_grad=False)
    expected = vjp(subject.torchs, *tensors)[1](incoming)
    pull_back = vjp(subject.ours, *tensors)[1]
    assert_close(pull_back(incoming), expected)
    with torch.no_grad():
        assert_close(pull_back(incoming), expected)
    assert_close(functionalize(subject.ours)(*tensors), subject.torchs(*tensors))
    if "in place" not in subject.name:  # linearize folds constants past a mutation, for torch's operators too
        assert_close(linearize(subject.ours, *tensors)[1](*tensors), jvp(subject.torchs, tensors, tensors)[1])


@pytest.mark.slow
@each_subject
@pytest.mark.parametrize("dims", [(0, None), (None, 1), (2, 0)], ids=str)
def test_vmap_along_any_dimension(subject, dims, device):
    examples = [inputs(device=device, requires_grad=False) for _ in range(2)]
    columns = [
        [each[0]] * 2 if dim is None else each for each, dim in zip(zip(*examples, strict=True), dims, strict=True)
    ]
    stacked = [each[0] if dim is None else torch.stack(each, dim) for each, dim in zip(columns, dims, strict=True)]
    assert_close(vmap(subject.ours, dims)(*stacked), torch.stack(list(map(subject.torchs, *columns))))


def test_vmap_with_a_result_that_reads_no_batched_tensor(device):
    x, w = torch.randn(4, device=device), torch.randn(3, 4, device=device)
    assert_close(vmap(pair, (None, 0))(x, w), (F.relu(x * w), x.tanh().expand(3, 4)))


def test_vmap_promotes_as_each_example_does():
    x, slopes = -torch.ones(2, 3, dtype=torch.bfloat16), torch.tensor([0.5, 0.1], dtype=torch.float64)
    assert_close(vmap(nv.leaky_relu)(x, slopes), x * slopes[:, None].bfloat16())
    assert vmap(nv.leaky_relu, (0, None))(x[0], slopes[1]).tolist() == [-0.1] * 3


def test_vmap_of_out():
    x, out = torch.randn(3, 4), torch.empty(4, 3)
    for write in (nv.relu, ops.relu):
        vmap(lambda x, out, write=write: write(x, out=out), (0, 1))(x, out.zero_())
        assert_close(out, x.relu().T)


def test_a_bool_result_beside_a_differentiable_one():
    function = nv.fuse(lambda x: (x > 0, x.sin(), x.detach() * 2))
    x = torch.randn(4)
    assert_close(jvp(lambda x: function(x)[1:], (x,), (x,))[1], (x * x.cos(), 0 * x))
    assert_close(grad(lambda x: sum(function(x)).sum())(x), x.cos())


def test_gradients_for_each_example_of_a_model():
    def gradients(layers):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 6), layers.PReLU(), layers.GLU(), layers.ELU(inplace=True))
        loss = grad(lambda weights, x: functional_call(model, weights, x).square().sum())
        return vmap(loss, (None, 0))(dict(model.named_parameters()), torch.randn(5, 4))

    actual = gradients(nv.nn)
    torch._C._functorch._set_vmap_fallback_enabled(True)
    assert_close(actual, gradients(torch.nn))


DROPOUTS = pytest.mark.parametrize(
    "dropout", [nv.dropout, ops.dropout, nv.fuse(lambda x: nv.dropout(x * 1))], ids=["function", "operator", "fused"]
)


@pytest.mark.slow
@DROPOUTS
def test_derivatives_of_dropout_use_its_mask(dropout, device):
    x = torch.ones(64, device=device)
    torch.manual_seed(0)
    expected = dropout(x)
    for derivative in TRANSFORMS[:2]:
        torch.manual_seed(0)
        assert_close(derivative(dropout)(x), expected)
    by_example, y = vmap(grad(lambda x: ((y := dropout(x)).sum(), y), has_aux=True), randomness="different")(
        x.view(2, 32)
    )
    assert_close(by_example, y)


@DROPOUTS
@pytest.mark.parametrize("is_batched", [True, False])
def test_dropout_follows_vmaps_randomness(dropout, is_batched):
    x = torch.ones(2, 100)

    def rows(randomness):
        return vmap(lambda row: dropout(row if is_batched else x[0]), randomness=randomness)(x)

    assert torch.equal(*rows("same")) and rows("same").unique().tolist() == [0, 2]
    assert not torch.equal(*rows("different"))
    with pytest.raises(RuntimeError, match="randomness"):
        rows("error")
