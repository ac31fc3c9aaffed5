"""Looks up a private name of torch's, so that its loss costs one feature and not the import.

    is_alias = private("_C._is_alias_of", "checking for overlap")

If torch lacks the name, a call raises an error that names it and the feature. With `otherwise`, a call warns once and
goes on with that in its place.
"""

import warnings
from collections.abc import Callable
from functools import cache
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import torch

FAST_ROUTE = "the fast route, so calls cost the host more"


def has(path: str) -> bool:
    """Whether `torch.<path>` exists."""
    try:
        attrgetter(path)(torch)
    except AttributeError:
        return False
    return True


def _message(path: str, feature: str) -> str:
    return f"torch {torch.__version__} has no torch.{path}. Without it, torch_nvops loses {feature}."


@cache
def warn_of_loss(path: str, feature: str) -> None:
    warnings.warn(_message(path, feature), RuntimeWarning, stacklevel=2)


def private(path: str, feature: str, otherwise: Callable[..., Any] | None = None) -> Any:
    """The function or class `torch.<path>`."""
    if has(path):
        return attrgetter(path)(torch)

    def missing(*args: Any, **kwargs: Any) -> Any:
        if otherwise is None:
            raise RuntimeError(_message(path, feature))
        warn_of_loss(path, feature)
        return otherwise(*args, **kwargs)

    return missing


def private_class(path: str, feature: str) -> Any:
    """A class that can be named in annotations, derived from and tested for, even if torch lacks it."""
    if has(path):
        return attrgetter(path)(torch)
    return type(path.rpartition(".")[2], (), {"__init__": private(path, feature)})


def owner_of(path: str, feature: str, otherwise: object) -> Any:
    """The module that holds the variable `torch.<path>`, which must be read anew each time."""
    module, _, name = path.rpartition(".")
    if has(path):
        return attrgetter(module)(torch)
    warn_of_loss(path, feature)
    return SimpleNamespace(**{name: otherwise})


def never(*_: object) -> bool:
    return False


def nothing(*_: object) -> None:
    return None
