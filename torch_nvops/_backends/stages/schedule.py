"""Shares the values that must be written among as few stages as it can, and makes a task of each.

Values share a stage if they have one domain, and neither waits for the other. Each is put off for as
long as it can be. So a weight's gradient, which nothing waits for, joins the last pass over the input
and costs none of its own.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from graphlib import TopologicalSorter
from typing import NamedTuple

from ..._ir.frames import Frame
from ..._ir.graph import Code, Graph, Instruction, Node, reachable
from ..._ir.op import TENSOR
from ..._ir.shapes import Shape, dense, memory_order, result_strides
from ..._ops.reductions import sum_over
from ..task import Buffer, Task
from .operations import IN_A_KERNEL, PER_CHUNK, WRITTEN, ends_a_stage, is_fold
from .sizes import Sized
from .wide_rows import Chunking


class Stage(NamedTuple):
    task: Task
    writes: list[int]  # the slot of each output
    is_finish: bool  # it reads folds, and has their shape
    in_chunks: bool  # its reductions are of each chunk of a row


class Split(NamedTuple):
    """The stages share one list of slots: the task's inputs, its outputs, and then the scratch tensors."""

    stages: list[Stage]  # in the order in which they run
    buffers: dict[int, Buffer]  # by slot, as the stages see them
    scratch: range  # the slots
    counts: list[int]  # they come before the call's numbers


class _Walk(Enum):
    ELEMENTS = auto()
    ROWS = auto()
    FINISH = auto()


class _Place(NamedTuple):
    """What the values of one stage have in common."""

    walk: _Walk
    domain: Shape
    chunks: int = 0  # of a wide row


@dataclass(eq=False)
class _Job:
    """A stage in the making."""

    place: _Place
    ends: list[int] = field(default_factory=list)  # the positions of the instructions that end it
    waits_for: set["_Job"] = field(default_factory=set)

    def comes_after(self, others: set["_Job"]) -> bool:
        return self in others or any(each.comes_after(others) for each in self.waits_for)


class _Scheduler:
    def __init__(self, sized: Sized, chunking: Chunking | None) -> None:
        self.sized = sized
        self.chunking = chunking
        self.instructions = sized.code.instructions
        self.ends = [position for position, each in enumerate(self.instructions) if ends_a_stage(each.op)]
        within = [() if ends_a_stage(each.op) else each.operands for each in self.instructions]
        # For each end, the instructions that its stage needs for it. Other ends among them are read from memory.
        self.needed = {end: set(reachable(within, self.instructions[end].operands)) for end in self.ends}

    def awaited(self, end: int) -> set[int]:
        return self.needed[end].intersection(self.ends)

    def place_of(self, end: int) -> _Place:
        op, (operand,), _, detail, _ = self.instructions[end]
        width = self.instructions[operand].width
        if is_fold(op):
            frame = detail.source
        elif op is WRITTEN:
            frame = Frame.of_input(detail, width)
        else:
            frame = self.sized.code.frames[operand]

        if any(is_fold(self.instructions[each].op) for each in self.awaited(end)):
            return _Place(_Walk.FINISH, self.sized.shape(frame))
        domain = self.sized.domain(frame)
        if not self.sized.code.by_rows or domain[-1] != 1 or (is_fold(op) and op is not sum_over):
            return _Place(_Walk.ELEMENTS, self.sized.shape(frame))
        if op is PER_CHUNK:
            return _Place(_Walk.ROWS, domain, self.instructions[end].width)
        return _Place(_Walk.ROWS, domain, self.chunking.chunks_of(width) if self.chunking else 0)

    def _shared_bytes(self, end: int, job: _Job) -> int:
        """Of the inputs that the job reads anyway."""
        shared = self.needed[end] & set().union(*(self.needed[each] for each in job.ends))
        reads = [self.instructions[position] for position in shared]
        return sum(self.sized.inputs[each.detail].nbytes for each in reads if each.op is TENSOR)

    def jobs(self) -> list[_Job]:
        """In an order in which they can run."""
        depth: dict[int, int] = {}  # how many stages must come before
        for end in self.ends:
            depth[end] = max((depth[each] + 1 for each in self.awaited(end)), default=0)

        jobs: list[_Job] = []
        readers: dict[int, set[_Job]] = {end: set() for end in self.ends}
        # From the last, so that each value's readers have their jobs. A result can go wherever others had to.
        for end in sorted(self.ends, key=lambda end: (-depth[end], self.instructions[end].op is WRITTEN)):
            place = self.place_of(end)
            fitting = [job for job in jobs if job.place == place and not job.comes_after(readers[end])]
            job = max(fitting, key=lambda job: self._shared_bytes(end, job), default=None)
            if job is None:
                job = _Job(place)
                jobs.append(job)
            job.ends.append(end)
            for reader in readers[end]:
                reader.waits_for.add(job)
            for each in self.awaited(end):
                readers[each].add(job)
        # Sets have no order, so the graph is listed by the jobs' numbers: equal tasks must give equal stages.
        graph = {i: sorted(map(jobs.index, job.waits_for)) for i, job in enumerate(jobs)}
        return [jobs[i] for i in TopologicalSorter(graph).static_order()]


