"""`nv.patch`: lets a model's own Python run, records its tensor arithmetic, and fuses the runs that gain.

install      puts the way in on a module's class (entry), and its notes on the instance (journal)
rewriting    turns a function's operators and calls into calls of helpers, and says how each variable is used later
helpers      record a step, enter a function, or compute what is pending and go on
claims       what the program may still do with a value
recorder     the state of one call; runs decides and does what is needed for a value
replacements notices a function that has been replaced beneath one that we record
replay       takes the recorder's place in a checkpoint's recomputation
dropping     `recompute=True`
report       tells what was fused, and what was not
"""

import warnings
from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import nn

from .helpers import calls  # noqa: F401 (it tells `entry` how to enter a function)
from .install import install, restore
from .journal import EXCLUDED, STATE, Options, notes_in
from .report import PatchReport

Exclusion = str | type[nn.Module]


def _check_model(operation: str, model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{operation}: model must be a torch.nn.Module, not {type(model).__name__}")


def _rules_in(exclude: Exclusion | Iterable[Exclusion]) -> list[Exclusion]:
    is_many = isinstance(exclude, Iterable) and not isinstance(exclude, str | nn.Module)
    rules: list = [*exclude] if is_many else [exclude]  # type: ignore[misc]
    for rule in rules:
        if not isinstance(rule, str) and not (isinstance(rule, type) and issubclass(rule, nn.Module)):
            raise TypeError(f"patch: exclude takes module classes and patterns of module names, not {rule!r}")
    return rules


def _excluded(model: nn.Module, rules: Iterable[Exclusion]) -> set[int]:
    """The ids of the modules that match, and of all inside them."""
    named = list(model.named_modules(remove_duplicate=False))
    excluded = set()
    for rule in rules:
        if isinstance(rule, str):
            matches = [module for name, module in named if fnmatchcase(name, rule)]
            if not matches:
                warnings.warn(f"patch: the pattern {rule!r} in exclude matches no module's name", stacklevel=3)
        else:
            matches = [module for _, module in named if isinstance(module, rule)]
        excluded |= {id(inner) for module in matches for inner in module.modules()}
    return excluded


def patch(model: nn.Module, *, exclude: Exclusion | Iterable[Exclusion] = (), recompute: bool = False) -> PatchReport:
    """Fuse the model's elementwise operations, norms and losses, in place. Print the report to see which.

    `exclude` takes module classes and glob patterns of module names; those modules run as they are, with all in them.
    `recompute=True` drops the results of activations and norms, and makes them again in backward.

    >>> model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.SiLU(), torch.nn.Tanh())
    >>> report = nv.patch(model)
    >>> y = model(torch.zeros(2))
    >>> report.fused
    {'': ['tanh(silu(x))']}
    """
    _check_model("patch", model)
    if not isinstance(recompute, bool):
        raise TypeError(f"patch: recompute must be a bool, not {type(recompute).__name__}")
    rules = _rules_in(exclude)
    excluded = _excluded(model, rules)
    options = Options(recompute, tuple(rule for rule in rules if not isinstance(rule, str)))
    for module in model.modules():
        if id(module) in excluded:
            module.__dict__[STATE] = EXCLUDED
        else:
            install(module, options, is_root=module is model)
    return PatchReport(model)


def unpatch(model: nn.Module) -> None:
    """Let the model run as it is. A part of a patched model is then excluded from it."""
    _check_model("unpatch", model)
    notes = notes_in(model)
    is_part = model.__dict__.get(STATE) is EXCLUDED if notes is None else not notes.is_root
    for module in model.modules():
        if is_part:
            module.__dict__[STATE] = EXCLUDED
        else:
            module.__dict__.pop(STATE, None)


patch.restore = restore  # type: ignore[attr-defined]

__all__ = ["PatchReport", "patch", "unpatch"]
