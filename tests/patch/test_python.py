"""Any Python in a patched forward behaves as it did, and its arithmetic is still fused."""

import collections
import contextlib
import dataclasses
import functools
import importlib.util
import linecache
import traceback
import types
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.testing import assert_close

import torch_nvops as nv

from ..support.twins import Gated, Twins, module_of

CALLS, LAST = 0, None
Pair = collections.namedtuple("Pair", "first second")
FORWARDS = []


def case(forward):
    FORWARDS.append(forward)
    return forward


@pytest.fixture
def x():
    return torch.randn(4, 8)


def gated(x):
    return F.silu(x) * x


def checked(*values):
    """Code that is not rewritten, since pytest has changed it. It must only ever see tensors."""
    assert all(type(each) is Tensor for each in values)
    return values[0]


@case
def attributes_and_globals(self, x):
    global CALLS, LAST
    self.count += 1
    CALLS += 1
    self.seen = LAST = gated(x)
    self.seen += gated(x)
    return checked(self.seen, LAST) * self.count


@case
def containers(self, x):
    h = gated(x)
    listed, mapped, spaced = [h, h * 2], {"h": h + 1, **{"g": -h}}, types.SimpleNamespace(h=h * 3)
    listed.append(h * 4)
    listed[0] = mapped["k"] = h * 5
    mapped["k"] += 1
    pair, (a, (b, *rest)) = Pair(h * 6, second=h * 7), (h * 8, (h * 9, h - 1, h - 2))
    return sum([*listed, *mapped.values(), spaced.h, *pair, a, b, *rest]), checked(*listed, *rest, *pair, spaced.h)


@case
def tuples(self, x):
    outputs = (gated(x), None, (x * 2 + 1, x))
    same, tail = outputs, outputs[1:]
    outputs += (outputs[0] * 2,)
    return outputs[-1] + tail[1][0] * len(outputs) * (same[2] is tail[1]) * isinstance(same, tuple)


def appends(to, x):
    to.append(x * 3 + 1)
    first, second = to
    return to[0] + first + second


case(lambda self, x: appends([gated(x)], x))


@case
def closures(self, x):
    h, total = gated(x), 0

    def add(y, scale=x * 2 + 1):
        nonlocal total
        total = total + checked(h) * y * scale

    add(h * 2)
    h = h + 1
    add(y=x)
    return (lambda: checked(total))()


@case
def comprehensions(self, x):
    h, g = gated(x), x * 2 + 1
    rows = [last := row * h[0] for row in g if row.sum() != 0]
    named = {i: gated(row) for i, row in enumerate(rows)}
    return torch.stack(rows) + last + sum(each * 2 for each in named.values())


@case
def loops(self, x):
    h, previous, i = gated(x), x * 2 + 1, 0
    while (i := i + 1) < 6:
        if i == 2:
            continue
        for j in range(3):
            if j == i:
                break
            h, previous = (h * previous).tanh(), h
        else:
            late = h * 0.5 + 1
    return h + late


@case
def conditions(self, x):
    h, g = gated(x), x * 2 + 1
    y = (h if x.sum() > 1e9 else g) + ((h.sum() and g.sum()) or 0) * (0 < h.abs().sum() < 1e9)
    return y * (not h.any()) + (h is g) + (h is not None) + (type(g) is Tensor) + torch.is_tensor(g * 2) + len(g * 2)


@case
def matches(self, x):
    h = gated(x)
    match (h * 2 + 1, x.ndim):
        case (Tensor() as first, 1):
            return first
        case (first, rank) if (h * 2).sum() != rank:
            return checked(first) * h
    return None


@case
def catches(self, x):
    h = gated(x)
    try:
        g = h * 2 + 1
        h = g * x[:, :3]
    except RuntimeError as error:
        h = h + g * ("must match the size" in str(error))
    else:
        h = None
    finally:
        g = g * 2
    with contextlib.suppress(IndexError):
        h = (h * 2)[9]
    return h + g


@case
def unbound(self, x):
    if x.ndim == 1:
        h = x * 2
    g = gated(x)
    del x
    try:
        return h if g.ndim else x  # noqa: F821
    except UnboundLocalError:
        return g


@case
def modes(self, x):
    before = gated(x)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        inside = gated(x) + before
    after = x * 2 + 1
    torch.set_grad_enabled(False)
    frozen = after * gated(x)
    torch.set_grad_enabled(True)
    return before * inside + after * frozen


@torch.no_grad()
def frozen(x):
    return gated(x)


def renamed(x):
    return gated(x)


renamed.__code__ = renamed.__code__.replace(co_name="other", co_qualname="other")
case(lambda self, x: (x * 2 + 1) * frozen(x * 3 - 1))
case(lambda self, x: renamed(x))


def steps(buffer):
    for _ in range(2):
        buffer.add_(1)
        yield buffer


@case
def generators(self, x):
    buffer, total = torch.ones(8), gated(x)
    for _ in enumerate(steps(buffer)):
        total = total * 2 + buffer
    a, b = steps(buffer)
    total = total * 2 + buffer
    return total + len(list(steps(buffer))) + a + b


class Counter:
    def __init__(self):
        self.count = torch.ones(8)

    @property
    def next(self):
        return self.count.add_(1).clone()

    def __getitem__(self, _):
        return self.next

    def __radd__(self, other):
        return checked(other) + self.next

    def __call__(self, x):
        return x * self.next


@case
def objects_that_write(self, x):
    counter = Counter()
    a = (x * 2 + counter.count) * counter.next
    b = (x * 2 + counter.count) * counter[0]
    c = (x * 2 + counter.count) * (gated(x) + counter)
    return a + b + c + (x * 2 + counter.count) * counter(gated(x))


