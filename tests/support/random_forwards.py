"""Writes random forwards, of the kinds that a patch could get wrong. `differential.py` runs them.

Every variable has the shape (batch, 8, 8), so any can stand for any other, transposed too. A forward is a list of
statements, which is easy to shorten. For example:

    def forward(self, x):
        h = F.silu(self.a(x)) * self.w
        if self.scale is None:
            self.scale = 0.25
        g = (h.mT * self.scale).detach()
        h += torch.tanh(g)
        return h, g

Kinks lie at odd numbers, where no value falls by construction: a last bit must not decide a gradient.
"""

import random
import textwrap

HEADER = """\
import contextlib
import functools

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint


def passed_on(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


@passed_on
def blend(value, *others, weight=0.5, **named):
    for other in (*others, *named.values()):
        value = value * weight + other
    return value


@contextlib.contextmanager
def halving(value):
    yield value * 2
    value.mul_(0.5)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        ctx.save_for_backward(value)
        return torch.sin(value * 2)

    @staticmethod
    def backward(ctx, grad):
        return grad * torch.cos(ctx.saved_tensors[0] * 2) * 2


def gate(value, other):
    return value * torch.sigmoid(other)


def halves(value):
    first, second = value.chunk(2, -1)
    return -second, first


def rotated(value, table):
    table = table.unsqueeze(0)
    return value * table + torch.cat((-value[..., 4:], value[..., :4]), -1) * table


def with_product(value, other):
    return value, torch.tanh(value * other)


def method(self, value):
    return torch.tanh(self.c(value) * 0.5) + value


def forward(self, x):
"""

# In all of these, each {} is an expression, and {v} and {u} are variables that exist.
ARITHMETIC = [
    "({} + {})",
    "({} * {})",
    "({} * {})",
    "({} - {})",
    "({} / (2 + torch.tanh({})))",
    "({} * 0.5)",
    "(1 - {})",
    "(2.0 / (1.5 + {}.square()))",
    "({} * self.w)",
    "({} + self.bias)",
    "({} * self.table)",
    "F.silu({})",
    "torch.sigmoid({})",
    "torch.tanh({})",
    "F.gelu({})",
    "F.logsigmoid({})",
    "F.relu({} - 0.13)",
    "F.relu({} - 0.13, inplace=True)",
    "{}.clamp(-0.71, 0.93)",
    "torch.where({} > 0.17, {}, 0.25)",
    "({} * ({} > 0.17))",
    "{}.masked_fill(self.mask, 0.5)",
    "{}.float().to(x.dtype)",
    "{}.to(x.dtype)",
    "F.silu({} * 2, inplace=True)",
    "F.dropout({}, self.drop.p)",
    "self.drop({})",
    "F.rms_norm({}, (8,), self.w, 0.1)",
    "F.group_norm({}, 2, self.w, self.bias, 0.1)",
    "{}.softmax(1)",
    "{}.log_softmax(-1)",
    "torch.addcmul({}, {}, self.w)",
    "({v} * F.cross_entropy({u}.flatten(0, 1), self.labels[: 8 * len(x)]))",
    "{}.softmax(-1)",
    "F.layer_norm({}, (8,), self.w, self.bias, 0.1)",
    "({v} * torch.rsqrt({v}.pow(2).mean(-1, keepdim=True) + 0.1))",
    "({v} - {v}.mean(1, keepdim=True))",
    "({v} / (1 + {u}.square().mean()))",
]
CALLS = [
    "self.a({})",
    "self.b({})",
    "self.c({})",
    "self.act({})",
    "self.hooked({})",
    "self.identity({})",
    "self.norm({})",
    "self.batch_norm({})",
    "self.convolution({})",
    "self.mlp({})",
    "gate({}, {})",
    "rotated({}, self.table)",
    "torch.add(*with_product({}, {}))",
    "blend({}, {}, weight=0.25)",
    "blend(*({}, {v}), last={})",
    "sum(torch.tanh(each) for each in ({}, {v}))",
    "Doubled.apply({})",
    "checkpoint(method, self, {}, use_reentrant=False)",
    "method(self, {})",
    "({} @ {v} * 0.2)",
    "({}.cumsum(1) * 0.3)",
]
VIEWS = [
    "{}.detach()",
    "{}.mT",
    "{}.contiguous()",
    "{}.clone()",
    "{}.reshape(-1, 64).reshape(-1, 8, 8)",
    "{}.unflatten(-1, (2, 4)).flatten(-2)",
    "{}[:, :1].expand(-1, 8, 8)",
    "{}.transpose(0, 1).reshape(-1, 8, 8)",
    "torch.cat({}.split([3, 5], -1)[::-1], -1)",
    "torch.cat({}.chunk(2, 1)[::-1], 1)",
    "torch.stack({}.unflatten(-1, (4, 2)).unbind(-1)[::-1], -1).flatten(-2)",
    "torch.cat(halves({}), -1)",
    "torch.cat([{}[..., 4:], {}[..., :4]], -1)",
]

