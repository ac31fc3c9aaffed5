"""Computes the results of a fused function. How is decided once, and stored on the recording."""

from collections.abc import Hashable, Sequence
from operator import attrgetter
from typing import NamedTuple

from torch import Tensor

from .._compat import is_watched
from .._ir.value import Refusal
from .._record.launches import Launch, Source, source_of
from .._runtime.autograd import run_directly
from .._runtime.lookup import router_of
from .._runtime.run import run_as_operator
from .evaluate import evaluate, launches_of
from .proxy import Proxy
from .trace import Trace

_variant_of = attrgetter("signature.variant")
_type_of = attrgetter("signature.type")


class _Evaluation(NamedTuple):
    launches: Sequence[Launch]
    outputs: Sequence[Source]  # among the tape's tensors, followed by the results of the launches


def _evaluation(trace: Trace, positions: Sequence[int]) -> _Evaluation:
    values = trace.expand(positions, trace.values)
    wanted = [values[position] for position in positions]
    given = {value: position for position, value in values.items() if trace.tensors[position] is not None}
    launches, count = [], len(trace.tensors)
    for group in launches_of(wanted):
        launches.append(Launch(group, trace, values, trace.rounding))
        given |= {value: place for place, value in enumerate(group, count)}
        count += len(group)
    outputs = [source for value in wanted if (source := source_of(value, given))]
    if len(outputs) < len(wanted):
        raise Refusal("a result is no view of an input or of a launch's result")
    return _Evaluation(launches, outputs)


def _key(trace: Trace, positions: Sequence[int]) -> Hashable:
    steps = trace.recording.pick_steps(trace.handles)
    key = trace.rounding, *positions, *map(_variant_of, steps)
    if len(positions) == 1:
        return key
    # Which results share a launch goes by their sizes, and by the histories of the inputs.
    inputs = trace.recording.pick_inputs(trace.tensors)
    sizes = [_type_of(trace.handles[position])[0] for position in positions]
    size_pattern = [(sizes.index(size), [each[:-1] for each in sizes].index(size[:-1])) for size in sizes]
    return *key, *size_pattern, *[(tensor.requires_grad, tensor.grad_fn is None) for tensor in inputs]


def compute(trace: Trace, proxies: Sequence[Proxy]) -> Sequence[Tensor]:
    positions = []
    for proxy in proxies:
        handle = proxy.handle
        if handle is None or handle.tensor is not None:
            return _compute_apart(trace, proxies)
        positions.append(handle.position)
    if not positions:
        return ()

    decisions, key = trace.recording.decisions, _key(trace, positions)
    evaluation = decisions.get(key)
    if evaluation is None:
        try:
            evaluation = decisions.put(key, _evaluation(trace, positions))
        except Refusal:  # a true refusal is raised again below
            return evaluate([*map(trace.value_of, proxies)], trace.rounding)

    tensors, modes = trace.tensors, trace.modes
    for launch in evaluation.launches:
        program, inputs, numbers = launch.program, launch.tensors(tensors), launch.numbers_for(trace.handles)
        plan = None if is_watched() else router_of(program, modes.backend, modes.is_grad_enabled).plan(inputs)
        results = run_directly(plan, inputs, numbers) if plan else run_as_operator(program, inputs, numbers)
        tensors = [*tensors, *results[: len(program.results)]]
    return [source.tensor(tensors) for source in evaluation.outputs]


def _compute_apart(trace: Trace, proxies: Sequence[Proxy]) -> Sequence[Tensor]:
    """Some are arguments that are handed back, or have no handle."""
    if any(proxy.handle is None for proxy in proxies):
        return evaluate([*map(trace.value_of, proxies)], trace.rounding)
    computed = iter(compute(trace, [proxy for proxy in proxies if proxy.handle.tensor is None]))
    return [next(computed) if proxy.handle.tensor is None else proxy.handle.tensor for proxy in proxies]
