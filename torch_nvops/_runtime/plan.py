"""Everything about a call that its code and its tensors' geometry decide, worked out once."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch

from .._backends.eager import pointwise as eager
from .._backends.task import Buffer, Runner, Sizer, Task
from .._ir.derivatives import Gradient, gradient_of
from .._ir.graph import Code, Graph
from .._ir.op import TENSOR
from .._ir.shapes import Shape, dense
from .._ops.casts import convert
from .layouts import Domain
from .leading import Leading
from .planning import Geometry, saved_buffer

Needs = tuple[bool, ...] | None  # marks the inputs that want a gradient
Places = list[int | None]
ANCHOR = Buffer(torch.float32, (0,), (1,))  # see `autograd._anchor`
_RESULT_GAINS = 0.75  # a saved result must not be overwritten, so it has to keep clearly less than the inputs
_LONGEST = 2**48
_RECENT = 16


class Site(NamedTuple):
    """What a call shares with all of its derivatives."""

    device: torch.device
    backend: str
    domain: Domain


class Family:
    """The calls that differ only in their leading sizes. They share all but a few numbers, so a new size is cheap.

    It is made from one of them, whose tensors are `given`: the inputs by slot, then perhaps `out`. `ranks` are the
    numbers of leading dimensions to try.
    """

    def __init__(
        self,
        code: Code,
        site: Site,
        given: Sequence[Geometry | None],
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        needs: Needs,
        *,
        ranks: Iterable[int],
        may_save_results: bool,
        is_derived: bool,
    ) -> None:
        self.code, self.site, self.inputs, self.outputs, self.is_derived = code, site, inputs, outputs, is_derived
        self.leading = leading = Leading(site.domain, inputs, outputs, ranks)
        self.gradient: Gradient | None = None
        self.lengths = range(2, _LONGEST) if leading.rank else range(1, 2)  # products of the leading sizes
        if needs:
            self._choose_gradient(needs, may_save_results)
        extras = Plan(self, leading.sizes).extras(self.gradient) if self.gradient else ()
        # Each result and each given tensor has a place among a plan's `layouts`.
        self.results = [(leading.place(each), each.stored.dtype) for each in (*outputs, *extras)]
        buffers = list(zip(given, (*inputs, *outputs), strict=False))
        self.given = [at and (leading.place(buffer), at) for at, buffer in buffers]
        self.varying = [
            (slot, leading.place(each)) for slot, (at, each) in enumerate(buffers) if at and leading.varies(each)
        ]
        self.sizers: list[Sizer] = []
        self.backward_families: list[tuple[Needs, Family, Places]] = []

    def _choose_gradient(self, needs: tuple[bool, ...], may_save_results: bool) -> None:
        """A checkpoint must save the same when it recomputes. So the family ends where another choice is smaller."""
        sizes = self.leading.sizes
        self.gradient = Plan(self, sizes).smallest_gradient(needs, may_save_results)
        if not sizes:
            return

        def agrees(length: int) -> bool:
            plan = Plan(self, (*[1] * len(sizes[1:]), length))
            return plan.smallest_gradient(needs, may_save_results) is self.gradient

        own, every = math.prod(sizes), range(_LONGEST)
        first = 2 if agrees(2) else bisect_left(every, True, 2, own, key=agrees)
        end = _LONGEST if agrees(_LONGEST) else bisect_left(every, True, own, key=lambda length: not agrees(length))
        self.lengths = range(first, end)

    def plan_for(self, sizes: Shape, tensors: Sequence[Geometry | None]) -> "Plan | None":
        """None, unless these are the tensors of the family's call with these leading sizes."""
        if len(sizes) != self.leading.rank or math.prod(sizes) not in self.lengths:
            return None
        plan = Plan(self, sizes)
        expected = [each and (each[1][0], *plan.layouts[each[0]], *each[1][3:]) for each in self.given]
        return plan if expected == list(tensors) else None


