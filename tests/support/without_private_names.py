"""Imports and uses the package once for each private name of torch's, with that name hidden from it.

Torch needs its own names, so they are hidden only from `_compat`, which looks all of them up with `has`. It prints
each name and what came of it. Run it in a new process.
"""

import gc
import importlib.util
import json
import os
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import torch.nn.functional as F

NAMES_FILE = Path(importlib.util.find_spec("torch_nvops").origin).parent / "_compat" / "names.py"


def import_without(is_hidden):
    def has(path):
        return torch_has(path) and not is_hidden(path)

    spec = importlib.util.spec_from_file_location("torch_nvops._compat.names", NAMES_FILE)
    names = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(names)
    torch_has, names.has = names.has, has
    return importlib.import_module("torch_nvops")


def gate(x):
    return F.silu(x) * x


class Gate(torch.nn.Module):
    def forward(self, x):
        return gate(x)


def outcome_without(name):
    nv = import_without(lambda path: name in (path, "all"))
    nv.patch(patched := Gate())
    x = torch.randn(4, 8, requires_grad=True)
    try:
        for ours, torchs in [(nv.elu, F.elu), (nv.fuse(gate), gate), (patched, gate)]:
            torch.testing.assert_close(*([y := f(x), torch.autograd.grad(y.sum(), x)] for f in (ours, torchs)))
    except RuntimeError as error:
        return str(error)
    return "right"


def all_names():
    asked = {}
    import_without(lambda path: asked.setdefault(path, False))
    return [*asked]


def in_a_fork(function, *args):
    reader, writer = os.pipe()
    if not os.fork():
        try:
            result = function(*args)
        except Exception as error:
            result = f"crashed: {error!r}"
        os.write(writer, json.dumps(result).encode())
        os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        answer = pipe.read()
    os.wait()
    return json.loads(answer or '"aborted"')


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    gc.disable()  # a pass would make each fork copy all of torch's objects
    importlib.import_module("torch._dynamo")  # slow, and each fork would need it
    torch.testing.assert_close(1, 1)
    with tempfile.TemporaryDirectory() as folder:  # so that the source is compiled once
        sys.pycache_prefix, sys.dont_write_bytecode = folder, False
        print(json.dumps({name: in_a_fork(outcome_without, name) for name in [*in_a_fork(all_names), "all"]}))
