"""The two usual ways to put a Triton kernel into PyTorch, each as lean as it can be written."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _elu(source, target, count, alpha, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(source + index, index < count)
    tl.store(target + index, tl.where(x > 0, x, alpha * (tl.exp(x) - 1)), index < count)


def _launch(x: Tensor, alpha: float) -> Tensor:
    result, count = torch.empty_like(x), x.numel()
    _elu[((count + 1023) // 1024,)](x, result, count, alpha, BLOCK=1024)
    return result


def _backward(ctx, grad: Tensor) -> tuple[Tensor, None]:
    (x,) = ctx.saved_tensors
    return grad * torch.where(x > 0, 1, ctx.alpha * x.exp()), None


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
