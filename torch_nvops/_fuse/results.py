"""Computes the results of a fused function. How is decided once, and stored on the recording."""

from collections.abc import Hashable, Iterable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor

from .._ir.graph import picker
from .._ir.value import Refusal
from .._record.launches import Launch, Source, source_of, sources_of
from .._record.modes import Modes
from .._runtime.autograd import run_directly
from .._runtime.histories import histories_pass_none_on
from .._runtime.run import run_as_operator
from .evaluate import evaluate, inputs_of_only_some, launches_of
from .proxy import Proxy
from .trace import Trace

_variant_of = attrgetter("signature.variant")
_type_of = attrgetter("signature.type")
_trail_index_of = attrgetter("trail_index")
_history_of = attrgetter("requires_grad", "is_leaf")


class _Evaluation(NamedTuple):
    launches: Sequence[Launch]
    outputs: Sequence[Source]  # among the tape's tensors, followed by the results of the launches
    is_one_result: bool  # of one launch, as it is
    apart: Sequence[int]  # the positions of the inputs that get a gradient from only some results of a launch

    def suits(self, tensors: Sequence[Any]) -> bool:
        return histories_pass_none_on(map(tensors.__getitem__, self.apart))


def _evaluation(trace: Trace, positions: Sequence[int]) -> _Evaluation:
    values = trace.expand(positions, trace.values)
    wanted = [values[position] for position in positions]
    given = {value: position for position, value in values.items() if trace.tensors[position] is not None}
    launches, count = [], len(trace.tensors)
    sources = sources_of({position: value for value, position in given.items()}, values.values())
    apart = []
    for group in launches_of(wanted):
        launches.append(Launch(group, trace, values, trace.rounding))
        if len(group) > 1 and trace.modes.is_grad_enabled:
            apart += [sources[id(tensor)].position for tensor in inputs_of_only_some(group)]
        given |= {value: place for place, value in enumerate(group, count)}
        count += len(group)
    outputs = [source for value in wanted if (source := source_of(value, given))]
    if len(outputs) < len(wanted):
        raise Refusal("a result is no view of an input or of a launch's result")
    is_one_result = len(launches) == 1 and outputs == [Source(len(trace.tensors))]
    return _Evaluation(launches, outputs, is_one_result, apart)


def _key(trace: Trace, positions: Sequence[int]) -> Hashable:
    steps = trace.recording.pick_steps(trace.handles)
    key = trace.rounding, *positions, *map(_variant_of, steps)
    if len(positions) == 1:
        return key
    # Which results share a launch goes by their sizes, and by the histories of the inputs.
    inputs = trace.recording.pick_inputs(trace.tensors)
    sizes = [_type_of(trace.handles[position])[0] for position in positions]
    size_pattern = [(sizes.index(size), [each[:-1] for each in sizes].index(size[:-1])) for size in sizes]
    return *key, *size_pattern, *map(_history_of, inputs)


def _launched(launch: Launch, modes: Modes, tensors: Sequence[Any], numbers: Sequence[Any]) -> Sequence[Tensor]:
    """Its results, perhaps with more after them."""
    inputs = launch.tensors(tensors)
    plan = launch.direct_plan(modes, inputs)
    return run_directly(plan, inputs, numbers) if plan else run_as_operator(launch.program, inputs, numbers)


def _run(evaluation: _Evaluation, modes: Modes, tensors: Sequence[Any], numbers: Iterable[Any]) -> Sequence[Tensor]:
    """`tensors` go by position on the tape, and `numbers` by launch."""
    for launch, own_numbers in zip(evaluation.launches, numbers, strict=True):
        results = _launched(launch, modes, tensors, own_numbers)
        tensors = [*tensors, *results[: len(launch.program.results)]]
    return [source.tensor(tensors) for source in evaluation.outputs]


class _Ending(NamedTuple):
    """An evaluation at the end of a trail, which has no tape."""

    evaluation: _Evaluation
    pick_tensors: Any  # from the arguments, as they lay on the tape
    scalar_pickers: Sequence[Any]  # for each launch, from the trail's scalars


def _ending(trace: Trace, evaluation: _Evaluation) -> _Ending:
    """Positions that none of the launches reads get the index 0."""
    arguments = {id(tensor): index for index, tensor in enumerate(trace.given)}
    steps = {id(handle): index for index, handle in trace.trail_handles.items()}
    by_position = [steps.get(id(handle), 0) for handle in trace.handles]
    scalar_pickers = [picker(launch.pick_carriers(by_position)) for launch in evaluation.launches]
    return _Ending(evaluation, picker([arguments.get(id(tensor), 0) for tensor in trace.tensors]), scalar_pickers)


def compute(trace: Trace, proxies: Sequence[Proxy]) -> Sequence[Tensor]:
    key = trace.rounding, *map(_trail_index_of, proxies)
    if len(proxies) > 1:
        key += tuple(map(_history_of, trace.given))
    ending = trace.waypoint.endings.get(key)
    if ending is None:
        return _compute_from_tape(trace, proxies, key)
    evaluation, pick_tensors, scalar_pickers = ending
    tensors = pick_tensors(trace.given)
    if evaluation.is_one_result:  # the usual case
        launch = evaluation.launches[0]
        return _launched(launch, trace.modes, tensors, launch.numbers_with(scalar_pickers[0](trace.scalars)))[:1]
    if evaluation.apart and not evaluation.suits(tensors):
        return _evaluated_afresh(trace, proxies)
    numbers = []
    for launch, pick in zip(evaluation.launches, scalar_pickers, strict=True):
        numbers.append(launch.numbers_with(pick(trace.scalars)))
    return _run(evaluation, trace.modes, tensors, numbers)


def _compute_from_tape(trace: Trace, proxies: Sequence[Proxy], trail_key: tuple[Any, ...]) -> Sequence[Tensor]:
    handles = [proxy.handle for proxy in proxies]
    if any(handle is None or handle.tensor is not None for handle in handles):
        return _compute_apart(trace, proxies)
    if not handles:
        return ()

    positions = [handle.position for handle in handles]
    decisions, key = trace.recording.decisions, _key(trace, positions)
    evaluation = decisions.get(key)
    if evaluation is None:
        try:
            evaluation = decisions.put(key, _evaluation(trace, positions))
        except Refusal:  # a true refusal is raised again below
            return _evaluated_afresh(trace, proxies)
    if not evaluation.suits(trace.tensors):
        return _evaluated_afresh(trace, proxies)
    if None not in trail_key:
        trace.waypoint.endings.put(trail_key, _ending(trace, evaluation))
    numbers = [launch.numbers_for(trace.handles) for launch in evaluation.launches]
    return _run(evaluation, trace.modes, trace.tensors, numbers)


def _evaluated_afresh(trace: Trace, proxies: Sequence[Proxy]) -> Sequence[Tensor]:
    return evaluate([*map(trace.value_of, proxies)], trace.rounding)


def _compute_apart(trace: Trace, proxies: Sequence[Proxy]) -> Sequence[Tensor]:
    """Some are arguments that are handed back, or have no handle."""
    if any(proxy.handle is None for proxy in proxies):
        return _evaluated_afresh(trace, proxies)
    computed = iter(compute(trace, [proxy for proxy in proxies if proxy.handle.tensor is None]))
    return [next(computed) if proxy.handle.tensor is None else proxy.handle.tensor for proxy in proxies]
