"""Pending values: how a step is deferred, and how it is computed when its result is needed."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.nn import Parameter

from .._backends import forced_backend
from .._compat import is_redefining, is_view
from .._ops.spelling import Spelling
from .._runtime.autograd import run_into
from .._runtime.destination import is_writable
from .._runtime.run import run
from .gain import Line, is_exact
from .liveness import Use
from .runs import Cut, Fused, decide
from .steps import UNCHANGED, Call, Slot, Step, form_of, step_of

MAX_DEPTH = 48  # steps in a chain; longer kernels spill
MAX_READS = 4  # full-sized inputs that a pending value holds on to, as a sum in a loop would without end
_CACHED = 8192
_CONSTANTS = {int, bool, str, type(None), type(...), torch.dtype, torch.device, torch.Size, torch.memory_format}
NOT_DEFERRED = object()


class _Thread(threading.local):
    steps: dict[Any, Any] | None = None  # those met under the present modes. None after anything that may change them.
    notes: Any = None  # of the module that is running
    watch: Any = None
    is_idle = False  # patched modules run as they are

    def __init__(self) -> None:
        self.handles: list[ref[Pending]] = []  # made since the last flush


thread = _Thread()


def _nobody() -> None:
    return None


class Node:
    """A deferred step, and later its result. It knows its handles, which are the forward's references to it."""

    __slots__ = (
        *("__weakref__", "step", "operands", "result", "depth", "reads", "readers", "parts"),
        *("handle", "operand_handle", "is_committed", "notes", "site"),
    )

    def __init__(self, step: Any, operands: Sequence[Any], site: Any) -> None:
        self.step, self.operands, self.site, self.notes = step, operands, site, thread.notes
        self.result: Any = None
        self.handle: Callable[[], Pending | None] = _nobody
        self.operand_handle: Callable[[], Pending | None] = _nobody
        self.is_committed, self.readers, self.depth, self.reads = False, 0, 0, 0

    def settle(self, result: Any) -> None:
        self.result, self.operands = result, ()
        for reference, item in zip(self.parts, result, strict=True) if self.step.parts else ():  # type: ignore[attr-defined]
            if part := reference():
                part.settle(item)


class Bundle:
    """Takes a node's place for a tuple or a list that has pending values in it."""

    __slots__ = ("items", "result")
    step = None

    def __init__(self, items: Any) -> None:
        self.items, self.result = items, None


class Pending:
    """What a rewritten function holds in the place of a tensor. No other code ever sees one."""

    __slots__ = ("__weakref__", "node")

    def __init__(self, node: Any) -> None:
        self.node = node


def _handle(node: Node) -> Pending:
    handle = Pending(node)
    node.handle = reference = ref(handle)
    thread.handles.append(reference)
    return handle


def as_operand(value: Pending) -> Any:
    """A handle for a variable that from now on only takes part in arithmetic."""
    node = value.node
    if node.result is not None or node.step is None:
        return value
    if (handle := node.operand_handle()) is None:
        node.operand_handle = ref(handle := Pending(node))
        thread.handles.append(node.operand_handle)  # type: ignore[arg-type]
    return handle


def real(value: Any) -> Any:
    if type(value) is not Pending:
        return value
    node = value.node
    if node.result is None and node.step is None:
        node.result, node.items = type(node.items)([real(each) for each in node.items]), None
    elif node.result is None:
        force(node)
    return node.result


def flush() -> None:
    """Computes every value that is still held: what follows may write to its inputs, or change the modes."""
    handles = thread.handles
    while handles:
        if (handle := handles.pop()()) and handle.node.result is None:
            force(handle.node)
    thread.steps = None


@lru_cache(maxsize=64)
def _steps_under(*modes: Any) -> dict[Any, Any]:
    return {}


def _present_steps() -> dict[Any, Any] | None:
    if not is_redefining():
        autocast = [torch.is_autocast_enabled(each) and torch.get_autocast_dtype(each) for each in ("cpu", "cuda")]
        thread.steps = _steps_under(forced_backend(), torch.get_default_dtype(), *autocast)
    return thread.steps


