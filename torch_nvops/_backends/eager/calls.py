"""Code as a flat list of calls on registers. A value that is done with leaves its memory to the next of its shape.

`exp(x * 2) + x` has the registers [x, result, 2, temporary], and these calls:

    temporary = torch.mul(x, 2, out=temporary)
    temporary = torch.exp(temporary, out=temporary)
    result = torch.add(temporary, x, out=result)

A temporary starts as None, so its first call allocates it. When the calls run again on the next block, it is reused.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._ir.graph import Code, Graph, Instruction, picker
from ..._ir.op import Kind
from ..._ir.shapes import Shape, broadcast
from .evaluation import by_formulas
from .kernels import Kernel, every_value
from .rewriting import is_constant, is_input, nodes_of

_CPU = torch.device("cpu")

Registers = list[Any]  # tensors, Python numbers, the steps' details, and None for a temporary that is not made yet


class KernelCall(NamedTuple):
    function: Callable[..., Tensor]
    pick_operands: Callable[[Registers], Sequence[Any]]
    result: int  # the register that gives the function its `out`, and takes what it returns


class Parts(NamedTuple):
    """The positions of a code's instructions, by their role."""

    inputs: list[int]
    constants: list[int]  # made from numbers alone, and read by a step or returned
    steps: list[int]
    last_reader: dict[int, int]
    prologue: Code  # it computes the constants


@lru_cache(maxsize=2048)
def parts_of(code: Code) -> Parts:
    from_numbers = {node.position for node in nodes_of(code) if is_constant(node)}
    inputs = [position for position, each in enumerate(code.instructions) if is_input(each)]
    steps = sorted(set(range(len(code.instructions))).difference(from_numbers, inputs))
    last_reader = {operand: position for position in steps for operand in code.instructions[position].operands}
    constants = sorted(from_numbers & {*last_reader, *code.results})
    return Parts(inputs, constants, steps, last_reader, Graph(code.instructions).extract(constants))


class _Numbers(tuple[float, ...]):
    """As a key. Python's equality would mix up 0.0 with -0.0, and find no NaN."""

    def __hash__(self) -> int:
        return hash(repr(self))

    def __eq__(self, other: object) -> bool:
        return repr(self) == repr(other)


def _constants(prologue: Code, numbers: Sequence[float]) -> list[Tensor]:
    return by_formulas(prologue, (), numbers, (), _CPU)


_recent_constants = lru_cache(maxsize=1024)(_constants)
_recent_tables = lru_cache(maxsize=32)(_constants)  # fewer, since a table has 65,536 elements


def _copy(value: Tensor, out: Tensor) -> Tensor:
    return out.copy_(value)


def _accumulate(value: Tensor, whole: Tensor, out: Tensor) -> Tensor:
    """`whole` has the shape of the terms, unless they are rows: those are as wide as `out`."""
    terms = value.expand(broadcast([whole.shape, out.shape]))
    return out.add_(terms.sum_to_size(out.shape))


def _shapes_of(code: Code, input_shapes: Sequence[Shape]) -> dict[int, Shape]:
    """By position."""
    parts = parts_of(code)
    shapes = dict(zip(parts.inputs, input_shapes, strict=True))
    for position in parts.constants:
        width = code.instructions[position].width
        shapes[position] = () if width == 1 else (width,)
    for position in parts.steps:
        step = code.instructions[position]
        operand_shapes = [shapes[operand] for operand in step.operands]
        if step.op.shape:
            shapes[position] = tuple(step.op.shape([each or (1,) for each in operand_shapes], step.detail))
        else:
            shapes[position] = broadcast(operand_shapes)
    return shapes


def _kernel_of(step: Instruction) -> Kernel:
    assert isinstance(step.op, Kernel)
    return step.op


