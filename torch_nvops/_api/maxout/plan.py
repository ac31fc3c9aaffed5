"""From maxout of an ordinary tensor to a back end. All that the geometry decides is worked out once."""

from functools import lru_cache

from torch import Tensor

from ..._backends import forced_backend, uses_triton
from ..._backends.eager import maxout as eager_maxout
from ..._backends.eager.maxout import Groups, Runner
from ..._backends.task import Buffer
from ..._ir.shapes import dense, memory_order, result_strides
from ..._runtime.plan import Geometry, geometry


class Plan:
    def __init__(self, groups: Groups, forced: str | None, at: Geometry) -> None:
        self._groups, self._x, self._device = groups, Buffer(*at[:4]), at[4]
        self._triton = uses_triton(self._device, forced)
        dtype, whole = self._x.dtype, tuple(self._x.shape)
        shape = groups.result_shape(whole)
        self._result = Buffer(dtype, shape, result_strides(shape, [(shape, self._x.strides)]))
        self._winners = self._result._replace(dtype=groups.winner_type)
        self._gradient = Buffer(dtype, whole, dense(whole, memory_order(result_strides(whole, [self._x[1:3]]))))
        self._forward, self._backward = lru_cache(maxsize=16)(self._plan_forward), lru_cache(16)(self._plan_backward)

    def _prepare(self, *operands: Buffer, backward: bool) -> Runner:
        if 0 in self._x.shape:
            return lambda _: None
        if not self._triton:
            return eager_maxout.prepare(self._groups, operands, self._device, backward)
        from ..._backends.triton import maxout as triton_maxout  # Triton is slow to import, and may not be installed

        return triton_maxout.prepare(self._groups, operands, self._device, backward)

    def _plan_forward(self, out: Geometry | None, with_winners: bool) -> Runner:
        result = Buffer(*out[:4]) if out else self._result
        return self._prepare(self._x, result, *[self._winners] * with_winners, backward=False)

    def _plan_backward(self, grad: Geometry, winners: Geometry) -> Runner:
        if (winners[1], winners[4]) != (self._winners.shape, self._device):  # the kernel would read past them
            raise RuntimeError(
                f"maxout: a tensor saved for backward had shape {self._winners.shape} on {self._device}, "
                f"but came back with shape {tuple(winners[1])} on {winners[4]}"
            )
        return self._prepare(self._gradient, Buffer(*grad[:4]), Buffer(*winners[:4]), backward=True)

    def forward(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        result = self._result.allocate(self._device) if out is None else out
        self._forward(None if out is None else geometry(out), False)((x, result))
        return result

    def forward_with_winners(self, x: Tensor) -> tuple[Tensor, Tensor]:
        result, winners = self._result.allocate(self._device), self._winners.allocate(self._device)
        self._forward(None, True)((x, result, winners))
        return result, winners

    def backward(self, grad: Tensor, winners: Tensor) -> Tensor:
        result = self._gradient.allocate(self._device)
        self._backward(geometry(grad), geometry(winners))((result, grad, winners))
        return result


_cached_plan = lru_cache(maxsize=1024)(Plan)


def plan_for(groups: Groups, x: Tensor) -> Plan:
    return _cached_plan(groups, forced_backend(), geometry(x))