class Plan:
    """Runs a family's code at certain sizes. A backward pass is a plan too, and so can be differentiated in turn."""

    def __init__(self, family: Family, sizes: Shape) -> None:
        self.family, self.sizes, self.gradient, self.is_derived = family, sizes, family.gradient, family.is_derived
        self.layouts = family.leading.layouts(sizes)
        self._backward_plans: dict[Any, tuple[Plan | None, Places]] = {}

    @property
    def code(self) -> Code:
        return self.family.code

    @cached_property
    def site(self) -> Site:
        device, backend, (shape, order) = self.family.site
        return Site(device, backend, Domain((*self.sizes, *shape[len(self.sizes) :]), order))

    @cached_property
    def inputs(self) -> list[Buffer]:
        return [self.family.leading.resized(each, self.sizes) for each in self.family.inputs]

    @cached_property
    def outputs(self) -> list[Buffer]:
        return [self.family.leading.resized(each, self.sizes) for each in self.family.outputs]

    @cached_property
    def shapes(self) -> list[Shape]:
        return [each.shape for each in self.inputs]

    @cached_property
    def forward(self) -> Runner:
        """Gives the results, then the gradient's extras."""
        family, layouts = self.family, self.layouts
        count, device = math.prod(self.sizes) * family.leading.rest, family.site.device
        for sizer in family.sizers:
            if launcher := sizer(count):
                break
        else:
            task = self._task()
            if not count:
                outputs = task.outputs
                return lambda _, __, *given: [
                    *given,
                    *(each.allocate(device).zero_() for each in outputs[len(given) :]),
                ]
            if not (found := _on_triton(task) if family.site.backend == "triton" else None):
                return eager.prepare(task)
            remember(family.sizers, found)
            launcher = found(count)
            assert launcher
        allocators = []
        for place, dtype in family.results:
            shape, strides = layouts[place]
            allocators.append(partial(torch.empty_strided, shape, strides, dtype=dtype, device=device))
        return partial(launcher, allocators)

    def _task(self) -> Task:
        (device, _, domain), gradient = self.site, self.gradient
        code = (gradient.forward if gradient else self.code).unmarked
        outputs = [*self.outputs, *(self.extras(gradient) if gradient else ())]
        inputs = {slot: self.inputs[slot] for slot in code.slots}
        return Task(code, device, domain.shape, domain.order, inputs, outputs, self.shapes)

    def extras(self, gradient: Gradient) -> list[Buffer]:
        shape, order = self.site.domain
        return [Buffer(dtype, shape, dense(shape, order), packed=gradient.has_bits) for dtype in gradient.extra_dtypes]

    def backward_slots(self, gradient: Gradient) -> list[Buffer]:
        return [*self.inputs, *self.outputs, *self.outputs, *self.extras(gradient), *[ANCHOR] * gradient.has_bits]

    def saved_bytes(self, gradient: Gradient) -> int:
        slots = self.backward_slots(gradient)
        return sum(slots[slot].nbytes for slot in gradient.saved)

    def _is_lone_on_the_cpu(self) -> bool:
        """A patched model, whose code is exact, is there to save memory."""
        is_eager = self.site.backend == "eager" and self.site.device.type == "cpu"
        return is_eager and len(self.inputs) == len(self.outputs) == 1 and not self.code.is_exact

    def smallest_gradient(self, needs: tuple[bool, ...], may_save_results: bool) -> Gradient:
        code, dtypes = self.code, tuple(output.dtype for output in self.outputs)
        best = gradient_of(code, dtypes, needs, (), False, code.by_rows)
        if not code.by_rows and not self.is_derived:
            masked = min(best, gradient_of(code, dtypes, needs, (), True), key=self.saved_bytes)
            # On the CPU, bits take several passes. A lone activation keeps its input there, unless that is overwritten.
            best = best if may_save_results and self._is_lone_on_the_cpu() else masked
        # The caller may go on in place with the only result of an elementwise function.
        if may_save_results and best.saved and (code.by_rows or code.is_exact or len(dtypes) > 1):
            results = [
                i
                for i, each in enumerate(self.outputs)
                if best.differentiable[i] and each.shape and (code.by_rows or code.stores_exactly(i, each.dtype))
            ]
            choices = [*((i,) for i in results), tuple(results)]
            other = min(
                (gradient_of(code, dtypes, needs, each, False, code.by_rows) for each in choices), key=self.saved_bytes
            )
            best = other if self.saved_bytes(other) < _RESULT_GAINS * self.saved_bytes(best) else best
        return best

    def backward(self, needs: Needs, *tensors: Geometry | None) -> tuple["Plan | None", Places]:
        """For backward's tensors, by slot: what to run, and where each input's gradient is then found.

        Each gradient is an index into `[*tensors, *results]`. So one that only passes through, as a residual's does, is
        not copied, and two equal ones are written once.
        """
        found = self._backward_plans.get(key := (needs, tensors))
        if found is None:
            if len(self._backward_plans) > 16:
                self._backward_plans.clear()
            found = self._backward_plans[key] = self._backward(needs, tensors)
        return found

    def _backward(self, needs: Needs, tensors: Sequence[Geometry | None]) -> tuple["Plan | None", Places]:
        for own_needs, family, places in self.family.backward_families:
            if own_needs == needs and (plan := family.plan_for(self.sizes, tensors)):
                return plan, places
        gradient = self.gradient
        assert gradient is not None
        expected = zip(self.backward_slots(gradient), tensors, strict=True)
        inputs = [saved_buffer(buffer, self.site.device, at) for buffer, at in expected]
        present = tuple(at is not None for at in tensors[len(self.inputs) : gradient.first_output])
        code, slots = gradient.code(present, needs is None)
        places = [None] * len(self.inputs)
        written: dict[tuple[int, Buffer], int] = {}
        for result, slot in zip(code.results, slots, strict=True):
            output, source = (
                self.site.domain.gradient_of(self.inputs[slot], self.code.by_rows),
                _passed_through(code, result),
            )
            is_whole = math.prod(output.shape) == math.prod(self.site.domain.shape) * code.instructions[result].width
            if source is not None and is_whole and inputs[source][:2] == output[:2]:
                places[slot] = source
            else:
                places[slot] = len(tensors) + written.setdefault((result, output), len(written))
        if not written:
            return None, places
        code = Graph(code.instructions).extract([result for result, _ in written])
        outputs = [output for _, output in written]
        family = Family(
            code,
            self.site,
            tensors,
            inputs,
            outputs,
            needs,
            ranks=[len(self.sizes)],
            may_save_results=False,
            is_derived=True,
        )
        if family.leading.sizes == self.sizes:
            remember(self.family.backward_families, (needs, family, places))
        return Plan(family, family.leading.sizes), places


def plan_of(code: Code, site: Site, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> Plan:
    """For code that no program stands behind, and that needs no gradient."""
    return Plan(Family(code, site, (), inputs, outputs, None, ranks=(), may_save_results=False, is_derived=False), ())


def _on_triton(task: Task) -> Sizer | None:
    from .._backends.triton import pointwise, rows  # Triton is slow to import, and may not be installed

    return rows.prepare(task) if task.code.by_rows else pointwise.prepare(task)


def remember(recent: list[Any], latest: Any) -> None:
    """Puts it first, and forgets the oldest."""
    recent[:] = latest, *recent[: _RECENT - 1]


def _passed_through(code: Code, position: int) -> int | None:
    """The slot of the input that this value is, apart from being widened."""
    each = code.instructions[position]
    if each.op is convert:
        each = code.instructions[each.operands[0]]
    return each.detail if each.op is TENSOR else None
