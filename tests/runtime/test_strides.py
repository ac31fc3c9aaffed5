"""Results have exactly the strides that torch's own operators would give, in dimensions of size 1 too."""

import itertools
import math
import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torch_nvops as nv

from ..support.calls import BY_NAME, Sample, bound, calls_of
from ..support.twins import Twins, defined, module_of

ERRORS = (RuntimeError, TypeError, ValueError, IndexError)
VARIANTS = (0.3, 2, Sample(torch.float64), Sample(torch.float64, 0))


def random_shape(rng):
    return [rng.choice([1, 1, 2, 3, 4]) for _ in range(rng.choice([2, 3, 4, 4, 5]))]


def random_tensor(rng, shape, dtype=torch.float32):
    """Contiguous, channels last or permuted; now and then with gaps, expanded, or with any stride at size 1."""
    rank = len(shape)
    orders = [range(rank), [0, *range(2, rank), 1] if rank >= 4 else range(rank), *[rng.sample(range(rank), rank)] * 2]
    strides, step = [0] * rank, 1
    for dim in reversed(rng.choice(orders)):
        strides[dim] = step
        step *= shape[dim] * (2 if rng.random() < 0.08 else 1)
    for dim in range(rank):
        if shape[dim] == 1 and rng.random() < 0.3:
            strides[dim] = rng.choice([0, 1, 2, 7, step])
        elif rng.random() < 0.04:
            strides[dim] = 0
    return (torch.rand(step) + 1).to(dtype).as_strided(shape, strides)


def broadcasting_to(rng, shape):
    if rng.random() < 0.7:
        return shape
    return [size if rng.random() < 0.6 else 1 for size in shape][rng.randrange(2) :]


def departure(function, tensors):
    """None if the fused function gives torch's strides, or if either refuses the call."""
    try:
        with warnings.catch_warnings(action="ignore"):
            expected, actual = function(*tensors), nv.fuse(function)(*tensors)
    except ERRORS:
        return None
    if expected is NotImplemented or actual.stride() == expected.stride():
        return None
    layouts = [(tuple(each.shape), each.stride()) for each in tensors]
    return f"{layouts}: {actual.stride()}, not {expected.stride()}"


def usual_calls(spelling):
    """The usual call, then with a number or another type of tensor in each place that takes one."""
    usual, *others = calls_of(spelling)
    yield usual
    for call in others:
        changed = [value for argument, value in call.items() if value is not usual[argument]]
        if any(type(value) is type(each) and value == each for value in changed for each in VARIANTS):
            yield call


def random_call(rng, name, function, spelling, call):
    shape = random_shape(rng)
    call = {argument: shape[-1:] if argument.name == "normalized_shape" else value for argument, value in call.items()}
    on_bits = name.removeprefix("bitwise_") in ("and", "or", "xor", "not", "invert", "rand", "ror", "rxor")
    spelled, (first, *others) = bound(function, spelling, call, torch.int32 if on_bits else torch.float32)
    tensors = [random_tensor(rng, shape, first.dtype)]
    for sample in others:
        whole = shape if "loss" in name else broadcasting_to(rng, shape)  # torch warns of a loss that broadcasts
        tensors.append(random_tensor(rng, [[], shape[-1:], whole][sample.dim()], sample.dtype))
    return spelled, tensors


@pytest.mark.slow
@pytest.mark.parametrize("name", BY_NAME)
def test_every_spelling(name, tries=4):
    rng = random.Random(name)
    departures = []
    for function, spelling, is_first in BY_NAME[name]:
        if not is_first:
            continue
        for call, _ in itertools.product(usual_calls(spelling), range(tries)):
            if found := departure(*random_call(rng, name, function, spelling, call)):
                departures.append(f"{spelling.name} with {[*call.values()]} on {found}")
    assert departures == []


