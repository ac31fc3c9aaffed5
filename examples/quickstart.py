"""Trains a small network of nvops layers to tell three spirals apart: on Triton kernels if there is a GPU."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_nvops as nv

WIDTH, CLASSES, POINTS, STEPS = 32, 3, 128, 200


@nv.fuse
def bias_gelu_dropout(x: Tensor, bias: Tensor, training: bool) -> Tensor:
    return F.dropout(F.gelu(x + bias), 0.02, training)


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Linear(2, WIDTH, bias=False)
        self.bias = nn.Parameter(nv.fill_uniform((WIDTH,), -1, 1))
        self.layers = nn.Sequential(
            nn.Linear(WIDTH, 2 * WIDTH),
            nv.nn.SwiGLU(),
            nn.Linear(WIDTH, 2 * WIDTH),
            nv.nn.Maxout(2),
            nn.Linear(WIDTH, WIDTH),
            nv.nn.Activation(nv.ActivationType.LEAKY_RELU, 0.1),
            nn.Linear(WIDTH, CLASSES),
        )

    def forward(self, points: Tensor) -> Tensor:
        return self.layers(bias_gelu_dropout(self.embed(points), self.bias, self.training))


def spirals(device: str, seed: int) -> tuple[Tensor, Tensor]:
    shape = (CLASSES, POINTS)
    radius = nv.fill_linspace(shape, 0.3, (0, 3 / POINTS), device=device)
    angle = nv.fill_linspace(shape, 0, (2 * torch.pi / CLASSES, 6 / POINTS), device=device)
    angle += nv.fill_normal(shape, 0, 0.2, seed=seed, device=device)
    labels = nv.fill_linspace(shape, 0, (1, 0), dtype=torch.int64, device=device)
    return torch.stack([radius * nv.cos(angle), radius * nv.sin(angle)], -1).flatten(0, 1), labels.flatten()


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(f"Training on {torch.cuda.get_device_name() if device == 'cuda' else 'the CPU'}")
    torch.manual_seed(0)
    network = Network().to(device)
    optimizer = torch.optim.Adam(network.parameters(), lr=0.01)
    points, labels = spirals(device, seed=1)
    for step in range(STEPS + 1):
        loss = F.cross_entropy(network(points), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 40 == 0:
            print(f"step {step:3}  loss {loss.item():.4f}")
    points, labels = spirals(device, seed=2)
    print(f"Accuracy on new points: {(network.eval()(points).argmax(-1) == labels).float().mean():.1%}")


if __name__ == "__main__":
    main()
