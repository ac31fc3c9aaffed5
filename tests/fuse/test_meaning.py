"""Inputs on which a fused function once departed from the same code unfused, and the two ways to round."""

import pickle
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import torch_nvops as nv

from ..conftest import needs_gpu


def test_a_value_is_rounded_before_it_is_compared(device):
    x, mask = torch.ones(2, dtype=torch.bfloat16, device=device), torch.tensor([True, False], device=device)
    assert nv.fuse(lambda x, mask: x.masked_fill(mask, -1e4) == -1e4)(x, mask).tolist() == [True, False]
    assert nv.fuse(lambda x: (x * 300 * 300).isinf())(x.half()).tolist() == [True, True]


def test_promotion_comes_before_the_arithmetic(device):
    x, y = torch.tensor([1.0], device=device), torch.tensor([200], dtype=torch.uint8, device=device)
    assert nv.fuse(lambda x, y: torch.add(x, y, alpha=2))(x, y).item() == 401
    assert nv.fuse(lambda x: (x > 0) ** 2 + (x > 1) ** 2)(x + 1).item() == 2


def test_a_number_keeps_its_precision(device):
    floor = nv.fuse(lambda x: torch.maximum(x, torch.full_like(x, 1e-100)).log())
    assert floor(torch.zeros(1, dtype=torch.float64, device=device)).item() == pytest.approx(-230.2585092994)


def grown_in_place(a, b):
    h = a * 2
    h += b
    return h


def test_an_in_place_step_cannot_grow_its_tensor():
    with pytest.raises(RuntimeError, match=r"shape \(3, 4\)"):
        nv.fuse(grown_in_place)(torch.ones(3, 1), torch.ones(3, 4))


def test_clamp_between_equal_tensors(device):
    def gradients(function):
        inputs = [
            torch.tensor(each, device=device, requires_grad=True) for each in ([-2.0, 1, 3], [1.0] * 3, [1.0] * 3)
        ]
        return torch.autograd.grad(function(*inputs).sum(), inputs)

    def doubled(x, low, high):
        return 2 * torch.clamp(x, low, high)

    assert_close(gradients(nv.fuse(doubled)), gradients(doubled))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "write",
    [
        lambda s: s.add_(1),
        lambda s: s.data.mul_(2),
        lambda s: s[1:].zero_(),
        lambda s: nv.exp(s, out=s),
        lambda s: F.batch_norm(torch.randn(2, 3), s, torch.ones(3), training=True),
    ],
)
def test_a_write_after_a_read_is_refused_before_it_happens(mode, write):
    def body(x):
        y = x + state
        write(state)
        return y

    with mode():
        state = torch.ones(3)
        with pytest.raises(TypeError, match="a write to a tensor that an earlier step reads"):
            nv.fuse(body)(torch.ones(3))
        assert state.tolist() == [1, 1, 1]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_write_to_an_argument_by_another_name_is_refused(mode):
    with mode():
        x = torch.ones(3)
        with pytest.raises(TypeError, match="a write to a tensor"):
            nv.fuse(lambda own: (own + 1, x.add_(1)))(x)


def test_new_data_after_a_read_is_refused():
    def body(x):
        y = x + state
        state.data = state.data + 1
        return y

    state = torch.ones(3)
    with pytest.raises(TypeError, match="a write to a tensor"):
        nv.fuse(body)(torch.ones(3))


@pytest.mark.parametrize("forward", [lambda x: x, lambda x: x.view_as(x), lambda x: x.chunk(1)[0]])
def test_a_custom_backward_is_never_lost(forward):
    class Reversed(torch.autograd.Function):
        backward = staticmethod(lambda ctx, grad: -grad)

    Reversed.forward = staticmethod(lambda ctx, x: forward(x))
    with pytest.raises(TypeError, match="cannot fuse"):
        nv.fuse(lambda x: Reversed.apply(x * 2) * 3)(torch.ones(3, requires_grad=True))


def test_a_saved_result_meets_no_statistic_of_its_unrounded_value(device):
    x = (torch.randn(2, 512, device=device) - 20).bfloat16().requires_grad_()
    _, y = nv.fuse(lambda x, mask: (h := x + mask, h.log_softmax(-1)))(x, torch.full_like(x, -1e4))
    y[:, 0].sum().backward()
    assert 0.9 < x.grad.abs().max() <= 1


def test_an_elementwise_gradient_reads_no_rounded_result(device):
    x, r = (torch.tensor([each], dtype=torch.bfloat16, device=device, requires_grad=True) for each in (1.0, 2**-10))
    nv.fuse(lambda x, r: (t := x + r, (t - 1).log()))(x, r)[1].backward()
    assert x.grad.item() == 1024