def _gather(values: Any, key: list[Any], operands: list[Any]) -> None:
    """Lists a call's tensors and nodes, and all that its step depends on. Any other argument raises TypeError."""
    for each in values:
        kind = type(each)
        if kind is Pending:
            node = each.node
            if node.result is None and node.step:
                key.append(node.step.form)
                operands.append(node)
                continue
            each = node.items if node.result is None else node.result
            kind = type(each)
        if kind is Tensor or kind is Parameter:
            key.append((each.shape, each.dtype, each.device, each.layout))
            operands.append(each)
        elif kind is float:
            key += kind, each or repr(each)  # -0.0 == 0.0
        elif kind in _CONSTANTS:
            key += kind, each
        elif kind is tuple or kind is list or kind is slice:
            items = (each.start, each.stop, each.step) if kind is slice else each
            key += kind, len(items)
            _gather(items, key, operands)
        else:
            raise TypeError


def _template(value: Any, slots: list[Slot]) -> Any:
    if type(value) is Pending and (value.node.result is not None or value.node.step is None):
        value = value.node.items if value.node.result is None else value.node.result
    if isinstance(value, Pending | Tensor):
        slots.append(Slot(len(slots)))
        return slots[-1]
    return type(value)([_template(each, slots) for each in value]) if type(value) in (tuple, list) else value


def _new_step(call: Call, spelling: Spelling, operands: Sequence[Any]) -> Any:
    slots: list[Slot] = []
    call = call._replace(
        args=_template(call.args, slots), kwargs={k: _template(v, slots) for k, v in call.kwargs.items()}
    )
    tensors = [each.step.form.sample if type(each) is Node else each for each in operands]
    if not slots or len(slots) != len(operands) or any(each.layout is not torch.strided for each in tensors):
        return None
    forms = [form_of(each.shape, each.dtype, each.device) for each in tensors]
    return step_of(call, spelling, forms, [type(each) is Node for each in operands])


def defer(function: Callable[..., Any], spelling: Spelling, args: tuple[Any, ...], kwargs: Any = None) -> Any:
    """The call's pending result, or NOT_DEFERRED. The caller's caller is the forward."""
    steps, key, operands = thread.steps, [function], list[Any]()
    if steps is None and (steps := _present_steps()) is None:
        return NOT_DEFERRED
    try:
        _gather(args, key, operands)
        if kwargs:
            key += kwargs
            _gather(kwargs.values(), key, operands)
    except (TypeError, RuntimeError):  # a nested tensor has no shape
        return NOT_DEFERRED
    step = steps.get(signature := tuple(key), NOT_DEFERRED)
    if step is NOT_DEFERRED:
        if len(steps) >= _CACHED:
            steps.clear()
        step = steps[signature] = _new_step(Call(function, spelling, args, kwargs or {}), spelling, operands)
    if type(step) is not Step:
        return args[0] if step is UNCHANGED and args else NOT_DEFERRED

    frame = sys._getframe(2)
    node = Node(step, operands, (frame.f_code, frame.f_lasti))
    if step.writes and (type(operands[0]) is not Node or operands[0].readers or operands[0].step.aliases):
        return _overwrite(node)
    for i, each in enumerate(operands):
        if type(each) is Node:
            each.readers += 1
            node.reads += each.reads
            if each.depth >= node.depth:
                node.depth = each.depth + 1
        elif i in step.large_operands:
            node.reads += 1
    if node.reads > MAX_READS or node.depth > MAX_DEPTH:
        _limit(node)
    if step.writes:
        return _take_over(operands[0], node, args[0])
    if not step.parts:
        return _handle(node)
    parts = [Node(part, [node], node.site) for part in step.parts]
    node.parts, node.readers = [*map(ref, parts)], len(parts)  # type: ignore[attr-defined]
    return Pending(Bundle(tuple(map(_handle, parts))))


