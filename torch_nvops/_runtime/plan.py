"""Everything about a call that its code and its tensors' geometry decide, worked out once.

A `Family` holds what the calls that differ only in their leading sizes share: what to save for
backward, and the kernels. A `Plan` is one member of it, and knows the few integers that are left:

    silu(x + bias), x of shape (B, T, 1024)     one family
    B = 8, T = 512                              one plan; `plan.forward` allocates and launches
    its backward, for these strides             `plan.backward` gives a plan of another family
"""

import math
from bisect import bisect_left
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._backends.eager import pointwise as eager
from .._backends.task import Buffer, Launcher, Runner, Sizer, Task
from .._caching import Cache
from .._compat import quick_allocator
from .._ir.derivatives import Gradient
from .._ir.graph import Code, Graph
from .._ir.op import TENSOR
from .._ir.shapes import Shape
from .._ops.casts import convert
from .._ops.reductions import sum_over
from .layouts import Domain
from .leading import Leading
from .planning import Geometry, buffer_of, saved_buffer
from .readers import with_added_gradients
from .saving import Saving

Needs = tuple[bool, ...] | None  # marks the inputs that want a gradient
# Where each input's gradient is found: an index into `[*backward's tensors, *its results]`.
Places = list[int | None]
_LONGEST = 2**48  # no product of leading sizes reaches this
_RECENT = 16

Item = TypeVar("Item")


class Site(NamedTuple):
    """What a call shares with all of its derivatives."""

    device: torch.device
    backend: str
    domain: Domain


class _Given(NamedTuple):
    """A tensor of the call that a family was made from."""

    place: int  # among a plan's `layouts`
    geometry: Geometry


class _BackwardFamily(NamedTuple):
    needs: Needs
    added_to: tuple[int, ...]
    family: "Family"
    places: Places


class Family:
    """It is made from one call, whose tensors are `given`: the inputs by slot, then perhaps `out`.

    `ranks` are the numbers of leading dimensions to try.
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
        self.code = code
        self.site = site
        self.inputs = inputs
        self.outputs = outputs
        self.is_derived = is_derived
        self.leading = leading = Leading(code, site.domain, inputs, outputs, ranks)
        self.lengths = range(2, _LONGEST) if leading.rank else range(1, 2)  # the products of sizes that it serves
        self.gradient: Gradient | None = None
        if needs:
            self._choose_gradient(needs, may_save_results)

        extras: list[Buffer] = Plan(self, leading.sizes).extras(self.gradient) if self.gradient else []
        self.results = [(leading.place(each), each.stored.dtype) for each in (*outputs, *extras)]
        self.given: list[_Given | None] = []
        self.varying: list[tuple[int, int]] = []  # the slot and the place of each given tensor that changes its size
        for slot, (geometry, buffer) in enumerate(zip(given, (*inputs, *outputs), strict=False)):
            self.given.append(geometry and _Given(leading.place(buffer), geometry))
            if geometry and leading.varies(buffer):
                self.varying.append((slot, leading.place(buffer)))

        self.sizers: list[Sizer] = []
        self.backward_families: list[_BackwardFamily] = []

    def _choose_gradient(self, needs: tuple[bool, ...], may_save_results: bool) -> None:
        """A checkpoint must save the same when it recomputes. So the family ends where another choice is smaller."""
        sizes = self.leading.sizes
        self.gradient = Plan(self, sizes).saving.smallest_gradient(needs, may_save_results)
        if not sizes:
            return

        def agrees(length: int) -> bool:
            plan = Plan(self, (*[1] * len(sizes[1:]), length))
            return plan.saving.smallest_gradient(needs, may_save_results) is self.gradient

        own, every = math.prod(sizes), range(_LONGEST)
        first = 2 if agrees(2) else bisect_left(every, True, 2, own, key=agrees)
        end = _LONGEST if agrees(_LONGEST) else bisect_left(every, True, own, key=lambda length: not agrees(length))
        self.lengths = range(first, end)

    def plan_for(self, sizes: Shape, tensors: Sequence[Geometry | None]) -> "Plan | None":
        """None, unless these are the tensors of the family's call with these leading sizes."""
        if len(sizes) != self.leading.rank or math.prod(sizes) not in self.lengths:
            return None
        plan = Plan(self, sizes)
        expected: list[Geometry | None] = []
        for each in self.given:
            if each is None:
                expected.append(None)
            else:
                dtype, _, _, aligned, device = each.geometry
                shape, strides = plan.layouts[each.place]
                expected.append((dtype, shape, strides, aligned, device))
        return plan if expected == list(tensors) else None


