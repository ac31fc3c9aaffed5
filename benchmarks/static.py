"""Reports each kernel's instructions, registers, spills and access widths. It needs Triton, but no GPU."""

import argparse
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torch
import triton

from torch_nvops._backends.triton.launch import Kernel

from .harness.settings import CPU, MIB, name_of
from .kernels.assembly import TARGETS, Code, compile_for, disassemble, resources
from .kernels.launches import Launch, launches_of
from .reporting.tables import shown, table
from .workloads import EVERY_CASE
from .workloads.cases import Case, Data
from .workloads.contenders import train

_SIZE = 256 * MIB  # never written, so it takes no memory
_DTYPES = {name_of(dtype): dtype for dtype in (torch.bfloat16, torch.float16, torch.float32, torch.float64)}
_HEADER = (
    "case",
    "way",
    "kernel",
    "blocks",
    "instructions",
    "a byte",
    "registers",
    "spilled",
    "accesses",
    "in 16 bytes",
)
_METHOD = """\
Compiled ahead of time for {target} by Triton {version}, for results of {mib} MiB or the shape in the case's name.
Nothing here ran on a GPU.

- **Instructions** counts one thread's whole machine code, rarely taken branches included.
- **A byte** is that count for all threads, over the bytes that the operation must move. It is an upper bound. The row
  kernel's loop over tiles counts once for each tile; for code with any other loop, the figure is left out. An H100 can
  issue about 10 for each byte that it moves.
- **Spilled** is the bytes of a thread's registers that the compiler moved to memory.
- **Accesses** lists the loads and stores of global memory in the code, as number × bytes. **In 16 bytes** is the share
  of their bytes in the widest kind. It counts the narrow code for a tensor's last elements as if every block ran it."""


def launches_by_way(case: Case, data: Data) -> dict[str, list[Launch]]:
    forward = launches_of(lambda: case.ours(*data.inputs))
    both = launches_of(lambda: train(case.ours, data))
    return dict(zip(case.ways, (forward, both[len(forward) :]), strict=False))


def _issued(code: Code, kernel: Kernel, blocks: int, data: Data) -> int | None:
    """The instructions of one thread of every block, if the turns of its loops are known."""
    if not code.loops:
        return blocks * code.instructions
    if kernel.function.__name__ != "rows" or not code.in_loop or kernel.constants[0].has_chunks:
        return None
    if not data.grads[0].ndim:  # a loss: only the small stage that sums its rows has a loop
        return None
    tiles = data.elements // data.grads[0].shape[-1] // kernel.constants[0].rows
    return blocks * (code.instructions - code.in_loop) + tiles * code.in_loop


def _lines(case: Case, dtype: torch.dtype, target: str) -> Iterator[list[str]]:
    data = case.data(_SIZE, dtype, CPU, blank=True)
    for way, launches in launches_by_way(case, data).items():
        repeats = Counter((kernel, blocks) for kernel, blocks, _ in launches)  # RoPE turns two tensors alike
        for (kernel, blocks), count in repeats.items():
            forms = compile_for(kernel, target)
            code = disassemble(forms)
            issued = _issued(code, kernel, blocks, data)
            threads = count * kernel.warps * TARGETS[target].warp_size
            per_byte = issued and issued * threads / (case.bytes_per_element(way, dtype) * data.elements)
            yield [
                *(case.name, way, f"{count} × " * (count > 1) + kernel.function.__name__, str(blocks)),
                *(str(code.instructions), shown(per_byte, ".1f")),
                *map(str, resources(forms)),
                ", ".join(f"{count} × {width}" for width, count in sorted(code.widths.items(), reverse=True)),
                f"{code.wide_share:.0%}",
            ]


def report(names: list[str], dtypes: list[str], target: str) -> str:
    paragraphs = ["# Compiled kernels", _METHOD.format(target=target, version=triton.__version__, mib=_SIZE // MIB)]
    for dtype in dtypes:
        lines = [line for name in names for line in _lines(EVERY_CASE[name], _DTYPES[dtype], target)]
        paragraphs += [f"## {dtype}", table(_HEADER, lines, labels=3)]
    return "\n\n".join(paragraphs) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.static", description=__doc__)
    parser.add_argument(
        "--cases", nargs="+", choices=EVERY_CASE, default=list(EVERY_CASE), metavar="CASE", help="(all)"
    )
    parser.add_argument("--dtypes", nargs="+", choices=_DTYPES, default=["bfloat16"], help="(bfloat16)")
    parser.add_argument("--target", choices=TARGETS, default="sm_90", help="(%(default)s)")
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"), metavar="DIR", help="(%(default)s)")
    options = parser.parse_args()
    if triton.knobs.runtime.interpret:
        parser.error("unset TRITON_INTERPRET: interpreted kernels cannot be compiled")
    options.out.mkdir(parents=True, exist_ok=True)
    text = report(options.cases, options.dtypes, options.target)
    (options.out / "static.md").write_text(text, encoding="utf-8")
    print(text, end="")


if __name__ == "__main__":
    main()
