"""What is called in the place of the `forward` of torch's commonest layers, which is quicker than entering it."""

from operator import itemgetter
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn import Parameter

from ..._compat import REGISTRIES, is_torchs_own
from ..._record.handles import Handle
from .. import dropping
from ..casts import may_be_cast
from ..claims import ANY, private_handle, thread
from .known import Role, role_of
from .natives import fresh_handler

_PARAMETERS, _, _ = REGISTRIES
_weight_and_bias = itemgetter("weight", "bias")
_USUAL_BIASES = Parameter, type(None)

# Some libraries replace these.
LINEAR: Any = F.linear if role_of(F.linear) is Role.FRESH else None
LINEAR_FORWARD = nn.Linear.forward if is_torchs_own(nn.Linear.forward) else None
IDENTITY_FORWARD = nn.Identity.forward if is_torchs_own(nn.Identity.forward) else None
_call_linear = fresh_handler(LINEAR, "linear", None)


def linear(module: nn.Linear, input: Any) -> Any:
    """Half of a transformer's modules are these, and there is nothing in them to rewrite."""
    state = module.__dict__
    try:
        weight, bias = _weight_and_bias(state[_PARAMETERS])
    except KeyError:
        weight = bias = None
    if type(weight) is not Parameter or type(bias) not in _USUAL_BIASES or "weight" in state or "bias" in state:
        return _call_linear(input, module.weight, module.bias)
    recorder = thread.recorder
    if type(input) is not Handle or recorder.modes is None or may_be_cast(recorder, input):
        return _call_linear(input, weight, bias)
    input.claims -= ANY
    tensor = input.tensor
    if tensor is None:
        tensor = recorder.force(input)
    if recorder.is_dropping and input.origin is not None and input.origin.depth:
        result = dropping.run_reader(recorder, [input.origin], LINEAR, (tensor, weight, bias), {})
    else:
        result = LINEAR(tensor, weight, bias)
    return private_handle(result) if type(result) is Tensor else result


def identity(input: Any) -> Any:
    """Adapters have one in the place of each dropout that is off."""
    return input
