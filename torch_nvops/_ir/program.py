"""A recorded elementwise expression. It knows types but no shapes, so one program serves every size."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import cached_property, lru_cache

import torch

from .derivatives import Gradient
from .dtypes import SUPPORTED, Kind, Weight, computed_in
from .graph import Code, Graph, Node, reachable
from .steps import Step, lower, result_kind

_DTYPES = {str(dtype): dtype for dtype in SUPPORTED}


class Program:
    """Compared by identity, which is cheap: the functions below give equal programs the same object."""

    def __init__(self, steps: tuple[Step, ...], results: tuple[int, ...]) -> None:
        self.steps, self.results = steps, results
        self.dtypes = tuple(steps[result].kind.dtype for result in results)
        self.input_dtypes = tuple(step.kind.dtype for step in steps if step.name == "tensor")
        # A "first_half" step changes no value. It says along which dimension the two inputs are halves of one.
        self.halved_along: int | None = next((step.detail for step in steps if step.name == "first_half"), None)
        self.gradient = lru_cache(maxsize=32)(self._gradient)

    def _gradient(self, needs: tuple[bool, ...], with_bits: bool) -> Gradient:
        return Gradient(self.code, self.dtypes, needs, with_bits)

    @cached_property
    def code(self) -> Code:
        graph = Graph()
        values: list[Node | int] = []  # a number stays a slot until its use says which type to round it to
        sources: list[frozenset[int]] = []
        slots = {"tensor": 0, "number": 0}

        def operand(i: int, dtype: torch.dtype) -> Node:
            value = values[step.operands[i]]
            return value.to(dtype) if isinstance(value, Node) else graph.add("number", (), dtype, value)

        for step in self.steps:
            if step.name in slots:
                slot, is_tensor = slots[step.name], step.name == "tensor"
                slots[step.name] += 1
                sources.append(frozenset([slot] if is_tensor else []))
                values.append(graph.add("input", (), step.kind.dtype, slot) if is_tensor else slot)
                continue
            sources.append(frozenset().union(*(sources[o] for o in step.operands)))
            shaped = step._replace(detail=tuple(sorted(sources[-1]))) if step.name == "keep" else step
            values.append(lower(shaped, [self.steps[o].kind for o in step.operands], operand))
        nodes = [value for result in self.results if isinstance(value := values[result], Node)]
        return graph.extract([node.to(computed_in(node.dtype)).position for node in nodes])

    @cached_property
    def text(self) -> str:
        """The program as an operator's argument. It lives only as long as a trace: nothing stores it."""
        return json.dumps([self.steps, self.results], default=str, separators=(",", ":"))


@lru_cache(maxsize=1024)
def parse(text: str) -> Program:
    steps, results = json.loads(text)
    parsed = (
        Step(name, tuple(operands), Kind(_DTYPES[dtype], Weight(weight)), _DTYPES.get(detail, detail))
        for name, operands, (dtype, weight), detail in steps
    )
    return _interned(tuple(parsed), tuple(results))


_interned = lru_cache(maxsize=1024)(Program)


@lru_cache(maxsize=1024)
def extract(steps: tuple[Step, ...], results: tuple[int, ...]) -> tuple[Program, list[int], list[int]]:
    """The program that computes `results`, and which of the recorded tensors and numbers it reads."""
    moved = reachable([step.operands for step in steps], results)
    kept = tuple(steps[old]._replace(operands=tuple(moved[o] for o in steps[old].operands)) for old in moved)

    def slots(leaf: str) -> list[int]:
        positions = [position for position, step in enumerate(steps) if step.name == leaf]
        return [slot for slot, position in enumerate(positions) if position in moved]

    return _interned(kept, tuple(moved[result] for result in results)), slots("tensor"), slots("number")


def one_step(name: str, kinds: Sequence[Kind], default: torch.dtype) -> Program:
    leaves = [Step("number" if kind.weight == Weight.NUMBER else "tensor", (), kind) for kind in kinds]
    step = Step(name, tuple(range(len(kinds))), result_kind(name, tuple(kinds), None, default))
    return _interned((*leaves, step), (len(kinds),))
