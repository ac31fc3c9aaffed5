"""A run of elementwise nodes. For each kind of input it decides, once, between one program and torch's operations."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._compat import are_plain, shares_storage
from .._ir.dtypes import SUPPORTED
from .gain import Behaviour, bits_saved, observe
from .guards import is_constant
from .nodes import FUSIBLE, Declined, Effect, Registers, names_of
from .programs import SEED, Fused, record_run
from .report import Notes
from .schedule import Group, Step, execute, grouped, inputs_of, spent_after

MAX_DECISIONS = 64
LONE = "alone, and backward would keep no less"
Execute = Callable[[Registers], Any]


class Builder(NamedTuple):
    """Makes the steps of one variant of a forward."""

    constants: dict[int, Any]
    notes: Notes

    def _estimate(self, group: Group) -> tuple[int, bool]:
        """On made-up tensors: the bits that fusing saves, and whether it keeps an input that torch does not."""
        made_up = torch.empty(2, 2, dtype=torch.float32, device="cpu", requires_grad=True)
        inputs = {register: self.constants.get(register, made_up) for register in inputs_of(group)}
        try:
            unfused = observe(group, inputs, with_gradients=True)
            fused = record_run(group, inputs, unfused.written)
        except Declined:
            return 0, False
        saved, kept = bits_saved(unfused, fused, tuple(source != SEED for source in fused.sources), inputs)
        return saved, not {SEED, *unfused.kept}.issuperset(kept)

    def may_gain(self, group: Group) -> bool:
        """Whether the group is worth deciding on when it runs."""
        return group[0].effect in FUSIBLE and (len(group) > 1 or group[0].drops or self._estimate(group)[0] > 0)

    def is_a_childs(self, group: Group) -> bool:
        """Whether the run lies within one child, which can fuse it alone.

        It cannot if that means keeping its argument: only the parent knows that nothing else will change it.
        """
        is_within = group[0].inlined is not None and len({node.inlined for node in group}) == 1
        return is_within and not (len(group) > 1 and self._estimate(group)[1])

    def steps(self, groups: Sequence[Group], needed: Collection[int], owned: Collection[int]) -> list[Step]:
        """The registers `owned` may be freed after their last use, unless they are `needed` afterwards."""
        return [
            Step(Run(group, spent, self) if self.may_gain(group) else group[0].execute, group[-1].result, spent)
            for group, spent in zip(groups, spent_after(groups, needed, owned), strict=True)
        ]


def _through(steps: Sequence[Step], registers: Registers) -> Any:
    execute(steps, registers)
    return registers[steps[-1].result]


class Run:
    def __init__(self, nodes: Group, spent: Collection[int], builder: Builder) -> None:
        self._nodes, self._spent, self._builder = nodes, spent, builder
        self._variables = [register for register in inputs_of(nodes) if register not in builder.constants]
        self._decisions: dict[Any, Execute] = {}
        self._accepted: set[Any] = set()  # programs that gain, whatever their numbers
        last_uses = spent_after([[node] for node in nodes], (nodes[-1].result,), spent)
        self._unfused = partial(_through, [Step(n.execute, n.result, s) for n, s in zip(nodes, last_uses, strict=True)])

    def __call__(self, registers: Registers) -> Any:
        key: tuple[Any, ...] = torch.is_grad_enabled(), torch.is_autocast_enabled("cuda"), torch.get_default_dtype()
        for register in self._variables:
            value = registers[register]
            if are_plain((value,)):
                key += value.dtype, value.ndim, value.device, value.requires_grad
            elif is_constant(value):
                key += type(value), value
            else:
                return self._unfused(registers)
        decision = self._decisions.get(key)
        if decision is None:
            if len(self._decisions) >= MAX_DECISIONS:
                self._decisions.clear()
            decision = self._decisions[key] = self._decide(registers)
        return decision(registers)

    def _decide(self, registers: Registers) -> Execute:
        nodes, builder = self._nodes, self._builder
        try:
            fused = self._fused(registers)
            return fused.execute if fused else self._unfused
        except Declined as declined:
            builder.notes.leave(f"{names_of(nodes)}: {declined.reason}")
            if len(nodes) == 1:
                return self._unfused
            result = (nodes[-1].result,)
            groups = grouped(nodes, result, builder.constants, alone=declined.culprit)
            return partial(_through, builder.steps(groups, result, self._spent))

    def _fused(self, registers: Registers) -> Fused | None:
        """None if there is nothing to fuse, and so nothing to report."""
        nodes = self._nodes
        inputs = {register: registers[register] for register in inputs_of(nodes)}
        dtypes = {value.dtype for value in inputs.values() if isinstance(value, Tensor)}
        if not dtypes or not dtypes <= SUPPORTED:
            return None
        writes = any(node.effect is Effect.IN_PLACE for node in nodes)
        if self._accepted and not writes and self._kind(fused := record_run(nodes, inputs), inputs) in self._accepted:
            return fused
        unfused = observe(nodes, inputs, torch.is_grad_enabled())
        if not unfused.operations:
            return None
        self._check_writes(unfused)
        fused = record_run(nodes, inputs, unfused.written)
        # Dropout alone is always fused: a checkpoint must see the same mask with gradients and without.
        if (unfused.operations > 1 or SEED not in fused.sources) and not self._gains(unfused, fused, inputs, registers):
            return None
        self._accepted.add(self._kind(fused, inputs))
        self._builder.notes.fuse(str(fused))
        return fused

    @staticmethod
    def _needs(fused: Fused, inputs: dict[int, Any]) -> tuple[bool, ...]:
        return tuple(torch.is_grad_enabled() and s != SEED and inputs[s].requires_grad for s in fused.sources)

    def _kind(self, fused: Fused, inputs: dict[int, Any]) -> Any:
        return fused.program, fused.sources, self._needs(fused, inputs)

    def _check_writes(self, unfused: Behaviour) -> None:
        writers = [node for node in self._nodes if node.effect is Effect.IN_PLACE]
        if unfused.written != ([] if unfused.result_is is None else [unfused.result_is]):
            raise Declined("it changes a tensor that other code may read", (writers or self._nodes)[0])
        # Two inputs can be one memory, and a cast can give an alias: only real tensors would show a write in both.
        if writers and len(self._nodes) > 1 and (unfused.written or unfused.operations < len(self._nodes)):
            raise Declined("it changes a tensor that other code may read", writers[0])

    def _gains(self, unfused: Behaviour, fused: Fused, inputs: dict[int, Any], registers: Registers) -> bool:
        first, needs = self._nodes[0], self._needs(fused, inputs)
        if not unfused.dtype.is_floating_point or not any(inputs[s].ndim for s in fused.sources if s != SEED):
            raise Declined("it computes an index, a mask or one number", first)
        saved, kept = bits_saved(unfused, fused, needs, inputs) if any(needs) else (0, [])
        if saved < 0:
            raise Declined("backward would keep more", first)
        if saved == 0 and unfused.operations == 1:
            return False
        for register in set(kept) - {SEED, *unfused.kept, *unfused.written}:
            if type(inputs[register]) is not nn.Parameter and not self._is_private(register, registers):
                raise Declined("backward would keep a tensor that other code may change", first)
        return True

    def _is_private(self, register: int, registers: Registers) -> bool:
        """Whether nothing that outlives this run shares the tensor's memory."""
        others = [value for i, value in enumerate(registers) if i - len(registers) not in self._spent]
        others += [item for value in others if type(value) in (tuple, list) for item in value]
        return not any(are_plain((other,)) and shares_storage(other, registers[register]) for other in others)
