"""A backward pass, and what forward must save for it.

Backward computes again whatever it needs of forward, so it could always start from the inputs. A
`Gradient` may read other things back instead, where that keeps less or spares a pass:

    a result      softmax needs only its own result
    bits          relu needs only whether x > 0, which is one bit an element
    winners       maxout needs only which piece won, which is one byte a result
    statistics    a norm's sums are a few numbers a row, and each would cost a round of reductions

Bits, winners and statistics are forward's *extras*. Backward finds its tensors in these slots:

    forward's inputs | a gradient for each result | forward's results | forward's extras
"""

from collections.abc import Iterable
from functools import lru_cache

import torch

from .._caching import cached_method
from .differentiation import gradients_in, varying_positions
from .factoring import Factoring, sum_of_terms
from .graph import Code, Graph, Instruction, Node, depends_on, picker, reachable
from .op import BITS, OPS, TENSOR, Kind, Op

_NARROW = 512  # a row this short is reduced again for less than saving its statistic would cost
_WIDE = 8192  # a longer row would be read from memory again for each statistic that is not saved

ReadBack = dict[int, Instruction]  # by position: how backward reads a value that forward saved


class Gradient:
    """For the inputs marked in `needs`. `dtypes` are those in which the results are stored."""

    def __init__(
        self,
        forward: Code,
        dtypes: tuple[torch.dtype, ...],
        needs: tuple[bool, ...],
        saved_results: tuple[int, ...] = (),
        with_bits: bool = False,
        with_statistics: bool = False,
        with_winners: bool = False,
    ) -> None:
        self.dtypes = dtypes
        self.needs = needs
        self.first_output = len(needs) + len(dtypes)  # the slot of forward's first result
        self._forward = forward
        self._varying = varying_positions(forward, needs)
        self.differentiable = tuple(result in self._varying for result in forward.results)
        self._codes: dict[tuple[object, ...], tuple[Code, list[int]]] = {}
        self.reads_saved = cached_method(self._reads_saved)
        self.leaves_some_unused = cached_method(self._leaves_some_unused)

        self._graph = Graph(forward.instructions)
        gradients = list(self._derive(self._graph, self.differentiable).values())
        self._read_back = {forward.results[i]: self._stored_result(i) for i in saved_results}
        bits = self._conditions(gradients) if with_bits else []
        self.has_bits = bool(bits)
        winners = self._winners(gradients) if with_winners and not bits else []
        # Bits exclude winners and statistics, so each list may start at the first extra slot.
        self._read_back |= self._as_extras(BITS, bits) | self._as_extras(TENSOR, winners)

        # Forward's statistics would not fit a result that was rounded afterwards: exp(x − max) could overflow.
        is_rounded = not all(forward.stores_exactly(i, dtypes[i]) for i in saved_results)
        self._may_save_statistics = with_statistics and not bits and not is_rounded
        statistics = self._statistics(self._factored(self._graph, gradients)) if self._may_save_statistics else []
        self._read_back_with_statistics = self._as_extras(TENSOR, winners + statistics) | self._read_back

        extras = bits + winners + statistics
        self.extra_dtypes = [self._graph.instructions[extra].dtype for extra in extras]
        self.extras = self._graph.extract(extras)
        self.forward = self._graph.extract([*forward.results, *extras], is_exact=forward.is_exact)
        self.slot_count = self.first_output + len(dtypes) + len(extras)

        read = _reading_back(self._graph, gradients, self._read_back).slots
        inputs = [slot for slot in read if slot < len(needs)]
        results = [i for i in saved_results if self.first_output + i in read]
        outputs = [*results, *range(len(dtypes), len(dtypes) + len(extras))]  # the extras follow the results
        self.saves_results = bool(results)
        self.saved = [*inputs, *(self.first_output + i for i in outputs)]  # by backward's slots
        self.pick_inputs = picker(inputs)
        self.pick_outputs = picker(outputs)

    def code(self, present: tuple[bool, ...], is_final: bool) -> tuple[Code, list[int]]:
        """The code for the results that were given a gradient, and the input that each of its results belongs to.

        Code that is not final will be differentiated again. It computes its statistics anew, since saved ones have no
        history.
        """
        if (present, is_final) not in self._codes:
            graph = Graph(self._graph.instructions)
            gradients = self._derive(graph, present)
            results = list(gradients.values())
            if is_final and self._may_save_statistics:
                results = self._factored(graph, results)
            code = _reading_back(graph, results, self._read_back_with_statistics if is_final else self._read_back)
            self._codes[present, is_final] = code, list(gradients)
        return self._codes[present, is_final]

    def _reads_saved(self, present: tuple[bool, ...]) -> bool:
        code, _ = self.code(present, False)
        return not set(self.saved).isdisjoint(code.slots)

    def _leaves_some_unused(self, present: tuple[bool, ...]) -> bool:
        """Whether a result that got no gradient lies on a branch of its own, which may get its own backward pass."""
        results = self._forward.results
        operands = [each.operands for each in self._forward.instructions]
        passed = reachable(operands, [result for result, given in zip(results, present, strict=True) if given])
        return any(result in self._varying and result not in passed for result in results)

    def _derive(self, graph: Graph, present: tuple[bool, ...]) -> dict[int, int]:
        """For the slot of each input that gets a gradient, the position of that gradient."""
        incoming = {
            i: graph.add(TENSOR, (), self.dtypes[i], len(self.needs) + i, width)
            for i, width in enumerate(self._forward.widths)
            if present[i] and self.differentiable[i]
        }
        return gradients_in(graph, self._forward, self._varying, incoming)

    def _is_incoming(self, instruction: Instruction) -> bool:
        return instruction.op is TENSOR and instruction.detail >= len(self.needs)

    def _factored(self, graph: Graph, gradients: list[int]) -> list[int]:
        """With each row's own gradient g taken out of backward's sums over wide rows: Σ g · u becomes g · Σ u.

        What is left depends only on forward's inputs. So forward can find it on its way, and save it as a statistic.
        """
        nodes: dict[int, Node] = {}
        late: set[int] = set()  # the values that depend on an incoming gradient
        factoring = Factoring(lambda node: node.position in late)
        row_sum = OPS["row_sum"]
        for position in reachable([each.operands for each in graph.instructions], gradients):
            each = graph.instructions[position]
            operands = [nodes[operand] for operand in each.operands]
            is_late = self._is_incoming(each) or any(operand.position in late for operand in operands)
            is_wide_sum = is_late and each.op is row_sum and operands[0].width > _WIDE
            terms = factoring.terms(operands[0]) if is_wide_sum else None
            nodes[position] = sum_of_terms(terms, operands[0], row_sum) if terms else graph.copy(each, operands)
            if is_late:
                late.add(nodes[position].position)
        return [nodes[position].position for position in gradients]

    def _stored_result(self, number: int) -> Instruction:
        result = Node(self._graph, self._forward.results[number])
        stored = self._graph.add(TENSOR, (), self.dtypes[number], self.first_output + number, result.width)
        return stored.to(result.dtype).instruction

    def _as_extras(self, op: Op, positions: list[int]) -> ReadBack:
        read_back = {}
        for slot, position in enumerate(positions, self.first_output + len(self.dtypes)):
            value = self._graph.instructions[position]
            read_back[position] = Instruction(op, (), value.dtype, slot, value.width)
        return read_back

    def _needed(self, gradients: list[int], offered: Iterable[int]) -> list[int]:
        """Those of the offered values that backward would read, if it could read them all."""
        offered = set(offered) - self._read_back.keys()
        operands = [
            () if position in offered or position in self._read_back else each.operands
            for position, each in enumerate(self._graph.instructions)
        ]
        return [position for position in reachable(operands, gradients) if position in offered]

    def _conditions(self, gradients: list[int]) -> list[int]:
        """The comparisons that backward needs. Saving them as bits can replace saving the inputs."""
        instructions = self._graph.instructions
        of_inputs = depends_on(instructions, lambda each: each.op is TENSOR and each.detail < len(self.needs))
        return self._needed(gradients, (position for position in of_inputs if _is_condition(instructions[position])))

    def _winners(self, gradients: list[int]) -> list[int]:
        instructions = self._graph.instructions
        return self._needed(gradients, (p for p, each in enumerate(instructions) if each.op.is_worth_saving))

    def _statistics(self, gradients: list[int]) -> list[int]:
        """The reductions of forward that backward needs. Saving them spares it a pass for each."""
        instructions = self._graph.instructions
        compared = _unsafe_to_save(instructions)
        of_incoming = depends_on(instructions, self._is_incoming)
        staged, wide, medium = [], [], []
        for position, (op, operands, *_) in enumerate(instructions):
            if position in compared or position in of_incoming:
                continue
            is_forwards = position < len(self._forward.instructions)
            if op.kind is Kind.REDUCTION and instructions[operands[0]].width > _WIDE:
                wide.append(position)
            elif is_forwards and op.kind is Kind.REDUCTION and instructions[operands[0]].width > _NARROW:
                medium.append(position)
            elif is_forwards and op.kind is Kind.STAGED and op is not OPS["repeat_over"]:
                staged.append(position)
        needed = self._needed(gradients, staged + wide + medium)
        # Of rows that a kernel holds whole, only the first and the last are saved: two, as for torch's layer norm.
        left_out = [position for position in needed if position in medium][1:-1]
        return [position for position in needed if position not in left_out]


