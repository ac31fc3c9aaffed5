"""Mends Triton's interpreter, so that the kernels need no branches for it."""

import numpy as np
import scipy.special
import torch
import triton.language as tl
from triton.language import core  # noqa: F401 (see `mend`)
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

LIBDEVICE = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "copysign")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: getattr(scipy.special, name) for name in ("erf", "erfc", "erfcx")},
    "nearbyint": np.rint,
    "rint": np.rint,
    "pow": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


def in_float64(function):
    def call(*operands):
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


def with_scalars_as_indices(patch):
    """The interpreter holds a scalar as an array of one element, which NumPy 2.4 no longer turns into an int."""

    def mended(tensor, scope):
        patch(tensor, scope)
        tensor.__index__ = lambda self: self.handle.data.item()

    return mended


def with_bools_as_integers(convert):
    """The interpreter fails on a bool argument."""
    return lambda argument: convert(int(argument) if isinstance(argument, bool) else argument)


def quietly(launch):
    def mended(*args, **kwargs):
        with np.errstate(all="ignore"):
            return launch(*args, **kwargs)

    return mended


def mend():
    for name, function in LIBDEVICE.items():
        setattr(libdevice, name, in_float64(function))
    InterpreterBuilder.cast_impl = with_rounding_to_bfloat16(InterpreterBuilder.cast_impl)
    InterpreterBuilder.create_fp_to_fp = with_rounding_to_bfloat16(InterpreterBuilder.create_fp_to_fp)
    InterpreterBuilder.create_fma = fused_multiply_add
    interpreter._patch_lang_tensor = with_scalars_as_indices(interpreter._patch_lang_tensor)
    interpreter._implicit_cvt = with_bools_as_integers(interpreter._implicit_cvt)
    interpreter.GridExecutor.__call__ = quietly(interpreter.GridExecutor.__call__)
    # Every inner call patches those of `tl` and `core` that its module imports, which takes most of the time.
    # So let the launch patch both, as they are imported here, and the inner calls nothing.
    patch_language = interpreter._patch_lang
    interpreter._patch_lang = lambda _: patch_language(mend)
    InterpretedFunction.__call__ = lambda self, *args, **kwargs: self.rewrite()(*args, **kwargs)
