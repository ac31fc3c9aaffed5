"""What torch keeps for an operation."""

from collections.abc import Sequence
from typing import NamedTuple

from ..._ir.op import Op
from ..._record.handles import bytes_of
from ..._record.signatures import Signature


def _names(text: str) -> set[str]:
    return {*text.split()}


_KEEPS_RESULT = _names("exp exp2 expm1 log_softmax recip relu rsqrt sigmoid softmax sqrt tan tanh")
_KEEPS_OPERANDS = _names("""
    abs acos acosh asin asinh atan atan2 atanh celu clamp clamp_max clamp_min clip cos cosh elu erf erfc gelu_erf
    gelu_tanh hard_swish hardshrink hardsigmoid layer_norm leaky_relu log log10 log1p log2 logaddexp logit logsigmoid
    logsumexp maximum minimum mish norm1 norm2 pow power rms_norm row_max row_min selu silu sin sinh softplus_below
    softshrink softsign std thresholded var
""")
_KEEPS_RESULT_IN_PLACE = {"celu", "elu", "leaky_relu", "selu"}
_STATISTICS = {"layer_norm": 2, "rms_norm": 1}
_EXACT = _names("""
    abs add bitwise_and bitwise_not bitwise_or bitwise_xor cast ceil clamp clamp_max clamp_min clip copy detach
    dropout eq floor full_like ge gt keep le leaky_relu logical_not lt masked_fill maximum minimum mul ne neg place
    relu retype round sub take view where
""")


class Kept(NamedTuple):
    operands: Sequence[int] = ()
    result: bool = False
    hidden_bytes: int = 0


def has_torchs_bits(op: Op, tensors: int) -> bool:
    return op.name in _EXACT or (op.name == "div" and tensors == 2)


def passes_gradient_on(op: Op) -> bool:
    return op.name in ("add", "copy", "place", "retype")


def kept_by_torch(op: Op, signature: Signature, needs: Sequence[bool]) -> Kept:
    name, types = op.name.removesuffix("_over"), signature.operand_types
    spelled = signature.kind.callee.spelling.name
    if spelled == "cross_entropy":
        return Kept(range(1, len(needs)), hidden_bytes=bytes_of(types[0]))
    if spelled in ("group_norm", "instance_norm"):
        groups = signature.arguments.kwargs.get("num_groups") or (signature.arguments.args[1:] or [0])[0]
        groups = groups if type(groups) is int else types[0][0][1]
        itemsize = 4 if types[0][2].type != "cpu" or signature.kind.modes.backend == "triton" else types[0][1].itemsize
        return Kept(range(min(2, len(needs))), hidden_bytes=2 * types[0][0][0] * groups * itemsize)
    if spelled in ("gather", "take_along_dim", "nll_loss", "kl_div"):
        return Kept(range(len(needs)))
    if name in _KEEPS_RESULT or (signature.kind.writes and name in _KEEPS_RESULT_IN_PLACE):
        return Kept(result=True)
    if name in ("mul", "div") and len(needs) == 2:
        return Kept([i for i in (0, 1) if needs[1 - i] or (name == "div" and i)])
    if name == "dropout":
        return Kept([1], hidden_bytes=signature.type[0].numel())
    if name in ("where", "masked_fill"):
        return Kept([i for i, each in enumerate(types) if not each[1].is_floating_point])
    statistics = _STATISTICS.get(name, 0) * signature.type[0][:-1].numel()
    itemsize = signature.type[1].itemsize
    is_eager = signature.type[2].type == "cpu" and signature.kind.modes.backend != "triton"
    return Kept(
        range(len(needs) * (name in _KEEPS_OPERANDS)), False, statistics * (itemsize if is_eager else max(itemsize, 4))
    )
