"""Finds what a function does that stand-ins for its values would not notice."""

import dis
import inspect
from functools import lru_cache
from types import CodeType, FrameType
from typing import NamedTuple

from .nodes import Refusal

_UNSEEN = {
    "PUSH_EXC_INFO": "has a `try` or `with` block",
    "STORE_GLOBAL": "writes a global",
    "DELETE_GLOBAL": "writes a global",
    "IMPORT_NAME": "imports a module",
    "MATCH_CLASS": "has a `match` statement",
    "MATCH_MAPPING": "has a `match` statement",
    "MATCH_SEQUENCE": "has a `match` statement",
}
UNDECIDED = "uses `is` on a value that it computes"


class IdentityTests(NamedTuple):
    """The operands of `is None`, `is True` and the like. A stand-in is none of these, so they must be real values."""

    parameters: frozenset[str]
    names: frozenset[str]  # of attributes, globals and free variables


def _variables(instruction: dis.Instruction) -> tuple[str, ...]:
    return instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)


def _is_store(instruction: dis.Instruction) -> bool:
    return instruction.opname.startswith(("STORE_FAST", "STORE_DEREF", "DELETE_DEREF"))


@lru_cache(maxsize=1024)
def screen(code: CodeType) -> IdentityTests:
    """Raises `Refusal` for code that cannot be traced whatever its values are."""
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    loops = any("BACKWARD" in each.opname for each in instructions)
    arguments = inspect.getargs(code).args
    parameters, names = set(), set()
    for name in code.co_names:
        if name.startswith("__") or name == "super":
            raise Refusal("calls super()" if name == "super" else f"inspects Python objects ({name})")
    for inner in code.co_consts:
        if isinstance(inner, CodeType) and any(screen(inner)):
            raise Refusal(UNDECIDED)
    for index, instruction in enumerate(instructions):
        if instruction.opname in _UNSEEN:
            raise Refusal(_UNSEEN[instruction.opname])
        if _is_store(instruction) and set(_variables(instruction)) & set(code.co_freevars):
            raise Refusal("writes a variable of an enclosing function")
        if instruction.opname != "IS_OP" and not instruction.opname.endswith("_NONE"):
            continue
        start = index - 1 - (instruction.opname == "IS_OP")
        load, *rest = instructions[start : index + 1]
        if any(each.is_jump_target for each in rest) or (len(rest) == 2 and rest[0].opname != "LOAD_CONST"):
            raise Refusal(UNDECIDED)
        name = _variables(load)[-1]
        if load.opname in ("LOAD_ATTR", "LOAD_GLOBAL") or (load.opname == "LOAD_DEREF" and name in code.co_freevars):
            names.add(name)
            continue
        before = instructions if loops else instructions[:index]
        is_assigned = any(_is_store(each) and name in _variables(each) for each in before)
        if is_assigned or name not in arguments or not load.opname.startswith(("LOAD_FAST", "LOAD_DEREF")):
            raise Refusal(UNDECIDED)
        parameters.add(name)
    return IdentityTests(frozenset(parameters), frozenset(names))


def unpacked_count(frame: FrameType) -> int | None:
    """How many targets there are, if the frame is at an assignment such as `a, b = value`."""
    for instruction in dis.get_instructions(frame.f_code):
        if instruction.offset == frame.f_lasti and instruction.opname == "UNPACK_SEQUENCE":
            return instruction.argval
    return None
