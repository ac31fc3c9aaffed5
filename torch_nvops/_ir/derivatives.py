"""Backward and forward-mode code, derived from a program's code."""

from collections.abc import Sequence
from functools import lru_cache

import torch

from .dtypes import computed_in
from .graph import Code, Graph, Instruction, Node, picker
from .pullbacks import Pullbacks, pull_back


def _active(code: Code, slots: Sequence[bool]) -> set[int]:
    """The positions whose values vary with the marked inputs."""
    active: set[int] = set()
    for position, (name, operands, dtype, detail) in enumerate(code.instructions):
        varies = slots[detail] if name == "input" else detail != "detach" and not active.isdisjoint(operands)
        if varies and dtype.is_floating_point:
            active.add(position)
    return active


def _pull_back(graph: Graph, position: int, g: Node) -> Pullbacks:
    name, operands, _, detail = graph.instructions[position]
    if name == "convert":
        return (g,)  # a cast rounds the value, not the gradient
    return pull_back(name, g, [Node(graph, operand) for operand in operands], detail)


def _accumulate(totals: dict[int, Node], position: int, term: Node) -> None:
    term = term.to(computed_in(term.graph.instructions[position].dtype))
    totals[position] = totals[position] + term if position in totals else term


class Gradient:
    """The backward pass for the inputs marked in `needs`.

    Its code reads, by slot: the forward inputs, then one gradient for each result, then the bit masks.
    """

    def __init__(self, forward: Code, dtypes: tuple[torch.dtype, ...], needs: tuple[bool, ...], with_bits: bool):
        self.forward, self.dtypes, self.needs = forward, dtypes, needs
        self._active = _active(forward, needs)
        self.differentiable = tuple(result in self._active for result in forward.results)
        self._graph = Graph(forward.instructions)
        results = list(self._derive(self._graph, self.differentiable).values())
        self.first_bit = len(needs) + len(dtypes)
        conditions = self._conditions(results) if with_bits else []
        self._bits = {c: Instruction("bits", (), torch.bool, self.first_bit + i) for i, c in enumerate(conditions)}
        self.bit_count = len(conditions)
        self.bit_code = self._graph.extract(conditions)
        self.forward_with_bits = self._graph.extract([*forward.results, *conditions])
        self.kept = [slot for slot in self._graph.extract(results, self._bits).slots() if slot < len(needs)]
        self.pick_kept = picker(self.kept)
        self.code = lru_cache(maxsize=16)(self._code)

    def _code(self, present: tuple[bool, ...]) -> tuple[Code, list[int]]:
        """The code for the results that were given a gradient, and the input that each of its results belongs to."""
        graph = Graph(self._graph.instructions)
        results = self._derive(graph, present)
        return graph.extract(list(results.values()), self._bits), list(results)

    def _derive(self, graph: Graph, present: tuple[bool, ...]) -> dict[int, int]:
        totals: dict[int, Node] = {}
        for i, result in enumerate(self.forward.results):
            if present[i] and result in self._active:
                _accumulate(totals, result, graph.add("input", (), self.dtypes[i], len(self.needs) + i))
        results = {}
        for position, instruction in reversed(list(enumerate(self.forward.instructions))):
            if position not in totals:
                continue
            if instruction.name == "input":
                results[instruction.detail] = totals[position].position
                continue
            for operand, term in zip(instruction.operands, _pull_back(graph, position, totals[position]), strict=True):
                if term is not None and operand in self._active:
                    _accumulate(totals, operand, term)
        return dict(sorted(results.items()))

    def _conditions(self, results: list[int]) -> list[int]:
        """The truth values, computed from tensors, through which backward sees them."""
        instructions = self._graph.instructions
        from_tensors: set[int] = set()
        for position, (name, operands, _, _) in enumerate(instructions):
            if name == "input" or (name != "keep" and not from_tensors.isdisjoint(operands)):
                from_tensors.add(position)
        live, conditions = set(results), []
        for position in reversed(range(len(instructions))):
            _, operands, dtype, _ = instructions[position]
            if position in live and dtype == torch.bool and operands and position in from_tensors:
                conditions.append(position)
            elif position in live:
                live.update(operands)
        return conditions


@lru_cache(maxsize=256)
def tangent_code(forward: Code, dtypes: tuple[torch.dtype | None, ...]) -> Code:
    """Code for the results' tangents. It reads the inputs, then a tangent for each input that has a dtype here."""
    graph = Graph(forward.instructions)
    active = _active(forward, [dtype is not None for dtype in dtypes])
    tangents: dict[int, Node] = {}
    for position in sorted(active):
        name, operands, dtype, detail = forward.instructions[position]
        if name == "input":
            _accumulate(tangents, position, graph.add("input", (), dtypes[detail] or dtype, len(dtypes) + detail))
        for i, operand in enumerate(operands):
            if operand in active and (term := _pull_back(graph, position, tangents[operand])[i]) is not None:
                _accumulate(tangents, position, term)
    return graph.extract([(tangents.get(r) or Node(graph, r).constant(0)).position for r in forward.results])
