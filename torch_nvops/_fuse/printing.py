"""A program as text for people."""

from collections.abc import Sequence
from typing import Any

from .._ir.program import Program

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_SIGNS |= {"gt": ">", "ge": ">=", "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}


def describe(program: Program, names: Sequence[str], numbers: Sequence[Any]) -> str:
    """One expression, after a line for each intermediate that it uses twice."""
    uses = [*(o for step in program.steps if step.name != "keep" for o in step.operands), *program.results]
    leaves = {"tensor": iter(names), "number": (f"{number:g}" for number in numbers)}
    lines: list[str] = []
    bare: list[str] = []
    nested: list[str] = []  # in brackets where an operator around it would need them
    for position, (name, operands, kind, detail) in enumerate(program.steps):
        arguments = [bare[operand] for operand in operands]
        if name in leaves:
            text = next(leaves[name])
        elif name in _SIGNS:
            text = f" {_SIGNS[name]} ".join(nested[operand] for operand in operands)
        elif name == "contiguous":
            text = arguments[0]
        elif name == "power":
            text = f"{nested[operands[0]]} ** {detail}"
        elif name == "dropout":
            text = f"dropout({arguments[0]}, {1 - 1 / scale if (scale := float(arguments[2])) else 1:.4g})"
        elif name in ("cast", "retype"):
            text = f"{str(kind.dtype).removeprefix('torch.')}({arguments[0]})"
        else:
            text = f"{detail if name == 'root' else name}({', '.join(arguments)})"
        is_operator = name in _SIGNS or name == "power"
        if operands and uses.count(position) > 1:
            lines.append(f"t{len(lines)} = {text}")
            text, is_operator = f"t{len(lines) - 1}", False
        bare.append(text)
        nested.append(f"({text})" if is_operator else text)
    return "\n".join([*lines, ", ".join(bare[result] for result in program.results)])
