"""Compiling and launching Triton kernels. Every use of Triton's runtime and compiler is here.

Callers state each argument's type and alignment themselves. So Triton's binder, which costs more than a small kernel
runs for, is never called; no size or value is specialised on by accident; and a number can be float64.
"""

import copy
import dataclasses
import hashlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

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
Integers = int | tuple["Integers", ...]  # sizes and strides, nested as a kernel takes them
Dividers = tuple[tuple[int, int, int], ...]  # plain tuples, since Triton's launcher takes no others


@dataclass(frozen=True)
class Pointer:
    dtype: torch.dtype
    aligned: bool = True  # to 16 bytes


ArgumentType = Pointer | torch.dtype | tuple["ArgumentType", ...]  # a dtype stands for a scalar


@dataclass(frozen=True)
class Kernel:
    """One specialisation of a Triton function, whose constexpr parameters come last."""

    function: triton.JITFunction
    arguments: tuple[ArgumentType, ...]  # for each run-time parameter
    constants: tuple[Hashable, ...]
    warps: int = 4
    # The assembler uses the registers that let so many blocks share an SM. Left to itself, it may spill a few to fit
    # more blocks, or take a few too many for the blocks that a grid counts on.
    resident: int | None = None

    def compile(self, target: GPUTarget) -> CompiledKernel:
        names = self.function.arg_names
        types = [_signature(each) for each in self.arguments] + ["constexpr"] * len(self.constants)
        constant_names = names[len(self.arguments) :]
        source = _Source(
            self.function,
            dict(zip(names, types, strict=True)),
            dict(zip(constant_names, self.constants, strict=True)),
            {path: [["tt.divisibility", 16]] for path in _aligned(self.arguments)},
        )
        return triton.compile(source, target, self._options(target))

    def _options(self, target: GPUTarget) -> dict[str, int | None]:
        options: dict[str, int | None] = {
            "num_warps": self.warps,
            "num_stages": 1,
            # Two steps as one FMA would make `square - x * x` negative. Formulas ask for their own.
            "enable_fp_fusion": False,
            "sanitize_overflow": False,  # its checks take time to compile, only to be dropped
        }
        if target.backend == "cuda":
            options["maxnreg"] = _registers(self.warps * self.resident) if self.resident else None
            options["enable_reflect_ftz"] = False  # or libdevice flushes subnormals
        return options