class Plan:
    """Runs a family's code at certain sizes. A backward pass is a plan too, and so can be differentiated in turn."""

    def __init__(self, family: Family, sizes: Shape) -> None:
        self.family = family
        self.sizes = sizes
        self.gradient = family.gradient
        self.is_derived = family.is_derived
        self.layouts = family.leading.layouts(sizes)
        self.backward_repeats: list[Any] = []  # `repeated_backward` notes here the passes that have run
        self.reruns: dict[tuple[int, ...], Any] = {}  # and `recompute`, how to make its results again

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
    def saving(self) -> Saving:
        device, backend, domain = self.site
        is_on_the_cpu = backend == "eager" and device.type == "cpu"
        return Saving(self.code, domain, self.inputs, self.outputs, self.is_derived, is_on_the_cpu)

    def extras(self, gradient: Gradient) -> list[Buffer]:
        return self.saving.extras(gradient)

    def backward_slots(self, gradient: Gradient) -> list[Buffer]:
        return self.saving.backward_slots(gradient)

    # Forward

    @cached_property
    def forward(self) -> Runner:
        """Gives the results, then the gradient's extras."""
        family = self.family
        count = math.prod(self.sizes) * family.leading.rest
        launcher = self._launcher(count) if count and family.site.backend == "triton" else None
        if launcher is None:
            task = self._task()
            return eager.prepare(task) if count or self.code.is_staged else partial(_zeros, task)

        device = family.site.device
        allocators = [quick_allocator(*self.layouts[place], dtype, device) for place, dtype in family.results]
        return partial(launcher, allocators)

    def _launcher(self, count: int) -> Launcher | None:
        """On Triton, for a domain of so many elements. None, if no kernel can run the code."""
        for sizer in self.family.sizers:
            launcher = sizer(count)
            if launcher:
                return launcher

        from .._backends.triton import tasks  # Triton is slow to import, and may not be installed

        new_sizer = tasks.prepare(self._task(), self._larger_task)
        if new_sizer is None:
            return None
        remember(self.family.sizers, new_sizer)
        launcher = new_sizer(count)
        assert launcher
        return launcher

    def _task(self) -> Task:
        device, _, domain = self.site
        code = (self.gradient.forward if self.gradient else self.code).unmarked
        extras = self.extras(self.gradient) if self.gradient else []
        return Task(
            code,
            device,
            domain.shape,
            domain.order,
            inputs={slot: self.inputs[slot] for slot in code.slots},
            outputs=self.outputs + extras,
            input_shapes=self.shapes,
            extras=len(extras),
            is_derived=self.is_derived,
        )

    def _larger_task(self) -> Task | None:
        doubled = tuple(size if size == 1 else 2 * size for size in self.sizes)
        return Plan(self.family, doubled)._task() if doubled else None

    # Backward

    @cached_property
    def _backward_plans(self) -> Cache[Hashable, tuple["Plan | None", Places]]:
        return Cache(_RECENT)

    def backward(
        self, needs: Needs, *tensors: Geometry | None, added_to: tuple[int, ...] = ()
    ) -> tuple["Plan | None", Places]:
        """For backward's tensors, by slot: what to run, and where each input's gradient is then found.

        A gradient that only passes through, as a residual's does, is not copied, and two equal ones are written once.
        The last tensors may be further gradients of the results, whose numbers are `added_to`.
        """
        key = needs, added_to, tensors
        return self._backward_plans.get(key) or self._backward_plans.put(key, self._backward(*key))

    def _backward(
        self, needs: Needs, added_to: tuple[int, ...], tensors: Sequence[Geometry | None]
    ) -> tuple["Plan | None", Places]:
        for known in self.family.backward_families:
            is_alike = known.needs == needs and known.added_to == added_to
            plan = known.family.plan_for(self.sizes, tensors) if is_alike else None
            if plan:
                return plan, known.places

        gradient = self.gradient
        assert gradient is not None
        own_slots = self.backward_slots(gradient)
        expected = zip(own_slots, tensors, strict=False)
        inputs = [saved_buffer(buffer, self.site.device, geometry) for buffer, geometry in expected]
        inputs += [buffer_of(geometry) for geometry in tensors[len(own_slots) :] if geometry]

        incoming = range(len(self.inputs), gradient.first_output)
        terms = {slot: [slot] if tensors[slot] else [] for slot in incoming}
        for slot, result in enumerate(added_to, len(own_slots)):
            terms[incoming[result]].append(slot)
        code, slots = gradient.code(tuple(map(bool, terms.values())), is_final=needs is None)
        if added_to:
            typed = {slot: [(term, inputs[term].dtype) for term in own] for slot, own in terms.items() if own}
            code = with_added_gradients(code, typed)
        code, outputs, places = self._gradients_to_write(code, slots, inputs)
        if not outputs:
            return None, places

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
        # A size that equals a leading one by chance can make backward take a fixed tensor for one that grows.
        grows_forward = [*map(self.family.leading.varies, self.family.inputs)]
        grows_alike = grows_forward == [*map(family.leading.varies, self.inputs)]
        if family.leading.sizes == self.sizes and grows_alike:
            remember(self.family.backward_families, _BackwardFamily(needs, added_to, family, places))
        return Plan(family, family.leading.sizes), places

    def _gradients_to_write(
        self, code: Code, slots: Sequence[int], inputs: Sequence[Buffer]
    ) -> tuple[Code, list[Buffer], Places]:
        """Of backward's code, whose results are the gradients for these slots, and whose tensors are `inputs`."""
        places: Places = [None] * len(self.inputs)
        shapes = [each.shape for each in inputs]
        results: list[int] = []
        numbers: dict[tuple[int, Buffer], int] = {}  # of the results, by what they hold and how
        for result, slot in zip(code.results, slots, strict=True):
            output = self.site.domain.gradient_of(self.inputs[slot], self.code.by_rows or self.code.is_staged)
            value = _before_idle_sums(code, result, shapes)
            terms = math.prod(self.site.domain.shape) * code.instructions[result].width
            is_summed = not code.is_staged and math.prod(output.shape) != terms
            source = None if is_summed else _passed_through(code, value)
            if source is not None and (inputs[source].dtype, inputs[source].shape) == (output.dtype, output.shape):
                places[slot] = source
                continue
            if (value, output) not in numbers:
                numbers[value, output] = len(results)
                results.append(result)
            places[slot] = len(inputs) + numbers[value, output]
        return Graph(code.instructions).extract(results), [output for _, output in numbers], places


def plan_of(code: Code, site: Site, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> Plan:
    """For code that no program stands behind, and that needs no gradient."""
    return Plan(Family(code, site, (), inputs, outputs, None, ranks=(), may_save_results=False, is_derived=False), ())


def remember(recent: list[Item], latest: Item) -> None:
    """Puts it first, and forgets the oldest."""
    recent[:] = latest, *recent[: _RECENT - 1]


def _zeros(task: Task, tensors: object, numbers: object, *given: Tensor) -> list[Tensor]:
    """The results of an empty domain. They are empty too, or sums of nothing."""
    return [*given, *(each.allocate(task.device).zero_() for each in task.outputs[len(given) :])]


def _before_idle_sums(code: Code, position: int, shapes: Sequence[Shape]) -> int:
    """The value that this one is, apart from sums that have only one term at these sizes."""
    while code.instructions[position].op is sum_over and code.instructions[position].detail.count(shapes) == 1:
        (position,) = code.instructions[position].operands
    return position


def _passed_through(code: Code, position: int) -> int | None:
    """The slot of the input that this value is, apart from being widened."""
    each = code.instructions[position]
    if each.op is convert:
        each = code.instructions[each.operands[0]]
    return each.detail if each.op is TENSOR else None
