"""Gathers elementwise nodes into runs, and turns a sequence of nodes into steps over registers."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._compat import are_plain, shares_storage
from .guards import is_constant
from .nodes import Effect, Node, Registers

MAX_RUN = 64
Group = list[Node]  # a run, whose last node gives its one result; or any other node, alone


class Step(NamedTuple):
    execute: Callable[[Registers], Any]
    result: int
    spent: tuple[int, ...]  # the registers that are not read again: their tensors are freed here


def execute(steps: Sequence[Step], registers: Registers) -> None:
    for step, result, spent in steps:
        registers[result] = step(registers)
        for register in spent:
            registers[register] = None


def inputs_of(group: Group) -> list[int]:
    results = {node.result for node in group}
    return list(dict.fromkeys(operand for node in group for operand in node.operands if operand not in results))


def _shielded(value: Any, *arguments: Any) -> Any:
    """`value`, or a copy of it if a layer could write it through these arguments."""
    for argument in arguments:
        if are_plain((value, argument)):
            if shares_storage(value, argument):
                return value.clone()
        elif isinstance(value, Tensor) and not isinstance(argument, nn.Module) and not is_constant(argument):
            return value.clone()
    return value


class _Grouping:
    """Works backwards. A node joins the run that alone uses its result, and so moves to the place of that run's end."""

    def __init__(
        self, nodes: Sequence[Node], needed: Collection[int], state: Collection[int], alone: Node | None
    ) -> None:
        self._nodes, self._state = nodes, state
        self._producers = {node.result: node for node in nodes}
        self._users: dict[int, list[int]] = {register: [len(nodes)] for register in needed}
        for index, node in enumerate(nodes):
            for operand in node.operands:
                self._users.setdefault(operand, []).append(index)
        self._ends: dict[int, int] = {}  # for each index in a run, that of the run's last node
        self.groups: dict[int, Group] = {}
        self.shields: dict[int, set[int]] = {}  # by a layer's index, the registers that wait while it runs
        for index, node in reversed(list(enumerate(nodes))):
            is_free = node is not alone and self._is_free(node)
            end = self._end_for(index) if is_free else index
            self.groups.setdefault(end, []).insert(0, node)
            if is_free:
                self._ends[index] = end

    def _is_free(self, node: Node | None) -> bool:
        """A write to a tensor that no run made must happen where it stands: anyone may hold that tensor."""
        if node is not None and node.effect is Effect.IN_PLACE:
            return self._is_free(self._producers.get(node.operands[0]))
        return node is not None and node.effect is Effect.ELEMENTWISE

    def _end_for(self, index: int) -> int:
        node = self._nodes[index]
        ends = {self._ends.get(user) for user in self._users.get(node.result, ())}
        if len(ends) != 1 or (end := ends.pop()) is None:
            return index
        run = [node, *self.groups[end]]
        if len(run) > MAX_RUN or sum(each.drops for each in run) > 1:  # so seeds are drawn in order however it is split
            return index
        passed = [i for i in range(index + 1, end) if self._ends.get(i) != end]
        layers = [i for i in passed if self._nodes[i].effect is Effect.LAYER]
        if (
            (passed and node.effect is Effect.IN_PLACE)
            or any(self._nodes[i].effect in (Effect.IN_PLACE, Effect.UNKNOWN) for i in passed)
            or (layers and any(each.effect is Effect.IN_PLACE for each in run))
            or not all(self._can_wait(operand, layer, end) for operand in node.operands for layer in layers)
        ):
            return index
        for layer in layers:
            self.shields.setdefault(layer, set()).update(node.operands)
        return end

    def _can_wait(self, register: int, layer: int, end: int) -> bool:
        """Whether the register can be read after the layer, given a copy should it share memory with an argument."""
        call, producer = self._nodes[layer], self._producers.get(register)
        is_own = producer is not None and (producer.name, producer.operands[:1]) == ("call", call.operands[:1])
        later = [user for user in self._users[register] if user >= layer]
        return not is_own and register not in self._state and all(self._ends.get(user) == end for user in later)


def grouped(
    nodes: Sequence[Node],
    needed: Collection[int],
    constants: Collection[int],
    state: Collection[int] = (),
    alone: Node | None = None,
) -> list[Group]:
    """`needed` registers are read after the nodes, `state` ones may be a layer's own, and `alone` joins no run."""
    grouping = _Grouping(nodes, needed, state, alone)
    fused_away = {node.result for group in grouping.groups.values() for node in group[:-1]}
    groups = []
    for index, group in sorted(grouping.groups.items()):
        for register in sorted(grouping.shields.get(index, set()).difference(fused_away, constants)):
            groups.append([Node(_shielded, (register, *group[0].operands), register, Effect.READS, "shield")])
        groups.append(group)
    return groups


def spent_after(groups: Sequence[Group], needed: Collection[int], inputs: Collection[int]) -> list[tuple[int, ...]]:
    """For each group, which of the results and of these `inputs` it is the last to use."""
    owned = {*inputs, *(group[-1].result for group in groups)}.difference(needed)
    last = {r: i for i, group in enumerate(groups) for r in (*inputs_of(group), group[-1].result) if r in owned}
    return [tuple(register for register, at in last.items() if at == i) for i in range(len(groups))]
