"""Pending values: how a step is deferred, and how it is computed when its result is needed."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from sys import _getframe
from types import NoneType
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.nn import Parameter

from .._backends import forced_backend
from .._compat import are_private, is_redefining, is_stopping_recomputation, is_view
from .._ops.spelling import Spelling
from .._runtime.autograd import run_into
from .._runtime.destination import is_writable
from .._runtime.run import run
from .gain import Line, is_exact
from .runs import Cut, Fusion, decide
from .steps import READ, UNCHANGED, Call, Slot, StepKind, sample_of, step_of

NOT_DEFERRED = object()
_MAX_LOAD = 6 * READ - 1  # so a sum in a loop holds at most five of its terms, and no kernel is long enough to spill
_CACHED = 8192
_CONSTANTS = {int, bool, str, NoneType, type(...), torch.dtype, torch.device, torch.Size, torch.memory_format}
_BOUNDS = {int, NoneType}
_NO_HANDLE: Any = NoneType  # calling it gives None, as a dead reference does


class _Thread(threading.local):
    steps: dict[Any, Any] | None = None  # those met under the present modes. None after anything that may change them.
    notes: Any = None  # of the module that is running
    call = 0  # counts up with each call of a method, and is put back when that returns
    watch: Any = None
    is_idle = False  # patched modules run as they are

    def __init__(self) -> None:
        self.handles: list[ref[Pending]] = []  # made since the last flush


thread = _Thread()


class Deferred:
    """A deferred step, and later its result. With no step, it is a tuple or a list that has pending `operands`."""

    is_lent = False
    grad_mode: bool | None = None  # its own, once it has waited for code that may change the mode
    parts: Sequence[ref[Deferred]] = ()

    def __init__(self, step: Any, operands: Any, site: Any = None) -> None:
        self.step, self.operands, self.site = step, operands, site
        self.result: Any = None
        # The forward's references to it. A variable that only takes part in arithmetic has the second kind.
        self.handle = self.operand_handle = _NO_HANDLE
        self.readers, self.load, self.is_committed = 0, 0, False
        self.call = thread.call  # the latest call that could see it

    def settle(self, result: Any) -> None:
        self.result, self.operands = result, ()
        for i, reference in enumerate(self.parts) if self.parts else ():
            if part := reference():
                part.settle(result[i])


class Pending:
    """What a rewritten function holds in the place of a tensor. No other code ever sees one."""

    __slots__ = ("__weakref__", "lender", "node")
    node: Deferred
    lender: Pending | None


def _handle(node: Deferred) -> Pending:
    (handle := Pending()).node = node
    node.handle = reference = ref(handle)
    thread.handles.append(reference)
    return handle


def as_operand(value: Pending) -> Pending:
    node = value.node
    if node.result is not None or node.step is None:
        return value
    if (handle := node.operand_handle()) is None:
        (handle := Pending()).node = node
        node.operand_handle = ref(handle)
        thread.handles.append(node.operand_handle)
    return handle


def lent(*values: Any) -> Sequence[Any]:
    """Python holds the arguments of `f(*args)` until `f` returns. So they are loans, which `f` empties as it starts."""
    if Pending not in map(type, values):
        return values
    loans = [*values]
    for i, value in enumerate(values):
        if type(value) is Pending and value.node.result is None:
            loans[i] = loan = Pending()
            loan.node, loan.lender, value.node.is_lent = value.node, value, True
    return loans


def taken(value: Any) -> Any:
    """An argument, as the function that is starting is to hold it."""
    if type(value) is tuple:
        return bundled(tuple(map(taken, value))) if Pending in map(type, value) else value
    if type(value) is not Pending:
        return value
    node, lender, value.lender = value.node, getattr(value, "lender", None), None
    node.call = thread.call
    if node.step is None:
        taken(tuple(node.operands))
    return lender or value


def bundled(items: Any) -> Any:
    if Pending not in map(type, items):
        return items
    (handle := Pending()).node = Deferred(None, items)
    return handle


def real(value: Any) -> Any:
    if type(value) is not Pending:
        return value
    node = value.node
    if node.result is None and node.step is None:
        node.settle(type(node.operands)(map(real, node.operands)))
    elif node.result is None:
        _force(node)
    return node.result


def look_alike(value: Any) -> Any:
    """Something with the value's type, shape, dtype and device."""
    if type(value) is not Pending:
        return value
    node = value.node
    return node.result if node.result is not None else node.step.sample if node.step else node.operands


def _is_out_of_reach(node: Deferred) -> bool:
    _list(node, {}, leaves := list[Tensor](), nodes := list[Deferred](), [])
    references = Counter(id(operand) for each in nodes for operand in each.operands)
    return are_private(leaves, [references[id(each)] for each in leaves])


