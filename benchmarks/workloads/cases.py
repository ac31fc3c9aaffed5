"""What is measured: each operation as we spell it, as PyTorch does, and the bytes that it must move."""

import math
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_nvops as nv

Shape = tuple[int, ...]
COLUMNS = 8192
DROPPED = 0.1


def normal(shape: Shape, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.randn(shape, device=device).to(dtype)  # drawn in bfloat16 on the CPU, about 1 in 200 would be 0


def same(shape: Shape) -> list[Shape]:
    return [shape]


def pair(shape: Shape) -> list[Shape]:
    return [shape, shape]


def _doubled(shape: Shape) -> list[Shape]:
    return [(*shape[:-1], 2 * shape[-1])]


def with_bias(shape: Shape) -> list[Shape]:
    return [shape, shape[-1:]]


def _pair_with_bias(shape: Shape) -> list[Shape]:
    return [shape, shape[-1:], shape]


def batch_of(item: Shape, shape: Shape) -> Shape:
    """As many of `item` as these elements make."""
    return math.prod(shape) // math.prod(item), *item


class Data(NamedTuple):
    inputs: list[Tensor]
    grads: list[Tensor]  # the incoming ones, for each result

    @property
    def elements(self) -> int:
        return self.grads[0].numel()


@dataclass(frozen=True)
class Case:
    name: str
    ours: Callable[..., Tensor]
    eager: Callable[..., Tensor]
    # The result-sized tensors that must be read or written, forward and backward. With no backward, 0.
    tensors: tuple[int, int] = (2, 3)
    extra_bytes: float = 0  # for each element, each way: a bit mask, maxout's index, a bool result
    shapes: Callable[[Shape], list[Shape]] = same  # of the inputs, from that of the result
    into_domain: Callable[[Tensor], Tensor] = lambda x: x
    liger: Callable[..., Tensor] | None = None
    drops: bool = False  # `eager` takes `dropout=`
    random: bool = False
    columns: int = COLUMNS
    most_rows: float = math.inf
    results: int = 1  # all of one shape
    tables: int = 0  # the last inputs, which are constant and have equal halves, as RoPE's do

    @property
    def ways(self) -> tuple[str, ...]:
        return ("forward", "backward") if self.tensors[1] else ("forward",)

    def bytes_per_element(self, way: str, dtype: torch.dtype) -> float:
        return self.tensors[self.ways.index(way)] * dtype.itemsize + self.extra_bytes

    def data(self, size: int, dtype: torch.dtype, device: torch.device, blank: bool = False) -> Data:
        """For a result of `size` bytes. `blank` data is never written, so it takes no memory or time."""
        make = partial(torch.empty if blank else normal, dtype=dtype, device=device)
        shape = min(size // dtype.itemsize // self.columns, self.most_rows), self.columns
        shapes = self.shapes(shape)
        variables = len(shapes) - self.tables
        inputs = [make(each) if blank else self.into_domain(make(each)) for each in shapes[:variables]]
        inputs = [each.requires_grad_("backward" in self.ways) for each in inputs]
        inputs += [make((*each[:-1], each[-1] // 2)).tile(2) for each in shapes[variables:]]
        shape = shapes[0] if math.prod(shapes[0]) <= math.prod(shape) else shape
        return Data(inputs, [make(shape) for _ in range(self.results)])


def in_liger(function: str, *options: object) -> Callable[..., Tensor]:
    """One of its autograd.Functions, as "module:name". Liger is imported at the first call."""
    resolved = cache(lambda: pkgutil.resolve_name(f"liger_kernel.ops.{function}"))
    return lambda *inputs: resolved().apply(*inputs, *options)


def _operator(name: str, eager: Callable[..., Tensor] | None = None, parameters: tuple = (), **rest) -> Case:
    function = getattr(nv, name)
    return Case(name, lambda x: function(x, *parameters), eager or getattr(torch, name), **rest)


def fused(name: str, function: Callable[..., Tensor], tensors: tuple[int, int], **rest) -> Case:
    return Case(name, nv.fuse(function), function, tensors, **rest)


def _fill(name: str, ours: Callable[..., Tensor], eager: Callable[..., Tensor], random: bool = True) -> Case:
    """The input only says what to make."""

    def like(factory: Callable[..., Tensor]) -> Callable[[Tensor], Tensor]:
        return lambda x: factory((x.numel(),), dtype=x.dtype, device=x.device)

    return Case(name, like(ours), like(eager), (1, 0), random=random)


_masked = partial(_operator, tensors=(2, 2), extra_bytes=1 / 8)
_on_positives = partial(_operator, into_domain=lambda x: x.abs() + 0.05)
_within_one = partial(_operator, into_domain=lambda x: 0.95 * x.tanh())

# Each is set against the fastest eager spelling that we know, with parameters for which PyTorch has one kernel.
OPERATORS = (
    _masked("relu"),
    _masked("leaky_relu", F.leaky_relu),
    _masked("leaky_relu_max", lambda x: F.leaky_relu(x, 0.2)),
    _masked("clip", F.hardtanh, (-1.0, 1.0)),
    _masked("hard_sigmoid", F.hardsigmoid, (1 / 6, 0.5)),
    _masked("thresholded_relu", lambda x: F.threshold(x, 1.0, 0.0)),
    *[_operator(name, getattr(F, name)) for name in ("elu", "selu", "softsign", "softplus", "silu", "mish")],
    _operator("scaled_tanh", lambda x: 1.7159 * torch.tanh(2 / 3 * x), (1.7159, 2 / 3)),
    _operator("gelu_erf", F.gelu),
    _operator("gelu_tanh", lambda x: F.gelu(x, approximate="tanh")),
    _operator("hard_swish", F.hardswish),
    *map(_operator, ("sigmoid", "tanh", "exp", "abs", "sin", "cos", "sinh", "cosh", "atan", "asinh", "erf")),
    *map(_on_positives, ("log", "sqrt")),
    _on_positives("recip", torch.reciprocal),
    *map(_within_one, ("tan", "asin", "acos", "atanh")),
    _operator("acosh", into_domain=lambda x: x.abs() + 1.05),
    _operator("neg", tensors=(2, 2)),
    *[_operator(name, tensors=(2, 1)) for name in ("ceil", "floor", "round", "sign")],  # backward only writes zeros
    *[_operator(name, tensors=(1, 0), extra_bytes=1) for name in ("logical_not", "isinf", "isnan")],
)

MAXOUTS = (
    Case(
        "maxout",
        lambda x: nv.maxout(x, 2),
        lambda x: x.unflatten(-1, (-1, 2)).max(-1).values,
        (3, 3),
        extra_bytes=1,
        shapes=_doubled,
    ),
    Case(
        "maxout_strided",
        lambda x: nv.maxout(x, 2, grouping="strided"),
        lambda x: torch.maximum(*x.chunk(2, -1)),
        (3, 3),
        extra_bytes=1,
        shapes=_doubled,
    ),
)

FILLS = (
    _fill("fill_uniform", nv.fill_uniform, torch.rand),
    _fill("fill_normal", nv.fill_normal, torch.randn),
    _fill(
        "fill_linspace",
        lambda shape, **where: nv.fill_linspace(shape, 0.0, 1 / (shape[0] - 1), **where),
        lambda shape, **where: torch.linspace(0, 1, shape[0], **where),
        random=False,
    ),
)


def _dropout(x: Tensor) -> Tensor:
    return F.dropout(x, DROPPED)


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def _channel_bias(name: str, image: Shape) -> Case:
    return Case(
        name,
        lambda x, bias: nv.bias_activation(x, bias, "silu", dim=1),
        lambda x, bias: F.silu(x + bias[:, None, None]),
        shapes=lambda shape: [batch_of(image, shape), image[:1]],
        columns=math.prod(image),
    )


_BIAS_GELU = Case(
    "bias_gelu",
    lambda x, bias: nv.bias_activation(x, bias, "gelu_erf"),
    lambda x, bias: F.gelu(x + bias),
    shapes=with_bias,
)
FUSED = (
    Case("swiglu", nv.swiglu, _swiglu, (3, 5), shapes=pair, liger=in_liger("swiglu:LigerSiLUMulFunction")),
    Case(
        "swiglu_halves",
        lambda x: nv.nn.SwiGLU()(x),
        lambda x: _swiglu(*x.chunk(2, -1)),
        (3, 5),
        shapes=_doubled,
        liger=in_liger("swiglu:LigerFusedGateUpSiLUMulFunction"),
    ),
    Case(
        "geglu",
        lambda gate, up: nv.geglu(gate, up, "tanh"),  # the form that Liger has
        lambda gate, up: F.gelu(gate, approximate="tanh") * up,
        (3, 5),
        shapes=pair,
        liger=in_liger("geglu:LigerGELUMulFunction"),
    ),
    _BIAS_GELU,
    _channel_bias("channel_bias_silu", (256, 32, 32)),
    fused(
        "bias_gelu_dropout",
        lambda x, bias, dropout=_dropout: dropout(F.gelu(x + bias)),
        (2, 3),
        shapes=with_bias,
        drops=True,
    ),
    fused(
        "bias_geglu_dropout",
        lambda x, bias, up, dropout=_dropout: dropout(F.gelu(x + bias, approximate="tanh") * up),
        (3, 5),
        shapes=_pair_with_bias,
        drops=True,
    ),
    fused(
        "dropout_residual",
        lambda x, residual, dropout=_dropout: dropout(x) + residual,
        (3, 2),  # the residual's gradient is the incoming one
        shapes=pair,
        drops=True,
    ),
    fused("chain", lambda x: torch.tanh(F.silu(x * 1.5 + 0.25)) * 0.5, (2, 3)),
)

# Gradients whose sums are hard to spread over a GPU.
SUMS = (
    *(
        replace(_BIAS_GELU, name=f"bias_gelu_{rows}x{columns}", columns=columns, most_rows=rows)
        for rows, columns in ((512, 768), (2048, 1024), (2**22, 8))
    ),
    fused("learned_slope", F.prelu, (2, 3), shapes=lambda shape: [shape, (1,)], most_rows=2**26 // COLUMNS),
    replace(_channel_bias("channel_bias_silu_256x512x7x7", (512, 7, 7)), most_rows=256),
)

CASES = {case.name: case for case in (*OPERATORS, *MAXOUTS, *FILLS, *FUSED, *SUMS)}
