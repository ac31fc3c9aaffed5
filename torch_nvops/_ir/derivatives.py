"""Backward and forward-mode code, derived from code. It is ordinary code, and can be differentiated in turn.

A gradient is computed for every row, and summed over the rows that its input was broadcast to only when it is written.
"""

from collections.abc import Sequence
from functools import lru_cache

import torch

from .dtypes import computed_in
from .graph import Code, Graph, Instruction, Node, depends_on, picker, reachable
from .op import BITS, MARKED, OPS, TENSOR, Kind, Op

_NARROW = 512  # a row this short is reduced again for less than saving its statistic would cost


def _rule_of(graph: Graph, position: int) -> tuple[Op, list[Node], tuple[object, ...]]:
    """The operation whose derivative rules hold here, its operands, and its detail if it has one."""
    op, operands, _, detail, _ = graph.instructions[position]
    nodes = [Node(graph, operand) for operand in operands]
    return (detail, nodes[:-1], ()) if op is MARKED else (op, nodes, () if detail is None else (detail,))


def _active(code: Code, slots: Sequence[bool]) -> set[int]:
    """The positions whose values vary with the marked inputs."""
    active: set[int] = set()
    for position, (op, operands, dtype, detail, _) in enumerate(code.instructions):
        varies = slots[detail] if op is TENSOR else detail is not OPS["detach"] and not active.isdisjoint(operands)
        if varies and dtype.is_floating_point:
            active.add(position)
    return active


def _plus(a: Node, b: Node) -> Node:
    """The gradients of separate slices are laid side by side, not padded with zeros and added."""
    first, second, place = a.instruction, b.instruction, OPS["place"]
    if first.op is place and second.op is place:
        ranges = first.detail[0] + second.detail[0]
        if sum(map(len, ranges)) <= a.width and len(set().union(*ranges)) == sum(map(len, ranges)):
            parts = sorted(zip(ranges, first.operands + second.operands, strict=True), key=lambda part: part[0].start)
            return place(
                *[Node(a.graph, part) for _, part in parts], detail=(tuple(each for each, _ in parts), a.width)
            )
    return a + b


def _accumulate(sums: dict[int, Node], at: Node, term: Node) -> None:
    term = term.to(computed_in(at.dtype)).with_width(at.width)
    sums[at.position] = _plus(sums[at.position], term) if at.position in sums else term


