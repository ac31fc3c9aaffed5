"""The maxout layer."""

from torch import Tensor

from .._api.maxout import check_arguments, maxout
from ._layers import Layer


class Maxout(Layer):
    """The largest of each group of `pieces` values along `dim`.

    >>> nv.nn.Maxout(2)(torch.tensor([1.0, 2.0, 4.0, 3.0]))
    tensor([2., 4.])
    """

    _shown = ("pieces", "dim", "grouping")

    def __init__(self, pieces: int, dim: int = -1, grouping: str = "adjacent") -> None:
        super().__init__()
        check_arguments("Maxout", pieces, dim, grouping)
        self.pieces, self.dim, self.grouping = pieces, dim, grouping

    def forward(self, input: Tensor) -> Tensor:
        return maxout(input, self.pieces, self.dim, self.grouping)