@case
def hidden_writes(self, x):
    scale = torch.ones(8)
    array = scale.numpy()
    a = gated(x) + scale
    array += 1
    b = gated(x) + scale
    array[0] = 5
    c = gated(x) + scale
    scale.data = scale * 2
    d = gated(x) + scale
    F.batch_norm(x.detach(), scale, torch.ones(8), training=True)
    return a + b * 2 + c * 3 + d * 4 + scale


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, others):
        return checked(x, *others) + others[0]

    @staticmethod
    def backward(ctx, grad):
        return -grad, None


case(lambda self, x: Reversed.apply(gated(x), (x * 2 + 1,)) * 2)


@case
def hooks_on_an_intermediate(self, x):
    h = gated(x)
    y = self.linear(F.gelu(h) * h)
    h.register_hook(lambda grad: grad * 3)
    return y + h


@case
def gradients_by_an_intermediate(self, x):
    h = gated(x)
    y = (F.gelu(h) * h).sum()
    (slope,) = torch.autograd.grad(y, h, create_graph=True)
    return slope * y


def wrapped(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return checked(*args[1:], *kwargs.values()) * 0 + function(*args, **kwargs)

    return wrapper


@wrapped
def signature(self, a, /, b=2, *rest, c, d=3, **others):
    return gated(a) * b * c * d * others["self_"] * rest[0]


case(lambda self, x: signature(self, gated(x), x + 1, x * 2, c=x - 1, self_=x * 3))


def recursive(x, depth):
    return gated(x) if depth == 0 else recursive(x * 0.5, depth - 1) + 1


case(lambda self, x: recursive(x, 5))
case(lambda self, x: gated(x) * len(f"{(x * 2 + 1).shape}{x.abs().sum() * 0:.{2}f}"))
case((lambda self, x: x, lambda self, x: (lambda y: gated(y) * 2)(x))[1])
case(lambda self, x: gated(x) * 0.0 + 1 / (x.abs() * -0.0).sum().detach().clamp(-1, 1).neg().exp())


@case
def annotations_and_classes(self, x: "Tensor") -> Tensor:
    h: Tensor = gated(x)
    unset: int  # noqa: F842

    @dataclasses.dataclass
    class Result:
        value: Tensor = h

    import math as maths

    return Result().value * maths.pi * len(Result.__qualname__)


@pytest.mark.slow
@pytest.mark.parametrize("forward", FORWARDS)
def test_it_means_the_same_and_is_fused(x, forward):
    twins = Twins(module_of(forward, count=0, linear=nn.Linear(8, 8))).check(x)
    assert any("silu" in each for each in twins.fused)
    assert f"{forward.__qualname__} runs as it is" not in twins.left


def test_a_write_is_seen_in_inference_mode(x):
    def forward(self, x):
        shift = torch.ones(8)
        y = gated(x) + shift
        shift += 1
        return y

    twins = Twins(module_of(forward))
    with torch.inference_mode():
        assert_close(twins.patched(x), twins.plain(x))
    assert twins.fused


def test_super_and_private_names(x):
    class Child(Gated):
        __scale = 2.0

        def __twice(self, __x):
            __y = __x * self.__scale
            return __y * 2

        def forward(self, x):
            return self.__twice(super().forward(x * 2)) + super(Child, self).forward(x) * (__class__ is Child)  # noqa: UP008

        def __call__(self, x):
            return super().__call__(x.tanh() * 2) * 3

    twins = Twins(nn.Sequential(Child())).check(x)
    assert "silu(x) * y" in twins.all_fused
    assert "runs as it is" not in str(twins.report)


def test_a_traceback_and_a_warning_show_the_users_own_lines(x):
    def inner(h):
        warnings.warn("mind", stacklevel=2)
        return h * torch.ones(3)

    def forward(self, x):
        h = gated(x)
        return inner(h)

    seen = []
    for model in (twins := Twins(module_of(forward))):
        with pytest.raises(RuntimeError) as error, pytest.warns(UserWarning, match="mind") as warned:
            model(x)
        frames = [each for each in traceback.extract_tb(error.tb) if each.filename == __file__]
        seen.append(([(each.name, each.lineno, each.colno) for each in frames], str(error.value), warned[0].lineno))
    assert seen[0] == seen[1]
    assert [name for name, *_ in seen[0][0][1:]] == ["forward", "inner"]
    assert twins.fused


def sourceless():
    namespace = {"F": F}
    exec(compile("def forward(self, x): return self.inner(F.silu(x) * x)", "<nowhere>", "exec"), namespace)
    return namespace["forward"]


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (sourceless(), "forward runs as it is: its source cannot be found"),
        (lambda self, x: self.inner(gated(locals()["x"])), "it calls locals()"),
        (lambda self, x: self.inner(next(steps(x * 1))), "steps runs as it is: it is a generator"),
    ],
)
def test_what_cannot_be_rewritten_runs_as_it_is_and_says_why(x, forward, reason):
    twins = Twins(module_of(forward, inner=Gated())).check(x)
    assert reason in twins.left
    assert twins.report.fused == {"inner": ["silu(x) * y"]}


@pytest.mark.parametrize("edited", ["def forward(self, x): return x.cos() * 2 + 1", "def forward(:", "\n\n"])
def test_source_that_was_edited_since_the_import_is_not_used(tmp_path, x, edited):
    (path := tmp_path / "model.py").write_text("def forward(self, x): return x.sin() * 2 + 1")
    spec = importlib.util.spec_from_file_location("model", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    path.write_text(edited)
    linecache.checkcache()
    report = nv.patch(model := module_of(module.forward))
    assert torch.equal(model(x), x.sin() * 2 + 1)
    assert report.left == {"": ["forward runs as it is: its source is not that of the code that is loaded"]}
