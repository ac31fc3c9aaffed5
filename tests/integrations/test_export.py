"""torch.export."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import torch_nvops as nv

from ..support.drop_ins import DROP_INS
from ..support.exporting import exported
from ..support.operators import OPERATORS
from ..support.subjects import SUBJECTS, inputs, with_gradients

pytestmark = pytest.mark.slow


def ours_in(program):
    return [node.target.name() for node in program.graph.nodes if str(node.target).startswith("nvops.")]


def every_subject(x, w):
    return torch.stack([subject.ours(x, w) for subject in SUBJECTS])


def in_plain_torch(x, w):
    return torch.stack([subject.torchs(x, w) for subject in SUBJECTS])


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_runs_and_trains_at_any_length(strict):
    program, tensors = exported(every_subject, strict=strict), inputs(7)
    for each in (program, program.run_decompositions({}), program.run_decompositions()):
        assert "nvops::silu" in ours_in(each)
        assert not [name for name in ours_in(each) if name.startswith("nvops::_")]
        assert_close(each.module()(*tensors), in_plain_torch(*tensors))
    assert_close(with_gradients(program.module(), *tensors), with_gradients(in_plain_torch, *tensors))


def test_each_operator_is_one_node():
    program = exported(lambda x, w: [getattr(nv, op.name)(x, **op.parameters) for op in OPERATORS])
    called = [node.target.name() for node in program.graph.nodes if node.op == "call_function"]
    assert called == [f"nvops::{op.name}" for op in OPERATORS]


def test_modules_and_ready_made_functions():
    layers = [getattr(nv.nn, name)(*arguments).double() for name, arguments in DROP_INS.items()]
    layers += [nv.nn.Activation("kELU"), nv.nn.Unary("sin"), nv.nn.SwiGLU(), nv.nn.GeGLU(), nv.fuse(nv.nn.Clip(0, 1))]

    def function(x, w):
        return [layer(x) for layer in layers], nv.reglu(x, w), nv.bias_activation(x, w, "mish"), nv.clip(x, 0.1, w)

    program, tensors = exported(function), inputs(7)
    assert not [name for name in ours_in(program) if name.startswith("nvops::_")]
    assert_close(program.module()(*tensors), function(*tensors))


@pytest.mark.parametrize("dropout", [nv.dropout, nv.fuse(lambda x: nv.dropout(x * 1))], ids=["alone", "fused"])
def test_dropout_stays_random_and_public(dropout):
    program, (x, w) = exported(lambda x, w: dropout(x)), inputs(50)
    assert ours_in(program) == ["nvops::dropout"]
    for each in (program, program.run_decompositions({}), program.run_decompositions()):
        assert set(ours_in(each)) <= {"nvops::dropout"}
        first, second = (each.module()(x, w) / x for _ in range(2))
        assert first.unique().tolist() == [0, 2] and not torch.equal(first, second)


def test_an_exported_program_can_be_compiled():
    tensors = inputs(7)
    function = torch.compile(exported(every_subject).module(), backend="aot_eager", fullgraph=True)
    assert_close(with_gradients(function, *tensors), with_gradients(in_plain_torch, *tensors))


def test_save_and_load_in_another_process(tmp_path):
    torch.export.save(exported(every_subject), tmp_path / "program.pt2")
    torch.save(tensors := inputs(7, requires_grad=False), tmp_path / "inputs.pt")
    code = """
import sys, torch, torch_nvops
program, inputs, result = sys.argv[1:]
torch.save(torch.export.load(program).module()(*torch.load(inputs)), result)
"""
    paths = [tmp_path / name for name in ("program.pt2", "inputs.pt", "result.pt")]
    subprocess.run([sys.executable, "-c", code, *paths], cwd=Path(__file__).parents[2], check=True)
    assert_close(torch.load(paths[-1]), in_plain_torch(*tensors))