class Gradient:
    """The backward pass for the inputs marked in `needs`, and what forward must save for it.

    Forward's outputs are its results, then some extras: bit masks or the statistics of rows. Backward reads, by slot:
    forward's inputs, then a gradient for each result, then forward's outputs.
    """

    def __init__(
        self,
        forward: Code,
        dtypes: tuple[torch.dtype, ...],
        needs: tuple[bool, ...],
        saved_results: tuple[int, ...] = (),
        with_bits: bool = False,
        with_statistics: bool = False,
    ) -> None:
        self.dtypes, self.needs = dtypes, needs
        self._forward, self._active = forward, _active(forward, needs)
        self.differentiable = tuple(result in self._active for result in forward.results)
        self.first_output = len(needs) + len(dtypes)
        self._graph = graph = Graph(forward.instructions)
        gradients = list(self._derive(graph, self.differentiable).values())

        self._read_back: dict[int, Instruction] = {}  # the values that backward reads from forward's outputs
        for i in saved_results:
            result = Node(graph, forward.results[i])
            stored = graph.add(TENSOR, (), dtypes[i], self.first_output + i, result.width).to(result.dtype)
            self._read_back[result.position] = stored.instruction
        extras = self._conditions(gradients) if with_bits else []
        self.has_bits = bool(extras)
        self._read_back |= self._as_extras(BITS, extras)
        read = self._extract(graph, gradients, self._read_back).slots

        # Forward's statistics would not fit a result that was rounded afterwards: exp(x − max) could overflow.
        is_rounded = not all(forward.stores_exactly(i, dtypes[i]) for i in saved_results)
        extras = extras or (self._statistics(gradients) if with_statistics and not is_rounded else [])
        self._with_statistics = self._as_extras(TENSOR, extras) | self._read_back
        self.extra_dtypes = [graph.instructions[extra].dtype for extra in extras]
        self.extras = graph.extract(extras)
        self.forward = graph.extract([*forward.results, *extras], is_exact=forward.is_exact)

        inputs = [slot for slot in read if slot < len(needs)]
        outputs = [i for i in saved_results if self.first_output + i in read]
        outputs += range(len(dtypes), len(dtypes) + len(extras))
        self.saved = [*inputs, *(self.first_output + i for i in outputs)]  # by backward's slots
        self.saves_results = len(outputs) > len(extras)
        self.pick_inputs, self.pick_outputs = picker(inputs), picker(outputs)
        self.slot_count = self.first_output + len(dtypes) + len(extras)
        self._codes: dict[tuple[object, ...], tuple[Code, list[int]]] = {}

    def code(self, present: tuple[bool, ...], is_final: bool) -> tuple[Code, list[int]]:
        """The code for the results that were given a gradient, and the input that each of its results belongs to.

        Code that is not final will be differentiated again. It computes its statistics anew, since saved ones have no
        history.
        """
        if (present, is_final) not in self._codes:
            graph = Graph(self._graph.instructions)
            gradients = self._derive(graph, present)
            read_back = self._with_statistics if is_final else self._read_back
            self._codes[present, is_final] = self._extract(graph, list(gradients.values()), read_back), list(gradients)
        return self._codes[present, is_final]

    def reads_saved(self, present: tuple[bool, ...]) -> bool:
        return not set(self.saved).isdisjoint(self.code(present, False)[0].slots)

    def leaves_some_unused(self, present: tuple[bool, ...]) -> bool:
        """Whether a result that got no gradient lies on a branch of its own, which may get its own backward pass."""
        results = self._forward.results
        operands = [each.operands for each in self._forward.instructions]
        passed = reachable(operands, [result for result, given in zip(results, present, strict=True) if given])
        return any(result in self._active and result not in passed for result in results)

    def _as_extras(self, op: Op, positions: list[int]) -> dict[int, Instruction]:
        first = self.first_output + len(self.dtypes)
        return {p: Instruction(op, (), self._graph.instructions[p].dtype, first + i) for i, p in enumerate(positions)}

    @staticmethod
    def _extract(graph: Graph, results: list[int], read_back: dict[int, Instruction]) -> Code:
        """A result is read back through a conversion from a later position, so the code is listed afresh."""
        listed, nodes = Graph(), dict[int, Node]()

        def node_at(position: int) -> Node:
            if position not in nodes:
                each = read_back.get(position, graph.instructions[position])
                nodes[position] = listed.add(each.op, [node_at(operand) for operand in each.operands], *each[2:])
            return nodes[position]

        for position in reachable([each.operands for each in graph.instructions], results):
            node_at(position)
        return listed.extract([nodes[result].position for result in results])

    def _derive(self, graph: Graph, present: tuple[bool, ...]) -> dict[int, int]:
        """For the slot of each input that gets a gradient, the position of that gradient."""
        sums: dict[int, Node] = {}
        for i, position in enumerate(self._forward.results):
            if present[i] and position in self._active:
                result = Node(graph, position)
                _accumulate(sums, result, graph.add(TENSOR, (), self.dtypes[i], len(self.needs) + i, result.width))
        gradients = {}
        for position, instruction in reversed(list(enumerate(self._forward.instructions))):
            if position not in sums:
                continue
            if instruction.op is TENSOR:
                gradients[instruction.detail] = sums[position].position
                continue
            op, operands, detail = _rule_of(graph, position)
            assert op.pullback
            for operand, term in zip(operands, op.pullback(sums[position], *operands, *detail), strict=True):
                if term is not None and operand.position in self._active:
                    _accumulate(sums, operand, term)
        return dict(sorted(gradients.items()))

    def _needed(self, gradients: list[int], stops: set[int]) -> list[int]:
        """Those of `stops` that backward would read, if it could read them all."""
        instructions = self._graph.instructions
        cut = stops | self._read_back.keys()
        operands = [() if position in cut else each.operands for position, each in enumerate(instructions)]
        return [position for position in reachable(operands, gradients) if position in stops]

    def _conditions(self, gradients: list[int]) -> list[int]:
        """The comparisons that backward needs. Saving them as bits can replace saving the inputs."""
        instructions, count = self._graph.instructions, len(self.needs)
        of_inputs = depends_on(instructions, lambda each: each.op is TENSOR and each.detail < count)
        return self._needed(gradients, {p for p in of_inputs if _is_condition(instructions[p])})

    def _statistics(self, gradients: list[int]) -> list[int]:
        """The reductions of forward that backward needs. Saving them spares it a pass over the row for each."""
        instructions = self._graph.instructions
        # A maximum is found in its row by equality, which a value from another launch may miss by a rounding.
        compared = {o for each in instructions if _is_condition(each) and each.width != 1 for o in each.operands}
        compared = set(reachable([each.operands if each.width == 1 else () for each in instructions], compared))
        reductions = {
            position
            for position, (op, operands, *_) in enumerate(self._forward.instructions)
            if op.kind is Kind.REDUCTION and position not in compared and instructions[operands[0]].width > _NARROW
        }
        needed = self._needed(gradients, reductions - self._read_back.keys())
        return needed[:1] + needed[1:][-1:]  # two at most, which is what torch keeps for a layer norm


def _is_condition(instruction: Instruction) -> bool:
    return instruction.dtype == torch.bool and bool(instruction.operands)


gradient_of = lru_cache(maxsize=2048)(Gradient)


@lru_cache(maxsize=256)
def tangent_code(forward: Code, dtypes: tuple[torch.dtype | None, ...]) -> Code:
    """Code for the results' tangents. It reads the inputs, then a tangent for each input that has a dtype here."""
    graph = Graph(forward.instructions)
    active = _active(forward, [dtype is not None for dtype in dtypes])
    tangents: dict[int, Node] = {}
    for position in sorted(active):
        node = Node(graph, position)
        if node.instruction.op is TENSOR:
            slot = node.instruction.detail
            _accumulate(
                tangents, node, graph.add(TENSOR, (), dtypes[slot] or node.dtype, len(dtypes) + slot, node.width)
            )
            continue
        op, operands, detail = _rule_of(graph, position)
        given = [tangents.get(operand.position) for operand in operands]
        if op.pushforward:
            zero = node.to(computed_in(node.dtype)).constant(0)
            terms = [op.pushforward([each or zero for each in given], *operands, *detail)]
        else:  # an elementwise Jacobian is diagonal, and so its own transpose
            assert op.pullback and op.kind is Kind.ELEMENTWISE
            found = (op.pullback(each, *operands, *detail)[i] for i, each in enumerate(given) if each)
            terms = [term for term in found if term]
        for term in terms:
            _accumulate(tangents, node, term)
    results = [Node(graph, result) for result in forward.results]
    return graph.extract([(tangents.get(r.position) or r.constant(0).with_width(r.width)).position for r in results])
