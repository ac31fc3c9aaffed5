"""Code as a flat list of calls on registers. A value that is done with leaves its memory to the next of its shape."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._ir.graph import Code, Graph, picker
from ..._ir.op import Kind
from ..._ir.shapes import Shape, broadcast
from .evaluation import by_formulas
from .kernels import Kernel, every_value
from .rewriting import is_constant, is_input, nodes_of

_CPU = torch.device("cpu")


class Call(NamedTuple):
    function: Callable[..., Any]
    operands: Callable[[Sequence[Any]], Sequence[Any]]  # picks them from the registers
    result: int  # the register that gives the function its `out`, and takes what it returns


class _Numbers(tuple[Any, ...]):
    """As a key. Python's equality would mix up 0.0 with -0.0, and find no NaN."""

    def __hash__(self) -> int:
        return hash(repr(self))

    def __eq__(self, other: object) -> bool:
        return repr(self) == repr(other)


def _constants(code: Code, numbers: Sequence[Any]) -> list[Any]:
    return by_formulas(code, (), numbers, (), _CPU)


_recent_constants, _recent_tables = lru_cache(maxsize=1024)(_constants), lru_cache(maxsize=32)(_constants)


class _Parts(NamedTuple):
    inputs: list[int]  # these are positions
    constants: list[int]
    steps: list[int]
    last_reader: dict[int, int]
    prologue: Code  # it computes the constants


@lru_cache(maxsize=2048)
def parts_of(code: Code) -> _Parts:
    constant = {node.position for node in nodes_of(code) if is_constant(node)}
    inputs = [position for position, each in enumerate(code.instructions) if is_input(each)]
    steps = sorted({*range(len(code.instructions))}.difference(constant, inputs))
    last = {operand: position for position in steps for operand in code.instructions[position].operands}
    constants = sorted(constant & {*last, *code.results})
    return _Parts(inputs, constants, steps, last, Graph(code.instructions).extract(constants))


def _copy(value: Tensor, out: Tensor) -> Tensor:
    return out.copy_(value)


def _accumulate(value: Tensor, whole: Tensor, out: Tensor) -> Tensor:
    """`whole` has the shape of the terms, unless they are rows: those are as wide as `out`."""
    return out.add_(value.expand(broadcast([whole.shape, out.shape])).sum_to_size(out.shape))


class Calls:
    """The registers hold the inputs, the targets, a tensor of the domain's shape if any is summed, and then the rest.

    The shapes may be those of whole tensors that are run in blocks. A target that may overlap an input is written last.
    """

    def __init__(
        self, code: Code, shapes: Sequence[Shape], targets: Sequence[Shape], summed: Sequence[bool], may_overlap: bool
    ) -> None:
        inputs, constants, steps, last_reader, self._prologue = parts_of(code)
        has_tables = any(each.op is every_value for each in self._prologue.instructions)
        self._constants = _recent_tables if has_tables else _recent_constants
        self.given = len(inputs) + len(targets) + any(summed)
        self._rest: list[Any] = []  # the steps' details, and None for each temporary
        self._latest: tuple[str, list[Any]] = "", []
        self.calls: list[Call] = []

        def new_register(content: Any = None) -> int:
            self._rest.append(content)
            return self.given + len(constants) + len(self._rest) - 1

        register = {position: i for i, position in enumerate(inputs)}
        register |= {position: self.given + i for i, position in enumerate(constants)}
        shape = dict(zip(inputs, shapes, strict=True))
        shape |= {p: () if (width := code.instructions[p].width) == 1 else (width,) for p in constants}
        direct = {} if may_overlap and len(targets) > 1 else {r: i for i, r in enumerate(code.results) if not summed[i]}
        free: dict[tuple[Shape, torch.dtype], list[int]] = defaultdict(list)
        reusable: set[int] = set()
        for position in steps:
            op, operands, dtype, detail, _ = code.instructions[position]
            assert isinstance(op, Kernel) and op.formula
            own = [shape[operand] for operand in operands]
            shape[position] = tuple(op.shape([each or (1,) for each in own], detail)) if op.shape else broadcast(own)
            is_view = op.kind is Kind.VIEW and not op.fills_out
            if is_view:  # it shares their memory
                reusable.difference_update(operands)
            for operand in reversed(operands):
                if operand in reusable and last_reader[operand] == position:
                    reusable.remove(operand)
                    free[shape[operand], code.instructions[operand].dtype].append(register[operand])
            if op.fills_out and position in direct and shape[position] == targets[direct[position]]:
                register[position] = len(inputs) + direct[position]
            elif is_view:
                register[position] = new_register()
            else:
                spare = free[shape[position], dtype]
                register[position] = spare.pop() if spare else new_register()
                reusable |= {position}.difference(code.results)
            picked = [register[operand] for operand in operands] + ([] if detail is None else [new_register(detail)])
            self.calls.append(Call(op.formula, picker(picked), register[position]))
        for target, (result, is_summed) in enumerate(zip(code.results, summed, strict=True), len(inputs)):
            if is_summed:
                self.calls.append(Call(_accumulate, picker([register[result], self.given - 1]), target))
            elif register[result] != target:
                self.calls.append(Call(_copy, picker([register[result]]), target))

    def registers(self, numbers: Sequence[Any]) -> list[Any]:
        """Those that follow the given ones, as they are before the first call."""
        key, registers = self._latest
        if key != (text := repr(numbers)):
            registers = [*self._constants(self._prologue, _Numbers(numbers)), *self._rest]
            self._latest = text, registers
        return registers

    def run(self, registers: list[Any]) -> None:
        for function, operands, result in self.calls:
            registers[result] = function(*operands(registers), out=registers[result])
