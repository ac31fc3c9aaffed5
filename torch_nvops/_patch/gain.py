"""What torch keeps for backward, and moves, when it runs some steps one by one."""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

from .._backends import backend_for, forced_backend
from .steps import StepKind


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
_STATISTICS = {"layer_norm": 2, "rms_norm": 1}  # for each row; a GPU keeps them in float32 at least
# Ours give torch's own bits for these, so a run of them may be fused in one grad mode and left in the other.
_EXACT = _names("""
    abs add bitwise_and bitwise_not bitwise_or bitwise_xor cast ceil clamp clamp_max clamp_min clip copy detach
    dropout eq floor full_like ge gt keep le leaky_relu logical_not lt masked_fill maximum minimum mul ne neg place
    relu retype round sub take view where
""")
_PASSES_GRADIENT = {"add", "copy", "place", "retype"}


class Line(NamedTuple):
    """A step of a run. A place from 0 up is that of an earlier line; ~i is the run's i-th tensor."""

    step: StepKind
    operands: tuple[int, ...]
    is_held: bool  # the forward may still do anything with its result
    is_operand: bool  # the forward may still use its result in arithmetic
    readers: int  # how many steps read it, in this run or outside
    is_committed: bool  # in the other grad mode it is fused, so torch may not compute it


def is_exact(step: StepKind) -> bool:
    return all(name in _EXACT or (name == "div" and len(step.operands) == 2) for name in step.names)


def _kept_by(step: StepKind, needs: Sequence[bool]) -> Sequence[int | None]:
    """The positions of operands, and None for the result."""
    if step.name in _KEEPS_RESULT or (step.writes and step.name in _KEEPS_RESULT_IN_PLACE):
        return [None]
    if step.name in ("mul", "div") and len(needs) == 2:
        return [i for i in (0, 1) if needs[1 - i] or (step.name == "div" and i)]
    if step.name in ("where", "masked_fill", "dropout"):  # our dropout's seed counts as a part of torch's mask
        return [i for i, each in enumerate(step.operands) if not each.is_floating_point()]
    return range(len(needs) * (step.name in _KEEPS_OPERANDS))


class Unfused:
    """The cost of a run in torch, where `needs` marks the tensors that want a gradient."""

    def __init__(self, lines: Sequence[Line], needs: Sequence[bool]) -> None:
        self.roots: dict[int, int] = {}  # by the place of each view, that of its base
        self.kept: set[int] = set()
        self.other_bytes = 0  # masks and the statistics of rows
        self.moved = 0  # for backward an estimate: one pass for each operand, and one to add each further gradient
        is_eager = backend_for(lines[0].step.sample.device, forced_backend()) == "eager"
        varies, read = {~i for i, needed in enumerate(needs) if needed}, set[int]()
        for place, (step, operands, *_) in enumerate(lines):
            own, result = [each in varies for each in operands], step.sample
            roots = [self.roots.get(each, each) for each in operands]
            if any(own) and step.name != "detach" and result.is_floating_point():
                varies.add(place)
            if step.aliases:
                self.roots[place] = roots[0]
                continue
            self.moved += sum(each.nbytes for each in (result, *step.operands))
            if place in varies:
                kept = _kept_by(step, own)
                self.kept |= {place if i is None else roots[i] for i in kept}
                self.other_bytes += result.numel() * (step.name == "dropout")
                statistics = _STATISTICS.get(step.name, 0) * result.shape[:-1].numel()
                self.other_bytes += statistics * (result.itemsize if is_eager else max(result.itemsize, 4))
                for root, operand in compress(zip(roots, step.operands, strict=True), own):
                    self.moved += result.nbytes * (2 + bool(kept)) * (step.name not in _PASSES_GRADIENT)
                    self.moved += 3 * operand.nbytes * (root in read)
                    read.add(root)
