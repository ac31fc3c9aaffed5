"""A program as text for people.

t0 = x + bias
silu(t0) * t0
"""

from collections import Counter
from collections.abc import Sequence

from .._ir.op import NUMBER, TENSOR, Kind
from .._ir.program import Program, Step
from .._ops import casts, random, views
from .fills import whole_fill


def _operands_shown(step: Step) -> tuple[int, ...]:
    """Without those that give only a shape, strides or a seed."""
    if step.op.kind is Kind.RANDOM:
        return ()
    return step.operands[:1] if step.op is casts.retype else step.operands


def _changes_no_value(step: Step, program: Program) -> bool:
    if step.op is casts.retype:
        return step.type.dtype == program.steps[step.operands[0]].type.dtype
    return step.op in (casts.contiguous, casts.laid_out, whole_fill)


def _call(step: Step, arguments: list[str]) -> str:
    op, _, type, detail = step
    if op is views.take:
        stride = f":{detail.step}" if detail.step > 1 else ""
        return f"{arguments[0]}[..., {detail.start}:{detail.stop}{stride}]"
    if op is random.dropout:
        scale = float(arguments[2])
        probability = 1 - 1 / scale if scale else 1
        return f"dropout({arguments[0]}, {probability:.4g})"

    name = op.name
    if op in (casts.cast, casts.retype):
        name = str(type.dtype).removeprefix("torch.")
    elif op is views.place:
        ranges, _ = detail
        name = "cat" if ranges[0].step == 1 else "interleave"
    elif op.kind is Kind.STAGED:
        name = name.removesuffix("_over").removesuffix("_on_cpu")
        if detail.groups > 1:
            arguments.append(f"groups={detail.groups}")
        elif detail.rank != 0:
            arguments.append(f"dim={list(detail.dims)}")
    return f"{name}({', '.join(arguments)})"


def describe(program: Program, names: Sequence[str], numbers: Sequence[float]) -> str:
    """One expression, after a line for each intermediate that it uses twice."""
    uses = Counter([*program.results, *(operand for step in program.steps for operand in _operands_shown(step))])
    leaves = {TENSOR: iter(names), NUMBER: (f"{number:g}" for number in numbers)}
    lines: list[str] = []
    bare: list[str] = []
    nested: list[str] = []  # in brackets where an operator around it would need them
    for position, step in enumerate(program.steps):
        operands = _operands_shown(step)
        if step.op in leaves:
            text = as_operand = next(leaves[step.op])
        elif _changes_no_value(step, program):
            text, as_operand = bare[operands[0]], nested[operands[0]]
        elif step.op.sign:
            text = f" {step.op.sign} ".join(nested[operand] for operand in operands)
            as_operand = f"({text})"
        else:
            texts = nested if step.op is views.take else bare
            text = as_operand = _call(step, [texts[operand] for operand in operands])
        if step.operands and uses[position] > 1:
            name = f"t{len(lines)}"
            lines.append(f"{name} = {text}")
            text = as_operand = name
        bare.append(text)
        nested.append(as_operand)
    return "\n".join([*lines, ", ".join(bare[result] for result in program.results)])