def _registers(warps: int) -> int:
    """The most that a thread can have, if this many warps share an SM. They are handed out 8 at a time."""
    return min(2048 // warps // 8 * 8, 255)


class _Source(ASTSource):
    def hash(self) -> str:
        """Triton keys a function inside a constant by its name alone, and would serve it stale after an edit."""
        keys = [super().hash(), *_formula_keys(tuple(self.constants.values()))]
        return hashlib.sha256("".join(keys).encode()).hexdigest()


def _formula_keys(constant: object) -> Iterator[str]:
    """A digest of the source of each Triton function in a constant."""
    if isinstance(constant, triton.JITFunction):
        yield constant.cache_key
    elif dataclasses.is_dataclass(constant):
        yield from _formula_keys(tuple(vars(constant).values()))
    elif isinstance(constant, tuple):
        for part in constant:
            yield from _formula_keys(part)


def _signature(argument: ArgumentType) -> str | tuple[object, ...]:
    if isinstance(argument, tuple):
        return tuple(map(_signature, argument))
    if isinstance(argument, Pointer):
        return "*" + _SIGNATURE_NAMES[argument.dtype]
    return _SIGNATURE_NAMES[argument]


def _aligned(argument: ArgumentType, path: tuple[int, ...] = ()) -> Iterator[tuple[int, ...]]:
    """The path through nested tuples to each aligned pointer."""
    if isinstance(argument, tuple):
        for i, part in enumerate(argument):
            yield from _aligned(part, (*path, i))
    elif isinstance(argument, Pointer) and argument.aligned:
        yield path


class _EntryPoint(NamedTuple):
    """`run(blocks, 1, 1, stream, *fixed, *arguments)` launches a kernel."""

    run: Callable[..., None]
    fixed: tuple[object, ...]
    takes_a_tuple: bool = False  # of the arguments


def _entry_point(compiled: CompiledKernel) -> _EntryPoint:
    """Triton's launcher for CUDA spends a sixth of a call's time in Python, on scratch memory that we never need.

    What it then passes to its C function differs between versions. So it is asked, and the function is called directly.
    """
    launcher = compiled.run
    usual = _EntryPoint(launcher, (compiled.function, compiled.packed_metadata, None, None, None))
    if type(launcher).__name__ != "CudaLauncher" or compiled.metadata.instrumentation_mode:
        return usual
    if launcher.global_scratch_size or launcher.profile_scratch_size:
        return usual

    passed: list[object] = []
    spy = copy.copy(launcher)
    spy.launch = lambda *given: passed.extend(given)
    spy("blocks", 1, 1, "stream", *usual.fixed, "argument")
    match passed:
        case "blocks", 1, 1, "stream", *fixed, ("argument" | ("argument",)) as last:
            return _EntryPoint(launcher.launch, tuple(fixed), takes_a_tuple=type(last) is tuple)
    return usual


@lru_cache(maxsize=2**14)  # hours of compiling: Triton unloads a dropped kernel, which a CUDA graph may still hold
def load(kernel: Kernel, device: torch.device) -> Launch:
    """Compile the kernel for the device. It launches there, on the current stream, whichever device is current."""
    constants = kernel.constants
    if triton.knobs.runtime.interpret:
        return lambda blocks, *arguments: kernel.function[(blocks,)](*arguments, *constants)

    # All that a launch needs is looked up here, once.
    driver = triton.runtime.driver.active
    hooks = triton.knobs.runtime
    current_device, current_stream = driver.get_current_device, driver.get_current_stream
    index = current_device() if device.index is None else device.index
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        compiled = kernel.compile(driver.get_current_target())
        run, fixed, takes_a_tuple = _entry_point(compiled)  # loads the binary

    def launch(blocks: int, *arguments: object) -> None:
        if current_device() != index:
            with torch.cuda.device(index):
                launch(blocks, *arguments)
        elif getattr(hooks.launch_enter_hook, "calls", True):  # a profiler of Triton's is listening
            compiled[blocks, 1, 1](*arguments, *constants)
        elif takes_a_tuple:
            run(blocks, 1, 1, current_stream(index), *fixed, arguments + constants)
        else:
            run(blocks, 1, 1, current_stream(index), *fixed, *arguments, *constants)

    return launch


def index_type(largest: int) -> torch.dtype:
    """For offsets up to `largest`, with room for the masked lanes of a last block."""
    return torch.int32 if largest < 2**31 - 2**16 else torch.int64


def served_counts(count: int, largest: int) -> range:
    """The numbers of elements for which `index_type` is the same as for this one, whose offsets reach `largest`."""
    most = count * 2**30 // (largest + 1) - 2**16  # offsets grow at most twice as fast as the count
    return range(1, most) if count < most else range(count, count + 1)


def dividers(sizes: Sequence[int]) -> Dividers:
    """What `unravel` takes, for sizes from the innermost. The outermost needs none.

    Each is a size, with the multiplier and the shift that divide by it (Granlund and Montgomery 1994).
    """
    result = []
    for size in sizes[:-1]:
        shift = (size - 1).bit_length()
        multiplier = (2**32 * (2**shift - size)) // size + 1
        if multiplier >= 2**31:  # it travels as a signed integer
            multiplier -= 2**32
        result.append((size, multiplier, shift))
    return tuple(result)


def typed(integers: tuple[Integers, ...], dtype: torch.dtype) -> tuple[ArgumentType, ...]:
    """The argument types of nested tuples of integers."""
    return tuple(typed(part, dtype) if isinstance(part, tuple) else dtype for part in integers)
