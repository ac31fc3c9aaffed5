"""Mends Triton's interpreter, and has it compute as an NVIDIA GPU does, so that the kernels need no branches for it."""

import dataclasses
from functools import cache
from types import SimpleNamespace

import numpy as np
import scipy.special
import torch
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.language import core, target_info  # noqa: F401 (see `mend`)
from triton.language.extra import libdevice
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

LIBDEVICE = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt")},
    **{name: getattr(np, name) for name in ("copysign", "trunc", "fmod")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: getattr(scipy.special, name) for name in ("erf", "erfc", "erfcx")},
    "nearbyint": np.rint,
    "rint": np.rint,
    "pow": np.power,
    "atan2": np.arctan2,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


def ulps(count):
    return lambda x, y: count * ulp_of(y)


def ulp_of(y):
    return np.ldexp(1.0, np.maximum(np.frexp(y)[1], -125) - 24)


def approximate(function, bound):
    """A float32 instruction that is off by up to `bound(x, exact)`, in a way that the operand's bits decide.

    A result that is 0 or a power of two is exact, as in the hardware's tables.
    """

    def call(*operands):
        exact = function(*(operand.astype(np.float64) for operand in operands))
        share = (operands[-1].view(np.uint32) * np.uint32(0x9E3779B9)).view(np.int32) * 2.0**-31
        error = share * (bound(operands[-1], exact) - ulp_of(exact) / 2)  # the rounding below adds the rest
        return np.where(np.isfinite(exact) & (np.abs(np.frexp(exact)[0]) > 0.5), exact + error, exact).astype(
            np.float32
        )

    return call


def flushed(x):
    return np.where(np.abs(x) < 2.0**-126, x * 0, x)


# The bounds are those of NVIDIA's PTX manual and CUDA programming guide.
INSTRUCTIONS = {
    "ex2.approx": approximate(np.exp2, ulps(2)),
    "lg2.approx": approximate(np.log2, lambda x, y: np.where((x > 0.5) & (x < 2), 2.0**-22, 2 * ulp_of(y))),
    "rcp.approx": approximate(np.reciprocal, ulps(1)),
    "sqrt.approx": approximate(np.sqrt, lambda x, y: y * 2.0**-23),
    "div.full": approximate(np.divide, ulps(2)),
}
FAST_LIBDEVICE = {
    "fast_sinf": approximate(np.sin, lambda x, y: np.where(np.abs(x) <= np.float32(np.pi), 2**-21.41, 1)),
    "fast_cosf": approximate(np.cos, lambda x, y: np.where(np.abs(x) <= np.float32(np.pi), 2**-21.19, 1)),
}
# What Triton's own operations compile to in float32.
OPERATIONS = {
    "create_fdiv": INSTRUCTIONS["div.full"],
    "create_sqrt": INSTRUCTIONS["sqrt.approx"],
    "create_exp2": INSTRUCTIONS["ex2.approx"],
    "create_exp": lambda x: INSTRUCTIONS["ex2.approx"](x * np.float32(np.log2(np.e))),
}


def inline_ptx(self, text, constraints, operands, *_):
    (x,) = operands
    if text.startswith("mov."):
        return SimpleNamespace(get_result=lambda _: x)
    result = flushed(INSTRUCTIONS[text.removesuffix(".ftz.f32 $0, $1;")](flushed(x.data)))
    return SimpleNamespace(get_result=lambda _: TensorHandle(result, tl.float32))


def in_float32(instruction, otherwise):
    def mended(self, *operands):
        if operands[0].data.dtype != np.float32:
            return otherwise(self, *operands)
        return TensorHandle(instruction(*(operand.data for operand in operands)), tl.float32)

    return mended


def on_tensors(function):
    return lambda x: tl.tensor(TensorHandle(function(x.handle.data), x.dtype), x.type)


def in_float64(function):
    def call(*operands):
        operands = tl.broadcast(*operands) if len(operands) == 2 else operands
        data = function(*(operand.handle.data.astype(np.float64) for operand in operands))
        return tl.tensor(TensorHandle(data.astype(operands[0].handle.data.dtype), operands[0].dtype), operands[0].type)

    return call