class _Allocation:
    """Gives each value a register, in the order of the steps."""

    def __init__(self, code: Code, shapes: Mapping[int, Shape], given: int) -> None:
        self._code = code
        self._shapes = shapes
        parts = parts_of(code)
        self._last_reader = parts.last_reader
        self._first_added = given + len(parts.constants)
        self._spare: dict[tuple[Shape, torch.dtype], list[int]] = defaultdict(list)
        self._temporaries: set[int] = set()  # the values whose registers become spare after their last reader

        self.added: Registers = []  # what the registers after the constants start with
        self.register_of = {position: register for register, position in enumerate(parts.inputs)}
        self.register_of |= {position: register for register, position in enumerate(parts.constants, given)}

    def add_register(self, content: object = None) -> int:
        self.added.append(content)
        return self._first_added + len(self.added) - 1

    def _spare_like(self, position: int) -> list[int]:
        return self._spare[self._shapes[position], self._code.instructions[position].dtype]

    def assign(self, position: int, target: int | None) -> None:
        """`target` is the register of a result that this step may write straight away."""
        step = self._code.instructions[position]
        kernel = _kernel_of(step)
        is_view = kernel.kind is Kind.VIEW and not kernel.fills_out
        if is_view:  # it shares their memory
            self._temporaries.difference_update(step.operands)

        # In reverse, so that the first operand's register is the first to be taken.
        for operand in reversed(step.operands):
            if operand in self._temporaries and self._last_reader[operand] == position:
                self._temporaries.remove(operand)
                self._spare_like(operand).append(self.register_of[operand])

        if kernel.fills_out and target is not None:
            self.register_of[position] = target
        elif is_view:
            self.register_of[position] = self.add_register()
        else:
            spare = self._spare_like(position)
            self.register_of[position] = spare.pop() if spare else self.add_register()
            if position not in self._code.results:
                self._temporaries.add(position)


class Calls:
    """The calls that compute some code into its targets.

    The caller gives the first registers: the inputs, the targets, and a tensor of the domain's shape if any target is
    summed. The shapes may be those of whole tensors that are then run in blocks.
    """

    def __init__(
        self,
        code: Code,
        input_shapes: Sequence[Shape],
        target_shapes: Sequence[Shape],
        summed: Sequence[bool],
        may_overlap: bool,  # whether a target may share memory with an input
    ) -> None:
        parts = parts_of(code)
        shapes = _shapes_of(code, input_shapes)
        targets = range(len(input_shapes), len(input_shapes) + len(target_shapes))
        domain = targets.stop
        allocation = _Allocation(code, shapes, given=domain + any(summed))
        register_of = allocation.register_of

        # A step writes its target itself, unless a later step might still read the memory that it would overwrite.
        target_of: dict[int, int] = {}
        if not may_overlap or len(targets) == 1:
            for result, target, shape, is_summed in zip(code.results, targets, target_shapes, summed, strict=True):
                if not is_summed and shapes[result] == shape:
                    target_of[result] = target

        self.calls: list[KernelCall] = []
        for position in parts.steps:
            step = code.instructions[position]
            allocation.assign(position, target_of.get(position))
            operands = [register_of[operand] for operand in step.operands]
            if step.detail is not None:
                operands.append(allocation.add_register(step.detail))
            assert step.op.formula
            self.calls.append(KernelCall(step.op.formula, picker(operands), register_of[position]))

        for result, target, is_summed in zip(code.results, targets, summed, strict=True):
            if is_summed:
                self.calls.append(KernelCall(_accumulate, picker([register_of[result], domain]), target))
            elif register_of[result] != target:
                self.calls.append(KernelCall(_copy, picker([register_of[result]]), target))

        has_tables = any(each.op is every_value for each in parts.prologue.instructions)
        self._constants = _recent_tables if has_tables else _recent_constants
        self._prologue = parts.prologue
        self._added = allocation.added
        self._latest: tuple[str, Registers] = "", []  # one attribute, so that threads see a pair that matches

    def registers(self, numbers: Sequence[float]) -> Registers:
        """Those that follow the given ones, as they are before the first call."""
        latest_key, registers = self._latest
        key = repr(numbers)
        if key != latest_key:
            registers = [*self._constants(self._prologue, _Numbers(numbers)), *self._added]
            self._latest = key, registers
        return registers

    def run(self, registers: Registers) -> None:
        for function, pick_operands, result in self.calls:
            registers[result] = function(*pick_operands(registers), out=registers[result])