class _TaskMaker:
    def __init__(self, task: Task, scheduler: _Scheduler) -> None:
        self.task = task
        self.scheduler = scheduler
        self.sized = scheduler.sized
        self.instructions = scheduler.instructions
        self.buffers = self.sized.inputs | self.sized.outputs
        self.slots: dict[int, int] = {}  # of each end
        self.next_slot = len(self.sized.shapes)
        self._orders: dict[Shape, list[int]] = {}

    def _code(self, job: _Job) -> Code:
        graph = Graph()
        nodes: dict[int, Node] = {}
        for position in sorted(set().union(*(self.scheduler.needed[end] for end in job.ends))):
            each = self.instructions[position]
            if ends_a_stage(each.op):
                each = Instruction(TENSOR, (), each.dtype, self.slots[position], each.width)
            each = each._replace(op=IN_A_KERNEL.get(each.op, each.op))
            if job.place.walk is not _Walk.ROWS:
                each = each._replace(width=1)
            nodes[position] = graph.copy(each, [nodes[operand] for operand in each.operands])
        results = [nodes[self.instructions[end].operands[0]].position for end in job.ends]
        return graph.extract(results, is_exact=self.sized.code.is_exact)

    def _order(self, job: _Job, inputs: Iterable[Buffer]) -> list[int]:
        """Of the domain's dimensions, innermost first. It follows the results if there are any, else the inputs."""
        domain = job.place.domain
        if job.place.walk is _Walk.FINISH:
            return self._orders[domain]
        ends = [self.instructions[end] for end in job.ends]
        results = [self.buffers[each.detail] for each in ends if each.op is WRITTEN]
        layouts = []
        for buffer in results or sorted(inputs, key=lambda each: -each.nbytes):
            is_row = job.place.walk is _Walk.ROWS and buffer.shape
            layouts.append(((*buffer.shape[:-1], 1) if is_row else buffer.shape, buffer.strides))
        order = memory_order(result_strides(domain, layouts) if layouts else dense(domain))
        if job.place.walk is _Walk.ROWS:
            order.sort(key=lambda dim: dim != len(domain) - 1)
        return order

    def _scratch(self, end: int, order: list[int]) -> int:
        each = self.instructions[end]
        shape = self.sized.shape(self.sized.code.frames[end])
        if is_fold(each.op):
            order = self._orders.setdefault(shape, order)  # one finish may read the folds of several passes
        slot = self.next_slot
        self.next_slot += 1
        is_scalar = math.prod(shape) == 1
        self.buffers[slot] = Buffer(each.dtype, (), ()) if is_scalar else Buffer(each.dtype, shape, dense(shape, order))
        return slot

    def stage(self, job: _Job) -> Stage:
        job.ends.sort()
        code = self._code(job)
        inputs = {slot: self.buffers[slot] for slot in code.slots}
        order = self._order(job, inputs.values())
        ends = [self.instructions[end] for end in job.ends]
        for end, each in zip(job.ends, ends, strict=True):
            self.slots[end] = each.detail if each.op is WRITTEN else self._scratch(end, order)
        writes = [self.slots[end] for end in job.ends]
        task = replace(
            self.task,
            code=code,
            shape=job.place.domain,
            order=order,
            inputs=inputs,
            outputs=[self.buffers[slot] for slot in writes],
            input_shapes=self.sized.shapes,
            folds={i: each.op for i, each in enumerate(ends) if is_fold(each.op)},
        )
        return Stage(task, writes, job.place.walk is _Walk.FINISH, any(each.op is PER_CHUNK for each in ends))


def scheduled(task: Task, sized: Sized, chunking: Chunking | None) -> Split:
    scheduler = _Scheduler(sized, chunking)
    maker = _TaskMaker(task, scheduler)
    stages = [maker.stage(job) for job in scheduler.jobs()]
    return Split(stages, maker.buffers, range(len(sized.shapes), maker.next_slot), sized.counts)
