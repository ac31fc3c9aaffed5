"""The drop-in modules with their arguments, and inputs at their kinks."""

import torch

from .subjects import with_gradients

DROP_INS = {
    "ReLU": (),
    "ReLU6": (),
    "LeakyReLU": (0.3,),
    "PReLU": (4, -0.2),
    "ELU": (0.7,),
    "SELU": (),
    "Sigmoid": (),
    "Tanh": (),
    "Softsign": (),
    "Softplus": (2.0, 3.0),
    "Hardtanh": (-0.5, 3),
    "Hardsigmoid": (),
    "Hardswish": (),
    "GELU": ("tanh",),
    "SiLU": (),
    "Mish": (),
    "GLU": (1,),
}


def with_kinks(device="cpu"):
    kinks = torch.tensor([-3, -1, -0.5, 0, 1, 1.5, 3, 6], dtype=torch.float64)
    return torch.cat([kinks, 3 * torch.randn(40, dtype=torch.float64)]).view(2, 4, 6).to(device).requires_grad_()


def outcome(module, x):
    return with_gradients(lambda x, *_: module(x * 1), x, *module.to(x).parameters())
