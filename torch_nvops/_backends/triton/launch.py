"""Compiling and launching Triton kernels. Every use of Triton's runtime and compiler is here.

Callers state each argument's type and alignment themselves. So Triton's binder, which costs more than a small kernel
runs for, is never called; no size or value is specialised on by accident; and a number can be float64.
"""

import dataclasses
import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

TRITON_TYPES = {
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float32: tl.float32,
    torch.float64: tl.float64,
    torch.bool: tl.int1,
    torch.uint8: tl.uint8,
    torch.int8: tl.int8,
    torch.int16: tl.int16,
    torch.int32: tl.int32,
    torch.int64: tl.int64,
}
_SIGNATURE_NAMES = dict(
    zip(TRITON_TYPES, ("fp16", "bf16", "fp32", "fp64", "u1", "u8", "i8", "i16", "i32", "i64"), strict=True)
)

Launch = Callable[..., None]  # takes the number of blocks, then the kernel's run-time arguments


@dataclass(frozen=True)
class Pointer:
    dtype: torch.dtype
    aligned: bool = True  # to 16 bytes


@dataclass(frozen=True)
class Kernel:
    """One specialisation of a Triton function, whose constexpr parameters come last."""

    function: Any
    arguments: tuple[Any, ...]  # for each run-time parameter: a Pointer, a scalar's dtype, or a tuple of such
    constants: tuple[Any, ...]
    warps: int = 4
    # The assembler uses the registers that let so many blocks share an SM. Left to itself, it may spill a few to fit
    # more blocks, or take a few too many for the blocks that a grid counts on.
    resident: int | None = None

    def compile(self, target: GPUTarget) -> CompiledKernel:
        types = [*map(_signature, self.arguments), *["constexpr"] * len(self.constants)]
        names = self.function.arg_names
        source = _Source(
            self.function,
            dict(zip(names, types, strict=True)),
            dict(zip(names[len(self.arguments) :], self.constants, strict=True)),
            {path: [["tt.divisibility", 16]] for path in _aligned(self.arguments)},
        )
        # Contracting two steps into an FMA would make `square - x * x` negative. Formulas ask for their own.
        options: dict[str, Any] = {"num_warps": self.warps, "num_stages": 1, "enable_fp_fusion": False}
        options["sanitize_overflow"] = False  # its checks take time to compile, only to be dropped
        if target.backend == "cuda":
            options["maxnreg"] = _registers(self.warps * self.resident) if self.resident else None
            options["enable_reflect_ftz"] = False  # or libdevice flushes subnormals
        return triton.compile(source, target, options)


def _registers(warps: int) -> int:
    """The most that a thread can have, if this many warps share an SM. They are handed out 8 at a time."""
    return min(2048 // warps // 8 * 8, 255)


class _Source(ASTSource):
    def hash(self) -> str:
        """Triton keys a function inside a constant by its name alone, and would serve it stale after an edit."""
        keys = [super().hash(), *_formula_keys(tuple(self.constants.values()))]
        return hashlib.sha256("".join(keys).encode()).hexdigest()


def _formula_keys(constant: Any) -> Iterator[str]:
    if isinstance(constant, triton.JITFunction):
        yield constant.cache_key
    elif isinstance(constant, tuple) or dataclasses.is_dataclass(constant):
        for part in constant if isinstance(constant, tuple) else vars(constant).values():
            yield from _formula_keys(part)


def _signature(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return tuple(map(_signature, argument))
    return f"*{_SIGNATURE_NAMES[argument.dtype]}" if isinstance(argument, Pointer) else _SIGNATURE_NAMES[argument]


def _aligned(argument: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[int, ...]]:
    if isinstance(argument, tuple):
        for i, part in enumerate(argument):
            yield from _aligned(part, (*path, i))
    elif isinstance(argument, Pointer) and argument.aligned:
        yield path


@lru_cache(maxsize=2**14)  # hours of compiling: Triton unloads a dropped kernel, which a CUDA graph may still hold
def load(kernel: Kernel, device: torch.device) -> Launch:
    """Compile the kernel for the device. It launches there, on the current stream, whichever device is current."""
    constants = kernel.constants
    if triton.knobs.runtime.interpret:
        return lambda blocks, *arguments: kernel.function[(blocks,)](*arguments, *constants)

    driver, hooks = triton.runtime.driver.active, triton.knobs.runtime
    current_device, current_stream = driver.get_current_device, driver.get_current_stream
    index = current_device() if device.index is None else device.index
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        compiled = kernel.compile(driver.get_current_target())
        run = compiled.run  # loads the binary
    function, metadata = compiled.function, compiled.packed_metadata

    def launch(blocks: int, *arguments: Any) -> None:
        if current_device() != index:
            with torch.cuda.device(index):
                launch(blocks, *arguments)
        elif getattr(hooks.launch_enter_hook, "calls", True):  # a profiler of Triton's is listening
            compiled[blocks, 1, 1](*arguments, *constants)
        else:
            run(blocks, 1, 1, current_stream(index), function, metadata, None, None, None, *arguments, *constants)

    return launch


def index_type(largest: int) -> torch.dtype:
    """For offsets up to `largest`, with room for the masked lanes of a last block."""
    return torch.int32 if largest < 2**31 - 2**16 else torch.int64


def served_counts(count: int, largest: int) -> range:
    """The numbers of elements for which `index_type` is the same as for this one, whose offsets reach `largest`."""
    most = count * 2**30 // (largest + 1) - 2**16  # offsets grow at most twice as fast as the count
    return range(1, most) if count < most else range(count, count + 1)


def dividers(sizes: Sequence[int]) -> tuple[tuple[int, int, int], ...]:
    """What `unravel` takes, for sizes from the innermost: division by a product (Granlund and Montgomery 1994)."""
    result = []
    for size in sizes[:-1]:
        shift = (size - 1).bit_length()
        multiplier = (2**32 * (2**shift - size)) // size + 1
        result.append((size, multiplier - 2**32 * (multiplier >= 2**31), shift))  # it travels as a signed integer
    return tuple(result)


def typed(integers: Any, dtype: torch.dtype) -> Any:
    """The argument type of an integer, or of nested tuples of them."""
    return tuple(typed(part, dtype) for part in integers) if isinstance(integers, tuple) else dtype
