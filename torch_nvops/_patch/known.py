"""The functions and types whose behaviour we know, and the code that is worth entering."""

import inspect
import math
import re
import sys
from collections import OrderedDict
from contextvars import ContextVar

import torch
from torch import nn
from torch.overrides import has_torch_function, has_torch_function_unary, has_torch_function_variadic

from .._compat import PLAIN_TYPES, native_functions
from .._ops.spelling import SPELLINGS

CONTAINERS = {ContextVar, tuple, list, dict, OrderedDict, set, frozenset, str, range, torch.Size}
CONTAINERS |= {type(view) for each in ({0: 0}, OrderedDict()) for view in (each.keys(), each.values(), each.items())}
ITERATING_METHODS = {"extend", "join", "sort", "update"}  # of those containers: they may run a generator
# Operators, indexing and iteration on these run no code of the user's.
INERT = {*CONTAINERS, *PLAIN_TYPES, int, float, bool, type(None), torch.dtype, torch.device}
INERT |= {nn.ModuleList, nn.ModuleDict, nn.Sequential, nn.ParameterList, nn.ParameterDict}

# Noise keeps torch's own stream, and a pending value has no strides to say whether it is contiguous.
_LEFT = "_like", "dropout", "dropout_", "contiguous", "size", "dim", "numel", "is_floating_point"
DEFERRABLE = {function: spelling for function, spelling in SPELLINGS.items() if not spelling.name.endswith(_LEFT)}
# These are deferred only for a pending value.
VIEWS = {function for function, each in DEFERRABLE.items() if each.aliases and each.name not in ("chunk", "split")}

# A pure function writes to no tensor, unless it is given `out`, and changes no mode.
_WRITES = re.compile("^_|_$|batch_norm|instance_norm|fake_quant|rrelu|backward|record_stream")
_NATIVE = filter(inspect.isroutine, (*native_functions(), *vars(math).values()))
PURE = {each for each in _NATIVE if not _WRITES.search(each.__name__)} | VIEWS
PURE |= {abs, bool, callable, enumerate, float, id, int, isinstance, len, range, slice, type, zip}
PURE |= {torch.is_grad_enabled, torch.is_autocast_enabled, torch.finfo, torch.Size, torch.einsum, torch.is_tensor}
PURE |= {torch.jit.is_tracing, torch.jit.is_scripting, torch.compiler.is_compiling}
PURE |= {has_torch_function, has_torch_function_unary, has_torch_function_variadic}
PURE -= DEFERRABLE.keys() - VIEWS

_NOT_ENTERED = {*sys.stdlib_module_names, "torch", "torch_nvops", "triton", "numpy"}
_ENTERED = "torch.nn.modules.", "torch.nn.functional", "torch.utils._contextlib", "torch_nvops.nn"


def is_entered(module_name: str) -> bool:
    """All code is, but that of Python, torch and ourselves; of torch, the layers and `torch.no_grad` as a decorator."""
    is_layer = module_name.startswith(_ENTERED) and module_name != nn.Module.__module__
    return is_layer or module_name.partition(".")[0] not in _NOT_ENTERED