# Each takes the value so far, and a tensor that broadcasts to it.
STEPS = {
    "add": lambda h, y: h + y,
    "add, second": lambda h, y: y + h,
    "add in place": lambda h, y: (h * 2).add_(y),
    "mask": lambda h, y: (y > 1.5) * h,
    "where": lambda h, y: torch.where(y > 1.5, h, 0.5),
    "masked_fill": lambda h, y: h.masked_fill(y > 1.5, 0),
    "number": lambda h, y: h / 1.0,
    "reflected": lambda h, y: 2 / h,
    "power": lambda h, y: 2**h,
    "silu": lambda h, y: F.silu(h),
    "relu6": lambda h, y: F.relu6(h),
    "relu in place": lambda h, y: F.relu(h.sin(), inplace=True),
    "logsigmoid": lambda h, y: F.logsigmoid(h),
    "dropout": lambda h, y: F.dropout(h, 0.5),
    "noise": lambda h, y: torch.rand_like(h) + h,
    "casts": lambda h, y: h.double().float(),
    "clone": lambda h, y: h.clone(),
    "detach": lambda h, y: h.detach() * h,
    "contiguous": lambda h, y: h.contiguous().clone(),
    "softmax": lambda h, y: h.softmax(-1),
    "softmax over channels": lambda h, y: h.softmax(1),
    "mean": lambda h, y: h - h.mean(-1, keepdim=True),
    "mean over channels": lambda h, y: h.mean(1, keepdim=True) - h,
    "layer_norm": lambda h, y: F.layer_norm(h, h.shape[-1:]),
    "rms_norm": lambda h, y: F.rms_norm(h, h.shape[-1:]),
    "rms_norm in 16 bits": lambda h, y: F.rms_norm(h.bfloat16(), h.shape[-1:]).float(),
    "rms_norm over two": lambda h, y: F.rms_norm(h, h.shape[-2:]),
    "cat": lambda h, y: torch.cat([h[..., 1:], h[..., :1]], -1),
    "slice": lambda h, y: h[..., :1] * h,
}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_sequences_of_steps(seed, tries=60):
    rng = random.Random(seed)
    departures = []
    for _ in range(tries):
        names = rng.choices(list(STEPS), k=rng.randint(1, 4))

        def function(h, y, names=names):
            for name in names:
                h = STEPS[name](h, y)
            return h

        shape = random_shape(rng)
        if found := departure(function, [random_tensor(rng, shape), random_tensor(rng, broadcasting_to(rng, shape))]):
            departures.append(f"{names} on {found}")
    assert departures == []


VIEWS = {
    "transpose": lambda h: h.transpose(0, -2),
    "rotate": lambda h: h.movedim(0, -2),
    "transpose the last": lambda h: h.mT,
    "merge": lambda h: h.flatten(0, 1)[None],
    "slice": lambda h: h[:, 1:],
}


@pytest.mark.slow
@pytest.mark.parametrize("step", ["add", "softmax", "layer_norm", "masked_fill", "contiguous", "cat", "mean"])
def test_steps_on_views_of_a_result(step):
    """`nv.fuse` moves such views onto the arguments. Dimensions of size 1 may then differ, and are left out."""
    rng = random.Random(step)
    departures = []
    for names in itertools.product(VIEWS, repeat=2):

        def function(x, y, names=names):
            h = STEPS[step](x, y)
            for name in names:
                h = VIEWS[name](h).sin()
            return h

        x, y = (torch.rand(3, 3, 3, 3).permute(rng.sample(range(4), 4)) for _ in range(2))
        if step == "cat" and x.is_contiguous(memory_format=torch.channels_last):
            continue  # under a view, `cat` counts as contiguous
        try:
            actual = nv.fuse(function)(x, y)
        except TypeError:  # it moves the rows of a reduction
            continue
        expected = function(x, y)
        assert_close(actual, expected)
        if actual.squeeze().stride() != expected.squeeze().stride():
            departures.append(f"{names} on {x.stride()}: {actual.stride()}, not {expected.stride()}")
    assert departures == []


# As lines of a forward, since a patched model fuses only code that it can rewrite.
STEP_LINES = [
    "h + y.mean()",
    "h.sin()",
    "h / 1.0",
    "h * w",
    "torch.sigmoid(h * w)",
    "F.logsigmoid(h)",
    "h.double().float()",
    "h.softmax(-1)",
    "F.layer_norm(h, h.shape[-1:])",
    "h - h.mean(-1, keepdim=True)",
    "h.sum(-1)[..., None] * h",
    "h.sum(-1).unsqueeze(0)",
    "h.mean(1).unsqueeze(-1)",
    "torch.cat([h, h.cos()], -1)",
    "torch.stack([h, h * 2], -1).flatten(-2)",
    "h.contiguous()",
]
VIEW_LINES = [
    "h.transpose(0, -2)",
    "h.movedim(0, -2)",
    "h.mT",
    "h.flatten(0, 1)[None]",
    "h.flatten().reshape(h.shape)",
    "h.unsqueeze(1).squeeze(1)",
    "h.reshape(h.shape[::-1])",
    "h[:, -1:]",
    "h[::2]",
    "h[..., -1:]",
    "h[:1].expand(3, *h.shape[1:])",
]


