"""Torch's walk through nested arguments, which knows the containers that libraries have registered."""

import torch.utils._pytree  # noqa: F401

from .names import private

tree_map = private("utils._pytree.tree_map", "nested results in nv.fuse")
tree_map_only = private("utils._pytree.tree_map_only", "nested arguments in nv.fuse")
