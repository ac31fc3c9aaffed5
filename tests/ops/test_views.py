"""Random chains of views, joins and reductions, against torch. Each is computed rightly, or refused."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torch_nvops as nv

# Each takes two earlier values, two of the first one's dimensions, and a flag.
STEPS = [
    lambda a, b, d, e, keep: a * b,
    lambda a, b, d, e, keep: a + b.tanh(),
    lambda a, b, d, e, keep: torch.where(a > 0.1, b, a),
    lambda a, b, d, e, keep: torch.ones_like(a) if keep else a.detach(),
    lambda a, b, d, e, keep: a.sum(-1, keepdim=keep),
    lambda a, b, d, e, keep: a.amax(-1, keepdim=keep),
    lambda a, b, d, e, keep: a.var(-1, correction=0, keepdim=keep),
    lambda a, b, d, e, keep: a.logsumexp(-1, keep),
    lambda a, b, d, e, keep: a.softmax(-1),
    lambda a, b, d, e, keep: F.layer_norm(a, a.shape[-1:], eps=0.1),
    lambda a, b, d, e, keep: a.sum() if keep else a.mean(),
    lambda a, b, d, e, keep: a.transpose(d, e),
    lambda a, b, d, e, keep: a.unsqueeze(d),
    lambda a, b, d, e, keep: a.squeeze(),
    lambda a, b, d, e, keep: a.flatten(min(d, e), max(d, e)),
    lambda a, b, d, e, keep: a.unflatten(d, (-1, 2)),
    lambda a, b, d, e, keep: a.unflatten(-1, (2, -1) if keep else (-1, 2)),
    lambda a, b, d, e, keep: a.unbind(d if keep else -1)[-1],
    lambda a, b, d, e, keep: a.chunk(2, d if keep else -1)[-1],
    lambda a, b, d, e, keep: a.narrow(d, 0, 1),
    lambda a, b, d, e, keep: a[..., 1::2],
    lambda a, b, d, e, keep: a[..., None] if keep else a[:, None],
    lambda a, b, d, e, keep: a[1:] if keep else a[..., 0, :],
    lambda a, b, d, e, keep: torch.cat([a, -b], -1),
    lambda a, b, d, e, keep: torch.stack([a, b], -1 - keep),
    lambda a, b, d, e, keep: torch.stack([a, a.cos()], -1).flatten(-2),
    lambda a, b, d, e, keep: a.expand_as(b) if keep else a.expand(2, *a.shape),
    lambda a, b, d, e, keep: a.reshape(-1) if keep else a.contiguous(),
]


def drawn(seed):
    """Two inputs, and a function of them that torch accepts."""
    rng = random.Random(seed)
    shape = [rng.choice([1, 2, 3, 4, 4, 6] + [0] * (seed % 10 == 0)) for _ in range(rng.randrange(1, 4))]
    shapes = [[n if rng.random() < 0.8 else 1 for n in shape[rng.choice([0, 0, 1]) :]] for _ in range(2)]
    inputs = [torch.randn(each, dtype=torch.float64) for each in shapes]
    inputs = [(x.mT.contiguous().mT if x.ndim > 1 and rng.random() < 0.3 else x).requires_grad_() for x in inputs]
    values, chain, length, results = [*inputs], [], rng.randrange(2, 7), rng.choice([1, 1, 2, 3])
    while len(chain) < length:
        step, i, j = rng.choice(STEPS), -rng.randint(1, min(3, len(values))), rng.randrange(len(values))
        rest = *(rng.randrange(max(values[i].ndim, 1)) for _ in range(2)), rng.random() < 0.5
        try:
            values.append(step(values[i], values[j], *rest))
        except (RuntimeError, IndexError):
            continue
        chain.append((step, i, j, rest))

    def function(*values):
        for step, i, j, rest in chain:
            values += (step(values[i], values[j], *rest),)
        return values[-results:]

    return inputs, function


def two_derivatives(results, inputs):
    loss = sum((each * torch.linspace(-1, 2, each.numel()).view(each.shape)).sum() for each in (*results, *inputs))
    first = torch.autograd.grad(loss, inputs, create_graph=True)
    return first, torch.autograd.grad(sum(each.square().sum() for each in (*first, *inputs)), inputs)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:var")
@pytest.mark.parametrize("start", [0, 200])
def test_values_and_two_derivatives(start):
    refused = 0
    for seed in range(start, start + 200):
        inputs, function = drawn(seed)
        expected = function(*inputs)
        try:
            results = nv.fuse(function)(*inputs)
        except TypeError as error:
            assert "cannot fuse" in str(error)
            refused += 1
            continue
        assert_close(results, expected, equal_nan=True, msg=lambda text, seed=seed: f"{seed}: {text}")
        assert [each.requires_grad for each in results] == [each.requires_grad for each in expected], seed
        if all(each.isfinite().all() for each in expected):
            assert_close(two_derivatives(results, inputs), two_derivatives(expected, inputs), rtol=1e-6, atol=1e-6)
    assert refused < 30


def test_a_view_of_an_argument_or_of_another_result_stays_a_view():
    x = torch.ones(3, 4)
    half, doubled, turned = nv.fuse(lambda x: (x[:, :2], y := x * 2, y.T))(x)
    half.zero_(), doubled.add_(1)
    assert (x[0].tolist(), turned.unique().tolist()) == ([0, 0, 1, 1], [3])
