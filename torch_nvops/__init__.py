"""Eager fusion for PyTorch, with TensorRT's activation, unary and fill layers, and maxout."""

from . import nn, onnx
from ._api.activations import (
    activation,
    clip,
    elu,
    gelu_erf,
    gelu_tanh,
    hard_sigmoid,
    hard_swish,
    leaky_relu,
    leaky_relu_max,
    mish,
    relu,
    scaled_tanh,
    selu,
    sigmoid,
    silu,
    softplus,
    softsign,
    tanh,
    thresholded_relu,
)
from ._api.dropout import dropout
from ._api.enums import ActivationType, FillOperation, UnaryOperation
from ._api.fill import fill, fill_linspace, fill_normal, fill_uniform, normal_, uniform_
from ._api.gated import bias_activation, geglu, reglu, swiglu
from ._api.maxout import maxout
from ._api.seeded import seeded
from ._api.unary import (
    abs,
    acos,
    acosh,
    asin,
    asinh,
    atan,
    atanh,
    ceil,
    cos,
    cosh,
    erf,
    exp,
    floor,
    isinf,
    isnan,
    log,
    logical_not,
    neg,
    recip,
    round,
    sign,
    sin,
    sinh,
    sqrt,
    tan,
    unary,
)
from ._backends import backend
from ._fuse.fuse import fuse
from ._patch import PatchReport, patch, unpatch
from ._runtime.recompute import recompute
from ._runtime.sharding import on_dtensors as _on_dtensors

__all__ = [
    "ActivationType",
    "FillOperation",
    "PatchReport",
    "UnaryOperation",
    "abs",
    "acos",
    "acosh",
    "activation",
    "asin",
    "asinh",
    "atan",
    "atanh",
    "backend",
    "bias_activation",
    "ceil",
    "clip",
    "cos",
    "cosh",
    "dropout",
    "elu",
    "erf",
    "exp",
    "fill",
    "fill_linspace",
    "fill_normal",
    "fill_uniform",
    "floor",
    "fuse",
    "geglu",
    "gelu_erf",
    "gelu_tanh",
    "hard_sigmoid",
    "hard_swish",
    "isinf",
    "isnan",
    "leaky_relu",
    "leaky_relu_max",
    "log",
    "logical_not",
    "maxout",
    "mish",
    "neg",
    "nn",
    "normal_",
    "onnx",
    "patch",
    "recip",
    "recompute",
    "reglu",
    "relu",
    "round",
    "scaled_tanh",
    "seeded",
    "selu",
    "sigmoid",
    "sign",
    "silu",
    "sin",
    "sinh",
    "softplus",
    "softsign",
    "sqrt",
    "swiglu",
    "tan",
    "tanh",
    "thresholded_relu",
    "unary",
    "uniform_",
    "unpatch",
]

for _name in set(__all__) - {"nn", "onnx"}:
    globals()[_name].__module__ = __name__  # pickles name the public place


def _load_distributed() -> None:
    import torch_nvops.distributed  # noqa: F401


_on_dtensors.load = _load_distributed
