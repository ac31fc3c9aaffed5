"""The kernels as Triton compiles them for real GPUs. That needs no GPU, but a process where nothing is interpreted."""

import dataclasses
import multiprocessing
import re
import runpy
from concurrent.futures import ProcessPoolExecutor
from functools import reduce

import pytest
import torch
import triton

import torch_nvops as nv
from benchmarks.kernels.assembly import compile_for, disassemble, resources
from benchmarks.kernels.launches import launches_of
from benchmarks.workloads.cases import CASES, OPERATORS
from torch_nvops._backends.triton.pointwise import TUNING
from torch_nvops.triton_kernels import activations, arithmetic, short, unary
from torch_nvops.triton_kernels.steps import Statement

from ..support import recipes
from ..support.subjects import ACTIVATIONS, long_program

pytestmark = pytest.mark.slow

BF16, FP32, FP64 = torch.bfloat16, torch.float32, torch.float64
ROWS = (512, 1024)


def side_by_side(*functions):
    """One program with an input and a result for each function: far cheaper to compile than a kernel for each."""

    @nv.fuse
    def fused(*inputs):
        shared = inputs[0] * 2  # independent results would get a kernel each
        return tuple(f(x + shared) for f, x in zip(functions, inputs, strict=True))

    return fused, [ROWS] * len(functions)


def of_case(name, shape=ROWS):
    return CASES[name].ours, CASES[name].shapes(shape)


def mixed(x, y):
    condition = ((x < y) & (x <= 1)) | ((x == y) ^ (x != 2))
    return torch.where(condition, torch.maximum(x, y) - x**y, torch.minimum(x, y) + 1), x / y


LONG = ("sin", "cos", "tan")  # beside others, they would spill where they do not alone
BRIEF = [case.ours for case in OPERATORS if case.name not in LONG] + [torch.rsqrt, torch.expm1, torch.log1p]
FORMULAS = {f"formulas {i}": side_by_side(*BRIEF[i : i + 6]) for i in range(0, len(BRIEF), 6)}
FORMULAS |= {name: of_case(name) for name in LONG}
FORMULAS |= {"arithmetic": (nv.fuse(mixed), [ROWS] * 2), "dropout": (nv.dropout, [ROWS])}
OTHER_KERNELS = ("fill_uniform", "fill_normal", "fill_linspace", "maxout", "maxout_strided", "bias_gelu_dropout")
CALLS = {name: of_case(name) for name in CASES} | FORMULAS
CALLS |= {
    "channels_last": (lambda x: nv.gelu_erf(x.permute(0, 3, 1, 2)), [(4, 7, 7, 64)]),
    "odd length": of_case("gelu_erf", (2**20 + 3,)),
    "variance": (nv.fuse(lambda square, x: square - x * x), [ROWS] * 2),
    "transposed": (lambda a, b: nv.reglu(a, b.T), [(512, 512)] * 2),
    "strided": (lambda a, b: nv.reglu(a, b[:, ::3]), [(512, 512), (512, 1536)]),
    "odd rows": (nv.fuse(lambda x, weight, scale: x * weight * scale), [(512, 20), (20,), (512, 1)]),
}
LONG_PROGRAMS = {
    "16 tensors": (nv.fuse(long_program), [ROWS] * 16),
    "15 biases": (nv.fuse(long_program), [ROWS] + [ROWS[1:]] * 15),
    "64 activations": (nv.fuse(lambda x: reduce(lambda x, f: f(x), ACTIVATIONS * 16, x)), [ROWS]),
    "periodic": (nv.fuse(lambda x: x.sin().cos().tan().sin().cos().tan()), [ROWS]),
}
CALLS |= LONG_PROGRAMS


def of_recipe(recipe, width, rounding="once"):
    return nv.fuse(recipe, rounding=rounding), recipes.RECIPES[recipe](4, 64, width)


def noisy_softmax(x):
    return nv.dropout(torch.softmax(x + torch.randn_like(x), -1), 0.1)


ROW_PROGRAMS = {
    "rows: widest": of_recipe(recipes.residual_norm, 8192),
    "rows: odd": of_recipe(recipes.llama_norm, 1001),
    "rows: looped": of_recipe(recipes.soft_cross_entropy, 262144),
    "rows: modulated": of_recipe(recipes.ada_layer_norm, 1024, "torch"),
    "rows: softmax": of_recipe(recipes.capped_softmax, 1024),
    "rows: padded softmax": of_recipe(recipes.capped_softmax, 4224),  # no width is padded more
    "rows: halves": of_recipe(recipes.norm_and_rope, 128, "torch"),
    "rows: pairs": of_recipe(recipes.paired_gate, 512),
    "rows: noise": (nv.fuse(noisy_softmax), [ROWS]),
    "rows: transposed": (nv.fuse(lambda x: x.T.softmax(-1)), [(96, 512)]),
}
CALLS |= ROW_PROGRAMS


