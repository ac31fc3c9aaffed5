"""A forward as a tree of straight blocks, with a fork wherever it branches on something that it computes."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn

from .guards import Guards
from .nodes import FUSIBLE, Effect, Node, Refusal, Registers, names_of
from .recording import Undecided
from .report import Notes
from .runs import LONE, Builder
from .schedule import Group, Step, execute, grouped
from .tracer import Mode, Tracer, forward_of

MAX_FORKS = 15
# After only such questions about shapes and attributes, the original can still be run from its start.
_REPEATABLE = {"getattr", "getitem", "unpack", "size", "dim", "numel", "isinstance", "tuple"}
_REPEATABLE |= {"lt", "le", "gt", "ge", "eq", "ne", "add", "sub", "mul", "floordiv", "mod"}
ORIGINAL = object()  # what a rewritten forward gives if it has done nothing, and the original must run


@dataclass
class Block:
    nodes: list[Node]
    result: int  # the forward's, or the condition if there is a fork
    attributes: set[int]  # the registers that hold state, which outlives the call
    state: set[int]  # those, and what may be views of them
    fork: list["Block | None"] = field(default_factory=list)  # for False and True; None: run the original
    groups: list[Group] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)

    def walk(self) -> Iterator["Block"]:
        yield self
        for block in filter(None, self.fork):
            yield from block.walk()

    def needed(self) -> set[int]:
        """The registers that are read after its own nodes."""
        later = list(self.walk())[1:]
        operands = (operand for block in later for node in block.nodes for operand in node.operands)
        return {self.result, *operands, *(block.result for block in later)}

    def __call__(self, registers: Registers) -> Any:
        execute(self.steps, registers)
        if not self.fork:
            return registers[self.result]
        following = self.fork[bool(registers[self.result])]
        return following(registers) if following else ORIGINAL


class _Explorer:
    """Traces every path beforehand: after a layer has run, it is too late to find that the rest cannot be traced."""

    def __init__(self, forward: FunctionType, guards: Guards, mode: Mode) -> None:
        self._forward, self._guards, self._mode = forward, guards, mode
        self._forks = self.node_count = 0
        self.inlined: list[nn.Module] = []
        self.refusal = ""

    def block(self, answers: tuple[bool, ...] = (), can_restart: bool = True) -> Block | None:
        tracer, is_fork = Tracer(self._guards, answers, self._mode), False
        try:
            result = tracer.trace(self._forward)
        except Undecided as undecided:
            result, is_fork = undecided.args[0], True
        except Exception as error:
            self.refusal = f"it {error}" if isinstance(error, Refusal) else f"its trace raised {type(error).__name__}"
            if can_restart or self._mode.survey:
                return None
            raise Refusal(self.refusal) from error
        state = set(tracer.attributes)
        for node in tracer.nodes:
            if node.name != "call" and state.intersection(node.operands[:1]):
                state.add(node.result)
        block = Block(tracer.nodes[tracer.branches[-1] if answers else 0 :], result, tracer.attributes, state)
        self.node_count = max(self.node_count, len(tracer.nodes))
        self.inlined += tracer.inlined_modules
        if is_fork:
            self._forks += 1
            if self._forks > MAX_FORKS:
                raise Refusal(f"it has more than {MAX_FORKS} branches on values that it computes")
            can_restart = all(node.effect is Effect.READS and node.name in _REPEATABLE for node in tracer.nodes)
            block.fork = [self.block((*answers, answer), can_restart) for answer in (False, True)]
        return block


class Variant(NamedTuple):
    """A forward for the calls that pass `check`. Without a `body`, it is the original."""

    check: Callable[..., Registers | None]
    body: Block | None
    check_without_hooks: Callable[..., Registers | None] | None  # if children had hooks: it is right without them too


def _own_runs(body: Block, builder: Builder) -> list[Group]:
    """Groups every block, and gives the runs that are a reason to rewrite this forward."""
    for block in body.walk():
        block.groups = grouped(block.nodes, block.needed(), builder.constants, block.state)
    groups = [group for block in body.walk() for group in block.groups if group[0].effect in FUSIBLE]
    own = [group for group in groups if not builder.is_a_childs(group)]
    runs = list(filter(builder.may_gain, own))
    if own and not runs:
        builder.notes.leave(f"{', '.join(dict.fromkeys(map(names_of, own)))}: {LONE}")
    return runs


def _explore(forward: FunctionType, guards: Guards, mode: Mode, notes: Notes) -> tuple[Block | None, _Explorer]:
    explorer = _Explorer(forward, guards, mode)
    try:
        body = explorer.block()
    except Refusal as refusal:
        body, explorer.refusal = None, str(refusal)
    if body is None or (explorer.refusal and mode.survey):
        is_decorated = hasattr(forward, "__wrapped__")
        notes.leave("its forward has a decorator that cannot be traced" if is_decorated else explorer.refusal)
    return body, explorer


def rewrite(forward: FunctionType, call: tuple[Any, ...], mode: Mode, notes: Notes) -> tuple[Variant, list[nn.Module]]:
    """For `call`, which is the module, its args and its kwargs. Also gives the children that become a part of it."""
    guards = Guards(*call)
    body, explorer = _explore(forward, guards, mode, notes)
    builder = Builder(guards.constants(), notes)
    body = body if body and _own_runs(body, builder) else None
    for block in body.walk() if body else ():
        block.steps = builder.steps(block.groups, block.needed() | block.attributes, range(-explorer.node_count, 0))
    hooks, checker = guards.where(forward_of, None), partial(guards.checker, explorer.node_count)
    return Variant(checker(), body, checker(hooks) if hooks else None), explorer.inlined if body else []


def survey(forward: FunctionType, module: nn.Module, notes: Notes) -> list[str]:
    """The runs that a call may bring, found with made-up arguments: training or not, the optional ones given or not."""
    _, *parameters = inspect.signature(forward, follow_wrapped=False).parameters.values()
    tensor = torch.empty(0, device="cpu")
    args = tuple(tensor for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD)
    required = {p.name: tensor for p in parameters if p.default is p.empty and p.kind is p.KEYWORD_ONLY}
    optional = {p.name: tensor for p in parameters if p.default is None and p.kind is not p.POSITIONAL_ONLY}
    for kwargs in [required, required | optional] if optional else [required]:
        for training in (True, False):
            guards = Guards(module, args, kwargs)
            body, _ = _explore(forward, guards, Mode(survey=True, training=training), notes)
            if body and (runs := _own_runs(body, Builder(guards.constants(), notes))):
                return list(dict.fromkeys(map(names_of, runs)))
    return []
