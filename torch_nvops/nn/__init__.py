"""Modules."""

from .._fuse.fuse import FusedSequential
from ._drop_ins import (
    ELU,
    GELU,
    GLU,
    SELU,
    Hardsigmoid,
    Hardswish,
    Hardtanh,
    LeakyReLU,
    Mish,
    PReLU,
    ReLU,
    ReLU6,
    Sigmoid,
    SiLU,
    Softplus,
    Softsign,
    Tanh,
)
from ._fill import Fill
from ._layers import Activation, Clip, GeGLU, LeakyReLUMax, ScaledTanh, SwiGLU, ThresholdedReLU, Unary
from ._maxout import Maxout

__all__ = [
    "ELU",
    "GELU",
    "GLU",
    "SELU",
    "Activation",
    "Clip",
    "Fill",
    "FusedSequential",
    "GeGLU",
    "Hardsigmoid",
    "Hardswish",
    "Hardtanh",
    "LeakyReLU",
    "LeakyReLUMax",
    "Maxout",
    "Mish",
    "PReLU",
    "ReLU",
    "ReLU6",
    "ScaledTanh",
    "SiLU",
    "Sigmoid",
    "Softplus",
    "Softsign",
    "SwiGLU",
    "Tanh",
    "ThresholdedReLU",
    "Unary",
]

for _name in __all__:
    globals()[_name].__module__ = __name__  # pickles name the public place