@pytest.mark.parametrize(
    "function",
    [lambda x, _: nv.relu(x), lambda x, y: nv.relu(x * 1, inplace=True), nv.fuse(lambda x, y: (x + y).exp())],
)
def test_the_result_of_an_elementwise_call_may_be_overwritten(device, function):
    x, y = torch.ones(64, device=device, requires_grad=True), torch.full((64,), -1.0, device=device)
    function(x, y).mul_(2).sum().backward()
    assert x.grad.unique().tolist() == [2]


def test_writes_that_no_step_sees_are_allowed():
    scale, count = torch.ones(3), torch.zeros(())

    def body(x):
        scale.mul_(2)
        y = x * scale
        count.add_(1)
        return y

    assert (nv.fuse(body)(torch.ones(3)).tolist(), count.item()) == ([2, 2, 2], 1)


class Box:
    def __init__(self, content):
        self.content = content


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.as_tensor(x, dtype=torch.float64) * 2,
        lambda x: torch.tensor(x) * 2,
        lambda x: torch.asarray(x, dtype=torch.float64) * 2,
        lambda x: torch.ones(3).new_tensor(x),
        lambda x: Box([x * 2]),
        lambda x: (x * k for k in (1, 2)),
    ],
)
def test_no_proxy_escapes(function):
    with pytest.raises(TypeError, match="cannot fuse"):
        nv.fuse(function)(torch.ones(3))


def test_a_result_in_a_namespace():
    assert nv.fuse(lambda x: types.SimpleNamespace(y=x * 2))(torch.ones(2)).y.tolist() == [2, 2]


def test_a_proxy_starts_afresh():
    seen = []

    @nv.fuse
    def marking(x):
        seen.append((hasattr(x, "done"), x.requires_grad, x.detach().requires_grad, (x > 0).float().requires_grad))
        x.done = True
        return x * 2

    for _ in range(2):
        marking(torch.ones(2, requires_grad=True))
    assert seen == [(False, True, False, False)] * 2


@pytest.mark.parametrize("same_input", [False, True])
def test_independent_results_get_a_backward_pass_each(device, same_input):
    a, b = (torch.randn(5, device=device, requires_grad=True) for _ in range(2))
    first, second = nv.fuse(lambda a, b: (a.sin(), b.cos()))(*((a, a) if same_input else (a.exp(), b.exp())))
    first.sum().backward()
    second.sum().backward()
    if same_input:
        assert_close(a.grad, a.cos() - a.sin())
    else:
        assert_close((a.grad, b.grad), (a.exp().cos() * a.exp(), -b.exp().sin() * b.exp()))


def test_results_that_share_a_step_get_a_backward_pass_each():
    a, p, q = (torch.randn(5, requires_grad=True) for _ in range(3))
    for result in nv.fuse(lambda a, p, q: ((h := a + 1) * p, h * q))(a, p.exp(), q.exp()):
        result.sum().backward()
    for result in reversed(nv.fuse(lambda a: (h := a + 1, h.sin()))(a)):
        result.sum().backward()
    assert_close(a.grad, p.exp() + q.exp() + 1 + (a + 1).cos())


@pytest.mark.parametrize("function", [lambda x: x.sum(-1).mean(), lambda x: x[..., :2].sum()])
def test_a_batch_of_gradients_of_a_total(function):
    x = torch.ones(2, 4)
    assert_close(torch.func.jacrev(nv.fuse(function))(x), torch.func.jacrev(function)(x))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_tensors_without_data_get_torchs_strides_and_flags(device):
    def several(x, y):
        return x.softmax(-1), F.rms_norm(x, [3]), x.contiguous() * 2, y.cos()

    x, y = torch.ones(3, 4, device=device).T.requires_grad_(), torch.ones(4, 3, device=device)
    assert [(each.stride(), each.requires_grad) for each in nv.fuse(several)(x, y)] == [((3, 1), True)] * 3 + [
        ((3, 1), False)
    ]


def test_a_second_backward_pass_still_notices_a_write():
    x = torch.randn(5, requires_grad=True)
    first, second = nv.fuse(lambda x: (x.sin(), x.cos()))(x)
    first.sum().backward()
    with torch.no_grad():
        x += 1
    with pytest.raises(RuntimeError):
        second.sum().backward()


