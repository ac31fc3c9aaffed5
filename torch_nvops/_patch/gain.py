"""What torch keeps for backward, and moves, when it runs some steps one by one."""

from collections.abc import Iterator, Sequence
from itertools import compress
from typing import NamedTuple

from .._ir.op import Op
from .steps import Step


def _names(text: str) -> set[str]:
    return {*text.split()}


# Where an operation is in none of these sets, torch is taken to keep nothing, so a gain is never overstated.
_KEEPS_RESULT = _names("""
    exp exp2 expm1 log_softmax recip relu rsqrt sigmoid softmax sqrt tan tanh
""")
_KEEPS_OPERANDS = _names("""
    abs acos acosh asin asinh atan atan2 atanh celu clamp clamp_max clamp_min clip cos cosh elu erf erfc gelu_erf
    gelu_tanh hard_swish hardshrink hardsigmoid layer_norm leaky_relu log log10 log1p log2 logaddexp logit logsigmoid
    logsumexp maximum minimum mish norm1 norm2 pow power rms_norm row_max row_min selu silu sin sinh softplus_below
    softshrink softsign std thresholded var
""")
_KEEPS_RESULT_IN_PLACE = {"celu", "elu", "leaky_relu", "selu"}
_BYTES_A_ROW = {"layer_norm": 8, "rms_norm": 4}
# Ours give torch's own bits for these, so a run of them may be fused in one grad mode and left in the other.
_EXACT = _names("""
    abs add bitwise_and bitwise_not bitwise_or bitwise_xor cast ceil clamp clamp_max clamp_min clip copy detach
    dropout eq floor full_like ge gt keep le leaky_relu logical_not lt masked_fill maximum minimum mul ne neg place
    relu retype round sub take view where
""")
_PASSES_GRADIENT = {"add", "copy", "place", "retype"}


class Line(NamedTuple):
    """A step of a run. A place from 0 up is that of an earlier line; ~i is the run's i-th tensor."""

    step: Step
    operands: tuple[int, ...]
    holder: int  # a `Use`: what the forward's variables may still do with the result
    readers: int  # how many steps read it, in this run or outside
    is_committed: bool  # in the other grad mode it is fused, so torch may not compute it


def main_op(step: Step) -> Op:
    return next((op for op in step.ops if op.name not in ("retype", "view")), step.ops[0])


def is_exact(step: Step) -> bool:
    return all(op.name in _EXACT or (op.name == "div" and len(step.forms) == 2) for op in step.ops)


def _kept_by(step: Step, needs: Sequence[bool]) -> Iterator[int | None]:
    """The positions of operands, and None for the result."""
    name = main_op(step).name
    if name in _KEEPS_RESULT or (step.writes and name in _KEEPS_RESULT_IN_PLACE):
        yield None
    elif name in _KEEPS_OPERANDS:
        yield from range(len(needs))
    elif name in ("mul", "div") and len(needs) == 2:
        yield from (i for i in (0, 1) if needs[1 - i] or (name == "div" and i))
    elif name in ("where", "masked_fill"):
        yield from (i for i, form in enumerate(step.forms) if not form.sample.is_floating_point())


class Unfused:
    """The cost of a run in torch, where `needs` marks the tensors that want a gradient."""

    def __init__(self, lines: Sequence[Line], needs: Sequence[bool]) -> None:
        self.kept: set[int] = set()  # by place; a view counts as what it is a view of
        self.other_bytes = 0  # masks and the statistics of rows, as on a GPU
        self.moved = 0  # an estimate for backward, whose formulas take one pass at least for each operand
        self.roots: dict[int, int] = {}
        varies, read = {~i for i, needed in enumerate(needs) if needed}, set[int]()
        for place, (step, operands, *_) in enumerate(lines):
            name, own = main_op(step).name, [each in varies for each in operands]
            if (
                any(own)
                and name not in ("detach", "full_like")
                and (step.parts or step.form.sample.is_floating_point())
            ):
                varies.add(place)
            if step.aliases:
                self.roots[place] = self.root(operands[0])
                continue
            self.moved += step.form.bytes + sum(form.bytes for form in step.forms)
            if place not in varies:
                continue
            kept = [*_kept_by(step, own)]
            self.kept |= {place if i is None else self.root(operands[i]) for i in kept}
            self.other_bytes += step.form.count * (name == "dropout")
            self.other_bytes += _BYTES_A_ROW.get(name, 0) * step.form.shape[:-1].numel()
            for operand, form in compress(zip(operands, step.forms, strict=False), own):
                self.moved += step.form.bytes * (2 + bool(kept)) * (name not in _PASSES_GRADIENT)
                self.moved += 3 * form.bytes * (self.root(operand) in read)  # two gradients are added
                read.add(self.root(operand))

    def root(self, place: int) -> int:
        return self.roots.get(place, place)