def _limit(node: Node) -> None:
    """`reads` counts a tensor once for each use, so it is first counted properly."""
    _list(node, {}, leaves := [], [], [])
    node.reads = sum(each.numel() >= node.step.forms[0].count for each in leaves)
    if node.reads > MAX_READS or node.depth > MAX_DEPTH:
        node.reads, node.depth = len(node.operands), 0
        for each in node.operands:
            if type(each) is Node:
                force(each)


def _take_over(old: Node, new: Node, handle: Pending) -> Pending:
    """An in-place step on a value that nothing has read: the references to it now mean the new value."""
    new.handle, new.operand_handle, old.handle, old.operand_handle = old.handle, old.operand_handle, _nobody, _nobody
    for each in (new.handle(), new.operand_handle()):
        if each:
            each.node = new
    return handle


def _overwrite(node: Node) -> Any:
    """An in-place step on a tensor cannot wait. It is ours if that keeps less, as for ReLU6."""
    target = node.operands[0]
    if Node in map(type, node.operands) or not node.step.may_gain_alone:
        return NOT_DEFERRED
    fused, leaves, _ = _decision(node)
    if type(fused) is Cut or fused.kept.exposed:
        return NOT_DEFERRED
    before_write(target)
    if is_view(target) or target.is_leaf or not is_writable(target):  # `copy_` raises wherever torch would
        return target.copy_(run(fused.program, fused.tensors(leaves), fused.numbers)[0])
    run_into(fused.program, fused.tensors(leaves), fused.numbers, target)
    return target


def before_write(target: Any) -> None:
    flush()
    thread.watch.rescue(target)


def _list(node: Node, places: dict[Any, int], leaves: list[Tensor], nodes: list[Node], lines: list[Any]) -> int:
    """Lists the pending steps that the node depends on, and gives its place."""
    operands = []
    for each in node.operands:
        if type(each) is Node:
            if each.result is None:
                operands.append(places[each] if each in places else _list(each, places, leaves, nodes, lines))
                continue
            each = each.result
        if (place := places.get(id(each))) is None:
            place = places[id(each)] = ~len(leaves)
            leaves.append(each)
        operands.append(place)
    holder = Use.ANY if node.handle() else Use.OPERAND if node.operand_handle() else Use.NONE
    lines.append((node.step, tuple(operands), holder, node.readers, node.is_committed))
    place = places[node] = len(nodes)
    nodes.append(node)
    return place


_decisions: dict[Any, Fused | Cut] = {}


def _decision(node: Node) -> tuple[Any, list[Tensor], list[Node]]:
    leaves, nodes, lines = list[Tensor](), list[Node](), list[Any]()
    _list(node, {}, leaves, nodes, lines)
    needs = [each.requires_grad for each in leaves] if torch.is_grad_enabled() else [False] * len(leaves)
    if (decision := _decisions.get(key := (*lines, *needs))) is None:
        if len(_decisions) >= _CACHED:
            _decisions.clear()
        decision = _decisions[key] = decide([*map(Line._make, lines)], leaves, needs)
    if decision.text:
        node.notes.add(decision, nodes)
    return decision, leaves, nodes


def force(node: Node) -> None:
    while node.result is None:
        decision, leaves, nodes = _decision(node)
        if type(decision) is Fused:
            tensors = decision.tensors(leaves)
            if decision.kept.exposed:
                with thread.watch.saving([leaves[i] for i in decision.kept.by_torch]):
                    results = run(decision.program, tensors, decision.numbers)
            else:
                results = run(decision.program, tensors, decision.numbers)
            for place, result in zip(decision.results, results, strict=False):
                nodes[place].settle(result)
            for view in decision.views:
                node.result = view.of(node.result)
        elif decision.first:
            for each in nodes if decision.commits else ():
                each.is_committed = not is_exact(each.step)
            first = [nodes[place] for place in decision.first]
            leaves = nodes = []  # so that each input is freed after its last use
            for each in first:
                force(each)
        else:
            node.settle(node.step.replay([each.result if type(each) is Node else each for each in node.operands]))
