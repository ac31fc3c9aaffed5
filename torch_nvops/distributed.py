"""Importing this module registers the DTensor rules of `torch.ops.nvops`. The functions of `nv` do so themselves.

Elementwise work on shards needs no communication, and partial sums are reduced first.
"""

from ._sharded import rules as _rules

__all__: list[str] = []

_rules.register()
