"""`nv.patch`: lets a model's own Python run, defers its tensor arithmetic, and fuses the runs that gain.

install    gives a module its entry, and keeps copies and pickles right
rewrite    turns a function's operators and calls into calls of helpers (source, liveness)
calls      those helpers: they defer a step, enter a function, or compute what is pending and go on
pending    deferred steps (steps), and how a value is computed when it is needed
runs       fuses a run or cuts it, by what torch would keep (gain); saving protects what it keeps
"""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import nn

from .install import install, restore, uninstall
from .report import EXCLUDED, STATE, Notes, PatchReport

Exclusion = str | type[nn.Module]


def _check(operation: str, model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{operation}: model must be a torch.nn.Module, not {type(model).__name__}")


def _excluded(model: nn.Module, exclude: Exclusion | Iterable[Exclusion]) -> set[int]:
    """The ids of the modules that match, and of all inside them."""
    is_many = isinstance(exclude, Iterable) and not isinstance(exclude, str | nn.Module)
    rules: list = [*exclude] if is_many else [exclude]  # type: ignore[misc]
    for rule in rules:
        if not isinstance(rule, str) and not (isinstance(rule, type) and issubclass(rule, nn.Module)):
            raise TypeError(f"patch: exclude takes module classes and patterns of module names, not {rule!r}")
    return {
        id(inner)
        for name, module in model.named_modules(remove_duplicate=False)
        if any(fnmatchcase(name, rule) if isinstance(rule, str) else isinstance(module, rule) for rule in rules)
        for inner in module.modules()
    }


def patch(model: nn.Module, *, exclude: Exclusion | Iterable[Exclusion] = (), recompute: bool = False) -> PatchReport:
    """Fuse the model's elementwise and row operations, in place. Print the report to see which.

    `exclude` takes module classes and glob patterns of module names; those modules run as they are, with all in them.
    `recompute=True` puts `nv.recompute()` around the model's calls.

    >>> model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.SiLU(), torch.nn.Tanh())
    >>> report = nv.patch(model)
    >>> y = model(torch.zeros(2))
    >>> report.fused
    {'': ['tanh(silu(x))']}
    """
    _check("patch", model)
    if not isinstance(recompute, bool):
        raise TypeError(f"patch: recompute must be a bool, not {type(recompute).__name__}")
    excluded, modules = _excluded(model, exclude), []
    for name, module in model.named_modules():
        if id(module) in excluded:
            uninstall(module)
            module.__dict__[STATE] = EXCLUDED
            (notes := Notes()).leave("excluded")
            modules.append((name, type(module).__name__, notes, False))
        else:
            modules.append((name, type(module).__name__, *install(module, recompute)))
    return PatchReport(modules)


def unpatch(model: nn.Module) -> None:
    """Give every module of the model its own forward back."""
    _check("unpatch", model)
    for module in model.modules():
        uninstall(module)


patch.restore = restore  # type: ignore[attr-defined]

__all__ = ["PatchReport", "patch", "unpatch"]