# A statement may define the variable {new}.
WRITES = [
    "{v} += {}",
    "{v} *= 0.5",
    "{v}.mul_(self.table)",
    "{v}.clamp_(min=-0.37)",
    "{v}[..., :4] = {}[..., 4:]",
    "{v}[0].add_(1.0)",
    "{v}.relu_()",
    "{v}.masked_fill_(self.b({v}).detach().cumsum(1) > 100, 0.5).sub_(0.1)",
    "{v}[self.b({v}).argmax() * 0] = 0.3",
    "{v}.mT[:, 2:5].mul_(0.5)",
    "{v}.detach().mul_(0.75)",
    "with torch.no_grad():\n    {v}.add_(0.3)",
    "{new} = {} * {}\n{new} += {}",
    "{new} = {} + {}\n{new}.sigmoid_()",
    "{new} = self.a({})\n{new} += {}",
    "{new} = self.batch_norm({})\n{new} += {}\n{new} = F.leaky_relu({new}, 0.2, inplace=True)",
    "{new} = {} * 2\nfirst, second = {new}.chunk(2, -1)\n{new} = torch.cat([first * second, second.sin()], -1)",
    "{new} = {} * 2\nalias = {new}.mT\n{new} -= 1\nself.stored.append(alias)",
    "{new} = {} + 1\nwith halving({new}) as twice:\n    {new} = twice * {new}.detach().clone() + {new}",
    "torch.add({}.detach(), 1, out=self.scratch[: len(x)])",
    # Autograd does not see these. They come before anything could have kept the tensor.
    "{new} = {} * {}\n{new}.data.mul_(0.5)",
    "{new} = {} + {}\n{new}.detach().numpy()[0] *= 0.5",
    "self.total += {}.detach().mean()",
]
ESCAPES = [
    "self.stored.append({v})",
    "self.stored.append({})",
    "self.last = {v}",
    "self.stored.append({v}.detach().clone())",
    "if {v}.requires_grad:\n    {v}.register_hook(lambda grad: grad * 2)",
    "if {v}.requires_grad:\n    {v}.register_hook(self.note_gradient)",
    "if {v}.requires_grad:\n    {v}.retain_grad()\nself.stored.append({v})",
    "{new} = [{v}, {}][1]",
    "{new} = dict(value={})['value']",
    "{new} = (lambda value: value * {v})({})",
    "self.stored.append(torch.tensor([*{v}.stride(), {v}.is_contiguous(), {v}.requires_grad]))",
]
BRANCHES = [
    # Only the first call takes these, and so not a checkpoint's recomputation.
    "if self.scale is None:\n    self.scale = 0.25\n{new} = {} * self.scale",
    "if self.cache is None:\n    self.cache = torch.sin(self.table + 2) + 1\n{new} = {} * self.cache",
    "if self.is_first():\n    self.stored.append({v}.detach().abs().amax())",
    "if self.is_first():\n    self.last = {v}",
    "if self.is_first():\n    str({v}.shape), {v}.tolist()",
    # Only a recomputation takes this in the first step, and only a reentrant checkpoint's forward the next.
    "if not self.is_first():\n    self.last = {v}",
    "if not torch.is_grad_enabled():\n    self.last = {v}",
    # Both passes take the same way through these.
    "if {v}.mean() > 0.11:\n    {new} = {}\nelse:\n    {new} = {}",
    "try:\n    {new} = {}.view(-1, 64).view(-1, 8, 8)\nexcept RuntimeError:\n    {new} = {}",
    "{new} = {v}\nfor _ in range(2):\n    {new} = torch.tanh({new}) * 0.5 + {}",
    "with torch.no_grad():\n    {new} = {}",
    "with torch.autocast('cpu', enabled=False):\n    {new} = {}",
    "{new} = {}\ntry:\n    {new} = torch.tanh({new}) * self.w[:3]\nexcept RuntimeError:\n    {new} = {new} + 1",
    "try:\n    {new} = {}\n    raise KeyError\nexcept KeyError:\n    self.last = {v}\nfinally:\n    {new} = {new} * 2",
    "{new} = {}\nfor f in (self.a, None, self.b):\n    if not f:\n        continue\n    {new} = f({new}) + {v}",
    "{new} = {}\nwhile True:\n    {new} = {new} * 0.5\n    if {new}.dim() == 3:\n        break",
    "{new}, other = {}, {}\n{new} = {new} * other\ndel other",
    "{new} = {}.view(-1, 8).view(-1, 8, 8)",  # it raises for some strides
]
# The variable `waiting` is only an operand, so it is computed late. Other statements come in between.
SOURCES = ["self.a({})", "({} * {})", "(self.a({}) + {})", "{}.cumsum(1)", "self.norm({})", "self.batch_norm({})"]
WAITING = [
    "torch.tanh({v})",
    "F.silu({v})",
    "({v} + 1)",
    "torch.sigmoid({v} * {u})",
    "({v} * self.w).mT",
    "{v}.to(x.dtype)",
]
LATE_USES = ["self.c(waiting * self.b({})) + self.a({v})", "self.a({v}) * waiting + {}", "self.b({v} * 2) - waiting"]
ASSIGNMENTS = ["{new} = {}"]
NAMES = ["h", "g", "k", "m", "n"]


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.variables = ["x"]

    def variable(self):
        """Mostly a recent one, so that steps form chains."""
        back = min(int(self.random.expovariate(0.7)), len(self.variables) - 1)
        return self.variables[-1 - back]

    def filled(self, template, depth, new=None):
        for name, variable in {"{v}": self.variable(), "{u}": self.variable(), "{new}": new}.items():
            template = template.replace(name, str(variable))
        return template.format(*(self.expression(depth) for _ in range(template.count("{}"))))

    def expression(self, depth):
        if depth == 0 or self.random.random() < 0.2:
            return self.variable()
        (kind,) = self.random.choices([ARITHMETIC, CALLS, VIEWS], [6, 2, 2])
        return self.filled(self.random.choice(kind), depth - 1)

    def interrupted(self):
        """Statements around a value that waits."""
        new = self.random.choice(NAMES)
        lines = [f"{new} = {self.filled(self.random.choice(SOURCES), 1)}"]
        self.defined(new)
        lines.append(f"waiting = {self.filled(self.random.choice(WAITING).replace('{v}', new), 0)}")
        lines += [self.statement(weights=[2, 5, 2, 2]) for _ in range(self.random.randint(1, 2))]
        use = self.filled(self.random.choice(LATE_USES).replace("{v}", new), 0)
        return [*lines, f"{new} = ({use}).to(x.dtype)"]

    def defined(self, name):
        self.variables = [*(each for each in self.variables if each != name), name]

    def statement(self, weights=(9, 3, 3, 3)):
        (kind,) = self.random.choices([ASSIGNMENTS, WRITES, ESCAPES, BRANCHES], weights)
        template = self.random.choice(kind)
        new = self.random.choice(NAMES)
        text = self.filled(template, 2 if kind is ASSIGNMENTS else 1, new)
        if "{new}" in template:
            self.defined(new)
        return text

    def statements(self):
        first = f"h = {self.filled('self.a(x) * {}', 1)}"
        self.variables.append("h")
        body = []
        for _ in range(self.random.randint(2, 7)):
            body += self.interrupted() if self.random.random() < 0.15 else [self.statement()]
        results = [self.expression(2), *(self.variable() for _ in range(self.random.randint(0, 2)))]
        return [first, *body, f"return {', '.join(results)},"]


def random_statements(seed):
    return Writer(seed).statements()


def body_of(statements):
    return textwrap.indent("\n".join(statements), "    ")


def source_of(statements):
    """The text of a module that defines `forward`."""
    return f"{HEADER}{body_of(statements)}\n"
