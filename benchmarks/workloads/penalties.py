"""Losses that hold derivatives of a network, so that training takes higher ones."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

import torch_nvops as nv

from .models import Step

Loss = Callable[[nn.Module, Tensor], Tensor]
WIDTH = 256
DEPTH = 4


def _gradient(values: Tensor, points: Tensor) -> Tensor:
    return torch.autograd.grad(values.sum(), points, create_graph=True)[0]


def _burgers_residual(network: nn.Module, points: Tensor) -> Tensor:
    u = network(points)[:, 0]
    u_t, u_x = _gradient(u, points).unbind(1)
    return (u_t + u * u_x - 0.01 * _gradient(u_x, points)[:, 1]).square().mean()


def _gradient_penalty(critic: nn.Module, points: Tensor) -> Tensor:
    scores = critic(points)
    return scores.mean() + 10 * (_gradient(scores, points).norm(dim=1) - 1).square().mean()


class Penalty(NamedTuple):
    loss: Loss
    activation: str  # the name of its module
    inputs: int


PENALTIES = {
    "PINN": Penalty(_burgers_residual, "Tanh", inputs=2),
    "gradient penalty": Penalty(_gradient_penalty, "SiLU", inputs=64),
}


def penalty_step(name: str, contender: str, points: int, device: torch.device) -> Step:
    """With our activation module, or torch's. Both get the same weights and points."""
    penalty = PENALTIES[name]
    activation = getattr(nv.nn if contender == "ours" else nn, penalty.activation)
    torch.manual_seed(0)
    with device:
        network = nn.Sequential()
        for width in [penalty.inputs] + [WIDTH] * (DEPTH - 1):
            network.extend([nn.Linear(width, WIDTH), activation()])
        network.append(nn.Linear(WIDTH, 1))
        x = torch.randn(points, penalty.inputs)
    return Step(network, lambda: penalty.loss(network, x.detach().requires_grad_()))