def flush(written: Any = None) -> None:
    """Computes the values that are still held: what follows may write to their inputs, or change the modes.

    One that only a caller holds can wait, if nothing else refers to its inputs. So `act(f(x)) * g(x)` fuses for any g.
    """
    held = [each for each in thread.handles if (handle := each()) and handle.node.result is None]
    if held and is_stopping_recomputation():  # a checkpoint has all that it needs, and allows no more
        return
    for is_own in (True, False) if held else ():
        for node in (handle.node for each in reversed(held) if (handle := each())):
            if node.result is None and (node.call >= thread.call if is_own else not _is_out_of_reach(node)):
                _force(node)
            elif node.grad_mode is None:
                node.grad_mode = torch.is_grad_enabled()
    thread.handles, thread.steps = held, None
    if written is not None and thread.watch.watched:
        thread.watch.rescue(written)


@lru_cache(maxsize=64)
def _steps_under(*modes: Any) -> dict[Any, Any]:
    return {}


def _present_steps() -> dict[Any, Any] | None:
    if not is_redefining():
        on_cpu = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        on_cuda = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
        device = torch.cuda.is_initialized() and torch.cuda.current_device()  # what "cuda" means
        thread.steps = _steps_under(forced_backend(), torch.get_default_dtype(), device, on_cpu, on_cuda)
    return thread.steps


def _gather(values: Any, key: list[Any], operands: list[Any]) -> None:
    """Lists a call's tensors and nodes, and all that its step depends on. Any other argument raises TypeError."""
    for each in values:
        kind = type(each)
        if kind is Pending:
            node = each.node
            if node.result is None and node.step:
                key.append(node.step)
                operands.append(node)
                continue
            kind = type(each := node.operands if node.result is None else node.result)
        if kind is Tensor or kind is Parameter:
            key += each.shape, each.dtype, each.device, each.layout
            operands.append(each)
        elif kind in _CONSTANTS:
            key += kind, each
        elif kind is slice and {type(each.start), type(each.stop), type(each.step)} <= _BOUNDS:
            key += kind, each.start, each.stop, each.step
        elif kind is tuple or kind is list:
            key.append(kind)
            _gather(each, key, operands)
            key.append(None)
        elif isinstance(each, float):
            key += float, each or repr(each)  # -0.0 == 0.0
        else:
            raise TypeError


def _new_step(function: Any, spelling: Spelling, args: Any, kwargs: dict[str, Any], operands: Sequence[Any]) -> Any:
    def template(value: Any) -> Any:
        if type(value := look_alike(value)) in (tuple, list):
            return type(value)(map(template, value))
        return Slot(slots.pop()) if isinstance(value, Tensor) else value

    slots = [*reversed(range(len(operands)))]
    call = Call(function, spelling, template(args), {name: template(each) for name, each in kwargs.items()})
    tensors = [each.step.sample if type(each) is Deferred else each for each in operands]
    if slots or not tensors or any(each.layout is not torch.strided for each in tensors):
        return None
    samples = [sample_of(each.shape, each.dtype, each.device) for each in tensors]
    return step_of(call, spelling, samples, [type(each) is Deferred for each in operands])


def defer(function: Callable[..., Any], spelling: Spelling, args: tuple[Any, ...], kwargs: Any = None) -> Any:
    """The call's pending result, or NOT_DEFERRED. The caller's caller is the forward."""
    key: list[Any] = [function]
    operands: list[Any] = []
    if (steps := thread.steps) is None and (steps := _present_steps()) is None:
        return NOT_DEFERRED
    try:
        _gather(args, key, operands)
        if kwargs:
            key += kwargs
            _gather(kwargs.values(), key, operands)
        step = steps[signature := tuple(key)]
    except (TypeError, RuntimeError):  # a nested tensor has no shape
        return NOT_DEFERRED
    except KeyError:
        if len(steps) >= _CACHED:
            steps.clear()
        step = steps[signature] = _new_step(function, spelling, args, kwargs or {}, operands)
    if type(step) is not StepKind:
        return args[0] if step is UNCHANGED and args else NOT_DEFERRED

    frame = _getframe(2)
    node, load = Deferred(step, operands, (thread.notes, frame.f_code, frame.f_lasti)), step.load
    if step.writes and (type(old := operands[0]) is not Deferred or old.readers or old.is_lent or old.step.aliases):
        return _overwrite(node)
    for each in operands:
        if type(each) is Deferred:
            each.readers += 1
            load += each.load
    node.load = load if load <= _MAX_LOAD else _lightened(node)
    if step.writes:
        return _take_over(operands[0], node, args[0])
    if not step.parts:
        return _handle(node)
    parts = [Deferred(part, [node], node.site) for part in step.parts]
    node.parts, node.readers = [*map(ref, parts)], len(parts)
    return bundled(tuple(map(_handle, parts)))


