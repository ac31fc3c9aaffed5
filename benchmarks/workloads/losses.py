"""A language model's loss on its logits, as transformers writes it, at three vocabularies."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_nvops as nv

from .cases import Case, Data, in_liger, normal

VOCABULARIES = (32_000, 50_257, 151_936)  # Llama 2's, GPT-2's and Qwen 2's


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), labels)


_liger = in_liger("cross_entropy:LigerCrossEntropyFunction", None)  # with no weights


def _cross_entropy_in_liger(logits: Tensor, labels: Tensor) -> Tensor:
    """Its forward also computes the gradient, and writes that over the logits."""
    return _liger(logits, labels)[0].float()


class _LossData(Data):
    @property
    def elements(self) -> int:
        return self.inputs[0].numel()


@dataclass(frozen=True)
class _Loss(Case):
    """Its size and its bytes count the logits, since the result is one number."""

    def data(self, size: int, dtype: torch.dtype, device: torch.device, blank: bool = False) -> Data:
        shape = max(size // dtype.itemsize // self.columns, 2), self.columns
        logits = torch.empty(shape, dtype=dtype, device=device) if blank else normal(shape, dtype, device)
        labels = torch.randint(self.columns, shape[:1], device=device)
        return _LossData([logits.requires_grad_(), labels], [torch.ones((), device=device)])


LOSSES = tuple(
    _Loss(
        f"cross_entropy_{classes}",
        nv.fuse(cross_entropy),
        cross_entropy,
        tensors=(1, 2),
        columns=classes,
        liger=_cross_entropy_in_liger,
    )
    for classes in VOCABULARIES
)