@pytest.mark.parametrize("other", ["meta", pytest.param("cuda", marks=needs_gpu)])
def test_each_result_is_on_torchs_device(other):
    x, scale = torch.ones((), device=other), torch.tensor(2.0)
    results = nv.fuse(lambda x, s: (x * s, s * 2))(x, scale)
    assert [each.device.type for each in results] == [other, "cpu"]
    bound, out = torch.ones(3, device=other), torch.empty(3, device=other)
    assert nv.clip(scale, bound, bound, out=out) is out


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nv.elu(torch.ones(2), 10**400), ValueError, "elu: alpha"),
        (lambda: nv.clip(torch.ones(2, dtype=torch.int64), 0, 2**70), ValueError, "clip: beta"),
        (lambda: nv.fuse(lambda x: x * 10**400)(torch.ones(2)), ValueError, "mul: an integer operand"),
        (lambda: nv.fuse(nn.ReLU), TypeError, "fuse: function is the class ReLU"),
        (lambda: nv.fuse(torch.neg, rounding="never"), ValueError, "fuse: rounding"),
    ],
)
def test_errors_name_the_operation_and_the_argument(call, error, message):
    with pytest.raises(error, match=message):
        call()


def modulated(x, scale, shift):
    quantised = (x / scale).round().clamp(-8, 7) * scale
    return x * (1 + scale) + shift, quantised - x, (x * x > shift).float() * x.float().half().to(x.dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_torchs_rounding_gives_torchs_bits(device, dtype):
    inputs = [torch.randn(1000, device=device).to(dtype) for _ in range(3)]
    assert_close(nv.fuse(modulated, rounding="torch")(*inputs), modulated(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_torchs_rounding_treats_scalars_as_torch_does(device, dtype):
    def with_scalars(x, s):
        return x + 0.1, 257 - x, x * 0.3, 0.3 * x, 0.3 / x, x + s, s - x, x * s, s * x, x / s, s / x

    inputs = torch.randn(1000, device=device).to(dtype), torch.tensor(0.1, device=device)
    assert_close(nv.fuse(with_scalars, rounding="torch")(*inputs), with_scalars(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[0] / x[0].norm() - x[1].mean(-1),
        lambda x: x[0].bfloat16() * x[1].sum(-1),
        lambda x: x.bfloat16() * x[0, 0].expand(4),
        lambda x: x.sum(axis=-1, keepdims=True) * len(x) ** np.int64(2),
        lambda x: (lambda a, b, c: a * b + c)(*x) ** np.int64(2),
        lambda x: x.bfloat16().sum().to(torch.bfloat16),
        lambda x: (torch.full_like(x[0, :1], 0.1).bfloat16() == torch.full_like(x[0, 0], 0.1)).squeeze() | False,
        lambda x: torch.ops.nvops.relu(x) + torch.ops.nvops.elu(x, alpha=0.5) + torch.ops.nvops.elu.Tensor(x, x),
        lambda x: x[np.int64(1)] * (x != None),  # noqa: E711
    ],
)
def test_rarer_ways_to_write(function):
    x = torch.randn(3, 4)
    assert_close(nv.fuse(function, rounding="torch")(x), function(x))


def there_and_back(x):
    return x + 1 - 1


class Shifting(nn.Module):
    @nv.fuse(rounding="torch")
    def forward(self, x):
        return there_and_back(x)


def test_the_rounding_goes_wherever_the_function_does():
    x, function = torch.tensor([2**-10], dtype=torch.bfloat16), nv.fuse(there_and_back, rounding="torch")
    plain = type("Plain", (nn.Module,), {"forward": lambda self, x: there_and_back(x)})()
    rounding = [function, pickle.loads(pickle.dumps(function)), Shifting(), nv.fuse(plain, rounding="torch")]
    assert [each(x).item() for each in (*rounding, nv.fuse(lambda x: function(x) * 1))] == [0] * 5
    assert nv.fuse(there_and_back)(x).item() == nv.fuse(plain)(x).item() == 2**-10


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("noise", "fill"), [(torch.rand_like, nv.fill_uniform), (torch.randn_like, nv.fill_normal)])
def test_noise_is_our_fill_and_is_made_again_in_backward(device, noise, fill, dtype):
    x, scale = (torch.ones(shape, dtype=dtype, device=device, requires_grad=True) for shape in [(3, 50), (2, 1, 1)])
    torch.manual_seed(3)
    y = nv.fuse(lambda x, scale: x * noise(x) * scale)(x, scale)
    torch.manual_seed(3)
    expected = fill((3, 50), dtype=dtype, device=device)
    assert torch.equal(y, expected.expand(2, 3, 50))
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], 2 * expected)


@pytest.mark.parametrize(
    ("function", "point", "expected"),
    [
        (torch.logit, 0.5 + 2**-20, 2**-18),
        (lambda x: F.binary_cross_entropy_with_logits(x, torch.zeros_like(x), reduction="none"), -16, 1.12535168e-7),
        (lambda x: torch.lerp(x, x * 0 + 1e-8, 1.0), 1e8, 1e-8),
    ],
)
def test_no_cancellation(device, function, point, expected):
    assert nv.fuse(function)(torch.tensor([float(point)], device=device)).item() == pytest.approx(expected, 1e-6, 0)
