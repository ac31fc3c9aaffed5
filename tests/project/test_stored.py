"""What users have stored, and we promise to keep reading.

`stored/` has a folder for each release that changed one of these forms. Never write one again: add the next with
`python -m tests.project.test_stored`, on the oldest version of torch that the release supports.
"""

import math
import pickle
import pickletools
import tomllib
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torch_nvops as nv

from ..support.drop_ins import DROP_INS
from ..support.exporting import exported
from ..support.memory import bytes_kept
from ..support.philox import call

STORED = Path(__file__).parents[1] / "stored"
each_release = pytest.mark.parametrize("folder", sorted(STORED.glob("*")), ids=lambda folder: folder.name)

X = torch.linspace(-4, 4, 20, dtype=torch.float64).view(5, 4)
W = torch.tensor([0.5, -1, 2, 0.25], dtype=torch.float64)
MEANINGS = {
    **{name: getattr(torch.nn, name)(*arguments).double() for name, arguments in DROP_INS.items()},
    "Activation": lambda x: F.elu(x, 0.5),
    "ActivationByName": F.mish,
    "Unary": torch.sin,
    "Clip": lambda x: x.clamp(-1, 2),
    "ScaledTanh": lambda x: 2 * torch.tanh(3 * x),
    "ThresholdedReLU": lambda x: F.threshold(x, 0.5, 0),
    "LeakyReLUMax": lambda x: torch.maximum(x, W * x),
    "SwiGLU": lambda x: F.silu(x[:, :2]) * x[:, 2:],
    "GeGLU": lambda x: F.gelu(x[:, :2], approximate="tanh") * x[:, 2:],
    "Maxout": lambda x: torch.maximum(x[:, :2], x[:, 2:]),
    "Fill": lambda x: torch.tensor([1.0, 3, 5], dtype=torch.float64),
    "RoundedAsTorch": torch.tanh,
    "FusedSequential": lambda x: torch.tanh(F.prelu(x, x.new_tensor([0.25]))),
}


def modules():
    return torch.nn.ModuleDict(
        {
            **{name: getattr(nv.nn, name)(*arguments) for name, arguments in DROP_INS.items()},
            "Activation": nv.nn.Activation("elu", 0.5),
            "ActivationByName": nv.nn.Activation("mish"),
            "Unary": nv.nn.Unary("sin"),
            "Clip": nv.nn.Clip(-1, 2),
            "ScaledTanh": nv.nn.ScaledTanh(2, 3),
            "ThresholdedReLU": nv.nn.ThresholdedReLU(0.5),
            "LeakyReLUMax": nv.nn.LeakyReLUMax(torch.nn.Parameter(W.clone())),
            "SwiGLU": nv.nn.SwiGLU(),
            "GeGLU": nv.nn.GeGLU("tanh"),
            "Maxout": nv.nn.Maxout(2, -1, "strided"),
            "Fill": nv.nn.Fill((3,), "linspace", 1, 2),
            "RoundedAsTorch": nv.fuse(torch.nn.Tanh(), rounding="torch"),
            "FusedSequential": nv.fuse(torch.nn.Sequential(torch.nn.PReLU(), nv.nn.Tanh())),
        }
    ).double()


def assert_meanings(layers):
    actual = {name: layer() if name == "Fill" else layer(X) for name, layer in layers.items()}
    assert_close(actual, {name: MEANINGS[name](X) for name in layers})


def program(x, w):
    y = nv.elu(x + w, 0.5, inplace=True)
    return nv.leaky_relu(y, w), nv.swiglu(x, w), torch.ops.nvops.unary(x, 6), nv.maxout(x, 2), nv.dropout(x)


def schemas():
    packets = [getattr(torch.ops.nvops, name) for name in list(torch.ops.nvops) if not name.startswith("_")]
    return sorted(str(getattr(packet, overload)._schema) for packet in packets for overload in packet.overloads())


@each_release
def test_state_dicts(folder):
    layers = modules()
    for parameter in layers.parameters():
        parameter.detach().zero_()
    layers.load_state_dict(torch.load(folder / "state_dict.pt"))
    assert_meanings(layers)


@each_release
def test_pickled_modules(folder):
    assert_meanings(layers := torch.load(folder / "modules.pt", weights_only=False))
    roundings = {name: layer.rounding for name, layer in layers.items() if type(layer) is nv.nn.FusedSequential}
    assert roundings == {name: "torch" if name == "RoundedAsTorch" else "once" for name in roundings}


@each_release
def test_pickled_patched_models(folder):
    model, x = torch.load(folder / "patched.pt", weights_only=False), X.clone().requires_grad_()
    assert_close(model(x), F.relu6(x))
    assert bytes_kept(model, x) == math.ceil(x.numel() / 8)


@each_release
def test_exported_programs(folder):
    *results, dropped = torch.export.load(folder / "program.pt2").module()(X, W)
    assert_close(results, [F.prelu(F.elu(X + W, 0.5), W), F.silu(X) * W, X.sin(), X.view(5, 2, 2).amax(-1)])
    assert (dropped / X).unique().tolist() == [0, 2]


@each_release
def test_the_schemas_that_exported_programs_rely_on(folder):
    assert set((folder / "schemas.txt").read_text().splitlines()) <= set(schemas())


def test_pickles_name_only_public_places():
    functions = [getattr(nv, name) for name in nv.__all__ if callable(getattr(nv, name))]
    assert {type(layer).__name__ for layer in modules().values()} == set(nv.nn.__all__)
    data = pickle.dumps([modules(), functions, nv.fuse(nv.elu)])
    places = {text for _, text, _ in pickletools.genops(data) if isinstance(text, str) and "torch_nvops" in text}
    assert places == {"torch_nvops", "torch_nvops.nn"}
    assert pickle.loads(data)[1] == functions


def test_a_state_of_the_generator_gives_the_same_dropout_mask(device):
    torch.manual_seed(7)
    seed = torch.randint(2**63 - 1, (), device=device).item()
    words = [word for group in range(8) for word in call(seed, group, stream=1)]
    draws = [draw for word in words for draw in (word, word % 2**16 << 16 | word >> 16)]
    torch.manual_seed(7)
    assert nv.dropout(torch.ones(64, device=device), 0.25).bool().tolist() == [draw >= 2**30 for draw in draws]


if __name__ == "__main__":
    release = STORED / tomllib.loads((STORED.parents[1] / "pyproject.toml").read_text())["project"]["version"]
    release.mkdir()
    torch.save(modules().state_dict(), release / "state_dict.pt")
    torch.save(modules(), release / "modules.pt")
    nv.patch(patched := torch.nn.Sequential(torch.nn.ReLU6()))
    torch.save(patched, release / "patched.pt")
    (release / "schemas.txt").write_text("\n".join(schemas()) + "\n")
    stored = exported(program)
    for node in stored.graph.nodes:
        node.meta.pop("stack_trace", None)  # it names files of this machine
    torch.export.save(stored, release / "program.pt2")