def _lightened(node: Deferred) -> int:
    """The node's load, with nothing counted twice. If that is too much, its operands are computed now."""
    _list(node, {}, leaves := list[Tensor](), nodes := list[Deferred](), [])
    load = len(nodes) + READ * sum(each.numel() >= node.step.operands[0].numel() for each in leaves)
    for each in node.operands if load > _MAX_LOAD else ():
        if type(each) is Deferred:
            _force(each)
    return load if load <= _MAX_LOAD else READ * len(node.operands)


def _take_over(old: Deferred, new: Deferred, handle: Pending) -> Pending:
    """An in-place step on a value that nothing has read: the references to it now mean the new value."""
    new.handle, new.operand_handle = old.handle, old.operand_handle
    old.handle = old.operand_handle = _NO_HANDLE
    for reference in (new.handle, new.operand_handle):
        if each := reference():
            each.node = new
    return handle


def _overwrite(node: Deferred) -> Any:
    """An in-place step on a tensor cannot wait. It is ours if that keeps less, as for ReLU6."""
    if Deferred in map(type, node.operands) or node.step.name not in ("clip", "dropout"):
        return NOT_DEFERRED
    target, (fused, leaves, _) = node.operands[0], _decision(node)
    if type(fused) is Cut:
        return NOT_DEFERRED
    flush(target)
    if is_view(target) or target.is_leaf or not is_writable(target):  # `copy_` raises wherever torch would
        return target.copy_(run(fused.program, fused.tensors(leaves), fused.numbers)[0])
    run_into(fused.program, fused.tensors(leaves), fused.numbers, target)
    return target


def _list(node: Deferred, places: dict[Any, int], leaves: list[Tensor], nodes: list[Deferred], lines: list[Any]) -> int:
    """Lists the pending steps that the node depends on, as the fields of `Line`s, and gives its place."""
    operands: tuple[int, ...] = ()
    for each in node.operands:
        if type(each) is Deferred:
            if each.result is None:
                operands += (places[each] if each in places else _list(each, places, leaves, nodes, lines),)
                continue
            each = each.result
        if (place := places.get(id(each))) is None:
            place = places[id(each)] = ~len(leaves)
            leaves.append(each)
        operands += (place,)
    is_held, is_operand = node.handle() is not None, node.operand_handle() is not None
    lines.append((node.step, operands, is_held, is_operand, node.readers, node.is_committed))
    place = places[node] = len(nodes)
    nodes.append(node)
    return place


_decisions: dict[Any, Fusion | Cut] = {}


def _decision(node: Deferred) -> tuple[Any, list[Tensor], list[Deferred]]:
    leaves: list[Tensor] = []
    nodes: list[Deferred] = []
    lines: list[Any] = []
    _list(node, {}, leaves, nodes, lines)
    needs = [each.requires_grad for each in leaves] if torch.is_grad_enabled() else [False] * len(leaves)
    if (decision := _decisions.get(key := (*lines, *needs))) is None:
        if len(_decisions) >= _CACHED:
            _decisions.clear()
        decision = _decisions[key] = decide([*map(Line._make, lines)], leaves, needs)
    if decision.text:
        node.site[0].add(decision, nodes)
    return decision, leaves, nodes


def _force(node: Deferred) -> None:
    while node.result is None:
        decision, leaves, nodes = _decision(node)
        other_mode = not torch.is_grad_enabled()
        if stale := [each for each in nodes if each.grad_mode is other_mode]:
            with torch.set_grad_enabled(other_mode):
                _force(stale[-1])
        elif type(decision) is Fusion:
            call = decision.program, decision.tensors(leaves), decision.numbers
            results = run(*call) if decision.exposed is None else thread.watch.run(*call, decision.exposed)
            for place, result in zip(decision.results, results, strict=False):
                nodes[place].settle(result)
            for view in decision.views:
                node.result = view.of(node.result)  # type: ignore[arg-type]
        elif decision.first:
            for each in nodes if decision.commits else ():
                each.is_committed = not is_exact(each.step)
            nodes, leaves = [nodes[place] for place in decision.first], []  # so an input is freed after its last use
            for each in nodes:
                _force(each)
        else:
            operands, call = [each.result if type(each) is Deferred else each for each in node.operands], node.step.call
            if node.step.writes:
                thread.watch.rescue(operands[0])
            node.settle(call.apply(call.function, operands))
