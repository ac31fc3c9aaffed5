"""What to write instead of a function that has no spelling."""

from typing import Any, NoReturn

from .._ir.value import refuse

_BEFORE_OR_AFTER = "call it on the arguments before the fused function, or on its result afterwards"
_ADVICE = {
    "matmul __matmul__ __rmatmul__ mm bmm addmm linear einsum conv1d conv2d conv3d scaled_dot_product_attention": (
        "it is no elementwise step: fuse what comes before it and what comes after it separately"
    ),
    "dot inner vecdot cosine_similarity": "write it with (a * b).sum(-1)",
    "outer": "write a[:, None] * b",
    "item tolist numpy __array__ __float__ __int__ __index__ __format__": (
        "its values exist only after the function returns, so keep it a tensor"
    ),
    "__setitem__ index_put index_put_ copy_ fill_ zero_ masked_scatter": (
        "build the value with torch.where, torch.full_like or torch.cat(..., -1)"
    ),
    "__floordiv__ __rfloordiv__ __ifloordiv__ floor_divide": "write (a / b).floor()",
    "any all count_nonzero": "write mask.sum(-1) and compare it",
    "prod": "for positive numbers, write x.log().sum(-1).exp()",
    "var_mean std_mean aminmax": "call the two reductions one by one",
    "flip roll pad repeat repeat_interleave tile": "join slices with torch.cat(..., -1) or torch.stack(..., -1)",
    "group_norm instance_norm batch_norm": "reshape so that each group is a row, and use F.layer_norm",
    "one_hot": "pick each row's column with gather, or pass the indices to F.cross_entropy",
    "softmin": "write softmax(-x, -1)",
    "empty_like new_zeros new_ones new_full new_empty new_tensor": "use torch.full_like, or a Python number",
    "bernoulli bernoulli_ uniform_ normal_ normal randint_like": "make it of torch.rand_like or torch.randn_like",
    "cpu cuda": "move the argument before the call",
    "backward register_hook retain_grad requires_grad_ grad grad_fn": "return the tensor, and do that outside",
    "stride is_contiguous data_ptr storage_offset": "an intermediate has no memory, so ask before the call",
}
_BY_NAME = {name: advice for names, advice in _ADVICE.items() for name in names.split()}


def refuse_function(function: Any) -> NoReturn:
    name = getattr(function, "__name__", str(function))
    name = function.__self__.__name__ if name in ("__get__", "__set__") else name
    if name == "__bool__":
        refuse("`if` on a tensor (bool)", "select with torch.where")
    refuse(name, _BY_NAME.get(name, _BEFORE_OR_AFTER))
