"""What autograd keeps."""

import torch


def bytes_kept(function, *inputs):
    """The size of the storages that a call saves for backward."""
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        function(*inputs)
    return sum(storage.nbytes() for storage in storages.values())