def twins_of(lines):
    body = "".join(f"    h = {line}\n" for line in lines)
    forward = defined(f"def forward(self, x, y):\n    w = self.w\n    h = x + y\n{body}    return h\n")
    return Twins(module_of(forward, w=torch.nn.Parameter(torch.tensor([1.5]))))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_steps_on_views_in_a_patched_model(seed, tries=12):
    rng = random.Random(seed)
    departures = []
    fused = 0
    for _ in range(tries):
        lines = [rng.choice(each) for each in (STEP_LINES, VIEW_LINES, VIEW_LINES + STEP_LINES, STEP_LINES)]
        twins = twins_of(lines)
        shape = random_shape(rng)
        for _ in range(4):  # one decision serves them all
            x, y = random_tensor(rng, shape), random_tensor(rng, broadcasting_to(rng, shape))
            x.requires_grad_(rng.random() < 0.5)
            with torch.set_grad_enabled(rng.random() < 0.5):
                expected, actual = (model(x, y) for model in twins)
            assert_close(actual, expected, rtol=1e-3, atol=1e-3)
            if actual.stride() != expected.stride():
                departures.append(f"{lines} on {shape}, {x.stride()}, {y.shape}, {y.stride()}: {actual.stride()}")
        fused += bool(twins.fused)
    assert departures == []
    assert fused > tries / 2


@pytest.mark.parametrize(
    "lines",
    [
        ["h.flatten().reshape(h.shape)", "h.sin()"],
        ["torch.cat([h, h * 2], -1)", "h.transpose(0, 2)", "h.sin()"],
        ["F.logsigmoid(h)", "h.transpose(0, 2)", "h.sin()"],
        ["h * w", "h.flatten(0, 1)[None]", "h.transpose(0, -2)", "h * w"],
    ],
    ids=["two reshapes", "cat", "logsigmoid", "a weight that backward copies"],
)
def test_a_patched_model_met_other_strides_first(device, lines):
    twins = twins_of(lines)
    x = torch.randn(2, 8, 4, 4, device=device)
    for given in (x, x.contiguous(memory_format=torch.channels_last), x.mT, x):
        expected, actual = (model(given, given * 2) for model in twins)
        assert actual.stride() == expected.stride()
        twins.check(given, given * 2)


def test_a_patched_model_keeps_a_copy_of_an_input_with_gaps():
    twins = twins_of(["h.sin() * y"])
    x = torch.rand(64).as_strided((3, 1, 4, 2), (16, 0, 1, 4)).requires_grad_()
    y = torch.rand(64).as_strided((3, 1, 4, 2), (16, 1, 0, 8))
    expected, actual = (model(x, y) for model in twins)
    assert actual.stride() == expected.stride()


@pytest.mark.parametrize("batch", [1, 2])
def test_a_patched_model_fuses_through_a_view_where_the_strides_agree(batch):
    twins = twins_of(["h - h.mean(-1, keepdim=True)", "h.transpose(1, 2)", "h * 2"])
    x = torch.randn(batch, 5, 3, 8)
    expected, actual = (model(x, x.cos()) for model in twins)
    assert actual.stride() == expected.stride()
    assert len(twins.fused) == 1 and not twins.left


def channels_last(*shape, device="cpu"):
    return torch.randn(shape, device=device).contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.logsigmoid(x * 2),
        lambda x: F.rms_norm(x * 2, (4,)),
        lambda x: torch.cat([x * 2, x.sin()], -1),
        lambda x: (x[:1].flatten(2).mT.contiguous().mT.reshape(1, 8, 4, 4) + x[:1]) / 1.0,
    ],
    ids=["logsigmoid", "rms_norm", "cat", "first stride"],
)
def test_channels_last_on_either_back_end(device, function):
    x = channels_last(2, 8, 4, 4, device=device).requires_grad_()
    actual, expected = nv.fuse(function)(x), function(x)
    assert actual.stride() == expected.stride()
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(y.sin().sum(), x) for y in (actual, expected)))


@pytest.mark.parametrize("batches", list(itertools.permutations([1, 2, 3])), ids=str)
@pytest.mark.parametrize("rest", [(4, 2, 2), (4, 1, 1), (1, 2, 2), (1, 4)], ids=str)
def test_a_call_with_another_batch_size_came_first(batches, rest):
    """Such calls share a plan."""

    def function(x, bias):
        return F.silu(bias + x) * 0.5

    rng = random.Random(math.prod(rest))
    fused, bias = nv.fuse(function), random_tensor(rng, (1, *rest))
    for batch in batches:
        x = channels_last(batch, *rest) if len(rest) == 3 else torch.randn(batch, *rest)
        assert fused(x, bias).stride() == function(x, bias).stride()