def kernels_of(name, dtype):
    """Forward, then backward."""
    function, shapes = CALLS[name]

    def call():
        results = function(*[torch.empty(shape, dtype=dtype, requires_grad=True) for shape in shapes])
        results = [each for each in (results if isinstance(results, tuple) else [results]) if each.requires_grad]
        torch.autograd.backward(results, [torch.empty_like(each) for each in results])

    return [launch.kernel for launch in launches_of(call)]


def spills_of(name, dtype, target="sm_90"):
    return [resources(compile_for(kernel, target)).spilled for kernel in kernels_of(name, dtype)]


def widths_of(name, dtype, target="sm_90"):
    """For forward and backward, without the small launch that finishes a sum."""
    return [disassemble(compile_for(kernel, target)).widths for kernel in kernels_of(name, dtype)[:2]]


def instructions_an_element(name):
    """For forward and backward. Whole rows have no loop, and so each instruction runs once."""
    width = CALLS[name][1][0][-1]
    return [
        disassemble(compile_for(kernel, "sm_90")).instructions * 32 * kernel.warps / (kernel.constants[0].rows * width)
        for kernel in kernels_of(name, BF16)
    ]


def narrow(widths):
    return widths.total() - widths[16]


def unused_formulas():
    kernels = [kernel for name in FORMULAS for dtype in (BF16, FP32) for kernel in kernels_of(name, dtype)]
    used = {step.formula for kernel in kernels for step in kernel.constants[0].steps}
    return [
        formula
        for module in (activations, arithmetic, short, unary)
        for name, formula in vars(module).items()
        if isinstance(formula, triton.JITFunction)
        and formula.fn.__module__ == module.__name__
        and not name.startswith("_")
        and formula not in used
    ]


def compiled_chain(formulas, dtype):
    """GELU's forward kernel, with these formulas in GELU's place. Each takes the last one's result, and the input."""
    kernel = kernels_of("gelu_erf", dtype)[0]
    (program,) = kernel.constants
    (step,) = program.steps
    steps = tuple(Statement(f, (i, 0, 0)[: len(f.arg_names)], step.dtype) for i, f in enumerate(formulas))
    program = dataclasses.replace(program, steps=steps, results=(len(steps),))
    return compile_for(dataclasses.replace(kernel, constants=(program,)), "sm_90")


def spills_of_unused_formulas(dtype):
    return resources(compiled_chain(unused_formulas(), dtype)).spilled


def ptx_with_formula(path):
    return compiled_chain([runpy.run_path(path)["formula"]], FP32)["ptx"]


def ptx_of(name, dtype):
    return compile_for(kernels_of(name, dtype)[0], "sm_90")["ptx"]


def reduced_layouts_of(name, dtype):
    return re.findall(r"\}\) : \(tensor<[^,]*, ([^)]*)>\)", compile_for(kernels_of(name, dtype)[1], "sm_90")["ttgir"])


@pytest.fixture(scope="module")
def compiler():
    """Calls a function of this module in the other process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRITON_INTERPRET", "0")
            pool.submit(int).result()  # starts it
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


@pytest.mark.parametrize("dtype", [BF16, FP32, FP64], ids=str)
@pytest.mark.parametrize("name", [*FORMULAS, *OTHER_KERNELS])
def test_kernels_compile_without_spills(compiler, name, dtype):
    spills = compiler(spills_of, name, dtype)
    assert len(spills) == {"fill": 1, "bias": 3}.get(name[:4], 2)
    assert not any(spills)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("16 tensors", BF16), ("15 biases", FP32), ("64 activations", FP64), ("periodic", BF16)],
    ids=str,
)
def test_64_steps_on_16_tensors_do_not_spill(compiler, name, dtype):
    assert set(compiler(spills_of, name, dtype)) == {0}


@pytest.mark.parametrize("dtype", [FP32, FP64], ids=str)
def test_no_formula_is_left_out(compiler, dtype):
    assert compiler(spills_of_unused_formulas, dtype) == 0


@pytest.mark.parametrize("dtype", [BF16, FP32, FP64], ids=str)
def test_two_steps_are_never_contracted(compiler, dtype):
    """PTX's assembler may contract a product and a sum too, unless they name their rounding."""
    arithmetic = set(re.findall(r"\b(?:fma|mul|sub|add)(?:\.rn)?(?=\.b?f\d)", compiler(ptx_of, "variance", dtype)))
    assert arithmetic == {"mul.rn", "sub.rn"}