gradient_of = lru_cache(maxsize=2048)(Gradient)


def _is_condition(instruction: Instruction) -> bool:
    return instruction.dtype == torch.bool and bool(instruction.operands)


def _unsafe_to_save(instructions: list[Instruction]) -> set[int]:
    """The reductions that elements are compared with, and all that depends on them.

    A maximum is found by equality, which a value from another back end or kernel may miss by a rounding.
    """
    conditions = [each for each in instructions if _is_condition(each)]
    compared_with_elements = [operand for each in conditions if each.width != 1 for operand in each.operands]
    per_row = reachable([each.operands if each.width == 1 else () for each in instructions], compared_with_elements)
    compared_in_pairs = [operand for each in conditions if len(each.operands) > 1 for operand in each.operands]
    upstream = reachable([each.operands for each in instructions], compared_in_pairs)
    found = {position for position in per_row if instructions[position].op.kind is Kind.REDUCTION}
    found |= {position for position in upstream if instructions[position].op is OPS["max_over"]}
    compared = {instructions[position] for position in found}
    return depends_on(instructions, compared.__contains__)


def _reading_back(graph: Graph, results: list[int], read_back: ReadBack) -> Code:
    """A result is read back through a conversion from a later position, so the code is listed afresh."""
    listed = Graph()
    nodes: dict[int, Node] = {}

    def node_at(position: int) -> Node:
        if position not in nodes:
            each = read_back.get(position, graph.instructions[position])
            nodes[position] = listed.copy(each, [node_at(operand) for operand in each.operands])
        return nodes[position]

    for position in reachable([each.operands for each in graph.instructions], results):
        node_at(position)  # in order, so that the recursion stays shallow
    return listed.extract([nodes[result].position for result in results])
