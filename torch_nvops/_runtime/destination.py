"""Writing a result into a tensor of the caller's: `inplace=True` and `out=`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._compat import is_direct
from .._ir.dtypes import check_cast, check_tensor
from .._ir.shapes import overlaps_itself, reach


def check_out(operation: str, out: Tensor, inputs: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype) -> None:
    """Refuse an `out` that cannot take the result. An empty one is resized, as in torch."""
    check_tensor(operation, "out", out)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (out, *inputs)):
        raise RuntimeError(
            f"{operation}: out= does not support automatic differentiation, but an argument requires grad"
        )
    device = next((tensor for tensor in inputs if not tensor.is_cpu), inputs[0]).device  # a CPU scalar may join others
    if out.device != device:
        raise RuntimeError(f"{operation}: out must be on {device}, not on {out.device}")
    check_target(operation, "out", dtype, out)
    if out.shape != tuple(shape):
        if out.numel():
            raise ValueError(f"{operation}: out must have shape {tuple(shape)} or be empty, not {tuple(out.shape)}")
        out.resize_(shape)


def check_in_place(operation: str, x: Tensor, result: Tensor) -> None:
    check_target(operation, "x", result.dtype, x)
    if result.shape != x.shape:
        raise RuntimeError(f"{operation}: in place, x must have shape {tuple(result.shape)}, not {tuple(x.shape)}")


def check_target(operation: str, argument: str, dtype: torch.dtype, target: Tensor) -> None:
    """Refuse a tensor that may not be overwritten with values of this type."""
    check_cast(operation, argument, dtype, target.dtype)
    if not torch.compiler.is_compiling() and _is_frozen(target):  # copy_ would raise only after writing
        raise RuntimeError(f"{operation}: {argument} is an inference tensor, which only inference mode may overwrite")


def _is_frozen(tensor: Tensor) -> bool:
    return tensor.is_inference() and not torch.is_inference_mode_enabled()


def _span(tensor: Tensor) -> tuple[int, int]:
    start = tensor.data_ptr()
    return start, start + (reach(tensor.shape, tensor.stride()) + 1) * tensor.element_size()


def _overlap(a: Tensor, b: Tensor) -> bool:
    (a_start, a_end), (b_start, b_end) = _span(a), _span(b)
    return a_start < b_end and b_start < a_end


def is_writable(out: Tensor, *reads: Tensor) -> bool:
    """Whether a kernel that reads `reads` may write `out` itself.

    If not, the result is made elsewhere and goes through `copy_`, which raises wherever torch would.
    """
    if torch.compiler.is_compiling() or not is_direct((out, *reads)) or _is_frozen(out):
        return False
    is_one_to_one = out.is_contiguous() or not overlaps_itself(out.shape, out.stride())
    return is_one_to_one and not any(_overlap(out, each) for each in reads)