@pytest.mark.parametrize("target", ["sm_80", "sm_100", "gfx942"])
@pytest.mark.parametrize("name", ["relu", "bias_gelu_dropout", "fill_normal", "maxout"])
def test_a_sample_compiles_for_other_gpus(compiler, name, target):
    assert set(compiler(spills_of, name, BF16, target)) == {0}


@pytest.mark.parametrize(
    ("name", "dtype", "small_operands"),
    [
        ("gelu_erf", BF16, 0),
        ("gelu_erf", FP32, 0),
        ("channels_last", BF16, 0),
        ("swiglu_halves", BF16, 0),
        ("relu", BF16, 1),  # the mask
        ("bias_gelu_dropout", BF16, 1),  # the seed
        ("channel_bias_silu", BF16, 2),  # the bias, and its partial sums
        ("maxout_strided", BF16, 1),  # the winners
    ],
    ids=str,
)
def test_dense_kernels_keep_wide_accesses(compiler, name, dtype, small_operands):
    """A small operand takes one narrow access where a tensor takes a wide one. A tensor gone narrow takes more."""
    for widths in compiler(widths_of, name, dtype):
        assert widths[16]
        assert narrow(widths) <= small_operands * TUNING.bytes_per_thread // 16


def test_sums_of_gathered_tiles_keep_a_plain_layout(compiler):
    """Triton 3.6 sums the wrong threads in some of its "linear" layouts."""
    layouts = compiler(reduced_layouts_of, "odd rows", FP32)
    assert layouts
    assert not any("#linear" in layout for layout in layouts)


def test_an_odd_length_keeps_wide_accesses_in_full_blocks(compiler):
    odd, even = (compiler(widths_of, name, BF16) for name in ("odd length", "gelu_erf"))
    assert [widths[16] for widths in odd] == [widths[16] for widths in even]


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_narrow_accesses_are_seen(compiler, target):
    assert all(narrow(widths) >= 8 for widths in compiler(widths_of, "strided", BF16, target))


def test_a_transposed_operand_moves_in_wide_accesses(compiler):
    forward, _ = compiler(widths_of, "transposed", BF16)
    assert narrow(forward) == 0


@pytest.mark.parametrize("name", ROW_PROGRAMS)
def test_row_kernels_compile_without_spills(compiler, name):
    assert set(compiler(spills_of, name, BF16)) == {0}


@pytest.mark.parametrize(("dtype", "target"), [(FP64, "sm_90"), (BF16, "sm_80"), (BF16, "sm_100"), (BF16, "gfx942")])
def test_the_row_kernel_compiles_for_other_types_and_gpus(compiler, dtype, target):
    assert set(compiler(spills_of, "rows: modulated", dtype, target)) == {0}


@pytest.mark.parametrize(("name", "a_byte"), [("rows: softmax", 7), ("rows: padded softmax", 8)])
def test_a_capped_softmax_takes_few_instructions_a_byte(compiler, name, a_byte):
    forward, backward = compiler(instructions_an_element, name)
    assert forward <= a_byte * 4
    assert backward <= a_byte * 6


def test_neighbouring_pairs_keep_wide_accesses(compiler):
    assert [narrow(widths) for widths in compiler(widths_of, "rows: pairs", BF16)] == [0, 0]


FORMULA_FILE = """
import triton

@triton.jit
def helper(x):
    return x * {}

@triton.jit
def formula(x):
    return helper(x) + {}
"""


def test_an_edited_formula_is_not_served_from_the_disk_cache(compiler, tmp_path):
    path, float_bits = tmp_path / "formulas.py", {3.0: "0f40400000", 5.0: "0f40A00000", 7.0: "0f40E00000"}
    for numbers in ((3.0, 3.0), (3.0, 5.0), (7.0, 5.0)):  # first the formula is edited, then what it calls
        path.write_text(FORMULA_FILE.format(*numbers))
        ptx = compiler(ptx_with_formula, str(path))
        assert {number for number, bits in float_bits.items() if bits in ptx} == set(numbers)
