"""`nv.patch`: finds the runs of elementwise operations in a model's forwards, and fuses those that gain.

install    swaps a module's class, and finds the variant of its forward that holds for a call
rewrite    makes a variant: traces every path (tracer, recording, sandbox, standins, bytecode) under guards
schedule   gathers the recorded nodes into runs
runs       fuses a run (programs) or splits it, by what torch would keep (gain)
"""

from torch import nn

from .install import install, restore, uninstall
from .report import PatchReport


def _check(operation: str, model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{operation}: model must be a torch.nn.Module, not {type(model).__name__}")


def patch(model: nn.Module) -> PatchReport:
    """Fuse the runs of elementwise operations in the model's modules, in place. Print the report to see which.

    >>> class Gated(torch.nn.Module):
    ...     def forward(self, gate, up):
    ...         return F.silu(gate) * up
    >>> model = Gated()
    >>> report = nv.patch(model)
    >>> model(torch.zeros(2), torch.ones(2))
    tensor([0., 0.])
    >>> report.fused
    {'': ['silu(x) * y']}
    """
    _check("patch", model)
    return PatchReport([(name, type(module).__name__, install(module)) for name, module in model.named_modules()])


def unpatch(model: nn.Module) -> None:
    """Give every module of the model its own forward back."""
    _check("unpatch", model)
    for module in model.modules():
        uninstall(module)


patch.restore = restore  # type: ignore[attr-defined]

__all__ = ["PatchReport", "patch", "unpatch"]
