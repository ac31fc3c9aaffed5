"""Records a run as a program, through `nv.fuse`'s proxies, and calls that program."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat import is_direct, is_view, shares_storage
from .._fuse.printing import describe
from .._fuse.proxy import Proxy
from .._fuse.trace import Trace
from .._ir.program import Program
from .._ir.shapes import broadcast
from .._ops.random import draw_seed
from .._runtime.autograd import run_into
from .._runtime.destination import is_writable
from .._runtime.plan import needs_of, plan_for
from .._runtime.run import run
from .guards import MODULE
from .nodes import Declined, Node, Registers

SEED = MODULE  # no run reads this register, so its number is free to stand for dropout's seed
_SOME_SEED = torch.zeros((), dtype=torch.int64, device="cpu")


class Fused(NamedTuple):
    program: Program
    sources: tuple[int, ...]  # the register of each of its tensors
    numbers: list[Any]
    device: torch.device
    out: int | None  # the register that it overwrites

    def execute(self, registers: Registers) -> Tensor:
        program, sources, numbers, device, out = self
        tensors = [draw_seed(device) if source == SEED else registers[source] for source in sources]
        if out is None:
            return run(program, tensors, numbers)[0]
        return _overwrite(program, tensors, numbers, registers[out])

    def __str__(self) -> str:
        names = iter("xyzuvw" if len(self.sources) <= 6 else [f"x{i}" for i in range(len(self.sources))])
        text = describe(self.program, ["" if source == SEED else next(names) for source in self.sources], self.numbers)
        return text.replace("\n", "; ") if self.out is None else text.replace("copy(x)", "x") + ", in place"


def _overwrite(program: Program, tensors: list[Tensor], numbers: list[Any], out: Tensor) -> Tensor:
    """As in-place operations do, so that every alias of `out` sees the result."""
    others, needs, is_plain = tensors[1:], needs_of(tensors), is_direct(tensors)
    if (
        is_plain
        and tensors[0] is out
        and is_writable(out)
        and not (needs and (is_view(out) or (out.is_leaf and out.requires_grad)))
        and not any(shares_storage(out, other) or other.device != out.device for other in others)
        and (not others or broadcast(tensor.shape for tensor in tensors) == tuple(out.shape))
    ):
        run_into(program, tensors, numbers, out)
        return out
    if needs:
        gradient = plan_for(program, tensors, needs).gradient if is_plain else None
        kept = gradient.kept if gradient else range(len(tensors))
        tensors = [t.clone() if slot in kept and shares_storage(t, out) else t for slot, t in enumerate(tensors)]
    return out.copy_(run(program, tensors, numbers)[0])


def _record_dropout(input: Proxy, p: float, training: bool, inplace: bool) -> Tensor:
    if not 0 <= p <= 1 or not input.is_floating_point():
        raise ValueError("dropout's arguments are not valid")
    if not (training and p):
        return input
    result = record_dropout(input, float(p), _SOME_SEED)
    return Proxy.overwrite(input, result, "dropout") if inplace else result


def record_run(nodes: Sequence[Node], inputs: dict[int, Any], written: Collection[int] = ()) -> Fused:
    """Raises `Declined` at the first node that `nv.fuse` does not take. At most one input is `written`."""
    trace = Trace()
    # Detached, since two registers may hold one tensor in this call and two in the next.
    sources = {register: value.detach() for register, value in inputs.items() if isinstance(value, Tensor)}
    values: dict[int, Any] = inputs | {register: trace.argument(source) for register, source in sources.items()}
    values |= {register: values[register].clone() for register in written}
    registers = {id(source): register for register, source in (sources | {SEED: _SOME_SEED}).items()}
    for node in nodes:
        operands: list[Any] = [values[operand] for operand in node.operands]
        if not any(isinstance(operand, Proxy) for operand in operands):
            raise Declined(f"{node.name} has no tensor", node)
        try:
            result = values[node.result] = (_record_dropout if node.drops else node.function)(*operands)
        except Exception as error:
            raise Declined(str(error).removeprefix("fuse: "), node) from error
        if not isinstance(result, Proxy) or any(id(source) not in registers for source in trace.sources.values()):
            raise Declined(f"{node.name} is not simply elementwise", node)
    last = values[nodes[-1].result]
    program, read, numbers = trace.call((last.position,))
    return Fused(program, tuple(registers[id(t)] for t in read), numbers, last.device, next(iter(written), None))
