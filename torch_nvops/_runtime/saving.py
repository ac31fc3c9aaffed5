"""Chooses what a call saves for backward: of the `Gradient`s that its code allows, the one that keeps least.

For bfloat16 tensors of n elements:

    relu(x + y)             the inputs: 4n bytes      one bit an element: n/8      → the bits
    softmax(x + y, -1)      the inputs: 4n            the result: 2n               → the result
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch

from .._backends.task import Buffer
from .._ir.derivatives import Gradient, gradient_of
from .._ir.graph import Code
from .._ir.lowering import shape_in
from .._ir.op import OPS, TENSOR
from .._ir.shapes import dense, memory_order
from .layouts import Domain, Layout

ANCHOR = Buffer(torch.float32, (0,), (1,))  # see `autograd._anchor`
_RESULT_GAINS = 0.75  # a saved result must not be overwritten, so it has to keep clearly less than the inputs
_STATISTICS_SHARE = 1 / 16  # of the largest input. Beyond it, a statistic is better reduced again.
_FEW_BYTES = 256  # statistics that take no more are always saved


@lru_cache(maxsize=1024)
def slots_kept_already(code: Code) -> frozenset[int]:
    """The inputs that cost nothing to save."""
    marked = [code.instructions[each.operands[0]] for each in code.instructions if each.detail is OPS["kept_already"]]
    return frozenset(each.detail for each in marked if each.op is TENSOR)


class Saving(NamedTuple):
    """A call at certain sizes."""

    code: Code
    domain: Domain
    inputs: Sequence[Buffer]
    outputs: Sequence[Buffer]
    is_derived: bool
    is_on_the_cpu: bool  # and on the eager back end

    def extras(self, gradient: Gradient) -> list[Buffer]:
        if self.code.is_staged:
            sizes = [each.shape for each in self.inputs]
            shapes = [gradient.extras.frames[extra].shape(sizes) for extra in gradient.extras.results]
            layouts = [(shape, dense(shape)) for shape in shapes]
        else:
            layouts = [self._layout_of_extra(width) for width in gradient.extras.widths]
        extras = zip(gradient.extra_dtypes, layouts, strict=True)
        return [Buffer(dtype, *layout, packed=gradient.has_bits) for dtype, layout in extras]

    def _layout_of_extra(self, width: int) -> Layout:
        """One that is as wide as a result lies as that does, so that a kernel walks both alike."""
        shape = shape_in(self.domain.shape, width)
        alike = [each for each in self.outputs if each.shape == shape]
        if width > 1 and alike:
            return shape, dense(shape, memory_order(alike[0].strides))
        return shape, self.domain.dense(shape)

    def backward_slots(self, gradient: Gradient) -> list[Buffer]:
        """What backward may read. A result's gradient is expected to lie as the result does."""
        anchors = [ANCHOR] if gradient.has_bits else []
        return [*self.inputs, *self.outputs, *self.outputs, *self.extras(gradient), *anchors]

    def saved_bytes(self, gradient: Gradient) -> int:
        slots = self.backward_slots(gradient)
        return sum(slots[slot].nbytes for slot in {*gradient.saved} - slots_kept_already(self.code))

    def smallest_gradient(self, needs: tuple[bool, ...], may_save_results: bool) -> Gradient:
        code = self.code
        best = self._from(needs, results=())
        if code.by_rows and not self.is_derived:
            best = min(best, self._from(needs, results=(), with_winners=True), key=self.saved_bytes)
        elif not (code.is_staged or self.is_derived):
            # On the CPU, bits take several passes. A lone activation keeps its input there, unless that is
            # overwritten. A patched model, whose code is exact, is there to save memory.
            is_lone = len(self.inputs) == len(self.outputs) == 1 and not code.is_exact
            if not (may_save_results and self.is_on_the_cpu and is_lone):
                best = min(best, gradient_of(code, best.dtypes, needs, (), True), key=self.saved_bytes)

        # The caller may go on in place with the only result of an elementwise function.
        if not (may_save_results and best.saved and (code.by_rows or code.is_exact or len(self.outputs) > 1)):
            return best
        results = [
            i
            for i, each in enumerate(self.outputs)
            if best.differentiable[i] and each.shape and (code.by_rows or code.stores_exactly(i, each.dtype))
        ]
        choices = [*((i,) for i in results), tuple(results)]
        other = min((self._from(needs, each) for each in choices), key=self.saved_bytes)
        return other if self.saved_bytes(other) < _RESULT_GAINS * self.saved_bytes(best) else best

    def _from(self, needs: tuple[bool, ...], results: tuple[int, ...], with_winners: bool = False) -> Gradient:
        """The gradient that reads these results back, with the statistics if they are small."""
        code, dtypes = self.code, tuple(output.dtype for output in self.outputs)
        with_winners = with_winners and any(each.op is OPS["maxout"] for each in code.instructions)
        gradient = gradient_of(code, dtypes, needs, results, False, code.by_rows or code.is_staged, with_winners)
        if code.is_staged:
            allowed = _FEW_BYTES + _STATISTICS_SHARE * max(each.nbytes for each in self.inputs)
            if sum(each.nbytes for each in self.extras(gradient)) > allowed:
                return gradient_of(code, dtypes, needs, results, False, False, with_winners)
        return gradient