def with_rounding_to_bfloat16(cast):
    """The interpreter truncates, and loses subnormals."""

    def mended(self, source, to, *rounding):
        pair = source.dtype.scalar, to.scalar
        if pair == (tl.float32, tl.bfloat16):
            return TensorHandle(torch.tensor(source.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)
        if pair == (tl.bfloat16, tl.float32):
            return TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
        return cast(self, source, to, *rounding)

    return mended


def fused_multiply_add(self, x, y, z):
    """The interpreter rounds the product."""
    wide = np.longdouble if z.data.dtype == np.float64 else np.float64
    return TensorHandle((x.data.astype(wide) * y.data + z.data).astype(z.data.dtype), z.dtype.scalar)


def in_a_tree(self, operands):
    """The interpreter calls a reduction's own function once for each element."""
    axis = self.axis or 0
    arrays = [x.handle.data.ravel() if self.axis is None else x.handle.data for x in operands]
    while arrays[0].shape[axis] > 1:
        halves = [
            self.to_tensor(np.split(array, 2, axis)[half], x.dtype)
            for half in range(2)
            for array, x in zip(arrays, operands, strict=True)
        ]
        combined = self.combine_fn(*halves)
        arrays = [x.handle.data for x in (combined if len(operands) > 1 else [combined])]
    shape = np.sum(operands[0].handle.data != 0, self.axis, keepdims=self.keep_dims).shape
    return [self.to_tensor(array.reshape(shape), x.dtype) for array, x in zip(arrays, operands, strict=True)]


def with_bools_as_integers(convert):
    """The interpreter fails on a bool argument."""
    return lambda argument: convert(int(argument) if isinstance(argument, bool) else argument)


def with_bool_masks(load):
    """The interpreter gives a comparison of scalars the type of its operands, which Triton 3.9 refuses as a mask."""
    return lambda self, pointers, mask, *rest: load(self, pointers, TensorHandle(mask.data != 0, tl.int1), *rest)


def quietly(launch):
    def mended(*args, **kwargs):
        with np.errstate(all="ignore"):
            return launch(*args, **kwargs)

    return mended


def with_types_built_once(initialise):
    """Every operation builds a few block types anew, and checks their shapes."""
    known = {}

    def mended(self, element, shape):
        key = element.name, *[getattr(size, "value", size) for size in shape]
        if key not in known:
            initialise(self, element, shape)
            known[key] = dict(vars(self))
        vars(self).update(known[key], element_ty=element)

    return mended


def with_shapes_built_once(initialise):
    """Every tensor wraps each of its sizes anew, though they follow from its type."""
    known = {}

    def mended(self, handle, type):
        if type.name not in known:
            initialise(self, None, type)
            known[type.name] = dict(vars(self))
        vars(self).update(known[type.name], handle=handle, type=type, dtype=type.scalar)

    return mended


def unless_alike(broadcast):
    """Most operands have one type, shape included, and Triton is slow to find that out."""
    return lambda self, x, y: (x, y) if x.type.name == y.type.name else broadcast(self, x, y)


def unless_of_that_type(cast):
    """Every operation casts both operands, mostly to the type that they have."""
    return lambda self, x, to, *rest, **named: x if x.dtype is to else cast(self, x, to, *rest, **named)


def mend():
    for name, function in LIBDEVICE.items():
        setattr(libdevice, name, in_float64(function))
    for name, function in FAST_LIBDEVICE.items():
        setattr(libdevice, name, on_tensors(function))
    for name, function in OPERATIONS.items():
        setattr(InterpreterBuilder, name, in_float32(function, getattr(InterpreterBuilder, name)))
    InterpreterBuilder.create_inline_asm = inline_ptx
    target_info.current_target = lambda: GPUTarget("cuda", 90, 32)
    InterpreterBuilder.cast_impl = with_rounding_to_bfloat16(InterpreterBuilder.cast_impl)
    InterpreterBuilder.create_fp_to_fp = with_rounding_to_bfloat16(InterpreterBuilder.create_fp_to_fp)
    InterpreterBuilder.create_masked_load = with_bool_masks(InterpreterBuilder.create_masked_load)
    InterpreterBuilder.create_fma = fused_multiply_add
    interpreter._implicit_cvt = with_bools_as_integers(interpreter._implicit_cvt)
    interpreter.GridExecutor.__call__ = quietly(interpreter.GridExecutor.__call__)
    interpreter.ReduceOps.generic_reduce = in_a_tree
    tl.block_type.__init__ = with_types_built_once(tl.block_type.__init__)
    tl.tensor.__init__ = with_shapes_built_once(tl.tensor.__init__)
    TritonSemantic.broadcast_impl_value = unless_alike(TritonSemantic.broadcast_impl_value)
    TritonSemantic.cast = unless_of_that_type(TritonSemantic.cast)
    numpy_type = cache(interpreter._get_np_dtype)
    interpreter._get_np_dtype = lambda type_: numpy_type(tl.uint64 if type_.scalar.is_ptr() else type_.scalar)
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)  # it only feeds debug assertions
    # Every launch and inner call patches those of `tl` and `core` that its module imports, which takes most of the
    # time. So patch both for good, as they are imported here.
    interpreter._patch_lang(mend)
    interpreter._patch_lang = lambda _: interpreter._LangPatchScope()
    InterpretedFunction.__call__ = lambda self, *args, **kwargs: self.rewrite()(*args, **kwargs)
    # It holds a scalar as an array of one element, which NumPy 2.4 no longer turns into an int.
    tl.tensor.__index__ = lambda self: self.handle.data.item()
