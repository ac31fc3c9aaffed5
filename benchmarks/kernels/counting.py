"""Counts the bytes that a step moves and holds, on CPU tensors, as if a GPU ran it.

Torch's operators run, and are read from its execution trace. Triton kernels do not run: ours, Liger's and Inductor's
are counted by the tensors that they are given.
"""

import gc
import inspect
import json
import math
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from torch.profiler import ExecutionTraceObserver, ProfilerActivity, profile
from torch.utils._pytree import tree_leaves

from ..harness.timing import Call
from .launches import replaced_loader

_PRODUCT = re.compile(r"mm$|attention|convolution|embedding")  # the same for every contender
_ONLY_ALLOCATES = re.compile(r"empty|^_unsafe_view$|^resize_$|^_local_scalar_dense$")
_IGNORES_FIRST_INPUT = re.compile(r"^(copy_|fill_|zero_|new_.*|.*_like)$")
_launches: list[int] = []  # the bytes of each. Inductor keeps its kernels, so they outlive one count


class Counts(NamedTuple):
    moved: int  # bytes, outside matrix products, attention, convolutions and embeddings
    launches: int  # of the kernels that move them
    kept: int  # bytes that forward allocates and does not free, its result included
    peak: int  # the most bytes that the step holds at once


def _nbytes(shape: Iterable[int], strides: Iterable[int], itemsize: int) -> int:
    """An expanded dimension counts once."""
    return itemsize * math.prod(size if stride else min(size, 1) for size, stride in zip(shape, strides, strict=True))


def _size_of(tensor: torch.Tensor) -> int:
    return _nbytes(tensor.shape, tensor.stride(), tensor.itemsize)


def _distinct_bytes(tensors: Iterable[torch.Tensor]) -> int:
    """Our kernels may be given both a tensor and a slice of it. NumPy marks the bytes, since it leaves no trace."""
    is_touched = {}  # each byte of each storage
    for tensor in tensors:
        storage = tensor.untyped_storage()
        marks = is_touched.setdefault(storage.data_ptr(), np.zeros(storage.nbytes(), bool))
        from_first_element = marks[tensor.itemsize * tensor.storage_offset() :]
        strides_in_bytes = [tensor.itemsize * stride for stride in tensor.stride()]
        as_strided(from_first_element, (*tensor.shape, tensor.itemsize), (*strides_in_bytes, 1))[...] = True
    return sum(int(np.count_nonzero(marks)) for marks in is_touched.values())


class _TracedTensor(NamedTuple):
    """The fields of a tensor's value in an execution trace."""

    id: int
    storage: int
    offset: int
    elements: int
    itemsize: int
    device: str


def _traced_sizes(side: dict[str, list]) -> list[int]:
    """Of each tensor among the inputs or the outputs of a traced operator."""
    sizes = []
    for kind, *argument in zip(side["types"], side["values"], side["shapes"], side["strides"], strict=True):
        if "Tensor" not in kind:
            continue
        tensors = zip(*argument, strict=True) if "List[Tensor" in kind else [argument]
        for value, shape, strides in tensors:
            if len(value) == len(_TracedTensor._fields):  # or it is None
                sizes.append(_nbytes(shape, strides, _TracedTensor(*value).itemsize))
    return sizes


def _operator_with_a_kernel(node: dict[str, Any]) -> Any:
    """The node's ATen operator, unless that is only made of others."""
    attributes = {each["name"]: each["value"] for each in node["attrs"]}
    found = re.match(r"aten::(?P<name>\w+)\.?(?P<overload>\w*)\(", attributes.get("op_schema", ""))
    if not found:
        return None
    operator = getattr(getattr(torch.ops.aten, found["name"]), found["overload"] or "default")
    has_kernel = operator.has_kernel_for_dispatch_key
    is_composed = has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU")  # silu_backward has both
    return None if is_composed else operator


