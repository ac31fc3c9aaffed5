"""Arguments that must be integers: sizes, dimensions and seeds."""

import numbers
from typing import Any

import torch


def is_integer(value: Any) -> bool:
    return isinstance(value, (int, torch.SymInt, numbers.Integral)) and not isinstance(value, bool)


def checked_integer(operation: str, argument: str, value: Any) -> Any:
    """As Python's own int, unless it is a tracer's symbol."""
    if not is_integer(value):
        raise TypeError(f"{operation}: {argument} must be an integer, not {type(value).__name__}")
    return value if isinstance(value, (int, torch.SymInt)) else int(value)
