"""Cross-entropy, NLL, KL and `gather` in a fused function, on both back ends, against float64 torch."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import torch_nvops as nv

from ..support.memory import bytes_kept

INF, NAN = math.inf, math.nan
REDUCTIONS = ["none", "sum", "mean"]
WIDE = 9001  # columns: more than a block holds, and no multiple of 8


def logits_and_labels(device, rows=6, classes=11, dtype=torch.float32):
    logits = (3 * torch.randn(rows, classes)).to(device, dtype).requires_grad_()
    labels = torch.randint(classes, (rows,), device=device)
    labels[:3] = torch.tensor([0, classes - 1, -100])
    return logits, labels


def in_float64(tensor):
    return tensor.detach().double().requires_grad_(tensor.requires_grad) if tensor.is_floating_point() else tensor


def assert_as_torch(function, *inputs, rounding="once"):
    """The type is plain torch's. The values and gradients are those of float64, rounded."""
    actual, exact_inputs = nv.fuse(function, rounding=rounding)(*inputs), [*map(in_float64, inputs)]
    exact, plain = function(*exact_inputs), function(*inputs)
    assert (actual.dtype, actual.shape) == (plain.dtype, plain.shape)
    assert_close(actual, exact.to(actual.dtype), equal_nan=True)

    incoming = torch.rand_like(actual) + 0.5
    ours = torch.autograd.grad(actual, [each for each in inputs if each.requires_grad], incoming)
    theirs = torch.autograd.grad(exact, [each for each in exact_inputs if each.requires_grad], incoming.double())
    assert_close(ours, [b.to(a.dtype) for a, b in zip(ours, theirs, strict=True)], equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_class_indices(device, reduction, smoothing, is_weighted):
    def loss(logits, labels, weight=None):
        return F.cross_entropy(logits, labels, weight, reduction=reduction, label_smoothing=smoothing)

    weights = [torch.rand(11, device=device)] if is_weighted else []
    assert_as_torch(loss, *logits_and_labels(device), *weights)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize(("smoothing", "is_weighted"), [(0.0, False), (0.2, True)])
def test_soft_targets_that_do_not_sum_to_one(device, reduction, smoothing, is_weighted):
    def loss(logits, target, weight=None):
        return F.cross_entropy(logits, target, weight, reduction=reduction, label_smoothing=smoothing)

    logits, target = (torch.rand(4, 11, 3, device=device, requires_grad=True) for _ in range(2))
    weights = [torch.rand(11, device=device, requires_grad=True)] if is_weighted else []
    assert_as_torch(loss, logits, target, *weights)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_nll_loss(device, reduction):
    logits, labels = logits_and_labels(device)
    labels, weight = labels.clamp(min=0), torch.rand(11, device=device)
    assert_as_torch(lambda x, y, w: F.nll_loss(x, y, w, ignore_index=0, reduction=reduction), logits, labels, weight)
    assert_as_torch(lambda x, y: F.nll_loss(x.log_softmax(1), y, reduction=reduction), logits, labels)


@pytest.mark.filterwarnings("ignore:reduction")
@pytest.mark.parametrize("reduction", [*REDUCTIONS, "batchmean"])
def test_kl_div(device, reduction):
    def distilled(student, teacher):
        log_targets = F.log_softmax(teacher / 2, -1)
        return F.kl_div(F.log_softmax(student / 2, -1), log_targets, reduction=reduction, log_target=True) * 4

    student, teacher = (torch.randn(3, 11, device=device, requires_grad=True) for _ in range(2))
    assert_as_torch(distilled, student, teacher)
    assert_as_torch(nn.KLDivLoss(reduction=reduction), student, teacher.detach().relu())  # with targets of 0


@pytest.mark.parametrize(
    ("shape", "label_shape"),
    [((5,), ()), ((3, 1), (3,)), ((2, 5, 3), (2, 3)), ((2, 5, 3, 2), (2, 3, 2)), ((0, 5), (0,))],
)
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_shapes(device, shape, label_shape, reduction):
    logits = torch.randn(shape, device=device, requires_grad=True)
    labels = torch.randint(shape[min(len(shape) - 1, 1)], label_shape, device=device)
    assert_as_torch(nn.CrossEntropyLoss(reduction=reduction), logits, labels)


@pytest.mark.filterwarnings("ignore:size_average")
@pytest.mark.parametrize("older", [{"reduce": False}, {"size_average": False}, {"size_average": True, "reduce": True}])
def test_the_older_arguments(older):
    assert_as_torch(lambda x, y: F.cross_entropy(x, y, reduction="none", **older), *logits_and_labels("cpu"))


def test_byte_labels_are_not_mistaken_for_the_ignored_one():
    logits, labels = torch.randn(2, 200, requires_grad=True), torch.tensor([256 - 100, 3], dtype=torch.uint8)
    assert_as_torch(lambda x, y: F.cross_entropy(x, y, reduction="none"), logits, labels)


def capped_loss(logits, labels):
    """As Gemma 2 and transformers' loss write it."""
    logits = (torch.tanh(logits / 30.0) * 30.0).to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(logits.view(-1, logits.shape[-1]), labels.view(-1))


def with_z_loss(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten()) + 1e-4 * logits.logsumexp(-1).square().mean()


def shifted_by_one(logits, labels):
    return F.cross_entropy(logits[:, :-1].reshape(-1, logits.shape[-1]), labels[:, 1:].reshape(-1), reduction="sum")


def log_probabilities(logits, labels):
    return (logits / 0.7).log_softmax(-1).gather(-1, labels.clamp(min=0).unsqueeze(-1)).squeeze(-1)


def masked_mean(logits, labels):
    mask = labels != -100
    return (log_probabilities(logits, labels) * mask).sum() / mask.sum()


def with_entropy(logits, labels):
    log_p = logits.log_softmax(-1)
    return log_p.take_along_dim(labels.clamp(min=0)[..., None], -1)[..., 0] - 0.01 * (log_p.exp() * log_p).sum(-1)


def smoothed(logits, labels):
    return F.cross_entropy(logits.transpose(1, 2), labels, label_smoothing=0.1)


RECIPES = [capped_loss, with_z_loss, shifted_by_one, log_probabilities, masked_mean, with_entropy, smoothed]


def tokens(device, classes, dtype=torch.float32):
    logits, labels = logits_and_labels(device, 4, classes, dtype)
    return logits.detach().view(2, 2, classes).requires_grad_(), labels.view(2, 2)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.__name__)