def _json_from(write: Callable[[str], object]) -> Any:
    """What `write` puts in the file that it is told."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        write(str(path))
        return json.loads(path.read_text())


def _moved_by_torch(call: Call) -> Iterator[int]:
    """The bytes of each operator. Those that another operator calls are part of it."""

    def trace(path: str) -> None:
        observer = ExecutionTraceObserver().register_callback(path)
        observer.start()
        try:
            call()
        finally:
            observer.unregister_callback()

    within_a_kernel = set()
    for node in sorted(_json_from(trace)["nodes"], key=lambda node: node["id"]):
        caller = node["ctrl_deps"]
        if caller in within_a_kernel:
            within_a_kernel.add(node["id"])
            continue
        operator = _operator_with_a_kernel(node)
        if operator is None:
            continue
        within_a_kernel.add(node["id"])
        name = node["name"].removeprefix("aten::")
        if operator.is_view or _PRODUCT.search(name) or _ONLY_ALLOCATES.search(name):
            continue
        inputs = _traced_sizes(node["inputs"])
        read = inputs[1:] if _IGNORES_FIRST_INPUT.match(name) else inputs
        yield sum(read) + sum(_traced_sizes(node["outputs"]))


def _bytes_held(call: Call) -> list[int]:
    """After each allocation and each release. A product counts as one, since its scratch depends on the processor."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        result = call()
    del result
    events = _json_from(profiler.export_chrome_trace)["traceEvents"]
    changes = [0]
    end_of_product = -math.inf
    for event in sorted(events, key=lambda event: event["ts"]):
        name = event["name"]
        is_in_product = event["ts"] <= end_of_product
        if name == "[memory]" and is_in_product:
            changes[-1] += event["args"]["Bytes"]
        elif name == "[memory]":
            changes.append(event["args"]["Bytes"])
        elif not is_in_product and name.startswith("aten::") and _PRODUCT.search(name):
            changes.append(0)
            end_of_product = event["ts"] + event["dur"]
    return list(accumulate(changes))


def _moved_by_peer(source: str, arguments: Iterable[object]) -> int:
    """A tensor that the kernel's source both loads and stores counts twice."""
    signature = re.search(r"^def \w+\((.*?)\):$", source, re.MULTILINE | re.DOTALL)[1]
    parameters = re.findall(r"(\w+)[^,]*", signature)
    moved = 0
    for name, argument in zip(parameters, arguments, strict=False):
        if torch.is_tensor(argument):
            is_updated = all(re.search(rf"tl\.{access}\({name}\b", source) for access in ("load", "store"))
            moved += _size_of(argument) * (2 if is_updated else 1)
    return moved


@contextmanager
def _kernels_skipped() -> Iterator[None]:
    """Each launch of a Triton kernel only notes its bytes. Inductor writes such kernels for CPU tensors too."""
    import triton
    from torch._inductor import async_compile, config

    from .assembly import as_if_on

    def ours(blocks: int, *arguments: object) -> None:
        _launches.append(_distinct_bytes(filter(torch.is_tensor, tree_leaves(arguments))))

    def peer(source: str) -> Callable[..., None]:
        return lambda *arguments, **options: _launches.append(_moved_by_peer(source, arguments))

    def ligers(kernel: Any, grid: object) -> Callable[..., None]:
        return peer(re.sub(r"\s*#.*", "", inspect.getsource(kernel.fn)))

    def inductors(self: object, name: str, source: str, device_str: str = "") -> SimpleNamespace:
        return SimpleNamespace(run=peer(source))

    uncached = {"fx_graph_cache": False, "compile_threads": 1}
    with ExitStack() as stack:
        for context in (
            replaced_loader(lambda kernel, device: ours),
            mock.patch.object(triton.KernelInterface, "__getitem__", ligers),
            mock.patch.object(async_compile.AsyncCompile, "triton", inductors),
            config.patch(cpu_backend="triton", force_pointwise_cat=True, **uncached),  # as on a GPU
            as_if_on("sm_90"),
        ):
            stack.enter_context(context)
        yield


def count(forward: Call, step: Call) -> Counts:
    """`step` is `forward` and then backward, and leaves nothing behind."""
    with _kernels_skipped():
        step()
        gc.collect()
        kept = _bytes_held(forward)[-1]
        peak = max(_bytes_held(step))
        _launches.clear()
        moved = list(_moved_by_torch(step)) + _launches
    return Counts(sum(moved), len(moved), kept, peak)
