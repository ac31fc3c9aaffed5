"""Losses that hold derivatives of a network, so that training takes higher ones."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

import torch_nvops as nv

from .models import Step

Loss = Callable[[nn.Module, Tensor], Tensor]
WIDTH, DEPTH = 256, 4


def _gradient(values: Tensor, points: Tensor) -> Tensor:
    return torch.autograd.grad(values.sum(), points, create_graph=True)[0]


def _burgers_residual(network: nn.Module, points: Tensor) -> Tensor:
    u = network(points)[:, 0]
    u_t, u_x = _gradient(u, points).unbind(1)
    return (u_t + u * u_x - 0.01 * _gradient(u_x, points)[:, 1]).square().mean()


def _gradient_penalty(critic: nn.Module, points: Tensor) -> Tensor:
    scores = critic(points)
    return scores.mean() + 10 * (_gradient(scores, points).norm(dim=1) - 1).square().mean()


# The loss, the network's activation and the number of its inputs.
PENALTIES: dict[str, tuple[Loss, str, int]] = {
    "PINN": (_burgers_residual, "Tanh", 2),
    "gradient penalty": (_gradient_penalty, "SiLU", 64),
}


def penalty_step(name: str, contender: str, points: int, device: torch.device) -> Step:
    """With our activation module, or torch's. Both get the same weights and points."""
    (loss, activation, inputs), layers = PENALTIES[name], nv.nn if contender == "ours" else nn
    torch.manual_seed(0)
    with device:
        widths = [inputs, *[WIDTH] * (DEPTH - 1)]
        hidden = [each for width in widths for each in (nn.Linear(width, WIDTH), getattr(layers, activation)())]
        network, x = nn.Sequential(*hidden, nn.Linear(WIDTH, 1)), torch.randn(points, inputs)
    return Step(network, lambda: loss(network, x.detach().requires_grad_()))
