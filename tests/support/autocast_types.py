"""Calls that show a spelling's type under autocast, and a program that compares them in a patched model.

The patch leaves fake tensors to torch. So without a GPU, `python -m tests.support.autocast_types` lends CUDA's rules
to the CPU's autocast. That lasts for the life of a process, and has to come before the import of `torch_nvops`.
"""

import functools
import itertools

import torch

PROMOTING = ("addcdiv", "addcmul", "atan2")  # autocast widens these only beside a float32 operand


def is_half(value):
    return isinstance(value, torch.Tensor) and value.dtype in (torch.float16, torch.bfloat16)


def in_float32(name, overload, *args, **kwargs):
    if name not in PROMOTING or any(getattr(each, "dtype", None) == torch.float32 for each in args):
        args = [each.float() if is_half(each) else each for each in args]
    with torch.autocast("cpu", enabled=False):
        return getattr(getattr(torch.ops.aten, name), overload or "default")(*args, **kwargs)


def lend_cudas_rules_to_the_cpu(library):
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for operator in torch._C._dispatch_get_all_op_names():
        namespace, _, full_name = operator.partition("::")
        if namespace == "aten" and has_kernel(operator, "AutocastCUDA") and not has_kernel(operator, "AutocastCPU"):
            name, _, overload = full_name.partition(".")
            library.impl(full_name, functools.partial(in_float32, name, overload), "AutocastCPU")


DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if __name__ == "__main__" and DEVICE == "cpu":
    LIBRARY = torch.library.Library("aten", "IMPL")
    lend_cudas_rules_to_the_cpu(LIBRARY)

from .calls import BY_NAME, Sample, bound, calls_of  # noqa: E402
from .twins import Twins, defined, module_of  # noqa: E402

VARIANTS = (0.3, 2, Sample(torch.float32), Sample(torch.float32, 1), torch.float16, "mean", "sum")
OPERATORS = ("+", "-", "*", "/", "%", "**", "<", ">=", "==")


def variants_of(spelling):
    """The usual call, then with a number, a float32 tensor or a scalar tensor in each place that takes one."""
    usual, *others = calls_of(spelling)
    yield usual
    for call in others:
        for argument, value in call.items():
            if value is usual[argument]:
                continue
            if any(type(value) is type(each) and value == each for each in VARIANTS):
                yield call
            elif value == Sample(torch.float64, 0):
                yield call
                yield usual | {argument: Sample(torch.float32, 0)}


def calls_named(name):
    """A description, a function and its tensors, for each call of the spellings of this name on bfloat16."""
    for function, spelling, is_first in BY_NAME[name]:
        is_operator = spelling.name.startswith("__")
        for call in itertools.islice(variants_of(spelling), None if is_first or is_operator else 1):
            yield f"{spelling.name} with {[*call.values()]}", *bound(function, spelling, call, torch.bfloat16)


def type_of(function, *tensors):
    """The type of the result, or None if the call is refused."""
    try:
        return getattr(function(*tensors), "dtype", None)  # NotImplemented has none
    except (RuntimeError, TypeError, ValueError, IndexError):
        return None


def in_a_run(spelled):
    def forward(self, x, *others):
        return torch.clone(spelled(x.clone(), *others))

    return forward


def forwards():
    """A description, a forward and its tensors, for each spelling and for each operator as Python writes it."""
    for name in BY_NAME:
        for description, spelled, tensors in calls_named(name):
            yield description, in_a_run(spelled), tensors
    x = torch.ones(16, 16, dtype=torch.bfloat16)
    for sign, form in itertools.product(OPERATORS, ("0.5 {} (x * x + 1)", "(x * x + 1) {} 0.5")):
        expression = form.format(sign)
        yield expression, defined(f"def forward(self, x):\n    return {expression}\n"), [x]


def compare_patched_with_plain():
    departures = []
    widened_and_fused = 0
    for description, forward, tensors in forwards():
        twins = Twins(module_of(forward))
        tensors = [each.to(DEVICE) for each in tensors]
        with torch.autocast(DEVICE, torch.bfloat16):
            plain = type_of(twins.plain, *tensors)
            patched = plain and type_of(twins.patched, *tensors)
        if patched != plain:
            departures.append(f"{description}: {patched}, not {plain}")
        if plain == torch.float32 and len(tensors) == 1 and twins.all_fused:
            widened_and_fused += 1
    assert not departures, "\n".join(departures)
    assert widened_and_fused > 50, f"only {widened_and_fused} runs were both widened and fused"


if __name__ == "__main__":
    compare_patched_with_plain()
