"""The two usual ways to put a Triton kernel into PyTorch, each as lean as it can be written: one launch each way."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


@triton.jit
def _elu(source, target, count, alpha, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(source + index, index < count)
    tl.store(target + index, tl.where(x > 0, x, alpha * (tl.exp(x) - 1)), index < count)


@triton.jit
def _elu_backward(source, incoming, target, count, alpha, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(source + index, index < count)
    grad = tl.load(incoming + index, index < count)
    tl.store(target + index, tl.where(x > 0, grad, grad * alpha * tl.exp(x)), index < count)


def _launch(x: Tensor, alpha: float) -> Tensor:
    result = torch.empty_like(x)
    count = x.numel()
    _elu[((count + _BLOCK - 1) // _BLOCK,)](x, result, count, alpha, BLOCK=_BLOCK)
    return result


def _backward(ctx, grad: Tensor) -> tuple[Tensor, None]:
    (x,) = ctx.saved_tensors
    result = torch.empty_like(x)
    count = x.numel()
    _elu_backward[((count + _BLOCK - 1) // _BLOCK,)](x, grad.contiguous(), result, count, ctx.alpha, BLOCK=_BLOCK)
    return result, None


class Elu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x: Tensor, alpha: float) -> Tensor:
        ctx.save_for_backward(x)
        ctx.alpha = alpha
        return _launch(x, alpha)

    backward = staticmethod(_backward)


def _setup_context(ctx, inputs: tuple[Tensor, float], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.alpha = inputs[1]


custom_elu = torch.library.custom_op("nvops_benchmarks::elu", _launch, mutates_args=())
custom_elu.register_autograd(_backward, setup_context=_setup_context)