@pytest.mark.parametrize("classes", [24, WIDE])
def test_a_loss_with_the_steps_around_it(device, recipe, classes):
    assert_as_torch(recipe, *tokens(device, classes))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.__name__)
def test_one_function_serves_other_sizes(recipe):
    fused = nv.fuse(recipe)
    for shape in [(20, 18, 300), (22, 18, 300), (20, 30, 330)]:
        logits, labels = torch.randn(shape, dtype=torch.float64), torch.randint(300, shape[:2])
        assert_close(fused(logits, labels), recipe(logits, labels))


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.__name__)
def test_backward_keeps_the_logits_and_a_few_numbers_a_row(recipe):
    logits, labels = tokens("cpu", WIDE, torch.bfloat16)
    assert logits.nbytes <= bytes_kept(nv.fuse(recipe), logits, labels) <= logits.nbytes + 40 * labels.numel()


@pytest.mark.parametrize("rounding", ["once", "torch"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_16_bit_mean_is_summed_and_counted_in_float32(rounding, dtype):
    logits = torch.tensor([[20.0, 0.0]], dtype=dtype).repeat(4099, 1)  # the sum is beyond float16
    assert nv.fuse(F.cross_entropy, rounding=rounding)(logits, torch.ones(4099, dtype=torch.int64)).item() == 20


def test_autocast_gives_float32():
    logits, labels = logits_and_labels("cpu", dtype=torch.bfloat16)
    loss = nn.CrossEntropyLoss(torch.rand(11))
    with torch.autocast("cpu"):
        assert_close(nv.fuse(loss)(logits, labels), loss(logits, labels))


@pytest.mark.slow
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("classes", [5, WIDE])
def test_logits_that_are_not_finite(device, smoothing, classes):
    logits = torch.randn(5, classes, device=device)
    logits[0, 1] = logits[1, 0] = logits[2] = -INF
    logits[3, 1], logits[4, 1] = INF, NAN
    loss = nn.CrossEntropyLoss(reduction="none", label_smoothing=smoothing)
    labels = torch.zeros(5, dtype=torch.int64, device=device)
    assert_close(nv.fuse(loss)(logits, labels), loss(logits, labels), equal_nan=True)
    assert_as_torch(loss, logits[:2].requires_grad_(), labels[:2])


def test_a_batch_that_is_all_ignored_has_a_gradient_of_zero(device):
    logits, labels = logits_and_labels(device)
    loss = nv.fuse(F.cross_entropy)(logits, torch.full_like(labels, -100))
    loss.backward()
    assert loss.isnan()
    assert not logits.grad.any()


def test_a_sure_prediction_keeps_its_digits_beside_a_large_logit(device):
    logits, labels = torch.tensor([[1000.0, 995.0]], device=device), torch.tensor([0], device=device)
    assert nv.fuse(F.cross_entropy)(logits, labels).item() == pytest.approx(math.log1p(math.exp(-5)), rel=2e-5)


PICKS = {
    "cross_entropy": lambda x, y: F.cross_entropy(x, y, reduction="none"),
    "nll_loss": lambda x, y: F.nll_loss(x, y, reduction="none"),
    "gather": lambda x, y: x.gather(1, y[:, None])[:, 0],
    "take_along_dim": lambda x, y: x.take_along_dim(y[:, None], 1)[:, 0],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PICKS)
@pytest.mark.parametrize(("width", "bad"), [(5, 5), (5, -6), (5, 2**32 + 1), (WIDE, WIDE)])
def test_an_index_out_of_range(triton_device, name, width, bad):
    logits, labels, pick = torch.randn(3, width), torch.tensor([1, bad, 4]), nv.fuse(PICKS[name])
    assert pick(logits.to(triton_device), labels.to(triton_device)).isnan().tolist() == [False, True, False]
    with nv.backend("eager"), pytest.raises(IndexError, match=f"out of bounds for a row of {width}"):
        pick(logits, labels)


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_gather_along_any_dimension_gives_the_elements_exactly(device, dim):
    x = torch.randn(3, 4, 5, device=device)
    x[0, 0, 0], x[1, 1, 1] = INF, NAN  # they reach no other element of their rows
    index = torch.randint(x.shape[dim], x.sum(dim, keepdim=True).shape, device=device)
    for pick in (lambda x, i: x.gather(dim, i), lambda x, i: torch.take_along_dim(x, i[:1], dim)):
        assert_close(nv.fuse(pick)(x, index), pick(x, index), rtol=0, atol=0, equal_nan=True)
        assert_as_torch(pick, x.requires_grad_(), index)


@pytest.mark.slow
@pytest.mark.parametrize("width", [70, WIDE])
def test_gather_of_steps_on_rows_that_lie_apart(device, width):
    def picked(x, bias, scale, index):
        return (x.tanh() * scale + bias).gather(1, index)

    x, bias, scale = (torch.randn(shape, device=device) for shape in [(width, 3), (width,), (3, 1)])
    index = torch.tensor([[0], [width - 1], [width // 2]], device=device)
    assert_as_torch(picked, x.t().requires_grad_(), bias.requires_grad_(), scale.requires_grad_(), index)


def test_take_along_dim_counts_a_negative_index_from_the_end(device):
    x, index = torch.randn(2, 3, device=device), torch.tensor([[-1], [-3]], device=device)
    assert nv.fuse(torch.take_along_dim)(x, index, 1).tolist() == [[x[0, 2]], [x[1, 0]]]


@pytest.mark.slow
def test_higher_derivatives_and_transforms():
    def loss(logits, labels):
        return F.cross_entropy(logits, labels, label_smoothing=0.1)

    logits, labels = logits_and_labels("cpu", 4, 3, torch.float64)
    fused = nv.fuse(loss)
    assert torch.autograd.gradcheck(fused, (logits, labels), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(fused, (logits, labels))
    batch = logits.view(2, 2, 3), labels.view(2, 2)
    assert_close(torch.vmap(torch.func.grad(fused))(*batch), torch.vmap(torch.func.grad(loss))(*batch))


X, Y = torch.zeros(2, 3), torch.zeros(2, dtype=torch.int64)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda x, y: F.cross_entropy(x, y.int()), RuntimeError),
        (lambda x, y: F.cross_entropy(x, y[:1]), ValueError),
        (lambda x, y: F.cross_entropy(x, x.long()), RuntimeError),
        (lambda x, y: F.cross_entropy(x.long(), y), RuntimeError),
        (lambda x, y: F.cross_entropy(x, x, ignore_index=0), RuntimeError),
        (lambda x, y: F.cross_entropy(x, y, x[0, :2]), RuntimeError),
        (lambda x, y: F.cross_entropy(x, y, x[0].double()), RuntimeError),
        (lambda x, y: F.cross_entropy(x, y, label_smoothing=1.5), RuntimeError),
        (lambda x, y: F.nll_loss(x, y, reduction="batchmean"), ValueError),
        (lambda x, y: F.kl_div(x, x.long(), reduction="sum"), RuntimeError),
        (lambda x, y: x.gather(1, y), RuntimeError),
        (lambda x, y: x.gather(2, y[:, None]), IndexError),
        (lambda x, y: x.gather(1, x[:, :1]), RuntimeError),
    ],
)
def test_torchs_errors(call, error):
    for function in (call, nv.fuse(call)):
        with pytest.raises(error):
            function(X, Y)


@pytest.mark.parametrize(
    "call",
    [lambda x, y: x.gather(1, x.long()), lambda x, y: x.gather(1, y[:1, None]), lambda x, y: y.gather(0, y[:1])],
)
def test_other_gathers_are_refused(call):
    with pytest.raises(TypeError, match="cannot fuse gather"):
        nv.fuse(call)(X, Y)
