"""A program as text for people."""

from collections.abc import Sequence
from typing import Any

from .._ir.op import NUMBER, TENSOR, Kind
from .._ir.program import Program, Step
from .._ops import casts, random, views
from .fills import whole_fill


def _call(step: Step, arguments: list[str]) -> str:
    op, _, type, detail = step
    if op in (casts.contiguous, whole_fill):
        return arguments[0]
    if op is views.take:
        return f"{arguments[0]}[..., {detail.start}:{detail.stop}{f':{detail.step}' * (detail.step > 1)}]"
    if op is random.dropout:
        return f"dropout({arguments[0]}, {1 - 1 / scale if (scale := float(arguments[2])) else 1:.4g})"
    if op in (casts.cast, casts.retype):
        return f"{str(type.dtype).removeprefix('torch.')}({arguments[0]})"
    if op.kind is Kind.RANDOM:
        return f"{op.name}()"
    if op.kind is Kind.STAGED:
        if detail.groups > 1:
            arguments.append(f"groups={detail.groups}")
        elif detail.rank != 0:
            arguments.append(f"dim={list(detail.dims)}")
        return f"{op.name.removesuffix('_over').removesuffix('_on_cpu')}({', '.join(arguments)})"
    name = ("cat" if detail[0][0].step == 1 else "interleave") if op is views.place else op.name
    return f"{name}({', '.join(arguments)})"


def describe(program: Program, names: Sequence[str], numbers: Sequence[Any]) -> str:
    """One expression, after a line for each intermediate that it uses twice."""
    uses = [*(o for step in program.steps if step.op.kind is not Kind.RANDOM for o in step.operands), *program.results]
    leaves = {TENSOR: iter(names), NUMBER: (f"{number:g}" for number in numbers)}
    lines: list[str] = []
    bare: list[str] = []
    nested: list[str] = []  # in brackets where an operator around it would need them
    for position, step in enumerate(program.steps):
        sign = step.op.sign
        if step.op in leaves:
            text = next(leaves[step.op])
        elif sign:
            text = f" {sign} ".join(nested[operand] for operand in step.operands)
        else:
            text = _call(step, [(nested if step.op is views.take else bare)[operand] for operand in step.operands])
        if step.operands and uses.count(position) > 1:
            lines.append(f"t{len(lines)} = {text}")
            text, sign = f"t{len(lines) - 1}", None
        bare.append(text)
        nested.append(f"({text})" if sign else text)
    return "\n".join([*lines, ", ".join(bare[result] for result in program.results)])
