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
    return itemsize * math.prod(size if stride else min(size, 1) for size, stride in zip(shape, strides, strict=True))


def _size_of(tensor: torch.Tensor) -> int:
    return _nbytes(tensor.shape, tensor.stride(), tensor.itemsize)


def _distinct_bytes(tensors: Iterable[torch.Tensor]) -> int:
    """Our kernels may be given both a tensor and a slice of it. NumPy marks the bytes, since it leaves no trace."""
    marks = {}
    for tensor in tensors:
        storage, size = tensor.untyped_storage(), tensor.itemsize
        own = marks.setdefault(storage.data_ptr(), np.zeros(storage.nbytes(), bool))
        strides = [*(size * stride for stride in tensor.stride()), 1]
        as_strided(own[size * tensor.storage_offset() :], (*tensor.shape, size), strides)[...] = True
    return sum(int(np.count_nonzero(own)) for own in marks.values())


def _traced_sizes(side: dict[str, list]) -> list[int]:
    """Of each tensor among the inputs or the outputs of a traced operator."""
    sizes = []
    for kind, value, shape, strides in zip(*map(side.get, ("types", "values", "shapes", "strides")), strict=True):
        tensors = zip(value, shape, strides, strict=True) if "List[Tensor" in kind else [(value, shape, strides)]
        if "Tensor" in kind:  # a tensor's value is (id, storage, offset, elements, bytes of each, device)
            sizes += [_nbytes(shape, strides, value[4]) for value, shape, strides in tensors if len(value) == 6]
    return sizes


def _overload(node: dict[str, Any]) -> Any:
    """The ATen operator of a node that has a kernel of its own."""
    schema = {each["name"]: each["value"] for each in node["attrs"]}.get("op_schema", "")
    if found := re.match(r"aten::(\w+)\.?(\w*)\(", schema):
        overload = getattr(getattr(torch.ops.aten, found[1]), found[2] or "default")
        has = overload.has_kernel_for_dispatch_key
        if has("CPU") or not has("CompositeImplicitAutograd"):  # silu_backward has both
            return overload
    return None


def _written(write: Callable[[str], object]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        write(path := f"{folder}/trace.json")
        return json.loads(Path(path).read_text())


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
    for node in sorted(_written(trace)["nodes"], key=lambda node: node["id"]):
        if node["ctrl_deps"] in within_a_kernel:
            within_a_kernel.add(node["id"])
        elif overload := _overload(node):
            within_a_kernel.add(node["id"])
            name = node["name"].removeprefix("aten::")
            if not (overload.is_view or _PRODUCT.search(name) or _ONLY_ALLOCATES.search(name)):
                read = _traced_sizes(node["inputs"])[1 if _IGNORES_FIRST_INPUT.match(name) else 0 :]
                yield sum(read) + sum(_traced_sizes(node["outputs"]))


def _bytes_held(call: Call) -> list[int]:
    """After each allocation and each release. A product counts as one, since its scratch depends on the processor."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        result = call()
    del result
    changes, end_of_product = [0], -math.inf
    for event in sorted(_written(profiler.export_chrome_trace)["traceEvents"], key=lambda event: event["ts"]):
        name, is_in_product = event["name"], event["ts"] <= end_of_product
        if name == "[memory]":
            changes.append(event["args"]["Bytes"] + (changes.pop() if is_in_product else 0))
        elif not is_in_product and name.startswith("aten::") and _PRODUCT.search(name):
            changes.append(0)
            end_of_product = event["ts"] + event["dur"]
    return list(accumulate(changes))


def _moved_by_peer(source: str, arguments: Iterable[object]) -> int:
    """A tensor that the kernel's source both loads and stores counts twice."""
    names = re.findall(r"(\w+)[^,]*", re.search(r"^def \w+\((.*?)\):$", source, re.M | re.S)[1])
    tensors = {name: each for name, each in zip(names, arguments, strict=False) if torch.is_tensor(each)}
    twice = [name for name in tensors if all(re.search(rf"tl\.{way}\({name}\b", source) for way in ("load", "store"))]
    return sum(_size_of(tensors[name]) for name in (*tensors, *twice))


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
        kept, peak = _bytes_held(forward)[-1], max(_bytes_held(step))
        _launches.clear()
        moved = list(_moved_by_torch(step)) + _launches
    return Counts(sum(moved), len(moved), kept, peak)
