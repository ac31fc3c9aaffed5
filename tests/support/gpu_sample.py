"""Chooses the tests of `pytest -m gpu_sample`: a first check on a GPU, where compiling takes most of the time.

The sample follows from rules, so a new test or operation joins it by itself:

- every test that needs a GPU, or that follows rules of CUDA's own;
- the first case of every test that runs kernels, since each has its own layout, width or feature;
- one case for each operation with a Triton function, in the tests that try every operation.
"""

import torch

from torch_nvops._ir.op import OPS

from .operators import BY_NAME

NEEDS_A_GPU = "needs a GPU"
CUDAS_OWN_RULES = ("test_cuda_rules.py", "test_cuda_autocast.py")


def _by_operator(parameters):
    """In bfloat16 an operator has other formulas than in float32."""
    return parameters["op"] if parameters.get("dtype") != torch.float16 else None


def _by_spelled_primitive(parameters):
    """Those that are no public operator, and so in no test of accuracy."""
    op = OPS.get(parameters["name"])
    return op if op and op.kernel and op.name not in BY_NAME else None


# For the tests that try every operation: what tells apart the cases to keep. The first of each is kept.
VARIETIES = {
    "test_every_16_bit_input": _by_operator,
    "test_float32": _by_operator,
    "test_normal_is_the_documented_stream": lambda parameters: parameters["dtype"],
    "test_every_spelling_on_triton": _by_spelled_primitive,
}


def _parameters_of(test):
    return test.callspec.params if hasattr(test, "callspec") else {}


def _runs_kernels(test):
    return "triton_device" in test.fixturenames or _parameters_of(test).get("device") == "triton"


def _is_only_for_cuda(test):
    needs_a_gpu = any(mark.kwargs.get("reason") == NEEDS_A_GPU for mark in test.iter_markers("skipif"))
    names_cuda = any(type(value) is str and value == "cuda" for value in _parameters_of(test).values())
    return needs_a_gpu or names_cuda or test.path.name in CUDAS_OWN_RULES


def sample_of(tests):
    seen = set()
    for test in tests:
        if _is_only_for_cuda(test):
            yield test
        elif _runs_kernels(test):
            variety_of = VARIETIES.get(test.originalname, lambda parameters: None)
            key = test.path, test.originalname, variety_of(_parameters_of(test))
            if key not in seen:
                seen.add(key)
                yield test
